"""Divides a corpus into pieces, which depend on the inputs alone, and adds up what reading them found."""

import json
from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

from xxhash import xxh3_128_hexdigest

from pipeline.console import say
from pipeline.data.corpus import Corpus, Seen, file_checksum
from pipeline.data.reading.inputs import describe
from pipeline.data.reading.model import Span
from pipeline.data.reading.reader import Reader, measure, spans_of
from pipeline.errors import UserError
from pipeline.system.files import replacing

BAD_RECORDS_FILE = "bad-records.jsonl"
# A corpus has about this many pieces, within these sizes.
PIECES = 256
LEAST_PIECE_BYTES = 8 << 20
MOST_PIECE_BYTES = 1 << 30


class Piece(NamedTuple):
    source: int
    spans: list[Span]
    number: int

    @property
    def size(self) -> int:
        return sum(span.stop - span.start for span in self.spans)

    def key(self, settings: str) -> str:
        """Changes with anything that would change the piece's result."""
        return xxh3_128_hexdigest(repr((self, settings)).encode())


def pieces_of(corpus: Corpus, whole_documents: bool = False) -> list[Piece]:
    """A piece is of one source, and its text is in one field."""
    files = corpus.files()
    target = min(max(sum(file.size for _, file in files) // PIECES, LEAST_PIECE_BYTES), MOST_PIECE_BYTES)
    pieces: list[Piece] = []
    for (source, _), alike in groupby(files, lambda labelled: (labelled[0], labelled[1].reading.field)):
        size = target
        for span in spans_of((file for _, file in alike), whole_documents):
            if size >= target:
                pieces.append(Piece(source, [], len(pieces)))
                size = 0
            pieces[-1].spans.append(span)
            size += span.stop - span.start
    return pieces


def findings(reader: Reader) -> dict[str, Any]:
    """What a spent reader found, in the form that a piece's result stores."""
    measures = [measure(span) for span in reader.spans]
    for file in dict.fromkeys(each for span in reader.spans for each in (span.file, span.file.partner) if each):
        if not file.is_remote and describe(file.path, file.reading) != file._replace(partner=None):
            raise UserError(f"{file.path} changed while it was being read. Run this again once it is complete.")
    return {"counts": reader.counts, "bad": reader.bad, "measures": measures}


def first_lines(pieces: list[Piece], results: list[dict[str, Any]]) -> Iterator[list[int]]:
    """For each piece, the line of its file, from 1, on which each of its spans starts."""
    line = 1
    for piece, result in zip(pieces, results, strict=True):
        lines = []
        for span, (_, count) in zip(piece.spans, result["measures"], strict=True):
            lines.append(line if span.start else 1)
            line = lines[-1] + count
        yield lines


def total_counts(results: list[dict[str, Any]]) -> Counter[str]:
    return sum((Counter(result["counts"]) for result in results), Counter())


def inputs_seen(corpus: Corpus, pieces: list[Piece], results: list[dict[str, Any]]) -> list[Seen]:
    checksums = defaultdict(list)
    for piece, result in zip(pieces, results, strict=True):
        for span, (checksum, _) in zip(piece.spans, result["measures"], strict=True):
            checksums[piece.source, span.file.path].append(checksum)
    return [Seen(source, file, file_checksum(checksums[source, file.path])) for source, file in corpus.files()]


def bad_records(pieces: list[Piece], results: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    for piece, result, lines in zip(pieces, results, first_lines(pieces, results), strict=True):
        for index, line, problem in result["bad"]:
            yield {"file": piece.spans[index].file.path, "line": lines[index] + line, "problem": problem}


def write_bad_records(records: list[dict[str, Any]], out: Path) -> None:
    if not records:
        (out / BAD_RECORDS_FILE).unlink(missing_ok=True)
        return
    with replacing(out / BAD_RECORDS_FILE) as partial, partial.open("w") as listing:
        listing.writelines(json.dumps(record) + "\n" for record in records)
    say(f"The bad records are listed in {out / BAD_RECORDS_FILE}.")


def require_text(pieces: list[Piece], results: list[dict[str, Any]]) -> None:
    for _, group in groupby(zip(pieces, results, strict=True), lambda pair: pair[0].source):
        own_pieces, own_results = map(list, zip(*group, strict=True))
        if not total_counts(own_results)["kept"]:
            bad = next(bad_records(own_pieces, own_results), None)
            cause = f"every record is bad, as on line {bad['line']}: {bad['problem']}" if bad else "it is empty."
            raise UserError(f"{own_pieces[0].spans[0].file.path} holds no text: {cause} Name an input with text in it.")

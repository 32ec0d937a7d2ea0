"""The second pass over a piece: writes the documents that are kept and, apart, those that are not."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import orjson
from pyarrow import parquet

from pipeline.data.cleaning.masking import mask
from pipeline.data.cleaning.scan import PLACE_BITS, whole_documents
from pipeline.data.pieces import Piece
from pipeline.data.reading.reader import Reader
from pipeline.system.files import flush

KEPT_FILE = "kept.jsonl"
DROPPED_FILE = "dropped.jsonl"


def verdicts_for(piece: Piece, path: Path) -> Iterator[dict[str, Any]]:
    """In order, a few at a time. Each row group knows its range of ids, so the others are not read."""
    file = parquet.ParquetFile(path)
    for group in range(file.num_row_groups):
        ids = file.metadata.row_group(group).column(0).statistics
        if ids.min >> PLACE_BITS <= piece.number <= ids.max >> PLACE_BITS:
            table = file.read_row_group(group)
            start, stop = (
                table["id"].to_numpy().searchsorted([piece.number << PLACE_BITS, piece.number + 1 << PLACE_BITS])
            )
            yield from table[start:stop].to_pylist()


def json_line(record: Any) -> bytes:
    """What JSON lacks, such as dates and bytes, is written as text."""
    return json.dumps(record, ensure_ascii=False, default=str).encode(errors="backslashreplace") + b"\n"


def with_text(record: Any, field: str, text: str) -> dict[str, Any]:
    record = orjson.loads(record) if isinstance(record, bytes) else record
    if not isinstance(record, dict):
        return {field: text}
    *parents, leaf = [field] if field in record else field.split(".")
    holder = record
    for name in parents:
        holder = holder[name]
    holder[leaf] = text
    return record


def rewrite_piece(verdicts_path: Path, masking: bool, piece: Piece, folder: Path, threads: int) -> dict[str, Any]:
    field = piece.spans[0].file.reading.field
    verdicts = verdicts_for(piece, verdicts_path)
    verdict = next(verdicts, None)
    counts: Counter[str] = Counter()
    masked = 0
    document_id = piece.number << PLACE_BITS
    with (folder / KEPT_FILE).open("wb") as kept, (folder / DROPPED_FILE).open("wb") as dropped:
        for passages in whole_documents(Reader(piece.spans, keep_records=True)):
            for original, record, (index, _) in zip(passages.texts, passages.records, passages.places, strict=True):
                text = mask(original) if masking else original
                is_as_it_was = isinstance(record, bytes) and text == original
                line = record.removesuffix(b"\n") + b"\n" if is_as_it_was else json_line(with_text(record, field, text))
                if verdict and verdict["id"] == document_id:
                    counts[verdict["reason"]] += 1
                    dropped.write(explanation(verdict, piece.spans[index].file.path, line))
                    verdict = next(verdicts, None)
                else:
                    counts["kept"] += 1
                    masked += text != original
                    kept.write(line)
                document_id += 1
    for name in (KEPT_FILE, DROPPED_FILE):
        flush(folder / name)
    return {"counts": counts, "masked": masked}


def explanation(verdict: dict[str, Any], path: str, record: bytes) -> bytes:
    why = {"reason": verdict["reason"], "file": path, "line": verdict["line"]}
    if verdict["other_file"]:
        why["copy_of"] = {"file": verdict["other_file"], "line": verdict["other_line"]}
    return b'%b, "record": %b}\n' % (json_line(why).removesuffix(b"}\n"), record.strip())

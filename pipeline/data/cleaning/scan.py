"""The first pass over a piece: which documents a filter drops, and the fingerprints of the others."""

from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import parquet
from xxhash import xxh3_128_digest

from pipeline.data.cleaning import gopher, minhash
from pipeline.data.cleaning.masking import mask
from pipeline.data.cleaning.overlap import evaluation_set
from pipeline.data.cleaning.settings import Cleaning
from pipeline.data.pieces import Piece, findings
from pipeline.data.reading.model import MOST_RECORD_BYTES, Passages
from pipeline.data.reading.reader import Reader
from pipeline.data.work import in_threads
from pipeline.errors import UserError
from pipeline.system.files import flush

SCAN_FILE = "scan.parquet"
# A document's id is its piece's number above these bits, and its place in the piece within them.
PLACE_BITS = 36
# The language shows in this much text, and the rules that go word by word in this much.
LANGUAGE_CHARACTERS = 2000
RULE_CHARACTERS = 2 << 20


@cache
def language_identifier() -> Any:
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    return LanguageIdentifier.from_model_file(MODEL_FILE)


def whole_documents(reader: Reader) -> Iterator[Passages]:
    """A long text file comes in parts, which are put together here."""
    parts: list[bytes] = []
    for passages in reader:
        if passages.begins and passages.ends:
            yield passages
            continue
        index, _ = passages.places[0]
        parts += passages.encoded
        if sum(map(len, parts)) > MOST_RECORD_BYTES:
            raise UserError(
                f"{reader.spans[index].file.path} is one document of over {MOST_RECORD_BYTES >> 20} MiB, too long to "
                "clean. Cut it with --split line, --split paragraph, or --split and its separator."
            )
        if passages.ends:
            data, parts = b"".join(parts), []
            yield Passages([text := data.decode()], [data], [(index, 0)], [text])


def fault_of(text: str, cleaning: Cleaning) -> str | None:
    if cleaning.languages:
        # From the middle, since pages begin with menus and files with licences.
        start = max(len(text) - LANGUAGE_CHARACTERS, 0) // 2
        language, _ = language_identifier().classify(text[start : start + LANGUAGE_CHARACTERS])
        if language not in cleaning.languages:
            return f"language:{language}"
    if cleaning.quality and (faults := gopher.quality_faults(text[:RULE_CHARACTERS])):
        return f"quality:{faults[0]}"
    if cleaning.repetition and (faults := gopher.repetition_faults(text[:RULE_CHARACTERS])):
        return f"repetition:{faults[0]}"
    return None


def scan_passages(cleaning: Cleaning, passages: Passages) -> dict[str, Any]:
    reasons = [fault_of(text, cleaning) for text in passages.texts]
    if cleaning.against:
        for index in np.flatnonzero(evaluation_set(cleaning.against).overlaps(passages.texts)):
            reasons[index] = "overlaps_evaluation"
    # Texts that differ only in an address are the same once it is masked.
    texts = list(map(mask, passages.texts)) if cleaning.mask else passages.texts
    encoded = map(str.encode, texts) if cleaning.mask else passages.encoded
    places = np.array(passages.places, np.int64)
    columns = {
        "span": places[:, 0],
        "line": places[:, 1],
        "reason": pa.array(reasons, pa.string()),
        "hash": pa.array(map(xxh3_128_digest, encoded), pa.binary(), size=len(texts)),
    }
    if cleaning.dedup == "near":
        found = minhash.signatures(["" if reason else text for text, reason in zip(texts, reasons, strict=True)])
        symbols = pa.array(found.symbols.view(f"S{minhash.PLACES}").ravel(), pa.binary(), mask=~found.exists)
        columns["signature"] = symbols.cast(pa.string())
        columns |= {f"band{band}": pa.array(keys, mask=~found.exists) for band, keys in enumerate(found.bands)}
    return columns


def scan_piece(cleaning: Cleaning, piece: Piece, folder: Path, threads: int) -> dict[str, Any]:
    reader = Reader(piece.spans)
    writer = None
    next_id = piece.number << PLACE_BITS
    for columns in in_threads(partial(scan_passages, cleaning), whole_documents(reader), threads):
        table = pa.table({"id": np.arange(next_id, next_id + len(columns["span"]))} | columns)
        next_id += len(table)
        writer = writer or parquet.ParquetWriter(
            folder / SCAN_FILE, table.schema, compression="none", use_dictionary=False
        )
        writer.write_table(table)
    if writer:
        writer.close()
        flush(folder / SCAN_FILE)
    return findings(reader)

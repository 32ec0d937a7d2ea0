"""Turns one piece into shards: one, unless the piece is a very large compressed file."""

from collections.abc import Sequence
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import holdout
from pipeline.data.pieces import Piece, findings
from pipeline.data.reading.model import Passages
from pipeline.data.reading.reader import Reader
from pipeline.data.sharding import labels
from pipeline.data.sharding.columns import ColumnWriter
from pipeline.data.sharding.shards import KIND_COLUMNS
from pipeline.data.tokenizing.tokenizer import Ids, Tokenizer
from pipeline.data.work import in_threads

MOST_SHARD_TOKENS = 1 << 28
# The third column of a shard's `blocks`: where the block's ids end.
STOP = 2
# Past this, copying document by document is faster than numpy's insert.
LONG_DOCUMENT_TOKENS = 1000


class Encoded(NamedTuple):
    ids: Ids  # with an end-of-text id after each document
    document_stops: np.ndarray
    blocks: holdout.Table
    source_lengths: np.ndarray | None = None  # of pairs
    labels: Sequence[str] = ()
    places: Sequence[tuple[int, int]] = ()


def encode_pairs(tokenizer: Tokenizer, passages: Passages) -> Encoded:
    """A pair is one document, with an end-of-text id after its source too."""
    sides = [text for pair in zip(passages.texts, passages.targets, strict=True) for text in pair]
    ids, offsets = tokenizer.encode_all(sides)
    stops = (offsets + np.arange(len(offsets)))[2::2]
    table = np.column_stack([holdout.table_of(passages.encoded), stops.astype(np.uint64)])
    return Encoded(np.insert(ids, offsets[1:], tokenizer.end_id), stops, table, np.diff(offsets)[::2])


def encode_passages(tokenizer: Tokenizer, passages: Passages) -> Encoded:
    if passages.targets:
        return encode_pairs(tokenizer, passages)
    ids, offsets = tokenizer.encode_all(passages.texts)
    bounds = offsets.tolist()
    blocks: list[bytes] = []
    stops: list[int] = []
    for index, parts in enumerate(holdout.blocks_in(passages)):
        if len(parts) > 1:
            inner = tokenizer.tokens_before(parts, ids[bounds[index] : bounds[index + 1]])[:-1]
            stops += (bounds[index] + index + inner).tolist()
        stops.append(bounds[index + 1] + index + passages.ends)
        blocks += parts
    ends = offsets[1:] if passages.ends else offsets[:0]
    table = np.column_stack([holdout.table_of(blocks), np.array(stops, np.uint64)])
    if len(ids) > LONG_DOCUMENT_TOKENS * len(ends):
        end = np.array([tokenizer.end_id], ids.dtype)
        joined = np.concatenate([part for document in np.split(ids, ends) for part in (document, end)][:-1])
    else:
        joined = np.insert(ids, ends, tokenizer.end_id)
    return Encoded(joined, ends + np.arange(1, len(ends) + 1), table, None, passages.labels, passages.places)


class ShardWriter:
    def __init__(self, folder: Path, vocab_size: int, kind: str) -> None:
        self.columns = {
            "tokens": ColumnWriter(folder / "tokens", "<u2" if vocab_size <= 1 << 16 else "<u4"),
            "offsets": ColumnWriter(folder / "offsets", "<i8"),
            "blocks": ColumnWriter(folder / "blocks", "<u8", 3),
        }
        if name := KIND_COLUMNS.get(kind):
            self.columns[name] = ColumnWriter(folder / name, "<i4")
        self.columns["offsets"].append(np.zeros(1))
        self.label_ids: dict[str, int] = {}
        self.text_bytes = 0

    @property
    def tokens(self) -> int:
        return self.columns["tokens"].rows

    def append(self, encoded: Encoded) -> None:
        encoded.blocks[:, STOP] += np.uint64(self.tokens)
        rows = {
            "offsets": self.tokens + encoded.document_stops,
            "blocks": encoded.blocks,
            "tokens": encoded.ids,
            "source_lengths": encoded.source_lengths,
            "labels": [self.label_ids.setdefault(label, len(self.label_ids)) for label in encoded.labels],
        }
        for name, column in self.columns.items():
            column.append(np.asarray(rows[name]))
        self.text_bytes += int(encoded.blocks[:, holdout.BYTES].sum())

    def close(self) -> dict[str, Any]:
        columns = {name: asdict(each.close()) for name, each in self.columns.items()}
        return {"text_bytes": self.text_bytes, "columns": columns, "labels": list(self.label_ids)}


def encode_piece(tokenizer: Tokenizer, piece: Piece, folder: Path, threads: int) -> dict[str, Any]:
    """Its shards are the folders 0, 1 and so on."""
    reader, file = Reader(piece.spans), piece.spans[0].file
    shards: list[dict[str, Any]] = []
    uses: dict[str, list[int]] = {}  # of each label: how many, and the span and line of the first
    writer = ShardWriter(folder / "0", tokenizer.vocab_size, file.reading.kind)
    for encoded in in_threads(partial(encode_passages, tokenizer), reader, threads):
        if writer.tokens >= MOST_SHARD_TOKENS:
            shards.append(writer.close())
            writer = ShardWriter(folder / str(len(shards)), tokenizer.vocab_size, file.reading.kind)
        writer.append(encoded)
        for label, place in zip(encoded.labels, encoded.places, strict=False):
            uses.setdefault(label, [0, *place])[0] += 1
        if len(uses) > labels.MOST_LABELS:
            raise labels.too_many(file)
    return findings(reader) | {"shards": [*shards, writer.close()], "labels": uses}

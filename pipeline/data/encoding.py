"""Turns one piece into shards: one, unless the piece is a very large compressed file."""

from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from pipeline.data import holdout
from pipeline.data.columns import ColumnWriter
from pipeline.data.pieces import Piece, findings
from pipeline.data.reading.model import Passages
from pipeline.data.reading.reader import Reader
from pipeline.data.tokenizer import Ids, Tokenizer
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


def encode_passages(tokenizer: Tokenizer, passages: Passages) -> Encoded:
    ids, offsets = tokenizer.encode_all(passages.texts)
    bounds = offsets.tolist()
    blocks: list[bytes] = []
    stops: list[int] = []
    for index, data in enumerate(passages.encoded):
        parts = holdout.blocks_of(data)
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
    return Encoded(joined, ends + np.arange(1, len(ends) + 1), table)


class ShardWriter:
    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.tokens = ColumnWriter(folder / "tokens", "<u2" if vocab_size <= 1 << 16 else "<u4")
        self.offsets = ColumnWriter(folder / "offsets", "<i8")
        self.blocks = ColumnWriter(folder / "blocks", "<u8", 3)
        self.offsets.append(np.zeros(1))
        self.text_bytes = 0

    def append(self, encoded: Encoded) -> None:
        encoded.blocks[:, STOP] += np.uint64(self.tokens.rows)
        self.offsets.append(self.tokens.rows + encoded.document_stops)
        self.blocks.append(encoded.blocks)
        self.tokens.append(encoded.ids)
        self.text_bytes += int(encoded.blocks[:, holdout.BYTES].sum())

    def close(self) -> dict[str, Any]:
        writers = {"tokens": self.tokens, "offsets": self.offsets, "blocks": self.blocks}
        return {
            "text_bytes": self.text_bytes,
            "columns": {name: asdict(each.close()) for name, each in writers.items()},
        }


def encode_piece(tokenizer: Tokenizer, piece: Piece, folder: Path, threads: int) -> dict[str, Any]:
    """Its shards are the folders 0, 1 and so on."""
    reader = Reader(piece.spans)
    shards: list[dict[str, Any]] = []
    writer = ShardWriter(folder / "0", tokenizer.vocab_size)
    for encoded in in_threads(partial(encode_passages, tokenizer), reader, threads):
        if writer.tokens.rows >= MOST_SHARD_TOKENS:
            shards.append(writer.close())
            writer = ShardWriter(folder / str(len(shards)), tokenizer.vocab_size)
        writer.append(encoded)
    return findings(reader) | {"shards": [*shards, writer.close()]}

"""Turns the choice of held-out text into ranges of the token sequence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data import holdout
from pipeline.data.holdout import BYTES, HASH
from pipeline.data.pieces import STOP
from pipeline.data.shards import TokenSequence
from pipeline.data.tokenizer import Tokenizer

# With each block's start put before its stop.
RANGE = slice(STOP, STOP + 2)


class Split(NamedTuple):
    heldout: NDArray  # (n, 2): each held-out text once
    skipped: NDArray  # (n, 2), in order: all that training must not read
    heldout_bytes: int
    copies_of_val: int = 0


def split(sequence: TokenSequence, tokenizer: Tokenizer) -> Split:
    """Shards of validation text, if there are any, come last."""
    train_shards = sum(not shard.is_val for shard in sequence.shards)
    if train_shards < len(sequence.shards):
        return split_by_val(sequence, train_shards)
    total_bytes = sum(shard.text_bytes for shard in sequence.shards)
    held = holdout.choose(block_tables(sequence, range(train_shards)), total_bytes)
    if not len(held):
        return split_off_tail(sequence, tokenizer)
    once = holdout.first_copies(held)
    return Split(in_order(once), in_order(held), int(once[:, BYTES].sum()))


def split_by_val(sequence: TokenSequence, train_shards: int) -> Split:
    val = np.concatenate(list(block_tables(sequence, range(train_shards, len(sequence.shards)))))
    tables = block_tables(sequence, range(train_shards))
    copies = np.concatenate([table[np.isin(table[:, HASH], val[:, HASH])] for table in tables])
    skipped = np.concatenate([in_order(copies), [[sequence.starts[train_shards], len(sequence)]]])
    documents = np.array(list(sequence.document_ranges(train_shards)))
    return Split(documents, skipped, int(val[:, BYTES].sum()), len(copies))


def split_off_tail(sequence: TokenSequence, tokenizer: Tokenizer) -> Split:
    """For text with too few distinct blocks to choose among, such as one page."""
    stop = len(sequence)
    start = stop - 1 - min(int(holdout.SHARE * stop), holdout.MOST_BYTES)
    ids = sequence.read(start, stop)
    cuts = start + 1 + np.flatnonzero(ids == tokenizer.end_id)
    documents = np.column_stack([[start, *cuts[:-1]], cuts])
    text = tokenizer.decode(ids[ids != tokenizer.end_id].tolist())
    return Split(documents, np.array([[start, stop]]), len(text.encode()))


def block_tables(sequence: TokenSequence, shards: range) -> Iterator[holdout.Table]:
    """Each shard's blocks as rows of hash, bytes, start and stop, the last two in the whole sequence."""
    for index in shards:
        table = sequence.map_column(index, "blocks")
        edges = np.insert(table[:, STOP], 0, 0) + np.uint64(sequence.starts[index])
        yield np.column_stack([table[:, :STOP], edges[:-1], edges[1:]])


def in_order(table: holdout.Table) -> NDArray:
    ranges = table[:, RANGE].astype(np.int64)
    return ranges[np.lexsort((ranges[:, 1], ranges[:, 0]))]

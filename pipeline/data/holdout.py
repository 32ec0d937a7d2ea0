"""Which text is held out: the blocks with the lowest content hashes, and every copy of them.

A block is a whole document, or a few thousand bytes of a long one. Neither the seed, the tokenizer nor the
order of the files has any say.
"""

from collections.abc import Iterable, Iterator
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from pipeline.data.reading.model import Passages

SHARE = 0.05
MOST_BYTES = 2 << 20
# Where blocks are few or repeated, the share may overshoot up to this.
MOST_SHARE = 0.25

LONG_DOCUMENT = 16_384
MEAN_BLOCK = 4096
LEAST_BLOCK = 256
LONGEST_BLOCK = 8 * MEAN_BLOCK
MULTIPLIERS = np.array([0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93], np.uint64)

# Columns of a table with one row per block. Others may follow them.
HASH, BYTES = 0, 1
Table = NDArray[np.uint64]


def blocks_of(data: bytes) -> list[bytes]:
    if len(data) <= LONG_DOCUMENT:
        return [data]
    blocks = []
    start = 0
    for stop in [*chosen_line_ends(data), len(data)]:
        while stop - start > LONGEST_BLOCK:
            cut = forced_cut(data, start + MEAN_BLOCK)
            blocks.append(data[start:cut])
            start = cut
        blocks.append(data[start:stop])
        start = stop
    return blocks


def blocks_in(passages: Passages) -> Iterator[list[bytes]]:
    """Those of each document. An example is never cut."""
    is_examples = bool(passages.targets or passages.labels)
    return ([data] if is_examples else blocks_of(data) for data in passages.encoded)


def chosen_line_ends(data: bytes) -> list[int]:
    """The 32 bytes before a line end decide, so a repeated passage is cut alike wherever it stands."""
    ends = (np.frombuffer(data, np.uint8) == ord("\n")).nonzero()[0] + 1
    lengths = ends.copy()
    lengths[1:] -= ends[:-1]
    inner = slice(*ends.searchsorted([LEAST_BLOCK, len(data) - LEAST_BLOCK]))
    ends, lengths = ends[inner], lengths[inner]
    stretches = np.ndarray((len(data) - 31,), "V32", data, strides=(1,))  # one at every byte
    words: Table = stretches[ends - 32].view("<u8").reshape(-1, 4)
    mixed = (words ^ words >> np.uint64(29)) @ MULTIPLIERS >> np.uint64(40)
    chosen = ends[mixed % np.uint64(MEAN_BLOCK) < lengths].tolist()
    return [end for before, end in pairwise([0, *chosen]) if end - before >= LEAST_BLOCK]


def forced_cut(data: bytes, position: int) -> int:
    """The next line end if one is near, else the next space, else the next character."""
    for separator, after in ((b"\n", 1), (b" ", 0)):
        if (found := data.find(separator, position, position + MEAN_BLOCK)) >= 0:
            return found + after
    while data[position] & 0xC0 == 0x80:
        position += 1
    return position


def table_of(blocks: list[bytes]) -> Table:
    hashes = np.fromiter(map(xxh3_64_intdigest, blocks), np.uint64, len(blocks))
    return np.stack([hashes, np.fromiter(map(len, blocks), np.uint64, len(blocks))], axis=1)


def first_copies(table: Table) -> Table:
    return table[np.unique(table[:, HASH], return_index=True)[1]]


def choose(tables: Iterable[Table], total_bytes: int) -> Table:
    """The rows to hold out, by rising hash. There are none if each choice would take too much of the text."""
    held: Table | None = None
    cutoff = np.uint64(2**64 - 1)
    for table in tables:
        table = table[table[:, HASH] <= cutoff]
        held = table if held is None else np.concatenate([held, table])
        held = held[np.argsort(held[:, HASH], kind="stable")]
        for rows, budget in ((held, SHARE * total_bytes), (first_copies(held), MOST_BYTES)):
            if (enough := np.searchsorted(rows[:, BYTES].cumsum(), budget)) < len(rows):
                cutoff = min(cutoff, rows[enough, HASH])
        held = held[held[:, HASH] <= cutoff]
    assert held is not None
    return held if held[:, BYTES].sum() <= MOST_SHARE * total_bytes else held[held[:, HASH] < cutoff]

"""Turns the choice of held-out text into ranges of the token sequence."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_hexdigest

from pipeline.data import holdout
from pipeline.data.corpus import VAL
from pipeline.data.holdout import BYTES, HASH
from pipeline.data.sharding.encoding import STOP
from pipeline.data.sharding.shards import TokenSequence
from pipeline.data.tokenizing.tokenizer import Tokenizer

# With each block's start put before its stop.
RANGE = slice(STOP, STOP + 2)
NO_RANGES = np.zeros((0, 2), np.int64)


class Split(NamedTuple):
    ranges: dict[str, NDArray]  # heldout, skipped and dropped: rows of start and stop, in order
    heldout_bytes: dict[int, int]  # by source
    digest: str  # of the text that makes up the held-out loss, whatever the tokenizer


def split(sequence: TokenSequence, tokenizer: Tokenizer) -> Split:
    """The validation text is held out if there is any. Otherwise, and in any mixture, part of each source is."""
    sources = sequence.sources()
    val = sources.pop(VAL, None)
    heldout, skipped, hashes, heldout_bytes = [NO_RANGES], [NO_RANGES], [np.zeros(0, np.uint64)], {}
    dropped, scored = NO_RANGES, []
    for source, shards in sources.items() if val is None or len(sources) > 1 else ():
        total_bytes = sum(sequence.shards[index].text_bytes for index in shards)
        held = holdout.first_copies(holdout.choose(block_tables(sequence, shards), total_bytes))
        if len(held):
            ranges, heldout_bytes[source] = in_order(held[:, RANGE]), int(held[:, BYTES].sum())
            hashes.append(held[:, HASH])
            scored.append(held[:, HASH])
        else:
            ranges, heldout_bytes[source] = tail_of(sequence, shards, tokenizer)
            skipped.append(ranges)
            scored.append(
                holdout.table_of([tokenizer.decode(sequence.read(*each).tolist()).encode() for each in ranges])[:, HASH]
            )
        heldout.append(ranges)
    training_shards = range(val.start if val else len(sequence.shards))
    if val:
        blocks = np.concatenate(list(block_tables(sequence, val)))
        heldout.append(np.array(list(sequence.document_ranges(val))))
        scored = [blocks[:, HASH]]
        heldout_bytes[VAL] = int(blocks[:, BYTES].sum())
        skipped.append(copies(sequence, training_shards, blocks[:, HASH]))
        dropped = documents_within(sequence, training_shards, merged(skipped[-1]))
    # Whichever source holds a text out, no source trains on it.
    skipped.append(copies(sequence, training_shards, np.concatenate(hashes)))
    ranges_by_name = {
        "heldout": np.concatenate(heldout),
        "skipped": merged(np.concatenate(skipped)),
        "dropped": dropped,
    }
    return Split(ranges_by_name, heldout_bytes, xxh3_64_hexdigest(np.sort(np.concatenate(scored)).tobytes()))


def tail_of(sequence: TokenSequence, shards: range, tokenizer: Tokenizer) -> tuple[NDArray, int]:
    """For text with too few distinct blocks to choose among, such as one page: its last documents, and their bytes."""
    first, stop = int(sequence.starts[shards.start]), int(sequence.starts[shards.stop])
    start = max(stop - 1 - min(max(int(holdout.SHARE * (stop - first)), 1), holdout.MOST_BYTES), first)
    ids = sequence.read(start, stop)
    cuts = start + 1 + np.flatnonzero(ids == tokenizer.end_id)
    text = tokenizer.decode(ids[ids != tokenizer.end_id].tolist())
    return np.column_stack([[start, *cuts[:-1]], cuts]), len(text.encode())


def block_tables(sequence: TokenSequence, shards: range) -> Iterator[holdout.Table]:
    """Each shard's blocks as rows of hash, bytes, start and stop, the last two in the whole sequence."""
    for index in shards:
        table = sequence.map_column(index, "blocks")
        edges = np.insert(table[:, STOP], 0, 0) + np.uint64(sequence.starts[index])
        yield np.column_stack([table[:, :STOP], edges[:-1], edges[1:]])


def copies(sequence: TokenSequence, shards: range, hashes: NDArray[np.uint64]) -> NDArray:
    tables = block_tables(sequence, shards) if len(hashes) else ()
    return np.concatenate([NO_RANGES, *(in_order(t[np.isin(t[:, HASH], hashes), RANGE]) for t in tables)])


def documents_within(sequence: TokenSequence, shards: range, ranges: NDArray) -> NDArray:
    found, start = [NO_RANGES], 0
    for index in shards if len(ranges) else ():
        edges = np.insert(sequence.map_column(index, "offsets")[1:] + sequence.starts[index], 0, start)
        documents, start = np.column_stack([edges[:-1], edges[1:]]), edges[-1]
        before = np.searchsorted(ranges[:, 0], documents[:, 0], side="right") - 1
        found.append(documents[(before >= 0) & (ranges[before, 1] >= documents[:, 1])])
    return np.concatenate(found)


def in_order(ranges: NDArray) -> NDArray:
    return ranges[np.argsort(ranges[:, 0], kind="stable")].astype(np.int64)


def merged(ranges: NDArray) -> NDArray:
    """In order, with those that touch or overlap made one."""
    if not len(ranges):
        return NO_RANGES
    ranges = in_order(ranges)
    reach = np.maximum.accumulate(ranges[:, 1])
    breaks = np.flatnonzero(ranges[1:, 0] > reach[:-1])
    return np.column_stack([ranges[[0, *breaks + 1], 0], reach[[*breaks, -1]]])

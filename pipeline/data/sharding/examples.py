"""Shards of pairs or of labelled text, read an example at a time. An example is stored as one document."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.sharding.shards import Shards


class Example(NamedTuple):
    """Its ids have no special tokens."""

    ids: NDArray
    target: NDArray | None = None
    label: str | None = None


def side_lengths(stored: NDArray, source_lengths: NDArray | None) -> NDArray:
    """(sides, N): what the model reads of examples that take `stored` ids. [CLS] is not among those."""
    return (stored + 1)[None] if source_lengths is None else np.stack([source_lengths + 1, stored - source_lengths - 1])


class Examples:
    """They are numbered through all of the shards. Memory goes by the held-out examples, not by the others."""

    def __init__(self, shards: Shards) -> None:
        self.shards, self.sequence, self.is_pairs = shards, shards.sequence, shards.kind == "pairs"
        self.firsts = np.cumsum([0, *(shard.documents for shard in self.sequence.shards)])

    def ended_by(self, places: NDArray) -> NDArray:
        """How many examples end at or before each of these places in the token sequence."""
        counts = np.zeros_like(places)
        for index, within, inside in self.by_shard(places, self.sequence.starts):
            counts[inside] = self.firsts[index] + self.sequence.column(index, "offsets")[1:].searchsorted(
                within, "right"
            )
        return counts

    def by_shard(self, values: NDArray, firsts: NDArray) -> Iterator[tuple[int, NDArray, NDArray]]:
        owners = firsts[:-1].searchsorted(values, side="right") - 1
        for index in np.unique(owners).tolist():
            yield index, values[owners == index] - firsts[index], owners == index

    @cached_property
    def stretches(self) -> NDArray:
        """Rows of start and stop: the examples that training reads."""
        return self.ended_by(self.shards.training[0].stretches)

    @cached_property
    def stretch_starts(self) -> NDArray:
        return np.cumsum([0, *np.diff(self.stretches).ravel()])

    @property
    def training_count(self) -> int:
        return int(self.stretch_starts[-1])

    def training(self, positions: NDArray) -> NDArray:
        """The numbers of these training examples, counted from the first."""
        owners = self.stretch_starts.searchsorted(positions, side="right") - 1
        return self.stretches[owners, 0] + positions - self.stretch_starts[owners]

    def heldout(self, source: int) -> NDArray:
        ranges = self.ended_by(self.sequence.within(self.shards.ranges["heldout"], self.shards.sources[source]))
        return np.concatenate([np.arange(*each) for each in ranges])

    def lengths(self, numbers: NDArray) -> NDArray:
        """(sides, N), with the special tokens, before any cut."""
        lengths = np.zeros((1 + self.is_pairs, len(numbers)), np.int64)
        for index, rows, inside in self.by_shard(numbers, self.firsts):
            offsets = self.sequence.column(index, "offsets")
            sources = self.sequence.column(index, "source_lengths")[rows] if self.is_pairs else None
            lengths[:, inside] = side_lengths(offsets[rows + 1] - offsets[rows], sources)
        return lengths

    def measure(self, context: int, at_once: int = 1 << 20) -> tuple[int, int]:
        """The training tokens that fit this context, and the examples that are cut for it."""
        tokens = cut = 0
        for first in range(0, self.training_count, at_once):
            lengths = self.lengths(self.training(np.arange(first, min(first + at_once, self.training_count))))
            tokens, cut = tokens + int(lengths.clip(max=context).sum()), cut + int((lengths > context).any(0).sum())
        return tokens, cut

    def __getitem__(self, number: int) -> Example:
        index = int(self.firsts.searchsorted(number, side="right")) - 1
        row = number - self.firsts[index]
        start, stop = self.sequence.column(index, "offsets")[row : row + 2]
        ids = self.sequence.column(index, "tokens")[start : stop - 1].astype(np.int64)
        if not self.is_pairs:
            return Example(ids, label=self.sequence.shards[index].labels[self.sequence.column(index, "labels")[row]])
        cut = self.sequence.column(index, "source_lengths")[row]
        return Example(ids[:cut], ids[cut + 1 :])

    def __iter__(self) -> Iterator[Example]:
        """In input order, the held-out ones included."""
        dropped = set(self.ended_by(self.shards.ranges["dropped"][:, 0]).tolist())
        return (self[number] for number in range(self.firsts[-1]) if number not in dropped)

"""Samples of uneven length: sorted, padded and scored. In plain text, each token of a document is predicted once."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.layers.head import UNSCORED
from pipeline.data.sharding.shards import Shards

# Of one forward pass.
Arguments = tuple[Any, ...]


class Sample(Protocol):
    @property
    def length(self) -> int: ...

    @property
    def scored(self) -> int: ...


AnySample = TypeVar("AnySample", bound=Sample)


class Score(NamedTuple):
    nats: float
    tokens: int
    text_bytes: float

    @classmethod
    def pooled(cls, scores: Iterable["Score"]) -> "Score":
        return cls(*map(sum, zip(*scores, strict=True)))

    @property
    def loss(self) -> float:
        return self.nats / self.tokens

    @property
    def bpb(self) -> float:
        return self.nats / math.log(2) / self.text_bytes


class Window(NamedTuple):
    ids: NDArray
    given: int = 1  # These first ones are only read.

    @property
    def length(self) -> int:
        return len(self.ids) - 1

    @property
    def scored(self) -> int:
        return len(self.ids) - self.given


class Windowing(NamedTuple):
    lead_id: int
    context: int
    stride: int

    def of_document(self, ids: NDArray) -> Iterator[Window]:
        return self.cut(Window(np.insert(ids, 0, self.lead_id)))

    def cut(self, whole: Window) -> Iterator[Window]:
        """Each begins `stride` ids after the last, and scores what that one did not reach."""
        start, done = 0, whole.given
        while done < len(whole.ids):
            ids = whole.ids[start : start + self.context + 1]
            if start + len(ids) > done:
                yield Window(ids, done - start)
            start, done = start + self.stride, max(start + len(ids), done)


def stacked(rows: Sequence[NDArray], filler: int = 0) -> Tensor:
    """Padded on the right. A rank with no samples still makes a pass, over one row of the filler."""
    table = np.full((len(rows) or 1, max(map(len, rows), default=1)), filler, np.int64)
    for index, row in enumerate(rows):
        table[index, : len(row)] = row
    return torch.from_numpy(table)


def moved(arguments: Arguments, device: torch.device) -> Arguments:
    return tuple(each if each is None else each.to(device, non_blocking=True) for each in arguments)


def lengths_of(rows: Sequence[NDArray]) -> Tensor:
    return torch.tensor(list(map(len, rows)) or [1])


def padded(windows: Sequence[Window]) -> Arguments:
    """Inputs and targets."""
    targets = stacked([ids[1:] for ids, _ in windows], UNSCORED)
    for row, window in enumerate(windows):
        targets[row, : window.given - 1] = UNSCORED
    return stacked([ids[:-1] for ids, _ in windows]), targets


def groups(lengths: list[int], tokens: int, ranks: int = 1) -> Iterator[slice]:
    """Of rows in falling order of length: those that go together, about `tokens` for each rank."""
    first = 0
    while first < len(lengths):
        last = first + ranks * max(tokens // lengths[first], 1)
        yield slice(first, last)
        first = last


def in_passes(samples: list[AnySample], tokens: int, rank: int, ranks: int) -> Iterator[list[AnySample]]:
    """One rank's share of samples that are in falling order of length. Every rank gets as many lists."""
    return (samples[group][rank::ranks] for group in groups([each.length for each in samples], tokens, ranks))


class HeldOut:
    def __init__(
        self, samples: Iterable[Sample], text_bytes: float, collate: Callable[..., Arguments] = padded
    ) -> None:
        """With no `text_bytes`, the loss is not that of a text, and has no bits per byte."""
        self.samples = sorted(samples, key=lambda sample: -sample.length)
        self.tokens = sum(sample.scored for sample in self.samples)
        self.text_bytes, self.collate = text_bytes, collate

    @classmethod
    def of_shards(cls, shards: Shards, source: int, windowing: Windowing, most_tokens: int | None = None) -> "HeldOut":
        """Past `most_tokens`, windows are taken at even intervals, with their share of the bytes."""
        windows = [window for ids in shards.heldout_documents(source) for window in windowing.of_document(ids)]
        whole = cls(windows, shards.manifest.heldout_bytes[source])
        if most_tokens is None or whole.tokens <= most_tokens:
            return whole
        part = cls(windows[:: math.ceil(whole.tokens / most_tokens)], 0)
        part.text_bytes = whole.text_bytes * part.tokens / whole.tokens
        return part

    def batches(self, tokens: int, rank: int = 0, ranks: int = 1) -> Iterator[Arguments]:
        return map(self.collate, in_passes(self.samples, tokens, rank, ranks))

    def score(self, nats: float) -> Score:
        return Score(nats, self.tokens, self.text_bytes)

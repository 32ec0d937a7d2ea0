"""Scores text: each document follows an end-of-text id, and each of its tokens is predicted once."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.layers.head import UNSCORED
from pipeline.data.shards import Shards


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


def padded(windows: list[Window], length: int) -> tuple[Tensor, Tensor]:
    """Inputs and targets. With no windows there is still a row, with nothing scored."""
    inputs = np.zeros((max(len(windows), 1), length), np.int64)
    targets = np.full_like(inputs, UNSCORED)
    for row, (ids, given) in enumerate(windows):
        inputs[row, : len(ids) - 1], targets[row, given - 1 : len(ids) - 1] = ids[:-1], ids[given:]
    return torch.from_numpy(inputs), torch.from_numpy(targets)


def groups(lengths: list[int], tokens: int, ranks: int = 1) -> Iterator[slice]:
    """Of rows in falling order of length: those that go together, about `tokens` for each rank."""
    first = 0
    while first < len(lengths):
        last = first + ranks * max(tokens // lengths[first], 1)
        yield slice(first, last)
        first = last


class HeldOut:
    def __init__(self, windows: Iterable[Window], text_bytes: float) -> None:
        self.windows = sorted(windows, key=lambda window: -len(window.ids))
        self.tokens = sum(window.scored for window in self.windows)
        self.text_bytes = text_bytes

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

    def batches(self, tokens: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Every rank gets as many batches, if need be with nothing scored."""
        lengths = [len(window.ids) - 1 for window in self.windows]
        for group in groups(lengths, tokens, ranks):
            yield padded(self.windows[group][rank::ranks], lengths[group.start])

    def score(self, nats: float) -> Score:
        return Score(nats, self.tokens, self.text_bytes)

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


def windows_of(documents: Iterable[NDArray], end_id: int, context: int) -> Iterator[NDArray]:
    """Each has up to `context` targets, after one id that is only read."""
    for ids in documents:
        led = np.insert(ids, 0, end_id)
        yield from (led[start : start + context + 1] for start in range(0, len(ids), context))


class HeldOut:
    def __init__(self, windows: Iterable[NDArray], text_bytes: float, context: int) -> None:
        self.windows = sorted(windows, key=len, reverse=True)
        self.tokens = sum(len(window) - 1 for window in self.windows)
        self.text_bytes, self.context = text_bytes, context

    @classmethod
    def of_shards(cls, shards: Shards, source: int, context: int, most_tokens: int | None = None) -> "HeldOut":
        """Past `most_tokens`, windows are taken at even intervals, with their share of the bytes."""
        windows = list(windows_of(shards.heldout_documents(source), shards.manifest.end_id, context))
        whole = cls(windows, shards.manifest.heldout_bytes[source], context)
        if most_tokens is None or whole.tokens <= most_tokens:
            return whole
        part = cls(windows[:: math.ceil(whole.tokens / most_tokens)], 0, context)
        part.text_bytes = whole.text_bytes * part.tokens / whole.tokens
        return part

    def batches(self, full_rows: int, rank: int = 0, ranks: int = 1) -> Iterator[tuple[Tensor, Tensor]]:
        """Windows of like length go together. Every rank gets as many batches, if need be with nothing scored."""
        first = 0
        while first < len(self.windows):
            length = len(self.windows[first]) - 1
            last = first + ranks * (full_rows * self.context // length)
            mine = self.windows[first + rank : last : ranks]
            inputs = np.zeros((max(len(mine), 1), length), np.int64)
            targets = np.full_like(inputs, UNSCORED)
            for row, window in enumerate(mine):
                inputs[row, : len(window) - 1], targets[row, : len(window) - 1] = window[:-1], window[1:]
            yield torch.from_numpy(inputs), torch.from_numpy(targets)
            first = last

    def score(self, nats: float) -> Score:
        return Score(nats, self.tokens, self.text_bytes)

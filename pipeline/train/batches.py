"""Next-token batches: this rank's slice of each step, read ahead of the step that needs it."""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models.layers.head import UNSCORED
from pipeline.data.shards import Shards
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoint import Origin
from pipeline.train.mixture import Mixture
from pipeline.train.order import window_starts
from pipeline.train.shortlist import shortlist
from pipeline.train.world import World

STEPS_AHEAD = 2


class Batch(NamedTuple):
    passes: list[tuple[Tensor, ...]]  # the model's arguments for each forward pass
    targets: int  # scored positions in the whole step, over all ranks


class NextTokenBatches:
    def __init__(self, shards: Shards, recipe: Recipe, world: World, origin: Origin) -> None:
        self.shards, self.seed, self.world = shards, recipe.seed, world
        self.mixture = Mixture(recipe.data.shares())
        self.mixed_from = origin.mixed_from
        self.taken = [origin.taken.get(source, 0) for source in shards.fingerprints]
        self.context, self.shortlist_size = recipe.model.context, recipe.train.shortlist
        self.vocab_size = recipe.model.config(shards.manifest.vocab_size).vocab_size
        self.sequences = recipe.train.batch_tokens // self.context
        # Every rank makes as many passes, all of one shape. Unscored rows fill the gaps.
        share = math.ceil(self.sequences / world.size)
        self.passes = math.ceil(share / recipe.train.micro_batch)
        self.rows = math.ceil(share / self.passes)

    def windows(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        windows = np.zeros((len(samples), self.context + 1), np.int64)
        sources, numbers = self.mixture.locate(samples)
        for source in np.unique(sources).tolist():
            rows, text = np.flatnonzero(sources == source), self.shards.training[source]
            starts = window_starts(self.taken[source] + numbers[rows], text.tokens, self.context, self.seed)
            windows[rows] = [text.read(start, self.context + 1) for start in starts.tolist()]
        return windows

    def at(self, step: int) -> Batch:
        samples = (step - 1 - self.mixed_from) * self.sequences + np.arange(self.sequences)
        own = slice(self.world.rank, None, self.world.size)
        windows = self.windows(samples[own])
        inputs, targets = self.split(windows[:, :-1], 0), self.split(windows[:, 1:], UNSCORED)
        passes: list[tuple[Tensor, ...]] = list(zip(inputs, targets, strict=True))
        # From the whole step's text, so that it is the same in every layout.
        if self.shortlist_size and (
            listed := shortlist(self.windows(samples)[:, 1:], self.vocab_size, self.shortlist_size, [self.seed, step])
        ):
            ids, counts = self.pinned(listed.ids), self.pinned(listed.counts)
            places = self.split(listed.places[own], UNSCORED)
            passes = [(*each, ids, counts) for each in zip(inputs, places, strict=True)]
        return Batch(passes, self.sequences * self.context)

    def split(self, rows: NDArray[np.int64], filler: int) -> tuple[Tensor, ...]:
        filled = np.pad(rows, ((0, self.passes * self.rows - len(rows)), (0, 0)), constant_values=filler)
        return self.pinned(filled).split(self.rows)

    def pinned(self, array: NDArray) -> Tensor:
        if self.world.device.type != "cuda":
            return torch.from_numpy(array)
        torch.cuda.set_device(self.world.device)  # A new thread starts on the first GPU.
        return torch.from_numpy(array).pin_memory()

    def starting_at(self, first_step: int) -> Generator[Batch]:
        with ThreadPoolExecutor(1) as reader:
            ahead = deque(reader.submit(self.at, first_step + offset) for offset in range(STEPS_AHEAD))
            for step in count(first_step + STEPS_AHEAD):
                ahead.append(reader.submit(self.at, step))
                yield ahead.popleft().result()

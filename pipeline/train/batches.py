"""Next-token batches: this rank's slice of each step, read ahead of the step that needs it."""

import math
from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from models.layers.head import UNSCORED
from pipeline.data.shards import Shards
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoint import Origin
from pipeline.train.mixture import Mixture
from pipeline.train.order import window_starts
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
        self.context = recipe.model.context
        self.sequences = recipe.train.batch_tokens // self.context
        # Every rank makes as many passes, all of one shape. Unscored rows fill the gaps.
        share = math.ceil(self.sequences / world.size)
        self.passes = math.ceil(share / recipe.train.micro_batch)
        self.rows = math.ceil(share / self.passes)

    def at(self, step: int) -> Batch:
        first = (step - 1 - self.mixed_from) * self.sequences
        samples = np.arange(first + self.world.rank, first + self.sequences, self.world.size)
        inputs = np.zeros((self.passes * self.rows, self.context), np.int64)
        targets = np.full_like(inputs, UNSCORED)
        sources, numbers = self.mixture.locate(samples)
        for source in np.unique(sources).tolist():
            rows, text = np.flatnonzero(sources == source), self.shards.training[source]
            starts = window_starts(self.taken[source] + numbers[rows], text.tokens, self.context, self.seed)
            for row, start in zip(rows, starts.tolist(), strict=True):
                window = text.read(start, self.context + 1)
                inputs[row], targets[row] = window[:-1], window[1:]
        both = [torch.from_numpy(array) for array in (inputs, targets)]
        if self.world.device.type == "cuda":
            torch.cuda.set_device(self.world.device)  # A new thread starts on the first GPU.
            both = [tensor.pin_memory() for tensor in both]
        passes = list(zip(*(tensor.split(self.rows) for tensor in both), strict=True))
        return Batch(passes, self.sequences * self.context)

    def starting_at(self, first_step: int) -> Generator[Batch]:
        with ThreadPoolExecutor(1) as reader:
            ahead = deque(reader.submit(self.at, first_step + offset) for offset in range(STEPS_AHEAD))
            for step in count(first_step + STEPS_AHEAD):
                ahead.append(reader.submit(self.at, step))
                yield ahead.popleft().result()

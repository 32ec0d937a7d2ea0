"""Steps that are made of windows of plain text, from one source or a mixture."""

import math

import numpy as np
from numpy.typing import NDArray

from pipeline.data.sharding.shards import Shards
from pipeline.objectives.mixture import Mixture
from pipeline.objectives.order import window_starts
from pipeline.objectives.source import Source
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World


class WindowSource(Source):
    def __init__(self, shards: Shards, recipe: Recipe, world: World, origin: Origin) -> None:
        super().__init__(shards, recipe, world, origin)
        self.train, self.mixture = recipe.train, Mixture(recipe.data.shares())
        self.taken = [origin.taken.get(source, 0) for source in shards.fingerprints]
        self.sequences = recipe.train.batch_tokens // self.context
        self.own = slice(world.rank, None, world.size)
        share = math.ceil(self.sequences / world.size)
        self.passes = math.ceil(share / recipe.train.micro_batch)
        self.rows = math.ceil(share / self.passes)

    def samples_at(self, step: int) -> NDArray[np.int64]:
        """Their numbers, for all ranks."""
        return (step - 1 - self.origin.mixed_from) * self.sequences + np.arange(self.sequences)

    def windows(self, samples: NDArray[np.int64]) -> NDArray[np.int64]:
        windows = np.zeros((len(samples), self.context + 1), np.int64)
        sources, numbers = self.mixture.locate(samples)
        for source in np.unique(sources).tolist():
            rows, text = np.flatnonzero(sources == source), self.shards.training[source]
            starts = window_starts(self.taken[source] + numbers[rows], text.tokens, self.context, self.seed)
            windows[rows] = [text.read(start, self.context + 1) for start in starts.tolist()]
        return windows

"""Steps that are made of pairs or of labelled texts, of about one length and of about `train.batch_tokens` in all."""

import math
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from pipeline.data.sharding.examples import Examples
from pipeline.data.sharding.shards import Shards
from pipeline.objectives.framing import FRAMINGS
from pipeline.objectives.heldout import HeldOut, in_passes
from pipeline.objectives.order import ROUNDS, permute
from pipeline.objectives.source import Batch, Source
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World

# An epoch is shuffled, and then the examples of this many steps at a time are sorted by length.
POOL_STEPS = 32


def even_cuts(sizes: NDArray, parts: int) -> NDArray:
    """Where to cut, so that the parts have about the same sum and none is empty."""
    before = np.arange(1, parts)
    cuts = sizes.cumsum().searchsorted(before * sizes.sum() / parts, side="right")
    return np.maximum.accumulate((cuts - before).clip(0, len(sizes) - parts)) + before


class ExampleBatches(Source):
    def __init__(self, shards: Shards, recipe: Recipe, world: World, origin: Origin) -> None:
        super().__init__(shards, recipe, world, origin)
        self.examples, self.rows = Examples(shards), recipe.train.micro_batch
        self.framing = FRAMINGS[shards.kind](shards.tokenizer, self.config)
        steps = self.examples.measure(self.context)[0] // recipe.train.batch_tokens
        self.epoch_steps = min(max(steps, 1), self.examples.training_count)
        self.pool = lru_cache(1)(self.steps_of_pool)

    def steps_of_pool(self, epoch: int, first_step: int) -> list[NDArray]:
        count, stop_step = self.examples.training_count, min(first_step + POOL_STEPS, self.epoch_steps)
        keys = np.random.SeedSequence([self.seed, epoch]).generate_state(ROUNDS, np.uint64)
        positions = np.arange(first_step * count // self.epoch_steps, stop_step * count // self.epoch_steps)
        numbers = self.examples.training(permute(positions, count, keys.astype(np.uint64)))
        lengths = self.examples.lengths(numbers).clip(max=self.context)
        order = np.lexsort([lengths[0] - lengths[-1], lengths.max(axis=0)])
        steps = np.split(numbers[order], even_cuts(lengths.sum(axis=0)[order], stop_step - first_step))
        return [steps[index] for index in np.random.default_rng([self.seed, epoch, first_step]).permutation(len(steps))]

    def numbers_at(self, step: int) -> NDArray:
        epoch, within = divmod(step - 1 - self.origin.mixed_from, self.epoch_steps)
        return self.pool(epoch, within - within % POOL_STEPS)[within % POOL_STEPS]

    def at(self, step: int) -> Batch:
        samples = [self.framing.frame(self.examples[number]) for number in self.numbers_at(step)[::-1]]
        passes = in_passes(samples, self.rows * self.context, self.world.rank, self.world.size)
        return Batch(list(map(self.framing.collate, passes)), sum(each.scored for each in samples))

    def heldout(self, source: int, most_tokens: int) -> HeldOut:
        numbers = self.examples.heldout(source)
        stride = math.ceil(self.examples.lengths(numbers).clip(max=self.context).sum() / most_tokens)
        return self.framing.held([self.framing.frame(self.examples[number]) for number in numbers[::stride]])

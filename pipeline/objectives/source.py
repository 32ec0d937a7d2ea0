"""What the loop asks of an objective: each step's passes, read ahead of need, and something to validate on."""

from collections import deque
from collections.abc import Generator
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from threading import Thread
from typing import NamedTuple

import torch

from pipeline.data.sharding.shards import Shards
from pipeline.errors import UserError
from pipeline.objectives.heldout import Arguments, HeldOut
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World

STEPS_AHEAD = 2


class Batch(NamedTuple):
    passes: list[Arguments]  # Every rank makes as many.
    targets: int  # scored in the whole step, over all ranks


class Source:
    rows: int  # A pass is no larger than this many sequences that fill the context.

    def __init__(self, shards: Shards, recipe: Recipe, world: World, origin: Origin) -> None:
        self.shards, self.seed, self.world, self.origin = shards, recipe.seed, world, origin
        self.config = recipe.model.config(shards.manifest.vocab_size)
        self.context = recipe.model.context

    def at(self, step: int) -> Batch:
        """This rank's share of a step, which depends only on the recipe and the step."""
        raise NotImplementedError

    def heldout(self, source: int, most_tokens: int) -> HeldOut:
        raise NotImplementedError

    def ready(self, step: int) -> Batch:
        batch = self.at(step)
        if self.world.device.type != "cuda":
            return batch
        torch.cuda.set_device(self.world.device)  # A new thread starts on the first GPU.
        pinned = [tuple(each if each is None else each.pin_memory() for each in own) for own in batch.passes]
        return Batch(pinned, batch.targets)

    def starting_at(self, first_step: int) -> Generator[Batch]:
        damage: list[Exception] = []
        if not self.shards.is_quick_to_check:
            Thread(target=self.look_for_damage, args=(damage,), daemon=True).start()
        with ThreadPoolExecutor(1) as reader:
            ahead = deque(reader.submit(self.ready, first_step + offset) for offset in range(STEPS_AHEAD))
            for step in count(first_step + STEPS_AHEAD):
                ahead.append(reader.submit(self.ready, step))
                if damage:
                    raise damage[0]
                yield ahead.popleft().result()

    def look_for_damage(self, found: list[Exception]) -> None:
        """The ranks share the reading, which goes far faster than training does."""
        try:
            self.shards.check(contents=True, share=slice(self.world.rank, None, self.world.size))
        except (UserError, OSError) as error:
            found.append(error)

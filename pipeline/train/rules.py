"""What an optimizer is made of: a rule that updates one rank's flat fp32 shard of a group of parameters."""

from collections.abc import Iterator

import torch
from torch import Tensor

from pipeline.recipe.schema import Train
from pipeline.train.owners import Owners
from pipeline.train.partition import Part, Shapes
from pipeline.train.ranks.world import World

# It rises over this many updates: early on, gradients go stale quickly.
MOMENTUM, MOMENTUM_UPDATES = (0.88, 0.95), 4000

# The kind of tensor, the part of a parameter that it belongs to, and a view of its values.
Held = tuple[str, Part, Tensor]


class Rule:
    """Updates one rank's shard of a group. Checkpoints save what `held` yields."""

    state_names: tuple[str, ...] = ()  # each is a tensor like the weights, which starts at zero

    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        self.weights = weights.detach()
        self.parts = [part for part in parts if part.rank == world.rank]
        self.tensors = {"weights": self.weights} | {name: torch.zeros_like(self.weights) for name in self.state_names}

    def held(self) -> Iterator[Held]:
        for kind, shard in self.tensors.items():
            yield from ((kind, part, part.within(shard)) for part in self.parts)

    def update(self, gradient: Tensor, lr: float, weight_decay: float, updates_done: int) -> None:
        raise NotImplementedError


class MatrixRule(Rule):
    """For an update that needs each matrix whole, which `owners.transform` gives it."""

    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        super().__init__(weights, shapes, parts, train, world)
        self.owners, self.world, self.train = Owners(shapes, parts, world), world, train

    def direction(self, gradient: Tensor, kept: float, updates_done: int) -> Tensor:
        """On the device, where the products belong, even if the shards are on the host."""
        raise NotImplementedError

    def update(self, gradient: Tensor, lr: float, weight_decay: float, updates_done: int) -> None:
        first, last = MOMENTUM
        kept = first + (last - first) * min(updates_done / MOMENTUM_UPDATES, 1)
        direction = self.direction(gradient, kept, updates_done)
        self.weights.mul_(1 - lr * weight_decay).sub_(direction.to(self.weights.device), alpha=lr)

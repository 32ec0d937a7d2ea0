"""Shampoo's update: a matrix whitened on each side by a running covariance of its gradients.

Each side's covariance is taken with the other side already whitened, as in KL-Shampoo (Lin et al., 2025). Only
inverse roots are kept, never eigenvectors, which rounding could turn any way.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from pipeline.recipe.schema import Train
from pipeline.train.optimizers.muon import look_ahead, with_unit_rows
from pipeline.train.partition import Part, Shapes
from pipeline.train.ranks.world import World
from pipeline.train.rules import Held, MatrixRule

NEWEST_SHARE = 0.05
# Added to the eigenvalues, whose mean is 1.
RIDGE = 1e-3
# The roots are taken anew this often, and at each of the first few updates.
ROOT_EVERY, EARLY_UPDATES = 10, 4


class Whitener:
    """For a stack of matrices of one shape. `tensors` is its whole state."""

    def __init__(self, count: int, shape: tuple[int, ...], device: torch.device) -> None:
        self.tensors = {"momentum": torch.zeros(count, *shape, device=device)}
        for side, size in zip(("left", "right"), shape, strict=True):
            for kind in ("covariance", "root"):
                self.tensors[f"{side}_{kind}"] = torch.eye(size, device=device).repeat(count, 1, 1)

    def update(self, gradients: Tensor, kept: float, updates_done: int) -> Tensor:
        """`kept` is the momentum's share. The result is as large as Muon's."""
        state, count = self.tensors, updates_done + 1
        left, right = state["left_root"], state["right_root"]
        share = max(NEWEST_SHARE, 1 / (count + 1))
        for side, seen in (("left", gradients @ right), ("right", gradients.mT @ left)):
            seen = with_unit_rows(seen)
            covariance = state[f"{side}_covariance"].baddbmm_(seen, seen.mT, beta=1 - share, alpha=share)
            if count % ROOT_EVERY == 0 or count <= EARLY_UPDATES:
                values, vectors = torch.linalg.eigh(covariance)
                state[f"{side}_root"].copy_(vectors * (values[:, None].clamp(min=0) + RIDGE).rsqrt() @ vectors.mT)
        return with_unit_rows(left @ look_ahead(gradients, state["momentum"], kept) @ right)


class Optimizer(MatrixRule):
    """A matrix's state is whole, with its owner."""

    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        super().__init__(weights, shapes, parts, train, world)
        self.whiteners = {
            stack: Whitener(len(stack), shape, world.device) for stack, shape in self.owners.stacks.items()
        }

    def held(self) -> Iterator[Held]:
        yield from super().held()
        for stack, whitener in self.whiteners.items():
            for kind, stacked in whitener.tensors.items():
                for name, values in zip(stack, stacked.flatten(1), strict=True):
                    yield kind, Part(name, self.world.rank, 0, len(values), 0), values

    def direction(self, gradient: Tensor, kept: float, updates_done: int) -> Tensor:
        shard = gradient.to(self.world.device)
        self.owners.transform(shard, lambda stack, matrices: self.whiteners[stack].update(matrices, kept, updates_done))
        return shard

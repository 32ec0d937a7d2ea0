"""One optimizer over ZeRO's flat fp32 shards: Muon or Shampoo for the matrices, and AdamW for the rest."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from models.layers.network import Network
from pipeline.recipe.schema import Train
from pipeline.train.muon import look_ahead, orthogonalise
from pipeline.train.owners import Owners
from pipeline.train.partition import Part, Shapes
from pipeline.train.shampoo import Whitener
from pipeline.train.world import World

ADAM_BETAS = (0.8, 0.95)
ADAM_EPSILON = 1e-8
# It rises over this many updates: early on, gradients go stale quickly.
MOMENTUM, MOMENTUM_UPDATES = (0.88, 0.95), 4000

# The kind of tensor, the part of a parameter that it belongs to, and a view of its values.
Held = tuple[str, Part, Tensor]


class Rule:
    """Updates one rank's shard of a group. Checkpoints save what `held` yields."""

    state_names: tuple[str, ...]

    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        self.weights = weights.detach()
        self.parts = [part for part in parts if part.rank == world.rank]
        self.tensors = {"weights": self.weights} | {name: torch.zeros_like(self.weights) for name in self.state_names}

    def held(self) -> Iterator[Held]:
        for kind, shard in self.tensors.items():
            yield from ((kind, part, part.within(shard)) for part in self.parts)

    def update(self, gradient: Tensor, lr: float, weight_decay: float, updates_done: int) -> None:
        raise NotImplementedError


class AdamW(Rule):
    state_names = ("mean", "variance")

    def update(self, gradient: Tensor, lr: float, weight_decay: float, updates_done: int) -> None:
        adamw(
            [self.weights],
            [gradient],
            [self.tensors["mean"]],
            [self.tensors["variance"]],
            [],
            [self.weights.new_full((), updates_done)],
            fused=True,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=lr,
            weight_decay=weight_decay,
            eps=ADAM_EPSILON,
            maximize=False,
        )


class MatrixRule(Rule):
    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        super().__init__(weights, shapes, parts, train, world)
        self.owners, self.world, self.precision = Owners(shapes, parts, world), world, train.precision

    def direction(self, gradient: Tensor, kept: float, updates_done: int) -> Tensor:
        """On the device, where the products belong, even if the shards are on the host."""
        raise NotImplementedError

    def update(self, gradient: Tensor, lr: float, weight_decay: float, updates_done: int) -> None:
        first, last = MOMENTUM
        kept = first + (last - first) * min(updates_done / MOMENTUM_UPDATES, 1)
        direction = self.direction(gradient, kept, updates_done)
        self.weights.mul_(1 - lr * weight_decay).sub_(direction.to(self.weights.device), alpha=lr)


class Muon(MatrixRule):
    state_names = ("momentum",)

    def direction(self, gradient: Tensor, kept: float, updates_done: int) -> Tensor:
        dtype = torch.bfloat16 if self.precision == "bf16" else torch.float32
        ahead = look_ahead(gradient, self.tensors["momentum"], kept).to(self.world.device, dtype)
        self.owners.transform(ahead, lambda _, matrices: orthogonalise(matrices))
        return ahead


class Shampoo(MatrixRule):
    """A matrix's state is whole, with its owner."""

    state_names = ()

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


MATRIX_RULES: dict[str, type[Rule]] = {"muon": Muon, "shampoo": Shampoo, "adamw": AdamW}


class ShardOptimizer(torch.optim.Optimizer):
    """DeepSpeed swaps each group's parameters for a flat shard. `attach` then tells the group what is in it."""

    def __init__(self, model: Network, shapes: Shapes, train: Train, is_spike: Callable[[], bool]) -> None:
        settings: dict[str, tuple[type[Rule], float, float]] = {
            "matrix": (MATRIX_RULES[train.optimizer], train.lr, train.weight_decay),
            "embedding": (AdamW, train.embedding_lr, 0.0),
            "head": (AdamW, train.head_lr, train.weight_decay),
            "vector": (AdamW, train.vector_lr, 0.0),
        }
        groups = []
        for role, (rule_type, lr, weight_decay) in settings.items():
            if members := {name: each for name, each in model.trained().items() if model.role(name) == role}:
                groups.append(
                    {
                        "params": list(members.values()),
                        "shapes": {name: shapes[name] for name in members},
                        "rule_type": rule_type,
                        "lr": lr,
                        "weight_decay": weight_decay,
                    }
                )
        super().__init__(groups, {})
        self.train, self.is_spike = train, is_spike
        self.rate = 1.0  # of each group's peak
        self.updates_done = 0

    def attach(self, group: dict[str, Any], weights: Tensor, parts: list[Part], world: World) -> None:
        group["rule"] = group["rule_type"](weights, group["shapes"], parts, self.train, world)

    def held(self) -> Iterator[Held]:
        """All that this rank holds."""
        for group in self.param_groups:
            yield from group["rule"].held()

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """DeepSpeed calls this once per step or once per group, showing only the groups that are due."""
        if self.is_spike():
            return
        for group in self.param_groups:
            for shard in group["params"]:
                group["rule"].update(shard.grad, self.rate * group["lr"], group["weight_decay"], self.updates_done)

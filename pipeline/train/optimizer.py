"""One optimizer over ZeRO's flat fp32 shards: Muon for the matrices, and AdamW for the rest."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from models.layers.decoder import Decoder
from pipeline.recipe.schema import Train
from pipeline.train.muon import Orthogonaliser
from pipeline.train.partition import Part, Shapes
from pipeline.train.world import World

ADAM_BETAS = (0.8, 0.95)
ADAM_EPSILON = 1e-8
# It rises over this many updates: early on, gradients go stale quickly.
MUON_MOMENTUM, MOMENTUM_UPDATES = (0.88, 0.95), 4000


class Rule:
    """Updates one rank's shard of a group. `tensors` has the weights and the state, which checkpoints save."""

    state_names: tuple[str, ...]

    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        self.weights = weights.detach()
        self.parts = [part for part in parts if part.rank == world.rank]
        self.tensors = {"weights": self.weights} | {name: torch.zeros_like(self.weights) for name in self.state_names}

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


class Muon(Rule):
    state_names = ("momentum",)

    def __init__(self, weights: Tensor, shapes: Shapes, parts: list[Part], train: Train, world: World) -> None:
        super().__init__(weights, shapes, parts, train, world)
        self.orthogonalise = Orthogonaliser(shapes, parts, world)
        self.device = world.device
        self.dtype = torch.bfloat16 if train.precision == "bf16" else torch.float32

    def update(self, gradient: Tensor, lr: float, weight_decay: float, updates_done: int) -> None:
        first, last = MUON_MOMENTUM
        kept = first + (last - first) * min(updates_done / MOMENTUM_UPDATES, 1)
        momentum = self.tensors["momentum"].lerp_(gradient, 1 - kept)
        # Nesterov's look-ahead. Offloaded shards are on the host, and the products belong on the device.
        update = gradient.lerp_(momentum, kept).to(self.device, self.dtype)
        self.orthogonalise(update)
        self.weights.mul_(1 - lr * weight_decay).sub_(update.to(self.weights.device), alpha=lr)


class ShardOptimizer(torch.optim.Optimizer):
    """DeepSpeed swaps each group's parameters for a flat shard. `attach` then tells the group what is in it."""

    def __init__(self, model: Decoder, shapes: Shapes, train: Train, is_spike: Callable[[], bool]) -> None:
        settings: dict[str, tuple[type[Rule], float, float]] = {
            "matrix": (Muon if train.optimizer == "muon" else AdamW, train.lr, train.weight_decay),
            "embedding": (AdamW, train.embedding_lr, 0.0),
            "head": (AdamW, train.head_lr, train.weight_decay),
            "vector": (AdamW, train.vector_lr, 0.0),
        }
        groups = []
        for role, (rule_type, lr, weight_decay) in settings.items():
            if members := {name: each for name, each in model.named_parameters() if model.role(name) == role}:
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

    def held(self) -> Iterator[tuple[str, Part, Tensor]]:
        """All that this rank holds, as views: the kind of tensor, the part of a parameter, and its values."""
        for group in self.param_groups:
            for kind, shard in group["rule"].tensors.items():
                yield from ((kind, part, part.within(shard)) for part in group["rule"].parts)

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        """DeepSpeed calls this once per step or once per group, showing only the groups that are due."""
        if self.is_spike():
            return
        for group in self.param_groups:
            for shard in group["params"]:
                group["rule"].update(shard.grad, self.rate * group["lr"], group["weight_decay"], self.updates_done)

"""One optimizer over ZeRO's flat fp32 shards: the recipe's for the matrices, and AdamW for the rest."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from models.layers.network import Network
from pipeline.recipe.schema import Train
from pipeline.train.optimizers import rule_named
from pipeline.train.optimizers.adamw import Optimizer as AdamW
from pipeline.train.partition import Part, Shapes
from pipeline.train.ranks.world import World
from pipeline.train.rules import Held, Rule


class ShardOptimizer(torch.optim.Optimizer):
    """DeepSpeed swaps each group's parameters for a flat shard. `attach` then tells the group what is in it."""

    def __init__(self, model: Network, shapes: Shapes, train: Train, is_spike: Callable[[], bool]) -> None:
        settings: dict[str, tuple[type[Rule], float, float]] = {
            "matrix": (rule_named(train.optimizer), train.lr, train.weight_decay),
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

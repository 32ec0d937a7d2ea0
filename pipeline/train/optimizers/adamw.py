"""AdamW, which also trains all that is not a matrix."""

from torch import Tensor
from torch.optim.adamw import adamw

from pipeline.train.rules import Rule

ADAM_BETAS = (0.8, 0.95)
ADAM_EPSILON = 1e-8


class Optimizer(Rule):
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

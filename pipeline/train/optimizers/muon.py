"""Muon's update: a matrix with its singular values all drawn to about 1."""

import math

import torch
from torch import Tensor

from pipeline.train.rules import MatrixRule

# The quintics of Polar Express (Amsel et al., 2025), each of which draws singular values nearer to 1.
QUINTICS = [
    (8.1566, -22.4833, 15.8788),
    (4.0429, -2.8089, 0.5000),
    (3.8917, -2.7725, 0.5061),
    (3.2858, -2.3681, 0.4645),
    (2.3465, -1.7098, 0.4232),
]
# Up to this side a model learns as much from the first three.
NARROW, FEW_ROUNDS = 128, 3
# Up to this side and these tokens, the other two are about a tenth of a step, and teach it less than that time would.
MIDDLING, SMALL_STEP = 256, 4096


def look_ahead(gradient: Tensor, momentum: Tensor, kept: float) -> Tensor:
    """Updates the momentum, and turns the gradient into Nesterov's direction, both in place."""
    return gradient.lerp_(momentum.lerp_(gradient, 1 - kept), kept)


def orthogonalise(matrices: Tensor, narrow: int = NARROW) -> Tensor:
    """(N, rows, columns) to the same with singular values near 1, or larger for a layer that widens its input."""
    rows, columns = matrices.shape[1:]
    x = matrices.mT if rows > columns else matrices
    # The margin keeps rounding from lifting a value above 1, from where the quintics would diverge.
    x = x / (1.01 * torch.linalg.matrix_norm(x, keepdim=True) + 1e-7)
    for a, b, c in QUINTICS[: FEW_ROUNDS if min(rows, columns) <= narrow else None]:
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return with_unit_rows(x.mT if rows > columns else x)


def with_unit_rows(matrices: Tensor) -> Tensor:
    """Scales each matrix as a whole, so that the squared length of its rows is 1 on average."""
    return matrices * (math.sqrt(matrices.shape[1]) / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-20))


class Optimizer(MatrixRule):
    state_names = ("momentum",)

    def direction(self, gradient: Tensor, kept: float, updates_done: int) -> Tensor:
        dtype = torch.bfloat16 if self.train.precision == "bf16" else torch.float32
        narrow = MIDDLING if self.train.batch_tokens <= SMALL_STEP else NARROW
        ahead = look_ahead(gradient, self.tensors["momentum"], kept).to(self.world.device, dtype)
        self.owners.transform(ahead, lambda _, matrices: orthogonalise(matrices, narrow))
        return ahead

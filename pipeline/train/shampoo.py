"""Shampoo's update: a matrix whitened on each side by a running covariance of its gradients.

Each side's covariance is taken with the other side already whitened, as in KL-Shampoo (Lin et al., 2025). Only
inverse roots are kept, never eigenvectors, which rounding could turn any way.
"""

import torch
from torch import Tensor

from pipeline.train.muon import look_ahead, with_unit_rows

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

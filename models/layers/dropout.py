"""Dropout. On a CPU PyTorch's own takes as long as several matrix products, nearly all of it in drawing numbers."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

LEVELS = 1 << 16


def drop(x: Tensor, share: float) -> Tensor:
    if not share or not x.is_cpu or torch.compiler.is_compiling():
        return F.dropout(x, share) if share else x
    # Each draw of 64 bits serves four elements.
    bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    dropped = int(share * LEVELS)
    is_kept = bits[: x.numel()].view(x.shape) >= dropped - LEVELS // 2
    return x * is_kept.to(x.dtype).mul_(LEVELS / (LEVELS - dropped))


class Dropout(nn.Dropout):
    def forward(self, x: Tensor) -> Tensor:
        return drop(x, self.p * self.training)

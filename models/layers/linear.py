"""Linear layers and tables. They skip PyTorch's own draw, which takes minutes on a large model and is overwritten."""

from functools import cache

import torch
from torch import Tensor, nn

# A CPU's library gives a product of this few rows to one thread, which cannot read weights at the memory's speed.
FEW_ROWS = 16
MOST_PARTS = 64


@cache
def equal_parts(size: int, threads: int) -> int:
    return next((parts for parts in range(min(threads, MOST_PARTS), MOST_PARTS + 1) if size % parts == 0), 1)


class Linear(nn.Linear):
    def reset_parameters(self) -> None:
        pass

    def forward(self, x: Tensor) -> Tensor:
        if torch.is_grad_enabled() or not x.is_cpu or x.numel() > FEW_ROWS * self.in_features:
            return super().forward(x)
        parts = equal_parts(self.out_features, torch.get_num_threads())
        rows = x.reshape(-1, self.in_features).expand(parts, -1, -1)
        y = torch.bmm(rows, self.weight.unflatten(0, (parts, -1)).mT).transpose(0, 1).reshape(*x.shape[:-1], -1)
        return y if self.bias is None else y + self.bias


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        pass

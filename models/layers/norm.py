"""RMSNorm. PyTorch has no CPU kernel for it, and its parts would take a tenth of a small model's step."""

from typing import Any

import torch
from torch import Tensor, nn


class InFewPasses(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        scale = (torch.linalg.vector_norm(x, dim=-1, keepdim=True).square() / len(weight) + eps).rsqrt()
        ctx.save_for_backward(x, weight, scale)
        return (x * scale).mul_(weight)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight, scale), gradient = ctx.saved_tensors, gradients[0].contiguous()
        # LayerNorm's kernel, told that the mean was 0, is right except that it centres each row of its result.
        centred, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, x, weight.shape, torch.zeros_like(scale), scale, weight, None, [True, True, False]
        )
        return centred.add_((gradient @ weight)[..., None] * scale / len(weight)), weight_gradient, None


class RMSNorm(nn.RMSNorm):
    eps: float

    def forward(self, x: Tensor) -> Tensor:
        # For a lone position, the number of calls counts for more than the passes.
        if torch.compiler.is_compiling() or not x.is_cpu or x.dtype != torch.float32 or x.shape[1] == 1:
            return super().forward(x)
        return InFewPasses.apply(x, self.weight, self.eps)

"""Causal self-attention, with grouped queries, rotary positions and a cache for generation.

Shapes: B sequences, T positions, H heads, D the width of a head.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.initial import Linear

Rotary = tuple[Tensor, Tensor]


def rotary_tables(positions: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotary:
    """Cosines and sines, each (T, 1, D/2). The angles are fp32: bf16 cannot tell position 256 from 257."""
    pairs = torch.arange(0, config.head_width, 2, device=positions.device, dtype=torch.float32)
    angles = positions.float()[:, None, None] * (1.0 / config.rope_theta ** (pairs / config.head_width))
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(heads: Tensor, rotary: Rotary) -> Tensor:
    """Pairs element i with element i + D/2, as transformers does, so that export permutes nothing."""
    cos, sin = rotary
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


class KeyValueCache:
    """One layer's keys and values. It takes a whole prompt first, then one position at a time."""

    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.length = 0

    def extend(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        batch, heads, added, head_width = keys.shape
        if self.length == 0:
            self.stored = keys.new_empty(2, batch, heads, self.capacity, head_width)
        start, self.length = self.length, self.length + added
        self.stored[0, :, :, start : self.length] = keys
        self.stored[1, :, :, start : self.length] = values
        return self.stored[0, :, :, : self.length], self.stored[1, :, :, : self.length]


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, *, output_bias: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.group_size = config.heads // config.kv_heads
        self.dropout = dropout
        kv_width = config.kv_heads * config.head_width
        self.query = Linear(config.width, config.width, bias=config.qkv_bias)
        self.key = Linear(config.width, kv_width, bias=config.qkv_bias)
        self.value = Linear(config.width, kv_width, bias=config.qkv_bias)
        self.output = Linear(config.width, config.width, bias=output_bias)

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.split(self.query(x)), self.split(self.key(x))

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width))  # (B, T, H, D)

    def forward(self, x: Tensor, rotary: Rotary | None, cache: KeyValueCache | None) -> Tensor:
        q, k = self.queries_and_keys(x)
        if rotary is not None:
            q, k = rotate(q, rotary), rotate(k, rotary)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), self.split(self.value(x)).transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        if self.group_size > 1 and q.is_cuda and q.dtype != torch.bfloat16:
            # The fused kernel for fp32 and for older GPUs has no grouped form.
            k, v = k.repeat_interleave(self.group_size, dim=1), v.repeat_interleave(self.group_size, dim=1)
        mixed = F.scaled_dot_product_attention(
            q,
            k,
            v,
            dropout_p=self.dropout if self.training else 0.0,
            is_causal=q.shape[2] > 1,  # A lone query is the newest position, which sees every key.
            enable_gqa=q.shape[1] != k.shape[1],
        )
        return self.output(mixed.transpose(1, 2).flatten(2))

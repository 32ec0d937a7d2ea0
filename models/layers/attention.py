"""Causal self-attention, with grouped queries, rotary positions and a cache for generation.

Shapes: B sequences, T positions, H heads, D the width of a head.
"""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.cache import LayerCache
from models.layers.linear import Linear

Rotary = tuple[Tensor, Tensor]
# In bf16 on a CPU, plain products beat the fused kernel up to this length, and by four times at 128.
MOST_UNFUSED_POSITIONS = 1024


def rotary_frequencies(config: ModelConfig, device: torch.device | None = None) -> Tensor:
    pairs = torch.arange(0, config.head_width, 2, device=device, dtype=torch.float32)
    frequencies = 1.0 / config.rope_theta ** (pairs / config.head_width)
    if config.rope_factor == 1:
        return frequencies
    turns = frequencies * config.rope_original_context / math.tau
    spared = ((turns - config.rope_low_turns) / (config.rope_high_turns - config.rope_low_turns)).clamp(0, 1)
    return torch.lerp(frequencies / config.rope_factor, frequencies, spared)


def rotary_tables(positions: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotary:
    """Cosines and sines, each (..., T, 1, D/2). The angles are fp32: bf16 cannot tell position 256 from 257."""
    angles = positions.float()[..., None, None] * rotary_frequencies(config, positions.device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(heads: Tensor, rotary: Rotary) -> Tensor:
    """Pairs element i with element i + D/2, as transformers does, so that export permutes nothing."""
    cos, sin = rotary
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, bias: Tensor | None = None) -> Tensor:
    """Each is (B, H, T, D), the keys and values perhaps with fewer heads. With no `bias`, attention is causal."""
    (batch, heads, length, head_width), is_bf16 = q.shape, q.dtype == torch.bfloat16
    unfused = q.is_cpu and is_bf16 and 1 < length <= MOST_UNFUSED_POSITIONS and bias is None
    # The fused kernel for fp32 on a GPU, and for older GPUs, has no grouped form either.
    if (group := heads // k.shape[1]) > 1 and (unfused or (q.is_cuda and not is_bf16)):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    if unfused:
        future = q.new_full((length, length), -torch.inf).triu(1)
        scores = torch.baddbmm(future, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=head_width**-0.5)
        return (F.dropout(scores.softmax(dim=-1), dropout) @ v.flatten(0, 1)).unflatten(0, (batch, heads))
    # A lone query is the newest position, which sees every key.
    return F.scaled_dot_product_attention(
        q, k, v, bias, dropout, is_causal=length > 1 and bias is None, enable_gqa=heads != k.shape[1]
    )


class Attention(nn.Module):
    def __init__(self, config: ModelConfig, *, output_bias: bool = False, dropout: float = 0.0) -> None:
        super().__init__()
        self.head_width = config.head_width
        self.dropout = dropout
        query_width, kv_width = config.heads * config.head_width, config.kv_heads * config.head_width
        self.query = Linear(config.width, query_width, bias=config.qkv_bias)
        self.key = Linear(config.width, kv_width, bias=config.qkv_bias)
        self.value = Linear(config.width, kv_width, bias=config.qkv_bias)
        self.output = Linear(query_width, config.width, bias=output_bias)

    def queries_and_keys(self, x: Tensor) -> tuple[Tensor, Tensor]:
        return self.split(self.query(x)), self.split(self.key(x))

    def split(self, x: Tensor) -> Tensor:
        return x.unflatten(-1, (-1, self.head_width))  # (B, T, H, D)

    def forward(self, x: Tensor, rotary: Rotary | None, cache: LayerCache | None) -> Tensor:
        q, k = self.queries_and_keys(x)
        if rotary is not None:
            q, k = rotate(q, rotary), rotate(k, rotary)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), self.split(self.value(x)).transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        mixed = attend(q, k, v, self.dropout if self.training else 0.0, cache.shared.bias if cache else None)
        return self.output(mixed.transpose(1, 2).flatten(2))

"""Attention: causal or not, with grouped queries, rotary positions and a cache for generation.

Shapes: B sequences, T positions, S positions of a source, H heads, D the width of a head.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.cache import LayerCache
from models.layers.dropout import drop
from models.layers.linear import Linear
from models.layers.positions import Rotary, rotate

# In bf16 on a CPU, plain products beat the fused kernel up to this length, and by four times at 128.
MOST_UNFUSED_POSITIONS = 1024


class Sight(NamedTuple):
    """What the positions of one pass can see of each other."""

    rotary: Rotary | None = None
    mask: Tensor | None = None  # (B, 1, T or 1, keys). It says all, so it takes the place of `is_causal`.
    is_causal: bool = True
    starts: Tensor | None = None  # (B, T) on the host: true where a document begins, which sees nothing earlier


def without_padding(tokens: Tensor, lengths: Tensor) -> Tensor:
    """A mask, for (B, T) ids that are padded on the right."""
    return torch.arange(tokens.shape[1], device=tokens.device) < lengths.view(-1, 1, 1, 1)


def attend(q: Tensor, k: Tensor, v: Tensor, dropout: float, mask: Tensor | None, is_causal: bool) -> Tensor:
    """Each is (B, H, T, D), the keys and values perhaps with fewer heads."""
    (batch, heads, length, head_width), is_bf16 = q.shape, q.dtype == torch.bfloat16
    # A lone query is the newest position, which sees every key.
    is_causal = is_causal and length > 1 and mask is None
    # With dropout, a CPU has no fused kernel.
    unfused = q.is_cpu and is_causal and (dropout > 0 or (is_bf16 and length <= MOST_UNFUSED_POSITIONS))
    # The fused kernel for fp32 on a GPU, and for older GPUs, has no grouped form either.
    if (group := heads // k.shape[1]) > 1 and (unfused or (q.is_cuda and not is_bf16)):
        k, v = k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1)
    if unfused:
        future = q.new_full((length, length), -torch.inf).triu(1)
        scores = torch.baddbmm(future, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=head_width**-0.5)
        return (drop(scores.softmax(dim=-1), dropout) @ v.flatten(0, 1)).unflatten(0, (batch, heads))
    return F.scaled_dot_product_attention(q, k, v, mask, dropout, is_causal, enable_gqa=heads != k.shape[1])


@torch._disable_dynamo  # Each batch has other lengths. The public decorator would import the compiler at once.
def attend_within_documents(q: Tensor, k: Tensor, v: Tensor, dropout: float, starts: Tensor) -> Tensor:
    """One document at a time, since a mask would grow with the square of the context."""
    firsts = starts.index_fill(1, torch.tensor(0), True).flatten().nonzero()[:, 0]
    lengths = firsts.diff(append=torch.tensor([starts.numel()])).tolist()
    documents = (each.transpose(1, 2).flatten(0, 1).split(lengths) for each in (q, k, v))  # (length, H, D)
    mixed = [
        attend(*(each.transpose(0, 1)[None] for each in own), dropout, None, True)[0].transpose(0, 1)  # type: ignore[call-arg]
        for own in zip(*documents, strict=True)
    ]
    return torch.cat(mixed).unflatten(0, starts.shape).transpose(1, 2)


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

    def forward(self, x: Tensor, sight: Sight, cache: LayerCache | None) -> Tensor:
        q, k = self.queries_and_keys(x)
        if sight.rotary is not None:
            q, k = rotate(q, sight.rotary), rotate(k, sight.rotary)
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), self.split(self.value(x)).transpose(1, 2)
        if cache is not None:
            k, v = cache.extend(k, v)
        dropout = self.dropout if self.training else 0.0
        if sight.starts is None:
            mixed = attend(q, k, v, dropout, sight.mask, sight.is_causal)
        else:
            mixed = attend_within_documents(q, k, v, dropout, sight.starts)
        return self.output(mixed.transpose(1, 2).flatten(2))


class CrossAttention(Attention):
    """Its keys and values come from a (B, S, width) source, so a cache has to compute them only once."""

    def forward(self, x: Tensor, source: Tensor, mask: Tensor, cache: LayerCache | None) -> Tensor:  # type: ignore[override]
        if not (crossed := cache.crossed if cache else []):
            crossed += [self.split(project(source)).transpose(1, 2) for project in (self.key, self.value)]
        mixed = attend(self.split(self.query(x)).transpose(1, 2), crossed[0], crossed[1], 0.0, mask, False)
        return self.output(mixed.transpose(1, 2).flatten(2))

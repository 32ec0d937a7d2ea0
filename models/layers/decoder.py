"""What every next-token model shares: embed, run the blocks, normalise, predict."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Rotary
from models.layers.cache import Cache, LayerCache
from models.layers.head import Head
from models.layers.initial import Normal
from models.layers.linear import Embedding

Norm = Callable[[], nn.Module]


class Block(nn.Module):
    """Pre-norm attention, then a pre-norm feed-forward layer, each added to the residual stream."""

    def __init__(self, norm: Norm, attention: nn.Module, feed_forward: nn.Module, dropout: float) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention
        self.feed_forward_norm = norm()
        self.feed_forward = feed_forward
        self.dropout = nn.Dropout(dropout)

    def forward(self, x: Tensor, rotary: Rotary | None, cache: LayerCache | None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), rotary, cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class Decoder(nn.Module):
    """A family supplies the blocks, the norm, and `place`, which says where each token stands."""

    def __init__(self, config: ModelConfig, block: Callable[[], Block], norm: Norm) -> None:
        super().__init__()
        self.config = config
        self.embedding = Embedding(config.vocab_size, config.width)
        self.dropout = nn.Dropout(config.dropout)
        self.blocks = nn.ModuleList(block() for _ in range(config.layers))
        self.final_norm = norm()
        self.head = Head(config.width, config.vocab_size)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotary | None]:
        raise NotImplementedError

    def hidden(self, tokens: Tensor, cache: Cache | None = None) -> Tensor:
        """(B, T) ids to (B, T, width). With a cache, the ids follow the ones that it holds."""
        positions = cache.positions if cache else torch.arange(tokens.shape[1], device=tokens.device)
        x, rotary = self.place(self.embedding(tokens), positions)
        x = self.dropout(x)
        for index, block in enumerate(self.blocks):
            x = block(x, rotary, cache.layers[index] if cache else None)
        return self.final_norm(x)

    def forward(self, tokens: Tensor, targets: Tensor | None = None, *shortlist: Tensor) -> Tensor:
        """(B, T, vocabulary) logits or, given (B, T) targets, their summed loss."""
        return self.head(self.hidden(tokens), targets, *shortlist)

    def role(self, name: str) -> str:
        """How a parameter is initialised and trained: as a matrix, an embedding, the head or a vector."""
        if name.endswith(("bias", "norm.weight")):
            return "vector"
        if name.startswith("blocks."):
            return "matrix"
        # A tied table must suit the head, which is far less tolerant of large values and rates.
        return "head" if name.startswith("head.") or self.config.tie_embeddings else "embedding"

    def initial(self, name: str) -> Normal:
        role = self.role(name)
        if role == "vector":
            return Normal(0.0 if name.endswith("bias") else 1.0, 0.0)
        if role == "embedding":
            return Normal(0.0, 1.0)
        if role == "head":
            return Normal(0.0, 0.25 / math.sqrt(self.config.width))
        # Blocks start close to the identity, whatever the depth.
        if name.endswith(("output.weight", "down.weight")):
            return Normal(0.0, 0.1 / math.sqrt(self.config.width * self.config.layers))
        return Normal(0.0, 0.5 / math.sqrt(self.config.width))

    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.parameters())

    def flops_per_token(self, shortlist: int = 0) -> int:
        """Forward and backward, counted as in the PaLM paper, which is how MFU is usually stated."""
        config = self.config
        multiplied = sum(p.numel() for p in self.blocks.parameters()) + (shortlist or config.vocab_size) * config.width
        return 6 * multiplied + 12 * config.layers * config.heads * config.head_width * config.context

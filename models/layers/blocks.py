"""Transformer blocks, with the norm before each branch or after it, and the plain feed-forward layer."""

from collections.abc import Callable

from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Attention, CrossAttention, Sight
from models.layers.cache import LayerCache
from models.layers.dropout import Dropout
from models.layers.linear import Linear

Norm = Callable[[], nn.Module]
Activation = Callable[[Tensor], Tensor]


class FeedForward(nn.Module):
    def __init__(self, config: ModelConfig, activation: Activation) -> None:
        super().__init__()
        self.activation = activation
        self.up = Linear(config.width, config.ffn_width)
        self.down = Linear(config.ffn_width, config.width)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.up(x)))


class Block(nn.Module):
    """Pre-norm attention, then a pre-norm feed-forward layer, each added to the residual stream."""

    def __init__(self, norm: Norm, attention: nn.Module, feed_forward: nn.Module, dropout: float) -> None:
        super().__init__()
        self.attention_norm = norm()
        self.attention = attention
        self.feed_forward_norm = norm()
        self.feed_forward = feed_forward
        self.dropout = Dropout(dropout)

    def forward(self, x: Tensor, sight: Sight, cache: LayerCache | None = None) -> Tensor:
        x = x + self.dropout(self.attention(self.attention_norm(x), sight, cache))
        return x + self.dropout(self.feed_forward(self.feed_forward_norm(x)))


class PostNormBlock(nn.Module):
    """As in "Attention Is All You Need": each branch is added to the stream, and the sum is normalised."""

    def __init__(
        self, config: ModelConfig, activation: Activation, *, attention_dropout: float = 0.0, crosses: bool = False
    ) -> None:
        super().__init__()
        self.attention = Attention(config, output_bias=True, dropout=attention_dropout)
        self.attention_norm = nn.LayerNorm(config.width, config.norm_eps)
        if crosses:
            self.cross_attention = CrossAttention(config, output_bias=True)
            self.cross_attention_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.feed_forward = FeedForward(config, activation)
        self.feed_forward_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.dropout = Dropout(config.dropout)

    def forward(self, x: Tensor, sight: Sight, cache: LayerCache | None = None, *source: Tensor) -> Tensor:
        """A source is the encoder's output, and which of its positions are not padding."""
        x = self.attention_norm(x + self.dropout(self.attention(x, sight, cache)))
        if source:
            x = self.cross_attention_norm(x + self.dropout(self.cross_attention(x, *source, cache)))
        return self.feed_forward_norm(x + self.dropout(self.feed_forward(x)))

"""Llama: rotary positions, RMSNorm, a gated feed-forward layer (SwiGLU) and grouped queries."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Attention
from models.layers.blocks import Block
from models.layers.decoder import Decoder
from models.layers.linear import Linear
from models.layers.norm import RMSNorm
from models.layers.positions import Rotary, rotary_tables


class GatedFeedForward(nn.Module):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.gate = Linear(config.width, config.ffn_width, bias=False)
        self.up = Linear(config.width, config.ffn_width, bias=False)
        self.down = Linear(config.ffn_width, config.width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.silu(self.gate(x)) * self.up(x))


class Model(Decoder):
    attention_type: type[Attention] = Attention

    def __init__(self, config: ModelConfig) -> None:
        norm = partial(RMSNorm, config.width, eps=config.norm_eps)

        def block() -> Block:
            return Block(norm, self.attention_type(config), GatedFeedForward(config), config.dropout)

        super().__init__(config, block, norm)

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotary]:
        return x, rotary_tables(positions, self.config, x.dtype)

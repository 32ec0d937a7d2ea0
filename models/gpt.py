"""GPT-2: learned positions, LayerNorm before each branch, and a tanh GELU."""

from functools import partial

import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Attention
from models.layers.blocks import Block, FeedForward
from models.layers.decoder import Decoder
from models.layers.linear import Embedding


class Model(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        norm = partial(nn.LayerNorm, config.width, eps=config.norm_eps)

        def block() -> Block:
            attention = Attention(config, output_bias=True, dropout=config.dropout)
            return Block(norm, attention, FeedForward(config, partial(F.gelu, approximate="tanh")), config.dropout)

        super().__init__(config, block, norm)
        self.positions = Embedding(config.max_context, config.width)

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return x + self.positions(positions), None

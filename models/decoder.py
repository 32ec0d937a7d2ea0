"""The original transformer's blocks, with no encoder: sinusoids, a norm after each branch, and ReLU."""

import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.blocks import PostNormBlock
from models.layers.decoder import Decoder
from models.layers.positions import sinusoids


class Model(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, lambda: PostNormBlock(config, F.relu), nn.Identity)

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        """The table is not tied, so it can be drawn at the sinusoids' size, and needs no scale."""
        return x + sinusoids(positions, self.config.width).to(x.dtype), None

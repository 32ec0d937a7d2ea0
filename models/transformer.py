"""The encoder-decoder of "Attention Is All You Need". One table serves the source, the target and the head."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Sight, without_padding
from models.layers.blocks import PostNormBlock
from models.layers.decoder import Decoder
from models.layers.positions import sinusoids


class Model(Decoder):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, lambda: PostNormBlock(config, F.relu, crosses=True), nn.Identity)
        self.encoder_blocks = nn.ModuleList(PostNormBlock(config, F.relu) for _ in range(config.layers))

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, None]:
        return x * math.sqrt(self.config.width) + sinusoids(positions, self.config.width).to(x.dtype), None

    def encode(self, source: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """(B, S) ids, padded on the right, to (B, S, width) and a mask of the padding."""
        mask = without_padding(source, lengths)
        x = self.dropout(self.place(self.embedding(source), torch.arange(source.shape[1], device=source.device))[0])
        for block in self.encoder_blocks:
            x = block(x, Sight(mask=mask))
        return x, mask

    def forward(self, source: Tensor, lengths: Tensor, tokens: Tensor, targets: Tensor | None = None) -> Tensor:  # type: ignore[override]
        """`tokens` are the decoder's inputs: the targets, one place later."""
        return self.head(self.hidden(tokens, source=self.encode(source, lengths)), targets)

    def multiplied_weights(self, shortlist: int) -> int:
        """A token is on one of the two sides."""
        return super().multiplied_weights(shortlist) // 2

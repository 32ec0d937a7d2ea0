"""What every next-token model shares: embed, run the blocks, normalise, predict."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Sight
from models.layers.blocks import Norm
from models.layers.cache import Cache
from models.layers.dropout import Dropout
from models.layers.head import Head
from models.layers.linear import Embedding
from models.layers.network import Network
from models.layers.positions import Rotary


class Decoder(Network):
    """A family supplies the blocks, the norm, and `place`, which says where each token stands."""

    def __init__(self, config: ModelConfig, block: Callable[[], nn.Module], norm: Norm) -> None:
        super().__init__(config)
        self.embedding = Embedding(config.vocab_size, config.width)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(block() for _ in range(config.layers))
        self.final_norm = norm()
        self.head = Head(config.width, config.vocab_size, smoothing=config.label_smoothing)
        if config.tie_embeddings:
            self.head.weight = self.embedding.weight

    def place(self, x: Tensor, positions: Tensor) -> tuple[Tensor, Rotary | None]:
        raise NotImplementedError

    def hidden(
        self, tokens: Tensor, cache: Cache | None = None, starts: Tensor | None = None, source: tuple[Tensor, ...] = ()
    ) -> Tensor:
        """(B, T) ids to (B, T, width). With a cache, the ids follow the ones that it holds."""
        positions = cache.positions if cache else torch.arange(tokens.shape[1], device=tokens.device)
        x, rotary = self.place(self.embedding(tokens), positions)
        sight = Sight(rotary, cache.bias if cache else None, starts=starts if starts is None else starts.cpu())
        x = self.dropout(x)
        for index, block in enumerate(self.blocks):
            x = block(x, sight, cache.layers[index] if cache else None, *(cache.source if cache else source))
        return self.final_norm(x)

    def forward(
        self, tokens: Tensor, targets: Tensor | None = None, starts: Tensor | None = None, *shortlist: Tensor
    ) -> Tensor:
        """(B, T, vocabulary) logits or, given (B, T) targets, their summed loss.

        `starts` is true where a document begins, if attention is to stay inside each.
        """
        return self.head(self.hidden(tokens, starts=starts), targets, *shortlist)

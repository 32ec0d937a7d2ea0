"""BERT: an encoder that sees both ways, with learned positions and segments.

With labels in its config it is a classifier. Otherwise it has the heads for masked tokens and for the next sentence.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from models.config import ModelConfig
from models.layers.attention import Sight, without_padding
from models.layers.blocks import PostNormBlock
from models.layers.dropout import Dropout
from models.layers.head import UNSCORED, Head
from models.layers.linear import Embedding, Linear
from models.layers.network import Network

# About this share of a text's tokens reach the head.
MASKED_SHARE = 0.15


def summed_loss(logits: Tensor, targets: Tensor, smoothing: float = 0.0) -> Tensor:
    return F.cross_entropy(logits.float(), targets, ignore_index=UNSCORED, reduction="sum", label_smoothing=smoothing)


class Model(Network):
    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config)
        self.embedding = Embedding(config.vocab_size, config.width)
        self.positions = Embedding(config.max_context, config.width)
        self.segments = Embedding(2, config.width)
        self.embedding_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.dropout = Dropout(config.dropout)
        self.blocks = nn.ModuleList(
            PostNormBlock(config, F.gelu, attention_dropout=config.dropout) for _ in range(config.layers)
        )
        self.pooler = Linear(config.width, config.width)
        if config.labels:
            self.classifier = Linear(config.width, len(config.labels))
            return
        self.next_sentence = Linear(config.width, 2)
        self.transform = Linear(config.width, config.width)
        self.transform_norm = nn.LayerNorm(config.width, config.norm_eps)
        self.head = Head(config.width, config.vocab_size, bias=True, smoothing=config.label_smoothing)
        self.head.weight = self.embedding.weight

    def hidden(self, tokens: Tensor, lengths: Tensor | None = None, segments: Tensor | None = None) -> Tensor:
        """(B, T) ids, padded on the right if they have lengths, to (B, T, width)."""
        x = self.embedding(tokens) + self.segments(torch.zeros_like(tokens) if segments is None else segments)
        x = self.dropout(self.embedding_norm(x + self.positions(torch.arange(tokens.shape[1], device=tokens.device))))
        sight = Sight(mask=None if lengths is None else without_padding(tokens, lengths), is_causal=False)
        for block in self.blocks:
            x = block(x, sight)
        return x

    def classify(self, hidden: Tensor) -> Tensor:
        """Logits of the labels or, with none, of "the second segment follows the first" and "it does not"."""
        pooled = self.pooler(hidden[:, 0]).tanh()
        return self.classifier(self.dropout(pooled)) if self.config.labels else self.next_sentence(pooled)

    def at_masks(self, hidden: Tensor, places: Tensor) -> Tensor:
        """What the head takes, at (B, M) places."""
        picked = hidden.gather(1, places[..., None].expand(-1, -1, hidden.shape[2]))
        return self.transform_norm(F.gelu(self.transform(picked)))

    def forward(self, tokens: Tensor, lengths: Tensor | None, segments: Tensor | None, *targets: Tensor) -> Tensor:
        """A classifier's targets are (B,) labels.

        The other's are (B, M) masked places and their ids, (B,) answers on the next sentence, and their weight.
        """
        hidden = self.hidden(tokens, lengths, segments)
        if self.config.labels:
            return summed_loss(self.classify(hidden), targets[0], self.config.label_smoothing * self.training)
        places, ids, answers, weight = targets
        return self.head(self.at_masks(hidden, places), ids) + weight * summed_loss(self.classify(hidden), answers)

    def multiplied_weights(self, shortlist: int) -> int:
        return super().multiplied_weights(1 if self.config.labels else int(MASKED_SHARE * self.config.vocab_size))

"""Initial weights for BERT whose heads each look at a neighbour.

From random positions, an encoder stays at the unigram loss until it has found out which of them are adjacent.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from models.config import ModelConfig

# Radians for each position.
FASTEST, SLOWEST = 2.5, 0.03
# The share of the stream's width that holds positions, and the attention score of the neighbour.
POSITION_SHARE = 0.25
NEIGHBOUR_SCORE = 12.0
PRIMED_LAYERS = 2


def neighbour_weights(config: ModelConfig, drawn: Callable[[str], Tensor]) -> dict[str, Tensor]:
    pairs = max(min(config.head_width, int(POSITION_SHARE * config.width)) // 2, 1)
    frequencies = torch.logspace(math.log10(FASTEST), math.log10(SLOWEST), pairs)
    angles = torch.arange(config.max_context)[:, None] * frequencies
    tokens, size = drawn("embedding.weight"), 2 * pairs
    tokens[:, :size] = 0
    # As long as a token's own row, so after the norm it has half of the stream's squared length.
    waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1) * tokens.norm(dim=1).mean() / math.sqrt(pairs)
    positions, segments = torch.zeros(config.max_context, config.width), 0.3 * drawn("segments.weight")
    positions[:, :size], segments[:, :size] = waves, 0
    weights = {"embedding.weight": tokens, "positions.weight": positions, "segments.weight": segments}
    gain = math.sqrt(NEIGHBOUR_SCORE * math.sqrt(config.head_width) / (config.width / 2))
    for layer in range(min(PRIMED_LAYERS, config.layers)):
        names = [f"blocks.{layer}.attention.{each}.weight" for each in ("query", "key")]
        query, key = (drawn(name).view(config.heads, config.head_width, -1) for name in names)
        # Half of the second layer's heads stay free to look far.
        for head in range(config.heads // (layer + 1)):
            turns = frequencies * (head // 2 + 1) * (-1) ** head
            rotations = torch.stack([turns.cos(), -turns.sin(), turns.sin(), turns.cos()], dim=1).view(-1, 2, 2)
            query[head, :size], key[head, :size] = 0, 0
            query[head, :size, :size], key[head, :size, :size] = (
                gain * torch.block_diag(*rotations),
                gain * torch.eye(size),
            )
        weights |= dict(zip(names, (query, key), strict=True))
    return weights

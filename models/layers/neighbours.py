"""Initial weights for BERT that get it past its two long plateaus.

Masked tokens stay at the unigram loss until some heads have found which positions are adjacent. The next sentence stays
at chance until some head compares the two segments, since neither says anything alone. The stream is shared out:

    positions | tokens | the segment | the segment of a token's copies | that, over the second segment
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from models.config import ModelConfig

# Radians for each position.
FASTEST, SLOWEST = 2.5, 0.03
POSITION_SHARE = 0.25
NEIGHBOUR_SCORE = 12.0
COPY_GAIN = 1.6
# At their usual size, the tables would lose this pattern within a few updates.
TABLE_SCALE = 6.0
# Beside the length of a token's row.
SEGMENT_SIZE = 0.3
SEGMENT, COPIES, OVERLAP = -3, -2, -1

Weights = dict[str, Tensor]


def lacking(config: ModelConfig) -> str | None:
    is_enough = config.layers >= 2 and config.heads >= 2 and config.head_width >= 16
    return None if is_enough else "at least two layers, and two heads of width 16"


def tables(config: ModelConfig, drawn: Callable[[str], Tensor], frequencies: Tensor) -> Weights:
    tokens, size = TABLE_SCALE * drawn("embedding.weight"), 2 * len(frequencies)
    tokens[:, :size], tokens[:, SEGMENT:] = 0, 0
    length = tokens.norm(dim=1).mean()
    angles = torch.arange(config.max_context)[:, None] * frequencies
    # As long as a token's row, so after the norm they have about half of the stream's squared length.
    waves = torch.stack([angles.cos(), angles.sin()], dim=2).flatten(1) * length / math.sqrt(len(frequencies))
    segments = torch.zeros(2, config.width)
    segments[:, SEGMENT] = SEGMENT_SIZE * length * torch.tensor([-1, 1])
    return {
        "embedding.weight": tokens,
        "positions.weight": F.pad(waves, (0, config.width - size)),
        "segments.weight": segments,
        "transform_norm.weight": torch.full((config.width,), 1 / TABLE_SCALE),
        "pooler.weight": torch.eye(config.width),
    }


def neighbour_weights(config: ModelConfig, drawn: Callable[[str], Tensor]) -> Weights:
    size = min(config.head_width, int(POSITION_SHARE * config.width)) // 2 * 2
    frequencies = torch.logspace(math.log10(FASTEST), math.log10(SLOWEST), size // 2)
    weights = tables(config, drawn, frequencies)
    gain = math.sqrt(NEIGHBOUR_SCORE * math.sqrt(config.head_width) / (config.width / 2))
    for layer in range(2):
        names = [f"blocks.{layer}.attention.{each}.weight" for each in ("query", "key", "value", "output")]
        weights |= {name: drawn(name) for name in names}
        query, key, value = (weights[name].view(config.heads, config.head_width, -1) for name in names[:3])
        for head in range(config.heads // 2):
            turns = frequencies * (head // 2 + 1 + layer) * (-1) ** head
            rotations = torch.stack([turns.cos(), -turns.sin(), turns.sin(), turns.cos()], dim=1).view(-1, 2, 2)
            query[head, :size] = F.pad(gain * torch.block_diag(*rotations), (0, config.width - size))
            key[head, :size] = gain * torch.eye(size, config.width)
        # The last head finds a token's copies in the first layer, and looks over the second segment in the next.
        if layer == 0:
            codes = F.pad(query[-1, :, size:SEGMENT], (size, -SEGMENT))
            query[-1] = key[-1] = COPY_GAIN * F.normalize(codes, dim=1)
        else:
            weights[bias := "blocks.1.attention.query.bias"] = torch.zeros(config.width)
            weights[bias][-1], key[-1, -1, SEGMENT] = 4, 2
        value[-1, -1, SEGMENT + layer] = weights[names[3]][COPIES + layer, -1] = 1.5
    return weights

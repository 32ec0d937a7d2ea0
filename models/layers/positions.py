"""Where a token stands: as a rotation of its queries and keys, or as sinusoids added to its embedding."""

import math

import torch
from torch import Tensor

from models.config import ModelConfig

Rotary = tuple[Tensor, Tensor]
SINUSOID_BASE = 10_000


def rotary_frequencies(config: ModelConfig, device: torch.device | None = None) -> Tensor:
    pairs = torch.arange(0, config.head_width, 2, device=device, dtype=torch.float32)
    frequencies = 1.0 / config.rope_theta ** (pairs / config.head_width)
    if config.rope_factor == 1:
        return frequencies
    turns = frequencies * config.rope_original_context / math.tau
    spared = ((turns - config.rope_low_turns) / (config.rope_high_turns - config.rope_low_turns)).clamp(0, 1)
    return torch.lerp(frequencies / config.rope_factor, frequencies, spared)


def rotary_tables(positions: Tensor, config: ModelConfig, dtype: torch.dtype) -> Rotary:
    """Cosines and sines, each (..., T, 1, D/2). The angles are fp32: bf16 cannot tell position 256 from 257."""
    angles = positions.float()[..., None, None] * rotary_frequencies(config, positions.device)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def rotate(heads: Tensor, rotary: Rotary) -> Tensor:
    """Pairs element i with element i + D/2, as transformers does, so that export permutes nothing."""
    cos, sin = rotary
    first, second = heads.chunk(2, dim=-1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)


def sinusoids(positions: Tensor, width: int) -> Tensor:
    """(..., width) in fp64: all of the sines and then all of the cosines, which is the order that Marian needs."""
    pairs = torch.arange(0, width, 2, device=positions.device, dtype=torch.float64)
    angles = positions[..., None] / SINUSOID_BASE ** (pairs / width)
    return torch.cat([angles.sin(), angles[..., : width // 2].cos()], dim=-1)

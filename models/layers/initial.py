"""Initial weights, as a pure function of the seed, a parameter's name and a position in it."""

import hashlib
from typing import NamedTuple

import torch
from torch import Tensor

# Each stretch has its own seed, so a rank draws only the part of a tensor that it holds.
STRETCH = 1 << 18


class Normal(NamedTuple):
    mean: float
    std: float


def seed_from(*parts: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(parts).encode(), digest_size=7).digest())


def draw(distribution: Normal, seed: int, name: str, start: int, stop: int) -> Tensor:
    """Elements `start` to `stop` of the flattened parameter, in fp32."""
    values = torch.full((stop - start,), distribution.mean, dtype=torch.float32)
    if distribution.std:
        for base in range(start - start % STRETCH, stop, STRETCH):
            generator = torch.Generator().manual_seed(seed_from(seed, name, base))
            noise = torch.randn(STRETCH, generator=generator, dtype=torch.float32)
            low, high = max(start, base), min(stop, base + STRETCH)
            values[low - start : high - start] += distribution.std * noise[low - base : high - base]
    return values

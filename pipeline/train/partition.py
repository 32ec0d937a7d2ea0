"""Where each parameter's elements lie in the flat shards that ZeRO gives the ranks."""

import math
from typing import NamedTuple

from torch import Tensor

Shapes = dict[str, tuple[int, ...]]


class Part(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter, which stand at `offset` in one rank's shard."""

    name: str
    rank: int
    start: int
    stop: int
    offset: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def within(self, shard: Tensor) -> Tensor:
        return shard[self.offset : self.offset + self.size]


def end_to_end(shapes: Shapes, shard_size: int) -> list[Part]:
    """Stages 1 and 2 join a group's parameters, and cut the whole into equal shards."""
    parts = []
    base = 0
    for name, shape in shapes.items():
        end = base + math.prod(shape)
        for rank in range(base // shard_size, math.ceil(end / shard_size)):
            low, high = max(base, rank * shard_size), min(end, (rank + 1) * shard_size)
            parts.append(Part(name, rank, low - base, high - base, low - rank * shard_size))
        base = end
    return parts


def each_divided(shapes: Shapes, ranks: int) -> list[Part]:
    """Stage 3 cuts every parameter into equal parts, padding the last."""
    parts = []
    offset = 0
    for name, shape in shapes.items():
        size = math.prod(shape)
        share = math.ceil(size / ranks)
        parts += [
            Part(name, start // share, start, min(start + share, size), offset) for start in range(0, size, share)
        ]
        offset += share
    return parts

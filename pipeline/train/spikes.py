"""Tells a gradient that spikes from the usual ones."""

import math
from dataclasses import dataclass

# The usual norm is a geometric mean over about this many steps. Until there are as many, nothing is a spike.
MEMORY_STEPS = 20


@dataclass
class UsualNorm:
    logarithm: float = 0.0
    steps: int = 0

    def is_spike(self, norm: float, factor: float) -> bool:
        """A spike counts for as much as the limit, so that a lasting rise soon becomes usual, unless it is huge."""
        logarithm = math.log(max(norm, 1e-12))
        limit = self.logarithm + math.log(factor) if factor and self.steps >= MEMORY_STEPS else math.inf
        self.steps += 1
        self.logarithm += (min(logarithm, limit) - self.logarithm) / min(self.steps, MEMORY_STEPS)
        return logarithm > limit

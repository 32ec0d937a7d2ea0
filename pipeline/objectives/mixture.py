"""Which source each sample comes from: a fixed pattern that repeats, so any step can be looked up at once."""

import heapq
import math
from fractions import Fraction

import numpy as np
from numpy.typing import NDArray

# Shares that need a longer pattern than this are rounded.
LONGEST_PATTERN = 1_000_000


def turns_in_pattern(shares: list[Fraction]) -> list[int]:
    length = min(math.lcm(*(share.denominator for share in shares)), LONGEST_PATTERN)
    return [max(round(share * length), 1) for share in shares]


class Mixture:
    """At every point each source is less than one sample from its share, and so less than two over any stretch.

    For that, a source's k-th sample must fall in a window round k / share. Of the windows that are open, the one
    that closes first goes next, which is known to meet every window.
    """

    def __init__(self, shares: list[Fraction]) -> None:
        turns = turns_in_pattern(shares)
        length = sum(turns)
        taken = [0] * len(turns)
        waiting = [(0, source) for source in range(len(turns))]  # by when the window opens
        opened: list[tuple[int, int]] = []  # by when it closes
        pattern = []
        for now in range(length):
            while waiting and waiting[0][0] <= now:
                _, source = heapq.heappop(waiting)
                heapq.heappush(opened, (-(-(taken[source] + 1) * length // turns[source]), source))
            _, source = heapq.heappop(opened)
            pattern.append((source, taken[source]))
            taken[source] += 1
            heapq.heappush(waiting, (taken[source] * length // turns[source], source))
        self.turns, self.pattern = np.array(turns), np.array(pattern)

    def locate(self, samples: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """For samples counted from the run's first: each one's source, and its number among that source's."""
        rounds, places = np.divmod(samples, len(self.pattern))
        sources, earlier = self.pattern[places].T
        return sources, rounds * self.turns[sources] + earlier

    def taken_before(self, sample: int) -> list[int]:
        """How many of the earlier samples came from each source."""
        rounds, place = divmod(sample, len(self.pattern))
        return (rounds * self.turns + np.bincount(self.pattern[:place, 0], minlength=len(self.turns))).tolist()

"""Which text each step reads: a pure function of the seed and the step, with nothing stored."""

import numpy as np
from numpy.typing import NDArray

ROUNDS = 6


def permute(positions: NDArray[np.int64], size: int, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
    """Where a shuffle of `size` things sends these positions.

    A Feistel network shuffles the next power of four. What lands beyond `size` goes through it again.
    """
    half = np.uint64(max((size - 1).bit_length() + 1, 2) // 2)
    mask = (np.uint64(1) << half) - np.uint64(1)
    values = positions.astype(np.uint64)
    pending = np.ones(len(values), bool)
    while pending.any():
        left, right = values[pending] >> half, values[pending] & mask
        for key in keys:
            mixed = (right ^ key) * np.uint64(0x9E3779B97F4A7C15)
            mixed = (mixed ^ (mixed >> np.uint64(32))) * np.uint64(0xBF58476D1CE4E5B9)
            left, right = right, left ^ (mixed >> np.uint64(32)) & mask
        values[pending] = left << half | right
        pending = values >= size
    return values.astype(np.int64)


def window_starts(samples: NDArray[np.int64], tokens: int, context: int, seed: int) -> NDArray[np.int64]:
    """Where each of these samples, counted from the source's first, begins in its training text.

    An epoch cuts the text into windows and reads each once. The next has other cuts and another order.
    """
    windows = tokens // context
    epochs, positions = np.divmod(samples, windows)
    starts = np.empty_like(samples)
    for epoch in np.unique(epochs).tolist():
        shift, *keys = np.random.SeedSequence([seed, epoch]).generate_state(1 + ROUNDS, np.uint64)
        chosen = epochs == epoch
        starts[chosen] = permute(positions[chosen], windows, np.array(keys)) * context + int(shift) % context
    return starts

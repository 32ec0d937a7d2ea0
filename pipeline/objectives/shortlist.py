"""The few tokens that a small step's loss needs: those in its text, and a sample that stands for the rest."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# With less of the list than this left for the sample, its estimate of the other tokens would be too rough.
LEAST_SAMPLED_SHARE = 1 / 16


class Shortlist(NamedTuple):
    ids: NDArray[np.int64]
    counts: NDArray[np.float32]  # how many tokens of the vocabulary each stands for
    places: NDArray[np.int64]  # of the targets, in `ids`


def shortlist(targets: NDArray[np.int64], vocab_size: int, size: int, seed: list[int]) -> Shortlist | None:
    present, places = np.unique(targets, return_inverse=True)
    sampled = size - len(present)
    if sampled < LEAST_SAMPLED_SHARE * size:
        return None
    absent = np.delete(np.arange(vocab_size), present)
    # At even intervals, since BPE numbers its tokens roughly from the common to the rare.
    stride = len(absent) / sampled
    chosen = (stride * (np.arange(sampled) + np.random.default_rng(seed).random())).astype(np.int64)
    counts = np.repeat(np.array([1, stride], np.float32), [len(present), sampled])
    return Shortlist(np.concatenate([present, absent[chosen]]), counts, places.reshape(targets.shape))

"""MinHash signatures: the share of places at which two agree estimates the Jaccard similarity of their texts."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from pipeline.data.cleaning.words import GOLDEN, Hashes, runs_of, scramble, words_of

SHINGLE_WORDS = 5
# Texts of similarity 0.9 share a band 9,999 times in 10,000, and those of 0.8, 19 times in 20.
BANDS, ROWS = 16, 8
PLACES = BANDS * ROWS
SIMILARITY = 0.8
# A place is stored as one of this many printable characters, which DuckDB's `hamming` can compare.
SYMBOLS = 94
MOST_DIFFERENCES = round(PLACES * (1 - SIMILARITY) * (1 - 1 / SYMBOLS))
# Each odd multiplier permutes the 32-bit numbers.
MULTIPLIERS = scramble(np.arange(1, PLACES + 1, dtype=np.uint64) * GOLDEN).astype(np.uint32) | np.uint32(1)


class Signatures(NamedTuple):
    exists: NDArray[np.bool_]  # A text shorter than a shingle has none.
    symbols: NDArray[np.uint8]  # (texts, places)
    bands: Hashes  # (bands, texts)


def signatures(texts: list[str]) -> Signatures:
    least = np.full((PLACES, len(texts)), 2**32 - 1, np.uint32)
    exists = np.zeros(len(texts), bool)
    for words in words_of(texts):
        shingles = runs_of(words, SHINGLE_WORDS)
        if not len(shingles.hashes):
            continue
        starts = np.flatnonzero(np.diff(shingles.owners, prepend=-1))
        owners, values = shingles.owners[starts], shingles.hashes.astype(np.uint32)
        found = np.stack([np.minimum.reduceat(values * multiplier, starts) for multiplier in MULTIPLIERS])
        least[:, owners] = np.minimum(least[:, owners], found)
        exists[owners] = True
    bands = np.zeros((BANDS, len(texts)), np.uint64)
    for row in range(ROWS):
        bands = scramble(bands + least[row::ROWS])
    # The lowest bits of a product say little about it.
    return Signatures(exists, np.ascontiguousarray((least.T >> 4) % SYMBOLS + ord("!"), np.uint8), bands)

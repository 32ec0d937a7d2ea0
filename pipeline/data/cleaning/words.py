"""Text as a sequence of word hashes, computed for a whole batch at once.

A word is a run of letters, marks and digits, whatever their case. In scripts that are written without spaces,
each character is a word.
"""

import unicodedata
from collections.abc import Iterator
from functools import cache
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

# Thai and Lao, Tibetan, Myanmar, Khmer, kana, and the ideographs.
UNSPACED = [
    (0x0E00, 0x0EFF), (0x0F00, 0x0FFF), (0x1000, 0x109F), (0x1780, 0x17FF), (0x3040, 0x30FF), (0x3400, 0x9FFF),
    (0xF900, 0xFAFF), (0xFF66, 0xFF9F), (0x20000, 0x323AF),
]  # fmt: skip
# The arrays for this many characters stay in the cache. Longer documents are taken in stretches that overlap.
STRETCH = 1 << 17
OVERLAP = 256
GOLDEN = np.uint64(0x9E3779B97F4A7C15)

Hashes = NDArray[np.uint64]


class Words(NamedTuple):
    hashes: Hashes
    owners: NDArray[np.int64]  # for each word, which of the texts it is in


def scramble(values: Hashes) -> Hashes:
    values = (values ^ (values >> np.uint64(31))) * GOLDEN
    return values ^ (values >> np.uint64(29))


@cache
def character_codes() -> NDArray[np.uint32]:
    """0 between words. Otherwise a random number that is the same in either case, and odd in an unspaced script."""
    folded = np.zeros(0x110000, np.uint64)
    for code in range(0x20000):
        if unicodedata.category(chr(code))[0] in "LMN":
            folded[code] = ord(chr(code).casefold()[0])
    folded[0x20000:0x323B0] = np.arange(0x20000, 0x323B0)
    codes = np.where(folded, scramble(scramble(folded)).astype(np.uint32) << 2 | 2, 0).astype(np.uint32)
    for first, last in UNSPACED:
        codes[first : last + 1] |= codes[first : last + 1] > 0
    return codes


def words_of(texts: list[str]) -> Iterator[Words]:
    stretches: list[str] = []
    owners: list[int] = []
    size = 0
    for index, text in enumerate(texts):
        for start in range(0, max(len(text) - OVERLAP, 1), STRETCH):
            stretches.append(text[start : start + STRETCH + OVERLAP])
            owners.append(index)
            size += len(stretches[-1])
            if size >= STRETCH:
                yield hash_words(stretches, owners)
                stretches, owners, size = [], [], 0
    if stretches:
        yield hash_words(stretches, owners)


def hash_words(texts: list[str], owners: list[int]) -> Words:
    joined = np.frombuffer(" ".join(["", *texts]).encode("utf-32-le"), np.uint32)
    codes = character_codes().take(joined)
    before, here = codes[:-1], codes[1:]
    is_start = (here > 0) & ((before == 0) | ((here | before) & 1).astype(bool))
    starts = np.flatnonzero(is_start)
    # Each character is mixed with the one before it in its word, so that their order counts.
    mixed = (here >> 1) * np.where(is_start, 1, before >> 1 | 1)
    hashes = np.add.reduceat(mixed, starts, dtype=np.uint32) if len(starts) else mixed[:0]
    text_ends = np.cumsum([len(text) + 1 for text in texts])
    return Words(hashes.astype(np.uint64), np.repeat(owners, np.diff(np.searchsorted(starts, text_ends), prepend=0)))


def runs_of(words: Words, length: int) -> Words:
    """A hash of each run of this many words within one text."""
    count = max(len(words.hashes) - length + 1, 0)
    hashes = np.zeros(count, np.uint64)
    for offset in range(length):
        hashes = (hashes + words.hashes[offset : offset + count]) * GOLDEN
    inside = words.owners[:count] == words.owners[length - 1 :][:count]
    return Words(scramble(hashes[inside]), words.owners[:count][inside])

"""Finds documents that overlap an evaluation set."""

from functools import cache

import numpy as np

from pipeline.data.cleaning.words import Hashes, Words, runs_of, words_of
from pipeline.data.reading.model import InputFile
from pipeline.data.reading.reader import Reader, spans_of

# A shared run of this many words is an overlap, as in GPT-3's paper. A shorter text must stand whole in the
# document. One below the least, such as "yes", would match by chance, and must be all of the document.
RUN_WORDS = 13
LEAST_WORDS = 8


class EvaluationSet:
    def __init__(self, texts: list[str]) -> None:
        found: dict[int, list[Hashes]] = {length: [] for length in range(LEAST_WORDS, RUN_WORDS + 1)}
        for words in words_of(texts):
            lengths = np.minimum(np.bincount(words.owners)[words.owners], RUN_WORDS)
            for length, hashes in found.items():
                hashes.append(runs_of(Words(*(each[lengths == length] for each in words)), length).hashes)
        runs = {length: np.unique(np.concatenate(hashes)) for length, hashes in found.items() if hashes}
        self.runs = {length: hashes for length, hashes in runs.items() if len(hashes)}
        self.whole = {text.strip() for text in texts}

    def overlaps(self, texts: list[str]) -> np.ndarray:
        result = np.array([text.strip() in self.whole for text in texts], bool)
        for words in words_of(texts):
            for length, known in self.runs.items():
                runs = runs_of(words, length)
                nearest = known.take(np.searchsorted(known, runs.hashes), mode="clip")
                result[runs.owners[nearest == runs.hashes]] = True
        return result


@cache
def evaluation_set(files: tuple[InputFile, ...]) -> EvaluationSet:
    """Read with every string of a record, which the reader joins with zeros."""
    batches = Reader(list(spans_of(files)))
    return EvaluationSet([part for passages in batches for text in passages.texts for part in text.split("\0")])

"""BERT's pretraining: fill in masked tokens, and tell whether the second half of a text follows the first."""

import math
import re
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from models.bert import MASKED_SHARE
from models.layers.head import UNSCORED
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.objectives.heldout import Arguments, HeldOut, lengths_of, stacked
from pipeline.objectives.source import Batch
from pipeline.objectives.windows import WindowSource

# Of the chosen tokens, these shares become [MASK] and a random token. The others stay.
HIDDEN, REPLACED = 0.8, 0.1
# [CLS] and two [SEP]
FRAME = 3
SENTENCE_END = re.compile(r"([.!?。！？।॥؟]['\"”’)]*|\n)\s*$")


class Masked(NamedTuple):
    tokens: NDArray
    segments: NDArray
    places: NDArray
    ids: NDArray  # that stood at those places
    is_unrelated: int

    @property
    def length(self) -> int:
        return len(self.tokens)

    @property
    def scored(self) -> int:
        return int((self.ids != UNSCORED).sum())


def masked_count(tokens: int) -> int:
    return max(round(MASKED_SHARE * tokens), 1)


def collate(samples: Sequence[Masked], next_sentence_weight: float = 0.0) -> Arguments:
    lengths = lengths_of([each.tokens for each in samples])
    return (
        stacked([each.tokens for each in samples]),
        lengths if lengths.min() < lengths.max() else None,  # With no mask, a GPU has a faster kernel.
        stacked([each.segments for each in samples]),
        stacked([each.places for each in samples]),
        stacked([each.ids for each in samples], UNSCORED),
        torch.tensor([each.is_unrelated for each in samples] or [UNSCORED]),
        torch.tensor(float(next_sentence_weight)),
    )


class Masking:
    def __init__(self, tokenizer: Tokenizer, context: int) -> None:
        self.cls, self.sep, self.mask = (tokenizer.bert_id(name) for name in ("cls", "sep", "mask"))
        self.end_id, self.room = tokenizer.end_id, context - FRAME
        self.is_control = np.isin(np.arange(tokenizer.vocab_size), list(tokenizer.controls))
        self.ordinary = np.flatnonzero(~self.is_control)
        spellings = tokenizer.reference.decode_batch([[each] for each in range(tokenizer.vocab_size)])
        self.ends_sentence = np.array([bool(SENTENCE_END.search(each)) for each in spellings])

    def cut(self, ids: NDArray, chance: np.random.Generator) -> int:
        """Between two sentences of one document, or anywhere if there are none."""
        places = np.flatnonzero(self.ends_sentence[ids[:-1]] & (ids[1:] != self.end_id))
        return 1 + int(chance.choice(places) if len(places) else chance.integers(max(len(ids) - 1, 1)))

    def sample(self, ids: NDArray, read: Callable[[int, int], NDArray], seed: list[int]) -> Masked:
        """`read` gives so many ids from any place in the whole text, which wraps round.

        The seed ends in the sample's number. Every other one is unrelated, since in an uneven batch the gradient
        towards its likelier answer would drown the rest.
        """
        chance, is_unrelated = np.random.default_rng(seed), seed[-1] % 2
        cut = self.cut(ids, chance)
        second = ids[cut:]
        if is_unrelated:
            other = read(int(chance.integers(1 << 62)), 2 * len(ids))
            second = other[self.cut(other[: len(ids)], chance) :][: len(second)]
        tokens = np.concatenate([[self.cls], ids[:cut], [self.sep], second, [self.sep]]).astype(np.int64)
        count = masked_count(len(ids))
        # Control tokens come last, so they are taken only if there is nothing else, and then they are not scored.
        places = np.argsort(chance.random(len(tokens)) + self.is_control[tokens])[:count]
        wanted = np.where(self.is_control[tokens[places]], UNSCORED, tokens[places])
        fate = np.where(wanted == UNSCORED, 1, chance.random(count))
        tokens[places] = np.select(
            [fate < HIDDEN, fate < HIDDEN + REPLACED], [self.mask, chance.choice(self.ordinary, count)], tokens[places]
        )
        return Masked(tokens, np.arange(len(tokens)) >= cut + 2, places, wanted, is_unrelated)

    def heldout(self, documents: Sequence[NDArray], most_tokens: float = math.inf) -> HeldOut:
        """Joined as in training, and masked alike every time."""
        text = np.concatenate([np.append(ids, [self.end_id]) for ids in documents])[:-1].astype(np.int64)

        def read(start: int, count: int) -> NDArray:
            return text[(start + np.arange(count)) % len(text)]

        starts = range(0, len(text), self.room * max(math.ceil(len(text) / most_tokens), 1))
        samples = (self.sample(text[at : at + self.room], read, [number]) for number, at in enumerate(starts))
        return HeldOut(samples, 0, collate)


class MaskedBatches(WindowSource):
    @cached_property
    def masking(self) -> Masking:
        return Masking(self.shards.tokenizer, self.context)

    def at(self, step: int) -> Batch:
        """A sample's number in its own source seeds it: each epoch has new masks, and each source both answers."""
        numbers, masking = self.samples_at(step)[self.own], self.masking
        samples = [
            masking.sample(ids[: masking.room], self.shards.training[source].read, [self.seed, step, number])
            for ids, source, number in zip(self.windows(numbers), *self.mixture.locate(numbers), strict=True)
        ]
        # The step's loss is the mean over the masks plus the mean over the sequences.
        count = masked_count(masking.room)
        weighted = partial(collate, next_sentence_weight=count)
        passes = [weighted(samples[index * self.rows :][: self.rows]) for index in range(self.passes)]
        return Batch(passes, self.sequences * count)

    def heldout(self, source: int, most_tokens: int) -> HeldOut:
        return self.masking.heldout(list(self.shards.heldout_documents(source)), most_tokens)

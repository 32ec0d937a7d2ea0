"""Examples as a model takes them: with their special tokens, and cut to fit its context."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from models.config import ModelConfig
from models.layers.head import UNSCORED
from pipeline.console import say
from pipeline.data.sharding.examples import Example
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.objectives.heldout import Arguments, HeldOut, Sample, lengths_of, stacked


class Framing:
    """It counts the examples that it cuts."""

    def __init__(self, tokenizer: Tokenizer, config: ModelConfig) -> None:
        self.tokenizer, self.context, self.cut = tokenizer, config.context, 0

    def frame(self, example: Example) -> Sample:
        raise NotImplementedError

    def collate(self, samples: Sequence) -> Arguments:
        raise NotImplementedError

    def tell_cuts(self) -> None:
        if self.cut:
            say(f"Texts cut to fit the context of {self.context:,} tokens: {self.cut:,}.")

    def held(self, samples: Sequence) -> HeldOut:
        return HeldOut(samples, 0, self.collate)


class Pair(NamedTuple):
    source: NDArray
    target: NDArray  # with an end-of-text id before it, from which the decoder starts

    @property
    def length(self) -> int:
        return max(len(self.source), self.scored)

    @property
    def scored(self) -> int:
        return len(self.target) - 1


class PairFraming(Framing):
    def frame(self, example: Example) -> Pair:
        """A target that is cut has no end, so that the model does not learn to stop there."""
        end, target = [self.tokenizer.end_id], example.ids[:0] if example.target is None else example.target
        self.cut += max(len(example.ids), len(target)) >= self.context
        return Pair(
            np.append(example.ids[: self.context - 1], end), np.concatenate([end, target, end])[: self.context + 1]
        )

    def collate(self, samples: Sequence[Pair]) -> Arguments:
        sources, targets = [each.source for each in samples], [each.target for each in samples]
        inputs = stacked([ids[:-1] for ids in targets])
        return stacked(sources), lengths_of(sources), inputs, stacked([ids[1:] for ids in targets], UNSCORED)

    def held(self, samples: Sequence[Pair]) -> HeldOut:
        texts = self.tokenizer.reference.decode_batch([each.target.tolist() for each in samples])
        return HeldOut(samples, sum(len(text.encode()) for text in texts), self.collate)


class Labelled(NamedTuple):
    tokens: NDArray
    label: int
    scored: int = 1

    @property
    def length(self) -> int:
        return len(self.tokens)


class LabelFraming(Framing):
    def __init__(self, tokenizer: Tokenizer, config: ModelConfig) -> None:
        super().__init__(tokenizer, config)
        self.cls, self.sep = tokenizer.bert_id("cls"), tokenizer.bert_id("sep")
        self.numbers = {label: number for number, label in enumerate(config.labels)}

    def frame(self, example: Example) -> Labelled:
        self.cut += len(example.ids) > self.context - 2
        tokens = np.concatenate([[self.cls], example.ids[: self.context - 2], [self.sep]])
        return Labelled(tokens, UNSCORED if example.label is None else self.numbers[example.label])

    def collate(self, samples: Sequence[Labelled]) -> Arguments:
        rows = [each.tokens for each in samples]
        return stacked(rows), lengths_of(rows), None, torch.tensor([each.label for each in samples] or [UNSCORED])


FRAMINGS: dict[str, type[Framing]] = {"pairs": PairFraming, "labels": LabelFraming}

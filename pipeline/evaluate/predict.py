"""The `predict` command: a classifier's labels, or the words that an encoder would put in a mask."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from models import bert
from models.traits import MASK
from pipeline.data.reading.inputs import find_inputs
from pipeline.data.reading.model import FORMATS, Reading, suffixes
from pipeline.data.reading.reader import Reader, whole
from pipeline.data.sharding.examples import Example
from pipeline.errors import UserError
from pipeline.evaluate.text import BATCH_TOKENS
from pipeline.formats.stored import StoredModel
from pipeline.objectives.framing import LabelFraming
from pipeline.objectives.heldout import groups, lengths_of, moved, stacked


class Predictor:
    def __init__(self, stored: StoredModel) -> None:
        stored.require("predict", "labels", "masked")
        self.tokenizer, self.config, self.model = stored.tokenizer, stored.config, cast(bert.Model, stored.load())
        self.framing = LabelFraming(self.tokenizer, self.config)

    def tokens_of(self, text: str) -> NDArray:
        """To a classifier, "[MASK]" is only text. To any other it is the mask, which takes the space before it."""
        *before, last = [text] if self.config.labels else text.split(MASK)
        ids = [
            token
            for part in before
            for token in [*self.tokenizer.encode(part.rstrip()), self.tokenizer.bert_id("mask")]
        ]
        return self.framing.frame(Example(np.array(ids + self.tokenizer.encode(last), np.int64))).tokens

    def hidden(self, rows: Sequence[NDArray]) -> Iterator[tuple[list[int], Tensor]]:
        """Rows of like length at a time: their indices, and the encoder's output."""
        order = sorted(range(len(rows)), key=lambda index: -len(rows[index]))
        for group in groups([len(rows[index]) for index in order], BATCH_TOKENS[self.model.device.type]):
            batch = [rows[index] for index in order[group]]
            yield order[group], self.model.hidden(*moved((stacked(batch), lengths_of(batch)), self.model.device))

    @torch.inference_mode()
    def log_probabilities(self, rows: Sequence[NDArray]) -> Tensor:
        table = torch.zeros(len(rows), len(self.config.labels))
        for indices, hidden in self.hidden(rows):
            table[indices] = self.model.classify(hidden).float().log_softmax(dim=1).cpu()
        return table

    def label(self, rows: list[NDArray], top: int) -> list[dict[str, Any]]:
        labels = self.config.labels
        chances, numbers = (each.tolist() for each in self.log_probabilities(rows).exp().topk(min(top, len(labels))))
        return [
            {
                "label": labels[own[0]],
                "probabilities": {labels[number]: each for number, each in zip(own, shares, strict=True)},
            }
            for own, shares in zip(numbers, chances, strict=True)
        ]

    @torch.inference_mode()
    def fill(self, rows: list[NDArray], top: int) -> list[dict[str, Any]]:
        results: list[dict[str, Any]] = [{"masks": []} for _ in rows]
        mask, vocab_size = self.tokenizer.bert_id("mask"), self.tokenizer.vocab_size
        for indices, hidden in self.hidden(rows):
            places = stacked([np.flatnonzero(rows[index] == mask) for index in indices], -1).to(hidden.device)
            at_masks = places >= 0
            chances = (
                self.model.head(self.model.at_masks(hidden, places.clamp(min=0))[at_masks])[:, :vocab_size]
                .float()
                .softmax(dim=1)
            )
            best = zip(*(each.tolist() for each in chances.topk(min(top, vocab_size))), strict=True)
            for (row, _), (shares, ids) in zip(at_masks.nonzero().tolist(), best, strict=True):
                words = [
                    {"word": self.tokenizer.decode([each]).strip(), "id": each, "probability": share}
                    for each, share in zip(ids, shares, strict=True)
                ]
                results[indices[row]]["masks"].append(words)
        return results

    def predict(self, texts: list[str], places: list[str], top: int) -> Iterator[dict[str, Any]]:
        rows = list(map(self.tokens_of, texts))
        for text, place, ids in zip(texts, places, rows, strict=True) if not self.config.labels else ():
            if MASK not in text:
                raise UserError(
                    f"{place} has no {MASK}, and this model has no labels. Put {MASK} in the place of a word."
                )
            if (ids == self.tokenizer.bert_id("mask")).sum() < text.count(MASK):
                raise UserError(
                    f"{place} has a {MASK} past the model's {self.config.context:,} tokens. Shorten the text."
                )
        results = (self.label if self.config.labels else self.fill)(rows, top)
        return ({"text": text} | result for text, result in zip(texts, results, strict=True))


def is_literal(given: str) -> bool:
    """A phrase, not the name of anything."""
    is_phrase = (" " in given or MASK in given) and suffixes(given)[0] not in FORMATS
    return is_phrase and (len(given.encode()) > 255 or not Path(given).exists())


def predictions(stored: StoredModel, given: str, reading: Reading, top: int) -> Iterator[dict[str, Any]]:
    files = [] if is_literal(given) else find_inputs([given], reading._replace(split=reading.split or "line")).files
    predictor = Predictor(stored)
    if is_literal(given):
        yield from predictor.predict([given], ["The text"], top)
    for file in files:
        for passages in Reader([whole(file)]):
            yield from predictor.predict(
                passages.texts, [f"{file.path}, line {line + 1}" for _, line in passages.places], top
            )
    predictor.framing.tell_cuts()


def in_brief(prediction: dict[str, Any]) -> str:
    if "label" in prediction:
        return f"{prediction['label']}\t{prediction['probabilities'][prediction['label']]:.3f}"
    return "; ".join(
        ", ".join(f"{each['word']} {each['probability']:.3f}" for each in words) for words in prediction["masks"]
    )

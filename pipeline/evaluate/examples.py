"""`eval` for a translator, which gets BLEU and chrF, and for a classifier, which gets accuracy and F1."""

from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from pipeline.data.account import account, tell
from pipeline.data.cleaning.words import character_codes
from pipeline.data.reading.inputs import Inputs
from pipeline.data.reading.model import InputFile, Reading
from pipeline.data.reading.reader import Reader, unit_of, whole
from pipeline.data.sharding.examples import Example, Examples
from pipeline.data.sharding.labels import unseen
from pipeline.data.sharding.stage import KIND_NAMES
from pipeline.errors import UserError
from pipeline.evaluate.generate import Sampling
from pipeline.evaluate.predict import Predictor
from pipeline.evaluate.text import BATCH_TOKENS, shards_to_score
from pipeline.evaluate.translate import Translator
from pipeline.formats.stored import StoredModel
from pipeline.objectives.heldout import moved

TRANSLATED_AT_ONCE = 32
FIRST_IDEOGRAPH = 0x3400


def as_in_training(file: InputFile, stored: StoredModel) -> InputFile:
    """Columns that are not named are those that the run read."""
    kind = stored.config.objective
    if file.reading.kind == kind:
        return file
    usual = Reading(label="label")
    if stored.checkpoint and not (data := stored.checkpoint.recipe.data).train[0].target_path:
        usual = own if (own := data.reading(data.train[0])).kind == kind else usual
    if file.reading.kind != "text" or usual.kind != kind:
        how = "--label" if kind == "labels" else "--source and --target: two files or, with --text, two fields"
        raise UserError(f"This model is scored on {KIND_NAMES[kind]}. Give {how}.")
    field = usual.field if file.reading.field == Reading().field else file.reading.field
    return file._replace(reading=file.reading._replace(field=field, target=usual.target, label=usual.label))


def examples_of(stored: StoredModel, found: Inputs) -> Iterator[tuple[Example, str]]:
    """Each with the text of its target, if it has one."""
    tokenizer, labels = stored.tokenizer, list(stored.config.labels)

    def known(example: Example, where: str) -> Example:
        if labels and example.label not in labels:
            raise unseen(str(example.label), labels, where)
        return example

    for shards in shards_to_score(stored, found, stored.config.objective):
        held = Examples(shards)
        for example in (held[number] for source in shards.scored_sources for number in held.heldout(source)):
            yield (
                known(example, str(shards.folder)),
                "" if example.target is None else tokenizer.decode(example.target.tolist()),
            )
    files = [as_in_training(file, stored) for file in found.files]
    reader = Reader(list(map(whole, files)))
    for passages in reader:
        ids = tokenizer.encode_each(passages.texts)
        if passages.targets:
            yield from zip(map(Example, ids, tokenizer.encode_each(passages.targets)), passages.targets, strict=True)
        for own, label, (index, line) in zip(ids, passages.labels, passages.places, strict=False):
            yield known(Example(own, label=label), f"{files[index].path}, {unit_of(files[index])} {line + 1}"), ""
    if files:
        tell(account(reader.counts, found.left_out))


def evaluate(stored: StoredModel, found: Inputs, beams: int) -> dict[str, Any]:
    if not (rows := list(examples_of(stored, found))):
        raise UserError("There is no example to score: every one is empty. Name an input with text in it.")
    examples, references = map(list, zip(*rows, strict=True))
    figures = classify(stored, examples) if stored.config.labels else translate(stored, examples, references, beams)
    return figures | {"examples": len(examples)}


def bleu_split(references: list[str]) -> str:
    """sacrebleu's usual split is at spaces, and would take a sentence of Chinese or Thai for one word."""
    codes = np.frombuffer("".join(references).encode("utf-32-le"), np.uint32)
    unspaced = codes[character_codes().take(codes) % 2 == 1]
    if len(unspaced) <= len(codes) / 4:
        return "13a"
    return "zh" if np.mean(unspaced >= FIRST_IDEOGRAPH) > 0.9 else "char"


def overlap(outputs: list[str], references: list[str]) -> dict[str, Any]:
    from sacrebleu import BLEU, CHRF

    bleu = BLEU(force=True, tokenize=bleu_split(references))
    return {
        "bleu": bleu.corpus_score(outputs, [references]).score,
        "chrf": CHRF().corpus_score(outputs, [references]).score,
        "signature": str(bleu.get_signature()),
    }


def translate(stored: StoredModel, examples: list[Example], references: list[str], beams: int) -> dict[str, Any]:
    translator = Translator(stored)
    model, framing = translator.model, translator.framing
    pairs = list(map(framing.frame, examples))
    held = framing.held(pairs)
    with torch.inference_mode():
        batches = held.batches(BATCH_TOKENS[model.device.type])
        score = held.score(sum(model(*moved(batch, model.device)).item() for batch in batches))
    sampling = Sampling(temperature=0, max_tokens=stored.config.context, beams=beams)
    outputs = [
        each.text for each in translator.translate([each.source for each in pairs], sampling, TRANSLATED_AT_ONCE)
    ]
    return overlap(outputs, references) | {"loss": score.loss, "bpb": score.bpb, "beams": beams, "cut": framing.cut}


def classify(stored: StoredModel, examples: list[Example]) -> dict[str, Any]:
    predictor, labels = Predictor(stored), stored.config.labels
    samples = list(map(predictor.framing.frame, examples))
    table = predictor.log_probabilities([each.tokens for each in samples]).numpy()
    truth, chosen = np.array([each.label for each in samples]), table.argmax(axis=1)
    right, given, predicted = (
        np.bincount(each, minlength=len(labels)).tolist() for each in (truth[truth == chosen], truth, chosen)
    )
    by_label = [
        {
            "label": labels[index],
            "examples": given[index],
            "precision": right[index] / max(predicted[index], 1),
            "recall": right[index] / max(given[index], 1),
            "f1": 2 * right[index] / (given[index] + predicted[index]),
        }
        for index in range(len(labels))
        if given[index] or predicted[index]
    ]
    return {
        "labels": by_label,
        "accuracy": float(np.mean(truth == chosen)),
        "f1": float(np.mean([row["f1"] for row in by_label])),
        "loss": -float(table[np.arange(len(truth)), truth].mean()),
        "cut": predictor.framing.cut,
    }

"""The `eval` command."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import torch

from pipeline.console import amount, progress
from pipeline.corpus import shards_folder
from pipeline.data.inputs import InputFile, find_inputs
from pipeline.data.reader import SPAN_BYTES, read_span, spans_of
from pipeline.data.sharding import Corpus
from pipeline.data.shards import Shards
from pipeline.data.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.evaluate.heldout import HeldOut, Score, windows_of
from pipeline.formats.stored import StoredModel

BATCH_TOKENS = {"cuda": 32_768, "cpu": 2048}


def evaluate(stored: StoredModel, inputs: Sequence[str]) -> dict[str, float]:
    """Scores text files whole, and of shard folders their held-out text."""
    found = find_inputs(inputs)
    context = stored.config.context
    folders = found.shard_folders if inputs else [own_shards(stored)]
    for folder in folders:
        Shards(folder).require_tokenizer(stored.tokenizer)
    model = stored.load()
    device = model.head.weight.device
    nats, tokens, text_bytes = 0.0, 0, 0.0

    def parts() -> Iterator[HeldOut]:
        yield from (HeldOut.of_shards(Shards(folder), context) for folder in folders)
        yield from text_parts(found.files, stored.tokenizer, context)

    size = found.size + sum(Shards(folder).manifest.heldout_bytes for folder in folders)
    with torch.inference_mode(), progress("eval") as show:
        for part in parts():
            done = 0
            for ids, targets in part.batches(max(BATCH_TOKENS[device.type] // context, 1)):
                nats += model(ids.to(device), targets.to(device)).item()
                done = min(done + ids.numel(), part.tokens)
                show(
                    (text_bytes + part.text_bytes * done / part.tokens) / size,
                    f"{amount(tokens + done)} tokens",
                )
            tokens, text_bytes = tokens + part.tokens, text_bytes + part.text_bytes
    if not tokens:
        raise UserError(f"{', '.join(inputs)} holds no text: it is empty. Name an input with text in it.")
    score = Score(nats, tokens, text_bytes)
    return {
        "loss": score.loss,
        "perplexity": math.exp(score.loss),
        "bpb": score.bpb,
        "tokens": tokens,
        "bytes": int(text_bytes),
    }


def own_shards(stored: StoredModel) -> Path:
    if stored.checkpoint is None:
        raise UserError("Only a run has held-out text of its own. Name some with --text.")
    own = stored.checkpoint.folder.parents[1] / "shards"
    recipe = stored.checkpoint.recipe
    return own if own.is_dir() else shards_folder(recipe, Corpus.find(recipe.data.train, recipe.data.val))


def text_parts(files: list[InputFile], tokenizer: Tokenizer, context: int) -> Iterator[HeldOut]:
    """The text a few megabytes at a time. A document that spans several parts gets the windows of the whole."""
    windows: list[np.ndarray] = []
    unfinished = None
    text_bytes = 0
    for span in spans_of(files):
        passages = read_span(span)
        if not passages.texts:
            continue
        ids, offsets = tokenizer.encode_all(passages.texts)
        documents, lead = np.split(ids, offsets[1:-1]), tokenizer.end_id
        if unfinished is not None:
            documents, lead = [np.concatenate([unfinished[1:], ids])], int(unfinished[0])
        windows += windows_of(documents, lead, context)
        unfinished = None if passages.ends else windows.pop()
        text_bytes += sum(len(text.encode()) for text in passages.texts)
        if text_bytes >= SPAN_BYTES:
            yield HeldOut(windows, text_bytes, context)
            windows, text_bytes = [], 0
    yield HeldOut(windows, text_bytes, context)

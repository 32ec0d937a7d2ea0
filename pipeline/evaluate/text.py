"""`eval --text`."""

import math
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch

from models.layers.head import UNSCORED
from pipeline.console import amount, progress
from pipeline.data.account import account, tell
from pipeline.data.reading.inputs import Inputs
from pipeline.data.reading.reader import Reader, spans_of
from pipeline.data.sharding.shards import Shards
from pipeline.data.sharding.stage import KIND_NAMES
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.formats.stored import StoredModel
from pipeline.objectives.heldout import HeldOut, Score, Window, Windowing
from pipeline.run.data_stages import find_corpus, shards_folder
from pipeline.system.hardware import keep_freed_memory

BATCH_TOKENS = {"cuda": 32_768, "cpu": 1024}
MOST_USUAL_CONTEXT = 8192


def context_for(stored: StoredModel, context: int | None, stride: int | None) -> int:
    context = context or min(stored.config.context, MOST_USUAL_CONTEXT)
    if context > stored.config.max_context or (stride or 0) > context:
        raise UserError(f"--context can be at most {stored.config.max_context:,}, and --stride at most the context.")
    return context


def shards_to_score(stored: StoredModel, found: Inputs, kind: str) -> Iterator[Shards]:
    for shards in map(Shards, found.shard_folders):
        shards.require_tokenizer(stored.tokenizer)
        if shards.kind != kind:
            raise UserError(
                f"{shards.folder} holds {KIND_NAMES[shards.kind]}, and this model needs {KIND_NAMES[kind]}."
            )
        yield shards


def evaluate(stored: StoredModel, found: Inputs, context: int, stride: int | None = None) -> dict[str, Any]:
    """Scores text files whole, and of shard folders their held-out text."""
    windowing = Windowing(stored.lead_id, context, stride or context)
    held_out = []
    for shards in shards_to_score(stored, found, "text"):
        held_out += [HeldOut.of_shards(shards, source, windowing) for source in shards.scored_sources]
    reader = Reader(list(spans_of(found.files)))
    size = found.size + sum(part.text_bytes for part in held_out)
    keep_freed_memory()
    model = stored.load()
    device = model.device
    total = Score(0.0, 0, 0.0)
    with torch.inference_mode(), progress("eval") as show:
        for part in chain(held_out, text_parts(reader, stored.tokenizer, windowing)):
            nats, done = 0.0, 0
            for ids, targets in part.batches(BATCH_TOKENS[device.type]):
                nats += model(ids.to(device), targets.to(device)).item()
                done += int((targets != UNSCORED).sum())
                share = (total.text_bytes + part.text_bytes * done / part.tokens) / size
                show(min(share, 1), f"{amount(total.tokens + done)} tokens")
            total = Score.pooled([total, part.score(nats)])
    if not total.tokens:
        name = found.files[0].path if found.files else "The held-out split"
        raise UserError(f"{name} holds no text: it is empty. Name an input with text in it.")
    if found.files:
        tell(account(reader.counts, found.left_out))
    figures = {"loss": total.loss, "perplexity": math.exp(total.loss), "bpb": total.bpb}
    return figures | {"tokens": total.tokens, "bytes": int(total.text_bytes)}


def own_shards(stored: StoredModel) -> Path:
    if stored.checkpoint is None:
        raise UserError("Only a run has held-out text of its own. Name some with --text, or name a run too.")
    folder, recipe = stored.checkpoint.run / "shards", stored.checkpoint.recipe
    if not folder.is_dir():
        folder = shards_folder(recipe, find_corpus(recipe))
    if Shards(folder).digest != stored.checkpoint.state.shards:
        raise UserError(f"{folder} is not what this model was trained on. Name some held-out text with --text.")
    return folder


def text_parts(reader: Reader, tokenizer: Tokenizer, windowing: Windowing) -> Iterator[HeldOut]:
    """The text a few megabytes at a time. A document that spans several parts gets the windows of the whole."""
    unfinished = None
    for passages in reader:
        documents = tokenizer.encode_each(passages.texts)
        if unfinished:
            windows = list(windowing.cut(Window(np.concatenate([unfinished.ids, *documents]), unfinished.given)))
        else:
            windows = [window for each in documents for window in windowing.of_document(each)]
        unfinished = windows.pop() if windows and not passages.ends else None
        yield HeldOut(windows, sum(map(len, passages.encoded)))

"""The `inspect` command: what is in a shard folder, a tokenizer, a model or a recipe."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import models
from models.config import ModelConfig
from pipeline.data.inputs import find_inputs
from pipeline.data.reader import read_span, spans_of
from pipeline.data.sharding import Corpus
from pipeline.data.shards import MANIFEST, Shards
from pipeline.data.tokenizer import Tokenizer
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.errors import UserError
from pipeline.files import kind_of
from pipeline.recipe.load import is_recipe, load_recipe
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoint import STATE_FILE

# Enough text never to be what limits the model, for a recipe that names none.
AMPLE_BYTES = 1 << 50


def inspect(arguments: Sequence[str], texts: Sequence[str], verify: bool) -> dict[str, Any]:
    name, path = arguments[0], Path(arguments[0])
    if texts:
        return describe_tokenizer(load_tokenizer(name), texts)
    if is_recipe(name) or len(arguments) > 1 or ("=" in name and not path.exists()):
        return describe_model(config_of(load_recipe(arguments, complete=False)))
    if kind_of(path) == "shards" or (path / MANIFEST).is_file():
        shards = Shards(path)
        shards.check(contents=verify)
        return shards.summary()
    if kind_of(path) == "run" or any((path / file).is_file() for file in (STATE_FILE, "config.json")):
        from pipeline.formats.locate import open_model

        stored = open_model(name)
        position = stored.checkpoint.position if stored.checkpoint else None
        reached = position.model_dump(include={"step", "val_loss", "val_bpb"}, exclude_none=True) if position else {}
        return reached | describe_model(stored.config)
    return describe_tokenizer(load_tokenizer(name), texts)


def dump(folder: Path) -> Iterator[dict[str, Any]]:
    shards = Shards(folder / "shards" if kind_of(folder) == "run" else folder)
    for document in shards.documents():
        ids = document.tolist()
        yield {"text": shards.tokenizer.decode(ids), "ids": ids}


def describe_tokenizer(tokenizer: Tokenizer, inputs: Sequence[str]) -> dict[str, Any]:
    report: dict[str, Any] = {
        "vocab_size": tokenizer.vocab_size,
        "end_of_text": tokenizer.end_of_text,
        "end_id": tokenizer.end_id,
    }
    if not inputs:
        return report
    text_bytes = tokens = 0
    for span in spans_of(find_inputs(inputs).files):
        texts = read_span(span).texts
        text_bytes += sum(len(text.encode()) for text in texts)
        tokens += len(tokenizer.encode_all(texts)[0])
    if not tokens:
        raise UserError(f"{', '.join(inputs)} holds no text. Name an input with text in it.")
    return report | {"bytes": text_bytes, "tokens": tokens, "bytes_per_token": text_bytes / tokens}


def describe_model(config: ModelConfig) -> dict[str, Any]:
    model = models.outline(config)
    tensors = [
        {"name": name, "shape": list(parameter.shape), "parameters": parameter.numel()}
        for name, parameter in model.named_parameters()
    ]
    return asdict(config) | {"parameters": model.parameter_count(), "tensors": tensors}


def config_of(recipe: Recipe) -> ModelConfig:
    """The model that a recipe describes. What it leaves out is estimated from the size of its inputs."""
    from pipeline import hardware
    from pipeline.recipe.derive import derive
    from pipeline.recipe.sizing import BYTES_PER_TOKEN, vocab_size_for

    machine, settings = hardware.detect(), recipe.tokenizer
    vocab_size = load_tokenizer(settings.name).vocab_size if settings.name else settings.vocab_size
    text_bytes = AMPLE_BYTES
    if recipe.data.train and not (vocab_size and recipe.model.width and recipe.model.context):
        corpus = Corpus.find(recipe.data.train)
        ready = [Shards(folder) for folder in corpus.shard_folders]
        text_bytes = corpus.train.size + BYTES_PER_TOKEN * sum(shards.train_tokens for shards in ready)
        vocab_size = ready[0].manifest.vocab_size if ready else vocab_size
    vocab_size = vocab_size or vocab_size_for(recipe, text_bytes, machine)
    return derive(recipe, text_bytes // BYTES_PER_TOKEN, 0, vocab_size, machine).model.config(vocab_size)

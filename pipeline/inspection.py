"""The `inspect` command: what is in a shard folder, a tokenizer, a model or a recipe."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import models
from models.config import ModelConfig
from pipeline.data.account import account, tell
from pipeline.data.reading.inputs import CLEAN_MANIFEST, cleaned_files, find_inputs
from pipeline.data.reading.model import Reading
from pipeline.data.reading.reader import Reader, spans_of
from pipeline.data.sharding.examples import Examples
from pipeline.data.sharding.shards import MANIFEST, Shards
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.errors import UserError
from pipeline.formats.names import CONFIG_FILE
from pipeline.recipe.load import is_recipe, load_recipe
from pipeline.recipe.schema import Recipe
from pipeline.system.files import kind_of, read_json
from pipeline.train.checkpoints.checkpoint import STATE_FILE


def inspect(arguments: Sequence[str], texts: Sequence[str], reading: Reading, verify: bool) -> dict[str, Any]:
    name, path = arguments[0], Path(arguments[0])
    if texts:
        return describe_tokenizers(arguments, texts, reading)
    if is_recipe(name) or ("=" in arguments[-1] and not Path(arguments[-1]).exists()):
        return describe_model(config_of(load_recipe(arguments, complete=False)))
    if kind_of(path) == "clean":
        cleaned_files(path)  # which refuses an unfinished folder
        return read_json(path / CLEAN_MANIFEST)["account"]
    if kind_of(path) == "shards" or (path / MANIFEST).is_file():
        shards = Shards(path)
        shards.check(contents=verify)
        return shards.summary()
    if (
        kind_of(path) == "run"
        or any((path / file).is_file() for file in (STATE_FILE, CONFIG_FILE))
        or ("/" in name and not path.exists())
    ):
        from pipeline.formats.locate import open_model

        stored = open_model(name)
        position = stored.checkpoint.position if stored.checkpoint else None
        reached = position.model_dump(include={"step", "val_loss", "val_bpb"}, exclude_none=True) if position else {}
        return reached | describe_model(stored.checkpoint.state.model if stored.checkpoint else stored.config)
    return describe_tokenizers(arguments, texts, reading)


def dump(folder: Path) -> Iterator[dict[str, Any]]:
    shards = Shards(folder / "shards" if kind_of(folder) == "run" else folder)
    if shards.kind != "text":
        yield from dump_examples(shards)
        return
    for document in shards.documents():
        ids = document.tolist()
        yield {"text": shards.tokenizer.decode(ids), "ids": ids}


def dump_examples(shards: Shards) -> Iterator[dict[str, Any]]:
    decode = shards.tokenizer.decode
    for ids, target, label in Examples(shards):
        rest = (
            {"label": label} if target is None else {"target": decode(target.tolist()), "target_ids": target.tolist()}
        )
        yield {"text": decode(ids.tolist()), "ids": ids.tolist()} | rest


def attention(name: str, text: str, target: str | None, out: Path | None, as_json: bool) -> dict[str, Any]:
    from pipeline.evaluate.attention import attention_maps
    from pipeline.formats.locate import open_model
    from pipeline.report.attention_page import ATTENTION_FILE, write_maps

    maps = attention_maps(open_model(name), text, target)
    if out := out or (None if as_json else Path(ATTENTION_FILE)):
        write_maps(maps, text, out)
    result: dict[str, Any] = {"out": str(out)} if out else {}
    return (
        result | {"attention": [each._asdict() | {"weights": each.weights.tolist()} for each in maps]}
        if as_json
        else result
    )


def describe_tokenizers(names: Sequence[str], inputs: Sequence[str], reading: Reading) -> dict[str, Any]:
    tokenizers = [load_tokenizer(name) for name in names]
    rows: list[dict[str, Any]] = [
        {"name": name, "vocab_size": each.vocab_size, "end_of_text": each.end_of_text, "end_id": each.end_id}
        for name, each in zip(names, tokenizers, strict=True)
    ]
    if inputs:
        found = find_inputs(inputs, reading)
        reader = Reader(list(spans_of(found.files)))
        text_bytes, tokens = 0, [0] * len(names)
        for passages in reader:
            text_bytes += sum(map(len, passages.encoded))
            for index, tokenizer in enumerate(tokenizers):
                tokens[index] += len(tokenizer.encode_all(passages.texts)[0])
        if not all(tokens):
            raise UserError(f"{', '.join(inputs)} holds no text. Name an input with text in it.")
        tell(account(reader.counts, found.left_out))
        for row, count in zip(rows, tokens, strict=True):
            row |= {"bytes": text_bytes, "tokens": count, "bytes_per_token": text_bytes / count}
    return rows[0] if len(rows) == 1 else {"tokenizers": rows}


def describe_model(config: ModelConfig) -> dict[str, Any]:
    model = models.outline(config)
    total = model.parameter_count()
    tensors = [
        {
            "name": name,
            "shape": list(parameter.shape),
            "parameters": parameter.numel(),
            "share": parameter.numel() / total,
        }
        for name, parameter in model.named_parameters()
    ]
    shape = {name: value for name, value in vars(config).items() if name != "lora"}
    return shape | {"parameters": total, "trained_parameters": model.trained_count(), "tensors": tensors}


def config_of(recipe: Recipe) -> ModelConfig:
    from pipeline.recipe.estimate import estimate
    from pipeline.system import hardware

    return estimate(recipe, hardware.detect()).config

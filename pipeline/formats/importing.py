"""Reads a Hugging Face folder. What we do not implement is refused by name."""

import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
from pydantic import TypeAdapter, ValidationError
from safetensors import SafetensorError, safe_open
from torch import Tensor

import models
from models.config import ModelConfig
from pipeline.data.tokenizer import TOKENIZER_FILE
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.formats.names import FAMILIES, LLAMA3_ROPE, Family, links
from pipeline.formats.stored import StoredModel

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
# In any family, these must be absent or have these values.
UNIMPLEMENTED = {"quantization_config": None, "auto_map": None, "partial_rotary_factor": 1, "rope_interleaved": False}
# Old releases of transformers saved these constants among the weights.
BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq)")
STORED_TYPES = {"F32": "f32", "BF16": "bf16", "F16": "f16"}


def read_config(folder: Path, name: str) -> ModelConfig:
    given = read_json(folder / CONFIG_FILE)
    kind = given.get("model_type") if isinstance(given, dict) else None
    ours = next((each for each, family in FAMILIES.items() if family.model_type == kind), None)
    if not ours:
        known = ", ".join(family.model_type for family in FAMILIES.values())
        raise UserError(f"{name} has the architecture {kind!r}, which is not implemented. Use one of: {known}.")
    family = FAMILIES[ours]
    settings = family.defaults | {key: value for key, value in given.items() if value is not None}
    rope = {"rope_type": "default"} | (settings.get("rope_parameters") or {}) | (settings.get("rope_scaling") or {})
    rope["rope_type"] = rope.pop("type", rope["rope_type"])
    settings |= rope
    if problems := unimplemented(settings, family):
        raise UserError(f"{name} has {', '.join(problems)}, which is not implemented. Use a model without it.")
    keys = family.settings | (LLAMA3_ROPE if rope["rope_type"] == "llama3" else {})
    values = {field: settings[key] for key, field in keys.items() if key in settings} | {"family": ours}
    try:
        usual = {"kv_heads": values["heads"], "ffn_width": 4 * values["width"], "context": values["max_context"]}
        return TypeAdapter(ModelConfig).validate_python(usual | values | {"qkv_bias": ours == "gpt"})
    except (KeyError, TypeError, ArithmeticError, ValidationError) as error:
        raise UserError(f"{folder / CONFIG_FILE} does not give a whole shape ({error}). Restore it.") from None


def unimplemented(settings: dict[str, Any], family: Family) -> list[str]:
    allowed = {key: [value] for key, value in (UNIMPLEMENTED | family.fixed).items()}
    allowed["architectures"] = [[family.architecture]]
    allowed["rope_type"] = ["default", "llama3"]
    allowed["activation_function"] = ["gelu_new", "gelu_pytorch_tanh"]
    allowed["layer_types"] = [["full_attention"] * len(settings.get("layer_types", ()))]
    return [
        f"{key}={json.dumps(settings[key])[:80]}"
        for key, values in allowed.items()
        if key in settings and settings[key] not in values
    ]


def weight_files(folder: Path) -> list[str]:
    if (folder / WEIGHTS_FILE).is_file():
        return [WEIGHTS_FILE]
    if (folder / INDEX_FILE).is_file():
        return sorted({Path(name).name for name in read_json(folder / INDEX_FILE).get("weight_map", {}).values()})
    return []


def open_tensors(folder: Path, name: str, prefix: str) -> dict[str, tuple[Any, str]]:
    """For each of their names, an open file and the key in it. GPT-2's own file leaves the prefix out."""
    if not (files := weight_files(folder)):
        raise UserError(
            f"{name} has no {WEIGHTS_FILE}. Pickled weights, such as pytorch_model.bin, can run code and are never "
            "loaded. If you trust them, convert them with transformers: from_pretrained, then save_pretrained."
        )
    tensors = {}
    for file_name in files:
        try:
            file = safe_open(folder / file_name, "pt", backend="pread")
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(f"{folder / file_name} is missing, cut off or damaged ({error}). Fetch it again.") from None
        for key in file.offset_keys():
            tensors[key if key.startswith((prefix, "lm_head.")) else prefix + key] = file, key
    return {theirs: place for theirs, place in tensors.items() if not BUFFERS.fullmatch(theirs)}


def read_model(folder: Path, name: str) -> StoredModel:
    config = read_config(folder, name)
    tensors = open_tensors(folder, name, next(iter(FAMILIES[config.family].modules)).partition(".")[0] + ".")

    def read(theirs: str) -> Tensor:
        file, key = tensors[theirs]
        return file.get_tensor(key)

    if config.tie_embeddings and "lm_head.weight" in tensors:
        table = next(iter(FAMILIES[config.family].modules)) + ".weight"
        if table not in tensors or torch.equal(read(table), read("lm_head.weight")):
            tensors.setdefault(table, tensors.pop("lm_head.weight"))
        else:  # as transformers does
            config = replace(config, tie_embeddings=False)
    shapes = {ours: list(each.shape) for ours, each in models.outline(config).named_parameters()}
    wanted = links(config, set(shapes))
    expected = {link.theirs: link.shape(shapes) for link in wanted}
    found = {theirs: file.get_slice(key) for theirs, (file, key) in tensors.items()}
    for theirs in sorted(expected | found):
        shape = found[theirs].get_shape() if theirs in found else None
        if shape != expected.get(theirs) or found[theirs].get_dtype() not in STORED_TYPES:
            held = f"{found[theirs].get_dtype()} {shape}" if shape is not None else "missing"
            raise UserError(
                f"In {name}, the tensor {theirs} is {held}, but its {CONFIG_FILE} calls for "
                f"{expected.get(theirs, 'none')}, in f32, bf16 or f16. Use the model as it was published."
            )
    link_of = {ours: link for link in wanted for ours in link.ours}

    def weight(ours: str) -> Tensor:
        link = link_of[ours]
        values = read(link.theirs)
        return (values.t() if link.transposed else values).chunk(len(link.ours))[link.ours.index(ours)]

    tokenizer = load_tokenizer(folder)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(f"{name}'s tokenizer has ids past the model's {config.vocab_size:,}. Restore its own.")
    types = {STORED_TYPES[each.get_dtype()] for each in found.values()}
    config = replace(config, start_id=start_id_of(folder))
    return StoredModel(config, tokenizer, weight, types.pop() if len(types) == 1 else "f32", name=name, folder=folder)


def start_id_of(folder: Path) -> int | None:
    """What its tokenizer puts before every text."""
    encoding = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE)).encode("a")
    return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None

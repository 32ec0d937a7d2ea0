"""Writes a folder that stock transformers loads, and reads such a folder back."""

from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

import models
from models.config import ModelConfig
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.errors import UserError
from pipeline.files import claim, read_json, write_json
from pipeline.formats.names import FAMILIES, links
from pipeline.formats.stored import DTYPES, StoredModel
from pipeline.tensor_files import save_tensors

CONFIG_FILE = "config.json"
WEIGHTS_FILE = "model.safetensors"
FAMILY_KEY = "fromzero_family"
SOURCE_KEY = "fromzero_source"


def export(stored: StoredModel, out: Path, dtype: str | None = None) -> None:
    if stored.config.family not in FAMILIES:
        raise UserError(f"transformers has no class for the {stored.config.family} family. Use `--until train`.")
    torch_dtype = DTYPES[dtype or stored.dtype]
    with claim(out, "export"):
        tensors = their_tensors(stored, torch_dtype)
        # The config goes first and comes last, so that a half-written folder does not load.
        (out / CONFIG_FILE).unlink(missing_ok=True)
        save_tensors(out / WEIGHTS_FILE, tensors, **{SOURCE_KEY: stored.digest})
        stored.tokenizer.save(out, model_max_length=stored.config.context)
        special_ids = dict.fromkeys(("bos_token_id", "eos_token_id"), stored.tokenizer.end_id)
        write_json(out / "generation_config.json", special_ids | {"pad_token_id": stored.tokenizer.end_id})
        # With a pad_token_id here, fine-tuning would freeze the end-of-text embedding.
        write_json(out / CONFIG_FILE, their_config(stored.config, torch_dtype) | special_ids)


def is_export_of(folder: Path, stored: StoredModel) -> bool:
    try:
        with safe_open(folder / WEIGHTS_FILE, "pt") as file:
            return (folder / CONFIG_FILE).is_file() and (file.metadata() or {}).get(SOURCE_KEY) == stored.digest
    except (SafetensorError, FileNotFoundError):
        return False


def their_config(config: ModelConfig, dtype: torch.dtype) -> dict[str, Any]:
    family = FAMILIES[config.family]
    settings = {
        "architectures": [family.architecture],
        "model_type": family.model_type,
        FAMILY_KEY: config.family,
    }
    settings |= {theirs: getattr(config, ours) for theirs, ours in family.settings.items()} | family.fixed
    # transformers 4 reads `rope_theta` and `torch_dtype`, and 5 reads the others.
    settings |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    rope = {"rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta}}
    return settings | rope if "rope_theta" in settings else settings


def as_they_hold_it(config: ModelConfig) -> ModelConfig:
    """Their GPT-2 always has biases on queries, keys and values."""
    return replace(config, qkv_bias=True) if config.family == "gpt" else config


def their_tensors(stored: StoredModel, dtype: torch.dtype) -> dict[str, Tensor]:
    held = dict(models.outline(stored.config).named_parameters())
    wanted = dict(models.outline(as_they_hold_it(stored.config)).named_parameters())
    tensors = {}
    for link in links(stored.config, set(wanted)):
        joined = torch.cat(
            [stored.weight(name) if name in held else torch.zeros(wanted[name].shape) for name in link.ours]
        )
        tensors[link.theirs] = (joined.t() if link.transposed else joined).to(dtype).contiguous()
        if not tensors[link.theirs].isfinite().all():
            raise UserError(f"{link.theirs} has values too large for {dtype}. Export with --dtype bf16 or f32.")
    return tensors


def read_export(folder: Path) -> StoredModel:
    """Opens a folder that `export` wrote."""
    settings = read_json(folder / CONFIG_FILE)
    name = settings.get(FAMILY_KEY)
    if name not in FAMILIES or settings.get("transformers_version"):
        raise UserError(f"{folder} was not written by `fromzero export`, and other models cannot be read. Name a run.")
    values = {ours: settings[theirs] for theirs, ours in FAMILIES[name].settings.items()}
    values = {"family": name, "kv_heads": values["heads"]} | values
    config = as_they_hold_it(
        ModelConfig(**{each.name: values[each.name] for each in fields(ModelConfig) if each.name in values})
    )
    names = {name for name, _ in models.outline(config).named_parameters()}
    link_of = {ours: link for link in links(config, names) for ours in link.ours}

    def weight(ours: str) -> Tensor:
        link = link_of[ours]
        try:
            with safe_open(folder / WEIGHTS_FILE, "pt") as file:
                joined = file.get_tensor(link.theirs)
        except (SafetensorError, FileNotFoundError) as error:
            raise UserError(f"{folder / WEIGHTS_FILE} cannot be read ({error}). Export the model again.") from None
        return (joined.t() if link.transposed else joined).chunk(len(link.ours))[link.ours.index(ours)]

    dtype = next(name for name, dtype in DTYPES.items() if dtype == getattr(torch, settings["dtype"]))
    return StoredModel(config, load_tokenizer(folder), weight, dtype)

"""Writes a folder that stock transformers loads."""

import math
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
from safetensors import SafetensorError, safe_open
from tokenizers.processors import TemplateProcessing
from torch import Tensor

import models
from models.config import ModelConfig
from pipeline.data.tokenizer import TOKENIZER_FILE
from pipeline.errors import UserError
from pipeline.files import claim, write_json, write_text
from pipeline.formats.card import model_card
from pipeline.formats.importing import CONFIG_FILE, INDEX_FILE, WEIGHTS_FILE
from pipeline.formats.names import FAMILIES, LLAMA3_ROPE, Link, links
from pipeline.formats.stored import DTYPES, StoredModel
from pipeline.tensor_files import by_file, save_tensors

OWN_WEIGHTS = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class Joined(NamedTuple):
    """One tensor of theirs, not yet read."""

    link: Link
    shapes: dict[str, list[int]]  # of ours
    held: set[str]
    stored: StoredModel

    def read(self) -> Tensor:
        """As (outputs, inputs). Their GPT-2 always has biases on queries, keys and values."""
        parts = [self.stored.weight(n) if n in self.held else torch.zeros(self.shapes[n]) for n in self.link.ours]
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def as_they_store_it(self, dtype: torch.dtype) -> Tensor:
        return narrowed(self.read().t() if self.link.transposed else self.read(), dtype, self.link.theirs)


def their_tensors(stored: StoredModel) -> Iterator[Joined]:
    config = stored.config
    if config.family not in FAMILIES:
        raise UserError(f"transformers has no class for the {config.family} family. Use `--until train`.")
    held = {name for name, _ in models.outline(config).named_parameters()}
    theirs = models.outline(replace(config, qkv_bias=config.family == "gpt"))
    shapes = {name: list(parameter.shape) for name, parameter in theirs.named_parameters()}
    return (Joined(link, shapes, held, stored) for link in links(config, set(shapes)))


def narrowed(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    tensor = tensor.to(dtype).contiguous()
    if dtype == torch.float16 and not tensor.isfinite().all():
        raise UserError(f"{name} has values too large for f16. Export with --dtype bf16 or f32.")
    return tensor


def export(stored: StoredModel, out: Path, dtype: str | None = None) -> None:
    """Holds one file's tensors at a time."""
    if (dtype or stored.dtype) not in DTYPES:
        raise UserError(f"{dtype} needs --format gguf. For transformers, use f32, bf16 or f16.")
    if stored.folder and out.exists() and out.samefile(stored.folder):
        raise UserError(f"{out} is the model itself. Name another folder for the export.")
    torch_dtype = DTYPES[dtype or stored.dtype]

    def size_of(tensor: Joined) -> int:
        return math.prod(tensor.link.shape(tensor.shapes)) * torch_dtype.itemsize

    groups = list(by_file(their_tensors(stored), size_of))
    numbered = [f"model-{number:05d}-of-{len(groups):05d}.safetensors" for number in range(1, len(groups) + 1)]
    files = dict(zip(numbered if len(groups) > 1 else [WEIGHTS_FILE], groups, strict=True))
    with claim(out, "export"):
        for name, group in files.items():
            tensors = {each.link.theirs: each.as_they_store_it(torch_dtype) for each in group}
            # The config goes first and comes last, so that a half-written folder does not load.
            (out / CONFIG_FILE).unlink(missing_ok=True)
            save_tensors(out / name, tensors, source=stored.digest)
            del tensors
        for old in out.iterdir():
            if OWN_WEIGHTS.fullmatch(old.name) and old.name not in files:
                old.unlink()
        if len(files) > 1:
            places = {each.link.theirs: name for name, group in files.items() for each in group}
            total = sum(size_of(each) for group in groups for each in group)
            write_json(out / INDEX_FILE, {"metadata": {"total_size": total}, "weight_map": places})
        write_tokenizer(stored, out)
        write_text(out / "README.md", model_card(stored))
        special_ids = {"bos_token_id": stored.lead_id, "eos_token_id": stored.tokenizer.end_id}
        write_json(out / "generation_config.json", special_ids | {"pad_token_id": stored.tokenizer.end_id})
        # With a pad_token_id here, fine-tuning would freeze the end-of-text embedding.
        write_json(out / CONFIG_FILE, their_config(stored.config, torch_dtype) | special_ids)


def write_tokenizer(stored: StoredModel, out: Path) -> None:
    lead = stored.tokenizer.reference.id_to_token(stored.lead_id)
    stored.tokenizer.save(out, model_max_length=stored.config.max_context, bos_token=lead)
    if stored.config.start_id is not None:
        reference = tokenizers.Tokenizer.from_str(stored.tokenizer.definition)
        templates = f"{lead} $A", f"{lead} $A {lead}:1 $B:1"
        reference.post_processor = TemplateProcessing(*templates, [(lead, stored.lead_id)])
        write_text(out / TOKENIZER_FILE, reference.to_str())


def is_export_of(folder: Path, stored: StoredModel) -> bool:
    try:
        with safe_open(min(folder.glob("model*.safetensors"), default=folder / WEIGHTS_FILE), "pt") as file:
            return (folder / CONFIG_FILE).is_file() and (file.metadata() or {}).get("source") == stored.digest
    except (SafetensorError, FileNotFoundError):
        return False


def their_config(config: ModelConfig, dtype: torch.dtype) -> dict[str, Any]:
    family = FAMILIES[config.family]
    settings = {"architectures": [family.architecture], "model_type": family.model_type}
    settings |= {theirs: getattr(config, ours) for theirs, ours in family.settings.items()} | family.fixed
    # transformers 4 reads `torch_dtype`, `rope_theta` and `rope_scaling`, and 5 reads the others.
    settings |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    if "rope_theta" not in settings:
        return settings
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": config.rope_theta}
    if config.rope_factor == 1:
        return settings | {"rope_parameters": rope}
    rope |= {"rope_type": "llama3"} | {theirs: getattr(config, ours) for theirs, ours in LLAMA3_ROPE.items()}
    return settings | {"rope_parameters": rope, "rope_scaling": rope}

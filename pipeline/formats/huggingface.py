"""Writes a folder that stock transformers loads."""

import math
import re
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import tokenizers
import torch
from tokenizers.processors import TemplateProcessing
from torch import Tensor

import models
from models.config import ModelConfig
from models.traits import BERT_TOKENS, USUAL_BEAMS, traits_of
from pipeline.data.tokenizing.tokenizer import TOKENIZER_FILE
from pipeline.errors import UserError
from pipeline.formats.card import model_card
from pipeline.formats.importing import constants
from pipeline.formats.names import (
    BERT_CLASSIFIER,
    CONFIG_FILE,
    INDEX_FILE,
    LLAMA3_ROPE,
    WEIGHTS_FILE,
    Link,
    family_of,
    links,
)
from pipeline.formats.stored import DTYPES, StoredModel
from pipeline.system.files import claim, write_json, write_text
from pipeline.system.tensor_files import by_file, save_tensors

GENERATION_FILE = "generation_config.json"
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


def their_tensors(stored: StoredModel) -> list[Joined]:
    config = stored.config
    held = {name for name, _ in models.outline(config).named_parameters()}
    theirs = models.outline(replace(config, qkv_bias=config.qkv_bias or config.family == "gpt"))
    shapes = {name: list(parameter.shape) for name, parameter in theirs.named_parameters()}
    joined = [Joined(link, shapes, held, stored) for link in links(config, set(shapes))]
    fixed = constants(config)
    as_stored = replace(stored, weight=fixed.__getitem__)
    return joined + [
        Joined(Link(name, [name], False), {name: list(each.shape)}, {name}, as_stored) for name, each in fixed.items()
    ]


def narrowed(tensor: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    tensor = tensor.to(dtype).contiguous()
    if dtype == torch.float16 and not tensor.isfinite().all():
        raise UserError(f"{name} has values too large for f16. Export with --dtype bf16 or f32.")
    return tensor


def torch_dtype_of(name: str) -> torch.dtype:
    if name not in DTYPES:
        raise UserError(f"{name} needs --format gguf. For transformers, use f32, bf16 or f16.")
    return DTYPES[name]


def export(stored: StoredModel, out: Path, dtype: str | None = None) -> None:
    """Holds one file's tensors at a time."""
    if stored.folder and out.exists() and out.samefile(stored.folder):
        raise UserError(f"{out} is the model itself. Name another folder for the export.")
    torch_dtype = torch_dtype_of(dtype or stored.dtype)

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
        ids, generation = special_ids(stored)
        if generation:
            write_json(out / GENERATION_FILE, ids | generation)
        else:
            (out / GENERATION_FILE).unlink(missing_ok=True)
        write_json(out / CONFIG_FILE, their_config(stored.config, torch_dtype) | ids)


def special_ids(stored: StoredModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """For the model's config, and what its config for generation has besides."""
    config, end_id = stored.config, stored.tokenizer.end_id
    if traits_of(config.family).is_encoder:
        return {"pad_token_id": stored.tokenizer.bert_id("pad")}, {}
    ids = {"bos_token_id": stored.lead_id, "eos_token_id": end_id}
    if config.objective == "pairs":
        ids |= dict.fromkeys(("pad_token_id", "decoder_start_token_id"), end_id)
        return ids | {"forced_eos_token_id": None}, {"num_beams": USUAL_BEAMS, "max_length": config.context}
    # With a pad_token_id in the model's config, fine-tuning would freeze that token's embedding.
    return ids | {"pad_token_id": None}, {"pad_token_id": end_id}


def write_tokenizer(stored: StoredModel, out: Path) -> None:
    """It frames a text as training did."""
    config, end = stored.config, stored.tokenizer.end_of_text
    reference = tokenizers.Tokenizer.from_str(stored.tokenizer.definition)
    lead = str(reference.id_to_token(stored.lead_id))
    settings: dict[str, Any] = {"model_max_length": config.max_context, "bos_token": lead}
    templates = None
    if traits_of(config.family).is_encoder:
        lead, end = BERT_TOKENS["cls"], BERT_TOKENS["sep"]
        settings |= {
            f"{role}_token": token for role, token in BERT_TOKENS.items() if reference.token_to_id(token) is not None
        }
        # Those who fill masks write [MASK] in their text.
        settings |= {"bos_token": lead, "split_special_tokens": bool(config.labels)}
        settings["model_input_names"] = ["input_ids", "token_type_ids", "attention_mask"]
        templates = f"{lead} $A {end}", f"{lead} $A {end} $B:1 {end}:1"
    elif config.objective == "pairs":
        templates = f"$A {end}", f"$A {end} $B:1 {end}:1"
    elif config.start_id is not None:
        templates = f"{lead} $A", f"{lead} $A {lead}:1 $B:1"
    stored.tokenizer.save(out, **settings)
    if templates:
        reference.post_processor = TemplateProcessing(
            *templates, [(each, reference.token_to_id(each)) for each in {lead, end}]
        )
        write_text(out / TOKENIZER_FILE, reference.to_str())


def their_config(config: ModelConfig, dtype: torch.dtype) -> dict[str, Any]:
    family = family_of(config)
    settings: dict[str, Any] = {"architectures": [family.architecture], "model_type": family.model_type}
    settings |= {theirs: getattr(config, ours) for theirs, ours in family.settings.items()} | family.fixed
    # transformers 4 reads `torch_dtype`, `rope_theta` and `rope_scaling`, and 5 reads the others.
    settings |= dict.fromkeys(("dtype", "torch_dtype"), str(dtype).removeprefix("torch."))
    if config.labels:
        settings |= {"architectures": [BERT_CLASSIFIER], "id2label": dict(enumerate(config.labels))}
        settings["label2id"] = {label: number for number, label in enumerate(config.labels)}
    if "rope_theta" not in settings:
        return settings
    rope: dict[str, Any] = {"rope_type": "default", "rope_theta": config.rope_theta}
    if config.rope_factor == 1:
        return settings | {"rope_parameters": rope}
    rope |= {"rope_type": "llama3"} | {theirs: getattr(config, ours) for theirs, ours in LLAMA3_ROPE.items()}
    return settings | {"rope_parameters": rope, "rope_scaling": rope}

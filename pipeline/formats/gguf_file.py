"""Writes one GGUF file for llama.cpp, a tensor at a time, and a Modelfile beside it for Ollama."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from models.config import ModelConfig
from models.layers.positions import rotary_frequencies
from pipeline.console import say
from pipeline.errors import UserError
from pipeline.formats.gguf_vocabulary import add_vocabulary, split_name
from pipeline.formats.huggingface import Joined, narrowed, their_tensors
from pipeline.formats.stored import StoredModel
from pipeline.system.files import SIGNATURE, is_replaceable, replacing, write_text

ARCHITECTURES = {"gpt": gguf.MODEL_ARCH.GPT2, "llama": gguf.MODEL_ARCH.LLAMA, "qwen3": gguf.MODEL_ARCH.QWEN3}
TYPES = {
    "f32": (Type.F32, gguf.LlamaFileType.ALL_F32),
    "f16": (Type.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bf16": (Type.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "q8_0": (Type.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}


class Entry(NamedTuple):
    name: str
    shape: list[int]
    read: Callable[[], Tensor]

    def type_in(self, wanted: Type) -> Type:
        """llama.cpp needs vectors and the position table in f32, and quantises rows in blocks."""
        if len(self.shape) == 1 or self.name == "position_embd.weight":
            return Type.F32
        return Type.F16 if self.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def export(stored: StoredModel, out: Path, dtype: str | None = None) -> dict[str, str]:
    config, (wanted, file_type) = stored.config, TYPES[dtype or stored.dtype]
    if config.family not in ARCHITECTURES:
        raise UserError(f"llama.cpp has no architecture for the {config.family} family. Export with --format hf.")
    if config.family != "llama" and config.rope_factor != 1:
        raise UserError(f"llama.cpp has Llama 3's rope scaling only for llama, not {config.family}. Use --format hf.")
    split_name(stored.tokenizer)
    out = out / "model.gguf" if out.is_dir() else out
    if not is_replaceable(out):
        raise UserError(f"{out} exists, and fromzero did not write it. Nothing was changed. Name another file.")
    modelfile = modelfile_for(out)
    entries = entries_of(stored)
    out.parent.mkdir(parents=True, exist_ok=True)
    architecture = gguf.MODEL_ARCH_NAMES[ARCHITECTURES[config.family]]
    with replacing(out) as path, closing(gguf.GGUFWriter(path, architecture)) as writer:
        writer.add_description(SIGNATURE)  # It has no name: llama.cpp would take "delphi3" for Phi-3, and fail.
        writer.add_file_type(file_type)
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        add_shape(writer, config)
        add_vocabulary(writer, stored)
        for entry in entries:
            kind = entry.type_in(wanted)
            size = math.prod(gguf.quant_shape_to_byte_shape(entry.shape, kind))
            writer.add_tensor_info(entry.name, entry.shape, np.dtype(np.float32), size, kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for entry in entries:
            values, kind = entry.read(), entry.type_in(wanted)
            values = narrowed(values, torch.float16 if kind == Type.F16 else torch.float32, entry.name)
            writer.write_tensor_data(gguf.quantize(values.numpy(), kind))
    write_text(modelfile, modelfile_text(stored, out))
    if needs_late_ollama(stored):
        say("In Ollama this model needs release 0.30 or later. Earlier ones load it, but split its prompts wrongly.")
    return {"out": str(out), "modelfile": str(modelfile)}


def add_shape(writer: gguf.GGUFWriter, config: ModelConfig) -> None:
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_context)
    writer.add_block_count(config.layers)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.ffn_width)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    if config.family == "gpt":
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    writer.add_rope_dimension_count(config.head_width)
    writer.add_rope_freq_base(config.rope_theta)
    writer.add_layer_norm_rms_eps(config.norm_eps)


def entries_of(stored: StoredModel) -> list[Entry]:
    """The gguf package knows transformers' names, so the one table for each family serves here too."""
    config = stored.config
    names = gguf.get_tensor_name_map(ARCHITECTURES[config.family], config.layers)
    entries = []
    for tensor in their_tensors(stored):
        name = str(names.get_name(tensor.link.theirs, try_suffixes=(".weight", ".bias")))
        is_rotated = config.family == "llama" and name.endswith(("attn_q.weight", "attn_k.weight"))
        read = partial(with_adjacent_pairs, tensor, config.head_width) if is_rotated else tensor.read
        entries.append(Entry(name, tensor.link._replace(transposed=False).shape(tensor.shapes), read))
    if config.rope_factor != 1:
        slowing = rotary_frequencies(replace(config, rope_factor=1.0)) / rotary_frequencies(config)
        entries.append(Entry("rope_freqs.weight", [len(slowing)], lambda: slowing))
    return entries


def with_adjacent_pairs(tensor: Joined, head_width: int) -> Tensor:
    """llama.cpp's llama rotates neighbours, where we pair the two halves of a head."""
    return tensor.read().unflatten(0, (-1, 2, head_width // 2)).transpose(1, 2).flatten(0, 2)


def modelfile_for(out: Path) -> Path:
    """`Modelfile`, unless that is someone else's or another model's."""
    for path in (out.with_name("Modelfile"), out.with_name(f"{out.stem}.Modelfile")):
        if is_replaceable(path, f'# {SIGNATURE}\nFROM "./{out.name}"'):
            return path
    raise UserError(f"{path} exists, and fromzero did not write it for this model. Name another file.")


def needs_late_ollama(stored: StoredModel) -> bool:
    """Before 0.30 it lacks the split for combining marks, and gives every qwen3 model the split of Qwen's own."""
    split = split_name(stored.tokenizer)
    return split == "qwen35" or (stored.config.family == "qwen3" and split != "qwen2")


def modelfile_text(stored: StoredModel, out: Path) -> str:
    context = min(stored.config.max_context, 8192)
    lines = [
        f"# {SIGNATURE}",
        f'FROM "./{out.name}"',
        'TEMPLATE "{{ .Prompt }}"',
        f"PARAMETER num_ctx {context}",
        # A base model may never end its text.
        f"PARAMETER num_predict {min(context, 256)}",
        "PARAMETER repeat_penalty 1",
    ]
    if needs_late_ollama(stored):
        lines += ["# Earlier releases do not know this tokenizer's split, and would give other ids.", "REQUIRES 0.30.0"]
    return "\n".join(lines) + "\n"

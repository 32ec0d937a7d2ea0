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
from models.layers.positions import sinusoids
from models.traits import traits_of
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.data.tokenizing.tokenizer import TOKENIZER_FILE
from pipeline.errors import UserError
from pipeline.formats.names import (
    BERT_CLASSIFIER,
    CONFIG_FILE,
    FAMILIES,
    INDEX_FILE,
    LLAMA3_ROPE,
    WEIGHTS_FILE,
    Family,
    links,
)
from pipeline.formats.stored import StoredModel
from pipeline.system.files import read_json

# In any family, these must be absent or have these values.
UNIMPLEMENTED = {"quantization_config": None, "auto_map": None, "partial_rotary_factor": 1, "rope_interleaved": False}
# Old releases of transformers saved these constants among the weights.
BUFFERS = re.compile(r".*\.(attn\.bias|attn\.masked_bias|rotary_emb\.inv_freq|position_ids)")
# Other names of tied tensors, and old names.
TIED = re.compile(r"cls\.predictions\.decoder\.\w+")
OLD_ENDINGS = {"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"}
OTHER_VALUES: dict[str, dict[str, list[Any]]] = {
    "gpt2": {"activation_function": ["gelu_pytorch_tanh"]},
    "bert": {
        "architectures": [["BertForMaskedLM"], ["BertModel"], [BERT_CLASSIFIER]],
        "problem_type": ["single_label_classification"],
    },
}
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
        usual |= {"qkv_bias": True} | traits_of(ours).fixed
        if settings.get("architectures") == [BERT_CLASSIFIER]:
            labels = settings.get("id2label", {"0": "LABEL_0", "1": "LABEL_1"})
            # One output is a regression, and then there is no second label to look up.
            usual["labels"] = [labels[str(number)] for number in range(max(len(labels), 2))]
        return TypeAdapter(ModelConfig).validate_python(usual | values)
    except (KeyError, TypeError, ArithmeticError, ValidationError) as error:
        raise UserError(f"{folder / CONFIG_FILE} does not give a whole shape ({error}). Restore it.") from None


def unimplemented(settings: dict[str, Any], family: Family) -> list[str]:
    allowed = {key: [value] for key, value in (UNIMPLEMENTED | family.fixed).items()}
    allowed["architectures"] = [[family.architecture]]
    allowed["rope_type"] = ["default", "llama3"]
    for key, values in OTHER_VALUES.get(family.model_type, {}).items():
        allowed[key] = allowed.get(key, []) + values
    # Where they have two settings for one of ours, both must agree.
    ours = {field: settings[key] for key, field in family.settings.items() if key in settings and field != "dropout"}
    allowed |= {key: [ours[field]] for key, field in family.settings.items() if field in ours}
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


def constants(config: ModelConfig) -> dict[str, Tensor]:
    """Tensors that their class stores, and ours does not need."""
    if config.family == "decoder":  # OPT's positions begin at row 2.
        return {
            "model.decoder.embed_positions.weight": sinusoids(
                torch.arange(-2, config.max_context), config.width
            ).float()
        }
    return {"final_logits_bias": torch.zeros(1, config.vocab_size)} if config.family == "transformer" else {}


def open_tensors(folder: Path, name: str, tops: list[str]) -> dict[str, tuple[Any, str]]:
    """For each of their names, an open file and the key in it. A body that was saved alone leaves out `tops[0]`."""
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
            theirs = key if key.partition(".")[0] in tops else f"{tops[0]}.{key}"
            for old, new in OLD_ENDINGS.items():
                theirs = theirs.replace(old, new)
            tensors[theirs] = file, key
    return {
        theirs: place for theirs, place in tensors.items() if not (BUFFERS.fullmatch(theirs) or TIED.fullmatch(theirs))
    }


def read_model(folder: Path, name: str) -> StoredModel:
    config = read_config(folder, name)
    family, fixed = FAMILIES[config.family], constants(config)
    tensors = open_tensors(folder, name, [each.partition(".")[0] for each in (*family.modules, *fixed, "lm_head")])

    def read(theirs: str) -> Tensor:
        file, key = tensors[theirs]
        return file.get_tensor(key)

    for theirs, wanted_values in fixed.items():
        if theirs in tensors and not (
            (values := read(theirs)).shape == wanted_values.shape
            and values.allclose(wanted_values.to(values), atol=1e-6)
        ):
            raise UserError(
                f"{name} has learnt its {theirs}, which is not implemented. Use a model that fromzero wrote."
            )
        tensors.pop(theirs, None)
    if config.tie_embeddings and "lm_head.weight" in tensors:
        table = next(iter(family.modules)) + ".weight"
        if table not in tensors or torch.equal(read(table), read("lm_head.weight")):
            tensors.setdefault(table, tensors.pop("lm_head.weight"))
        else:  # as transformers does
            config = replace(config, tie_embeddings=False)
    shapes = {ours: list(each.shape) for ours, each in models.outline(config).named_parameters()}
    every = links(config, set(shapes))
    wanted = [link for link in every if link.theirs in tensors or link.ours[0].partition(".")[0] not in family.optional]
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
        if not (link := link_of.get(ours)):
            raise UserError(f"{name} was saved without its {ours}. It can serve only as a model.init_from.")
        values = read(link.theirs)
        return (values.t() if link.transposed else values).chunk(len(link.ours))[link.ours.index(ours)]

    tokenizer = load_tokenizer(folder)
    if tokenizer.vocab_size > config.vocab_size:
        raise UserError(f"{name}'s tokenizer has ids past the model's {config.vocab_size:,}. Restore its own.")
    types = {STORED_TYPES[each.get_dtype()] for each in found.values()}
    if config.objective == "next_token":
        config = replace(config, start_id=start_id_of(folder))
    elif read_json(folder / CONFIG_FILE).get("decoder_start_token_id") not in (None, tokenizer.end_id):
        raise UserError(f"{name}'s decoder starts from another token than its last, which is not implemented.")
    dtype, lacking = types.pop() if len(types) == 1 else "f32", frozenset(shapes.keys() - link_of.keys())
    return StoredModel(config, tokenizer, weight, dtype, name=name, folder=folder, lacking=lacking)


def start_id_of(folder: Path) -> int | None:
    """What its tokenizer puts before every text."""
    reference = tokenizers.Tokenizer.from_file(str(folder / TOKENIZER_FILE))
    reference.no_padding()  # transformers saves whatever padding was last used, which may be on the left.
    encoding = reference.encode("a")
    return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None

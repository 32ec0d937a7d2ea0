"""Writes what LoRA trained as a folder that peft loads."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from pipeline.errors import UserError
from pipeline.formats import hub, huggingface
from pipeline.formats.card import model_card
from pipeline.formats.importing import read_config
from pipeline.formats.names import CONFIG_FILE, family_of, links
from pipeline.formats.stored import StoredModel
from pipeline.recipe.adapters import adaptable
from pipeline.system.files import claim, write_json, write_text
from pipeline.system.tensor_files import save_tensors

ADAPTER_CONFIG = "adapter_config.json"
PREFIX = "base_model.model."
TASK_TYPES = {"next_token": "CAUSAL_LM", "pairs": "SEQ_2_SEQ_LM", "labels": "SEQ_CLS", "masked": None}


def export(stored: StoredModel, out: Path, dtype: str | None = None) -> dict[str, str]:
    checkpoint = stored.checkpoint
    if not (checkpoint and (lora := checkpoint.state.model.lora)):
        raise UserError("Only a run with a `lora` section has an adapter. Export this model with --format hf.")
    family, torch_dtype = family_of(stored.config), huggingface.torch_dtype_of(dtype or "f32")
    layers = {theirs: ours for theirs, ours in adaptable(stored.config).items() if ours in lora.groups}
    tensors = {}
    for theirs, ours in layers.items():
        tensors[f"{theirs}.lora_A.weight"] = checkpoint.weight(f"{ours[0]}.lora_down")
        tensors[f"{theirs}.lora_B.weight"] = torch.cat([checkpoint.weight(f"{name}.lora_up") for name in ours])
    tensors |= {
        link.theirs: checkpoint.weight(link.ours[0]) for link in links(stored.config, set(checkpoint.state.shapes))
    }
    with claim(out, "adapter"):
        (out / ADAPTER_CONFIG).unlink(missing_ok=True)  # It comes last, so that a half-written folder does not load.
        narrow = {PREFIX + name: huggingface.narrowed(each, torch_dtype, name) for name, each in tensors.items()}
        save_tensors(out / "adapter_model.safetensors", narrow, source=stored.digest)
        huggingface.write_tokenizer(stored, out)
        write_text(out / "README.md", model_card(stored, library="peft"))
        settings: dict[str, Any] = {
            "peft_type": "LORA",
            "task_type": TASK_TYPES[stored.config.objective],
            "base_model_name_or_path": (base := base_of(stored, out)),
            "r": lora.rank,
            "lora_alpha": lora.alpha,
            "lora_dropout": lora.dropout,
            "target_modules": list(layers),
            "modules_to_save": list(lora.whole) or None,
            "fan_in_fan_out": family.transposed,
        }
        write_json(out / ADAPTER_CONFIG, settings)
    return {"out": str(out), "base": base}


def base_of(stored: StoredModel, out: Path) -> str:
    """A hub model goes by its name. Any other, or one whose rope the run changed, is written beside the adapter."""
    checkpoint = stored.checkpoint
    assert checkpoint
    name = str(checkpoint.recipe.model.init_from)
    copies = list(checkpoint.run.glob(f"base-*/{CONFIG_FILE}"))
    if hub.is_on_hub(name) and "@" not in name and copies and has_same_rope(copies[0].parent, stored):
        return hub.SHORT_NAMES.get(name, name)

    def unadapted(name: str) -> torch.Tensor:
        return (checkpoint if name in checkpoint.state.shapes else checkpoint.frozen).weight(name)

    huggingface.export(replace(stored, weight=unadapted, checkpoint=None, name=str(out)), out / "base")
    return str(out.absolute() / "base")


def has_same_rope(folder: Path, stored: StoredModel) -> bool:
    theirs = read_config(folder, str(folder))
    return all(getattr(theirs, name) == value for name, value in vars(stored.config).items() if name.startswith("rope"))

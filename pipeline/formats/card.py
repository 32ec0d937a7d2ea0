"""The model card. It is meant to be published, so it has file names but no paths."""

import re
from pathlib import Path
from typing import Any

import yaml

import models
from pipeline.console import amount
from pipeline.data.reading.inputs import STANDARD_LIBRARY
from pipeline.evaluate.scores import task_scores
from pipeline.formats.hub import HUB_NAME
from pipeline.formats.stored import StoredModel
from pipeline.train.checkpoints.checkpoint import Checkpoint

USES = {
    "next_token": ("text-generation", "continues text"),
    "pairs": ("translation", "turns a source text into a target"),
    "masked": ("fill-mask", "fills masks"),
    "labels": ("text-classification", "labels text"),
}
PATH_KEYS = ("model.init_from", "tokenizer.name", "train.continue_from")
UNPUBLISHED = ("out", "sample", "trackers", "data.train", "data.val", "slurm.", "checkpoint.", "clean.against")


def public_name(path: str) -> str:
    """A saved recipe's local paths are absolute. A URL may hold a private host or a password."""
    if path.startswith("hf://") or path == STANDARD_LIBRARY or HUB_NAME.fullmatch(path):
        return path
    return Path(path.partition("?")[0] if "://" in path else path).name


def table(rows: list[dict[str, Any]]) -> str:
    def cell(value: Any) -> str:
        return re.sub(r"[\\`*_<>\[\]|&]", r"\\\g<0>", " ".join(str(value).split()))

    lines = [list(rows[0]), ["---"] * len(rows[0]), *(map(cell, row.values()) for row in rows)]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def model_card(stored: StoredModel, library: str = "transformers") -> str:
    config, checkpoint = stored.config, stored.checkpoint
    base = checkpoint.recipe.model.init_from if checkpoint else None if Path(stored.name).exists() else stored.name
    tag, use = USES[config.objective]
    header: dict[str, Any] = {"library_name": library, "pipeline_tag": tag, "tags": ["fromzero"]}
    if base and HUB_NAME.fullmatch(base):
        header["base_model"] = base.partition("@")[0]
    size = amount(models.outline(config).parameter_count())
    sections = [
        f"---\n{yaml.safe_dump(header)}---",
        f"# A {config.family} language model of {size} parameters",
        f"It has {config.layers} layers of width {config.width}, a vocabulary of {config.vocab_size:,} and a context "
        f"of {config.max_context:,} tokens. It {use}, and was {'trained' if checkpoint else 'converted'} "
        "with fromzero.",
    ]
    return "\n\n".join(sections + (training_sections(checkpoint) if checkpoint else [])) + "\n"


def training_sections(checkpoint: Checkpoint) -> list[str]:
    recipe, position = checkpoint.recipe, checkpoint.position
    names = [public_name(entry.path) for entry in recipe.data.train]
    rows = zip(
        names if recipe.data.is_mixture else [", ".join(names)],
        recipe.data.shares(),
        checkpoint.state.source_tokens,
        strict=True,
    )
    data = [{"source": name, "share": f"{float(share):.1%}", "tokens": f"{size:,}"} for name, share, size in rows]
    results = {"steps": f"{position.step:,}", "tokens seen": f"{position.step * recipe.train.batch_tokens:,}"}
    figures = {"held-out loss": position.val_loss, "held-out bits per byte": position.val_bpb}
    results |= {name: f"{value:.4f}" for name, value in figures.items() if value is not None}
    for row in task_scores(checkpoint.run):
        if row["step"] == position.step:
            results[f"{row['task']}: {row['metric']}"] = f"{row['value']:.4g}"
    hidden = (*UNPUBLISHED, *([] if recipe.clean.enabled else ["clean."]))
    settings = {
        name: public_name(value) if name in PATH_KEYS else value
        for name, value in recipe.flat().items()
        if not name.startswith(hidden)
    }
    return [
        f"## Data\n\n{table(data)}",
        f"## Results\n\n{table([{'measure': name, 'value': value} for name, value in results.items()])}",
        f"## Recipe\n\n```yaml\n{yaml.safe_dump(settings, sort_keys=False, allow_unicode=True)}```",
    ]

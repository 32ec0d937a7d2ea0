"""Copies the weights that LoRA leaves alone into the run, once, so that its checkpoints need nothing from outside."""

import shutil
from pathlib import Path

import models
from pipeline.recipe.adapters import trained_config
from pipeline.recipe.base_model import link_or_copy, open_base
from pipeline.run.prepare import Plan
from pipeline.system.files import flush, size_and_checksum, write_json
from pipeline.system.tensor_files import by_file, save_tensors
from pipeline.train.checkpoints.checkpoint import CHECKSUMS_FILE, FROZEN, Checkpoint


def keep_frozen_weights(plan: Plan) -> None:
    """For a run that has no checkpoint of its own yet. A branch takes its parent's."""
    folder = Path(plan.recipe.out, FROZEN)
    shutil.rmtree(folder, ignore_errors=True)
    if plan.checkpoint:
        shutil.copytree(Checkpoint(plan.checkpoint).frozen.folder, folder, copy_function=link_or_copy)
        for path in folder.iterdir():
            flush(path)
        return
    folder.mkdir()
    base, model = open_base(plan.recipe), models.outline(trained_config(plan.recipe, plan.vocab_size))
    sizes = {name: 4 * each.numel() for name, each in model.named_parameters() if not each.requires_grad}
    for number, names in enumerate(by_file(sizes, sizes.__getitem__)):
        save_tensors(folder / f"weights-{number}.safetensors", {name: base.weight(name).contiguous() for name in names})
    write_json(folder / CHECKSUMS_FILE, {path.name: size_and_checksum(path) for path in sorted(folder.iterdir())})

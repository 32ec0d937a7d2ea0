"""From what a user calls a model to the model."""

from pathlib import Path

from pipeline.errors import UserError
from pipeline.files import kind_of
from pipeline.formats.huggingface import CONFIG_FILE, WEIGHTS_FILE, read_export
from pipeline.formats.stored import StoredModel, from_checkpoint
from pipeline.recipe.load import is_recipe, load_recipe
from pipeline.train.checkpoint import STATE_FILE, Checkpoint, result_of


def open_model(name: str) -> StoredModel:
    """A run, one of its checkpoints, an export, or a recipe, which stands for its run."""
    folder = Path((is_recipe(name) and load_recipe([name], complete=False).out) or name).expanduser()
    if (folder / STATE_FILE).is_file():
        return from_checkpoint(Checkpoint(folder))
    if kind_of(folder) == "run" or (folder / "checkpoints").is_dir():
        return from_checkpoint(result_of(folder))
    if (folder / CONFIG_FILE).is_file() and (folder / WEIGHTS_FILE).is_file():
        return read_export(folder)
    raise UserError(f"There is no model at {folder}. Name a run's folder, one of its checkpoints, or an export.")

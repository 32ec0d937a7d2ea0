"""From what a user calls a model to the model."""

from pipeline.errors import UserError
from pipeline.formats import hub
from pipeline.formats.importing import read_model
from pipeline.formats.names import CONFIG_FILE
from pipeline.formats.stored import StoredModel, from_checkpoint
from pipeline.recipe.load import folder_of, is_recipe
from pipeline.system.files import kind_of
from pipeline.train.checkpoints.checkpoint import CHECKPOINTS, STATE_FILE, Checkpoint, result_of


def open_model(name: str) -> StoredModel:
    """A run, one of its checkpoints, a Hugging Face folder or a hub name."""
    folder = folder_of(name)
    if (folder / STATE_FILE).is_file():
        return from_checkpoint(Checkpoint(folder))
    if kind_of(folder) == "run" or (folder / CHECKPOINTS).is_dir():
        return from_checkpoint(result_of(folder))
    if (folder / CONFIG_FILE).is_file():
        return read_model(folder, name)
    if hub.is_on_hub(name) and not is_recipe(name):
        return read_model(hub.download(name), name)
    raise UserError(f"There is no model at {folder}. Name a run, a checkpoint, a Hugging Face folder or a hub name.")

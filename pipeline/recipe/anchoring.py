"""Makes a recipe's paths absolute, since a saved one must work from any folder."""

from pathlib import Path

from pipeline.data.reading.inputs import anchored
from pipeline.formats.hub import is_on_hub
from pipeline.recipe.load import folder_of
from pipeline.recipe.schema import Recipe


def anchor_base(recipe: Recipe) -> None:
    if recipe.model.init_from and not is_on_hub(recipe.model.init_from):
        recipe.model.init_from = str(folder_of(recipe.model.init_from).absolute())


def anchor_paths(recipe: Recipe) -> None:
    for entry in recipe.data.train + recipe.data.val:
        entry.path, entry.target_path = anchored(entry.path), entry.target_path and anchored(entry.target_path)
    anchor_base(recipe)
    recipe.clean.against = list(map(anchored, recipe.clean.against))
    if recipe.tokenizer.name and Path(recipe.tokenizer.name).exists():
        recipe.tokenizer.name = anchored(recipe.tokenizer.name)

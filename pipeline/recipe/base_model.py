"""`model.init_from`: a run that starts from another model's weights, shape and tokenizer."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from models.traits import traits_of
from pipeline.errors import UserError
from pipeline.formats import hub
from pipeline.formats.locate import open_model
from pipeline.formats.stored import StoredModel
from pipeline.recipe.frozen import changes
from pipeline.recipe.schema import Model, Recipe
from pipeline.system.files import kind_of

# These are the run's own to choose.
FREE = ("context", "dropout", "label_smoothing", "labels", "lora")
# These are the base's unless they are given, for a longer context.
STRETCHED = ("model.rope_", "model.max_context")


def open_base(recipe: Recipe) -> StoredModel:
    """A model from the hub is linked into the run, where every node finds it with no network."""
    name = str(recipe.model.init_from)
    if not (hub.is_on_hub(name) and recipe.out and kind_of(Path(recipe.out)) == "run"):
        return open_model(name)
    folder = Path(recipe.out, f"base-{xxh3_64_hexdigest(name.encode())[:8]}")
    if not folder.is_dir():
        shutil.rmtree(aside := folder.with_name(f".{folder.name}"), ignore_errors=True)
        shutil.copytree(hub.download(name), aside, copy_function=link_or_copy).rename(folder)
    return open_model(str(folder))


def link_or_copy(source: str, target: str) -> None:
    try:
        os.link(Path(source).resolve(), target)
    except OSError:  # another file system
        shutil.copyfile(source, target)


def with_shape_of(given: Recipe, base: StoredModel) -> Recipe:
    recipe, config = given.model_copy(deep=True), base.config
    shape = {name: value for name, value in asdict(config).items() if name not in FREE and value is not None}
    theirs = given.model_copy(update={"model": Model(**shape)})
    positions = traits_of(config.family).positions
    own = (name for name in given.flat() if name in theirs.flat() and name.startswith("model."))
    if problems := changes(
        given, theirs, (name for name in own if positions == "learned" or not name.startswith(STRETCHED))
    ):
        raise UserError(f"model.init_from decides the shape, but {'; '.join(problems)}. Leave that out.")
    if positions == "learned" and (given.model.context or 0) > config.max_context:
        raise UserError(f"{given.model.init_from} has {config.max_context:,} positions. Lower model.context.")
    unused = [] if positions == "rotary" else ["rope", "head_width"]
    if config.rope_factor == 1:
        unused += ["rope_factor", "rope_original", "rope_low", "rope_high"]
        recipe.model.fill(rope_original_context=config.max_context if given.model.rope_factor else None)
    recipe.model.fill(**{name: value for name, value in shape.items() if not name.startswith(tuple(unused))})
    return recipe


def labels_for(recipe: Recipe, found: list[str]) -> list[str]:
    """A classifier that knows all of these goes on with its own. Any other gets a new last layer."""
    known = open_base(recipe).config.labels if found and recipe.model.init_from and not recipe.model.labels else ()
    return list(known) if set(found) <= set(known) else found

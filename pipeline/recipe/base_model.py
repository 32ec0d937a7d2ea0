"""`model.init_from`: a run that starts from another model's weights, shape and tokenizer."""

import os
import shutil
from dataclasses import asdict
from pathlib import Path

from xxhash import xxh3_64_hexdigest

from pipeline.errors import UserError
from pipeline.files import kind_of
from pipeline.formats import hub
from pipeline.formats.locate import open_model
from pipeline.formats.stored import StoredModel
from pipeline.recipe.frozen import changes
from pipeline.recipe.schema import Model, Recipe

# These are the run's own to choose.
FREE = ("context", "dropout")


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
    own = (name for name in given.flat() if name in theirs.flat() and name.startswith("model."))
    if problems := changes(given, theirs, own):
        raise UserError(f"model.init_from decides the shape, but {'; '.join(problems)}. Leave that out.")
    if config.family == "gpt" and (given.model.context or 0) > config.max_context:
        raise UserError(f"{given.model.init_from} has {config.max_context:,} positions. Lower model.context.")
    unused = ["rope", "head_width"] if config.family == "gpt" else ["qkv_bias"]
    unused += ["rope_factor", "rope_original", "rope_low", "rope_high"] * (config.rope_factor == 1)
    recipe.model.fill(**{name: value for name, value in shape.items() if not name.startswith(tuple(unused))})
    return recipe

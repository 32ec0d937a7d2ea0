"""`train.continue_from`: a new run that goes on from another's weights, optimizer state and place in the text."""

from pathlib import Path

from pipeline.data.sharding.shards import Shards
from pipeline.errors import UserError
from pipeline.objectives.mixture import Mixture
from pipeline.recipe.frozen import changes, inherit
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints import checkpoint
from pipeline.train.checkpoints.checkpoint import Checkpoint, Origin
from pipeline.train.schedule import Schedule

FOLLOWING_RATES = ("embedding_lr", "head_lr", "vector_lr")


def parent_of(recipe: Recipe) -> Checkpoint:
    """A run stands for its checkpoint before the decay or, until it has one, its newest."""
    folder = Path(str(recipe.train.continue_from)).expanduser()
    if recipe.out and Path(recipe.out).resolve() in (folder.resolve(), *folder.resolve().parents):
        raise UserError(f"train.continue_from starts a new run, so it needs another `out` than {recipe.out}.")
    if (folder / checkpoint.STATE_FILE).is_file():
        return Checkpoint(folder)
    kept = list(checkpoint.newest_first(folder))
    if not kept:
        raise UserError(f"train.continue_from: there is no checkpoint at {folder}. Name one, or a run that has one.")
    return next((each for each in kept if each.position.before_decay), kept[0])


def with_inherited_text(given: Recipe) -> Recipe:
    """A branch that names no text, or no seed, keeps its parent's."""
    if not given.train.continue_from:
        return given
    base, recipe = (
        ((given.out and checkpoint.newest(Path(given.out))) or parent_of(given)).recipe,
        given.model_copy(deep=True),
    )
    if "seed" not in given.model_fields_set:
        recipe.seed = base.seed
    if not given.data.train:
        for section in ("data", "clean"):
            own = {
                name: value
                for name, value in getattr(given, section)
                if name in getattr(given, section).model_fields_set
            }
            setattr(recipe, section, getattr(base, section).model_copy(update=own, deep=True))
    return recipe


def inherit_from_parent(given: Recipe, parent: Checkpoint) -> Recipe:
    saved = parent.recipe.model_copy(deep=True)
    for name in FOLLOWING_RATES if given.train.lr else ():
        setattr(saved.train, name, getattr(saved.train, name) * given.train.lr / saved.train.lr)
    recipe = inherit(given, saved)
    recipe.train.eval_every = given.train.eval_every
    fixed = {
        "train.batch_tokens",
        "train.optimizer",
        "train.prime",
        *(name for name in saved.flat() if name.startswith(("model.", "lora."))),
        "lora.enabled",
    }
    if problems := changes(recipe, saved, fixed - {"model.dropout", "model.label_smoothing", "lora.dropout"}):
        raise UserError(f"A run that continues from {parent.folder} keeps its shape, but {'; '.join(problems)}.")
    return recipe


def origin_of(recipe: Recipe, shards: Shards, parent: Checkpoint) -> Origin:
    """The same mixture goes on unbroken. A new one takes up each known source where it was left."""
    before, step = parent.state.origin, parent.position.step
    origin = before.model_copy(update={"step": step, "rate": parent.position.rate})
    shares = parent.recipe.data.shares()
    if (shards.fingerprints, recipe.data.shares()) == (parent.state.sources, shares):
        return origin
    samples = (step - before.mixed_from) * recipe.train.batch_tokens // recipe.model.context
    counts = zip(parent.state.sources, Mixture(shares).taken_before(samples), strict=True)
    origin.mixed_from = step
    origin.taken = before.taken | {source: before.taken.get(source, 0) + count for source, count in counts}
    return origin


def fit_decay(recipe: Recipe, given: Recipe, schedule: Schedule, parent: Checkpoint) -> None:
    """Shortens the decay if the rate would otherwise drop at the first step."""
    train, position = recipe.train, parent.position
    left = 1 - schedule.progress(position.step, position.seconds)
    if not left:
        raise UserError(
            f"The budget counts from the first step, and {parent.folder} has already used {position.step:,} steps "
            f"({position.step * train.batch_tokens:,} tokens, {position.seconds / 60:.3g} minutes). Give a longer one."
        )
    if given.train.decay is None and schedule.falling(position.step, position.seconds) < position.rate:
        train.decay = min(left / position.rate, 1.0)

"""Once a run has a checkpoint, whatever decides its result stays as it was."""

from pipeline.errors import UserError
from pipeline.recipe.schema import BUDGETS, Recipe

# Derived afresh at each start, to suit the machine at hand.
LAYOUT = ("ranks", "zero", "micro_batch", "offload", "activation_checkpointing", "compile", "stop_at")
# The data is compared by its contents instead, and the rest has no bearing on the weights.
FREE = ("out", "sample", "data.", "clean.", "tokenizer.", "checkpoint.", "train.eval_every", "train.deterministic")


def inherit(given: Recipe, saved: Recipe) -> Recipe:
    """What the recipe leaves out comes from the checkpoint, not from today's hardware or defaults."""
    recipe = given.model_copy(deep=True)
    has_budget = any(getattr(given.train, name) for name in BUDGETS)
    recipe.model.fill(**saved.model.model_dump(exclude_none=True))
    recipe.train.fill(**saved.train.model_dump(exclude_none=True, exclude={*LAYOUT, *(BUDGETS if has_budget else ())}))
    return recipe


def require_same_result(recipe: Recipe, saved: Recipe) -> None:
    now, before = recipe.flat(), saved.flat()
    changes = [
        f"{name} was {before.get(name, 'not set')}, and is now {now.get(name, 'not set')}"
        for name in before | now
        if now.get(name) != before.get(name) and not name.startswith(FREE) and name.removeprefix("train.") not in LAYOUT
    ]
    if recipe.data.shares() != saved.data.shares():
        changes.append("the weights in data.train have changed")
    if changes:
        raise refusal(recipe, "; ".join(changes))


def refusal(recipe: Recipe, change: str) -> UserError:
    return UserError(
        f"{recipe.out} has a checkpoint, so its data and settings cannot change, but {change}. "
        "Put that back to go on with this run, or name a new `out` to start another."
    )

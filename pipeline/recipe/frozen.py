"""Once a run has a checkpoint, whatever decides its result stays as it was."""

import shlex
from collections.abc import Iterable

from pipeline.errors import UserError
from pipeline.recipe.schema import BUDGETS, Lora, Recipe, all_keys

# Derived afresh at each start, to suit the machine at hand.
LAYOUT = ("ranks", "zero", "micro_batch", "offload", "activation_checkpointing", "compile", "stop_at")
# The data is compared by its contents instead, and the rest has no bearing on the weights.
FREE = (
    *("out", "sample", "trackers", "data.", "clean.", "tokenizer.", "checkpoint.", "slurm."),
    *(f"train.{name}" for name in (*LAYOUT, "eval_every", "deterministic", "hang_minutes", "continue_from")),
)


def inherit(given: Recipe, saved: Recipe) -> Recipe:
    """What the recipe leaves out comes from the checkpoint, not from today's hardware or defaults."""
    recipe = given.model_copy(deep=True)
    has_budget = any(getattr(given.train, name) for name in BUDGETS)
    recipe.model.fill(**saved.model.model_dump(exclude_none=True))
    recipe.lora.fill(**saved.lora.model_dump(exclude_none=True))
    recipe.lora = recipe.lora if recipe.lora.enabled else Lora()
    recipe.train.fill(**saved.train.model_dump(exclude_none=True, exclude={*LAYOUT, *(BUDGETS if has_budget else ())}))
    return recipe


def changes(recipe: Recipe, saved: Recipe, names: Iterable[str]) -> list[str]:
    now, before = recipe.flat(), saved.flat()
    return [
        f"{name} was {before.get(name, 'not set')}, and is now {now.get(name, 'not set')}"
        for name in sorted(names)
        if now.get(name) != before.get(name)
    ]


def changed_results(recipe: Recipe, saved: Recipe) -> list[str]:
    problems = changes(recipe, saved, (name for name in all_keys() if not name.startswith(FREE)))
    if recipe.data.shares() != saved.data.shares():
        problems.append("the weights in data.train have changed")
    if recipe.train.continue_from and not saved.train.continue_from:
        problems.append("train.continue_from is new")
    return problems


def require_same_result(recipe: Recipe, saved: Recipe) -> None:
    if problems := changed_results(recipe, saved):
        raise refusal(recipe, "; ".join(problems))


def refusal(recipe: Recipe, change: str) -> UserError:
    return UserError(
        f"{recipe.out} has a checkpoint, so its data and settings cannot change, but {change}. Put that back to go "
        "on with this run, or name a new `out`. To keep what it has learnt, add "
        f"train.continue_from={shlex.quote(recipe.out)}."
    )

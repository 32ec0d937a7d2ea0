"""Chooses the checkpoint to go on from. The ranks share the work of reading every checksum."""

from pathlib import Path

from pipeline.console import say
from pipeline.errors import UserError
from pipeline.recipe.branch import parent_of
from pipeline.recipe.schema import Recipe
from pipeline.system.files import write_text
from pipeline.train.checkpoints.checkpoint import CHECKPOINTS, DAMAGE_NOTE, Checkpoint, Damaged, checkpoint_folders
from pipeline.train.ranks.team import Team


def damage_in(folder: Path, team: Team) -> str | None:
    problem = None
    try:
        Checkpoint(folder).verify(team.world.rank, team.world.size)
    except Damaged as damage:
        problem = damage.problem
    return team.decide(f"damage/{folder}", problem, lambda problems: next(filter(None, problems), None))


def pass_over_damage(recipe: Recipe, team: Team) -> None:
    """Afterwards the run's newest checkpoint, or else the one that it continues from, is known to be whole."""
    run = Path(recipe.out)
    damage: dict[Path, str] = {}
    folders = team.from_leader("checkpoints", lambda: list(map(str, checkpoint_folders(run))))
    for folder in map(Path, reversed(folders)):
        if not (problem := damage_in(folder, team)):
            break
        damage[folder] = problem
    if folders and len(damage) == len(folders):
        listing = "; ".join(f"{folder.name}: {problem}" for folder, problem in damage.items())
        raise UserError(
            f"Every checkpoint of {run} is damaged ({listing}). Restore one, or move {run / CHECKPOINTS} away "
            "to train from the start."
        )
    for folder, problem in damage.items() if team.world.leads else ():
        say(f"Passing over the checkpoint {folder}, which is damaged: {problem}.")
        write_text(folder / DAMAGE_NOTE, f"{problem}. If you restore this checkpoint, delete this note.\n")
    if not folders and recipe.train.continue_from:
        parent = Path(team.from_leader("parent", lambda: str(parent_of(recipe).folder)))
        if problem := damage_in(parent, team):
            raise Damaged(parent, problem)
        recipe.train.continue_from = str(parent)  # A run that is still going may have a newer one by now.

"""The `run` command: every stage that is missing or out of date."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from pipeline.console import say
from pipeline.data.corpus import Corpus
from pipeline.data.sharding.stage import kind_of_data
from pipeline.data.work import Share
from pipeline.errors import UserError
from pipeline.formats.names import FAMILIES
from pipeline.recipe.branch import with_inherited_text
from pipeline.recipe.load import load_recipe
from pipeline.recipe.schema import Recipe
from pipeline.recipe.suiting import require_suitable
from pipeline.report import REPORT_FILE
from pipeline.report.samples import samples_of
from pipeline.run.data_stages import find_corpus, run_stages
from pipeline.run.finished import finished_as_asked, is_export_of
from pipeline.system.extras import require_extra
from pipeline.system.files import claim, require_free
from pipeline.train.checkpoints import checkpoint
from pipeline.train.description import METRICS_FILE


def recipe_of(arguments: Sequence[str], complete: bool = True) -> Recipe:
    return with_inherited_text(load_recipe(arguments, complete))


def checked_inputs(recipe: Recipe) -> Corpus:
    """The mistakes that can be found before anything is written."""
    require_free(Path(recipe.out), "run")
    for name in recipe.trackers:
        require_extra(name, name, f"trackers: {name}")
    corpus = find_corpus(recipe)
    require_suitable(recipe, kind_of_data(corpus))
    return corpus


def run(arguments: Sequence[str], until: str, share: Share, only_match: bool) -> dict[str, Any]:
    recipe = recipe_of(arguments)
    corpus = checked_inputs(recipe)
    out = Path(recipe.out)
    if until in ("clean", "tokenizer", "shard"):
        run_stages(recipe, until, share, only_match)
        return {"out": str(out)}
    if until == "export":
        require_free(out / "export", "export")
    if last := finished_as_asked(recipe, corpus):
        say(f"Training in {out}, at step {last.position.step:,}, is finished.")
    else:
        train_here(recipe, arguments)
    result = checkpoint.result_of(out)
    report = {"out": str(out), "checkpoint": str(result.folder)}
    report |= result.position.model_dump(include={"step", "val_loss", "val_bpb"}, exclude_none=True)
    if until == "export":
        report |= finish(recipe, result)
    return report


def train_here(recipe: Recipe, arguments: Sequence[str]) -> None:
    import torch

    from pipeline.run.announcing import announce
    from pipeline.run.prepare import plan_run
    from pipeline.train import job
    from pipeline.train.checkpoints.resuming import pass_over_damage
    from pipeline.train.ranks.team import Team
    from pipeline.train.ranks.world import World

    if World.from_environment().size > 1:
        raise UserError("`run` starts its own ranks. Under a launcher, use `fromzero train`.")
    gpus = torch.cuda.device_count()
    ranks = recipe.train.ranks or gpus or 1
    if 0 < gpus < ranks:
        raise UserError(f"train.ranks is {ranks}, but this machine shows {gpus} GPUs. Lower it, or leave it out.")
    if ranks == 1:
        job.train(recipe)
        return
    # Planned here too, so that the tokenizer has every core and a mistake is reported once.
    with claim(Path(recipe.out), "run"):
        plan = plan_run(recipe)
        if not plan.has_work:  # The ranks would check this otherwise.
            pass_over_damage(recipe, Team(World(0, 1, 0, 1), patience=0))
            plan = plan_run(recipe)
    if plan.has_work:
        from pipeline.train.ranks.launch import launch

        launch(ranks, arguments, Path(recipe.out))
    else:
        announce(plan)


def finish(recipe: Recipe, result: checkpoint.Checkpoint) -> dict[str, Any]:
    folder, page, family = Path(recipe.out, "export"), Path(recipe.out, REPORT_FILE), result.state.model.family
    report = {"export": str(folder), "report": str(page)}
    if family not in FAMILIES:
        say(f"transformers has no class for the {family} family, so there is no export. `eval` and `generate` work.")
        del report["export"]
    elif not is_export_of(folder, result):
        from pipeline.formats import huggingface
        from pipeline.formats.stored import from_checkpoint

        huggingface.export(from_checkpoint(result), folder)
        say(f"Exported step {result.position.step:,} to {folder}.")
    prompts = [] if recipe.sample is None else [recipe.sample]
    if not page.is_file() or page.stat().st_mtime < Path(recipe.out, METRICS_FILE).stat().st_mtime:
        from pipeline.report.page import write_report

        write_report([recipe.out], page, prompts)
    return report | {"sample": prompts[0] + samples_of(result, prompts)[0]} if prompts else report

"""A model that is no run, such as the one that a run started from, measured as that run measures itself."""

from typing import Any, NamedTuple

import models
from pipeline.console import say
from pipeline.data.sharding.shards import Shards
from pipeline.errors import UserError
from pipeline.evaluate.scores import Scorecard, task_scores
from pipeline.evaluate.text import own_shards
from pipeline.formats.locate import open_model
from pipeline.formats.stored import from_checkpoint
from pipeline.objectives.choosing import source_for
from pipeline.objectives.heldout import moved
from pipeline.report.history import History, by_source
from pipeline.report.samples import write_samples
from pipeline.train.checkpoints.checkpoint import Origin, result_of
from pipeline.train.ranks.world import World
from pipeline.train.validation import Validation


class Baseline(NamedTuple):
    name: str
    parameters: int
    levels: dict[str, float]  # by the names of a history's columns
    tasks: list[dict[str, Any]]
    samples: list[tuple[str, str]]


def measure_baseline(name: str, run: History, prompts: list[str]) -> Baseline:
    stored, host = open_model(name), from_checkpoint(result_of(run.folder))
    ours, theirs = host.config, stored.config
    alike = (ours.objective, ours.labels, host.tokenizer.digest) == (
        theirs.objective,
        theirs.labels,
        stored.tokenizer.digest,
    )
    if not alike or theirs.max_context < ours.context:
        raise UserError(
            f"{name} has another task or tokenizer than {run.name}, or a shorter context. To compare them, use "
            "`fromzero eval` on both, with --text."
        )

    def validate() -> dict[str, Any]:
        say(f"Scoring {name} on the held-out text of {run.name}.")
        model, source = stored.load(), source_for(Shards(own_shards(host)), run.recipe, World(0, 1, 0, 1), Origin())
        return Validation(model, lambda *batch: model(*moved(batch, model.device)), source, run.recipe)()

    card = Scorecard.of_model(stored, run.folder)
    figures = card.answer(["held-out", run.description.id], "held-out", validate)
    levels = {column: value for column, value in figures.items() if column != "sources"} | by_source(figures)
    texts = (
        card.answer(["samples", *prompts], "samples", lambda: write_samples(stored, prompts, run.recipe.seed))
        if prompts
        else []
    )
    parameters = models.outline(theirs).parameter_count()
    return Baseline(name, parameters, levels, task_scores(card.run, card.label), list(zip(prompts, texts, strict=True)))

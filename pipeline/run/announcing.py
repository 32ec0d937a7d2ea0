"""What a run says and records of itself as it starts."""

import textwrap
from pathlib import Path

import models
from pipeline.console import amount, say
from pipeline.data.sharding.examples import Examples
from pipeline.data.sharding.shards import Shards
from pipeline.recipe.adapters import trained_config
from pipeline.recipe.load import RECIPE_FILE
from pipeline.run.prepare import Plan
from pipeline.system import hardware
from pipeline.system.files import write_text
from pipeline.train.description import describe_run


def announce(plan: Plan) -> None:
    """Saves the complete recipe with the run, and prints it."""
    recipe, train = plan.recipe, plan.recipe.train
    if not plan.has_work:
        rest = "is finished" if plan.start.finished else "has reached train.stop_at. Leave that out to go on"
        say(f"Training in {recipe.out}, at step {plan.start.step:,}, {rest}.")
        return
    write_text(Path(recipe.out, RECIPE_FILE), recipe.to_yaml())
    model, shards = models.outline(trained_config(recipe, plan.vocab_size)), Shards(plan.shards)
    parameters = model.parameter_count()
    is_new = plan.start.step == plan.origin.step
    cut = None if shards.kind == "text" else plan.cut
    describe_run(
        Path(recipe.out), is_new, parameters=parameters, heldout=shards.manifest.heldout_digest, examples_cut=cut
    )
    length = f"{train.minutes} minutes or {train.max_epochs:g} epochs, whichever ends first"
    if train.steps:
        tokens = train.steps * train.batch_tokens
        epochs = (tokens - plan.supply.earlier) / sum(plan.supply.sources)
        length = f"{train.steps:,} steps ({amount(tokens)} tokens, {epochs:.3g} epochs)"
    trained = f"{model.trained_count():,} of " if recipe.lora.enabled else ""
    say(f"Training {trained}{amount(parameters)} parameters on {hardware.detect().name} for {length}.")
    sections = {"tokenizer": {"vocab_size": plan.vocab_size}} | recipe.model_dump(
        exclude_none=True, include={"model", "train", "checkpoint", *["lora"] * bool(trained)}
    )
    for section, values in sections.items():
        pairs = " ".join(
            f"{name}={str(value).lower() if type(value) is bool else value}" for name, value in values.items()
        )
        say(textwrap.fill(pairs, 100, initial_indent=f"  {section:<12}", subsequent_indent=" " * 14))
    if recipe.data.is_mixture:
        most = train.steps * train.batch_tokens if train.steps else plan.supply.repeating(train.max_epochs)
        most -= plan.supply.earlier
        for name, share, size in zip(
            recipe.data.source_names(), recipe.data.shares(), plan.supply.sources, strict=True
        ):
            passes = f"{'' if train.steps else 'up to '}{float(most * share / size):.3g} epochs"
            say(f"  source      {float(share):.1%} of the samples, {passes} of {amount(size)} tokens: {name}")
    if shards.kind != "text":
        say(f"Of {Examples(shards).training_count:,} training examples, {plan.cut:,} are cut to fit the context.")
    if plan.checkpoint:
        say(f"Resuming from {plan.checkpoint}.")
    if train.compile:
        say("The first step compiles the model, which can take a few minutes.")

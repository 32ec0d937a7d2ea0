"""All that comes before the first step: ready shards, a complete recipe, and the place to start from."""

import shutil
import textwrap
from pathlib import Path

from pydantic import BaseModel

import models
from pipeline.console import amount, say
from pipeline.data.sharding.examples import Examples
from pipeline.data.sharding.shards import Shards
from pipeline.data.sharding.stage import kind_of_data
from pipeline.errors import UserError
from pipeline.recipe import branch
from pipeline.recipe.adapters import trained_config
from pipeline.recipe.anchoring import anchor_base, anchor_paths
from pipeline.recipe.base_model import labels_for, open_base, with_shape_of
from pipeline.recipe.derive import derive
from pipeline.recipe.frozen import inherit, require_same_result
from pipeline.recipe.load import RECIPE_FILE
from pipeline.recipe.schema import Recipe
from pipeline.recipe.sizing import Supply
from pipeline.recipe.suiting import require_suitable, suit
from pipeline.run.data_stages import cleaned, find_corpus, ready_shards
from pipeline.system import hardware
from pipeline.system.files import write_text
from pipeline.train.checkpoints.checkpoint import Checkpoint, Origin, Position, newest
from pipeline.train.description import METRICS_FILE, describe_run
from pipeline.train.schedule import Schedule


class Plan(BaseModel):
    """What the leading rank works out, and tells the others."""

    recipe: Recipe
    shards: Path
    supply: Supply
    vocab_size: int
    checkpoint: Path | None = None  # the run's own, or its parent's
    start: Position
    origin: Origin
    cut: int  # training examples that are longer than the context

    @property
    def has_work(self) -> bool:
        stop_at = self.recipe.train.stop_at
        return not self.start.finished and not (stop_at and stop_at <= self.start.step)


def plan_run(given: Recipe) -> Plan:
    """The caller has claimed the run's folder."""
    recipe = given.model_copy(deep=True)
    anchor_base(recipe)
    checkpoint = newest(Path(recipe.out))
    parent = branch.parent_of(recipe) if recipe.train.continue_from and not checkpoint else None
    if parent:
        recipe = branch.inherit_from_parent(recipe, parent)
    elif recipe.model.init_from and not checkpoint:
        recipe = with_shape_of(recipe, open_base(recipe))
    corpus = find_corpus(recipe)
    require_suitable(recipe, kind_of_data(corpus))
    shards = ready_shards(recipe, cleaned(recipe, corpus, checkpoint), checkpoint)
    start, origin = Position(), Origin()
    if checkpoint:
        recipe, start, origin = inherit(recipe, checkpoint.recipe), checkpoint.position, checkpoint.state.origin
    elif parent:
        origin = branch.origin_of(recipe, shards, parent)
    suit(recipe, shards.kind, labels_for(recipe, shards.labels))
    if recipe.model.family == "bert":
        shards.tokenizer.bert_id("mask")
    sizes, earlier = [text.tokens for text in shards.training], origin.mixed_from * (recipe.train.batch_tokens or 0)
    cut = 0
    if shards.kind != "text":
        sizes[0], cut = Examples(shards).measure(recipe.model.context)
    supply = Supply.of(sizes, recipe.data.shares(), shards.heldout_tokens, earlier)
    machine = hardware.detect()
    recipe = derive(recipe, supply, shards.manifest.vocab_size, machine)
    if checkpoint:
        require_same_result(recipe, checkpoint.recipe)
    elif parent:
        branch.fit_decay(
            recipe, given, Schedule(recipe.train, supply.repeating(recipe.train.max_epochs), origin), parent
        )
        start = Position(**parent.position.model_dump(include={"step", "seconds", "rate"}))
        start.metrics_bytes = copy_history(parent, Path(recipe.out))
        recipe.train.continue_from = str(parent.folder.absolute())
    if recipe.train.precision == "bf16" and machine.gpus and not machine.has_bf16:
        raise UserError(f"The {machine.name} has no bf16. Leave train.precision out, or use a newer GPU.")

    anchor_paths(recipe)
    base = checkpoint or parent
    return Plan(
        recipe=recipe,
        shards=shards.folder,
        supply=supply,
        vocab_size=shards.manifest.vocab_size,
        checkpoint=base.folder if base else None,
        start=start,
        origin=origin,
        cut=cut,
    )


def copy_history(parent: Checkpoint, out: Path) -> int:
    """A branch's metrics begin with its parent's, unless the checkpoint has left its run. Returns their length."""
    history = parent.run / METRICS_FILE
    if not history.is_file() or history.stat().st_size < parent.position.metrics_bytes:
        return 0
    shutil.copyfile(history, out / METRICS_FILE)
    return parent.position.metrics_bytes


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

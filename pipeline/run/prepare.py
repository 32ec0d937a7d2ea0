"""All that comes before the first step: ready shards, a complete recipe, and the place to start from."""

import shutil
from pathlib import Path

from pydantic import BaseModel

from models.traits import traits_of
from pipeline.data.sharding.examples import Examples
from pipeline.data.sharding.stage import kind_of_data
from pipeline.errors import UserError
from pipeline.recipe import branch
from pipeline.recipe.anchoring import anchor_base, anchor_paths
from pipeline.recipe.base_model import labels_for, open_base, with_shape_of
from pipeline.recipe.derive import derive
from pipeline.recipe.frozen import inherit, require_same_result
from pipeline.recipe.schema import Recipe
from pipeline.recipe.sizing import Supply
from pipeline.recipe.suiting import require_suitable, suit
from pipeline.run.data_stages import cleaned, find_corpus, ready_shards
from pipeline.system import hardware
from pipeline.train.checkpoints.checkpoint import Checkpoint, Origin, Position, newest
from pipeline.train.description import METRICS_FILE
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
    if traits_of(recipe.model.family).is_encoder:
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

"""The `train` stage, as one rank runs it: meet the others, set up or resume, and enter the loop."""

import os
from contextlib import ExitStack, closing
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from models.layers.initial import draw
from pipeline.console import progress
from pipeline.data.shards import Shards
from pipeline.errors import Failure, UserError
from pipeline.files import claim
from pipeline.hardware import keep_freed_memory
from pipeline.prepare import Plan, announce, plan_run
from pipeline.recipe.schema import Recipe
from pipeline.train.batches import NextTokenBatches
from pipeline.train.checkpoint import Checkpoint, Position
from pipeline.train.engine import Engine
from pipeline.train.loop import stopwatch, train_steps
from pipeline.train.metrics import Metrics
from pipeline.train.partition import Part
from pipeline.train.saving import Saver
from pipeline.train.schedule import Schedule
from pipeline.train.stopping import stop_requests
from pipeline.train.validation import Validation
from pipeline.train.world import World


def train(given: Recipe) -> None:
    """The launcher, not the recipe, decides how many ranks there are."""
    world = World.from_environment()
    given = given.model_copy(deep=True)
    given.train.ranks = world.size
    with ExitStack() as stack:
        if world.leads:
            stack.enter_context(claim(Path(given.out), "run"))
            plan = plan_run(given)
            announce(plan)
        store = world.meet()
        if world.leads:
            store.set("plan", plan.model_dump_json(exclude_none=True))
        else:
            plan = Plan.model_validate_json(store.get("plan"))
        world.join(store)
        if plan.has_work:
            run_plan(plan, world)
        dist.destroy_process_group()


def run_plan(plan: Plan, world: World) -> None:
    recipe, shards = plan.recipe, Shards(plan.shards)
    clock = stopwatch(plan.start.seconds)
    if world.device.type == "cpu":
        keep_freed_memory()
    if recipe.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    with stop_requests() as signals, ExitStack() as stack:
        engine = start_engine(plan, shards, world)
        metrics = None
        if world.leads:
            show = stack.enter_context(progress("train"))
            metrics = stack.enter_context(closing(Metrics(Path(recipe.out), plan.start.metrics_bytes, show)))
        batches = stack.enter_context(closing(NextTokenBatches(shards, recipe, world).starting_at(plan.start.step + 1)))
        end = train_steps(
            recipe,
            plan.start,
            engine,
            batches,
            Schedule(recipe.train, plan.supply.before_a_repeat),
            Validation(engine, shards, recipe),
            Saver(recipe, shards, engine, plan.start, plan.supply.before_a_repeat),
            metrics,
            signals,
            clock,
        )
    require_complete(end, recipe)


def start_engine(plan: Plan, shards: Shards, world: World) -> Engine:
    recipe = plan.recipe
    if (
        recipe.train.precision == "fp16"
        and world.device.type == "cpu"
        and not torch.ops.mkldnn._is_mkldnn_fp16_supported()
    ):
        raise UserError("This CPU has no fp16. Use a GPU, or leave train.precision out.")
    engine = Engine(recipe.model.config(shards.manifest.vocab_size), recipe.train, world)
    if plan.checkpoint:
        saved = Checkpoint(plan.checkpoint)
        engine.set_state(lambda kind, part: saved.read(kind, part.name, part.start, part.stop), saved.state.counters)
        return engine

    def initial(kind: str, part: Part) -> Tensor:
        if kind != "weights":
            return torch.zeros(())
        return draw(engine.model.initial(part.name), recipe.seed, part.name, part.start, part.stop)

    engine.set_state(initial, {})
    return engine


def require_complete(end: Position, recipe: Recipe) -> None:
    """A scheduler must not take a run that a signal cut short for one that is done."""
    if not end.finished and end.step != recipe.train.stop_at:
        raise Failure(f"Stopped by a signal, and saved at step {end.step:,}. Run the same command to go on.")

"""The `train` stage, as one rank runs it: meet the others, set up or resume, and enter the loop."""

import gc
import os
from contextlib import ExitStack, closing
from functools import cache
from pathlib import Path

import torch
import torch.distributed as dist
from torch import Tensor

from pipeline.console import progress, say
from pipeline.data.sharding.shards import Shards
from pipeline.errors import UserError
from pipeline.objectives.choosing import source_for
from pipeline.recipe.adapters import trained_config
from pipeline.recipe.schema import Recipe
from pipeline.run.announcing import announce
from pipeline.run.prepare import Plan, plan_run
from pipeline.system import hardware
from pipeline.system.files import claim
from pipeline.train.checkpoints.checkpoint import FROZEN, Checkpoint, FrozenWeights
from pipeline.train.checkpoints.frozen_weights import keep_frozen_weights
from pipeline.train.checkpoints.resuming import pass_over_damage
from pipeline.train.checkpoints.saving import Saver
from pipeline.train.engine import DTYPES, Engine
from pipeline.train.initial import initial_weights
from pipeline.train.loop import stopwatch, train_steps
from pipeline.train.memory import explaining_memory
from pipeline.train.metrics import Metrics
from pipeline.train.partition import Part
from pipeline.train.ranks.stopping import stop_requests
from pipeline.train.ranks.team import Team
from pipeline.train.ranks.watchdog import Watchdog, beat
from pipeline.train.ranks.world import World
from pipeline.train.schedule import Schedule
from pipeline.train.validation import Validation

# Ranks start at different times, from a cold file system.
LEAST_MEETING_SECONDS = 120


def train(given: Recipe) -> None:
    """The launcher, not the recipe, decides how many ranks there are."""
    world = World.from_environment()
    given = given.model_copy(deep=True)
    given.train.ranks = world.size
    limit = 60 * given.train.hang_minutes
    team = Team(world, max(limit, LEAST_MEETING_SECONDS))
    watchdog = Watchdog(team, limit)
    with ExitStack() as stack, watchdog.guard():
        with watchdog.patience():
            if world.leads:
                stack.enter_context(claim(Path(given.out), "run"))
            pass_over_damage(given, team)
            plan = Plan.model_validate_json(team.from_leader("plan", lambda: announced_plan(given)))
        if plan.has_work:
            world.join(team.store)
            run_plan(plan, team, may_shrink=given.train.micro_batch is None)
            dist.destroy_process_group()
        team.leave()


def announced_plan(given: Recipe) -> str:
    plan = plan_run(given)
    announce(plan)
    if plan.recipe.lora.enabled and plan.start.step == plan.origin.step:
        keep_frozen_weights(plan)
    return plan.model_dump_json(exclude_none=True)


def run_plan(plan: Plan, team: Team, may_shrink: bool) -> None:
    recipe, shards, world = plan.recipe, Shards(plan.shards), team.world
    clock = stopwatch(plan.start.seconds)
    tune_process(recipe, world)
    source = source_for(shards, recipe, world, plan.origin)
    schedule = Schedule(recipe.train, plan.supply.repeating(recipe.train.max_epochs), plan.origin)
    with stop_requests() as stop, ExitStack() as stack:
        with explaining_memory(recipe.train, rows=1, may_shrink=False):
            engine = start_engine(plan, shards, world)
        gc.freeze()
        gc.set_threshold(2000)  # From here on, garbage may hold a GPU's memory.
        if world.spans_nodes and (bandwidth := world.all_reduce_bandwidth()) and world.leads:
            say(f"All-reduce bandwidth over {world.size} ranks: {bandwidth / 1e9:.3g} GB/s.")
        metrics = None
        if world.leads:
            peak_flops = hardware.peak_flops(world.device, DTYPES[recipe.train.precision])
            peak_rate = world.size * peak_flops / engine.flops_per_token
            show = stack.enter_context(progress("train"))
            metrics = stack.enter_context(closing(Metrics(recipe, plan.start, schedule, peak_rate, show)))
        batches = stack.enter_context(closing(source.starting_at(plan.start.step + 1)))
        saver = stack.enter_context(closing(Saver(plan, shards, engine, team)))
        evaluate = Validation(engine.model, engine.loss, source, recipe)
        with explaining_memory(recipe.train, source.rows, may_shrink):
            train_steps(recipe, plan.start, engine, batches, schedule, evaluate, saver, metrics, stop, clock)


def tune_process(recipe: Recipe, world: World) -> None:
    if world.device.type == "cpu":
        hardware.keep_freed_memory()
        if recipe.train.precision == "fp16" and not torch.ops.mkldnn._is_mkldnn_fp16_supported():
            raise UserError("This CPU has no fp16. Use a GPU, or leave train.precision out.")
    if recipe.train.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)


def start_engine(plan: Plan, shards: Shards, world: World) -> Engine:
    recipe = plan.recipe
    engine = Engine(trained_config(recipe, plan.vocab_size), recipe.train, world)
    saved = Checkpoint(plan.checkpoint) if plan.checkpoint else None
    if saved:
        saved.verified.update(saved.files)  # by all of the ranks together
    initial = None if saved else initial_weights(recipe, shards)
    frozen = cache(lambda: saved.frozen if saved else FrozenWeights(Path(recipe.out, FROZEN)))

    def fill(kind: str, part: Part, values: Tensor) -> None:
        beat()
        if kind == "frozen":
            values.copy_(frozen().weight(part.name).flatten()[part.start : part.stop])
        elif saved:
            saved.read_into(values, kind, part.name, part.start)
        elif initial and kind == "weights":
            values.copy_(initial(part.name, part.start, part.stop))

    engine.set_state(fill, saved.state.counters if saved else {})
    return engine

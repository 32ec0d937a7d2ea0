"""The training loop."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from models.layers.initial import seed_from
from pipeline.errors import Diverged, Stopped
from pipeline.objectives.source import Batch
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints.checkpoint import Position
from pipeline.train.checkpoints.saving import Saver
from pipeline.train.engine import Engine
from pipeline.train.metrics import Metrics
from pipeline.train.ranks import stopping
from pipeline.train.schedule import Schedule

# More than fp16 can need to bring its loss scale down from the top.
MOST_SKIPS_IN_A_ROW = 16


def train_steps(
    recipe: Recipe,
    position: Position,
    engine: Engine,
    batches: Iterator[Batch],
    schedule: Schedule,
    evaluate: Callable[[], dict[str, Any]],
    saver: Saver,
    metrics: Metrics | None,
    stop: stopping.StopRequests,
    clock: Callable[[], float],
) -> None:
    """Trains from `position` until the run ends or is told to stop. Only the leading rank has `metrics`."""
    train, step_seconds = recipe.train, 0.0
    while True:
        began = clock()
        batch = next(batches)
        waited = clock() - began
        rate = schedule.rate(position.step, position.seconds)
        summed_loss = accumulate(engine, batch, recipe, position.step + 1)
        grad_norm, skipped = engine.step(rate)
        # One exchange gives every rank the same loss, the same clock and the same word on stopping.
        reason = stop.reason(seconds_needed=2 * (step_seconds + saver.write_seconds))
        losses, clocks, waits, reasons = engine.world.gather(summed_loss, clock(), waited, reason)
        position = schedule.advance(position, clocks[0], skipped is not None)
        line = {"loss": sum(losses) / batch.targets, "grad_norm": grad_norm, "data_wait": round(max(waits), 6)}
        if position.finished or position.step % train.eval_every == 0:
            line |= evaluate()
            position.val_loss, position.val_bpb = line["val_loss"], line.get("val_bpb")
        if metrics:
            position.metrics_bytes = metrics.record(position, line, skipped)
        step_seconds = min(clock() - began, stopping.SPARE_SECONDS)

        if position.skips >= MOST_SKIPS_IN_A_ROW:
            saver.wait()
            raise Diverged(
                f"{position.skips} steps in a row were skipped, the last as its gradient was {skipped}. No checkpoint "
                "was harmed. Branch from one with train.continue_from, a new `out` and a lower train.lr."
            )
        saver.check()
        is_done = position.finished or position.step == train.stop_at
        if is_done or any(reasons) or saver.is_due(position):
            saver.save(position)
        if is_done or any(reasons):
            saver.wait()
            break
    if not is_done:  # A scheduler must not take this for a run that is done.
        cause = stopping.describe(int(min(filter(None, reasons))))
        raise Stopped(f"Stopped by {cause}, and saved at step {position.step:,}. Run the same command to go on.")


def accumulate(engine: Engine, batch: Batch, recipe: Recipe, step: int) -> Tensor:
    """Runs this rank's passes, and returns their summed loss without waiting for the device."""
    losses = []
    for index, arguments in enumerate(batch.passes):
        if recipe.model.dropout or recipe.lora.dropout:
            torch.manual_seed(seed_from(recipe.seed, step, engine.world.rank, index))
        loss = engine.loss(*arguments)
        engine.backward(loss, batch.targets)
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def stopwatch(already: float) -> Callable[[], float]:
    start = time.perf_counter()
    return lambda: already + time.perf_counter() - start

"""The training loop."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from models.layers.initial import seed_from
from pipeline.errors import Failure
from pipeline.recipe.schema import Recipe
from pipeline.train.batches import Batch
from pipeline.train.checkpoint import Position
from pipeline.train.engine import Engine
from pipeline.train.metrics import Metrics
from pipeline.train.saving import Saver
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
    stop_signals: list[int],
    clock: Callable[[], float],
) -> Position:
    """Trains from `position` until the run ends or is told to stop. Only the leading rank has `metrics`."""
    train, world = recipe.train, engine.world
    skips = 0
    for batch in batches:
        step = position.step + 1
        rate = schedule.rate(position.step, position.seconds)
        summed_loss = accumulate(engine, batch, recipe, step)
        grad_norm = engine.step(rate)
        # One exchange gives every rank the same loss, the same clock and the same word on stopping.
        loss, seconds, signals = world.sum(summed_loss, clock() if world.leads else 0.0, len(stop_signals))
        progress = schedule.progress(step, seconds)
        starts_decay = schedule.falling(step, seconds) < 1 == schedule.falling(position.step, position.seconds)
        position = Position(step=step, seconds=seconds, finished=progress == 1, before_decay=starts_decay)
        line: dict[str, Any] = {
            "step": step,
            "tokens": step * train.batch_tokens,
            "loss": loss / batch.targets,
            "lr": rate * train.lr,
            "grad_norm": grad_norm,
            "seconds": round(seconds, 4),
        }
        skips = skips + 1 if grad_norm is None else 0
        if skips:
            line["skipped"] = True
        if position.finished or step % train.eval_every == 0:
            line |= evaluate()
            position.val_loss, position.val_bpb = line["val_loss"], line["val_bpb"]
        if world.device.type == "cuda":
            line["peak_memory"] = torch.cuda.max_memory_allocated()
        if metrics:
            metrics.record(line, progress)
        if skips >= MOST_SKIPS_IN_A_ROW:
            raise Failure(f"The gradient was not finite for {skips} steps in a row. Start again with a lower train.lr.")

        stopping = position.finished or step == train.stop_at or signals > 0
        if stopping or saver.is_due(position):
            position.metrics_bytes = metrics.secure() if metrics else 0
            saver.save(position)
        if stopping:
            break
    return position


def accumulate(engine: Engine, batch: Batch, recipe: Recipe, step: int) -> Tensor:
    """Runs this rank's passes, and returns their summed loss without waiting for the device."""
    losses = []
    for index, arguments in enumerate(batch.passes):
        if recipe.model.dropout:
            torch.manual_seed(seed_from(recipe.seed, step, engine.world.rank, index))
        loss = engine.loss(*arguments)
        engine.backward(loss, batch.targets)
        losses.append(loss.detach())
    return torch.stack(losses).sum()


def stopwatch(already: float) -> Callable[[], float]:
    start = time.perf_counter()
    return lambda: already + time.perf_counter() - start

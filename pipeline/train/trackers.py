"""TensorBoard and Weights & Biases. Each has a thread, so neither its failure nor its delay stops training."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from queue import Full, Queue
from typing import Any

from pipeline.console import say
from pipeline.recipe.schema import Recipe, dotted
from pipeline.train.description import read_description

MOST_WAITING_LINES = 10_000
CLOSING_SECONDS = 20

Log = Callable[[int, dict[str, float]], None]


@contextmanager
def tensorboard(recipe: Recipe, first_step: int) -> Iterator[Log]:
    from torch.utils.tensorboard import SummaryWriter

    # The purge hides steps that are about to be done again.
    with SummaryWriter(Path(recipe.out, "tensorboard"), purge_step=first_step, flush_secs=10) as writer:

        def log(step: int, values: dict[str, float]) -> None:
            for name, value in values.items():
                writer.add_scalar(name, value, step)

        yield log


@contextmanager
def wandb(recipe: Recipe, first_step: int) -> Iterator[Log]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb as library

    out = Path(recipe.out).absolute()
    with library.init(
        project=os.environ.get("WANDB_PROJECT", "fromzero"),
        id=read_description(out).id,
        name=out.name,
        dir=out,
        resume="allow",  # It passes over steps that it already has.
        config=recipe.flat(),
        settings=library.Settings(console="off", quiet=True, login_timeout=1),
    ) as run:
        yield lambda step, values: run.log(values, step=step, commit=True)


TRACKERS: dict[str, Callable[[Recipe, int], AbstractContextManager[Log]]] = {"tensorboard": tensorboard, "wandb": wandb}


class Tracker:
    def __init__(self, name: str, recipe: Recipe, first_step: int) -> None:
        self.lines: Queue[dict[str, Any] | None] = Queue(MOST_WAITING_LINES)
        self.thread = threading.Thread(target=self.follow, args=(name, recipe, first_step), daemon=True)
        self.thread.start()

    def follow(self, name: str, recipe: Recipe, first_step: int) -> None:
        try:
            with TRACKERS[name](recipe, first_step) as log:
                while line := self.lines.get():
                    numbers = {key: float(value) for key, value in dotted(line) if value is not None and key != "step"}
                    log(line["step"], numbers)
        except Exception as error:
            say(f"The tracker {name} has failed ({type(error).__name__}: {error}). Training goes on without it.")

    def send(self, line: dict[str, Any] | None) -> None:
        with suppress(Full):
            self.lines.put_nowait(line)

    def close(self) -> None:
        self.send(None)
        self.thread.join(CLOSING_SECONDS)

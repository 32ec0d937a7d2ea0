"""metrics.jsonl, and the progress that a person sees."""

from collections import deque
from collections.abc import Callable
from pathlib import Path
from typing import Any

import orjson
import torch

from pipeline.console import amount, duration, say
from pipeline.recipe.schema import Recipe
from pipeline.train.checkpoints.checkpoint import Position
from pipeline.train.description import METRICS_FILE
from pipeline.train.schedule import Schedule
from pipeline.train.trackers import Tracker

# Speed and time left come from this many recent steps, so that compiling soon drops out of them.
RECENT_STEPS = 30


def held_out(figures: dict[str, Any]) -> str:
    return f"{figures['val_loss']:.4f}" + (
        f"  ({figures['val_bpb']:.4f} bits per byte)" if "val_bpb" in figures else ""
    )


class Metrics:
    def __init__(
        self, recipe: Recipe, start: Position, schedule: Schedule, peak_rate: float, show: Callable[[float, str], None]
    ) -> None:
        """`peak_rate` is the tokens a second at an MFU of 1."""
        self.train, self.schedule, self.peak_rate, self.show = recipe.train, schedule, peak_rate, show
        self.file = Path(recipe.out, METRICS_FILE).open("ab")  # noqa: SIM115
        # Later lines are from steps after the checkpoint, which are about to be done again.
        self.length = self.file.truncate(min(start.metrics_bytes, self.file.tell()))
        self.start = self.last = start
        self.trackers = [Tracker(name, recipe, start.step + 1) for name in dict.fromkeys(recipe.trackers)]
        self.recent: deque[tuple[float, int, float]] = deque(maxlen=RECENT_STEPS)

    def record(self, position: Position, measured: dict[str, Any], skipped: str | None) -> int:
        """Returns the file's length."""
        step, tokens = position.step, self.train.batch_tokens
        line = {"step": step, "tokens": step * tokens, "lr": position.rate * self.train.lr} | measured
        line["seconds"] = round(position.seconds, 4)
        line["mfu"] = float(f"{tokens / (position.seconds - self.last.seconds) / self.peak_rate:.3g}")
        if torch.cuda.is_available():
            line["peak_memory"] = torch.cuda.max_memory_allocated()
        if self.last is self.start and self.start.step:
            line["resumed"] = True
        if skipped:
            line["skipped"] = True
            say(f"step {step:,} was skipped: its gradient was {skipped}.")
        self.length += self.file.write(orjson.dumps(line) + b"\n")  # What is not finite becomes null.
        self.file.flush()
        self.last = position
        for tracker in self.trackers:
            tracker.send(line)
        self.tell(line, self.schedule.progress(step, position.seconds))
        return self.length

    def tell(self, line: dict[str, Any], progress: float) -> None:
        self.recent.append((line["seconds"], line["tokens"], progress))
        seconds, tokens, gained = (now - then for now, then in zip(self.recent[-1], self.recent[0], strict=True))
        if seconds and gained:
            speed = f"{amount(tokens / seconds)} tokens/s  MFU {tokens / seconds / self.peak_rate:.0%}"
            left = duration((1 - progress) * seconds / gained)
            self.show(progress, f"step {line['step']:,}  loss {line['loss']:.3f}  {speed}  {left} left")
        if "val_loss" in line:
            say(f"step {line['step']:,}  held-out loss {held_out(line)}")
        for name, figures in line.get("sources", {}).items():
            say(f"  {held_out(figures)}  {name}")

    def close(self) -> None:
        for tracker in self.trackers:
            tracker.close()
        self.file.close()

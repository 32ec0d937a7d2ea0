"""The length of a run, and its rate along the way: warm-up, hold, and a linear decay to zero."""

import math

from pipeline.recipe.schema import Train
from pipeline.train.checkpoints.checkpoint import Origin, Position


class Schedule:
    def __init__(self, train: Train, most_tokens: float, origin: Origin) -> None:
        """A budget in minutes also ends at `most_tokens`, its cap on repeats."""
        self.steps = train.steps or math.ceil(most_tokens / train.batch_tokens)
        self.seconds = 60 * train.minutes if train.minutes else math.inf
        self.warmup, self.decay, self.origin = train.warmup, train.decay, origin

    def progress(self, steps_done: int, seconds: float) -> float:
        """The share of the run that is over."""
        return min(max(steps_done / self.steps, seconds / self.seconds), 1.0)

    def rate(self, steps_done: int, seconds: float) -> float:
        """The next step's share of the peak rate."""
        return min(self.rising(steps_done, seconds), self.falling(steps_done, seconds))

    def rising(self, steps_done: int, seconds: float) -> float:
        """A branch warms up from the rate that its parent had come to."""
        reached: float = steps_done + 1 - self.origin.step
        if self.warmup < 1:
            reached *= self.progress(steps_done + 1, seconds) / (steps_done + 1)
        return min(self.origin.rate + reached / self.warmup, 1.0) if self.warmup else 1.0

    def falling(self, steps_done: int, seconds: float) -> float:
        progress = self.progress(steps_done, seconds)
        left = 1 - progress
        if self.decay > 1:
            left *= steps_done / progress if steps_done else self.steps
        return min(left / self.decay, 1.0) if self.decay else 1.0

    def advance(self, last: Position, seconds: float, was_skipped: bool) -> Position:
        step = last.step + 1
        finished = self.progress(step, seconds) == 1
        return Position(
            step=step,
            seconds=seconds,
            rate=self.rate(last.step, last.seconds),
            skips=last.skips + 1 if was_skipped else 0,
            finished=finished,
            before_decay=self.falling(step, seconds) < 1 == self.falling(last.step, last.seconds),
        )

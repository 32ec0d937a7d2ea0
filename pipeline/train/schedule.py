"""The length of a run, and its rate along the way: warm-up, hold, and a linear decay to zero."""

import math

from pipeline.recipe.schema import Train


class Schedule:
    def __init__(self, train: Train, corpus_tokens: int) -> None:
        self.steps = train.steps or math.ceil(train.max_epochs * corpus_tokens / train.batch_tokens)
        self.seconds = 60 * train.minutes if train.minutes else math.inf
        self.warmup, self.decay = train.warmup, train.decay

    def progress(self, steps_done: int, seconds: float) -> float:
        """The share of the run that is over. A budget in minutes also ends at its cap on repeats."""
        return min(max(steps_done / self.steps, seconds / self.seconds), 1.0)

    def rate(self, steps_done: int, seconds: float) -> float:
        """The next step's share of the peak rate."""
        return min(self.rising(steps_done, seconds), self.falling(steps_done, seconds))

    def rising(self, steps_done: int, seconds: float) -> float:
        reached = steps_done + 1 if self.warmup >= 1 else self.progress(steps_done + 1, seconds)
        return min(reached / self.warmup, 1.0) if self.warmup else 1.0

    def falling(self, steps_done: int, seconds: float) -> float:
        progress = self.progress(steps_done, seconds)
        left = 1 - progress
        if self.decay > 1:
            left *= steps_done / progress if steps_done else self.steps
        return min(left / self.decay, 1.0) if self.decay else 1.0

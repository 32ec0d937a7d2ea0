"""The reasons to stop before the end, each of which the loop answers with a checkpoint."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

from pipeline.cluster import slurm
from pipeline.system.signals import STOP_SIGNALS, handling_stop_signals

# A reason is a number, so that the ranks can exchange it: a signal's, or one of these.
TIME_LIMIT, LAUNCHER_GONE = 101, 102
# Left free before a job's time limit, besides the time for a step and a save, and at most a quarter of it.
SPARE_SECONDS = 180


def describe(reason: int) -> str:
    named = {TIME_LIMIT: "the job's time limit", LAUNCHER_GONE: "the end of its launcher"}
    return named.get(reason) or signal.Signals(reason).name


def launchers() -> list[int]:
    """Some signals kill a launcher without reaching its ranks. deepspeed's is two processes."""
    depth = 2 if "CROSS_RANK" in os.environ else int("TORCHELASTIC_RUN_ID" in os.environ)
    return [os.getppid(), *([psutil.Process(os.getppid()).ppid()] if depth == 2 else [])][:depth]


# Noted early, since an orphan can no longer tell who started it.
FIRST_LAUNCHERS = launchers()


class StopRequests:
    def __init__(self) -> None:
        self.heard: list[int] = []
        self.deadline = slurm.end_time() - min(SPARE_SECONDS, (slurm.end_time() - time.time()) / 4)

    def reason(self, seconds_needed: float) -> int:
        """0 to go on. `seconds_needed` is for one more step and a save."""
        if self.heard:
            return self.heard[0]
        if time.time() + seconds_needed > self.deadline:
            return TIME_LIMIT
        return LAUNCHER_GONE if launchers() != FIRST_LAUNCHERS else 0


@contextmanager
def stop_requests() -> Iterator[StopRequests]:
    """This thread blocks the signals, and the watchdog's takes them. Compilers inherit the block, and so outlive
    a signal that is sent to every process."""
    requests = StopRequests()
    with handling_stop_signals(requests.heard.append):
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
        try:
            yield requests
        finally:
            signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

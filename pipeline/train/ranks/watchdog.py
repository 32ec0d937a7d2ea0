"""Ends the whole job, naming the cause, when one rank fails, dies or hangs."""

import os
import socket
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple, NoReturn

import torch.distributed as dist

from pipeline.console import say
from pipeline.errors import Diverged, Failure, Lost, Stopped, as_failure
from pipeline.system.lease import drop_leases
from pipeline.system.signals import handling_stop_signals
from pipeline.train.memory import OutOfMemory, start_again
from pipeline.train.ranks.team import Team

# Ranks report this many times within the limit, and at most once a second.
REPORTS = 20
# How long a failing rank waits for word from the others.
LAST_WORD_SECONDS = 5

beats = 0


def beat() -> None:
    """Says that this rank is getting somewhere."""
    global beats
    beats += 1


class Report(NamedTuple):
    second: int
    beats: int
    collectives: int
    host: str


class Ending(NamedTuple):
    message: str
    exit_code: int
    micro_batch: int | None = None  # to start again with


def lost_touch(cause: str | None) -> Ending:
    return Ending(f"The ranks lost touch: {cause}. Run the same command to go on.", Lost.exit_code)


class Watchdog:
    """Its seconds are counted, not read from a clock, so that a job which was suspended is not taken for hung."""

    def __init__(self, team: Team, limit_seconds: float) -> None:
        self.team, self.world, self.limit = team, team.world, limit_seconds
        self.period = max(int(limit_seconds / REPORTS), 1)
        self.second = self.progress_at = self.contact_at = 0
        self.reports: dict[int, Report] = {}
        self.heard_at: dict[int, int] = {}
        self.is_patient = False
        self.done = threading.Event()
        self.ending = threading.Lock()

    @contextmanager
    def patience(self) -> Iterator[None]:
        """For work of any length, such as tokenizing a corpus."""
        self.is_patient = True
        try:
            yield
        finally:
            self.is_patient = False

    @contextmanager
    def guard(self) -> Iterator[None]:
        # Two threads, since a call to the store blocks when the link is cut.
        watches = [self.judge, self.talk] if self.world.size > 1 else [self.judge]
        threads = [threading.Thread(target=watch, daemon=True) for watch in watches]
        for thread in threads:
            thread.start()
        try:
            yield
        except BaseException as error:
            if self.world.size == 1 and not (isinstance(error, OutOfMemory) and error.smaller):
                raise
            # A launcher signals the rest when the first rank exits, which must not turn a failure into a stop.
            with handling_stop_signals(lambda _: None):
                self.end(self.ending_for(error))
        finally:
            self.done.set()
            # One that comes out of torch's code while Python shuts down would abort the process.
            for thread in threads:
                thread.join(LAST_WORD_SECONDS)

    def judge(self) -> None:
        seen = beats
        while not self.done.wait(1):
            self.second += 1
            if self.is_patient:
                beat()
            if beats != seen:
                seen, self.progress_at = beats, self.second
            if self.second - self.progress_at > self.limit:
                cause = self.absence(since=self.second - 2 * self.period - 2) or self.laggard()
                advice = "Run the same command to go on. If the work is only slow, raise train.hang_minutes."
                self.end(Ending(f"No progress for {self.limit:.0f} seconds: {cause}. {advice}", Lost.exit_code))

    def talk(self) -> None:
        team, talked_at = self.team, 0
        try:
            while not self.done.wait(0.5):
                if team.has("ending"):
                    self.end(Ending(*team.read("ending")), is_news=False)
                is_asked = team.has("who is there")
                if is_asked or self.second - talked_at >= self.period:
                    talked_at = self.second
                    team.post(f"report/{self.world.rank}", self.report())
                    if is_asked or self.second - self.progress_at >= self.period:
                        self.read_reports()
                self.contact_at = self.second
        except dist.DistError:
            if not self.done.wait(1):
                self.end(lost_touch(self.absence(since=self.second + 1)))

    def report(self) -> Report:
        groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
        collectives = sum(group._get_sequence_number_for_group() for group in groups)
        return Report(self.second, beats, collectives, socket.gethostname())

    def read_reports(self) -> None:
        for rank in range(self.world.size):
            if self.team.has(f"report/{rank}"):
                before, now = self.reports.get(rank), Report(*self.team.read(f"report/{rank}"))
                self.reports[rank] = now
                if before and now.second != before.second:
                    self.heard_at[rank] = self.second
                if before and now.beats != before.beats:
                    self.progress_at = self.second

    def named(self, ranks: list[int]) -> str:
        names = [f"rank {rank}" + (f" on {self.reports[rank].host}" if rank in self.reports else "") for rank in ranks]
        return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")

    def absence(self, since: int) -> str | None:
        if self.world.size == 1:
            return None
        if self.contact_at < since:
            return f"rank 0, on {self.world.master[0]}, is dead or cut off from rank {self.world.rank}"
        silent = [rank for rank in range(self.world.size) if self.heard_at.get(rank, -1) < since]
        return f"nothing is heard from {self.named(silent)}, which is dead, frozen or cut off" if silent else None

    def laggard(self) -> str:
        counts = {rank: report.collectives for rank, report in self.reports.items()}
        behind = [rank for rank, count in counts.items() if count < max(counts.values())]
        if behind:
            return f"the others are waiting for {self.named(behind)}, which is hung"
        return "every rank is hung" if self.world.size > 1 else "rank 0 is hung"

    def ending_for(self, error: BaseException) -> Ending:
        own = f"Rank {self.world.rank} on {socket.gethostname()}"
        if failure := as_failure(error):
            is_own = not (self.world.leads or isinstance(failure, Stopped | Diverged))
            smaller = failure.smaller if isinstance(failure, OutOfMemory) else None
            return Ending(f"{own}: {failure}" if is_own else str(failure), failure.exit_code, smaller)
        if not (isinstance(error, dist.DistError) or "gloo" in str(error)):
            traceback.print_exception(error)
            return Ending(f"{own} failed: {type(error).__name__}: {error}", Failure.exit_code)
        # A broken collective is the echo of another rank's end. If that one left word, `talk` ends this process.
        asked_at = self.second
        with self.patience():
            threading.Thread(target=self.try_to_post, args=("who is there", None), daemon=True).start()
            time.sleep(LAST_WORD_SECONDS)
        return lost_touch(self.absence(since=asked_at + 2) or str(error).partition("\n")[0])

    def try_to_post(self, key: str, value: object) -> None:
        with suppress(dist.DistError):
            if not self.team.has(key):
                self.team.post(key, value)

    def end(self, ending: Ending, is_news: bool = True) -> NoReturn:
        """Does not unwind: the main thread may be stuck, and so may the teardown of a broken group."""
        self.ending.acquire()
        if self.world.local_rank == 0 or (is_news and ending.exit_code == Lost.exit_code):
            is_error = ending.exit_code != Stopped.exit_code and not ending.micro_batch
            say(f"Error: {ending.message}" if is_error else ending.message)
        farewell = threading.Thread(target=self.tell_everyone, args=(ending,), daemon=True)
        farewell.start()
        farewell.join(LAST_WORD_SECONDS)
        drop_leases()
        if ending.micro_batch:
            start_again(ending.micro_batch)
        os._exit(ending.exit_code)

    def tell_everyone(self, ending: Ending) -> None:
        """A launcher kills the other ranks once one has gone, so none goes before all have heard."""
        self.try_to_post("ending", ending)
        self.try_to_post(f"heard/{self.world.rank}", None)
        with suppress(dist.DistError):
            while not self.team.has(*(f"heard/{rank}" for rank in range(self.world.size))):
                time.sleep(0.05)
        time.sleep(0.2 * self.world.leads)  # The store may end with the leader.

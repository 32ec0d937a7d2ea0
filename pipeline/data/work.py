"""Runs a task on each piece, on all cores or as one part of a job array, and remembers the pieces that are done."""

import json
import multiprocessing
import os
import shutil
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor, ThreadPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any, NamedTuple, TypeVar
from uuid import uuid4

from pipeline.console import amount, progress, say
from pipeline.data import pieces as planning
from pipeline.data.account import account, tell
from pipeline.data.pieces import Piece
from pipeline.errors import Failure
from pipeline.system.cores import usable_cores
from pipeline.system.files import read_json, write_text

RESULT_FILE = "result.json"
# Each thread holds a batch or two.
MOST_THREADS = 8

# Given a piece, a folder for its files, and the threads that it may use. What it returns is stored as JSON.
Task = Callable[[Piece, Path, int], dict[str, Any]]
Given = TypeVar("Given")
Made = TypeVar("Made")


class Share(NamedTuple):
    """How much of the work this command does."""

    part: tuple[int, int] | None = None
    workers: int | None = None

    def includes(self, piece: Piece) -> bool:
        """Parts may be numbered from 0 or from 1: part N of N is part 0."""
        return self.part is None or (piece.number - self.part[0]) % self.part[1] == 0


class Work:
    """A piece is done once a folder stands under its key. Nothing is locked, so no part waits for another."""

    def __init__(self, folder: Path, pieces: list[Piece], settings: str) -> None:
        self.folder, self.pieces = folder, pieces
        self.folders = [folder / piece.key(settings) for piece in pieces]

    def do(self, task: Task, share: Share, title: str) -> None:
        self.folder.mkdir(parents=True, exist_ok=True)
        if share.part is None:
            for stale in set(self.folder.iterdir()) - set(self.folders):
                shutil.rmtree(stale, ignore_errors=True)
        mine = list(filter(share.includes, self.pieces))
        pending = [piece for piece in mine if not self.folders[piece.number].is_dir()]
        if len(pending) < len(mine):
            say(f"{title}: {len(mine) - len(pending):,} of {len(mine):,} pieces were already done.")
        total, done = sum(piece.size for piece in pending), 0
        with progress(title) as show:
            for piece in self.run(task, pending, share.workers or usable_cores()):
                done += piece.size
                show(done / max(total, 1), f"{amount(done)} of {amount(total)} bytes")

    def run(self, task: Task, pieces: list[Piece], cores: int) -> Iterator[Piece]:
        sizes = [piece.size for piece in pieces]
        processes = min(cores, len(pieces)) if sum(sizes) > planning.LEAST_PIECE_BYTES else 1
        # A compressed file is one piece however large, so cores that would stand idle go to threads within it.
        busy = min(processes, round(sum(sizes) / max(sizes))) if sum(sizes) else 1
        threads = min(cores // busy, MOST_THREADS)
        if processes == 1:
            for piece in pieces:
                do_piece(task, piece, self.folders[piece.number], threads)
                yield piece
            return
        # Not forked: this process may already have run a tokenizer's threads.
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("spawn"), start_worker)
        try:
            futures = [pool.submit(do_piece, task, piece, self.folders[piece.number], threads) for piece in pieces]
            for piece, future in zip(pieces, futures, strict=True):
                future.result()
                yield piece
        except BrokenProcessPool:
            raise Failure("A worker was killed, perhaps for memory. Run this again, with fewer --workers.") from None
        except BaseException:
            # A piece may take minutes, and what is unfinished is done again anyway.
            for worker in multiprocessing.active_children():
                worker.kill()
            raise
        finally:
            pool.shutdown(cancel_futures=True)

    def results(self) -> list[dict[str, Any]]:
        return [read_json(folder / RESULT_FILE) for folder in self.folders]

    def standing(self) -> dict[str, Any]:
        return {"pieces": len(self.pieces), "pieces_done": sum(folder.is_dir() for folder in self.folders)}

    def report_part(self, share: Share) -> dict[str, Any]:
        mine = [read_json(self.folders[piece.number] / RESULT_FILE) for piece in filter(share.includes, self.pieces)]
        figures = account(planning.total_counts(mine))
        tell(figures)
        say("This part is done. Once they all are, the same command without --part ends the stage.")
        return self.standing() | figures

    def hand_over(self) -> list[Path]:
        """The pieces' folders, for their files to be moved out. From here on none of them counts as done."""
        spent = self.folder.rename(self.folder.with_suffix(f".{uuid4().hex}"))
        return [spent / folder.name for folder in self.folders]


def do_piece(task: Task, piece: Piece, done: Path, threads: int) -> None:
    scratch = done.with_suffix(f".{uuid4().hex}")
    scratch.mkdir()
    try:
        write_text(scratch / RESULT_FILE, json.dumps(task(piece, scratch, threads)))
        if not done.exists():  # A part that was started twice does no harm.
            scratch.rename(done)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def start_worker() -> None:
    os.environ.update(RAYON_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()


def end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)


def in_threads(function: Callable[[Given], Made], items: Iterable[Given], threads: int) -> Iterator[Made]:
    """Like `map`, reading only a few items ahead."""
    if threads == 1:
        yield from map(function, items)
        return
    with ThreadPoolExecutor(threads) as pool:
        ahead: deque[Future[Made]] = deque()
        for item in items:
            ahead.append(pool.submit(function, item))
            if len(ahead) > threads:
                yield ahead.popleft().result()
        yield from (future.result() for future in ahead)

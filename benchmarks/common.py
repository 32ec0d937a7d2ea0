"""Text to measure on, and ways to time a command."""

import json
import subprocess
import sys
import sysconfig
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import psutil

FROMZERO = [sys.executable, "-m", "pipeline"]


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int  # of the largest single process
    stdout: str


def timed(*command: object) -> Timing:
    with TemporaryFile("w+") as stdout, TemporaryFile("w+") as stderr:
        start = time.perf_counter()
        process = psutil.Popen(list(map(str, command)), stdout=stdout, stderr=stderr)
        peak = 0
        while True:
            with suppress(psutil.Error):
                peak = max(peak, *(each.memory_info().rss for each in [process, *process.children(recursive=True)]))
            with suppress(psutil.TimeoutExpired, subprocess.TimeoutExpired):
                exit_code = process.wait(0.1)
                break
        seconds = time.perf_counter() - start
        stdout.seek(0)
        stderr.seek(0)
        if exit_code:
            raise SystemExit(f"{command} failed:\n{stderr.read()}")
        return Timing(seconds, peak, stdout.read())


def write_source_corpus(path: Path, least_bytes: int) -> None:
    """JSON Lines of the Python files installed here: real text that needs no download. It repeats if they run out."""
    roots = {Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib")}
    files = sorted({file for root in roots for file in root.rglob("*.py") if file.is_file()})
    with path.open("w") as corpus:
        while corpus.tell() < least_bytes:
            for file in files:
                if corpus.tell() < least_bytes and (text := file.read_text(errors="ignore")):
                    corpus.write(json.dumps({"text": text}) + "\n")


def steady_rate(step_ends: list[float], batch_tokens: int) -> float:
    """Tokens a second after the first quarter of the steps, which holds start-up and compiling."""
    steady = step_ends[len(step_ends) // 4 :]
    return batch_tokens * (len(steady) - 1) / (steady[-1] - steady[0])


def train(out: Path, *arguments: str) -> tuple[float, list[dict]]:
    """Our steady rate, and the run's metrics. Nothing is evaluated or saved before the last step."""
    timed(
        *FROMZERO,
        "train",
        *arguments,
        f"out={out}",
        "train.decay=0",
        "train.eval_every=1000000",
        "train.eval_tokens=4096",
    )
    log = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    return steady_rate([line["seconds"] for line in log], log[0]["tokens"]), log

"""Text to measure on, and ways to time a command."""

import json
import os
import random
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile
from typing import NamedTuple

import orjson

from pipeline.data.tokenizing.sources import load_tokenizer, spell

FROMZERO = [sys.executable, "-m", "pipeline"]
PEERS = Path(__file__).parents[1] / ".peers"
DATATROVE = [PEERS / "bin" / "python", "-m", "benchmarks.peers.datatrove_stages"]
SUFFIXES = {".py", ".pyi", ".pyx", ".h", ".hpp", ".cpp", ".rst", ".md"}
LETTERS = b"abcdefghijklmnopqrstuvwxyz"
ROUNDS = 3
# Only a gap this wide is trusted after one round.
CLEAR_RATIO = 1.5


class Timing(NamedTuple):
    seconds: float
    peak_bytes: int  # of the largest single process
    stdout: str


def timed(*command: object, exit_code: int = 0) -> Timing:
    os.sync()  # or else a command that flushes its own files would also wait for the last one's
    with NamedTemporaryFile("r") as figures:
        stopwatch = sys.executable, Path(__file__).with_name("stopwatch.py"), figures.name
        result = subprocess.run([*stopwatch, *map(str, command)], capture_output=True, text=True)
        if result.returncode != exit_code:
            raise SystemExit(f"{command} failed:\n{result.stderr}")
        seconds, peak = figures.read().split()
    return Timing(float(seconds), int(peak), result.stdout)


def in_turns(sides: dict[str, Callable[[], Timing]], once_past_seconds: float) -> dict[str, Timing]:
    """Each side's median time and largest peak. Turns spread a drift in the machine's speed over all of them."""
    rounds = [first := {name: side() for name, side in sides.items()}]
    is_close = max(each.seconds for each in first.values()) < CLEAR_RATIO * min(each.seconds for each in first.values())
    again = [name for name in sides if is_close or first[name].seconds < once_past_seconds]
    rounds += [{name: sides[name]() for name in again} for _ in range(ROUNDS - 1)]
    results = {}
    for name in sides:
        seconds, peaks, printed = zip(*(each[name] for each in rounds if name in each), strict=True)
        results[name] = Timing(median(seconds), max(peaks), printed[0])
    return results


@cache
def source_files() -> list[Path]:
    roots = {PEERS, *(Path(sysconfig.get_path(name)) for name in ("purelib", "stdlib"))}
    files = sorted({file for root in roots for file in root.rglob("*") if file.suffix in SUFFIXES and file.is_file()})
    random.Random(0).shuffle(files)
    return files


def source_texts(characters: int = 100_000) -> Iterator[str]:
    """The code and manuals that are installed here, in a fixed shuffle: real text that needs no download.

    Once they run out they come again with their letters exchanged, so as not to be copies. Long files are cut,
    since `datasets` fails on a record of a few hundred kilobytes.
    """
    for shift in count():
        exchange = bytes.maketrans(LETTERS, LETTERS[shift % 26 :] + LETTERS[: shift % 26])
        for text in (file.read_bytes().translate(exchange).decode(errors="ignore") for file in source_files()):
            yield from (text[start : start + characters] for start in range(0, len(text), characters))


def write_corpus(path: Path, texts: Iterator[str], least_bytes: int) -> None:
    with path.open("wb") as corpus:
        while corpus.tell() < least_bytes:
            corpus.write(orjson.dumps({"text": next(texts)}) + b"\n")


def write_gpt2(folder: Path) -> Path:
    """Its vocabulary, also as ranks.json for tiktoken, so that no side's time holds a download."""
    (folder := folder / "gpt2").mkdir(exist_ok=True)
    gpt2 = load_tokenizer("gpt2")
    gpt2.save(folder)
    byte_of = {spell(bytes([byte])): byte for byte in range(256)}
    tokens = sorted(vocabulary := gpt2.settings["model"]["vocab"], key=vocabulary.get)
    (folder / "ranks.json").write_text(json.dumps([bytes(map(byte_of.get, token)).hex() for token in tokens]))
    return folder


def make_shards(folder: Path, vocab_size: int, corpus: object = "python:stdlib") -> Path:
    timed(*FROMZERO, "tokenizer", corpus, "--out", folder / "tokenizer", "--vocab-size", vocab_size)
    timed(*FROMZERO, "shard", corpus, "--tokenizer", folder / "tokenizer", "--out", folder / "shards")
    return folder / "shards"


def metrics_of(run: Path) -> list[dict]:
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def steady_rate(step_ends: list[float], batch_tokens: int) -> float:
    """Tokens a second after the first quarter of the steps, which holds start-up and compiling."""
    steady = step_ends[len(step_ends) // 4 :]
    return batch_tokens * (len(steady) - 1) / (steady[-1] - steady[0])


def train(out: Path, *arguments: str, ranks: int = 1) -> tuple[float, list[dict]]:
    """Our steady rate, and the run's metrics. Nothing is evaluated or saved before the last step."""
    timed(
        *FROMZERO,
        "run",
        "--until=train",
        *arguments,
        f"train.ranks={ranks}",
        f"out={out}",
        "train.decay=0",
        "train.eval_every=1000000",
        "train.eval_tokens=4096",
    )
    log = metrics_of(out)
    return steady_rate([line["seconds"] for line in log], log[0]["tokens"]), log

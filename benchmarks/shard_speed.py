"""`fromzero shard` beside `datasets.map` with tiktoken: JSON Lines to a file of GPT-2's ids, on all cores.

python -m benchmarks.shard_speed [CORPUS.jsonl]
"""

import json
import shutil
import sys
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import FROMZERO, timed, write_source_corpus
from pipeline.data.shards import Shards
from pipeline.data.tokenizer_sources import load_tokenizer, spell

ROUNDS = 3


def write_ranks(tokenizer_folder: Path, path: Path) -> None:
    """The same vocabulary as tiktoken's `gpt2`, so that neither side's time holds a download."""
    byte_of = {spell(bytes([byte])): byte for byte in range(256)}
    vocabulary = load_tokenizer(tokenizer_folder).settings["model"]["vocab"]
    path.write_text(
        json.dumps([bytes(map(byte_of.get, token)).hex() for token in sorted(vocabulary, key=vocabulary.get)])
    )


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        corpus = Path(sys.argv[1]) if sys.argv[1:] else folder / "corpus.jsonl"
        if not sys.argv[1:]:
            write_source_corpus(corpus, 256 << 20)
        load_tokenizer("gpt2").save(folder)
        write_ranks(folder, folder / "ranks.json")
        commands = {
            "fromzero shard": [*FROMZERO, "shard", corpus, "--tokenizer", folder, "--out", folder / "ours"],
            "datasets.map": [
                sys.executable,
                "-m",
                "benchmarks.peer_datasets",
                corpus,
                folder / "ranks.json",
                folder / "peer",
            ],
        }
        timings = {name: [] for name in commands}
        for _ in range(ROUNDS):
            for output in ("ours", "peer"):
                shutil.rmtree(folder / output, ignore_errors=True)
            for name, command in commands.items():
                timings[name].append(timed(*command))

        sequence = Shards(folder / "ours").sequence
        if not np.array_equal(sequence.read(0, len(sequence)), np.fromfile(folder / "peer" / "ids.bin", np.uint16)):
            raise SystemExit("The ids differ.")
        megabytes = corpus.stat().st_size / 1e6
        print(f"{megabytes:.0f} MB, the same {len(sequence):,} ids, median of {ROUNDS}")
        seconds = {name: median(timing.seconds for timing in timings[name]) for name in commands}
        for name in commands:
            peak = max(timing.peak_bytes for timing in timings[name]) / 1e6
            print(f"{name:<16}{seconds[name]:7.1f} s{megabytes / seconds[name]:7.1f} MB/s{peak:7.0f} MB in one process")
        print(f"ratio {seconds['datasets.map'] / seconds['fromzero shard']:.2f}")


if __name__ == "__main__":
    main()

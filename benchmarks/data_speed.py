"""`shard`, `tokenizer` and `clean` beside their peers, on the same files and cores.

python -m benchmarks.data_speed [shard] [tokenizer] [clean]
"""

import json
import shutil
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import tiktoken

from benchmarks.common import DATATROVE, FROMZERO, Timing, in_turns, source_texts, timed, write_corpus, write_gpt2
from pipeline.data.sharding.shards import Shards
from pipeline.data.tokenizing.bpe import SPLIT_PATTERN
from pipeline.data.tokenizing.sampling import SAMPLE_BYTES
from pipeline.data.tokenizing.sources import load_tokenizer

CORPUS_BYTES = 512_000_000
# datatrove gives each file to one core.
FILES = 8
VOCAB_SIZE = 32_768
ONCE_PAST_SECONDS = 60


def race(folder: Path, size: int, commands: dict[str, list]) -> None:
    """The first command is ours. Each writes to the folder that has its name."""

    def afresh(name: str) -> Timing:
        shutil.rmtree(folder / name, ignore_errors=True)
        return timed(*commands[name])

    timings = in_turns({name: partial(afresh, name) for name in commands}, ONCE_PAST_SECONDS)
    ours = next(iter(timings.values())).seconds
    print(f"\n{size / 1e6:.0f} MB")
    for name, (seconds, peak, _) in timings.items():
        print(f"{name:<12}{seconds:8.1f} s{seconds / ours:7.2f} x{peak / 1e6:7.0f} MB in one process", flush=True)


def shard(folder: Path, corpus: Path) -> None:
    gpt2 = write_gpt2(folder)
    peer = sys.executable, "-m", "benchmarks.peers.datasets_map"
    commands = {
        "shard": [*FROMZERO, "shard", corpus, "--tokenizer", gpt2, "--out", folder / "shard"],
        "datasets": [*peer, corpus / "*.jsonl", gpt2 / "ranks.json", folder / "datasets"],
        "datatrove": [*DATATROVE, "shard", corpus, folder / "datatrove", gpt2 / "tokenizer.json"],
    }
    race(folder, CORPUS_BYTES, commands)
    ours = Shards(folder / "shard").sequence
    if not np.array_equal(ours.read(0, len(ours)), np.fromfile(folder / "datasets" / "ids.bin", np.uint16)):
        raise SystemExit("The ids differ from tiktoken's.")
    theirs = sum(path.stat().st_size // 2 for path in (folder / "datatrove").glob("*.ds"))
    print(f"The same {len(ours):,} ids as tiktoken. datatrove wrote {theirs:,}.")


def tokenizer(folder: Path, corpus: Path) -> None:
    """Once on the whole corpus, which we sample, and once on text small enough that both sides read all of it."""
    lines = [line for path in sorted(corpus.iterdir()) for line in path.read_bytes().splitlines(keepends=True)]
    unseen = [json.loads(line)["text"] for line in lines[::40]]
    seen = [line for index, line in enumerate(lines) if index % 40]
    for part in (seen, seen[:: 2 + CORPUS_BYTES // SAMPLE_BYTES]):
        (text := folder / "text.jsonl").write_bytes(b"".join(part))
        peer = sys.executable, "-m", "benchmarks.peers.rustbpe_train"
        commands = {
            "tokenizer": [*FROMZERO, "tokenizer", text, "--out", folder / "tokenizer", "--vocab-size", VOCAB_SIZE],
            "rustbpe": [*peer, text, folder / "rustbpe", VOCAB_SIZE - 1, SPLIT_PATTERN],
        }
        race(folder, text.stat().st_size, commands)
        ranks = json.loads((folder / "rustbpe" / "ranks.json").read_text())
        ranks = {bytes.fromhex(token): rank for token, rank in ranks.items()}
        encoding = tiktoken.Encoding("peer", pat_str=SPLIT_PATTERN, mergeable_ranks=ranks, special_tokens={})
        theirs = sum(map(len, encoding.encode_ordinary_batch(unseen)))
        ours = len(load_tokenizer(folder / "tokenizer").encode_all(unseen)[0])
        print(f"Our bytes per token on unseen text are {theirs / ours:.4f} of rustbpe's.")


def clean(folder: Path, corpus: Path) -> None:
    commands = {
        "clean": [*FROMZERO, "clean", corpus, "--out", folder / "clean"],
        "datatrove": [*DATATROVE, "clean", corpus, folder / "datatrove"],
    }
    race(folder, CORPUS_BYTES, commands)
    for name, pattern in (("read", "corpus/*"), ("clean kept", "clean/part-*"), ("datatrove kept", "datatrove/kept/*")):
        print(name, sum(path.read_bytes().count(b"\n") for path in folder.glob(pattern)))


def main(names: list[str]) -> None:
    with TemporaryDirectory() as scratch:
        (corpus := Path(scratch, "corpus")).mkdir()
        texts = source_texts()
        for number in range(FILES):
            write_corpus(corpus / f"{number}.jsonl", texts, CORPUS_BYTES // FILES)
        for stage in (shard, tokenizer, clean):
            if stage.__name__ in names or not names:
                stage(Path(scratch), corpus)


if __name__ == "__main__":
    main(sys.argv[1:])

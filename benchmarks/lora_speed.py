"""A step of GPT-2 with the shipped LoRA recipe, beside peft under `Trainer` with the same batch and dropout."""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.common import FROMZERO, steady_rate, timed, train

STEPS = 8


def main() -> None:
    with TemporaryDirectory() as scratch:
        shards, run = Path(scratch, "shards"), Path(scratch, "run")
        timed(*FROMZERO, "shard", "python:stdlib", "--tokenizer", "gpt2", "--out", shards)
        ours, log = train(run, "gpt2-lora", f"data.train={shards}", f"train.steps={STEPS}", *sys.argv[1:])
        printed = timed(sys.executable, "-m", "benchmarks.peers.trainer", run).stdout
    theirs = steady_rate(json.loads(printed.splitlines()[-1]), log[0]["tokens"])
    print(f"fromzero {ours:,.0f} tokens/s, peft under Trainer {theirs:,.0f}: {ours / theirs:.2f} times")


if __name__ == "__main__":
    main()

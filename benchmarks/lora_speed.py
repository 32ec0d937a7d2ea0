"""A step of GPT-2 with the shipped LoRA recipe, beside peft under `Trainer` with the same batch and dropout.

The sides take turns, so that a drift in the machine's speed falls on both. Arguments override the recipe.
"""

import json
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.common import FROMZERO, timed, train

STEPS = 6
ROUNDS = 2


def main() -> None:
    ours, theirs = [], []
    with TemporaryDirectory() as scratch:
        shards = Path(scratch, "shards")
        timed(*FROMZERO, "shard", "python:stdlib", "--tokenizer", "gpt2", "--out", shards)
        for run in (Path(scratch, str(number)) for number in range(ROUNDS)):
            _, log = train(run, "gpt2-lora", f"data.train={shards}", f"train.steps={STEPS}", *sys.argv[1:])
            ours += np.diff([line["seconds"] for line in log]).tolist()
            printed = timed(sys.executable, "-m", "benchmarks.peers.trainer", run).stdout
            theirs += np.diff(json.loads(printed.splitlines()[-1])).tolist()
    for name, seconds in (("fromzero", ours), ("peft under Trainer", theirs)):
        print(f"{name:<20}{np.median(seconds):.2f} s a step ({min(seconds):.2f} to {max(seconds):.2f})")
    print(f"{np.median(theirs) / np.median(ours):.2f} times as fast")


if __name__ == "__main__":
    main()

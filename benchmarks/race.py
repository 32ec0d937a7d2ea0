"""Held-out bits per byte: our defaults, against a transformers Llama under `Trainer` that has twice the time.

python -m benchmarks.race [--minutes 3] [--seeds 1] [--corpus INPUT] [--peer lr=0.002]... [--log FILE]

The clock runs from ready tokens to the last step, and each side starts with an empty compile cache.
"""

import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import click

from benchmarks.common import FROMZERO, make_shards, metrics_of, source_texts, timed, write_corpus
from pipeline.system import hardware

# By device: the vocabulary, the context, and more bytes of text than a side reads in a minute.
COURSES = {"cpu": (4096, 256, 8 << 20), "gpu": (8192, 512, 200 << 20)}
PEER = {
    "cpu": {"layers": 2, "width": 96, "head_width": 32, "batch_tokens": 1024, "lr": 0.0025, "compile": False},
    "gpu": {"layers": 8, "width": 512, "head_width": 64, "batch_tokens": 32_768, "lr": 0.002, "compile": True},
}
# `train.minutes` leaves out the imports, and the race does not.
START_SECONDS = {"cpu": 4, "gpu": 10}


def ours(shards: Path, out: Path, seconds: float, context: int, seed: int) -> dict:
    recipe = [f"out={out}", f"data.train={shards}", f"model.context={context}", f"train.minutes={seconds / 60}"]
    launched = time.time()
    timed(*FROMZERO, "train", *recipe, f"seed={seed}", "train.max_epochs=1")
    start = (out / "recipe.yaml").stat().st_mtime - launched  # It is saved as the run's own clock starts.
    log = metrics_of(out)
    curve = [(start + line["seconds"], line["loss"]) for line in log]
    return {"seconds": curve[-1][0], "tokens": log[-1]["tokens"], "curve": curve}


def theirs(shards: Path, out: Path, settings: dict) -> dict:
    printed = timed(sys.executable, "-m", "benchmarks.peers.trainer_race", shards, out, json.dumps(settings)).stdout
    return json.loads(printed.splitlines()[-1])


@click.command(help=__doc__)
@click.option("--minutes", default=3.0, help="The peer's time.")
@click.option("--seeds", default=1)
@click.option("--corpus", help="Left out: the sources that are installed here.")
@click.option("--peer", multiple=True, help="Change one of the peer's settings.")
@click.option("--log", type=click.File("a"), help="Add each result and its curve, as a line of JSON.")
def main(minutes: float, seeds: int, corpus: str | None, peer: tuple[str], log: click.File | None) -> None:
    machine = hardware.detect()
    device = "gpu" if machine.gpus else "cpu"
    vocab_size, context, bytes_a_minute = COURSES[device]
    settings = PEER[device] | {name: json.loads(value) for name, value in (each.split("=") for each in peer)}
    print(f"{machine.name}, vocabulary {vocab_size:,}, context {context}. Trainer: {settings}", flush=True)
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        if not corpus:
            write_corpus(corpus := folder / "text.jsonl", source_texts(), int(minutes * bytes_a_minute))
        shards = make_shards(folder, vocab_size, corpus)
        for seed in range(seeds):
            for side in ("fromzero", "Trainer"):
                out = folder / f"{side}-{seed}"
                os.environ["TORCHINDUCTOR_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = f"{out}-cache"
                if side == "fromzero":
                    result = ours(shards, out, max(30 * minutes - START_SECONDS[device], 1), context, seed)
                else:
                    result = theirs(shards, out, settings | {"seconds": 60 * minutes, "context": context, "seed": seed})
                bpb = json.loads(timed(*FROMZERO, "eval", out, "--text", shards, "--json").stdout)["bpb"]
                spent = f"{result['seconds']:6.1f} s {result['tokens']:13,} tokens"
                print(f"{side:<9} seed {seed} {spent}  {bpb:.4f} bits per byte", flush=True)
                if log:
                    labels = {"side": side, "corpus": Path(corpus).stem, "seed": seed, "bpb": bpb}
                    print(json.dumps(labels | result), file=log, flush=True)


if __name__ == "__main__":
    main()

"""What the engine adds to a step of a 100M Llama, and what a second rank on a second core gives.

The bare loop has the same model, loss, clipping and fused AdamW, and no DeepSpeed.
"""

import json
import os
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

import models
from benchmarks.common import make_shards, timed, train
from pipeline import hardware
from pipeline.train.checkpoint import result_of

SHAPE = {"family": "llama", "layers": 8, "width": 1024, "heads": 8, "kv_heads": 4, "ffn_width": 2816, "context": 512}
VOCAB_SIZE = 4096
BATCH_TOKENS = 4096
MICRO_BATCH = 4
STEPS = 4


def step_seconds(ends: list[float]) -> float:
    """The quickest after the first, which holds the start-up. Other users of the machine only ever add time."""
    return min(np.diff(ends))


def bare_loop(run: Path) -> list[float]:
    hardware.keep_freed_memory()
    stored = result_of(run)
    model = models.build(stored.state.model)
    model.load_state_dict({name: stored.weight(name) for name in model.state_dict()})
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)
    ends = []
    for _ in range(STEPS):
        batch = torch.randint(VOCAB_SIZE, (BATCH_TOKENS // SHAPE["context"], SHAPE["context"] + 1))
        for rows in batch.split(MICRO_BATCH):
            (model(rows[:, :-1], rows[:, 1:]) / BATCH_TOKENS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return ends


def main() -> None:
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shards = make_shards(folder, VOCAB_SIZE)
        recipe = [f"model.{name}={value}" for name, value in SHAPE.items()] + [f"data.train={shards}"]
        recipe += [f"train.steps={STEPS}", f"train.batch_tokens={BATCH_TOKENS}", f"train.micro_batch={MICRO_BATCH}"]
        recipe += ["train.optimizer=adamw", "train.precision=fp32", "train.compile=false"]

        def ours(name: str, *more: str, ranks: int = 1) -> float:
            return step_seconds([line["seconds"] for line in train(folder / name, *recipe, *more, ranks=ranks)[1]])

        stages = {zero: ours(f"zero{zero}", f"train.zero={zero}") for zero in (1, 2, 3)}
        bare = step_seconds(json.loads(timed(sys.executable, "-m", __spec__.name, folder / "zero1").stdout))
        print(f"bare loop {bare:.2f} s a step")
        for zero, seconds in stages.items():
            print(f"ZeRO {zero}    {seconds:.2f} s  {seconds / bare - 1:+.1%}", flush=True)
        os.environ["OMP_NUM_THREADS"] = "1"
        one, two = (ours(f"ranks{ranks}", ranks=ranks) for ranks in (1, 2))
        print(f"one rank on one core {one:.2f} s, two on two {two:.2f} s: {one / two:.2f} times")


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(bare_loop(Path(sys.argv[1]))))
    else:
        main()

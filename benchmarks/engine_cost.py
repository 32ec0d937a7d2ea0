"""What the engine adds to a step of a 100M Llama, and what a second rank on a second core gives.

The bare loop has the same model, loss, clipping and fused AdamW, and no DeepSpeed. It and the three stages take their
steps in turn, in one process, so that a drift in the machine's speed falls on all of them.
"""

import os
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
import torch.distributed as dist

import models
from benchmarks.common import make_shards, train
from models.config import ModelConfig
from pipeline.recipe.estimate import estimate
from pipeline.recipe.load import load_recipe
from pipeline.recipe.schema import Train
from pipeline.system import hardware
from pipeline.train.engine import Engine
from pipeline.train.ranks.world import World

SHAPE = {"family": "llama", "layers": 8, "width": 1024, "heads": 8, "kv_heads": 4, "ffn_width": 2816, "context": 512}
VOCAB_SIZE = 4096
BATCH_TOKENS = 4096
MICRO_BATCH = 4
STEPS = 4
RECIPE = [
    *(f"model.{name}={value}" for name, value in SHAPE.items()),
    *(f"train.steps={STEPS}", f"train.batch_tokens={BATCH_TOKENS}", f"train.micro_batch={MICRO_BATCH}"),
    *("train.optimizer=adamw", "train.precision=fp32", "train.compile=false"),
]
WEIGHT_STD = 0.02

Step = Callable[[torch.Tensor], None]


def bare_step(config: ModelConfig) -> Step:
    model = models.build(config)
    for parameter in model.parameters():
        parameter.data.normal_(std=WEIGHT_STD)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4, fused=True)

    def step(batch: torch.Tensor) -> None:
        for rows in batch.split(MICRO_BATCH):
            (model(rows[:, :-1], rows[:, 1:]) / BATCH_TOKENS).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def engine_step(config: ModelConfig, settings: Train, world: World) -> Step:
    engine = Engine(config, settings, world)
    engine.set_state(lambda kind, _, values: values.normal_(std=WEIGHT_STD * (kind == "weights")), {})

    def step(batch: torch.Tensor) -> None:
        for rows in batch.split(MICRO_BATCH):
            engine.backward(engine.loss(rows[:, :-1], rows[:, 1:]), BATCH_TOKENS)
        engine.step(1.0)

    return step


def compare_stages() -> None:
    hardware.keep_freed_memory()
    world = World(0, 1, 0, 1)
    world.join(dist.HashStore())
    given = load_recipe([*RECIPE, f"tokenizer.vocab_size={VOCAB_SIZE}"], complete=False)
    recipe, config, _ = estimate(given, hardware.detect())
    steps = {"bare loop": bare_step(config)}
    steps |= {f"ZeRO {n}": engine_step(config, recipe.train.model_copy(update={"zero": n}), world) for n in (1, 2, 3)}
    ends = [time.perf_counter()]
    for batch in torch.randint(VOCAB_SIZE, (STEPS, BATCH_TOKENS // config.context, config.context + 1)):
        for step in steps.values():
            step(batch)
            ends.append(time.perf_counter())
    seconds = np.diff(ends).reshape(STEPS, -1)[1:]  # The first round holds the start-up.
    for name, own, ratios in zip(steps, seconds.T, (seconds / seconds[:, :1]).T, strict=True):
        spread = f"{ratios.min() - 1:+.1%} to {ratios.max() - 1:+.1%}"
        print(f"{name:<10}{own.mean():6.2f} s  {own.sum() / seconds[:, 0].sum() - 1:+.1%} ({spread})", flush=True)


def compare_ranks() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    with TemporaryDirectory() as scratch:
        data = f"data.train={make_shards(Path(scratch), VOCAB_SIZE)}"
        one, two = (train(Path(scratch, f"{ranks}"), *RECIPE, data, ranks=ranks)[0] for ranks in (1, 2))
    print(f"one rank on one core {one:.0f} tokens/s, two on two {two:.0f}: {two / one:.2f} times")


if __name__ == "__main__":
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    compare_stages()
    compare_ranks()

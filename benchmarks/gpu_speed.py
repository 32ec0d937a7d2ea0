"""Tokens a second, MFU and peak memory of shipped recipes on one GPU. It needs no network.

python -m benchmarks.gpu_speed [KEY=VALUE]...
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tokenizers.models import BPE

import models
from benchmarks.common import train
from pipeline.data.tokenizing.bpe import SPLIT_PATTERN
from pipeline.data.tokenizing.sources import byte_level, spell
from pipeline.inspection import config_of
from pipeline.recipe.estimate import estimate
from pipeline.recipe.layout import memory_per_rank
from pipeline.recipe.load import load_recipe
from pipeline.recipe.sizing import power_of_two
from pipeline.system import hardware

VOCAB_SIZES = {"gpt2-124m": 50_257, "llama-1b": 32_768}
STEPS = 12
# A recipe's batch is cut down to what takes about this long, so that a slow GPU also ends in time.
STEP_SECONDS = 4


def write_stand_in_tokenizer(path: Path, vocab_size: int) -> None:
    """Bytes, and unused tokens to make up the size: the work is the same."""
    tokens = [spell(bytes([byte])) for byte in range(256)] + [f"unused{n}" for n in range(vocab_size - 257)]
    byte_level(BPE({token: index for index, token in enumerate(tokens)}, []), SPLIT_PATTERN).save(str(path))


def main(overrides: list[str]) -> None:
    machine = hardware.detect()
    print(machine.name)
    for name, vocab_size in VOCAB_SIZES.items():
        with TemporaryDirectory() as scratch:
            write_stand_in_tokenizer(Path(scratch, "tokenizer.json"), vocab_size)
            arguments = [name, "data.train=python:stdlib", f"tokenizer.name={scratch}", "model.dropout=0", *overrides]
            recipe = load_recipe(arguments)
            flops = models.outline(config_of(recipe)).flops_per_token()
            affordable = power_of_two(STEP_SECONDS * machine.training_flops(1) / flops)
            batch_tokens = max(min(recipe.train.batch_tokens, affordable), recipe.model.context)
            arguments += [
                f"train.batch_tokens={batch_tokens}",
                f"train.steps={STEPS}",
                f"train.compile={machine.can_compile}",
            ]
            complete, config, _ = estimate(load_recipe(arguments), machine)
            planned = sum(memory_per_rank(models.outline(config), complete.train, machine))
            rate, log = train(Path(scratch, "run"), *arguments)
        mfu = f"{rate * flops / machine.peak_flops:.1%}" if machine.peak_flops else "unknown"
        peak = f"{log[-1]['peak_memory'] / 2**30:.1f} GiB" if machine.gpus else "unknown"
        memory = f"{peak} (planned: {planned / 2**30:.1f} GiB)"
        print(
            f"{name:<12}{rate:10,.0f} tokens/s   MFU {mfu}   peak memory {memory}   {batch_tokens:,} tokens a step",
            flush=True,
        )


if __name__ == "__main__":
    main(sys.argv[1:])

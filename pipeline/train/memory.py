"""When memory runs out: start again with a smaller micro-batch, or say which settings would help."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

import psutil
import torch

from pipeline.errors import Failure
from pipeline.recipe.layout import MOST_MICRO_BATCH
from pipeline.recipe.schema import Train


class OutOfMemory(Failure):
    def __init__(self, message: str, smaller: int | None = None) -> None:
        super().__init__(message)
        self.smaller = smaller


@contextmanager
def explaining_memory(train: Train, rows: int, may_shrink: bool) -> Iterator[None]:
    """`rows` is the number of sequences in one pass."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        is_memory = isinstance(error, torch.OutOfMemoryError | MemoryError)
        if not (is_memory or "can't allocate memory" in str(error) or "out of memory" in str(error)):
            raise
        if may_shrink and rows > 1:
            smaller = max(2 * rows // 3, 1)
            raise OutOfMemory(
                f"{rows} sequences do not fit in memory. Starting again with {smaller}.", smaller
            ) from None
        remedies = {
            f"train.micro_batch={rows // 2}": rows > 1,
            "train.activation_checkpointing=true": not train.activation_checkpointing,
            f"train.zero={train.zero + 1}": train.zero < 3 and train.ranks > 1,
            "train.offload=true": torch.cuda.is_available() and not train.offload,
            "more ranks, or a smaller model": True,
        }
        cause = str(error).partition("\n")[0][:200]
        advice = "; ".join(remedy for remedy, applies in remedies.items() if applies)
        raise OutOfMemory(f"Out of memory ({cause}). These would help, the cheapest first: {advice}.") from None


def start_again(micro_batch: int) -> NoReturn:
    """In the same process, so that the launcher notices nothing. A step that broke off cannot be taken up again."""
    os.environ[MOST_MICRO_BATCH] = str(micro_batch)
    for child in psutil.Process().children():
        child.kill()
    os.closerange(3, 1 << 16)
    os.execv(sys.executable, sys.orig_argv)

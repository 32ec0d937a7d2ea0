"""Writes safetensors files."""

import os
import re
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from pipeline.system.files import replacing

MOST_FILE_BYTES = 2_000_000_000

Item = TypeVar("Item")


def by_file(items: Iterable[Item], size_of: Callable[[Item], int]) -> Iterator[list[Item]]:
    """In order, as many as go into each file."""
    group: list[Item] = []
    size = 0
    for item in items:
        if group and size + size_of(item) > MOST_FILE_BYTES:
            yield group
            group, size = [], 0
        group.append(item)
        size += size_of(item)
    if group:
        yield group


def save_tensors(path: Path, tensors: dict[str, Tensor], **metadata: str) -> None:
    with replacing(path) as partial:
        try:
            save_file(tensors, partial, {"format": "pt"} | metadata if metadata else None)
        except SafetensorError as error:
            if not (found := re.search(r"os error (\d+)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(path)) from None

"""One array on disk: Zarr v3 with a single uncompressed chunk, which is therefore a plain binary file."""

import json
import math
import os
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64

from pipeline.errors import UserError
from pipeline.system.files import size_and_checksum

ZARR_FILE = "zarr.json"


def chunk_path(array: Path, dimensions: int) -> Path:
    return array.joinpath("c", *["0"] * dimensions)


@dataclass(frozen=True)
class Column:
    dtype: str
    shape: list[int]
    checksum: str

    @property
    def size(self) -> int:
        return math.prod(self.shape) * np.dtype(self.dtype).itemsize

    def map(self, array: Path) -> NDArray:
        if not self.size:
            return np.zeros(self.shape, self.dtype)
        return np.asarray(np.memmap(chunk_path(array, len(self.shape)), self.dtype, "r", shape=tuple(self.shape)))

    def check(self, array: Path, contents: bool) -> None:
        """Zarr would read a missing chunk as zeros, and a short one kills a process that maps it."""
        chunk = chunk_path(array, len(self.shape))
        try:
            size = chunk.stat().st_size
        except FileNotFoundError:
            size = None
        if size != self.size:
            problem = "is missing" if size is None else f"has {size:,} bytes, not {self.size:,}"
        elif contents and size_and_checksum(chunk)[1] != self.checksum:
            problem = "does not match its checksum"
        else:
            return
        raise UserError(f"The shards are damaged: {chunk} {problem}. Copy them again, or delete and remake them.")

    def describe_to_zarr(self, array: Path) -> None:
        grid = {"name": "regular", "configuration": {"chunk_shape": [max(extent, 1) for extent in self.shape]}}
        metadata = zarr_metadata(self.dtype, len(self.shape)) | {"shape": self.shape, "chunk_grid": grid}
        (array / ZARR_FILE).write_text(json.dumps(metadata))


@cache
def zarr_metadata(dtype: str, dimensions: int) -> dict[str, Any]:
    """Asked of zarr once for each kind of array, since a corpus may have thousands."""
    import zarr

    return zarr.create_array({}, shape=(1,) * dimensions, dtype=dtype, compressors=None).metadata.to_dict()


def describe_group(folder: Path) -> None:
    (folder / ZARR_FILE).write_text(json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {}}))


class ColumnWriter:
    """Appends rows straight to the chunk file, so that an array never has to fit in memory."""

    def __init__(self, array: Path, dtype: str, *row_shape: int) -> None:
        self.dtype, self.row_shape, self.rows = dtype, row_shape, 0
        self.checksum = xxh3_64()
        chunk = chunk_path(array, 1 + len(row_shape))
        chunk.parent.mkdir(parents=True)
        self.file = chunk.open("wb")

    def append(self, rows: NDArray) -> None:
        data = rows.astype(self.dtype, copy=False).tobytes()
        self.file.write(data)
        self.checksum.update(data)
        self.rows += len(rows)

    def close(self) -> Column:
        with self.file:
            self.file.flush()
            os.fsync(self.file.fileno())
        return Column(self.dtype, [self.rows, *self.row_shape], self.checksum.hexdigest())

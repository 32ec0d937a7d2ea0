"""A folder of shards, opened for reading.

The shards laid end to end hold every document in input order, each followed by the end-of-text id.
Two lists of ranges in that sequence say what is held out and what training passes over.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ValidationError
from xxhash import xxh3_64_hexdigest

from pipeline.data.columns import Column
from pipeline.data.inputs import InputFile
from pipeline.data.tokenizer import Tokenizer
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.errors import UserError

MANIFEST = "manifest.json"
# Each mapped array holds a file descriptor, and a Mac allows 256.
MOST_OPEN_ARRAYS = 128
# Larger folders have only their sizes checked at each start. `inspect --verify` reads everything.
CHECKSUMMED_BYTES = 1 << 30


@dataclass(frozen=True)
class Shard:
    path: str  # within the folder, or absolute for a shard of another folder
    is_val: bool
    text_bytes: int
    columns: dict[str, Column]

    @property
    def tokens(self) -> int:
        return self.columns["tokens"].shape[0]

    @property
    def documents(self) -> int:
        return self.columns["offsets"].shape[0] - 1


@dataclass(frozen=True)
class Source:
    file: InputFile
    is_val: bool
    checksum: str


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    tokenizer: str
    vocab_size: int
    end_id: int
    shards: list[Shard]
    ranges: dict[str, Column]
    heldout_bytes: int
    empty_documents: int
    copies_of_val: int
    sources: list[Source]
    linked: dict[str, str]  # other shard folders, and their digests


class TokenSequence:
    """Shards as one long array."""

    def __init__(self, folder: Path, shards: list[Shard]) -> None:
        self.folder, self.shards = folder, shards
        self.starts = np.cumsum([0, *(shard.tokens for shard in shards)])
        self.column = lru_cache(MOST_OPEN_ARRAYS)(self.map_column)

    def __len__(self) -> int:
        return int(self.starts[-1])

    def map_column(self, index: int, name: str) -> NDArray:
        shard = self.shards[index]
        return shard.columns[name].map(self.folder / shard.path / name)

    def read(self, start: int, stop: int) -> NDArray:
        parts = []
        index = int(self.starts.searchsorted(start, side="right")) - 1
        while start < stop:
            base = int(self.starts[index])
            parts.append(self.column(index, "tokens")[start - base : stop - base])
            start, index = start + len(parts[-1]), index + 1
        return np.concatenate(parts) if parts else np.zeros(0, np.uint32)

    def document_ranges(self, first_shard: int = 0) -> Iterator[tuple[int, int]]:
        """Where each document stands, its end-of-text id included. A long one runs over several shards."""
        start = int(self.starts[first_shard])
        for index in range(first_shard, len(self.shards)):
            for offset in self.column(index, "offsets")[1:].tolist():
                stop = int(self.starts[index]) + offset
                yield start, stop
                start = stop


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{folder} has no {MANIFEST}: its shards are unfinished. Run `shard` again.")
        try:
            self.manifest = Manifest.model_validate_json((folder / MANIFEST).read_bytes())
        except ValidationError:
            raise UserError(
                f"{folder / MANIFEST} is damaged, or from a later release. Upgrade, or delete and remake the shards."
            ) from None
        self.sequence = TokenSequence(folder, self.manifest.shards)
        self.check(contents=False)
        self.heldout = self.manifest.ranges["heldout"].map(folder / "heldout")
        skipped = self.manifest.ranges["skipped"].map(folder / "skipped")
        # Training reads the stretches between the skipped ranges.
        stretches = np.concatenate([[0], skipped.ravel(), [len(self.sequence)]]).reshape(-1, 2)
        self.stretches = stretches[stretches[:, 0] < stretches[:, 1]]
        self.stretch_starts = np.cumsum([0, *np.diff(self.stretches).ravel()])
        self.train_tokens = int(self.stretch_starts[-1])

    def arrays(self) -> list[tuple[Path, Column]]:
        groups = [(shard.path, shard.columns) for shard in self.manifest.shards] + [("", self.manifest.ranges)]
        return [(self.folder / path / name, column) for path, group in groups for name, column in group.items()]

    def check(self, contents: bool) -> None:
        for path, column in self.arrays():
            column.check(path, contents)

    def check_if_quick(self) -> None:
        self.check(contents=sum(column.size for _, column in self.arrays()) <= CHECKSUMMED_BYTES)

    @cached_property
    def digest(self) -> str:
        """Equal for folders that would train the same model."""
        checksums = [self.manifest.tokenizer, *(column.checksum for _, column in self.arrays())]
        return xxh3_64_hexdigest(" ".join(checksums).encode())

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        self.require_tokenizer(tokenizer)
        return tokenizer

    def require_tokenizer(self, tokenizer: Tokenizer) -> None:
        if tokenizer.digest != self.manifest.tokenizer:
            raise UserError(
                f"The shards in {self.folder} were made with another tokenizer, so their ids mean other text. "
                "Use the tokenizer that made them, or shard the text again."
            )

    def read_training(self, start: int, count: int) -> NDArray:
        """`count` ids of the training text, which wraps round at its end."""
        parts = []
        while count:
            start %= self.train_tokens
            index = int(self.stretch_starts.searchsorted(start, side="right")) - 1
            first, stop = self.stretches[index].tolist()
            first += start - int(self.stretch_starts[index])
            parts.append(self.sequence.read(first, min(stop, first + count)))
            start, count = start + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)

    def text_ids(self, start: int, stop: int) -> NDArray:
        ids = self.sequence.read(start, stop)
        return ids[:-1] if len(ids) and ids[-1] == self.manifest.end_id else ids

    def documents(self) -> Iterator[NDArray]:
        return (self.text_ids(start, stop) for start, stop in self.sequence.document_ranges())

    def heldout_documents(self) -> Iterator[NDArray]:
        return (self.text_ids(start, stop) for start, stop in self.heldout.tolist())

    def summary(self) -> dict[str, Any]:
        shards = self.manifest.shards
        return {
            "documents": sum(shard.documents for shard in shards),
            "tokens": len(self.sequence),
            "dtype": np.dtype(shards[0].columns["tokens"].dtype).name,
            "bytes": sum(shard.text_bytes for shard in shards),
            "train_tokens": self.train_tokens,
            "heldout_tokens": int(np.diff(self.heldout).sum()),
            "empty_documents": self.manifest.empty_documents,
            "copies_of_val": self.manifest.copies_of_val,
            "vocab_size": self.manifest.vocab_size,
            "shards": len(shards),
        }

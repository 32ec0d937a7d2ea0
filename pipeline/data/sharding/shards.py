"""A folder of shards, opened for reading.

The shards laid end to end hold every document in input order, each followed by the end-of-text id.
Lists of ranges in that sequence say what is held out and what training passes over.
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

from pipeline.data.corpus import VAL, Seen
from pipeline.data.sharding.columns import Column
from pipeline.data.sharding.labels import in_order
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.errors import UserError

MANIFEST = "manifest.json"
# Each mapped array holds a file descriptor, and a Mac allows 256.
MOST_OPEN_ARRAYS = 128
# Larger folders have their sizes checked before the first step, and their checksums beside the steps.
CHECKSUMMED_BYTES = 1 << 30
FINGERPRINT_TOKENS = 64
# What shards of examples have besides.
KIND_COLUMNS = {"pairs": "source_lengths", "labels": "labels"}


@dataclass(frozen=True)
class Shard:
    path: str  # within the folder, or absolute for a shard of another folder
    source: int
    text_bytes: int
    columns: dict[str, Column]
    labels: tuple[str, ...] = ()  # what the numbers in its column of labels stand for

    @property
    def tokens(self) -> int:
        return self.columns["tokens"].shape[0]

    @property
    def documents(self) -> int:
        return self.columns["offsets"].shape[0] - 1

    def check(self, folder: Path, contents: bool) -> None:
        for name, column in self.columns.items():
            column.check(folder / self.path / name, contents)


class Manifest(BaseModel):
    format_version: Literal[1] = 1
    tokenizer: str
    vocab_size: int
    end_id: int
    shards: list[Shard]
    ranges: dict[str, Column]
    heldout_bytes: dict[int, int]  # by source
    heldout_digest: str
    account: dict[str, Any]
    inputs: list[Seen]
    linked: list[tuple[int, str, str]]  # other shard folders: the source, the path and the digest


@lru_cache(4)
def parse_manifest(data: bytes, folder: Path) -> Manifest:
    """A start opens the same folder several times, and it may list a million inputs."""
    try:
        return Manifest.model_validate_json(data)
    except ValidationError:
        raise UserError(
            f"{folder / MANIFEST} is damaged, or from a later release. Upgrade, or delete and remake the shards."
        ) from None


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
        shard.columns[name].check(self.folder / shard.path / name, contents=False)
        return shard.columns[name].map(self.folder / shard.path / name)

    def read(self, start: int, stop: int) -> NDArray:
        parts = []
        index = int(self.starts.searchsorted(start, side="right")) - 1
        while start < stop:
            base = int(self.starts[index])
            parts.append(self.column(index, "tokens")[start - base : stop - base])
            start, index = start + len(parts[-1]), index + 1
        return np.concatenate(parts) if parts else np.zeros(0, np.uint32)

    def sources(self) -> dict[int, range]:
        """Each source's shards. They stand together, and the validation text's come last."""
        ranges: dict[int, range] = {}
        for index, shard in enumerate(self.shards):
            ranges[shard.source] = range(ranges[shard.source].start if shard.source in ranges else index, index + 1)
        return ranges

    def document_ranges(self, shards: range) -> Iterator[tuple[int, int]]:
        """Where each document stands, its end-of-text id included. A long one runs over several shards."""
        start = int(self.starts[shards.start])
        for index in shards:
            for offset in self.column(index, "offsets")[1:]:
                stop = int(self.starts[index] + offset)
                yield start, stop
                start = stop

    def within(self, ranges: NDArray, shards: range) -> NDArray:
        """The parts of these ranges that lie in these shards."""
        clipped = ranges.clip(self.starts[shards.start], self.starts[shards.stop])
        return clipped[clipped[:, 0] < clipped[:, 1]]


class TrainingText:
    """One source's stretches between the skipped ranges, as one array that wraps round at its end."""

    def __init__(self, sequence: TokenSequence, shards: range, skipped: NDArray) -> None:
        self.sequence = sequence
        between = np.concatenate([[0], skipped.ravel(), [len(sequence)]]).reshape(-1, 2)
        self.stretches = sequence.within(between, shards)
        self.stretch_starts = np.cumsum([0, *np.diff(self.stretches).ravel()])
        self.tokens = int(self.stretch_starts[-1])

    def read(self, start: int, count: int) -> NDArray:
        parts = []
        while count:
            start %= self.tokens
            index = int(self.stretch_starts.searchsorted(start, side="right")) - 1
            first, stop = self.stretches[index].tolist()
            first += start - int(self.stretch_starts[index])
            parts.append(self.sequence.read(first, min(stop, first + count)))
            start, count = start + len(parts[-1]), count - len(parts[-1])
        return np.concatenate(parts)


class Shards:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        if not (folder / MANIFEST).is_file():
            raise UserError(f"{folder} has no {MANIFEST}: it is unfinished. Run `shard` again, without --part.")
        self.manifest = parse_manifest((folder / MANIFEST).read_bytes(), folder)
        self.sequence = TokenSequence(folder, self.manifest.shards)
        for name, column in self.manifest.ranges.items():
            column.check(folder / name, contents=False)
        self.ranges = {name: column.map(folder / name) for name, column in self.manifest.ranges.items()}
        self.sources = self.sequence.sources()
        own = [shards for source, shards in self.sources.items() if source != VAL]
        self.training = [TrainingText(self.sequence, shards, self.ranges["skipped"]) for shards in own]
        self.train_tokens = sum(text.tokens for text in self.training)
        self.heldout_tokens = int(np.diff(self.ranges["heldout"]).sum())
        # Those whose held-out text makes up the held-out loss.
        self.scored_sources = [VAL] if VAL in self.sources else list(self.sources)

    @property
    def kind(self) -> str:
        return next((kind for kind, name in KIND_COLUMNS.items() if name in self.manifest.shards[0].columns), "text")

    @property
    def labels(self) -> list[str]:
        return in_order(label for shard in self.manifest.shards for label in shard.labels)

    def columns(self) -> list[Column]:
        return [
            *(each for shard in self.manifest.shards for each in shard.columns.values()),
            *self.manifest.ranges.values(),
        ]

    def check(self, contents: bool, share: slice = slice(None)) -> None:
        for shard in self.manifest.shards[share]:
            shard.check(self.folder, contents)
        for name, column in list(self.manifest.ranges.items())[share]:
            column.check(self.folder / name, contents)

    @property
    def is_quick_to_check(self) -> bool:
        return sum(column.size for column in self.columns()) <= CHECKSUMMED_BYTES

    def check_if_quick(self) -> None:
        self.check(contents=self.is_quick_to_check)

    @cached_property
    def digest(self) -> str:
        """Equal for folders that would train the same model."""
        checksums = [self.manifest.tokenizer, *(column.checksum for column in self.columns())]
        checksums += [label for shard in self.manifest.shards for label in shard.labels]
        return xxh3_64_hexdigest(repr((checksums, self.sources)).encode())

    @cached_property
    def fingerprints(self) -> list[str]:
        """One for each training source, which is the same in any mixture, however the text is cut into shards."""
        found = []
        for shards in (shards for source, shards in self.sources.items() if source != VAL):
            start, stop = self.sequence.starts[[shards.start, shards.stop]].tolist()
            places = np.linspace(start, stop - 1, FINGERPRINT_TOKENS).astype(np.int64).tolist()
            ids = [int(self.sequence.read(place, place + 1)[0]) for place in places]
            found.append(xxh3_64_hexdigest(repr((stop - start, ids)).encode()))
        return found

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

    def text_ids(self, start: int, stop: int) -> NDArray:
        ids = self.sequence.read(start, stop)
        return ids[:-1] if len(ids) and ids[-1] == self.manifest.end_id else ids

    def documents(self) -> Iterator[NDArray]:
        dropped = set(self.ranges["dropped"][:, 0].tolist())
        ranges = self.sequence.document_ranges(range(len(self.manifest.shards)))
        return (self.text_ids(start, stop) for start, stop in ranges if start not in dropped)

    def heldout_documents(self, source: int) -> Iterator[NDArray]:
        ranges = self.sequence.within(self.ranges["heldout"], self.sources[source])
        return (self.text_ids(start, stop) for start, stop in ranges.tolist())

    def summary(self) -> dict[str, Any]:
        shards = self.manifest.shards
        return {
            "documents": sum(shard.documents for shard in shards) - len(self.ranges["dropped"]),
            "tokens": len(self.sequence) - int(np.diff(self.ranges["dropped"]).sum()),
            "dtype": np.dtype(shards[0].columns["tokens"].dtype).name,
            "train_tokens": self.train_tokens,
            "heldout_tokens": self.heldout_tokens,
            "vocab_size": self.manifest.vocab_size,
            "shards": len(shards),
            "kind": self.kind,
        } | self.manifest.account

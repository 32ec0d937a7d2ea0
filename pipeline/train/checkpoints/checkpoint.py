"""Reading checkpoints, and finding them in a run. Only reading tensors needs torch."""

import json
import math
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, TypeAdapter, ValidationError
from safetensors import safe_open
from xxhash import xxh3_64_hexdigest

from models.config import ModelConfig
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.data.tokenizing.tokenizer import Tokenizer
from pipeline.errors import UserError
from pipeline.recipe.load import RECIPE_FILE, load_recipe
from pipeline.recipe.schema import Recipe
from pipeline.system.files import size_and_checksum

if TYPE_CHECKING:
    from torch import Tensor

CHECKPOINTS = "checkpoints"
FROZEN = "frozen"
STATE_FILE = "checkpoint.json"
SLICES_FILE = "slices.json"
CHECKSUMS_FILE = "checksums.json"
# Put into a checkpoint that a resume passed over.
DAMAGE_NOTE = "damaged.txt"
# A Mac allows 256 open files.
MOST_HELD_FILES = 128

Checksums = dict[str, tuple[int, str]]  # each file's size and checksum
Slices = dict[str, list[tuple[str, int, int]]]  # for each flattened tensor: each slice's file, start and stop


class Position(BaseModel):
    """How far a run has come. With the run's origin, the step decides which text comes next."""

    step: int = 0
    seconds: float = 0.0
    rate: float = 0.0  # this step's share of the peak
    skips: int = 0  # in a row
    finished: bool = False
    before_decay: bool = False
    val_loss: float | None = None
    val_bpb: float | None = None
    metrics_bytes: int = 0


class Origin(BaseModel):
    """Where a run branched from another."""

    step: int = 0
    rate: float = 0.0
    mixed_from: int = 0  # the step after which the present mixture began
    taken: dict[str, int] = {}  # the samples read from each source until then, by its fingerprint


class State(BaseModel):
    format_version: Literal[1] = 1
    position: Position
    origin: Origin
    counters: dict[str, Any]
    model: ModelConfig
    shapes: dict[str, tuple[int, ...]]
    ranks: int
    sources: list[str]  # their fingerprints
    source_tokens: list[int]
    shards: str  # their digest
    tokenizer: str  # its digest
    frozen: str | None = None  # under LoRA, the digest of the weights that are not trained


class Damaged(UserError):
    def __init__(self, folder: Path, problem: str) -> None:
        super().__init__(f"The checkpoint {folder} is damaged: {problem}. Restore it, or name an earlier one.")
        self.problem = problem


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def tensor_key(kind: str, name: str) -> str:
    return name if kind == "weights" else f"{name}:{kind}"


class Checksummed:
    """Every file's size is checked at once, and its checksum when it is first read."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.verified: set[str] = set()
        try:
            self.files = TypeAdapter(Checksums).validate_json((folder / CHECKSUMS_FILE).read_bytes())
        except (ValidationError, FileNotFoundError):
            raise Damaged(folder, f"{CHECKSUMS_FILE} is missing or unreadable") from None
        for name, (size, _) in self.files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise Damaged(folder, f"{name} is missing, or is not of {size:,} bytes")

    def checked(self, name: str) -> Path:
        try:
            if name not in self.verified and size_and_checksum(self.folder / name) != self.files.get(name):
                raise Damaged(self.folder, f"{name} does not match its checksum")
        except FileNotFoundError:
            raise Damaged(self.folder, f"{name} has just been deleted, as a run does with old checkpoints") from None
        self.verified.add(name)
        return self.folder / name

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Reads this rank's share of the files."""
        for name in sorted(self.files, key=lambda name: -self.files[name][0])[rank::ranks]:
            self.checked(name)

    def open(self, name: str) -> Any:
        return safe_open(self.checked(name), "pt", backend="pread")

    @property
    def digest(self) -> str:
        """Tells one checkpoint's weights from another's."""
        return xxh3_64_hexdigest(repr([self.files[name] for name in self.files if "weights" in name]).encode())


class FrozenWeights(Checksummed):
    """Whole tensors, kept once in a run for all of its checkpoints."""

    @cached_property
    def homes(self) -> dict[str, Any]:
        return {key: file for file in map(self.open, self.files) for key in file.offset_keys()}

    def weight(self, name: str) -> "Tensor":
        return self.homes[name].get_tensor(name)


class Checkpoint(Checksummed):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.held: dict[str, Any] = {}
        try:
            self.state = State.model_validate_json(self.checked(STATE_FILE).read_bytes())
        except ValidationError:
            raise UserError(f"The checkpoint {folder} is from a later release of fromzero. Upgrade.") from None
        self.position = self.state.position

    @property
    def run(self) -> Path:
        return self.folder.absolute().parents[1]

    @cached_property
    def frozen(self) -> FrozenWeights:
        folder = self.run / FROZEN
        if not folder.is_dir() or (frozen := FrozenWeights(folder)).digest != self.state.frozen:
            raise UserError(
                f"{self.folder} holds only what LoRA trained, and {folder} does not hold the weights that it adapts. "
                f"Copy the run's `{FROZEN}` folder there."
            )
        return frozen

    @cached_property
    def recipe(self) -> Recipe:
        return load_recipe([str(self.checked(RECIPE_FILE))])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        for name in self.files:
            if name.startswith("tokenizer"):
                self.checked(name)
        return load_tokenizer(self.folder)

    @cached_property
    def slices(self) -> Slices:
        return json.loads(self.checked(SLICES_FILE).read_bytes())

    def read_into(self, values: "Tensor", kind: str, name: str, start: int) -> None:
        """Fills `values` from a flattened tensor's element `start` on, however the ranks that saved it divided it."""
        key, stop = tensor_key(kind, name), start + len(values)
        for file_name, first, last in self.slices[key]:
            if (low := max(first, start)) < (high := min(last, stop)):
                file = self.held.get(file_name) or self.open(file_name)
                values[low - start : high - start] = file.get_tensor(key)[low - first : high - first]

    def weight(self, name: str) -> "Tensor":
        import torch

        # Once open, they can be read even if the run moves on and deletes them.
        names = [name for name in self.files if name.startswith("weights")][:MOST_HELD_FILES]
        self.held = self.held or {name: self.open(name) for name in names}
        values = torch.empty(math.prod(self.state.shapes[name]))
        self.read_into(values, "weights", name, 0)
        return values.view(self.state.shapes[name])


def checkpoint_folders(run: Path) -> list[Path]:
    """Oldest first. A folder gets such a name only once it is whole."""
    folders = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    usable = (folder for folder in folders if not (folder / DAMAGE_NOTE).exists())
    return sorted(usable, key=lambda path: int(path.name.removeprefix("step-")))


def newest_first(run: Path) -> Iterator[Checkpoint]:
    """Less those that are plainly damaged."""
    for folder in reversed(checkpoint_folders(run)):
        with suppress(Damaged):
            yield Checkpoint(folder)


def newest(run: Path) -> Checkpoint | None:
    """A run whose checkpoints are all damaged is not taken for a new one."""
    found = next(newest_first(run), None)
    return found or next(map(Checkpoint, reversed(checkpoint_folders(run))), None)


def best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.position.val_loss is not None]
    return min(scored, key=lambda checkpoint: checkpoint.position.val_loss or 0.0, default=None)


def result_of(run: Path) -> Checkpoint:
    """A finished run stands for its checkpoint with the best held-out loss, and any other for its newest."""
    if not (folders := checkpoint_folders(run)):
        raise UserError(f"{run} has no checkpoint yet. Train it first, with `fromzero run`.")
    last = Checkpoint(folders[-1])
    return (last.position.finished and best(list(newest_first(run)))) or last

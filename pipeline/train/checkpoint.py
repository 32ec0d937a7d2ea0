"""Reading checkpoints, and finding them in a run. Only reading tensors needs torch."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal

from pydantic import BaseModel, ValidationError
from safetensors import SafetensorError, safe_open
from xxhash import xxh3_64_hexdigest

from models.config import ModelConfig
from pipeline.data.tokenizer import Tokenizer
from pipeline.data.tokenizer_sources import load_tokenizer
from pipeline.errors import UserError
from pipeline.files import read_json
from pipeline.recipe.load import RECIPE_FILE, load_recipe
from pipeline.recipe.schema import Recipe

if TYPE_CHECKING:
    from torch import Tensor

CHECKPOINTS = "checkpoints"
STATE_FILE = "checkpoint.json"


class Position(BaseModel):
    """How far a run has come. The step alone decides which text comes next."""

    step: int = 0
    seconds: float = 0.0
    finished: bool = False
    before_decay: bool = False
    val_loss: float | None = None
    val_bpb: float | None = None
    metrics_bytes: int = 0


class State(BaseModel):
    format_version: Literal[1] = 1
    position: Position
    counters: dict[str, Any]
    model: ModelConfig
    shapes: dict[str, tuple[int, ...]]
    ranks: int
    shards: str  # their digest
    tokenizer: str  # its digest


def folder_name(step: int) -> str:
    return f"step-{step:06d}"


def rank_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.safetensors"


def index_file(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank:05d}.json"


def tensor_key(kind: str, name: str) -> str:
    return name if kind == "weights" else f"{name}:{kind}"


def checksum(tensor: "Tensor") -> str:
    return xxh3_64_hexdigest(tensor.numpy().data)


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.state = State.model_validate_json((folder / STATE_FILE).read_bytes())
        except (ValidationError, FileNotFoundError):
            raise self.damaged(f"{STATE_FILE} cannot be read, or is from a later release") from None
        self.position = self.state.position

    def damaged(self, problem: str) -> UserError:
        return UserError(
            f"The checkpoint {self.folder} is damaged: {problem}. Restore it, or move it away to use an earlier one."
        )

    @cached_property
    def recipe(self) -> Recipe:
        return load_recipe([str(self.folder / RECIPE_FILE)])

    @cached_property
    def tokenizer(self) -> Tokenizer:
        tokenizer = load_tokenizer(self.folder)
        if tokenizer.digest != self.state.tokenizer:
            raise self.damaged("its tokenizer is not the one that it was trained with")
        return tokenizer

    @cached_property
    def slices(self) -> dict[str, list[tuple[int, int, int, str]]]:
        """For each tensor: the rank, start, stop and checksum of each slice."""
        slices: dict[str, list[tuple[int, int, int, str]]] = {}
        for rank in range(self.state.ranks):
            if not index_file(self.folder, rank).is_file():
                raise self.damaged(f"{index_file(self.folder, rank).name} is missing")
            for key, entry in read_json(index_file(self.folder, rank)).items():
                slices.setdefault(key, []).append((rank, entry["start"], entry["stop"], entry["checksum"]))
        return slices

    def read(self, kind: str, name: str, start: int, stop: int) -> "Tensor":
        """Elements `start` to `stop` of a flattened tensor, however the ranks that saved it had divided it."""
        import torch

        key = tensor_key(kind, name)
        parts = []
        for rank, first, last, expected in self.slices.get(key, []):
            if first < stop and start < last:
                path = rank_file(self.folder, rank)
                try:
                    with safe_open(path, "pt") as file:
                        values = file.get_tensor(key)
                except (SafetensorError, FileNotFoundError) as error:
                    raise self.damaged(f"{path.name} cannot be read ({error})") from None
                if checksum(values) != expected:
                    raise self.damaged(f"{key} in {path.name} does not match its checksum")
                parts.append(values[max(start - first, 0) : stop - first])
        if sum(map(len, parts)) != stop - start:
            raise self.damaged(f"part of {key} is missing")
        return torch.cat(parts)

    def weight(self, name: str) -> "Tensor":
        shape = self.state.shapes[name]
        return self.read("weights", name, 0, math.prod(shape)).view(shape)


def checkpoint_folders(run: Path) -> list[Path]:
    """Oldest first. A folder has such a name only once it is whole."""
    folders = [path for path in (run / CHECKPOINTS).glob("step-*") if re.fullmatch(r"step-\d+", path.name)]
    return sorted(folders, key=lambda path: int(path.name.removeprefix("step-")))


def newest(run: Path) -> Checkpoint | None:
    folders = checkpoint_folders(run)
    return Checkpoint(folders[-1]) if folders else None


def best(checkpoints: list[Checkpoint]) -> Checkpoint | None:
    scored = [checkpoint for checkpoint in checkpoints if checkpoint.position.val_loss is not None]
    return min(reversed(scored), key=lambda checkpoint: checkpoint.position.val_loss or 0.0, default=None)


def result_of(run: Path) -> Checkpoint:
    """A finished run stands for its checkpoint with the best held-out loss, and any other for its newest."""
    last = newest(run)
    if last is None:
        raise UserError(f"{run} has no checkpoint yet. Train it first, with `fromzero run`.")
    return (last.position.finished and best(list(map(Checkpoint, checkpoint_folders(run))))) or last

"""Writing checkpoints, deciding when, and clearing old ones away."""

import math
import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import save_file

from pipeline.data.shards import Shards
from pipeline.errors import Failure
from pipeline.files import flush, replacing, write_json, write_text
from pipeline.recipe.load import RECIPE_FILE
from pipeline.recipe.schema import Recipe
from pipeline.train import checkpoint
from pipeline.train.checkpoint import Checkpoint, Position, State
from pipeline.train.engine import Engine

# Neither matches a checkpoint's name, so a kill while writing or deleting leaves nothing that would be chosen.
WRITING = ".writing"
DELETING = ".deleting"


class Saver:
    def __init__(self, recipe: Recipe, shards: Shards, engine: Engine, start: Position, fresh_tokens: int) -> None:
        self.recipe, self.shards, self.engine, self.world = recipe, shards, engine, engine.world
        self.fresh_tokens = fresh_tokens
        self.run = Path(recipe.out)
        self.folder = self.run / checkpoint.CHECKPOINTS
        self.saved_at = start.seconds
        best = checkpoint.best(self.existing())
        self.best_loss = best.position.val_loss if best and best.position.val_loss is not None else math.inf

    def existing(self) -> list[Checkpoint]:
        return [Checkpoint(folder) for folder in checkpoint.checkpoint_folders(self.run)]

    def is_due(self, position: Position) -> bool:
        settings = self.recipe.checkpoint
        # Once the text repeats, the held-out loss may turn, so each new best is worth keeping.
        may_overfit = position.step * self.recipe.train.batch_tokens > self.fresh_tokens
        return (
            position.finished
            or position.before_decay
            or any(every and position.step % every == 0 for every in (settings.every_steps, settings.keep_every))
            or position.seconds - self.saved_at >= 60 * (settings.every_minutes or math.inf)
            or (may_overfit and position.val_loss is not None and position.val_loss < self.best_loss)
        )

    def save(self, position: Position) -> None:
        """Every rank calls this, and writes its own slices."""
        staging = self.folder / WRITING
        if self.world.leads:
            for leftover in (staging, self.folder / DELETING):
                shutil.rmtree(leftover, ignore_errors=True)
            staging.mkdir(parents=True)
        broken = sum(not view.isfinite().all() for kind, _, view in self.engine.optimizer.held() if kind == "weights")
        if self.world.sum(broken)[0]:  # The other ranks also wait here for the folder.
            raise Failure(
                f"The weights are not finite at step {position.step}, so they were not saved. Lower train.lr."
            )
        self.write_slices(staging)
        self.world.sum(0)
        if self.world.leads:
            self.write_description(staging, position)
            staging.rename(self.folder / checkpoint.folder_name(position.step))
            flush(self.folder)
            self.delete_old()
        self.saved_at = position.seconds
        if position.val_loss is not None:
            self.best_loss = min(self.best_loss, position.val_loss)

    def write_slices(self, folder: Path) -> None:
        tensors, index = {}, {}
        for kind, part, view in self.engine.optimizer.held():
            key = checkpoint.tensor_key(kind, part.name)
            tensors[key] = view.to("cpu", copy=True)
            index[key] = {
                "start": part.start,
                "stop": part.stop,
                "checksum": checkpoint.checksum(tensors[key]),
            }
        with replacing(checkpoint.rank_file(folder, self.world.rank)) as partial:
            try:
                save_file(tensors, partial)
            except SafetensorError as error:
                raise Failure(f"The checkpoint could not be written in {self.folder} ({error}).") from None
        write_json(checkpoint.index_file(folder, self.world.rank), index)

    def write_description(self, folder: Path, position: Position) -> None:
        state = State(
            position=position,
            counters=self.engine.counters(),
            model=self.engine.model.config,
            shapes=self.engine.shapes,
            ranks=self.world.size,
            shards=self.shards.digest,
            tokenizer=self.shards.manifest.tokenizer,
        )
        self.shards.tokenizer.save(folder)
        write_text(folder / RECIPE_FILE, self.recipe.to_yaml())
        write_text(folder / checkpoint.STATE_FILE, state.model_dump_json())

    def delete_old(self) -> None:
        settings = self.recipe.checkpoint
        checkpoints = self.existing()
        best = checkpoint.best(checkpoints)
        for old in checkpoints[: -settings.keep]:
            is_milestone = settings.keep_every and old.position.step % settings.keep_every == 0
            if not (old is best or is_milestone or old.position.before_decay):
                shutil.rmtree(old.folder.rename(self.folder / DELETING))

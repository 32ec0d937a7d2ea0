"""Writes checkpoints beside the training steps, decides when, and clears old ones away."""

import json
import math
import shutil
import time
from collections import defaultdict
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from torch import Tensor

from pipeline.data.sharding.shards import Shards
from pipeline.errors import Diverged
from pipeline.recipe.load import RECIPE_FILE
from pipeline.run.prepare import Plan
from pipeline.system.files import flush, size_and_checksum, write_json, write_text
from pipeline.system.tensor_files import by_file, save_tensors
from pipeline.train.checkpoints import checkpoint
from pipeline.train.checkpoints.checkpoint import Checksums, Position, Slices, State
from pipeline.train.description import METRICS_FILE
from pipeline.train.engine import Engine
from pipeline.train.partition import Part
from pipeline.train.ranks.team import Team
from pipeline.train.ranks.watchdog import beat

# What is being written or deleted has this name, so that a kill leaves nothing that a resume would choose.
UNFINISHED = ".unfinished"


class Saver:
    """Every rank has one, and writes its own slices. Its thread makes no collective call."""

    def __init__(self, plan: Plan, shards: Shards, engine: Engine, team: Team) -> None:
        self.plan, self.recipe, self.shards, self.engine, self.team = plan, plan.recipe, shards, engine, team
        self.run = Path(plan.recipe.out)
        self.folder = self.run / checkpoint.CHECKPOINTS
        self.saved_at = plan.start.seconds
        self.frozen = (
            checkpoint.FrozenWeights(self.run / checkpoint.FROZEN).digest if plan.recipe.lora.enabled else None
        )
        self.best_loss, self.staging_name = team.from_leader("saver", self.survey)
        self.write_seconds = 0.0
        self.copies: list[tuple[str, Part, Tensor]] = []
        self.thread = ThreadPoolExecutor(1)
        self.pending: Future[None] = self.thread.submit(self.make_room)

    def survey(self) -> tuple[float, str]:
        """The best held-out loss so far, and a name that no rank of an earlier job can still be writing to."""
        for leftover in self.folder.glob(f"{UNFINISHED}*"):
            shutil.rmtree(leftover, ignore_errors=True)
        best = checkpoint.best(list(checkpoint.newest_first(self.run)))
        return (best.position.val_loss or 0.0) if best else math.inf, f"{UNFINISHED}-{uuid4().hex}"

    def make_room(self) -> None:
        """Ahead of need: touching new memory takes longer than the copy."""
        self.copies = [(kind, part, torch.zeros(part.size)) for kind, part, _ in self.engine.optimizer.held()]

    def is_due(self, position: Position) -> bool:
        settings = self.recipe.checkpoint
        # Once the text repeats, the held-out loss may turn, so each new best is worth keeping.
        may_overfit = position.step * self.recipe.train.batch_tokens > self.plan.supply.repeating(1)
        # Checkpoints of a run that may be diverging must not push the good ones out.
        return position.before_decay or (
            not position.skips
            and (
                any(every and position.step % every == 0 for every in (settings.every_steps, settings.keep_every))
                or position.seconds - self.saved_at >= 60 * (settings.every_minutes or math.inf)
                or (may_overfit and position.val_loss is not None and position.val_loss < self.best_loss)
            )
        )

    def save(self, position: Position) -> None:
        """Returns once this rank's share is copied."""
        self.wait()
        for (_, _, copy), (_, _, view) in zip(self.copies, self.engine.optimizer.held(), strict=True):
            copy.copy_(view)
        state = State(
            position=position,
            origin=self.plan.origin,
            counters=self.engine.counters(),
            model=self.engine.model.config,
            shapes=self.engine.shapes,
            ranks=self.team.world.size,
            sources=self.shards.fingerprints,
            source_tokens=self.plan.supply.sources,
            shards=self.shards.digest,
            tokenizer=self.shards.manifest.tokenizer,
            frozen=self.frozen,
        )
        self.pending = self.thread.submit(self.write, state)
        self.saved_at = position.seconds
        if position.val_loss is not None:
            self.best_loss = min(self.best_loss, position.val_loss)

    def check(self) -> None:
        """A failed save stops the run."""
        if self.pending.done():
            self.pending.result()

    def wait(self) -> None:
        self.pending.result()

    def close(self) -> None:
        """After a failure, gives up a save that is waiting for the other ranks."""
        self.team.is_over = not self.pending.done()
        self.thread.shutdown(wait=False)

    def write(self, state: State) -> None:
        started, step = time.monotonic(), state.position.step
        if not all(math.isfinite(copy.sum()) for _, _, copy in self.copies):
            raise Diverged(f"The weights are not finite at step {step:,}, so they were not saved. Lower train.lr.")
        # A new name each time: on NFS, another node may still take the last one for the folder that it became.
        self.staging = self.folder / f"{self.staging_name}-{step}"
        try:
            self.staging.mkdir(parents=True, exist_ok=True)
            self.team.decide(f"save/{step}", self.write_slices(), partial(self.commit, state))
        except OSError:
            for own in self.staging.glob(f"*-{self.team.world.rank:05d}-*"):  # The disk may be full.
                own.unlink()
            raise
        self.write_seconds = time.monotonic() - started

    def write_slices(self) -> tuple[Checksums, Slices]:
        """Weights go apart from the optimizer's state, so that an export reads only them."""
        files: Checksums = {}
        slices: Slices = {}
        for label in ("weights", "state"):
            copies = [each for each in self.copies if (each[0] == "weights") == (label == "weights")]
            for number, group in enumerate(by_file(copies, lambda each: each[2].nbytes)):
                name = f"{label}-{self.team.world.rank:05d}-{number}.safetensors"
                keyed = {checkpoint.tensor_key(kind, part.name): (part, copy) for kind, part, copy in group}
                save_tensors(self.staging / name, {key: copy for key, (_, copy) in keyed.items()})
                files[name] = size_and_checksum(self.staging / name)
                slices |= {key: [(name, part.start, part.stop)] for key, (part, _) in keyed.items()}
                beat()
        return files, slices

    def commit(self, state: State, written: list[Any]) -> None:
        """The leader describes the checkpoint, and gives it its name."""
        files: Checksums = {}
        slices: Slices = defaultdict(list)
        for rank_files, rank_slices in written:
            files |= rank_files
            for key, entries in rank_slices.items():
                slices[key] += entries
        self.shards.tokenizer.save(self.staging)
        write_text(self.staging / RECIPE_FILE, self.recipe.to_yaml())
        write_text(self.staging / checkpoint.SLICES_FILE, json.dumps(slices))
        write_text(self.staging / checkpoint.STATE_FILE, state.model_dump_json())
        files |= {path.name: size_and_checksum(path) for path in self.staging.iterdir() if path.name not in files}
        write_json(self.staging / checkpoint.CHECKSUMS_FILE, dict(sorted(files.items())))
        flush(self.run / METRICS_FILE)
        final = self.folder / checkpoint.folder_name(state.position.step)
        if final.exists():  # one that was passed over
            final.rename(final.with_suffix(f".damaged-{uuid4().hex[:6]}"))
        self.staging.rename(final)
        flush(self.folder)
        self.delete_old()

    def delete_old(self) -> None:
        settings = self.recipe.checkpoint
        checkpoints = list(checkpoint.newest_first(self.run))
        best = checkpoint.best(checkpoints)
        for old in checkpoints[settings.keep :]:
            is_milestone = settings.keep_every and old.position.step % settings.keep_every == 0
            if not (old is best or is_milestone or old.position.before_decay):
                # NFS keeps a file that someone is reading, and the next start clears it away.
                shutil.rmtree(old.folder.rename(self.folder / f"{UNFINISHED}-{uuid4().hex}"), ignore_errors=True)

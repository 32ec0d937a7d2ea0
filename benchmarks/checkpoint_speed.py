"""The pause for a save beside DeepSpeed's own; a resume at a far step; the first batch of a trillion tokens."""

import os
import shutil
import sys
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from timeit import timeit

from xxhash import xxh3_64_hexdigest

from benchmarks.common import FROMZERO, make_shards, timed
from pipeline.data.sharding.columns import Column, chunk_path
from pipeline.data.sharding.encoding import MOST_SHARD_TOKENS
from pipeline.data.sharding.shards import MANIFEST, Shards
from pipeline.system.files import size_and_checksum, write_json
from pipeline.train.checkpoints import checkpoint

ROUNDS = 3
TINY = ["model.layers=2", "model.width=64", "model.context=64", "train.batch_tokens=512", "train.compile=false"]
LARGE = ["model.family=llama", "model.layers=14", "model.width=768", "model.context=64", "train.batch_tokens=64"]


def time_saves(shards: str, out: str) -> None:
    """One engine saves both ways, in turn."""
    from pipeline.run.command import recipe_of
    from pipeline.run.prepare import plan_run
    from pipeline.train import job
    from pipeline.train.checkpoints.saving import Saver
    from pipeline.train.ranks.team import Team
    from pipeline.train.ranks.world import World

    Path(out).mkdir()
    Path(out, "metrics.jsonl").touch()
    plan = plan_run(recipe_of([*LARGE, f"data.train={shards}", f"out={out}", "train.steps=9", "train.compile=false"]))
    world = World.from_environment()
    team = Team(world, 60)
    world.join(team.store)
    engine = job.start_engine(plan, Shards(plan.shards), world)
    saver = Saver(plan, Shards(plan.shards), engine, team)
    # DeepSpeed saves the optimizer's `state_dict`. Ours is given the moments, and nothing else, for the purpose.
    rules = [group["rule"] for group in engine.optimizer.param_groups]
    moments = {index: {name: rule.tensors[name] for name in rule.state_names} for index, rule in enumerate(rules)}
    engine.optimizer.state_dict = lambda: {"state": moments, "param_groups": []}
    ours, theirs = [], []
    for step in range(1, ROUNDS + 1):
        saver.wait()
        theirs.append(timeit(partial(engine.engine.save_checkpoint, f"{out}/deepspeed", str(step)), number=1))
        os.sync()
        ours.append(timeit(partial(saver.save, checkpoint.Position(step=step)), number=1))
    saver.wait()
    sizes = [sum(f.stat().st_size for f in Path(out).glob(each)) for each in ("checkpoints/*1/*", "deepspeed/1/*")]
    print(f"{engine.model.parameter_count() / 1e6:.0f}M parameters, ZeRO {engine.stage}")
    print(f"fromzero  pause {median(ours):.3f} s, {sizes[0] / 1e6:.0f} MB, flushed in {saver.write_seconds:.1f} s")
    print(f"DeepSpeed pause {median(theirs):.3f} s, {sizes[1] / 1e6:.0f} MB\nratio {median(ours) / median(theirs):.3f}")


def time_resumes(shards: Path, folder: Path) -> None:
    """A run at step 10, and a copy that is rewritten to stand at step 1,000,000, each take one more step."""
    recipe = [*TINY, f"data.train={shards}", "train.steps=4e6"]
    timed(*FROMZERO, "train", *recipe, f"out={folder / '10'}", "train.stop_at=10")
    far = shutil.copytree(folder / "10", folder / "1000000")
    (far / "metrics.jsonl").write_bytes((far / "metrics.jsonl").read_bytes() * 100_000)
    saved = checkpoint.newest(far)
    saved.position.step, saved.position.metrics_bytes = 1_000_000, (far / "metrics.jsonl").stat().st_size
    (saved.folder / checkpoint.STATE_FILE).write_text(saved.state.model_dump_json())
    write_json(saved.folder / checkpoint.CHECKSUMS_FILE, {n: size_and_checksum(saved.folder / n) for n in saved.files})
    saved.folder.rename(saved.folder.with_name(checkpoint.folder_name(1_000_000)))
    os.sync()
    seconds = {10: [], 1_000_000: []}
    for number in range(1, 2 * ROUNDS):
        for step, times in seconds.items():
            command = "train", *recipe, f"out={folder / str(step)}", f"train.stop_at={step + number}"
            times.append(timed(*FROMZERO, *command).seconds)
    near, far_seconds = map(median, seconds.values())
    print(f"resume at step 10: {near:.2f} s, at step 1,000,000: {far_seconds:.2f} s, ratio {far_seconds / near:.2f}")


def time_first_batch(shards: Path, folder: Path) -> None:
    """Real shards, followed by sparse ones up to a trillion tokens."""
    huge = shutil.copytree(shards, folder / "huge")
    manifest = Shards(huge).manifest.model_copy(deep=True)
    model, of_zeros = manifest.shards[0], xxh3_64_hexdigest(bytes(2 * MOST_SHARD_TOKENS))
    for number in range(10**12 // MOST_SHARD_TOKENS + 1):
        columns = model.columns | {"tokens": Column("<u2", [MOST_SHARD_TOKENS], of_zeros)}
        manifest.shards.append(replace(model, path=f"sparse-{number}", columns=columns))
        for name, column in columns.items():
            chunk = chunk_path(huge / f"sparse-{number}" / name, len(column.shape))
            chunk.parent.mkdir(parents=True)
            chunk.write_bytes(
                b"" if name == "tokens" else chunk_path(shards / model.path / name, len(column.shape)).read_bytes()
            )
            os.truncate(chunk, column.size)
    (huge / MANIFEST).write_text(manifest.model_dump_json())
    for name in (shards, huge):
        out = folder / f"on-{name.name}"
        command = [*FROMZERO, "train", *TINY, f"data.train={name}", f"out={out}", "train.epochs=1", "train.stop_at=1"]
        started = time.time()
        timing = timed(*command)
        first_step = (out / "metrics.jsonl").stat().st_mtime - started
        tokens = Shards(name).train_tokens
        print(
            f"{tokens:.1e} tokens: the first step is done after {first_step:.1f} s, in {timing.peak_bytes / 1e6:.0f} MB"
        )


def main() -> None:
    with TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shards = make_shards(folder, 2048)
        print(timed(sys.executable, "-m", "benchmarks.checkpoint_speed", shards, folder / "large").stdout, end="")
        time_resumes(shards, folder)
        time_first_batch(shards, folder)


if __name__ == "__main__":
    time_saves(*sys.argv[1:]) if sys.argv[1:] else main()

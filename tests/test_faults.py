"""Bad gradients, failing ranks, and too little memory or disk."""

import math
import re
import resource
import shutil
import subprocess

import pytest
from jobs import (
    FAULTY,
    FORKED,
    FROMZERO,
    TORCHRUN,
    finished,
    needs_root,
    plant,
    ranks_of,
    running,
    steps_logged,
    train_all,
)
from support import (
    TINY,
    assert_same_run,
    documents,
    fromzero,
    largest_difference,
    metrics,
    settings,
    snapshot,
    weights,
    write_jsonl,
)

from pipeline.data.sharding.shards import Shards
from pipeline.train.checkpoints.checkpoint import newest
from pipeline.train.spikes import UsualNorm

LAYOUTS = [(1, "fp32"), (1, "bf16"), (2, "fp32"), (3, "bf16")]


@pytest.fixture
def recipe(shards_folder, tmp_path):
    return settings(TINY, {"data.train": shards_folder, "out": tmp_path / "run", "train.steps": 30})


def test_a_bad_gradient_on_one_rank_skips_the_step_on_all(recipe, tmp_path):
    jobs = []
    for zero, precision in LAYOUTS:
        for kind in ("nan", "spike"):
            plant(tmp_path / f"{kind}{zero}{precision}", (kind, 1, [24, 25]))
            layout = f"train.zero={zero}", f"train.precision={precision}", f"out={tmp_path}/{kind}{zero}{precision}"
            # What is usual must outlast a resume.
            jobs += [[*recipe, *layout, "train.stop_at=23"], [*recipe, *layout]]
    printed = train_all(jobs, ranks=2)
    assert printed.count("step 24 was skipped: its gradient was a spike") == len(LAYOUTS)
    for zero, precision in LAYOUTS:
        runs = [tmp_path / f"{kind}{zero}{precision}" for kind in ("nan", "spike")]
        assert [[line["step"] for line in metrics(run) if line.get("skipped")] for run in runs] == [[24, 25]] * 2
        assert largest_difference(*map(weights, runs)) == 0
        assert newest(runs[1]).state.counters["updates"] == 28


def test_a_lasting_rise_becomes_usual():
    usual = UsualNorm()
    verdicts = [usual.is_spike(norm, 10) for norm in [1.0] * 30 + [9.0, 1.0] + [20.0] * 10]
    assert not any(verdicts[:32]) and verdicts[32] and not verdicts[-1]
    assert not usual.is_spike(1e9, factor=0)


def test_skips_that_go_on_stop_the_run_and_spare_its_checkpoints(recipe, tmp_path):
    run = tmp_path / "run"
    plant(run, ("spike", 1, list(range(25, 99))))
    options = "train.steps=99", "checkpoint.every_steps=1", "checkpoint.keep=1"
    with ranks_of(2, *FORKED, "train", *recipe, *options) as ranks:
        assert [rank.finish() for rank in ranks] == [1, 1]
        assert ranks[0].printed.splitlines()[-1].startswith("Error: 16 steps in a row were skipped")
    assert (newest(run).position.step, steps_logged(run)) == (24, 40)
    newest(run).verify()


@pytest.mark.parametrize(
    ("kind", "rank", "exit_code", "message"),
    [
        ("crash", 1, 1, r"Rank 1 on \S+ failed: ValueError: a bug on one rank"),
        pytest.param("hang", 1, 69, r"waiting for rank 1 on \S+, which is hung", marks=pytest.mark.slow),
        ("die", 1, 69, "nothing is heard from rank 1"),
        pytest.param("freeze", 1, 69, "nothing is heard from rank 1", marks=pytest.mark.slow),
        pytest.param("die", 0, 69, "rank 0, on 127.0.0.1, is dead", marks=pytest.mark.slow),
    ],
)
def test_a_failing_rank_ends_the_job_and_is_named(recipe, tmp_path, kind, rank, exit_code, message):
    plant(tmp_path / "run", (kind, rank, [5]))
    with ranks_of(2, *FORKED, "train", *recipe, "train.hang_minutes=0.25") as ranks:
        other = ranks[1 - rank]
        other.reach(lambda: steps_logged(tmp_path / "run") >= 3)
        assert other.finish(seconds=15 + 15) == exit_code, other.printed
        assert re.search(message, other.printed.splitlines()[-1]), other.printed


def test_a_launchers_signal_does_not_turn_a_failure_into_a_stop(recipe, tmp_path):
    plant(tmp_path / "run", ("crash", 1, [2]), ("signal in farewell", 1, [2]))
    with ranks_of(2, *FORKED, "train", *recipe) as ranks:
        assert [rank.finish() for rank in ranks] == [1, 1], ranks[1].printed


def test_a_run_that_ends_while_its_store_is_slow_succeeds(recipe, tmp_path):
    """A thread that is in torch's code when Python shuts down aborts the process."""
    plant(tmp_path / "run", ("slow store", 0, [2]))
    with ranks_of(2, *FAULTY, "train", *recipe, "train.steps=2") as ranks:
        assert [rank.finish() for rank in ranks] == [0, 0], ranks[0].printed


@pytest.mark.slow
def test_restarts_carry_on_by_themselves(recipe, tmp_path):
    options = "train.steps=200", "checkpoint.every_steps=5", "train.ranks=2", "train.hang_minutes=0.5"
    plant(tmp_path / "run", ("hang", 1, [12]))
    with running(*TORCHRUN, "--max-restarts=1", *FAULTY, "train", *recipe, *options) as job:
        assert job.finish(200) == 0 and "which is hung" in job.printed
    with running(*FROMZERO, "run", *recipe, *options, f"out={tmp_path / 'killed'}") as job:
        job.reach(lambda: steps_logged(tmp_path / "killed") > 12)
        job.process.children()[-1].kill()
        assert job.finish(200) == 0 and "was killed by SIGKILL" in job.printed
    assert_same_run(tmp_path / "run", tmp_path / "killed")


@pytest.mark.slow
def test_the_micro_batch_shrinks_until_it_fits_unless_it_was_given(recipe, tmp_path):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (1800 << 20,) * 2)

    large = "model.ffn_width=16384", "model.context=256", "train.batch_tokens=4096", "train.steps=1"
    given = fromzero("train", *recipe, *large, "train.micro_batch=16", preexec_fn=cap, exit_code=1).stderr
    assert "train.micro_batch=8; train.activation_checkpointing=true" in given and "Traceback" not in given
    printed = fromzero("run", *recipe, *large, "train.ranks=2", "train.batch_tokens=8192", preexec_fn=cap).stderr
    assert "16 sequences do not fit" in printed
    assert newest(tmp_path / "run").recipe.train.micro_batch < 16


@pytest.fixture
def small_disk(tmp_path):
    """A folder, and a way to set the room that is left on it."""
    (disk := tmp_path / "disk").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", disk]).returncode:
        pytest.skip("needs the right to mount")

    def leave(room):
        size = math.ceil((shutil.disk_usage(disk).used + room) / 4096) * 4096
        subprocess.run(["mount", "-o", f"remount,size={size}", disk], check=True)

    yield disk, leave
    subprocess.run(["umount", disk], check=True)


@needs_root
def test_a_full_disk_during_a_save_harms_nothing(recipe, small_disk, tmp_path):
    disk, leave = small_disk
    recipe = [*recipe, "checkpoint.every_steps=5", "train.steps=400", f"out={disk / 'run'}"]
    train_all([[*recipe, "train.stop_at=10"]])
    before = snapshot(disk / "run" / "checkpoints")
    leave(250_000)
    printed = finished("train", *recipe, exit_code=1)
    assert "The disk is full" in printed.splitlines()[-1] and steps_logged(disk / "run") < 30
    assert snapshot(disk / "run" / "checkpoints") == before
    leave(20 << 20)
    train_all([[*recipe, "train.stop_at=20"], [*recipe, "train.stop_at=20", f"out={tmp_path / 'unbroken'}"]])
    assert_same_run(disk / "run", tmp_path / "unbroken")


@needs_root
def test_a_full_disk_during_shard_harms_nothing(shard, tokenizer_folder, small_disk, tmp_path):
    disk, leave = small_disk
    path = write_jsonl(tmp_path / "a.jsonl", documents(500, sentences=90) * 9)
    command = "shard", path, "--tokenizer", tokenizer_folder, "--out", disk / "shards"
    leave(12 << 20)
    assert "The disk is full" in fromzero(*command, "--workers", 1, exit_code=1).stderr
    leave(50 << 20)
    assert "1 of 2 pieces were already done" in fromzero(*command).stderr
    assert Shards(disk / "shards").digest == shard(path).digest

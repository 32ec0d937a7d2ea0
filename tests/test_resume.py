"""However a run is broken off, the same command brings it to the unbroken run's result."""

import os
import random
import shutil
import time

import pytest
from jobs import FORKED, ranks_of, running, steps_logged, train_all
from support import (
    TINY,
    assert_same_run,
    flip_a_bit,
    invoke,
    largest_difference,
    metrics,
    refusal,
    settings,
    snapshot,
    weights,
)

from pipeline.data.sharding.shards import Shards
from pipeline.system import lease
from pipeline.system.files import claim
from pipeline.train.checkpoints.checkpoint import checkpoint_folders

pytestmark = pytest.mark.xdist_group("resume")


@pytest.mark.slow
def test_twenty_kills_change_nothing(shards_folder, tmp_path):
    changes = {"model.dropout": 0.1, "train.steps": 250, "train.eval_every": 7, "checkpoint.every_steps": 2}
    recipe = settings(TINY, changes, {"data.train": shards_folder, "out": tmp_path / "run"})
    run, chance, during_a_save = tmp_path / "run", random.Random(0), 0
    for kill in range(20):
        goal = steps_logged(run) + chance.randrange(1, 8)
        with ranks_of(2, *FORKED, "train", *recipe) as ranks:
            ranks[0].reach(lambda goal=goal: steps_logged(run) >= goal, pause=0.002)
            if kill % 2:
                ranks[0].reach(lambda: any(run.glob("checkpoints/.unfinished*")), pause=0.0005)
            time.sleep(chance.random() * (0.005 if kill % 2 else 0.05))
            for rank in chance.sample(ranks, 2):
                rank.process.kill()
        during_a_save += any(run.glob("checkpoints/.unfinished*"))
    train_all([recipe, [*recipe, f"out={tmp_path / 'unbroken'}"]], ranks=2)
    assert during_a_save >= 3
    assert_same_run(run, tmp_path / "unbroken")
    assert not any(run.glob("checkpoints/.*"))


@pytest.mark.slow
def test_a_run_moves_between_numbers_of_ranks_and_stages(shards_folder, tmp_path):
    recipe = settings(TINY, {"data.train": shards_folder, "out": tmp_path / "moved"})
    train_all([[*recipe, "train.zero=1", "train.stop_at=6"]], ranks=2)
    train_all([[*recipe, "train.zero=3", "train.stop_at=13"], [*recipe, f"out={tmp_path / 'unbroken'}"]])
    train_all([[*recipe, "train.zero=2"]], ranks=3)
    assert largest_difference(weights(tmp_path / "moved"), weights(tmp_path / "unbroken")) < 1e-4
    moved, unbroken = ([line["loss"] for line in metrics(tmp_path / name)] for name in ("moved", "unbroken"))
    assert moved == pytest.approx(unbroken, abs=1e-4)


DAMAGE = {
    "state-00000-0.safetensors": flip_a_bit,
    "checkpoint.json": flip_a_bit,
    "weights-00000-0.safetensors": lambda path: os.truncate(path, 1000),
    "checksums.json": lambda path: path.unlink(),
}


@pytest.fixture(scope="module")
def short_epochs(corpus, tokenizer_folder, tmp_path_factory):
    """Runs with dropout whose epochs end on a step's edge, stopped within, on and after one, and resumed."""
    folder = tmp_path_factory.mktemp("epochs")
    (folder / "a.txt").write_text(corpus.read_text()[20:2400])
    invoke("shard", folder / "a.txt", "--tokenizer", tokenizer_folder, "--out", folder / "shards")
    epoch = Shards(folder / "shards").train_tokens // 16 * 16
    changes = {"model.dropout": 0.1, "train.batch_tokens": epoch, "train.steps": 8, "checkpoint.every_steps": 2}
    recipe = settings(TINY, changes, {"data.train": folder / "shards"})
    jobs = []
    for name, batch in (("edge", epoch), ("within", 16 * (epoch // 16 * 2 // 5))):
        layer = [*recipe, f"train.batch_tokens={batch}"]
        jobs += [[*layer, f"out={folder / name}", f"train.stop_at={step}"] for step in (1, 3, 8)]
        jobs.append([*layer, f"out={folder / name}-unbroken"])
    train_all(jobs)
    return folder, recipe


@pytest.mark.parametrize("name", ["edge", "within"])
def test_a_resume_is_exact_wherever_the_epoch_stands(short_epochs, name):
    folder, _ = short_epochs
    assert_same_run(folder / name, folder / f"{name}-unbroken")
    assert [line["step"] for line in metrics(folder / name) if line.get("resumed")] == [2, 4]


def test_a_damaged_checkpoint_is_named_passed_over_and_kept(short_epochs, tmp_path):
    folder, recipe = short_epochs
    runs = {name: shutil.copytree(folder / "edge-unbroken", tmp_path / name) for name in DAMAGE}
    for name, run in runs.items():
        DAMAGE[name](checkpoint_folders(run)[-1] / name)
    before = {name: set(snapshot(checkpoint_folders(run)[-1]).values()) for name, run in runs.items()}
    printed = train_all([[*recipe, f"out={run}"] for run in runs.values()])
    for name, run in runs.items():
        assert f"{run}/checkpoints/step-000008, which is damaged: {name}" in printed
        assert_same_run(run, folder / "edge-unbroken")
        (kept,) = run.glob("checkpoints/step-000008.damaged-*")
        assert before[name] < set(snapshot(kept).values())


def test_a_run_whose_checkpoints_are_all_damaged_does_not_start_over(short_epochs, tmp_path):
    folder, recipe = short_epochs
    run = shutil.copytree(folder / "edge-unbroken", tmp_path / "run")
    for checkpoint in checkpoint_folders(run):
        flip_a_bit(checkpoint / "weights-00000-0.safetensors")
    before = snapshot(run)
    assert "Every checkpoint" in refusal("train", *recipe, f"out={run}")
    assert snapshot(run) == before


def test_the_lease_of_a_job_that_died_on_another_machine_runs_out(tmp_path, monkeypatch):
    monkeypatch.setattr(lease, "LEASE_SECONDS", 2)
    with claim(tmp_path, "run"):
        record = (tmp_path / lease.LEASE_FILE).read_text()
    assert os.uname().nodename in record
    (tmp_path / lease.LEASE_FILE).write_text(record.replace(os.uname().nodename, "another-node"))
    with claim(tmp_path, "run"):
        assert "another-node" not in (tmp_path / lease.LEASE_FILE).read_text()


def test_a_job_that_has_lost_its_lease_stops_writing(shards_folder, tmp_path):
    recipe = settings(TINY, {"data.train": shards_folder, "out": tmp_path, "train.steps": 10**6})
    with running(*FORKED, "train", *recipe) as job:
        job.reach(lambda: steps_logged(tmp_path))
        assert "Another job" in refusal("train", *recipe)
        (tmp_path / lease.LEASE_FILE).unlink()
        assert job.finish() == 69 and "lost its hold" in job.printed

"""A stop ends in a checkpoint and a clear line, under each launcher and at any moment."""

import os
import re
import signal
import time

import pytest
from jobs import FORKED, FROMZERO, LAUNCHERS, plant, running, steps_logged
from support import TINY, settings

from pipeline.train.checkpoints.checkpoint import newest

SLOW = pytest.mark.slow


@pytest.fixture
def recipe(shards_folder, tmp_path):
    return settings(TINY, {"data.train": shards_folder, "out": tmp_path / "run", "train.steps": 10**6})


def assert_stopped_well(job, run):
    assert job.finish() != 0
    step = steps_logged(run)
    assert len(re.findall(rf"^Stopped by .*, and saved at step {step:,}\. ", job.printed, re.MULTILINE)) == 1, (
        job.printed
    )
    assert newest(run).position.step == step
    assert not (run / ".fromzero.lock").exists()


@pytest.mark.parametrize(
    ("launcher", "name", "to_group"),
    [
        ("bare", "SIGINT", True),
        ("run", "SIGUSR1", False),
        pytest.param("script", "SIGINT", True, marks=SLOW),
        pytest.param("run", "SIGKILL", False, marks=SLOW),
        pytest.param("torchrun", "SIGTERM", False, marks=SLOW),
        pytest.param("torchrun", "SIGUSR1", False, marks=SLOW),
        pytest.param("deepspeed", "SIGTERM", False, marks=SLOW),
        pytest.param("deepspeed", "SIGINT", True, marks=SLOW),
    ],
)
def test_a_signal_under_each_launcher(recipe, tmp_path, launcher, name, to_group):
    with running(*LAUNCHERS[launcher](), *recipe) as job:
        job.reach(lambda: steps_logged(tmp_path / "run") > 2)
        addresses = {each.laddr.ip for process in job.family() for each in process.net_connections()}
        (os.killpg if to_group else os.kill)(job.pid, signal.Signals[name])
        assert_stopped_well(job, tmp_path / "run")
        if launcher != "torchrun":
            assert addresses <= {"127.0.0.1", "::ffff:127.0.0.1"}
        if launcher in ("bare", "run", "script") and name != "SIGKILL":
            assert job.wait() == 75 and job.printed.splitlines()[-1].startswith(f"Stopped by {name}")


@SLOW
def test_run_waits_for_a_save_longer_than_torchrun_would(recipe, tmp_path):
    with running(*LAUNCHERS["run"](), *recipe) as job:
        job.reach(lambda: steps_logged(tmp_path / "run") > 2)
        (rank := job.process.children()[-1]).suspend()
        os.kill(job.pid, signal.SIGTERM)
        time.sleep(33)
        rank.resume()
        assert_stopped_well(job, tmp_path / "run")


@pytest.mark.parametrize("moment", ["evaluation", "save"])
def test_a_signal_during_an_evaluation_or_a_save(recipe, tmp_path, moment):
    plant(tmp_path / "run", (f"signal in {moment}", 0, [4]))
    with running(*FORKED, "train", *recipe, "train.eval_every=4", "checkpoint.every_steps=4") as job:
        assert_stopped_well(job, tmp_path / "run")
    assert steps_logged(tmp_path / "run") == 5


@SLOW
def test_a_signal_to_every_process_while_compiling(recipe, tmp_path):
    with running(*FROMZERO, "train", *recipe, "train.compile=true", TORCHINDUCTOR_CACHE_DIR=tmp_path / "cache") as job:
        job.reach(lambda: any(tmp_path.glob("cache/*/*.main.cpp")), seconds=300)
        os.killpg(job.pid, signal.SIGUSR1)
        job.reach(lambda: "Stopped" in job.printed, seconds=300)
        assert_stopped_well(job, tmp_path / "run")
    assert steps_logged(tmp_path / "run") == 1

"""Whole runs through the command line."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from jobs import LAUNCHERS, finished, train_all
from support import (
    BIN,
    TINY,
    assert_same_run,
    documents,
    flip_a_bit,
    fromzero,
    invoke,
    largest_difference,
    metrics,
    refusal,
    report,
    settings,
    snapshot,
    spawn,
    weights,
    write_jsonl,
)

from pipeline.train.checkpoints.checkpoint import checkpoint_folders, newest

pytestmark = pytest.mark.xdist_group("runs")


@pytest.fixture(scope="module")
def done(corpus, tmp_path_factory):
    """A recipe file, and the run that `run` made of it with no compiler in reach."""
    folder = tmp_path_factory.mktemp("finished")
    shutil.copy(corpus, folder / "corpus.jsonl")
    lines = settings(TINY, {"data.train": folder / "corpus.jsonl", "out": folder / "run", "train.compile": "null"})
    (folder / "recipe.yaml").write_text("".join(line.replace("=", ": ", 1) + "\n" for line in lines))
    environment = os.environ | {"PATH": str(BIN), "CXX": "absent", "CC": "absent"}
    result = fromzero("run", folder / "recipe.yaml", "sample=Ada", "--json", env=environment)
    return folder, result


def test_run_goes_from_text_to_an_export_and_reports_it(done):
    folder, result = done
    reported, log = json.loads(result.stdout), metrics(folder / "run")
    assert {"recipe.yaml", "tokenizer", "shards", "checkpoints", "metrics.jsonl", "export", "report.html"} <= {
        path.name for path in (folder / "run").iterdir()
    }
    assert [line["step"] for line in log] == list(range(1, 21))
    assert all(line.keys() >= {"tokens", "loss", "lr", "grad_norm", "seconds", "mfu", "data_wait"} for line in log)
    assert (reported["val_loss"], reported["val_bpb"]) == (log[-1]["val_loss"], log[-1]["val_bpb"])
    assert reported["sample"].startswith("Ada")
    for printed in ("vocab_size=", "family=qwen3", " lr=", "held-out loss"):
        assert printed in result.stderr
    assert "\x1b" not in result.stderr and "Warning" not in result.stderr


def test_a_finished_run_is_left_as_it_is(done):
    folder, _ = done
    os.utime(folder / "corpus.jsonl", (1, 1))
    stamps = {path: path.stat().st_mtime_ns for path in snapshot(folder)}
    assert "is finished" in finished("run", folder / "recipe.yaml")
    assert {path: path.stat().st_mtime_ns for path in snapshot(folder)} == stamps


def test_a_run_with_nothing_to_do_does_not_import_torch(done):
    folder, first = done
    arguments = "run", folder / "recipe.yaml", "sample=Ada", "train.tokens=2200", "--json"
    again = fromzero(*arguments, env=os.environ | {"PYTHONPROFILEIMPORTTIME": "1"})
    assert again.stdout == first.stdout
    assert "| pipeline.run.command\n" in again.stderr and " torch\n" not in again.stderr


def test_the_saved_recipe_repeats_the_run(done, tmp_path):
    folder, _ = done
    finished("train", folder / "run" / "recipe.yaml", f"out={tmp_path}")
    assert_same_run(folder / "run", tmp_path)


@pytest.mark.parametrize("launcher", ["torchrun", "deepspeed"])
def test_the_same_recipe_trains_under_each_launcher(done, tmp_path, launcher):
    folder, _ = done
    spawn(*LAUNCHERS[launcher](), folder / "recipe.yaml", f"out={tmp_path}")
    assert newest(tmp_path).state.ranks == 2
    assert largest_difference(weights(tmp_path), weights(folder / "run")) < 1e-4


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("model.width=64", "model.width was 32, and is now 64"),
        ("train.epochs=3", "train.steps was 20"),
        ("seed=1", "seed was 0"),
        ("tokenizer.vocab_size=280", "tokenizer.vocab_size is now 280"),
    ],
)
def test_changed_settings_are_refused_once_there_is_a_checkpoint(done, change, named):
    folder, _ = done
    before = snapshot(folder)
    assert named in refusal("run", folder / "recipe.yaml", change)
    assert snapshot(folder) == before


def test_changed_text_is_refused_by_name(done, tmp_path):
    folder, _ = done
    run = shutil.copytree(folder / "run", tmp_path / "run")
    edited = tmp_path / "edited.jsonl"
    edited.write_text((folder / "corpus.jsonl").read_text().replace("Ada", "Ida", 1))
    assert "edited.jsonl" in refusal("run", folder / "recipe.yaml", f"out={run}", f"data.train={edited}")
    assert "edited.jsonl is new" in refusal("run", folder / "recipe.yaml", f"out={run}", f"data.val={edited}")
    shutil.rmtree(run / "shards")
    assert "not the ones" in refusal("run", folder / "recipe.yaml", f"out={run}", f"data.train={edited}")


def test_a_damaged_checkpoint_is_named(done, tmp_path):
    folder, _ = done
    checkpoint = shutil.copytree(newest(folder / "run").folder, tmp_path / "copy")
    flip_a_bit(checkpoint / "weights-00000-0.safetensors")
    assert "checksum" in refusal("export", checkpoint, "--out", tmp_path / "export")


def test_stages_are_redone_when_out_of_date(corpus, tmp_path):
    recipe = f"data.train={corpus}", f"out={tmp_path}"
    invoke("run", *recipe, "tokenizer.vocab_size=280", "--until", "tokenizer")
    assert not (tmp_path / "shards").exists()
    assert "Training a tokenizer" not in invoke("run", *recipe, "tokenizer.vocab_size=280", "--until", "shard").stderr
    invoke("run", *recipe, "tokenizer.vocab_size=290", "--until", "shard")
    assert report("inspect", tmp_path / "shards")["vocab_size"] == 290


def test_a_terminal_gets_a_live_bar(done, tmp_path):
    folder, _ = done
    command = [str(BIN / "fromzero"), "train", str(folder / "recipe.yaml"), f"out={tmp_path}"]
    in_terminal = "import json, pty, sys; pty.spawn(json.loads(sys.argv[1]))"
    environment = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    shown = spawn(
        sys.executable, "-c", in_terminal, json.dumps(command), env=environment, stdin=subprocess.DEVNULL
    ).stdout
    assert "\x1b[" in shown and "tokens/s" in shown and " left" in shown


@pytest.fixture(scope="module")
def small_runs(tmp_path_factory, shards_folder):
    folder = tmp_path_factory.mktemp("small")
    (folder / "page.txt").write_text("\n".join(documents(8)))
    page = {"data.train": folder / "page.txt"}
    jobs = {
        "defaults": page,
        "overfit": TINY
        | page
        | {"train.steps": 300, "train.eval_every": 10, "train.weight_decay": 0, "checkpoint.keep": 1},
        "one-window": TINY | page | {"data.val": write_jsonl(folder / "val.jsonl", ["Ada"]), "train.zero": 3},
        "kept": TINY
        | {
            "data.train": shards_folder,
            "checkpoint.every_steps": 2,
            "checkpoint.keep": 2,
            "checkpoint.keep_every": 7,
            "train.decay": 0.25,
        },
        "timed": TINY
        | {"data.train": shards_folder, "train.steps": "null", "train.minutes": 0.1, "train.max_epochs": 1000},
    }
    stopped = settings(jobs["timed"], {"out": folder / "timed", "train.stop_at": 2})
    train_all([stopped, *(settings(job, {"out": folder / name}) for name, job in jobs.items())], ranks=2)
    return folder


def test_one_page_trains_with_no_settings(small_runs):
    log = metrics(small_runs / "defaults")
    assert log[-1]["val_loss"] < log[0]["loss"] - 1


def test_a_validation_set_smaller_than_the_ranks_is_scored(small_runs):
    expected = report("eval", small_runs / "one-window", "--text", small_runs / "val.jsonl")
    assert metrics(small_runs / "one-window")[-1]["val_loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_a_run_that_overfits_exports_its_best_checkpoint(small_runs, tmp_path):
    run = small_runs / "overfit"
    losses = [line["val_loss"] for line in metrics(run) if "val_loss" in line]
    assert min(losses) < losses[-1] - 0.1
    invoke("export", run, "--out", tmp_path)
    assert report("eval", tmp_path, "--text", run / "shards")["loss"] == pytest.approx(min(losses), abs=1e-5)


def test_the_newest_the_milestones_and_the_one_before_the_decay_are_kept(small_runs):
    steps = [int(folder.name[5:]) for folder in checkpoint_folders(small_runs / "kept")]
    assert steps == [7, 14, 16, 18, 20]


def test_a_budget_in_minutes_ends_decayed_at_the_first_step_past_it_across_a_resume(small_runs):
    log = metrics(small_runs / "timed")
    seconds = [line["seconds"] for line in log]
    assert log[2]["resumed"] and seconds == sorted(seconds)
    assert seconds[-2] <= 6 <= seconds[-1]
    # What is left of the rate is the share of the decay that the last step still had before it.
    train = newest(small_runs / "timed").recipe.train
    assert log[-1]["lr"] == pytest.approx(train.lr * (6 - seconds[-2]) / (6 * train.decay), abs=1e-5)
    assert "val_loss" in log[-1]


def test_steps_after_the_checkpoint_are_done_again_on_other_ranks_and_logged_once(small_runs, tmp_path):
    run = shutil.copytree(small_runs / "kept", tmp_path / "run")
    for folder in checkpoint_folders(run)[1:]:
        shutil.rmtree(folder)
    finished("train", run / "recipe.yaml", f"out={run}")
    assert [line["step"] for line in metrics(run)] == list(range(1, 21))
    assert largest_difference(weights(run), weights(small_runs / "kept")) < 1e-4


def test_weights_that_are_not_finite_are_not_saved(done, tmp_path):
    recipe = done[0] / "recipe.yaml", f"out={tmp_path}", "train.lr=1e38", "train.steps=1"
    assert "so they were not saved" in finished("train", *recipe, exit_code=1)
    assert not checkpoint_folders(tmp_path)


def test_a_diverging_run_stops_and_saves_nothing_broken(done, tmp_path):
    folder, _ = done
    printed = finished(
        "train", folder / "recipe.yaml", f"out={tmp_path}", "train.lr=1e30", "train.steps=99", exit_code=1
    )
    assert "not finite" in printed and "Traceback" not in printed
    assert metrics(tmp_path)[-1]["skipped"]
    assert not checkpoint_folders(tmp_path)

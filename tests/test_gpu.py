"""The paths that differ on a GPU. With none present they run on the CPU, which keeps them in working order."""

import pytest
import torch
from examples import family_recipes
from jobs import train_all
from reference import train_plainly
from support import (
    TINY,
    assert_same_run,
    invoke,
    largest_difference,
    metrics,
    report,
    settings,
    stock,
    weights,
)

from pipeline.data.sharding.shards import Shards
from pipeline.formats.locate import open_model
from pipeline.train.checkpoints.checkpoint import newest

pytestmark = [pytest.mark.gpu, pytest.mark.xdist_group("gpu")]

GPUS = torch.cuda.device_count()
BASE = TINY | {
    "model.width": 128,
    "model.kv_heads": 2,
    "model.context": 64,
    "train.batch_tokens": 512,
    "train.micro_batch": 2,
    "train.prime": "false",
}
HALF = {"train.precision": "fp16" if GPUS and torch.cuda.get_device_capability() < (8, 0) else "bf16"}
REPEATABLE = HALF | {"train.deterministic": "true", "model.dropout": 0.1, "train.compile": "true"}

LEARNERS = {f"zero{zero}": HALF | {"train.zero": zero} for zero in (1, 2, 3)}
LEARNERS |= {f"{name}-compiled": layer | {"train.compile": "true"} for name, layer in LEARNERS.items()}
LEARNERS["offload"] = HALF | {"train.zero": 2, "train.offload": "true"}
LEARNERS["frugal"] = LEARNERS["zero3-compiled"] | {"train.offload": "true", "train.activation_checkpointing": "true"}
LEARNERS["shortlist"] = LEARNERS["zero1-compiled"] | {"train.shortlist": 280}
PRIMED = {"primed-fp32": {"train.prime": "true"}, "primed": LEARNERS["shortlist"] | {"train.prime": "true"}}
RESUMED = {"repeatable": REPEATABLE}
if GPUS or torch.ops.mkldnn._is_mkldnn_fp16_supported():
    RESUMED["fp16"] = {"train.precision": "fp16", "train.deterministic": "true"}


@pytest.fixture(scope="module")
def runs(shards_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    jobs = [("fp32", {}), *LEARNERS.items(), *PRIMED.items()]
    for name, layer in RESUMED.items():
        jobs += [(name, layer), (f"{name}-stopped", layer | {"train.stop_at": 7}), (f"{name}-stopped", layer)]
    data = {"data.train": shards_folder}
    train_all([settings(BASE, data, layer, {"out": folder / name}) for name, layer in jobs], ranks=min(GPUS, 2) or 1)
    return folder


def test_fp32_matches_plain_pytorch_on_the_cpu(runs, shards_folder):
    expected, _ = train_plainly(newest(runs / "fp32").recipe, Shards(shards_folder))
    assert largest_difference(weights(runs / "fp32"), expected) < 1e-3


@pytest.mark.parametrize("name", LEARNERS)
def test_16_bits_learn_as_fp32_does(runs, name):
    log = metrics(runs / name)
    assert log[-1]["val_loss"] < log[0]["loss"] - 1
    assert log[-1]["val_loss"] == pytest.approx(metrics(runs / "fp32")[-1]["val_loss"], abs=0.05)


def test_16_bits_keep_the_head_start_of_primed_weights(runs):
    log, exact = metrics(runs / "primed"), metrics(runs / "primed-fp32")
    assert log[0]["loss"] < metrics(runs / "fp32")[0]["loss"] - 1
    assert log[-1]["val_loss"] < log[0]["loss"] - 0.5
    assert log[-1]["val_loss"] == pytest.approx(exact[-1]["val_loss"], abs=0.05)


@pytest.mark.parametrize("name", RESUMED)
def test_a_resumed_run_is_exact(runs, name):
    assert metrics(runs / name)[-1]["val_loss"] < metrics(runs / name)[0]["loss"] - 1
    assert_same_run(runs / name, runs / f"{name}-stopped")


def test_the_export_of_a_compiled_run_matches_transformers(runs, tmp_path):
    invoke("export", runs / "zero3-compiled", "--out", tmp_path, "--dtype", "f32")
    theirs, _ = stock(tmp_path)
    ours, tokens = open_model(str(tmp_path)).load(), torch.arange(64)[None]
    torch.testing.assert_close(ours(tokens.to(ours.head.weight.device)).cpu(), theirs(tokens).logits, atol=1e-4, rtol=0)


def test_the_other_families_train_and_are_scored_in_16_bits(tmp_path):
    recipes, brief = family_recipes(tmp_path), {"train.steps": 10, "model.dropout": 0}
    recipes["decoder"] |= {"train.within_documents": "true"}
    jobs = [
        settings(recipe, brief, layer, {"out": tmp_path / f"{name}-{label}"})
        for name, recipe in recipes.items()
        for label, layer in (("exact", {}), ("half", HALF))
    ]
    train_all(jobs, ranks=min(GPUS, 2) or 1)
    for name in recipes:
        expected = metrics(tmp_path / f"{name}-exact")[-1]["val_loss"]
        assert report("eval", tmp_path / f"{name}-half")["loss"] == pytest.approx(expected, abs=0.1)


def test_eval_and_generate_run_in_the_models_own_precision(runs):
    assert report("eval", runs / "zero1")["loss"] == pytest.approx(report("eval", runs / "fp32")["loss"], abs=0.05)
    assert len(report("generate", runs / "zero1", "--prompt", "Ada", "--temperature", 0, "--max-tokens", 3)["ids"]) == 3

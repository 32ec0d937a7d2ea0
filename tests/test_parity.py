"""Every layout trains the model that a plain PyTorch loop does."""

import re
from itertools import product
from pathlib import Path

import pytest
import torch
from jobs import train_all
from reference import initial_model, train_plainly
from support import TINY, assert_same_run, largest_difference, metrics, settings, weights

from pipeline.data.sharding.shards import Shards
from pipeline.train.checkpoints.checkpoint import newest

pytestmark = pytest.mark.xdist_group("parity")

# Low enough to clip most steps, and high enough for decay to show.
BASE = TINY | {"train.clip": 0.3, "train.warmup": 4, "train.weight_decay": 0.1}
GROUPED = {"model.kv_heads": 2}
TIED_GPT = {"model.family": "gpt", "model.tie_embeddings": "true"}
PRIMED = GROUPED | {
    "model.width": 128,
    "train.prime": "true",
    "train.optimizer": "muon",
    "train.shortlist": 100,
    "train.steps": 8,
}
SHAMPOO = GROUPED | {"train.optimizer": "shampoo"}
STAGES = (1, 2, 3)

EXACT = {
    f"{optimizer}-zero{zero}-micro{micro}": GROUPED
    | {"train.optimizer": optimizer, "train.zero": zero, "train.micro_batch": micro}
    for optimizer, zero, micro in product(("muon", "adamw"), STAGES, (2, 7))
}
for zero in STAGES:
    stage = {"train.zero": zero, "train.micro_batch": 3}
    EXACT[f"offload-zero{zero}"] = GROUPED | stage | {"train.offload": "true"}
    EXACT[f"recompute-zero{zero}"] = GROUPED | stage | {"train.activation_checkpointing": "true"}
    EXACT[f"shampoo-zero{zero}"] = SHAMPOO | stage | {"train.offload": str(zero == 2)}
    EXACT[f"tied-gpt-zero{zero}"] = TIED_GPT | stage
    EXACT[f"primed-zero{zero}"] = PRIMED | stage
EXACT["wider"] = {"model.width": 160, "train.steps": 3}
EXACT["unclipped"] = GROUPED | {"train.clip": 0}
BF16 = {
    f"bf16-zero{zero}": GROUPED | {"train.zero": zero, "train.precision": "bf16", "train.micro_batch": 2}
    for zero in STAGES
}
UNMOVED = {f"unmoved-zero{zero}": {"train.zero": zero, "train.steps": 1, "train.lr": 1e-30} for zero in STAGES}
RESUMED = {
    f"{precision}-dropout-zero{zero}": {
        "model.dropout": 0.1,
        "train.zero": zero,
        "train.precision": precision,
        "train.eval_every": 5,
    }
    for precision, zero in product(("fp32", "bf16"), STAGES)
}
RESUMED["shampoo"] = SHAMPOO | {"train.zero": 3}
MOVED = {"moved": GROUPED, "moved-shampoo": SHAMPOO}


@pytest.fixture(scope="module", params=[1, 2], ids=["1-rank", "2-ranks"])
def runs(request, shards_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")

    def job(name, *layers):
        return settings(BASE, {"data.train": shards_folder, "out": folder / name}, *layers)

    stopped = [job(f"{name}-stopped", layer, {"train.stop_at": 7}) for name, layer in RESUMED.items()]
    whole = [job(name, layer) for name, layer in (EXACT | BF16 | UNMOVED | RESUMED).items()]
    resumed = [job(f"{name}-stopped", layer) for name, layer in RESUMED.items()]
    legs = (1, 6), (3, 13), (2, 20)
    moved = [
        job(name, layer, {"train.zero": zero, "train.stop_at": stop})
        for name, layer in MOVED.items()
        for zero, stop in legs
    ]
    (folder / "printed").write_text(train_all(stopped + whole + resumed + moved, ranks=request.param))
    return folder


def expected_for(run):
    recipe = newest(run).recipe
    return train_plainly(recipe, Shards(Path(recipe.data.train[0].path)))


@pytest.mark.parametrize("name", [*EXACT, *MOVED])
def test_weights_losses_norms_and_rates_match_plain_pytorch(runs, name):
    expected_weights, expected_log = expected_for(runs / name)
    assert largest_difference(weights(runs / name), expected_weights) < 1e-4
    for line, expected in zip(metrics(runs / name), expected_log, strict=True):
        assert line["loss"] == pytest.approx(expected["loss"], abs=1e-4)
        assert line["grad_norm"] == pytest.approx(expected["grad_norm"], abs=1e-4)
        assert line["lr"] == pytest.approx(expected["lr"], rel=1e-9)


def test_no_layout_lets_deepspeed_print(runs):
    printed = (runs / "printed").read_text()
    assert "held-out loss" in printed
    assert not re.findall(r".*(?:Max_MA|Virtual Memory|Warning|WARNING|\[INFO\]).*", printed)


def test_clipping_changes_the_update(runs):
    assert largest_difference(weights(runs / "unclipped"), weights(runs / "muon-zero1-micro7")) > 1e-3


def test_held_out_loss_is_the_same_in_every_layout(runs):
    losses = [
        metrics(runs / name)[-1]["val_loss"] for name in EXACT if name.startswith(("muon", "offload", "recompute"))
    ]
    assert max(losses) - min(losses) < 1e-4


@pytest.mark.parametrize("name", BF16)
def test_bf16_learns_on_fp32_masters(runs, name):
    log, exact = metrics(runs / name), metrics(runs / "muon-zero1-micro7")
    assert log[-1]["loss"] < log[0]["loss"] - 1
    assert log[-1]["val_loss"] == pytest.approx(exact[-1]["val_loss"], abs=0.02)
    for parameter, values in weights(runs / name).items():
        assert values.dtype == torch.float32
        assert (values != values.bfloat16()).float().mean() > 0.8, f"{parameter} has not moved, or was rounded"


@pytest.mark.parametrize("name", UNMOVED)
def test_initial_weights_are_the_same_at_every_stage(runs, name):
    expected = initial_model(newest(runs / name).state.model, seed=0)
    assert largest_difference(weights(runs / name), dict(expected.named_parameters())) < 1e-20


@pytest.mark.parametrize("name", RESUMED)
def test_a_stopped_run_equals_the_unbroken_one_bit_for_bit(runs, name):
    assert_same_run(runs / name, runs / f"{name}-stopped")

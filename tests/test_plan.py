import json
import sys
from itertools import product

import pytest
import torch
from jobs import TORCHRUN
from support import ROOT, refusal, report, settings, spawn

import models
from pipeline.recipe.estimate import estimate
from pipeline.recipe.layout import memory_per_rank
from pipeline.recipe.load import load_recipe
from pipeline.system import hardware

SMALL = {"model.layers": 4, "model.width": 192, "model.context": 64, "tokenizer.vocab_size": 1000, "train.steps": 9}
SMALL["train.compile"] = "false"
LLAMA_70B = {"family": "llama", "layers": 80, "width": 8192, "heads": 64, "kv_heads": 8, "ffn_width": 28_672}


def test_the_memory_of_weights_gradients_and_state_is_what_real_ranks_hold():
    layouts = [*product((1, 2, 3), ("fp32", "bf16"), ["muon"]), (1, "bf16", "adamw"), (3, "fp32", "shampoo")]
    keys = "train.zero", "train.precision", "train.optimizer"
    recipes = [settings(SMALL, {"train.ranks": 2}, dict(zip(keys, layout, strict=True))) for layout in layouts]
    held = spawn(*TORCHRUN, sys.executable, ROOT / "tests" / "held_memory.py", json.dumps(recipes)).stdout.split()
    planned = [report("plan", *recipe)["memory"][zero - 1] for recipe, (zero, *_) in zip(recipes, layouts, strict=True)]
    planned = [2**30 * (row["weights_gib"] + row["gradients_gib"] + row["optimizer_gib"]) for row in planned]
    assert planned == pytest.approx(list(map(int, held)), rel=0.1)


@pytest.mark.parametrize("family", ["gpt", "llama", "qwen3"])
def test_the_activations_are_about_what_autograd_keeps(family):
    machine = hardware.described("cpu", 1)
    recipe = load_recipe(settings(SMALL, {"model.family": family, "train.micro_batch": 2}), complete=False)
    recipe, config, _ = estimate(recipe, machine)
    model, kept = models.build(config), {}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        model.hidden(torch.zeros(2, 64, dtype=torch.int64))
    measured = sum(kept.values()) - sum(kept.get(each.data_ptr(), 0) for each in model.parameters())
    assert 1 <= memory_per_rank(model, recipe.train, machine).activations / measured < 1.7


def test_70b_is_planned_on_any_machine():
    shape = {f"model.{name}": value for name, value in LLAMA_70B.items()}
    recipe = settings(shape, {"model.context": 4096, "tokenizer.vocab_size": 32_000, "train.tokens": "2e12"})
    plan = report("plan", *recipe, "--gpus", 512, "--gpu", "a100", "--mfu", 0.5)
    assert plan["parameters"] == 68_976_648_192  # Llama 2's
    assert plan["flops"] == pytest.approx(6 * 69e9 * 2e12, rel=0.1)
    assert plan["hours"] == pytest.approx(plan["flops"] / (512 * 312e12 * 0.5) / 3600)
    assert ([row["fits"] for row in plan["memory"]], plan["layout"]["zero"]) == ([False, False, True], 3)
    assert not any(row["fits"] for row in report("plan", *recipe, "--gpu-memory", 24)["memory"])
    assert "not a known GPU" in refusal("plan", *recipe, "--gpu", "Z1")


def test_a_plan_counts_the_epochs_of_ready_shards_and_writes_nothing(shards_folder, tmp_path):
    plan = report("plan", f"data.train={shards_folder}", f"out={tmp_path / 'run'}", "train.epochs=3")
    assert plan["tokens"] == pytest.approx(3 * report("inspect", shards_folder)["train_tokens"], rel=0.03)
    assert plan["epochs"] == pytest.approx(3, rel=0.03)
    assert not list(tmp_path.iterdir())

"""LoRA on each family and at each ZeRO stage, against peft."""

import shutil

import peft
import pytest
import torch
from examples import family_recipes
from jobs import train_all
from stock_models import save_stock_model
from support import assert_same_run, hub_file, invoke, metrics, refusal, report, settings, stock, weights

import models
from models.layers.initial import draw
from pipeline.train.checkpoints.checkpoint import newest

pytestmark = pytest.mark.xdist_group("lora")

BRIEF = {
    "train.steps": 6,
    "train.batch_tokens": 112,
    "model.context": 16,
    "train.eval_tokens": 100_000,
    "train.lr": 0.003,
}
GPT2 = {"lora.rank": 2, "lora.alpha": 8, "lora.targets": "[c_attn, mlp.c_proj]"}
RECOMPUTED = {"train.activation_checkpointing": "true", "train.micro_batch": 2}
STAGES = {f"zero{zero}": GPT2 | RECOMPUTED | {"train.zero": zero} for zero in (1, 2, 3)}
STAGES |= {f"bf16-zero{zero}": GPT2 | {"train.zero": zero, "train.precision": "bf16"} for zero in (1, 3)}
# Each one's base, and whose data it takes.
OTHERS = {
    "llama": ("llama3", "decoder"),
    "decoder": ("decoder-base", "decoder"),
    "transformer": ("transformer-base", "transformer"),
    "bert": ("bert-base", "bert"),
    "classifier": ("bert-base", "classifier"),
    "twice": ("zero1", "decoder"),
}


@pytest.fixture(scope="module")
def runs(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    recipes = family_recipes(folder)
    for name in ("gpt2", "llama3"):
        save_stock_model(name, folder / name, tokenizer)

    def job(name, base, data, *layers):
        own = {key: value for key, value in recipes[data].items() if key.startswith("data.")}
        return settings(BRIEF, own, {"model.init_from": folder / base, "out": folder / name}, *layers)

    jobs = [
        settings(recipes[name], {"train.steps": 2, "out": folder / f"{name}-base"})
        for name in ("decoder", "transformer", "bert")
    ]
    jobs += [job(name, "gpt2", "decoder", layer) for name, layer in STAGES.items()]
    jobs += [
        job(name, base, data, RECOMPUTED, {"lora": "true", "train.zero": 3}) for name, (base, data) in OTHERS.items()
    ]
    dropout = STAGES["zero3"] | {"lora.dropout": 0.2}
    jobs += [
        job("unbroken", "gpt2", "decoder", dropout),
        job("stopped", "gpt2", "decoder", dropout, {"train.stop_at": 2}),
    ]
    train_all(jobs, ranks=2)
    # A run needs nothing of the model that it started from.
    (folder / "gpt2").rename(folder / "moved")
    branch = settings({"out": folder / "branch", "train.continue_from": folder / "zero2", "train.steps": 8})
    train_all([job("stopped", "gpt2", "decoder", dropout), branch], ranks=2)
    (folder / "moved").rename(folder / "gpt2")
    return folder


def logits_of(model):
    ids = torch.arange(5, 17)[None]
    output = model(input_ids=ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {}))
    return output[0]


@pytest.mark.parametrize("name", [*STAGES, *OTHERS, "branch"])
def test_every_adapter_changes_and_checkpoints_hold_nothing_else(runs, name):
    saved, trained = newest(runs / name), weights(runs / name)
    outline = models.outline(saved.state.model)
    assert trained.keys() == outline.trained().keys()
    assert all("lora_" in each or each.startswith(("pooler", "classifier")) for each in trained)
    for tensor, values in trained.items():
        first = draw(outline.initial(tensor), 0, tensor, 0, values.numel())
        assert (values.flatten() - first).abs().max() > 1e-3, tensor


@pytest.mark.parametrize("name", ["zero3", *OTHERS, "branch"])
def test_peft_on_the_unchanged_base_gives_the_merged_models_logits_and_the_runs_loss(runs, name, tmp_path):
    """The run's loss comes from the weights in the engine, so it would differ if training had moved the base."""
    run = runs / name
    invoke("export", run, "--out", tmp_path / "merged")
    written = report("export", run, "--format", "peft", "--out", tmp_path / "adapter")
    invoke("export", runs / OTHERS.get(name, ["gpt2"])[0], "--out", tmp_path / "base")
    merged = stock(tmp_path / "merged")[0]
    for folder in (tmp_path / "base", written["base"]):
        base = type(merged).from_pretrained(folder, **({"num_labels": 3} if name == "classifier" else {})).eval()
        assert (logits_of(base) - logits_of(merged)).abs().max() > 1e-3
        adapted = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
        torch.testing.assert_close(logits_of(adapted), logits_of(merged), atol=1e-4, rtol=0)
        assert adapted.get_nb_trainable_parameters()[0] == report("inspect", run)["trained_parameters"]
    loss = (
        report("eval", newest(run).folder, "--beams", 1)
        if name == "transformer"
        else report("eval", newest(run).folder)
    )
    assert loss["loss"] == pytest.approx(metrics(run)[-1]["val_loss"], abs=1e-4)


def test_the_stages_agree_and_a_resumed_run_is_exact(runs):
    losses = {name: [line["loss"] for line in metrics(runs / name)] for name in [*STAGES, "unbroken"]}
    for name in STAGES:
        assert losses[name] == pytest.approx(losses["zero1"], abs=0.05 if "bf16" in name else 1e-4)
    assert losses["unbroken"] != pytest.approx(losses["zero3"], abs=1e-4)
    assert_same_run(runs / "unbroken", runs / "stopped")


def test_a_checkpoint_without_its_frozen_weights_says_so(runs, tmp_path):
    run = shutil.copytree(runs / "zero1", tmp_path / "run")
    shutil.rmtree(run / "frozen")
    assert "holds only what LoRA trained" in refusal("generate", run)
    shutil.copytree(runs / "llama" / "frozen", run / "frozen")
    assert "holds only what LoRA trained" in refusal("generate", run)


def test_mistakes_are_refused(runs, corpus, tmp_path):
    start = "run", f"data.train={corpus}", f"out={tmp_path / 'run'}"
    printed = refusal(*start, f"model.init_from={runs / 'gpt2'}", "lora.targets=[c_attn, q_proj]")
    assert "'q_proj' matches no linear layer" in printed and "c_attn, c_proj, c_fc" in printed
    assert "model.init_from" in refusal(*start, "lora.rank=4")
    assert "has an adapter" in refusal("export", runs / "bert-base", "--format", "peft", "--out", tmp_path / "adapter")
    assert "lora.rank was 2" in refusal("run", runs / "zero1" / "recipe.yaml", "lora.rank=3", "train.ranks=1")


def test_the_shipped_recipe_trains_as_many_parameters_as_peft():
    hub_file("openai-community/gpt2", "model.safetensors")
    assert report("inspect", "gpt2-lora")["trained_parameters"] == 294_912

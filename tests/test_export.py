"""Trained models against stock transformers: export, evaluation and generation."""

import json
import math
import shutil
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from jobs import train_all
from safetensors.torch import load_file
from support import (
    AWKWARD_TEXTS,
    TINY,
    documents,
    invoke,
    metrics,
    refusal,
    report,
    settings,
    snapshot,
    stock,
    write_jsonl,
)

from pipeline.data.reading import reader
from pipeline.evaluate.generate import Sampling, pick
from pipeline.formats.locate import open_model

pytestmark = pytest.mark.xdist_group("export")

ROTARY = {"model.kv_heads": 2, "model.rope_theta": 500}
VARIANTS = {
    "gpt": {"model.family": "gpt", "model.dropout": 0.1},
    "gpt-tied-biased": {
        "model.family": "gpt",
        "model.tie_embeddings": "true",
        "model.qkv_bias": "true",
        "train.zero": 3,
    },
    "llama": {"model.family": "llama", "model.norm_eps": 0.01} | ROTARY,
    "llama-tied": {"model.family": "llama", "model.tie_embeddings": "true"},
    "qwen3": {"model.family": "qwen3", "model.head_width": 12, "model.rope_factor": 4} | ROTARY,
    "qwen3-tied": {"model.family": "qwen3", "model.tie_embeddings": "true"},
}
VAL_TEXTS = [*documents(4, seed=9), "Ada", *AWKWARD_TEXTS]


@pytest.fixture(scope="module")
def runs(shards_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    data = {"data.train": shards_folder, "data.val": write_jsonl(folder / "val.jsonl", VAL_TEXTS)}
    longer = {"train.steps": 60, "train.eval_tokens": 10_000}
    train_all([settings(TINY, data, longer, variant, {"out": folder / name}) for name, variant in VARIANTS.items()])
    for name in VARIANTS:
        invoke("export", folder / name, "--out", folder / f"{name}-hf")
    return folder


def stock_score(folder, texts, stride=16):
    model, tokenizer = stock(folder)
    nats = tokens = 0
    for text in texts:
        ids = torch.tensor([tokenizer.eos_token_id, *tokenizer(text).input_ids])
        losses = {}
        for start in range(0, len(ids) - 1, stride):
            window = ids[start : start + 17]
            own = F.cross_entropy(model(window[None, :-1]).logits[0], window[1:], reduction="none")
            losses = dict(enumerate(own.tolist(), start)) | losses
        nats += sum(losses.values())
        tokens += len(ids) - 1
    size = sum(len(text.encode()) for text in texts)
    loss = nats / tokens
    return {
        "loss": loss,
        "perplexity": math.exp(loss),
        "bpb": nats / math.log(2) / size,
        "tokens": tokens,
        "bytes": size,
    }


@pytest.mark.parametrize("name", VARIANTS)
def test_transformers_gives_our_ids_and_logits(runs, name):
    theirs, their_tokenizer = stock(runs / f"{name}-hf")
    assert type(theirs).__name__ == {"gpt": "GPT2", "llama": "Llama", "qwen3": "Qwen3"}[name.split("-")[0]] + (
        "LMHeadModel" if name.startswith("gpt") else "ForCausalLM"
    )
    for stored in (open_model(str(runs / name)), open_model(str(runs / f"{name}-hf"))):
        ours = stored.load()
        for text in VAL_TEXTS:
            ids = stored.tokenizer.encode(text)
            assert their_tokenizer(text).input_ids == ids
            assert their_tokenizer.decode(ids) == text
            tokens = torch.tensor([ids[:16]])
            torch.testing.assert_close(ours(tokens), theirs(tokens).logits, atol=1e-4, rtol=0)
    assert theirs.get_output_embeddings().weight.shape[0] == len(their_tokenizer) == 301


@pytest.mark.parametrize("name", ["gpt", "llama", "qwen3-tied"])
def test_the_configs_agree_on_the_special_ids(runs, name, tokenizer):
    model, their_tokenizer = stock(runs / f"{name}-hf")
    for holder in (model.config, model.generation_config, their_tokenizer):
        assert holder.eos_token_id == holder.bos_token_id == tokenizer.end_id
    assert model.generation_config.pad_token_id == their_tokenizer.pad_token_id
    assert model.config.max_position_embeddings == their_tokenizer.model_max_length == 16


def test_the_rotary_base_is_written_for_transformers_4_and_5(runs):
    config = json.loads((runs / "llama-hf" / "config.json").read_text())
    assert config["rope_theta"] == config["rope_parameters"]["rope_theta"] == 500


@pytest.mark.parametrize("name", VARIANTS)
def test_eval_and_the_logged_loss_match_transformers(runs, name):
    expected = stock_score(runs / f"{name}-hf", VAL_TEXTS)
    assert report("eval", runs / name, "--text", runs / "val.jsonl") == pytest.approx(expected, rel=1e-5)
    assert report("eval", runs / name) == pytest.approx(expected, rel=1e-5)
    last = metrics(runs / name)[-1]
    assert (last["val_loss"], last["val_bpb"]) == pytest.approx((expected["loss"], expected["bpb"]), rel=1e-5)


@pytest.mark.parametrize("stride", [16, 5])
def test_a_text_read_in_parts_scores_as_a_whole(runs, tmp_path, monkeypatch, stride):
    texts = ["\n\n".join(documents(5, seed=seed)) for seed in (3, 4)]
    for index, text in enumerate(texts):
        (tmp_path / f"{index}.txt").write_text(text)
    monkeypatch.setattr(reader, "SPAN_BYTES", 100)
    assert report("eval", runs / "llama", "--text", tmp_path, "--stride", stride) == pytest.approx(
        stock_score(runs / "llama-hf", texts, stride), rel=1e-5
    )


@pytest.mark.parametrize("name", ["gpt", "llama", "qwen3"])
@pytest.mark.parametrize("prompt", ["Ada", "Bo sells 12 maps, says Bo.\nEli hides 345 violins, says"])
def test_greedy_text_matches_transformers_within_and_past_the_context(runs, name, prompt):
    model, tokenizer = stock(runs / f"{name}-hf")
    ids, new = tokenizer(prompt).input_ids, []
    while (
        len(new) < 30
        and (token := model(torch.tensor([(ids + new)[-16:]])).logits[0, -1].argmax().item()) != tokenizer.eos_token_id
    ):
        new.append(token)
    assert len(ids + new) > 17
    result = report("generate", runs / name, "--prompt", prompt, "--temperature", 0, "--max-tokens", 30)
    assert result == {"ids": new, "text": tokenizer.decode(new)}


def test_a_seed_repeats_a_sample(runs):
    first, again, other = (report("generate", runs / "llama", "--seed", seed, "--max-tokens", 30) for seed in (1, 1, 2))
    assert first == again != other


@pytest.mark.parametrize(
    ("sampling", "weights"),
    [
        (Sampling(), [1, 4, 2, 3]),
        (Sampling(temperature=0.5), [1, 16, 4, 9]),
        (Sampling(top_k=3), [0, 4, 2, 3]),
        (Sampling(top_p=0.6), [0, 4, 0, 3]),
        (Sampling(top_k=99, top_p=0.01), [0, 1, 0, 0]),
    ],
)
def test_sampling_follows_its_settings(sampling, weights):
    generator = torch.Generator().manual_seed(0)
    counts = Counter(pick(torch.tensor([1.0, 4, 2, 3]).log(), sampling, generator) for _ in range(3000))
    assert set(counts) == {token for token in range(4) if weights[token]}
    assert [counts[token] / 3000 for token in range(4)] == pytest.approx([w / sum(weights) for w in weights], abs=0.03)


def test_export_takes_a_checkpoint_and_a_dtype(runs, tmp_path):
    invoke("export", runs / "llama" / "checkpoints" / "step-000060", "--out", tmp_path, "--dtype", "bf16")
    exact = load_file(runs / "llama-hf" / "model.safetensors")
    halved = load_file(tmp_path / "model.safetensors")
    assert {tensor.dtype for tensor in exact.values()} == {torch.float32}
    torch.testing.assert_close(halved, {name: tensor.bfloat16() for name, tensor in exact.items()}, atol=0, rtol=0)
    assert (tmp_path / "model.safetensors").stat().st_mode == (tmp_path / "config.json").stat().st_mode


def test_export_leaves_other_peoples_folders_alone(runs, tmp_path):
    (tmp_path / "config.json").write_text("mine")
    before = snapshot(tmp_path)
    assert "config.json" in refusal("export", runs / "llama", "--out", tmp_path)
    assert "already holds" in refusal("export", runs / "llama", "--out", runs / "gpt")
    assert snapshot(tmp_path) == before


def test_inspect_counts_what_transformers_does(runs):
    described = report("inspect", runs / "llama-tied")
    assert described["parameters"] == stock(runs / "llama-tied-hf")[0].num_parameters()
    assert described["parameters"] == sum(math.prod(row["shape"]) for row in described["tensors"])


def test_a_checkpoint_that_its_run_deletes_is_still_read_to_the_end(runs, tmp_path):
    stored = open_model(str(shutil.copytree(runs / "llama" / "checkpoints" / "step-000060", tmp_path / "copy")))
    stored.weight("embedding.weight")
    shutil.rmtree(tmp_path / "copy")
    torch.testing.assert_close(stored.load().state_dict(), open_model(str(runs / "llama")).load().state_dict())


def test_a_missing_model_is_named(tmp_path):
    assert f"no model at {tmp_path}" in refusal("generate", tmp_path)

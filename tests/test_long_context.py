"""Rope scaling on a trained model, and attention that stays inside a document."""

import os
import subprocess
from dataclasses import replace

import pytest
import torch
from jobs import FROMZERO, train_all
from reference import initial_model
from support import TINY, documents, invoke, metrics, settings, stock, write_jsonl

from models.config import ModelConfig
from pipeline.formats.locate import open_model

SMALL = ModelConfig("llama", vocab_size=101, context=12, layers=2, width=32, heads=4, kv_heads=2, ffn_width=48)


@pytest.mark.parametrize("family", ["llama", "qwen3"])
def test_packed_documents_get_the_loss_and_gradient_that_they_would_alone(family):
    model = initial_model(replace(SMALL, family=family), seed=0)
    tokens, targets = torch.randint(1, 101, (2, 2, 12), generator=torch.Generator().manual_seed(0))
    tokens[0, [4, 5]] = tokens[1, 11] = 0
    parts = [(0, 0, 4), (0, 4, 5), (0, 5, 12), (1, 0, 11), (1, 11, 12)]
    alone = sum(model(tokens[None, row, start:stop], targets[None, row, start:stop]) for row, start, stop in parts)
    packed = model(tokens, targets, tokens == 0)
    torch.testing.assert_close(
        *((loss, *torch.autograd.grad(loss, list(model.parameters()))) for loss in (packed, alone))
    )
    assert abs(model(tokens, targets) - alone) > 1e-3


def test_a_trained_model_is_extended_with_llama_3s_scaling(shards_folder, tmp_path):
    base = TINY | {"data.train": shards_folder, "model.family": "llama", "out": tmp_path / "short"}
    longer = {
        "data.train": shards_folder,
        "model.init_from": tmp_path / "short",
        "model.context": 128,
        "train.steps": 3,
    }
    longer |= {"train.batch_tokens": 512, "train.zero": 3, "train.activation_checkpointing": "true"}
    across = {"out": tmp_path / "across", "train.within_documents": "false"}
    train_all(
        [settings(base), *(["long-context", *settings(longer, own)] for own in ({"out": tmp_path / "long"}, across))]
    )
    assert metrics(tmp_path / "long")[0]["loss"] != pytest.approx(metrics(tmp_path / "across")[0]["loss"], abs=1e-4)
    invoke("export", tmp_path / "long", "--out", tmp_path / "hf")
    theirs, tokens = stock(tmp_path / "hf")[0], torch.arange(128)[None]
    rope = theirs.config.rope_parameters
    assert (rope["rope_type"], rope["factor"], rope["original_max_position_embeddings"]) == ("llama3", 8, 16)
    assert theirs.config.max_position_embeddings == 128
    torch.testing.assert_close(
        open_model(str(tmp_path / "long")).load()(tokens), theirs(tokens).logits, atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_a_step_at_a_context_of_131072_fits_in_8_gb_and_far_logits_are_transformers(tmp_path):
    context = 131_072
    shape = {"model.family": "llama", "model.layers": 1, "model.width": 16, "model.heads": 1, "model.context": context}
    data = {"data.train": write_jsonl(tmp_path / "text.jsonl", documents(1000)), "tokenizer.vocab_size": 257}
    step = {"model.rope_factor": 16, "train.batch_tokens": context, "train.steps": 1, "out": tmp_path / "run"}
    process = subprocess.Popen([*FROMZERO, "train", *settings(TINY, shape, data, step)])
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0 and 1024 * usage.ru_maxrss < 8e9
    assert metrics(tmp_path / "run")[0]["tokens"] == context
    invoke("export", tmp_path / "run", "--out", tmp_path / "hf")
    theirs, tokens = (
        stock(tmp_path / "hf")[0],
        torch.randint(257, (1, context), generator=torch.Generator().manual_seed(0)),
    )
    ours = open_model(str(tmp_path / "run")).load()
    # Sharp, so that a far position's logits depend on its angles.
    for query in (ours.blocks[0].attention.query, theirs.model.layers[0].self_attn.q_proj):
        query.weight.mul_(30)
    expected = theirs(tokens, logits_to_keep=64, use_cache=False).logits
    torch.testing.assert_close(ours.head(ours.hidden(tokens)[:, -64:]), expected, atol=1e-4, rtol=0)

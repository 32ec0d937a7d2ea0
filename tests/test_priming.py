"""What primed weights can do before the first step."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from reference import initial_model
from support import settings

from models.config import ModelConfig
from models.layers import bigrams
from models.layers.bigrams import factorise
from models.layers.priming import primed_weights
from pipeline.data.sharding.shards import Shards
from pipeline.objectives.order import window_starts
from pipeline.recipe.load import load_recipe
from pipeline.train import initial

VOCAB = 500


def primed(windows, **shape):
    shape = {"layers": 2, "width": 128, "heads": 4, "kv_heads": 4, "ffn_width": 64} | shape
    model = initial_model(ModelConfig("qwen3", VOCAB, 128, rope_theta=1e6, **shape), seed=0).requires_grad_(False)
    model.load_state_dict(primed_weights(model.config, windows, lambda name: model.get_parameter(name).clone()), False)
    return model


def losses(model, rows):
    return F.cross_entropy(model(rows[:, :-1]).mT, rows[:, 1:], reduction="none")


@pytest.mark.parametrize("shape", [{}, {"heads": 2, "kv_heads": 2}, {"width": 256, "kv_heads": 2, "layers": 4}])
def test_it_continues_a_phrase_that_it_has_seen(shape):
    torch.manual_seed(0)
    model = primed(torch.randint(VOCAB, (2000, 129)), **shape)
    first, second = losses(model, torch.randint(VOCAB, (16, 60)).repeat(1, 2)).tensor_split([61], dim=1)
    assert first.mean() == pytest.approx(np.log(VOCAB), abs=0.6)
    assert second.mean() < np.log(VOCAB) - 2.5


def test_on_a_markov_chain_it_is_nearer_to_the_chain_than_to_the_tokens_frequencies():
    torch.manual_seed(0)
    chain = (torch.randn(VOCAB, 6) @ torch.randn(6, VOCAB) * 0.8).log_softmax(dim=1)
    rows = torch.randint(VOCAB, (3000, 1))
    for _ in range(64):
        rows = torch.cat([rows, chain[rows[:, -1]].exp().multinomial(1)], dim=1)
    fresh = rows[:32]
    best, by_frequency = -chain[fresh[:, :-1], fresh[:, 1:]].mean(), -(rows.flatten().bincount() / rows.numel()).log()
    gap = by_frequency[fresh[:, 1:]].mean() - best
    assert gap > 1
    assert losses(primed(rows[32:]), fresh).mean() < best + gap / 2


def test_the_tables_do_not_depend_on_how_the_sums_were_rounded():
    torch.manual_seed(0)
    windows, start = torch.randint(VOCAB, (500, 65)) ** 2 // VOCAB, torch.randn(VOCAB, 47)
    rounded = start * (1 + 1e-6 * start.flip(0))
    torch.testing.assert_close(factorise(windows, start), factorise(windows, rounded), atol=0.01, rtol=0)


def test_the_rarest_tokens_are_fitted_as_one_and_keep_their_own_frequencies(monkeypatch):
    monkeypatch.setattr(bigrams, "MOST_KINDS", 200)
    torch.manual_seed(0)
    frequencies = 1 / (torch.randperm(VOCAB) + 20)
    windows = frequencies.multinomial(10**6, replacement=True).view(-1, 100)
    features, head, bias = factorise(windows, torch.randn(VOCAB, 47))
    predicted = (features @ head.T + bias).softmax(dim=1).mean(dim=0)
    torch.testing.assert_close(predicted, frequencies / frequencies.sum(), rtol=0.3, atol=0)


@pytest.mark.parametrize("kinds", [1, 2, 7])
def test_a_text_of_very_few_kinds_of_token_is_learnt_too(kinds):
    windows = (torch.arange(4000) % kinds).view(-1, 100)
    assert losses(primed(windows), windows[:1]).mean() < 1


def test_it_reads_the_windows_that_training_reaches_last(shards_folder, monkeypatch):
    monkeypatch.setattr(initial, "PRIMING_TOKENS", 160)
    shards = Shards(shards_folder)
    recipe = load_recipe(settings({"out": "run", "data.train": shards_folder, "model.context": 16, "seed": 3}))
    epoch = window_starts(np.arange(shards.train_tokens // 16), shards.train_tokens, 16, seed=3)
    expected = [shards.training[0].read(start, 17).tolist() for start in epoch[-10:].tolist()]
    assert sorted(initial.priming_windows(recipe, shards).tolist()) == sorted(expected)

from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from reference import initial_model
from support import hub_file, report

import models
from models.config import ModelConfig
from models.layers import head
from models.layers.attention import attend
from models.layers.dropout import drop
from models.layers.initial import STRETCH, Normal, draw
from models.layers.norm import RMSNorm
from models.layers.positions import rotary_tables
from pipeline.data.tokenizing.sources import load_tokenizer
from pipeline.evaluate.generate import Sampling, next_ids

SMALL = ModelConfig("llama", vocab_size=101, context=12, layers=2, width=32, heads=4, kv_heads=4, ffn_width=48)
TEXTBOOK = ModelConfig("gpt", 50_257, context=1024, layers=12, width=768, heads=12, kv_heads=12, ffn_width=3072)


@pytest.mark.parametrize(("tied", "count"), [("false", 163_009_536), ("true", 124_412_160)])
def test_the_shipped_gpt2_has_the_textbook_size(tied, count):
    overrides = "tokenizer.vocab_size=50257", f"model.tie_embeddings={tied}"
    assert report("inspect", "gpt2-124m", *overrides)["parameters"] == count


def test_gpt2_gives_the_textbook_ids():
    hub_file("openai-community/gpt2")
    assert load_tokenizer("gpt2").encode("Every effort moves you") == [6109, 3626, 6100, 345]


def test_gpt2_continues_as_in_the_textbook():
    model = models.build(TEXTBOOK).eval()
    torch.manual_seed(123)
    for table in (model.embedding, model.positions):
        torch.nn.Embedding.reset_parameters(table)
    for block in model.blocks:
        attention, feed_forward = block.attention, block.feed_forward
        for layer in (
            attention.query,
            attention.key,
            attention.value,
            attention.output,
            feed_forward.up,
            feed_forward.down,
        ):
            torch.nn.Linear.reset_parameters(layer)
    torch.nn.Linear.reset_parameters(model.head)
    stream = next_ids(model, [[15496, 11, 314, 716]], Sampling(temperature=0, max_tokens=6), 50_257, {0})
    assert [token for _, token in stream] == [27018, 24086, 47843, 30961, 42348, 7267]


def outputs_of(family, **changes):
    """A model, and what it makes of some tokens. An encoder-decoder has a fixed source."""
    model = initial_model(replace(SMALL, family=family, **changes), seed=0)
    source = torch.arange(5)[None], torch.tensor([5])
    return model, {"transformer": partial(model, *source), "bert": model.hidden}.get(family, model)


@pytest.mark.parametrize("family", [family for family in models.FAMILIES if family != "bert"])
def test_a_later_token_never_changes_earlier_logits(family):
    _, model = outputs_of(family)
    tokens = torch.arange(12)[None]
    changed = tokens.index_fill(1, torch.tensor([7]), 50)
    assert torch.equal(model(tokens)[:, :7], model(changed)[:, :7])
    assert not torch.equal(model(tokens)[:, 8:], model(changed)[:, 8:])


@pytest.mark.parametrize("family", models.FAMILIES)
def test_dropout_acts_only_in_training(family):
    model, outputs = outputs_of(family, dropout=0.2)
    tokens = torch.arange(12)[None]
    assert not torch.equal(outputs(tokens), outputs(tokens))
    model.eval()
    assert torch.equal(outputs(tokens), outputs_of(family)[1](tokens))


def test_dropout_drops_its_share_of_each_column_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = drop(torch.ones(40_001, 4), 0.3)
    torch.testing.assert_close((kept == 0).float().mean(dim=0), torch.full((4,), 0.3), atol=0.01, rtol=0)
    assert kept.unique().tolist() == pytest.approx([0, 1 / 0.7], abs=1e-4)


@pytest.mark.parametrize("tied", [False, True])
def test_the_sliced_loss_and_its_gradients_are_cross_entropys(tied, monkeypatch):
    """Id 0, which also pads inputs, is a real target."""
    monkeypatch.setattr(head, "LEAST_SLICE_ROWS", 5)
    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 1)
    model = initial_model(replace(SMALL, tie_embeddings=tied), seed=0)
    tokens, targets = torch.randint(101, (2, 3, 12), generator=torch.Generator().manual_seed(0))
    targets[0, :4], targets[1, 5:] = 0, head.UNSCORED
    expected = F.cross_entropy(model(tokens).flatten(0, 1), targets.flatten(), reduction="sum")
    loss = model(tokens, targets)
    torch.testing.assert_close(loss, expected)
    torch.testing.assert_close(
        *(torch.autograd.grad(0.3 * each, list(model.parameters())) for each in (loss, expected))
    )
    with torch.no_grad():
        torch.testing.assert_close(model(tokens, targets), expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=["unpadded", "padded"])
def test_smoothing_and_a_bias_are_cross_entropys(monkeypatch, dtype):
    monkeypatch.setattr(head, "LEAST_SLICE_ROWS", 5)
    monkeypatch.setitem(head.SLICE_LOGITS, "cpu", 1)
    torch.manual_seed(0)
    layer, hidden, targets = head.Head(8, 101, bias=True, smoothing=0.2), torch.randn(12, 8), torch.randint(101, (12,))
    torch.nn.Linear.reset_parameters(layer)
    layer, hidden = layer.to(dtype), hidden.to(dtype)
    targets[3], inputs = head.UNSCORED, [hidden.requires_grad_(), layer.weight, layer.bias]
    losses = layer(hidden, targets), F.cross_entropy(layer(hidden), targets, reduction="sum", label_smoothing=0.2)
    results = ([each.float() for each in (loss, *torch.autograd.grad(0.3 * loss, inputs))] for loss in losses)
    torch.testing.assert_close(*results)


def test_the_loss_never_holds_a_whole_batchs_logits():
    layer = head.Head(8, 8192)
    torch.nn.init.normal_(layer.weight)
    hidden = torch.randn(4096, 8, requires_grad=True)
    with torch.profiler.profile(profile_memory=True, activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        layer(hidden, torch.randint(8192, (4096,))).backward()
    largest = max(event.self_cpu_memory_usage for event in profile.events())
    assert 0 < largest <= 4096 * 8192 * 4 / 8


@pytest.mark.parametrize("shape", [(3, 5, 16), (2, 5, 3, 16)])
def test_the_norm_and_its_gradients_are_pytorchs(shape):
    torch.manual_seed(0)
    norm, x, upstream = RMSNorm(16, eps=0.01), (torch.randn(shape) + 1).requires_grad_(), torch.randn(shape) + 1
    torch.nn.init.normal_(norm.weight, mean=1)
    results = norm(x), F.rms_norm(x, [16], norm.weight, 0.01)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y, [x, norm.weight], upstream)) for y in results))


def test_rotary_angles_are_fp32_in_a_bf16_model():
    positions = torch.arange(4000, 4008)
    cos, _ = rotary_tables(positions, SMALL, torch.bfloat16)
    angles = positions.double()[:, None] * 10_000.0 ** -(torch.arange(4).double() / 4)
    torch.testing.assert_close(cos[:, 0].double(), angles.cos(), atol=5e-3, rtol=0)


def test_bf16_attention_is_the_fused_kernels():
    torch.manual_seed(0)
    q, k, v = (torch.randn(2, heads, 9, 8).bfloat16() for heads in (4, 2, 2))
    expected = F.scaled_dot_product_attention(q.float(), k.float(), v.float(), is_causal=True, enable_gqa=True)
    torch.testing.assert_close(attend(q, k, v, 0.0, None, True).float(), expected, atol=0.03, rtol=0)


def test_any_stretch_of_a_parameter_is_drawn_alike():
    whole = draw(Normal(1, 2), 0, "w", 0, 3 * STRETCH)
    assert torch.equal(draw(Normal(1, 2), 0, "w", STRETCH - 5, 2 * STRETCH + 9), whole[STRETCH - 5 : 2 * STRETCH + 9])
    assert (whole.mean().item(), whole.std().item()) == pytest.approx((1, 2), abs=0.01)
    assert not torch.equal(whole[:STRETCH], whole[STRETCH : 2 * STRETCH])
    assert not torch.equal(draw(Normal(1, 2), 1, "w", 0, 9), whole[:9])

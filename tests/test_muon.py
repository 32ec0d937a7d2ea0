"""Muon's update, against the exact polar factor and PyTorch's own, and what it costs in collectives."""

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from pipeline.train import partition
from pipeline.train.optimizers.muon import orthogonalise
from pipeline.train.owners import Owners
from pipeline.train.ranks.world import World


def cosine(first, second):
    return F.cosine_similarity(first.flatten().float(), second.flatten().float(), dim=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("shape", "least"), [((96, 32), 0.85), ((32, 96), 0.85), ((320, 160), 0.98), ((160, 320), 0.98)]
)
def test_the_update_is_near_the_polar_factor_and_pytorchs(shape, least, dtype):
    torch.manual_seed(0)
    left, values, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    gradient = left * (1 / torch.arange(1, len(values) + 1)) @ right
    assert cosine(gradient, left @ right) < 0.6
    update = orthogonalise(gradient[None].to(dtype))[0]
    assert cosine(update, left @ right) > least

    theirs = torch.nn.Parameter(torch.zeros(shape))
    theirs.grad = -gradient
    torch.optim.Muon([theirs], lr=1.0, weight_decay=0).step()
    assert cosine(update, theirs) > least - 0.05
    assert update.float().norm() == pytest.approx(theirs.norm().item(), rel=0.2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_gradient_of_rank_one_or_none_gives_a_finite_update(dtype):
    torch.manual_seed(0)
    gradients = torch.randn(20, 160, 1) @ torch.randn(20, 1, 160)
    gradients[0] = 0
    updates = orthogonalise(gradients.to(dtype))
    assert updates.isfinite().all() and not updates[0].any()


@pytest.mark.parametrize("layers", [1, 40])
def test_a_step_makes_two_collective_calls_whatever_the_depth(layers, monkeypatch):
    calls = []
    monkeypatch.setattr(dist, "all_to_all_single", lambda incoming, *_: calls.append(incoming.fill_(1)))
    shapes = {f"{layer}.{name}": (rows, 8) for layer in range(layers) for name, rows in (("a", 8), ("b", 24))}
    owners = Owners(shapes, partition.each_divided(shapes, 4), World(1, 4, 1, 4))
    owners.transform(torch.randn(layers * 64), lambda _, matrices: orthogonalise(matrices))
    assert len(calls) == 2

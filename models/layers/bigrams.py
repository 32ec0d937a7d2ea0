"""A token table and a head that together predict each token from the one before it.

They are fitted to counts, so a step costs the same for any amount of text. Nothing here chooses a sign or an order,
which ranks on different hardware might choose differently.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# The rarest tokens beyond this many are fitted as one.
MOST_KINDS = 4096
# Each token's followers are smoothed with this many drawn from the text at large.
SMOOTHING = 60
POWER_ROUNDS = 2
# Keeps the algebra sound for a text with fewer kinds of token than the tables have columns.
RIDGE = 1e-7
FITTING_STEPS = 20
FITTING_RATES = (0.03, 0.3, 0.05)  # of the features, the head and the bias
ROWS_AT_ONCE = 256


class Factors(NamedTuple):
    """The logits after token t are `features[t] @ head.T + bias`."""

    features: Tensor  # (vocabulary, rank), in rows of length 1, so that a norm layer scales them all alike
    head: Tensor  # (vocabulary, rank)
    bias: Tensor  # (vocabulary,)


def factorise(windows: Tensor, noise: Tensor) -> Factors:
    """`windows` are rows of ids, and `noise` has the tables' shape."""
    frequencies = windows.flatten().bincount(minlength=len(noise)) + 1.0
    size = min(len(noise), MOST_KINDS)
    kinds = frequencies.argsort(descending=True, stable=True).argsort().clamp(max=size - 1)
    totals = kinds.bincount(frequencies)
    shares, rows = totals / totals.sum(), kinds[windows]
    counts = (rows[:, :-1] * size + rows[:, 1:]).flatten().bincount(minlength=size**2).view(size, size).float()
    counts += SMOOTHING * shares
    features, head, bias = fitted(counts, first_guess(counts, shares, noise[:size]))
    return Factors(features[kinds], head[kinds], bias[kinds] + (frequencies / totals[kinds]).log())


def gram_power(columns: Tensor, exponent: float, ridge: float = RIDGE) -> Tensor:
    values, vectors = torch.linalg.eigh(columns.double().T @ columns.double())
    return (vectors * (values + ridge * values[-1] + 1e-12) ** exponent @ vectors.T).float()


def first_guess(counts: Tensor, shares: Tensor, noise: Tensor) -> Factors:
    """By least squares on the logarithms, with each token weighted by its share of the text."""
    lift = (counts / (SMOOTHING * shares)).log_()
    column, basis = shares[:, None], noise
    for _ in range(POWER_ROUNDS):
        for matrix in (lift, lift.T):
            basis = matrix @ (column * basis)
            basis = basis @ gram_power(column.sqrt() * basis, -0.5)
    features = lift @ (column * basis)
    features = features @ gram_power(column.sqrt() * features, -0.35)  # Most of the way to equal variances.
    # The noise parts tokens that have the same followers.
    features = F.normalize(F.normalize(features - shares @ features, eps=1e-3) + 0.01 * F.normalize(noise))
    inputs = F.pad(features, (0, 1), value=1.0)
    solved = lift.T @ (column * inputs) @ gram_power(column.sqrt() * inputs, -1, ridge=1e-4)
    solved[:, -1] += shares.log()
    solved -= solved.mean(dim=0)
    return Factors(features, solved[:, :-1].contiguous(), solved[:, -1].contiguous())


@torch.enable_grad()
def fitted(counts: Tensor, guess: Factors) -> Factors:
    """By Adam, on the likelihood."""
    features, head, bias = (each.requires_grad_() for each in guess)
    groups = [{"params": [each], "lr": rate} for each, rate in zip(guess, FITTING_RATES, strict=True)]
    optimizer = torch.optim.Adam(groups, betas=(0.7, 0.95), eps=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(2 - 2 * step / FITTING_STEPS, 1))
    for _ in range(FITTING_STEPS):
        for first in range(0, len(counts), ROWS_AT_ONCE):
            rows = slice(first, first + ROWS_AT_ONCE)
            logits = F.linear(F.normalize(features[rows]), head, bias)
            logits.backward(logits.detach().softmax(dim=1).mul_(counts[rows].sum(dim=1)[:, None]).sub_(counts[rows]))
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
    return Factors(F.normalize(features.detach()), head.detach(), bias.detach())

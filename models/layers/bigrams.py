"""A token table and a head that together predict each token from the one before it.

They are a low-rank factorisation of the text's smoothed bigram log-probabilities. Every step is continuous in its
input, with no choice of sign or order, so ranks on different hardware arrive at the same tables.
"""

import warnings
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Each token's followers are smoothed with this many drawn from the text at large.
SMOOTHING = 150
POWER_ROUNDS = 3
# Keeps the algebra sound for a text with fewer kinds of token than the tables have columns.
RIDGE = 1e-6


class Factors(NamedTuple):
    """The logits after token t are `features[t] @ head.T + bias`."""

    features: Tensor  # (vocabulary, rank), in rows of length 1
    head: Tensor  # (vocabulary, rank)
    bias: Tensor  # (vocabulary,)


def gram_power(columns: Tensor, exponent: float) -> Tensor:
    values, vectors = torch.linalg.eigh(columns.T @ columns)
    return vectors * (values + RIDGE * values[-1] + 1e-30) ** exponent @ vectors.T


def factorise(windows: Tensor, start: Tensor) -> Factors:
    """`windows` are rows of ids, and `start` is noise of the tables' shape."""
    size = len(start)
    pairs, counts = map(torch.from_numpy, np.unique(windows[:, :-1] * size + windows[:, 1:], return_counts=True))
    before, after = pairs // size, pairs % size
    shares = torch.bincount(after, counts.double(), size) + 1
    shares = (shares / shares.sum())[:, None]
    # How much likelier a follower is than at large, up to a constant for each row. It is 0 for a pair never seen.
    lifts = torch.log1p(counts / (SMOOTHING * shares[after, 0]))
    with warnings.catch_warnings(action="ignore"):  # that sparse tensors are in beta
        lift = torch.sparse_coo_tensor(torch.stack([before, after]), lifts, (size, size))
        lift, transposed = lift.to_sparse_csr(), lift.T.to_sparse_csr()

    # Subspace iteration, with each token weighted by its share of the text.
    weights, basis = shares.sqrt(), start.double()
    for _ in range(POWER_ROUNDS):
        basis = weights * (transposed @ (shares * (lift @ (weights * basis))))
        basis = basis @ gram_power(basis, -0.5)
    features = lift @ (weights * basis)
    features = features @ gram_power(weights * features, -0.25)
    # Of one length, so that a norm layer scales them all alike. The noise parts tokens that have the same followers.
    features = F.normalize(F.normalize(features - shares.T @ features) + 0.01 * F.normalize(start))

    inputs = F.pad(features, (0, 1), value=1.0)
    fitted = transposed @ (shares * inputs) @ gram_power(weights * inputs, -1)
    fitted[:, -1:] += shares.log()
    fitted = (fitted - fitted.mean(dim=0)).float()
    return Factors(features.float(), fitted[:, :-1], fitted[:, -1])

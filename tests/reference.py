"""Training in plain PyTorch, on whole tensors and whole batches, with none of the product's engine or loss."""

import numpy as np
import torch
import torch.nn.functional as F

import models
from models.layers.initial import draw
from pipeline.objectives.order import window_starts
from pipeline.objectives.shortlist import shortlist
from pipeline.train.initial import initial_weights
from pipeline.train.optimizers.muon import QUINTICS


def initial_model(config, seed):
    model = models.build(config)
    for name, parameter in model.named_parameters():
        parameter.data = draw(model.initial(name), seed, name, 0, parameter.numel()).view_as(parameter)
    return model


def muon_direction(state, gradient, ahead, updates):
    """By singular values, with none of the product's matrix polynomials."""
    left, values, right = torch.linalg.svd(ahead, full_matrices=False)
    values = values / (1.01 * values.norm() + 1e-7)
    for a, b, c in QUINTICS[: 3 if len(values) <= 256 else 5]:  # as in steps of up to 4,096 tokens
        values = a * values + b * values**3 + c * values**5
    return left * values @ right


def shampoo_direction(state, gradient, ahead, updates):
    """The covariances by inverses, where the product multiplies by roots."""
    identities = [torch.eye(side, dtype=torch.float64) for side in gradient.shape]
    left, right = state.get("damped", identities)
    seen = gradient @ torch.linalg.solve(right, gradient.T), gradient.T @ torch.linalg.solve(left, gradient)
    share = max(0.05, 1 / (updates + 1))
    state["sides"] = [
        (1 - share) * old + share * new / new.diagonal().mean()
        for old, new in zip(state.get("sides", identities), seen, strict=True)
    ]
    if updates <= 4 or updates % 10 == 0:
        state["damped"] = [side + 1e-3 * identity for side, identity in zip(state["sides"], identities, strict=True)]
    left, right = (vectors * values**-0.5 @ vectors.T for vectors, values, _ in map(torch.linalg.svd, state["damped"]))
    return left @ ahead @ right


class OneMatrixAtATime(torch.optim.Optimizer):
    """In float64."""

    def __init__(self, parameters, direction, lr, weight_decay):
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "updates": 0})
        self.direction = direction

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        kept = np.interp(group["updates"], [0, 4000], [0.88, 0.95])
        group["updates"] += 1
        for matrix in group["params"]:
            state, gradient = self.state[matrix], matrix.grad.double()
            state["momentum"] = kept * state.get("momentum", 0) + (1 - kept) * gradient
            x = self.direction(state, gradient, kept * state["momentum"] + (1 - kept) * gradient, group["updates"])
            x = x * len(matrix) ** 0.5 / x.norm()
            matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(group["lr"] * x.float())


def optimizers_for(model, train):
    named = dict(model.named_parameters())
    vectors = [p for p in named.values() if p.ndim == 1]
    matrices = [p for name, p in named.items() if p.ndim == 2 and name.startswith("blocks.")]
    tables = [named[name] for name in ("embedding.weight", "positions.weight") if name in named]
    tables, heads = ([], tables) if model.config.tie_embeddings else (tables, [named["head.weight"]])
    groups = [
        {"params": vectors, "lr": train.vector_lr, "weight_decay": 0},
        {"params": tables, "lr": train.embedding_lr, "weight_decay": 0},
        {"params": heads, "lr": train.head_lr, "weight_decay": train.weight_decay},
    ]
    if direction := {"muon": muon_direction, "shampoo": shampoo_direction}.get(train.optimizer):
        return [
            torch.optim.AdamW(groups, betas=(0.8, 0.95)),
            OneMatrixAtATime(matrices, direction, train.lr, train.weight_decay),
        ]
    groups.append({"params": matrices, "lr": train.lr, "weight_decay": train.weight_decay})
    return [torch.optim.AdamW(groups, betas=(0.8, 0.95))]


def train_plainly(recipe, shards):
    """The final weights, and each step's loss, gradient norm and rate."""
    train, context = recipe.train, recipe.model.context
    model = initial_model(recipe.model.config(shards.manifest.vocab_size), recipe.seed)
    if train.prime:
        initial = initial_weights(recipe, shards)
        for name, parameter in model.named_parameters():
            parameter.data = initial(name, 0, parameter.numel()).view_as(parameter)
    optimizers = optimizers_for(model, train)

    def share_of_peak(done):
        return min(1, (done + 1) / train.warmup, (train.steps - done) / (train.decay * train.steps))

    schedulers = [torch.optim.lr_scheduler.LambdaLR(optimizer, share_of_peak) for optimizer in optimizers]
    text = np.tile(shards.training[0].read(0, shards.train_tokens).astype(np.int64), 2)
    log = []
    for samples in np.arange(train.steps * train.batch_tokens // context).reshape(train.steps, -1):
        starts = window_starts(samples, shards.train_tokens, context, recipe.seed)
        batch = torch.from_numpy(text[starts[:, None] + np.arange(context + 1)])
        logits = model(batch[:, :-1]).flatten(0, 1)
        if listed := shortlist(batch[:, 1:].numpy(), logits.shape[1], train.shortlist, [recipe.seed, len(log) + 1]):
            logits = logits + torch.from_numpy(np.bincount(listed.ids, listed.counts, logits.shape[1])).float().log()
        loss = F.cross_entropy(logits, batch[:, 1:].flatten())
        model.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), train.clip or torch.inf)
        log.append({"loss": loss.item(), "grad_norm": norm.item(), "lr": optimizers[-1].param_groups[-1]["lr"]})
        for each in optimizers + schedulers:
            each.step()
    return {name: parameter.detach() for name, parameter in model.named_parameters()}, log

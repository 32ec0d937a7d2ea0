"""The output head and its loss, which never holds more than a slice of the logits."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from models.layers.linear import Linear

# The target of a position that is not scored. Padding is marked this way, never by its token id.
UNSCORED = -100

# Logits held at once: enough to fill a GPU, and few enough to stay in a CPU's cache.
SLICE_LOGITS = {"cuda": 1 << 28, "cpu": 1 << 20}
LEAST_SLICE_ROWS = 512
# Tensor cores are several times slower on a vocabulary such as GPT-2's 50,257.
VOCAB_ALIGNMENT = 64

Scorer = Callable[[Tensor, Tensor, int, float], tuple[Tensor, Tensor]]


def loss_and_gradient(logits: Tensor, targets: Tensor, vocab_size: int, smoothing: float) -> tuple[Tensor, Tensor]:
    """The summed loss of these rows, and its gradient. Columns past `vocab_size` are padding."""
    scored = (targets != UNSCORED)[:, None].float()
    picked = targets.clamp(min=0)[:, None]
    columns = torch.arange(logits.shape[1], device=logits.device)
    wide = logits.float()
    if logits.shape[1] > vocab_size:
        wide = wide.masked_fill(columns >= vocab_size, -torch.inf)
    log_probabilities = wide.log_softmax(dim=1)
    losses, hit = -log_probabilities.gather(1, picked), 1 - smoothing
    if smoothing:  # That share of each target is spread over the vocabulary.
        losses = hit * losses - smoothing * log_probabilities[:, :vocab_size].mean(dim=1, keepdim=True)
    # The same subtraction twice: the first fuses into one kernel, the second is cheaper op by op.
    if torch.compiler.is_compiling():
        gradient = log_probabilities.exp() - hit * (columns == picked).float()
    else:
        gradient = log_probabilities.exp_().scatter_add_(1, picked, -hit * scored)
    if smoothing:
        gradient -= smoothing / vocab_size
    return (losses * scored).sum(), gradient.mul_(scored).to(logits.dtype)


def slices(hidden: Tensor, targets: Tensor, vocab_size: int) -> list[tuple[Tensor, Tensor]]:
    rows = max(LEAST_SLICE_ROWS, SLICE_LOGITS[hidden.device.type] // vocab_size)
    count = -(-len(hidden) // rows)
    return list(zip(hidden.chunk(count), targets.chunk(count), strict=True))


class SlicedLoss(torch.autograd.Function):
    """Takes the gradients during the forward pass, so that no logits are kept or computed twice."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, targets: Tensor, bias: Tensor | None, head: "Head") -> Tensor:
        vocab_size = len(weight)
        # In fp32 on a CPU, the copy would cost more than it saves.
        if (hidden.is_cuda or hidden.dtype != torch.float32) and (padding := -vocab_size % VOCAB_ALIGNMENT):
            weight = F.pad(weight, (0, 0, 0, padding))
            bias = bias if bias is None else F.pad(bias, (0, padding))
        total = hidden.new_zeros((), dtype=torch.float32)
        _, is_trained, _, has_trained_bias, _ = ctx.needs_input_grad
        weight_gradient = torch.zeros_like(weight if is_trained else weight[:0], dtype=torch.float32)
        bias_gradient = total.new_zeros(len(weight) * has_trained_bias)
        hidden_gradients = []
        for rows, row_targets in slices(hidden.detach(), targets, vocab_size):
            loss, gradient = head.scorer(F.linear(rows, weight, bias), row_targets, vocab_size, head.smoothing)
            total += loss
            hidden_gradients.append(gradient @ weight)
            if is_trained:
                weight_gradient += gradient.T @ rows
            if has_trained_bias:
                bias_gradient += gradient.sum(dim=0)
        ctx.save_for_backward(torch.cat(hidden_gradients), weight_gradient[:vocab_size], bias_gradient[:vocab_size])
        return total

    @staticmethod
    def backward(ctx: Any, *scale: Tensor) -> tuple[Tensor | None, ...]:
        dtype = ctx.saved_tensors[0].dtype
        hidden, weight, bias = (
            (each.float() * scale[0]).to(dtype) if len(each) else None for each in ctx.saved_tensors
        )
        return hidden, weight, None, bias, None


class Head(Linear):
    def __init__(self, width: int, vocab_size: int, bias: bool = False, smoothing: float = 0.0) -> None:
        """`smoothing` acts only in training."""
        super().__init__(width, vocab_size, bias=bias)
        self.smoothing = smoothing
        self.scorer: Scorer = loss_and_gradient

    def forward(self, hidden: Tensor, targets: Tensor | None = None, *shortlist: Tensor) -> Tensor:
        """Logits or, given targets, the loss in nats summed over the scored positions.

        A shortlist is some ids, and how many of the vocabulary each stands for. The targets are then places in it.
        """
        if targets is None:
            return super().forward(hidden)
        hidden, targets = hidden.flatten(0, -2), targets.flatten()
        if shortlist:
            ids, counts = shortlist
            rows, bias = self.weight.index_select(0, ids), counts.log().to(hidden.dtype)
            return SlicedLoss.apply(hidden, rows, targets, bias, self)
        if torch.is_grad_enabled():
            return SlicedLoss.apply(hidden, self.weight, targets, self.bias, self)
        scored = targets != UNSCORED
        return self.judge(hidden[scored], targets[scored])[0].sum()

    def judge(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's loss, and whether its target is the likeliest token. It goes a few columns at a time."""
        columns = max(SLICE_LOGITS[hidden.device.type] // max(len(hidden), 1) // VOCAB_ALIGNMENT, 4) * VOCAB_ALIGNMENT
        picked = hidden.new_zeros(len(hidden), dtype=torch.float32)
        peaks, totals = [], []
        for first in range(0, self.out_features, columns):
            part = slice(first, first + columns)
            logits = F.linear(hidden, self.weight[part], None if self.bias is None else self.bias[part]).float()
            within = (targets - first).clamp(0, logits.shape[1] - 1)
            picked = torch.where(targets >= first, logits.gather(1, within[:, None])[:, 0], picked)
            peaks.append(logits.amax(dim=1))
            totals.append(logits.sub_(peaks[-1][:, None]).exp_().sum(dim=1).log_() + peaks[-1])
        return torch.stack(totals).logsumexp(dim=0) - picked, picked == torch.stack(peaks).amax(dim=0)

"""Chooses how a model is spread over the ranks. None of this changes what it learns."""

import math

from models.layers.decoder import Decoder
from pipeline.hardware import Hardware
from pipeline.recipe.schema import Train

# Shares of a GPU's memory: for weights, gradients and optimizer state, and for those plus activations.
STATE_SHARE = 0.55
TOTAL_SHARE = 0.8
# The slice of logits, Muon's batch, and DeepSpeed's buckets.
WORKING_BYTES = 4 << 30
# Past these a forward pass is no faster per token.
MICRO_BATCH_TOKENS = {"gpu": 65_536, "cpu": 4096}


def state_bytes(parameters: int, ranks: int, zero: int, offload: bool) -> float:
    """On each GPU in 16-bit training, between steps and at the optimizer's peak."""
    weights = 2 / ranks if zero == 3 else 2
    gradients = 6 if zero == 1 else 4 / ranks
    optimizer = 0 if offload else 16 / ranks  # masters, up to two moments, and the update
    return parameters * (weights + gradients + optimizer)


def activation_bytes(model: Decoder, recompute: bool, compiled: bool) -> int:
    """For one sequence, in 16 bits."""
    config = model.config
    block = 2 * config.context * ((10 if compiled else 20) * config.width + 4 * config.ffn_width)
    return 2 * config.context * config.width * config.layers + 2 * block if recompute else config.layers * block


def choose_layout(train: Train, model: Decoder, hardware: Hardware) -> None:
    context = model.config.context
    most = MICRO_BATCH_TOKENS["gpu" if hardware.gpus else "cpu"] // context
    if hardware.gpus:
        most = min(most, fit_on_gpu(train, model, hardware.gpu_memory))
    train.fill(zero=1, offload=False, activation_checkpointing=False)
    train.fill(micro_batch=max(min(most, math.ceil(train.batch_tokens / context / train.ranks)), 1))


def fit_on_gpu(train: Train, model: Decoder, memory: int) -> int:
    """Takes the fastest layout that fits, and returns how many sequences then fit beside it."""
    parameters = model.parameter_count()
    layouts = [
        (zero, offload)
        for offload in ([False, True] if train.offload is None else [train.offload])
        for zero in ([train.zero] if train.zero else [1, 2, 3])
    ]
    fitting = (layout for layout in layouts if state_bytes(parameters, train.ranks, *layout) < STATE_SHARE * memory)
    train.zero, train.offload = next(fitting, layouts[-1])
    state = state_bytes(parameters, train.ranks, train.zero, train.offload)
    room = (TOTAL_SHARE * memory - WORKING_BYTES - state) / (2 if train.precision == "fp32" else 1)
    train.fill(activation_checkpointing=room < activation_bytes(model, False, train.compile))
    return int(room // activation_bytes(model, train.activation_checkpointing, train.compile))

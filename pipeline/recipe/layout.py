"""Chooses how a model is spread over the ranks. None of this changes what it learns."""

import math
import os
from bisect import bisect_right
from typing import NamedTuple

import torch

from models.layers.head import SLICE_LOGITS
from models.layers.network import Network
from pipeline.recipe.schema import Train
from pipeline.system.hardware import Hardware

CHOSEN = ("zero", "offload", "activation_checkpointing", "micro_batch")
# Shares of a GPU's memory: for weights, gradients and optimizer state, and for everything.
STATE_SHARE = 0.6
TOTAL_SHARE = 0.88
# Elements in a reduction. DeepSpeed's own 5e8 outsizes most models, so that nothing would overlap.
MOST_BUCKET = 50_000_000
# Stage 3 keeps smaller parameters whole on every rank.
LEAST_DIVIDED = 100_000
# Past these a forward pass is no faster per token.
MICRO_BATCH_TOKENS = {"gpu": 65_536, "cpu": 4096}
# In the environment of a job that has run out of memory, and started again.
MOST_MICRO_BATCH = "FROMZERO_MOST_MICRO_BATCH"


class Memory(NamedTuple):
    """Bytes on one rank's device."""

    weights: float
    gradients: float
    optimizer: float  # with the master weights
    activations: float
    working: float


def moment_bytes(model: Network, optimizer: str) -> int:
    """AdamW keeps two fp32 numbers for each weight, and Muon one. Shampoo adds two squares for each side."""

    def numbers(name: str, shape: torch.Size) -> int:
        if optimizer == "adamw" or model.role(name) != "matrix":
            return 2 * shape.numel()
        return shape.numel() + (2 * sum(side**2 for side in shape) if optimizer == "shampoo" else 0)

    return 4 * sum(numbers(name, parameter.shape) for name, parameter in model.trained().items())


def memory_per_rank(model: Network, train: Train, hardware: Hardware) -> Memory:
    config, parameters, size = model.config, model.parameter_count(), 4 if train.precision == "fp32" else 2
    share = 1 / train.ranks
    is_offloaded = train.offload and hardware.gpus
    weights: float = size * parameters
    if train.zero == 3:  # In fp32 the master weights serve.
        whole = sum(each.numel() for each in model.parameters() if each.numel() <= LEAST_DIVIDED)
        weights = size * whole + (weights * share if size == 2 or is_offloaded or config.lora else 0)
    parameters, blocks = model.trained_count(), len(model.all_blocks())
    bucket = 4 * min(parameters, MOST_BUCKET)
    gradients = 4 * parameters * (1 if train.zero == 1 else 0 if is_offloaded else share)
    # At stage 1, bf16 gradients stay beside their fp32 sum. Stage 2 holds its buckets only during a pass.
    gradients += 2 * parameters if (train.zero, train.precision) == (1, "bf16") else bucket * (train.zero != 2)
    optimizer = 0 if is_offloaded else share * (4 * parameters + moment_bytes(model, train.optimizer))

    tokens = train.micro_batch * config.context
    widenings = sum(
        each.shape == (config.ffn_width, config.width)
        for each in model.get_submodule("blocks.0.feed_forward").parameters()
    )
    block = size * tokens * ((10 if train.compile else 18) * config.width + 2 * widenings * config.ffn_width)
    inputs = size * tokens * config.width * blocks
    # A slice of the logits, and the head's gradient; or else the optimizer's update. Then DeepSpeed's buckets.
    logits = min(tokens * config.vocab_size, SLICE_LOGITS["cuda" if hardware.gpus else "cpu"])
    head = logits * (2 * size if train.compile else 8 + 2 * size) + 8 * config.vocab_size * config.width
    return Memory(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        activations=inputs + 2 * block if train.activation_checkpointing else blocks * block,
        working=max(head, size * parameters * share) + 2 * bucket * (train.zero > 1),
    )


def choose_layout(train: Train, model: Network, hardware: Hardware) -> None:
    context = model.config.context
    most = MICRO_BATCH_TOKENS["gpu" if hardware.gpus else "cpu"] // context
    with_padding = train.batch_tokens * (2 if model.config.reads_examples else 1)
    most = min(most, math.ceil(with_padding / context / train.ranks), int(os.environ.get(MOST_MICRO_BATCH, most)))
    if hardware.gpus:
        fit_on_gpu(train, model, hardware, max(most, 1))
    train.fill(zero=1, offload=False, activation_checkpointing=False, micro_batch=max(most, 1))


def fit_on_gpu(train: Train, model: Network, hardware: Hardware, most: int) -> None:
    """Takes the fastest layout that fits, and then the largest micro-batch."""

    def memory(**choices: object) -> Memory:
        return memory_per_rank(model, train.model_copy(update={"micro_batch": 1} | choices), hardware)

    def fits(**choices: object) -> bool:
        return sum(memory(**choices)) <= TOTAL_SHARE * hardware.gpu_memory

    layouts = [
        {"zero": zero, "offload": offload}
        for offload in ([False, True] if train.offload is None else [train.offload])
        for zero in ([train.zero] if train.zero else [1, 2, 3])
    ]
    roomy = (each for each in layouts if sum(memory(**each)[:3]) < STATE_SHARE * hardware.gpu_memory)
    train.fill(**next(roomy, layouts[-1]))
    train.fill(activation_checkpointing=not fits(micro_batch=train.micro_batch or 1))
    train.fill(micro_batch=max(bisect_right(range(1, most + 1), False, key=lambda rows: not fits(micro_batch=rows)), 1))

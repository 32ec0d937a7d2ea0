"""A model under DeepSpeed ZeRO. No other module imports deepspeed or knows its private attributes."""

import logging
import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext, redirect_stdout
from dataclasses import asdict
from functools import partial
from itertools import chain
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.checkpoint import checkpoint

import models
from models.config import ModelConfig
from models.layers.head import Head, loss_and_gradient
from models.layers.network import Network
from pipeline.objectives.heldout import moved
from pipeline.recipe.layout import MOST_BUCKET
from pipeline.recipe.schema import Train
from pipeline.train import partition
from pipeline.train.optimizer import ShardOptimizer
from pipeline.train.ranks.watchdog import beat
from pipeline.train.ranks.world import World
from pipeline.train.rules import Held
from pipeline.train.spikes import UsualNorm

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LOSS_SCALER_STATE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


def import_deepspeed(world: World) -> ModuleType:
    os.environ["DS_ACCELERATOR"] = world.device.type  # Left to itself it would pick MPS on a Mac.
    os.environ.update(RANK=str(world.rank), WORLD_SIZE=str(world.size), LOCAL_RANK=str(world.device.index or 0))
    # Its loggers keep the stream that they find now, and stdout is for results.
    with redirect_stdout(sys.stderr):
        import deepspeed
    deepspeed.utils.logger.setLevel(logging.ERROR)
    # We use none of its compiled ops. It would probe for all of them, and on a CPU spend a minute building one.
    deepspeed.ops.__compatible_ops__ = {}
    # Its own Muon, which we do not use, would spend seconds on importing the compiler.
    deepspeed.runtime.compiler.compile = lambda: deepspeed.runtime.compiler.dummy_decorator
    # It would print its memory use, and collect garbage, twice for each group.
    deepspeed.runtime.bf16_optimizer.see_memory_usage = lambda *_, **__: None
    if world.device.type == "cpu":
        deepspeed.runtime.utils.all_gather_into_tensor_dp_groups = broadcast_shards
    warnings.filterwarnings("ignore", r"`torch\.distributed\.\w+` is deprecated", FutureWarning)  # by its calls
    deepspeed.init_distributed(dist_init_required=False)
    return deepspeed


def broadcast_shards(_flat: list[Tensor], shards: list[list[Tensor]], groups: list[dist.ProcessGroup]) -> None:
    """In place. gloo's all-gather goes through buffers of its own, and takes several times as long."""
    for by_rank, group in zip(shards, groups, strict=True):
        for sent in [dist.broadcast(shard, rank, group, async_op=True) for rank, shard in enumerate(by_rank)]:
            sent.wait()


def deepspeed_config(train: Train, parameters: int, world: World) -> dict[str, Any]:
    zero: dict[str, Any] = {
        "stage": train.zero,
        "reduce_bucket_size": min(parameters, MOST_BUCKET),
        "overlap_comm": train.zero > 1 and world.size > 1 and world.device.type == "cuda",
        "sub_group_size": 1 << 60,  # Muon needs each group in one piece.
    }
    if train.offload:
        zero["offload_optimizer"] = {"device": "cpu", "pin_memory": world.device.type == "cuda"}
    return {
        "train_micro_batch_size_per_gpu": train.micro_batch,
        "managed_gradient_accumulation": False,
        "gradient_clipping": train.clip,
        "bf16": {"enabled": train.precision == "bf16"},
        "fp16": {"enabled": train.precision == "fp16", "hysteresis": 1},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers": {"throughput": {"enabled": False}},  # It would wait for the device at every pass.
    }


def speed_up(model: Network, train: Train) -> None:
    """Block by block: one is compiled for all, and ZeRO's hooks stay outside the graph."""
    is_uneven = model.config.reads_examples
    for block in model.all_blocks():
        forward: Callable[..., Tensor] = block.forward
        if train.compile:
            forward = torch.compile(forward, dynamic=is_uneven)
        if train.activation_checkpointing:
            forward = partial(checkpoint, forward, use_reentrant=False)
        block.forward = forward
    for head in model.children():
        if train.compile and isinstance(head, Head):
            head.scorer = torch.compile(loss_and_gradient, dynamic=is_uneven)


class Engine:
    """Its weights are unset until `set_state` has been called."""

    def __init__(self, config: ModelConfig, train: Train, world: World) -> None:
        deepspeed = import_deepspeed(world)
        beat()
        self.world, self.stage, self.spike_factor = world, train.zero, train.spike_factor
        outline = models.outline(config)
        self.flops_per_token = outline.flops_per_token(train.shortlist)
        self.shapes = {name: tuple(parameter.shape) for name, parameter in outline.trained().items()}
        settings = deepspeed_config(train, outline.trained_count(), world)
        dtype = DTYPES[train.precision]
        with redirect_stdout(sys.stderr):
            # At stage 3 no rank ever holds the whole model.
            with deepspeed.zero.Init(config_dict_or_path=settings, dtype=dtype) if self.stage == 3 else nullcontext():
                self.model = models.build(config)
            if self.stage == 3:
                deepspeed.utils.set_z3_leaf_modules(self.model, [type(self.model.all_blocks()[0])])
                if config.lora:  # It lets go of a block's weights as soon as it has the gradients of its inputs.
                    self.model.embedding.register_forward_hook(lambda _, __, table: table.requires_grad_())
            speed_up(self.model, train)
            self.optimizer = ShardOptimizer(self.model, self.shapes, train, self.is_spike)
            beat()
            self.engine = deepspeed.initialize(
                model=self.model, optimizer=self.optimizer, config=settings, dist_init_required=False
            )[0]
        self.zero = self.engine.optimizer
        for index, group in enumerate(self.optimizer.param_groups):
            if self.stage == 3:
                shard = self.zero.fp32_partitioned_groups_flat[index]
                parts = partition.each_divided(group["shapes"], world.size)
            else:
                shard = group["params"][0]
                parts = partition.end_to_end(group["shapes"], len(shard))
            self.optimizer.attach(group, shard, parts, world)

    def frozen(self) -> Iterator[Held]:
        """This rank's share of the weights that are not trained, which have no master copy."""
        for name, parameter in self.model.named_parameters():
            if not parameter.requires_grad:
                own: Any = parameter
                shard, size = (own.ds_tensor, own.ds_numel) if self.stage == 3 else (own.data.view(-1), own.numel())
                for part in partition.each_divided({name: (size,)}, self.world.size if self.stage == 3 else 1):
                    if self.stage < 3 or part.rank == self.world.rank:
                        yield "frozen", part, part.within(shard.data)

    def set_state(self, fill: Callable[[str, partition.Part, Tensor], None], counters: dict[str, Any]) -> None:
        """Fills this rank's shards, then makes the weights that the model computes with from the masters."""
        for kind, part, view in chain(self.optimizer.held(), self.frozen()):
            fill(kind, part, view)
        if self.stage == 3:
            self.zero._partition_all_parameters()
            for index in range(len(self.optimizer.param_groups)):
                self.zero._reassign_or_swap_out_partitioned_parameters(index)
        else:
            self.zero.update_lp_params()
        self.optimizer.updates_done = counters.get("updates", 0)
        self.usual_norm = UsualNorm(**counters.get("usual_norm", {}))
        for name, value in counters.get("loss_scaler", {}).items():
            setattr(self.zero.loss_scaler, name, value)

    def counters(self) -> dict[str, Any]:
        """The state that is not per element."""
        counters: dict[str, Any] = {"updates": self.optimizer.updates_done, "usual_norm": asdict(self.usual_norm)}
        if self.engine.fp16_enabled():
            counters["loss_scaler"] = {name: getattr(self.zero.loss_scaler, name) for name in LOSS_SCALER_STATE}
        return counters

    def loss(self, *arguments: Tensor | None) -> Tensor:
        """The loss summed over one forward pass."""
        beat()
        return self.engine(*moved(arguments, self.world.device))

    def backward(self, summed_loss: Tensor, targets_in_step: int) -> None:
        # DeepSpeed averages over the ranks, and each target is to count once.
        self.engine.backward(summed_loss * (self.world.size / targets_in_step), scale_wrt_gas=False)

    def step(self, rate: float) -> tuple[float | None, str | None]:
        """Returns the gradient's norm before clipping and, if the step was skipped, what the gradient was."""
        self.optimizer.rate = rate
        self.norm: float | None = None
        self.engine.step()
        if self.norm is None:
            return None, "not finite"
        self.optimizer.updates_done += not self.was_spike
        return self.norm, "a spike" if self.was_spike else None

    def is_spike(self) -> bool:
        """Asked inside the step, for each group, once DeepSpeed has found the norm to be finite."""
        if self.norm is None:
            self.norm = float(self.zero._global_grad_norm)
            self.was_spike = self.usual_norm.is_spike(self.norm, self.spike_factor)
        return self.was_spike

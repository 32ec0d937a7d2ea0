"""The `plan` command: what a run would take, on any number and size of GPUs. No model is allocated."""

import math
from dataclasses import replace
from typing import Any

import models
from pipeline.errors import UserError
from pipeline.recipe import layout
from pipeline.recipe.estimate import estimate
from pipeline.recipe.schema import Recipe
from pipeline.system import hardware

GIB = 1 << 30
# Besides the newest few: the best, the one before the decay, and the one being written.
OTHER_CHECKPOINTS = 3


def forecast(given: Recipe, gpus: int | None, gpu: str | None, gpu_gib: float | None, mfu: float) -> dict[str, Any]:
    here, given = hardware.detect(), given.model_copy(deep=True)
    on_cluster = given.slurm.nodes * (given.slurm.gpus or 0)
    given.train.ranks = gpus or given.train.ranks or on_cluster or here.gpus or 1
    machine = here if here.peak_flops and not gpu else hardware.described(gpu or hardware.USUAL_GPU, given.train.ranks)
    if gpu_gib and not machine.gpus:
        raise UserError("--gpu-memory needs a GPU. Name one with --gpu.")
    machine = replace(machine, mfu=mfu, gpu_memory=int(gpu_gib * GIB) if gpu_gib else machine.gpu_memory)
    recipe, config, supply = estimate(given, machine)
    train, model = recipe.train, models.outline(config)
    tokens_per_hour = 3600 * machine.training_flops(train.ranks) / model.flops_per_token(train.shortlist)
    in_time = min(tokens_per_hour * (train.minutes or 0) / 60, supply.repeating(train.max_epochs))
    steps = train.steps or math.ceil(in_time / train.batch_tokens)
    tokens = steps * train.batch_tokens

    stages = []
    for zero in (1, 2, 3):
        staged = train.model_copy(update={"zero": zero})
        for name in ("micro_batch", "offload", "activation_checkpointing"):
            setattr(staged, name, getattr(given.train, name) if zero != train.zero else getattr(train, name))
        staged.fill(offload=False)
        layout.choose_layout(staged, model, machine)
        memory = layout.memory_per_rank(model, staged, machine)
        row: dict[str, Any] = {"zero": zero, "micro_batch": staged.micro_batch}
        row |= {f"{name}_gib": size / GIB for name, size in (memory._asdict() | {"total": sum(memory)}).items()}
        stages.append(row | ({"fits": sum(memory) <= machine.gpu_memory} if machine.gpus else {}))

    checkpoint_bytes = 4 * model.trained_count() + layout.moment_bytes(model, train.optimizer)
    kept = recipe.checkpoint.keep + OTHER_CHECKPOINTS + steps // (recipe.checkpoint.keep_every or steps + 1)
    corpus_tokens = sum(supply.sources) if recipe.data.train else tokens
    disk = {
        "shards": corpus_tokens * (2 if config.vocab_size <= 1 << 16 else 4),
        "checkpoints": kept * checkpoint_bytes + 4 * (model.parameter_count() - model.trained_count()),
        "export": model.parameter_count() * (4 if train.precision == "fp32" else 2),
    }
    return {
        "memory": stages,
        "parameters": model.parameter_count(),
        "tokens": tokens,
        "epochs": tokens / sum(supply.sources) if recipe.data.train else None,
        "steps": steps,
        "flops": float(tokens * model.flops_per_token(train.shortlist)),
        "disk_gib": {name: size / GIB for name, size in disk.items()},
        "hardware": f"{train.ranks} x {machine.name}" + (f", {machine.gpu_memory / GIB:.0f} GiB" * bool(machine.gpus)),
        "mfu": mfu if machine.gpus else None,
        "hours": tokens / tokens_per_hour,
        "layout": train.model_dump(include={*layout.CHOSEN, "ranks", "precision", "batch_tokens"}),
    }

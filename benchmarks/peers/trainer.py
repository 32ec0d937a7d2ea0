"""Repeats one of our runs with transformers' `Trainer`, and peft if it has LoRA, and prints when each step ended."""

import json
import sys
import time
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

from pipeline.data.sharding.shards import Shards
from pipeline.formats.huggingface import their_config
from pipeline.train.checkpoints.checkpoint import result_of


class Stopwatch(TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: object, **__: object) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.step_ends.append(time.perf_counter())


def main(run: Path) -> None:
    checkpoint = result_of(run)
    train, config = checkpoint.recipe.train, checkpoint.state.model
    ids = Shards(Path(checkpoint.recipe.data.train[0].path)).training[0].read(0, train.steps * train.batch_tokens)
    rows = torch.from_numpy(ids.astype("int64")).view(-1, config.context)
    arguments = TrainingArguments(
        run / "peer",
        max_steps=train.steps,
        per_device_train_batch_size=train.micro_batch,
        gradient_accumulation_steps=train.batch_tokens // config.context // train.micro_batch,
        learning_rate=1e-3,
        optim="adamw_torch_fused",
        bf16=train.precision == "bf16",
        use_cpu=not torch.cuda.is_available(),
        torch_compile=train.compile,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_config(
        AutoConfig.for_model(**their_config(config, torch.float32), use_cache=False)
    )
    if lora := config.lora:
        import peft

        settings = {"r": lora.rank, "lora_alpha": lora.alpha, "lora_dropout": lora.dropout, "task_type": "CAUSAL_LM"}
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=checkpoint.recipe.lora.targets, **settings))
    stopwatch = Stopwatch()
    samples = [{"input_ids": row, "labels": row} for row in rows]
    Trainer(model, arguments, train_dataset=samples, callbacks=[stopwatch]).train()
    print(json.dumps(stopwatch.step_ends))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

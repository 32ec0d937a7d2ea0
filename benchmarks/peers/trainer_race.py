"""A transformers Llama under `Trainer`, for a fixed time that counts from the start of this process.

python -m benchmarks.peers.trainer_race SHARDS OUT SETTINGS_AS_JSON

It saves the model in OUT, and prints each step's end and loss.
"""

import json
import sys
import time
from pathlib import Path

import numpy as np
import psutil
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments, set_seed

from pipeline.data.sharding.shards import Shards
from pipeline.system import hardware

WARMUP_STEPS = 50
DECAY_SHARE = 0.6


class Windows(torch.utils.data.Dataset):
    def __init__(self, shards: Shards, context: int) -> None:
        self.text, self.context = shards.training[0], context

    def __len__(self) -> int:
        return self.text.tokens // self.context

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        ids = torch.from_numpy(self.text.read(index * self.context, self.context).astype(np.int64))
        return {"input_ids": ids, "labels": ids}


class Clock(TrainerCallback):
    def __init__(self, budget: float, most_steps: int) -> None:
        self.budget, self.most_steps = budget, most_steps
        self.began = psutil.Process().create_time()
        self.ends: list[float] = []

    def left(self) -> float:
        """The share of the steps that is still to come: by the time, or by the text if that ends first."""
        spent = (self.ends[-1] - self.ends[0]) / max(self.budget - self.ends[0], 1e-9) if self.ends else 0
        return max(1 - max(spent, len(self.ends) / self.most_steps), 0)

    def rate(self, step: int) -> float:
        return min((step + 1) / WARMUP_STEPS, self.left() / DECAY_SHARE, 1)

    def on_step_end(self, _: object, __: object, control: object, **___: object) -> None:
        self.ends.append(time.time() - self.began)
        control.should_training_stop |= self.ends[-1] >= self.budget


def main(shards: Shards, out: Path, settings: dict) -> None:
    hardware.keep_freed_memory()
    set_seed(settings["seed"])
    machine, width, context = hardware.detect(), settings["width"], settings["context"]
    model = LlamaForCausalLM(
        LlamaConfig(
            vocab_size=shards.manifest.vocab_size,
            hidden_size=width,
            intermediate_size=3 * width,
            num_hidden_layers=settings["layers"],
            num_attention_heads=width // settings["head_width"],
            max_position_embeddings=context,
            bos_token_id=None,
            eos_token_id=shards.manifest.end_id,
            use_cache=False,
        )
    )
    windows, rows = Windows(shards, context), settings["batch_tokens"] // context
    clock = Clock(settings["seconds"], len(windows) // rows)
    arguments = TrainingArguments(
        out,
        num_train_epochs=1,
        per_device_train_batch_size=rows,
        dataloader_drop_last=True,
        dataloader_num_workers=2 * bool(machine.gpus),
        bf16=machine.has_bf16,
        use_cpu=not machine.gpus,
        torch_compile=settings["compile"],
        seed=settings["seed"],
        logging_steps=10,
        logging_nan_inf_filter=False,  # It would wait for the device at every step.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    optimizer = torch.optim.AdamW(model.parameters(), settings["lr"], (0.9, 0.95), weight_decay=0.1, fused=True)
    optimizers = optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, clock.rate)
    trainer = Trainer(model.to(arguments.device), arguments, None, windows, callbacks=[clock], optimizers=optimizers)
    trainer.train()
    model.save_pretrained(out)
    shards.tokenizer.reference.save(str(out / "tokenizer.json"))
    curve = [(clock.ends[line["step"] - 1], line["loss"]) for line in trainer.state.log_history if "loss" in line]
    print(json.dumps({"seconds": clock.ends[-1], "tokens": len(clock.ends) * rows * context, "curve": curve}))


if __name__ == "__main__":
    main(Shards(Path(sys.argv[1])), Path(sys.argv[2]), json.loads(sys.argv[3]))

"""The jobs of our commands, done with transformers.

python -m benchmarks.peers.transformers_jobs JOB ARGUMENT...
"""

import json
import sys
from pathlib import Path

import torch
import torch.nn.functional as F
import transformers

BATCH = 8


def texts_in(corpus: str) -> list[str]:
    return [json.loads(line)["text"] for line in Path(corpus).read_text().splitlines()]


def load(folder: str) -> tuple:
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(folder)


def outline(folder: str) -> torch.nn.Module:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.from_pretrained(folder))


@torch.inference_mode()
def summed_loss(model, tokenizer, corpus: str, context: int) -> tuple[float, int]:
    """Nats and tokens, in batches that are sorted by length."""
    led = [torch.tensor([tokenizer.eos_token_id, *ids]) for ids in tokenizer(texts_in(corpus)).input_ids]
    windows = [ids[first : first + context + 1] for ids in led for first in range(0, len(ids) - 1, context)]
    windows.sort(key=len)
    nats = 0.0
    for first in range(0, len(windows), BATCH):
        batch = torch.nn.utils.rnn.pad_sequence(windows[first : first + BATCH], True, padding_value=-100)
        logits = model(batch[:, :-1].clamp(min=0), use_cache=False).logits
        nats += F.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten(), reduction="sum").item()
    return nats, sum(len(ids) - 1 for ids in led)


def score(folder: str, corpus: str) -> None:
    model, tokenizer = load(folder)
    nats, tokens = summed_loss(model, tokenizer, corpus, model.config.max_position_embeddings)
    print(json.dumps({"loss": nats / tokens}))


def generate(folder: str, prompt: str, tokens: str) -> None:
    model, tokenizer = load(folder)
    inputs = tokenizer(prompt, return_tensors="pt")
    ids = model.generate(**inputs, do_sample=False, max_new_tokens=int(tokens))[0, inputs.input_ids.shape[1] :]
    print(json.dumps({"ids": ids.tolist()}))


def export(folder: str, out: str) -> None:
    for part in load(folder):
        part.save_pretrained(out)


def predict(folder: str, corpus: str) -> None:
    classifier = transformers.pipeline("text-classification", folder, device="cpu")
    print(json.dumps(classifier(texts_in(corpus), batch_size=BATCH, truncation=True)))


def inspect(folder: str) -> None:
    for name, parameter in outline(folder).named_parameters():
        print(name, list(parameter.shape), parameter.numel())


def plan(folder: str) -> None:
    from deepspeed.runtime.zero.stage3 import estimate_zero3_model_states_mem_needs_all_live
    from deepspeed.runtime.zero.stage_1_and_2 import estimate_zero2_model_states_mem_needs_all_live

    estimate_zero2_model_states_mem_needs_all_live(model := outline(folder), num_gpus_per_node=8)
    estimate_zero3_model_states_mem_needs_all_live(model, num_gpus_per_node=8)


def run(like: str, corpus: str, out: str, steps: str, rows: str) -> None:
    """From text to a saved model of the shape that `like` has, with a tokenizer of its own."""
    import datasets

    config = transformers.AutoConfig.from_pretrained(like, use_cache=False)
    records = datasets.load_dataset("json", data_files=corpus, split="train", cache_dir=f"{out}/cache")
    texts = (batch["text"] for batch in records.iter(1000))
    tokenizer = transformers.AutoTokenizer.from_pretrained(like).train_new_from_iterator(texts, config.vocab_size)

    def cut(batch: dict) -> dict:
        ids = [token for text in tokenizer(batch["text"]).input_ids for token in (*text, tokenizer.eos_token_id)]
        size = config.max_position_embeddings
        windows = [ids[first : first + size] for first in range(0, len(ids) - size, size)]
        return {"input_ids": windows, "labels": windows}

    arguments = transformers.TrainingArguments(
        out,
        max_steps=int(steps),
        per_device_train_batch_size=int(rows),
        use_cpu=not torch.cuda.is_available(),
        report_to="none",
    )
    model = transformers.AutoModelForCausalLM.from_config(config)
    windows = records.map(cut, batched=True, remove_columns="text")
    trainer = transformers.Trainer(model, arguments, train_dataset=windows, processing_class=tokenizer)
    trainer.train()
    trainer.save_model()


if __name__ == "__main__":
    jobs = score, generate, export, predict, inspect, plan, run
    {job.__name__: job for job in jobs}[sys.argv[1]](*sys.argv[2:])

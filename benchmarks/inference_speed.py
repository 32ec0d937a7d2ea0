"""`generate` and `eval --text` beside transformers, on the same models and cores, in fp32 on a CPU.

python -m benchmarks.inference_speed [MODEL]...

Each side is timed once its model is loaded, in a process of its own.
"""

import json
import sys
import time
from itertools import islice
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import torch

from benchmarks.common import FROMZERO, source_texts, timed

PUBLISHED = ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"]
SMALL = ["model.layers=6", "model.width=256", "model.context=512", "tokenizer.vocab_size=8192"]
PROMPT = "def parse_arguments(parser, values):\n    result = {}\n    for name in"
NEW_TOKENS = 100
CONTEXT = 512
ROUNDS = 3


def ours(folder: str, corpus: str) -> tuple[float, float, float]:
    """Tokens a second in generating and in scoring, and the loss."""
    from pipeline.data.reading.inputs import find_inputs
    from pipeline.data.reading.model import Reading
    from pipeline.evaluate.generate import Sampling, Writer
    from pipeline.evaluate.text import evaluate
    from pipeline.formats.locate import open_model

    stored = open_model(folder)
    model = stored.load()
    type(stored).load = lambda _: model
    stored.tokenizer.encode(PROMPT)  # which loads the encoder
    start = time.perf_counter()
    figures = evaluate(stored, find_inputs([corpus], Reading()), CONTEXT)
    scored = time.perf_counter()
    stored.tokenizer.end_id = -1  # Both sides write to the full length.
    (new,) = Writer(stored).write_all([PROMPT], Sampling(temperature=0.8, seed=0, max_tokens=NEW_TOKENS), 1)
    return len(new.ids) / (time.perf_counter() - scored), figures["tokens"] / (scored - start), figures["loss"]


@torch.inference_mode()
def theirs(folder: str, corpus: str) -> tuple[float, float, float]:
    from benchmarks.peers.transformers_jobs import load, summed_loss

    model, tokenizer = load(folder)
    for parameter in model.parameters():
        parameter.sum()  # Loading is lazy, and is not what is timed.
    start = time.perf_counter()
    nats, tokens = summed_loss(model, tokenizer, corpus, CONTEXT)
    scored = time.perf_counter()
    lengths = {"min_new_tokens": NEW_TOKENS, "max_new_tokens": NEW_TOKENS}
    model.generate(**tokenizer(PROMPT, return_tensors="pt"), do_sample=True, temperature=0.8, **lengths)
    return NEW_TOKENS / (time.perf_counter() - scored), tokens / (scored - start), nats / tokens


def compare(name: str, folder: Path, corpus: Path) -> None:
    rounds = {"ours": [], "theirs": []}
    for _ in range(ROUNDS):
        for side, measured in rounds.items():
            timing = timed(sys.executable, "-m", "benchmarks.inference_speed", "--", side, folder, corpus)
            measured.append((*json.loads(timing.stdout), timing.peak_bytes / 1e6))
    medians = (map(median, zip(*measured, strict=True)) for measured in rounds.values())
    generating, scoring, losses, peaks = zip(*medians, strict=True)
    if abs(losses[0] - losses[1]) > 1e-3:
        raise SystemExit(f"The losses differ: {losses}.")
    print(f"{name}: {peaks[0]:.0f} against {peaks[1]:.0f} MB")
    for task, (rate, peer_rate) in {"generate": generating, "eval": scoring}.items():
        print(f"  {task:<9}{rate:8.1f} against {peer_rate:7.1f} tokens/s{rate / peer_rate:6.2f} x", flush=True)


def main(names: list[str]) -> None:
    with TemporaryDirectory() as scratch:
        folder, corpus = Path(scratch, "model"), Path(scratch, "text.jsonl")
        for name in names or ["small", *PUBLISHED]:
            texts = islice(source_texts(2500), 80 if name == "small" else 8)
            corpus.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            model = Path(scratch, "run") if name == "small" else name
            if name == "small":
                brief = "train.steps=20", "train.batch_tokens=1024", "train.eval_tokens=512"
                timed(*FROMZERO, "train", *SMALL, *brief, "data.train=python:stdlib", f"out={model}")
            timed(*FROMZERO, "export", model, "--out", folder, "--dtype", "f32")
            compare(name, folder, corpus)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--"]:
        print(json.dumps({"ours": ours, "theirs": theirs}[sys.argv[2]](*sys.argv[3:])))
    else:
        main(sys.argv[1:])

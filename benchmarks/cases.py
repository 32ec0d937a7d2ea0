"""Each command's job, as the command line, make and a peer do it, on inputs of a given scale."""

import json
import shutil
import sys
from collections.abc import Callable
from functools import cached_property, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from benchmarks.common import DATATROVE, FROMZERO, metrics_of, source_texts, timed, write_corpus, write_gpt2
from pipeline.data.tokenizing.bpe import SPLIT_PATTERN

PAGE_CHARACTERS = 4000
CORPUS_MB = 8
VOCAB_SIZE = 8192
BATCH_TOKENS, CONTEXT = 2048, 512
# By scale: models of about 10 and 100 million parameters.
SHAPES = {1: ["model.layers=7", "model.width=256"], 10: ["model.layers=12", "model.width=768"]}
BRIEF = [f"model.context={CONTEXT}", "train.eval_tokens=512", "train.precision=fp32", "train.compile=false"]
LLAMA = ["model.family=llama", *BRIEF]
PROMPT = "def parse_arguments(parser, values):"


class Case(NamedTuple):
    """Every side writes to `Inputs.out`, if anywhere."""

    size: str
    ours: list
    make: list | None = None
    peer: str = ""
    theirs: list | None = None
    alike: str | None = None  # a figure that both sides print as JSON, and must agree on
    exit_code: int = 0
    reset: Callable[[], object] = lambda: None


def peer(name: str, *arguments: object) -> list:
    return [sys.executable, "-m", f"benchmarks.peers.{name}", *arguments]


def make(target: str, *arguments: object, **variables: object) -> list:
    named = variables | {"ARGS": " ".join(map(str, arguments)), "VENV": sys.prefix}
    given = (f"{name}={value}" for name, value in named.items())
    return ["make", "--silent", f"--old-file={sys.prefix}/.runtime", target, *given]


class Inputs:
    """Each is made when it is first needed."""

    def __init__(self, folder: Path, scale: int) -> None:
        self.folder, self.scale, self.out = folder / str(scale), scale, folder / "out"
        self.folder.mkdir(exist_ok=True)
        self.small = self if scale == 1 else Inputs(folder, 1)

    def records(self, name: str, count: int, characters: int, record: Callable[[str], dict]) -> Path:
        texts = islice(filter(str.strip, source_texts(characters)), count)
        (self.folder / name).write_text("".join(json.dumps(record(text)) + "\n" for text in texts))
        return self.folder / name

    def trained(self, name: str, *recipe: object) -> Path:
        timed(*FROMZERO, "run", *recipe, "train.steps=1", "train.batch_tokens=512", f"out={self.folder / name}")
        return self.folder / name

    @cached_property
    def corpus(self) -> Path:
        """datatrove gives each file to one core."""
        (self.folder / "corpus").mkdir(exist_ok=True)
        texts = source_texts(PAGE_CHARACTERS)
        for number in range(4):
            write_corpus(self.folder / "corpus" / f"{number}.jsonl", texts, self.scale * CORPUS_MB * 10**6 // 4)
        return self.folder / "corpus"

    @cached_property
    def run(self) -> Path:
        data = f"data.train={self.small.corpus}", f"tokenizer.vocab_size={VOCAB_SIZE}"
        return self.trained("run", *LLAMA, *SHAPES[self.scale], *data)

    @property
    def corpus_size(self) -> str:
        return f"{self.scale * CORPUS_MB} MB"

    @property
    def model_size(self) -> str:
        return f"{json.loads((self.run / 'run.json').read_text())['parameters'] / 1e6:.0f}M parameters"


def clean(given: Inputs) -> Case:
    corpus, out = given.corpus, given.out
    by_make = make("clean-text", f"out={out}", "clean=true", RECIPE=f"data.train={corpus}")
    theirs = [*DATATROVE, "clean", corpus, out]
    return Case(given.corpus_size, ["clean", corpus, "--out", out], by_make, "datatrove's MinHash", theirs)


def tokenizer(given: Inputs) -> Case:
    corpus, out, size = given.corpus, given.out, 32_768
    by_make = make("tokenizer", f"out={out}", f"tokenizer.vocab_size={size}", RECIPE=f"data.train={corpus}")
    theirs = peer("rustbpe_train", corpus / "*.jsonl", out, size - 1, SPLIT_PATTERN)
    return Case(given.corpus_size, ["tokenizer", corpus, "--out", out], by_make, "rustbpe", theirs)


def shard(given: Inputs) -> Case:
    corpus, out, gpt2 = given.corpus, given.out, write_gpt2(given.folder)
    by_make = make("shard", f"out={out}", f"tokenizer.name={gpt2}", RECIPE=f"data.train={corpus}")
    theirs = peer("datasets_map", corpus / "*.jsonl", gpt2 / "ranks.json", out)
    ours = ["shard", corpus, "--tokenizer", gpt2, "--out", out]
    return Case(given.corpus_size, ours, by_make, "`datasets.map` with tiktoken", theirs)


def training(given: Inputs, data: Path) -> tuple[int, list[str]]:
    steps = 3 * given.scale
    budget = f"train.steps={steps}", f"train.batch_tokens={BATCH_TOKENS}", "train.decay=0"
    return steps, [f"data.train={data}", *LLAMA, *SHAPES[1], *budget]


def train(given: Inputs, optimizer: str) -> Case:
    """The peer repeats a run of ours, always with AdamW."""
    steps, recipe = training(given, given.small.run / "shards")
    recipe.append(f"train.optimizer={optimizer}")
    timed(*FROMZERO, "train", *recipe, "train.stop_at=1", f"out={given.folder / optimizer}")
    by_make = make("train", *recipe, RECIPE=f"out={given.out}")
    theirs = peer("trainer", given.folder / optimizer)
    return Case(f"{steps} steps", ["train", *recipe, f"out={given.out}"], by_make, "`Trainer`", theirs)


def run(given: Inputs) -> Case:
    steps, recipe = training(given, given.corpus)
    recipe.append(f"tokenizer.vocab_size={VOCAB_SIZE}")
    files = given.small.run / "export", given.corpus / "*.jsonl", given.out
    theirs = peer("transformers_jobs", "run", *files, steps, BATCH_TOKENS // CONTEXT)
    ours, by_make = ["run", *recipe, f"out={given.out}"], make("run", *recipe, RECIPE=f"out={given.out}")
    return Case(f"{given.corpus_size}, {steps} steps", ours, by_make, "tokenizers, datasets and `Trainer`", theirs)


def finished_run(given: Inputs) -> Case:
    recipe = given.run / "recipe.yaml"
    return Case(given.model_size, ["run", recipe], make("run", RECIPE=recipe))


def plan(given: Inputs) -> Case:
    recipe, theirs = given.run / "recipe.yaml", peer("transformers_jobs", "plan", given.run / "export")
    by_make = make("plan", "--gpus=8", RECIPE=recipe)
    return Case(given.model_size, ["plan", recipe, "--gpus=8"], by_make, "DeepSpeed's estimates", theirs)


def submit(given: Inputs) -> Case:
    recipe = f"data.train={given.corpus}", f"out={given.out}", "--dry-run"
    return Case(given.corpus_size, ["submit", "llama-1b", *recipe], make("submit", *recipe, RECIPE="llama-1b"))


def export(given: Inputs) -> Case:
    """make exports into the run, so it has a copy to itself."""
    copy = shutil.copytree(given.run, given.folder / "copy")
    return Case(
        given.model_size,
        ["export", given.run, "--out", given.out],
        make("export", f"out={copy}", RECIPE=copy / "recipe.yaml"),
        "`from_pretrained`, `save_pretrained`",
        peer("transformers_jobs", "export", given.run / "export", given.out),
        reset=lambda: shutil.rmtree(copy / "export", ignore_errors=True),
    )


def gguf(given: Inputs) -> Case:
    return Case(given.model_size, ["export", given.run, "--out", given.out / "model.gguf", "--dtype=q8_0"])


def eval_text(given: Inputs) -> Case:
    model, count = given.small.run, 5 * given.scale
    text = given.records("text.jsonl", count, PAGE_CHARACTERS, lambda text: {"text": text})
    ours, by_make = ["eval", model, "--text", text, "--json"], make("eval", MODEL=model, TEXT=text)
    theirs = peer("transformers_jobs", "score", model / "export", text)
    return Case(f"{count} pages", ours, by_make, "a transformers loop", theirs, alike="loss")


def eval_tasks(given: Inputs) -> Case:
    def question(text: str) -> dict:
        return {"query": text[:100], "choices": [f"{text[100:]}.", f"{text[:100:-1]}!"], "gold": 0}

    model, count = given.small.run, 50 * given.scale
    quiz = given.records("quiz.jsonl", count, 130, question)
    task = {"task": "quiz", "dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(quiz)}}}
    task["dataset_kwargs"]["cache_dir"] = str(given.out)
    task |= {"test_split": "test", "output_type": "multiple_choice"}
    task |= {"doc_to_text": "query", "doc_to_choice": "choices", "doc_to_target": "gold"}
    (file := given.folder / "quiz.yaml").write_text(json.dumps(task))
    theirs = [sys.executable, "-m", "lm_eval", "--tasks", file, "--device=cpu", "--batch_size=16"]
    theirs += ["--model_args", f"pretrained={model / 'export'},dtype=float32"]
    ours, by_make = ["eval", model, "--tasks", file], make("eval", "--tasks", file, MODEL=model)
    return Case(f"{count} questions", ours, by_make, "`lm_eval` with transformers", theirs)


def generate(given: Inputs) -> Case:
    model, count = given.small.run, 48 * given.scale
    options = "--temperature=0", f"--max-tokens={count}", "--json"
    ours, by_make = (
        ["generate", model, "--prompt", PROMPT, *options],
        make("generate", *options, MODEL=model, PROMPT=PROMPT),
    )
    theirs = peer("transformers_jobs", "generate", model / "export", PROMPT, count)
    return Case(f"{count} tokens", ours, by_make, "transformers", theirs, alike="ids")


def predict(given: Inputs) -> Case:
    count = 100 * given.scale
    texts = given.records("labelled.jsonl", count, 200, lambda text: {"text": text, "label": "(" in text})
    model = given.trained("classifier", f"data.train={texts}", "data.label=label", *BRIEF, *SHAPES[1])
    by_make, theirs = (
        make("predict", MODEL=model, TEXT=texts),
        peer("transformers_jobs", "predict", model / "export", texts),
    )
    return Case(f"{count:,} texts", ["predict", model, texts], by_make, "transformers' `pipeline`", theirs)


def report(given: Inputs) -> Case:
    """One step's line, repeated."""
    copy, count = shutil.copytree(given.small.run, given.folder / "long"), 100_000 * given.scale
    (line,) = metrics_of(copy)
    lines = (line | {"step": n, "tokens": 512 * n, "seconds": n, "loss": 1 + n**-0.3} for n in range(1, count + 1))
    (copy / "metrics.jsonl").write_text("".join(json.dumps(each) + "\n" for each in lines))
    theirs = peer("pandas_plots", copy / "metrics.jsonl", given.out)
    return Case(f"{count:,} steps", ["report", copy], make("report", MODEL=copy), "pandas and Matplotlib", theirs)


def inspect(given: Inputs) -> Case:
    theirs = peer("transformers_jobs", "inspect", given.run / "export")
    return Case(given.model_size, ["inspect", given.run], make("inspect", MODEL=given.run), "transformers", theirs)


CASES = {
    "run": run,
    "clean": clean,
    "tokenizer": tokenizer,
    "shard": shard,
    "train, Muon": partial(train, optimizer="muon"),
    "train, AdamW": partial(train, optimizer="adamw"),
    "plan": plan,
    "submit --dry-run": submit,
    "export": export,
    "export --format gguf": gguf,
    "eval --text": eval_text,
    "eval --tasks": eval_tasks,
    "generate": generate,
    "predict": predict,
    "report": report,
    "inspect": inspect,
    "run, finished": finished_run,
}
# These have no input to scale.
INSTANT = {
    "run, with a mistake": Case("", ["run", "demo", "train.token=1"], make("run", "train.token=1"), exit_code=2),
    "schema": Case("", ["schema"]),
    "--help": Case("", ["--help"]),
}

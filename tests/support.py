"""What the tests share: made-up text, a small recipe, and ways to run the commands."""

import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from click.testing import CliRunner

from pipeline.cli import main
from pipeline.recipe.load import load_recipe
from pipeline.train.checkpoints.checkpoint import newest

ROOT = Path(__file__).parents[1]
BIN = Path(sys.executable).parent
AWKWARD_TEXTS = [
    "Plain English, isn't it? They'LL pay $1,234.50.",
    "def f(x):\r\n\treturn  x **  2   \n\n\n",
    "తెలుగు భాష తియ్యదనం, हिन्दी, 日本語。",
    "👩‍👩‍👧 cafe\u0301 \ufb01 \u00a0\u2028\u0085\x00\ufeff end",
    "a <|endoftext|> b <s></s> [SEP]",
    "   ",
]
TINY = {
    "model.layers": 2,
    "model.width": 32,
    "model.heads": 4,
    "model.context": 16,
    "model.dropout": 0,
    "train.batch_tokens": 112,  # Seven sequences divide among neither the ranks nor the passes.
    "train.steps": 20,
    "train.precision": "fp32",
    "train.compile": "false",
    "train.eval_tokens": 400,
}


def shared_file(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        pytest.skip(f"needs the public text ../shared/data/{name}")
    return path


def hub_file(repository, name="tokenizer.json"):
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, name))
    except Exception as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"needs a download of {repository} ({type(error).__name__})")


def program(name):
    found = next(ROOT.glob(f".runtimes/*/bin/{name}"), None) or shutil.which(name)
    return found or pytest.skip(f"needs {name}: `make runtimes` installs it from conda-forge")


def documents(count, seed=0, sentences=6):
    """Text with a grammar to learn, and enough chance in it that no two documents are equal."""
    chance = random.Random(seed)
    names = ["Ada", "Bo", "Cyrus", "Dara", "Eli", "Fern", "Gus", "Hana"]
    verbs = ["paints", "carries", "finds", "mends", "sells", "hides"]
    things = ["boats", "lamps", "kettles", "maps", "violins", "baskets", "clocks"]

    def sentence():
        name = chance.choice(names)
        return f"{name} {chance.choice(verbs)} {chance.randrange(999)} {chance.choice(things)}, says {name}."

    return ["\n".join(sentence() for _ in range(chance.randint(2, 2 * sentences))) for _ in range(count)]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return path


def read_jsonl(*paths):
    return [json.loads(line) for path in paths for line in path.read_bytes().splitlines()]


def settings(*layers):
    merged = {key: value for layer in layers for key, value in layer.items()}
    return [f"{key}={value}" for key, value in merged.items()]


def invoke(*arguments, exit_code=0):
    """Runs a command in this process."""
    result = CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def report(*arguments):
    return json.loads(invoke(*arguments, "--json").stdout)


def dumped(shards):
    return [json.loads(line) for line in invoke("inspect", shards.folder, "--dump").stdout.splitlines()]


def refusal(*arguments):
    return invoke(*arguments, exit_code=2).stderr


def spawn(*command, exit_code=0, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=580, **options)
    assert result.returncode == exit_code, result.stdout + result.stderr
    return result


def fromzero(*arguments, **options):
    """Runs a command in a process of its own, as any that trains needs."""
    return spawn(sys.executable, "-m", "pipeline", *arguments, **options)


def metrics(run):
    return read_jsonl(run / "metrics.jsonl")


def weights(run):
    checkpoint = newest(run)
    return {name: checkpoint.weight(name) for name in checkpoint.state.shapes}


def largest_difference(first, second):
    assert first.keys() == second.keys()
    return torch.stack([(first[name] - second[name]).abs().max() for name in first]).max().item()


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and "lock" not in path.name}


def stock(folder, **options):
    """An export, as stock transformers loads it."""
    import transformers

    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, loading = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True, **options)
    assert not any(loading.values()), loading
    return model.eval().requires_grad_(False), transformers.AutoTokenizer.from_pretrained(folder)


def assert_same_run(first, second):
    assert largest_difference(weights(first), weights(second)) == 0
    circumstances = "seconds", "peak_memory", "mfu", "data_wait", "resumed"
    untimed = [[line | dict.fromkeys(circumstances) for line in metrics(run)] for run in (first, second)]
    assert untimed[0] == untimed[1]


def heldout_texts(shards, source=0):
    return [shards.tokenizer.decode(ids.tolist()) for ids in shards.heldout_documents(source)]


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    path.write_bytes(data)


def load(*arguments):
    return load_recipe([str(argument) for argument in arguments], complete=False)

"""The README's commands, and the guide to adding a family and an optimizer. test_install.py runs the tutorial."""

import os
import shutil
import sys
from functools import partial

import pytest
from manual import blocks
from support import BIN, ROOT, TINY, documents, fromzero, metrics, settings, spawn

pytestmark = pytest.mark.slow


def test_the_readmes_commands_run(tmp_path):
    """At a tiny size, and with no cluster. `.ci/run` has the first two, `make demo` and `make test`."""
    (tmp_path / "corpus").mkdir()
    for name in ("book.txt", "other.txt", "corpus/a.txt"):
        (tmp_path / name).write_text("\n".join(documents(60)))
    (tmp_path / "my.yaml").write_text("out: made\ndata:\n  train: book.txt\n")
    (tmp_path / ".venv").symlink_to(BIN.parent)
    tiny = " ".join(settings(TINY, {"model.kv_heads": 2, "model.ffn_width": 64, "tokenizer.vocab_size": 300}))
    script = f"""
        fromzero() {{
            case $1 in
                run) command fromzero "$@" {tiny} ;;
                submit) command fromzero "$@" {tiny} --dry-run ;;
                *) command fromzero "$@" ;;
            esac
        }}
        make() {{ command make -f '{ROOT}/Makefile' -o .venv/.runtime "$1" "$2" "$3 {tiny} train.tokens=null"; }}
    """
    printed = spawn("bash", "-euc", script + "".join(blocks("README.md")[1:]), cwd=tmp_path).stdout
    assert "Once upon a time" in printed and "bpb" in printed and "#SBATCH --nodes=4" in printed
    assert all((tmp_path / name).exists() for name in ("mine.gguf", "runs/llama-150m/export", "made/checkpoints"))
    spawn(sys.executable, "-c", *blocks("README.md", "python"), cwd=tmp_path)


def test_a_family_and_an_optimizer_are_one_file_each(shards_folder, tmp_path):
    for package in ("models", "pipeline", "configs"):
        shutil.copytree(ROOT / package, tmp_path / package)
    for code in blocks("docs/architecture.md", "python"):
        (tmp_path / code.splitlines()[0].removeprefix("# ")).write_text(code)

    changed = partial(fromzero, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path)})
    new = {"data.train": shards_folder, "out": "run", "model.family": "parallel", "train.optimizer": "signum"}
    assert "there is no export" in changed("run", *settings(TINY, new, {"train.ranks": 2})).stderr
    log = metrics(tmp_path / "run")
    assert log[-1]["val_loss"] < log[0]["loss"] - 1 and (tmp_path / "run" / "report.html").is_file()
    assert "bpb" in changed("eval", "run").stdout
    assert changed("generate", "run", "--prompt", "Ada").stdout.startswith("Ada")

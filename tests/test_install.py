"""Installed outside the checkout, the tutorial and the shipped demo run."""

import csv
import gzip
import json
import os
import re
import shutil
import sys
from pathlib import Path

import pytest
from manual import blocks
from support import ROOT, documents, program, read_jsonl, shared_file, spawn

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    spawn(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


def install(environment, package):
    spawn(environment / "pip", "uninstall", "--yes", "fromzero")
    spawn(environment / "pip", "install", "--use-pep517", "--constraint", ROOT / "constraints.txt", package)


@pytest.fixture(scope="module")
def from_wheel(environment, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    spawn(environment / "pip", "wheel", "--no-deps", "--wheel-dir", folder, ROOT)
    install(environment, *folder.glob("*.whl"))
    return environment


def write_untidy_folder(folder):
    poems = [record["text"] for record in read_jsonl(shared_file("telugu/poems.jsonl"))[:2400]]
    (folder / "old").mkdir(parents=True)
    lines = [json.dumps({"text": text}) for text in [*poems[:1500], poems[0], "", *documents(20)]]
    (folder / "poems.jsonl.gz").write_bytes(gzip.compress("\n".join([*lines, '{"text": "cut of']).encode()))
    with (folder / "sheet.csv").open("w", encoding="utf-8-sig", newline="") as sheet:
        csv.writer(sheet, delimiter=";").writerows([("No", "Text"), *enumerate(poems[1400:2200])])
    (folder / "old" / "Book 1.TXT").write_text("\n\n".join(poems[2200:]), encoding="utf-8-sig", newline="\r\n")
    (folder / "old" / "scan.pdf").write_bytes(b"%PDF-1.4")


def test_the_tutorial_runs_from_a_wheel(from_wheel, tmp_path):
    write_untidy_folder(tmp_path / "texts")
    script = "".join(blocks("docs/tutorial.md")).replace("minutes=10", "minutes=0.25")
    script = script.replace("-n 80", "-n 80 --ignore-eos")
    path = f"{from_wheel}:{Path(program('llama-completion')).parent}:/usr/bin:/bin"
    result = spawn("bash", "-euc", script, cwd=tmp_path, env=os.environ | {"PATH": path}, errors="replace", input="")
    dropped = json.loads((tmp_path / "clean" / "manifest.json").read_text())["account"]["dropped"]
    assert (dropped["bad"], dropped["empty"]) == (1, 1) and sum(dropped.values()) >= 123
    assert "Warning" not in result.stderr
    assert len(re.findall(r"[\u0c00-\u0c7f]", result.stdout[-80:])) > 10, result.stdout


def test_the_demo_runs_from_git(environment, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    install(environment, f"git+{ROOT.as_uri()}")
    (tmp_path / "models.py").write_text("raise SystemExit('this is a file of the user')")
    result = spawn(environment / "fromzero", "run", "demo", "train.steps=20", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["sample"].startswith("def ")
    assert (tmp_path / "runs" / "demo" / "export" / "config.json").is_file()

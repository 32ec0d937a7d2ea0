"""Installed outside the checkout, the shipped demo runs."""

import json
import shutil
import sys

import pytest
from support import ROOT, spawn

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("install")]


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    spawn(sys.executable, "-m", "venv", folder)
    yield folder / "bin"
    shutil.rmtree(folder)


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_demo_runs_from_an_install(environment, source, tmp_path):
    pip = environment / "pip"
    if source == "wheel":
        spawn(pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (package,) = tmp_path.glob("*.whl")
    elif (ROOT / ".git").exists():
        package = f"git+{ROOT.as_uri()}"
    else:
        pytest.skip("needs a git checkout")
    spawn(pip, "uninstall", "--yes", "fromzero")
    spawn(pip, "install", "--use-pep517", "--constraint", ROOT / "constraints.txt", package)
    (tmp_path / "models.py").write_text("raise SystemExit('this is a file of the user')")
    result = spawn(environment / "fromzero", "run", "demo", "train.steps=20", "--json", cwd=tmp_path)
    assert json.loads(result.stdout)["sample"].startswith("def ")
    assert (tmp_path / "runs" / "demo" / "export" / "config.json").is_file()

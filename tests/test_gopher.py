import json

import pytest
from support import ROOT, read_jsonl, shared_file, spawn

from pipeline.data.cleaning.gopher import quality_faults, repetition_faults

pytestmark = pytest.mark.slow


def test_each_rule_agrees_with_datatroves():
    pages, python = shared_file("web/c4_sample.jsonl"), ROOT / ".peers" / "bin" / "python"
    if not python.exists():
        pytest.skip("needs the environment that `make test-slow` installs datatrove in")
    passes = json.loads(spawn(python, "-m", "benchmarks.peers.datatrove_stages", "gopher", pages, cwd=ROOT).stdout)
    faults = [{*quality_faults(page["text"]), *repetition_faults(page["text"])} for page in read_jsonl(pages)]
    # datatrove has one setting for these two.
    faults = [{"symbols" if name in ("hash_signs", "ellipses") else name for name in names} for names in faults]
    assert set().union(*faults) <= passes.keys()
    for rule, theirs in passes.items():
        agreed = sum((rule not in names) == passed for names, passed in zip(faults, theirs, strict=True))
        print(rule, agreed, theirs.count(False))
        assert agreed >= 0.98 * len(faults), rule

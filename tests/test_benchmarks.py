"""The benchmarks that are meant for a GPU, kept in working order at a tiny size."""

import re
import sys

import pytest
import torch
from support import ROOT, spawn

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(torch.cuda.is_available(), reason="`make gpu-check` and `make gpu-race` run them at full size"),
]


def test_the_speed_report_runs_at_a_tiny_size():
    tiny = "model.layers=1", "model.width=32", "model.heads=4", "model.context=16", "train.batch_tokens=64"
    printed = spawn(sys.executable, "-m", "benchmarks.gpu_speed", *tiny, cwd=ROOT).stdout
    assert re.findall(r"^(\S+) +[1-9][\d,]* tokens/s", printed, re.MULTILINE) == ["gpt2-124m", "llama-1b"]


def test_the_race_runs_at_a_tiny_size():
    printed = spawn(sys.executable, "-m", "benchmarks.race", "--minutes", 0.3, cwd=ROOT).stdout
    scores = dict(re.findall(r"^(\S+) +seed 0 .* ([\d.]+) bits per byte", printed, re.MULTILINE))
    assert list(scores) == ["fromzero", "Trainer"]

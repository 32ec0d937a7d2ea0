"""The defaults, against published figures and on real text."""

import pytest
from support import fromzero, metrics, settings, shared_file

pytestmark = pytest.mark.slow


def test_nanogpts_shakespeare_loss_in_half_its_steps(tmp_path):
    """nanoGPT's README gives 1.88 after 2,000 steps of this shape, at one token per character."""
    text = shared_file("tinyshakespeare/input.txt").read_text()
    cut = int(0.9 * len(text))
    (tmp_path / "train.txt").write_text(text[:cut])
    (tmp_path / "val.txt").write_text(text[cut:])
    data = {"data.train": "train.txt", "data.val": "val.txt", "out": "run", "tokenizer.vocab_size": 257}
    shape = {"model.layers": 4, "model.heads": 4, "model.width": 128, "model.context": 64}
    fromzero("train", *settings(data, shape, {"train.batch_tokens": 12 * 64, "train.steps": 1000}), cwd=tmp_path)
    assert metrics(tmp_path / "run")[-1]["val_loss"] <= 1.88

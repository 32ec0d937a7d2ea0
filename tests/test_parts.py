"""Independent processes that share `clean` and `shard`."""

import subprocess
import time

import numpy as np
import pytest
from support import BIN, documents, invoke, refusal, report, write_jsonl

from pipeline.data.sharding.shards import Shards


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    """Six pieces, with copies and near copies from one to another."""
    pages = documents(2500, sentences=90)
    texts = [f"{text} {number // 2}" for number in range(6) for text in pages]
    return write_jsonl(tmp_path_factory.mktemp("large") / "large.jsonl", texts)


def three_parts_with_one_killed(command, pieces_folder):
    command = [BIN / "fromzero", *map(str, command), "--workers=1", "--part"]
    with subprocess.Popen([*command, "1/3"]) as victim:
        # One of its pieces is done, and it is writing the next.
        while len(list(pieces_folder.glob("*"))) < 2:
            assert victim.poll() is None
            time.sleep(0.001)
        victim.kill()
    parts = [subprocess.Popen([*command, f"{index}/3"], stderr=subprocess.PIPE, text=True) for index in (1, 2, 3)]
    printed = [part.communicate()[1] for part in parts]
    assert [part.returncode for part in parts] == [0, 0, 0], printed
    assert "1 of 2 pieces were already done" in printed[0]


def test_parts_shard_as_one_process_does(shard, large, tokenizer_folder, tmp_path):
    command = "shard", large, "--tokenizer", tokenizer_folder, "--out", tmp_path / "parts"
    three_parts_with_one_killed(command, tmp_path / "parts" / ".work" / "shard")
    assert "unfinished" in refusal("inspect", tmp_path / "parts")
    assert "6 of 6 pieces were already done" in invoke(*command).stderr
    parts, one = Shards(tmp_path / "parts"), shard(large)
    assert parts.manifest == one.manifest
    assert np.array_equal(*(each.sequence.read(0, len(one.sequence)) for each in (parts, one)))


def test_parts_clean_as_one_process_does(large, tmp_path):
    command = "clean", large, "--out", tmp_path / "parts"
    three_parts_with_one_killed(command, tmp_path / "parts" / ".work" / "scan")
    assert report(*command, "--match") == {"pieces": 6, "pieces_done": 0}
    for index in range(4):  # Pieces do not depend on the number of parts.
        invoke(*command, "--workers", 1, "--part", f"{index}/4")
    assert "write: 6 of 6 pieces were already done" in invoke(*command).stderr
    figures = report("clean", large, "--out", tmp_path / "one")
    assert figures["dropped"].keys() == {"exact_duplicate", "near_duplicate"}
    parts, one = (
        {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.json*")}
        for folder in (tmp_path / "parts", tmp_path / "one")
    )
    assert parts == one


def test_pieces_of_an_input_that_has_changed_are_redone(shard, tokenizer_folder, tmp_path, small_pieces):
    path = write_jsonl(tmp_path / "a.jsonl", documents(500))
    invoke(
        "shard", path, "--tokenizer", tokenizer_folder, "--out", tmp_path / "shards", "--part", "1/2", "--workers", 1
    )
    path.write_text(path.read_text().replace("Ada", "Ida"))
    assert shard(path).digest == shard(path, out="fresh").digest

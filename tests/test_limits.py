"""Input past a limit is refused, and awkward input below it is read, all within 2 GB."""

import gzip
import json
import os
import resource
import sys

import pytest
from support import fromzero, report

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces a cap on memory")


def capped(*arguments, **options):
    def cap():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))
        # Work that grew with the square of these inputs would take hours.
        resource.setrlimit(resource.RLIMIT_CPU, (60, 60))

    return fromzero(*arguments, preexec_fn=cap, env=os.environ | {"OMP_NUM_THREADS": "1"}, **options)


def endless(start, filler=b"a"):
    """Four gigabytes, in a few megabytes."""
    return gzip.compress(start) + gzip.compress(filler * ((16 << 20) // len(filler))) * 256


PAST = {
    "long.jsonl.gz": (lambda: endless(b'{"text": "'), "limit of 64 MiB"),
    "long.json.gz": (lambda: endless(b'[{"text": "'), "limit of 64 MiB"),
    "long.csv.gz": (lambda: endless(b'text\n"', b"a" * 99 + b"\n"), "limit"),
    "long.txt.gz": (lambda: endless(b""), "limit of 64 MiB"),
    "deep.jsonl": (lambda: b'{"text": "a", "b": ' + b"[" * 10**6 + b"]" * 10**6 + b"}", "1,000 levels"),
    "deep.json": (lambda: b"[" * 10**6, "1,000 levels"),
    "wide.jsonl": (lambda: b'{"text": "a", "b": [' + b"{}," * (20 << 20) + b"0]}", "5,000,000 values"),
    "wide.json.gz": (lambda: endless(b'[{"b": [', b"{}, "), "5,000,000 values"),
}


@pytest.mark.parametrize("name", PAST)
def test_a_record_past_a_limit_is_refused(tokenizer_folder, tmp_path, name):
    contents, cause = PAST[name]
    (tmp_path / name).write_bytes(contents())
    message = capped("shard", name, "--tokenizer", tokenizer_folder, "--out", "out", cwd=tmp_path, exit_code=2).stderr
    assert f"{name}, line " in message and cause in message


def test_a_huge_document_and_a_million_repeats_pass_through_every_stage(tmp_path):
    texts = [each * 1_000_000 for each in ("a", " ", "\n", "7", "!", "日", "a@", "1.")]
    texts.append(" ".join(map("word{}".format, range(4_300_000))))
    (tmp_path / "a.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    capped("clean", "a.jsonl", "--out", "clean", "--mask", "--workers", 1, cwd=tmp_path)
    capped("tokenizer", "clean", "--out", "tokenizer", "--vocab-size", 1000, cwd=tmp_path)
    capped("shard", "clean", "--tokenizer", "tokenizer", "--out", "shards", "--workers", 1, cwd=tmp_path)
    assert len(texts[-1]) > 50e6
    assert report("inspect", tmp_path / "shards")["documents"] == len(texts)

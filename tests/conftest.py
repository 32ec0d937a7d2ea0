import os

import pytest
from hypothesis import settings as property_settings
from support import documents, invoke, write_jsonl

from pipeline.data import pieces
from pipeline.data.reading import reader, streams
from pipeline.data.sharding.shards import Shards
from pipeline.data.tokenizing.sources import load_tokenizer

property_settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=60)
property_settings.register_profile("fuzz", database=None, deadline=None, max_examples=1500)
property_settings.load_profile(os.environ.get("HYPOTHESIS_PROFILE", "quick"))
# The command sets this before it imports torch, which forked ranks have already done.
os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_jsonl(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", documents(300))


@pytest.fixture(scope="session")
def tokenizer_folder(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    # An odd size: neither the ranks nor the head's alignment divide it.
    invoke("tokenizer", corpus, "--out", folder, "--vocab-size", 301)
    return folder


@pytest.fixture(scope="session")
def tokenizer(tokenizer_folder):
    return load_tokenizer(tokenizer_folder)


@pytest.fixture(scope="session")
def shards_folder(corpus, tokenizer_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    invoke("shard", corpus, "--tokenizer", tokenizer_folder, "--out", folder)
    return folder


@pytest.fixture
def shard(tokenizer_folder, tmp_path):
    def make(*arguments, out="shards", tokenizer=tokenizer_folder):
        invoke("shard", *arguments, "--tokenizer", tokenizer, "--out", tmp_path / out, "--workers", 1)
        return Shards(tmp_path / out)

    return make


@pytest.fixture
def small_pieces(monkeypatch):
    """Only for commands that run in this process."""
    monkeypatch.setattr(reader, "SPAN_BYTES", 20_000)
    monkeypatch.setattr(streams, "CHUNK_BYTES", 20_000)
    monkeypatch.setattr(pieces, "LEAST_PIECE_BYTES", 40_000)

import pytest
from hypothesis import settings as property_settings
from support import documents, invoke, write_jsonl

from pipeline.data.tokenizer_sources import load_tokenizer

property_settings.register_profile("quick", derandomize=True, database=None, deadline=None, max_examples=60)
property_settings.load_profile("quick")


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

"""One corpus, in every format and place, gives the same shards."""

import bz2
import csv
import gzip
import json
import lzma
import os

import fsspec
import pyarrow as pa
import pytest
from mock_hub import Handler, serving
from pyarrow import feather, parquet
from support import AWKWARD_TEXTS, documents, dumped, fromzero, invoke, refusal, write_jsonl

from pipeline.data import corpus as corpus_module
from pipeline.data.reading.streams import zstd
from pipeline.data.sharding.shards import Shards

# What other loaders turn into dates and nulls, and what ends a line only in Python's eyes.
TEXTS = [*documents(200), "2020-01-01", "NA", "null", 'say "so", then;\tgo', "a\u2028b\x0bc", *AWKWARD_TEXTS[2:5]]
RECORDS = [{"id": index, "text": text} for index, text in enumerate(TEXTS)]
LINES = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS).encode()
TABLE = pa.Table.from_pylist(RECORDS)


def write_csv(path, delimiter=",", encoding="utf-8"):
    with path.open("w", newline="", encoding=encoding) as file:
        csv.writer(file, delimiter=delimiter).writerows([("id", "text"), *enumerate(TEXTS)])


def write_files(folder):
    for index, text in enumerate(TEXTS):
        path = folder / f"{index // 100}" / f"{index:03d}.{'md' if index % 2 else 'txt'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)


def write_data_set(folder):
    import datasets

    other = datasets.Dataset.from_list([{"id": 0, "text": "of the test split"}])
    datasets.DatasetDict(train=datasets.Dataset(TABLE), test=other).save_to_disk(folder, num_shards={"train": 3})


def write_nested(path):
    parquet.write_table(pa.Table.from_pylist([{"page": {"body": text}} for text in TEXTS]), path)


FORMS = {
    "c4.json": (lambda path: path.write_bytes(LINES),),
    "a.json.gz": (lambda path: path.write_bytes(gzip.compress(LINES[:999]) + gzip.compress(LINES[999:])),),
    "a.jsonl.zst": (lambda path: path.write_bytes(zstd.compress(LINES[:999]) + zstd.compress(LINES[999:])),),
    "a.jsonl.xz": (lambda path: path.write_bytes(lzma.compress(LINES)),),
    "a.jsonl.bz2": (lambda path: path.write_bytes(bz2.compress(LINES)),),
    "array.json": (lambda path: path.write_text(json.dumps(RECORDS, indent=2)),),
    "strings.json": (lambda path: path.write_text(json.dumps(TEXTS)),),
    "a.csv": (write_csv,),
    "wide.csv": (lambda path: write_csv(path, ";", "utf-16"), "--encoding", "utf-16"),
    "a.tsv": (lambda path: write_csv(path, "\t"),),
    "a.parquet": (lambda path: parquet.write_table(TABLE, path, row_group_size=30),),
    "nested.parquet": (write_nested, "--field", "page.body"),
    "a.arrow": (lambda path: feather.write_feather(TABLE, path, chunksize=30),),
    "separated.txt": (lambda path: path.write_text("\n=====\n".join(TEXTS)), "--split", "====="),
    "paragraphs.txt": (lambda path: path.write_text("\n\n".join(TEXTS)), "--split", "paragraph"),
    "files": (write_files,),
    "saved": (write_data_set,),
}


@pytest.fixture
def expected(shard, tmp_path):
    shards = shard(write_jsonl(tmp_path / "plain.jsonl", TEXTS), out="expected")
    assert [document["text"] for document in dumped(shards)] == TEXTS
    return shards.digest


@pytest.mark.parametrize("name", FORMS)
def test_every_format_gives_identical_shards(shard, expected, tmp_path, name):
    write, *options = FORMS[name]
    write(tmp_path / name)
    assert shard(tmp_path / name, *options).digest == expected


@pytest.mark.parametrize("name", ["a.json.gz", "a.parquet", "files", "files/*/*"])
def test_an_object_store_gives_identical_shards(shard, expected, tmp_path, name):
    first = name.split("/")[0]
    FORMS[first][0](tmp_path / first)
    fsspec.filesystem("memory").put(str(tmp_path / first), f"/{tmp_path.name}/{first}", recursive=True)
    assert shard(f"memory://{tmp_path.name}/{name}").digest == expected


def test_a_data_set_on_the_hub_is_streamed(tokenizer_folder, expected, tmp_path):
    (tmp_path / "hub" / "data").mkdir(parents=True)
    parts = {"train-00000-of-00002": TABLE[:90], "train-00001-of-00002": TABLE[90:], "test-00000-of-00001": TABLE[:7]}
    for name, table in parts.items():
        parquet.write_table(table, tmp_path / "hub" / "data" / f"{name}.parquet")
    (tmp_path / "hub" / "README.md").write_text("A card.")
    with serving("lab/corpus", tmp_path / "hub") as endpoint:
        environment = os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "cache")}

        def shard(url, out, **options):
            arguments = "--tokenizer", tokenizer_folder, "--out", tmp_path / out
            return fromzero("shard", url, *arguments, env=environment, **options)

        shard("hf://datasets/lab/corpus", "train")
        shard("hf://lab/corpus?split=test", "test")
        assert "cannot be listed" in shard("hf://lab/absent", "absent", exit_code=2).stderr
    assert Shards(tmp_path / "train").digest == expected
    assert Shards(tmp_path / "test").summary()["documents"] == 7
    assert not list((tmp_path / "cache").rglob("*.parquet"))


def test_a_recipe_has_the_readers_settings_for_each_input(tmp_path):
    (tmp_path / "a.txt").write_text("café\nthé\n", encoding="cp1252")
    write_nested(tmp_path / "b.parquet")
    entries = f"[{{path: {tmp_path}/a.txt, split: line, encoding: cp1252}}, {tmp_path}/b.parquet]"
    recipe = f"data.train={entries}", "data.field=page.body", "tokenizer.vocab_size=280", f"out={tmp_path / 'run'}"
    invoke("run", *recipe, "--until", "shard")
    assert [each["text"] for each in dumped(Shards(tmp_path / "run" / "shards"))] == ["café", "thé", *TEXTS]


@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "c4.json"])
def test_a_missing_field_is_refused_with_those_that_there_are(tmp_path, name):
    FORMS[name][0](tmp_path / name)
    message = refusal("tokenizer", tmp_path / name, "--field", "body", "--out", tmp_path / "out")
    assert all(word in message for word in (name, "`body`", "id,", "--field"))


def test_a_huge_text_file_gets_a_hint(tokenizer_folder, tmp_path, monkeypatch):
    monkeypatch.setattr(corpus_module, "HUGE_DOCUMENT_BYTES", 1000)
    (tmp_path / "a.txt").write_text("\n".join(documents(50)))
    command = "shard", tmp_path / "a.txt", "--tokenizer", tokenizer_folder, "--out", tmp_path / "out"
    assert "give --split" in invoke(*command).stderr
    assert "give --split" not in invoke(*command, "--split", "line").stderr


@pytest.mark.parametrize("sent", [0, 0.5])
def test_a_download_that_breaks_off_makes_no_shards(corpus, tokenizer_folder, tmp_path, monkeypatch, sent):
    def answer(handler, status, body, headers):
        handler.send_response(status)
        handler.send_header("Content-Length", len(body))
        handler.end_headers()
        if handler.command == "GET":
            handler.wfile.write(body[: body.rfind(b"\n", 0, int(sent * len(body))) + 1])

    monkeypatch.setattr(Handler, "answer", answer)
    with serving("lab/corpus", corpus.parent) as endpoint:
        url, options = f"{endpoint}/lab/corpus/resolve/main/{corpus.name}", ("--tokenizer", tokenizer_folder)
        failure = invoke("shard", url, *options, "--out", tmp_path, "--skip-bad", exit_code=1).stderr
    assert f"{url} could not be read" in failure and not (tmp_path / "manifest.json").exists()

import os
import shutil
from itertools import islice

import numpy as np
import pytest
import tokenizers
import zarr
from support import (
    AWKWARD_TEXTS,
    TINY,
    documents,
    dumped,
    fromzero,
    heldout_texts,
    hub_file,
    invoke,
    refusal,
    report,
    settings,
    shared_file,
    snapshot,
    write_jsonl,
)

from pipeline.data import holdout
from pipeline.data.corpus import VAL
from pipeline.data.sharding.shards import Shards
from pipeline.errors import UserError
from pipeline.objectives.choosing import source_for
from pipeline.recipe.load import load_recipe
from pipeline.run.prepare import plan_run
from pipeline.train.ranks.world import World


def training_text(shards):
    return shards.tokenizer.decode(shards.training[0].read(0, shards.train_tokens).tolist())


def test_every_document_is_kept_in_order_with_the_references_ids(shard, tmp_path, tokenizer, small_pieces):
    book = "\n\n".join(documents(600, seed=1))
    (tmp_path / "book.txt").write_text(book)
    records = [*AWKWARD_TEXTS, *documents(300), book[:50_000]]
    write_jsonl(tmp_path / "records.jsonl", [None, *records, ""])
    shards = shard(tmp_path / "book.txt", tmp_path / "records.jsonl")
    expected = [{"text": text, "ids": tokenizer.reference.encode(text).ids} for text in [book, *records]]
    assert dumped(shards) == expected
    summary = report("inspect", shards.folder)
    assert summary["shards"] > 3
    assert (summary["documents"], summary["dropped"], summary["dtype"]) == (len(expected), {"empty": 2}, "uint16")
    assert summary["tokens"] == sum(len(document["ids"]) + 1 for document in expected)
    assert summary["tokens"] == summary["train_tokens"] + summary["heldout_tokens"]

    group = zarr.open(shards.folder, mode="r")
    stored = np.concatenate([group[each.path]["tokens"][:] for each in shards.manifest.shards])
    assert stored.tolist() == [token for document in expected for token in [*document["ids"], tokenizer.end_id]]


@pytest.mark.parametrize("repository", ["openai-community/gpt2", "google-bert/bert-base-uncased"])
def test_a_long_file_gets_the_ids_of_the_whole_from_other_tokenizers(shard, repository, small_pieces):
    path = shared_file("tinyshakespeare/input.txt")
    reference = tokenizers.Tokenizer.from_file(str(hub_file(repository)))
    shards = shard(path, tokenizer=repository)
    assert [ids.tolist() for ids in shards.documents()] == [
        reference.encode(path.read_text(), add_special_tokens=False).ids
    ]
    assert 0.04 < shards.summary()["heldout_tokens"] / shards.summary()["tokens"] < 0.07


def test_several_workers_make_the_same_shards_as_one(shard, tokenizer_folder, tmp_path):
    path = write_jsonl(tmp_path / "large.jsonl", documents(300, sentences=60) * 16)
    fromzero("shard", path, "--tokenizer", tokenizer_folder, "--out", tmp_path / "two", "--workers", 2)
    one = shard(path)
    assert len(one.manifest.shards) > 1
    assert Shards(tmp_path / "two").manifest == one.manifest

    with path.open("a") as file:
        file.write("broken\n")
    result = fromzero("shard", path, "--tokenizer", tokenizer_folder, "--out", tmp_path / "two", exit_code=2)
    assert "large.jsonl, line 4801" in result.stderr
    assert Shards(tmp_path / "two").digest == one.digest


def test_ids_past_16_bits_survive(shard, tmp_path):
    words = {f"w{index}": index for index in range(70_000)}
    wide = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w0"))
    wide.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    wide.save(str(tmp_path / "wide.json"))
    shards = shard(write_jsonl(tmp_path / "a.jsonl", ["w1 w65535 w65536", "w69999"]), tokenizer=tmp_path / "wide.json")
    assert shards.summary()["dtype"] == "uint32"
    assert shards.sequence.read(0, 6).tolist() == [1, 65_535, 65_536, 70_000, 69_999, 70_000]


def test_held_out_documents_go_by_content_and_are_never_trained_on(shard, tmp_path):
    texts = [f"<{text}>" for text in documents(400)]
    plain = shard(write_jsonl(tmp_path / "a.jsonl", texts), out="a")
    shuffled_twice = shard(write_jsonl(tmp_path / "b.jsonl", sorted(texts) * 2), out="b")
    held_out = heldout_texts(plain)
    assert sorted(held_out) == sorted(heldout_texts(shuffled_twice))
    assert 0.04 < len("".join(held_out)) / len("".join(texts)) < 0.06
    assert plain.manifest.heldout_bytes[0] == len("".join(held_out))
    for shards in (plain, shuffled_twice):
        assert set(training_text(shards).split("<|endoftext|>")) == {"", *texts} - set(held_out)


def test_one_file_that_repeats_itself_has_held_out_text_of_its_own(shard, tmp_path):
    (tmp_path / "book.txt").write_text("\n".join(documents(1500) * 3))
    shards = shard(tmp_path / "book.txt")
    text, blocks = training_text(shards), heldout_texts(shards)
    assert blocks and all(block.endswith("\n") for block in blocks)
    assert not any(block[:200] in text or block[-200:] in text for block in blocks)


def test_the_held_out_text_is_bounded(shard, corpus, monkeypatch):
    monkeypatch.setattr(holdout, "MOST_BYTES", 1000)
    assert 1000 <= shard(corpus).manifest.heldout_bytes[0] < 1500


@pytest.mark.parametrize(
    "text", ["\n".join(documents(8)), "one line " * 9000, "日本語" * 9000], ids=["page", "line", "unspaced"]
)
def test_a_page_or_a_single_line_has_held_out_text_too(shard, tmp_path, text):
    (tmp_path / "a.txt").write_text(text)
    summary = shard(tmp_path / "a.txt").summary()
    assert 0.02 < summary["heldout_tokens"] / summary["tokens"] <= 0.25
    assert summary["train_tokens"] + summary["heldout_tokens"] <= summary["tokens"]


@pytest.mark.parametrize("ready", [False, True])
def test_training_documents_that_are_in_the_validation_text_are_dropped(shard, tmp_path, ready):
    texts = documents(100)
    train = write_jsonl(tmp_path / "train.jsonl", texts)
    val = write_jsonl(tmp_path / "val.jsonl", [texts[3], "Something new.", texts[50]])
    shards = shard(shard(train, out="ready").folder if ready else tmp_path / "*.jsonl", "--val", val)
    assert heldout_texts(shards, VAL) == [texts[3], "Something new.", texts[50]]
    assert training_text(shards).split("<|endoftext|>")[:-1] == [
        text for text in texts if text not in (texts[3], texts[50])
    ]
    assert shards.summary()["dropped"] == {"also_in_val": 2}


def test_shards_are_remade_only_when_their_text_changes(shard, tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["first", *documents(20)])
    manifest = shard(path).folder / "manifest.json"
    (manifest.parent / "notes.txt").write_text("mine")
    made = manifest.stat().st_ino
    os.utime(path, (1, 1))
    shard(path)
    assert manifest.stat().st_ino == made
    write_jsonl(path, ["other", *documents(20)])
    assert dumped(shard(path))[0]["text"] == "other"
    assert (manifest.parent / "notes.txt").read_text() == "mine"


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda chunk: chunk.unlink(), "is missing"),
        (lambda chunk: os.truncate(chunk, 10), "has 10 bytes"),
        (lambda chunk: chunk.write_bytes(chunk.read_bytes()[::-1]), "checksum"),
    ],
)
def test_damaged_shards_are_refused(shards_folder, tmp_path, damage, problem):
    copy = shutil.copytree(shards_folder, tmp_path / "copy")
    damage(copy / "shard-00000" / "tokens" / "c" / "0")
    assert problem in refusal("inspect", copy, "--verify")
    assert problem in refusal("train", f"data.train={copy}", f"out={tmp_path / 'run'}")


def test_damage_in_large_shards_stops_training(shards_folder, tmp_path, monkeypatch):
    monkeypatch.setattr("pipeline.data.sharding.shards.CHECKSUMMED_BYTES", 0)
    chunk = shutil.copytree(shards_folder, tmp_path / "copy") / "shard-00000" / "tokens" / "c" / "0"
    chunk.write_bytes(chunk.read_bytes()[2:] + b"\0\0")
    plan = plan_run(load_recipe(settings(TINY, {"data.train": tmp_path / "copy", "out": tmp_path / "run"})))
    source = source_for(Shards(plan.shards), plan.recipe, World(0, 1, 0, 1), plan.origin)
    with pytest.raises(UserError, match="does not match its checksum"):
        list(islice(source.starting_at(1), 20_000))


def test_shards_from_another_tokenizer_are_refused(shards_folder, tmp_path):
    write_jsonl(tmp_path / "other.jsonl", [text.upper() for text in documents(100)])
    invoke("tokenizer", tmp_path / "other.jsonl", "--out", tmp_path / "other", "--vocab-size", 301)
    before = snapshot(shards_folder)
    recipe = f"data.train={shards_folder}", f"out={tmp_path / 'run'}"
    assert "another tokenizer" in refusal("run", *recipe, f"tokenizer.name={tmp_path / 'other'}")
    assert "another tokenizer" in refusal("run", *recipe, "tokenizer.vocab_size=500")
    assert "another tokenizer" in refusal(
        "shard", shards_folder, "--tokenizer", tmp_path / "other", "--out", tmp_path / "s"
    )
    assert snapshot(shards_folder) == before


def test_the_data_stages_do_not_import_torch(corpus, tokenizer_folder, tmp_path):
    for command in (["shard", corpus, "--tokenizer", tokenizer_folder], ["tokenizer", corpus]):
        environment = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
        imports = fromzero(*command, "--out", tmp_path / command[0], env=environment).stderr
        assert " tokenizers\n" in imports
        assert " torch\n" not in imports

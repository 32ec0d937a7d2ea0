"""Pairs and labelled text: reading them, refusing them, and the batches that they make."""

import gzip
import json
import re
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from examples import labelled, pairs, write_aligned, write_table
from hypothesis import given
from hypothesis import strategies as st
from pyarrow import parquet
from support import TINY, dumped, invoke, refusal, settings

from models.layers.head import UNSCORED
from pipeline.data.sharding.examples import Examples
from pipeline.data.sharding.shards import Shards
from pipeline.objectives.examples import ExampleBatches, even_cuts
from pipeline.recipe.load import load_recipe
from pipeline.run.announcing import announce
from pipeline.run.prepare import plan_run
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World

PAIRS = [*pairs(60), ("a <|endoftext|> b\u2028c", 'sagt "ja", తెలుగు')]
ROWS = [*labelled(60), ('"quoted" at first, then not', "sad")]


@pytest.fixture
def stage(tmp_path, tokenizer_folder):
    def arguments(*more, out="run"):
        return "run", f"out={tmp_path / out}", f"tokenizer.name={tokenizer_folder}", *more, "--until=shard"

    return arguments


@pytest.fixture
def read(stage, tmp_path):
    def rows(*more):
        invoke(*stage(*more))
        found = dumped(Shards(tmp_path / "run" / "shards"))
        return [(row["text"], row.get("target") or row["label"]) for row in found]

    return rows


SAVED = {
    "plain": lambda text: text.encode(),
    "marked and CRLF": lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
    "CR": lambda text: text.replace("\n", "\r").encode(),
    "no last newline": lambda text: text.encode()[:-1],
    "blank lines at the end": lambda text: text.encode() + b"\n \n",
}


@pytest.mark.parametrize("way", SAVED)
def test_aligned_files_as_people_save_them(read, tmp_path, way):
    entry = write_aligned(tmp_path, PAIRS)
    (tmp_path / "pairs.de").write_bytes(SAVED[way]((tmp_path / "pairs.de").read_text()))
    assert read(f"data.train={entry}") == PAIRS


def test_a_blank_side_or_a_stray_return_keeps_later_pairs_in_step(read, tmp_path):
    entry = write_aligned(tmp_path, [("alone", " "), ("", "allein"), ("one\rline", "eine"), *PAIRS])
    (tmp_path / "pairs.de.gz").write_bytes(gzip.compress((tmp_path / "pairs.de").read_bytes()))
    assert read(f"data.train={entry.replace('.de', '.de.gz')}") == [("one\rline", "eine"), *PAIRS]
    assert Shards(tmp_path / "run" / "shards").manifest.account["dropped"] == {"empty": 2}


def test_a_change_in_the_targets_alone_is_seen(read, tmp_path):
    entry = write_aligned(tmp_path, PAIRS)
    read(f"data.train={entry}")
    (tmp_path / "pairs.de").write_text((tmp_path / "pairs.de").read_text().replace("rot", "tor"))
    assert read(f"data.train={entry}") == [(source, target.replace("rot", "tor")) for source, target in PAIRS]


@pytest.mark.parametrize("name", ["pairs.jsonl", "pairs.parquet"])
def test_pairs_from_two_fields(read, tmp_path, name):
    records = [{"id": 1, "translation": {"en": source, "de": target}} for source, target in PAIRS]
    (tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, records)))
    parquet.write_table(pa.Table.from_pylist(records), tmp_path / "pairs.parquet")
    assert read(f"data.train={{path: {tmp_path / name}, source: translation.en, target: translation.de}}") == PAIRS


@pytest.mark.parametrize("way", SAVED)
@pytest.mark.parametrize("header", [("Text", " Label"), None, ("0", "1")])
def test_a_table_with_or_without_a_header(read, tmp_path, header, way):
    path = write_table(tmp_path / "t.tsv", ROWS, header)
    path.write_bytes(SAVED[way](path.read_text()))
    columns = ["data.label=label"] if header and header[0] == "Text" else ["data.field=0", "data.label=1"]
    assert read(f"data.train={path}", *columns) == ROWS


def test_numbered_columns_with_semicolons_and_commas(read, tmp_path):
    (tmp_path / "t.csv").write_text('a;"one,\ntwo"\nb;three\na;four, five, six\nb;seven\n')
    rows = read(f"data.train={tmp_path / 't.csv'}", "data.field=1", "data.label=0")
    assert rows == [("one,\ntwo", "a"), ("three", "b"), ("four, five, six", "a"), ("seven", "b")]


def test_numbers_as_labels_are_their_own_ids(read, tmp_path):
    records = [{"text": f"text {n}", "label": label} for n, label in enumerate([10, 2.0, None, "2", 0])]
    (tmp_path / "t.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert [label for _, label in read(f"data.train={tmp_path / 't.jsonl'}", "data.label=label")] == [
        "10",
        "2",
        "2",
        "0",
    ]
    assert Shards(tmp_path / "run" / "shards").labels == ["0", "2", "10"]


def test_validation_pairs_are_not_trained_on(stage, tmp_path):
    train, val = write_aligned(tmp_path, PAIRS), write_aligned(tmp_path, [*PAIRS[5:8], ("new", "neu")], "val")
    invoke(*stage(f"data.train={train}", f"data.val={val}"))
    examples = Examples(shards := Shards(tmp_path / "run" / "shards"))
    numbers = examples.training(np.arange(examples.training_count))
    assert [shards.tokenizer.decode(examples[n].ids.tolist()) for n in numbers] == [s for s, _ in PAIRS[:5] + PAIRS[8:]]
    assert len(examples.heldout(-1)) == 4


def test_mistakes_name_their_cause(stage, tmp_path):
    entry, table = write_aligned(tmp_path, PAIRS), write_table(tmp_path / "t.tsv", ROWS)
    write_aligned(tmp_path, PAIRS[:-2], "short")
    (tmp_path / "latin.de").write_bytes((tmp_path / "pairs.de").read_bytes().replace(b"\n", b"\n\xe4", 1))
    odd = write_table(tmp_path / "odd.tsv", [*ROWS[:2], ("new", "cross")])
    mixed = write_table(tmp_path / "mixed.tsv", [*ROWS, ("new", "Sad")])
    same = write_table(tmp_path / "same.tsv", [(text, "glad") for text, _ in ROWS])
    (tmp_path / "t.jsonl").write_text('{"text": "a", "label": 1}\n{"text": "b"}\n')
    cases = {
        "pairs.en has 61 lines, but .*short.de has 59": [
            f"data.train={entry.replace('pairs.de', 'short.de')}",
            "data.skip_bad=true",
        ],
        "pairs.de has 61 lines, but .*short.en has 59": [f"data.train={entry.replace('pairs.en', 'short.en')}"],
        "line 2: in .*latin.de, byte 0xe4": [f"data.train={entry.replace('pairs.de', 'latin.de')}"],
        "t.tsv, line 1: no column is named `mood`": [f"data.train={table}", "data.label=mood"],
        "t.tsv, line 1: there is no column 2": [f"data.train={table}", "data.field=1", "data.label=2"],
        "t.tsv, line 1 looks like a header": [f"data.train={table}", "data.field=0", "data.label=1"],
        "t.jsonl, line 2: no `label` field": [f"data.train={tmp_path / 't.jsonl'}", "data.label=label"],
        "odd.tsv, line 4: the label 'cross' is not one": [f"data.train={table}", f"data.val={odd}", "data.label=label"],
        "every row has the label 'glad'": [f"data.train={same}", "data.label=label"],
        "pairs.en is plain text, which has no column": [f"data.train={tmp_path / 'pairs.en'}", "data.label=label"],
        "mixed.tsv, line 63: the label 'Sad' is also spelled 'sad'": [f"data.train={mixed}", "data.label=label"],
        "one kind of data": [f"data.train={entry}", f"data.val={table}"],
        "transformer model trains on pairs": [f"data.train={table}", "model.family=transformer"],
        "llama model trains on plain text": [f"data.train={entry}", "model.family=llama"],
        "cannot use a sample with no": [f"data.train={table}", "model.family=bert", "sample=a b"],
        "cannot use clean": [f"data.train={entry}", "clean=true"],
        "has a source, but no target": [f"data.train={table}", "data.source=text"],
    }
    for number, (cause, arguments) in enumerate(cases.items()):
        printed = refusal(*stage(*arguments, out=str(number)))
        assert re.search(cause, printed), printed


@pytest.fixture(scope="module")
def plan(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pairs")
    data = {"data.train": write_aligned(folder, pairs(900)), "out": folder / "run", "tokenizer.vocab_size": 280}
    return plan_run(load_recipe(settings(TINY, data, {"train.batch_tokens": 300})))


def batches_of(plan, rank=0, ranks=1, micro_batch=99):
    recipe = plan.recipe.model_copy(deep=True)
    recipe.train.micro_batch = micro_batch
    return ExampleBatches(Shards(plan.shards), recipe, World(rank, ranks, 0, ranks), Origin())


def test_examples_that_are_cut_are_counted(plan, capsys):
    examples = Examples(Shards(plan.shards))
    trained = [examples[number] for number in examples.training(np.arange(examples.training_count))]
    cut = sum(max(len(each.ids), len(each.target)) + 1 > 16 for each in trained)
    announce(plan)
    assert 0 < cut < len(trained) < 900
    assert f"Of {len(trained)} training examples, {cut} are cut" in capsys.readouterr().err


def test_an_epoch_reads_each_pair_once_in_batches_of_like_length(plan):
    source = batches_of(plan)
    steps = range(1, source.epoch_steps + 1)
    first, second = ([source.numbers_at(skipped + step).tolist() for step in steps] for skipped in (0, len(steps)))
    held = set(source.examples.heldout(0).tolist())
    for epoch in (first, second):
        assert sorted(number for step in epoch for number in step) == sorted(set(range(900)) - held)
    assert len(steps) > 32 and held and first != second
    passes = [source.at(step).passes[0] for step in steps]
    real = [int(lengths.sum() + (targets != UNSCORED).sum()) for _, lengths, _, targets in passes]
    assert 240 < min(real) < max(real) < 360
    assert sum(real) / sum(sources.numel() + targets.numel() for sources, _, _, targets in passes) > 0.9


@given(ranks=st.integers(1, 20), micro_batch=st.integers(1, 8), step=st.integers(1, 10**6))
def test_ranks_share_out_the_pairs_in_equally_many_passes(plan, ranks, micro_batch, step):
    def targets_of(batch):
        return Counter(
            tuple(row[row != UNSCORED].tolist()) for *_, rows in batch.passes for row in rows if row[0] != UNSCORED
        )

    whole, shares = (
        batches_of(plan).at(step),
        [batches_of(plan, rank, ranks, micro_batch).at(step) for rank in range(ranks)],
    )
    assert len({(len(batch.passes), batch.targets) for batch in shares}) == 1
    assert sum(map(targets_of, shares), Counter()) == targets_of(whole)
    assert sum(map(len, targets_of(whole).elements())) == whole.targets == shares[0].targets
    assert max(rows.numel() for batch in shares for *_, rows in batch.passes) <= micro_batch * 16


@given(st.lists(st.integers(1, 500), min_size=1, max_size=30), st.integers(1, 30))
def test_no_step_is_empty_however_uneven_the_examples(sizes, parts):
    steps = np.split(np.array(sizes), even_cuts(np.array(sizes), parts := min(parts, len(sizes))))
    assert len(steps) == parts and all(map(len, steps))

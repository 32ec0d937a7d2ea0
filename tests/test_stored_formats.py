"""Shards and checkpoints as format version 1 wrote them. Every release must open these, so never make them anew."""

import shutil

import pytest
import zarr
from jobs import finished
from support import ROOT, dumped, invoke, metrics, report, stock

from pipeline.data.sharding.shards import Shards

TEXTS = [f"Ship {number} left at {number % 7} with {number * number} crates." for number in range(60)]


@pytest.fixture
def stored(tmp_path):
    return shutil.copytree(ROOT / "tests" / "format-1", tmp_path / "stored")


def test_the_shards_open_whole(stored):
    assert report("inspect", stored / "shards", "--verify")["documents"] == len(TEXTS)
    documents = dumped(Shards(stored / "shards"))
    assert [each["text"] for each in documents] == TEXTS
    assert zarr.open(stored / "shards", mode="r")["shard-00000/tokens"][:5].tolist() == documents[0]["ids"][:5]


def test_the_shards_of_pairs_and_of_labels_open_whole(stored):
    pairs, labelled = (dumped(Shards(stored / name / "shards")) for name in ("translator", "classifier"))
    assert [(each["text"], each["target"]) for each in pairs] == [
        (f"Ship {n} left.", f"{n * n} crates") for n in range(60)
    ]
    assert [each["label"] for each in labelled] == ["small"] * 30 + ["large"] * 30


@pytest.mark.parametrize(
    ("name", "model_type", "shards"),
    [
        ("run", "qwen3", "shards"),
        ("translator", "marian", "translator/shards"),
        ("classifier", "bert", "classifier/shards"),
    ],
)
def test_a_checkpoint_scores_exports_and_goes_on_as_it_did(stored, tmp_path, name, model_type, shards):
    """A run's metrics are those of all six steps, and its checkpoint is from the third.

    They are of Muon on two ranks, of Shampoo, and of AdamW under LoRA.
    """
    run, logged = stored / name, metrics(stored / name)
    assert report("eval", run, "--text", stored / shards)["loss"] == pytest.approx(logged[2]["val_loss"], abs=1e-4)
    invoke("export", run, "--out", tmp_path / "export")
    assert stock(tmp_path / "export")[0].config.model_type == model_type
    finished(
        "train",
        run / "recipe.yaml",
        f"out={run}",
        f"data.train={stored / ('shards' if name == 'run' else 'ships.tsv')}",
    )
    assert metrics(run)[3]["resumed"]
    assert [line["loss"] for line in metrics(run)] == pytest.approx([line["loss"] for line in logged], abs=1e-4)

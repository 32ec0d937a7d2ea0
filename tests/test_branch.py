"""`train.continue_from`."""

import shutil

import numpy as np
import pytest
from jobs import train_all
from support import TINY, assert_same_run, documents, metrics, refusal, settings, write_jsonl

from pipeline.data.sharding.shards import Shards
from pipeline.objectives.next_token import NextTokenBatches
from pipeline.train.checkpoints.checkpoint import newest
from pipeline.train.ranks.world import World

pytestmark = pytest.mark.xdist_group("branch")


@pytest.fixture(scope="module")
def runs(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("branches")
    better = write_jsonl(folder / "better.jsonl", [text.upper() for text in documents(100)])
    mixture = f"[{{path: {better}, weight: 1}}, {{path: {corpus}, weight: 2}}]"
    first = TINY | {"data.train": corpus, "seed": 5, "model.dropout": 0.1, "train.eval_every": 10}

    def branch(parent, steps, **others):
        return {"train.continue_from": folder / parent, "train.steps": steps} | others

    jobs = [
        ("short", first),
        ("long", first | {"train.steps": 40}),
        ("longer", branch("short", 40) | {"train.eval_every": 10, "train.stop_at": 17}),
        ("longer", branch("short", 40)),
        ("annealed", branch("short", 15) | {"data.train": mixture}),
        ("back", branch("annealed/checkpoints/step-000015", 30) | {"data.train": corpus, "train.warmup": 4}),
    ]
    train_all([settings(job, {"out": folder / name}) for name, job in jobs])
    return folder


def test_a_branch_with_twice_the_budget_is_the_run_planned_that_long(runs):
    assert_same_run(runs / "longer", runs / "long")
    chunk = "shards/shard-00000/tokens/c/0"
    assert (runs / "longer" / chunk).samefile(runs / "short" / chunk)


def rows_read(run, steps):
    """Those of the first corpus, which has small letters."""
    checkpoint, shards = newest(run), Shards(run / "shards")
    batches = NextTokenBatches(shards, checkpoint.recipe, World(0, 1, 0, 1), checkpoint.state.origin)
    rows = [row for step in steps for inputs, *_ in batches.at(step).passes for row in inputs.tolist()]
    return [row for row in rows if not shards.tokenizer.decode(row).replace("<|endoftext|>", "").isupper()]


def test_each_source_goes_on_from_its_place_in_a_new_mixture(runs):
    mixed, back = rows_read(runs / "annealed", range(12, 16)), rows_read(runs / "back", range(16, 31))
    assert len(mixed) == pytest.approx(4 * 7 * 2 / 3, abs=1)
    assert mixed + back == rows_read(runs / "long", range(12, 40))[: len(mixed + back)]


def test_the_rate_goes_on_from_the_parents(runs):
    peak = newest(runs / "short").recipe.train.lr
    rates = {name: np.array([line["lr"] for line in metrics(runs / name)]) / peak for name in ("annealed", "back")}
    assert rates["annealed"][10:] == pytest.approx([1, 1, 0.75, 0.5, 0.25])
    assert rates["back"][14:17] == pytest.approx([0.25, 0.5, 0.75])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ("model.layers=3", "model.layers was 2"),
        ("tokenizer.vocab_size=999", "keeps its tokenizer"),
        ("train.steps=5", "has already used 11 steps"),
        ("train.continue_from=absent", "no checkpoint at absent"),
    ],
)
def test_what_a_branch_cannot_change_is_refused(runs, tmp_path, change, cause):
    assert cause in refusal("run", f"train.continue_from={runs / 'short'}", f"out={tmp_path}", change)


def test_a_refused_resume_names_the_way_out(runs, tmp_path):
    run = shutil.copytree(runs / "short", tmp_path / "run")
    recipe = run / "recipe.yaml", f"out={run}"
    assert f"train.continue_from={run}" in refusal("run", *recipe, "train.steps=40")
    assert "continue_from is new" in refusal("run", *recipe, f"train.continue_from={runs / 'long'}")

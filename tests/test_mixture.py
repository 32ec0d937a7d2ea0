from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from jobs import train_all
from support import TINY, documents, heldout_texts, metrics, refusal, report, settings, write_jsonl

from pipeline.data.sharding.shards import Shards
from pipeline.objectives.mixture import Mixture
from pipeline.objectives.next_token import NextTokenBatches
from pipeline.train.checkpoints.checkpoint import Origin, newest
from pipeline.train.ranks.world import World

pytestmark = pytest.mark.xdist_group("mixture")


@given(weights=st.lists(st.integers(1, 300), min_size=1, max_size=9), first=st.sampled_from([0, 977, 10**12]))
def test_each_source_is_within_two_samples_of_its_share_over_any_stretch(weights, first):
    shares = [Fraction(weight, sum(weights)) for weight in weights]
    sources, numbers = Mixture(shares).locate(np.arange(first, first + 6000))
    for source, share in enumerate(shares):
        ahead = np.cumsum([0, *(sources == source) - float(share)])
        assert np.ptp(ahead) < 2
        assert (np.diff(numbers[sources == source]) == 1).all()


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    write_jsonl(folder / "lower.jsonl", [text.lower() for text in documents(300)])
    write_jsonl(folder / "upper.jsonl", [text.upper() for text in documents(40)])
    sources = f"[{{path: {folder}/lower.jsonl, weight: 3}}, {{path: {folder}/upper.jsonl, weight: 1}}]"
    recipe = settings(TINY, {"data.train": sources, "out": folder / "run", "train.eval_tokens": 10**6})
    return folder / "run", recipe, train_all([recipe])


def test_batches_hold_each_sources_text_in_its_share(mixed):
    run, _, printed = mixed
    shards = Shards(run / "shards")
    batches = NextTokenBatches(shards, newest(run).recipe, World(0, 1, 0, 1), Origin())
    rows = [row for step in range(1, 21) for inputs, *_ in batches.at(step).passes for row in inputs.tolist()]
    texts = [shards.tokenizer.decode(row).replace("<|endoftext|>", "") for row in rows]
    assert (sum(map(str.islower, texts)), sum(map(str.isupper, texts))) == (105, 35)
    assert f"25.0% of the samples, {35 * 16 / shards.training[1].tokens:.3g} epochs" in printed


def test_each_source_has_a_held_out_loss(mixed, tmp_path):
    run, _, _ = mixed
    shards, logged = Shards(run / "shards"), metrics(run)[-1]["sources"]
    for source, name in enumerate(["lower.jsonl", "upper.jsonl"]):
        expected = report("eval", run, "--text", write_jsonl(tmp_path / name, heldout_texts(shards, source)))
        assert logged[name] == pytest.approx({"val_loss": expected["loss"], "val_bpb": expected["bpb"]}, abs=1e-5)


def test_other_weights_are_refused_on_a_resume(mixed):
    _, recipe, _ = mixed
    assert "weights in data.train" in refusal("run", *(each.replace("weight: 3", "weight: 2") for each in recipe))

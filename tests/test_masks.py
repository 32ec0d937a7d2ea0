"""The batches of BERT's pretraining."""

import numpy as np
import pytest
import torch
from reference import initial_model
from support import AWKWARD_TEXTS, TINY, documents, refusal, settings, write_jsonl

from models.layers.head import UNSCORED
from pipeline.data.sharding.shards import Shards
from pipeline.objectives.masked import MaskedBatches, collate
from pipeline.recipe.load import load_recipe
from pipeline.run.prepare import plan_run
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World

BERT = {"model.family": "bert", "model.context": 43, "train.batch_tokens": 43 * 8, "tokenizer.vocab_size": 330}


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("bert")
    data = {"data.train": write_jsonl(folder / "text.jsonl", documents(100)), "out": folder / "run"}
    plan = plan_run(load_recipe(settings(TINY, BERT, data)))
    return MaskedBatches(Shards(plan.shards), plan.recipe, World(0, 1, 0, 1), Origin())


def test_the_special_tokens_come_first_and_no_text_yields_one(source):
    tokenizer = source.shards.tokenizer
    assert [tokenizer.decode([each]) for each in range(5)] == ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    for text in ["a [MASK] b  [MASK][CLS]", *AWKWARD_TEXTS]:
        assert min(ids := tokenizer.encode(text)) >= 5 and tokenizer.decode(ids) == text


def test_masks_and_next_sentences_are_as_in_the_paper(source):
    steps = range(1, 101)
    tokens, _, segments, places, ids, answers, _ = zip(*(source.at(step).passes[0] for step in steps), strict=True)
    tokens, segments, places, ids, answers = map(torch.cat, (tokens, segments, places, ids, answers))
    shown = tokens.gather(1, places)
    assert ids.shape[1] == 0.15 * 40 and ids.min() >= 5 and (tokens[:, 0] == 2).all() and (tokens[:, -1] == 3).all()
    shares = [each.float().mean().item() for each in (shown == 4, shown == ids, answers)]
    assert shares == pytest.approx([0.8, 0.1, 0.5], abs=0.04)
    windows = source.windows(np.concatenate([source.samples_at(step) for step in steps]))
    decode, starts = source.shards.tokenizer.decode, []
    for row, own, window, answer in zip(
        tokens.scatter(1, places, ids).tolist(), segments, windows, answers, strict=True
    ):
        middle = int(own.argmax())
        assert row[middle - 1] == 3 and row[1 : middle - 1] == window[: middle - 2].tolist()
        assert answer or row[middle:-1] == window[middle - 2 : 40].tolist()
        starts.append(
            (decode(row[middle - 2 : middle - 1]), answer and row[middle:-1] == window[middle - 2 : 40].tolist())
        )
    assert np.mean([end.rstrip("\n") in (".", "") for end, _ in starts]) > 0.95
    assert np.mean([bool(is_mislabelled) for _, is_mislabelled in starts]) < 0.02


def test_each_source_of_a_mixture_gets_both_answers_equally_often(tmp_path):
    paths = [write_jsonl(tmp_path / f"{seed}.jsonl", documents(40, seed)) for seed in (1, 2)]
    entries = ", ".join(f"{{path: {path}, weight: 1}}" for path in paths)
    plan = plan_run(load_recipe(settings(TINY, BERT, {"data.train": f"[{entries}]", "out": tmp_path / "run"})))
    mixed = MaskedBatches(Shards(plan.shards), plan.recipe, World(0, 1, 0, 1), Origin())
    sources, answers = mixed.mixture.locate(mixed.samples_at(1))[0], mixed.at(1).passes[0][5].numpy()
    assert [answers[sources == each].mean() for each in (0, 1)] == [0.5, 0.5]


def test_the_same_text_gets_other_masks_in_the_next_epoch(source, monkeypatch):
    windows = source.windows(source.samples_at(1))
    monkeypatch.setattr(source, "windows", lambda _: windows)
    first, again, later = (source.at(step).passes[0][3] for step in (1, 1, 1000))
    assert torch.equal(first, again) and (first.sort().values != later.sort().values).any(dim=1).all()


@pytest.mark.parametrize("rows", [0, 2])
def test_a_batch_with_nothing_masked_gives_no_nan(source, rows):
    ends = np.full(9, source.shards.tokenizer.end_id)
    samples = [source.masking.sample(ends, lambda _, count: np.resize(ends, count), [1])] * rows
    batch, model = collate(samples), initial_model(source.config, seed=0)
    assert (batch[4] == UNSCORED).all()
    (loss := model(*batch)).backward()
    assert loss == 0 and all(each.grad.isfinite().all() for each in model.parameters())
    with torch.no_grad():
        assert model(*batch) == 0


def test_a_tokenizer_with_no_mask_is_refused(shards_folder, tmp_path):
    assert "[MASK]" in refusal("run", f"data.train={shards_folder}", f"out={tmp_path}", "model.family=bert")

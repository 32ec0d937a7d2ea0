import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, settings

from models.layers.head import UNSCORED
from pipeline.data.sharding.shards import Shards
from pipeline.objectives.heldout import HeldOut, Window
from pipeline.objectives.next_token import NextTokenBatches
from pipeline.objectives.order import window_starts
from pipeline.recipe.load import load_recipe
from pipeline.train.checkpoints.checkpoint import Origin
from pipeline.train.ranks.world import World


@given(st.integers(1, 700), st.integers(1, 9), st.integers(0, 2**40), st.integers(0, 5))
def test_an_epoch_reads_every_window_once(windows, context, seed, epoch):
    starts = window_starts(np.arange(epoch * windows, (epoch + 1) * windows), windows * context, context, seed)
    assert sorted(starts - starts.min()) == list(range(0, windows * context, context))
    assert starts.min() < context


def test_each_epoch_and_seed_has_its_own_well_mixed_order():
    orders = [order for seed in (0, 1) for order in window_starts(np.arange(4000), 2000, 1, seed).reshape(2, -1)]
    correlations = np.corrcoef([np.arange(2000), *orders, np.roll(orders[0], 1)])
    assert np.abs(correlations - np.eye(6)).max() < 0.1


def test_a_far_step_of_a_huge_corpus_needs_no_table():
    starts = window_starts(np.arange(10**11, 10**11 + 512), 10**15, 4096, 0)
    assert len(set(starts)) == 512
    assert starts.min() < 10**14 < 9 * 10**14 < starts.max() < 10**15


@given(ranks=st.integers(1, 9), micro_batch=st.integers(1, 8), step=st.integers(1, 1000))
def test_ranks_share_out_a_step_in_equally_many_passes(shards_folder, ranks, micro_batch, step):
    shards = Shards(shards_folder)
    shape = {"model.family": "llama", "model.kv_heads": 4, "model.ffn_width": 64}
    recipe = load_recipe(settings(TINY, shape, {"train.micro_batch": micro_batch}), complete=False)

    def scored_rows(rank, size):
        batch = NextTokenBatches(shards, recipe, World(rank, size, 0, size), Origin()).at(step)
        assert batch.targets == 112
        assert max(len(inputs) for inputs, *_ in batch.passes) <= micro_batch
        inputs, targets = map(torch.cat, zip(*(each[:2] for each in batch.passes), strict=True))
        scored = targets[:, 0] != UNSCORED
        assert torch.equal(inputs[scored, 1:], targets[scored, :-1])
        return len(batch.passes), targets[scored].tolist()

    passes, rows = zip(*(scored_rows(rank, ranks) for rank in range(ranks)), strict=True)
    assert len(set(passes)) == 1
    assert sorted(row for mine in rows for row in mine) == sorted(scored_rows(0, 1)[1])


@given(st.lists(st.integers(2, 9), min_size=1, max_size=12), st.integers(1, 5), st.integers(1, 3))
def test_evaluation_scores_each_token_once_however_few_they_are(lengths, ranks, rows):
    windows = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    batches = [list(HeldOut(map(Window, windows), 1).batches(8 * rows, rank, ranks)) for rank in range(ranks)]
    assert len({len(mine) for mine in batches}) == 1
    scored = [token for mine in batches for _, targets in mine for token in targets[targets != UNSCORED].tolist()]
    assert sorted(scored) == [token for window in windows for token in window[1:]]

"""The sampled loss, against the whole softmax."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from pipeline.objectives.shortlist import shortlist


@given(st.lists(st.integers(0, 199), min_size=1, max_size=80), st.integers(0, 199), st.integers(0, 9))
def test_it_holds_every_target_once_and_stands_for_the_whole_vocabulary(targets, size, seed):
    listed = shortlist(np.array(targets), 200, size, [seed])
    if listed is None:
        assert len(set(targets)) > 0.9 * size
    else:
        assert listed.ids[listed.places].tolist() == targets
        assert len(set(listed.ids)) == len(listed.ids) == size
        assert listed.counts.sum() == pytest.approx(200)


def test_its_estimate_of_the_softmaxs_sum_has_no_bias():
    random = np.random.default_rng(0)
    weights, targets = np.exp(2 * random.normal(size=1000)), random.integers(1000, size=100)
    lists = [shortlist(targets, 1000, 250, [0, step]) for step in range(3000)]
    sums = [weights[each.ids] @ each.counts for each in lists]
    assert np.std(sums) > 0.05 * weights.sum()
    assert np.mean(sums) == pytest.approx(weights.sum(), rel=0.02)

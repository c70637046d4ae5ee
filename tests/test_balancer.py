"""The parts of the balancer that need no other rank. test_parallel.py has it in training."""

from dataclasses import dataclass, replace
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st

from recbench.data import SequenceBatch
from recbench.data.batch import put_together, take_apart
from recbench.errors import UsageError
from recbench.micro.balancer import trials
from recbench.parallel.balancer import assign_ranks, imbalance, partition


@given(st.lists(st.integers(0, 10**12), max_size=60), st.integers(1, 9))
def test_bins_get_equal_counts_and_differ_by_no_more_than_one_cost(costs, bins):
    costs = np.array(costs, np.int64)
    chosen = partition(costs, bins)
    assert np.ptp(np.bincount(chosen, minlength=bins)) == (len(costs) % bins > 0)
    assert np.ptp(np.bincount(chosen, costs, bins)) <= costs.max(initial=0)


def test_the_widest_spreads_are_set_against_each_other_first():
    costs = np.array([20, 12, 11, 10, 9, 5, 4, 1])  # Dealing them out in a snake gives 40 and 32.
    assert np.bincount(partition(costs, 2), costs).tolist() == [36, 36]


def test_ranks_that_share_their_work_are_balanced_as_one():
    costs = np.array([100, 100, 60, 60, 40, 40, 1, 1])
    chosen = assign_ranks(costs, 4, group_size=2)
    assert np.bincount(chosen).tolist() == [2] * 4
    assert imbalance(costs, chosen, 4, 2) == 1
    assert imbalance(costs, np.arange(4).repeat(2), 4, 2) == 320 / 201


def test_the_reference_workload_is_balanced_within_3_percent():
    before, after, _ = map(fmean, zip(*trials(ranks=16, batch_size=32, steps=400), strict=True))
    assert before == pytest.approx(1.63, abs=0.03)
    assert after <= 1.03


@pytest.mark.parametrize("kind", ["ranking", "retrieval"])
def test_samples_keep_their_fields_in_any_order(kind):
    data = tiny.data(kind)
    batch = data.batch("train", 0, 0)
    batch = replace(batch, timestamps=batch.timestamps.float() + 0.5)
    order = np.array([5, 0, 7, 2])
    moved = put_together(take_apart(batch, data.schema).transposed(order).transposed(), batch)

    def samples(batch):
        items, labelled = batch.item_counts.tolist(), batch.candidate_counts if kind == "ranking" else batch.item_counts
        fields = [batch.ids[name].to_dense() for name in ("user", "item", "action")]
        fields += [batch.timestamps.split(items), batch.labels.split(labelled.tolist()), batch.candidate_counts]
        return list(zip(*fields, strict=True))

    torch.testing.assert_close(samples(moved), [samples(batch)[at] for at in order], rtol=0, atol=0)
    assert moved.host_item_counts.tolist() == batch.host_item_counts[order].tolist()


def test_a_batch_with_other_fields_is_refused():
    @dataclass(kw_only=True)
    class Priced(SequenceBatch):
        prices: torch.Tensor | None = None

    data = tiny.data("ranking")
    with pytest.raises(UsageError, match="only the unweighted fields of a SequenceBatch"):
        take_apart(Priced(**vars(data.batch("train", 0, 0))), data.schema)

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from recbench.embeddings.hashing import initial_rows, mix, owner_rank
from recbench.embeddings.id_map import BUCKET_SIZE, IdMap
from recbench.errors import UsageError

EXTREMES = [0, -1, 1, 2**63 - 1, -(2**63)]
ANY_ID = st.sampled_from(EXTREMES) | st.integers(0, 200) | st.integers(-(2**63), 2**63 - 1)


def ids(values, device="cpu"):
    return torch.tensor(values, dtype=torch.int64, device=device)


@given(st.integers(64, 130), st.lists(st.lists(ANY_ID, max_size=30), min_size=5, max_size=25))
def test_the_map_agrees_with_a_dictionary(capacity, batches):
    id_map, owner, last_used = IdMap("t", capacity, torch.device("cpu")), {}, {}
    for time, batch in enumerate(batches):
        row_of = {id_: row for row, id_ in owner.items()}
        assert id_map.find(ids(batch)).tolist() == [row_of.get(id_, -1) for id_ in batch]

        rows, new_ids, new_rows = (part.tolist() for part in id_map.assign(ids(batch)))
        assert sorted(new_ids) == sorted(set(batch) - set(row_of))
        evicted = {row: last_used[row] for row in new_rows if row in owner}
        last_used |= dict.fromkeys(rows, time)
        owner |= dict(zip(new_rows, new_ids, strict=True))
        assert [owner[row] for row in rows] == batch
        assert all(0 <= row < capacity for row in rows)
        assert len(id_map) == len(owner)
        for row, age in evicted.items():
            first = row // BUCKET_SIZE * BUCKET_SIZE
            assert all(last_used[other] >= age for other in range(first, min(first + BUCKET_SIZE, capacity)))


@pytest.mark.parametrize(("capacity", "batch"), [(100, 7), (1000, 800), (300_000, 240_000), (300_000, 5000)])
@pytest.mark.parametrize("stride", [1, 2**32, -1024])
def test_nothing_is_evicted_below_80_percent(capacity, batch, stride, device):
    id_map = IdMap("t", capacity, torch.device(device))
    everything = torch.arange(capacity * 8 // 10, device=device) * stride
    rows = torch.cat([id_map.assign(part).rows for part in everything.split(batch)])
    assert len(id_map) == len(everything)
    assert torch.equal(id_map.find(everything), rows)


def test_a_full_map_keeps_the_ids_in_use(device):
    id_map, hot = IdMap("t", 1024, torch.device(device)), torch.arange(-100, 0, device=device)
    hot_rows = id_map.assign(hot).rows
    for cold in torch.arange(20_000, device=device).split(100):
        id_map.assign(cold)
        assert torch.equal(id_map.assign(hot).rows, hot_rows)
    assert len(id_map) == 1024
    assert (id_map.find(torch.arange(15_000, device=device)) < 0).all()
    assert (id_map.find(torch.arange(19_800, 20_000, device=device)) >= 0).all()


def test_a_batch_that_cannot_fit_is_refused():
    with pytest.raises(UsageError, match=r"65 distinct ids for the 64 rows.*'items'.*Raise its `rows`"):
        IdMap("items", 64, torch.device("cpu")).assign(torch.arange(65))


def test_mix_is_splitmix64(device):
    # SplitMix64's first output from the seed 0.
    assert mix(ids([0x9E3779B97F4A7C15 - 2**64], device)).item() % 2**64 == 0xE220A8397B1DCDAF


def test_strided_ids_spread_evenly_over_ranks():
    assert stats.chisquare(torch.bincount(owner_rank(torch.arange(40_000) * 4096, 8))).pvalue > 0.001


def test_first_values_depend_on_seed_table_and_id_alone(device):
    rows = initial_rows(1, "a", ids(EXTREMES, device), 8, 0.5).cpu()
    assert torch.equal(rows.flip(0)[:2], initial_rows(1, "a", ids(EXTREMES[::-1][:2]), 8, 0.5))
    for other in (initial_rows(2, "a", ids(EXTREMES), 8, 0.5), initial_rows(1, "b", ids(EXTREMES), 8, 0.5)):
        assert (rows != other).all()
    many = initial_rows(1, "a", torch.arange(2000), 16, 0.5)
    assert stats.kstest(many.flatten().numpy(), stats.uniform(-0.5, 1).cdf).pvalue > 0.001
    assert (torch.corrcoef(many.T) - torch.eye(16)).abs().max() < 0.1

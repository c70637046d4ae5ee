import pytest
import torch
from scipy import stats
from stores import EXTREMES

from recbench.embeddings.routing import RowOwnership
from recbench.kernels.tables.hashing import initial_rows, mix, table_salt


def test_mix_is_splitmix64(device):
    # SplitMix64's first output from the seed 0.
    assert mix(torch.tensor([0x9E3779B97F4A7C15 - 2**64], device=device)).item() % 2**64 == 0xE220A8397B1DCDAF


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("stride", [1, 8, 4096])
def test_strided_ids_spread_evenly_over_ranks(stride, dynamic):
    owners = RowOwnership(range(8)).owner_of(torch.arange(40_000) * stride, dynamic)
    assert stats.chisquare(torch.bincount(owners, minlength=8)).pvalue > 0.001


@pytest.mark.parametrize("owners", [range(1), range(3), range(2, 3)])
def test_each_static_id_has_one_row_on_one_rank(owners):
    ownerships, rows = [RowOwnership(owners, rank) for rank in owners], torch.arange(100)
    ids = [ownership.static_ids(rows) for ownership in ownerships]
    assert sorted(torch.cat(ids).tolist()) == list(range(100 * len(owners)))
    for ownership, own in zip(ownerships, ids, strict=True):
        assert (ownership.owner_of(own, dynamic=False) == ownership.rank).all()
        assert torch.equal(ownership.static_rows(own), rows)


def test_first_values_depend_on_seed_table_id_and_column_alone(device):
    def first(seed, table, ids, columns=range(8)):
        return initial_rows(table_salt(seed, table), torch.as_tensor(ids), columns, 0.5).cpu()

    rows = first(1, "a", torch.tensor(EXTREMES, device=device))
    assert torch.equal(rows.flip(0)[:2, 4:], first(1, "a", EXTREMES[::-1][:2], range(4, 8)))
    for other in (first(2, "a", EXTREMES), first(1, "b", EXTREMES)):
        assert (rows != other).all()
    many = first(1, "a", torch.arange(2000), range(16))
    assert stats.kstest(many.flatten().numpy(), stats.uniform(-0.5, 1).cdf).pvalue > 0.001
    assert (torch.corrcoef(many.T) - torch.eye(16)).abs().max() < 0.1

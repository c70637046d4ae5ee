from types import SimpleNamespace

import pytest
import tiny
import torch
from helpers import fit
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner

from recbench.embeddings import Table, TableOptimizer, Tables
from recbench.embeddings.config import resolve_tables
from recbench.errors import UsageError
from recbench.parallel.sharding import Memory, Workload, place_shards, plan_sharding

GIB = 2**30
ROWS_IN_A_GIB = 2**21  # Of dim 128, under SGD.


@pytest.fixture
def plan_for_gpus(monkeypatch):
    """Planning only asks a GPU for its size."""
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(total_memory=4 * GIB))

    def plan(ranks, batch_size=8, **entries):
        schema, cuda = tiny.data("dlrm").schema, torch.device("cuda")
        specs = resolve_tables({"plain": Table(128), "weighted": Table(128)} | entries, schema)
        tables = Tables(specs, True, TableOptimizer("sgd"), 0, cuda, ranks)
        return plan_sharding(tables, cuda, ranks, ranks, Workload(batch_size, {})).description

    return plan


@pytest.mark.parametrize("sharding", ["table_wise", "row_wise", "column_wise"])
def test_each_shard_is_placed_on_its_ranks_own_gpu(sharding):
    entries = dict.fromkeys(("plain", "weighted"), Table(128, sharding=sharding))
    specs = resolve_tables(entries, tiny.data("dlrm").schema)
    devices = [torch.device("cuda", index) for index in (4, 7, 1, 0)]
    tables = Tables(specs, True, TableOptimizer("sgd"), 0, devices[0], 4)
    plan = plan_sharding(tables, devices[0], 4, 2, Workload(8, {}), Memory(4 * GIB, 4 * GIB))
    place_shards(plan, devices)
    planned = [table for module in plan.fused.plan.values() for table in module.values()]
    assert len(planned) == len(specs)
    for table in planned:
        places = [str(shard.placement) for shard in table.sharding_spec.shards]
        assert places == [f"rank:{rank}/{devices[rank]}" for rank in table.ranks]


def test_the_estimate_is_what_a_store_allocates():
    table = {"dynamic": True, "rows": 100_000, "placement": "cached", "cache_share": 0.3}
    module = tiny.module("dlrm", table=table)
    fit(module, tiny.data("dlrm"))
    store = module.recommender.tables.stores()[-1]
    tensors = [*store.directory.id_map.state[1:], *store.placement.index.state[1:]]
    allocated = sum(part.nbytes for part in [*tensors, store.placement.home.records, store.placement.cache.records])
    (planned,) = (each for each in module.sharded.plan_description["tables"] if each["name"] == "weighted")
    assert planned["host_gib"] == pytest.approx(allocated / GIB, rel=0.01)


def test_a_cache_moves_the_rows_to_the_host_and_a_lone_table_shows_as_imbalance(plan_for_gpus):
    cached = {"rows": 2 * ROWS_IN_A_GIB, "placement": "cached", "cache_share": 0.25}
    spread, lone = (plan_for_gpus(2, weighted=Table(128, sharding=way, **cached)) for way in ("row_wise", "table_wise"))
    assert [rank["host_gib"] for rank in spread["ranks"]] == [1, 1]
    assert [rank["hbm_gib"] for rank in spread["ranks"]] == pytest.approx([0.25 * (512 + 36) / 512] * 2, rel=0.01)
    assert [rank["host_gib"] for rank in lone["ranks"]] == [2, 0]
    assert spread["imbalance"]["host_gib"] == 1
    assert lone["imbalance"]["host_gib"] == 2


@pytest.mark.filterwarnings("error::UserWarning:recbench")
def test_a_hot_table_on_one_rank_is_warned_of(plan_for_gpus):
    spread = {"plain": Table(128, sharding="data_parallel"), "weighted": Table(128, sharding="row_wise")}
    hot = spread | {"plain_1": Table(128, sharding="table_wise")}
    with pytest.warns(UserWarning, match=r"plain_1 is hot: it has 1,000 rows.*16,384 ids.*tables.plain_1.sharding"):
        plan_for_gpus(4, 4096, **hot)
    for ranks, batch_size, entries in [(4, 4096, spread), (4, 64, hot), (1, 16384, hot)]:
        assert plan_for_gpus(ranks, batch_size, **entries)["tables"]


def test_stores_and_fbgemms_tables_share_the_gpu(plan_for_gpus):
    dynamic, static = Table(128, 2 * ROWS_IN_A_GIB, dynamic=True), Table(128, 2 * ROWS_IN_A_GIB)
    for fitting in ({"weighted": dynamic}, {"plain_0": static}):
        assert 2 <= plan_for_gpus(1, **fitting)["ranks"][0]["hbm_gib"] < 2.2
    with pytest.raises(UsageError, match=r"do not fit.*placement of cached"):
        plan_for_gpus(1, weighted=dynamic, plain_0=static)
    with pytest.raises(UsageError, match=r"do not fit on the GPU.*model.tables.plain.rows"):
        plan_for_gpus(1, plain=dynamic)


@pytest.mark.parametrize("ranks", [2, 5, 16])
def test_the_quick_partitioner_gives_torchrecs_own_plan(plan_for_gpus, monkeypatch, ranks):
    entries = {"plain_0": Table(128, 4 * ROWS_IN_A_GIB), "plain_1": Table(64, ROWS_IN_A_GIB)}
    quick = plan_for_gpus(ranks, **entries)
    monkeypatch.setattr("recbench.parallel.sharding.QuickPartitioner", GreedyPerfPartitioner)
    assert quick == plan_for_gpus(ranks, **entries)
    assert {table["sharding"] for table in quick["tables"]} == {"row_wise", "table_wise"}

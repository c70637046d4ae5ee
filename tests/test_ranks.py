"""Two and three gloo ranks, against one rank that trains on all their batches."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import rank_jobs
import torch
from helpers import child_environment, fit
from rank_jobs import MAIN_TABLE, shared_data

from recbench.embeddings import Table
from recbench.kernels.tables.hashing import initial_rows, table_salt

each_case = pytest.mark.parametrize("case", rank_jobs.CASES, ids="-".join)


def launch(job, ranks, folder, gpu=False, script=rank_jobs.__file__):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"]
    environment = child_environment() | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    subprocess.run([sys.executable, *launcher, script, job], cwd=folder, env=environment, check=True)
    return [torch.load(folder / f"{job}.rank{rank}.pt", weights_only=False) for rank in range(ranks)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ranks")
    rng = np.random.default_rng(0)
    rows = [f"{user},{item},0" for user in range(21) for item in rng.choice(40, rng.integers(2, 9), replace=False)]
    (folder / "log.csv").write_text("\n".join(["user,item,time", *rows]))
    pd.DataFrame({"user": np.arange(200_000) // 1000, "item": 1, "time": 0}).to_parquet(folder / "long.parquet")
    return folder


@pytest.fixture(scope="module")
def ranks(folder):
    return launch("on_two_ranks", 2, folder)


@pytest.fixture(scope="module")
def three_ranks(ranks, folder):
    return launch("on_three_ranks", 3, folder)


def mean_losses(ranks, case, key="losses"):
    return np.mean([rank[case][key] for rank in ranks], axis=0).tolist()


def all_values(ranks, case, table):
    parts = [rank[case]["values"][table] for rank in ranks]
    values = {key: value for part in parts for key, value in part.items()}
    assert len(values) == sum(map(len, parts))
    return values


def assert_like_one_rank(ranks, case, alone, tolerance=1e-4):
    assert mean_losses(ranks, case) == pytest.approx(alone["losses"], rel=tolerance), case
    for rank in ranks:
        assert rank[case]["quality"] == ranks[0][case]["quality"] == pytest.approx(alone["quality"], rel=tolerance)
        torch.testing.assert_close(rank[case]["dense"], ranks[0][case]["dense"], rtol=0, atol=0)
    closeness = {"rtol": 10 * tolerance, "atol": tolerance / 10}
    torch.testing.assert_close(ranks[0][case]["dense"], alone["dense"], **closeness)
    for table, values in alone["values"].items():
        sharded = all_values(ranks, case, table)
        assert sharded.keys() == values.keys(), case
        np.testing.assert_allclose([sharded[key] for key in values], list(values.values()), **closeness)


def assert_only_rounded(ranks, case, alone, least=2e-6):
    """The weights end further from one rank's than fp32 leaves them, but no further than rounding does."""
    assert mean_losses(ranks, case) == pytest.approx(alone["losses"], rel=5e-3), case
    errors = [(ranks[0][case]["dense"][name] - weight).abs().max().item() for name, weight in alone["dense"].items()]
    for table, values in alone["values"].items():
        sharded = all_values(ranks, case, table)
        errors.append(np.abs(np.subtract([sharded[key] for key in values], list(values.values()))).max())
    assert least < max(errors) < 5e-3, case


@each_case
def test_two_ranks_train_like_one(ranks, case):
    module = rank_jobs.make_module(*case)
    alone = rank_jobs.outcome(module, *fit(module, shared_data(case[0]), **rank_jobs.TRAINING))
    assert_like_one_rank(ranks, case, alone)


def test_ids_that_are_sent_once_still_count_for_admission_and_eviction(ranks):
    alone = rank_jobs.counted(1)
    assert_like_one_rank(ranks, "counted", alone)
    assert ranks[0]["counted"]["scores"] | ranks[1]["counted"]["scores"] == alone["scores"]
    assert sum(rank["counted"]["bytes"] for rank in ranks).tolist() == alone["bytes"].tolist()


@pytest.mark.parametrize("case", rank_jobs.TRANSITS, ids=str)
def test_rows_and_gradients_in_16_bits_are_only_rounded(ranks, case):
    assert_only_rounded(ranks, case, rank_jobs.in_16_bits(*case, 1), least=0)
    assert mean_losses(ranks, case) != mean_losses(ranks, (*case[:2], "base"))[:6]


@each_case
def test_a_table_is_where_its_config_and_its_plan_say(ranks, case):
    table = MAIN_TABLE[case[0]]
    (planned,) = (each for each in ranks[0][case]["plan"]["tables"] if each["name"] == table)
    assert planned["sharding"] == rank_jobs.LAYOUTS[case[1]][0].get("sharding", "row_wise")
    assert len(planned["ranks"]) == (1 if planned["sharding"] == "table_wise" else 2)
    if planned["sharding"] != "data_parallel":
        held = [rank[case]["values"][table] for rank in ranks]
        assert [rank for rank in range(2) if held[rank]] == planned["ranks"]
        widths = {len({column for _, column in values}) * 4 for values in held if values}
        assert widths == {shard["shape"][1] for shard in planned["shards"]} == {8 if "column" in case[1] else 16}


@each_case
def test_untouched_rows_stay_bit_identical(ranks, case):
    data, table = shared_data(case[0]), MAIN_TABLE[case[0]]
    batches = [data.batch("train", epoch, index) for epoch in range(2) for index in range(6)]
    touched = {id_ for batch in batches for id_ in batch.ids[table].values().tolist()}
    values = all_values(ranks, case, table)
    initial = initial_rows(table_salt(0, table), torch.arange(1000), range(16), 0.05).tolist()
    changed = {id_ for (id_, column), four in values.items() if four != initial[id_][column : column + 4]}
    assert changed <= touched
    assert len(changed) > len(touched) / 2
    assert {id_ for id_, _ in values} == (touched if "dynamic" in case[1] else set(range(1000)))


def test_all_pipelines_give_the_same_losses(ranks):
    for kind, layout, pipeline in rank_jobs.CASES:
        first = rank_jobs.LAYOUTS[layout][1][0]
        assert mean_losses(ranks, (kind, layout, pipeline)) == mean_losses(ranks, (kind, layout, first))


@each_case
def test_a_checkpoint_of_two_ranks_continues_on_two_and_on_one(ranks, folder, case):
    expected = mean_losses(ranks, case)[3:]
    assert mean_losses(ranks, case, "resumed") == pytest.approx(expected, rel=1e-6)
    assert rank_jobs.resumed_losses(case, folder) == pytest.approx(expected, rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("case", rank_jobs.MOVED_TO_THREE, ids="-".join)
def test_a_checkpoint_of_two_ranks_continues_on_three(ranks, three_ranks, case):
    assert mean_losses(three_ranks, case, "resumed") == pytest.approx(mean_losses(ranks, case)[3:], rel=1e-4)


@pytest.mark.slow
def test_an_overfilled_table_continues_exactly_on_two_ranks_and_whole_on_others(ranks, three_ranks, folder):
    for rank in ranks:
        (losses, counts), (resumed_losses, resumed_counts) = rank["overfilled"], rank["overfilled, resumed"]
        assert counts["table/plain/evictions"][20:].min() > 0
        assert resumed_losses == losses[20:]
        assert resumed_counts.to_dict("list") == counts[20:].to_dict("list")

    # The batch that was prefetched finds every row, so its loss is the same. Then other rows are evicted.
    expected = np.mean([rank["overfilled"][0][20] for rank in ranks])
    alone = rank_jobs.overfilled(1, ckpt_path=folder / "overfilled/step=20.ckpt")
    for resumed in ([alone], [rank["overfilled, resumed"] for rank in three_ranks]):
        assert np.mean([losses[0] for losses, _ in resumed]) == pytest.approx(expected, rel=1e-5)
        assert sum(counts["table/plain/rows_held"][0] for _, counts in resumed) == 2 * 200


@pytest.mark.parametrize("table", rank_jobs.LARGE_TABLES)
def test_a_rank_reads_only_its_part_of_a_checkpoint(ranks, table):
    expected = [0, 1] if table == "table_wise" else [0.5, 0.5]
    assert sorted(rank["read"][table] for rank in ranks) == pytest.approx(expected, abs=0.06)


@pytest.mark.slow
def test_more_ranks_share_the_reading_of_a_checkpoint_and_all_hear_of_damage(three_ranks):
    for table in ("dynamic", "fbgemm"):
        assert [rank["read"][table] for rank in three_ranks] == pytest.approx([1 / 3] * 3, abs=0.08)
    assert sum(rank["read"]["table_wise"] for rank in three_ranks) == pytest.approx(1, abs=0.2)
    (message,) = {rank["read"]["damaged"] for rank in three_ranks}
    assert "rank0.pt is damaged: a checksum is wrong" in message


def test_ranks_share_the_check_of_the_cache_and_mend_damage_in_any_part(ranks):
    assert [rank["cache"] for rank in ranks] == [(pytest.approx(0.5, abs=0.05), [True] * 3)] * 2


def test_one_ranks_overflow_stops_all_before_the_checkpoint(ranks, folder):
    assert ranks[0]["overflow"] == ranks[1]["overflow"]
    assert "501 distinct rows" in ranks[0]["overflow"]
    assert not list(folder.glob("overflowed*"))


@pytest.mark.gpu
@pytest.mark.parametrize("kind", MAIN_TABLE)
def test_empty_batches_and_odd_ids_on_a_gpu(kind):
    on_gpu = rank_jobs.odd_losses(kind, 1, "cuda")
    torch.distributed.destroy_process_group()
    assert on_gpu == pytest.approx(rank_jobs.odd_losses(kind, 1), rel=1e-3)


@pytest.mark.gpu
def test_two_ranks_that_share_a_gpu_prefetch_like_one_cpu(tmp_path):
    sharing = launch("sharing_a_gpu", 2, tmp_path, gpu=True)
    for kind in MAIN_TABLE:
        assert mean_losses(sharing, kind) == pytest.approx(rank_jobs.stored_losses(kind, "cpu", 1), rel=1e-3)


@pytest.mark.parametrize("kind", MAIN_TABLE)
def test_unequal_and_empty_batches_with_odd_ids_train_like_one_rank(ranks, kind):
    assert mean_losses(ranks, "odd", kind) == pytest.approx(rank_jobs.odd_losses(kind, 1), rel=1e-4)


def test_retrieval_quality_is_exact_over_uneven_batches(ranks, folder):
    alone = rank_jobs.untrained_retrieval(folder, Table(8))
    assert alone["val/hr_at_10"] > 0
    assert ranks[0]["retrieval"] == [pytest.approx(alone)] * 2


def test_a_straggler_shows_as_the_other_ranks_wait(ranks):
    waiting, straggling = (rank["steps"] for rank in ranks)
    assert waiting["rank"].tolist() == [0] * 6
    assert straggling["rank"].tolist() == [1] * 6
    before, during = waiting.comm_wait_ms[1:3], waiting.comm_wait_ms[3:]
    assert (during > 500).all()  # Of the 1,000 ms that the straggler sleeps.
    assert before.min() < during.min() / 2
    assert straggling.comm_wait_ms[3:].min() < during.min() / 2

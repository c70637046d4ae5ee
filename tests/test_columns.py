"""The table of columns is complete, and gives the reductions and directions that were released."""

import re
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, make_trainer, spooled_rows, spooling_callback

from recbench import columns
from recbench.analysis.splits import TRANSFERS
from recbench.data import Distribution, FeatureGroup
from recbench.micro.base import Steps
from recbench.micro.comms import CollectiveBenchmark, OverlapBenchmark
from recbench.micro.embedding import EmbeddingBenchmark, LookupPasses
from recbench.micro.layer import LayerSweep
from recbench.micro.ring import RingBenchmark
from recbench.micro.sweep import ShapeGrid
from recbench.tracking.spool import Spool
from recbench.tracking.summary import SpooledSteps, across_ranks, summarize, to_frame
from recbench.training.strategy import RankStrategy

EXAMPLE_PREFIXES = {"table": "table/item", "size": "64KiB", "split": "2x4", "shape": "b32-t4096-h4-d256-z1.2"}
OURS = [
    *columns.COLUMNS,
    *(f"{EXAMPLE_PREFIXES[family]}/{name}" for family, (_, own) in columns.FAMILIES.items() for name in own),
]
USERS = [
    *("mine_ms", "mine_gib", "nvlink_bw_gb_per_s", "mine_hidden_share", "hits", "rows_per_s", "mine_ms.max"),
    *("val_acc", "val_loss", "val/f1", "test_accuracy", "recall_at_5", "recall/latency_ms", "auc/bytes"),
    *("table/item/mine_ms", "mine/loss", "mine/compiles", "1MiB/mine"),
]


def unknown(names):
    return [name for name in names if not columns.known_column(columns.split_statistic(name)[0])]


def recorded(module, data, **settings):
    perf = spooling_callback(warmup_steps=0)
    make_trainer(callbacks=[perf], **settings).fit(module, data)
    return list(across_ranks(spooled_rows(perf)))


def released_reduction(name):
    counters = ("compiles", "malloc_retries", "device_mallocs")
    if name == "loss":
        return "mean"
    if name == "gpu_clock_mhz" or name.startswith("throttled/"):  # The slowest GPU's.
        return "min" if name == "gpu_clock_mhz" else "max"
    if name in ("dense_lr", "table_lr"):  # Every rank has the same.
        return "max"
    if name.endswith(("_ms", "_gib")) or name in (*counters, "imbalance_before", "imbalance_after"):
        return "max"
    return "min" if name.endswith(("bw_gb_per_s", "hidden_share")) else "sum"


def released_direction(name):
    good = r"_per_s$|^tflops$|^mfu$|hidden_share|hit_rate|cache_hits|auc|hr_at|ndcg|^val.*acc|accuracy|recall"
    return bool(re.search(good, name))


def test_every_name_is_reduced_over_the_ranks_as_it_was_released():
    results = {"max": 3, "min": 1, "sum": 4, "mean": 2}
    for name in {*OURS, *USERS} - set(columns.INDEX_COLUMNS):
        rows = to_frame([{"rank": rank, "step": 0, name: value} for rank, value in enumerate([1, 3])])
        assert across_ranks(rows)[name].item() == results[released_reduction(name)], name


def test_a_name_that_has_a_direction_has_the_one_that_it_was_released_with():
    for name in OURS:
        assert bool(columns.column(name).more_is_better) == (released_direction(name) or name == "gpu_clock_mhz"), name


@pytest.mark.parametrize(
    ("more_is_better", "names"),
    [
        (True, "rows_per_s mine_hidden_share val_acc val/f1 val_mrr test_accuracy recall_at_5 val/HR_10 val/ndcg10"),
        (True, "val_BinaryAUROC val/click_auc val/MAP_at_20"),
        (False, "mine_ms mine_gib recall/latency_ms val_loss val_loss_epoch val/rmse val/logloss val/ne_click"),
        (None, "samples table/item/capacity val/score val/auction_price grad_acc id_map_size val/auc_loss"),
        (None, "val/auc_std loss_scale val/neg_mse val/one"),
    ],
)
def test_a_direction_is_taken_only_from_a_name_that_tells_it(more_is_better, names):
    assert [name for name in names.split() if columns.column(name).more_is_better is not more_is_better] == []


def test_only_users_names_are_guessed_from():
    assert [name for name in OURS if not columns.known_column(name)] == []
    assert [name for name in USERS if columns.known_column(name)] == []
    assert not columns.column("table/auction/cache_misses").more_is_better


def test_what_a_gpu_recorded_and_its_summary_are_in_the_table():
    rows = to_frame(pd.read_csv(ROOT / "tests/recorded/healthy.csv").to_dict("records"))
    names = [*rows, *summarize(across_ranks(rows), ranks=1, peak_tflops=989), *columns.HEADLINE_METRICS]
    assert unknown(names) == []


def test_what_two_ranks_recorded_and_logged_is_in_the_table():
    shutil.copytree(ROOT / "tests/samples/v1/spool", "spool")
    spooled = SpooledSteps(Spool(Path("spool")))
    steps = spooled.read_to_end()
    assert unknown([*steps, *spooled.summarize(steps)]) == []


@pytest.mark.parametrize(
    "benchmark",
    [
        lambda: CollectiveBenchmark("all_reduce", [100, "1KiB"], 1),
        lambda: OverlapBenchmark("sync", 400, 8, 1, 1),
        lambda: RingBenchmark("softmax", 8, 1, 1, 8),
        lambda: LayerSweep(grids={"a": ShapeGrid([1], [8], [1], [32]), "b": ShapeGrid([2], [8], [1], [32], 1.2)}),
    ],
    ids=["collective", "overlap", "ring", "sweep"],
)
def test_what_a_benchmark_reports_is_in_the_table(benchmark):
    assert unknown(recorded(benchmark(), Steps(1), strategy=RankStrategy())) == []


def test_what_tables_report_is_in_the_table():
    benchmark = EmbeddingBenchmark(placement="cached", cached_share_of_touched=2, dim=4)
    data = LookupPasses(1, batch_size=4, batches=2, features={"ids": FeatureGroup(ids=Distribution(99))})
    names = recorded(benchmark, data)
    assert {"lookup_ms", "table/ids/hit_rate", "table/ids/occupancy", "table/ids/bytes_moved"} <= set(names)
    assert unknown(names) == []


def test_the_hops_of_a_ring_are_in_the_table():
    hops = [hop for rings in TRANSFERS.values() for ring in rings for hop in ring]
    assert unknown(f"2x2/{name}" for hop in hops for name in (hop, hop.replace("comm_ms", "bytes"))) == []


@pytest.mark.parametrize(
    ("metric", "heading", "cell"),
    [
        ("step_ms.mean", "Step ms", "1,234.57"),
        ("gpu_ms.p90", "GPU P90 ms", "1,234.57"),
        ("rss_gib.max", "Host memory GiB", "1,234.57"),
        ("malloc_retries.max", "Retries max", "1,235"),
        ("1MiB/busbw_gb_per_s", "busbw GB/s", "1,234.57"),
        ("test/hr_at_10", "Test HR@10", "1234.5678"),
    ],
)
def test_a_metric_has_a_heading_and_a_format(metric, heading, cell):
    assert columns.heading(metric) == heading
    assert columns.formatted(metric, 1234.5678) == cell

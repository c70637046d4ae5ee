"""The table of columns is complete, and gives the reductions and directions that were released."""

import re
from pathlib import Path

import pandas as pd
import pytest

from recbench import columns
from recbench.tracking.summary import across_ranks, summarize, to_frame

ROOT = Path(__file__).parents[1]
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


def released_reduction(name):
    counters = ("compiles", "malloc_retries", "device_mallocs")
    if name == "loss":
        return "mean"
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


def test_every_name_has_the_direction_that_it_was_released_with():
    for name in (*OURS, *USERS):
        assert columns.column(name).more_is_better == released_direction(name), name


def test_only_users_names_are_guessed_from():
    assert [name for name in OURS if not columns.known_column(name)] == []
    assert [name for name in USERS if columns.known_column(name)] == []
    assert not columns.column("table/auction/cache_misses").more_is_better


def test_what_a_gpu_recorded_and_its_summary_are_in_the_table():
    rows = to_frame(pd.read_csv(ROOT / "tests/recorded/healthy.csv").to_dict("records"))
    names = [*rows, *summarize(across_ranks(rows), ranks=1, peak_tflops=989), *columns.HEADLINE_METRICS]
    assert [name for name in names if not columns.known_column(columns.split_statistic(name)[0])] == []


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

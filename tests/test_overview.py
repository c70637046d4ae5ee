"""The one table that `recbench run` ends with."""

import io
import os
import re
from contextlib import redirect_stdout

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT
from made_up import HOSTILE, Shelf, call, rows, taking

from recbench.cli.results import conclude
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri

pytestmark = pytest.mark.usefixtures("empty_store")

ON_A_CPU = {"rss_gib": 0.75, "cpu_ms": 9.0}, {"samples_per_s": 23_456, "tflops": 0.0123}
ON_A_GPU = (
    {"rss_gib": 33.25, "gpu_ms": 9.0, "gpu_alloc_gib": 41.5, "gpu_reserved_gib": 50.0, "malloc_retries": 0.0},
    {"samples_per_s": 1_234_567, "tflops": 345.0, "mfu": 0.349, "plan/hbm_gib": 20.0},
)
CUDA_OOM = "Rank 0 failed first: it raised OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."


def variant(ms, extends=None, device=ON_A_GPU, columns=None, metrics=None, files=None):
    tags = {"recbench.size": "full"} | ({"recbench.extends": extends} if extends else {})
    return taking(ms, device[0] | (columns or {}), metrics=device[1] | (metrics or {}), tags=tags, files=files)


def smoke(device):
    clicks, retrieval = {"val/auc": 0.512, "val/ne": 1.001}, {"val/hr_at_10": 0.123, "val/ndcg_at_10": 0.061}
    variants = {}
    for name, quality in {"hstu-ranking": clicks, "hstu-retrieval": retrieval, "dlrm": clicks}.items():
        workload = {"workload.json": {"features": {name: {"length_mean": 4}}}}
        settings = {"device": device, "files": workload, "metrics": quality}
        variants |= {name: variant(20, **settings), f"{name}-dynamic": variant(30, name, **settings)}
    return variants


def concluded(capsys, store=None, width=100):
    conclude("study", Catalog(tracking_uri()).runs("study"), store)
    printed = re.sub(r"\x1b\[[\d;]*m", "", capsys.readouterr().out)
    assert max(map(len, printed.splitlines())) <= width, printed
    assert len(re.findall("─+", printed)) == 1, printed
    return printed


def cells(printed, name):
    (line,) = (line for line in printed.splitlines() if line.startswith(f"{name} "))
    return re.split(r"  +", line.strip())[1:]


def change(cell):
    return float(cell.removesuffix("%"))


@pytest.mark.parametrize("device", [ON_A_CPU, ON_A_GPU], ids=["cpu", "gpu"])
def test_one_repeat_gives_figures_and_changes_and_says_once_what_a_verdict_takes(device, capsys):
    (shelf := Shelf()).study(smoke(device), repeats=1)
    printed = concluded(capsys, shelf.store)
    assert "study: 6 variants (full size, 1 repeat)" in printed
    assert "inconclusive" not in printed
    assert "?" not in printed
    assert printed.count("--repeats 3") == 1
    assert "recbench compare study" in printed

    step_ms, *figures, changed = cells(printed, "hstu-retrieval-dynamic")
    assert float(step_ms) == pytest.approx(30, rel=0.02)
    assert change(changed) == pytest.approx(50, abs=3)
    if device is ON_A_CPU:
        assert figures == ["23,456", "0.0123", "0.75", "-", "0.123", "hstu-retrieval"]
        assert "GPU" not in printed
    else:
        assert figures == ["1,234,567", "345", "34.9%", "41.50", "33.25", "-", "0.123"]
        assert "against the nearest variant above" in printed


def test_repeats_give_verdicts_and_only_the_checks_that_are_worse(capsys):
    def cached(ms, extends, **columns):
        return variant(ms, extends, columns={"table/t/cache_hits": 80.0, "table/t/cache_misses": 20.0} | columns)

    noisy = lambda seed: rows(100 + 10 * (seed % 3), seed=seed), {}
    variants = {"regular-base": variant(100), "regular-sdd": variant(80, "regular-base")}
    variants |= {"kvzch-base": cached(130, "regular-base"), "kvzch-sdd": cached(130, "kvzch-base", gpu_alloc_gib=50.0)}
    Shelf().study(variants | {"noisy": noisy})
    printed = concluded(capsys)
    assert "study: 1 slower, 1 faster, 1 same, 1 inconclusive" in printed
    assert {"80.0%", "1,234,567", "41.50", "regular-base", "slower"} <= set(cells(printed, "kvzch-base"))
    assert cells(printed, "regular-sdd")[-1] == "faster"
    assert [line for line in printed.splitlines() if "worse than" in line] == [
        "kvzch-sdd: worse than kvzch-base in GPU allocated (+20.5%)."
    ]
    assert re.search(r"To decide what is inconclusive, try --repeats \d+", printed)
    assert "?" not in printed
    assert "recbench compare" not in printed  # There is no store to read.


@pytest.mark.parametrize(
    ("columns", "metrics", "shown"),
    [
        ({"imbalance_before": 1.456, "imbalance_after": 1.012}, {}, {"1.456", "1.012", "345", "34.9%"}),
        ({}, {"val/auc": 0.791, "val/ne": 0.812}, {"0.791", "0.812"}),
        ({}, {"test/hr_at_10": 0.3097, "test/ndcg_at_10": 0.172, "val/hr_at_10": 0.32}, {"0.3097", "0.1720", "0.320"}),
    ],
    ids=["balancer", "criteo", "movielens-1m"],
)
def test_an_experiments_own_figures_are_shown(columns, metrics, shown, capsys):
    Shelf().study({"published": variant(10), "wider": variant(12, columns=columns, metrics=metrics)}, repeats=1)
    assert shown <= set(cells(concluded(capsys), "wider"))


def test_lookups_come_before_throughput_where_names_are_long(capsys):
    def lookups(extends=None):
        times = {"lookup_ms": 12.5, "lookup_forward_ms": 4.25, "lookup_backward_ms": 8.25}
        return variant(1250, extends, columns=times | {"table/t/cache_hits": 9.0, "table/t/cache_misses": 1.0})

    names = "fbgemm-cached-80-steep", "fbgemm-cached-20", "cached-80-steep", "cached-20"
    Shelf().study(dict(zip(names, map(lookups, [None, None, *names[:2]]), strict=True)), repeats=1)
    assert {"12.50", "4.25", "8.25", "90.0%", names[0]} <= set(cells(concluded(capsys), names[2]))


def test_runs_recorded_on_an_h100_show_their_causes(capsys):
    def recorded(name):
        frame = pd.read_csv(ROOT / f"tests/recorded/{name}.csv")
        return lambda seed: frame.assign(step_ms=frame["step_ms"] + seed / 1000), {"metrics": ON_A_GPU[1]}

    planted = {"starved-loader": "data_wait", "triton-recompile": "recompile", "garbage": "gc", "leak": "memory_growth"}
    Shelf().study({name: recorded(name) for name in ("healthy", *planted)}, repeats=2)
    printed = concluded(capsys)
    for name, cause in planted.items():
        assert cells(printed, name)[-1].startswith(cause)
    assert "against healthy" in printed
    assert "largest cause" not in printed


def test_causes_that_do_not_fit_are_named_below_the_table(capsys):
    steady, leaking = {"gc_ms": 0.0, "rss_gib": 1.0}, {"gc_ms": 15.0, "rss_gib": np.linspace(1, 2, 105)}
    variants = {"healthy": variant(10, columns=steady), "same": variant(10, columns=steady)}
    Shelf().study(variants | {"a-leak-behind-the-collector": variant(60, columns=leaking)}, repeats=2)
    printed = concluded(capsys)
    assert "Largest cause" not in printed
    (note,) = (line for line in printed.splitlines() if "largest cause" in line)
    assert re.fullmatch(r"a-leak-behind-the-collector: the largest cause is gc, 15.0 of \S+ ms; memory_growth.", note)


def test_what_failed_or_was_skipped_stays_visible(capsys):
    greedy = taking(10, status="FAILED", tags={"recbench.failure": CUDA_OOM})
    skipped = [{"name": "pair", "reason": "needs at least 2 ranks", "extends": None, "position": 1}]
    variants = {"greedy": greedy, "base": variant(10), "flaky": variant(12), "broken": taking(10, status="FAILED")}
    variants["brief"] = lambda _: rows().head(3), {"metrics": {"val/auc": 0.625}}
    (shelf := Shelf()).study(variants, repeats=2, files={"skipped.json": {"variants": skipped}})
    shelf.add("flaky", rows(900), "KILLED", {"recbench.invocation": "first", "recbench.position": "2"})
    printed = concluded(capsys)
    assert cells(printed, "greedy")[-1] == "out of memory"
    assert cells(printed, "broken")[-1] == "failed"
    assert cells(printed, "brief")[-2:] == ["0.625", "not timed"]
    assert float(cells(printed, "flaky")[0]) == pytest.approx(12, rel=0.02)
    for line in ("greedy: 2 of 2 out of memory.", "flaky: 1 of 3 failed.", "pair: skipped. It needs at least 2 ranks."):
        assert line in printed.splitlines()


def test_a_variant_that_diverged_is_named_even_with_one_repeat_and_has_no_quality(capsys):
    losses = {"wild": np.where(np.arange(105) < 7, 0.5, np.nan), "base": 0.5, "slow": 0.5}
    variants = {name: taking(10, {"loss": loss}, metrics={"val/auc": 0.625}) for name, loss in losses.items()}
    Shelf().study(variants, repeats=1)
    printed = concluded(capsys)
    assert "study: 3 variants, 1 diverged" in printed
    assert "wild: 1 of 1 diverged at step 7." in printed
    assert cells(printed, "wild")[1:] == ["-", "diverged"]
    assert cells(printed, "slow")[1:3] == ["0.625", "base"]


def test_a_study_over_batch_sizes_gets_verdicts_on_the_time_a_sample(capsys):
    Shelf().study({"b8": taking(16, {"samples": 8.0}), "b32": taking(32, {"samples": 32.0})})
    printed = concluded(capsys)
    before, after = (float(cells(printed, name)[2]) for name in ("b8", "b32"))
    assert (before, after) == pytest.approx((2, 1), rel=0.02)
    (changed,) = (cell for cell in cells(printed, "b32") if cell.endswith(" a sample"))
    assert change(changed.removesuffix(" a sample")) == pytest.approx(100 * (after / before - 1), abs=0.5)
    assert cells(printed, "b32")[-1] == "faster"
    assert "the verdict is on the time a sample" in printed
    assert "worse than" not in printed


def test_the_change_is_that_between_the_step_times_beside_it(capsys):
    times = iter([10.0, 10.0, 40.0])
    Shelf().study({"base": (lambda _: rows(step_ms=next(times)), {}), "other": taking(1, {"step_ms": 18.0})})
    printed = concluded(capsys)
    assert (cells(printed, "base")[0], cells(printed, "other")[0]) == ("20.00", "18.00")
    assert {"-10.0%", "too few runs"} <= set(cells(printed, "other"))
    assert "Less is better." in printed


def test_the_report_is_published_though_the_output_is_not_read():
    (shelf := Shelf()).study({"base": taking(10), "slow": taking(12)}, repeats=1)
    runs = Catalog(tracking_uri()).runs("study")
    reader, writer = os.pipe()
    os.close(reader)
    with io.TextIOWrapper(io.FileIO(writer, "w")) as unread, redirect_stdout(unread), pytest.raises(BrokenPipeError):
        conclude("study", runs, shelf.store)
    assert "report.html" in {each.path for each in shelf.store.client.list_artifacts(runs[0].id)}


def test_names_stay_text(capsys):
    Shelf().study({HOSTILE: taking(10), "[red]a[/x]": taking(10, status="FAILED"), "b": taking(10)}, repeats=1)
    conclude("study", Catalog(tracking_uri()).runs("study"), None)
    printed = capsys.readouterr().out
    assert "\x1b" not in printed
    assert r"\x1b[2J\n</td>" in printed
    assert cells(printed, "[red]a[/x]")[-1] == "failed"


@pytest.mark.parametrize("width", [60, 200])
def test_a_narrow_terminal_gets_fewer_figures_and_compare_keeps_them_all(width, capsys, monkeypatch):
    for name, value in {"TTY_COMPATIBLE": "1", "TERM": "xterm", "COLUMNS": str(width)}.items():
        monkeypatch.setenv(name, value)
    shelf = Shelf()
    for ms in (10, 14):
        retries = np.r_[[0] * 85, [1] * 19, 1234]
        columns = ON_A_GPU[0] | {"step_ms": float(ms), "rss_gib": ms / 8, "malloc_retries": retries}
        shelf.add("a-long-name", rows(**columns), metrics=ON_A_GPU[1])
    assert {"12.00", "1.75"} <= set(cells(concluded(capsys, width=min(width, 100)), "a-long-name"))

    compared = re.sub(r"\x1b\[[\d;]*m", "", call(capsys, "compare", "study").out).partition("Figures")[2]
    figures = [word for line in compared.splitlines() if line.startswith("a-long-name ") for word in line.split()[1:]]
    assert " ".join(figures) == "12.00 2.83 9.00 1,234,567 345 34.9% 20.00 41.50 50.00 0 1 1,234 1.75"

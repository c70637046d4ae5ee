"""What must not fool a verdict: a loss that diverged, another batch size, a metric's direction, and too few runs."""

import csv
import io
import json
import math
from pathlib import Path

import numpy as np
import pytest
from made_up import Shelf, as_json, call, rows, taking
from spools import dead_spool, only_run, row

from recbench import load_runs
from recbench.cli import runs as runs_command
from recbench.cli.main import build_parser
from recbench.errors import UsageError
from recbench.records import DIVERGED_TAG
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.mlflow_run import RunWriter
from recbench.tracking.spool import StepWriter
from recbench.tracking.store import MlflowStore
from recbench.tracking.summary import across_ranks, diverged_at, series_points, to_frame, with_index_types

LOSSES = {"1": 1.0, "n": math.nan, "i": math.inf}
WILD = np.where(np.arange(105) < 7, 1.0, np.nan)


@pytest.fixture
def shelf(empty_store):
    return Shelf()


def rows_of(*ranks, **values):
    """A letter for each step of each rank: its loss is 1, NaN or infinite, or `.` if it reported none."""
    return [
        row(step, rank, step_ms=1, **values, **({"loss": LOSSES[letter]} if letter != "." else {}))
        for rank, letters in enumerate(ranks)
        for step, letter in enumerate(letters)
    ]


def as_released(frame):
    return with_index_types(frame.drop(columns="loss_not_finite"))


def judged(capsys, *arguments):
    (found,) = as_json(capsys, "compare", *arguments)["comparisons"]
    return found


def gate(capsys, *arguments):
    printed = call(capsys, "compare", *arguments, "--fail-on-regression", status=1).err
    return [line.removeprefix("The gate fails: ") for line in printed.splitlines() if line.startswith("The gate")]


@pytest.mark.parametrize(
    ("ranks", "step"),
    [
        ("111111", None),
        ("111nnn", 3),
        ("111iii", 3),
        ("11innn", 2),
        ("nnnnnn", 0),
        ("1..1..1..", None),
        ("..1..1..n..n..n..", 8),
        ("11i111", 2),
        ("1i1i1i1", 1),
        ("111111 111nnn", 3),
        ("111111 ......", None),
    ],
)
def test_a_run_diverges_at_the_first_step_whose_loss_is_not_finite(ranks, step):
    frame = to_frame(rows_of(*ranks.split()))
    assert diverged_at(across_ranks(frame)) == diverged_at(across_ranks(as_released(frame))) == step


def test_a_loss_that_is_missing_at_the_end_is_told_from_one_that_is_nan():
    for letters, step in [("1.......", None), ("1111....", None), ("11111n", 5), ("1..1..n.", 6), ("11n111", 2)]:
        assert diverged_at(across_ranks(to_frame(rows_of(letters)))) == step
    for values, step in [({"backward_ms": 1}, 5), ({}, None)]:
        assert diverged_at(across_ranks(as_released(to_frame(rows_of("11111n", **values))))) == step


def test_the_series_of_losses_is_nan_only_where_a_loss_was():
    steps = across_ranks(to_frame(rows_of("1.1.1.1" + "..1" * 700, "1...n.." + "..." * 700)))
    points = {step: value for key, value, _, step in series_points(steps) if key == "train/loss"}
    assert math.isnan(points.pop(4))
    assert list(points)[:4] == [0, 2, 6, 9]
    assert max(points) > 2100
    assert set(points.values()) == {1}


def test_the_store_has_the_mark_while_it_trains_and_no_figure_of_a_nan_model(empty_store):
    spool = dead_spool()
    writer, upload = StepWriter(spool.steps_file(0)), RunWriter(MlflowStore(tracking_uri()), spool)
    spool.add_metrics({"val/auc": 0.7}, 1)
    marks = []
    for each in rows_of("1.1nn"):
        writer.write(each)
        upload.push()
        marks.append(only_run("study").data.tags.get(DIVERGED_TAG))
    writer.close()
    assert marks == [None, None, None, "3", "3"]

    spool.add_metrics({"val/auc": math.nan, "val/ne": math.nan}, 4)
    spool.end("FINISHED")
    upload.finish()
    stored = only_run("study").data.metrics
    assert math.isnan(stored["val/auc"])
    assert "val/ne" not in stored
    assert load_runs().diverged_at_step.tolist() == [3]
    assert Catalog(tracking_uri()).runs("study")[0].diverged_at == 3


def test_a_loss_that_was_reported_only_once_is_stored_as_that(empty_store):
    spool = dead_spool()
    writer = StepWriter(spool.steps_file(0))
    for each in rows_of("1......."):
        writer.write(each)
    writer.close()
    spool.end("FINISHED")
    RunWriter(MlflowStore(tracking_uri()), spool).finish()
    (run,) = Catalog(tracking_uri()).runs("study")
    assert (run.diverged_at, run.tags.get(DIVERGED_TAG), run.metrics["train/loss"]) == (None, None, 1)


def test_a_released_run_that_diverged_is_listed_as_that(shelf, capsys):
    sparse = np.where(np.arange(105) % 10, np.nan, 1.0)
    for name, loss in {"fine": np.ones(105), "sparse": sparse, "wild": WILD, "infinite": np.inf * np.ones(105)}.items():
        shelf.add(name, rows(loss=loss), metrics={"train/loss": loss[-1], "val_mrr": 0.5, "step_ms.mean": 10})
    runs_command.main(build_parser().parse_args(["runs", "--json"]))
    listed = [(run.get("diverged_at_step"), run.get("val_mrr")) for run in json.loads(capsys.readouterr().out)]
    assert listed == [(None, 0.5), (None, 0.5), (7, None), (0, None)]
    runs_command.main(build_parser().parse_args(["runs"]))
    assert "diverged at step 7" in capsys.readouterr().out


def test_a_variant_that_diverged_is_never_faster_and_no_baseline(shelf, capsys):
    once = iter([1.0, WILD, 1.0])
    variants = {"wild": taking(5, {"loss": WILD}, metrics={"val/auc": 0.987}), "base": taking(10, {"loss": 1.0})}
    variants["once"] = lambda seed: rows(5, seed=seed, loss=next(once)), {"tags": {"recbench.extends": "wild"}}
    shelf.study(variants)

    found = judged(capsys, "study")
    assert (found["baseline"], found["candidate"], found["verdict"]) == ("base", "once", "diverged")
    assert (found["ratio"], found["diverged_at_step"], found["regressed"]) == (None, 7, True)
    assert [(check["metric"], check["verdict"]) for check in found["checks"]] == [("loss.final", "worse")]
    assert gate(capsys, "study") == ["once diverged at step 7.", "wild diverged at step 7."]
    assert gate(capsys, "study/once", "study/base")[-1] == "once diverged at step 7."
    assert judged(capsys, "study/base", "study/wild", "--metric=loss")["verdict"] == "worse"
    assert judged(capsys, "study/wild", "study/base")["verdict"] == "inconclusive"

    for output in ("--markdown", "--csv", "--html=report.html"):
        printed = call(capsys, "compare", "study", output).out
        assert "diverged at step 7" in printed
        assert "0.987" not in printed
    assert "wild diverged at step 7, and takes" in Path("report.html").read_text()
    assert as_json(capsys, "explain", "study/wild")["diverged_at_step"] == 7
    assert as_json(capsys, "explain", "study/base", "--against=study/wild")["difference_ms"] is None


def test_samples_that_are_reported_now_and_then_make_no_slowdown_faster(shelf, capsys):
    every_tenth = np.where(np.arange(105) % 10 == 9, 80.0, np.nan)
    shelf.study({"base": taking(10, {"samples": 8.0}), "slow": taking(30, {"samples": every_tenth})})
    found = judged(capsys, "study")
    assert (found["metric"], found["verdict"]) == ("step_ms", "slower")
    assert "slow has `samples` in only some steps" in found["warnings"][0]


def test_another_batch_size_is_judged_by_the_time_a_sample(shelf, capsys):
    def batch(ms, samples, loss=1.0):
        return taking(ms, {"samples": float(samples), "loss": loss})

    shelf.study({"b8": batch(10, 8), "b32": batch(20, 32, 2.0), "b2": batch(5, 2), "b32-tuned": batch(15, 32, 2.0)})
    found = as_json(capsys, "compare", "study")["comparisons"]
    assert [(each["baseline"], each["metric"], each["verdict"], each["regressed"]) for each in found] == [
        ("b8", "ms_per_sample", "faster", False),
        ("b8", "ms_per_sample", "slower", True),
        ("b32", "step_ms", "faster", False),
    ]
    assert found[0]["ratio"] == pytest.approx(0.5, rel=0.02)
    assert (found[0]["checks"][0]["metric"], found[0]["checks"][0]["verdict"]) == ("ms_per_sample.p99", "faster")

    pair = "study/b8", "study/b32"
    for output in ("--markdown", "--csv", "--html=report.html"):
        assert "the verdict is on the time a sample" in call(capsys, "compare", *pair, output).out
    assert '<span class="pill good">faster</span>' in Path("report.html").read_text()
    assert "(faster in time a sample)" in call(capsys, "explain", pair[1], "--against", pair[0]).out
    asked = judged(capsys, *pair, "--metric", "step_ms")
    assert (asked["metric"], asked["verdict"]) == ("step_ms", "slower")


def test_another_batch_size_is_the_same_workload_only_if_its_samples_are_alike(shelf, capsys):
    def add(name, samples, length, unique_share, ids="1000"):
        tokens = np.random.default_rng(samples).exponential(length, (105, samples)).sum(axis=1)
        features = {"item": {"length_mean": tokens[:8].mean() / samples, "unique_share": unique_share}}
        params = {"data.batch_size": str(samples), "data.items.max": ids}
        frame = rows(samples=float(samples), tokens=tokens)
        shelf.add(name, frame, params=params, files={"workload.json": {"features": features}})

    add("base", 4, 100, 0.9)
    add("larger", 32, 100, 0.6)
    add("longer", 16, 200, 0.6)
    add("fewer-ids", 8, 100, 0.1, ids="10")
    assert judged(capsys, "study")["candidate"] == "larger"


def test_a_verdict_says_its_direction_and_asks_for_one_that_it_does_not_know(shelf, capsys):
    def variant(value):
        return taking(10, {"loss": value}, metrics=dict.fromkeys(["val_mrr", "val/rmse", "val/score"], value))

    shelf.study({"base": variant(0.2), "doubled": variant(0.4)})
    for flags, better, verdict in [
        ([], "less", "same"),
        (["--metric=val_mrr"], "more", "better"),
        (["--metric=val/rmse"], "less", "worse"),
        (["--metric=loss"], "less", "worse"),
        (["--metric=val/score", "--better=more"], "more", "better"),
        (["--metric=val/score", "--better=less"], "less", "worse"),
    ]:
        found = judged(capsys, "study", *flags)
        assert (found["better"], found["verdict"]) == (better, verdict)
    printed = call(capsys, "compare", "study", "--metric=val_mrr").out
    assert "study: 1 better" in printed
    assert "More val_mrr counts as better" in printed
    assert "Less step time counts as faster" in call(capsys, "compare", "study").out
    table = csv.DictReader(io.StringIO(call(capsys, "compare", "study", "--metric=val_mrr", "--csv").out))
    assert [each["better"] for each in table][:2] == ["more", "less"]
    with pytest.raises(UsageError, match="--better more or --better less"):
        call(capsys, "compare", "study", "--metric=val/score")


def test_an_interval_that_tells_nothing_is_not_shown(shelf, capsys):
    for name, times in {"base": (10, 10), "noisy": (8, 40), "far": (1000, 1600)}.items():
        for ms in times:
            shelf.add(name, rows(step_ms=float(ms)))
    found = judged(capsys, "base", "noisy")
    assert (found["interval"], found["too_few_runs"], found["ratio"]) == ([None, None], True, 2.4)
    assert "+140.0%  too few runs  inconclusive" in call(capsys, "compare", "base", "noisy").out
    assert "% or more  slower" in call(capsys, "compare", "base", "far").out


def test_a_run_without_its_partner_counts_in_the_change_and_the_verdict_agrees(shelf, capsys):
    for repeat, (before, after) in enumerate([(10, 12), (10, 12.01), (10, 12), (30, None)]):
        tags = {"recbench.invocation": "first", "recbench.repeat": str(repeat)}
        shelf.add("base", rows(step_ms=float(before)), tags=tags)
        shelf.add("other", rows(step_ms=float(after or 1)), "FINISHED" if after else "FAILED", tags)
    result = as_json(capsys, "compare", "study")
    (found,), (before, after) = result["comparisons"], (each["value"] for each in result["variants"])
    assert found["ratio"] == pytest.approx(after / before) == pytest.approx(0.8, abs=0.01)
    assert (found["paired"], found["verdict"]) == (True, "inconclusive")

"""`--best` and `--within`: a sweep's answer."""

import csv
import io

import numpy as np
import pytest
from made_up import HOSTILE, Shelf, as_json, call, rows, taking

from recbench.analysis.best import Goal, find_best
from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.tracking.failures import FAILURE_TAG
from recbench.tracking.runs import Folder, Run

OUT_OF_MEMORY = {"status": "FAILED", "tags": {FAILURE_TAG: "torch.OutOfMemoryError: CUDA out of memory."}}


def sized(ms, samples, gib, auc):
    figures = {"samples_per_s": 1000 * samples / ms, "val/auc": auc, "val/score": auc}
    return taking(ms, {"samples": samples} | ({"gpu_alloc_gib": gib} if gib else {}), metrics=figures)


def best(capsys, *arguments):
    found = as_json(capsys, "compare", "study", *arguments)["best"]
    return found, {each["name"]: (each["standing"], each["reason"]) for each in found["standings"]}


def test_a_sweep_names_its_best_under_limits_in_every_format(capsys, tmp_path):
    variants = {
        "small": sized(10, 100, 5, 0.80),
        HOSTILE: sized(20.4, 400, 20, 0.79),
        "large": sized(20, 400, 40, 0.78),
        "huge": sized(20, 800, 41, 0.70),
        "unmeasured": sized(10, 800, None, 0.75),
        "nan": taking(1, {"samples": 800, "gpu_alloc_gib": 1, "loss": [1.0] * 50 + [np.nan] * 55}),
        "oom": taking(1, **OUT_OF_MEMORY),
    }
    Shelf().study(variants)
    asked = "--best", "samples_per_s", "--within", "gpu_alloc_gib.max=40"
    found, standings = best(capsys, *asked)
    assert (found["name"], found["tied"]) == ("large", [HOSTILE])
    assert found["limits"] == [{"metric": "gpu_alloc_gib.max", "at_most": 40}]
    assert list(standings.items()) == [
        ("large", ("best", None)),
        (HOSTILE, ("tied", None)),
        ("small", ("behind", None)),
        ("huge", ("outside", "too much gpu_alloc_gib.max")),
        ("unmeasured", ("unranked", "no gpu_alloc_gib.max")),
        ("nan", ("unranked", "diverged at step 50")),
        ("oom", ("unranked", "out of memory")),
    ]
    title = "Best in samples_per_s, with gpu_alloc_gib.max at most 40: large"
    shown = call(capsys, "compare", "study", *asked, "--html", tmp_path / "report.html").out
    markdown = call(capsys, "compare", "study", *asked, "--markdown").out
    for page in (shown, markdown, (tmp_path / "report.html").read_text()):
        assert title in page
        assert "cannot be told from large" in page
        assert "\x1b" not in page if page is shown else "<img src=x" not in page
    lines = csv.DictReader(io.StringIO(call(capsys, "compare", "study", *asked, "--csv").out))
    lines = [row for row in lines if row["standing"]]
    assert [row["standing"] for row in lines] == [state for state, _ in standings.values()]
    assert lines[1]["candidate"].startswith("'=")
    assert (lines[2]["baseline"], lines[2]["verdict"], float(lines[2]["ratio"])) == ("large", "slower", 0.5)

    # Where more is better, a limit is a floor. A sign says otherwise.
    assert best(capsys, *asked, "--within", "val/auc=0.795")[0]["name"] == "small"
    assert best(capsys, "--best", "samples_per_s", "--within", "val/auc<=0.72")[0]["name"] == "huge"
    assert best(capsys, "--best", "val/score", "--better", "less")[0]["name"] == "huge"
    # A small batch has the shortest step, and trains slowest.
    assert best(capsys, "--within", "gpu_alloc_gib.max=30")[0]["metric"] == "ms_per_sample"
    by_step = best(capsys, "--best", "step_ms", "--within", "gpu_alloc_gib.max=30")[0]
    assert by_step["name"] == "small"
    assert "Try --best samples_per_s" in by_step["warnings"][-1]
    assert "No variant is known to be within" in call(capsys, "compare", "study", "--within", "gpu_alloc_gib.max=1").out

    for arguments, complaint in [
        (("--within", "gpu_alloc_gib.max=40GiB"), "without a unit"),
        (("--within", "step_ms=1e999"), "without a unit"),
        (("--within", "gpu_aloc_gib.max=40"), "Did you mean 'gpu_alloc_gib'"),
        (("--within", "val/score=1"), "Write 'val/score<=1' or"),
        (("--best", "val/score"), "Add --better"),
        (("--best", ""), "no metric"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            call(capsys, "compare", "study", *arguments)


def test_one_run_a_side_rules_nothing_out_and_a_lighter_workload_is_named(capsys):
    shelf = Shelf()
    shelf.study({"long": taking(30, {"tokens": 900}), "short": taking(10, {"tokens": 100})}, repeats=1)
    assert as_json(capsys, "compare", "study")["best"] is None
    shown = call(capsys, "compare", "study", "--best", "step_ms")
    assert "long cannot be told from short" in shown.out
    assert "may be luck" in shown.out
    assert "short and long may not be comparable: their workload differs" in shown.err

    shelf.add("flaky", rows(1))
    shelf.add("flaky", **OUT_OF_MEMORY)
    found = as_json(capsys, "compare", "study/long", "study/flaky", "--best", "step_ms")["best"]
    assert (found["name"], found["standings"][1]["reason"]) == ("long", "out of memory in 1 of 2 runs")


def test_the_truly_best_of_many_is_rarely_ruled_out(tmp_path):
    def variant(name, times):
        return RunSet(name, [Run(str(ms), "e", name, Folder(tmp_path), metrics={"step_ms.mean": ms}) for ms in times])

    rng, lost, slow_kept = np.random.default_rng(0), 0, 0
    for _ in range(60):
        equals = [variant(str(at), rng.lognormal(0, 0.03, 6)) for at in range(12)]
        slow = variant("slow", 1.3 * rng.lognormal(0, 0.03, 6))
        found = find_best([*equals, slow], Goal("step_ms"), threshold=0)
        lost += sum(each not in (found.winner, *found.tied) for each in equals) / len(equals)
        slow_kept += slow in found.tied
    assert lost / 60 <= 0.025
    assert slow_kept <= 3

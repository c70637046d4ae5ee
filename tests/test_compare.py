"""`recbench compare`, on made-up rows in a real store."""

import csv
import gc
import io
import re
import subprocess
import sys
import weakref
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import child_environment, start
from made_up import HOSTILE, Shelf, as_json, call, rows, taking
from markdown_it import MarkdownIt

from recbench.analysis.comparison import compare_study
from recbench.analysis.explanation import explain
from recbench.analysis.output.charts import keep_extremes
from recbench.analysis.output.tables import largest_cause
from recbench.analysis.selection import select_study
from recbench.errors import UsageError
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri


@pytest.fixture
def shelf(empty_store):
    return Shelf()


def by_candidate(result):
    return {each["candidate"]: each for each in result["comparisons"]}


def checks(comparison):
    return {check["metric"]: check["verdict"] for check in comparison["checks"]}


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


def test_each_variant_gets_a_verdict_against_its_baseline(shelf, capsys):
    noisy = lambda seed: rows(10 + seed % 3, seed=seed), {}
    rung = taking(12, tags={"recbench.extends": "slow"})
    shelf.study({"base": taking(10), "slow": taking(12), "rung": rung, "fast": taking(8), "noisy": noisy}, repeats=5)
    found = by_candidate(as_json(capsys, "compare", "study"))
    assert [(name, each["baseline"], each["verdict"], each["paired"]) for name, each in found.items()] == [
        ("slow", "base", "slower", True),
        ("rung", "slow", "same", True),
        ("fast", "base", "faster", True),
        ("noisy", "base", "inconclusive", True),
    ]
    slow = found["slow"]
    assert slow["interval"][0] < slow["ratio"] == pytest.approx(1.2, abs=0.02)
    assert slow["confidence"] == 1 - 0.05 / 4
    assert slow["warnings"] == []
    assert slow["repeats_needed"] is None
    assert f"needs about {found['noisy']['repeats_needed']} repeats" in call(capsys, "compare", "study").out

    call(capsys, "compare", "study", "--fail-on-regression", status=1)
    call(capsys, "compare", "study/base", "study/fast", "--fail-on-regression")
    assert by_candidate(as_json(capsys, "compare", "study", "--threshold=0.3"))["slow"]["verdict"] == "same"


def test_an_experiments_threshold_and_other_metrics_are_used(shelf, capsys):
    fast = taking(9, {"cpu_ms": 7.0}, metrics={"samples_per_s": 130}, tags={"recbench.threshold": "0.2"})
    shelf.study({"base": taking(10, {"cpu_ms": 5.0}, metrics={"samples_per_s": 100}), "fast": fast})
    for metric, verdict in [("step_ms", "same"), ("cpu_ms.p90", "slower"), ("samples_per_s", "faster")]:
        (found,) = as_json(capsys, "compare", "study", "--metric", metric)["comparisons"]
        assert (found["metric"], found["verdict"]) == (metric, verdict)
    printed = call(capsys, "compare", "study", "--metric=cpu_ms", "--better=more").out
    assert "1 faster" in printed
    assert "More cpu_ms counts as faster" in printed
    assert as_json(capsys, "compare", "study", "--metric=step_ms.variation")["comparisons"][0]["verdict"] == "same"
    with pytest.raises(UsageError, match="Did you mean 'cpu_ms'"):
        call(capsys, "compare", "study", "--metric=cpu_sm")
    with pytest.raises(UsageError, match="5%"):
        call(capsys, "compare", "study", "--threshold=5")


def test_one_run_a_side_shows_its_numbers_and_no_verdict(shelf, capsys):
    ids = shelf.add("a", rows(10)), shelf.add("b", rows(20))
    (found,) = as_json(capsys, "compare", ids[0], ids[1][:8])["comparisons"]
    assert (found["verdict"], found["interval"]) == ("inconclusive", [None, None])
    assert (found["ratio"], found["candidate_value"]) == pytest.approx((2, 20), rel=0.01)

    shelf.add("b", rows(20, seed=1))
    for sides in (ids, ids[::-1], ("a", "b"), ("b", "a")):
        assert "only one run on a side" in call(capsys, "compare", *sides, "--fail-on-regression", status=1).err


def test_a_lone_variant_is_headed_by_its_count(shelf, capsys):
    shelf.study({"base": taking(10)}, repeats=1)
    assert call(capsys, "compare", "study").out.splitlines()[0] == "study: 1 variant"


def test_stalls_memory_retries_and_loss_fail_the_gate_behind_an_equal_mean(shelf, capsys):
    usual = {"gpu_alloc_gib": 4.0, "malloc_retries": 0.0, "loss": 0.5}

    def stalling(every, factor):
        def make(seed):
            frame = rows(steps=2000, seed=seed, **usual)
            frame.loc[every::every, "step_ms"] *= factor
            return frame

        return make, {}

    changes = {"big": {"gpu_alloc_gib": 5.0}, "retrying": {"malloc_retries": 0.5}}
    changes |= {"worse": {"loss": 0.6}}
    variants = {"base": taking(10, usual), "tail": stalling(50, 1.5), "rare": stalling(700, 9)}
    shelf.study(variants | {name: taking(10, usual | change) for name, change in changes.items()}, repeats=5)
    found = by_candidate(as_json(capsys, "compare", "study", "--fail-on-regression", status=1))
    assert {each["verdict"] for each in found.values()} == {"same"}
    for name, metric, verdict in [
        ("tail", "step_ms.p99", "slower"),
        ("rare", "step_ms.variation", "worse"),
        ("big", "gpu_alloc_gib.max", "worse"),
        ("retrying", "malloc_retries.mean", "worse"),
        ("worse", "loss.final", "worse"),
    ]:
        assert checks(found[name])[metric] == verdict
        assert found[name]["regressed"]
    assert checks(found["rare"])["step_ms.p99"] != "slower"
    assert checks(found["big"])["loss.final"] == checks(found["big"])["malloc_retries.mean"] == "same"


def test_neither_a_cache_folder_nor_what_an_old_run_did_not_record_is_a_difference(shelf, capsys):
    for name, cores in (("old", None), ("new", "8"), ("confined", "1"), ("pooled", None), ("pooled", "8")):
        tags = {"hardware.usable_cores": cores, "versions.nccl": "2.28.9"} if cores else {}
        folders = dict.fromkeys(("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR"), f"/tmp/{name}{cores}")
        shelf.add(name, rows(), tags=tags, files={"environment.json": {"variables": folders}})
    names = [f"study/{name}" for name in ("new", "old", "pooled", "confined")]
    *alike, confined = as_json(capsys, "compare", *names)["comparisons"]
    assert [each["differences"] for each in alike] == [[], []]
    assert not any("differ" in warning for each in alike for warning in each["warnings"])
    assert "hardware differs (usable_cores: 8 and 1)" in confined["warnings"][0]


def test_differences_are_listed_and_incomparable_runs_are_warned_of(shelf, capsys):
    for name, number in (("old", 1), ("new", 2)):
        tags = {"hardware.gpu": f"H{number}00", "versions.torch": f"2.{number}", "recbench.size": name}
        files = {"environment.json": {"variables": {"NCCL_ALGO": name}}, "kernels.json": {"attention": name}}
        for seed in range(2):
            params = {"model.width": str(number), "perf.run_name": name, "lr": "1"}
            shelf.add(name, rows(seed=seed, tokens=number * 8.0), tags=tags, params=params, files=files)
    (found,) = as_json(capsys, "compare", "study/old", "study/new")["comparisons"]
    assert [tuple(each.values()) for each in found["differences"]] == [
        ("config", "model.width", "1", "2"),
        ("environment", "env.NCCL_ALGO", "old", "new"),
        ("environment", "hardware.gpu", "H100", "H200"),
        ("kernels", "attention", "old", "new"),
        ("versions", "versions.torch", "2.1", "2.2"),
    ]
    reasons = ["hardware differs (gpu: H100 and H200)", "size differs", "8 and 16 tokens", "one after the other"]
    assert all(reason in warning for reason, warning in zip(reasons, found["warnings"], strict=True))

    assert as_json(capsys, "compare", "study")["comparisons"] == []
    with pytest.raises(UsageError, match="nothing to gate on"):
        call(capsys, "compare", "study", "--fail-on-regression")
    shelf.add("new", rows(), params={"model.width": "3"})
    assert "not repeats of one thing: " in call(capsys, "compare", "study/old", "study/new").err


def test_a_class_of_recbenchs_that_has_moved_is_no_difference(shelf, capsys):
    def params(data, model, fault):
        callbacks = [{"class_path": f"recbench.{fault}", "init_args": {"every": 1}}]
        return {"data.class_path": data, "model.class_path": model, "trainer.callbacks": str(callbacks)}

    old = params("recbench.micro.ranks.Steps", "recbench.training.DLRM", "training.faults.CollectByHand")
    new = params("recbench.micro.base.Steps", "recbench.training.dlrm.DLRM", "faults.CollectByHand")
    others = params("mine.recbench.micro.Steps", "recbench.training.HSTURanking", "training.faults.KeptOutputs")
    for name, own in [("old", old), ("new", new), ("mixed", old), ("mixed", new), ("other", others)]:
        workload = {"benchmark.json": {"workload": {"data": (new if own is others else own)["data.class_path"]}}}
        shelf.add(name, rows(), params=own, files=workload)
    found = by_candidate(as_json(capsys, "compare", "study"))
    for name in ("new", "mixed"):
        assert found[name]["differences"] == []
        assert found[name]["warnings"] == []
    assert {each["key"]: each["candidate"] for each in found["other"]["differences"]} == others


def test_a_variant_with_another_workload_than_the_one_it_extends_says_so(shelf, capsys):
    wider = taking(10, {"tokens": 16.0}, tags={"recbench.extends": "base"})
    shelf.study({"base": taking(10, {"tokens": 8.0}), "wider": wider}, repeats=1)
    variants = select_study(Catalog(tracking_uri()), "study")
    assert variants[1].warnings == []
    remark = "wider is not set against base: their workload differs (8 and 16 tokens a step)."
    for _ in range(2):
        assert compare_study("study", variants).warnings == [remark]
    assert as_json(capsys, "compare", "study")["variants"][1]["warnings"] == [remark]


@pytest.mark.parametrize(("gc_ms", "shown"), [(15.0, r"gc, 15\.0 ms"), (4.0, r"gc, 4\.0 of (19|20)\.\d ms")])
def test_a_cause_of_a_small_part_of_the_difference_is_shown_as_that(shelf, gc_ms, shown):
    shelf.study({"base": taking(10, {"gc_ms": 0.0}), "slow": taking(30, {"gc_ms": gc_ms})}, repeats=3)
    base, slow = select_study(Catalog(tracking_uri()), "study")
    assert re.fullmatch(shown, largest_cause(explain(slow, base)))


def test_a_larger_cause_does_not_hide_a_leak(shelf):
    steady, leaking = {"gc_ms": 0.0, "rss_gib": 1.0}, {"gc_ms": 15.0, "rss_gib": np.linspace(1, 2, 105)}
    shelf.study({"base": taking(10, steady), "slow": taking(30, leaking)}, repeats=1)
    base, slow = select_study(Catalog(tracking_uri()), "study")
    assert largest_cause(explain(slow, base)) == "gc, 15.0 ms; memory_growth"


def test_explaining_keeps_no_run_alive(shelf):
    shelf.study({"base": taking(10, {"gc_ms": 5.0})}, repeats=1)
    (variant,) = select_study(Catalog(tracking_uri()), "study")
    assert [cost.cause for cost in explain(variant).findings] == ["gc"]
    run = weakref.ref(variant.runs[0])
    del variant
    gc.collect()
    assert run() is None


def test_failed_and_unfinished_runs_are_shown_and_never_ranked(shelf, capsys):
    for seed in range(3):
        shelf.add("base", rows(seed=seed))
        shelf.add("flaky", rows(seed=seed + 3))
    for status in ("FAILED", "KILLED", "RUNNING"):
        shelf.add("flaky", rows(1), status)
    shelf.add("broken", rows(1), "FAILED")
    found = by_candidate(as_json(capsys, "compare", "study"))
    assert found["flaky"]["verdict"] == "same"
    assert len(found["flaky"]["warnings"]) == 3
    assert (found["broken"]["verdict"], found["broken"]["ratio"]) == ("inconclusive", None)
    assert "3 (and 1 failed, 1 killed, 1 unfinished)" in call(capsys, "compare", "study", "--html=report.html").out
    call(capsys, "compare", "study/base", "study/broken", "--fail-on-regression", status=1)


def test_the_gate_fails_what_it_could_not_judge_and_a_failed_variant_is_no_baseline(shelf, capsys):
    shelf.add("boom", rows(), "FAILED")
    for seed in range(3):
        shelf.add("base", rows(seed=seed, tokens=100.0))
        shelf.add("other-data", rows(30, seed=seed, tokens=90.0), tags={"recbench.extends": "base"})
        shelf.add("crashing", rows(30, seed=seed, tokens=100.0), "FAILED" if seed else "FINISHED")
        shelf.add("fine", rows(seed=seed + 3, tokens=100.0), tags={"recbench.extends": "boom"})
    found = as_json(capsys, "compare", "study")["comparisons"]
    assert [(each["candidate"], each["baseline"]) for each in found] == [("crashing", "base"), ("fine", "base")]
    printed = call(capsys, "compare", "study", "--fail-on-regression", status=1).err
    assert [line.removeprefix("The gate fails: ") for line in printed.splitlines() if "gate" in line] == [
        "crashing has failed runs, and the others give no verdict.",
        "boom was compared with nothing.",
        "other-data was compared with nothing.",
    ]


def test_skipped_batches_and_a_shorter_run_are_not_a_worse_loss(shelf, capsys):
    step = np.arange(105)
    falling = 2 - step / 100
    for seed in range(3):
        shelf.add("base", rows(seed=seed, loss=falling))
        shelf.add("skipping", rows(seed=seed + 3, loss=np.where(step % 8, falling, np.nan)))
        shelf.add("short", rows(seed=seed + 6, loss=falling).head(50))
        shelf.add("diverging", rows(seed=seed + 9, loss=np.where(step < 47, falling, np.nan)).head(50))
    found = by_candidate(as_json(capsys, "compare", "study"))
    assert [checks(each).get("loss.final") for each in found.values()] == ["same", None, "worse"]
    assert "trained for 105 and 50 steps" in " ".join(found["short"]["warnings"])


def test_runs_that_lack_something_get_a_plain_statement(shelf, capsys):
    for seed in range(2):
        shelf.add("base", rows(seed=seed))
        shelf.add("bare", metrics={"step_ms.mean": 20 + seed / 10})
        shelf.add("warming", rows().head(3))
        shelf.add("short", rows(steps=3, seed=seed))
        shelf.add("damaged", files={"steps.parquet": b"PAR1"})
        shelf.add("unsettled", rows().assign(step_ms=lambda frame: frame.step_ms + 20 * (frame.step < 15)))
    found = by_candidate(as_json(capsys, "compare", "study"))
    for name, words in {
        "bare": "has no steps.parquet. Only its logged summaries are used",
        "warming": "has 3 step(s), and none but warm-up",
        "short": "only 3 timed step(s)",
        "damaged": "has a damaged steps.parquet",
        "unsettled": "had not settled when warm-up ended. Try warmup_steps=15",
    }.items():
        assert words in " ".join(found[name]["warnings"])
        explained = as_json(capsys, "explain", f"study/{name}", "--against=study/base")
        assert explained["findings"] == []
        assert words in " ".join(explained["warnings"])
        assert "Not checked: data_wait, gc, recompile" in call(capsys, "explain", f"study/{name}").out
    assert found["bare"]["ratio"] == pytest.approx(2, rel=0.02)
    assert found["bare"]["checks"] == []
    call(capsys, "compare", "study", "--html=report.html")
    call(capsys, "compare", "study/bare", "study/damaged", "--html=report.html")


def test_a_name_selects_the_latest_study_unless_an_earlier_one_is_asked_for(shelf, capsys):
    shelf.study({"base": taking(10), "gone": taking(10)}, invocation="first")
    shelf.study({"base": taking(15)}, invocation="second")
    shelf.add("base", rows(100))
    (found,) = as_json(capsys, "compare", "study/base~1", "study/base")["comparisons"]
    assert found["ratio"] == pytest.approx(1.5, rel=0.02)
    assert not found["paired"]
    assert "Left out, as that `recbench run` did not make them: gone" in call(capsys, "compare", "study").err
    assert list(by_candidate(as_json(capsys, "compare", "study~1"))) == ["gone"]


def test_an_unknown_or_ambiguous_run_lists_the_near_matches(shelf, capsys):
    run_id = shelf.add("a/baseline", rows())
    shelf.add("twice", rows())
    shelf.experiment = "study/a"
    shelf.add("baseline", rows())
    shelf.add("twice", rows())
    for typed, message in [
        ("study/twicee", "The nearest are:\n  study/twice"),
        ("stuyd", "The nearest are:\n  study\n"),
        (run_id[:-1] + "z", run_id),
        ("0" * 32, "The latest are:\n  study"),
        ("twice", r"ambiguous(?s:.*)study/a/twice"),
        ("study/a/baseline", f"ambiguous(?s:.*){run_id}"),
        ("study/twice~1", "has no ~1"),
        ("x' or name like '%", "There is no run"),
        (f"{run_id},abcdef", "There is no run 'abcdef'"),
    ]:
        for command in ("compare", "explain"):
            with pytest.raises(UsageError, match=message):
                call(capsys, command, typed)
    with pytest.raises(UsageError, match=r"is an experiment\. Choose among its runs:\n  study/twice"):
        call(capsys, "explain", "study")
    with pytest.raises(UsageError, match="on both sides"):
        call(capsys, "compare", run_id, run_id[:10])


def test_names_params_and_tags_stay_text(shelf, capsys):
    shelf.experiment = HOSTILE
    shelf.study({"base": taking(10), HOSTILE: taking(20, params={"p": HOSTILE}, tags={"t": HOSTILE})})
    runs = f"{HOSTILE}/base", f"{HOSTILE}/{HOSTILE}"
    assert as_json(capsys, "compare", *runs)["comparisons"][0]["candidate"] == HOSTILE
    for command in (["compare", *runs], ["explain", runs[1]]):
        assert "\x1b" not in "".join(call(capsys, *command))

    table = list(csv.DictReader(io.StringIO(call(capsys, "compare", *runs, "--csv").out)))
    assert (table[0]["candidate"], table[0]["verdict"], table[1]["metric"]) == (f"'{HOSTILE}", "slower", "step_ms.p99")
    assert float(table[0]["low"]) < float(table[0]["ratio"]) < float(table[0]["high"])

    markdown = call(capsys, "compare", *runs, "--markdown", "--log").out
    rendered = Page(MarkdownIt().enable("table").render(markdown))
    assert {tag for tag, _ in rendered.tags} == {"h3", "p", "table", "thead", "tbody", "tr", "th", "td", "strong"}
    assert rendered.text.replace("\u2060", "").count(HOSTILE.replace("\x1b", " ").replace("\n", " ")) == 7

    call(capsys, "compare", HOSTILE, "--html=out/report.html")
    page = Page(Path("out/report.html").read_text())
    assert HOSTILE in page.text
    assert not [tag for tag, attributes in page.tags if tag == "script" or "onerror" in attributes]
    assert [attributes["src"][:14] for _, attributes in page.tags if "src" in attributes] == ["data:image/svg"] * 4


def test_logging_keeps_the_users_description_and_replaces_its_own(shelf, capsys):
    shelf.study({"base": taking(10), "slow": taking(12)})
    client, experiment = shelf.store.client, shelf.store.experiment_id("study")
    client.set_experiment_tag(experiment, "mlflow.note.content", "My *own* words.")
    for threshold in (0.5, 0.05):
        call(capsys, "compare", "study", "--log", f"--threshold={threshold}")
    described = client.get_experiment(experiment).tags["mlflow.note.content"]
    assert described.index("Open the report") < described.index("\n\nMy *own* words.\n\n") < described.index("| slow")
    assert described.count("Open the report") == described.count("My *own* words.") == 1
    assert described.count("**slower**") == 1
    for run in client.search_runs([experiment]):
        assert "report.html" in {each.path for each in client.list_artifacts(run.info.run_id)}


def test_the_report_is_written_though_the_output_is_not_read(shelf):
    shelf.study({"base": taking(10), "slow": taking(12)})
    process = start("compare", "study", "--html=report.html")
    process.stdout.close()
    _, stderr = process.communicate()
    assert process.returncode == 141, stderr
    assert "slower" in Page(Path("report.html").read_text()).text


def test_thinning_keeps_each_spike_at_its_step():
    series = pd.Series(np.random.default_rng(0).normal(10, 0.1, 100_003), np.arange(100_003) + 5)
    series[[17, 54_321, 100_007]] = 99, 1, 50
    thinned = keep_extremes(series, 500)
    assert len(thinned) <= 500
    assert thinned[[17, 54_321, 100_007]].tolist() == [99, 1, 50]


def test_reading_imports_no_torch_and_makes_no_store(shelf, tmp_path):
    shelf.study({"base": taking(10), "slow": taking(12)})
    command = [sys.executable, "-X", "importtime", "-m", "recbench", "compare", "study", "--html=report.html"]
    done = subprocess.run([*command, "--fail-on-regression"], env=child_environment(), capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == 1
    assert "matplotlib" in imported
    assert not imported & {"torch", "lightning"}

    (elsewhere := tmp_path / "elsewhere").mkdir()
    done = subprocess.run(command, env=child_environment(), cwd=elsewhere, capture_output=True, text=True)
    assert done.returncode == 2
    assert "There is no MLflow store" in done.stderr
    assert list(elsewhere.iterdir()) == []


def test_a_study_that_had_not_settled_is_given_the_flag_to_set(shelf, capsys):
    slow_start = rows().assign(step_ms=lambda frame: frame.step_ms + 20 * (frame.step < 15))
    shelf.add("unsettled", slow_start, tags={"recbench.invocation": "first"})
    assert "Try --set perf.warmup_steps=15." in " ".join(as_json(capsys, "explain", "study/unsettled")["warnings"])

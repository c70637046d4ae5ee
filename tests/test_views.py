"""What leads to runs in MLflow's UI and labels them there, and the chart of throughput against memory."""

import base64
import json
import re
import subprocess
import sys
import zlib
from contextlib import ExitStack
from pathlib import Path
from xml.etree import ElementTree

import pytest
from helpers import child_environment, stored_runs
from made_up import HOSTILE, Shelf, as_json, call, taking
from spools import dead_spool

from recbench import load_runs
from recbench.analysis.best import Goal, TypedLimit
from recbench.analysis.comparison import Criteria, compare_study
from recbench.analysis.output.charts import Charts
from recbench.analysis.selection import by_variant
from recbench.analysis.tradeoff import tradeoff_of
from recbench.cli.ui import study_links
from recbench.tracking import ui
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.mlflow_run import RunWriter
from recbench.tracking.store import MlflowStore

pytestmark = pytest.mark.usefixtures("empty_store")


def upload(name, started, **tags):
    spool = dead_spool(name=name, steps=30)
    spool.address_to(tracking_uri(), {f"recbench.{key}": value for key, value in tags.items()})
    (record := spool.read_record()).start_time = started
    spool.write_record(record)
    spool.end("FINISHED")
    RunWriter(MlflowStore(tracking_uri()), spool).finish()


def labels():
    return [(run.data.tags["recbench.variant"], run.data.tags.get("recbench.study")) for run in stored_runs("study")]


def test_runs_are_labelled_by_variant_and_study_and_the_labels_are_no_settings(capsys):
    upload("a", 1_700_000_000, invocation="0123456789abcdef", repeat="0")
    upload("a", 1_700_090_000, invocation="0123456789abcdef", repeat="0", against="fedcba9876543210")
    upload("a", 1_700_100_000, invocation="' OR 1=1")
    upload("alone", 1_700_200_000)
    upload("alone", 1_700_300_000, invocation="second")
    first, second = "2023-11-14 22:13 UTC (01234567)", "2023-11-18 09:33 UTC (second)"
    assert labels() == [("a", first), ("a@fedcba9", first), ("a", None), ("alone", None), ("alone", second)]

    ids = [run.info.run_id for run in stored_runs("study")]
    assert as_json(capsys, "compare", ids[0], ids[4])["comparisons"][0]["differences"] == []
    assert not [name for name in load_runs("study") if "timed" in name]


def test_a_study_of_an_earlier_release_gets_its_labels_and_its_view_with_its_report(capsys):
    shelf = Shelf()
    shelf.study({"base": taking(10), HOSTILE: taking(12)}, repeats=2, metrics={"step_ms.mean": 1, "other": 1})
    call(capsys, "compare", "study", "--log")
    assert set(labels()) == {(name, "2023-11-14 22:13 UTC (first)") for name in ("base", HOSTILE)}

    link = study_links(shelf.store, "study", Catalog(tracking_uri()).runs("study"), None).splitlines()[-1]
    tags = shelf.store.client.get_experiment(experiment := shelf.store.experiment_id("study")).tags
    stored = tags[f"mlflow.sharedViewState.{link.rpartition('=')[2]}"]
    view = json.loads(zlib.decompress(base64.b64decode(stored.removeprefix("deflate;"))))
    assert len(shelf.store.client.search_runs([experiment], view["searchFilter"])) == 4
    assert [chart["metricKey"] for chart in view["compareRunCharts"]] == ["step_ms.mean"]


def test_a_long_description_is_cut_at_its_end(capsys):
    shelf = Shelf()
    shelf.study({f"{at}{'|' * 200}": taking(10 + at) for at in range(4)}, repeats=2)
    call(capsys, "compare", "study", "--log")
    described = shelf.store.client.get_experiment(shelf.store.experiment_id("study")).tags["mlflow.note.content"]
    assert len(described) <= 5000
    assert re.match(r"<!--.*\n\n\[Open the report\].* 2023-11-14 22:13 UTC · \*\*\d slower", described)
    assert "The rest is in the report." in described


def test_links_lead_to_the_port_that_serves_this_store_while_it_does():
    store, other = MlflowStore(tracking_uri()), MlflowStore("sqlite:///other.db")

    def heading_and_port(store, port=None):
        heading, link = study_links(store, "study", [], port).splitlines()
        return heading, int(re.search(r":(\d+)/", link)[1])

    unserved = "In MLflow (start it with `recbench ui`):", 5000
    with ExitStack() as serving:
        ui._note_port("sqlite:///mlruns/mlflow.db", 5123, serving)
        assert heading_and_port(store) == ("In MLflow:", 5123)
        assert heading_and_port(store, 6000) == ("In MLflow (start it with `recbench ui --port 6000`):", 6000)
        assert heading_and_port(other) == unserved
    assert heading_and_port(store) == unserved


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_pushes")
def test_a_recorder_prints_its_link_once_and_its_row_has_figures_while_it_runs():
    script = """if True:
        import select, sys
        from recbench import Recorder
        with Recorder("live", "mine") as recorder:
            while not select.select([sys.stdin], [], [], 0.01)[0]:
                recorder.step(samples=4)
    """
    pipes = {"stdin": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    Path("train.py").write_text(script)
    with subprocess.Popen([sys.executable, "train.py"], env=child_environment(), **pipes) as process:
        assert "recbench: the run mine is in MLflow (start it with `recbench ui`):\n" in process.stderr
        link, (live,) = process.stderr.readline(), stored_runs("live")
        while "samples_per_s" not in live.data.metrics:  # The first push may have had only the warm-up.
            assert process.poll() is None
            (live,) = stored_runs("live")
        process.stdin.close()
        assert "MLflow" not in process.stderr.read()
    assert link.startswith(f"http://127.0.0.1:5000/#/experiments/{live.info.experiment_id}/runs?")
    assert live.info.status == "RUNNING"
    assert live.data.metrics["samples_per_s"] * live.data.metrics["step_ms.mean"] == pytest.approx(4000, rel=1e-3)


def tradeoff(variants, *limits):
    Shelf().study(variants)
    goal = Goal(limits=list(map(TypedLimit.parse, limits))) if limits else None
    return tradeoff_of(compare_study("study", by_variant(Catalog(tracking_uri()).runs("study")), Criteria(goal=goal)))


def test_the_chart_marks_the_best_its_ties_and_the_memory_that_is_limited():
    sizes = {"small": (10, 100, 2), "wasteful": (20, 100, 5), "fast": (10, 200, 4), "twin": (10.2, 200, 3)}
    variants = {
        name: taking(ms, {"samples": samples, "gpu_alloc_gib": 1.0, "gpu_reserved_gib": gib, "rss_gib": 9.0})
        for name, (ms, samples, gib) in (sizes | {"huge": (10, 400, 8)}).items()
    }
    found = tradeoff(variants, "gpu_reserved_gib.max=6")
    assert (found.rate_label, found.memory_label, found.limit) == ("Samples/s", "GPU reserved GiB", 6)
    assert [point.label for point in found.points] == ["fast (best)", "twin (tied)", "small", "wasteful", "huge"]
    assert (found.points[0].rate, found.points[-1].state) == (pytest.approx(20_000, rel=0.02), "outside")
    assert [point.run_set.name for point in found.frontier] == ["small", "twin", "fast", "huge"]


def test_the_chart_has_no_frontier_across_workloads_and_uses_the_hosts_memory_without_a_gpu():
    found = tradeoff({name: taking(10, {"tokens": tokens, "rss_gib": 1.0}) for name, tokens in [("a", 1), ("b", 9)]})
    assert (found.rate_label, found.memory_label, found.frontier) == ("Steps/s", "Host memory GiB", [])
    assert "workloads differ" in found.note


def test_no_chart_shows_a_part_of_a_number_in_a_long_name():
    sizes = {f"data.batch_size={size},model.tables.dim=12288,{'x' * 90}=98765": size for size in (16384, 32768)}
    Shelf().study({name: taking(10, {"samples": size, "rss_gib": 1.0}) for name, size in sizes.items()}, repeats=1)
    verdicts = compare_study("study", by_variant(Catalog(tracking_uri()).runs("study")))
    pictures = Charts(verdicts).pictures(tradeoff_of(verdicts))

    def labels(image):
        return [text.text for text in ElementTree.fromstring(base64.b64decode(image[26:])).findall(".//{*}text")]

    for image in (*pictures["distributions"], *pictures["heat_map"]):
        names = [label for label in labels(image) if re.search("[a-z,]", label) and "Step" not in label]
        numbers = {number for name in names for number in re.findall(r"\d+", name)}
        assert {"16384", "32768", "12288"} <= numbers <= {"16384", "32768", "12288", "98765"}
    assert {"#1", "#2"} <= set(labels(pictures["tradeoff"].narrow))


def test_there_is_no_chart_of_one_point():
    assert tradeoff({"a": taking(10, {"rss_gib": 1.0}), "b": taking(10)}) is None

"""The `regressions` experiment from end to end: its verdicts, its report, and both in MLflow's UI."""

import json
import os
import shutil
from pathlib import Path
from urllib.parse import quote

import pytest
from helpers import ROOT, artifact, recbench, stored_runs
from launching import free_port
from made_up import HOSTILE, Shelf, taking

from recbench.tracking.location import tracking_uri
from recbench.tracking.store import MlflowStore
from recbench.tracking.ui import run_list_link, serve

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
SECTIONS = ("verdicts", "timelines", "findings", "breakdown", "distributions", "memory", "heat_map", "differences")

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or CHROMIUM")]


@pytest.fixture
def page():
    """It reaches only loopback, and fails the test if a script opens a dialog."""
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        page = playwright.chromium.launch(executable_path=CHROMIUM, args=[*offline, "--no-proxy-server"]).new_page()
        page.set_viewport_size({"width": 1600, "height": 1000})
        page.set_default_timeout(90_000)
        page.route("**/mlflow/assistant/**", lambda route: route.abort())  # It would have the server seek a chat model.
        dialogs = []
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield page
    assert not dialogs


def assert_whole(report):
    for section in SECTIONS:
        report.locator(f"#{section}").wait_for()
    assert report.locator("img").evaluate_all("all => all.map(image => image.naturalWidth > 0)") == [True] * 4


def compared_values(page, metric):
    """MLflow's grid of metrics has no rows, and draws only the cells in view."""
    values, label = page.locator(".ReactVirtualized__Grid").last, page.get_by_text(metric, exact=True)
    for _ in range(100):
        values.evaluate("grid => grid.scrollBy(0, 200)")
        page.wait_for_timeout(200)
        if label.count():
            break
    beside = """label => [...document.querySelectorAll(".ReactVirtualized__Grid__innerScrollContainer > *")]
        .filter(cell => cell.style.top === label.closest("[style*=top]").style.top && !cell.contains(label))
        .map(cell => Number(cell.innerText))"""
    return label.evaluate(beside)


@pytest.mark.cold  # For the cost of collecting garbage.
def test_regressions_are_named_in_the_terminal_the_report_and_mlflow(page, monkeypatch):
    planted = {"starved-loader": "data_wait", "recompile": "recompile", "garbage": "gc", "leak": "memory_growth"}
    variants = ",".join(["healthy", *planted])
    stdout, _ = recbench("run", "regressions", "--size=small", "--repeats=2", f"--variant={variants}")
    runs = stored_runs("regressions")

    requests = []
    page.on("request", lambda request: requests.append(request.url))
    page.goto(artifact(runs[0], "report.html").as_uri())
    assert_whole(page)
    assert [url for url in requests if not url.startswith("data:")] == [page.url]
    for variant, cause in planted.items():
        assert any(cause in line for line in stdout.splitlines() if line.startswith((f"{variant} ", f"{variant}: ")))
        assert cause in page.locator("#verdicts tr", has_text=variant).first.inner_text()

    store, port, experiment = MlflowStore(tracking_uri()), free_port(), runs[0].info.experiment_id
    with serve(store, port):
        page.goto(run_list_link(store, experiment, port))
        page.get_by_text("step_ms.mean").first.wait_for()
        page.locator("table", has_text="95% interval").get_by_text("data_wait").wait_for(state="attached")
        page.goto(f"http://127.0.0.1:{port}/" + page.locator("a", has_text="Open the report").get_attribute("href"))
        assert_whole(page.frame_locator("iframe"))

        ids, experiments = (quote(json.dumps(each)) for each in ([run.info.run_id for run in runs[:2]], [experiment]))
        page.goto(f"http://127.0.0.1:{port}/#/compare-runs?runs={ids}&experiments={experiments}")
        expected = [run.data.metrics["step_ms.mean"] for run in runs[:2]]
        assert compared_values(page, "step_ms.mean") == pytest.approx(expected, rel=0.01)


def test_a_remote_store_is_read_and_its_description_keeps_names_as_text(page, monkeypatch, tmp_path):
    monkeypatch.setenv("MLFLOW_ARTIFACTS_DESTINATION", str(tmp_path / "served"))
    with serve(MlflowStore(tracking_uri()), port := free_port()):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{port}")
        shelf, memory = Shelf(), {"rss_gib": 1.0}
        traced = {"profile/rank0.trace.json.gz": (ROOT / "tests/recorded/driver-malloc.trace.json.gz").read_bytes()}
        shelf.study({"base": taking(10, memory), HOSTILE: taking(12, memory, params={"p": HOSTILE}, files=traced)})
        assert stored_runs("study")[0].info.artifact_uri.startswith("mlflow-artifacts:")
        (found,) = json.loads(recbench("compare", "study", "--json", "--log")[0])["comparisons"]
        assert found["verdict"] == "slower"
        assert len(found["checks"]) == 3
        explained = json.loads(recbench("explain", f"study/{HOSTILE}", "--json")[0])
        assert "allocator" in [each["cause"] for each in explained["findings"] + explained["minor"]]
        recbench("compare", "study", "--html=report.html")

        page.goto(run_list_link(shelf.store, shelf.store.experiment_id("study"), port))
        (table := page.locator("table", has_text="95% interval")).wait_for(state="attached")
        assert table.locator("img, a, code, em").count() == 0
        assert HOSTILE[:60] in table.text_content().replace("\u2060", "")
    page.goto(Path("report.html").absolute().as_uri())
    assert_whole(page)
    assert HOSTILE[:60] in page.locator("#differences").text_content()

"""MLflow's UI and the report in a browser, with runs from an H100, and the `regressions` experiment from end to end."""

import base64
import json
import os
import re
import shutil
import time
from http.client import HTTPConnection
from pathlib import Path
from types import SimpleNamespace
from urllib.parse import quote
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT, artifact, recbench, start, stored_runs
from launching import free_port
from made_up import HOSTILE, Shelf, call, taking
from serving import MlflowServer
from spools import dead_spool

from recbench.cli.ui import study_links
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.mlflow_run import RunWriter
from recbench.tracking.spool import StepWriter
from recbench.tracking.store import MlflowStore

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium")
SECTIONS = ("verdicts", "timelines", "findings", "breakdown", "distributions", "memory", "heat_map", "differences")
RECORDED = ("healthy", "starved-loader", "leak")
EXPAND = "[data-component-id$='.expand_button']"

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not CHROMIUM, reason="needs chromium on PATH, or CHROMIUM")]


@pytest.fixture(scope="module")
def browser():
    """It reaches only loopback."""
    from playwright.sync_api import sync_playwright

    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=[*offline, "--no-proxy-server"])


@pytest.fixture
def page(browser):
    """It starts with empty storage, and fails the test if a script opens a dialog."""
    with browser.new_context(viewport={"width": 1280, "height": 800}) as context:
        context.set_default_timeout(90_000)
        # It would have the server seek a chat model.
        context.route("**/mlflow/assistant/**", lambda route: route.abort())
        page, dialogs = context.new_page(), []
        page.on("dialog", lambda dialog: (dialogs.append(dialog.message), dialog.dismiss()))
        yield page
    assert not dialogs


@pytest.fixture(scope="module")
def running_ui(tmp_path_factory):
    """One `recbench ui` for all the tests. Its experiment `gpu` has a study of recorded runs, and an older one."""
    folder, port = tmp_path_factory.mktemp("ui"), free_port()
    variables = {"MLFLOW_TRACKING_URI": f"sqlite:///{folder}/mlflow.db", "RECBENCH_CACHE_DIR": str(folder / "cache")}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        store = MlflowStore(tracking_uri())
        upload_recorded(store, "garbage", "older", repeat=0, position=0)
        process = start("ui", "--port", port)
        for repeat in range(2):
            for position, name in enumerate(RECORDED):
                upload_recorded(store, name, "0123456789abcdef", repeat, position)
        recbench("compare", "gpu", "--log")
    with process:
        try:
            link = process.stdout.readline().split()[1]
            yield SimpleNamespace(variables=variables, store=store, port=port, link=link, site=link.partition("#")[0])
        finally:
            process.terminate()


@pytest.fixture
def ui(running_ui, monkeypatch):
    for name, value in running_ui.variables.items():
        monkeypatch.setenv(name, value)
    return running_ui


def upload_recorded(store, name, invocation, repeat, position):
    spool = dead_spool("gpu", name, uri=store.uri, peak_tflops=989)
    tags = {"invocation": invocation, "repeat": str(repeat), "position": str(position)}
    spool.address_to(store.uri, {f"recbench.{key}": value for key, value in tags.items()})
    rows = pd.read_csv(ROOT / f"tests/recorded/{name}.csv").assign(end_time=time.time())
    rows["step_ms"] *= np.random.default_rng([repeat, position]).lognormal(0, 0.001)
    writer = StepWriter(spool.steps_file(0))
    for _, row in rows.astype(float).iterrows():
        writer.write(row.dropna().to_dict())
    writer.close()
    spool.end("FINISHED")
    RunWriter(store, spool).finish()


def assert_whole(report):
    for section in SECTIONS:
        report.locator(f"#{section}").wait_for()
    for section in ("timelines", "distributions", "memory", "heat_map"):
        loaded = report.locator(f"#{section} img").evaluate_all("all => all.map(image => image.naturalWidth > 0)")
        assert set(loaded) == {True}


def wait_for_figures(page):
    for metric in ("step_ms.mean", "gpu_alloc_gib.max"):
        page.get_by_role("columnheader").get_by_text(metric, exact=True).wait_for()
    page.get_by_role("gridcell", name="14.98", exact=True).first.wait_for()


def open_run(page, name):
    page.get_by_role("link", name=name, exact=True).first.click()
    page.get_by_text("About this run").wait_for()


def is_in_sight(locator):
    """Playwright calls an element visible even if its parent cuts it off."""
    at_both_corners = """element => [...element.getClientRects()].every(box =>
        [[box.left + 3, box.top + 3], [box.right - 3, box.bottom - 3]].every(
            corner => element.contains(document.elementFromPoint(...corner))))"""
    locator.wait_for()
    return locator.evaluate(at_both_corners)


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


def test_the_run_list_keeps_its_figures_and_then_the_users_own_choice(ui, page):
    page.goto(ui.link)
    wait_for_figures(page)
    for words in ("Open the report", "memory leak in leak", "1 slower", r"\d{4}-\d\d-\d\d .*UTC"):
        assert is_in_sight(page.get_by_text(re.compile(words)).first), words
    page.reload()
    wait_for_figures(page)
    open_run(page, "leak")
    page.go_back()
    wait_for_figures(page)
    open_run(page, "leak")
    page.locator("[class*=breadcrumb]").get_by_role("link", name="gpu").click()
    wait_for_figures(page)

    page.get_by_role("button", name="Columns").click()
    page.get_by_placeholder("Search columns").fill("gpu_ms.p90")
    page.locator("[class*=tree-title]", has_text="gpu_ms.p90").click()
    (dropped := page.get_by_role("columnheader").get_by_text("gpu_ms.p90")).wait_for(state="detached")
    saved = "Object.values(localStorage).some(own => /groupBy/.test(own) && !/selectedColumns[^\\]]*gpu_ms/.test(own))"
    page.wait_for_function(saved)
    page.goto("about:blank")
    page.goto(ui.link)
    wait_for_figures(page)
    assert dropped.count() == 0

    page.locator(EXPAND).click()
    leak = page.locator("table", has_text="95% interval").locator("tr", has_text="memory_growth")
    assert is_in_sight(leak.get_by_text("memory leak"))
    assert "+42.9% worse" in page.locator("table", has_text="GPU allocated").inner_text()


def test_the_second_link_charts_a_studys_variants_without_warm_up_and_leaves_the_list_alone(ui, page):
    runs = [run for run in Catalog(tracking_uri()).runs("gpu") if run.name in RECORDED]
    heading, run_list, _, comparison = study_links(ui.store, "gpu", runs, None).splitlines()
    assert (heading, run_list) == ("In MLflow:", ui.link)
    means = sorted(np.mean([run.metrics["step_ms.mean"] for run in runs if run.name == name]) for name in RECORDED)

    def assert_compares():
        bars, lines = (page.locator(".js-plotly-plot").nth(at) for at in range(2))
        bars.locator(".bartext").nth(2).wait_for()
        assert sorted(map(float, bars.locator(".bartext").all_text_contents())) == pytest.approx(means, abs=0.006)
        lines.locator(".scatterlayer .js-line").nth(2).wait_for(state="attached")
        highest = lines.evaluate("plot => Math.max(...plot.data.flatMap(line => line.y).filter(Number.isFinite))")
        assert means[-1] < highest < 2 * means[-1]  # The first step took over 300 ms.
        assert is_in_sight(page.get_by_role("heading", name="step_ms.mean").first)

    page.goto(comparison)
    assert_compares()
    page.reload()
    assert_compares()
    page.goto(run_list)
    wait_for_figures(page)
    page.get_by_role("link", name="garbage", exact=True).wait_for()
    assert page.get_by_text("Group:").count() == 0


def test_the_ui_keeps_mlflows_guards(ui):
    def status(method, path, **headers):
        connection = HTTPConnection("127.0.0.1", ui.port)
        connection.request(method, path, '{"max_results": 1}', {"Content-Type": "application/json"} | headers)
        return connection.getresponse().status

    search = "POST", "/ajax-api/2.0/mlflow/experiments/search"
    assert [status("GET", "/"), status(*search)] == [200, 200]
    assert [status("GET", "/", Host="other.invalid"), status(*search, Origin="http://other.invalid")] == [403, 403]


MEASURE_REPORT = """() => {
    const all = selector => [...document.querySelectorAll(selector)], box = element => element.getBoundingClientRect();
    const shown = number => box(number).top < box(number.parentElement).bottom - 1;
    return {
        page: document.documentElement.scrollWidth - document.documentElement.clientWidth,
        tables: all(".fit").map(table => table.scrollWidth - table.clientWidth),
        verdicts: all(".pill").map(pill => box(pill).right),
        cards: getComputedStyle(document.querySelector("#verdicts tr:last-child")).display === "grid",
        numbers: all(".bar b").filter(shown).map(number => box(number.parentElement).width - box(number).width),
        images: all("img").map(image => [image.currentSrc, box(image).width]),
    };
}"""


def test_the_report_is_legible_in_mlflows_pane_and_on_a_phone(ui, page, capsys):
    asked = ["--best=samples_per_s", "--within=gpu_alloc_gib.max=12"]
    call(capsys, "compare", "gpu", *asked, "--html=report.html")
    for width in (725, 390):
        page.set_viewport_size({"width": width, "height": 800})
        page.goto(Path("report.html").absolute().as_uri())
        assert_whole(page)
        found = page.evaluate(MEASURE_REPORT)
        assert {found["page"], *found["tables"]} == {0}
        assert found["cards"] == (width == 390)
        assert len(found["verdicts"]) == 3
        assert max(found["verdicts"]) < width
        assert min(found["numbers"]) >= 0
        words = set()
        for source, pixels in found["images"]:
            svg = ElementTree.fromstring(base64.b64decode(source.partition(",")[2]))
            texts = svg.findall(".//{*}text")
            smallest = min(float(re.search(r"([\d.]+)px", text.get("style"))[1]) for text in texts)
            assert smallest * pixels / float(svg.get("viewBox").split()[2]) >= 10
            words |= {text.text for text in texts}
        assert {"healthy (best)", "Limit, 12 GiB", "GPU allocated GiB", "Samples/s"} <= words


@pytest.mark.cold  # For the cost of collecting garbage.
def test_regressions_are_named_in_the_terminal_the_report_and_mlflow(ui, page):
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
        lines = [line for line in stdout.splitlines() if line.startswith((f"{variant} ", f"{variant}: "))]
        assert any(cause in line for line in lines), stdout
        assert cause in page.locator("#verdicts tr", has_text=variant).first.inner_text()

    run_list, comparison = re.findall(r"^http\S+", stdout, re.MULTILINE)
    assert run_list.startswith(ui.site)  # It has found the port.
    page.goto(run_list)
    page.get_by_text("step_ms.mean").first.wait_for()
    page.locator("table", has_text="95% interval").get_by_text("data_wait").wait_for(state="attached")
    assert ui.site + page.get_by_role("link", name="Compare").get_attribute("href") == comparison
    page.goto(ui.site + page.locator("a", has_text="Open the report").get_attribute("href"))
    assert_whole(page.frame_locator("iframe"))

    listed = [run.info.run_id for run in runs[:2]], [runs[0].info.experiment_id]
    page.goto("{}#/compare-runs?runs={}&experiments={}".format(ui.site, *(quote(json.dumps(ids)) for ids in listed)))
    expected = [run.data.metrics["step_ms.mean"] for run in runs[:2]]
    assert compared_values(page, "step_ms.mean") == pytest.approx(expected, rel=0.01)


@pytest.fixture
def remote(tmp_path, monkeypatch):
    """MLflow's own server, without our script."""
    (server := MlflowServer(tmp_path)).start()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    yield server
    server.kill()


def test_a_remote_store_is_read_and_its_description_keeps_names_as_text(remote, page):
    shelf, memory = Shelf(), {"rss_gib": 1.0}
    traced = {"profile/rank0.trace.json.gz": (ROOT / "tests/recorded/driver-malloc.trace.json.gz").read_bytes()}
    variants = {"base": taking(10, memory), HOSTILE: taking(12, memory, params={"p": HOSTILE}, files=traced)}
    shelf.study(variants, metrics={"step_ms.mean": 11})
    assert stored_runs("study")[0].info.artifact_uri.startswith("mlflow-artifacts:")
    (found,) = json.loads(recbench("compare", "study", "--json", "--log")[0])["comparisons"]
    assert found["verdict"] == "slower"
    assert len(found["checks"]) == 3
    explained = json.loads(recbench("explain", f"study/{HOSTILE}", "--json")[0])
    assert "allocator" in [each["cause"] for each in explained["findings"] + explained["minor"]]
    recbench("compare", "study", "--html=report.html")

    links = study_links(shelf.store, "study", Catalog(remote.uri).runs("study"), None)
    run_list, comparison = re.findall(rf"^{remote.uri}/\S+", links, re.MULTILINE)
    page.goto(run_list)
    page.get_by_role("columnheader").get_by_text("step_ms.mean").wait_for()
    assert is_in_sight(page.get_by_role("link", name="Open the report"))
    (table := page.locator("table", has_text="95% interval")).wait_for(state="attached")
    assert table.locator("img, a, code, em").count() == 0
    assert table.locator("..").locator("img, a, code, em").all_text_contents() == ["Open the report", "Compare"]
    assert HOSTILE[:60] in table.text_content().replace("\u2060", "")
    page.goto(comparison)
    page.locator(".js-plotly-plot .bartext").nth(1).wait_for()

    page.goto(Path("report.html").absolute().as_uri())
    assert_whole(page)
    assert HOSTILE[:60] in page.locator("#differences").text_content()

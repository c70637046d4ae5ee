"""What MLflow's UI shows: starting it, links into it, and the report and verdicts that are put there."""

import hashlib
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from importlib import metadata
from pathlib import Path
from typing import NamedTuple

import mlflow
from mlflow import MlflowException
from mlflow.entities import RunInfo, RunTag

from recbench.credentials import hide, without_credentials
from recbench.errors import UsageError, pip_command, say
from recbench.records import StudyTag
from recbench.tracking import ui_app, views
from recbench.tracking.disk import Lock, is_held
from recbench.tracking.location import DATABRICKS, helper_variables, is_server, store_name
from recbench.tracking.runs import Run
from recbench.tracking.store import MlflowStore
from recbench.user_cache import cache_dir

_HOST, _DEFAULT_PORT = "127.0.0.1", 5000
REPORT_ARTIFACT = "report.html"
_DESCRIPTION = "mlflow.note.content"
_START, _END = "<!-- recbench verdicts -->", "<!-- end of recbench verdicts -->"
_MAX_DESCRIPTION = 5000  # The least that any of MLflow's stores takes.


class ReportNotStored(UsageError):
    pass


class Site(NamedTuple):
    """Where the links to a store's runs lead."""

    address: str
    hint: str
    """What has to be done before they work, if anything."""

    @classmethod
    def of(cls, store: MlflowStore, port: int | None = None) -> "Site":
        """Without a port, that of a `recbench ui` that serves the store now."""
        if is_server(store.uri):
            return cls(without_credentials(store.uri).rstrip("/"), "")
        served = _served_ports(store.uri)
        port = port or min(served, default=_DEFAULT_PORT)
        command = "recbench ui" if port == _DEFAULT_PORT else f"recbench ui --port {port}"
        return cls(f"http://{_HOST}:{port}", "" if port in served else f" (start it with `{command}`)")

    def link(self, route: str) -> str:
        return f"{self.address}/#{route}"


def run_list_link(store: MlflowStore, experiment_id: str, port: int | None = None) -> str:
    return Site.of(store, port).link(views.run_list_route(experiment_id))


def run_list_links(store: MlflowStore, port: int) -> dict[str, str]:
    """By name, for each experiment that recbench has written to."""
    return {
        experiment.name: run_list_link(store, experiment.experiment_id, port)
        for experiment in store.client.search_experiments(order_by=["name"])
        if views.RUN_LIST_TAG in experiment.tags
    }


def where_to_see(store: MlflowStore, run_id: str) -> str:
    """What is said of a run that no study has made."""
    run = store.client.get_run(run_id).info
    name = "".join(filter(str.isprintable, run.run_name or run_id))
    if store.uri.startswith(DATABRICKS):  # Its UI is the workspace's, whose address the URI does not give.
        return f"the run {name} is in MLflow, as {run_id}."
    site = Site.of(store)
    return f"the run {name} is in MLflow{site.hint}:\n{site.link(views.run_list_route(run.experiment_id))}"


def study_of(runs: list[Run]) -> str | None:
    """The id of the one `recbench run` that made them all."""
    invocation, *others = {run.invocation for run in runs} or {None}
    return invocation if invocation and not others and views.is_study_id(invocation) else None


def grouping_tags(store: MlflowStore, run: RunInfo, tags: Mapping[str, str]) -> dict[str, str]:
    """The run's variant and, by the start of its first run, its study."""
    found = {views.VARIANT_TAG: views.variant_name(run.run_name or run.run_id, tags)}
    if views.is_study_id(invocation := tags.get(StudyTag.INVOCATION, "")):
        within = [run.experiment_id], views.study_filter(invocation)
        first = next(iter(store.client.search_runs(*within, max_results=1, order_by=["start_time"])), None)
        name = views.study_name(invocation, (first.info if first else run).start_time / 1000)
        found[views.STUDY_TAG] = first.data.tags.get(views.STUDY_TAG, name) if first else name
    return found


def require_ui() -> None:
    """The measuring half brings only mlflow-skinny, which has no UI."""
    if not any(metadata.distributions(name="mlflow")):
        fix = pip_command("install", f"mlflow=={mlflow.__version__}")
        raise UsageError(f"MLflow's UI is not installed. Run: {fix}")


@contextmanager
def serve(store: MlflowStore, port: int) -> Iterator[subprocess.Popen]:
    """Runs the UI on loopback, and yields once it answers."""
    _check_free(port)
    command = ["server", f"--host={_HOST}", f"--port={port}", "--workers=1", f"--app-name={ui_app.APP_NAME}"]
    if ui_app.SERVED_BY_UVICORN:
        command.append("--uvicorn-opts=--log-level=warning")
    # With one worker and no job runner, it starts in a third of the time and a sixth of the memory.
    variables = helper_variables() | {ui_app.STORE_VARIABLE: store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with ExitStack() as stack:
        ui_app.register(folder := Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="recbench-"))))
        variables["PYTHONPATH"] += f"{os.pathsep}{folder}"
        server = subprocess.Popen([sys.executable, "-m", "mlflow", *command], env=variables, stdout=sys.stderr)
        stack.enter_context(server)
        stack.callback(server.terminate)
        _note_port(store.uri, port, stack)
        while not _answers(port):
            if server.poll() is not None:
                raise UsageError("MLflow's UI did not start; its own message is above.")
            time.sleep(0.2)
        yield server


def _port_folder(uri: str) -> Path:
    """It has a file for each port that serves the store. One that is not locked was left by a killed process."""
    return cache_dir() / "ui" / hashlib.sha256(store_name(uri).encode()).hexdigest()[:16]


def _note_port(uri: str, port: int, stack: ExitStack) -> None:
    file = _port_folder(uri) / str(port)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        stack.enter_context(Lock.shared(file))
        stack.callback(file.unlink, missing_ok=True)
    except (OSError, UsageError) as error:
        say(f"other commands will not know this port, so give it to `recbench run --port`. {error}")


def _served_ports(uri: str) -> list[int]:
    try:
        return [int(file.name) for file in _port_folder(uri).iterdir() if file.name.isdecimal() and is_held(file)]
    except (OSError, UsageError):  # It has never been served, or `_note_port` has said that it could not be noted.
        return []


def _check_free(port: int) -> None:
    try:
        socket.create_server((_HOST, port)).close()
    except (OSError, OverflowError) as error:
        raise UsageError(f"Cannot listen on port {port}: {error}. Choose another with --port.") from None


def _answers(port: int) -> bool:
    connection = HTTPConnection(_HOST, port, timeout=5)
    try:
        connection.request("GET", "/health")
        return connection.getresponse().status == 200
    except OSError:
        return False
    finally:
        connection.close()


class Description(NamedTuple):
    """Markdown for the experiment's description."""

    summary: str
    """MLflow shows one line, until the user asks for the rest."""
    details: str


def publish(store: MlflowStore, runs: list[Run], page: str, description: Description) -> None:
    """The description is that of the last run's experiment. What the user wrote there stays."""
    store.require_writable()
    client = store.client
    try:
        for run in runs:
            client.log_text(run.id, page, REPORT_ARTIFACT)
        experiment = client.get_experiment(client.get_run(runs[-1].id).info.experiment_id)
        store.tag_experiment(experiment.experiment_id, views.RUN_LIST_TAG, views.run_list_view())
        links = [f"[Open the report](#{report_route(experiment.experiment_id, runs[-1].id)})"]
        if study := study_of(runs):
            _store_comparison(store, experiment.experiment_id, study, runs)
            links.append(f"[Compare](#{views.comparison_route(experiment.experiment_id, study)})")
        own = re.sub(f"{_START}.*?{_END}", "", experiment.tags.get(_DESCRIPTION, ""), flags=re.DOTALL).strip()
        summary = " · ".join([*links, description.summary])
        store.tag_experiment(experiment.experiment_id, _DESCRIPTION, _describe(summary, own, description.details))
    except (MlflowException, OSError) as error:
        cause = hide(str(error), store.uri)
        raise ReportNotStored(f"The runs are stored, but their report could not be: {cause}") from None


def report_route(experiment_id: str, run_id: str) -> str:
    return f"/experiments/{experiment_id}/runs/{run_id}/artifacts/{REPORT_ARTIFACT}"


def _store_comparison(store: MlflowStore, experiment_id: str, study: str, runs: list[Run]) -> None:
    tags = [run.tags for run in runs if views.STUDY_TAG in run.tags]
    for run in runs:
        if views.STUDY_TAG not in run.tags:  # An earlier release has stored it.
            tags.append(grouping_tags(store, store.client.get_run(run.id).info, run.tags))
            store.client.log_batch(run.id, tags=[RunTag(*each) for each in tags[-1].items()])
    variants = dict.fromkeys(views.variant_name(run.name, run.tags) for run in runs)
    view = views.comparison_view(tags[0][views.STUDY_TAG], variants, {name for run in runs for name in run.metrics})
    store.tag_experiment(experiment_id, views.VIEW_TAG_PREFIX + views.comparison_name(study), view)


def _describe(summary: str, own: str, details: str) -> str:
    def ours(*parts: str) -> str:
        return "\n\n".join([_START, *parts, _END])

    lines, cut = details.splitlines(), list[str]()
    while True:
        description = "\n\n".join(filter(None, [ours(summary), own, ours("\n".join(lines), *cut)]))
        if len(description) <= _MAX_DESCRIPTION or not lines:
            return description
        lines, cut = lines[:-1], ["The rest is in the report."]

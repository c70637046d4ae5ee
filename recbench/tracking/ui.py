"""What MLflow's UI shows: starting it, links into it, and the report and verdicts that are put there."""

import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from http.client import HTTPConnection
from importlib import metadata

import mlflow
from mlflow import MlflowException
from packaging.version import Version

from recbench.credentials import hide, without_credentials
from recbench.errors import UsageError, pip_command
from recbench.tracking.location import is_server
from recbench.tracking.store import VIEW_NAME, MlflowStore

_HOST = "127.0.0.1"
REPORT_ARTIFACT = "report.html"
_DESCRIPTION = "mlflow.note.content"
_START, _END = "<!-- recbench verdicts -->", "<!-- end of recbench verdicts -->"
_MAX_DESCRIPTION = 5000  # The least that any of MLflow's stores takes.


class ReportNotStored(UsageError):
    pass


def run_list_link(store: MlflowStore, experiment_id: str, port: int) -> str:
    site = without_credentials(store.uri).rstrip("/") if is_server(store.uri) else f"http://{_HOST}:{port}"
    # Without the workflow type, the UI opens in its GenAI mode, which has no run list.
    return f"{site}/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"


def run_list_links(store: MlflowStore, port: int) -> dict[str, str]:
    """By name, for each experiment that recbench has written to."""
    return {
        experiment.name: run_list_link(store, experiment.experiment_id, port)
        for experiment in store.client.search_experiments(order_by=["name"])
        if f"mlflow.sharedViewState.{VIEW_NAME}" in experiment.tags
    }


def require_ui() -> None:
    """The measuring half brings only mlflow-skinny, which has no UI."""
    if not any(metadata.distributions(name="mlflow")):
        fix = pip_command("install", f"mlflow=={mlflow.__version__}")
        raise UsageError(f"MLflow's UI is not installed. Run: {fix}")


@contextmanager
def serve(store: MlflowStore, port: int) -> Iterator[subprocess.Popen]:
    """Runs the UI on loopback, and yields once it answers."""
    _check_free(port)
    command = ["server", f"--host={_HOST}", f"--port={port}", "--workers=1"]
    if Version(mlflow.__version__) >= Version("3.3"):  # Older ones serve with gunicorn.
        command.append("--uvicorn-opts=--log-level=warning")
    # With one worker and no job runner, it starts in a third of the time and a sixth of the memory.
    settings = {"MLFLOW_BACKEND_STORE_URI": store.uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with subprocess.Popen(
        [sys.executable, "-m", "mlflow", *command], env=os.environ | settings, stdout=sys.stderr
    ) as server:
        try:
            while not _answers(port):
                if server.poll() is not None:
                    raise UsageError("MLflow's UI did not start; its own message is above.")
                time.sleep(0.2)
            yield server
        finally:
            server.terminate()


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


def publish(store: MlflowStore, run_ids: Iterable[str], page: str, table: str) -> None:
    """The description is that of the last run's experiment. What the user wrote there stays."""
    store.require_writable()
    client = store.client
    try:
        for run_id in run_ids:
            client.log_text(run_id, page, REPORT_ARTIFACT)
        experiment = client.get_experiment(client.get_run(run_id).info.experiment_id)
        described = experiment.tags.get(_DESCRIPTION, "")
        own = re.sub(f"{_START}.*?{_END}", "", described, flags=re.DOTALL).strip()
        link = f"[Open the report](#{report_route(experiment.experiment_id, run_id)})"
        store.tag_experiment(experiment.experiment_id, _DESCRIPTION, _describe(own, table, link))
    except (MlflowException, OSError) as error:
        cause = hide(str(error), store.uri)
        raise ReportNotStored(f"The runs are stored, but their report could not be: {cause}") from None


def report_route(experiment_id: str, run_id: str) -> str:
    return f"/experiments/{experiment_id}/runs/{run_id}/artifacts/{REPORT_ARTIFACT}"


def _describe(own: str, table: str, link: str) -> str:
    lines, cut = table.splitlines(), list[str]()
    while True:
        description = "\n\n".join(filter(None, [own, _START, "\n".join(lines), *cut, link, _END]))
        if len(description) <= _MAX_DESCRIPTION or not lines:
            return description
        lines, cut = lines[:-1], ["The rest is in the report."]

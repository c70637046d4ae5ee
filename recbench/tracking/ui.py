"""Starts MLflow's UI, and links into it."""

import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPConnection

from recbench.errors import UsageError
from recbench.tracking.location import is_server, without_credentials
from recbench.tracking.store import VIEW_NAME, Store

_HOST = "127.0.0.1"


def run_list_link(store: Store, experiment_id: str, port: int) -> str:
    site = without_credentials(store.uri).rstrip("/") if is_server(store.uri) else f"http://{_HOST}:{port}"
    # Without the workflow type, the UI opens in its GenAI mode, which has no run list.
    return f"{site}/#/experiments/{experiment_id}/runs?workflowType=machine_learning&viewStateShareKey={VIEW_NAME}"


def run_list_links(store: Store, port: int) -> dict[str, str]:
    """By name, for each experiment that recbench has written to."""
    return {
        experiment.name: run_list_link(store, experiment.experiment_id, port)
        for experiment in store.client.search_experiments(order_by=["name"])
        if f"mlflow.sharedViewState.{VIEW_NAME}" in experiment.tags
    }


@contextmanager
def serve(store: Store, port: int) -> Iterator[subprocess.Popen]:
    """Runs the UI on loopback, and yields once it answers."""
    _check_free(port)
    command = [
        "server",
        f"--host={_HOST}",
        f"--port={port}",
        "--workers=1",
        "--uvicorn-opts=--log-level=warning",
    ]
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

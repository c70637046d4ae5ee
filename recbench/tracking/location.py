"""Where a run goes: its store, experiment and spool. And how recbench's own processes have MLflow talk to a store."""

import logging
import os
import re
import sys
from pathlib import Path
from typing import NamedTuple
from urllib.parse import unquote, urlparse

from recbench.credentials import without_credentials
from recbench.errors import UsageError

DEFAULT_EXPERIMENT = "recbench"
DATABRICKS = "databricks"
_SQLITE = "sqlite:///"
_MLFLOW_DEFAULTS = {
    "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "3",  # MLflow's 7 block for four minutes.
    "MLFLOW_HTTP_REQUEST_TIMEOUT": "30",  # MLflow's is two minutes for each try.
    "MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR": "false",
    "MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT": "true",
}

_defaulted: set[str] = set()


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path('mlruns/mlflow.db').absolute()}"


class UsersRun(NamedTuple):
    """An MLflow run that the user has made, which takes the rows in the place of a new one."""

    uri: str
    id: str
    ends_itself: bool = True


def users_run() -> UsersRun | None:
    mlflow = sys.modules.get("mlflow")  # Slow to import, and has no active run if nobody has.
    if mlflow and (active := mlflow.active_run()):
        return UsersRun(mlflow.get_tracking_uri(), active.info.run_id)
    if run_id := os.environ.get("MLFLOW_RUN_ID"):
        return UsersRun(tracking_uri(), run_id, ends_itself=False)
    return None


def chosen_experiment(name: str) -> str:
    """As in MLflow, the variable counts where the code has named none."""
    return (name == DEFAULT_EXPERIMENT and os.environ.get("MLFLOW_EXPERIMENT_NAME")) or name


def experiment_prefix() -> str:
    """One that starts with a slash is a folder."""
    prefix = os.environ.get("RECBENCH_EXPERIMENT_PREFIX", "")
    return f"{prefix.rstrip('/')}/" if prefix.startswith("/") else prefix


def stored_name(uri: str, experiment: str) -> str:
    """What the store calls an experiment."""
    name = experiment if experiment.startswith("/") else experiment_prefix() + experiment
    if uri.startswith(DATABRICKS) and not name.startswith("/"):
        advice = "Set RECBENCH_EXPERIMENT_PREFIX to a folder of the workspace, such as /Users/NAME."
        raise UsageError(f"Databricks takes only a path as an experiment's name, and not {name!r}. {advice}")
    return name


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]).absolute() if uri.startswith(_SQLITE) else None


def store_folder(uri: str) -> Path | None:
    """Of MLflow's file store, which a path names as well as a `file:` URI does."""
    if uri.startswith("file:"):
        return Path(unquote(urlparse(uri).path)).absolute()
    return None if uri == DATABRICKS or re.match(r"[\w+.-]+:", uri) else Path(uri).absolute()


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def is_database(uri: str) -> bool:
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://", uri))


def store_name(uri: str) -> str:
    """The same for all the URIs of one store, and without credentials."""
    if folder := store_folder(without_credentials(uri)):
        return folder.resolve().as_uri()
    database = sqlite_file(uri)
    return f"sqlite:///{database.resolve()}" if database else without_credentials(uri).rstrip("/")


def spool_root(uri: str) -> Path:
    if store_folder(uri):  # It is often mlruns, and MLflow takes each folder in it for an experiment.
        return Path("recbench-spool").absolute()
    database = sqlite_file(uri)
    return (database.parent if database else Path("mlruns").absolute()) / "spool"


def turn_telemetry_off() -> None:
    """For recbench's own processes, before they import MLflow. A user's own setting wins."""
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


def use_mlflow_defaults() -> None:
    """For a process of recbench's own in which none of the user's code runs. A user's own setting wins."""
    turn_telemetry_off()
    for name in _MLFLOW_DEFAULTS.keys() - os.environ.keys():
        os.environ[name] = _MLFLOW_DEFAULTS[name]
        _defaulted.add(name)
    logging.getLogger("mlflow.store.db.utils").addFilter(_is_worth_showing)


def users_variables() -> dict[str, str]:
    """The environment without those defaults, for a process that runs the user's code."""
    return {name: value for name, value in os.environ.items() if name not in _defaulted}


def helper_variables() -> dict[str, str]:
    """The environment of a process that has to import this recbench, installed or not."""
    search_path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


def _is_worth_showing(record: logging.LogRecord) -> bool:
    """MLflow tells of each migration, and logs a database's errors before it raises them."""
    return record.levelno >= logging.WARNING and not record.exc_info

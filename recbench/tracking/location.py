"""Where the store and the spools are, and how recbench's own processes have MLflow talk to a store."""

import logging
import os
import re
from pathlib import Path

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


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]).absolute() if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def is_database(uri: str) -> bool:
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://", uri))


def spool_root(uri: str) -> Path:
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

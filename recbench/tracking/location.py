"""Where the store and the spools are."""

import os
import re
from pathlib import Path

from recbench.credentials import without_users

_SQLITE = "sqlite:///"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path('mlruns/mlflow.db').absolute()}"


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE).partition("?")[0]).absolute() if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    return uri.lower().startswith(("http://", "https://"))


def is_database(uri: str) -> bool:
    return bool(re.match(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://", uri))


def without_credentials(uri: str) -> str:
    """The whole query goes, as any name there may stand for a token."""
    return uri if uri.startswith((_SQLITE, "file:")) else without_users(uri).partition("?")[0]


def spool_root(uri: str) -> Path:
    database = sqlite_file(uri)
    return (database.parent if database else Path("mlruns").absolute()) / "spool"

"""Where the store and the spools are."""

import os
from pathlib import Path
from urllib.parse import urlsplit

_SQLITE = "sqlite:///"


def tracking_uri() -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or f"{_SQLITE}{Path('mlruns/mlflow.db').absolute()}"


def sqlite_file(uri: str) -> Path | None:
    return Path(uri.removeprefix(_SQLITE)).absolute() if uri.startswith(_SQLITE) else None


def is_server(uri: str) -> bool:
    return urlsplit(uri).scheme in ("http", "https")


def without_credentials(uri: str) -> str:
    credentials, at, _ = urlsplit(uri).netloc.rpartition("@")
    return uri.replace(credentials + at, "", 1)


def spool_root(uri: str) -> Path:
    database = sqlite_file(uri)
    return (database.parent if database else Path("mlruns").absolute()) / "spool"

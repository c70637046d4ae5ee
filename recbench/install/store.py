"""Checks the store, its disk and its spools. It creates, migrates and uploads nothing."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from recbench.credentials import without_credentials
from recbench.errors import UsageError
from recbench.install.software import Finding
from recbench.tracking.location import spool_root, sqlite_file, tracking_uri
from recbench.tracking.spool import abandoned_spools
from recbench.tracking.store import look_at_store

_GIB = 2**30
_LEAST_GIB, _AMPLE_GIB = 0.1, 1
_ELSEWHERE = "work in another folder, or set MLFLOW_TRACKING_URI"


def check() -> Iterator[Finding]:
    uri = tracking_uri()
    yield _store(uri)
    yield _disk(uri)
    yield _spools(uri)


def _store(uri: str) -> Finding:
    shown = without_credentials(uri)
    try:
        schema = look_at_store(uri)
    except UsageError as error:
        return Finding("problem", "store", str(error))
    if schema and schema.age == "older":
        return Finding("note", "store", f"{shown} is an older MLflow's. Its next use will back it up and migrate it.")
    if schema and schema.age == "empty":
        return Finding("ok", "store", f"{shown}, which the first run will create")
    return Finding("ok", "store", f"{shown}, whose schema is up to date" if schema else f"{shown} answers")


def _disk(uri: str) -> Finding:
    """Runs wait there for their upload, whatever the store."""
    spools = spool_root(uri)
    folder = _nearest_existing(spools.parent)
    if not folder.is_dir():
        return Finding("problem", "disk", f"{folder} is a file, not a folder.", f"Move it, {_ELSEWHERE}.")
    database = sqlite_file(uri)
    for path in (folder, spools, *([database, folder / "artifacts"] if database else [])):
        if os.path.lexists(path) and not os.access(path, os.W_OK):
            return Finding("problem", "disk", f"{path} cannot be written to.", f"Get write access, {_ELSEWHERE}.")
    free = shutil.disk_usage(folder).free / _GIB
    text = f"{free:,.2f} GiB free in {folder}"
    if free < _AMPLE_GIB:
        return Finding("problem" if free < _LEAST_GIB else "note", "disk", f"Only {text}.", f"Free some, {_ELSEWHERE}.")
    return Finding("ok", "disk", text)


def _spools(uri: str) -> Finding:
    if waiting := abandoned_spools(uri):
        text = f"{len(waiting)} run(s) in {waiting[0].path.parent} have not been uploaded."
        return Finding("note", "spools", text, "Run: recbench sync")
    return Finding("ok", "spools", "no run waits for its upload")


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.exists(each))  # noqa: PTH110  Path's can raise.

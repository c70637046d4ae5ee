"""Keeps a SQLite store's artifacts with it when its folder is moved or copied. MLflow stores their paths absolute."""

import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from urllib.parse import urlsplit

from mlflow.utils.file_utils import local_file_uri_to_path

ARTIFACTS_FOLDER = "artifacts"

_COLUMNS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}
_RUN_DEPTH = 3  # Ours are in artifacts/RUN/artifacts, and MLflow's own in EXPERIMENT/RUN/artifacts.


def settle(database: Path) -> Path:
    """Points the stored paths to the database's present folder, and returns that. The caller holds the store's lock."""
    here = database.parent.resolve()
    with closing(sqlite3.connect(database, timeout=60, isolation_level=None)) as store:
        noted = _noted_folder(store)
        if noted and _same_folder(noted, here):  # It may be mounted under two names.
            return noted
        store.execute("BEGIN IMMEDIATE")
        for earlier in [noted] if noted else _earlier_folders(store, here):
            _repoint(store, earlier, here)
        store.execute("CREATE TABLE IF NOT EXISTS recbench_folder (path TEXT NOT NULL)")
        store.execute("DELETE FROM recbench_folder")
        store.execute("INSERT INTO recbench_folder VALUES (?)", [str(here)])
        store.execute("COMMIT")
    return here


def local_path(location: str | None) -> Path | None:
    return Path(local_file_uri_to_path(location)) if location and urlsplit(location).scheme in ("", "file") else None


def as_location(path: Path) -> str:
    return str(path).replace("%", "%25")  # MLflow unquotes even a plain path.


def _noted_folder(store: sqlite3.Connection) -> Path | None:
    if not store.execute("SELECT 1 FROM sqlite_master WHERE name = 'recbench_folder'").fetchone():
        return None
    return next((Path(path) for (path,) in store.execute("SELECT path FROM recbench_folder")), None)


def _same_folder(one: Path, other: Path) -> bool:
    try:
        return one.samefile(other)
    except OSError:
        return False


def _earlier_folders(store: sqlite3.Connection, here: Path) -> set[Path]:
    """Of a store that has noted none: where those runs were whose artifacts are here now."""
    paths = (path for _, path in _paths(store, "runs") if len(path.parts) > _RUN_DEPTH)
    arrived = (path for path in paths if here.joinpath(*path.parts[-_RUN_DEPTH:]).is_dir())
    return {path.parents[_RUN_DEPTH - 1] for path in arrived} - {here}


def _paths(store: sqlite3.Connection, table: str) -> Iterator[tuple[int, Path]]:
    for row, location in store.execute(f"SELECT rowid, {_COLUMNS[table]} FROM {table}").fetchall():
        if path := local_path(location):
            yield row, path


def _repoint(store: sqlite3.Connection, earlier: Path, here: Path) -> None:
    runs = 0
    for table, column in _COLUMNS.items():
        for row, path in _paths(store, table):
            if earlier in path.parents and _belongs_to_store(inside := path.relative_to(earlier), here):
                store.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", [as_location(here / inside), row])
                runs += table == "runs" and inside.parts[0] == ARTIFACTS_FOLDER
    if runs and not (here / ARTIFACTS_FOLDER).exists():
        advice = f"Copy {earlier / ARTIFACTS_FOLDER} to {here / ARTIFACTS_FOLDER}."
        print(f"recbench: the store has moved without the artifacts of its {runs} run(s). {advice}", file=sys.stderr)


def _belongs_to_store(inside: Path, here: Path) -> bool:
    """A database in a home folder has all of the user's files below it, and those have not moved."""
    top = inside.parts[0]
    return top == ARTIFACTS_FOLDER or top.isdigit() or (here / top).exists()

"""Keeps a store's database usable: at the installed MLflow's schema, and with its artifacts after a move."""

import shutil
import sqlite3
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal, Self
from urllib.parse import urlsplit

import mlflow
import mlflow.db
import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db import utils as db_utils
from mlflow.store.db.utils import create_sqlalchemy_engine
from mlflow.utils.file_utils import local_file_uri_to_path

from recbench.credentials import without_credentials
from recbench.errors import UsageError, pip_command
from recbench.tracking.location import sqlite_file

MIGRATIONS = Path(mlflow.__file__).parent / "store" / "db_migrations"
ARTIFACTS_FOLDER = "artifacts"
_COLUMNS = {"experiments": "artifact_location", "runs": "artifact_uri", "logged_models": "artifact_location"}
_RUN_DEPTH = 3  # Ours are in artifacts/RUN/artifacts, and MLflow's own in EXPERIMENT/RUN/artifacts.


@dataclass(frozen=True)
class Schema:
    age: Literal["empty", "older", "current", "newer"]
    revision: str | None = None


def read_schema(uri: str) -> Schema:
    """Creates and changes nothing."""
    if (database := sqlite_file(uri)) and not database.exists():
        return Schema("empty")
    engine = create_sqlalchemy_engine(uri)
    try:
        with engine.connect() as connection:
            tables = sqlalchemy.inspect(connection).get_table_names()
            if "experiments" not in tables:
                return Schema("empty")
            query = sqlalchemy.text("SELECT version_num FROM alembic_version")
            revision = connection.scalar(query) if "alembic_version" in tables else None
    finally:
        engine.dispose()
    newest, *earlier = known_revisions()
    return Schema("current" if revision == newest else "older" if revision in (None, *earlier) else "newer", revision)


@cache
def known_revisions() -> list[str]:
    """Newest first."""
    return [script.revision for script in ScriptDirectory(str(MIGRATIONS)).walk_revisions()]


def require_usable(uri: str, schema: Schema) -> None:
    shown = without_credentials(uri)
    if schema.age == "newer":
        raise UsageError(
            f"The store {shown} was written by a newer MLflow than {mlflow.__version__}, which does not know its "
            f"schema {schema.revision}. It is unchanged. Run: {pip_command('install', '--upgrade', 'mlflow')}"
        )
    if schema.age == "older" and not sqlite_file(uri):
        raise UsageError(
            f"The store {shown} has the schema of an older MLflow, and recbench can back up only SQLite. "
            f'Back it up, and then run: {sys.executable} -m mlflow db upgrade "$MLFLOW_TRACKING_URI"'
        )


def bring_up_to_date(uri: str) -> None:
    """The caller holds the store's lock."""
    schema = read_schema(uri)
    require_usable(uri, schema)
    if schema.age != "current" and (database := sqlite_file(uri)):
        _migrate(database, schema)


def readable_without_writing(database: Path, scratch: Path) -> Path:
    """The database or, if it takes a write to read it, a copy in `scratch`."""
    with database.open("rb") as file:
        is_wal = file.read(19)[18:] == b"\2"
    # In WAL mode, SQLite needs its `-shm` file, which is there only while some program has the database open.
    if not is_wal or Path(f"{database}-shm").exists():
        require_usable(uri := f"sqlite:///{database}", schema := read_schema(uri))
        if schema.age == "current":
            return database
    for part in filter(Path.exists, (database, Path(f"{database}-wal"))):
        shutil.copyfile(part, scratch / part.name)
    copy = scratch / database.name
    require_usable(f"sqlite:///{database}", schema := read_schema(f"sqlite:///{copy}"))
    if schema.age != "current":
        _upgrade(copy, schema)
    return copy


def _migrate(database: Path, schema: Schema) -> None:
    """On a draft, which then replaces the contents in one transaction. MLflow's migrations cannot be interrupted."""
    draft = database.with_name(f"{database.name}.draft")
    with closing(sqlite3.connect(database, timeout=60)) as store:
        writes = store.execute("PRAGMA data_version").fetchone()
        try:
            if schema.age == "older":
                backup = database.with_name(f"{database.name}.{time.strftime('%Y%m%d-%H%M%S')}.backup")
                _copy(store, draft).rename(backup)
                print(f"recbench: migrating the store for this MLflow. Its backup is {backup}", file=sys.stderr)
            _upgrade(_copy(store, draft), schema)
            if store.execute("PRAGMA data_version").fetchone() != writes:
                raise UsageError(f"Another program wrote to {database} during its migration. Stop it, and try again.")
            with closing(sqlite3.connect(draft)) as migrated:
                migrated.backup(store)
        finally:
            draft.unlink(missing_ok=True)


def _upgrade(database: Path, schema: Schema) -> None:
    if schema.age == "empty":  # The `db upgrade` of an older MLflow cannot start from nothing.
        db_utils._initialize_tables(create_sqlalchemy_engine(f"sqlite:///{database}"))
    else:
        mlflow.db.upgrade.main([f"sqlite:///{database}"], standalone_mode=False)


def _copy(store: sqlite3.Connection, path: Path) -> Path:
    for remains in (path, Path(f"{path}-journal")):
        remains.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as copy:
        store.backup(copy)
    return path


@dataclass(frozen=True)
class Move:
    """From the folders that a store's paths point to, to the one that it is in."""

    earlier: set[Path]
    here: Path

    @classmethod
    def of(cls, database: Path, folder: Path) -> Self:
        here = folder.resolve()
        with closing(sqlite3.connect(database, timeout=60)) as store:
            noted = _noted_folder(store)
            return cls({noted} if noted else _earlier_folders(store, here), here)

    def applied_to(self, path: Path) -> Path:
        insides = (_inside(path, earlier, self.here) for earlier in self.earlier)
        return next((self.here / inside for inside in insides if inside), path)


def repoint_artifacts(database: Path) -> Path:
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
            if inside := _inside(path, earlier, here):
                store.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", [as_location(here / inside), row])
                runs += table == "runs" and inside.parts[0] == ARTIFACTS_FOLDER
    if runs and not (here / ARTIFACTS_FOLDER).exists():
        advice = f"Copy {earlier / ARTIFACTS_FOLDER} to {here / ARTIFACTS_FOLDER}."
        print(f"recbench: the store has moved without the artifacts of its {runs} run(s). {advice}", file=sys.stderr)


def _inside(path: Path, earlier: Path, here: Path) -> Path | None:
    """Its place in the store. A database in a home folder has all the user's files below it, which have not moved."""
    if earlier not in path.parents:
        return None
    top = (inside := path.relative_to(earlier)).parts[0]
    return inside if top == ARTIFACTS_FOLDER or top.isdigit() or (here / top).exists() else None

"""Brings a database to the schema of the installed MLflow, and never leaves it halfway."""

import sqlite3
import sys
import time
from contextlib import closing
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Literal

import mlflow
import mlflow.db
import sqlalchemy
from alembic.script import ScriptDirectory
from mlflow.store.db.utils import create_sqlalchemy_engine

from recbench.errors import UsageError, pip_command
from recbench.tracking.location import sqlite_file, without_credentials

MIGRATIONS = Path(mlflow.__file__).parent / "store" / "db_migrations"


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
            mlflow.db.upgrade.main([f"sqlite:///{_copy(store, draft)}"], standalone_mode=False)
            if store.execute("PRAGMA data_version").fetchone() != writes:
                raise UsageError(f"Another program wrote to {database} during its migration. Stop it, and try again.")
            with closing(sqlite3.connect(draft)) as migrated:
                migrated.backup(store)
        finally:
            draft.unlink(missing_ok=True)


def _copy(store: sqlite3.Connection, path: Path) -> Path:
    for remains in (path, Path(f"{path}-journal")):
        remains.unlink(missing_ok=True)
    with closing(sqlite3.connect(path)) as copy:
        store.backup(copy)
    return path

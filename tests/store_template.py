"""Fills each new SQLite store from a copy of the first, since MLflow's migrations take seconds."""

import os
import sqlite3
from contextlib import closing
from pathlib import Path

REAL_MIGRATION = "RECBENCH_TEST_REAL_MIGRATION"
CACHE = Path(__file__).parents[1] / ".pytest_cache"


def install():
    """Replaces only the call in which MLflow creates its tables. All that recbench does around it stays."""
    import mlflow
    from mlflow.store.db import utils

    template, create_tables = CACHE / f"mlflow-{mlflow.__version__}.db", utils._initialize_tables

    def copy_tables(engine):
        if os.environ.get(REAL_MIGRATION) or engine.name != "sqlite" or _has_tables(engine.url.database):
            create_tables(engine)
        elif template.exists():
            _copy(template, engine.url.database)
        else:
            create_tables(engine)
            CACHE.mkdir(exist_ok=True)
            _copy(engine.url.database, draft := template.with_suffix(f".{os.getpid()}"))
            draft.rename(template)

    utils._initialize_tables = copy_tables


def _has_tables(path):
    with closing(sqlite3.connect(path)) as database:
        return bool(database.execute("SELECT 1 FROM sqlite_master").fetchone())


def _copy(source, target):
    with closing(sqlite3.connect(source)) as original, closing(sqlite3.connect(target)) as copy:
        original.backup(copy)

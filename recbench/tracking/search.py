"""Asks a store for some of its runs: a database in SQL, and any other store through MLflow's search.

MLflow makes several objects of each param, tag and metric, which takes far longer than reading them. And it cannot list
the names of runs without all of that.
"""

import math
import re
import weakref
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import sqlalchemy as sql
from mlflow import MlflowClient, MlflowException
from mlflow.store.db.utils import create_sqlalchemy_engine

from recbench.tracking.location import is_database

_LARGEST_PAGE = 500
_SEARCHES_FOR_NAMES, _RUNS_A_SEARCH = 20, 10
_MOST_CLAUSES = 40  # Each is a join, and SQLite takes 64.
_UNQUOTABLE = re.compile(r"['\\\0\ud800-\udfff]")  # MLflow's filters have no escapes.


class Prefix(str):
    """Stands for every value that starts with it."""


Wanted = str | bool
"""A value, or whether there is one."""


class StoredRun(NamedTuple):
    id: str
    name: str
    artifact_uri: str
    status: str
    start_ms: int
    params: dict[str, str]
    tags: dict[str, str]
    metrics: dict[str, float]


@dataclass(frozen=True)
class Query:
    experiment_id: str
    id: str | None = None
    name: str | None = None
    tags: Mapping[str, Wanted] = field(default_factory=dict)

    def matches(self, run: StoredRun) -> bool:
        """A store may return more: it may ignore case, or have been given a looser filter."""
        pairs = [(self.id, run.id), (self.name, run.name), *((self.tags[key], run.tags.get(key)) for key in self.tags)]
        return all(_is_met(wanted, value) for wanted, value in pairs if wanted is not None)


class Search(Protocol):
    def page(self, query: Query, size: int, token: Any) -> tuple[list[StoredRun], Any]:
        """Newest first, with the token of the next page if there may be one."""

    def names(self, experiment_id: str) -> list[str]:
        """Of its runs, the last used first."""


def search_of(client: MlflowClient) -> Search:
    return SqlSearch(client.tracking_uri) if is_database(client.tracking_uri) else MlflowSearch(client)


def newest_first(search: Search, query: Query, first_page: int | None = None) -> Iterator[StoredRun]:
    """Pages are fetched as they are needed, and grow, so that a reader who stops early has fetched little."""
    size, token, seen = first_page or _LARGEST_PAGE, None, set()
    while True:
        runs, token = search.page(query, size, token)
        # A run that starts meanwhile pushes another onto the next page too.
        yield from (run for run in runs if run.id not in seen and query.matches(run))
        seen |= {run.id for run in runs}
        if not token:
            return
        size = min(2 * size, _LARGEST_PAGE)


def _table(name: str, *columns: str) -> sql.TableClause:
    return sql.table(name, sql.column("run_uuid", sql.String), *map(sql.column, columns))


_RUNS = _table("runs", "name", "artifact_uri", "status", "start_time", "experiment_id", "lifecycle_stage")
_PARAMS, _TAGS = _table("params", "key", "value"), _table("tags", "key", "value")
_METRICS = _table("latest_metrics", "key", "value", "is_nan")


def _tag(key: str) -> sql.ColumnElement:
    return sql.select(_TAGS.c.value).where(_TAGS.c.run_uuid == _RUNS.c.run_uuid, _TAGS.c.key == key).scalar_subquery()


# Before 1.30, MLflow kept the name only as a tag.
_NAME = sql.func.coalesce(sql.func.nullif(_RUNS.c.name, ""), _tag("mlflow.runName"), _RUNS.c.run_uuid)
_START = sql.func.coalesce(_RUNS.c.start_time, 0)


class SqlSearch:
    def __init__(self, uri: str) -> None:
        self._engine = create_sqlalchemy_engine(uri)
        weakref.finalize(self, self._engine.dispose)

    def page(self, query: Query, size: int, token: int | None) -> tuple[list[StoredRun], int | None]:
        wishes: list[tuple[sql.ColumnElement, Wanted | None]] = [(_RUNS.c.run_uuid, query.id), (_NAME, query.name)]
        wishes += [(_tag(key), wanted) for key, wanted in query.tags.items()]
        conditions = [self._condition(column, wanted) for column, wanted in wishes if wanted is not None]
        facts = sql.select(_RUNS.c.run_uuid, _NAME, _RUNS.c.artifact_uri, _RUNS.c.status, _START)
        facts = facts.where(self._is_in(query.experiment_id), *conditions).order_by(_START.desc(), _RUNS.c.run_uuid)
        with self._engine.connect() as connection:
            rows = connection.execute(facts.offset(token or 0).limit(size))
            runs = {row[0]: StoredRun._make([*row, {}, {}, {}]) for row in rows}

            def rows_of(table: sql.TableClause) -> Any:
                return connection.execute(table.select().where(table.c.run_uuid.in_(list(runs)))).all() if runs else ()

            for run_id, key, value in rows_of(_PARAMS):
                runs[run_id].params[key] = value
            for run_id, key, value in rows_of(_TAGS):
                runs[run_id].tags[key] = value or ""
            for run_id, key, value, is_nan in rows_of(_METRICS):
                runs[run_id].metrics[key] = math.nan if is_nan else value
        return list(runs.values()), (token or 0) + size if len(runs) == size else None

    def names(self, experiment_id: str) -> list[str]:
        runs = sql.select(_NAME.label("name"), _START.label("start")).where(self._is_in(experiment_id)).subquery()
        names = sql.select(runs.c.name).group_by(runs.c.name).order_by(sql.func.max(runs.c.start).desc())
        with self._engine.connect() as connection:
            return list(connection.scalars(names))

    @staticmethod
    def _is_in(experiment_id: str) -> sql.ColumnElement:
        return (_RUNS.c.experiment_id == int(experiment_id)) & (_RUNS.c.lifecycle_stage == "active")

    @staticmethod
    def _condition(column: sql.ColumnElement, wanted: Wanted) -> sql.ColumnElement:
        if isinstance(wanted, bool):
            return column.is_not(None) if wanted else column.is_(None)
        storable = wanted.encode(errors="replace").decode().replace("\0", "?")  # A driver would raise on these.
        return column.startswith(storable, autoescape=True) if isinstance(wanted, Prefix) else column == storable


class MlflowSearch:
    def __init__(self, client: MlflowClient) -> None:
        self._client = client
        self._knows_null = True

    def page(self, query: Query, size: int, token: str | None) -> tuple[list[StoredRun], str | None]:
        wishes = {"attributes.run_id": query.id, "attributes.run_name": query.name}
        tags = {f"tags.`{key}`": wanted for key, wanted in query.tags.items() if wanted or self._knows_null}
        clauses = [_clause(key, wanted) for key, wanted in (wishes | tags).items() if wanted is not None]
        try:
            return self._search(query.experiment_id, clauses, size, token)
        except MlflowException as error:
            if error.error_code != "INVALID_PARAMETER_VALUE" or False not in tags.values():
                raise
        self._knows_null = False  # An older MLflow cannot look for a tag's absence. `Query.matches` still does.
        return self.page(query, size, token)

    def names(self, experiment_id: str) -> list[str]:
        """Each search is for older runs, of other names than those found. Of very many, it finds the latest."""
        names: dict[str, None] = {}
        older: list[str] = []
        for _ in range(_SEARCHES_FOR_NAMES):
            others = [f"attributes.run_name != '{name}'" for name in names if not _UNQUOTABLE.search(name)]
            runs, token = self._search(experiment_id, older + others[:_MOST_CLAUSES], _RUNS_A_SEARCH, None)
            names |= dict.fromkeys(run.name for run in runs)
            if not (runs and token):
                break
            older = [f"attributes.start_time <= {runs[-1].start_ms}"]
        return list(names)

    def _search(
        self, experiment_id: str, clauses: list[str], size: int, token: str | None
    ) -> tuple[list[StoredRun], str | None]:
        found = self._client.search_runs([experiment_id], " AND ".join(clauses), max_results=size, page_token=token)
        return list(map(as_stored, found)), found.token


def as_stored(run: Any) -> StoredRun:
    """Of MLflow's own kind of run."""
    info, data = run.info, run.data
    facts = info.run_id, info.run_name or info.run_id, info.artifact_uri, info.status, info.start_time or 0
    return StoredRun(*facts, data.params, data.tags, data.metrics)


def _clause(key: str, wanted: Wanted) -> str:
    """It matches at least what is wanted. Text that cannot be quoted is left to a wildcard."""
    if isinstance(wanted, bool):
        return f"{key} LIKE '%'" if wanted else f"{key} IS NULL"
    if not isinstance(wanted, Prefix) and not _UNQUOTABLE.search(wanted):
        return f"{key} = '{wanted}'"
    first_line = wanted.partition("\n")[0]  # In a file store, a wildcard stops at the end of a line.
    return f"{key} LIKE '{re.sub(r'[^A-Za-z0-9]+', '%', f'{first_line}%')}'"


def _is_met(wanted: Wanted, value: str | None) -> bool:
    if isinstance(wanted, bool) or value is None:
        return wanted is (value is not None)
    return value.startswith(wanted) if isinstance(wanted, Prefix) else value == wanted

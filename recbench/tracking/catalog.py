"""Reads a store's experiments, and those of its runs that a command needs."""

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow import MlflowException
from sqlalchemy.exc import SQLAlchemyError

from recbench.credentials import hide, without_credentials
from recbench.errors import UsageError
from recbench.records import StudyTag
from recbench.tracking.database import local_path
from recbench.tracking.location import experiment_prefix, sqlite_file
from recbench.tracking.runs import Artifacts, Folder, Run
from recbench.tracking.search import Prefix, Query, StoredRun, Wanted, as_stored, newest_first, search_of
from recbench.tracking.store import MlflowStore


class Catalog:
    def __init__(self, uri: str) -> None:
        if (database := sqlite_file(uri)) and not database.exists():
            raise UsageError(
                f"There is no MLflow store at {database}. Go to the folder of your runs, or set MLFLOW_TRACKING_URI."
            )
        self.store = MlflowStore(uri, to_read=True)
        self._downloads = tempfile.TemporaryDirectory(prefix="recbench-")
        with _reading(self.store):
            self._search = search_of(self.store.client)

    @cached_property
    def experiments(self) -> dict[str, str]:
        """Their ids, by name. Those with the prefix go by the rest of theirs, and hide any other of that name."""
        with _reading(self.store):
            ids = {each.name: each.experiment_id for each in _all_pages(self.store.client.search_experiments)}
        prefix = experiment_prefix()
        prefixed_last = sorted(ids, key=lambda name: name.startswith(prefix))
        return {name.removeprefix(prefix): ids[name] for name in prefixed_last}

    def runs(self, experiment: str, name: str | None = None, tags: Mapping[str, Wanted] | None = None) -> list[Run]:
        """Oldest first. A tag is wanted with a value or a `Prefix` of it, or with True or False for its presence."""
        found = self._find(experiment, Query(self.experiments[experiment], name=name, tags=tags or {}))
        return sorted(found, key=lambda run: run.start_time)

    def latest(
        self, experiment: str, name: str | None = None, tags: Mapping[str, Wanted] | None = None
    ) -> Iterator[Run]:
        """Newest first, and fetched only as far as they are read."""
        return self._find(experiment, Query(self.experiments[experiment], name=name, tags=tags or {}), first_page=1)

    def study(self, experiment: str, invocation: str) -> list[Run]:
        """The runs that one `recbench run` made, oldest first."""
        return self.runs(experiment, tags={StudyTag.INVOCATION: invocation})

    def names(self, experiment: str) -> list[str]:
        """Of its runs, the last used first. Of very many, a server gives only the first."""
        with _reading(self.store):
            return self._search.names(self.experiments[experiment])

    def with_id_prefix(self, digits: str) -> list[Run]:
        queries = {name: Query(each, id=Prefix(digits)) for name, each in self.experiments.items()}
        return [run for experiment, query in queries.items() for run in self._find(experiment, query)]

    def run(self, run_id: str) -> Run | None:
        with _reading(self.store):
            if not (found := self.store.run(run_id)):
                return None
            experiment = self.store.client.get_experiment(found.info.experiment_id).name
            return self._convert(as_stored(found), experiment.removeprefix(experiment_prefix()))

    def _find(self, experiment: str, query: Query, first_page: int | None = None) -> Iterator[Run]:
        with _reading(self.store):
            for run in newest_first(self._search, query, first_page):
                yield self._convert(run, experiment)

    def _convert(self, run: StoredRun, experiment: str) -> Run:
        artifacts: Artifacts
        if folder := local_path(run.artifact_uri):
            artifacts = Folder(self.store.move.applied_to(folder) if self.store.move else folder)
        else:
            artifacts = _Remote(self.store, run.id, self._downloads)
        params, tags = hide([run.params, run.tags], self.store.uri)  # A user's own logger may have stored some.
        return Run(run.id, experiment, run.name, artifacts, run.status, run.start_ms / 1000, params, tags, run.metrics)


class _Remote:
    def __init__(self, store: MlflowStore, run_id: str, downloads: tempfile.TemporaryDirectory) -> None:
        self._store, self._run_id = store, run_id
        self._downloads = downloads  # Held, as a run may outlive its catalog.
        self._listed: dict[str, set[str]] = {}
        self._fetched: dict[str, Path] = {}

    def fetch(self, name: str) -> Path | None:
        with _reading(self._store):
            if not self._exists(PurePosixPath(name)):
                return None
            if name not in self._fetched:
                (folder := Path(self._downloads.name, self._run_id, name).parent).mkdir(parents=True, exist_ok=True)
                self._fetched[name] = Path(self._store.client.download_artifacts(self._run_id, name, str(folder)))
        return self._fetched[name]

    def _exists(self, path: PurePosixPath) -> bool:
        parent = "/".join(path.parts[:-1])
        if parent and not self._exists(path.parent):
            return False
        if parent not in self._listed:
            self._listed[parent] = {
                each.path for each in self._store.client.list_artifacts(self._run_id, parent or None)
            }
        return str(path) in self._listed[parent]


def _all_pages(search: Callable[..., Any]) -> Iterator[Any]:
    yield from (page := search())
    while page.token:
        yield from (page := search(page_token=page.token))


@contextmanager
def _reading(store: MlflowStore) -> Iterator[None]:
    try:
        yield
    except (MlflowException, SQLAlchemyError, OSError) as error:
        raise UsageError(f"Cannot read from {without_credentials(store.uri)}: {hide(str(error), store.uri)}") from None

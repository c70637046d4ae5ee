"""Reads a store's experiments and runs. No name ever goes into a search filter: they are matched here."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path, PurePosixPath
from typing import Any

from mlflow import MlflowException

from recbench.credentials import hide, without_credentials
from recbench.errors import UsageError
from recbench.tracking.database import local_path
from recbench.tracking.location import experiment_prefix, sqlite_file
from recbench.tracking.runs import Artifacts, Folder, Run
from recbench.tracking.store import MlflowStore


class Catalog:
    def __init__(self, uri: str) -> None:
        if (database := sqlite_file(uri)) and not database.exists():
            raise UsageError(
                f"There is no MLflow store at {database}. Go to the folder of your runs, or set MLFLOW_TRACKING_URI."
            )
        self.store = MlflowStore(uri, to_read=True)
        self._downloads = tempfile.TemporaryDirectory(prefix="recbench-")
        self._runs: dict[str, list[Run]] = {}

    @cached_property
    def experiments(self) -> dict[str, str]:
        """Their ids, by name. Those with the prefix go by the rest of theirs, and hide any other of that name."""
        with _reading(self.store):
            ids = {each.name: each.experiment_id for each in _all_pages(self.store.client.search_experiments)}
        prefix = experiment_prefix()
        prefixed_last = sorted(ids, key=lambda name: name.startswith(prefix))
        return {name.removeprefix(prefix): ids[name] for name in prefixed_last}

    def runs(self, experiment: str) -> list[Run]:
        """Oldest first."""
        if experiment not in self._runs:
            with _reading(self.store):
                found = _all_pages(partial(self.store.client.search_runs, [self.experiments[experiment]]))
                runs = [self._convert(run, experiment) for run in found]
            self._runs[experiment] = sorted(runs, key=lambda run: run.start_time)
        return self._runs[experiment]

    def study(self, experiment: str, invocation: str) -> list[Run]:
        """The runs that one `recbench run` made, oldest first."""
        return [run for run in self.runs(experiment) if run.invocation == invocation]

    def run(self, run_id: str) -> Run | None:
        with _reading(self.store):
            if not (found := self.store.run(run_id)):
                return None
            experiment = self.store.client.get_experiment(found.info.experiment_id).name
            return self._convert(found, experiment.removeprefix(experiment_prefix()))

    def _convert(self, run: Any, experiment: str) -> Run:
        info, data = run.info, run.data
        artifacts: Artifacts
        if folder := local_path(info.artifact_uri):
            artifacts = Folder(self.store.move.applied_to(folder) if self.store.move else folder)
        else:
            artifacts = _Remote(self.store, info.run_id, self._downloads)
        name, started = info.run_name or info.run_id, (info.start_time or 0) / 1000
        params, tags = hide([data.params, data.tags], self.store.uri)  # A user's own logger may have stored some.
        return Run(info.run_id, experiment, name, artifacts, info.status, started, params, tags, data.metrics)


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
    except (MlflowException, OSError) as error:
        raise UsageError(f"Cannot read from {without_credentials(store.uri)}: {hide(str(error), store.uri)}") from None

"""Opens the MLflow store and its experiments, or looks at it without opening it."""

import hashlib
import os
import re
import tempfile
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient, MlflowException
from mlflow.entities import Run

from recbench.credentials import hide, without_credentials
from recbench.errors import UsageError, pip_command
from recbench.tracking.database import (
    ARTIFACTS_FOLDER,
    Move,
    Schema,
    as_location,
    bring_up_to_date,
    read_schema,
    readable_without_writing,
    repoint_artifacts,
    require_usable,
)
from recbench.tracking.disk import is_writable, make_store_folder
from recbench.tracking.location import DEFAULT_EXPERIMENT, is_database, is_server, sqlite_file, stored_name

_SECONDS_TO_ANSWER = 8
_DRIVERS = {"psycopg2": "psycopg2-binary", "psycopg": "psycopg[binary]", "MySQLdb": "mysqlclient"}


class MlflowStore:
    def __init__(self, uri: str, to_read: bool = False) -> None:
        """With `to_read`, it also opens a SQLite store that cannot be written to."""
        self.uri = uri
        self._database = database = sqlite_file(uri)
        self.move: Move | None = None
        """Of a read-only store, whose paths cannot be pointed to its present folder."""
        self._folder: Path | None = None
        if to_read and database and self._read_only_part():
            with self._explaining():
                self._scratch = tempfile.TemporaryDirectory(prefix="recbench-")
                readable = readable_without_writing(database, Path(self._scratch.name))
                self.client, self.move = MlflowClient(f"sqlite:///{readable}"), Move.of(readable, database.parent)
            return
        with self._exclusively():
            if is_database(uri):
                bring_up_to_date(uri)
            self.client = MlflowClient(uri)
            self.client.search_experiments(max_results=1)  # Only a query shows that the store is there.
            self._folder = repoint_artifacts(self._database) if self._database else None

    def require_writable(self) -> None:
        if part := self._read_only_part():
            advice = "Get write access, work in another folder, or set MLFLOW_TRACKING_URI."
            raise UsageError(f"Cannot write to the MLflow store {self._database}, as {part} is read-only. {advice}")

    def experiment_id(self, name: str) -> str:
        """Creates the experiment if need be."""
        name = stored_name(self.uri, name)
        with self._exclusively():
            experiment = self.client.get_experiment_by_name(name)
            if experiment and experiment.lifecycle_stage == "active":
                return experiment.experiment_id
            if experiment:
                self._free_name(experiment.experiment_id, name)
            # Beside the database. MLflow would put them under whatever the working directory is.
            artifacts = as_location(self._folder / ARTIFACTS_FOLDER) if self._folder else None
            try:
                return self.client.create_experiment(name, artifacts)
            except MlflowException:
                if created_meanwhile := self.client.get_experiment_by_name(name):
                    return created_meanwhile.experiment_id
                raise

    def run(self, run_id: str) -> Run | None:
        try:
            return self.client.get_run(run_id)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def live_run(self, run_id: str) -> Run | None:
        """None also for one in the bin, which takes no more metrics."""
        run = self.run(run_id)
        return run if run and run.info.lifecycle_stage == "active" else None

    def tag_experiment(self, experiment_id: str, key: str, value: str) -> None:
        """Of two processes that add the same tag at once, MLflow refuses one, which then only has to change it."""
        try:
            self.client.set_experiment_tag(experiment_id, key, value)
        except MlflowException as error:
            if error.error_code != "BAD_REQUEST":
                raise
            self.client.set_experiment_tag(experiment_id, key, value)

    def _free_name(self, experiment_id: str, name: str) -> None:
        """A deleted experiment keeps its name in the bin, and can only be renamed outside it."""
        self.client.restore_experiment(experiment_id)
        self.client.rename_experiment(experiment_id, f"{name} (deleted {experiment_id})")
        self.client.delete_experiment(experiment_id)

    @contextmanager
    def _exclusively(self) -> Iterator[None]:
        """Processes that create one database at the same time leave it unopenable."""
        self.require_writable()
        with self._explaining():
            if self._database:
                make_store_folder(self._database.parent)
            with FileLock(self._lock_file()) if is_database(self.uri) else nullcontext():
                yield

    @contextmanager
    def _explaining(self) -> Iterator[None]:
        try:
            yield
        except UsageError:
            raise
        except Exception as error:  # Each kind of store raises its own.
            shown, cause = without_credentials(self.uri), hide(str(error), self.uri)
            raise UsageError(f"Cannot use the MLflow store {shown}. Check MLFLOW_TRACKING_URI. {cause}") from None

    def _read_only_part(self) -> Path | None:
        parts = [self._database.parent, self._database, self._lock_file()] if self._database else []
        return next((part for part in parts if not is_writable(part)), None)

    def _lock_file(self) -> Path:
        if self._database:
            return Path(f"{self._database}.lock")
        name = hashlib.sha256(without_credentials(self.uri).encode()).hexdigest()[:16]
        return Path(tempfile.gettempdir(), f"recbench-{os.getuid()}-{name}.lock")


def look_at_store(uri: str) -> Schema | None:
    """Raises UsageError if it cannot be used. A server's schema is its own affair, and is None."""
    shown = without_credentials(uri)
    if not (is_database(uri) or is_server(uri) or uri.startswith("databricks")):
        raise UsageError(
            f"{shown} is neither a database nor a server. "
            "Set MLFLOW_TRACKING_URI to sqlite:///PATH or http://HOST:PORT, or unset it."
        )
    stored_name(uri, DEFAULT_EXPERIMENT)
    answer: Future[Schema | None] = Future()
    # A daemon, since a database's driver may wait for minutes.
    threading.Thread(target=_ask, args=(uri, answer), daemon=True).start()
    try:
        schema = answer.result(_SECONDS_TO_ANSWER)
    except Exception as error:  # Each kind of store raises its own.
        cause = _first_cause(error) if answer.done() else f"no answer in {_SECONDS_TO_ANSWER} s"
        raise UsageError(f"Cannot use {shown}: {hide(cause, uri)}. {_advice(uri, error)}") from None
    if schema:
        require_usable(uri, schema)
    return schema


def _ask(uri: str, answer: "Future[Schema | None]") -> None:
    try:
        if is_database(uri):
            answer.set_result(read_schema(uri))
        else:
            os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] = "0"
            MlflowClient(uri).search_experiments(max_results=1)
            answer.set_result(None)
    except Exception as error:
        answer.set_exception(error)


def _first_cause(error: BaseException) -> str:
    while (earlier := error.__cause__ or error.__context__) and not isinstance(earlier, ValueError):
        error = earlier
    return str(error).partition("\n")[0][:300].rstrip(".")


def _advice(uri: str, error: Exception) -> str:
    if isinstance(error, ModuleNotFoundError) and error.name:
        return f"Run: {pip_command('install', _DRIVERS.get(error.name, error.name))}"
    if sqlite_file(uri) and re.search("not a database|malformed", str(error)):
        return "Put a backup in its place, or move it away to start a new store."
    if sqlite_file(uri):
        return "Check that it is a file that you may read, and that no other program keeps it locked."
    if isinstance(error, MlflowException) and error.error_code in ("UNAUTHENTICATED", "PERMISSION_DENIED"):
        return "Set MLFLOW_TRACKING_USERNAME and MLFLOW_TRACKING_PASSWORD, or MLFLOW_TRACKING_TOKEN."
    return "Start the server, or correct MLFLOW_TRACKING_URI."

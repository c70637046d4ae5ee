"""Opens the MLflow store and its experiments."""

import hashlib
import json
import logging
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from filelock import FileLock
from mlflow import MlflowClient, MlflowException

from recbench.errors import UsageError
from recbench.tracking.credentials import hide, hide_in_stream
from recbench.tracking.location import is_database, sqlite_file, without_credentials
from recbench.tracking.relocation import ARTIFACTS_FOLDER, as_location, settle
from recbench.tracking.schema import bring_up_to_date

VIEW_NAME = "recbench"
_RUN_LIST_METRICS = (
    *("step_ms.mean", "gpu_ms.p90", "cpu_ms.p90", "samples_per_s"),
    *("gpu_alloc_gib.max", "gpu_reserved_gib.max", "gpu_used_gib.max"),
    *("malloc_retries.p50", "malloc_retries.p90", "malloc_retries.max"),
    *("plan/hbm_gib", "plan/host_gib", "cache_hit_rate.mean", "lookup_ms.mean"),
    *("rss_gib.max", "tflops", "mfu", "val/auc", "val/hr_at_10", "val/ndcg_at_10"),
)


class Store:
    def __init__(self, uri: str) -> None:
        self.uri = uri
        self._database = sqlite_file(uri)
        logging.getLogger("mlflow.store.db.utils").setLevel(logging.WARNING)
        os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
        os.environ.setdefault("MLFLOW_SUPPRESS_PRINTING_URL_TO_STDOUT", "true")
        hide_in_stream(sys.stderr, uri)  # MLflow's errors and warnings quote the URI.
        with self._exclusively():
            if is_database(uri):
                bring_up_to_date(uri)
            self.client = MlflowClient(uri)
            self.client.search_experiments(max_results=1)  # Only a query shows that the store is there.
            self._folder = settle(self._database) if self._database else None

    def experiment_id(self, name: str) -> str:
        """Creates the experiment if need be."""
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

    def preset_run_list(self, experiment_id: str) -> None:
        """Store the view that our links open, since MLflow's own shows no metrics. The format is its UI's."""
        # Its default width would cut the three `malloc_retries` headers to the same text. The least fits 0.0012345.
        widths = {f"metrics.`{name}`": max(96, 7 * len(name) + 16) for name in _RUN_LIST_METRICS}
        view = {
            "selectedColumns": list(widths),
            "columnOrder": list(widths),
            "columnWidths": widths,
            "orderByKey": "attributes.start_time",
            "orderByAsc": False,
        }
        self.tag_experiment(experiment_id, f"mlflow.sharedViewState.{VIEW_NAME}", json.dumps(view))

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
        try:
            if self._database:
                _make_folder(self._database.parent)
            with FileLock(self._lock_file()) if is_database(self.uri) else nullcontext():
                yield
        except UsageError:
            raise
        except Exception as error:  # Each kind of store raises its own.
            shown, cause = without_credentials(self.uri), hide(str(error), self.uri)
            raise UsageError(f"Cannot use the MLflow store {shown}. Check MLFLOW_TRACKING_URI. {cause}") from None

    def _lock_file(self) -> Path:
        if self._database:
            return Path(f"{self._database}.lock")
        name = hashlib.sha256(without_credentials(self.uri).encode()).hexdigest()[:16]
        return Path(tempfile.gettempdir(), f"recbench-{os.getuid()}-{name}.lock")


def _make_folder(folder: Path) -> None:
    """Our default one hides itself from git, so that it does not dirty the checkout that is being measured."""
    if folder.name == "mlruns" and not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    folder.mkdir(parents=True, exist_ok=True)

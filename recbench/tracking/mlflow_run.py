"""Copies a spool into an MLflow run, in parts while it grows or all at once."""

import json
import re
import shutil
import tempfile
from contextlib import suppress
from itertools import chain, count
from pathlib import Path
from typing import TypeVar

import numpy as np
import pandas as pd
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, RunTag

from recbench.errors import UsageError
from recbench.records import DIVERGED_TAG, ENDS_RUN_TAG, INPUTS_ARTIFACT, WARNING_TAG, RunRecord
from recbench.tracking.disk import explaining_full_disk
from recbench.tracking.runs import STEPS_ARTIFACT, write_steps
from recbench.tracking.spool import Spool
from recbench.tracking.store import MlflowStore
from recbench.tracking.summary import (
    SpooledSteps,
    diverged_at,
    headline,
    logged_metrics,
    series_points,
    to_frame,
    window_start,
    with_index_types,
)
from recbench.tracking.ui import grouping_tags
from recbench.tracking.views import RUN_LIST_TAG, run_list_view

Value = TypeVar("Value")

_SPOOL_TAG = "recbench.spool"
_MAX_KEY_LENGTH = 250
_MAX_VALUE_LENGTH = 6000
_MAX_TEXT_LENGTH = 65535


class RunWriter:
    """Safe to repeat after a failure at any point.

    The run is found again by a tag, and points keep their timestamps, so MLflow stores each once.
    """

    def __init__(self, store: MlflowStore, spool: Spool) -> None:
        self._store, self._client, self._spool = store, store.client, spool
        record = spool.read_record()
        if record.logger_run_id:
            self.run_id = record.logger_run_id
            if not (run := store.live_run(self.run_id)):
                advice = "For a new run with its rows: recbench sync --redirect"
                raise UsageError(f"The store has no run {self.run_id}, or it has been deleted. {advice}")
            self.experiment_id = run.info.experiment_id
        else:
            self.experiment_id = store.experiment_id(record.experiment)
            self.run_id = next(iter(self._own_runs()), None) or self._create_run(record)
        store.tag_experiment(self.experiment_id, RUN_LIST_TAG, run_list_view())
        self._spooled = SpooledSteps(spool, self._rows_of_earlier_fits(record))
        self._next_step = self._spooled.first_step
        self._metrics_sent = 0
        self._metric_keys = _Keys()
        self._warnings: list[str] = []
        self._described = False

    def push(self) -> None:
        """Send the windows of steps that are complete by now, and the headline figures of the steps so far."""
        steps = self._spooled.read_so_far()
        if len(steps) and self._spooled.has_every_rank:
            if not self._described:
                self._describe()
            before = int(window_start(np.array(steps.index[-1] + 1)))
            if before > self._next_step:  # At most once a window, so that these too thin out in a long run.
                self._send_headline(steps)
            self._send_series(steps, before)
            self._mark_divergence(steps)

    def finish(self) -> str:
        """Send the rest of a spool that has been ended, end the run, and remove the spool. Returns the run's id."""
        record, steps = self._spool.read_record(), self._spooled.read_to_end()
        assert record.end_time is not None
        summary = self._spooled.summarize(steps)
        if len(steps):
            last = int(steps.index[-1])
            self._send_series(steps, before=last + 1)
            self._log([_metric(key, value, record.end_time, last) for key, value in summary.items()])
            self._mark_divergence(steps)
        self._warn_of_gaps(record)
        self._describe()
        self._send_rows()
        if not record.logger_run_id:
            for twin in set(self._own_runs()) - {self.run_id}:
                self._client.delete_run(twin)
        ends_itself = record.logger_run_id and ENDS_RUN_TAG not in record.tags
        if not (ends_itself and record.status == "FINISHED"):
            self._client.set_terminated(self.run_id, record.status, round(record.end_time * 1000))
        self._spool.remove()
        return self.run_id

    def _own_runs(self) -> list[str]:
        """There are twins if a request to create it took effect only after it had been given up on."""
        found = self._client.search_runs([self.experiment_id], f"tags.`{_SPOOL_TAG}` = '{self._mark()}'")
        return [run.info.run_id for run in found]

    def _create_run(self, record: RunRecord) -> str:
        started, tags = round(record.start_time * 1000), {_SPOOL_TAG: self._mark()}
        return self._client.create_run(self.experiment_id, started, tags, record.name).info.run_id

    def _mark(self) -> str:
        return re.sub(r"\W", "_", self._spool.path.name)

    def _rows_of_earlier_fits(self, record: RunRecord) -> pd.DataFrame:
        """A user's own run can span several recordings. Each one's steps follow the last's."""
        artifacts = self._client.list_artifacts(self.run_id) if record.logger_run_id else []
        if not any(artifact.path == STEPS_ARTIFACT for artifact in artifacts):
            return to_frame([])
        with tempfile.TemporaryDirectory() as folder:
            rows = pd.read_parquet(self._client.download_artifacts(self.run_id, STEPS_ARTIFACT, folder))
        return with_index_types(rows[rows["end_time"] < record.start_time])

    def _warn_of_gaps(self, record: RunRecord) -> None:
        self._warnings = warnings = [record.tags[WARNING_TAG]] if WARNING_TAG in record.tags else []
        with suppress(OSError, ValueError, LookupError, TypeError):  # A user's module may write any, or none.
            warnings.append(str(json.loads((self._spool.artifacts / "kernels.json").read_bytes())["warning"]))
        if 0 < self._spooled.ranks < record.ranks:
            warnings.append(f"Only {self._spooled.ranks} of {record.ranks} ranks left rows.")
        counts = self._spooled.rows["rank"].value_counts()
        if record.status == "FINISHED" and counts.nunique() > 1 and not self._spooled.damaged_ranks:
            warnings.append(f"Rank {counts.idxmin()} left {counts.min()} of {counts.max()} steps. Only those count.")
        for rank in self._spooled.damaged_ranks:
            kept = Path(shutil.copy(self._spool.steps_file(rank), self._spool.artifacts))
            warnings.append(f"The rows of rank {rank} end where their file, the artifact {kept.name}, is damaged.")

    def _mark_divergence(self, steps: pd.DataFrame) -> None:
        if (step := diverged_at(steps)) is not None:
            self._client.set_tag(self.run_id, DIVERGED_TAG, str(step))

    def _send_rows(self) -> None:
        # Not in the spool, whose disk may be full.
        with explaining_full_disk(STEPS_ARTIFACT), tempfile.TemporaryDirectory(prefix="recbench-") as folder:
            self._client.log_artifact(self.run_id, str(write_steps(self._spooled.rows, Path(folder))))

    def _describe(self) -> None:
        record = self._spool.read_record()
        run = self._client.get_run(self.run_id)
        stored = run.data.params
        wanted = _fit(record.params)
        params = [Param(key, value) for key, value in wanted.items() if key not in stored]
        # A param cannot change, but a later fit into a logger's run may have another value.
        changed = {f"changed.{key}": value for key, value in wanted.items() if stored.get(key, value) != value}
        tags = record.tags | self._spool.tags() | changed
        tags |= grouping_tags(self._store, run.info, tags)
        tags |= {f"recbench.renamed.{key}": name for name, key in self._metric_keys.renamed().items()}
        tags |= {WARNING_TAG: " ".join(self._warnings)} if self._warnings else {}
        self._client.log_batch(self.run_id, params=params, tags=[RunTag(*each) for each in _fit(tags).items()])
        self._client.log_artifacts(self.run_id, str(self._spool.artifacts))
        if (inputs := self._spool.artifacts / f"{INPUTS_ARTIFACT}.json").exists():
            self._client.log_inputs(
                self.run_id, [_input(**each) for each in json.loads(inputs.read_text())["datasets"]]
            )
        self._described = True

    def _send_headline(self, steps: pd.DataFrame) -> None:
        """MLflow shows the value with the highest step, which in the end is the whole run's."""
        figures = headline(steps, self._spooled.ranks, self._spool.read_record().peak_tflops)
        last, end_time = int(steps.index[-1]), steps["end_time"].iloc[-1]
        self._log([_metric(key, value, end_time, last) for key, value in figures.items()])

    def _send_series(self, steps: pd.DataFrame, before: int) -> None:
        points = [_metric(*point) for point in series_points(steps.loc[self._next_step : before - 1])]
        entries = logged_metrics(self._spool)
        for entry in entries[self._metrics_sent :]:
            metrics, step = self._metric_keys.of(entry["metrics"]), self._spooled.first_step + entry["step"]
            points += [_metric(key, value, entry["time"], step) for key, value in metrics.items()]
        self._log(points)
        self._next_step, self._metrics_sent = max(before, self._next_step), len(entries)

    def _log(self, metrics: list[Metric]) -> None:
        self._client.log_batch(self.run_id, metrics=metrics)


def _metric(key: str, value: float, seconds: float, step: int) -> Metric:
    return Metric(_valid_key(key), value, round(seconds * 1000), step)


def _input(name: str, digest: str, context: str, source_type: str, source: dict, profile: dict) -> DatasetInput:
    described = json.dumps(profile)
    fitting = described if len(described) <= _MAX_TEXT_LENGTH else None  # The artifact has it all the same.
    dataset = Dataset(name[-_MAX_KEY_LENGTH:], digest, source_type, json.dumps(source), profile=fitting)
    return DatasetInput(dataset, [InputTag("mlflow.data.context", context)])


def _fit(values: dict[str, str]) -> dict[str, str]:
    return {key: str(value)[:_MAX_VALUE_LENGTH] for key, value in _Keys().of(values).items()}


class _Keys:
    """Gives each name a key of its own. MLflow's rules alone would make one of `HR@10` and `HR_10`."""

    def __init__(self) -> None:
        self._keys: dict[str, str] = {}

    def of(self, values: dict[str, Value]) -> dict[str, Value]:
        """The first name keeps a key and, among names that come together, the one that is already valid."""
        for name in sorted(values.keys() - self._keys.keys(), key=lambda name: (name != _valid_key(name), name)):
            key = _valid_key(name)
            numbered = (f"{key[: _MAX_KEY_LENGTH - 8]}_{number}" for number in count(2))
            self._keys[name] = next(each for each in chain([key], numbered) if each not in self._keys.values())
        return {self._keys[name]: value for name, value in values.items()}

    def renamed(self) -> dict[str, str]:
        """The keys of the names that had to give way."""
        return {name: key for name, key in self._keys.items() if key != _valid_key(name)}


def _valid_key(key: str) -> str:
    """MLflow rejects a whole batch for one bad key. It also refuses keys that read as relative paths."""
    parts = [part if part.strip(".") else "_" for part in re.sub(r"[^\w .:/-]", "_", key).split("/")]
    return re.sub(r"^\.\.", "__", "/".join(parts))[:_MAX_KEY_LENGTH]

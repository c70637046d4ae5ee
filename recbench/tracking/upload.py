"""Copies a spool into an MLflow run, in parts while it grows or all at once."""

import re
import shutil
import tempfile
import time
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
from mlflow.entities import Metric, Param, RunTag

from recbench.records import FORMAT_VERSION, RunRecord
from recbench.tracking.plan import complete_plan
from recbench.tracking.run import STEPS_ARTIFACT
from recbench.tracking.spool import Spool
from recbench.tracking.step_file import StepReader
from recbench.tracking.store import Store
from recbench.tracking.summary import across_ranks, series_points, summarize, to_frame, window_start, with_index_types

_MAX_KEY_LENGTH = 250
_MAX_VALUE_LENGTH = 6000


class Upload:
    """Safe to repeat after a failure: points keep their timestamps, so MLflow stores each once."""

    def __init__(self, store: Store, spool: Spool) -> None:
        self._store, self._client, self._spool = store, store.client, spool
        record = spool.read_record()
        self.run_id = record.logger_run_id or self._own_run(record)
        self._store.preset_run_list(self._client.get_run(self.run_id).info.experiment_id)
        self._readers = [StepReader(spool.steps_file(rank)) for rank in range(record.ranks)]
        self._rows = self._rows_of_earlier_fits(record)
        self._first_step = int(self._rows["step"].max()) + 1 if len(self._rows) else 0
        self._next_step = self._first_step
        self._metrics_sent = 0
        self._described = False

    def push(self) -> None:
        """Send the windows of steps that are complete by now."""
        steps = self._read_steps()
        if len(steps) and self._rows["rank"].nunique() == len(self._readers):
            if not self._described:
                self._describe()
            self._send_series(steps, before=int(window_start(np.array(steps.index[-1] + 1))))

    def finish(self) -> dict[str, float]:
        """Send the rest, end the run and remove the spool. Returns the summary and the last quality metrics."""
        record, steps = self._spool.read_record(), self._read_steps()
        end_time = record.end_time or time.time()
        ranks = self._rows["rank"].nunique()
        summary = summarize(steps, ranks, record.peak_tflops) | complete_plan(self._spool.artifacts, self._rows)
        if len(steps):
            last = int(steps.index[-1])
            self._send_series(steps, before=last + 1)
            self._log([_metric(key, value, end_time, last) for key, value in summary.items()])
        if 0 < ranks < record.ranks:
            self._client.set_tag(self.run_id, "recbench.warning", f"Only {ranks} of {record.ranks} ranks left rows.")

        table = pa.Table.from_pandas(self._rows.sort_values(["step", "rank"]), preserve_index=False)
        table = table.replace_schema_metadata({"recbench.format_version": str(FORMAT_VERSION)})
        pq.write_table(table, self._spool.artifacts / STEPS_ARTIFACT)
        self._describe()
        if not (record.logger_run_id and record.status == "FINISHED"):  # A logger ends its own run.
            self._client.set_terminated(self.run_id, record.status, round(end_time * 1000))

        for entry in self._spool.read_metrics():
            summary |= entry["metrics"]
        shutil.rmtree(self._spool.path)
        return summary

    def _own_run(self, record: RunRecord) -> str:
        remembered = self._spool.path / "mlflow_run_id"
        if not remembered.exists():
            experiment = self._store.experiment_id(record.experiment)
            run = self._client.create_run(experiment, round(record.start_time * 1000), run_name=record.name)
            remembered.write_text(run.info.run_id)
        return remembered.read_text()

    def _rows_of_earlier_fits(self, record: RunRecord) -> pd.DataFrame:
        """A logger's run can span several calls of `fit`. Each one's steps follow the last's."""
        artifacts = self._client.list_artifacts(self.run_id) if record.logger_run_id else []
        if not any(artifact.path == STEPS_ARTIFACT for artifact in artifacts):
            return to_frame([])
        with tempfile.TemporaryDirectory() as folder:
            rows = pd.read_parquet(self._client.download_artifacts(self.run_id, STEPS_ARTIFACT, folder))
        return with_index_types(rows[rows["end_time"] < record.start_time])

    def _read_steps(self) -> pd.DataFrame:
        new = to_frame([row for reader in self._readers for row in reader.read_new()])
        new["step"] += self._first_step
        self._rows = pd.concat([self._rows, new], ignore_index=True)
        return across_ranks(self._rows)

    def _describe(self) -> None:
        record = self._spool.read_record()
        stored = self._client.get_run(self.run_id).data.params
        wanted = dict(_fit(key, value) for key, value in record.params.items())
        params = [Param(key, value) for key, value in wanted.items() if key not in stored]
        # A param cannot change, but a later fit into a logger's run may have another value.
        changed = {f"changed.{key}": value for key, value in wanted.items() if stored.get(key, value) != value}
        tags = [RunTag(*_fit(key, value)) for key, value in (record.tags | changed).items()]
        self._client.log_batch(self.run_id, params=params, tags=tags)
        self._client.log_artifacts(self.run_id, str(self._spool.artifacts))
        self._described = True

    def _send_series(self, steps: pd.DataFrame, before: int) -> None:
        points = [_metric(*point) for point in series_points(steps.loc[self._next_step : before - 1])]
        entries = self._spool.read_metrics()
        for entry in entries[self._metrics_sent :]:
            points += [_metric(key, value, entry["time"], entry["step"]) for key, value in entry["metrics"].items()]
        self._log(points)
        self._next_step, self._metrics_sent = max(before, self._next_step), len(entries)

    def _log(self, metrics: list[Metric]) -> None:
        self._client.log_batch(self.run_id, metrics=metrics)


def _metric(key: str, value: float, seconds: float, step: int) -> Metric:
    return Metric(_valid_key(key), value, round(seconds * 1000), step)


def _fit(key: str, value: Any) -> tuple[str, str]:
    return _valid_key(key), str(value)[:_MAX_VALUE_LENGTH]


def _valid_key(key: str) -> str:
    """MLflow rejects a whole batch for one bad key. It also refuses keys that read as relative paths."""
    parts = [part if part.strip(".") else "_" for part in re.sub(r"[^\w .:/-]", "_", key).split("/")]
    return "/".join(parts)[:_MAX_KEY_LENGTH]

"""A stored run, as analyses read it. Artifacts are fetched when they are first needed."""

import json
import shutil
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Protocol

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from recbench.records import DIVERGED_TAG, FORMAT_VERSION, StudyTag
from recbench.tracking.failures import FAILURE_TAG, is_out_of_memory
from recbench.tracking.spool import PROFILE_FOLDER, Spool, trace_name
from recbench.tracking.summary import SpooledSteps, across_ranks, diverged_at, logged_metrics, timed, with_index_types
from recbench.tracking.traces import Trace, UnreadableTrace

STEPS_ARTIFACT = "steps.parquet"
_NO_STEPS = pd.DataFrame({"step_ms": []})


class Artifacts(Protocol):
    def fetch(self, name: str) -> Path | None:
        """A local file, or None if the run has no such artifact."""


@dataclass(frozen=True)
class Folder:
    path: Path

    def fetch(self, name: str) -> Path | None:
        return self.path / name if (self.path / name).is_file() else None


@dataclass(eq=False)
class Run:
    id: str
    experiment: str
    name: str
    artifacts: Artifacts
    status: str = "FINISHED"
    start_time: float = 0.0
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        return f"{self.name} ({self.id[:8]})"

    @property
    def invocation(self) -> str | None:
        return self.tags.get(StudyTag.INVOCATION)

    @property
    def out_of_memory(self) -> bool:
        return self.status == "FAILED" and is_out_of_memory(self.tags.get(FAILURE_TAG, ""))

    @cached_property
    def diverged_at(self) -> int | None:
        """The step. The rows come first, as older runs lack the tag."""
        if self.rows is not None:
            return diverged_at(self.steps)
        return int(step) if (step := self.tags.get(DIVERGED_TAG, "")).isdecimal() else None

    @property
    def stored_rows(self) -> pd.DataFrame | None:
        return self._rows_or_problem[0]

    @cached_property
    def rows(self) -> pd.DataFrame | None:
        """Those of the steps that every rank finished, by step and then by rank."""
        if (stored := self.stored_rows) is None:
            return None
        rows = _whole_steps(stored[stored["step_ms"] > 0])
        return rows if len(rows) else None

    @property
    def rows_problem(self) -> str | None:
        """Why there are no rows."""
        return self._rows_or_problem[1] or ("recorded no step" if self.rows is None else None)

    @cached_property
    def ranks(self) -> list[int]:
        return [] if self.rows is None else sorted(self.rows["rank"].unique().tolist())

    @cached_property
    def steps(self) -> pd.DataFrame:
        """The ranks combined. Empty if there are no rows."""
        return _NO_STEPS if self.rows is None else across_ranks(self.rows)

    @cached_property
    def timed_steps(self) -> pd.DataFrame:
        return _NO_STEPS if self.rows is None else timed(self.steps)

    def json(self, name: str) -> dict[str, Any]:
        """Empty if the run has no such artifact, or if it is a user's own of that name."""
        path = self.artifacts.fetch(f"{name}.json")
        try:
            content = json.loads(path.read_bytes()) if path else {}
        except ValueError:
            return {}
        return content if isinstance(content, dict) else {}

    @cached_property
    def traces(self) -> tuple[dict[int, Trace], list[str]]:
        """The readable traces by rank, and what is wrong with the others."""
        traces, problems, missing = {}, [], []
        for rank in self.ranks or [0]:
            if not (path := self.artifacts.fetch(trace_name(rank))):
                missing.append(rank)
                continue
            try:
                traces[rank] = Trace.read(path)
            except UnreadableTrace as error:
                problems.append(f"The trace of rank {rank} of {self} cannot be used: {error}.")
        if missing and (traces or problems):
            problems.append(f"{self} has no trace of rank {', '.join(map(str, missing))}.")
        return traces, problems

    @cached_property
    def _rows_or_problem(self) -> tuple[pd.DataFrame | None, str | None]:
        if not (path := self.artifacts.fetch(STEPS_ARTIFACT)):
            return None, f"has no {STEPS_ARTIFACT}"
        try:
            table = pq.ParquetFile(path).read()
            if int((table.schema.metadata or {}).get(b"recbench.format_version", 0)) > FORMAT_VERSION:
                return None, f"has a {STEPS_ARTIFACT} that needs a newer recbench"
            rows = with_index_types(table.to_pandas().select_dtypes(["number", "bool"]))
            if rows.empty or "step_ms" not in rows:
                return None, "recorded no step"
        except (pa.ArrowException, OSError, ValueError, KeyError):
            return None, f"has a damaged {STEPS_ARTIFACT}"
        return rows, None


def write_steps(rows: pd.DataFrame, folder: Path) -> Path:
    if "loss" not in rows or rows["loss"].notna().all():  # There is nothing to tell apart.
        rows = rows.drop(columns="loss_not_finite", errors="ignore")
    table = pa.Table.from_pandas(rows.sort_values(["step", "rank"]), preserve_index=False)
    table = table.replace_schema_metadata({"recbench.format_version": str(FORMAT_VERSION)})
    pq.write_table(table, path := folder / STEPS_ARTIFACT)
    return path


def copy_run(spool: Spool, folder: Path) -> Run:
    """An ended run as the store will have it, but for its id and its traces. Its artifacts are put in `folder`."""
    record, spooled = spool.read_record(), SpooledSteps(spool)
    metrics = spooled.summarize(spooled.read_to_end())
    for entry in logged_metrics(spool):
        metrics |= entry["metrics"]
    with suppress(OSError):  # On a full disk. Whatever reads the copy then says what it lacks.
        shutil.copytree(spool.artifacts, folder, ignore=shutil.ignore_patterns(PROFILE_FOLDER, "*.log"))
        write_steps(spooled.rows, folder)
    name, tags = record.name or spool.path.name, record.tags | spool.tags()
    facts = record.status, record.start_time, record.params, tags, metrics
    return Run(spool.path.name, record.experiment, name, Folder(folder), *facts)


def _whole_steps(rows: pd.DataFrame) -> pd.DataFrame:
    """Sorted. A run that was cut short may have a last step that only some ranks finished."""
    ranks = rows["rank"].nunique()
    if ranks == 1 and (rows["step"].diff().iloc[1:] > 0).all():
        return rows
    rows = rows.drop_duplicates(["step", "rank"]).sort_values(["step", "rank"])
    return rows[rows.groupby("step")["rank"].transform("size") == ranks]

"""What a run stores (step records and the run record), and how any code adds to the current step."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cache
from typing import Any, Literal, Protocol, SupportsFloat

from recbench.columns import EVENT_COLUMNS as EVENT_COLUMNS
from recbench.columns import INDEX_COLUMNS, MEASURED_COLUMNS

FORMAT_VERSION = 1
INPUTS_ARTIFACT = "mlflow_inputs"
"""Lists the data sets that become the run's inputs in MLflow."""

StepRow = dict[str, float]
"""One rank's measurements of one step. What could not be measured is absent."""

Status = Literal["RUNNING", "FINISHED", "FAILED", "KILLED"]

DEFAULT_THRESHOLD = 0.05
"""The least change that counts, as a share of the baseline."""

FIRST_REPEATS = 3
"""What to try when there is only one run a side, and so no measure of the noise."""
DEFAULT_MAX_REPEATS = 20
"""Of `--until-decided`."""
SHORT_COMMIT = 7
"""The digits of a commit in the name of a variant of `--against`."""

WARNING_TAG = "recbench.warning"
"""What `compare` and `explain` have to say of the run."""
DIVERGED_TAG = "recbench.diverged_at_step"
"""The step from which the loss was NaN or infinite."""
ENDS_RUN_TAG = "recbench.ends_run"
"""Marks a run of the user's own that nothing else would end."""


class StudyTag(StrEnum):
    """How `recbench run` marks its runs."""

    INVOCATION = "recbench.invocation"
    REPEAT = "recbench.repeat"
    POSITION = "recbench.position"
    EXTENDS = "recbench.extends"
    SIZE = "recbench.size"
    THRESHOLD = "recbench.threshold"
    AGAINST = "recbench.against"
    """The commit's hash, on the runs that `--against` made of it. Those of the working tree lack the tag."""
    NEW_SINCE = "recbench.new_since"
    """That commit's hash, on the runs of a variant that it lacks."""
    LOOKS = "recbench.looks"
    """The counts of repeats after which `--until-decided` may stop, with commas between."""


def at_commit(variant: str, commit: str) -> str:
    """What a variant is called on the other side of `--against`."""
    return f"{variant}@{commit[:SHORT_COMMIT]}"


@dataclass(frozen=True)
class Skip:
    """A variant that `recbench run` left out. Each of the study's runs lists them in its `skipped.json`."""

    name: str
    reason: str
    """Follows the name in a sentence."""
    extends: str | None
    position: int
    """How many of the variants that ran come before it."""


@dataclass
class RunRecord:
    """All that is known of a run, apart from its steps and artifacts."""

    experiment: str
    name: str | None
    start_time: float
    status: Status = "RUNNING"
    end_time: float | None = None
    ranks: int = 1
    planned_steps: int | None = None
    peak_tflops: float | None = None
    params: dict[str, str] = field(default_factory=dict)
    tags: dict[str, str] = field(default_factory=dict)
    logger_run_id: str | None = None
    """A run of the user's own, such as an MLFlowLogger's, which is written to instead of a new one."""
    format_version: int = FORMAT_VERSION


def dotted_items(nested: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """A config's values under dotted keys, spelt as overrides and params are: without `init_args`."""
    for key, value in nested.items():
        if isinstance(value, Mapping) and value:
            yield from dotted_items(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


class StepSink(Protocol):
    """Receives reports and phases while a run is recorded."""

    def add(self, values: Mapping[str, SupportsFloat]) -> None: ...
    def add_each(self, columns: Sequence[str], values: Any) -> None: ...
    def mark(self) -> Any: ...
    def end_phase(self, column: str, start: Any) -> None: ...
    def restart(self) -> None: ...


_sink: StepSink | None = None


@contextmanager
def recording_to(sink: StepSink | None) -> Iterator[None]:
    global _sink
    previous, _sink = _sink, sink
    try:
        yield
    finally:
        _sink = previous


Span = Callable[[str], AbstractContextManager[Any]]

_span: Span = nullcontext


@contextmanager
def naming_spans(span: Span) -> Iterator[None]:
    global _span
    previous, _span = _span, span
    try:
        yield
    finally:
        _span = previous


def span(name: str) -> AbstractContextManager[Any]:
    """Name a block in the trace. Unlike torch's `record_function`, it costs next to nothing in other steps."""
    return _span(name)


def report(**values: SupportsFloat) -> None:
    """Add numbers or one-element tensors to the current step's record, without waiting for the device.

    Values reported under one name within a step are summed. Outside a recorded run this does nothing.
    """
    for name in values:
        _check_column_name(name)
    if _sink is not None:
        _sink.add(values)


def report_each(names: Sequence[str], values: Any) -> None:
    """Like `report`, for a vector with one name for each element. It leaves the device in one copy."""
    if _sink is not None:
        for name in names:
            _check_column_name(name)
        _sink.add_each(names, values)


def restart_step() -> None:
    """Leave all since the last step's end out of this one, reports too. For a benchmark's checks and preparations."""
    if _sink is not None:
        _sink.restart()


@contextmanager
def phase(column: str) -> Iterator[None]:
    """Add the block's duration, on the clock of `step_ms`, to a column of the current step."""
    sink = _sink
    start = sink.mark() if sink else None
    yield
    if sink:
        sink.end_phase(column, start)


@cache
def _check_column_name(name: str) -> None:
    if name in INDEX_COLUMNS or name in MEASURED_COLUMNS:
        raise ValueError(f"recbench measures {name!r} itself. Report yours under another name.")
    # MLflow would reject every metric sent along with a bad name.
    if len(name) > 200 or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)*", name, re.ASCII):
        raise ValueError(f"Cannot report {name!r}: a name is up to 200 letters, digits and _ . - / signs.")

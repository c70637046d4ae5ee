"""What is judged, and each run's one value of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from recbench import columns
from recbench.columns import INDEX_COLUMNS, split_statistic
from recbench.errors import UsageError, suggest
from recbench.tracking.runs import Run
from recbench.tracking.summary import statistic_of

STEPS_FOR_A_TAIL = 20

_STEPS_TO_DIVERGE = 3


@dataclass(frozen=True)
class Metric:
    name: str
    label: str
    value: Callable[[Run], float | None]
    words: tuple[str, str] = ("worse", "better")
    as_difference: bool = False
    """For what is often zero, and so has no ratio."""
    threshold: float | None = None
    """Instead of the comparison's."""
    more_is_better: bool = False


def main_metric(name: str, runs: list[Run]) -> Metric:
    if check := next((each for each in (_STEADINESS, LOSS) if each.name == name), None):
        return replace(check, words=("slower", "faster"))
    column = split_statistic(name)[0]
    known = {key for run in runs for key in (*run.steps.columns, *run.metrics) if key not in INDEX_COLUMNS}
    if column not in known and name not in known and name != "step_ms":
        choices = [key for key in known if not key.startswith("step/") and split_statistic(key)[0] == key]
        raise UsageError(f"These runs have no metric {name!r}. {suggest(name, choices)}")
    more_is_better = columns.column(column).more_is_better
    return Metric(name, name, partial(value_of, name), ("slower", "faster"), more_is_better=more_is_better)


def value_of(name: str, run: Run) -> float | None:
    """From the step records if it is a column's statistic. Otherwise, and for a run without them, as it was logged."""
    column, statistic = split_statistic(name)
    if run.rows is None or column not in run.steps:
        return run.metrics.get(f"{column}.{statistic}", run.metrics.get(name))
    return statistic_of(run.steps, column, statistic)


def over_repeats(name: str, runs: list[Run]) -> float | None:
    """The largest of the runs' maxima, and the mean of anything else. Runs that have no value are left out."""
    if not (values := [value for run in runs if (value := value_of(name, run)) is not None]):
        return None
    return max(values) if split_statistic(name)[1] == "max" else sum(values) / len(values)


def _tail(run: Run) -> float | None:
    return value_of("step_ms.p99", run) if len(run.timed_steps) >= STEPS_FOR_A_TAIL else None


def _variation(run: Run) -> float | None:
    """It sees stalls that are too rare for the 99th percentile."""
    times = run.timed_steps["step_ms"]
    return float(times.std() / times.mean()) if len(times) >= STEPS_FOR_A_TAIL else None


def _final_loss(run: Run) -> float | None:
    """A skipped batch leaves a gap, which is passed over. A loss that has diverged stays NaN to the end."""
    if "loss" not in run.steps:
        return None
    losses = run.steps["loss"]
    diverged = losses.tail(_STEPS_TO_DIVERGE).isna().all()
    return math.nan if diverged else float(losses.dropna().tail(math.ceil(len(losses) / 10)).mean())


def _check(name: str, **settings: Any) -> Metric:
    return Metric(name, columns.column(split_statistic(name)[0]).label, partial(value_of, name), **settings)


LOSS = Metric("loss.final", "Loss", _final_loss)
_STEADINESS = Metric("step_ms.variation", "Steadiness", _variation, as_difference=True)
CHECKS = (
    Metric("step_ms.p99", "Tail", _tail, ("slower", "faster")),
    _STEADINESS,
    _check("gpu_alloc_gib.max"),
    _check("gpu_reserved_gib.max"),
    _check("rss_gib.max"),
    _check("malloc_retries.mean", as_difference=True, threshold=0),
    LOSS,
)

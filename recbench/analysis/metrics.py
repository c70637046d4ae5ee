"""What is judged, and each run's one value of it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from recbench import columns
from recbench.columns import INDEX_COLUMNS, split_statistic
from recbench.errors import UsageError, suggest
from recbench.tracking.runs import Run
from recbench.tracking.summary import statistic_of

STEPS_FOR_A_TAIL = 20

_OF_SPEED = ("slower", "faster")
_STATISTICS: WeakKeyDictionary[Run, dict[tuple[str, str], float | None]] = WeakKeyDictionary()
"""Each is asked for many times, and again at each look of `--until-decided`."""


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

    @property
    def better(self) -> str:
        return "more" if self.more_is_better else "less"


class UnknownDirection(UsageError):
    """A metric's name does not tell which way is better."""


def main_metric(name: str, runs: list[Run] | None, more_is_better: bool | None = None) -> Metric:
    """`more_is_better` overrides what the name tells, and is needed where it tells nothing.

    One of the `runs` must have the metric. With None, any name is taken.
    """
    if own := {each.name: each for each in (STEP, PER_SAMPLE, TAIL_PER_SAMPLE, _STEADINESS, LOSS)}.get(name):
        return own if more_is_better is None else replace(own, more_is_better=more_is_better)
    column = split_statistic(name)[0]
    known = {key for run in runs or () for key in (*run.steps.columns, *run.metrics) if key not in INDEX_COLUMNS}
    if runs is not None and column not in known and name not in known:
        choices = [key for key in known if not key.startswith("step/") and split_statistic(key)[0] == key]
        raise UsageError(f"These runs have no metric {name!r}. {suggest(name, choices)}")
    if more_is_better is None and (more_is_better := columns.column(column).more_is_better) is None:
        advice = "Add --better more or --better less."
        raise UnknownDirection(f"The name {name!r} does not tell which way is better. {advice}")
    metric = Metric(name, name, partial(value_of, name), more_is_better=more_is_better)
    return replace(metric, words=_OF_SPEED) if columns.is_speed(column) else metric


def value_of(name: str, run: Run) -> float | None:
    """From the step records if it is a column's statistic. Otherwise, and for a run without them, as it was logged."""
    column, statistic = split_statistic(name)
    if run.rows is None or column not in run.steps:
        return run.metrics.get(f"{column}.{statistic}", run.metrics.get(name))
    if (column, statistic) not in (known := _STATISTICS.setdefault(run, {})):
        known[column, statistic] = statistic_of(run.steps, column, statistic)
    return known[column, statistic]


def over_repeats(name: str, runs: list[Run]) -> float | None:
    """The largest of the runs' maxima, and the mean of anything else. Runs that have no value are left out."""
    if not (values := [value for run in runs if (value := value_of(name, run)) is not None]):
        return None
    return max(values) if split_statistic(name)[1] == "max" else sum(values) / len(values)


def _tail(run: Run) -> float | None:
    return value_of("step_ms.p99", run) if len(run.timed_steps) >= STEPS_FOR_A_TAIL else None


def _time_a_sample(run: Run) -> float | None:
    if "samples" not in run.timed_steps:
        return 1000 / rate if (rate := run.metrics.get("samples_per_s")) else None
    counted = run.timed_steps.dropna(subset="samples")
    return float(counted["step_ms"].sum() / samples) if (samples := counted["samples"].sum()) > 0 else None


def _tail_a_sample(run: Run) -> float | None:
    """Over the mean batch. Over its own, an epoch's short last batch would pass for a stall."""
    tail, samples = _tail(run), value_of("samples", run)
    return tail / samples if tail and samples else None


def _variation(run: Run) -> float | None:
    """It sees stalls that are too rare for the 99th percentile."""
    times = run.timed_steps["step_ms"]
    return float(times.std() / times.mean()) if len(times) >= STEPS_FOR_A_TAIL else None


def _final_loss(run: Run) -> float | None:
    if "loss" not in run.steps or (losses := run.steps["loss"].dropna()).empty:
        return None
    return float(losses.tail(math.ceil(len(losses) / 10)).mean())


def _check(name: str, **settings: Any) -> Metric:
    return Metric(name, columns.column(split_statistic(name)[0]).label, partial(value_of, name), **settings)


STEP = Metric("step_ms", "step time", partial(value_of, "step_ms"), _OF_SPEED)
PER_SAMPLE = Metric("ms_per_sample", "time a sample", _time_a_sample, _OF_SPEED)
TAIL = Metric("step_ms.p99", "Tail", _tail, _OF_SPEED)
TAIL_PER_SAMPLE = Metric("ms_per_sample.p99", "Tail", _tail_a_sample, _OF_SPEED)
LOSS = Metric("loss.final", "Loss", _final_loss)
_STEADINESS = Metric("step_ms.variation", "Steadiness", _variation, as_difference=True)
CHECKS = (
    TAIL,
    _STEADINESS,
    _check("gpu_alloc_gib.max"),
    _check("gpu_reserved_gib.max"),
    _check("rss_gib.max"),
    _check("malloc_retries.mean", as_difference=True, threshold=0),
    LOSS,
)

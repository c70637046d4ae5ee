"""What is judged, and each run's one value of it."""

import math
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from recbench.errors import UsageError, suggest
from recbench.records import INDEX_COLUMNS
from recbench.tracking.runs import Run

STEPS_FOR_A_TAIL = 20

_STEPS_TO_DIVERGE = 3
_QUANTILES = {"p50": 0.5, "p90": 0.9, "p99": 0.99, "max": 1.0}
_MORE_IS_BETTER = re.compile(
    r"_per_s$|^tflops$|^mfu$|hidden_share|hit_rate|cache_hits|auc|hr_at|ndcg|^val.*acc|accuracy|recall"
)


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
    column = _split(name)[0]
    known = {key for run in runs for key in (*run.steps.columns, *run.metrics) if key not in INDEX_COLUMNS}
    if column not in known and name not in known and name != "step_ms":
        choices = [key for key in known if not key.startswith("step/") and _split(key)[0] == key]
        raise UsageError(f"These runs have no metric {name!r}. {suggest(name, choices)}")
    more_is_better = bool(_MORE_IS_BETTER.search(column))
    return Metric(name, name, partial(value_of, name), ("slower", "faster"), more_is_better=more_is_better)


def value_of(name: str, run: Run) -> float | None:
    """From the raw rows if it is a column's statistic. Otherwise, and for a run without them, as it was logged."""
    column, statistic = _split(name)
    if run.rows is None or column not in run.steps:
        return run.metrics.get(f"{column}.{statistic}", run.metrics.get(name))
    values = (run.steps if column == "gpu_busy_ms" else run.timed_steps)[column].dropna().astype(float)
    if values.empty:
        return None
    return float(values.mean() if statistic == "mean" else values.quantile(_QUANTILES[statistic]))


def mean_of(name: str, runs: list[Run]) -> float | None:
    """Over the runs that have a value."""
    values = [value for run in runs if (value := value_of(name, run)) is not None]
    return sum(values) / len(values) if values else None


def _split(name: str) -> tuple[str, str]:
    column, _, statistic = name.rpartition(".")
    return (column, statistic) if statistic in ("mean", *_QUANTILES) else (name, "mean")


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


def _peak(column: str, label: str) -> Metric:
    return Metric(f"{column}.max", label, partial(value_of, f"{column}.max"))


LOSS = Metric("loss.final", "Loss", _final_loss)
_STEADINESS = Metric("step_ms.variation", "Steadiness", _variation, as_difference=True)
CHECKS = (
    Metric("step_ms.p99", "Tail", _tail, ("slower", "faster")),
    _STEADINESS,
    _peak("gpu_alloc_gib", "GPU allocated"),
    _peak("gpu_reserved_gib", "GPU reserved"),
    _peak("rss_gib", "Host memory"),
    Metric("malloc_retries.mean", "Retries", partial(value_of, "malloc_retries"), as_difference=True, threshold=0),
    LOSS,
)

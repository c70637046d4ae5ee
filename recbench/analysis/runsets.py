"""The repeats of one thing, and what has to be said about them."""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from recbench.analysis.metrics import STEPS_FOR_A_TAIL, Metric, over_repeats, value_of
from recbench.columns import is_quality
from recbench.records import DEFAULT_THRESHOLD, WARNING_TAG, StudyTag
from recbench.tracking.runs import Run
from recbench.tracking.traces import Trace

_LEAST_STEPS = 10
_LEAST_BIAS = 0.025
_MARGIN = 1.1


@dataclass(frozen=True, eq=False)
class RunSet:
    name: str
    runs: list[Run]
    """Finished or not."""
    remarks: list[str] = field(default_factory=list)
    """On how they were selected."""
    _values: dict[Metric, dict[Run, float]] = field(default_factory=dict, init=False, repr=False)

    @cached_property
    def usable(self) -> list[Run]:
        """Those that finished, did not diverge, and have a step time."""
        return [run for run in self.runs if not _flaw(run)]

    @cached_property
    def unusable(self) -> list[tuple[Run, str]]:
        """The others, each with the reason."""
        return [(run, flaw) for run in self.runs if (flaw := _flaw(run))]

    @cached_property
    def diverged(self) -> list[Run]:
        return [run for run in self.runs if run.diverged_at is not None]

    @property
    def diverged_at(self) -> int | None:
        """The earliest step at which any of them did."""
        return min((run.diverged_at for run in self.runs if run.diverged_at is not None), default=None)

    @property
    def has_only_diverged(self) -> bool:
        return bool(self.diverged) and not self.usable

    @property
    def out_of_memory(self) -> bool:
        """Whether that is why it has no figures."""
        return not self.usable and any(run.out_of_memory for run in self.runs)

    @property
    def usable_or_all(self) -> list[Run]:
        """A run that ran out of memory is never judged, but is worth explaining if there is no other."""
        return self.usable or self.runs

    @property
    def traces(self) -> list[Trace]:
        return [trace for run in self.usable_or_all for trace in run.traces[0].values()]

    def values(self, metric: Metric) -> dict[Run, float]:
        """Of the usable runs that have one."""
        if metric not in self._values:
            self._values[metric] = {run: value for run in self.usable if (value := metric.value(run)) is not None}
        return self._values[metric]

    def mean(self, metric: Metric) -> float | None:
        values = self.values(metric).values()
        return sum(values) / len(values) if values else None

    def figure(self, name: str) -> float | None:
        """A column's statistic or a logged metric. A run too short to be timed may still have its quality."""
        finished = [run for run in self.runs if run.status == "FINISHED"]
        sound = [run for run in finished if run.diverged_at is None]
        value = over_repeats(name, sound if sound or is_quality(name) else finished)
        return value if value is not None and math.isfinite(value) else None

    def tag(self, key: str) -> str | None:
        return self.runs[-1].tags.get(key)

    @property
    def threshold(self) -> float:
        return float(self.tag(StudyTag.THRESHOLD) or DEFAULT_THRESHOLD)

    @cached_property
    def looks(self) -> int:
        """How many chances its study had to stop on a verdict."""
        return max((run.tags.get(StudyTag.LOOKS, "").count(",") + 1 for run in self.runs), default=1)

    @cached_property
    def warnings(self) -> list[str]:
        warnings = [*self.remarks, *(f"{run} is left out: it {flaw}." for run, flaw in self.unusable)]
        for run in self.usable:
            if run.rows is None:
                warnings.append(f"{run} {run.rows_problem}. Only its logged summaries are used: no tail and no causes.")
            if steps := unsettled_steps(run):
                first_settled = run.timed_steps.index[steps]
                setting = "--set perf.warmup_steps" if run.invocation else "warmup_steps"
                warnings.append(f"{run} had not settled when warm-up ended. Try {setting}={first_settled}.")
            if warning := run.tags.get(WARNING_TAG):
                warnings.append(f"{run}: {warning}")
        training = (run for run in self.usable if "sweep" not in run.json("benchmark"))
        if short := [len(run.timed_steps) for run in training if 0 < len(run.timed_steps) < STEPS_FOR_A_TAIL]:
            warnings.append(
                f"{self.name} has only {min(short)} timed step(s) in a run. That gives a mean, but it takes "
                f"{STEPS_FOR_A_TAIL} to judge the tail, steadiness or memory growth."
            )
        return warnings


def unsettled_steps(run: Run) -> int:
    """How many timed steps at the start are slower than any like stretch of the second half, and bias the mean."""
    times = run.timed_steps["step_ms"].to_numpy()
    if len(times) < _LEAST_STEPS:
        return 0
    late = times[len(times) // 2 :]
    level, late_totals = late.mean(), np.r_[0, late.cumsum()]
    # The stretch ends where its excess over the level, less a margin, is largest.
    excess = (times[: len(times) // 2] - _MARGIN * level).cumsum()
    count = int(excess.argmax()) + 1
    slowest_late = (late_totals[count:] - late_totals[:-count]).max() / count
    start = times[:count]
    # A stall some way in is no warm-up: it has to begin slow, and stay so.
    stays_slow = min(start[0], np.median(start)) > _MARGIN * level
    biased = (start.mean() - level) * count > _LEAST_BIAS * times.sum()
    return count if stays_slow and biased and start.mean() > _MARGIN * slowest_late else 0


def _flaw(run: Run) -> str | None:
    if run.out_of_memory:
        return "ran out of memory"
    if run.diverged_at is not None:
        return f"diverged at step {run.diverged_at:,}, where its loss became NaN or infinite"
    if run.status != "FINISHED":
        return {"FAILED": "failed", "KILLED": "was killed"}.get(run.status, "has not finished")
    if value_of("step_ms", run) is not None:
        return None
    return run.rows_problem or f"has {len(run.steps)} step(s), and none but warm-up or traced ones"

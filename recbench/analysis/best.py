"""A sweep's answer: the best variant under limits, and those that cannot be told from it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from recbench.analysis.differences import differences, differing_samples, incomparable
from recbench.analysis.judgement import INCONCLUSIVE, Judgement, judge
from recbench.analysis.metrics import PER_SAMPLE, STEP, Metric, UnknownDirection, main_metric
from recbench.analysis.runsets import RunSet
from recbench.columns import split_statistic
from recbench.errors import UsageError

State = Literal["best", "tied", "behind", "outside", "unranked"]


class TypedLimit(NamedTuple):
    """A `--within`, before there are runs to tell which metrics exist."""

    name: str
    sign: str
    bound: float

    @classmethod
    def parse(cls, typed: str) -> Self:
        found = re.fullmatch(r"\s*([^<>=]*[^<>=\s])\s*([<>]?=)\s*([+-]?(?:\d+\.?\d*|\.\d+)(?:[eE][+-]?\d+)?)\s*", typed)
        if not found or not math.isfinite(float(found[3])):
            example = "such as gpu_alloc_gib.max=40, 'val/auc>=0.8' or 'step_ms<=25'"
            raise UsageError(f"--within takes a metric and a number without a unit, {example}, not {typed!r}.")
        return cls(found[1], found[2], float(found[3]))


@dataclass(frozen=True)
class Goal:
    """What `--best` and `--within` ask for."""

    metric: str | None = None
    """None for the step time, or for the time a sample if the samples a step differ."""
    limits: Sequence[TypedLimit] = ()
    more_is_better: bool | None = None

    def check(self) -> None:
        """Refuses what it takes no runs to refuse."""
        _metric([], self)
        for typed in self.limits:
            _limit([], typed)


@dataclass(frozen=True)
class Limit:
    metric: Metric
    bound: float
    at_most: bool

    def __str__(self) -> str:
        return f"{self.metric.name} at {'most' if self.at_most else 'least'} {self.bound:,.10g}"

    def allows(self, value: float) -> bool:
        return value <= self.bound if self.at_most else value >= self.bound

    def figure(self, run_set: RunSet) -> float | None:
        """As the table of figures has it: a peak is that of any repeat, and all else is their mean."""
        if (mean := _finite_mean(run_set, self.metric)) is None or split_statistic(self.metric.name)[1] != "max":
            return mean
        return max(run_set.values(self.metric).values())


@dataclass(frozen=True)
class Standing:
    run_set: RunSet
    state: State
    """`tied` cannot be told from the best, `outside` breaks a limit, and `unranked` lacks what it takes to say."""
    value: float | None
    figures: list[float | None]
    """One for each limit."""
    reason: str | None = None
    """Why it is outside or unranked."""
    judgement: Judgement | None = None
    """Against the best."""


@dataclass(frozen=True)
class Best:
    metric: Metric
    limits: list[Limit]
    threshold: float
    standings: list[Standing]
    """The best first, then the others within the limits by their values, then the rest."""
    warnings: list[str]

    @property
    def winner(self) -> RunSet | None:
        """None if no variant is within the limits."""
        return next((each.run_set for each in self.standings if each.state == "best"), None)

    @property
    def tied(self) -> list[RunSet]:
        return [each.run_set for each in self.standings if each.state == "tied"]

    @property
    def is_decided(self) -> bool:
        return not any(each.judgement and each.judgement.verdict == INCONCLUSIVE for each in self.standings)


def find_best(run_sets: list[RunSet], goal: Goal, threshold: float | None, past: Sequence[RunSet] = ()) -> Best:
    """Gupta's selection of a subset: a variant is behind only if it is shown to be worse than the leader.

    The truly best one can lose to any of the others by luck, so the intervals are widened for their number. Those of
    the sets that are `past`, as another commit's side is, cannot be chosen.
    """
    metric, limits = _metric(run_sets, goal), [_limit(run_sets, typed) for typed in goal.limits]
    threshold = run_sets[0].threshold if threshold is None else threshold
    sign = -1 if metric.more_is_better else 1
    values = {run_set: _finite_mean(run_set, metric) for run_set in run_sets}
    ranked = sorted(run_sets, key=lambda each: math.inf if (value := values[each]) is None else sign * value)
    obstacles = {run_set: found for run_set in ranked if (found := _obstacle(run_set, metric, limits))}
    obstacles |= dict.fromkeys(past, ("unranked", "not the working tree's"))
    within = [run_set for run_set in ranked if run_set not in obstacles]

    standings = []
    for run_set in (*within, *sorted(obstacles, key=lambda each: obstacles[each][0] != "outside")):
        state: State = "best"
        reason = judgement = None
        if run_set in obstacles:
            state, reason = obstacles[run_set]
        elif run_set is not within[0]:
            judgement = judge(within[0], run_set, metric, threshold, len(within) - 1)
            state = "behind" if judgement.regressed else "tied"
        figures = [limit.figure(run_set) for limit in limits]
        standings.append(Standing(run_set, state, values[run_set], figures, reason, judgement))
    chosen = [each.run_set for each in standings if each.state in ("best", "tied")]
    return Best(metric, limits, threshold, standings, [*_near_limits(chosen, limits), *_unlike(within, metric)])


def _metric(run_sets: list[RunSet], goal: Goal) -> Metric:
    if goal.metric is None:
        usable = [run_set for run_set in run_sets if run_set.usable]
        return PER_SAMPLE if any(differing_samples(usable[0], other) for other in usable[1:]) else STEP
    return _named(goal.metric, run_sets, goal.more_is_better)


def _limit(run_sets: list[RunSet], typed: TypedLimit) -> Limit:
    name, sign, bound = typed
    try:
        metric = _named(name, run_sets, None if sign == "=" else sign == ">=")
    except UnknownDirection:
        choices = f"'{name}<={bound:g}' or '{name}>={bound:g}'"
        raise UsageError(f"The name {name!r} does not tell which way it is limited. Write {choices}.") from None
    return Limit(metric, bound, at_most=not metric.more_is_better)


def _named(name: str, run_sets: list[RunSet], more_is_better: bool | None) -> Metric:
    runs = [run for run_set in run_sets for run in run_set.usable]
    # If all ran out of memory, that is the answer, and not that they lack the metric.
    return main_metric(name, runs or None, more_is_better)


def _finite_mean(run_set: RunSet, metric: Metric) -> float | None:
    mean = run_set.mean(metric)
    return mean if mean is not None and math.isfinite(mean) else None


def _obstacle(run_set: RunSet, metric: Metric, limits: list[Limit]) -> tuple[State, str] | None:
    """One bad repeat is enough, as nobody would choose a config that sometimes does that."""
    if lost := sum(run.out_of_memory for run in run_set.runs):
        return "unranked", "out of memory" + f" in {lost} of {len(run_set.runs)} runs" * bool(run_set.usable)
    if run_set.diverged:
        return "unranked", f"diverged at step {run_set.diverged_at:,}"
    if not run_set.usable:
        return "unranked", "no usable run"
    figures = [(limit, limit.figure(run_set)) for limit in limits]
    if broken := [limit for limit, figure in figures if figure is not None and not limit.allows(figure)]:
        return "outside", ", ".join(f"too {'much' if each.at_most else 'little'} {each.metric.name}" for each in broken)
    wanted = (metric, *(limit.metric for limit in limits))
    if lacking := dict.fromkeys(each.name for each in wanted if _finite_mean(run_set, each) is None):
        return "unranked", f"no {', '.join(lacking)}"
    return None


def _near_limits(chosen: list[RunSet], limits: list[Limit]) -> Iterator[str]:
    for run_set in chosen:
        for limit in limits:
            values = run_set.values(limit.metric).values()
            if beyond := sum(not limit.allows(value) for value in values):
                yield f"{run_set.name} keeps to {limit} over its runs, but {beyond} of the {len(values)} did not."


def _unlike(within: list[RunSet], metric: Metric) -> Iterator[str]:
    """The leader may only have had less to do."""
    if not within:
        return
    leader, *others = within
    reasons = {other: incomparable(leader, other, differences(leader, other)) for other in others}
    if unlike := [other for other in others if reasons[other]]:
        rest = f" Nor may {leader.name} and {', '.join(each.name for each in unlike[1:])}." * bool(unlike[1:])
        yield reasons[unlike[0]][0] + rest
    if split_statistic(metric.name)[0].endswith("_ms") and any(differing_samples(leader, other) for other in others):
        yield (
            f"The variants differ in their samples a step, so the least {metric.name} need not train fastest. "
            "Try --best samples_per_s."
        )

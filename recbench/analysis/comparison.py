"""Sets candidates against their baselines."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from recbench.analysis.differences import Difference, differences, incomparable, mixed_repeats
from recbench.analysis.metrics import CHECKS, LOSS, Metric, main_metric
from recbench.analysis.runsets import RunSet
from recbench.analysis.selection import Pair
from recbench.analysis.statistics import Estimate, estimate
from recbench.errors import UsageError
from recbench.records import Skip, StudyTag
from recbench.tracking.runs import Run

INCONCLUSIVE = "inconclusive"
_FIRST_REPEATS = 3


@dataclass(frozen=True)
class Judgement:
    metric: Metric
    verdict: str
    baseline: float | None = None
    candidate: float | None = None
    """The means of the runs that were compared."""
    estimate: Estimate | None = None
    repeats_needed: int | None = None

    @property
    def regressed(self) -> bool:
        return self.verdict == self.metric.words[0]


@dataclass(frozen=True)
class Comparison:
    baseline: RunSet
    candidate: RunSet
    threshold: float
    main: Judgement
    checks: list[Judgement]
    differences: list[Difference]
    warnings: list[str]
    """About the pair. Each group has its own too."""

    @property
    def regressed(self) -> bool:
        return any(judgement.regressed for judgement in (self.main, *self.checks))

    @property
    def gate_failure(self) -> str | None:
        """Why it fails the gate. A gate that passed a candidate for crashing would be no gate."""
        if self.regressed:
            worse = (each for each in (self.main, *self.checks) if each.regressed)
            return "is " + ", ".join(f"{each.verdict} in {each.metric.name}" for each in worse)
        if self.main.estimate is None:
            return "could not be compared"
        crashed = any(run.status in ("FAILED", "KILLED") for run in self.candidate.runs)
        if crashed and self.main.verdict == INCONCLUSIVE:
            return "has failed runs, and the others give no verdict"
        return None


@dataclass(frozen=True)
class Verdicts:
    title: str
    metric: Metric
    groups: list[RunSet]
    comparisons: list[Comparison]
    skipped: Sequence[Skip] = ()

    @property
    def warnings(self) -> list[str]:
        own = [warning for group in self.groups for warning in warnings_of(group)]
        return list(dict.fromkeys([*(warning for each in self.comparisons for warning in each.warnings), *own]))

    @property
    def gate_failures(self) -> list[str]:
        """Why the gate fails, if it does."""
        compared = {group for each in self.comparisons for group in (each.baseline, each.candidate)}
        alone = [f"{group.name} was compared with nothing" for group in self.groups if group not in compared]
        return [f"{each.candidate.name} {each.gate_failure}" for each in self.comparisons if each.gate_failure] + alone

    def comparison_of(self, group: RunSet) -> Comparison | None:
        return next((each for each in self.comparisons if each.candidate is group), None)


def warnings_of(group: RunSet) -> list[str]:
    return group.warnings + mixed_repeats(group)


def compare_all(
    title: str,
    groups: list[RunSet],
    pairs: list[Pair],
    metric: str = "step_ms",
    threshold: float | None = None,
    more_is_better: bool | None = None,
    skipped: Sequence[Skip] = (),
) -> Verdicts:
    main = main_metric(metric, [run for group in groups for run in group.ranked])
    main = main if more_is_better is None else replace(main, more_is_better=more_is_better)
    judged = max(1, sum(bool(baseline.ranked and candidate.ranked) for baseline, candidate in pairs))
    return Verdicts(title, main, groups, [compare(*pair, main, threshold, judged) for pair in pairs], skipped)


def compare(
    baseline: RunSet, candidate: RunSet, metric: Metric, threshold: float | None, comparisons: int
) -> Comparison:
    if shared := {run.id for run in baseline.runs} & {run.id for run in candidate.runs}:
        raise UsageError(f"The run {min(shared)} is on both sides. Compare it with other runs.")
    threshold = candidate.threshold if threshold is None else threshold
    main = judge(baseline, candidate, metric, threshold, comparisons)
    possible = [check for check in CHECKS if baseline.values(check) and candidate.values(check)]
    # Any of them fails the gate, so they share one chance of a false alarm.
    checks = [judge(baseline, candidate, check, threshold, comparisons * len(possible)) for check in possible]
    found = differences(baseline, candidate)
    warnings = incomparable(baseline, candidate, found) + _doubts(baseline, candidate, main)
    lengths = [max((len(run.steps) for run in group.ranked), default=0) for group in (baseline, candidate)]
    if LOSS in possible and lengths[0] != lengths[1]:
        checks = [check for check in checks if check.metric != LOSS or not check.estimate]  # Unless it diverged.
        warnings.append(
            f"{baseline.name} and {candidate.name} trained for {lengths[0]:,} and {lengths[1]:,} steps, so their final "
            "losses do not compare."
        )
    return Comparison(baseline, candidate, threshold, main, checks, found, warnings)


def judge(baseline: RunSet, candidate: RunSet, metric: Metric, threshold: float, comparisons: int = 1) -> Judgement:
    before, after = (_by_block(group, metric) for group in (baseline, candidate))
    paired = len(blocks := before.keys() & after.keys()) > 1
    samples = [[side[block] for block in blocks] if paired else list(side.values()) for side in (before, after)]
    means = [sum(sample) / len(sample) if sample else None for sample in samples]
    if means[0] is None or means[1] is None:
        return Judgement(metric, INCONCLUSIVE, means[0], means[1])
    if not math.isfinite(means[0] + means[1]):  # As when a loss has diverged, which needs no statistics.
        return Judgement(metric, metric.words[0] if math.isfinite(means[0]) else INCONCLUSIVE, means[0], means[1])

    is_ratio = not metric.as_difference and min(*samples[0], *samples[1]) > 0
    if metric.threshold is not None:
        threshold = metric.threshold
    elif not is_ratio and not metric.as_difference:
        threshold *= abs(means[0])
    change = estimate(samples[0], samples[1], paired, is_ratio, comparisons)
    rise, fall = metric.words[::-1] if metric.more_is_better else metric.words
    verdict = {"above": rise, "below": fall, "within": "same", None: INCONCLUSIVE}[change.side(threshold)]
    needed = _FIRST_REPEATS if change.error is None else change.repeats_to_decide(threshold)
    return Judgement(metric, verdict, means[0], means[1], change, needed if verdict == INCONCLUSIVE else None)


def _by_block(group: RunSet, metric: Metric) -> dict[tuple[str | None, str], float]:
    """Two runs share a block if they ran side by side."""
    values = group.values(metric)
    by_block = {_block(run): value for run, value in values.items()}
    return by_block if len(by_block) == len(values) else {(None, run.id): value for run, value in values.items()}


def _block(run: Run) -> tuple[str | None, str]:
    return run.invocation, run.tags.get(StudyTag.REPEAT, run.id) if run.invocation else run.id


def _doubts(baseline: RunSet, candidate: RunSet, main: Judgement) -> list[str]:
    if main.estimate is None:
        lacking = [
            group.name for group, value in ((baseline, main.baseline), (candidate, main.candidate)) if value is None
        ]
        return [f"{name} has no ranked run with {main.metric.name}, so it cannot be compared." for name in lacking]
    starts = sorted([run.start_time for run in group.ranked] for group in (baseline, candidate))
    if main.estimate.interval and not main.estimate.paired and max(starts[0]) < min(starts[1]):
        return [
            f"{baseline.name} and {candidate.name} ran one after the other, not in turns, so a drift in the machine's "
            "speed could pass for a change."
        ]
    return []

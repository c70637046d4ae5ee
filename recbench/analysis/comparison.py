"""Chooses each candidate's baseline, and judges the one against the other."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from recbench.analysis.differences import Difference, differences, incomparable, mixed_repeats, workload_difference
from recbench.analysis.metrics import CHECKS, LOSS, Metric, main_metric
from recbench.analysis.runsets import RunSet
from recbench.analysis.statistics import Estimate, estimate
from recbench.errors import UsageError
from recbench.records import Skip, StudyTag
from recbench.tracking.runs import Run

INCONCLUSIVE = "inconclusive"
FIRST_REPEATS = 3
"""What to try when there is only one run a side, and so no measure of the noise."""


@dataclass(frozen=True)
class Criteria:
    """What to judge. None leaves it to the experiment's threshold, and to the column's direction."""

    metric: str = "step_ms"
    threshold: float | None = None
    more_is_better: bool | None = None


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
    """About the pair. Each side has its own too."""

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
    run_sets: list[RunSet]
    comparisons: list[Comparison]
    skipped: Sequence[Skip] = ()
    remarks: dict[RunSet, str] = field(default_factory=dict)
    """Why a variant is not set against the one that it extends."""

    @property
    def warnings(self) -> list[str]:
        own = [warning for run_set in self.run_sets for warning in self.warnings_about(run_set)]
        return list(dict.fromkeys([*(warning for each in self.comparisons for warning in each.warnings), *own]))

    @property
    def gate_failures(self) -> list[str]:
        """Why the gate fails, if it does."""
        compared = {run_set for each in self.comparisons for run_set in (each.baseline, each.candidate)}
        alone = [f"{run_set.name} was compared with nothing" for run_set in self.run_sets if run_set not in compared]
        return [f"{each.candidate.name} {each.gate_failure}" for each in self.comparisons if each.gate_failure] + alone

    def warnings_about(self, run_set: RunSet) -> list[str]:
        return ([self.remarks[run_set]] if run_set in self.remarks else []) + warnings_of(run_set)

    def comparison_of(self, run_set: RunSet) -> Comparison | None:
        return next((each for each in self.comparisons if each.candidate is run_set), None)


def warnings_of(run_set: RunSet) -> list[str]:
    return run_set.warnings + mixed_repeats(run_set)


def compare_study(title: str, variants: list[RunSet], criteria: Criteria | None = None) -> Verdicts:
    """Each variant against the nearest that it extends, else the first, among those that have its workload."""
    baselines, remarks = {}, {}
    for position, variant in enumerate(variants):
        extended = _extended(variant, variants)
        # A variant that extends this one cannot also be its baseline.
        earlier = [other for other in variants[:position] if other.tag(StudyTag.EXTENDS) != variant.name]
        # One that failed would match any workload, and leave this one without a verdict.
        choices = [other for other in extended + earlier if other.usable or not variant.usable]
        if baseline := next((other for other in choices if not workload_difference(other, variant)), None):
            baselines[variant] = baseline
        elif extended:
            difference = workload_difference(extended[0], variant) or "that has no usable run"
            remarks[variant] = f"{variant.name} is not set against {extended[0].name}: {difference}."
    verdicts = _compare_all(title, variants, baselines, criteria or Criteria())
    return replace(verdicts, skipped=_skipped_beside(variants), remarks=remarks)


def compare_with_first(run_sets: list[RunSet], criteria: Criteria) -> Verdicts:
    title = " and ".join(dict.fromkeys(run.experiment for run_set in run_sets for run in run_set.runs))
    return _compare_all(title, run_sets, dict.fromkeys(run_sets[1:], run_sets[0]), criteria)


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
    lengths = [max((len(run.steps) for run in run_set.usable), default=0) for run_set in (baseline, candidate)]
    if LOSS in possible and lengths[0] != lengths[1]:
        checks = [check for check in checks if check.metric != LOSS or not check.estimate]  # Unless it diverged.
        warnings.append(
            f"{baseline.name} and {candidate.name} trained for {lengths[0]:,} and {lengths[1]:,} steps, so their final "
            "losses do not compare."
        )
    return Comparison(baseline, candidate, threshold, main, checks, found, warnings)


def judge(baseline: RunSet, candidate: RunSet, metric: Metric, threshold: float, comparisons: int = 1) -> Judgement:
    before, after = (_by_block(run_set, metric) for run_set in (baseline, candidate))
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
    needed = FIRST_REPEATS if change.error is None else change.repeats_to_decide(threshold)
    return Judgement(metric, verdict, means[0], means[1], change, needed if verdict == INCONCLUSIVE else None)


def _compare_all(title: str, run_sets: list[RunSet], baselines: dict[RunSet, RunSet], criteria: Criteria) -> Verdicts:
    metric = main_metric(criteria.metric, [run for run_set in run_sets for run in run_set.usable])
    if criteria.more_is_better is not None:
        metric = replace(metric, more_is_better=criteria.more_is_better)
    judged = max(1, sum(bool(baseline.usable and candidate.usable) for candidate, baseline in baselines.items()))
    comparisons = [compare(baselines[each], each, metric, criteria.threshold, judged) for each in baselines]
    return Verdicts(title, metric, run_sets, comparisons)


def _extended(variant: RunSet, variants: list[RunSet]) -> list[RunSet]:
    """The nearest with figures among the variants that it extends, else the nearest, else none."""
    by_name, lineage = {other.name: other for other in variants}, [variant]
    while (parent := by_name.get(lineage[-1].tag(StudyTag.EXTENDS) or "")) and parent not in lineage:
        if parent.usable:
            return [parent]
        lineage.append(parent)
    return lineage[1:2]


def _skipped_beside(variants: list[RunSet]) -> list[Skip]:
    if not variants or not (run := variants[0].runs[0]).invocation:
        return []
    return [Skip(**fields) for fields in run.json("skipped").get("variants", [])]


def _by_block(run_set: RunSet, metric: Metric) -> dict[tuple[str | None, str], float]:
    """Two runs share a block if they ran side by side."""
    values = run_set.values(metric)
    by_block = {_block(run): value for run, value in values.items()}
    return by_block if len(by_block) == len(values) else {(None, run.id): value for run, value in values.items()}


def _block(run: Run) -> tuple[str | None, str]:
    return run.invocation, run.tags.get(StudyTag.REPEAT, run.id) if run.invocation else run.id


def _doubts(baseline: RunSet, candidate: RunSet, main: Judgement) -> list[str]:
    if main.estimate is None:
        lacking = [
            run_set.name for run_set, value in ((baseline, main.baseline), (candidate, main.candidate)) if value is None
        ]
        return [f"{name} has no usable run with {main.metric.name}, so it cannot be compared." for name in lacking]
    starts = sorted([run.start_time for run in run_set.usable] for run_set in (baseline, candidate))
    if main.estimate.interval and not main.estimate.paired and max(starts[0]) < min(starts[1]):
        return [
            f"{baseline.name} and {candidate.name} ran one after the other, not in turns, so a drift in the machine's "
            "speed could pass for a change."
        ]
    return []

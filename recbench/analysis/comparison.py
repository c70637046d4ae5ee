"""Chooses each candidate's baseline, and judges the one against the other."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal

from recbench.analysis.best import Best, Goal, find_best
from recbench.analysis.causes.machine import machine_differences
from recbench.analysis.differences import (
    Difference,
    counts_only_some_steps,
    differences,
    differing_samples,
    incomparable,
    mixed_repeats,
    workload_difference,
)
from recbench.analysis.judgement import DIVERGED as DIVERGED
from recbench.analysis.judgement import INCONCLUSIVE, Judgement, judge, time_metric
from recbench.analysis.metrics import CHECKS, LOSS, PER_SAMPLE, STEP, TAIL, TAIL_PER_SAMPLE, Metric, main_metric
from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.records import FIRST_REPEATS, Skip, StudyTag, at_commit

Gate = Literal["regression", "strict"]
"""What `--fail-on-regression` and `--strict` ask for."""


@dataclass(frozen=True)
class Criteria:
    """What to judge. None leaves it to `time_metric`, to the experiment's threshold, and to the metric's name."""

    metric: str | None = None
    threshold: float | None = None
    more_is_better: bool | None = None
    goal: Goal | None = None
    gate: Gate | None = None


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
        if self.candidate.diverged:
            return _divergence(self.candidate)
        if self.regressed:
            worse = (each for each in (self.main, *self.checks) if each.regressed)
            return "is " + ", ".join(f"{each.verdict} in {each.metric.name}" for each in worse)
        if self.main.estimate is None:
            return "could not be compared"
        crashed = any(run.status in ("FAILED", "KILLED") for run in self.candidate.runs)
        if crashed and self.main.verdict == INCONCLUSIVE:
            return "has failed runs, and the others give no verdict"
        if self.main.estimate.interval is None:
            return f"cannot be judged with only one run on a side. Give each side {FIRST_REPEATS} runs"
        return None

    @property
    def strict_gate_failure(self) -> str | None:
        """The other checks may stay inconclusive. The tail is so noisy that it would hardly ever be decided."""
        undecided = self.main.verdict == INCONCLUSIVE
        return self.gate_failure or (f"is {INCONCLUSIVE} in {self.main.metric.name}" if undecided else None)

    @property
    def is_open(self) -> bool:
        """Whether more repeats could decide it."""
        return self.main.verdict == INCONCLUSIVE and self.main.estimate is not None


@dataclass(frozen=True)
class Verdicts:
    title: str
    metric: Metric
    run_sets: list[RunSet]
    comparisons: list[Comparison]
    skipped: Sequence[Skip] = ()
    remarks: dict[RunSet, str] = field(default_factory=dict)
    """Why a variant is not set against the one that it extends."""
    best: Best | None = None
    gate: Gate | None = None
    """Each is None unless it was asked for."""

    @property
    def warnings(self) -> list[str]:
        own = [warning for run_set in self.run_sets for warning in self.warnings_about(run_set)]
        own += self.best.warnings if self.best else []
        return list(dict.fromkeys([*(warning for each in self.comparisons for warning in each.warnings), *own]))

    @property
    def gate_failures(self) -> list[str]:
        """Why the gate fails, if it does."""
        compared = {run_set for each in self.comparisons for run_set in (each.baseline, each.candidate)}
        failures = [
            f"{each.candidate.name} {why}"
            for each in self.comparisons
            if (why := each.strict_gate_failure if self.gate == "strict" else each.gate_failure)
        ]
        for run_set in self.run_sets:
            if run_set.diverged and not self.comparison_of(run_set):
                failures.append(f"{run_set.name} {_divergence(run_set)}")
            elif run_set.tag(StudyTag.NEW_SINCE) and run_set not in compared:  # Or no change could add a variant.
                failures += [f"{run_set.name} is new, and has runs that cannot be used"] * bool(run_set.unusable)
            elif run_set not in compared:
                failures.append(f"{run_set.name} was compared with nothing")
        return failures

    @property
    def unsettled(self) -> list[RunSet]:
        """Those that need more repeats: the sides of each open comparison, and all that is paired with them."""
        wanted = {each.candidate for each in self.comparisons if each.is_open}
        if self.best and not self.best.is_decided:
            wanted |= {each.run_set for each in self.best.standings if each.judgement or each.state == "best"}
        pairs = [{each.baseline, each.candidate} for each in self.comparisons]
        while joined := [pair for pair in pairs if len(pair & wanted) == 1]:
            wanted = wanted.union(*joined)
        return [run_set for run_set in self.run_sets if run_set in wanted and run_set.usable]

    @property
    def per_sample(self) -> list[Comparison]:
        """Those that are judged by the time a sample in place of the step time."""
        return [each for each in self.comparisons if each.main.metric is PER_SAMPLE and self.metric is not PER_SAMPLE]

    def warnings_about(self, run_set: RunSet) -> list[str]:
        return ([self.remarks[run_set]] if run_set in self.remarks else []) + warnings_of(run_set)

    def comparison_of(self, run_set: RunSet) -> Comparison | None:
        return next((each for each in self.comparisons if each.candidate is run_set), None)


def warnings_of(run_set: RunSet) -> list[str]:
    return run_set.warnings + mixed_repeats(run_set)


def compare_study(title: str, variants: list[RunSet], criteria: Criteria | None = None) -> Verdicts:
    """Each variant against the nearest that it extends, else the first, among those that have its workload.

    In a study with `--against`, each is set against itself at that commit instead.
    """
    past = [variant for variant in variants if variant.tag(StudyTag.AGAINST)]
    baselines, remarks = _at_the_commit(variants, past) if past else _among_themselves(variants)
    verdicts = _compare_all(title, variants, baselines, criteria or Criteria(), past)
    return replace(verdicts, skipped=_skipped_beside(variants), remarks=remarks)


def _at_the_commit(variants: list[RunSet], past: list[RunSet]) -> tuple[dict[RunSet, RunSet], dict[RunSet, str]]:
    earlier = {each.runs[0].name: each for each in past}
    baselines = {each: earlier[each.name] for each in variants if each.name in earlier}
    remarks = {
        each: f"{each.name} is not judged, as there is no {at_commit(each.name, commit)}."
        for each in variants
        if (commit := each.tag(StudyTag.NEW_SINCE))
    }
    return baselines, remarks


def _among_themselves(variants: list[RunSet]) -> tuple[dict[RunSet, RunSet], dict[RunSet, str]]:
    baselines, remarks = {}, {}
    for position, variant in enumerate(variants):
        extended = _extended(variant, variants)
        # A variant that extends this one cannot also be its baseline.
        earlier = [other for other in variants[:position] if other.tag(StudyTag.EXTENDS) != variant.name]
        earlier.sort(key=lambda other: bool(differing_samples(other, variant)))  # First those of its batch size.
        # One that failed would match any workload, and leave this one without a verdict.
        choices = [other for other in extended + earlier if other.usable or not (variant.usable or other.diverged)]
        if baseline := next((other for other in choices if not workload_difference(other, variant)), None):
            baselines[variant] = baseline
        elif extended:
            difference = workload_difference(extended[0], variant) or "that has no usable run"
            remarks[variant] = f"{variant.name} is not set against {extended[0].name}: {difference}."
    return baselines, remarks


def compare_with_first(run_sets: list[RunSet], criteria: Criteria) -> Verdicts:
    title = " and ".join(dict.fromkeys(run.experiment for run_set in run_sets for run in run_set.runs))
    return _compare_all(title, run_sets, dict.fromkeys(run_sets[1:], run_sets[0]), criteria, [])


def compare(
    baseline: RunSet, candidate: RunSet, metric: Metric | None, threshold: float | None, comparisons: int
) -> Comparison:
    if shared := {run.id for run in baseline.runs} & {run.id for run in candidate.runs}:
        raise UsageError(f"The run {min(shared)} is on both sides. Compare it with other runs.")
    threshold = candidate.threshold if threshold is None else threshold
    main = judge(baseline, candidate, metric or time_metric(baseline, candidate), threshold, comparisons)
    samples = differing_samples(baseline, candidate)
    wanted = [TAIL_PER_SAMPLE if check is TAIL and samples else check for check in CHECKS]
    possible = [check for check in wanted if baseline.values(check) and candidate.values(check)]
    found = differences(baseline, candidate)
    warnings = incomparable(baseline, candidate, found) + machine_differences(baseline, candidate)
    if samples:
        counts = " and ".join(f"{count:,.2f}".rstrip("0").rstrip(".") for count in samples)
        judged = "so the verdict is on" if main.metric is PER_SAMPLE else f"and {main.metric.name} is judged, not"
        warnings.append(
            f"{baseline.name} and {candidate.name} have {counts} samples a step, {judged} the time a sample."
        )
    warnings += [
        f"{run_set.name} has `samples` in only some steps, so its time a sample is not known. Report them in each."
        for run_set in (baseline, candidate)
        if counts_only_some_steps(run_set)
    ]
    warnings += _doubts(baseline, candidate, main)
    lengths = [max((len(run.steps) for run in run_set.usable), default=0) for run_set in (baseline, candidate)]
    if candidate.diverged:
        possible = [LOSS] if baseline.values(LOSS) else []
    elif LOSS in possible and samples:
        possible.remove(LOSS)
    elif LOSS in possible and lengths[0] != lengths[1]:
        possible.remove(LOSS)
        warnings.append(
            f"{baseline.name} and {candidate.name} trained for {lengths[0]:,} and {lengths[1]:,} steps, so their final "
            "losses do not compare."
        )
    # Any of them fails the gate, so they share one chance of a false alarm.
    checks = [judge(baseline, candidate, check, threshold, comparisons * len(possible)) for check in possible]
    return Comparison(baseline, candidate, threshold, main, checks, found, warnings)


def _compare_all(
    title: str, run_sets: list[RunSet], baselines: dict[RunSet, RunSet], criteria: Criteria, past: list[RunSet]
) -> Verdicts:
    runs = [run for run_set in run_sets for run in run_set.usable + run_set.diverged]
    metric = main_metric(criteria.metric or STEP.name, runs, criteria.more_is_better)
    chosen = metric if criteria.metric or criteria.more_is_better else None
    judged = max(1, sum(bool(baseline.usable and candidate.usable) for candidate, baseline in baselines.items()))
    comparisons = [compare(baselines[each], each, chosen, criteria.threshold, judged) for each in baselines]
    best = find_best(run_sets, criteria.goal, criteria.threshold, past) if criteria.goal else None
    return Verdicts(title, metric, run_sets, comparisons, best=best, gate=criteria.gate)


def _divergence(run_set: RunSet) -> str:
    return f"diverged at step {run_set.diverged_at:,}"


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


def _doubts(baseline: RunSet, candidate: RunSet, main: Judgement) -> list[str]:
    if baseline.has_only_diverged:
        return [f"{baseline.name} {_divergence(baseline)}, so it is no baseline for {candidate.name}."]
    if candidate.diverged:
        return []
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

"""Ranks the causes of some runs' step time, or of its difference from a baseline's."""

from dataclasses import dataclass, field, replace
from statistics import fmean

from recbench.analysis.breakdown import Breakdown, break_down, by_phase
from recbench.analysis.causes.cost import NEVER_HEALTHY, Cause, Cost
from recbench.analysis.causes.ranks import has_waits
from recbench.analysis.causes.run_costs import changes, costs_of, untraced_ms
from recbench.analysis.comparison import Comparison, Verdicts, compare, warnings_of
from recbench.analysis.differences import differing_samples
from recbench.analysis.metrics import over_repeats
from recbench.analysis.runsets import RunSet
from recbench.tracking.runs import Run

_NEEDS_TRACE = "needs a trace (--profile, or profile_steps)"
_LEAST_SHARE_MENTIONED = 0.005


@dataclass
class Explanation:
    run_set: RunSet
    threshold: float
    step_ms: float | None
    gpu_busy_ms: float | None
    """In the traced steps."""
    like_traced_ms: float | None = None
    """What an untraced step takes for as much work as those."""
    threshold_ms: float = 0.0
    findings: list[Cost] = field(default_factory=list)
    """Largest first."""
    minor: list[Cost] = field(default_factory=list)
    """Seen, but below the threshold, or no more than healthy runs have."""
    savings: list[Cost] = field(default_factory=list)
    """What costs less than in the baseline, by a negative amount."""
    unchecked: dict[Cause, str] = field(default_factory=dict)
    warnings: list[str] = field(default_factory=list)
    comparison: Comparison | None = None
    difference_ms: float | None = None
    phases: dict[str, float] = field(default_factory=dict)
    """The difference again, by phase."""

    @property
    def breakdown(self) -> Breakdown:
        return break_down(self.run_set)

    @property
    def baseline_breakdown(self) -> Breakdown | None:
        return break_down(self.comparison.baseline) if self.comparison and self.difference_ms is not None else None

    @property
    def unexplained_ms(self) -> float | None:
        explained = sum(cost.ms_per_step for cost in self.findings + self.savings)
        return None if self.difference_ms is None else self.difference_ms - explained


def explain(run_set: RunSet, baseline: RunSet | None = None, threshold: float | None = None) -> Explanation:
    runs = run_set.usable_or_all
    threshold = run_set.threshold if threshold is None else threshold
    result = Explanation(run_set, threshold, over_repeats("step_ms", runs), over_repeats("gpu_busy_ms", runs))
    result.like_traced_ms = _like_traced_ms(runs)
    costs = costs_of(run_set)
    result.warnings = _warnings(run_set)
    reference_ms = result.step_ms
    if baseline:
        result.comparison = compare(baseline, run_set, None, result.threshold, 1)
        result.warnings = [*result.comparison.warnings, *result.warnings, *_warnings(baseline)]
        before = None if baseline.has_only_diverged else over_repeats("step_ms", baseline.usable_or_all)
        if before and result.step_ms:
            reference_ms, result.difference_ms = before, result.step_ms - before
            result.phases = _phase_differences(baseline, run_set)
            costs = changes(baseline, run_set, result.difference_ms)
    result.unchecked = _unchecked(runs, costs, result.difference_ms is not None)

    reference_ms = reference_ms or fmean([trace.steps["ms"].mean() for trace in run_set.traces] or [0])
    result.threshold_ms = result.threshold * reference_ms
    for cost in sorted(costs.values(), key=lambda cost: -abs(cost.ms_per_step)):
        sure = cost if cost.borne_out_ms is None else replace(cost, ms_per_step=cost.borne_out_ms)
        is_borne_out = abs(sure.ms_per_step) >= min(cost.tolerance, 1) * result.threshold_ms
        if cost.evidence and is_borne_out and abs(cost.ms_per_step) >= cost.tolerance * result.threshold_ms:
            (result.savings if cost.ms_per_step < 0 else result.findings).append(cost)
        elif cost.evidence and _worth_a_mention(sure, reference_ms):
            result.minor.append(sure)
    return result


def explain_all(verdicts: Verdicts) -> dict[RunSet, Explanation]:
    """Each candidate against its baseline, and the others alone. Steps of other sizes differ for that reason."""
    pairs = [each for each in verdicts.comparisons if not differing_samples(each.baseline, each.candidate)]
    against = {each.candidate: explain(each.candidate, each.baseline, each.threshold) for each in pairs}
    alone = {run_set: explain(run_set) for run_set in verdicts.run_sets if run_set not in against}
    return {run_set: (alone | against)[run_set] for run_set in verdicts.run_sets}


def _worth_a_mention(cost: Cost, step_ms: float) -> bool:
    """A GPU's queue can hide a whole recompile, and will not once the kernels get faster."""
    return cost.ms_per_step >= (0 if cost.tolerance == NEVER_HEALTHY else _LEAST_SHARE_MENTIONED * step_ms)


def _like_traced_ms(runs: list[Run]) -> float | None:
    traced = [(run, run.steps["gpu_busy_ms"].dropna().index) for run in runs if "gpu_busy_ms" in run.steps]
    values = [ms for run, steps in traced if (ms := untraced_ms(run, steps)) is not None]
    return fmean(values) if values else None


def _phase_differences(baseline: RunSet, run_set: RunSet) -> dict[str, float]:
    before, after = by_phase(baseline), by_phase(run_set)
    return {phase: after[phase] - before[phase] for phase in after} if before.keys() == after.keys() else {}


def _warnings(run_set: RunSet) -> list[str]:
    warnings = warnings_of(run_set) + [problem for run in run_set.usable_or_all for problem in run.traces[1]]
    if not (run_set.usable or run_set.diverged) and any(len(run.timed_steps) for run in run_set.runs):
        warnings.append(f"No run of {run_set.name} finished. The findings are from the steps that were recorded.")
    return warnings


def _unchecked(runs: list[Run], costs: dict[Cause, Cost], against: bool) -> dict[Cause, str]:
    """Each cause that such a run could have, but that was not looked for, with the reason."""
    timed = any(len(run.timed_steps) for run in runs)
    with_rows = [run for run in runs if run.rows is not None]
    on_gpu = any("gpu_ms" in run.steps or run.tags.get("hardware.device") == "cuda" for run in runs)
    several = any(len(run.ranks) > 1 for run in runs)
    traced = any(run.traces[0] for run in runs)
    no_rows = "is not in the step records" if timed else f"needs {'timed steps' if with_rows else 'the step records'}"

    reasons: dict[Cause, str] = {"data_wait": no_rows, "gc": no_rows, "recompile": no_rows}
    reasons["memory_growth"] = "needs more steps" if timed else no_rows
    reasons |= {"stall": reasons["memory_growth"], "busy_machine": no_rows}
    reasons |= {"allocator": no_rows, "throttling": no_rows} if on_gpu else {}
    reasons |= {"straggler": no_rows, "memory_imbalance": reasons["memory_growth"]} if several else {}
    reasons = {cause: reason for cause, reason in reasons.items() if cause not in costs}
    if not traced:
        reasons |= {"host_sync": _NEEDS_TRACE, "exposed_comms": _NEEDS_TRACE}
        if on_gpu:
            reasons.setdefault("allocator", f"outside torch's own {_NEEDS_TRACE}")
        if several and not any(map(has_waits, runs)):
            reasons.setdefault("straggler", f"in backward {_NEEDS_TRACE}")
    elif several and "exposed_comms" not in costs:
        reasons["exposed_comms"] = "needs every rank's trace"
    if "exposed_comms" in costs:
        reasons.pop("exposed_comms", None)
    if "kernel" not in costs:
        reasons["kernel"] = f"{_NEEDS_TRACE} of both runs" if against else "needs --against, and a trace of both runs"
    return reasons

"""The verdict on one metric, between two sets of runs."""

import math
from dataclasses import dataclass, replace

from recbench.analysis.differences import differing_samples
from recbench.analysis.metrics import PER_SAMPLE, STEP, Metric
from recbench.analysis.runsets import RunSet
from recbench.analysis.statistics import Estimate, estimate
from recbench.columns import is_quality
from recbench.records import FIRST_REPEATS, StudyTag
from recbench.tracking.runs import Run

INCONCLUSIVE, DIVERGED = "inconclusive", "diverged"


@dataclass(frozen=True)
class Judgement:
    metric: Metric
    verdict: str
    baseline: float | None = None
    candidate: float | None = None
    """The means of each side's usable runs."""
    estimate: Estimate | None = None
    repeats_needed: int | None = None

    @property
    def regressed(self) -> bool:
        return self.verdict in (self.metric.words[0], DIVERGED)

    @property
    def too_few_runs(self) -> bool:
        return self.verdict == INCONCLUSIVE and self.estimate is not None and self.estimate.is_vague


def time_metric(baseline: RunSet, candidate: RunSet) -> Metric:
    """What is judged unless the user says otherwise. A step of more samples is not slower for taking longer."""
    return PER_SAMPLE if differing_samples(baseline, candidate) else STEP


def judge(baseline: RunSet, candidate: RunSet, metric: Metric, threshold: float, comparisons: int = 1) -> Judgement:
    old, new = baseline.mean(metric), candidate.mean(metric)
    if candidate.diverged:  # Even in one repeat. The others would flatter it.
        return Judgement(metric, metric.words[0] if old is not None and is_quality(metric.name) else DIVERGED, old)
    if old is None or new is None:
        return Judgement(metric, INCONCLUSIVE, old, new)
    if not math.isfinite(old + new):  # Which needs no statistics.
        return Judgement(metric, metric.words[0] if math.isfinite(old) else INCONCLUSIVE, old, new)

    before, after = (_by_block(run_set, metric) for run_set in (baseline, candidate))
    paired = len(blocks := before.keys() & after.keys()) > 1
    samples = [[side[block] for block in blocks] if paired else list(side.values()) for side in (before, after)]
    is_ratio = not metric.as_difference and min(*before.values(), *after.values()) > 0
    if metric.threshold is not None:
        threshold = metric.threshold
    elif not is_ratio and not metric.as_difference:
        threshold *= abs(old)
    change = estimate(samples[0], samples[1], paired, is_ratio, comparisons * max(baseline.looks, candidate.looks))
    change = replace(change, observed=new / old if is_ratio else new - old)
    rise, fall = metric.words[::-1] if metric.more_is_better else metric.words
    verdict = {"above": rise, "below": fall, "within": "same", None: INCONCLUSIVE}[change.side(threshold)]
    needed = FIRST_REPEATS if change.error is None else change.repeats_to_decide(threshold)
    return Judgement(metric, verdict, old, new, change, needed if verdict == INCONCLUSIVE else None)


def _by_block(run_set: RunSet, metric: Metric) -> dict[tuple[str | None, str], float]:
    """Two runs share a block if they ran side by side."""
    values = run_set.values(metric)
    by_block = {_block(run): value for run, value in values.items()}
    return by_block if len(by_block) == len(values) else {(None, run.id): value for run, value in values.items()}


def _block(run: Run) -> tuple[str | None, str]:
    return run.invocation, run.tags.get(StudyTag.REPEAT, run.id) if run.invocation else run.id

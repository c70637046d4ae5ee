"""The cells and sentences that the terminal, Markdown and the report share."""

import math
from collections import Counter
from statistics import stdev
from typing import NamedTuple

from recbench.analysis.breakdown import HOST_BOUND_FROM
from recbench.analysis.causes.cost import Cost
from recbench.analysis.comparison import DIVERGED, INCONCLUSIVE, Judgement, Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.metrics import CHECKS, PER_SAMPLE, STEP, TAIL_PER_SAMPLE, value_of
from recbench.analysis.runsets import RunSet
from recbench.analysis.statistics import CONFIDENCE, MOST_REPEATS
from recbench.columns import formatted, heading
from recbench.tracking.runs import Run

ABSENT = "-"
SPREAD = "step_ms.spread"
PER_SAMPLE_HEADING = "ms a sample"
PER_SAMPLE_NOTE = "Where the samples a step differ, the verdict is on the time a sample."
TOO_FEW_RUNS = "too few runs"
FIGURES = (
    *("step_ms.mean", SPREAD, "lookup_ms.mean", "lookup_forward_ms.mean", "lookup_backward_ms.mean"),
    *("cache_hit_rate.mean", "imbalance_before.mean", "imbalance_after.mean", "gpu_ms.p90", "cpu_ms.p90"),
    *("cpu_wait_ms.mean", "gpu_clock_mhz.mean", "gpu_power_w.mean", "joules_per_sample"),
    *(
        "samples_per_s",
        "tflops",
        "mfu",
        "plan/hbm_gib",
        "gpu_alloc_gib.max",
        "gpu_reserved_gib.max",
        "gpu_used_gib.max",
    ),
    *("malloc_retries.p50", "malloc_retries.p90", "malloc_retries.max", "plan/host_gib", "rss_gib.max"),
    *("val/auc", "val/item_mean_auc", "val/ne", "val/hr_at_10", "val/ndcg_at_10"),
    *("test/auc", "test/hr_at_10", "test/ndcg_at_10"),
)
"""What a table of variants can show, in this order."""
FIGURES_NOTE = (
    "Memory is the worst rank's peak in any repeat. The spread is the standard deviation of the repeats' step times."
)

_UNUSABLE = {"FAILED": "failed", "KILLED": "killed", "FINISHED": "unusable"}
_TONES = {"slower": "bad", "worse": "bad", DIVERGED: "bad", "faster": "good", "better": "good", INCONCLUSIVE: "unsure"}


class Cell(NamedTuple):
    text: str
    tone: str = ""
    """`bad`, `good`, `unsure` or nothing."""
    bar: float | None = None
    """A share of the column's width, which the report draws."""


class Table(NamedTuple):
    headers: list[str]
    rows: list[list[Cell]]
    numeric: frozenset[int] = frozenset()
    """The columns that are set to the right."""

    def only(self, kept: list[int]) -> "Table":
        numeric = frozenset(place for place, at in enumerate(kept) if at in self.numeric)
        return Table([self.headers[at] for at in kept], [[row[at] for at in kept] for row in self.rows], numeric)


def verdict_table(verdicts: Verdicts, explanations: dict[RunSet, Explanation] | None = None) -> Table:
    metrics = [verdicts.metric, *[PER_SAMPLE] * bool(verdicts.per_sample)]
    headings = {STEP.name: heading(STEP.name), PER_SAMPLE.name: PER_SAMPLE_HEADING}
    headers = ["Variant", "Baseline", "Runs", *(headings.get(metric.name, metric.name) for metric in metrics)]
    headers += ["Change", f"{CONFIDENCE:.0%} interval", "Verdict"]
    rows = []
    for run_set in verdicts.run_sets:
        row = [Cell(run_set.name), Cell(ABSENT), Cell(run_count(run_set))]
        row += [Cell(number(run_set.mean(metric))) for metric in metrics]
        if (comparison := verdicts.comparison_of(run_set)) and not comparison.baseline.has_only_diverged:
            row[1], main = Cell(comparison.baseline.name), comparison.main
            row += [Cell(change(main)), Cell(interval(main)), Cell(verdict(main), tone(main))]
        else:
            is_baseline = any(each.baseline is run_set for each in verdicts.comparisons)
            row += [Cell(ABSENT), Cell(ABSENT), Cell("baseline" if is_baseline else "no baseline")]
        if run_set.out_of_memory:
            row[-1] = Cell("out of memory", "bad")
        elif run_set.has_only_diverged or (comparison and run_set.diverged):
            row[-1] = Cell("worse: " * (row[-1].text == "worse") + divergence(run_set), "bad")
        rows.append(row + ([Cell(largest_cause(explanations[run_set]))] if explanations else []))
    return Table(headers + (["Largest cause"] if explanations else []), rows, frozenset(range(2, len(headers) - 1)))


def check_table(verdicts: Verdicts) -> Table:
    judged = [{check.metric.label: check for check in each.checks} for each in verdicts.comparisons]
    labels = [metric.label for metric in CHECKS if any(metric.label in checks for checks in judged)]
    rows = [
        [Cell(comparison.candidate.name), *(_check(checks.get(label)) for label in labels)]
        for comparison, checks in zip(verdicts.comparisons, judged, strict=True)
        if checks
    ]
    return Table(["Variant", *labels], rows, frozenset(range(1, len(labels) + 1)))


def figure_table(run_sets: list[RunSet]) -> Table:
    """Every figure that some variant has."""
    figures = [[figure_heading(metric), *cells] for metric, cells in figure_cells(run_sets).items()]
    headers, *rows = zip(["Variant", *(run_set.name for run_set in run_sets)], *figures, strict=True)
    cells = [list(map(Cell, row)) for row in rows] if figures else []
    return Table(list(headers), cells, frozenset(range(1, len(headers))))


def figure_cells(run_sets: list[RunSet]) -> dict[str, list[str]]:
    """By metric, a cell for each set. A metric that none has is left out."""
    found = {metric: [_figure(metric, run_set) for run_set in run_sets] for metric in FIGURES}
    return {metric: cells for metric, cells in found.items() if set(cells) - {ABSENT}}


def figure_heading(metric: str, short: bool = False) -> str:
    return "Spread ms" if metric == SPREAD else heading(metric, short)


def difference_table(verdicts: Verdicts) -> Table:
    rows = [
        [Cell(each.candidate.name), *map(Cell, difference)]
        for each in verdicts.comparisons
        for difference in each.differences
    ]
    return Table(["Variant", "Kind", "Setting", "In the baseline", "In the variant"], rows)


def method(verdicts: Verdicts) -> str:
    if not verdicts.comparisons:
        return f"Nothing was compared, as {why_uncompared(verdicts)}."
    estimates = [each.main.estimate for each in verdicts.comparisons if each.main.estimate]
    kinds = {"paired" if each.paired else "unpaired" for each in estimates if each.interval}
    thresholds = " or ".join(sorted({f"{100 * each.threshold:g}%" for each in verdicts.comparisons}))
    sentence = f"A verdict needs the whole interval beyond {thresholds}, or within it. Each run is one sample"
    hint = "" if verdicts.metric is STEP else " (see --better)"
    way = f"{verdicts.metric.better.capitalize()} {judged_in(verdicts)} counts as {verdicts.metric.words[1]}{hint}."
    sentence = " ".join([way, *[PER_SAMPLE_NOTE] * bool(verdicts.per_sample), sentence])
    if not estimates:
        return f"{sentence}."
    if not kinds:
        return f"{sentence}, and an interval takes two on each side."
    corrected = correction(len(estimates), "candidates", verdicts.run_sets)
    return f"{sentence} ({' and '.join(sorted(kinds))} t intervals{corrected and ', '}{corrected})."


def correction(count: int, compared: str, run_sets: list[RunSet]) -> str:
    """What the intervals are widened for, if anything."""
    counts = {compared: count, "looks at the results": max(run_set.looks for run_set in run_sets)}
    words = " and ".join(f"{each} {what}" for what, each in counts.items() if each > 1)
    return words and f"corrected for {words}"


def why_uncompared(verdicts: Verdicts) -> str:
    if len(verdicts.run_sets) < 2:
        return "there is no candidate"
    diverged = any(run_set.has_only_diverged for run_set in verdicts.run_sets)
    return f"no two variants {'that did not diverge ' * diverged}have the same workload"


def judged_in(verdicts: Verdicts) -> str:
    if verdicts.per_sample:
        return "time"
    return STEP.label if verdicts.metric.name == STEP.name else verdicts.metric.name


def divergence(run_set: RunSet) -> str:
    return f"{DIVERGED} at step {run_set.diverged_at:,}"


def headline(verdicts: Verdicts, with_verdicts: bool = True) -> str:
    judged = [each for each in verdicts.comparisons if with_verdicts and not each.candidate.diverged]
    counts = Counter(each.main.verdict for each in judged if not each.candidate.out_of_memory)
    parts = [f"{counts[word]} {word}" for word in (*verdicts.metric.words, "same", INCONCLUSIVE) if counts[word]]
    if others := sum(each.regressed and not each.main.regressed for each in judged):
        parts.append(
            f"{others} of the {'rest' if counts[verdicts.metric.words[0]] else 'variants'} worse in another check"
        )
    lacking = {
        DIVERGED: sum(bool(run_set.diverged) for run_set in verdicts.run_sets),
        "out of memory": sum(run_set.out_of_memory for run_set in verdicts.run_sets),
        "skipped": len(verdicts.skipped),
    }
    parts = parts or [f"{len(verdicts.run_sets)} variant{'s' * (len(verdicts.run_sets) > 1)}"]
    return ", ".join([*parts, *(f"{count} {why}" for why, count in lacking.items() if count)])


def accounting(explanation: Explanation) -> str:
    """The sentence above the findings."""
    name, step_ms, comparison = explanation.run_set.name, explanation.step_ms, explanation.comparison
    if step_ms is None:
        return f"{name} has no step time to explain."
    diverged = f"{divergence(explanation.run_set)}, and " if explanation.run_set.has_only_diverged else ""
    sentence = f"{name} {diverged}takes {number(step_ms)} ms a step"
    if comparison is None or (difference := explanation.difference_ms) is None:
        return f"{sentence}."
    sentence += f", {abs(difference):,.2f} {'more' if difference >= 0 else 'less'} than {comparison.baseline.name}"
    unexplained = explanation.unexplained_ms or 0
    accounts = f"The causes account for {difference - unexplained:+z,.2f} ms, and {unexplained:+z,.2f} is unexplained."
    return f"{sentence} ({verdict_on(comparison.main)}). {accounts}"


def asides(explanation: Explanation) -> list[str]:
    """The sentences below the findings."""
    reasons: dict[str, list[str]] = {}
    for cause, reason in explanation.unchecked.items():
        reasons.setdefault(reason, []).append(cause)
    minor = {f"{cost.cause} {cost.ms_per_step:,.2f} ms": cost.ms_per_step for cost in explanation.minor}
    lists = {
        "Cheaper than in the baseline": [f"{cost.cause} {cost.ms_per_step:+,.2f} ms" for cost in explanation.savings],
        "No more than healthy runs have": [words for words, ms in minor.items() if ms >= explanation.threshold_ms],
        "Below the threshold": [words for words, ms in minor.items() if ms < explanation.threshold_ms],
        "The difference by phase": [f"{phase} {ms:+z,.2f} ms" for phase, ms in explanation.phases.items()],
    }
    sentences = [f"{title}: {', '.join(items)}." for title, items in lists.items() if items]
    busy, step_ms = explanation.gpu_busy_ms, explanation.like_traced_ms
    if (
        busy
        and step_ms
        and busy < (1 - HOST_BOUND_FROM) * step_ms
        and not (explanation.findings or explanation.run_set.traces)
    ):
        sentences.append(f"The GPU works for only {number(busy)} ms of a traced step, and waits for the rest.")
    return sentences + [f"Not checked: {', '.join(causes)} ({reason})." for reason, causes in reasons.items()]


def scope(cost: Cost, explanation: Explanation) -> str:
    """The rank, if there are several, and the steps."""
    several = any(len(run.ranks) > 1 for run in explanation.run_set.runs)
    parts = [("all ranks" if cost.rank is None else f"rank {cost.rank}")] if several else []
    if len(steps := cost.steps) > 4:
        parts.append(f"{len(steps):,} steps from {steps[0]:,} to {steps[-1]:,}")
    elif steps:
        parts.append(f"step{'s' * (len(steps) > 1)} {', '.join(map(str, steps))}")
    return ", ".join(parts)


def largest_cause(explanation: Explanation) -> str:
    if not explanation.findings:
        return ABSENT
    cost, *others = explanation.findings
    # A leak ends a long run, however little time it costs.
    leak = "; memory_growth" if any(other.cause == "memory_growth" for other in others) else ""
    if cost.ms_per_step < 0.05:
        return cost.cause + leak
    difference = explanation.difference_ms or 0
    whole = f" of {difference:,.1f}" if cost.ms_per_step < difference / 2 else ""  # Or it would pass for the reason.
    return f"{cost.cause}, {cost.ms_per_step:,.1f}{whole} ms{leak}"


def run_count(run_set: RunSet) -> str:
    states = Counter(_state(run) for run, _ in run_set.unusable)
    others = ", ".join(f"{count} {word}" for word, count in states.items())
    return f"{len(run_set.usable)} (and {others})" if others else str(len(run_set.usable))


def _state(run: Run) -> str:
    """Of one that is not usable."""
    if run.out_of_memory:
        return "out of memory"
    return _UNUSABLE.get(run.status, "unfinished") if run.diverged_at is None else DIVERGED


def number(value: float | None) -> str:
    if value is None:
        return ABSENT
    return f"{value:,.0f}" if abs(value) >= 10_000 else f"{value:,.2f}" if abs(value) >= 1 else f"{value:.3g}"


def change(judgement: Judgement) -> str:
    if judgement.estimate is None:
        return ABSENT if judgement.candidate is None or math.isfinite(judgement.candidate) else str(judgement.candidate)
    per_sample = judgement.metric in (PER_SAMPLE, TAIL_PER_SAMPLE)
    return _signed(judgement, judgement.estimate.change) + " a sample" * per_sample


def interval(judgement: Judgement) -> str:
    if not (judgement.estimate and judgement.estimate.interval):
        return ABSENT
    if judgement.too_few_runs:
        return TOO_FEW_RUNS
    low, high = (_signed(judgement, end) for end in judgement.estimate.interval)
    if judgement.estimate.is_vague:  # It is decided, but only its near end means anything.
        return f"{low} or more" if judgement.estimate.change > 1 else f"{high} or less"
    return f"{low} to {high}"


def verdict_on(judgement: Judgement) -> str:
    """For a sentence that is otherwise about the step time."""
    return judgement.verdict + f" in {PER_SAMPLE.label}" * (judgement.metric is PER_SAMPLE)


def verdict(judgement: Judgement) -> str:
    if judgement.verdict != INCONCLUSIVE or judgement.estimate is None:
        return judgement.verdict
    if judgement.estimate.interval is None:
        return f"{INCONCLUSIVE}: try {judgement.repeats_needed} repeats"
    needed = f"about {judgement.repeats_needed}" if judgement.repeats_needed else f"over {MOST_REPEATS}"
    return f"{INCONCLUSIVE}: needs {needed} repeats"


def tone(judgement: Judgement) -> str:
    return _TONES.get(judgement.verdict, "")


def _figure(metric: str, run_set: RunSet) -> str:
    if metric == SPREAD:
        times = [ms for run in run_set.usable if (ms := value_of("step_ms", run))]
        return formatted("step_ms", stdev(times)) if len(times) > 1 else ABSENT
    value = run_set.figure(metric)
    return ABSENT if value is None else formatted(metric, value)


def _check(judgement: Judgement | None) -> Cell:
    if judgement is None:
        return Cell(ABSENT)
    if judgement.verdict == "same":
        return Cell("same")
    if judgement.candidate is None:
        return Cell(judgement.verdict, tone(judgement))
    return Cell(
        f"{change(judgement)} {'?' if judgement.verdict == INCONCLUSIVE else judgement.verdict}", tone(judgement)
    )


def _signed(judgement: Judgement, value: float) -> str:
    assert judgement.estimate is not None
    if judgement.estimate.is_ratio:
        return f"{value - 1:+z.1%}" if value < 10 else f"{value:,.3g}×"
    return f"{100 * value:+z.1f} pt" if judgement.metric.name == "step_ms.variation" else f"{value:+.3g}"

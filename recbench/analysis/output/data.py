"""JSON and CSV, for programs and spreadsheets."""

import csv
import io
import math
from dataclasses import asdict
from typing import Any

from recbench.analysis.causes.cost import ADVICE, Cost
from recbench.analysis.comparison import Comparison, Judgement, Verdicts, warnings_of
from recbench.analysis.explanation import Explanation
from recbench.analysis.ladder import Rung, ladder_of
from recbench.analysis.metrics import Metric
from recbench.analysis.output.benchmarks import best_splits
from recbench.analysis.output.tables import run_count
from recbench.analysis.runsets import RunSet
from recbench.analysis.sparse_ratio import sparse_ratio_of
from recbench.analysis.sweeps import sweep_of

_FIGURES = ("baseline_value", "candidate_value", "ratio", "difference")
_CSV_COLUMNS = (
    *("baseline", "candidate", "metric", "baseline_runs", "candidate_runs", *_FIGURES),
    *("low", "high", "verdict", "repeats_needed", "warnings"),
)


def verdicts_json(verdicts: Verdicts) -> dict[str, Any]:
    return {
        "comparisons": list(map(_comparison, verdicts.comparisons)),
        "variants": [_group(group, verdicts.metric) for group in verdicts.groups],
        "best_splits": {group.name: best for group in verdicts.groups if (best := best_splits(group))},
        "skipped": [{"name": skip.name, "reason": skip.reason} for skip in verdicts.skipped],
        "ladder": list(map(_rung, ladder_of(verdicts))),
        "sweeps": {group.name: asdict(sweep) for group in verdicts.groups if (sweep := sweep_of(group))},
        "sparse_ratio": (ratio := sparse_ratio_of(verdicts.groups)) and asdict(ratio),
    }


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    result: dict[str, Any] = {
        "run": explanation.group.name,
        "step_ms": explanation.step_ms,
        "gpu_busy_ms": explanation.gpu_busy_ms,
        "findings": list(map(_finding, explanation.findings)),
        "minor": list(map(_finding, explanation.minor)),
        "unchecked": [{"cause": cause, "reason": reason} for cause, reason in explanation.unchecked.items()],
        "warnings": explanation.warnings,
    }
    if comparison := explanation.comparison:
        result |= {
            "against": comparison.baseline.name,
            "verdict": comparison.main.verdict,
            "difference_ms": explanation.difference_ms,
            "unexplained_ms": explanation.unexplained_ms,
            "savings": list(map(_finding, explanation.savings)),
            "phases": explanation.phases,
        }
    return result


def verdicts_csv(verdicts: Verdicts) -> str:
    """A row for each comparison and metric, and one for each variant that is in none or was skipped."""
    rows = []
    for comparison in verdicts.comparisons:
        whole = _comparison(comparison)
        counts = {"baseline_runs": run_count(comparison.baseline), "candidate_runs": run_count(comparison.candidate)}
        for judged in (whole, *(whole | check | {"warnings": []} for check in whole["checks"])):
            rows.append(judged | counts | dict(zip(("low", "high"), judged["interval"], strict=True)))
    for group in verdicts.groups:
        if not any(group in (each.baseline, each.candidate) for each in verdicts.comparisons):
            own = {"candidate": group.name, "metric": verdicts.metric.name, "candidate_runs": run_count(group)}
            rows.append(own | {"candidate_value": group.mean(verdicts.metric), "warnings": warnings_of(group)})
    for skip in verdicts.skipped:
        rows.append({"candidate": skip.name, "verdict": "skipped", "warnings": f"It {skip.reason}."})
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    writer.writerows([_CSV_COLUMNS, *([_csv_cell(row.get(column)) for column in _CSV_COLUMNS] for row in rows)])
    return out.getvalue()


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a formula, and shows what follows an apostrophe as text.
    value = value.replace("\r", "\n")
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\n")) else value


def _comparison(comparison: Comparison) -> dict[str, Any]:
    estimate = comparison.main.estimate
    return {
        "baseline": comparison.baseline.name,
        "candidate": comparison.candidate.name,
        **_judgement(comparison.main),
        "threshold": comparison.threshold,
        "confidence": estimate and estimate.confidence,
        "paired": bool(estimate and estimate.paired),
        "regressed": comparison.regressed,
        "checks": list(map(_judgement, comparison.checks)),
        "differences": [difference._asdict() for difference in comparison.differences],
        "warnings": [*comparison.warnings, *warnings_of(comparison.baseline), *warnings_of(comparison.candidate)],
    }


def _judgement(judgement: Judgement) -> dict[str, Any]:
    estimate = judgement.estimate
    ratio = estimate.change if estimate and estimate.is_ratio else None
    difference = estimate.change if estimate and not estimate.is_ratio else None
    figures = map(_finite, (judgement.baseline, judgement.candidate, ratio, difference))
    return {
        "metric": judgement.metric.name,
        **dict(zip(_FIGURES, figures, strict=True)),
        "interval": list((estimate and estimate.interval) or (None, None)),
        "verdict": judgement.verdict,
        "repeats_needed": judgement.repeats_needed,
    }


def _group(group: RunSet, metric: Metric) -> dict[str, Any]:
    values = group.values(metric)
    runs = [
        {"id": run.id, "status": run.status, "ranked": run in values, "value": _finite(values.get(run))}
        for run in group.runs
    ]
    named = {"name": group.name, "value": _finite(group.mean(metric)), "out_of_memory": group.out_of_memory}
    return named | {"runs": runs, "warnings": warnings_of(group)}


def _rung(rung: Rung) -> dict[str, Any]:
    judged = rung.comparison and {"baseline": rung.comparison.baseline.name, **_judgement(rung.comparison.main)}
    return {"name": rung.name, "state": rung.state, "reason": rung.reason, **(rung.figures or {}), **(judged or {})}


def _finding(cost: Cost) -> dict[str, Any]:
    finding = {name: getattr(cost, name) for name in ("cause", "ms_per_step", "rank", "steps", "where", "evidence")}
    extras = {name: value for name in ("overlap_share", "mib_per_step") if (value := getattr(cost, name)) is not None}
    return finding | extras | {"advice": ADVICE[cost.cause]}


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None

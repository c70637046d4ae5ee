"""Markdown, for a pull request and for MLflow; JSON, for programs; and CSV, for spreadsheets."""

import csv
import html
import io
import math
import re
from dataclasses import asdict
from typing import Any

from recbench.analysis.best import Best, Standing
from recbench.analysis.causes.cost import ADVICE, Cost
from recbench.analysis.comparison import DIVERGED, Comparison, Judgement, Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.output import breakdown, tables
from recbench.analysis.output.sections import all_sections
from recbench.analysis.output.tables import Table, run_count
from recbench.analysis.runsets import RunSet
from recbench.analysis.studies import Rung, best_splits, ladder_of, sparse_ratio_of, sweep_of
from recbench.columns import split_statistic

# An underscore within a word is no emphasis.
_MARKUP = re.compile(r"[\\`*\[\]|~$#]|(?<![^\W_])_|_(?![^\W_])")
_FIGURES = ("baseline_value", "candidate_value", "ratio", "difference")
_CSV_COLUMNS = (
    *("baseline", "candidate", "metric", "baseline_runs", "candidate_runs", *_FIGURES),
    *("low", "high", "verdict", "repeats_needed", "warnings", "better", "too_few_runs", "diverged_at_step"),
)


def verdicts_markdown(verdicts: Verdicts) -> str:
    parts = [f"### {escape(verdicts.title)}: {tables.headline(verdicts)}", escape(tables.method(verdicts))]
    parts.append(markdown_table(tables.verdict_table(verdicts)))
    if verdicts.gate:
        failures = [f"- **The gate fails:** {escape(failure)}." for failure in verdicts.gate_failures]
        parts.insert(1, "\n".join(failures) or "The gate passes.")
    if (checks := tables.check_table(verdicts)).rows:
        parts += ["Other checks, where less is better and ? is inconclusive:", markdown_table(checks)]
    for section in all_sections(verdicts):
        parts += [f"{escape(section.title)}:", markdown_table(section.table), escape(section.note)]
    if verdicts.warnings:
        parts.append("\n".join(f"- **Warning:** {escape(warning)}" for warning in verdicts.warnings))
    if (differences := tables.difference_table(verdicts)).rows:
        parts += ["What differs:", markdown_table(differences)]
    return "\n\n".join(parts)


def escape(text: str) -> str:
    """So that it makes no markup, link, mention or emoji. Entities are what every renderer agrees on."""
    text = re.sub(r"[\x00-\x1f\x7f-\x9f\u2028\u2029]", " ", html.escape(text, quote=False))
    text = _MARKUP.sub(lambda found: f"&#{ord(found[0])};", text)
    return re.sub(r"(@|:(?=\S)|(?i:www)(?=\.))", r"\1&#8288;", text)  # A word joiner, which does not show.


def markdown_table(table: Table) -> str:
    rule = ["---:" if at in table.numeric else "---" for at in range(len(table.headers))]
    rows = [
        [f"**{escape(cell.text)}**" if cell.tone in ("bad", "good") else escape(cell.text) for cell in row]
        for row in table.rows
    ]
    return "\n".join(f"| {' | '.join(row)} |" for row in [list(map(escape, table.headers)), rule, *rows])


def verdicts_json(verdicts: Verdicts) -> dict[str, Any]:
    return {
        "comparisons": [_comparison(each, verdicts) for each in verdicts.comparisons],
        "variants": [_variant(run_set, verdicts) for run_set in verdicts.run_sets],
        "best_splits": {run_set.name: best for run_set in verdicts.run_sets if (best := best_splits(run_set))},
        "skipped": [{"name": skip.name, "reason": skip.reason} for skip in verdicts.skipped],
        "ladder": list(map(_rung, ladder_of(verdicts))),
        "sweeps": {run_set.name: asdict(sweep) for run_set in verdicts.run_sets if (sweep := sweep_of(run_set))},
        "sparse_ratio": (ratio := sparse_ratio_of(verdicts.run_sets)) and asdict(ratio),
        "best": verdicts.best and _best(verdicts.best),
        "gate_failures": verdicts.gate_failures if verdicts.gate else None,
    }


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    result: dict[str, Any] = {
        "run": explanation.run_set.name,
        "step_ms": explanation.step_ms,
        "gpu_busy_ms": explanation.gpu_busy_ms,
        "findings": list(map(_finding, explanation.findings)),
        "minor": list(map(_finding, explanation.minor)),
        "diverged_at_step": explanation.run_set.diverged_at,
        "unchecked": [{"cause": cause, "reason": reason} for cause, reason in explanation.unchecked.items()],
        "warnings": explanation.warnings,
    }
    result |= breakdown.as_json(explanation)
    if comparison := explanation.comparison:
        result |= {
            "against": comparison.baseline.name,
            "verdict": comparison.main.verdict,
            "metric": comparison.main.metric.name,
            "better": comparison.main.metric.better,
            "difference_ms": explanation.difference_ms,
            "unexplained_ms": explanation.unexplained_ms,
            "savings": list(map(_finding, explanation.savings)),
            "phases": explanation.phases,
        }
    return result


def verdicts_csv(verdicts: Verdicts) -> str:
    """A row for each comparison and metric, and one for each variant that is in none or was skipped.

    If the best was asked for, each variant has one more, in which the last column is its standing.
    """
    rows = []
    for comparison in verdicts.comparisons:
        whole = _comparison(comparison, verdicts)
        counts = {"baseline_runs": run_count(comparison.baseline), "candidate_runs": run_count(comparison.candidate)}
        for judged in (whole, *(whole | check | {"warnings": []} for check in whole["checks"])):
            rows.append(judged | counts | dict(zip(("low", "high"), judged["interval"], strict=True)))
    for run_set in verdicts.run_sets:
        if not any(run_set in (each.baseline, each.candidate) for each in verdicts.comparisons):
            own: dict[str, Any] = {"candidate": run_set.name, "metric": verdicts.metric.name}
            own |= {"candidate_runs": run_count(run_set)}
            own |= {"verdict": DIVERGED, "diverged_at_step": run_set.diverged_at} if run_set.diverged else {}
            rows.append(
                own | {"candidate_value": run_set.mean(verdicts.metric), "warnings": verdicts.warnings_about(run_set)}
            )
    for skip in verdicts.skipped:
        rows.append({"candidate": skip.name, "verdict": "skipped", "warnings": f"It {skip.reason}."})
    columns = [*_CSV_COLUMNS]
    if verdicts.best:
        columns.append("standing")
        rows += [_standing_row(each, verdicts.best) for each in verdicts.best.standings]
    writer = csv.writer(out := io.StringIO(), lineterminator="\n")
    writer.writerows([columns, *([_csv_cell(row.get(column)) for column in columns] for row in rows)])
    return out.getvalue()


def _standing_row(standing: Standing, best: Best) -> dict[str, Any]:
    row: dict[str, Any] = {"candidate": standing.run_set.name, "candidate_runs": run_count(standing.run_set)}
    row |= {"metric": best.metric.name, "better": best.metric.better, "candidate_value": standing.value}
    if standing.judgement and best.winner:
        row |= _judgement(standing.judgement) | {"baseline": best.winner.name, "baseline_runs": run_count(best.winner)}
        row["low"], row["high"] = row["interval"]
    return row | {
        "standing": standing.state,
        "warnings": best.warnings if standing.state == "best" else standing.reason,
    }


def _csv_cell(value: Any) -> Any:
    if isinstance(value, list):
        value = " ".join(value)
    if not isinstance(value, str):
        return value
    # A spreadsheet would run a formula, and shows what follows an apostrophe as text.
    value = value.replace("\r", "\n")
    return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) or value.startswith(("\t", "\n")) else value


def _comparison(comparison: Comparison, verdicts: Verdicts) -> dict[str, Any]:
    estimate = comparison.main.estimate
    return {
        "baseline": comparison.baseline.name,
        "candidate": comparison.candidate.name,
        **_judgement(comparison.main),
        "threshold": comparison.threshold,
        "confidence": estimate and estimate.confidence,
        "paired": bool(estimate and estimate.paired),
        "regressed": comparison.regressed,
        "diverged_at_step": comparison.candidate.diverged_at,
        "checks": list(map(_judgement, comparison.checks)),
        "differences": [difference._asdict() for difference in comparison.differences],
        "warnings": [
            *comparison.warnings,
            *verdicts.warnings_about(comparison.baseline),
            *verdicts.warnings_about(comparison.candidate),
        ],
    }


def _judgement(judgement: Judgement) -> dict[str, Any]:
    estimate = judgement.estimate
    ratio = estimate.change if estimate and estimate.is_ratio else None
    difference = estimate.change if estimate and not estimate.is_ratio else None
    figures = map(_finite, (judgement.baseline, judgement.candidate, ratio, difference))
    return {
        "metric": judgement.metric.name,
        **dict(zip(_FIGURES, figures, strict=True)),
        "interval": list((estimate and not judgement.too_few_runs and estimate.interval) or (None, None)),
        "too_few_runs": judgement.too_few_runs,
        "verdict": judgement.verdict,
        "better": judgement.metric.better,
        "repeats_needed": judgement.repeats_needed,
    }


def _variant(run_set: RunSet, verdicts: Verdicts) -> dict[str, Any]:
    metric = verdicts.metric
    values = run_set.values(metric)
    runs = [
        {"id": run.id, "status": run.status, "ranked": run in values, "value": _finite(values.get(run))}
        | {"diverged_at_step": run.diverged_at}
        for run in run_set.runs
    ]
    named = {"name": run_set.name, "value": _finite(run_set.mean(metric)), "out_of_memory": run_set.out_of_memory}
    return named | {"diverged_at_step": run_set.diverged_at, "runs": runs, "warnings": verdicts.warnings_about(run_set)}


def _best(best: Best) -> dict[str, Any]:
    names = [limit.metric.name for limit in best.limits]
    standings = [
        {"name": each.run_set.name, "standing": each.state, "reason": each.reason, "value": each.value}
        | {"figures": dict(zip(names, each.figures, strict=True))}
        | {"against_best": each.judgement and _judgement(each.judgement)}
        for each in best.standings
    ]
    return {
        "name": best.winner and best.winner.name,
        "tied": [run_set.name for run_set in best.tied],
        "metric": best.metric.name,
        "better": best.metric.better,
        "threshold": best.threshold,
        "limits": [
            {"metric": limit.metric.name, "at_most" if limit.at_most else "at_least": limit.bound}
            for limit in best.limits
        ],
        "standings": standings,
        "warnings": best.warnings,
    }


def _rung(rung: Rung) -> dict[str, Any]:
    judged = rung.comparison and {"baseline": rung.comparison.baseline.name, **_judgement(rung.comparison.main)}
    figures = {split_statistic(metric)[0]: value for metric, value in (rung.figures or {}).items()}
    return {"name": rung.name, "state": rung.state, "reason": rung.reason, **figures, **(judged or {})}


def _finding(cost: Cost) -> dict[str, Any]:
    finding = {name: getattr(cost, name) for name in ("cause", "ms_per_step", "rank", "steps", "where", "evidence")}
    extras = {name: value for name in ("overlap_share", "mib_per_step") if (value := getattr(cost, name)) is not None}
    return finding | extras | {"advice": ADVICE[cost.cause]}


def _finite(value: float | None) -> float | None:
    """JSON has no NaN."""
    return value if value is not None and math.isfinite(value) else None

"""The report: one self-contained HTML page with no script, which fits MLflow's pane and a phone."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from recbench.analysis.breakdown import by_phase
from recbench.analysis.causes.cost import ADVICE
from recbench.analysis.comparison import Comparison, Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.output import breakdown, sections, tables
from recbench.analysis.output.charts import Charts
from recbench.analysis.output.description import describe
from recbench.analysis.output.tables import Table
from recbench.analysis.runsets import RunSet
from recbench.analysis.tradeoff import tradeoff_of
from recbench.records import StudyTag
from recbench.tracking import ui
from recbench.tracking.store import MlflowStore

_WIDEST_RATIO = 4
_PANE_WIDTH, _WRAPPED_TEXT, _GAUGE = 78, 16, 5
"""In letters."""


class Whisker(NamedTuple):
    """Places on the table's shared axis, in percent of its width."""

    low: float
    change: float
    high: float
    band_low: float
    unchanged: float
    band_high: float


def render(verdicts: Verdicts, explanations: dict[RunSet, Explanation]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {"letters": _letters, "parts": _parts}
    charts, tradeoff = Charts(verdicts), tradeoff_of(verdicts)
    phases = {run_set: parts for run_set in verdicts.run_sets if run_set.usable and (parts := by_phase(run_set))}
    about_traces = [problem for run_set in verdicts.run_sets for run in run_set.usable for problem in run.traces[1]]
    return templates.get_template("report.html.jinja").render(
        verdicts=verdicts,
        explanations=explanations,
        tables=tables,
        breakdown=breakdown,
        advice=ADVICE,
        sections=sections.all_sections(verdicts),
        heat_maps=sections.heat_maps(verdicts.run_sets),
        facts=_facts(verdicts),
        warnings=verdicts.warnings + about_traces,
        whiskers=_whiskers(verdicts.comparisons),
        tradeoff=tradeoff,
        panels=charts.panels(),
        pictures=charts.pictures(tradeoff),
        colours=charts.colours,
        phases=phases,
        longest=max((sum(parts.values()) for parts in phases.values()), default=1),
    )


def publish(store: MlflowStore, verdicts: Verdicts, explanations: dict[RunSet, Explanation]) -> None:
    """Puts the report among the runs' artifacts, and the verdicts in the experiment's description."""
    ended = [run for run_set in verdicts.run_sets for run in run_set.runs if run.status != "RUNNING"]
    if ended:
        ui.publish(store, ended, render(verdicts, explanations), describe(verdicts, explanations))


def _facts(verdicts: Verdicts) -> list[str]:
    runs = [run for run_set in verdicts.run_sets for run in run_set.runs]

    def values(tag: str) -> str:
        return " and ".join(dict.fromkeys(run.tags[tag] for run in runs if tag in run.tags))

    facts = [
        values("hardware.gpu") or values("hardware.cpu"),
        values(StudyTag.SIZE) and f"{values(StudyTag.SIZE)} size",
        values("versions.torch") and f"torch {values('versions.torch')}",
        f"{len(runs)} run{'s' * (len(runs) > 1)}",
        datetime.fromtimestamp(max(run.start_time for run in runs), UTC).strftime("%Y-%m-%d"),
    ]
    return list(filter(None, facts))


def _whiskers(comparisons: list[Comparison]) -> dict[RunSet, Whisker]:
    ratios = {}
    for each in comparisons:
        if (
            (estimate := each.main.estimate)
            and estimate.is_ratio
            and not (estimate.interval and each.main.too_few_runs)
        ):
            low, high = estimate.interval or (estimate.change, estimate.change)
            values = low, estimate.change, high, 1 - each.threshold, 1, 1 + each.threshold
            ratios[each.candidate] = [math.log(min(max(value, 1 / _WIDEST_RATIO), _WIDEST_RATIO)) for value in values]
    ends = [value for values in ratios.values() for value in values]
    least, most = min(ends, default=0) - 0.03, max(ends, default=0) + 0.03
    return {
        run_set: Whisker(*(round(100 * (value - least) / (most - least), 2) for value in values))
        for run_set, values in ratios.items()
    }


def _letters(table: Table) -> int:
    """About how narrow it can be set. With less room, the page shows its rows as cards."""

    def least(text: str) -> int:
        return min(max(map(len, text.split()), default=0), 2 * _WRAPPED_TEXT)

    def of_cell(cell: tables.Cell, numeric: bool) -> int:
        wrapped = least(cell.text) if numeric else max(least(cell.text), min(len(cell.text), _WRAPPED_TEXT))
        return wrapped + _GAUGE * (cell.bar is not None)

    columns = [
        max([0.9 * least(header), *(of_cell(row[at], at in table.numeric) for row in table.rows)])
        for at, header in enumerate(table.headers)
    ]
    return math.ceil(sum(0.9 * letters + 1.5 for letters in columns))


def _parts(table: Table) -> list[Table]:
    """As few as fit MLflow's pane, of about equal width. Each starts with the first column."""
    others = range(1, len(table.headers))
    for count in others:
        size = math.ceil(len(others) / count)
        parts = [table.only([0, *others[at : at + size]]) for at in range(0, len(others), size)]
        if all(_letters(part) <= _PANE_WIDTH for part in parts):
            return parts
    return [table]

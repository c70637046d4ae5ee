"""One self-contained HTML page, with no script."""

import math
from datetime import UTC, datetime
from pathlib import Path
from typing import NamedTuple

from jinja2 import Environment, FileSystemLoader, StrictUndefined

from recbench.analysis.causes.cost import ADVICE
from recbench.analysis.comparison import Comparison, Verdicts
from recbench.analysis.explanation import Explanation, breakdown, explain
from recbench.analysis.output import studies, sweeps, tables
from recbench.analysis.output.charts import Charts
from recbench.analysis.runsets import RunSet
from recbench.records import StudyTag

_WIDEST_RATIO = 4


class Whisker(NamedTuple):
    """Places on the table's shared axis, in percent of its width."""

    low: float
    change: float
    high: float
    band_low: float
    unchanged: float
    band_high: float


def explain_all(verdicts: Verdicts) -> dict[RunSet, Explanation]:
    """Each candidate against its baseline, and the others alone."""
    alone = {group: explain(group) for group in verdicts.groups if not verdicts.comparison_of(group)}
    against = {each.candidate: explain(each.candidate, each.baseline, each.threshold) for each in verdicts.comparisons}
    return {group: (alone | against)[group] for group in verdicts.groups}


def render(verdicts: Verdicts, explanations: dict[RunSet, Explanation]) -> str:
    templates = Environment(
        loader=FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    charts = Charts(verdicts.groups, {each.candidate: each.baseline for each in verdicts.comparisons})
    phases = {group: parts for group in verdicts.groups if group.ranked and (parts := breakdown(group))}
    about_traces = [problem for group in verdicts.groups for run in group.ranked for problem in run.traces[1]]
    return templates.get_template("report.html.jinja").render(
        verdicts=verdicts,
        explanations=explanations,
        tables=tables,
        advice=ADVICE,
        sections=studies.sections(verdicts),
        heat_maps=sweeps.heat_maps(verdicts.groups),
        facts=_facts(verdicts),
        warnings=verdicts.warnings + about_traces,
        whiskers=_whiskers(verdicts.comparisons),
        charts=charts.draw(),
        colours=charts.colours,
        phases=phases,
        longest=max((sum(parts.values()) for parts in phases.values()), default=1),
    )


def _facts(verdicts: Verdicts) -> list[str]:
    runs = [run for group in verdicts.groups for run in group.runs]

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
        if (estimate := each.main.estimate) and estimate.is_ratio:
            low, high = estimate.interval or (estimate.change, estimate.change)
            values = low, estimate.change, high, 1 - each.threshold, 1, 1 + each.threshold
            ratios[each.candidate] = [math.log(min(max(value, 1 / _WIDEST_RATIO), _WIDEST_RATIO)) for value in values]
    ends = [value for values in ratios.values() for value in values]
    least, most = min(ends, default=0) - 0.03, max(ends, default=0) + 0.03
    return {
        group: Whisker(*(round(100 * (value - least) / (most - least), 2) for value in values))
        for group, values in ratios.items()
    }

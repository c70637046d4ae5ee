"""The verdicts as an experiment's description in MLflow, which shows only the first line until it is opened."""

from recbench.analysis.comparison import Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.output import tables
from recbench.analysis.output.formats import escape, markdown_table
from recbench.analysis.output.sections import best_sections
from recbench.analysis.output.tables import Cell, Table
from recbench.analysis.runsets import RunSet
from recbench.tracking.ui import Description
from recbench.tracking.views import minute

_MOST_NAMED, _LONGEST_NAME = 4, 60
_LEAK = "memory_growth"


def describe(verdicts: Verdicts, explanations: dict[RunSet, Explanation]) -> Description:
    leaking = [each for each, found in explanations.items() if any(cost.cause == _LEAK for cost in found.findings)]
    summary = [minute(min(run.start_time for run_set in verdicts.run_sets for run in run_set.runs))]
    if leaking:  # It ends a long run, whatever the verdict on its time.
        summary.append(f"**memory leak in {_first_few(list(map(_name, leaking)))}**")
    if verdicts.best:
        summary.append(f"**best: {_name(verdicts.best.winner) if verdicts.best.winner else 'none'}**")
    summary.append(f"**{tables.headline(verdicts)}**")

    parts = [_first_few(_changes(verdicts)), _spaced(_verdict_table(verdicts, explanations, leaking))]
    if (checks := tables.check_table(verdicts)).rows:
        parts += ["Other checks, where less is better and ? is inconclusive:", _spaced(checks)]
    for section in best_sections(verdicts):
        parts += [f"{escape(section.title)}:", _spaced(section.table)]
    return Description(" · ".join(summary), "\n\n".join(filter(None, [*parts, escape(tables.method(verdicts))])))


def _changes(verdicts: Verdicts) -> list[str]:
    """Of the variants that are known to differ from their baselines, the worse ones first."""
    changes = []
    for each in sorted(verdicts.comparisons, key=lambda each: (not each.main.regressed, not each.regressed)):
        if each.main.estimate and tables.tone(each.main) in ("bad", "good"):
            changes.append(f"{_name(each.candidate)} {escape(tables.change(each.main))} {each.main.verdict}")
        elif worse := [check.metric.label for check in each.checks if check.regressed]:
            changes.append(f"{_name(each.candidate)} worse in {' and '.join(worse)}")
    return changes


def _verdict_table(verdicts: Verdicts, explanations: dict[RunSet, Explanation], leaking: list[RunSet]) -> Table:
    """With a column for the harm that a verdict does not see, in the place of one that would say nothing."""
    table, harms = tables.verdict_table(verdicts, explanations), []
    for run_set in verdicts.run_sets:
        checks = comparison.checks if (comparison := verdicts.comparison_of(run_set)) else []
        harm = "memory leak" if run_set in leaking else "worse" * any(check.regressed for check in checks)
        harms.append(Cell(harm, "bad") if harm else Cell(tables.ABSENT))
    rows = [[*row, harm] for row, harm in zip(table.rows, harms, strict=True)]
    table = Table([*table.headers, "Other checks"], rows, table.numeric)
    idle = {
        "Baseline": len({each.baseline for each in verdicts.comparisons}) < 2,
        "Other checks": not any(harm.tone for harm in harms),
    }
    return table.only([at for at, header in enumerate(table.headers) if not idle.get(header)])


def _first_few(items: list[str]) -> str:
    rest = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + f", and {rest} more" * (rest > 0)


def _name(run_set: RunSet) -> str:
    return escape(run_set.name[:_LONGEST_NAME]) + "…" * (len(run_set.name) > _LONGEST_NAME)


def _spaced(table: Table) -> str:
    """MLflow leaves no room between cells, and trims plain spaces."""
    header, rule, *rows = markdown_table(table).split("\n")
    header, *rows = (line.replace(" | ", "&emsp; | ") for line in (header, *rows))
    return "\n".join([header, rule, *rows])

"""Shows figures and verdicts in the terminal: the end of `recbench run`, and `recbench compare`."""

import shlex
from argparse import Namespace
from collections.abc import Iterator

from recbench.analysis.best import Goal, TypedLimit
from recbench.analysis.comparison import Criteria, Gate, Verdicts, compare_study
from recbench.analysis.explanation import explain_all
from recbench.analysis.output import tables
from recbench.analysis.output.overview import overview
from recbench.analysis.output.sections import Section, all_sections, benchmark_sections, best_sections
from recbench.analysis.output.tables import Table
from recbench.analysis.selection import by_variant
from recbench.cli.terminal import log, print_table, results, table_width, text
from recbench.errors import require_threshold
from recbench.tracking.runs import Run
from recbench.tracking.store import MlflowStore

_OVERVIEW_WIDTH = 100
_STYLES = {"bad": "bold red", "good": "bold green", "unsure": "dim", "": ""}


def criteria_of(args: Namespace, metric: str | None = None) -> Criteria:
    """`--better` is about `metric`, or else about `--best`."""
    require_threshold("--threshold", args.threshold)
    more = args.better and args.better == "more"
    of_best = more if args.best and metric in (None, args.best) else None
    asked = args.best is not None or args.within
    goal = Goal(args.best, list(map(TypedLimit.parse, args.within)), of_best) if asked else None
    gate: Gate | None = "strict" if args.strict else "regression" if args.fail_on_regression else None
    return Criteria(metric, args.threshold, more if metric or not args.best else None, goal, gate)


def passes_gate(verdicts: Verdicts) -> bool:
    """Says why not. Without a gate, everything passes."""
    failures = verdicts.gate_failures if verdicts.gate else []
    for failure in failures:
        log.print(text(f"The gate fails: {failure}."))
    return not failures


def conclude(experiment: str, runs: list[Run], store: MlflowStore | None, verdicts: Verdicts | None = None) -> None:
    """Prints a study's results and, if there is a store, publishes its report."""
    verdicts = verdicts or compare_study(experiment, by_variant(runs))
    explanations = explain_all(verdicts)
    warn(verdicts.warnings)

    console = results()
    width = min(console.width, _OVERVIEW_WIDTH)
    title, table, notes = overview(verdicts, explanations, fits=lambda table: _width(table) <= width)
    if store:
        notes.append(f"All figures and checks: `recbench compare {shlex.quote(experiment)}`, or the report in MLflow.")
    try:
        console.print()
        _print_sections(benchmark_sections(verdicts.run_sets))
        console.print(text(title, "bold"), width=width)
        _print(None, table)
        for note in notes:
            console.print(text(note), width=width)
        if verdicts.best:
            console.print()
            _print_sections(best_sections(verdicts))
    finally:  # Even if the output's reader has left.
        if store:
            from recbench.analysis.output import report  # Matplotlib is slow to import.

            report.publish(store, verdicts, explanations)


def print_comparison(verdicts: Verdicts) -> None:
    _print_sections(all_sections(verdicts))
    _print(f"{verdicts.title}: {tables.headline(verdicts)}", tables.verdict_table(verdicts))
    results().print(text(tables.method(verdicts), "dim"), end="\n\n")
    _print("Other checks (less is better, ? is inconclusive)", tables.check_table(verdicts))
    for at, part in enumerate(_split_to_fit(tables.figure_table(verdicts.run_sets), results().width)):
        _print(None if at else "Figures", part)
    _print("What differs", tables.difference_table(verdicts))


def warn(warnings: list[str]) -> None:
    for warning in dict.fromkeys(warnings):
        log.print(text(f"Warning: {warning}"))


def _print_sections(sections: list[Section]) -> None:
    for section in sections:
        _print(section.title, section.table)
        results().print(text(section.note), end="\n\n")


def _print(title: str | None, table: Table) -> None:
    if table.rows:
        rows = [[text(cell.text, _STYLES[cell.tone]) for cell in row] for row in table.rows]
        print_table(title, table.headers, rows, table.numeric)


def _width(table: Table) -> int:
    return table_width(zip(table.headers, *([cell.text for cell in row] for row in table.rows), strict=True))


def _split_to_fit(table: Table, width: int) -> Iterator[Table]:
    """Every part starts with the first column."""
    kept = [0]
    for at in range(1, len(table.headers)):
        if kept[1:] and _width(table.only([*kept, at])) > width:
            yield table.only(kept)
            kept = [0]
        kept.append(at)
    yield table.only(kept)

"""Shows verdicts in the terminal, and puts them in MLflow."""

from rich.console import Console

from recbench.analysis.comparison import Verdicts
from recbench.analysis.explanation import Explanation
from recbench.analysis.groups import Group
from recbench.analysis.output import markdown, studies, tables
from recbench.cli.terminal import log, plain_table, results, text
from recbench.tracking.publish import publish
from recbench.tracking.store import Store

_STYLES = {"bad": "bold red", "good": "bold green", "unsure": "dim", "": ""}


def print_verdicts(verdicts: Verdicts, explanations: dict[Group, Explanation] | None = None) -> None:
    console = results()
    print_section(
        console, f"{verdicts.title}: {tables.headline(verdicts)}", tables.verdict_table(verdicts, explanations)
    )
    console.print(text(tables.method(verdicts), "dim"), "")
    print_section(console, "Other checks (? is inconclusive)", tables.check_table(verdicts))


def print_sections(verdicts: Verdicts) -> None:
    console = results()
    for section in studies.sections(verdicts):
        print_section(console, section.title, section.table)
        console.print(text(section.note), "")


def print_section(console: Console, title: str, table: tables.Table) -> None:
    if not table.rows:
        return
    shown = plain_table()
    for at, header in enumerate(table.headers):
        shown.add_column(text(header), justify="right" if at in table.numeric else "left", overflow="fold")
    for row in table.rows:
        shown.add_row(*(text(cell.text, _STYLES[cell.tone]) for cell in row))
    console.print(text(title, "bold"))
    console.print(shown, "")


def warn(warnings: list[str]) -> None:
    for warning in dict.fromkeys(warnings):
        log.print(text(f"Warning: {warning}"))


def log_to_mlflow(store: Store, verdicts: Verdicts, explanations: dict[Group, Explanation], page: str) -> None:
    """A run that is still going is left alone."""
    runs = [run.id for group in verdicts.groups for run in group.runs if run.status != "RUNNING"]
    if runs:
        publish(store, runs, page, markdown.summary(verdicts, explanations))

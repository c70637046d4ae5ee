"""Shows a study's figures and verdicts in the terminal, and puts them in MLflow."""

from typing import NamedTuple

from rich.cells import cell_len
from rich.console import Console

from recbench.analysis.comparison import Verdicts, compare_all
from recbench.analysis.explanation import Explanation
from recbench.analysis.output import markdown, studies, tables
from recbench.analysis.repeats import combine
from recbench.analysis.runsets import RunSet
from recbench.analysis.selection import pair_with_baselines, skipped_beside
from recbench.analysis.sparse_ratio import sparse_ratio_of
from recbench.cli.terminal import log, plain_table, results, text
from recbench.records import StudyTag
from recbench.tracking.runs import Run
from recbench.tracking.store import MlflowStore
from recbench.tracking.ui import publish

_ABSENT = "-"
_GAP = 2
_STYLES = {"bad": "bold red", "good": "bold green", "unsure": "dim", "": ""}


class _Column(NamedTuple):
    header: str
    metrics: tuple[str, ...]
    format: str
    optional: bool = False
    """Shown only if some variant has it."""


_COLUMNS = (
    _Column("Step\nms", ("step_ms.mean",), ",.2f"),
    _Column("Spread\nms", ("step_ms.spread",), ",.2f", optional=True),
    _Column("Lookup\nms", ("lookup_ms.mean",), ",.2f", optional=True),
    _Column("forward\nms", ("lookup_forward_ms.mean",), ",.2f", optional=True),
    _Column("backward\nms", ("lookup_backward_ms.mean",), ",.2f", optional=True),
    _Column("Cache\nhits", ("cache_hit_rate.mean",), ".1%", optional=True),
    _Column("Imbalance\nbefore", ("imbalance_before.mean",), ".3f", optional=True),
    _Column("after", ("imbalance_after.mean",), ".3f", optional=True),
    _Column("GPU P90\nms", ("gpu_ms.p90",), ",.2f"),
    _Column("CPU P90\nms", ("cpu_ms.p90",), ",.2f"),
    _Column("Samples\na second", ("samples_per_s",), ",.0f"),
    _Column("TFLOPS", ("tflops",), ".3g", optional=True),
    _Column("MFU", ("mfu",), ".1%", optional=True),
    _Column("GPU tables\nGiB, est.", ("plan/hbm_gib",), ".2f", optional=True),
    _Column("GPU alloc\nGiB", ("gpu_alloc_gib.max",), ".2f"),
    _Column("reserved\nGiB", ("gpu_reserved_gib.max",), ".2f"),
    _Column("used\nGiB", ("gpu_used_gib.max",), ".2f"),
    _Column("Retries\nP50/90/100", ("malloc_retries.p50", "malloc_retries.p90", "malloc_retries.max"), ".0f"),
    _Column("Host tables\nGiB, est.", ("plan/host_gib",), ".2f", optional=True),
    _Column("RSS\nGiB", ("rss_gib.max",), ".2f"),
    _Column("AUC", ("val/auc",), ".3f", optional=True),
    _Column("NE", ("val/ne",), ".3f", optional=True),
    _Column("HR@10", ("val/hr_at_10",), ".3f", optional=True),
    _Column("NDCG@10", ("val/ndcg_at_10",), ".3f", optional=True),
    _Column("Test\nAUC", ("test/auc",), ".3f", optional=True),
    _Column("Test\nHR@10", ("test/hr_at_10",), ".4f", optional=True),
    _Column("Test\nNDCG@10", ("test/ndcg_at_10",), ".4f", optional=True),
)


def conclude(experiment: str, runs: list[Run], store: MlflowStore | None) -> None:
    """The end of `recbench run`. With a store, the report is put there."""
    from recbench.analysis.output import report  # Matplotlib is slow to import.

    runs = sorted(runs, key=lambda run: (int(run.tags[StudyTag.POSITION]), run.start_time))
    by_name = {name: [run for run in runs if run.name == name] for name in dict.fromkeys(run.name for run in runs)}
    print_table(f"{experiment} ({runs[0].tags[StudyTag.SIZE]} size)", by_name)
    groups = [RunSet(name, own) for name, own in by_name.items()]
    verdicts = compare_all(experiment, groups, pair_with_baselines(groups), skipped=skipped_beside(groups))
    explanations = report.explain_all(verdicts)
    print_sections(verdicts)
    if verdicts.comparisons:
        print_verdicts(verdicts, explanations)
    elif len(groups) > 1 and not sparse_ratio_of(groups):
        log.print("There are no verdicts, as no two variants have the same workload.")
    warn(verdicts.warnings)
    if store:
        log_to_mlflow(store, verdicts, explanations, report.render(verdicts, explanations))


def print_table(title: str, outcomes: dict[str, list[Run]]) -> None:
    """A row for each variant, from its finished runs. A narrow terminal gets the columns in several parts."""
    finished = [[run.metrics for run in runs if run.status == "FINISHED"] for runs in outcomes.values()]
    figures = [combine(summaries) for summaries in finished]
    columns = [["Runs", *map(_count, outcomes.values())]]
    for column in _COLUMNS:
        cells = [_cell(column, variant) for variant in figures]
        if not column.optional or set(cells) != {_ABSENT}:
            columns.append([column.header, *cells])

    console = results()
    names = ["Variant", *outcomes]
    console.print()
    console.print(text(title, "bold"))
    for part in _split_to_fit(columns, console.width - _width(names)):
        table = plain_table()
        table.add_column(names[0], overflow="fold")
        for header, *_ in part:
            table.add_column(header, justify="right", no_wrap=True)
        for row in list(zip(names, *part, strict=True))[1:]:
            table.add_row(*map(text, row))
        console.print(table, "")


def _count(runs: list[Run]) -> str:
    if not (failed := [run for run in runs if run.status != "FINISHED"]):
        return str(len(runs))
    return f"{len(failed)} of {len(runs)} {'out of memory' if all(run.out_of_memory for run in failed) else 'failed'}"


def _cell(column: _Column, figures: dict[str, float]) -> str:
    if not all(metric in figures for metric in column.metrics):
        return _ABSENT
    return "/".join(format(figures[metric], column.format) for metric in column.metrics)


def _width(cells: list[str]) -> int:
    return max(cell_len(line) for cell in cells for line in cell.split("\n"))


def _split_to_fit(columns: list[list[str]], room: int) -> list[list[list[str]]]:
    parts: list[list[list[str]]] = []
    for column in columns:
        if not parts or sum(_width(other) + _GAP for other in [*parts[-1], column]) > room:
            parts.append([])
        parts[-1].append(column)
    return parts


def print_verdicts(verdicts: Verdicts, explanations: dict[RunSet, Explanation] | None = None) -> None:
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


def log_to_mlflow(store: MlflowStore, verdicts: Verdicts, explanations: dict[RunSet, Explanation], page: str) -> None:
    """A run that is still going is left alone."""
    runs = [run.id for group in verdicts.groups for run in group.runs if run.status != "RUNNING"]
    if runs:
        publish(store, runs, page, markdown.summary(verdicts, explanations))

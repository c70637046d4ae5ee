"""Printing in which users' text stays text, and the one way to print a table."""

import re
from collections.abc import Container, Iterable, Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from recbench.errors import UsageError

_COLUMN_GAP = 2

log = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


class _Results(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError  # Rich would exit with 1, which means a regression.


def results() -> Console:
    """For stdout. A pipe gets unbroken lines."""
    console = _Results(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def text(words: str, style: str = "") -> Text:
    """Control characters are spelt out, or a run's name could redraw the screen."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], words), style)


def plain_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)


def print_table(
    title: str | None,
    headers: Sequence[str],
    rows: Iterable[Sequence[str | Text]],
    numeric: Container[int] = (),
    max_cell_width: int | None = None,
    gap: bool = True,
) -> None:
    """To stdout. The `gap` is an empty line after it. The `numeric` columns are set to the right."""
    table = plain_table()
    for at, header in enumerate(headers):
        lines = Text("\n").join(map(text, header.split("\n")))
        table.add_column(lines, justify="right" if at in numeric else "left", overflow="fold", max_width=max_cell_width)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    console = results()
    if title:
        console.print(text(title, "bold"))
    console.print(table, *[""] * gap)


def table_width(columns: Iterable[Sequence[str]]) -> int:
    """What `print_table` takes, unfolded, for columns that are each a header and its cells."""
    widths = [max(text(line).cell_len for line in (*header.split("\n"), *cells)) for header, *cells in columns]
    return sum(widths) + _COLUMN_GAP * (len(widths) - 1)


def write_page(path: Path, page: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(page, encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.") from None
    log.print(f"The report is in {path}.")

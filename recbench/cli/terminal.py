"""Printing in which users' text stays text."""

import re

from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

log = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def results() -> Console:
    """For stdout. A pipe gets unbroken lines."""
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000
    return console


def text(words: str, style: str = "") -> Text:
    """Control characters are spelt out, or a run's name could redraw the screen."""
    return Text(re.sub(r"[\x00-\x1f\x7f-\x9f]", lambda found: repr(found[0])[1:-1], words), style)


def plain_table() -> Table:
    return Table(box=box.SIMPLE_HEAD, padding=(0, 0, 0, 1), pad_edge=False, show_edge=False)

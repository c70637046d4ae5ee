"""From a path to a log: recognise the layout, convert it unless the cache has it, and warn of what was assumed."""

import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from recbench.readers.cache import ArrayWriter, Fields, cached
from recbench.readers.clicks import convert_clicks
from recbench.readers.columns import INTERACTION_PARTS, ClickColumns, Columns, InteractionColumns, candidates
from recbench.readers.histories import convert_histories
from recbench.readers.layouts import recognise
from recbench.readers.logs import Clicks, Histories
from recbench.readers.source import find_source
from recbench.readers.table import Table

_Columns = TypeVar("_Columns", InteractionColumns, ClickColumns)


def read_interactions(path: Path, columns: InteractionColumns | None = None) -> Histories:
    return Histories(**_read(path, columns or InteractionColumns(), convert_histories))


def read_clicks(path: Path, columns: ClickColumns | None = None) -> Clicks:
    return Clicks(**_read(path, columns or ClickColumns(), convert_clicks))


def read_any(path: Path, columns: Columns | None = None) -> Histories | Clicks:
    """The kind that `columns` is for. Without them, clicks if the file has labels and lacks a user, item or time."""
    if columns is None:
        names = recognise(find_source(path), None).names
        has_histories = all(candidates(names, part) for part in INTERACTION_PARTS)
        columns = ClickColumns() if candidates(names, "label") and not has_histories else InteractionColumns()
    return read_clicks(path, columns) if isinstance(columns, ClickColumns) else read_interactions(path, columns)


def _read(path: Path, columns: _Columns, convert: Callable[[Table, _Columns, ArrayWriter], Fields]) -> dict[str, Any]:
    source = find_source(path)

    def recognise_and_convert(arrays: ArrayWriter) -> Fields:
        table = recognise(source, columns)
        return convert(table, columns, arrays) | {"layout": table.layout, "notes": table.notes}

    fields = cached(source, repr(columns), recognise_and_convert)
    for note in fields.pop("notes"):
        warnings.warn(f"{source}: {note}", stacklevel=1)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

"""From a path to a log: recognise the layout, convert it unless the cache has it, and warn of what was assumed.

There are two kinds of log, `Histories` and `Clicks`. Their arrays are read-only, and mapped from the cache.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

import numpy as np

from recbench.data.files.cache import ArrayWriter, Fields, Unchecked, cached
from recbench.data.files.columns import INTERACTION_PARTS, ClickColumns, Columns, InteractionColumns, candidates
from recbench.data.files.convert import convert_clicks, convert_histories
from recbench.data.files.layouts import recognise
from recbench.data.files.source import find_source
from recbench.data.files.tables import SourceTable

_Columns = TypeVar("_Columns", InteractionColumns, ClickColumns)
# Damage to these gives wrong values, but no error. A rank reads only its batches' rows of them.
_ROW_ARRAYS = ("items", "seconds", "labels", "dense", "categorical")


@dataclass(frozen=True)
class Histories:
    """Every interaction, by user and then by time. Users and items are numbered from 0, as they first appear."""

    items: np.ndarray
    """[events], int32"""
    seconds: np.ndarray | None
    """[events], int64, or None if the file has no times."""
    offsets: np.ndarray
    """[users + 1], int64: user u has the events from offsets[u] to offsets[u + 1]."""
    item_count: int
    layout: str
    """What the file was taken for, in words."""
    unchecked: Unchecked | None = None


@dataclass(frozen=True)
class Clicks:
    """Every sample, in the file's order."""

    labels: np.ndarray
    """[samples], uint8: 0 or 1."""
    dense: np.ndarray
    """[samples, dense columns], float32: the file's values, and NaN where one is missing."""
    categorical: np.ndarray
    """[samples, categorical columns], int32: each column's values numbered from 0. Missing counts as a value."""
    dense_names: tuple[str, ...]
    categorical_names: tuple[str, ...]
    id_counts: tuple[int, ...]
    """The distinct values in each categorical column."""
    layout: str
    """What the file was taken for, in words."""
    unchecked: Unchecked | None = None


def read_interactions(path: Path, columns: InteractionColumns | None = None, check: bool = True) -> Histories:
    """Without `check`, the caller passes the log's `unchecked` to `check_together` before it trains."""
    return Histories(**_read(path, columns or InteractionColumns(), convert_histories, check))


def read_clicks(path: Path, columns: ClickColumns | None = None, check: bool = True) -> Clicks:
    return Clicks(**_read(path, columns or ClickColumns(), convert_clicks, check))


def read_any(path: Path, columns: Columns | None = None) -> Histories | Clicks:
    """The kind that `columns` is for. Without them, clicks if the file has labels and lacks a user, item or time."""
    if columns is None:
        names = recognise(find_source(path), None).names
        has_histories = all(candidates(names, part) for part in INTERACTION_PARTS)
        columns = ClickColumns() if candidates(names, "label") and not has_histories else InteractionColumns()
    return read_clicks(path, columns) if isinstance(columns, ClickColumns) else read_interactions(path, columns)


def _read(
    path: Path, columns: _Columns, convert: Callable[[SourceTable, _Columns, ArrayWriter], Fields], check: bool
) -> Fields:
    source = find_source(path)

    def recognise_and_convert(arrays: ArrayWriter) -> Fields:
        table = recognise(source, columns)
        return convert(table, columns, arrays) | {"layout": table.layout, "notes": table.notes}

    fields = cached(source, repr(columns), recognise_and_convert, () if check else _ROW_ARRAYS)
    for note in fields.pop("notes"):
        warnings.warn(f"{source}: {note}", stacklevel=1)
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}

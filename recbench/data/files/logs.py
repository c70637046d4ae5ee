"""From a path to a log: recognise the layout, convert it unless the cache has it, and warn of what was assumed.

There are two kinds of log, `Histories` and `Clicks`. Their arrays are read-only, and mapped from the cache.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

import numpy as np
import pyarrow as pa

from recbench.data.files.cache import ArrayWriter, Fields, Unchecked, cached
from recbench.data.files.columns import (
    INTERACTION_PARTS,
    ClickColumns,
    Columns,
    InteractionColumns,
    candidates,
    is_named_as_list,
    several,
)
from recbench.data.files.convert import convert_clicks, convert_histories
from recbench.data.files.layouts import Format, recognise
from recbench.data.files.source import Paths, Source, find_source
from recbench.data.files.tables import SourceTable
from recbench.data.files.times import EARLIEST_EPOCH

_Columns = TypeVar("_Columns", InteractionColumns, ClickColumns)
_NAMES_SHOWN = 40


class _RowArrays:
    """All but where each user starts. A rank reads only its batches' rows of these, and the ids if it needs them."""

    def __contains__(self, name: object) -> bool:
        return name != "offsets"


_ROW_ARRAYS = _RowArrays()


@dataclass(frozen=True)
class Categories:
    """A column of ids, numbered from 0 as they first appear."""

    codes: np.ndarray
    """int32"""
    ids: pa.Array
    """Each code's id, as large_string, and spelled the same in every format. Null stands for a missing one."""


@dataclass(frozen=True)
class Bag:
    """A column with any number of ids in each sample."""

    offsets: np.ndarray
    """[samples + 1], int64: sample s has the codes and weights from offsets[s] to offsets[s + 1]."""
    codes: np.ndarray
    """int32"""
    ids: pa.Array
    """As in Categories."""
    weights: np.ndarray | None = None
    """float32"""
    separator: str | None = None
    """What joined the ids, if they were text."""


@dataclass(frozen=True, kw_only=True)
class _Log:
    columns: dict[str, str | list[str]] = field(default_factory=dict)
    """For each role, the column or columns that it was read from. `left_out` has the rest."""
    time_range: tuple[int, int] | None = None
    """The first and the last time, in seconds."""
    source: Source | None = None

    def _account(self, layout: str, remarks: dict[str, str]) -> str:
        lines = [f"Read as: {layout}."]
        for role, columns in self.columns.items():
            if names := several(columns):
                more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
                shown = ", ".join(name if name.isprintable() else repr(name) for name in names[:_NAMES_SHOWN])
                lines.append(f"  {role.replace('_', ' ')}: {shown}{more}{remarks.get(role, '')}")
        if self.time_range and self.time_range[1] >= EARLIEST_EPOCH:
            first, last = (str(np.datetime64(end, "s")).replace("T", " ") for end in self.time_range)
            lines.append(f"The times run from {first} to {last} UTC.")
        elif self.time_range:
            lines.append("The times run from {:,} to {:,}, which are too small to be dates.".format(*self.time_range))
        return "\n".join(lines)


@dataclass(frozen=True)
class Histories(_Log):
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
    user_ids: pa.Array = None
    item_ids: pa.Array = None
    """As in Categories."""
    ratings: np.ndarray | None = None
    """[events, tasks], float32. `ratings >= threshold` are the labels."""
    threshold: float = 1.0
    task_names: tuple[str, ...] = ()
    action: Categories | None = None
    """A code for each event."""
    event_features: dict[str, Categories] = field(default_factory=dict)
    """By column, with a code for each event."""
    user_features: dict[str, Categories] = field(default_factory=dict)
    """By column, with a code for each user: that of the user's first event, so that none comes from the future."""

    def account(self) -> str:
        """The layout, which column was taken for what, and the range of the times."""
        if self.task_names != tuple(several(self.columns.get("label"))):
            rule = f", with a task for each of {', '.join(self.task_names)}"
        else:
            rule = f", positive from {self.threshold:g}"
        order = "\nThere are no times, so the events keep the file's order." if self.seconds is None else ""
        return self._account(self.layout, {"label": rule}) + order


@dataclass(frozen=True)
class Clicks(_Log):
    """Every sample, in the file's order."""

    labels: np.ndarray
    """[samples] for one label and [samples, tasks] for several, uint8: 0 or 1. None if it was read without them."""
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
    label_names: tuple[str, ...] = ()
    vocabularies: tuple[pa.Array, ...] = ()
    """The ids of each categorical column, as in Categories."""
    bags: dict[str, Bag] = field(default_factory=dict)
    weights: np.ndarray | None = None
    """[samples], float32"""
    keys: dict[str, Categories] = field(default_factory=dict)

    def account(self) -> str:
        """The layout, which column was taken for what, and the range of the times."""
        return self._account(self.layout, {"time": ", which is not a feature"})


def read_interactions(
    path: Paths,
    columns: InteractionColumns | None = None,
    check: bool = True,
    format: Format | None = None,
    labelled: bool = True,
) -> Histories:
    """Without `check`, the caller passes the log's `unchecked` to `check_together` before it trains.

    Without `labelled`, the labels are not read, and their columns may be absent.
    """
    stored = _read(path, columns or InteractionColumns(), convert_histories, check, format, labelled)
    item_ids = _ids(stored, "items")
    return Histories(
        items=stored["items"],
        seconds=stored.get("seconds"),
        offsets=stored["offsets"],
        item_count=len(item_ids),
        user_ids=_ids(stored, "users"),
        item_ids=item_ids,
        ratings=stored.get("ratings"),
        threshold=stored["threshold"],
        task_names=tuple(stored["task_names"]),
        action=next(iter(_categories(stored, "action").values()), None),
        event_features=_categories(stored, "event_features"),
        user_features=_categories(stored, "user_features"),
        **_common(stored),
    )


def read_clicks(
    path: Paths,
    columns: ClickColumns | None = None,
    check: bool = True,
    format: Format | None = None,
    labelled: bool = True,
) -> Clicks:
    """Takes what `read_interactions` does. Without `labelled`, the samples' weights are not read either."""
    stored = _read(path, columns or ClickColumns(), convert_clicks, check, format, labelled)
    vocabularies = tuple(_ids(stored, array) for array in _arrays(stored, "categorical").values())
    bags = {
        name: Bag(stored[f"{array}.offsets"], stored[array], _ids(stored, array), stored.get(f"{array}.weights"), joint)
        for (name, array), joint in zip(_arrays(stored, "bags").items(), stored["separators"], strict=True)
    }
    return Clicks(
        labels=stored.get("labels"),  # type: ignore[arg-type]
        dense=stored["dense"],
        categorical=stored["categorical"],
        dense_names=tuple(stored["columns"]["dense"]),
        categorical_names=tuple(stored["columns"]["categorical"]),
        id_counts=tuple(map(len, vocabularies)),
        label_names=tuple(stored["label_names"]),
        vocabularies=vocabularies,
        bags=bags,
        weights=stored.get("weights"),
        keys=_categories(stored, "keys"),
        **_common(stored),
    )


def read_any(path: Paths, columns: Columns | None = None, format: Format | None = None) -> Histories | Clicks:
    """The kind that `columns` is for. Without them, clicks if the file has labels and lacks a user, item or time."""
    if columns is None:
        names = recognise(find_source(path), None, format).names
        single = [name for name in names if not is_named_as_list(name)]  # Beside a label, a list is a bag.
        has_histories = all(candidates(single, part) for part in INTERACTION_PARTS)
        columns = ClickColumns() if candidates(names, "label") and not has_histories else InteractionColumns()
    if isinstance(columns, ClickColumns):
        return read_clicks(path, columns, format=format)
    return read_interactions(path, columns, format=format)


def _read(
    path: Paths,
    columns: _Columns,
    convert: Callable[[SourceTable, _Columns, ArrayWriter, bool], Fields],
    check: bool,
    format: Format | None,
    labelled: bool,
) -> Fields:
    source = find_source(path)

    def recognise_and_convert(arrays: ArrayWriter) -> Fields:
        table = recognise(source, columns, format)
        return convert(table, columns, arrays, labelled) | {"layout": table.layout, "notes": table.notes}

    stored = cached(source, repr((columns, format, labelled)), recognise_and_convert, () if check else _ROW_ARRAYS)
    for note in stored["notes"]:
        warnings.warn(f"{source}: {note}", stacklevel=1)
    return stored | {"source": source}


def _common(stored: Fields) -> Fields:
    fields = {name: stored.get(name) for name in ("layout", "unchecked", "columns", "source")}
    return fields | {"time_range": tuple(stored["time_range"] or ()) or None}


def _arrays(stored: Fields, role: str) -> dict[str, str]:
    """For each column of the role, the name of its array in the cache."""
    return {name: f"{role}-{number}" for number, name in enumerate(several(stored["columns"].get(role)))}


def _categories(stored: Fields, role: str) -> dict[str, Categories]:
    return {name: Categories(stored[array], _ids(stored, array)) for name, array in _arrays(stored, role).items()}


def _ids(stored: Fields, array: str) -> pa.Array:
    valid, ends, text = (stored[f"{array}.{buffer}"] for buffer in ("valid", "ends", "text"))
    return pa.Array.from_buffers(pa.large_string(), len(ends) - 1, list(map(pa.py_buffer, (valid, ends, text))))

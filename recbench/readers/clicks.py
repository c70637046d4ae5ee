"""Converts a table of impressions to labels, dense values and categorical codes."""

import re
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.errors import UsageError
from recbench.readers import values
from recbench.readers.cache import ArrayWriter
from recbench.readers.columns import ClickColumns, candidates, find_column, listed, plain_name, require_distinct
from recbench.readers.numbering import Numbering
from recbench.readers.table import Table

_KINDS = ("dense", "categorical")
_NAMED_AS = {
    "dense": re.compile(r"^(i|int|dense|num|numeric|cont)_?(feature_?)?\d+$|^dense_|:float$", re.IGNORECASE),
    "categorical": re.compile(
        r"(?i:^(c|cat|categorical|sparse)_?(feature_?)?\d+$|^(cat|sparse)_|[\W_]id$|^(user|item)(id)?$|:token$)|[a-z]I[dD]$"
    ),
}
_DRESSED_NUMBER = (
    r"^[-−(]?\p{Sc}?-?\d+([.,\pZ]\d+)?([.,\pZ]\d{3})*([.,]\d+)?[-)]?(\pZ?[%\p{Sc}]|\pZ\pL{1,3})?$"  # $1,234.5 or 7 kg
)
_ROW_NUMBERS = ("", "id", "index", "unnamed0", "indexlevel0")
_ROWS_JOINED_AT_ONCE = 2**16


def convert_clicks(table: Table, columns: ClickColumns, arrays: ArrayWriter) -> dict[str, Any]:
    """Writes the arrays of Clicks, and returns its other fields."""
    label = find_column(table, "label", columns.label)
    dense, categorical = _features(table, columns, label)
    dense_names, categorical_names = ([table.names[column] for column in each] for each in (dense, categorical))
    numberings = [Numbering(partial(arrays.append, f"column-{column}")) for column in categorical]
    rows = 0
    for label_cells, *cells in table.read_ahead([label, *dense, *categorical]):
        arrays.append("labels", values.labels(label_cells))
        block = np.empty((len(label_cells.values), len(dense)), np.float32)
        for column, name in enumerate(dense_names):
            block[:, column] = values.dense_values(cells[column], name)
        arrays.append("dense", block)
        for numbering, each in zip(numberings, cells[len(dense) :], strict=True):
            numbering.add(each.values)
        rows += len(block)
    if not rows:
        raise table.no_rows()
    id_counts = [numbering.flush() for numbering in numberings]

    # Each column was numbered at its own pace, and a batch wants its rows whole.
    for start in range(0, rows, _ROWS_JOINED_AT_ONCE):
        codes = np.empty((min(_ROWS_JOINED_AT_ONCE, rows - start), len(categorical)), np.int32)
        for position, column in enumerate(categorical):
            codes[:, position] = arrays.read(f"column-{column}", start, len(codes))
        arrays.append("categorical", codes)
    for column in categorical:
        arrays.remove(f"column-{column}")
    return {"dense_names": dense_names, "categorical_names": categorical_names, "id_counts": id_counts}


def _features(table: Table, columns: ClickColumns, label: int) -> tuple[list[int], list[int]]:
    """The dense and the categorical columns: as the user lists them, else by their names, else by their values."""
    chosen = {
        kind: [find_column(table, kind, name) for name in names]
        for kind in _KINDS
        if (names := getattr(columns, kind)) is not None
    }
    taken = [label, *(column for each in chosen.values() for column in each)]
    require_distinct(table, taken)
    others = [column for column in range(len(table.names)) if column not in taken]
    kinds = _guess_kinds(table, others) if len(chosen) < len(_KINDS) and others else {}
    if left_out := [table.names[column] for column, kind in kinds.items() if kind is None and table.names[column]]:
        table.notes.append(f"{listed(left_out)}: left out, as times, row numbers or labels. See data.columns.")
    if unlisted := [table.names[column] for column, kind in kinds.items() if kind in chosen]:
        table.notes.append(f"{listed(unlisted)}: left out, as data.columns does not list them.")
    dense, categorical = (chosen.get(kind, [each for each in kinds if kinds[each] == kind]) for kind in _KINDS)
    names = [table.names[column] for column in dense + categorical]
    if not names:
        raise UsageError(f"{table.header_place}: there is no dense or categorical column. List some in data.columns.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{table.header_place}: several columns are named {twice[0]!r}. Rename all but one.")
    if unsure := [
        table.names[each] for each in dense if "dense" not in chosen and not _kind_by_name(table.names[each])
    ]:
        table.notes.append(f"{listed(unsure)}: read as dense. If any holds ids, list it in data.columns.categorical.")
    return dense, categorical


def _guess_kinds(table: Table, columns: list[int]) -> dict[int, str | None]:
    """None for a column that is no feature."""
    first_rows = next(table.read(columns), None)
    if first_rows is None:
        raise table.no_rows()
    kinds: dict[int, str | None] = {}
    for column, cells in zip(columns, first_rows, strict=True):
        name = table.names[column]
        is_other = candidates([name], "time") or candidates([name], "label") or plain_name(name) in _ROW_NUMBERS
        kinds[column] = None if is_other else _kind_by_name(name) or _kind_by_values(cells.values)
    return kinds


def _kind_by_name(name: str) -> str | None:
    return next((kind for kind, pattern in _NAMED_AS.items() if pattern.search(name)), None)


def _kind_by_values(cells: pa.Array) -> str | None:
    if pa.types.is_temporal(cells.type):
        return None
    if not values.is_text(cells):
        return "dense" if pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type) else "categorical"
    # Numbers that are broken or dressed up are to be refused, and must not turn a column into categories.
    present = cells.filter(pc.invert(values.is_missing(cells)))
    numbers = pc.match_substring_regex(present, f"{values.NUMBER}|{_DRESSED_NUMBER}")
    is_padded = pc.match_substring_regex(present, r"^0\d+$").true_count > 0
    return "dense" if 2 * numbers.true_count > len(present) and not is_padded else "categorical"

"""Converts a table to arrays: interactions to users' histories, and impressions to labels, values and codes."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files import values
from recbench.data.files.cache import ArrayWriter, Fields
from recbench.data.files.columns import (
    INTERACTION_PARTS,
    ClickColumns,
    InteractionColumns,
    candidates,
    find_column,
    listed,
    plain_name,
    require_distinct,
)
from recbench.data.files.tables import ColumnsError, SourceTable
from recbench.errors import UsageError

_BUCKETS = 64  # Then the hash table of each stays in the processor's cache, which is several times as fast.
_FEWEST_IDS_NUMBERED_AT_ONCE = 2**18
_UNNUMBERED = -1
# These stay in the processor's cache, so the time grows linearly with the rows. Their users fit in 16 bits.
_ROWS_SORTED_AT_ONCE = 2**14
_ROWS_JOINED_AT_ONCE = 2**16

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


def convert_histories(table: SourceTable, columns: InteractionColumns, arrays: ArrayWriter) -> Fields:
    """Writes the arrays of Histories, and returns its other fields."""
    parts = INTERACTION_PARTS if table.has_times else INTERACTION_PARTS[:2]
    positions = [find_column(table, part, getattr(columns, part)) for part in parts]
    require_distinct(table, positions)

    user_blocks: list[np.ndarray] = []
    item_blocks: list[np.ndarray] = []
    tick_blocks: list[np.ndarray] = []
    users, items = Numbering(user_blocks.append), Numbering(item_blocks.append)
    times = values.TimeParser(columns.time_format, table.notes)
    is_empty = True
    for user_cells, item_cells, *time_cells in table.read_ahead(positions):
        users.add(values.ids(user_cells, "the user"))
        items.add(values.ids(item_cells, "the item"))
        tick_blocks += map(times.ticks, time_cells)
        is_empty = False
    if is_empty:
        raise table.no_rows()
    users.flush()
    item_count = items.flush()
    del users, items

    order, offsets = _group(_join(user_blocks))
    arrays.append("offsets", offsets)
    all_items = _join(item_blocks)
    if not table.has_times:
        arrays.append("items", all_items[order])
        return {"item_count": item_count, "seconds": None}

    all_ticks = _join(tick_blocks)
    cuts = np.unique([*np.searchsorted(offsets, range(0, len(order), _ROWS_SORTED_AT_ONCE)), len(offsets) - 1])
    for first, end in pairwise(cuts):
        rows = order[offsets[first] : offsets[end]]
        owners = np.repeat(np.arange(end - first, dtype=np.uint16), np.diff(offsets[first : end + 1]))
        ticks = all_ticks[rows]
        by_time = np.lexsort((ticks, owners))  # Stable: rows of one time keep the file's order.
        arrays.append("items", all_items[rows[by_time]])
        arrays.append("seconds", (ticks[by_time] // times.ticks_a_second).astype(np.int64))
    return {"item_count": item_count}


def _join(blocks: list[np.ndarray]) -> np.ndarray:
    joined = np.concatenate(blocks)
    blocks.clear()
    return joined


def _group(users: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The rows by user, in the file's order, and where each user's start.

    Sorting (user, row) as one integer is several times as fast as a stable argsort.
    """
    offsets = np.concatenate([[0], np.bincount(users).cumsum()])
    row_bits = len(users).bit_length()
    keys = users.astype(np.int64)
    keys <<= row_bits
    keys |= np.arange(len(users))
    keys.sort()
    keys &= (1 << row_bits) - 1
    return keys, offsets


def convert_clicks(table: SourceTable, columns: ClickColumns, arrays: ArrayWriter) -> Fields:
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


def _features(table: SourceTable, columns: ClickColumns, label: int) -> tuple[list[int], list[int]]:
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
        raise ColumnsError(f"{table.header_place}: there is no dense or categorical column. List some in data.columns.")
    if twice := [name for name in names if names.count(name) > 1]:
        raise UsageError(f"{table.header_place}: several columns are named {twice[0]!r}. Rename all but one.")
    if unsure := [
        table.names[each] for each in dense if "dense" not in chosen and not _kind_by_name(table.names[each])
    ]:
        table.notes.append(f"{listed(unsure)}: read as dense. If any holds ids, list it in data.columns.categorical.")
    return dense, categorical


def _guess_kinds(table: SourceTable, columns: list[int]) -> dict[int, str | None]:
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


class Numbering:
    """Numbers a stream of ids from 0, as they first appear, and holds little more than the distinct ones."""

    def __init__(self, write: Callable[[np.ndarray], object]) -> None:
        """`write` gets the numbers in order, in blocks of any size."""
        self._write = write
        self._buckets = [_Bucket() for _ in range(_BUCKETS)]
        self._distinct = self._waiting = 0

    def add(self, ids: pa.Array) -> None:
        buckets = _spread(ids) if values.is_text(ids) else np.zeros(len(ids), np.uint8)
        order = np.argsort(buckets, kind="stable")
        grouped, rows = ids.take(order), order + self._waiting
        counts = np.bincount(buckets)
        for bucket, count, end in zip(self._buckets, counts.tolist(), counts.cumsum().tolist(), strict=False):
            if count:
                bucket.ids.append(grouped.slice(end - count, count))
                bucket.rows.append(rows[end - count : end])
        self._waiting += len(ids)
        # Each round hashes the known ids again. Waiting for twice as many new ones keeps the whole linear.
        if self._waiting >= max(_FEWEST_IDS_NUMBERED_AT_ONCE, 2 * self._distinct):
            self.flush()

    def flush(self) -> int:
        """Writes the numbers of the ids that wait, and returns how many distinct ids there have been."""
        slots, starts = np.empty(self._waiting, np.int32), [0]
        for bucket in self._buckets:
            if bucket.rows:
                rows, indices = bucket.encode()
                slots[rows] = starts[-1] + indices
            starts.append(starts[-1] + len(bucket.numbers))
        numbers = np.concatenate([bucket.numbers for bucket in self._buckets])
        new = np.asarray(pc.unique(slots[numbers[slots] == _UNNUMBERED]))  # In order of appearance.
        numbers[new] = self._distinct + np.arange(len(new))
        for bucket, own in zip(self._buckets, np.split(numbers, starts[1:-1]), strict=True):
            bucket.numbers = own
        self._write(numbers[slots])
        self._distinct, self._waiting = len(numbers), 0
        return self._distinct


@dataclass
class _Bucket:
    ids: list[pa.Array] = field(default_factory=list)
    """The distinct ones so far, and then those that wait."""
    numbers: np.ndarray = field(default_factory=lambda: np.zeros(0, np.int32))
    """Of the distinct ids."""
    rows: list[np.ndarray] = field(default_factory=list)
    """Of those that wait."""

    def encode(self) -> tuple[np.ndarray, np.ndarray]:
        """The rows that waited, and each one's index into `numbers`."""
        encoded = pa.chunked_array(self.ids).dictionary_encode(null_encoding="encode")
        distinct, known = encoded.chunks[-1].dictionary, len(self.numbers)
        rows, indices = np.concatenate(self.rows), np.concatenate([chunk.indices for chunk in encoded.chunks])
        self.numbers = np.pad(self.numbers, (0, len(distinct) - known), constant_values=_UNNUMBERED)
        self.ids, self.rows = [distinct], []
        return rows, indices[known:]


def _spread(ids: pa.Array) -> np.ndarray:
    """A bucket for each id, from a few of its bytes. An uneven spread costs only time."""
    offsets = np.frombuffer(ids.buffers()[1], np.int32)[ids.offset : ids.offset + len(ids) + 1]
    starts, ends = offsets[:-1], offsets[1:]
    mixed = np.zeros(len(ids), np.uint8)
    if ends[-1] > starts[0]:
        data = np.frombuffer(ids.buffers()[2], np.uint8)
        for positions in (starts, starts + (ends - starts) // 2, np.maximum(starts, ends - 2), ends - 1):
            mixed = mixed * np.uint8(11) + data.take(positions, mode="clip")
    return np.where(ends > starts, mixed % _BUCKETS, 0)

"""Converts a table to arrays: interactions to users' histories, and impressions to labels, values and codes.

The array NAME has the codes of a column of ids, and NAME.valid, NAME.ends and NAME.text hold the id of each code.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files import values
from recbench.data.files.cache import ArrayWriter, Fields
from recbench.data.files.columns import ClickColumns, InteractionColumns, listed, several
from recbench.data.files.numbering import Numbering
from recbench.data.files.roles import Roles, click_roles, interaction_roles
from recbench.data.files.tables import Cells, ColumnsError, SourceTable
from recbench.data.files.times import TimeParser
from recbench.errors import UsageError

# These stay in the processor's cache, so the time grows linearly with the rows. Their users fit in 16 bits.
_ROWS_SORTED_AT_ONCE = 2**14
_ROWS_JOINED_AT_ONCE = 2**16


def convert_histories(table: SourceTable, columns: InteractionColumns, arrays: ArrayWriter, labelled: bool) -> Fields:
    """Writes the arrays of Histories, and returns what else it is made of."""
    roles = interaction_roles(table, columns, labelled)
    id_columns = {"users": roles["user"][0], "items": roles["item"][0]}
    for role in ("action", "user_features", "event_features"):
        id_columns |= {f"{role}-{number}": column for number, column in enumerate(roles[role])}
    whats = {name: f"the {table.names[column]!r} value" for name, column in id_columns.items()}
    required = {"users": "the user", "items": "the item"}

    blocks: dict[str, list[np.ndarray]] = {name: [] for name in (*id_columns, "ticks", "ratings")}
    numberings = {name: Numbering(blocks[name].append) for name in id_columns}
    times, ratings = TimeParser(columns.time_format, table.notes), _Ratings(roles, columns)
    labels = roles["label"] if labelled else []
    for cells in _read(table, [*id_columns.values(), *roles["time"], *labels]):
        for name, column in id_columns.items():
            numberings[name].add(values.ids(cells[column], required.get(name, whats[name]), name in required))
        blocks["ticks"] += [times.ticks(cells[column]) for column in roles["time"]]
        if labels:
            blocks["ratings"].append(ratings.of([cells[column] for column in labels]))
    for name in id_columns:
        _write_vocabulary(arrays, name, numberings.pop(name))
    if labels:
        ratings.check()

    order, offsets = _group(_join(blocks.pop("users")))
    arrays.append("offsets", offsets)
    events = {name: _join(each) for name, each in blocks.items() if each}
    ticks, varying = events.pop("ticks", None), set()
    for rows, lengths in _by_time(order, offsets, ticks):
        if ticks is not None:
            arrays.append("seconds", (ticks[rows] // times.ticks_a_second).astype(np.int64))
        for name, each in events.items():
            ordered = each[rows]
            if name.startswith("user_features"):
                firsts = ordered[lengths.cumsum() - lengths]
                if (np.repeat(firsts, lengths) != ordered).any():
                    varying.add(id_columns[name])
                ordered = firsts
            arrays.append(name, ordered)
    if varying:
        names = listed([table.names[column] for column in sorted(varying)])
        table.notes.append(f"{names}: not the same in all events of a user. The value of the user's first is taken.")
    return {
        "columns": roles.by_name(),
        "time_range": None
        if ticks is None
        else [int(end // times.ticks_a_second) for end in (ticks.min(), ticks.max())],
        "threshold": ratings.threshold,
        "task_names": ratings.task_names,
    }


class _Ratings:
    """Reads the label columns as a number for each task, of which `threshold` or more is positive."""

    def __init__(self, roles: Roles, columns: InteractionColumns) -> None:
        self._table, self._names = roles.table, roles.names("label") or list(map(str, several(columns.label)))
        self._has_threshold = columns.threshold is not None
        self.threshold = 1.0 if columns.threshold is None else float(np.float32(columns.threshold))
        given = pa.array([str(value).strip() for value in several(columns.positive)], pa.string())
        spelled = values.ids(Cells(given, np.arange(len(given)) + 1, "data.columns.positive, value"), "the value")
        self._positive = list(dict.fromkeys(spelled.to_pylist()))
        self.task_names = self._positive or self._names
        self._actions: dict[str, None] = {}
        self._events, self._positives = 0, np.zeros(len(self.task_names), np.int64)

    def of(self, columns: list[Cells]) -> np.ndarray:
        whats = _label_words(self._names)
        if self._positive:
            actions = values.as_text(values.ids(columns[0], whats[0]))
            self._actions = self._actions or dict.fromkeys(pc.unique(actions).to_pylist())
            tasks = [np.asarray(pc.equal(actions, value)) for value in self._positive]
        elif self._has_threshold:
            tasks = list(map(values.numbers, columns, whats))
        else:
            fix = "Set data.columns.threshold if the column holds ratings, or data.columns.positive if it holds actions"
            tasks = [values.labels(*each, fix, ColumnsError) for each in zip(columns, whats, strict=True)]
        ratings = np.stack(tasks, axis=1).astype(np.float32)
        self._events += len(ratings)
        self._positives += (ratings >= self.threshold).sum(axis=0)
        return ratings

    def check(self) -> None:
        for task, count in zip(self.task_names, self._positives, strict=True):
            if self._positive and not self._positives.any():
                raise ColumnsError(
                    f"{self._table.source}: {task!r} of data.columns.positive never occurs in {self._names[0]!r}, "
                    f"which has values such as {listed(list(self._actions))}."
                )
            if count in (0, self._events):
                self._table.notes.append(f"{'Every' if count else 'No'} event is positive for the task {task!r}.")


def _by_time(
    order: np.ndarray, offsets: np.ndarray, ticks: np.ndarray | None
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """For a few users at a time: their rows, by user and then by time, and how many each user has."""
    cuts = np.unique([*np.searchsorted(offsets, range(0, len(order), _ROWS_SORTED_AT_ONCE)), len(offsets) - 1])
    for first, end in pairwise(cuts):
        rows, lengths = order[offsets[first] : offsets[end]], np.diff(offsets[first : end + 1])
        if ticks is not None:
            owners = np.repeat(np.arange(end - first, dtype=np.uint16), lengths)
            rows = rows[np.lexsort((ticks[rows], owners))]  # Stable: rows of one time keep the file's order.
        yield rows, lengths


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


def convert_clicks(table: SourceTable, columns: ClickColumns, arrays: ArrayWriter, labelled: bool) -> Fields:
    """Writes the arrays of Clicks, and returns what else it is made of."""
    roles = click_roles(table, columns, labelled)
    labels, weight = (roles[role] if labelled else [] for role in ("label", "weight"))
    id_columns = {f"{role}-{n}": column for role in ("categorical", "keys") for n, column in enumerate(roles[role])}
    numberings = {name: Numbering(partial(arrays.append, name)) for name in id_columns}
    bags = [_BagWriter(roles, n, columns.separator_of(name), arrays) for n, name in enumerate(roles.names("bags"))]
    span, rows = _TimeRange(), 0
    read = [*labels, *roles["dense"], *id_columns.values(), *weight, *roles.of("bags", "id_weights", "time")]
    for cells in _read(table, read, lists=roles.of("bags", "id_weights")):
        if labels:
            tasks = list(map(values.labels, (cells[column] for column in labels), _label_words(roles.names("label"))))
            arrays.append("labels", tasks[0] if len(tasks) == 1 else np.stack(tasks, axis=1))
        block = np.empty((len(cells[read[0]].values), len(roles["dense"])), np.float32)
        for position, column in enumerate(roles["dense"]):
            block[:, position] = values.dense_values(cells[column], table.names[column])
        arrays.append("dense", block)
        if not rows:
            _note_grouped_thousands(roles, cells)
        for name, column in id_columns.items():
            own, what = cells[column], f"the {table.names[column]!r} value"
            is_verbatim = columns.verbatim and values.is_text(own.values)
            numberings[name].add(values.as_text(own.values) if is_verbatim else values.ids(own, what))
        for bag in bags:
            bag.add(cells)
        for column in weight:
            weights = values.numbers(cells[column], "the weight")
            cells[column].refuse_first(weights < 0, "the weight", "is negative. Mend or remove the row")
            arrays.append("weights", weights)
        for column in roles["time"]:
            span.add(cells[column])
        rows += len(block)
    for name in id_columns:
        _write_vocabulary(arrays, name, numberings.pop(name))
    separators = [bag.finish() for bag in bags]

    # Each column was numbered at its own pace, and a batch wants its rows whole.
    parts = [name for name in id_columns if name.startswith("categorical")]
    for start in range(0, rows, _ROWS_JOINED_AT_ONCE):
        codes = np.empty((min(_ROWS_JOINED_AT_ONCE, rows - start), len(parts)), np.int32)
        for position, name in enumerate(parts):
            codes[:, position] = arrays.read(name, start, len(codes))
        arrays.append("categorical", codes)
    for name in parts:
        arrays.remove(name)
    label_names = roles.names("label") if labelled or not columns.label else several(columns.label)
    return {"columns": roles.by_name(), "time_range": span.ends, "label_names": label_names, "separators": separators}


def _note_grouped_thousands(roles: Roles, cells: dict[int, Cells]) -> None:
    table = roles.table
    if names := [table.names[each] for each in roles["dense"] if values.may_group_thousands(cells[each].values)]:
        table.note(f"{listed(names)}: a value such as 1.234 is a fraction. If its point groups thousands, remove it.")


class _BagWriter:
    def __init__(self, roles: Roles, number: int, separator: str | None, arrays: ArrayWriter) -> None:
        self._table, self._arrays, self._name = roles.table, arrays, f"bags-{number}"
        self._column = roles["bags"][number]
        self._weights = roles.id_weights.get(self._column)
        self._is_guess = separator is None
        self._id_lists, self._weight_lists = values.ListParser(separator), values.ListParser(separator)
        self._numbering, self._total = Numbering(partial(arrays.append, self._name)), 0
        arrays.append(f"{self._name}.offsets", np.zeros(1, np.int64))

    def add(self, cells: dict[int, Cells]) -> None:
        name = self._table.names[self._column]
        ids, lengths = self._id_lists.split(cells[self._column])
        if len(ids.values):
            self._numbering.add(values.ids(ids, f"the {name!r} value"))
        self._arrays.append(f"{self._name}.offsets", self._total + lengths.cumsum())
        self._total += len(ids.values)
        if self._weights is not None:
            weights, counts = self._weight_lists.split(cells[self._weights])
            problem = f"do not match the {lengths[(counts != lengths).argmax()]} ids of {name!r}. Give one for each id"
            cells[self._weights].refuse_first(counts != lengths, "the weights", problem)
            self._arrays.append(f"{self._name}.weights", values.numbers(weights, f"the {name!r} weight"))

    def finish(self) -> str | None:
        """Returns what the ids were split at."""
        ids = _write_vocabulary(self._arrays, self._name, self._numbering)
        name = self._table.names[self._column]
        is_prose = self._id_lists.separator == " " and pc.utf8_is_alpha(ids).true_count > 0
        if self._is_guess and is_prose and not name.endswith(":token_seq"):
            self._table.notes.append(f"{name!r} is split at spaces. If ids hold any, set data.columns.bag_separator.")
        return self._id_lists.separator


class _TimeRange:
    """Of a click log. Nothing depends on its times, so one that cannot be read is no reason to refuse it."""

    def __init__(self) -> None:
        self.ends: list[int] | None = []
        self._times = TimeParser(None, [])

    def add(self, cells: Cells) -> None:
        ends, self.ends = self.ends, None
        if ends is not None:
            with suppress(UsageError):
                seconds = self._times.seconds(cells)
                ends += [int(seconds.min()), int(seconds.max())]
                self.ends = [min(ends), max(ends)]


def _read(table: SourceTable, columns: Iterable[int], lists: Iterable[int] = ()) -> Iterator[dict[int, Cells]]:
    """The blocks of these columns, of which some may have several roles. Only `lists` may hold lists."""
    columns, cells = list(dict.fromkeys(columns)), None
    for block in table.read_ahead(columns):
        cells = dict(zip(columns, block, strict=True))
        for column in set(columns) - set(lists):
            if values.is_list(cells[column].values):
                raise ColumnsError(
                    f"{table.source}: the column {table.names[column]!r} holds {cells[column].values.type}, and its "
                    "role needs one value in each cell. Flatten it, or give it another role in data.columns."
                )
        yield cells
    if cells is None:
        raise table.no_rows()


def _label_words(names: list[str]) -> list[str]:
    return ["the label"] if len(names) == 1 else [f"the {name!r} label" for name in names]


def _write_vocabulary(arrays: ArrayWriter, name: str, numbering: Numbering) -> pa.Array:
    """As the buffers of a pyarrow array."""
    ids = numbering.vocabulary()
    lengths = np.asarray(pc.binary_length(ids))
    arrays.append(f"{name}.valid", np.packbits(lengths > 0, bitorder="little"))
    arrays.append(f"{name}.ends", np.concatenate([[0], lengths.cumsum()]))
    arrays.append(f"{name}.text", np.frombuffer(ids.buffers()[2] or b"", np.uint8)[: lengths.sum()])
    return ids

"""A log with a row of lists for each user, as a table with a row for each event."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files import values
from recbench.data.files.columns import InteractionColumns, candidates, is_named_as_list
from recbench.data.files.tables import Blocks, Cells, ColumnsError, SourceTable

_BRACKETED = r"(?s)^\[.*\]$|^\{[^:]*[, ][^:]*\}$"  # Without a separator, braces are more likely a GUID's.
_JOINED_NUMBERS = r"^[\d.]+([,|^;\x02] ?[\d.]+| [\d.]+)+$"
_DATE_AND_CLOCK = r"^[^:]+ \d+:\d\d(:[\d.]+)?( ?[+-]\d\d:?\d\d| ?[A-Za-z]+)?$"


def as_events(table: SourceTable, columns: InteractionColumns, is_declared: bool) -> SourceTable:
    """The table itself, unless its items are lists."""
    user, item, time = (candidates(table.names, part, getattr(columns, part)) for part in ("user", "item", "time"))
    if len(item) != 1 or not (is_declared or _has_lists(table, user[:1], item[0], time[:1])):
        return table
    return EventLists.of(table, user, item[0])


def _has_lists(table: SourceTable, user: list[int], item: int, time: list[int]) -> bool:
    """An id may hold a comma or a space, so joined text alone is not enough."""
    if not (block := table.first_block([item])):
        return False
    items = block[0].values
    if not values.is_text(items):
        return values.is_list(items)
    if _are_most(items, _BRACKETED):
        return True
    if not values.separator_in(items):
        return False
    if is_named_as_list(table.names[item]):
        return True
    counts = values.ListParser(None).split(block[0])[1]
    if time:
        times = table.first_block(time)[0]
        return values.is_list(times.values) or _is_parallel(times, counts)
    # Where users have many rows, 1,682 is one number.
    users = table.first_block(user)[0].values if user else items
    has_a_row_each = not values.is_list(users) and 2 * len(pc.unique(users)) > len(users)
    return has_a_row_each and _are_most(items.filter(counts > 1), _JOINED_NUMBERS)


@dataclass(kw_only=True)
class EventLists(SourceTable):
    """A column with a value for each item is split as the items are. Any other value is repeated for each."""

    rows: SourceTable
    user: list[int]
    item: int

    @classmethod
    def of(cls, rows: SourceTable, user: list[int], item: int) -> Self:
        layout = f"{rows.layout}, with a row of lists for each user"
        return cls(
            source=rows.source, layout=layout, names=rows.names, notes=rows.notes, rows=rows, user=user, item=item
        )

    @property
    def header_place(self) -> str:
        return self.rows.header_place

    def read(self, columns: Sequence[int]) -> Blocks:
        wanted = list(dict.fromkeys([self.item, *columns]))
        item_parser = values.ListParser(None)
        parsers: dict[int, values.ListParser | None] = dict.fromkeys(self.user)
        idle, first_idle = 0, ""
        for lists, *others in self.rows.read(wanted):
            items, counts = item_parser.split(lists)
            if not counts.all():
                idle += (counts == 0).sum()
                first_idle = first_idle or f"{lists.place} {lists.numbers[counts.argmin()]}"
            if not counts.any():
                continue
            events = {self.item: items}
            for column, cells in zip(wanted[1:], others, strict=True):
                # Rows of one item do not show which columns hold lists.
                if column not in parsers and (counts > 1).any():
                    is_joined = _is_parallel(cells, counts) or _are_most(
                        cells.values.filter(counts > 1), _JOINED_NUMBERS
                    )
                    parsers[column] = values.ListParser(None) if is_joined else None
                events[column] = self._for_each_item(column, cells, counts, parsers.get(column))
            yield [events[column] for column in columns]
        if idle:
            self.note(f"{idle:,} rows have no items and are left out, first at {first_idle}.")

    def _for_each_item(self, column: int, cells: Cells, counts: np.ndarray, parser: values.ListParser | None) -> Cells:
        if not parser and not values.is_list(cells.values) and not _are_most(cells.values, _BRACKETED):
            rows = np.repeat(np.arange(len(counts)), counts)
            return replace(cells, values=cells.values.take(rows), numbers=cells.numbers[rows])
        flat, lengths = (parser or values.ListParser(None)).split(cells)
        if (is_uneven := lengths != counts).any():
            problem = (
                f"has {lengths[is_uneven][0]} values for {counts[is_uneven][0]} items. "
                "Give one for each item, or name another column in data.columns"
            )
            cells.refuse_first(is_uneven, f"in {self.names[column]!r}, the list", problem, ColumnsError)
        return flat


def _is_parallel(cells: Cells, counts: np.ndarray) -> bool:
    """Whether most cells are text that splits into as many values as their row has items."""
    several = counts > 1
    if (
        not values.is_text(cells.values)
        or not several.any()
        or _are_most(cells.values.filter(several), _DATE_AND_CLOCK)
    ):
        return False
    fits = values.ListParser(None).split(cells)[1] == counts
    return bool(min(fits.mean(), fits[several].mean()) > 0.5)


def _are_most(cells: pa.Array, pattern: str) -> bool:
    if not values.is_text(cells):
        return False
    return bool(2 * pc.match_substring_regex(cells, pattern).true_count > pc.not_equal(cells, "").true_count)

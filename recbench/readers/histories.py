"""Converts a table of interactions to users' histories."""

from itertools import pairwise
from typing import Any

import numpy as np

from recbench.readers import values
from recbench.readers.cache import ArrayWriter
from recbench.readers.columns import INTERACTION_PARTS, InteractionColumns, find_column, require_distinct
from recbench.readers.numbering import Numbering
from recbench.readers.table import Table
from recbench.readers.times import Clock

# These stay in the processor's cache, so the time grows linearly with the rows. Their users fit in 16 bits.
_ROWS_SORTED_AT_ONCE = 2**14


def convert_histories(table: Table, columns: InteractionColumns, arrays: ArrayWriter) -> dict[str, Any]:
    """Writes the arrays of Histories, and returns its other fields."""
    parts = INTERACTION_PARTS if table.has_times else INTERACTION_PARTS[:2]
    positions = [find_column(table, part, getattr(columns, part)) for part in parts]
    require_distinct(table, positions)

    user_blocks: list[np.ndarray] = []
    item_blocks: list[np.ndarray] = []
    tick_blocks: list[np.ndarray] = []
    users, items = Numbering(user_blocks.append), Numbering(item_blocks.append)
    clock = Clock(columns.time_format, table.notes)
    is_empty = True
    for user_cells, item_cells, *time_cells in table.read_ahead(positions):
        users.add(values.ids(user_cells, "the user"))
        items.add(values.ids(item_cells, "the item"))
        tick_blocks += map(clock.ticks, time_cells)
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
        arrays.append("seconds", (ticks[by_time] // clock.ticks_a_second).astype(np.int64))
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

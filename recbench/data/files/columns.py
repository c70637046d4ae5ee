"""Which columns of a table play which part."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from recbench.data.files.tables import ColumnsError, SourceTable, quoted
from recbench.errors import suggest

INTERACTION_PARTS = ("user", "item", "time")

# For each part, its usual names, and then those that count only if none of the usual ones is there.
_COMMON_NAMES = {
    "user": ("userid user uid", "customerid customer visitorid reviewerid memberid accountid useridx", "sessionid"),
    "item": (
        "itemid item iid movieid",
        "productid product movie asin sku articleid videoid songid trackid bookid businessid contentid itemidx",
        "parentasin",
    ),
    "time": (
        "timestamp time ts datetime date",
        "eventtime eventtimestamp eventdate createdat unixtime unixreviewtime timems timestampms epoch tdat",
    ),
    "label": ("label", "click clicked isclick clk", "target y"),
}
_NAMES_LISTED = 12


@dataclass(frozen=True)
class InteractionColumns:
    """Each column by its name, or by its position from 1. One that is not given is found by its common names.

    Args:
        user: The column of users' ids.
        item: The column of items' ids.
        time: The column that orders a user's items.
        time_format: `s`, `ms`, `us` or `ns` since 1970, or a pattern such as `%d/%m/%Y %H:%M`.
    """

    user: int | str | None = None
    item: int | str | None = None
    time: int | str | None = None
    time_format: str | None = None


@dataclass(frozen=True)
class ClickColumns:
    """Names from the file's header. Columns that are not named are found by their common names, or by type."""

    label: str | None = None
    dense: tuple[str, ...] | None = None
    categorical: tuple[str, ...] | None = None


Columns = InteractionColumns | ClickColumns


def plain_name(name: str) -> str:
    """Names are compared in lower case, without punctuation or RecBole's `:type`."""
    return re.sub(r":(token|float)(_seq)?\s*$|[\W_]", "", name.lower())


def candidates(names: Sequence[str], part: str, chosen: int | str | None = None) -> list[int]:
    """The columns that could play the part, by the user's choice or else by their names."""
    if isinstance(chosen, int):
        return [chosen - 1] if 1 <= chosen <= len(names) else []
    if chosen in names:
        return [column for column, name in enumerate(names) if name == chosen]
    plain = [plain_name(name) for name in names]
    for wanted in map(str.split, _COMMON_NAMES[part]) if chosen is None else [[plain_name(chosen)]]:
        if found := [column for column, name in enumerate(plain) if name and name in wanted]:
            return found
    return []


def find_column(table: SourceTable, part: str, chosen: int | str | None) -> int:
    found = candidates(table.names, part, chosen)
    if len(found) == 1:
        return found[0]
    if found:
        problem = (
            f"several columns could be the {part}: {listed([table.names[column] for column in found])}. "
            f"Rename all but one, or choose with data.columns.{part}."
        )
    elif isinstance(chosen, int):
        problem = f"data.columns.{part} is {chosen}, but the columns are numbered from 1 to {len(table.names)}."
    elif chosen is not None:
        problem = f"there is no column {chosen!r} for data.columns.{part}. {suggest(chosen, table.names)}"
    else:
        problem = (
            f"none of the columns {listed(table.names)} is named as the {part}. "
            f"Call it {part!r}, or give its name in data.columns.{part}."
        )
    raise ColumnsError(f"{table.header_place}: {problem}")


def require_distinct(table: SourceTable, columns: Sequence[int]) -> None:
    if twice := [column for column in set(columns) if columns.count(column) > 1]:
        raise ColumnsError(f"{table.header_place}: {table.names[twice[0]]!r} is used twice. Check data.columns.")


def listed(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_LISTED} more" if len(names) > _NAMES_LISTED else ""
    return ", ".join(map(quoted, names[:_NAMES_LISTED])) + more

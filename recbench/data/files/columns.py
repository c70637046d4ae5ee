"""What a user can say about a table's columns, and how a column is found by its name."""

import math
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
_LIST = "sequence|seq|history|hist|list"
_NAMES_LISTED = 12


@dataclass(frozen=True)
class InteractionColumns:
    """Each column by its name, or by its position from 1. Only the user, item and time are found by common names.

    Args:
        user: The column of users' ids.
        item: The column of items' ids.
        time: The column that orders a user's items, or `false` to keep the file's order.
        time_format: `s`, `ms`, `us` or `ns` since 1970, or a pattern such as `%d/%m/%Y %H:%M`.
        label: The column of outcomes to predict, or several, with a task for each.
        threshold: A label at or above this is positive. Without it or `positive`, labels must be 0 or 1.
        positive: The label column holds actions, and each of these values is a task.
        action: The column that says what the user did with the item. It may be the label's.
        user_features: Categorical columns about the user. Those of the user's first event count.
        event_features: Categorical columns about each event, which are known before its outcome.
    """

    user: int | str | None = None
    item: int | str | None = None
    time: bool | int | str | None = None
    time_format: str | None = None
    label: int | str | tuple[int | str, ...] | None = None
    threshold: float | None = None
    positive: str | tuple[int | float | str, ...] | None = None
    action: int | str | None = None
    user_features: str | tuple[int | str, ...] = ()
    event_features: str | tuple[int | str, ...] = ()

    def __post_init__(self) -> None:
        if self.time is True:
            raise ColumnsError("data.columns.time is a column's name or position, or false for none. It is not true.")
        if self.threshold is not None and self.positive is not None:
            raise ColumnsError("data.columns has both threshold and positive. Give the one that fits the label.")
        if (self.threshold is not None or self.positive is not None) and not several(self.label):
            raise ColumnsError("A threshold or positive values need a label. Name its column in data.columns.label.")
        if self.threshold is not None and not math.isfinite(self.threshold):
            raise ColumnsError(f"data.columns.threshold must be a finite number, not {self.threshold}.")
        if self.positive is not None and (len(several(self.label)) > 1 or not self.positive):
            raise ColumnsError("data.columns.positive lists one or more values of a single label column.")


@dataclass(frozen=True)
class ClickColumns:
    """Names from the file's header. Unless both `dense` and `categorical` are given, the other features are guessed.

    Args:
        label: The column of 0 and 1 to predict, or several, with a task for each.
        dense: The columns of numbers.
        categorical: The columns of ids.
        bags: The columns with any number of ids in a cell, as a list or as joined text such as `a^b`.
        bag_separator: What joins those ids, if it is not to be found from the text. It may be given by column.
        id_weights: For a bag, the column that has a weight for each of its ids.
        weight: The column of the samples' weights.
        ignore: Columns to leave out.
        keys: Columns such as a request's id, which are not features, and which predictions carry.
        verbatim: Take a categorical cell as it is written: `NA` and `7.0` are ids, and `1|2` is one unless in `bags`.
    """

    label: str | tuple[str, ...] | None = None
    dense: tuple[str, ...] | None = None
    categorical: tuple[str, ...] | None = None
    bags: str | tuple[str, ...] | None = None
    bag_separator: str | dict[str, str] | None = None
    id_weights: dict[str, str] | None = None
    weight: str | None = None
    ignore: str | tuple[str, ...] = ()
    keys: str | tuple[str, ...] = ()
    verbatim: bool = False

    def __post_init__(self) -> None:
        given = self.bag_separator
        if "" in (given.values() if isinstance(given, dict) else [given]):
            raise ColumnsError("data.columns.bag_separator is empty. Give the text between two ids, such as ^.")

    def separator_of(self, name: str) -> str | None:
        if not isinstance(self.bag_separator, dict):
            return self.bag_separator
        return next((each for bag, each in self.bag_separator.items() if plain_name(bag) == plain_name(name)), None)


@dataclass(frozen=True)
class Format1Columns(ClickColumns):
    """As they were read for checkpoints of format 1, which took no flag for a second label."""

    verbatim: bool = True


Columns = InteractionColumns | ClickColumns


def several(given: float | str | Sequence[float | str] | None) -> list:
    """A setting that takes one value or many, as a list."""
    return [] if given is None else [given] if isinstance(given, int | float | str) else list(given)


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
    if chosen is None and part in ("item", "time") and len(names) > 1:
        singular = [_singular(name) if is_named_as_list(name) else "" for name in names]
        # Beside single items, `times` is more likely a count.
        if any(singular) and (candidates(singular, "item") or "times" not in plain):
            return candidates(singular, part)
    return []


def is_named_as_list(name: str) -> bool:
    return name.endswith("_seq") or _singular(name) != plain_name(name)


def _singular(name: str) -> str:
    """`sequence_item_ids` and `item_id_list` become `itemid`."""
    plain = plain_name(name)
    return "item" if re.fullmatch(_LIST, plain) else re.sub(rf"^({_LIST})|s?({_LIST})$|(?<=..)s$", "", plain)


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

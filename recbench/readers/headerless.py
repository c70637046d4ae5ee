"""The layouts that have no header. Each function returns None if the sample is not of its layout."""

import re
from collections import Counter
from collections.abc import Sequence

from recbench.readers.columns import plain_name
from recbench.readers.delimited import Delimited
from recbench.readers.item_lines import SEPARATORS, ItemLines
from recbench.readers.sample import Sample, filled, is_time
from recbench.readers.table import Table, quoted
from recbench.readers.text import Line

_LABEL = re.compile(r"[01](\.0*)?([eE]\+?0+)?")
_CRITEO_DENSE, _CRITEO_CATEGORICAL = 13, 26
CRITEO_FEATURES = [f"I{n + 1}" for n in range(_CRITEO_DENSE)] + [f"C{n + 1}" for n in range(_CRITEO_CATEGORICAL)]


def criteo(sample: Sample) -> Table | None:
    rows = [row for row in sample.rows if _LABEL.fullmatch(row[0]) and len(row) > 1 + _CRITEO_DENSE]
    if sample.delimiter == " " or not _are_most(rows, sample):
        return None
    table = named(sample, "Criteo's click log", ["label", *CRITEO_FEATURES])
    table.ragged = True
    if (widest := max(map(len, rows))) <= len(CRITEO_FEATURES):
        table.notes.append(
            f"It is read as Criteo's, with {_CRITEO_DENSE} dense columns, though its first rows have at most "
            f"{widest} of the {1 + len(CRITEO_FEATURES)} fields. Add a header if it is not."
        )
    return table


def ratings(sample: Sample) -> Table | None:
    """MovieLens's user, item, rating and time. Between spaces, four small numbers are a user and three items."""
    rows = [row for row in sample.rows if len(filled(row)) == 4 and re.fullmatch(r"[0-5]([.,]\d+)?", row[2])]
    if sample.delimiter == " ":
        rows = [row for row in rows if is_time(row[3])]
    if not _are_most(rows, sample):
        return None
    layout = "MovieLens's ratings.dat" if sample.delimiter == "::" else "MovieLens's u.data"
    table = named(sample, layout, ["user", "item", "rating", "time"])
    if not all(row[0].isdigit() and row[1].isdigit() and is_time(row[3]) for row in rows):
        table.notes.append("It has no header, and is read as user, item, rating and time. Add one if it is not.")
    return table


def pairs(sample: Sample) -> Table | None:
    """SASRec's layout, in which a user has a line for each item."""
    rows = [row for row in sample.rows if len(row) == 2]
    if sample.usual_width() != 2 or not sample.is_regular or len({user for user, _ in rows}) == len(rows):
        return None
    if not all(re.fullmatch(r"\S+", item) and not is_time(item) for _, item in rows[len(rows) // 2 :]):
        return None
    table = named(sample, "a user and an item on each line", ["user", "item"])
    table.has_times = False
    table.notes.append("It has no header, and each line is read as a user and an item, oldest first.")
    return table


def announced_item_lines(sample: Sample) -> Table | None:
    """Under a line such as `user,items`, which names no third column."""
    first = sample.lines[0]
    if not re.fullmatch(r"(userid|user|uid)(items|itemids|itemidlist|sequence|history)", plain_name(first.text)):
        return None
    return ItemLines(source=sample.source, first_line=first.number + 1, numbered=False)


def item_lines(sample: Sample) -> Table | None:
    rows = [re.findall(rf"[^\s{re.escape(SEPARATORS)}]+", line.text) for line in sample.lines]
    start = next((index for index, row in enumerate(rows) if _is_like_ids(row)), len(rows))
    if 2 * sum(map(_is_like_ids, rows[start:])) <= len(rows) - start or start > 4 * (len(rows) - start):
        start = next((index for index, line in enumerate(sample.lines) if not line.text.startswith("#")), 0)
        if not all(re.fullmatch(r"[\w:/@.=+-]*[\w=:]", word) for row in rows[start:] for word in row):
            return None  # Prose, rather than ids that are words.
    users, items = (
        [word for row in rows[start:] for word in row[:1]],
        [word for row in rows[start:] for word in row[1:]],
    )
    is_numbered = all(sum(map(str.isdigit, ids)) > len(ids) / 2 for ids in (users, items))
    if _is_table(sample, rows[start:]):
        return None
    table = ItemLines(source=sample.source, first_line=sample.lines[start].number, numbered=is_numbered)
    table.notes += _skipped(sample.lines[:start])
    if not is_numbered:
        table.notes.append("It has no header, and each line is read as a user and that user's items.")
    return table


def named(sample: Sample, layout: str, names: Sequence[str]) -> Delimited:
    """A broken first row must not pass for a title, so a title has to be unlike a row, and is reported."""
    most_cells = 2 if sample.rows[-1][0].isdigit() and len(names) > 2 else 1

    def is_title(row: list[str]) -> bool:
        is_short = len(filled(row)) <= most_cells and not any(map(str.isdigit, row[1:]))
        return row[0].startswith("# ") or (is_short and bool(re.match(r"\D", row[0])))

    start = next((index for index, row in enumerate(sample.rows) if not is_title(row)), 0)
    table = sample.table(layout, names, sample.lines[start].number)
    table.notes += _skipped(sample.lines[:start])
    return table


def _are_most(rows: list[list[str]], sample: Sample) -> bool:
    return bool(rows) and 2 * len(rows) >= sum(len(filled(row)) > 2 for row in sample.rows)


def _is_like_ids(words: list[str]) -> bool:
    return bool(words) and (
        words[0][0].isdigit() or 2 * sum(bool(re.search(r"\d", word)) for word in words) > len(words)
    )


def _is_table(sample: Sample, rows: list[list[str]]) -> bool:
    """Histories of one length are rare, and believed only between spaces, and with nothing like a time in them."""
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if sample.delimiter == "::" or width < 2:
        return True
    has_a_cell_for_each = sample.delimiter != " " and len(filled(sample.rows[-1])) == len(rows[-1])
    has_time = width < 8 and any(map(is_time, rows[-1][1:])) and not all(map(is_time, rows[-1][1:]))
    return 2 * count > len(rows) and (has_time or (has_a_cell_for_each and count >= 0.8 * len(rows)))


def _skipped(titles: list[Line]) -> list[str]:
    return [f"Line {line.number}, {quoted(line.text)}, is taken for a title and skipped." for line in titles]

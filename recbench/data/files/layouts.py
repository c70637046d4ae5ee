"""Tells a file's layout from its first lines, never from its name.

`recognise` tries the layouts in turn. The function of each returns None if the lines are not of that layout.
"""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from recbench.data.files.columns import INTERACTION_PARTS, Columns, candidates, plain_name, several
from recbench.data.files.source import Line, Source, first_lines, starts_with
from recbench.data.files.tables import (
    ITEM_SEPARATORS,
    PARQUET_MAGIC,
    ColumnsError,
    Delimited,
    ItemLines,
    Parquet,
    SourceTable,
    quoted,
)
from recbench.data.files.values import NUMBER
from recbench.errors import UsageError

Format = Literal[
    "csv", "tsv", "tsv_unquoted", "parquet", "jsonl", "lists", "criteo", "movielens", "item_lines", "pairs"
]

_DELIMITERS = {"::": "'::'", "\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
_TIME = re.compile(r"\d{9,19}(\.\d+)?$|\d\.\d+[eE]\+?\d+$|\d+[-/.]\w+[-/.]\d|.*\d:\d\d")
_LABEL = re.compile(r"[01](\.0*)?([eE]\+?0+)?")
_CRITEO_DENSE, _CRITEO_CATEGORICAL = 13, 26
_CRITEO_FEATURES = [f"I{n + 1}" for n in range(_CRITEO_DENSE)] + [f"C{n + 1}" for n in range(_CRITEO_CATEGORICAL)]
_LINES_SEARCHED_FOR_HEADER = 50
_MOST_COLUMNS_SEARCHED = 5000


@dataclass(frozen=True)
class Preview:
    """A file's first lines, split at one delimiter."""

    source: Source
    lines: list[Line]
    delimiter: str

    @cached_property
    def rows(self) -> list[list[str]]:
        return [[cell.strip() for cell in self._split(line.text)] for line in self.lines]

    @property
    def layout(self) -> str:
        return f"a table separated by {_DELIMITERS[self.delimiter]}"

    @property
    def is_regular(self) -> bool:
        """Whether the rows have one width, but for titles and a few broken ones."""
        width = self.usual_width()
        return sum(len(row) == width for row in self.rows) >= 0.8 * len(self.rows)

    def usual_width(self, start: int = 0) -> int:
        """Ties go to the later rows, as titles come first."""
        widths = Counter(len(row) for row in reversed(self.rows[start:]))
        return widths.most_common(1)[0][0] if widths else 0

    def table(self, layout: str, names: Sequence[str], first_line: int) -> Delimited:
        """If a delimiter ends each row, that makes one more column, without a name."""
        start = sum(line.number < first_line for line in self.lines)
        if self.usual_width(start) == len(names) + 1 and not any(any(row[len(names) :]) for row in self.rows[start:]):
            names = [*names, ""]
        return Delimited(
            source=self.source, layout=layout, names=names, delimiter=self.delimiter, first_line=first_line
        )

    def _split(self, text: str) -> list[str]:
        if len(self.delimiter) > 1 or '"' not in text:
            return text.split(self.delimiter)
        return next(csv.reader([text[: csv.field_size_limit()]], delimiter=self.delimiter))


def recognise(source: Source, columns: Columns | None, format: Format | None = None) -> SourceTable:
    if format is not None:
        raise UsageError(f"{source} cannot be read as {format}: only its content can tell its layout.")
    with source.open() as file:
        is_parquet = starts_with(file, PARQUET_MAGIC)
    if is_parquet:
        return Parquet.of(source)
    lines = first_lines(source)
    if not lines:
        raise UsageError(f"{source} is empty: it has no header and no rows.")
    previews = [Preview(source, lines, delimiter) for delimiter in _DELIMITERS]
    # The first delimiter that most lines have twice, else once. Spaces come last, as they also occur within fields.
    preview = max(previews, key=lambda each: min(each.usual_width(), 2 if each.delimiter == " " else 3))

    if all(isinstance(getattr(columns, part, None), int) for part in INTERACTION_PARTS):
        names = [f"column {n + 1}" for n in range(preview.usual_width())]
        return _with_any_header(preview) or _without_header(preview, preview.layout, names)
    table = (
        _announced_item_lines(preview)
        or _with_known_header(previews, columns)
        or _with_any_header(preview)
        or _criteo(preview)
        or _ratings(preview)
        or _pairs(preview)
        or _item_lines(preview)
    )
    if table is None:
        raise ColumnsError(
            f"{source}, line {lines[0].number}: there is no header that names the columns, and "
            f"{quoted(lines[0].text)} does not tell what they are. Start the file with a line such as "
            "`user,item,time` or `label,I1,C1`, or give positions, as in data.columns: {user: 1, item: 2, time: 3}."
        )
    return table


def _announced_item_lines(preview: Preview) -> SourceTable | None:
    """Under a line such as `user,items`, which names no third column."""
    first = preview.lines[0]
    if not re.fullmatch(r"(userid|user|uid)(items|itemids|itemidlist|sequence|history)", plain_name(first.text)):
        return None
    return ItemLines(source=preview.source, first_line=first.number + 1, numbered=False)


def _with_known_header(previews: list[Preview], columns: Columns | None) -> SourceTable | None:
    """The first line that names the most parts. A title can hold such words too, but seldom has the rows' width."""
    choices = {part: getattr(columns, part, None) for part in (*INTERACTION_PARTS, "label")}
    headers = []
    for preview in previews:
        for index, names in enumerate(preview.rows[:_LINES_SEARCHED_FOR_HEADER]):
            if not 2 <= len(names) <= _MOST_COLUMNS_SEARCHED or all(map(str.isdigit, names)):
                continue
            found = {part for part, name in choices.items() if candidates(names, part, _if_text(name))}
            is_complete = found >= set(INTERACTION_PARTS) or ("label" in found and not _is_like_row(names))
            fits = preview.usual_width(index + 1) in (len(names), len(names) + 1)
            if (is_complete and preview.delimiter != " ") or (fits and (is_complete or len(found) > 1)):
                is_named = is_complete and len(found) > 2
                headers.append(((is_named and preview.delimiter != " ", fits, is_complete, -index), preview, index))
    return _below_header(*max(headers, key=lambda header: header[0])[1:]) if headers else None


def _with_any_header(preview: Preview) -> SourceTable | None:
    """A row of words above rows with numbers. If its names are of no use, the message that says so lists them."""
    width = preview.usual_width()
    index, names = next((index, row) for index, row in enumerate(preview.rows) if len(row) == width)
    is_words = all(names[1:-1]) and not any(re.search(r"^\W?\d", name) for name in names)
    has_numbers = any(_is_number_or_time(cell) for row in preview.rows[index + 1 :] for cell in row)
    is_table = width > 1 and preview.is_regular
    return _below_header(preview, index) if is_table and is_words and has_numbers else None


def _below_header(preview: Preview, index: int) -> SourceTable:
    names, line = preview.rows[index], preview.lines[index].number
    for above, row in zip(preview.lines[:index], preview.rows, strict=False):
        if len(row) == len(names) > 2 and _is_like_row(row):
            raise UsageError(
                f"{preview.source}, line {above.number} looks like a row, but is above the header on line {line}. "
                "Move or remove it."
            )
    is_recbole = all(re.search(r":(token|float)(_seq)?$", name) for name in names)
    table = preview.table("RecBole's atomic file" if is_recbole else preview.layout, names, line + 1)
    table.header_line = line
    table.ragged = [name.upper() for name in names[1:]] == _CRITEO_FEATURES
    return table


def _criteo(preview: Preview) -> SourceTable | None:
    rows = [row for row in preview.rows if _LABEL.fullmatch(row[0]) and len(row) > 1 + _CRITEO_DENSE]
    if preview.delimiter == " " or not _are_most(rows, preview):
        return None
    table = _without_header(preview, "Criteo's click log", ["label", *_CRITEO_FEATURES])
    table.ragged = True
    if (widest := max(map(len, rows))) <= len(_CRITEO_FEATURES):
        table.notes.append(
            f"It is read as Criteo's, with {_CRITEO_DENSE} dense columns, though its first rows have at most "
            f"{widest} of the {1 + len(_CRITEO_FEATURES)} fields. Add a header if it is not."
        )
    return table


def _ratings(preview: Preview) -> SourceTable | None:
    """MovieLens's user, item, rating and time. Between spaces, four small numbers are a user and three items."""
    rows = [row for row in preview.rows if len(_filled(row)) == 4 and re.fullmatch(r"[0-5]([.,]\d+)?", row[2])]
    if preview.delimiter == " ":
        rows = [row for row in rows if _is_time(row[3])]
    if not _are_most(rows, preview):
        return None
    layout = "MovieLens's ratings.dat" if preview.delimiter == "::" else "MovieLens's u.data"
    table = _without_header(preview, layout, ["user", "item", "rating", "time"])
    if not all(row[0].isdigit() and row[1].isdigit() and _is_time(row[3]) for row in rows):
        table.notes.append("It has no header, and is read as user, item, rating and time. Add one if it is not.")
    return table


def _pairs(preview: Preview) -> SourceTable | None:
    """SASRec's layout, in which a user has a line for each item."""
    rows = [row for row in preview.rows if len(row) == 2]
    if preview.usual_width() != 2 or not preview.is_regular or len({user for user, _ in rows}) == len(rows):
        return None
    if not all(re.fullmatch(r"\S+", item) and not _is_time(item) for _, item in rows[len(rows) // 2 :]):
        return None
    table = _without_header(preview, "a user and an item on each line", ["user", "item"])
    table.has_times = False
    table.notes.append("It has no header, and each line is read as a user and an item, oldest first.")
    return table


def _item_lines(preview: Preview) -> SourceTable | None:
    rows = [re.findall(rf"[^\s{re.escape(ITEM_SEPARATORS)}]+", line.text) for line in preview.lines]
    start = next((index for index, row in enumerate(rows) if _is_like_ids(row)), len(rows))
    if 2 * sum(map(_is_like_ids, rows[start:])) <= len(rows) - start or start > 4 * (len(rows) - start):
        start = next((index for index, line in enumerate(preview.lines) if not line.text.startswith("#")), 0)
        if not all(re.fullmatch(r"[\w:/@.=+-]*[\w=:]", word) for row in rows[start:] for word in row):
            return None  # Prose, rather than ids that are words.
    users, items = (
        [word for row in rows[start:] for word in row[:1]],
        [word for row in rows[start:] for word in row[1:]],
    )
    is_numbered = all(sum(map(str.isdigit, ids)) > len(ids) / 2 for ids in (users, items))
    if _is_table(preview, rows[start:]):
        return None
    table = ItemLines(source=preview.source, first_line=preview.lines[start].number, numbered=is_numbered)
    table.notes += _skipped(preview.lines[:start])
    if not is_numbered:
        table.notes.append("It has no header, and each line is read as a user and that user's items.")
    return table


def _without_header(preview: Preview, layout: str, names: Sequence[str]) -> Delimited:
    """A broken first row must not pass for a title, so a title has to be unlike a row, and is reported."""
    most_cells = 2 if preview.rows[-1][0].isdigit() and len(names) > 2 else 1

    def is_title(row: list[str]) -> bool:
        is_short = len(_filled(row)) <= most_cells and not any(map(str.isdigit, row[1:]))
        return row[0].startswith("# ") or (is_short and bool(re.match(r"\D", row[0])))

    start = next((index for index, row in enumerate(preview.rows) if not is_title(row)), 0)
    table = preview.table(layout, names, preview.lines[start].number)
    table.notes += _skipped(preview.lines[:start])
    return table


def _skipped(titles: list[Line]) -> list[str]:
    return [f"Line {line.number}, {quoted(line.text)}, is taken for a title and skipped." for line in titles]


def _are_most(rows: list[list[str]], preview: Preview) -> bool:
    return bool(rows) and 2 * len(rows) >= sum(len(_filled(row)) > 2 for row in preview.rows)


def _is_table(preview: Preview, rows: list[list[str]]) -> bool:
    """Histories of one length are rare, and believed only between spaces, and with nothing like a time in them."""
    width, count = Counter(map(len, rows)).most_common(1)[0]
    if preview.delimiter == "::" or width < 2:
        return True
    has_a_cell_for_each = preview.delimiter != " " and len(_filled(preview.rows[-1])) == len(rows[-1])
    has_time = width < 8 and any(map(_is_time, rows[-1][1:])) and not all(map(_is_time, rows[-1][1:]))
    return 2 * count > len(rows) and (has_time or (has_a_cell_for_each and count >= 0.8 * len(rows)))


def _is_like_row(cells: list[str]) -> bool:
    """Numbered names, as in `label,0,1,2`, are not."""
    values = [cell for cell in cells if _is_number_or_time(cell)]
    is_numbered = len(values) > 1 and values in ([str(first + n) for n in range(len(values))] for first in (0, 1))
    return all(cells) and bool(values) and not is_numbered


def _is_like_ids(words: list[str]) -> bool:
    return bool(words) and (
        words[0][0].isdigit() or 2 * sum(bool(re.search(r"\d", word)) for word in words) > len(words)
    )


def _is_time(cell: str) -> bool:
    return bool(_TIME.match(cell))


def _is_number_or_time(cell: str) -> bool:
    return bool(re.match(NUMBER, cell)) or _is_time(cell)


def _filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def _if_text(choice: int | str | Sequence[int | str] | None) -> str | None:
    return next((each for each in several(choice) if isinstance(each, str)), None)

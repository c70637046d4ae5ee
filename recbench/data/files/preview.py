"""The first lines of a table of text, and where its header and its rows start."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from recbench.data.files.columns import (
    INTERACTION_PARTS,
    Columns,
    candidates,
    listed,
    plain_name,
    several,
)
from recbench.data.files.source import DataFile
from recbench.data.files.tables import quoted
from recbench.data.files.text import Delimited, Line
from recbench.data.files.values import NUMBER
from recbench.errors import UsageError

DELIMITERS = {"::": "'::'", "\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
_TIME = re.compile(r"\d{9,19}(\.\d+)?$|\d\.\d+[eE]\+?\d+$|\d+[-/.]\w+[-/.]\d|.*\d:\d\d")
LABEL = re.compile(r"[01](\.0*)?([eE]\+?0+)?")
CRITEO_DENSE, _CRITEO_CATEGORICAL = 13, 26
CRITEO_FEATURES = [f"I{n + 1}" for n in range(CRITEO_DENSE)] + [f"C{n + 1}" for n in range(_CRITEO_CATEGORICAL)]
_FEATURES = ("dense", "categorical", "bags")
_LINES_SEARCHED_FOR_HEADER = 50
_MOST_COLUMNS_SEARCHED = 5000


@dataclass(frozen=True)
class Preview:
    """A file's first lines, split at one delimiter."""

    source: DataFile
    lines: list[Line]
    delimiter: str
    has_quotes: bool = True

    @cached_property
    def rows(self) -> list[list[str]]:
        return [[cell.strip() for cell in self._split(line.text)] for line in self.lines]

    @property
    def layout(self) -> str:
        return f"a table separated by {DELIMITERS[self.delimiter]}"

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
            source=self.source,
            layout=layout,
            names=names,
            delimiter=self.delimiter,
            has_quotes=self.has_quotes,
            first_line=first_line,
            is_empty=start == len(self.lines),
        )

    def _split(self, text: str) -> list[str]:
        if len(self.delimiter) > 1 or '"' not in text or not self.has_quotes:
            return text.split(self.delimiter)
        return next(csv.reader([text[: csv.field_size_limit()]], delimiter=self.delimiter))


def likeliest(previews: list[Preview]) -> Preview:
    """The first delimiter that most lines have twice, else once. Spaces come last, as they also occur within fields."""
    return max(previews, key=lambda each: min(each.usual_width(), 2 if each.delimiter == " " else 3))


def with_known_header(previews: list[Preview], columns: Columns | None) -> Delimited | None:
    """The first line that names the most parts. A title can hold such words too, but seldom has the rows' width."""
    choices = {part: _name_of(getattr(columns, part, None)) for part in (*INTERACTION_PARTS, "label")}
    features = {plain_name(name) for kind in _FEATURES for name in several(getattr(columns, kind, None))}
    headers = []
    for preview in previews:
        for index, names in enumerate(preview.rows[:_LINES_SEARCHED_FOR_HEADER]):
            if not 2 <= len(names) <= _MOST_COLUMNS_SEARCHED or (index and all(map(str.isdigit, names))):
                continue
            found = {part: each for part, name in choices.items() if (each := candidates(names, part, name))}
            fits = preview.usual_width(index + 1) in (len(names), len(names) + 1)
            is_last = index + 1 == len(preview.rows)
            is_complete = (
                set(found) >= set(INTERACTION_PARTS)
                or ("label" in found and (not _is_like_row(names) or _has_labels(preview, index, found["label"][0])))
                or (bool(features) and features <= set(map(plain_name, names)))
            )
            if (is_complete and preview.delimiter != " ") or ((fits or is_last) and (is_complete or len(found) > 1)):
                is_named = is_complete and len(found) > 2
                headers.append(((is_named and preview.delimiter != " ", fits, is_complete, -index), preview, index))
    return below_header(*max(headers, key=lambda header: header[0])[1:]) if headers else None


def _has_labels(preview: Preview, header: int, column: int) -> bool:
    """Whether the rows below have 0 or 1 in that column. Then the names beside it may be numbers."""
    rows = [row for row in preview.rows[header + 1 :] if len(row) > column]
    return 2 * sum(bool(LABEL.fullmatch(row[column])) for row in rows) > len(rows)


def with_any_header(preview: Preview, needs_numbers: bool = True) -> Delimited | None:
    """A row of words above rows with numbers. If its names are of no use, the message that says so lists them."""
    width = preview.usual_width()
    index, names = next((index, row) for index, row in enumerate(preview.rows) if len(row) == width)
    is_words = all(names[1:-1]) and not any(re.search(r"^\W?\d", name) for name in names)
    has_numbers = any(_is_number_or_time(cell) for row in preview.rows[index + 1 :] for cell in row)
    is_table = width > 1 and preview.is_regular
    return below_header(preview, index) if is_table and is_words and (has_numbers or not needs_numbers) else None


def with_header_like(model: Delimited, previews: list[Preview]) -> Delimited:
    """The first line with most of another file's names."""
    wanted = set(map(plain_name, model.names)) - {""}
    for each in previews:
        shared = [len(wanted & set(map(plain_name, row))) for row in each.rows[:_LINES_SEARCHED_FOR_HEADER]]
        index = shared.index(max(shared))
        if 2 * shared[index] >= len(wanted) and not (shared[index] < len(wanted) and _is_like_row(each.rows[index])):
            return below_header(each, index)
    preview = previews[0]
    raise UsageError(
        f"{preview.source}, line {preview.lines[0].number}: {quoted(preview.lines[0].text)} is not a header like that "
        f"of {model.source}, which has {listed(model.names)}. Give it one, or leave the file out."
    )


def header_in(previews: list[Preview]) -> Delimited | None:
    """Above rows whose columns are known without it."""
    first = [replace(each, lines=each.lines[:3]) for each in previews]
    return with_known_header(first, None) or with_any_header(likeliest(first))


def below_header(preview: Preview, index: int) -> Delimited:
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
    table.ragged = any([name.upper() for name in names[labels:]] == CRITEO_FEATURES for labels in (0, 1))
    return table


def without_header(preview: Preview, layout: str, names: Sequence[str]) -> Delimited:
    """A broken first row must not pass for a title, so a title has to be unlike a row, and is reported."""
    most_cells = 2 if preview.rows[-1][0].isdigit() and len(names) > 2 else 1

    def is_title(row: list[str]) -> bool:
        is_short = len(filled_cells(row)) <= most_cells and not any(map(str.isdigit, row[1:]))
        return row[0].startswith("# ") or (is_short and bool(re.match(r"\D", row[0])))

    start = next((index for index, row in enumerate(preview.rows) if not is_title(row)), 0)
    table = preview.table(layout, names, preview.lines[start].number)
    table.notes += title_notes(preview.lines[:start])
    return table


def title_notes(titles: list[Line]) -> list[str]:
    return [f"Line {line.number}, {quoted(line.text)}, is taken for a title and skipped." for line in titles]


def _is_like_row(cells: list[str]) -> bool:
    """Numbered names, as in `label,0,1,2`, are not."""
    values = [cell for cell in cells if _is_number_or_time(cell)]
    is_numbered = len(values) > 1 and values in ([str(first + n) for n in range(len(values))] for first in (0, 1))
    return all(cells) and bool(values) and not is_numbered


def is_time(cell: str) -> bool:
    return bool(_TIME.match(cell))


def _is_number_or_time(cell: str) -> bool:
    return bool(re.match(NUMBER, cell)) or is_time(cell)


def filled_cells(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def _name_of(choice: int | str | Sequence[int | str] | None) -> str | None:
    return next((each for each in several(choice) if isinstance(each, str)), None)

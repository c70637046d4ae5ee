"""A file's first lines, split at one delimiter, to tell its layout by."""

import csv
import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from recbench.readers.delimited import Delimited
from recbench.readers.source import Source
from recbench.readers.text import Line
from recbench.readers.values import NUMBER

DELIMITERS = {"::": "'::'", "\t": "tabs", ",": "commas", ";": "semicolons", "|": "bars", " ": "spaces"}
_TIME = re.compile(r"\d{9,19}(\.\d+)?$|\d\.\d+[eE]\+?\d+$|\d+[-/.]\w+[-/.]\d|.*\d:\d\d")


@dataclass(frozen=True)
class Sample:
    source: Source
    lines: list[Line]
    delimiter: str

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
            source=self.source, layout=layout, names=names, delimiter=self.delimiter, first_line=first_line
        )

    def _split(self, text: str) -> list[str]:
        if len(self.delimiter) > 1 or '"' not in text:
            return text.split(self.delimiter)
        return next(csv.reader([text[: csv.field_size_limit()]], delimiter=self.delimiter))


def filled(row: list[str]) -> list[str]:
    return [cell for cell in row if cell]


def is_time(cell: str) -> bool:
    return bool(_TIME.match(cell))


def is_number_or_time(cell: str) -> bool:
    return bool(re.match(NUMBER, cell)) or is_time(cell)

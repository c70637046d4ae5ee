"""Tells a file's layout from its first lines, never from its name."""

import re

from recbench.errors import UsageError
from recbench.readers import headerless, parquet
from recbench.readers.columns import INTERACTION_PARTS, Columns, candidates
from recbench.readers.sample import DELIMITERS, Sample, is_number_or_time
from recbench.readers.source import Source, starts_with
from recbench.readers.table import Table, quoted
from recbench.readers.text import first_lines

_LINES_SEARCHED_FOR_HEADER = 50
_MOST_COLUMNS_SEARCHED = 5000


def recognise(source: Source, columns: Columns | None) -> Table:
    with source.open() as file:
        is_parquet = starts_with(file, parquet.MAGIC)
    if is_parquet:
        return parquet.Parquet.of(source)
    lines = first_lines(source)
    if not lines:
        raise UsageError(f"{source} is empty: it has no header and no rows.")
    samples = [Sample(source, lines, delimiter) for delimiter in DELIMITERS]
    # The first delimiter that most lines have twice, else once. Spaces come last, as they also occur within fields.
    sample = max(samples, key=lambda each: min(each.usual_width(), 2 if each.delimiter == " " else 3))

    if all(isinstance(getattr(columns, part, None), int) for part in INTERACTION_PARTS):
        names = [f"column {n + 1}" for n in range(sample.usual_width())]
        return _with_any_header(sample) or headerless.named(sample, sample.layout, names)
    table = (
        headerless.announced_item_lines(sample)
        or _with_known_header(samples, columns)
        or _with_any_header(sample)
        or headerless.criteo(sample)
        or headerless.ratings(sample)
        or headerless.pairs(sample)
        or headerless.item_lines(sample)
    )
    if table is None:
        raise UsageError(
            f"{source}, line {lines[0].number}: there is no header that names the columns, and "
            f"{quoted(lines[0].text)} does not tell what they are. Start the file with a line such as "
            "`user,item,time` or `label,I1,C1`, or give positions, as in data.columns: {user: 1, item: 2, time: 3}."
        )
    return table


def _with_known_header(samples: list[Sample], columns: Columns | None) -> Table | None:
    """The first line that names the most parts. A title can hold such words too, but seldom has the rows' width."""
    choices = {part: getattr(columns, part, None) for part in (*INTERACTION_PARTS, "label")}
    headers = []
    for sample in samples:
        for index, names in enumerate(sample.rows[:_LINES_SEARCHED_FOR_HEADER]):
            if not 2 <= len(names) <= _MOST_COLUMNS_SEARCHED or all(map(str.isdigit, names)):
                continue
            found = {part for part, name in choices.items() if candidates(names, part, _if_text(name))}
            is_complete = found >= set(INTERACTION_PARTS) or ("label" in found and not _is_like_row(names))
            fits = sample.usual_width(index + 1) in (len(names), len(names) + 1)
            if (is_complete and sample.delimiter != " ") or (fits and (is_complete or len(found) > 1)):
                is_named = is_complete and len(found) > 2
                headers.append(((is_named and sample.delimiter != " ", fits, is_complete, -index), sample, index))
    return _below_header(*max(headers, key=lambda header: header[0])[1:]) if headers else None


def _with_any_header(sample: Sample) -> Table | None:
    """A row of words above rows with numbers. If its names are of no use, the message that says so lists them."""
    width = sample.usual_width()
    index, names = next((index, row) for index, row in enumerate(sample.rows) if len(row) == width)
    is_words = all(names[1:-1]) and not any(re.search(r"^\W?\d", name) for name in names)
    has_numbers = any(is_number_or_time(cell) for row in sample.rows[index + 1 :] for cell in row)
    is_table = width > 1 and sample.is_regular
    return _below_header(sample, index) if is_table and is_words and has_numbers else None


def _below_header(sample: Sample, index: int) -> Table:
    names, line = sample.rows[index], sample.lines[index].number
    for above, row in zip(sample.lines[:index], sample.rows, strict=False):
        if len(row) == len(names) > 2 and _is_like_row(row):
            raise UsageError(
                f"{sample.source}, line {above.number} looks like a row, but is above the header on line {line}. "
                "Move or remove it."
            )
    is_recbole = all(re.search(r":(token|float)(_seq)?$", name) for name in names)
    table = sample.table("RecBole's atomic file" if is_recbole else sample.layout, names, line + 1)
    table.header_line = line
    table.ragged = [name.upper() for name in names[1:]] == headerless.CRITEO_FEATURES
    return table


def _is_like_row(cells: list[str]) -> bool:
    """Numbered names, as in `label,0,1,2`, are not."""
    values = [cell for cell in cells if is_number_or_time(cell)]
    is_numbered = len(values) > 1 and values in ([str(first + n) for n in range(len(values))] for first in (0, 1))
    return all(cells) and bool(values) and not is_numbered


def _if_text(choice: int | str | None) -> str | None:
    return choice if isinstance(choice, str) else None

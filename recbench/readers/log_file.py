"""Reads the user, item and time columns of a delimited text file."""

import codecs
import csv
import io
import re
import warnings
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recbench.errors import UsageError

# Names are compared in lower case, without punctuation or RecBole's `:type`.
_COLUMN_NAMES = {
    "user": ("userid", "user", "uid"),
    "item": ("itemid", "item", "iid", "movieid"),
    "time": ("timestamp", "time", "ts", "datetime", "date"),
}
_DELIMITERS = "\t,;|"
# As ids, these would merge unrelated rows into one user or item.
_MISSING = r"^(|NaN|nan|NULL|null|None|N/A|n/a|<NA>|\\N|#N/A|#[A-Z/0]+[!?])$"
_LINES_SEARCHED_FOR_HEADER = 50
_TICKS_A_SECOND = {"nanoseconds": 1e9, "microseconds": 1e6, "milliseconds": 1e3}
_EARLIEST_FINE_TIME = 1e8  # 1973. Counted in milliseconds and read as seconds, that would be the year 5138.


@dataclass(frozen=True)
class Interactions:
    """One entry for each row of the file. Users and items are numbered from 0, as they first appear."""

    users: np.ndarray
    items: np.ndarray
    seconds: np.ndarray


@dataclass(frozen=True)
class _Header:
    line: int
    delimiter: str
    width: int
    columns: dict[str, int]


def read_interactions(path: Path) -> Interactions:
    content = _read_as_utf8(path)
    header = _find_header(path, content)
    table = _parse(path, content, header)
    cells = [pc.utf8_trim_whitespace(column) for column in table.columns]
    is_empty = np.array([pc.equal(column, "").to_numpy() for column in cells])
    rows = np.flatnonzero(~is_empty.all(axis=0))
    if not len(rows):
        raise UsageError(f"{path} has a header but no rows.")

    def refuse_first(is_bad: np.ndarray, role: str, problem: str) -> None:
        if is_bad.any():
            row = rows[is_bad.argmax()]
            value = cells[header.columns[role]][row].as_py()
            raise UsageError(f"{path}, line {_line_of(content, header, row)}: the {role} {value!r} {problem}.")

    users, items, times = (cells[header.columns[role]].take(rows).combine_chunks() for role in _COLUMN_NAMES)
    for role, values in zip(_COLUMN_NAMES, (users, items, times), strict=True):
        is_missing = pc.match_substring_regex(values, _MISSING).to_numpy(zero_copy_only=False)
        refuse_first(is_missing, role, "is missing. Fill it in, or remove the row")
    ticks = _since_epoch(times)
    refuse_first(~np.isfinite(ticks), "time", "cannot be read. Use epoch seconds throughout, or ISO 8601 dates")
    user_numbers, item_numbers = (ids.dictionary_encode().indices.to_numpy() for ids in (users, items))
    return Interactions(user_numbers.astype(np.int64), item_numbers.astype(np.int64), _in_seconds(path, ticks))


def _read_as_utf8(path: Path) -> bytes:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise UsageError(f"Cannot read the data file {path}: {error.strerror}. Check DATA or --data.") from None
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        return content.decode(encoding).encode()
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UsageError(f"{path}, line {line}: this is not UTF-8 text. Unpack it, or save it as UTF-8.") from None


def _lines(content: bytes) -> io.TextIOWrapper:
    return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8")


def _find_header(path: Path, content: bytes) -> _Header:
    for line, text in enumerate(islice(_lines(content), _LINES_SEARCHED_FOR_HEADER), start=1):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([text[: csv.field_size_limit()]], delimiter=delimiter))
            names = [re.sub(r":\w+\s*$|[\W_]", "", cell.lower()) for cell in cells]
            found = {role: [name for name in known if name in names] for role, known in _COLUMN_NAMES.items()}
            if not all(found.values()):
                continue
            for role, (name, *others) in found.items():
                if others or names.count(name) > 1:
                    raise UsageError(f"{path}, line {line}: several columns could be the {role}. Rename all but one.")
            return _Header(line, delimiter, len(names), {role: names.index(found[role][0]) for role in found})
    raise UsageError(
        f"{path} has no header that names a user, an item and a time column. Start it with a line such as "
        "`user_id,item_id,timestamp`, separated as its rows are: by tabs, commas, semicolons or bars."
    )


def _parse(path: Path, content: bytes, header: _Header) -> pa.Table:
    """Every cell as text, so that ids such as 007 and 7 stay apart."""
    names = [str(column) for column in range(header.width)]
    try:
        return pyarrow.csv.read_csv(
            pa.BufferReader(content + b"\n"),
            pyarrow.csv.ReadOptions(skip_rows=header.line, column_names=names, use_threads=False),
            pyarrow.csv.ParseOptions(
                delimiter=header.delimiter,
                newlines_in_values=True,
                invalid_row_handler=lambda row: "error" if _has_data(row.text, header) else "skip",
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
    except pa.ArrowInvalid as error:
        for line, cells in _records(content, header):
            if len(cells) != header.width and _has_data("".join(cells), header):
                problem = f"has {len(cells)} fields, and the header {header.width}. Mend or remove it"
                raise UsageError(f"{path}, line {line} {problem}.") from None
        raise UsageError(f"Cannot read {path}: {error}") from None


def _has_data(text: str, header: _Header) -> bool:
    return bool(text.replace(header.delimiter, "").strip())


def _records(content: bytes, header: _Header) -> list[tuple[int, list[str]]]:
    """Rows with their line numbers, which pyarrow does not keep. Slow, so only for error messages."""
    reader = csv.reader(islice(_lines(content), header.line, None), delimiter=header.delimiter)
    try:
        return [(header.line + reader.line_num, cells) for cells in reader]
    except csv.Error as error:
        raise UsageError(f"The data file has an unclosed quote before line {reader.line_num}: {error}.") from None


def _line_of(content: bytes, header: _Header, row: int) -> int:
    return [line for line, cells in _records(content, header) if len(cells) == header.width][row]


def _since_epoch(times: pa.Array) -> np.ndarray:
    """NaN where a time is not of the same kind, number or date, as the first."""
    is_number = pc.match_substring_regex(times, r"^[+-]?\d+\.?\d*([eE][+-]?\d+)?$")
    if is_number[0].as_py():
        return pc.if_else(is_number, times, "nan").cast(pa.float64()).to_numpy()
    dates = pd.to_datetime(times.to_pandas(), format="ISO8601", utc=True, errors="coerce")
    return (dates - pd.Timestamp(0, tz="UTC")).dt.total_seconds().to_numpy()


def _in_seconds(path: Path, ticks: np.ndarray) -> np.ndarray:
    typical = np.median(ticks)
    for unit, per_second in _TICKS_A_SECOND.items():
        if typical / per_second >= _EARLIEST_FINE_TIME:
            warnings.warn(f"The times in {path} are too large for seconds, and are read as {unit}.", stacklevel=1)
            return ticks / per_second
    return ticks

"""From cells to ids, numbers, labels and times. A cell that is none of these is refused, with its line."""

import re
import warnings
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files.tables import Cells, ColumnsError
from recbench.errors import UsageError

NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"

_NO_VALUE = ["", "NaN", "nan", "NULL", "null", "None", "NA", "N/A", "n/a", "<NA>", "NaT", r"\N", "#N/A"]
_SPREADSHEET_ERRORS = ["#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"]
_LEAST_ROUNDED = 1e11  # Spreadsheets write numbers from here on with six digits and an exponent.
_LABELS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_EARLIEST_EPOCH = 1e8  # 1973. Counted in milliseconds and read as seconds, that would be the year 5138.
_SPREADSHEET_DAYS = range(32_874, 51_136)  # 1990 to 2040
_LONGEST_DATE = 100
_ISO = "ISO8601"
_PACKED_DAY = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_PACKED_DATES = {"%Y%m%d": rf"^{_PACKED_DAY}$", "%Y%m%d%H%M%S": rf"^{_PACKED_DAY}[0-2]\d[0-5]\d[0-5]\d$"}
_NOT_A_DATE = np.iinfo(np.int64).min  # NaT
_GIVE_FORMAT = "set data.columns.time_format to a unit such as ms, or a pattern such as %d/%m/%Y"


def is_text(values: pa.Array) -> bool:
    return bool(values.type == pa.string())


def is_missing(values: pa.Array) -> pa.Array:
    return pc.is_in(values, pa.array(_NO_VALUE)) if is_text(values) else values.is_null(nan_is_null=True)


def refuse_missing(cells: Cells, what: str) -> None:
    """As ids, these would merge unrelated rows into one user or item."""
    values = cells.values
    is_absent = pc.is_in(values, pa.array(_NO_VALUE + _SPREADSHEET_ERRORS)) if is_text(values) else is_missing(values)
    cells.refuse_first(is_absent, what, "is missing. Fill it in, or remove the row")


def ids(cells: Cells, what: str) -> pa.Array:
    refuse_missing(cells, what)
    values = cells.values
    if not is_text(values) or not any(sign in values.buffers()[2].to_pybytes() for sign in b".+"):
        return values
    # Integers that were written as floats, 12.0 or 1.2E+01, as happens to a column that has held a NaN.
    is_float = pc.match_substring_regex(values, r"^(\d+\.0|\d(\.\d+)?[eE]\+\d+)$")
    if not is_float.true_count:
        return values
    floats = pc.if_else(is_float, values, "0").cast(pa.float64())
    is_rounded = pc.and_(pc.match_substring(values, "+"), pc.greater_equal(floats, _LEAST_ROUNDED))
    cells.refuse_first(is_rounded, what, "was rounded by a spreadsheet. Export the column as text")
    is_whole = pc.and_(is_float, pc.and_(pc.equal(pc.floor(floats), floats), pc.less(floats, 2.0**53)))
    return pc.if_else(is_whole, pc.if_else(is_whole, floats, 0.0).cast(pa.int64()).cast(pa.string()), values)


def as_floats(values: pa.Array) -> np.ndarray:
    """NaN for what is not a number."""
    try:
        floats = values.cast(pa.float64(), safe=False)
    except pa.ArrowInvalid:
        floats = pc.if_else(pc.match_substring_regex(values, NUMBER), values, None).cast(pa.float64())
    except pa.ArrowNotImplementedError:
        return np.full(len(values), np.nan)
    return floats.to_numpy(zero_copy_only=False)


def dense_values(cells: Cells, name: str) -> np.ndarray:
    """NaN where one is missing."""
    is_absent = is_missing(cells.values)
    floats = as_floats(pc.if_else(is_absent, None, cells.values))
    cells.refuse_first(
        ~(np.abs(floats) <= np.finfo(np.float32).max) & ~np.asarray(is_absent),
        f"the dense column {name!r} has",
        "for a number. Write one such as 1234.5, leave it empty, or list the column in data.columns.categorical",
        ColumnsError,
    )
    return floats.astype(np.float32)


def labels(cells: Cells) -> np.ndarray:
    if is_text(cells.values):
        found = pc.index_in(pc.ascii_lower(cells.values), pa.array(list(_LABELS)))
        values = as_floats(pa.array(list(_LABELS.values())).take(found))
        if found.null_count:
            values = np.where(np.isnan(values), as_floats(cells.values), values)
    else:
        values = as_floats(cells.values)
    cells.refuse_first((values != 0) & (values != 1), "the label", "is neither 0 nor 1. Mend or remove the row")
    return values.astype(np.uint8)


class TimeParser:
    """Reads one column's blocks as ticks, which keep the order of events within a second.

    The first rows settle how the times are written, and every other row has to agree.
    """

    def __init__(self, time_format: str | None, notes: list[str]) -> None:
        if time_format is not None and time_format not in _TICKS_A_SECOND and "%" not in time_format:
            raise ColumnsError(f"{time_format!r} is not a format of times: {_GIVE_FORMAT}.")
        self._notes = notes
        self._is_guess = time_format is None
        self._format = time_format
        self.ticks_a_second = 1

    def ticks(self, cells: Cells) -> np.ndarray:
        refuse_missing(cells, "the time")
        values = cells.values
        if pa.types.is_date(values.type):
            values = values.cast(pa.timestamp("s"))
        if pa.types.is_timestamp(values.type):
            self.ticks_a_second = _TICKS_A_SECOND[values.type.unit]
            return values.cast(pa.int64()).to_numpy()
        self._format = self._format or self._guess_format(cells)
        self.ticks_a_second = _TICKS_A_SECOND.get(self._format, _TICKS_A_SECOND["ns"])
        if self._format in _TICKS_A_SECOND:
            return self._numbers(cells, self._format)
        ticks = _dates(values.cast(pa.string()), self._format)
        problem = f"cannot be read as a date in the format {self._format}. Mend it, or {_GIVE_FORMAT}"
        cells.refuse_first(ticks == _NOT_A_DATE, "the time", problem, ColumnsError)
        return ticks

    def _numbers(self, cells: Cells, unit: str) -> np.ndarray:
        try:
            ticks = cells.values.cast(pa.int64()).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            ticks = as_floats(cells.values)
        problem = f"cannot be read as {_UNIT_NAMES[unit]} since 1970. Write all times as such numbers, or all as dates"
        cells.refuse_first(~(np.abs(ticks) < 2.0**63), "the time", problem)
        if self._is_guess:
            seconds = ticks / self.ticks_a_second
            is_stray = (seconds >= 1000 * _EARLIEST_EPOCH) | ((ticks >= _EARLIEST_EPOCH) & (seconds < _EARLIEST_EPOCH))
            problem = f"is not in {_UNIT_NAMES[unit]}, as the first rows are. Use one unit, or {_GIVE_FORMAT}"
            cells.refuse_first(is_stray, "the time", problem, ColumnsError)
        return ticks

    def _guess_format(self, cells: Cells) -> str:
        if not (
            is_text(cells.values) or pa.types.is_integer(cells.values.type) or pa.types.is_floating(cells.values.type)
        ):
            raise UsageError(f"{cells.place} 1: the times are of type {cells.values.type}. Use numbers or timestamps.")
        texts = cells.values.cast(pa.string())
        if not re.match(NUMBER, texts[0].as_py()):
            return _guess_date_format(cells)
        for pattern, regex in _PACKED_DATES.items():
            if not pc.match_substring_regex(texts, regex).false_count:
                self._notes.append(f"The times are read as dates in the format {pattern}.")
                return pattern
        numbers = as_floats(texts)
        if np.nanmin(numbers) >= _SPREADSHEET_DAYS.start and np.nanmax(numbers) < _SPREADSHEET_DAYS.stop:
            problem = "could be a spreadsheet's count of days. Write it as a date, or set data.columns.time_format to s"
            cells.refuse_first(np.array([True]), "the time", problem, ColumnsError)
        typical = np.nanmedian(numbers)
        for unit in ("ns", "us", "ms"):
            if typical / _TICKS_A_SECOND[unit] >= _EARLIEST_EPOCH:
                self._notes.append(f"The times are too large for seconds, and are read as {_UNIT_NAMES[unit]}.")
                return unit
        return "s"


def _guess_date_format(cells: Cells) -> str:
    from pandas.tseries.api import guess_datetime_format

    first = cells.values[0].as_py()[:_LONGEST_DATE]
    if re.match(r"\d{4}-\d\d-\d\d", first) and _dates(cells.values[:1], _ISO)[0] != _NOT_A_DATE:
        return _ISO
    with warnings.catch_warnings(action="ignore"):  # It warns if the day is not where it was told to look.
        guesses = {guess_datetime_format(first, dayfirst=each) for each in (False, not re.match(r"\d{4}", first))}
    readings = {pattern: _dates(cells.values, pattern) for pattern in sorted(filter(None, guesses))}
    failures = {pattern: (ticks == _NOT_A_DATE).sum() for pattern, ticks in readings.items()}
    best = [pattern for pattern, count in failures.items() if count == min(failures.values())]
    if len(best) != 1:
        problem = f"could be {' or '.join(best)}" if best else "is neither a number nor a date"
        problem += f". Write it as 2024-01-31, or {_GIVE_FORMAT}"
        cells.refuse_first(np.array([True]), "the time", problem, ColumnsError)
    return best[0]


def _dates(texts: pa.Array, pattern: str) -> np.ndarray:
    """Nanoseconds since 1970. A date without a zone is in UTC."""
    if pattern == _ISO:  # pyarrow is ten times as fast as pandas, but wants a zone on all dates or on none.
        if pc.ends_with(texts, " UTC").true_count:
            texts = pc.replace_substring(texts, " UTC", "Z")
        for zone in (None, "UTC"):
            with suppress(pa.ArrowInvalid):
                texts[:1].cast(pa.timestamp("ns", zone))  # Failing on every row would be slow.
                return texts.cast(pa.timestamp("ns", zone)).cast(pa.int64()).to_numpy()

    import pandas as pd

    distinct = texts.dictionary_encode()
    try:
        dates = pd.to_datetime(distinct.dictionary.to_pandas(), format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise ColumnsError(
            f"data.columns.time_format is {pattern!r}, which is not a pattern of dates: {error}"
        ) from None
    dates = dates.where(dates.between(pd.Timestamp.min.tz_localize("UTC"), pd.Timestamp.max.tz_localize("UTC")))
    is_word = np.asarray(pc.is_in(distinct.dictionary, pa.array(["now", "today"])))  # pandas would read the clock.
    ticks = dates.dt.tz_localize(None).to_numpy("datetime64[ns]").view(np.int64)
    return np.where(is_word, _NOT_A_DATE, ticks)[distinct.indices.to_numpy()]

"""From cells to times: numbers since 1970 in any unit, and dates, which pandas reads."""

import re
import warnings

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files import values
from recbench.data.files.tables import Cells, ColumnsError
from recbench.errors import UsageError

EARLIEST_EPOCH = 1e8  # 1973. Counted in milliseconds and read as seconds, that would be the year 5138.

_TICKS_A_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}
_UNIT_NAMES = {"s": "seconds", "ms": "milliseconds", "us": "microseconds", "ns": "nanoseconds"}
_SPREADSHEET_DAYS = range(32_874, 51_136)  # 1990 to 2040
_LONGEST_DATE = 100
_ISO = "ISO8601"
_PACKED_DAY = r"(19|20)\d\d(0[1-9]|1[0-2])(0[1-9]|[12]\d|3[01])"
_PACKED_DATES = {"%Y%m%d": rf"^{_PACKED_DAY}$", "%Y%m%d%H%M%S": rf"^{_PACKED_DAY}[0-2]\d[0-5]\d[0-5]\d$"}
_NOT_A_DATE = np.iinfo(np.int64).min  # NaT
_GIVE_FORMAT = "set data.columns.time_format to a unit such as ms, or a pattern such as %d/%m/%Y"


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
        values.refuse_missing(cells, "the time")
        if pa.types.is_date(cells.values.type) or pa.types.is_timestamp(cells.values.type):
            stamps = cells.values.cast(pa.timestamp("s")) if pa.types.is_date(cells.values.type) else cells.values
            self.ticks_a_second = _TICKS_A_SECOND[stamps.type.unit]
            return stamps.cast(pa.int64()).to_numpy()
        self._format = self._format or self._guess_format(cells)
        self.ticks_a_second = _TICKS_A_SECOND.get(self._format, _TICKS_A_SECOND["ns"])
        if self._format in _TICKS_A_SECOND:
            return self._numbers(cells, self._format)
        ticks = _dates(cells.values.cast(pa.string()), self._format)
        problem = f"cannot be read as a date in the format {self._format}. Mend it, or {_GIVE_FORMAT}"
        cells.refuse_first(ticks == _NOT_A_DATE, "the time", problem, ColumnsError)
        return ticks

    def seconds(self, cells: Cells) -> np.ndarray:
        return (self.ticks(cells) // self.ticks_a_second).astype(np.int64)

    def _numbers(self, cells: Cells, unit: str) -> np.ndarray:
        if cells.values.type == pa.float32():
            values.refuse_lost_digits(cells, "the time")
        try:
            ticks = cells.values.cast(pa.int64()).to_numpy()
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            ticks = values.as_floats(cells.values)
            _refuse_rounded(cells, ticks)
        problem = f"cannot be read as {_UNIT_NAMES[unit]} since 1970. Write all times as such numbers, or all as dates"
        cells.refuse_first(~(np.abs(ticks) < 2.0**63), "the time", problem)
        if self._is_guess:
            seconds = ticks / self.ticks_a_second
            is_stray = (seconds >= 1000 * EARLIEST_EPOCH) | ((ticks >= EARLIEST_EPOCH) & (seconds < EARLIEST_EPOCH))
            problem = f"is not in {_UNIT_NAMES[unit]}, as the first rows are. Use one unit, or {_GIVE_FORMAT}"
            cells.refuse_first(is_stray, "the time", problem, ColumnsError)
        return ticks

    def _guess_format(self, cells: Cells) -> str:
        if not (values.is_text(cells.values) or values.is_number(cells.values)):
            raise UsageError(f"{cells.place} 1: the times are of type {cells.values.type}. Use numbers or timestamps.")
        texts = cells.values.cast(pa.string())
        if not re.match(values.NUMBER, texts[0].as_py()):
            return _guess_date_format(cells)
        for pattern, regex in _PACKED_DATES.items():
            if not pc.match_substring_regex(texts, regex).false_count:
                self._notes.append(f"The times are read as dates in the format {pattern}.")
                return pattern
        numbers = values.as_floats(texts)
        if np.nanmin(numbers) >= _SPREADSHEET_DAYS.start and np.nanmax(numbers) < _SPREADSHEET_DAYS.stop:
            problem = "could be a spreadsheet's count of days. Write it as a date, or set data.columns.time_format to s"
            cells.refuse_first(np.array([True]), "the time", problem, ColumnsError)
        typical = np.nanmedian(numbers)
        for unit in ("ns", "us", "ms"):
            if typical / _TICKS_A_SECOND[unit] >= EARLIEST_EPOCH:
                self._notes.append(f"The times are too large for seconds, and are read as {_UNIT_NAMES[unit]}.")
                return unit
        return "s"


def _refuse_rounded(cells: Cells, ticks: np.ndarray) -> None:
    """Six digits, as in 1.70137E+12, are hours apart. Programs that keep all digits write only a round time so."""
    if values.is_text(cells.values) and pc.match_substring(cells.values, "+").true_count:
        is_short = np.asarray(pc.match_substring_regex(cells.values, r"^\d(\.\d{1,5})?[eE]\+\d+$"))
        is_spreadsheets = np.asarray(pc.match_substring(cells.values, "E"))
        if is_short.mean() > 0.5 or not (is_spreadsheets & ~is_short).any():
            is_rounded = is_short & (ticks >= EARLIEST_EPOCH) & (is_spreadsheets | (is_short.mean() > 0.5))
            cells.refuse_first(is_rounded, "the time", "was rounded by a spreadsheet. Export the column as text")


def _guess_date_format(cells: Cells) -> str:
    from pandas.tseries.api import guess_datetime_format

    first = cells.values[0].as_py()[:_LONGEST_DATE]
    if re.match(r"\d{4}-\d\d-\d\d", first) and _dates(cells.values[:1], _ISO)[0] != _NOT_A_DATE:
        return _ISO
    # pandas knows a 12-hour clock only at an hour that a 24-hour clock writes the same.
    first = re.sub(r"\d\d?(:[\d:.]+\s?)[AP]M\b", r"11\1AM", first, flags=re.IGNORECASE)
    with warnings.catch_warnings(action="ignore"):  # It warns if the day is not where it was told to look.
        guesses = {guess_datetime_format(first, dayfirst=each) for each in (False, not re.match(r"\d{4}", first))}
    failures = {each: (_dates(cells.values, each) == _NOT_A_DATE).sum() for each in sorted(filter(None, guesses))}
    best = [pattern for pattern, count in failures.items() if count == min(failures.values())]
    if len(best) != 1:
        problem = f"could be {' or '.join(best)}" if best else "is neither a number nor a date"
        problem += f". Write it as 2024-01-31, or {_GIVE_FORMAT}"
        cells.refuse_first(np.array([True]), "the time", problem, ColumnsError)
    return best[0]


def _dates(texts: pa.Array, pattern: str) -> np.ndarray:
    """Nanoseconds since 1970. A date without a zone is in UTC."""
    import pandas as pd

    if pattern == _ISO:
        texts = pc.replace_substring(texts, " UTC", "Z")  # As BigQuery writes it.
    texts = pc.if_else(pc.is_in(texts, pa.array(["now", "today"])), "", texts)  # pandas would read the clock.
    try:
        dates = pd.to_datetime(texts.to_numpy(zero_copy_only=False), format=pattern, utc=True, errors="coerce")
    except (ValueError, re.error) as error:
        raise ColumnsError(
            f"data.columns.time_format is {pattern!r}, which is not a pattern of dates: {error}"
        ) from None
    dates = dates.tz_localize(None)
    return dates.where((dates >= pd.Timestamp.min) & (dates <= pd.Timestamp.max)).as_unit("ns").asi8

"""From cells to ids, numbers, labels and lists. A cell that is none of these is refused, with its line."""

import binascii
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.data.files.tables import Cells, ColumnsError
from recbench.errors import UsageError

NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
SEPARATORS = ("\x02", "^", "|", ",", ";", " ")
"""What may join a list's values, from the least likely to be within a value. The first is Hive's."""

_NO_VALUE = ["", "NaN", "nan", "NULL", "null", "None", "NA", "N/A", "n/a", "<NA>", "NaT", r"\N", "#N/A"]
_SPREADSHEET_ERRORS = ["#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"]
_RESPELLED = dict.fromkeys(_NO_VALUE[1:], "") | {"True": "true", "TRUE": "true", "False": "false", "FALSE": "false"}
_LEAST_ROUNDED = 1e11  # Spreadsheets write numbers from here on with six digits and an exponent.
_LABELS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}
_PRINTABLE = r"^[ -~\x{a0}-\x{d7ff}\x{e000}-\x{10ffff}]*$"  # Bytes that are not UTF-8 match no character.
_UUID = pa.binary(16)
_LOST_DIGITS = "has lost digits, as it was stored as a float. Export the column as integers or as text"


def is_text(values: pa.Array) -> bool:
    return bool(values.type == pa.string())


def is_number(values: pa.Array) -> bool:
    return bool(pa.types.is_integer(values.type) or pa.types.is_floating(values.type))


def is_list(values: pa.Array) -> bool:
    return bool(pa.types.is_list(values.type))


def is_missing(values: pa.Array) -> pa.Array:
    return pc.is_in(values, pa.array(_NO_VALUE)) if is_text(values) else values.is_null(nan_is_null=True)


def refuse_missing(cells: Cells, what: str) -> None:
    """As ids, these would merge unrelated rows into one user or item."""
    values = cells.values
    is_absent = pc.is_in(values, pa.array(_NO_VALUE + _SPREADSHEET_ERRORS)) if is_text(values) else is_missing(values)
    cells.refuse_first(is_absent, what, "is missing. Fill it in, or remove the row")


def refuse_lost_digits(cells: Cells, what: str) -> None:
    """Beyond its mantissa, one float stands for several whole numbers."""
    floats = cells.values.to_numpy(zero_copy_only=False)
    cells.refuse_first(np.abs(floats) >= 2.0 ** (np.finfo(floats.dtype).nmant + 1), what, _LOST_DIGITS)


def ids(cells: Cells, what: str, required: bool = False) -> pa.Array:
    """As int64 or as text, such that `as_text` gives an id the same spelling whichever format it came in."""
    values = cells.values
    if pa.types.is_floating(values.type):
        refuse_lost_digits(cells, what)
        values = _float_ids(values)
    elif pa.types.is_integer(values.type):
        values = values.cast(pa.string() if values.type == pa.uint64() else pa.int64())
    elif values.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(values.type):
        values = _binary_ids(values)
    if values.type == pa.int64():
        if required:
            refuse_missing(cells, what)
        return values

    values = as_text(values)
    odd = pc.index_in(values, pa.array([*_RESPELLED, *_SPREADSHEET_ERRORS]))
    if odd.null_count < len(odd):
        if not required:
            is_error = pc.is_in(values, pa.array(_SPREADSHEET_ERRORS))
            cells.refuse_first(is_error, what, "is a spreadsheet's error. Mend it, or leave it empty")
        values = pc.coalesce(pa.array([*_RESPELLED.values(), *[""] * len(_SPREADSHEET_ERRORS)]).take(odd), values)
    if required:
        cells.refuse_first(pc.equal(values, ""), what, "is missing. Fill it in, or remove the row")
    return _without_float_spellings(replace(cells, values=values), what)


def as_text(ids: pa.Array) -> pa.Array:
    """A missing id is empty."""
    return ids.cast(pa.string()).fill_null("")


def _float_ids(floats: pa.Array) -> pa.Array:
    floats = pc.if_else(pc.is_nan(floats), None, floats)
    is_whole = pc.equal(pc.floor(floats), floats)
    whole = pc.if_else(is_whole, floats, None).cast(pa.int64())
    return pc.coalesce(whole.cast(pa.string()), floats.cast(pa.string())) if is_whole.false_count else whole


def _binary_ids(values: pa.Array) -> pa.Array:
    """Older writers of Parquet store text so. Other bytes are spelled in hexadecimal, and UUIDs with their dashes."""
    data = values.cast(pa.binary()).fill_null(b"")
    offsets = np.frombuffer(data.buffers()[1], np.int32)[data.offset : data.offset + len(data) + 1]
    digits = binascii.hexlify(data.buffers()[2] or b"")
    spelled = pa.StringArray.from_buffers(len(data), pa.py_buffer(2 * offsets), pa.py_buffer(digits))
    if values.type == _UUID:
        for position in (20, 16, 12, 8):
            spelled = pc.binary_replace_slice(spelled, position, position, "-")
    texts = data.view(pa.string())
    return pc.ascii_trim_whitespace(pc.if_else(pc.match_substring_regex(texts, _PRINTABLE), texts, spelled))


def _without_float_spellings(cells: Cells, what: str) -> pa.Array:
    """Integers are written as floats, 12.0 or 1.2E+01, once their column has held a NaN."""
    values = cells.values
    data = bytes(values.buffers()[2] or b"")
    if b"." not in data and b"+" not in data:
        return values
    is_float = pc.match_substring_regex(values, r"^-?(\d+\.0+|\d(\.\d+)?[eE]\+\d+)$")
    if not is_float.true_count:
        return values
    floats = as_floats(pc.if_else(is_float, values, "0"))
    is_rounded = np.asarray(pc.match_substring(values, "+")) & (np.abs(floats) >= _LEAST_ROUNDED)
    cells.refuse_first(is_rounded, what, "was rounded by a spreadsheet. Export the column as text")
    if (is_large := np.abs(floats) >= 2.0**53).any():
        # A float is written with one zero. More are a decimal's, which has kept its digits.
        cells.refuse_first(is_large & np.asarray(pc.ends_with(values, ".0")), what, _LOST_DIGITS)
        values = pc.if_else(is_large, pc.replace_substring_regex(values, r"\.0+$", ""), values)
    is_plain = np.asarray(is_float) & ~is_large
    return pc.if_else(is_plain, as_text(_float_ids(pa.array(floats, mask=~is_plain))), values)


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
        ~_is_float32(floats) & ~np.asarray(is_absent),
        f"the dense column {name!r} has",
        "for a number. Write one such as 1234.5, leave it empty, or list it in data.columns.categorical or bags",
        ColumnsError,
    )
    return floats.astype(np.float32)


def may_group_thousands(values: pa.Array) -> bool:
    """Whether 1.234 stands beside whole numbers below 1000, and beside no other number."""
    if not is_text(values):
        return False
    small = pc.match_substring_regex(values, r"^-?\d{1,3}$").true_count
    grouped = pc.match_substring_regex(values, r"^-?[1-9]\d{0,2}\.\d{3}$").true_count
    return bool(small and grouped and small + grouped == is_missing(values).false_count)


def numbers(cells: Cells, what: str) -> np.ndarray:
    floats = as_floats(cells.values)
    cells.refuse_first(~_is_float32(floats), what, "is not a number. Write one such as 4.5, or remove the row")
    return floats.astype(np.float32)


def _is_float32(floats: np.ndarray) -> np.ndarray:
    return np.abs(floats) <= np.finfo(np.float32).max


def as_flags(values: pa.Array) -> np.ndarray:
    """Numbers, with 1 and 0 for words such as true and no, and NaN for the rest."""
    if not is_text(values):
        return as_floats(values)
    found = pc.index_in(pc.ascii_lower(values), pa.array(list(_LABELS)))
    flags = as_floats(pa.array(list(_LABELS.values())).take(found))
    return np.where(np.isnan(flags), as_floats(values), flags) if found.null_count else flags


def labels(
    cells: Cells, what: str, fix: str = "Mend or remove the row", error: type[UsageError] = UsageError
) -> np.ndarray:
    flags = as_flags(cells.values)
    cells.refuse_first((flags != 0) & (flags != 1), what, f"is neither 0 nor 1. {fix}", error)
    return flags.astype(np.uint8)


class ListParser:
    """Reads one column's blocks as lists, whether they are stored as such or as text: `a^b`, `a b` or `[1, 2]`.

    The first block with a separator in it settles which one the column has.
    """

    def __init__(self, separator: str | None) -> None:
        self.separator = separator

    def split(self, cells: Cells) -> tuple[Cells, np.ndarray]:
        """The values of all the lists, each with its row's place, and the lists' lengths. A missing list is empty."""
        if is_list(cells.values):
            flat, rows = cells.values.flatten(), np.asarray(cells.values.value_lengths().fill_null(0))
            rows = np.repeat(np.arange(len(rows)), rows)
        elif is_text(cells.values):
            flat, rows = self._split_text(cells)
        else:
            rows = np.flatnonzero(~np.asarray(is_missing(cells.values)))
            flat = cells.values.take(rows)
        return replace(cells, values=flat, numbers=cells.numbers[rows]), np.bincount(rows, minlength=len(cells.values))

    def _split_text(self, cells: Cells) -> tuple[pa.Array, np.ndarray]:
        texts = pc.if_else(is_missing(cells.values), "", cells.values)
        is_bracketed = pc.or_(pc.starts_with(texts, "["), pc.starts_with(texts, "{"))
        if is_bracketed.true_count:
            is_cut = pc.and_(is_bracketed, pc.match_substring_regex(texts, r"[\s,]\.\.\.[\s,\]]|[^\]}]$"))
            cells.refuse_first(is_cut, "the list", "is cut short. Export it whole, as Parquet or as joined text")
            texts = pc.if_else(is_bracketed, pc.utf8_slice_codeunits(texts, 1, -1), texts)
        if is_bracketed.true_count and self.separator in (None, ",", " "):
            # As JSON, Python, NumPy and PostgreSQL print lists. Within quotes, a comma or a space is part of the id.
            quoted_or_bare = r"""(?:"((?:[^"\\]|\\.)*)"|'((?:[^'\\]|\\.)*)'|([^\s,]+))[\s,]*"""
            texts, separator = pc.replace_substring_regex(texts, quoted_or_bare, "\\1\\2\\3\x02"), "\x02"
        else:
            self.separator = self.separator or separator_in(texts)
            separator = self.separator or SEPARATORS[0]
        lists = pc.split_pattern(texts, separator)
        flat = pc.utf8_trim_whitespace(lists.flatten())
        is_filled = np.asarray(pc.binary_length(flat)) > 0
        return flat.filter(is_filled), np.asarray(lists.value_parent_indices())[is_filled]


def separator_in(texts: pa.Array) -> str | None:
    return next((each for each in SEPARATORS if pc.match_substring(texts, each).true_count), None)

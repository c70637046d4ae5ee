"""From cells to ids, numbers and labels. A cell that is none of these is refused, with its line."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbench.readers.table import Cells

NUMBER = r"^[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?$"
_NO_VALUE = ["", "NaN", "nan", "NULL", "null", "None", "NA", "N/A", "n/a", "<NA>", "NaT", r"\N", "#N/A"]
_SPREADSHEET_ERRORS = ["#REF!", "#VALUE!", "#NAME?", "#DIV/0!", "#NUM!", "#NULL!"]
_LEAST_ROUNDED = 1e11  # Spreadsheets write numbers from here on with six digits and an exponent.
_LABELS = {"0": 0, "0.0": 0, "false": 0, "no": 0, "1": 1, "1.0": 1, "true": 1, "yes": 1}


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

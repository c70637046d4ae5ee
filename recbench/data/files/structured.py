"""Tables whose format names the columns, and lets a cell hold a list: Parquet and JSON Lines."""

import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from io import BufferedReader
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from recbench.data.files.columns import INTERACTION_PARTS, candidates
from recbench.data.files.source import DataFile
from recbench.data.files.tables import Blocks, Cells, ColumnsError, SourceTable, quoted
from recbench.data.files.text import first_lines, line_blocks
from recbench.errors import UsageError

PARQUET_MAGIC = b"PAR1"

_VALUES_A_BLOCK = 2**17
_PARQUET = pyarrow.dataset.ParquetFileFormat(
    # Without a buffer, a whole row group is read at once.
    default_fragment_scan_options=pyarrow.dataset.ParquetFragmentScanOptions(
        use_buffered_stream=True, buffer_size=2**20, pre_buffer=False
    )
)
# Numbers stay as they are written, as in a CSV file. pyarrow.json would round long ids, and refuse 7 beside "7".
_JSON = json.JSONDecoder(parse_int=str, parse_float=str, parse_constant=str)


def is_list(kind: pa.DataType) -> bool:
    return bool(pa.types.is_list(kind) or pa.types.is_large_list(kind) or pa.types.is_fixed_size_list(kind))


def plain(values: pa.Array) -> pa.Array:
    """Text as a text file would give it, and other values in the simplest type that holds them."""
    if isinstance(values, pa.ExtensionArray):
        values = values.storage
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    if is_list(values.type):
        offsets = np.concatenate([[0], np.asarray(pc.list_value_length(values).fill_null(0)).cumsum()])
        return pa.ListArray.from_arrays(offsets.astype(np.int32), plain(values.flatten()), mask=values.is_null())
    if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
    if pa.types.is_decimal(values.type):
        return values.cast(pa.string()).fill_null("")
    return values.cast(pa.float32()) if values.type == pa.float16() else values


@dataclass(kw_only=True)
class Parquet(SourceTable):
    source: DataFile
    layout: str = "Parquet"
    schema: pa.Schema

    @classmethod
    def of(cls, file: DataFile) -> Self:
        with _fragment(file) as fragment:
            schema = fragment.physical_schema
            return cls(source=file, names=schema.names, schema=schema, is_empty=not fragment.metadata.num_rows)

    def type_of(self, column: int) -> pa.DataType:
        """As `read` gives it."""
        return plain(pa.nulls(0, self.schema.types[column])).type

    def read(self, columns: Sequence[int]) -> Blocks:
        names, first = [self.names[column] for column in columns], 1
        for column, name in zip(columns, names, strict=True):
            if self.names.count(name) > 1:
                raise UsageError(f"{self.source} has several columns named {name!r}. Rename all but one.")
            if pa.types.is_nested(kind.value_type if is_list(kind := self.type_of(column)) else kind):
                raise _too_deep(f"{self.source}: the column {name!r} holds {self.schema.types[column]}")
        with _fragment(self.source) as fragment:
            batches = fragment.to_batches(
                columns={name: pc.field(name) for name in names},
                batch_size=_rows_a_block(fragment.metadata, names),
                batch_readahead=0,
                use_threads=False,
            )
            for batch in batches:
                numbers = np.arange(first, first + len(batch))
                first += len(batch)
                if len(batch):
                    yield [Cells(plain(batch[name]), numbers, f"{self.source}, row") for name in names]


@contextmanager
def _fragment(file: DataFile) -> Iterator[pyarrow.dataset.ParquetFileFragment]:
    with file.open() as stream:
        # Parquet is read from its end, and an unpacked stream cannot go back.
        data = pa.OSFile(os.fsencode(file.path)) if isinstance(stream, BufferedReader) else pa.py_buffer(stream.read())
        try:
            yield _PARQUET.make_fragment(data)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError) as error:
            cause = str(error).rpartition("'<Buffer>': ")[2]
            raise UsageError(f"Cannot read {file} as Parquet: {cause}") from None


def _rows_a_block(metadata: Any, names: Sequence[str]) -> int:
    """Fewer if they hold long lists."""
    if not metadata.num_row_groups:
        return _VALUES_A_BLOCK
    group = metadata.row_group(0)
    chunks = map(group.column, range(group.num_columns))
    values = [chunk.num_values for chunk in chunks if chunk.path_in_schema.partition(".")[0] in names]
    return max(1, _VALUES_A_BLOCK * max(1, group.num_rows) // max(1, group.num_rows, *values))


@dataclass(kw_only=True)
class JsonLines(SourceTable):
    """An object on each line. A key that a line lacks is a missing value."""

    source: DataFile
    layout: str = "JSON Lines"
    needs_all_keys: bool = False
    """Whether to warn of any key that the first lines do not have, or only of one named like a user, item or time."""

    @classmethod
    def of(cls, file: DataFile, needs_all_keys: bool) -> Self:
        names = dict.fromkeys(key for line in first_lines(file) for key in _record(file, *line))
        return cls(source=file, names=list(names), needs_all_keys=needs_all_keys)

    def read(self, columns: Sequence[int]) -> Blocks:
        known = set(self.names)
        for lines in line_blocks(self.source):
            texts = pc.utf8_trim_whitespace(lines.values)
            is_filled = np.asarray(pc.binary_length(texts)) > 0
            numbers = lines.numbers[is_filled]
            records = list(map(partial(_record, self.source), numbers.tolist(), texts.filter(is_filled).to_pylist()))
            for key in sorted(set().union(*records) - known):
                known.add(key)
                if not (self.needs_all_keys or any(candidates([key], part) for part in INTERACTION_PARTS)):
                    continue
                first = next(number for number, record in zip(numbers, records, strict=True) if key in record)
                self.note(f"{quoted(key)} is left out, as no line before {first} has it. Add it to line 1, as null.")
            if records:
                yield [
                    Cells(self._values(records, numbers, self.names[each]), numbers, lines.place) for each in columns
                ]

    def _values(self, records: list[dict[str, Any]], numbers: np.ndarray, name: str) -> pa.Array:
        values = [record.get(name) for record in records]
        with suppress(pa.ArrowTypeError, UnicodeError):
            return plain(pa.array(values, pa.string()))

        def text(value: object, number: int) -> str | None:
            if isinstance(value, list | dict):
                raise _too_deep(f"{self.source}, line {number}: {quoted(name)} holds an object, or lists in a list")
            if isinstance(value, str):
                return value.encode(errors="backslashreplace").decode()  # JSON can spell half a character.
            return None if value is None else json.dumps(value)

        if not any(isinstance(value, list) for value in values):
            return plain(pa.array(map(text, values, numbers), pa.string()))
        lists = [value if value is None or isinstance(value, list) else [value] for value in values]
        with suppress(pa.ArrowTypeError, UnicodeError):
            return plain(pa.array(lists, pa.list_(pa.string())))
        lists = [row and [text(value, number) for value in row] for row, number in zip(lists, numbers, strict=True)]
        return plain(pa.array(lists, pa.list_(pa.string())))


def _record(file: DataFile, number: int, text: str) -> dict[str, Any]:
    try:
        if isinstance(record := _JSON.decode(text), dict):
            return record
        cause = "it is another kind of value"
    except json.JSONDecodeError as error:
        cause = f"{error.msg.removesuffix(' at').lower()} at character {error.colno}"
    except RecursionError:
        cause = "it is nested too deeply"
    if text.lstrip().startswith("["):
        cause = "it starts an array"
    raise UsageError(f"{file}, line {number} is not a JSON object: {cause}. JSON Lines has a whole one on each line.")


def _too_deep(problem: str) -> ColumnsError:
    return ColumnsError(
        f"{problem}, and a cell must be one value or a list of them. "
        "Flatten it, or name the columns to read in data.columns."
    )

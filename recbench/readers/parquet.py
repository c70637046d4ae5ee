"""Tables in Parquet files."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from recbench.errors import UsageError
from recbench.readers.source import Source
from recbench.readers.table import Cells, Table

MAGIC = b"PAR1"
_BLOCK_ROWS = 2**17
_BUFFER_BYTES = 2**20  # Without a buffer, a whole row group is read at once.


@dataclass(kw_only=True)
class Parquet(Table):
    @classmethod
    def of(cls, source: Source) -> Self:
        with _open(source) as file:
            return cls(source=source, layout="Parquet", names=file.schema_arrow.names)

    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        names, first = [self.names[column] for column in columns], 1
        with _open(self.source) as file:
            for batch in file.iter_batches(_BLOCK_ROWS, columns=names):
                numbers = np.arange(first, first + len(batch))
                first += len(batch)
                if len(batch):
                    yield [Cells(self._plain(batch, name), numbers, f"{self.source}, row") for name in names]

    def _plain(self, batch: pa.RecordBatch, name: str) -> pa.Array:
        """Text as a text file would give it, and other values in the simplest type that holds them."""
        if len(batch.schema.get_all_field_indices(name)) > 1:
            raise UsageError(f"{self.source} has several columns named {name!r}. Rename all but one.")
        values = batch[name]
        if isinstance(values, pa.ExtensionArray):
            values = values.storage
        if pa.types.is_dictionary(values.type):
            values = values.dictionary_decode()
        if pa.types.is_nested(values.type):
            raise UsageError(
                f"{self.source}: the column {name!r} holds {values.type}, and a cell must be one value. "
                "Flatten it, or name the columns to read in data.columns."
            )
        if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
        if pa.types.is_decimal(values.type):
            return values.cast(pa.string()).fill_null("")
        return values.cast(pa.float32()) if values.type == pa.float16() else values


@contextmanager
def _open(source: Source) -> Iterator[pyarrow.parquet.ParquetFile]:
    with source.open() as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read {source} as Parquet: {error}") from None

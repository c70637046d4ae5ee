"""Tables of delimited text. pyarrow parses the rows; this keeps their line numbers, which pyarrow does not."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recbench.errors import UsageError
from recbench.readers.table import Cells, Table
from recbench.readers.text import MAX_LINE_BYTES, Block, blocks

_UNIT_SEPARATOR = "\x1f"  # Stands in for a delimiter of several characters, which pyarrow does not take.


@dataclass(kw_only=True)
class Delimited(Table):
    delimiter: str
    first_line: int
    ragged: bool = False
    """Whether a row may lack its last fields, which are then empty."""

    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        for block in self._blocks_of_rows():
            rows, numbers = block.lines, block.numbers
            is_filled = np.asarray(pc.binary_length(pc.ascii_ltrim(rows, f' \t\n"{self.delimiter}'))) > 0
            if not is_filled.all():
                rows, numbers = rows.filter(is_filled), numbers[is_filled]
            if len(rows):
                parsed = self._parse(self._padded(rows) if self.ragged else rows, numbers, columns)
                texts = (pc.utf8_trim_whitespace(column.combine_chunks()) for column in parsed.columns)
                yield [Cells(text, numbers, f"{self.source}, line") for text in texts]

    def _blocks_of_rows(self) -> Iterator[Block]:
        """Blocks in which the lines of one row, whose quotes hold line breaks, count as one."""
        unfinished = None
        for block in blocks(self.source, self.first_line):
            if unfinished:
                block = Block.of(unfinished.data + block.data, unfinished.numbers[0])
            if len(self.delimiter) == 1 and b'"' in block.data:
                block, unfinished = self._join_quoted_lines(block)
            yield block
        if unfinished:
            raise self._unclosed_quote(unfinished.numbers[0])

    def _join_quoted_lines(self, block: Block) -> tuple[Block, Block | None]:
        """Also returns the lines from a quote that this block does not close."""
        delimiter = re.escape(self.delimiter)
        plain = rf'(?:[^"{delimiter}\n][^{delimiter}\n]*)?'
        field = rf'(?:"(?:[^"\n]|"")*")?{plain}'
        is_whole = np.asarray(pc.match_substring_regex(block.lines, rf"^{field}(?:{delimiter}{field})*\n$"))
        # Across lines, a closing quote has to end its field. Otherwise two stray quotes would swallow the rows between.
        field = rf'(?:"(?:[^"]++|"")*+"|{plain})'
        long_row = re.compile(rf"{field}(?:{delimiter}{field})*+\n".encode())

        starts_row = np.ones(len(block.offsets), bool)
        unfinished = None
        for line in np.flatnonzero(~is_whole):
            if not starts_row[line]:
                continue
            start, number = block.offsets[line], block.numbers[line]
            row = long_row.match(block.data, start, start + MAX_LINE_BYTES)
            if row is None:
                if len(block.data) - start > MAX_LINE_BYTES:
                    raise self._unclosed_quote(number)
                unfinished = Block.of(block.data[start:], number)
                starts_row[line + 1 :] = False
                break
            starts_row[line + 1 : line + row[0].count(b"\n")] = False
            if not any(note.startswith("Quotes join") for note in self.notes):
                self.notes.append(f"Quotes join several lines into one row, first on line {number}.")
        kept = np.flatnonzero(starts_row)
        return Block(block.data, block.offsets[kept], block.numbers[kept[:-1]]), unfinished

    def _unclosed_quote(self, line: int) -> UsageError:
        return UsageError(
            f"{self.source}, line {line}: a quote opens a field and does not close it. Mend or remove it."
        )

    def _padded(self, rows: pa.Array) -> pa.Array:
        rows = pc.ascii_rtrim(rows, f"\n{self.delimiter}")
        lacking = np.maximum(0, len(self.names) - 1 - np.asarray(pc.count_substring(rows, self.delimiter)))
        return pc.binary_join_element_wise(rows, pc.binary_repeat(self.delimiter, lacking), "\n", "")

    def _parse(self, rows: pa.Array, numbers: np.ndarray, columns: Sequence[int]) -> pa.Table:
        """Every cell as text, so that ids such as 007 and 7 stay apart."""
        offsets = np.frombuffer(rows.buffers()[1], np.int32)
        data, delimiter, quote = rows.buffers()[2][offsets[0] : offsets[len(rows)]], self.delimiter, '"'
        if len(delimiter) > 1:
            data = pa.py_buffer(data.to_pybytes().replace(delimiter.encode(), _UNIT_SEPARATOR.encode()))
            delimiter, quote = _UNIT_SEPARATOR, ""
        names, wanted = ([str(column) for column in each] for each in (range(len(self.names)), columns))
        misfits = []

        def stop_at(row: pyarrow.csv.InvalidRow) -> str:
            misfits.append(row)
            return "error"

        try:
            return pyarrow.csv.read_csv(
                pa.BufferReader(data),
                pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=data.size + 1),
                pyarrow.csv.ParseOptions(
                    delimiter=delimiter, quote_char=quote or False, newlines_in_values=True, invalid_row_handler=stop_at
                ),
                pyarrow.csv.ConvertOptions(
                    check_utf8=False, column_types=dict.fromkeys(wanted, pa.string()), include_columns=wanted
                ),
            )
        except pa.ArrowInvalid as error:
            if not misfits:
                raise UsageError(f"Cannot read {self.source} from line {numbers[0]} on: {error}.") from None
            line, fields = numbers[misfits[0].number - 1], misfits[0].actual_columns
            expected = f"the header {len(names)}" if self.header_line else f"{self.layout} has {len(names)}"
            raise UsageError(
                f"{self.source}, line {line} has {fields} fields, and {expected}. Mend or remove it."
            ) from None

"""What every layout is read as: named columns, whose rows come in blocks and know their place in the file."""

import re
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from recbench.data.files.source import MAX_LINE_BYTES, Block, Source, blocks
from recbench.errors import UsageError

PARQUET_MAGIC = b"PAR1"
ITEM_SEPARATORS = ',;|"[]'  # Besides white space.

_CHARACTERS_QUOTED = 60
_BLOCKS_READ_AHEAD = 24
_PARQUET_BLOCK_ROWS = 2**17
_PARQUET_BUFFER_BYTES = 2**20  # Without a buffer, a whole row group is read at once.
_UNIT_SEPARATOR = "\x1f"  # Stands in for a delimiter of several characters, which pyarrow does not take.
_AS_SPACES = bytes.maketrans(ITEM_SEPARATORS.encode(), b" " * len(ITEM_SEPARATORS))


class ColumnsError(UsageError):
    """A refusal whose message points to data.columns. `recbench describe` has flags in the place of those keys."""


@dataclass(frozen=True)
class Cells:
    """One column of a block of rows."""

    values: pa.Array
    numbers: np.ndarray
    """Each value's line, or its row in a file that has no lines."""
    place: str
    """What goes before such a number in a message: `log.csv, line`."""

    def refuse_first(
        self, is_bad: np.ndarray | pa.Array, what: str, problem: str, error: type[UsageError] = UsageError
    ) -> None:
        if (is_bad := np.asarray(is_bad)).any():
            row = int(is_bad.argmax())
            raise error(f"{self.place} {self.numbers[row]}: {what} {quoted(self.values[row].as_py())} {problem}.")


@dataclass(kw_only=True)
class SourceTable(ABC):
    source: Source
    layout: str
    """In words."""
    names: Sequence[str]
    header_line: int | None = None
    has_times: bool = True
    """False if the layout has no place for them, and the file's order stands in."""
    notes: list[str] = field(default_factory=list)
    """What the user is to be warned of. Reading adds to it."""

    @property
    def header_place(self) -> str:
        return f"{self.source}, line {self.header_line}" if self.header_line else str(self.source)

    @abstractmethod
    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """These columns of every row that is not blank, in blocks that are not empty. Text is trimmed."""

    def read_ahead(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        """The same, parsed on a second thread while the caller converts. Errors still come in the file's order."""
        parsed, thread = self.read(columns), ThreadPoolExecutor(1)
        try:
            coming = deque(thread.submit(next, parsed, None) for _ in range(_BLOCKS_READ_AHEAD))
            while block := coming.popleft().result():
                coming.append(thread.submit(next, parsed, None))
                yield block
        finally:
            thread.shutdown(cancel_futures=True)

    def no_rows(self) -> UsageError:
        return UsageError(f"{self.source} has a header but no rows.")


def quoted(value: object) -> str:
    """A value from the file, fit for a message."""
    text = "" if value is None else str(value)
    return repr(text if len(text) <= _CHARACTERS_QUOTED else text[:_CHARACTERS_QUOTED] + "...")


@dataclass(kw_only=True)
class Parquet(SourceTable):
    @classmethod
    def of(cls, source: Source) -> Self:
        with _open_parquet(source) as file:
            return cls(source=source, layout="Parquet", names=file.schema_arrow.names)

    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        names, first = [self.names[column] for column in columns], 1
        with _open_parquet(self.source) as file:
            for batch in file.iter_batches(_PARQUET_BLOCK_ROWS, columns=names):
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
            raise ColumnsError(
                f"{self.source}: the column {name!r} holds {values.type}, and a cell must be one value. "
                "Flatten it, or name the columns to read in data.columns."
            )
        if values.type in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
            return pc.utf8_trim_whitespace(values.cast(pa.string()).fill_null(""))
        if pa.types.is_decimal(values.type):
            return values.cast(pa.string()).fill_null("")
        return values.cast(pa.float32()) if values.type == pa.float16() else values


@contextmanager
def _open_parquet(source: Source) -> Iterator[pyarrow.parquet.ParquetFile]:
    with source.open() as file:
        try:
            yield pyarrow.parquet.ParquetFile(file, buffer_size=_PARQUET_BUFFER_BYTES, pre_buffer=False)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError, UnicodeDecodeError) as error:
            raise UsageError(f"Cannot read {source} as Parquet: {error}") from None


@dataclass(kw_only=True)
class Delimited(SourceTable):
    """Text with a delimiter. pyarrow parses the rows; this keeps their line numbers, which pyarrow does not."""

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
        cell = rf'(?:"(?:[^"\n]|"")*")?{plain}'
        is_whole = np.asarray(pc.match_substring_regex(block.lines, rf"^{cell}(?:{delimiter}{cell})*\n$"))
        # Across lines, a closing quote has to end its field. Otherwise two stray quotes would swallow the rows between.
        cell = rf'(?:"(?:[^"]++|"")*+"|{plain})'
        long_row = re.compile(rf"{cell}(?:{delimiter}{cell})*+\n".encode())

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


@dataclass(kw_only=True)
class ItemLines(SourceTable):
    """A line for each user: the user's id, and then the items, oldest first."""

    layout: str = "a line of items for each user"
    names: Sequence[str] = ("user", "item")
    has_times: bool = False
    first_line: int
    numbered: bool
    """Whether ids are whole numbers. Nothing else can tell a line of words from a user's history."""

    def read(self, columns: Sequence[int]) -> Iterator[list[Cells]]:
        place = f"{self.source}, line"
        users, lines, item_counts = [], [], []
        for block in blocks(self.source, self.first_line):
            texts = pc.ascii_trim_whitespace(
                Block(block.data.translate(_AS_SPACES), block.offsets, block.numbers).lines
            )
            is_filled = np.asarray(pc.binary_length(texts)) > 0
            words, numbers = pc.ascii_split_whitespace(texts.filter(is_filled)), block.numbers[is_filled]
            ids = Cells(words.values, np.repeat(numbers, words.value_lengths()), place)
            if self.numbered:
                is_word = pc.invert(pc.ascii_is_decimal(ids.values))
                ids.refuse_first(is_word, "the id", "is not a whole number, as the others are. Mend or remove it")

            starts, counts = np.asarray(words.offsets)[:-1], np.asarray(words.value_lengths()) - 1
            users.append(ids.values.take(starts))
            lines.append(numbers)
            item_counts.append(counts)
            positions = np.repeat(starts, counts), np.delete(np.arange(len(ids.values)), starts)
            if counts.any():
                yield [Cells(ids.values.take(positions[each]), ids.numbers[positions[each]], place) for each in columns]
        if not users:
            raise self.no_rows()
        self._check_users(Cells(pa.concat_arrays(users), np.concatenate(lines), place), np.concatenate(item_counts))

    def _check_users(self, users: Cells, item_counts: np.ndarray) -> None:
        is_repeat = np.asarray(users.values.dictionary_encode().indices) != np.arange(len(item_counts))
        users.refuse_first(
            is_repeat, "the user", "has a line already. Join the two, or add a header if these lines are a table's rows"
        )
        if len(idle := users.numbers[item_counts == 0]):
            self.notes.append(f"{len(idle):,} users have no items and are left out, first on line {idle[0]}.")

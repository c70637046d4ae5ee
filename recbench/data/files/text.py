"""Tables that are text. pyarrow decodes and splits it; this adds the line numbers, which pyarrow does not keep."""

import codecs
import io
import re
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recbench.data.files.source import DataFile
from recbench.data.files.tables import Blocks, Cells, SourceTable
from recbench.errors import UsageError

MAX_LINE_BYTES = 4 * 2**20
BLOCK_BYTES = MAX_LINE_BYTES  # pyarrow needs a row to end in each block.
PREVIEW_LINES = 200
ITEM_SEPARATORS = ',;|"[]'  # Besides white space.

_BOM = "\ufeff"  # Joined files have it in the middle.
_UNIT_SEPARATOR = "\x1f"  # Stands in for no delimiter, or one of several characters, which pyarrow does not take.
_LINE_END = r"\r\n?|\n"
_AS_SPACES = bytes.maketrans(ITEM_SEPARATORS.encode(), b" " * len(ITEM_SEPARATORS))


class Line(NamedTuple):
    number: int
    text: str


def first_lines(file: DataFile, count: int = PREVIEW_LINES) -> list[Line]:
    """Enough lines to tell the layout by, without the blank ones."""
    lines, characters = [], 0
    for line in _checked_lines(file):
        if line.text.strip(" \t,;|"):
            lines.append(line)
            characters += len(line.text)
            if len(lines) == count or characters > MAX_LINE_BYTES:
                break
    return lines


def line_blocks(file: DataFile, first_line: int = 1) -> Iterator[Cells]:
    """All lines from that one on, blank ones too."""
    options = pyarrow.csv.ParseOptions(delimiter=_UNIT_SEPARATOR, quote_char=False, ignore_empty_lines=False)
    try:
        for batch in _stream(file, first_line, 1, options):
            lines = _without_boms(batch[0])
            yield Cells(lines, np.arange(first_line, first_line + len(lines)), f"{file}, line")
            first_line += len(lines)
    except pa.ArrowInvalid as error:
        raise UsageError(f"Cannot read {file} from line {first_line} on: {str(error)[:100]!r}.") from None


def _encoding(file: DataFile) -> str:
    return "utf-16" if file.starts_with(codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"


def _checked_lines(file: DataFile) -> Iterator[Line]:
    """Slow, but it names a line that is too long or not text."""
    with file.open() as stream:
        text, number = io.TextIOWrapper(stream, _encoding(file), errors="surrogateescape"), 0
        try:
            while line := text.readline(MAX_LINE_BYTES + 1):
                number, line = number + 1, line.removesuffix("\n")
                if len(line) > MAX_LINE_BYTES:
                    raise UsageError(
                        f"{file}, line {number} is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB. "
                        "Write one interaction a line, and check the file's line ends."
                    )
                if re.search("[\0\udc80-\udcff]", line):
                    raise UsageError(f"{file}, line {number}: this is not UTF-8 text. Unpack it, or save it as UTF-8.")
                yield Line(number, line.replace(_BOM, ""))
        except UnicodeDecodeError:
            raise UsageError(f"{file} starts as UTF-16 text, but does not stay so. Save it as UTF-8.") from None


def _stream(file: DataFile, first_line: int, width: int, options: pyarrow.csv.ParseOptions) -> Iterator[pa.RecordBatch]:
    try:
        with file.open() as stream, closing(_parse(stream, width, options, first_line - 1, _encoding(file))) as batches:
            for batch in batches:
                if any(b"\0" in _bytes(column) for column in batch.columns):
                    raise UnicodeError
                yield batch
    except (pa.ArrowInvalid, UnicodeError, UsageError) as error:
        # pyarrow does not say where a row is too long, or not text. Reading ahead, it may meet a damaged end first.
        if "columns, got" not in str(error):
            deque(_checked_lines(file), 0)
        raise


def _parse(
    stream: IO[bytes], width: int, options: pyarrow.csv.ParseOptions, skipped: int = 0, encoding: str = "utf8"
) -> Generator[pa.RecordBatch, None, None]:
    """Every cell as text, so that ids such as 007 and 7 stay apart."""
    names = [str(column) for column in range(width)]
    yield from pyarrow.csv.open_csv(
        stream,
        pyarrow.csv.ReadOptions(
            column_names=names, skip_rows=skipped, encoding=encoding, use_threads=False, block_size=BLOCK_BYTES
        ),
        options,
        pyarrow.csv.ConvertOptions(check_utf8=False, column_types=dict.fromkeys(names, pa.string())),
    )


def _bytes(texts: pa.Array) -> bytes:
    """Of all the values. Searching these is far quicker than searching each value."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32)
    return bytes(texts.buffers()[2][offsets[texts.offset] : offsets[texts.offset + len(texts)]]) if len(texts) else b""


def _without_boms(texts: pa.Array) -> pa.Array:
    return pc.replace_substring(texts, _BOM, "") if _BOM.encode() in _bytes(texts) else texts


@dataclass(kw_only=True)
class Delimited(SourceTable):
    """Text with a delimiter."""

    source: DataFile
    delimiter: str
    first_line: int
    has_quotes: bool = True
    """False if a quote is a character like any other."""
    ragged: bool = False
    """Whether a row may lack its last fields, which are then empty."""

    def read(self, columns: Sequence[int]) -> Blocks:
        for fields, numbers in () if self.is_empty else self._rows():
            self._refuse_second_header(fields, numbers)
            texts = [pc.utf8_trim_whitespace(fields[column]) for column in columns]
            blank = np.flatnonzero(np.asarray(pc.binary_length(texts[0])) == 0)
            for field in fields:
                if len(blank):
                    blank = blank[np.asarray(pc.binary_length(pc.ascii_ltrim(field.take(blank), ' \t"'))) == 0]
            if len(blank):
                filled = np.delete(np.arange(len(numbers)), blank)
                texts, numbers = [text.take(filled) for text in texts], numbers[filled]
            if len(numbers):
                yield [Cells(text, numbers, f"{self.source}, line") for text in texts]

    def _refuse_second_header(self, fields: list[pa.Array], numbers: np.ndarray) -> None:
        """In a log without times or labels, nothing else would tell it from a row."""
        for row in np.flatnonzero(pc.equal(fields[1], self.names[1])) if self.header_line and fields[1:] else ():
            if [field[row].as_py().strip() for field in fields] == list(self.names):
                raise UsageError(
                    f"{self.source}, line {numbers[row]} repeats the header. Remove it, or give the files that "
                    "were joined as a folder."
                )

    def _rows(self) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        width = len(self.names)
        if not self.ragged and len(self.delimiter) == 1:
            parse = partial(_stream, self.source, self.first_line, width)
            yield from self._numbered(parse, line=self.first_line, row=self.first_line)
            return
        for lines in line_blocks(self.source, self.first_line):
            if len(lines.numbers):
                stream = pa.BufferReader(self._mended(lines.values))
                yield from self._numbered(partial(_parse, stream, width), line=lines.numbers[0], row=1)

    def _mended(self, lines: pa.Array) -> bytes:
        """With all their fields, and a delimiter that pyarrow takes."""
        padding = ""
        if self.ragged:
            lines = pc.ascii_rtrim(lines, self.delimiter)
            lacking = np.maximum(0, len(self.names) - 1 - np.asarray(pc.count_substring(lines, self.delimiter)))
            padding = pc.binary_repeat(self.delimiter, lacking)
        data = _bytes(pc.binary_join_element_wise(lines, padding, "\n", ""))
        return data if len(self.delimiter) == 1 else data.replace(self.delimiter.encode(), _UNIT_SEPARATOR.encode())

    def _numbered(
        self, parse: Callable[[pyarrow.csv.ParseOptions], Iterator[pa.RecordBatch]], line: int, row: int
    ) -> Iterator[tuple[list[pa.Array], np.ndarray]]:
        """The fields of the rows, and their lines. The first is on `line`, and pyarrow calls it `row`.

        pyarrow counts rows, of which some span lines, and some are misfits that it leaves out of its batches.
        """
        misfits: deque[pyarrow.csv.InvalidRow] = deque()

        def set_aside(misfit: pyarrow.csv.InvalidRow) -> str:
            misfits.append(misfit)
            # pyarrow would go through the whole file for a first batch.
            return "error" if misfit.number == row + len(misfits) - 1 and not self._is_blank(misfit) else "skip"

        is_plain, is_whole = len(self.delimiter) == 1, True
        options = pyarrow.csv.ParseOptions(
            delimiter=self.delimiter if is_plain else _UNIT_SEPARATOR,
            quote_char='"' if is_plain and self.has_quotes else False,
            newlines_in_values=True,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        )
        try:
            for batch in parse(options):
                own: list[pyarrow.csv.InvalidRow] = []
                while misfits and misfits[0].number <= row + len(batch) + len(own):
                    own.append(misfits.popleft())
                fits = np.ones(len(batch) + len(own), bool)
                fits[[misfit.number - row for misfit in own]] = False
                spans = np.ones(len(fits), np.int64)
                if (breaks := _line_breaks(batch)).any():
                    spans[fits] += breaks
                lines = line + spans.cumsum() - spans
                self._check_joined(batch.filter(breaks > 0), lines[fits][breaks > 0])
                for misfit in own:
                    self._check_blank(misfit, lines[misfit.number - row])
                row, line = row + len(fits), line + spans.sum()
                yield [_without_boms(batch[0]), *batch.columns[1:]], lines[fits]
        except pa.ArrowInvalid:
            is_whole = False
        for misfit in misfits:
            self._check_blank(misfit, line + misfit.number - row)
        if not is_whole:  # No line is too long, and yet a row does not end within a block.
            raise self._unclosed_quote(line)

    def _is_blank(self, misfit: pyarrow.csv.InvalidRow) -> bool:
        return not misfit.text.strip(f' \t"{self.delimiter}{_UNIT_SEPARATOR}{_BOM}')

    def _check_blank(self, misfit: pyarrow.csv.InvalidRow, line: int) -> None:
        if "\n" in misfit.text or "\r" in misfit.text or self._is_left_open(misfit.text):
            raise self._unclosed_quote(line)
        if "\0" in misfit.text:
            raise UsageError(f"{self.source}, line {line}: this is not UTF-8 text. Unpack it, or save it as UTF-8.")
        if not self._is_blank(misfit):
            expected = f"the header {len(self.names)}" if self.header_line else f"{self.layout} has {len(self.names)}"
            found = "1 field" if misfit.actual_columns == 1 else f"{misfit.actual_columns} fields"
            raise UsageError(f"{self.source}, line {line} has {found}, and {expected}. Mend or remove it.")

    def _is_left_open(self, line: str) -> bool:
        return self.has_quotes and line.count('"') % 2 == 1 and f'{self.delimiter}"' in self.delimiter + line

    def _check_joined(self, rows: pa.RecordBatch, numbers: np.ndarray) -> None:
        """Quotes may hold line breaks, but a stray one must not swallow the rows that follow it."""
        for number, *cells in zip(numbers, *(column.to_pylist() for column in rows.columns), strict=True):
            whole = (cell if re.search(_LINE_END, cell) else cell.replace(self.delimiter, "") for cell in cells)
            lines = filter(None, re.split(_LINE_END, self.delimiter.join(whole)))
            first, *others = [line.split(self.delimiter) for line in lines]
            alike = [other for other in others if len(other) == len(first) == len(self.names)]
            are_all_rows = len(alike) == len(others) > (0 if self.delimiter == "\t" else 1)
            if are_all_rows or any(_has_numbers_like(first, other) for other in alike):
                raise self._unclosed_quote(number)
        if len(numbers) and not any(note.startswith("Quotes join") for note in self.notes):
            self.notes.append(f"Quotes join several lines into one row, first on line {numbers[0]}.")

    def _unclosed_quote(self, line: int) -> UsageError:
        other_way = ", or set data.format to tsv_unquoted" if self.delimiter == "\t" else ""
        return UsageError(
            f"{self.source}, line {line}: a quote opens a field and does not close it. Mend or remove it{other_way}."
        )


def _line_breaks(batch: pa.RecordBatch) -> np.ndarray:
    """Within each row."""
    breaks = np.zeros(len(batch), np.int64)
    for column in batch.columns:
        if b"\n" in (data := _bytes(column)) or b"\r" in data:
            breaks += np.asarray(pc.count_substring_regex(column, _LINE_END))
    return breaks


def _has_numbers_like(row: list[str], other: list[str]) -> bool:
    beside_numbers = [theirs for own, theirs in zip(row, other, strict=True) if own[:1].isdigit() and theirs]
    return bool(beside_numbers) and all(cell[0].isdigit() for cell in beside_numbers)


@dataclass(kw_only=True)
class ItemLines(SourceTable):
    """A line for each user: the user's id, and then the items, oldest first."""

    source: DataFile
    layout: str = "a line of items for each user"
    names: Sequence[str] = ("user", "item")
    first_line: int
    numbered: bool
    """Whether ids are whole numbers. Nothing else can tell a line of words from a user's history."""
    has_colon: bool = False
    """Whether a colon ends the user's id."""

    def read(self, columns: Sequence[int]) -> Blocks:
        place = f"{self.source}, line"
        users, lines, item_counts = [], [], []
        for block in () if self.is_empty else line_blocks(self.source, self.first_line):
            _refuse_misleading_separators(block)
            texts = block.values
            if self.has_colon:
                texts = pc.replace_substring(texts, ":", " ", max_replacements=1)
            spaced = pa.py_buffer(_bytes(texts).translate(_AS_SPACES))
            texts = pc.ascii_trim_whitespace(pa.StringArray.from_buffers(len(texts), texts.buffers()[1], spaced))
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
        if users:
            self._check_users(Cells(pa.concat_arrays(users), np.concatenate(lines), place), np.concatenate(item_counts))

    def _check_users(self, users: Cells, item_counts: np.ndarray) -> None:
        is_repeat = np.asarray(users.values.dictionary_encode().indices) != np.arange(len(item_counts))
        users.refuse_first(
            is_repeat, "the user", "has a line already. Join the two, or add a header if these lines are a table's rows"
        )
        if len(idle := users.numbers[item_counts == 0]):
            self.note(f"{len(idle):,} users have no items and are left out, first on line {idle[0]}.")


def _refuse_misleading_separators(lines: Cells) -> None:
    """Splitting at every separator would take a first item for a missing user, and "1,476" for two items."""
    lacks_user = pc.match_substring_regex(lines.values, r"^[,;|]+[^,;|\s]")
    lines.refuse_first(lacks_user, "the user of", "is missing. Fill it in, or remove the line")
    grouped = r'"\d{1,3}(,\d{3})+"'  # As a line's only items, these are a list.
    is_grouped = pc.match_substring_regex(lines.values, rf"^{grouped}|{grouped}\W+\d|\d[,;|\s]+\d+[,;|\s]+{grouped}")
    lines.refuse_first(is_grouped, "an id in", "has commas between its thousands. Remove them")

"""Reads text in blocks of whole lines, so that a file of any size takes little memory."""

import codecs
import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from recbench.errors import UsageError
from recbench.readers.source import Source, starts_with

MAX_LINE_BYTES = 4 * 2**20
BLOCK_CHARACTERS = 4 * 2**20
_SAMPLE_CHARACTERS = 2**17
_SAMPLE_LINES = 200


class Line(NamedTuple):
    number: int
    text: str


@dataclass(frozen=True)
class Block:
    """UTF-8 text. Its line i is data[offsets[i] : offsets[i + 1]], ends in a line feed, and is numbered numbers[i]."""

    data: bytes
    offsets: np.ndarray
    numbers: np.ndarray

    @classmethod
    def of(cls, data: bytes, first_number: int) -> Self:
        ends = np.flatnonzero(np.frombuffer(data, np.uint8) == ord("\n")) + 1
        return cls(data, np.concatenate([[0], ends], dtype=np.int32), np.arange(len(ends)) + first_number)

    @property
    def lines(self) -> pa.Array:
        return pa.StringArray.from_buffers(len(self.numbers), pa.py_buffer(self.offsets), pa.py_buffer(self.data))


def blocks(source: Source, first_line: int = 1, characters: int | None = None) -> Iterator[Block]:
    number = 1
    with source.open() as file:
        is_wide = starts_with(file, codecs.BOM_UTF16_LE) or starts_with(file, codecs.BOM_UTF16_BE)
        stream = io.TextIOWrapper(file, "utf-16" if is_wide else "utf-8-sig", errors="surrogateescape")
        while data := _read_lines(source, stream, characters or BLOCK_CHARACTERS, number):
            block = Block.of(data, number)
            if (is_long := np.diff(block.offsets) > MAX_LINE_BYTES + 1).any():
                raise UsageError(
                    f"{source}, line {block.numbers[is_long.argmax()]} is longer than the limit of "
                    f"{MAX_LINE_BYTES // 2**20} MiB. Write one interaction a line, and check the file's line ends."
                )
            skipped = max(0, first_line - number)
            number += len(block.numbers)
            if number > first_line:
                yield Block(data, block.offsets[skipped:], block.numbers[skipped:])


def first_lines(source: Source) -> list[Line]:
    """Enough lines to tell the layout by, without the blank ones."""
    lines: list[Line] = []
    for block in blocks(source, characters=_SAMPLE_CHARACTERS):
        if block.data.strip():
            texts = enumerate(block.data.decode().split("\n"), int(block.numbers[0]))
            lines += [Line(number, text) for number, text in texts if text.strip(" \t,;|")]
        if len(lines) >= _SAMPLE_LINES or sum(len(line.text) for line in lines) > MAX_LINE_BYTES:
            break
    return lines[:_SAMPLE_LINES]


def _read_lines(source: Source, stream: io.TextIOWrapper, characters: int, first_number: int) -> bytes:
    try:
        text = stream.read(characters)
        if text and not text.endswith("\n"):
            text += stream.readline(MAX_LINE_BYTES + 1).removesuffix("\n") + "\n"
        if (position := text.find("\0")) < 0:
            return text.replace("\ufeff", "").encode()  # Joined files have byte-order marks in the middle.
    except UnicodeEncodeError as error:  # The bytes that were not UTF-8 were escaped, to find their line now.
        position = error.start
    except UnicodeDecodeError:
        raise UsageError(f"{source} starts as UTF-16 text, but does not stay so. Save it as UTF-8.") from None
    line = first_number + text.count("\n", 0, position)
    raise UsageError(f"{source}, line {line}: this is not UTF-8 text. Unpack it, or save it as UTF-8.")

"""Finds the data in a file, folder or zip, and reads it as bytes or as blocks of whole lines."""

import bz2
import codecs
import glob
import gzip
import hashlib
import io
import lzma
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from recbench.errors import UsageError

Paths = str | Path | Sequence[str | Path]

MAX_LINE_BYTES = 4 * 2**20
BLOCK_CHARACTERS = 4 * 2**20

_MOVIELENS_FILES = ("u.data", "ratings.dat", "ratings.csv")
_DATA_SUFFIXES = {".csv", ".tsv", ".txt", ".dat", ".data", ".inter", ".parquet"}
_UNPACKERS: dict[bytes, Callable[..., Any]] = {b"\x1f\x8b": gzip.open, b"BZh": bz2.open, b"\xfd7zXZ": lzma.open}
_BYTES_FINGERPRINTED = 2**20
_PREVIEW_CHARACTERS = 2**17
_PREVIEW_LINES = 200


@dataclass(frozen=True)
class Source:
    path: Path
    member: str | None = None
    """The file within `path`, if that is a zip."""

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @property
    def files(self) -> tuple[Path, ...]:
        return (self.path,)

    def digest(self) -> str:
        """Of the files' names, sizes and sampled content, so a copy has the same."""
        contents = [(file.name, *fingerprint(file)[::3]) for file in self.files]
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        with _reading(self), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(file))
                try:
                    file = stack.enter_context(archive.open(self.member))
                except RuntimeError as error:  # A password, or a compression that Python lacks.
                    raise UsageError(f"Cannot unpack {self}: {error}. Unpack it yourself.") from None
            unpack = next((unpack for magic, unpack in _UNPACKERS.items() if starts_with(file, magic)), None)
            yield stack.enter_context(unpack(file)) if unpack else file


def find_source(path: Paths) -> Source:
    given = [Path(each).expanduser() for each in ([path] if isinstance(path, str | Path) else path)]
    found = [name for each in given for name in ([] if each.exists() else glob.glob(str(each))) or [each]]  # noqa: PTH207
    if len(found) != 1:
        raise UsageError(f"{path} names {len(found)} data files. Give one.")
    path = Path(found[0])
    with _reading(path):
        if path.is_dir():
            names = [file.relative_to(path).as_posix() for depth in ("*", "*/*") for file in path.glob(depth)]
            return Source(path / _choose(path, [name for name in names if (path / name).is_file()]))
        if path.exists() and not path.is_file():
            raise UsageError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
        with path.open("rb") as file:
            if not starts_with(file, b"PK\x03\x04"):
                return Source(path)
            with zipfile.ZipFile(file) as archive:
                return Source(path, _choose(path, archive.namelist()))


def fingerprint(path: Path) -> list[int]:
    """Changes whenever the file does. Copying can keep mtime but not ctime; the bytes are for coarse clocks."""
    with path.open("rb") as file:
        status = path.stat()
        start = file.read(_BYTES_FINGERPRINTED)
        file.seek(max(0, status.st_size - _BYTES_FINGERPRINTED))
        return [status.st_size, status.st_mtime_ns, status.st_ctime_ns, zlib.crc32(start + file.read(len(start)))]


def starts_with(file: IO[bytes], magic: bytes) -> bool:
    start = file.read(len(magic))
    file.seek(0)
    return start == magic


def _choose(container: Path, names: list[str]) -> str:
    """MovieLens's ratings, RecBole's interactions, or the only data file."""
    files = {name: PurePosixPath(name.lower().removesuffix(".gz")) for name in sorted(names)}
    files = {name: file for name, file in files.items() if not file.name.startswith((".", "readme", "license"))}
    found = (
        [name for name, file in files.items() if file.name in _MOVIELENS_FILES]
        or [name for name, file in files.items() if file.suffix == ".inter"]
        or [name for name, file in files.items() if file.suffix in _DATA_SUFFIXES]
    )
    if not found:
        raise UsageError(f"{container} holds no data file. Give a CSV, TSV or Parquet file, or one of MovieLens's.")
    if len(found) > 1:
        raise UsageError(f"{container} holds {len(found)} data files, such as {found[0]} and {found[1]}. Give one.")
    return found[0]


@contextmanager
def _reading(what: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if cause := getattr(error, "strerror", None):
            raise UsageError(f"Cannot read the data file {what}: {cause}. Check its path.") from None
        raise UsageError(f"{what} is damaged or cut short: {str(error).strip()}. Get a new copy.") from None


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
    """The text in blocks of whole lines, so that a file of any size takes little memory."""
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
    for block in blocks(source, characters=_PREVIEW_CHARACTERS):
        if block.data.strip():
            texts = enumerate(block.data.decode().split("\n"), int(block.numbers[0]))
            lines += [Line(number, text) for number, text in texts if text.strip(" \t,;|")]
        if len(lines) >= _PREVIEW_LINES or sum(len(line.text) for line in lines) > MAX_LINE_BYTES:
            break
    return lines[:_PREVIEW_LINES]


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

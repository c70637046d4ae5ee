"""Finds the files of a data set, in a path, a folder, a glob, a list of those, or a zip, and opens them."""

import glob
import hashlib
import lzma
import os
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path, PurePath
from typing import IO
from urllib.parse import unquote

import pyarrow as pa
import pyarrow.dataset

from recbench.errors import UsageError

Paths = str | Path | Sequence[str | Path]

# pyarrow tells a compression only by the file's name, which may be any.
_COMPRESSIONS = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\x28\xb5\x2f\xfd": "zstd", b"\x50\x2a\x4d\x18": "zstd"}
_XZ, _ZIP = b"\xfd7zXZ", b"PK\x03\x04"
_BYTES_SAMPLED, _FEWEST_BYTES_SAMPLED = 2**20, 2**12
_FILES_NAMED = 5

# These match a path from the folder or zip down, in lower case.
_PACKED = r"(\.\d+)?(\.(gz|bz2|xz|zst|zstd))?$"
_MARKER = re.compile(
    r"(^|/)(_success|_(common_)?metadata|_(started|committed)_\w+|\.ds_store|\.git(keep|ignore|attributes)|\._[^/]*"
    r"|[^/]*\.crc|(readme|license)(\.(md|txt|rst|html))?)$|(^|/)(__macosx|\.git)/"
)
_HIDDEN = re.compile(r"(^|/)(\.|_[^/=]*(/|$))")
_ABOUT = re.compile(r"(^|/)(readme|license)[^/]*$")
_MOVIELENS = re.compile(rf"(^|/)(u\.data|ratings\.(dat|csv)){_PACKED}")
_MOVIELENS_PART = re.compile(rf"{_MOVIELENS.pattern}|(^|/)ratings[-_.\d]+\.(dat|csv){_PACKED}")
_RECBOLE = re.compile(rf"\.inter{_PACKED}")
_PUBLISHED_WITH_RATINGS = re.compile(
    r"(^|/)((movies|users|tags|links|genome-\w+)\.(dat|csv)|u\.(genre|info|item|occupation|user)|u\w\.(base|test)"
    r"|allbut\.pl|mku\.sh|split_ratings\.sh|checksums\.txt|[^/]*\.(user|item|kg|link|net))$"
)
_DATA = re.compile(rf"\.(csv|tsv|txt|dat|data|parquet|pq|jsonl|ndjson){_PACKED}")
_PERHAPS_DATA = re.compile(rf"(\.(json|log|zip)|(^|/)[^./]+){_PACKED}")


@dataclass(frozen=True)
class DataFile:
    path: Path
    member: str | None = None
    """The file within `path`, if that is a zip."""
    partition: dict[str, str | None] = field(default_factory=dict)
    """The keys and values of the folders that it is in, such as day=3."""

    def __str__(self) -> str:
        return f"{self.path} ({self.member})" if self.member else str(self.path)

    @contextmanager
    def open(self) -> Iterator[IO[bytes]]:
        """The unpacked bytes."""
        with reading(self), ExitStack() as stack:
            file: IO[bytes] = stack.enter_context(self.path.open("rb"))
            if self.member:
                archive = stack.enter_context(zipfile.ZipFile(file))
                try:
                    file = stack.enter_context(archive.open(self.member))
                except RuntimeError as error:  # A password, or a compression that Python lacks.
                    raise UsageError(f"Cannot unpack {self}: {error}. Unpack it yourself.") from None
            start = file.read(len(_XZ))
            file.seek(0)
            if compression := next((name for magic, name in _COMPRESSIONS.items() if start.startswith(magic)), None):
                file = stack.enter_context(pa.input_stream(file, compression))
            yield stack.enter_context(lzma.open(file)) if start == _XZ else file  # pyarrow has no xz.

    def starts_with(self, *magic: bytes) -> bool:
        with self.open() as file:
            return file.read(max(map(len, magic))).startswith(magic)


@dataclass(frozen=True)
class Source:
    """A data set."""

    given: tuple[Path, ...]
    """The paths and globs that name it."""
    parts: tuple[DataFile, ...]
    """In the order in which they are read."""
    notes: tuple[str, ...] = ()
    """Of the files that are left out."""

    def __str__(self) -> str:
        return str(self.parts[0]) if len(self.parts) == 1 else _named(self.given)

    @property
    def files(self) -> tuple[Path, ...]:
        return tuple(part.path for part in self.parts)

    def digest(self) -> str:
        """Of the files' names, sizes and sampled content, so a copy has the same."""
        with reading(self):
            marks = fingerprints(self.files)
        contents = [(part.path.name, part.partition, mark[:2]) for part, mark in zip(self.parts, marks, strict=True)]
        return hashlib.sha256(repr(contents).encode()).hexdigest()[:16]


def find_source(path: Paths) -> Source:
    # Path.expanduser raises for a name such as ~$log.csv.
    given = tuple(Path(os.path.expanduser(each)) for each in ([path] if isinstance(path, str | Path) else path))  # noqa: PTH111
    if not given:
        raise UsageError("The list of data files is empty. Give a file, a folder or a glob.")
    files: list[Path] = []
    left_out: list[Path | str] = []
    for each in given:
        with reading(each):
            root = _root(each)
            for match in [each] if _is_literal(each) else _matches(each):
                below = "/".join(match.relative_to(root).parts)
                if given != (match,) and _is_marker(below):  # A shell's * brings them in too.
                    continue
                if match != each and _HIDDEN.search(below):
                    left_out.append(match)
                elif match.is_dir():
                    chosen, others = _choose(_names_in(match))
                    files += [match / name for name in chosen]
                    left_out += [match / name for name in others]
                else:
                    files.append(match)
    if not files:
        raise _no_data(_named(given), left_out)

    root = Path(os.path.commonpath([_root(each).absolute() for each in given]))
    parts: dict[Path, DataFile] = {}
    repeats = []
    for file in files:
        with reading(file):
            member, others = _member(file)
            left_out += [f"{file} ({name})" for name in others]
            part = DataFile(file, member, _partition(file.absolute().relative_to(root)))
            if parts.setdefault(file.resolve(), part) is not part:
                repeats.append(file)
    notes = [f"{_named(left_out)}: left out, as hidden or not named like the data files."] if left_out else []
    notes += [f"{_named(repeats)}: read once, though given or linked to twice."] if repeats else []
    return Source(given, tuple(parts.values()), tuple(notes))


def fingerprints(files: Sequence[Path]) -> list[list[int]]:
    """For each file, its size, a checksum of both its ends, and its times.

    Copying can keep mtime but not ctime, and the bytes are for coarse clocks.
    """
    marks, sampled = [], max(_FEWEST_BYTES_SAMPLED, _BYTES_SAMPLED // len(files))
    for path in files:
        with path.open("rb") as file:
            status = path.stat()
            start = file.read(sampled)
            file.seek(max(0, status.st_size - sampled))
            checksum = zlib.crc32(start + file.read(len(start)))
        marks.append([status.st_size, checksum, status.st_mtime_ns, status.st_ctime_ns])
    return marks


@contextmanager
def reading(what: object) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        if cause := getattr(error, "strerror", None):
            what = getattr(error, "filename", None) or what
            raise UsageError(f"Cannot read the data file {what}: {cause}. Check its path.") from None
        raise UsageError(f"{what} is damaged or cut short: {str(error).strip()}. Get a new copy.") from None


def _is_literal(path: Path) -> bool:
    return not re.search(r"[*?[]", str(path)) or path.exists()


def _root(path: Path) -> Path:
    """The deepest folder that holds all that the path names."""
    if _is_literal(path):
        return path if path.is_dir() else path.parent
    return next(filter(_is_literal, path.parents))


def _matches(pattern: Path) -> list[Path]:
    root = _root(pattern)
    names = glob.glob(str(pattern.relative_to(root)), root_dir=root, recursive=True)  # noqa: PTH207
    if not names:
        raise UsageError(f"No data file matches {pattern}. Check its path.")
    found = {root / name for name in names}  # With **, a folder's files are among them too.
    return sorted((path for path in found if found.isdisjoint(path.parents)), key=_natural)


def _names_in(folder: Path) -> list[str]:
    """pyarrow's own listing would pass over broken links without a word."""

    def stop(error: OSError) -> None:
        raise error

    walked = os.walk(folder, onerror=stop, followlinks=True)
    names = [Path(parent, name).relative_to(folder).as_posix() for parent, _, files in walked for name in files]
    if any(re.search(r"(^|/)(_delta_log|\.hoodie)/|(^|/)metadata/.*\.metadata\.json$", name) for name in names):
        raise UsageError(
            f"{folder} holds a Delta, Hudi or Iceberg table, whose files may keep rows that were deleted. "
            "Export it as Parquet, or give a glob of the files to read."
        )
    return names


def _choose(names: Sequence[str]) -> tuple[list[str], list[str]]:
    """The data files of a folder or zip, and the others but for markers."""
    names = [name for name in sorted(names, key=_natural) if not _is_marker(name)]
    eligible = [name for name in names if not _HIDDEN.search(name) and not _ABOUT.search(name.lower())]

    def like(pattern: re.Pattern[str]) -> list[str]:
        return [name for name in eligible if pattern.search(name.lower())]

    chosen = like(_MOVIELENS_PART) if like(_MOVIELENS) else like(_RECBOLE) or like(_DATA) or like(_PERHAPS_DATA)
    return chosen, sorted(set(names) - set(chosen), key=_natural)


def _member(path: Path) -> tuple[str | None, list[str]]:
    """If the file is a zip, the data file in it, and the others that the user is to be told of."""
    if path.exists() and not path.is_file():
        raise UsageError(f"{path} is a pipe or a device, and data is read more than once. Save it to a file.")
    with path.open("rb") as file:
        if file.read(len(_ZIP)) != _ZIP:
            return None, []
        with zipfile.ZipFile(file) as archive:
            chosen, others = _choose(
                [each.filename.removeprefix("./") for each in archive.infolist() if not each.is_dir()]
            )
            stored = {name.removeprefix("./"): name for name in archive.namelist()}
    if not chosen:
        raise _no_data(path, others)
    if len(chosen) > 1:
        raise UsageError(
            f"{path} holds {len(chosen)} data files, such as {chosen[0]} and {chosen[1]}. "
            "Unpack it, and give the folder or one of the files."
        )
    # Every download of MovieLens would get a warning for its other files.
    return stored[chosen[0]], [name for name in others if not _PUBLISHED_WITH_RATINGS.search(name.lower())]


def _partition(path: PurePath) -> dict[str, str | None]:
    keys = dict.fromkeys(unquote(name.partition("=")[0]) for name in path.parent.parts if "=" in name[1:])
    hive = pyarrow.dataset.HivePartitioning(pa.schema([(key, pa.string()) for key in keys]))
    try:
        values = pyarrow.dataset.get_partition_keys(hive.parse(f"/{path.as_posix()}")) if keys else {}
    except (pa.ArrowInvalid, UnicodeError) as error:
        raise UsageError(f"Cannot read the partition {path.parent}: {error}. Rename its folder.") from None
    return {key: values.get(key) for key in keys}


def _is_marker(name: str) -> bool:
    return bool(_MARKER.search(name.lower()))


def _natural(path: Path | str) -> list[tuple[list[int | str], str]]:
    """Sorts part-2 before part-10."""
    return [
        ([int(piece) if index % 2 else piece for index, piece in enumerate(re.split(r"(\d+)", name))], name)
        for name in PurePath(path).parts
    ]


def _no_data(container: object, others: Sequence[Path | str]) -> UsageError:
    only = f", only {_named(others)}" if others else ""
    return UsageError(
        f"{container} holds no data file{only}. Give a CSV, TSV, Parquet or JSON Lines file, or one of MovieLens's."
    )


def _named(paths: Sequence[Path | str]) -> str:
    more = f" and {len(paths) - _FILES_NAMED:,} more" if len(paths) > _FILES_NAMED else ""
    return ", ".join(map(str, paths[:_FILES_NAMED])) + more

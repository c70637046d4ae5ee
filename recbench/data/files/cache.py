"""Keeps converted logs in the user's cache, as raw arrays that are mapped into memory.

An entry is a folder for one data set and one set of options. Its manifest is written last, so one without is
unfinished.
"""

import errno
import hashlib
import json
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable, Container
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from operator import xor
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from recbench.checksums import Part, crc_error
from recbench.data.files.source import Source, fingerprints, reading
from recbench.errors import UsageError
from recbench.user_cache import cache_dir

FORMAT_VERSION = 4  # Raise it whenever the same file would be converted differently.
_MANIFEST = "manifest.json"

Fields = dict[str, Any]


class ArrayWriter:
    """Arrays that grow by blocks of rows. They are written, not mapped, so that a full disk is an error, not SIGBUS."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self.contents: dict[str, Fields] = {}

    def append(self, name: str, rows: np.ndarray) -> None:
        content = self.contents.setdefault(name, {"dtype": rows.dtype.str, "shape": [0, *rows.shape[1:]], "crc": 0})
        data = rows.ravel().data
        with (self._folder / name).open("ab") as file:
            file.write(data)
        content["shape"][0] += len(rows)
        content["crc"] = zlib.crc32(data, content["crc"])

    def read(self, name: str, start: int, count: int) -> np.ndarray:
        dtype = np.dtype(self.contents[name]["dtype"])
        return np.fromfile(self._folder / name, dtype, count, offset=start * dtype.itemsize)

    def remove(self, name: str) -> None:
        (self._folder / name).unlink()
        del self.contents[name]


@dataclass(frozen=True)
class Unchecked:
    """Arrays that are mapped, but whose checksums the ranks have yet to check."""

    entry: Path
    crcs: dict[str, int]
    copy: tuple[int, int]
    """Tells which ranks have the same files. Each node may have its own."""

    def error(self, part: Part) -> int:
        with suppress(OSError):
            errors = [_crc_error(self.entry / name, crc, part) for name, crc in self.crcs.items()]
            if _copy_at(self.entry) == self.copy:
                return sum(error << 32 * place for place, error in enumerate(errors))
        return 1 << 32 * len(self.crcs) + part.start  # No other part can cancel it.


def check_together(unchecked: Unchecked | None, rank: int, gather: Callable[[Any], list[Any]]) -> bool:
    """Whether this rank's arrays are sound. All ranks call it, and those with the same files each read a part."""
    copies = gather(unchecked and unchecked.copy)
    peers = [each for each, copy in enumerate(copies) if copy == copies[rank]]
    errors = gather(unchecked.error(Part(peers.index(rank), peers.index(rank) + 1, len(peers))) if unchecked else 0)
    return not reduce(xor, (errors[each] for each in peers))


def cached(
    source: Source, options: str, convert: Callable[[ArrayWriter], Fields], later: Container[str] = ()
) -> Fields:
    """The arrays that `convert` writes and the fields that it returns. It runs only if no sound entry has them.

    The arrays named in `later` are left for `check_together`, which takes the field `unchecked`.
    """
    with reading(source):
        key = {
            "version": FORMAT_VERSION,
            "path": ", ".join(str(each.resolve()) for each in source.given),
            "files": [str(file.resolve()) for file in source.files],
            "partitions": [part.partition for part in source.parts],
            "fingerprint": fingerprints(source.files),
            "notes": list(source.notes),
            "options": options,
        }
    entry = cache_dir() / "logs" / _digest([key["path"], options])
    if fields := _load(entry, key, later):
        return fields
    try:
        return _convert_once(entry, key, convert, later)
    except OSError as error:
        problem = f"Cannot keep the converted {source} in {entry.parent}: {error.strerror}."
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
            raise UsageError(f"{problem} Make room there, or set RECBENCH_CACHE_DIR to another folder.") from None
    warnings.warn(
        f"{problem} It is converted each time, until RECBENCH_CACHE_DIR names a writable folder.", stacklevel=1
    )
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder:  # What is mapped outlives its file.
        return _convert_once(Path(folder) / entry.name, key, convert, ())


def _convert_once(entry: Path, key: Fields, convert: Callable[[ArrayWriter], Fields], later: Container[str]) -> Fields:
    entry.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale(entry.parent)
    with _lock(entry):
        if fields := _load(entry, key, later):  # Another rank held the lock.
            return fields
        shutil.rmtree(entry, ignore_errors=True)  # Unlinked, not overwritten: a run may still have them mapped.
        entry.mkdir()
        try:
            arrays = ArrayWriter(entry)
            manifest = {"key": key, "fields": convert(arrays), "arrays": arrays.contents}
            if not _is_current(key):
                raise UsageError(f"{key['path']} changed while it was read. Try again once it is complete.")
            (entry / _MANIFEST).write_text(json.dumps(manifest | {"digest": _digest(manifest)}))
        except BaseException:
            shutil.rmtree(entry, ignore_errors=True)
            raise
        return _map(entry, manifest, later)


def _load(entry: Path, key: Fields, later: Container[str]) -> Fields | None:
    """None if the entry is absent, unfinished, damaged, or of another file or version."""
    manifest = _manifest(entry)
    if manifest is None or manifest["key"] != key:
        return None
    try:
        fields, arrays = _map(entry, manifest, later), manifest["arrays"]
        is_sound = not any(_crc_error(entry / name, arrays[name]["crc"]) for name in arrays if name not in later)
    except (OSError, ValueError):
        return None
    return fields if is_sound else None


def _manifest(entry: Path) -> Fields | None:
    try:
        manifest = json.loads((entry / _MANIFEST).read_text())
        return manifest if manifest.pop("digest") == _digest(manifest) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _map(entry: Path, manifest: Fields, later: Container[str]) -> Fields:
    fields = dict(manifest["fields"])
    if crcs := {name: content["crc"] for name, content in manifest["arrays"].items() if name in later}:
        fields["unchecked"] = Unchecked(entry, crcs, _copy_at(entry))
    for name, content in manifest["arrays"].items():
        dtype, shape = content["dtype"], tuple(content["shape"])
        # An empty file cannot be mapped.
        fields[name] = np.memmap(entry / name, dtype, "r", shape=shape) if all(shape) else np.empty(shape, dtype)
        fields[name].flags.writeable = False
    return fields


def _remove_stale(folder: Path) -> None:
    """Entries of which a file has changed or gone, those of older formats, and those that a killed process left."""
    for entry in filter(Path.is_dir, folder.iterdir()):
        with suppress(TimeoutError), _lock(entry).acquire(blocking=False):
            manifest = _manifest(entry)
            if manifest is None or manifest["key"]["version"] < FORMAT_VERSION or not _is_current(manifest["key"]):
                shutil.rmtree(entry, ignore_errors=True)


def _is_current(key: Fields) -> bool:
    try:
        return bool(fingerprints([Path(file) for file in key["files"]]) == key["fingerprint"])
    except OSError:
        return False


def _lock(entry: Path) -> FileLock:
    """Entries share 256 lock files, which then need not be deleted while someone may wait for them."""
    return FileLock(entry.with_name(f"{entry.name[:2]}.lock"))


def _crc_error(path: Path, crc: int, part: Part = Part()) -> int:
    with path.open("rb") as file:
        return crc_error(file, 0, path.stat().st_size, crc, part)


def _copy_at(entry: Path) -> tuple[int, int]:
    status = (entry / _MANIFEST).stat()
    return status.st_ino, status.st_ctime_ns


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]

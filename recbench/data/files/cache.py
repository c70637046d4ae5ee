"""Keeps converted logs in the user's cache, as raw arrays that are mapped into memory.

An entry is a folder for one file and one set of options. Its manifest is written last, so one without is unfinished.
"""

import errno
import hashlib
import json
import shutil
import tempfile
import warnings
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
from filelock import FileLock

from recbench.data.files.source import Source, fingerprint
from recbench.errors import UsageError
from recbench.user_cache import cache_dir

FORMAT_VERSION = 1  # Raise it whenever the same file would be converted differently.
_MANIFEST = "manifest.json"
_BYTES_CHECKED_AT_ONCE = 2**22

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


def cached(source: Source, options: str, convert: Callable[[ArrayWriter], Fields]) -> Fields:
    """The arrays that `convert` writes and the fields that it returns. It runs only if no sound entry has them."""
    path = str(source.path.resolve())
    key = {"version": FORMAT_VERSION, "path": path, "fingerprint": fingerprint(source.path), "options": options}
    entry = cache_dir() / "logs" / _digest([path, options])
    if fields := _load(entry, key):
        return fields
    try:
        return _convert_once(entry, key, convert)
    except OSError as error:
        problem = f"Cannot keep the converted {source} in {entry.parent}: {error.strerror}."
        if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOTDIR):
            raise UsageError(f"{problem} Make room there, or set RECBENCH_CACHE_DIR to another folder.") from None
    warnings.warn(
        f"{problem} It is converted each time, until RECBENCH_CACHE_DIR names a writable folder.", stacklevel=1
    )
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder:  # What is mapped outlives its file.
        return _convert_once(Path(folder) / entry.name, key, convert)


def _convert_once(entry: Path, key: Fields, convert: Callable[[ArrayWriter], Fields]) -> Fields:
    entry.parent.mkdir(parents=True, exist_ok=True)
    _remove_stale(entry.parent)
    with _lock(entry):
        if fields := _load(entry, key):  # Another rank held the lock.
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
        return _map(entry, manifest)


def _load(entry: Path, key: Fields) -> Fields | None:
    """None if the entry is absent, unfinished, damaged, or of another file or version."""
    manifest = _manifest(entry)
    if manifest is None or manifest["key"] != key:
        return None
    try:
        fields = _map(entry, manifest)
        is_sound = all(_crc(entry / name) == content["crc"] for name, content in manifest["arrays"].items())
    except (OSError, ValueError):
        return None
    return fields if is_sound else None


def _manifest(entry: Path) -> Fields | None:
    try:
        manifest = json.loads((entry / _MANIFEST).read_text())
        return manifest if manifest.pop("digest") == _digest(manifest) else None
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return None


def _map(entry: Path, manifest: Fields) -> Fields:
    fields = dict(manifest["fields"])
    for name, content in manifest["arrays"].items():
        dtype, shape = content["dtype"], tuple(content["shape"])
        # An empty file cannot be mapped.
        fields[name] = np.memmap(entry / name, dtype, "r", shape=shape) if all(shape) else np.empty(shape, dtype)
        fields[name].flags.writeable = False
    return fields


def _remove_stale(folder: Path) -> None:
    """Entries whose file has changed or gone, those of older formats, and those that a killed process left."""
    for entry in filter(Path.is_dir, folder.iterdir()):
        with suppress(TimeoutError), _lock(entry).acquire(blocking=False):
            manifest = _manifest(entry)
            if manifest is None or manifest["key"]["version"] < FORMAT_VERSION or not _is_current(manifest["key"]):
                shutil.rmtree(entry, ignore_errors=True)


def _is_current(key: Fields) -> bool:
    try:
        return bool(fingerprint(Path(key["path"])) == key["fingerprint"])
    except OSError:
        return False


def _lock(entry: Path) -> FileLock:
    """Entries share 256 lock files, which then need not be deleted while someone may wait for them."""
    return FileLock(entry.with_name(f"{entry.name[:2]}.lock"))


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while data := file.read(_BYTES_CHECKED_AT_ONCE):
            crc = zlib.crc32(data, crc)
    return crc


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]

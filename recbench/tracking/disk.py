"""Writing and locking files in a way that survives a kill, a power cut, or a disk that is full or read-only."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Self

from recbench.errors import UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_NOT_ALLOWED = (errno.EROFS, errno.EACCES, errno.EPERM)
_held: set["Lock"] = set()


class DiskFull(UsageError):
    """Or it takes no write for another reason, such as a read-only folder."""


def as_disk_full(error: BaseException | None, place: Path | str) -> DiskFull | None:
    """If that is its cause. `place` is named if the error itself names no file."""
    if isinstance(error, OSError) and error.errno in _NOT_ALLOWED and (error.filename or error.errno == errno.EROFS):
        return DiskFull(f"Cannot use {error.filename or place}: {error.strerror}. Get access, or use another folder.")
    return _as_lack_of_room(error, place)


def _as_lack_of_room(error: BaseException | None, place: Path | str) -> DiskFull | None:
    if error is None or isinstance(error, DiskFull):
        return error
    if not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        return _as_lack_of_room(error.__cause__ or error.__context__, place) if isinstance(error, Exception) else None
    what = f"cannot write {error.filename or place} ({os.strerror(error.errno)})"
    advice = "Free some space. `recbench sync` then uploads any steps that are waiting."
    return DiskFull(f"The disk is full, or a limit is reached: {what}. {advice}")


@contextmanager
def explaining_full_disk(place: Path | str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if full := as_disk_full(error, place):
            raise full from None
        raise


def is_writable(path: Path) -> bool:
    """Whether it can be changed or, if it is not there, made."""
    return os.access(next(filter(os.path.exists, (path, *path.absolute().parents))), os.W_OK)


def make_store_folder(folder: Path) -> None:
    """Our default one hides itself from git, so that it does not dirty the checkout that is being measured."""
    if folder.name == "mlruns" and not folder.exists():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / ".gitignore").write_text("*\n")
    folder.mkdir(parents=True, exist_ok=True)


def write_whole(path: Path, text: str, durable: bool = True) -> None:
    """A reader finds the old content or the new, never a part. If it is durable, that holds after a power cut too."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        with explaining_full_disk(path), draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        draft.replace(path)
    finally:
        with suppress(OSError):  # A read-only disk refuses even if there is no such file.
            draft.unlink()


class Lock:
    """Held until `close`. Unlike those of `filelock`, it can be shared, as a run's ranks need."""

    def __init__(self, path: Path, operation: int, flags: int = os.O_RDWR | os.O_CREAT) -> None:
        self._descriptor = os.open(path, flags, 0o666)
        _held.add(self)
        try:
            fcntl.flock(self._descriptor, operation)
        except OSError as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise
            advice = "Work in a folder whose file system has locks."
            raise UsageError(f"Cannot lock {path}: {error.strerror}. {advice}") from None

    @classmethod
    def shared(cls, path: Path) -> Self:
        return cls(path, fcntl.LOCK_SH)

    @classmethod
    def if_free(cls, path: Path) -> Self | None:
        """None if anyone holds it, or its folder is gone."""
        try:
            return cls(path, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, FileNotFoundError):
            return None

    def close(self) -> None:
        if self in _held:
            _held.remove(self)
            os.close(self._descriptor)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def is_held(path: Path) -> bool:
    try:
        Lock(path, fcntl.LOCK_EX | fcntl.LOCK_NB, os.O_RDWR if is_writable(path) else os.O_RDONLY).close()
    except (BlockingIOError, FileNotFoundError, NotADirectoryError) as error:
        return isinstance(error, BlockingIOError)
    return False


def _leave_to_parent() -> None:
    """Or a loader worker that outlives its rank would keep the run looking alive."""
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_leave_to_parent)

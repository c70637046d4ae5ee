"""Writing and locking files in a way that survives a kill, a power cut or a full disk."""

import errno
import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Self

from recbench.errors import UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_held: set["Lock"] = set()


class DiskFull(UsageError):
    pass


def as_disk_full(error: BaseException | None, place: Path | str) -> DiskFull | None:
    """If that is its cause. `place` is named if the error itself names no file."""
    if error is None or isinstance(error, DiskFull):
        return error
    if not (isinstance(error, OSError) and error.errno in _NO_ROOM):
        return as_disk_full(error.__cause__ or error.__context__, place) if isinstance(error, Exception) else None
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


def write_whole(path: Path, text: str) -> None:
    """A reader finds the old content or the new, never a part."""
    draft = path.with_name(f"{path.name}.draft")
    try:
        with explaining_full_disk(path), draft.open("w", encoding="utf-8", errors="replace") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


class Lock:
    """Held until `close`. Unlike those of `filelock`, it can be shared, as a run's ranks need."""

    def __init__(self, path: Path, operation: int) -> None:
        self._descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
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
    if not path.exists():
        return False
    if lock := Lock.if_free(path):
        lock.close()
    return lock is None


def _leave_to_parent() -> None:
    """Or a loader worker that outlives its rank would keep the run looking alive."""
    for lock in list(_held):
        lock.close()


os.register_at_fork(after_in_child=_leave_to_parent)

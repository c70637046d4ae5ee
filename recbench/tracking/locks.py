"""Locks that the system releases when their process dies, however it dies."""

import fcntl
import os
from pathlib import Path
from typing import Self

from recbench.errors import UsageError

_held: set["Lock"] = set()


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

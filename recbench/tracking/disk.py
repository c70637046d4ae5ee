"""Writing files that may meet a kill, a power cut or a full disk."""

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from recbench.errors import UsageError

_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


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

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


@contextmanager
def explaining_full_disk(place: Path | str) -> Iterator[None]:
    """`place` is named if the error itself names no file."""
    try:
        yield
    except OSError as error:
        if error.errno not in _NO_ROOM:
            raise
        cause = f"The disk is full, or a limit is reached: cannot write {error.filename or place} ({error.strerror})."
        raise DiskFull(f"{cause} Free some space. `recbench sync` then uploads any steps that are waiting.") from None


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

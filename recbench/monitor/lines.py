"""Samples the source line that a thread is on.

torch.profiler's own stacks give only a function's first line, and slow the host severalfold, which changes what
waits for what.
"""

import sys
import sysconfig
import threading
import time
from functools import cache
from pathlib import Path
from types import FrameType
from typing import NamedTuple, Self

import torch

_PERIOD_SECONDS = 0.001
_PLUMBING = (Path(torch.__file__).parent, Path(__file__).parent)
_INSTALLED = {"site-packages", "dist-packages"}


class Stay(NamedTuple):
    """A run of samples on one line, in Unix nanoseconds."""

    line: str
    start: int
    end: int


class LineSampler:
    """Follows the thread that enters it."""

    def __enter__(self) -> Self:
        self.stays: list[Stay] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True)
        # A call that blocks while it holds the GIL must hand it over as it returns, while still on its line.
        self._switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(_PERIOD_SECONDS / 5)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        sys.setswitchinterval(self._switch_interval)

    def _sample(self, followed: int) -> None:
        while True:
            due = time.time_ns() + round(_PERIOD_SECONDS * 1e9)
            if self._done.wait(_PERIOD_SECONDS):
                return
            line = _describe(sys._current_frames().get(followed))
            if self.stays and self.stays[-1].line == line:
                due = self.stays.pop().start
            self.stays.append(Stay(line, due, time.time_ns()))


def _describe(frame: FrameType | None) -> str:
    """The innermost line outside torch and, if that is a library's, the line of the user's that led there."""
    lines: list[str] = []
    while frame:
        file, installed = _locate(frame.f_code.co_filename)
        if file and not (installed and lines):
            lines.append(f"{file}:{frame.f_lineno} in {frame.f_code.co_name}")
            if not installed:
                break
        frame = frame.f_back
    return ", from ".join(lines)


@cache
def _locate(filename: str) -> tuple[str | None, bool]:
    """The file's path from its import root, unless it is plumbing, and whether it belongs to an installed library."""
    path = Path(filename)
    installed = not _INSTALLED.isdisjoint(path.parts)
    standard = filename.startswith("<") or (path.is_relative_to(sysconfig.get_path("stdlib")) and not installed)
    if standard or any(map(path.is_relative_to, _PLUMBING)):
        return None, installed
    roots = [root for root in (Path(entry).absolute() for entry in sys.path) if path.is_relative_to(root)]
    return min((str(path.relative_to(root)) for root in roots), key=len, default=filename), installed

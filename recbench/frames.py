"""Reads the Python frames of a thread that is running."""

import gc
import sys
from collections.abc import Callable, Iterator
from functools import partial
from operator import call
from types import FrameType
from typing import Any


def frames_of(thread: int) -> Iterator[FrameType]:
    """The innermost first."""
    frame = _without_collecting(sys._current_frames).get(thread)
    while frame:
        yield frame
        frame = _without_collecting(partial(getattr, frame, "f_back"))


def _without_collecting(read: Callable[[], Any]) -> Any:
    """Python 3.11 may collect garbage while it makes a frame's object. If the thread gets the GIL then, and leaves
    the frame, the process crashes.

    No bytecode runs between the three calls, so no other thread ever finds collection turned off.
    """
    pause, resume = partial(gc.set_threshold, 0), partial(gc.set_threshold, *gc.get_threshold())
    calls: list[Callable[[], Any]] = [pause, read, resume]
    return list(map(call, calls))[1]

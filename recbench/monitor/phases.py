"""Splits a step into its phases. It is in one at a time, so they add up."""

import time
from typing import Any

from recbench.monitor.profiler import TraceWindow
from recbench.monitor.steps import StepRecorder

COLUMNS = {"forward": "forward_ms", "backward": "backward_ms", "optimizer": "optimizer_ms"}
"""The phases that are timed on the clock of `step_ms`. `data` is timed on the host's, and any other is only a name."""


class Phases:
    """Where nothing marks the forward pass, it is what lies between a batch's arrival and the backward pass."""

    def __init__(self, steps: StepRecorder, window: TraceWindow | None) -> None:
        self.current: str | None = None
        self.paused = False
        self.forward_since: Any = None
        """The mark of the batch's arrival, or of the end of the last pass over it. None if that is not known."""
        self._steps, self._window = steps, window
        self._since: Any = None
        self._forward_is_marked: bool | None = None

    def switch(self, name: str | None) -> str | None:
        """Returns the phase that this ends."""
        ended, steps, mark = self.current, self._steps, None
        if self.paused or name == ended:
            return ended
        if ended in COLUMNS:
            mark = steps.end_phase(COLUMNS[ended], self._since)
            if self.forward_since is not None:
                self.forward_since = mark
        elif ended == "data":
            steps.row["data_ms"] = steps.row.get("data_ms", 0.0) + (time.perf_counter() - self._since) * 1000
        elif name == "backward":
            if self._forward_is_marked is None:
                self._forward_is_marked = "forward_ms" in steps.row
            if self.forward_since is not None and not self._forward_is_marked:
                mark = steps.end_phase("forward_ms", self.forward_since)

        self.current = name
        if name in COLUMNS:
            self._since = steps.mark() if mark is None else mark
        elif name == "data":
            self._since = time.perf_counter()
        if self._window:
            self._window.begin_phase(name)
        return ended

    def batch_arrived(self) -> None:
        if not (self._forward_is_marked or self.current or self.paused):
            self.forward_since = self._steps.mark()
            if self._window:
                self._window.begin_phase("forward")


class Block:
    """A phase for the length of a `with`. The one around it goes on afterwards."""

    __slots__ = ("_name", "_outer", "_phases")

    def __init__(self, phases: Phases, name: str) -> None:
        self._phases, self._name = phases, name

    def __enter__(self) -> None:
        self._outer = self._phases.switch(self._name)

    def __exit__(self, *_: object) -> None:
        self._phases.switch(self._outer)

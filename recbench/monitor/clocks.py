"""The clock that steps and phases are marked on: the host's, or on CUDA the compute stream's."""

import time
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any:
        """The point that the work issued so far will reach."""

    def reached(self, mark: Any) -> bool: ...
    def ms_between(self, start: Any, end: Any) -> float: ...

    def recycle(self, marks: list[Any]) -> None:
        """Take back marks that will not be read again."""


class HostClock:
    def mark(self) -> float:
        return time.perf_counter()

    def reached(self, mark: float) -> bool:
        return True

    def ms_between(self, start: float, end: float) -> float:
        return (end - start) * 1000

    def recycle(self, marks: list[float]) -> None:
        pass


class CudaClock:
    """Marks are CUDA events. They are reused, as making one costs more than recording it."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.accelerator.current_stream(device)
        self._spare: list[torch.Event] = []

    def mark(self) -> torch.Event:
        event = self._spare.pop() if self._spare else torch.Event("cuda", enable_timing=True)
        event.record(self._stream)
        return event

    def reached(self, mark: torch.Event) -> bool:
        return mark.query()

    def ms_between(self, start: torch.Event, end: torch.Event) -> float:
        return start.elapsed_time(end)

    def recycle(self, marks: list[torch.Event]) -> None:
        self._spare += marks

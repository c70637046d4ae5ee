"""The clocks that work is marked on: the host's, or on CUDA the compute stream's."""

import time
from typing import Any, Protocol

import torch


class Clock(Protocol):
    def mark(self) -> Any:
        """The point that the work issued so far will reach."""

    def ms_between(self, start: Any, end: Any) -> float: ...


class HostClock:
    def mark(self) -> float:
        return time.perf_counter()

    def ms_between(self, start: float, end: float) -> float:
        return (end - start) * 1000


class CudaClock:
    def __init__(self, device: torch.device) -> None:
        self._stream = torch.accelerator.current_stream(device)

    def mark(self) -> torch.Event:
        event = torch.Event("cuda", enable_timing=True)
        event.record(self._stream)
        return event

    def ms_between(self, start: torch.Event, end: torch.Event) -> float:
        return start.elapsed_time(end)

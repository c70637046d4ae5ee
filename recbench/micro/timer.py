"""The timer of every benchmark, and rounds in which several cases take turns."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import fmean
from typing import Any, TypeVar

import torch

from recbench.monitor.clocks import Clock, CudaClock, HostClock

CPU = torch.device("cpu")

Case = TypeVar("Case")


class Timer:
    def __init__(self, device: torch.device = CPU, on_stream: bool = False) -> None:
        """Starts at once. It reads the host's clock, each time after the work on all the device's streams is done.

        With `on_stream`, it records CUDA events on the current stream instead, so the host is free to run ahead.
        """
        self._device, self._on_stream = device, on_stream and device.type == "cuda"
        self._clock: Clock = CudaClock(device) if self._on_stream else HostClock()
        self._laps: defaultdict[str, list[tuple[Any, Any]]] = defaultdict(list)
        self._start = self._mark()

    def elapsed_ms(self) -> float:
        """Since the start, or the end of the last lap."""
        return self._mean_ms([(self._start, self._mark())])

    def lap(self, name: str) -> None:
        """Ends a lap of this name, and starts the next."""
        end = self._mark()
        self._laps[name].append((self._start, end))
        self._start = end

    @contextmanager
    def span(self, name: str) -> Iterator[None]:
        """A lap of the block alone."""
        self._start = self._mark()
        yield
        self.lap(name)

    def means(self) -> dict[str, float]:
        """The milliseconds of a lap of each name."""
        return {name: self._mean_ms(laps) for name, laps in self._laps.items()}

    def _mark(self) -> Any:
        if not self._on_stream:
            synchronize(self._device)
        return self._clock.mark()

    def _mean_ms(self, laps: list[tuple[Any, Any]]) -> float:
        if self._on_stream:
            synchronize(self._device)
        return fmean(self._clock.ms_between(start, end) for start, end in laps)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_ms(action: Callable[[], object], iterations: int = 1, device: torch.device = CPU) -> float:
    """The mean of calls in a row, with no wait for the device between them."""
    timer = Timer(device)
    for _ in range(iterations):
        action()
    return timer.elapsed_ms() / iterations


def alternate(measures: Mapping[Case, Callable[[], float]], rounds: int, warmup: int = 0) -> dict[Case, list[float]]:
    """Each case's figure in each round after the warm-up. In turns, a drift in the machine's speed meets all alike."""
    taken = [{case: measure() for case, measure in measures.items()} for _ in range(warmup + rounds)]
    return {case: [figures[case] for figures in taken[warmup:]] for case in measures}

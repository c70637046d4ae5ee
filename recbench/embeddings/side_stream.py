"""A row store's second CUDA stream, for work that runs beside the model's."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext

import torch
from torch import Tensor


class SideStream:
    """Orders a store's work between the compute stream and one of its own. On a CPU, there is nothing to order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._reached: torch.Event | None = None
        self._used = self._forked = False

    def mark(self) -> None:
        """On the compute stream: all that is queued so far has to be done before the side stream's next work."""
        self._reached = self.queued()

    def queued(self) -> torch.Event | None:
        """Happens once all that is now queued on the current stream is done."""
        if not self._stream:
            return None
        event = torch.Event(self._device)
        event.record()
        return event

    @contextmanager
    def running(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        """Runs the block after the last mark, and after the current stream, which made `inputs`."""
        if not self._stream:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        if self._reached:
            self._stream.wait_event(self._reached)
        for tensor in inputs:
            tensor.record_stream(self._stream)
        self._used = True
        with self._stream:
            yield

    def join(self, results: Iterable[Tensor] = ()) -> None:
        """Makes the current stream wait for the side stream, and a user of its `results`."""
        if self._stream and self._used:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._stream)
            for tensor in results:
                tensor.record_stream(current)

    @contextmanager
    def forked(self) -> Iterator[None]:
        """In a way that a graph can capture. All that the block uses has to be kept until `join_fork`."""
        if self._stream:
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            self._forked = True
        with self._stream or nullcontext():
            yield

    def join_fork(self) -> None:
        if self._stream and self._forked:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
            self._forked = False

    def drain(self) -> None:
        if self._stream:
            torch.cuda.synchronize(self._device)

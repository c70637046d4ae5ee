"""Brings small CUDA tensors to the host without waiting for them."""

from collections import defaultdict
from typing import NamedTuple

import torch
from torch import Tensor


class Copy(NamedTuple):
    on_host: Tensor
    done: torch.Event | None
    """None for a copy on the compute stream, which is done when its step is."""


class Readback:
    """Buffers are reused, as pinning one costs more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._compute_stream = torch.accelerator.current_stream(device)
        self._spare: defaultdict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)

    def start(self, value: Tensor) -> Copy:
        """The copy is queued now, so the caller is free to change the tensor."""
        kind = value.dtype, value.numel()
        on_host = spare.pop() if (spare := self._spare[kind]) else _pinned(*kind)
        on_host.copy_(value.flatten() if value.ndim > 1 else value, non_blocking=True)
        stream = torch.accelerator.current_stream(value.get_device())
        return Copy(on_host, None if stream == self._compute_stream else stream.record_event())

    def finish(self, copy: Copy) -> list[float]:
        self._spare[copy.on_host.dtype, len(copy.on_host)].append(copy.on_host)
        return copy.on_host.tolist()


def _pinned(dtype: torch.dtype, count: int) -> Tensor:
    with torch.inference_mode(False):  # Or one made during validation could not be reused in training.
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)

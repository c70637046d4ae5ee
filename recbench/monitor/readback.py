"""Brings one-element CUDA tensors to the host without waiting for them."""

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
        self._spare: defaultdict[torch.dtype, list[Tensor]] = defaultdict(list)

    def start(self, value: Tensor) -> Copy:
        """The copy is queued now, so the caller is free to change the tensor."""
        spare = self._spare[value.dtype]
        on_host = spare.pop() if spare else _pinned_scalar(value.dtype)
        on_host.copy_(value.reshape(()) if value.ndim else value, non_blocking=True)
        stream = torch.accelerator.current_stream(value.get_device())
        return Copy(on_host, None if stream == self._compute_stream else stream.record_event())

    def finish(self, copy: Copy) -> float:
        self._spare[copy.on_host.dtype].append(copy.on_host)
        return copy.on_host.item()


def _pinned_scalar(dtype: torch.dtype) -> Tensor:
    with torch.inference_mode(False):  # Or one made during validation could not be reused in training.
        return torch.empty((), dtype=dtype, device="cpu", pin_memory=True)

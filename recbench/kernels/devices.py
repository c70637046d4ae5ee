"""What kernels ask about a device, and how they send it a table."""

from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from recbench.errors import UsageError


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


def require_triton(device: torch.device, user: str, fix: str) -> None:
    if device.type != "cuda":
        raise UsageError(f"{user} needs a CUDA device, and this run is on {device.type}. {fix}.")
    if find_spec("triton") is None:
        raise UsageError(f"{user} needs Triton, which is not installed. {fix}, or install it.")
    if torch.cuda.get_device_capability(device) < (8, 0):
        raise UsageError(f"{user} needs an Ampere GPU or newer. {fix}.")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, as a copy from any other waits for the device."""
    if device.type != "cuda":
        return torch.tensor(array)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu", pin_memory=True)
    pinned.numpy()[...] = array  # torch would wake all its threads for this, which can take a millisecond.
    return pinned.to(device, non_blocking=True)

"""What kernels ask of a device, how they send it a table, and the loading of cuBLAS's kernels before training."""

from collections.abc import Callable
from functools import cache
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor, nn

from recbench.errors import UsageError

_TRIES = 512, 2048
"""The fewest and the most row counts that `load_product_kernels` tries. Small weights, which cost little, get more."""
_WEIGHTS_TRIED = 2**30
_PRODUCTS_TRIED, _LEAST_WEIGHTS = 2**48, 2**20
"""What one kind of layer may cost, in rows times weights. A smaller layer is bound by memory, and costs no less."""
_ROWS_APART = 64


@cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device)[0] == 9


@cache
def has_fp8(device: torch.device) -> bool:
    """Whether its tensor cores multiply 8-bit floats, as they have since Ada."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 9)


@cache
def shared_memory(device: torch.device) -> int:
    """The most bytes that a block may have. For Triton's interpreter, it is the least of any GPU since Ampere."""
    if device.type != "cuda":
        return 99 * 1024
    return torch.cuda.get_device_properties(device).shared_memory_per_block_optin  # type: ignore[attr-defined]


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


def require_triton_dtype(dtype: torch.dtype, user: str, fix: str) -> None:
    if dtype not in (torch.bfloat16, torch.float16, torch.float32):
        raise UsageError(f"{user} takes bfloat16, float16 or float32, not {dtype}. {fix}.")


def to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """From pinned memory, as a copy from any other waits for the device."""
    if device.type != "cuda":
        return torch.tensor(array)
    pinned = torch.empty(array.shape, dtype=getattr(torch, array.dtype.name), device="cpu", pin_memory=True)
    pinned.numpy()[...] = array  # torch would wake all its threads for this, which can take a millisecond.
    return pinned.to(device, non_blocking=True)


def _plain_passes(weight: Tensor, has_bias: bool, most_rows: int, dtype: torch.dtype) -> Callable[[int], None]:
    weight = torch.zeros_like(weight, dtype=dtype)
    inputs, outputs = weight.new_zeros(most_rows, weight.shape[1]), weight.new_zeros(most_rows, len(weight))
    bias = weight.new_zeros(len(weight))

    def run(rows: int) -> None:
        x, y = inputs[:rows], outputs[:rows]
        if has_bias:
            torch.addmm(bias, x, weight.t(), out=y)
        else:
            y.addmm_(x, weight.t())
        torch.mm(y, weight, out=x)
        torch.mm(y.t(), x, out=weight)

    return run


@torch.no_grad()
def load_product_kernels(
    model: nn.Module,
    fewest_rows: int,
    most_rows: int,
    dtype: torch.dtype,
    passes: Callable[..., Callable[[int], None]] | None = None,
) -> None:
    """Runs the products of each kind of linear layer, forward and backward, at row counts across that range.

    cuBLAS chooses among hundreds of kernels by the number of rows, and loads each at its first use. That waits for the
    device to finish all that is queued. With jagged batches, it would happen in about one step of three, long after the
    warm-up.
    """
    linears = [part for part in model.modules() if isinstance(part, nn.Linear)]
    for linear in {(each.weight.shape, each.bias is None): each for each in linears}.values():
        size = linear.weight.numel()
        run = (passes or _plain_passes)(linear.weight, linear.bias is not None, most_rows, dtype)
        tries = min(int(np.clip(_WEIGHTS_TRIED // size, *_TRIES)), (most_rows - fewest_rows) // _ROWS_APART)
        tries = min(tries, _PRODUCTS_TRIED // (max(most_rows, 1) * max(size, _LEAST_WEIGHTS)))
        # Downwards, so that each result fits the memory of the one before.
        for rows in np.geomspace(max(1, most_rows), max(1, fewest_rows), tries, dtype=int).tolist():
            run(rows)

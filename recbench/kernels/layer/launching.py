"""The shapes in which the layer's kernels are launched. None depends on the batch, so none is compiled twice."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recbench.kernels.devices import multiprocessors


class Tuning(NamedTuple):
    programs_per_sm: int
    """For a tile of 1,024 elements, and in inverse proportion for others. Each takes every so many tiles."""
    stages: int
    """Above 1, a program copies tiles to shared memory ahead of their use."""
    tile: int = 256
    """Elements, unless one row is wider. With several rows in a tile, the compiler moves values between threads."""
    elements_per_thread: int = 8


# A backward program writes a row of partial sums, so they are only as many as can be resident at once.
TUNINGS = {
    "norm_forward": Tuning(64, 3),
    "silu_forward": Tuning(256, 1),
    "gate_forward": Tuning(64, 3),
    "gate_backward": Tuning(4, 3),
    "silu_backward": Tuning(4, 3),
    "norm_backward": Tuning(4, 3),
}
MAX_WIDTH = 8192
_MAX_WARPS = 16
_STAGED_BYTES = 8192
"""For each input. Six of them fit the shared memory of every GPU since Ampere."""


class _Shape(NamedTuple):
    most_programs: int
    rows: int
    options: dict[str, Any]


class Launcher:
    """A kernel's tokens, width, dtype and device are those of `like`, which is [tokens, width]."""

    def programs(self, name: str, like: Tensor) -> int:
        return _programs(_shape_for(name, like), like)

    def __call__(self, name: str, like: Tensor, *tensors: Tensor | None, programs: int = 0, **constants: Any) -> None:
        if tokens := like.shape[0]:
            shape = _shape_for(name, like)
            _kernel(name)[(programs or _programs(shape, like),)](*tensors, tokens, **constants, **shape.options)


def _programs(shape: _Shape, like: Tensor) -> int:
    return min(shape.most_programs, -(-like.shape[0] // shape.rows))


def _shape_for(name: str, like: Tensor) -> _Shape:
    return _shape(TUNINGS[name], like.shape[1], like.itemsize, like.device)


@cache
def _shape(tuning: Tuning, width: int, itemsize: int, device: torch.device) -> _Shape:
    block = max(8, 1 << (width - 1).bit_length())
    if device.type == "cuda":
        tile = max(block, tuning.tile)
        programs = multiprocessors(device) * max(1, tuning.programs_per_sm * 1024 // tile)
    else:  # Triton's interpreter takes as long for any tile.
        tile, programs = max(block, 1024), 3
    options = {
        "WIDTH": width,
        "BLOCK": block,
        "ROWS": tile // block,
        "STAGES": min(tuning.stages, 1 + _STAGED_BYTES // (tile * itemsize)),
        "num_warps": min(_MAX_WARPS, max(1, tile // (32 * tuning.elements_per_thread))),
        # Left to the compiler, a value rebuilt in the backward pass could be rounded unlike the original.
        "enable_fp_fusion": False,
    }
    return _Shape(programs, tile // block, options)


@cache
def _kernel(name: str) -> Any:
    """Triton is imported late, as a machine without a GPU need not have it."""
    module = "triton_gate" if name.startswith("gate") else "triton_project"
    return getattr(import_module(f"{__package__}.{module}"), name)

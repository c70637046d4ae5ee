"""Launches the layer's kernels, in shapes that do not depend on the batch, so that none is compiled twice."""

from collections.abc import Callable
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor

from recbench.counts import Count, counted
from recbench.kernels.devices import multiprocessors

TOKEN_MULTIPLE = 128
"""A transposed operand is padded with zeros to a multiple of so many tokens, which aligns its rows."""
_TILE = 256
"""Elements, unless one row is wider. With several rows in a tile, the compiler moves values between threads."""
_MAX_WARPS = 16
_STAGED_BYTES = 8192
"""For each input. Six of them fit the shared memory of every GPU since Ampere."""


class Tuning(NamedTuple):
    programs_per_sm: int
    """For a tile of 1,024 elements, and in inverse proportion for others. Each takes every so many tiles."""
    stages: int
    """Above 1, a program copies tiles to shared memory ahead of their use."""
    elements_per_thread: int


# A backward program writes a row of partial sums, so they are only as many as can be resident at once.
TUNINGS = {
    "norm_forward": Tuning(64, 2, 16),
    "silu_forward": Tuning(256, 1, 8),
    "gate_forward": Tuning(16, 3, 16),
    "gate_backward": Tuning(4, 3, 16),
    "norm_backward": Tuning(6, 3, 16),
}


class _Kind(NamedTuple):
    line: str
    """Its name in the breakdown."""
    share_of_uvqk: float
    """What it touches of that, and of its gradient."""


_KINDS = {"norm": _Kind("layer norm", 0), "silu": _Kind("SiLU", 1), "gate": _Kind("gate", 1 / 4)}


class _Shape(NamedTuple):
    most_programs: int
    rows: int
    options: dict[str, Any]


class Launcher:
    def programs(self, name: str, like: Tensor) -> int:
        return _programs(_shape(TUNINGS[name], like.shape[1], like.itemsize, like.device), like)

    def __call__(self, name: str, like: Tensor, *tensors: Tensor | None, **constants: Any) -> None:
        """A kernel of whole rows. Its tokens, width, dtype and device are those of `like`, which is [tokens, width]."""
        if not len(like):
            return
        shape = _shape(TUNINGS[name], like.shape[1], like.itemsize, like.device)
        count = None if constants.get("MEANS") == "write" else partial(_count, name, like, tensors)
        line, grid = _KINDS[name.partition("_")[0]].line, (_programs(shape, like),)
        self.run(f"triton_kernels.{name}", grid, line, count, *tensors, len(like), **constants, **shape.options)

    def run(
        self, kernel: str, grid: tuple[int, ...], line: str, count: Callable[[], Count] | None, *args: Any, **rest: Any
    ) -> None:
        """Any kernel. `line` and `count` are for the breakdown."""
        with counted(line, count):
            # Left to the compiler, a value rebuilt in the backward pass could be rounded unlike the original.
            _kernel(kernel)[grid](*args, **rest, enable_fp_fusion=False)


def dropped_draws(dropout: float) -> int:
    """The kernels' DROPPED: how many of the values of a 16-bit draw drop an element."""
    return min(round(dropout * 2**16), 2**16 - 1)


def _count(name: str, like: Tensor, tensors: tuple[Tensor | None, ...]) -> Count:
    uvqk, share = (len(like), 4 * like.shape[1]), _KINDS[name.partition("_")[0]].share_of_uvqk
    return Count(sum(each.nbytes * (share if each.shape == uvqk else 1) for each in tensors if each is not None))


def _programs(shape: _Shape, like: Tensor) -> int:
    return min(shape.most_programs, -(-like.shape[0] // shape.rows))


@cache
def _shape(tuning: Tuning, width: int, itemsize: int, device: torch.device) -> _Shape:
    block = max(8, 1 << (width - 1).bit_length())
    if device.type == "cuda":
        tile = max(block, _TILE)
        programs = multiprocessors(device) * max(1, tuning.programs_per_sm * 1024 // tile)
    else:  # Triton's interpreter takes as long for any tile.
        tile, programs = max(block, 1024), 3
    options = {
        "WIDTH": width,
        "BLOCK": block,
        "ROWS": tile // block,
        "STAGES": min(tuning.stages, 1 + _STAGED_BYTES // (tile * itemsize)),
        "num_warps": min(_MAX_WARPS, max(1, tile // (32 * tuning.elements_per_thread))),
    }
    return _Shape(programs, options["ROWS"], options)


@cache
def _kernel(path: str) -> Any:
    """Triton is imported late, as a machine without a GPU need not have it."""
    module, name = path.split(".")
    return getattr(import_module(f"recbench.kernels.layer.{module}"), name)

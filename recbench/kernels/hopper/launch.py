"""Launches the Hopper kernels, with the tile sizes that are fastest on an H100."""

from functools import cache, partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from recbench.kernels.devices import multiprocessors, to_device
from recbench.kernels.hopper.forward import attend
from recbench.kernels.hopper.key_gradients import key_gradients
from recbench.kernels.hopper.query_gradients import query_gradients
from recbench.kernels.hopper.schedule import WORKSPACE_BYTES, BlockSizes, Strands
from recbench.kernels.mask import JaggedMask

_GROUP_KEYS = 64  # The rows of one product of four warps.
_BEYOND_ANY_LENGTH = 2**30


class Tiling(NamedTuple):
    sizes: BlockSizes
    slots: int
    """Blocks of the streamed side that shared memory holds."""


class Tuning(NamedTuple):
    forward: Tiling
    backward: Tiling
    query_slots: int


TUNINGS = {
    16: Tuning(Tiling(BlockSizes(64, 128), 3), Tiling(BlockSizes(64, 128), 4), 4),
    32: Tuning(Tiling(BlockSizes(64, 128), 3), Tiling(BlockSizes(64, 128), 4), 4),
    64: Tuning(Tiling(BlockSizes(128, 64), 4), Tiling(BlockSizes(64, 128), 4), 4),
    128: Tuning(Tiling(BlockSizes(64, 128), 3), Tiling(BlockSizes(64, 128), 3), 3),
    256: Tuning(Tiling(BlockSizes(64, 64), 2), Tiling(BlockSizes(64, 64), 2), 4),
}


def output(q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, alpha: float, scale: float) -> Tensor:
    _, heads, head_dim = q.shape
    sizes, slots = TUNINGS[head_dim].forward
    key = ("forward", heads, sizes)
    if key not in mask.schedules:
        mask.schedules[key] = _upload(_strands(mask, q, sizes).forward(), q.device)
    tiles = mask.schedules[key]
    out = q.new_empty(q.shape)
    inputs = _rows(q, sizes.queries), _rows(k, sizes.keys), _rows(v, sizes.keys)
    attend[(len(tiles),)](*inputs, out, tiles, alpha, scale, *_rules(mask), heads, slots)
    return out


def gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, mask: JaggedMask, alpha: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, head_dim = q.shape
    _, (sizes, slots), query_slots = TUNINGS[head_dim]
    key = ("backward", heads, sizes)
    if key not in mask.schedules:
        limit = WORKSPACE_BYTES // (sizes.queries * sizes.keys * q.itemsize)
        plan = _strands(mask, q, sizes).backward(limit)
        mask.schedules[key] = plan, *(_upload(each, q.device) for each in plan[:3])
    plan, key_tiles, query_tiles, pair_slots = mask.schedules[key]
    dq, dk, dv = (q.new_empty(q.shape) for _ in range(3))
    d_scores = q.new_empty(plan.slot_count * sizes.keys, 1, sizes.queries)
    own, streamed = partial(_rows, rows=_GROUP_KEYS), partial(_rows, rows=sizes.queries)
    inputs = streamed(q), own(k), own(v), streamed(d_out), own(d_scores)
    factors = _rows(k, sizes.keys), _rows(d_scores, sizes.keys)
    settings = pair_slots, alpha, scale, *_rules(mask), heads, slots, sizes.keys == _GROUP_KEYS
    for by_keys, by_queries in plan.rounds:
        key_gradients[(by_keys.stop - by_keys.start,)](*inputs, dk, dv, key_tiles, by_keys.start, *settings)
        query_gradients[(by_queries.stop - by_queries.start,)](
            *factors, dq, query_tiles, by_queries.start, alpha * scale, heads, query_slots
        )
    return dq, dk, dv


def _rules(mask: JaggedMask) -> tuple[Tensor, int, int, int]:
    window = _BEYOND_ANY_LENGTH if mask.window is None else min(mask.window, _BEYOND_ANY_LENGTH)
    return mask.targets, mask.context, window, min(mask.target_group, _BEYOND_ANY_LENGTH)


def _strands(mask: JaggedMask, q: Tensor, sizes: BlockSizes) -> Strands:
    return Strands(mask, q.shape[1], sizes, multiprocessors(q.device))


def _upload(table: np.ndarray, device: torch.device) -> Tensor:
    return to_device(np.ascontiguousarray(table, np.int32), device)


def _rows(x: Tensor, rows: int) -> TensorDescriptor:
    tokens, heads, head_dim = x.shape
    return TensorDescriptor(x, [tokens, heads * head_dim], [x.stride(0), 1], [rows, head_dim], _layout(head_dim))


@cache
def _layout(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, 2 * columns), element_bitwidth=16, rank=2)

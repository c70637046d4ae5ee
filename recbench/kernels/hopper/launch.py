"""Launches the Hopper kernels, with the tile sizes that are fastest on an H100."""

from functools import cache, partial
from typing import NamedTuple

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from recbench.kernels import triton_attention as portable
from recbench.kernels.hopper.forward import attend
from recbench.kernels.hopper.key_gradients import key_gradients
from recbench.kernels.hopper.query_gradients import query_gradients
from recbench.kernels.jagged import BEYOND_ANY_LENGTH, JaggedMask
from recbench.kernels.schedule import WIDEST_WITHOUT_WORKSPACE, BlockSizes, backward_plan, key_tiles, query_tiles

_GROUP_KEYS = 64  # The rows of one product of four warps.


class Tiling(NamedTuple):
    sizes: BlockSizes
    slots: int
    """Blocks of the streamed side that shared memory holds."""


# By padded head dim: the tilings of `attend` and of `key_gradients`.
TILINGS = {
    16: (Tiling(BlockSizes(64, 128), 3), Tiling(BlockSizes(64, 128), 4)),
    32: (Tiling(BlockSizes(64, 128), 3), Tiling(BlockSizes(64, 128), 4)),
    64: (Tiling(BlockSizes(128, 64), 4), Tiling(BlockSizes(64, 128), 4)),
    128: (Tiling(BlockSizes(64, 128), 3), Tiling(BlockSizes(64, 128), 3)),
    256: (Tiling(BlockSizes(64, 64), 2), Tiling(BlockSizes(64, 64), 2)),
}
_QUERY_GRADIENT_SLOTS = {128: 3, 256: 4}


def output(q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, alpha: float, scale: float) -> Tensor:
    _, heads, head_dim = q.shape
    (sizes, slots), _ = TILINGS[head_dim]
    tiles, out = query_tiles(mask, heads, sizes), portable.new_result(q, mask)
    inputs = _rows(q, sizes.queries), _rows(k, sizes.keys), _rows(v, sizes.keys)
    attend[(len(tiles),)](*inputs, out, tiles, alpha, scale, *_rules(mask), heads, slots)
    return out


def gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, mask: JaggedMask, alpha: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    _, heads, head_dim = q.shape
    _, (sizes, slots) = TILINGS[head_dim]
    dk, dv = portable.new_result(q, mask), portable.new_result(q, mask)
    own, streamed = partial(_rows, rows=_GROUP_KEYS), partial(_rows, rows=sizes.queries)
    tensors = streamed(q), own(k), own(v), streamed(d_out), dk, dv
    settings = alpha, scale, *_rules(mask), heads, slots, sizes.keys == _GROUP_KEYS

    if head_dim <= WIDEST_WITHOUT_WORKSPACE:
        tiles = key_tiles(mask, heads, sizes)
        key_gradients[(len(tiles),)](*tensors, None, None, tiles, 0, *settings)
        return portable.run_pass((q, d_out), (k, v), mask, alpha, alpha * scale, owns_keys=False), dk, dv

    plan, dq = backward_plan(mask, heads, sizes), portable.new_result(q, mask)
    d_scores = q.new_empty(plan.slot_count * sizes.keys, 1, sizes.queries)
    for_keys = *tensors, own(d_scores), plan.slots, plan.key_tiles
    for_queries = _rows(k, sizes.keys), _rows(d_scores, sizes.keys), dq, plan.query_tiles
    for by_keys, by_queries in plan.rounds:
        key_gradients[(len(by_keys),)](*for_keys, by_keys.start, *settings)
        query_gradients[(len(by_queries),)](
            *for_queries, by_queries.start, alpha * scale, heads, _QUERY_GRADIENT_SLOTS[head_dim]
        )
    return dq, dk, dv


def _rules(mask: JaggedMask) -> tuple[Tensor, int, int, int]:
    context, window, group = mask.rules
    return mask.targets.contiguous(), context, BEYOND_ANY_LENGTH if window is None else window, group


def _rows(x: Tensor, rows: int) -> TensorDescriptor:
    tokens, heads, head_dim = x.shape
    return TensorDescriptor(x, [tokens, heads * head_dim], [x.stride(0), 1], [rows, head_dim], _layout(head_dim))


@cache
def _layout(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, 2 * columns), element_bitwidth=16, rank=2)

"""Launches the Hopper kernels, with the tile sizes that are fastest on an H100."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from recbench.kernels import triton_attention as portable
from recbench.kernels.hopper.forward import attend
from recbench.kernels.hopper.key_gradients import key_gradients
from recbench.kernels.hopper.query_gradients import query_gradients
from recbench.kernels.jagged import BEYOND_ANY_LENGTH, Block, JaggedMask, PaddedMask, aligned, pad_heads
from recbench.kernels.schedule import WIDEST_WITHOUT_WORKSPACE, BlockSizes, backward_plan, key_tiles, query_tiles

FUSED_HEAD_DIMS = (128, 256)
"""Those that `gradients_into` takes."""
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


class _Gradient(NamedTuple):
    """Where that of Q, K or V goes."""

    rows: Tensor
    sums: Tensor | None = None
    before_silu: Tensor | None = None
    factor: Tensor | None = None
    peak: Tensor | None = None


def output(q: Tensor, k: Tensor, v: Tensor, mask: JaggedMask, alpha: float, scale: float) -> Tensor:
    out = portable.new_result(q, mask)
    _forward(Block(mask, scale, 1, 0, 0), q, k, v, alpha, out)
    return out


def gradients(
    q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, mask: JaggedMask, alpha: float, scale: float
) -> tuple[Tensor, Tensor, Tensor]:
    block, dk, dv = Block(mask, scale, 1, 0, 0), portable.new_result(q, mask), portable.new_result(q, mask)
    if q.shape[-1] <= WIDEST_WITHOUT_WORKSPACE:
        _backward(block, q, k, v, d_out, alpha, None, _Gradient(dk), _Gradient(dv))
        return portable.run_pass((q, d_out), (k, v), mask, alpha, alpha * scale, owns_keys=False), dk, dv
    dq = portable.new_result(q, mask)
    _backward(block, q, k, v, d_out, alpha, *map(_Gradient, (dq, dk, dv)))
    return dq, dk, dv


def gradients_into(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    mask: JaggedMask,
    alpha: float,
    scale: float,
    out: Tensor,
    before_silu: Tensor | None,
    factor: Tensor | None = None,
    peak: Tensor | None = None,
) -> Tensor:
    """Writes the gradients of V, Q and K to `out`, and returns their float32 sums over the tokens.

    `out` is [tokens, 3, heads, head_dim], and its rows may be any multiple of 16 bytes apart. If V, Q and K are the
    SiLU of `before_silu`, which is laid out alike, the gradients are taken back through that SiLU.

    An FP8 `out` gets the 16-bit gradients times `factor`, and `peak` is raised to their largest magnitude. That and the
    sums are without the factor.
    """
    assert q.shape[-1] in FUSED_HEAD_DIMS
    sums = out.new_zeros(len(out) // _GROUP_KEYS + len(mask.targets), *out.shape[1:], dtype=torch.float32)
    if len(out):
        inputs = [None] * 3 if before_silu is None else before_silu.unbind(1)
        parts = zip(portable.with_padding_cleared(out, mask).unbind(1), sums.unbind(1), inputs, strict=True)
        dv, dq, dk = (_Gradient(*part, factor, peak) for part in parts)
        _backward(Block(mask, scale, 1, 0, 0), q, k, v, d_out, alpha, dq, dk, dv)
    return sums.sum(0)


def add_block_output(block: Block, q: Tensor, k: Tensor, v: Tensor, out: Tensor) -> None:
    with _padded(out) as (total,):
        q, k, v = (aligned(pad_heads(x)) for x in (q, k, v))
        _forward(block, q, k, v, out.shape[-1] ** -0.5, total)


def add_block_gradients(block: Block, q: Tensor, k: Tensor, v: Tensor, d_out: Tensor, totals: Sequence[Tensor]) -> None:
    alpha = q.shape[-1] ** -0.5
    with _padded(*totals) as (dq, dk, dv):
        q, k, v, d_out = (aligned(pad_heads(x)) for x in (q, k, v, d_out))
        if q.shape[-1] <= WIDEST_WITHOUT_WORKSPACE:
            _backward(block, q, k, v, d_out, alpha, None, _Gradient(dk), _Gradient(dv))
            stripes = block.stripes, block.query_stripe, block.key_stripe
            portable.run_pass((q, d_out), (k, v), block.mask, alpha, alpha * block.scale, False, stripes, dq)
        else:
            _backward(block, q, k, v, d_out, alpha, *map(_Gradient, (dq, dk, dv)))


@contextmanager
def _padded(*totals: Tensor) -> Iterator[list[Tensor]]:
    padded = [pad_heads(total) for total in totals]
    yield padded
    for total, copy in zip(totals, padded, strict=True):
        if copy is not total:
            total.copy_(copy[..., : total.shape[-1]])


def _forward(block: Block, q: Tensor, k: Tensor, v: Tensor, alpha: float, out: Tensor) -> None:
    _, heads, head_dim = q.shape
    (sizes, slots), _ = TILINGS[head_dim]
    if head_dim > WIDEST_WITHOUT_WORKSPACE and not isinstance(block.mask, PaddedMask):
        # The backward pass has the same tiles, and listing a large batch's takes the host milliseconds.
        tiles = backward_plan(block.mask, heads, sizes, block.stripes, q.nbytes).query_tiles
    else:
        tiles = query_tiles(block.mask, heads, sizes.times(block.stripes))
    tensors = _rows(q, sizes.queries), _rows(k, sizes.keys), _rows(v, sizes.keys), out, tiles
    attend[(len(tiles),)](*tensors, alpha, block.scale, *_rules(block.mask), *_stripes(block), out.stride(0), slots)


def _backward(
    block: Block,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    d_out: Tensor,
    alpha: float,
    dq: _Gradient | None,
    dk: _Gradient,
    dv: _Gradient,
) -> None:
    """Without `dq`, it needs no workspace."""
    (_, heads, head_dim), mask, scale = q.shape, block.mask, block.scale
    _, (sizes, slots) = TILINGS[head_dim]
    own, streamed = partial(_rows, rows=_GROUP_KEYS), partial(_rows, rows=sizes.queries)
    inputs = streamed(q), own(k), own(v), streamed(d_out), own(dk.before_silu), own(dv.before_silu)
    tensors = *inputs, dk.rows, dv.rows, dk.sums, dv.sums, dk.factor, dk.peak
    layout = *_stripes(block), dk.rows.stride(0), None if dk.sums is None else dk.sums.stride(0)
    settings = alpha, scale, *_rules(mask), *layout, slots, sizes.keys == _GROUP_KEYS

    if dq is None:
        tiles = key_tiles(mask, heads, sizes.times(block.stripes))
        key_gradients[(len(tiles),)](*tensors, None, None, tiles, 0, *settings)
        return

    plan = backward_plan(mask, heads, sizes, block.stripes, q.nbytes)
    d_scores = q.new_empty(plan.slot_count * sizes.keys, 1, sizes.queries)
    for_keys = *tensors, own(d_scores), plan.slots, plan.key_tiles
    inputs_of_dq = (_rows(x, sizes.keys) for x in (k, d_scores, dq.before_silu))
    for_queries = *inputs_of_dq, dq.rows, dq.sums, dq.factor, dq.peak, plan.query_tiles
    for by_keys, by_queries in plan.rounds:
        key_gradients[(len(by_keys),)](*for_keys, by_keys.start, *settings)
        query_gradients[(len(by_queries),)](
            *for_queries, by_queries.start, alpha * scale, *layout, _QUERY_GRADIENT_SLOTS[head_dim]
        )


def _stripes(block: Block) -> tuple[int, int, int]:
    return block.query_stripe, block.key_stripe, block.stripes


def _rules(mask: JaggedMask) -> tuple[Tensor, int, int, int]:
    context, window, group = mask.rules
    return mask.targets.contiguous(), context, BEYOND_ANY_LENGTH if window is None else window, group


def _rows(x: Tensor | None, rows: int) -> TensorDescriptor | None:
    if x is None:
        return None
    tokens, heads, head_dim = x.shape
    return TensorDescriptor(x, [tokens, heads * head_dim], [x.stride(0), 1], [rows, head_dim], _layout(head_dim))


@cache
def _layout(columns: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(swizzle_byte_width=min(128, 2 * columns), element_bitwidth=16, rank=2)

"""The Triton kernels of `Attention.of_rows`: a few queries against all keys, on any GPU.

With so few queries, the time goes into reading K and V, and writing their gradients. So the work is divided by keys:
a program has one head of a span of one sequence's keys, and all the queries of that sequence. What it finds for a
query is a partial sum, and the spans' sums are added afterwards, as atomics would not be deterministic.

Where a sequence's queries fit one tile, the backward pass reads each key once, for all three gradients. Otherwise it
takes the span twice, first for dK and dV and then for dQ.
"""

from contextlib import AbstractContextManager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from recbench.counts import Count, counted
from recbench.kernels.devices import multiprocessors
from recbench.kernels.jagged import JaggedMask, PaddedMask, aligned
from recbench.kernels.triton_common import sees, silu_and_slope

_PROGRAMS_PER_SM = 32
_SHORTEST_SPAN = 256
_SUMS_BYTES = 2**26
"""What the partial sums may take, or half as much as K if that is more."""


class Tiling(NamedTuple):
    owned: int
    """Rows of a result that a program computes at a time."""
    streamed: int
    """Rows of the other side that it reads at a time for them."""
    warps: int
    stages: int
    few: int = 16
    """The most queries of a sequence for which the backward pass takes the keys only once."""


# By padded head dim: forward and backward. All fit the 99 KiB of shared memory that every GPU since Ampere has.
TILINGS = {
    64: (Tiling(64, 64, 4, 3), Tiling(64, 32, 4, 3)),
    128: (Tiling(64, 64, 4, 2), Tiling(64, 32, 4, 2)),
    256: (Tiling(32, 32, 4, 2), Tiling(32, 16, 4, 2)),
}
_FLOAT32_TILING = Tiling(16, 16, 4, 1)


class RowsAttention(torch.autograd.Function):
    """dV and dK are the two slices of one [tokens, 2, heads, head_dim], as the layer's V and K are."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, rows: Tensor, mask: JaggedMask, scale: float) -> Tensor:
        in_order, order = rows.sort(stable=True)
        tensors = q.contiguous(), aligned(k), aligned(v), in_order, order, torch.searchsorted(in_order, mask.offsets)
        ctx.save_for_backward(*tensors)
        ctx.settings = mask, scale
        with _counted(q, k, mask, backward=False):
            return _run(*tensors, mask, scale, None, None)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor | None, ...]:
        (q, k, v, rows, order, bounds), (mask, scale) = ctx.saved_tensors, ctx.settings
        d_vk = k.new_empty(len(k), 2, *k.shape[1:])
        with _counted(q, k, mask, backward=True):
            dq = _run(q, k, v, rows, order, bounds, mask, scale, d_out.contiguous(), d_vk)
        return dq, d_vk[:, 1], d_vk[:, 0], None, None, None


def _run(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    rows: Tensor,
    order: Tensor,
    bounds: Tensor,
    mask: JaggedMask,
    scale: float,
    d_out: Tensor | None,
    d_vk: Tensor | None,
) -> Tensor:
    """The output, or with `d_out` dQ. `rows` are sorted, by `order`, and each sequence's start at its `bounds`."""
    (tokens, heads, head_dim), sequences = k.shape, len(mask.targets)
    if not tokens:
        return torch.zeros_like(q)
    padded_dim = max(16, triton.next_power_of_2(head_dim))
    tiling = TILINGS[max(64, padded_dim)][d_out is not None] if q.itemsize == 2 else _FLOAT32_TILING
    longest = max(1, mask.longest if isinstance(mask, PaddedMask) else max(mask.lengths))
    span = triton.cdiv(_span(q, k, longest), tiling.owned) * tiling.owned
    sums = q.new_zeros(triton.cdiv(longest, span), *q.shape, dtype=torch.float32)
    context, window, group = mask.rules
    rows_pass[((tokens // span + sequences + 1) * heads,)](
        q, k, v, d_out, d_vk, sums, rows, order, bounds,
        mask.offsets.contiguous(), mask.targets.contiguous(), head_dim**-0.5, scale, len(q), tokens, sequences, span,
        K_STRIDE=k.stride(0), V_STRIDE=v.stride(0), HEADS=heads, HEAD_DIM=head_dim, PADDED_DIM=padded_dim,
        CONTEXT=context, WINDOW=window, GROUP=group, OWNED=tiling.owned, STREAMED=tiling.streamed, FEW=tiling.few,
        APPROXIMATE=q.is_cuda and q.itemsize == 2, num_warps=tiling.warps, num_stages=tiling.stages,
    )  # fmt: skip
    return (sums[0] if len(sums) == 1 else sums.sum(0)).to(q.dtype)


def _span(q: Tensor, k: Tensor, longest: int) -> int:
    """Short enough to share the work out evenly, unless the partial sums would then cost more than that saves."""
    even = len(k) * k.shape[1] // (_PROGRAMS_PER_SM * multiprocessors(k.device))
    most_spans = max(1, max(_SUMS_BYTES, k.nbytes // 2) // max(1, 4 * q.numel()))
    return max(_SHORTEST_SPAN, even, triton.cdiv(longest, most_spans))


def _counted(q: Tensor, k: Tensor, mask: JaggedMask, backward: bool) -> AbstractContextManager[Any]:
    def count() -> Count:
        """Only the device knows the rows. They are taken to be the last of sequences of the mean length."""
        context, window, _ = mask.rules
        seen = len(k) / max(1, len(mask.targets))
        pairs = len(q) * (seen if window is None else min(seen, context + window + 1))
        read = 2 * (q.nbytes + k.nbytes * min(1, pairs / max(1, len(k))))
        flops = 2 * (5 if backward else 2) * pairs * q.shape[1] * q.shape[2]
        return Count(read + backward * (q.nbytes + 2 * k.nbytes), flops, str(q.dtype).removeprefix("torch."))

    return counted("attention", None if isinstance(mask, PaddedMask) else count)


class _Queries(NamedTuple):
    """Those of a program's sequence. The first three point to its head's columns in the first row."""

    q: tl.tensor
    d_out: tl.tensor
    sums: tl.tensor
    stride: tl.tensor
    rows: tl.tensor
    order: tl.tensor
    end: tl.tensor
    """Of the sequence's lanes, which are places among the sorted rows."""


class _Keys(NamedTuple):
    """A program's span. The first three point to its head's columns in the sequence's first token."""

    k: tl.tensor
    v: tl.tensor
    dv: tl.tensor
    k_stride: tl.tensor
    v_stride: tl.tensor
    first: tl.tensor
    end: tl.tensor


class _Strand(NamedTuple):
    """One head of one sequence."""

    start: tl.tensor
    history_end: tl.tensor
    context: tl.tensor
    window: tl.tensor
    group: tl.tensor
    in_head: tl.tensor
    """[1, PADDED_DIM]"""
    alpha: tl.tensor
    scale: tl.tensor


@triton.jit(
    do_not_specialize=["count", "tokens", "sequences", "span"], do_not_specialize_on_alignment=["offsets", "targets"]
)
def rows_pass(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, d_out: tl.tensor, d_vk: tl.tensor, sums: tl.tensor, rows: tl.tensor,
    order: tl.tensor, bounds: tl.tensor, offsets: tl.tensor, targets: tl.tensor, alpha: tl.tensor, scale: tl.tensor,
    count: tl.tensor, tokens: tl.tensor, sequences: tl.tensor, span: tl.tensor, K_STRIDE: tl.constexpr,
    V_STRIDE: tl.constexpr, HEADS: tl.constexpr, HEAD_DIM: tl.constexpr, PADDED_DIM: tl.constexpr,
    CONTEXT: tl.constexpr, WINDOW: tl.constexpr, GROUP: tl.constexpr, OWNED: tl.constexpr, STREAMED: tl.constexpr,
    FEW: tl.constexpr, APPROXIMATE: tl.constexpr,
) -> None:  # fmt: skip
    """Forward, or with `d_out` backward. The padding is one more sequence, which has no queries."""
    sequence, number = _own_span(offsets, sequences, span, tl.program_id(0) // HEADS)
    is_real, start = sequence < sequences, tl.load(offsets + sequence).to(tl.int64)
    length = (tl.load(offsets + sequence + 1, is_real, other=tokens) - start).to(tl.int32)
    if number * span >= length:
        return
    history_end = length - tl.load(targets + sequence, is_real, other=0).to(tl.int32)
    first_lane = tl.load(bounds + sequence, is_real, other=0).to(tl.int32)
    end_lane = tl.load(bounds + sequence + 1, is_real, other=0).to(tl.int32)

    ROW: tl.constexpr = HEADS * HEAD_DIM
    dims = tl.arange(0, PADDED_DIM)[None, :]
    columns = tl.program_id(0) % HEADS * HEAD_DIM + dims
    BACKWARD: tl.constexpr = d_out is not None
    queries = _Queries(
        q + columns, d_out + columns if BACKWARD else None, sums + number.to(tl.int64) * count * ROW + columns, ROW,
        rows, order, end_lane,
    )  # fmt: skip
    keys = _Keys(
        k + start * K_STRIDE + columns, v + start * V_STRIDE + columns,
        d_vk + start * (2 * ROW) + columns if BACKWARD else None, K_STRIDE, V_STRIDE, number * span,
        tl.minimum(number * span + span, length),
    )  # fmt: skip
    strand = _Strand(start, history_end, CONTEXT, WINDOW, GROUP, dims < HEAD_DIM, alpha, scale)

    if not BACKWARD:
        _sum_over_keys(queries, keys, strand, first_lane, STREAMED, OWNED, APPROXIMATE)
    elif end_lane - first_lane <= FEW:
        _all_gradients(queries, keys, strand, first_lane, OWNED, FEW, APPROXIMATE)
    else:
        _key_gradients(queries, keys, strand, first_lane, OWNED, STREAMED, APPROXIMATE)
        _sum_over_keys(queries, keys, strand, first_lane, STREAMED, OWNED, APPROXIMATE)


@triton.jit
def _own_span(offsets: tl.tensor, sequences: tl.tensor, span: tl.tensor, slot: tl.tensor) -> tuple[tl.tensor, ...]:
    """A slot's sequence, and its span's number there. Each sequence has a slot to spare, for its last, partial span."""
    sequence, beyond, first_slot = slot * 0, sequences + 1, slot * 0
    while beyond - sequence > 1:
        middle = (sequence + beyond) // 2
        middle_slot = tl.load(offsets + middle).to(tl.int32) // span + middle
        if middle_slot <= slot:
            sequence, first_slot = middle, middle_slot
        else:
            beyond = middle
    return sequence, slot - first_slot


@triton.jit
def _sum_over_keys(
    queries: _Queries, keys: _Keys, strand: _Strand, first_lane: tl.tensor, KEYS: tl.constexpr, QUERIES: tl.constexpr,
    APPROXIMATE: tl.constexpr,
) -> None:  # fmt: skip
    """The span's part of the output, or of dQ."""
    for lane in range(first_lane, queries.end, QUERIES):
        places, at, inside = _own_queries(queries, strand, lane, QUERIES)
        low, high = _reach(queries, keys, strand, lane, tl.minimum(lane + QUERIES, queries.end))
        q = tl.load(queries.q + at, inside, other=0.0)
        if queries.d_out is not None:
            d_out = tl.load(queries.d_out + at, inside, other=0.0)
        total = tl.zeros(q.shape, tl.float32)
        for first in range(low, high, KEYS):
            j = first + tl.arange(0, KEYS)
            k, v = _load_keys(keys, strand, j, low, high)
            seen = _sees(strand, places[:, None], j[None, :])
            silu, slope = silu_and_slope(_dot(q, k.T, None) * strand.alpha, APPROXIMATE)
            if queries.d_out is None:
                total = _dot(tl.where(seen, silu, 0.0).to(v.dtype), v, total)
            else:
                total = _dot(tl.where(seen, slope * _dot(d_out, v.T, None), 0.0).to(k.dtype), k, total)
        if queries.d_out is not None:
            total *= strand.alpha
        tl.store(queries.sums + at, total * strand.scale, inside & (low < high))


@triton.jit
def _all_gradients(
    queries: _Queries, keys: _Keys, strand: _Strand, lane: tl.tensor, KEYS: tl.constexpr, QUERIES: tl.constexpr,
    APPROXIMATE: tl.constexpr,
) -> None:  # fmt: skip
    """For a single tile of queries. dQ is transposed, as the matrix units want more rows than that has."""
    places, at, inside = _own_queries(queries, strand, lane, QUERIES)
    low, high = _reach(queries, keys, strand, lane, queries.end)
    q, d_out = tl.load(queries.q + at, inside, other=0.0), tl.load(queries.d_out + at, inside, other=0.0)
    dq = tl.zeros((q.shape[1], QUERIES), tl.float32)
    for first in range(keys.first, keys.end, KEYS):
        j = first + tl.arange(0, KEYS)
        k, v = _load_keys(keys, strand, j, low, high)
        weights, d_scores = _weights_and_d_scores(strand, q, d_out, places, k, v, j, APPROXIMATE)
        _store_keys(queries, keys, strand, j, _dot(d_scores, q, None), _dot(weights, d_out, None))
        dq = _dot(k.T, d_scores, dq)
    tl.store(queries.sums + at, dq.T * (strand.alpha * strand.scale), inside)


@triton.jit
def _key_gradients(
    queries: _Queries, keys: _Keys, strand: _Strand, first_lane: tl.tensor, KEYS: tl.constexpr, QUERIES: tl.constexpr,
    APPROXIMATE: tl.constexpr,
) -> None:  # fmt: skip
    low, high = _reach(queries, keys, strand, first_lane, queries.end)
    for first in range(keys.first, keys.end, KEYS):
        j = first + tl.arange(0, KEYS)
        k, v = _load_keys(keys, strand, j, low, high)
        dk, dv = tl.zeros(k.shape, tl.float32), tl.zeros(k.shape, tl.float32)
        for lane in range(first_lane, tl.where((first < high) & (low < first + KEYS), queries.end, 0), QUERIES):
            places, at, inside = _own_queries(queries, strand, lane, QUERIES)
            q, d_out = tl.load(queries.q + at, inside, other=0.0), tl.load(queries.d_out + at, inside, other=0.0)
            weights, d_scores = _weights_and_d_scores(strand, q, d_out, places, k, v, j, APPROXIMATE)
            dk, dv = _dot(d_scores, q, dk), _dot(weights, d_out, dv)
        _store_keys(queries, keys, strand, j, dk, dv)


@triton.jit
def _weights_and_d_scores(
    strand: _Strand, q: tl.tensor, d_out: tl.tensor, places: tl.tensor, k: tl.tensor, v: tl.tensor, j: tl.tensor,
    APPROXIMATE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Both are [keys, queries]."""
    seen = _sees(strand, places[None, :], j[:, None])
    silu, slope = silu_and_slope(_dot(k, q.T, None) * strand.alpha, APPROXIMATE)
    return tl.where(seen, silu, 0.0).to(q.dtype), tl.where(seen, slope * _dot(v, d_out.T, None), 0.0).to(q.dtype)


@triton.jit
def _own_queries(queries: _Queries, strand: _Strand, lane: tl.tensor, QUERIES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile's places in the sequence, and where and whether to read it. A query of zeros adds nothing."""
    lanes = lane + tl.arange(0, QUERIES)
    is_live = lanes < queries.end
    places = (tl.load(queries.rows + lanes, is_live, other=0) - strand.start).to(tl.int32)
    at = tl.load(queries.order + lanes, is_live, other=0) * queries.stride
    return places, at[:, None], is_live[:, None] & strand.in_head


@triton.jit
def _reach(queries: _Queries, keys: _Keys, strand: _Strand, lane: tl.tensor, end: tl.tensor) -> tuple[tl.tensor, ...]:
    """The queries from `lane` to `end` see none of the span's keys but those in [low, high)."""
    first = (tl.load(queries.rows + lane, lane < end, other=0) - strand.start).to(tl.int32)
    last = (tl.load(queries.rows + end - 1, lane < end, other=0) - strand.start).to(tl.int32)
    low, high = keys.first, tl.where(first < strand.context, tl.maximum(last + 1, strand.history_end), last + 1)
    if strand.window is not None:
        low = tl.where(first - strand.window < strand.context, low, tl.maximum(low, first - strand.window))
    return low, tl.where(lane < end, tl.minimum(high, keys.end), 0)


@triton.jit
def _load_keys(keys: _Keys, strand: _Strand, j: tl.tensor, low: tl.tensor, high: tl.tensor) -> tuple[tl.tensor, ...]:
    at, wanted = j.to(tl.int64)[:, None], ((low <= j) & (j < high))[:, None] & strand.in_head
    k = tl.load(keys.k + at * keys.k_stride, wanted, other=0.0)
    return k, tl.load(keys.v + at * keys.v_stride, wanted, other=0.0)


@triton.jit
def _store_keys(queries: _Queries, keys: _Keys, strand: _Strand, j: tl.tensor, dk: tl.tensor, dv: tl.tensor) -> None:
    pointers = keys.dv + j.to(tl.int64)[:, None] * (2 * queries.stride)
    inside = (j < keys.end)[:, None] & strand.in_head
    tl.store(pointers, dv * strand.scale, inside)
    tl.store(pointers + queries.stride, dk * (strand.alpha * strand.scale), inside)


@triton.jit
def _sees(strand: _Strand, i: tl.tensor, j: tl.tensor) -> tl.tensor:
    return sees(i, j, strand.history_end, strand.context, strand.window, strand.group)


@triton.jit
def _dot(a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.dot(a, b, total, input_precision="ieee")

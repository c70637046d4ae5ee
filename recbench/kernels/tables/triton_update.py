"""The backward pass of a table in Triton: sums each id's gradients and steps its row, without atomics.

Under a power law, a few ids have thousands of gradients. A first kernel sums each whole chunk of those in parallel,
so that the second has few terms left for any id.
"""

import triton
import triton.language as tl
from torch import Tensor

from recbench.kernels.tables.rows import ADAM_BETAS, Gradient, Rows, UpdateRule
from recbench.kernels.tables.triton_common import any_of, columns_for

_CHUNK = tl.constexpr(64)
_MEAN_DECAY, _SQUARE_DECAY = (tl.constexpr(beta) for beta in ADAM_BETAS)
_VALUES_PER_WARP = 512


def update(target: Rows, rows: Tensor, gradient: Gradient, rule: UpdateRule, staged: Rows | None = None) -> None:
    assert gradient.distinct.segments is not None
    layout, (order, starts, ends) = target.layout, gradient.distinct.segments
    columns, chunks = columns_for(layout.dim), len(rows) // _CHUNK.value
    sums = gradient.values.new_empty((max(chunks, 1), layout.dim))
    terms = gradient.values, order, gradient.bag_of, gradient.weights, sums
    _sum_chunks[(chunks,)](*terms, gradient.distinct.inverse, layout.dim, columns, min(max(1, 4096 // columns), 64))
    tile = max(1, _VALUES_PER_WARP // columns)
    visits = rows.argsort(descending=True) if staged else None  # Host memory is faster in order.
    _update[(-(-len(rows) // tile),)](
        *terms, starts, ends, rows, visits, target.weights, target.records, staged and staged.weights, len(rows),
        rule.lr, rule.eps, *rule.bias_corrections, rule.name, layout.dim, target.weights.stride(0),
        staged and staged.weights.stride(0), layout.weight_words, layout.words, columns, tile,
        num_warps=min(max(1, columns // _VALUES_PER_WARP), 16),
    )  # fmt: skip


@triton.jit
def _term(
    order: tl.tensor, bag_of: tl.tensor, id_weights: tl.tensor, at: tl.tensor, wanted: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Where the gradients of the sorted places `at` are, and their factors."""
    source = tl.load(order + at, wanted, other=0)
    factor = tl.full(at.shape, 1, tl.float32)
    if id_weights is not None:
        factor = tl.load(id_weights + source, wanted, other=1)
    if bag_of is not None:
        source = tl.load(bag_of + source, wanted, other=0).to(tl.int64)
    return source, factor


@triton.jit
def _sum_chunks(
    gradients: tl.tensor, order: tl.tensor, bag_of: tl.tensor, id_weights: tl.tensor, sums: tl.tensor,
    inverse: tl.tensor, DIM: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    chunk = tl.program_id(0).to(tl.int64)
    first, last = tl.load(order + chunk * _CHUNK), tl.load(order + chunk * _CHUNK + _CHUNK - 1)
    if tl.load(inverse + first) == tl.load(inverse + last):
        column = tl.arange(0, COLUMNS)
        total = tl.zeros([TILE, COLUMNS], tl.float32)
        for start in range(0, _CHUNK, TILE):
            at = chunk * _CHUNK + start + tl.arange(0, TILE)
            source, factor = _term(order, bag_of, id_weights, at, at >= 0)
            values = tl.load(gradients + source[:, None] * DIM + column[None, :], column[None, :] < DIM, other=0)
            total += values * factor[:, None]
        tl.store(sums + chunk * DIM + column, tl.sum(total, axis=0), column < DIM)


@triton.jit(do_not_specialize=["lanes"])
def _update(
    gradients: tl.tensor, order: tl.tensor, bag_of: tl.tensor, id_weights: tl.tensor, sums: tl.tensor,
    starts: tl.tensor, ends: tl.tensor, rows: tl.tensor, visits: tl.tensor, weights: tl.tensor, records: tl.tensor,
    staged: tl.tensor, lanes: tl.tensor, lr: tl.tensor, eps: tl.tensor, mean_bias: tl.tensor, square_bias: tl.tensor,
    RULE: tl.constexpr, DIM: tl.constexpr, STRIDE: tl.constexpr, STAGED_STRIDE: tl.constexpr, STATE_AT: tl.constexpr,
    WORDS: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    # Two-dimensional throughout, so that each thread reads what it needs itself, and none waits for another.
    lane, column = tl.program_id(0) * TILE + tl.arange(0, TILE)[:, None], tl.arange(0, COLUMNS)[None, :]
    if visits is not None:
        lane = tl.load(visits + lane, lane < lanes, other=lanes)
    row = tl.load(rows + lane, lane < lanes, other=-1).to(tl.int64)
    at, end = tl.load(starts + lane, lane < lanes, other=0), tl.load(ends + lane, lane < lanes, other=0)
    if any_of(row >= 0):
        inside, state = (row >= 0) & (column < DIM), records + row * WORDS + STATE_AT
        # The row is asked for first, as it may be on the host.
        if staged is not None:
            values = tl.load(staged + lane.to(tl.int64) * STAGED_STRIDE + column, inside, other=0)
        else:
            values = tl.load(weights + row * STRIDE + column, inside, other=0)
        if RULE == "rowwise_adagrad":
            square = tl.load(state, row >= 0, other=0)
        if RULE == "adam":
            mean, square = tl.load(state + column, inside, other=0), tl.load(state + DIM + column, inside, other=0)

        total = tl.zeros([TILE, COLUMNS], tl.float32)
        end = tl.where(row >= 0, end, at)
        while any_of(at < end):
            for _ in tl.static_range(2):
                whole = (at % _CHUNK == 0) & (at + _CHUNK <= end)
                source, factor = _term(order, bag_of, id_weights, at, (at < end) & ~whole)
                term = tl.where(whole, sums + (at // _CHUNK).to(tl.int64) * DIM, gradients + source * DIM)
                total += tl.load(term + column, (at < end) & (column < DIM), other=0) * factor
                at += tl.where(whole, _CHUNK, 1)

        tl.debug_barrier()  # Several threads may have read a value that one of them now writes.
        if RULE == "rowwise_adagrad":
            square += tl.sum(total * total, axis=1, keep_dims=True) / DIM
            total /= tl.sqrt(square) + eps
            tl.store(state, square, row >= 0)
        if RULE == "adam":
            mean = _MEAN_DECAY * mean + (1 - _MEAN_DECAY) * total
            square = _SQUARE_DECAY * square + (1 - _SQUARE_DECAY) * total * total
            total = mean / mean_bias / (tl.sqrt(square / square_bias) + eps)
            tl.store(state + column, mean, inside)
            tl.store(state + DIM + column, square, inside)
        tl.store(weights + row * STRIDE + column, values.to(tl.float32) - lr * total, inside)

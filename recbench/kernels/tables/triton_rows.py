"""Reading, moving and training rows in Triton. Rows may be in host memory, which kernels address over the bus."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recbench.kernels.tables import hashing
from recbench.kernels.tables.arguments import (
    ADAM_BETAS,
    Bags,
    FirstValues,
    Gradient,
    Rows,
    Status,
    TableOffsets,
    UpdateRule,
)
from recbench.kernels.tables.triton_common import (
    any_of,
    columns_for,
    count_of,
    grid_over,
    mix,
    own_lanes,
    place_among,
    shift_right,
)

_INITIALIZE_BLOCK = 128
_TRANSFER_PROGRAMS = 16
"""Enough to keep the bus busy. More would only slow the batch that is computing."""
_TRANSFER_WORDS, _GATHER_VALUES, _POOL_VALUES = 8192, 2048, 512
"""In one program's tile."""
_UPDATE_VALUES = 512
"""For each warp."""
_CHUNK = tl.constexpr(64)
_GOLDEN, _RENEWED = tl.constexpr(hashing.GOLDEN), tl.constexpr(Status.RENEWED.value)
_MEAN_DECAY, _SQUARE_DECAY = (tl.constexpr(beta) for beta in ADAM_BETAS)


def initialize(
    target: Rows, rows: Tensor, status: Tensor, ids: Tensor, offsets: TableOffsets, first: FirstValues
) -> None:
    layout, columns = target.layout, columns_for(target.layout.dim)
    _initialize[grid_over(offsets, _INITIALIZE_BLOCK)](
        target.weights, target.records, rows, status, ids, offsets.bounds, first.salts, first.init_range / 2**23,
        first.center, first.first_column, layout.dim, target.weights.stride(0), layout.weight_words, layout.words,
        columns, columns_for(layout.words - layout.weight_words), min(max(1, 1024 // columns), 32), _INITIALIZE_BLOCK,
    )  # fmt: skip


@triton.jit
def _initialize(
    weights: tl.tensor, records: tl.tensor, rows: tl.tensor, status: tl.tensor, ids: tl.tensor, bounds: tl.tensor,
    salts: tl.tensor, scale: tl.tensor, center: tl.tensor, first_column: tl.tensor, DIM: tl.constexpr,
    STRIDE: tl.constexpr, STATE_AT: tl.constexpr, WORDS: tl.constexpr, COLUMNS: tl.constexpr,
    STATE_COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, _, end = own_lanes(bounds, BLOCK)
    new = tl.load(status + at, at < end, other=0) >= _RENEWED
    turn, count, done = place_among(new), count_of(new), 0
    column, word = tl.arange(0, COLUMNS)[None, :], STATE_AT + tl.arange(0, STATE_COLUMNS)[None, :]
    while done < count:
        # Few lanes are new. Picking the next ROWS of those keeps the tile full.
        chosen = new[None, :] & (turn[None, :] == done + tl.arange(0, ROWS)[:, None])
        lane = tl.max(tl.where(chosen, at[None, :], -1), axis=1)
        row = tl.load(rows + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
        seed = mix(tl.load(ids + lane, lane >= 0, other=0) ^ tl.load(salts + tl.program_id(1)))
        bits = mix(seed[:, None] + ((first_column + column) // 2 + 1).to(tl.int64) * _GOLDEN)
        bits = tl.where(column % 2 == 0, bits, shift_right(bits, 32)).to(tl.int32)
        values = ((bits & 0xFFFFFF) - 0x800000).to(tl.float32) * scale + center
        tl.store(weights + row * STRIDE + column, values, (row >= 0) & (column < DIM))
        tl.store(records + row * WORDS + word, 0.0, (row >= 0) & (word < WORDS))
        done += ROWS


def exchange(near: Rows, slots: Tensor, far: Rows, save: Tensor | None = None, load: Tensor | None = None) -> None:
    """In the order of the far rows. Translating host addresses bounds a random order, at half the bus's speed."""
    columns = columns_for(near.layout.words)
    shape = near.layout.words, far.layout.words, columns, min(max(1, _TRANSFER_WORDS // columns), 128)
    for rows, saving in ((save, True), (load, False)):
        if rows is not None:
            in_order = rows.int().sort(descending=True)
            _transfer[(_TRANSFER_PROGRAMS,)](near.records, slots, far.records, *in_order, len(slots), saving, *shape)


@triton.jit(do_not_specialize=["lanes"])
def _transfer(
    near: tl.tensor, slots: tl.tensor, far: tl.tensor, rows: tl.tensor, order: tl.tensor, lanes: tl.tensor,
    SAVING: tl.constexpr, WORDS: tl.constexpr, FAR_WORDS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """`rows` descends, so a program is done at its first -1."""
    start, word = tl.program_id(0) * ROWS, tl.arange(0, COLUMNS)[None, :]
    while tl.load(rows + start, start < lanes, other=-1) >= 0:
        at = start + tl.arange(0, ROWS)
        row = tl.load(rows + at, at < lanes, other=-1)
        slot = tl.load(slots + tl.load(order + at, at < lanes, other=0), row >= 0, other=-1)
        row, slot = row.to(tl.int64)[:, None], slot.to(tl.int64)[:, None]
        here, there, inside = near + slot * WORDS + word, far + row * FAR_WORDS + word, (slot >= 0) & (word < WORDS)
        if SAVING:
            tl.store(there, tl.load(here, inside), inside)
        else:
            tl.store(here, tl.load(there, inside), inside)
        start += tl.num_programs(0) * ROWS


def gather(source: Rows, rows: Tensor, inverse: Tensor) -> Tensor:
    dim, columns = source.layout.dim, columns_for(source.layout.dim)
    out, tile = rows.new_empty((len(inverse), dim), dtype=torch.float32), max(1, _GATHER_VALUES // columns)
    shape = dim, source.weights.stride(0), columns, tile
    _gather[(-(-len(out) // tile),)](source.weights, rows, inverse, out, len(out), *shape)
    return out


@triton.jit(do_not_specialize=["count"])
def _gather(
    weights: tl.tensor, rows: tl.tensor, inverse: tl.tensor, out: tl.tensor, count: tl.tensor, DIM: tl.constexpr,
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    place, column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, COLUMNS)[None, :]
    values = _read(weights, rows, inverse, place, place < count, DIM, STRIDE, COLUMNS)
    tl.store(out + place[:, None] * DIM + column, values, (place < count)[:, None] & (column < DIM))


def pool(source: Rows, rows: Tensor, inverse: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
    dim, columns = source.layout.dim, columns_for(source.layout.dim)
    out, bag_of = rows.new_empty((bags.samples * bags.tables, dim), dtype=torch.float32), torch.empty_like(inverse)
    tile = max(1, _POOL_VALUES // columns)
    _pool[-(-bags.samples // tile), bags.tables](
        source.weights, rows, inverse, bags.offsets, bags.weights, out, bag_of, bags.samples,
        dim, source.weights.stride(0), columns, tile, num_warps=2,
    )  # fmt: skip
    return out, bag_of


@triton.jit(do_not_specialize=["samples"])
def _pool(
    weights: tl.tensor, rows: tl.tensor, inverse: tl.tensor, offsets: tl.tensor, id_weights: tl.tensor, out: tl.tensor,
    bag_of: tl.tensor, samples: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:  # fmt: skip
    table, sample = tl.program_id(1), tl.program_id(0) * TILE + tl.arange(0, TILE)
    place = tl.load(offsets + table * samples + sample, sample < samples, other=0)
    end = tl.load(offsets + table * samples + sample + 1, sample < samples, other=0)
    bag = sample * tl.num_programs(1) + table
    total = tl.zeros([TILE, COLUMNS], tl.float32)
    while any_of(place < end):
        for ahead in tl.static_range(4):  # Several loads in flight hide one another's latency.
            values = _read(weights, rows, inverse, place + ahead, place + ahead < end, DIM, STRIDE, COLUMNS)
            if id_weights is not None:
                values *= tl.load(id_weights + place + ahead, place + ahead < end, other=0)[:, None]
            total += values
        for ahead in tl.static_range(4):
            tl.store(bag_of + place + ahead, bag, place + ahead < end)
        place += 4
    column = tl.arange(0, COLUMNS)[None, :]
    tl.store(out + bag.to(tl.int64)[:, None] * DIM + column, total, (sample < samples)[:, None] & (column < DIM))


@triton.jit
def _read(
    weights: tl.tensor, rows: tl.tensor, inverse: tl.tensor, place: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr,
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = tl.load(rows + tl.load(inverse + place, wanted, other=0), wanted, other=-1).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(weights + row * STRIDE + column, (row >= 0) & (column < DIM), other=0).to(tl.float32)


def update(target: Rows, rows: Tensor, gradient: Gradient, rule: UpdateRule, staged: Rows | None = None) -> None:
    """Sums each id's gradients and steps its row, without atomics.

    Under a power law, a few ids have thousands of gradients. A first kernel sums each whole chunk of those in parallel,
    so that the second has few terms left for any id.
    """
    assert gradient.distinct.segments is not None
    layout, (order, starts, ends) = target.layout, gradient.distinct.segments
    columns, chunks = columns_for(layout.dim), len(rows) // _CHUNK.value
    sums = gradient.values.new_empty((max(chunks, 1), layout.dim))
    terms = gradient.values, order, gradient.bag_of, gradient.weights, sums
    _sum_chunks[(chunks,)](*terms, gradient.distinct.inverse, layout.dim, columns, min(max(1, 4096 // columns), 64))
    tile = max(1, _UPDATE_VALUES // columns)
    visits = rows.argsort(descending=True) if staged else None  # Host memory is faster in order.
    _update[(-(-len(rows) // tile),)](
        *terms, starts, ends, rows, visits, target.weights, target.records, staged and staged.weights, len(rows),
        rule.lr, rule.eps, *rule.bias_corrections, rule.name, layout.dim, target.weights.stride(0),
        staged and staged.weights.stride(0), layout.weight_words, layout.words, columns, tile,
        num_warps=min(max(1, columns // _UPDATE_VALUES), 16),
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
        if RULE == "adagrad":
            square = tl.load(state + column, inside, other=0)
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
        if RULE == "adagrad":
            square += total * total
            total /= tl.sqrt(square) + eps
            tl.store(state + column, square, inside)
        if RULE == "adam":
            mean = _MEAN_DECAY * mean + (1 - _MEAN_DECAY) * total
            square = _SQUARE_DECAY * square + (1 - _SQUARE_DECAY) * total * total
            total = mean / mean_bias / (tl.sqrt(square / square_bias) + eps)
            tl.store(state + column, mean, inside)
            tl.store(state + DIM + column, square, inside)
        tl.store(weights + row * STRIDE + column, values.to(tl.float32) - lr * total, inside)

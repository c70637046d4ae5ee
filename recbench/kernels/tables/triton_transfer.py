"""Fills and moves whole rows in Triton. Either side may be host memory, which the kernels address over the bus."""

import triton
import triton.language as tl
from torch import Tensor

from recbench.kernels.tables import hashing
from recbench.kernels.tables.ids import Lanes, Status
from recbench.kernels.tables.rows import FirstValues, Rows
from recbench.kernels.tables.triton_common import (
    columns_for,
    count_of,
    grid_over,
    mix,
    own_lanes,
    place_among,
    shift_right,
)

_GOLDEN, _RENEWED = tl.constexpr(hashing.GOLDEN), tl.constexpr(Status.RENEWED.value)
_BLOCK = 128
TILE_WORDS = 4096
TRANSFER_PROGRAMS = 64
"""Enough to keep the bus busy. More would only take multiprocessors from the batch that is computing."""


def initialize(target: Rows, rows: Tensor, status: Tensor, ids: Tensor, lanes: Lanes, first: FirstValues) -> None:
    layout, columns = target.layout, columns_for(target.layout.dim)
    _initialize[grid_over(lanes, _BLOCK)](
        target.weights, target.records, rows, status, ids, lanes.bounds, first.salts, first.init_range / 2**23,
        first.first_column, layout.dim, target.weights.stride(0), layout.weight_words, layout.words, columns,
        columns_for(layout.words - layout.weight_words), min(max(1, 1024 // columns), 32), _BLOCK,
    )  # fmt: skip


def exchange(near: Rows, slots: Tensor, far: Rows, save: Tensor | None = None, load: Tensor | None = None) -> None:
    columns = columns_for(near.layout.words)
    _exchange[(max(1, min(-(-len(slots) // _BLOCK), TRANSFER_PROGRAMS)),)](
        near.records, slots, far.records, save, load, len(slots),
        near.layout.words, far.layout.words, columns, min(max(1, TILE_WORDS // columns), 32), _BLOCK,
    )  # fmt: skip


@triton.jit
def _next_busy(at: tl.tensor, busy: tl.tensor, turn: tl.tensor, done: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """The next ROWS busy lanes after the first `done`, or -1. Few lanes have work, and so a tile stays full."""
    chosen = busy[None, :] & (turn[None, :] == done + tl.arange(0, ROWS)[:, None])
    return tl.max(tl.where(chosen, at[None, :], -1), axis=1)


@triton.jit
def _initialize(
    weights: tl.tensor, records: tl.tensor, rows: tl.tensor, status: tl.tensor, ids: tl.tensor, bounds: tl.tensor,
    salts: tl.tensor, scale: tl.tensor, first_column: tl.tensor, DIM: tl.constexpr, STRIDE: tl.constexpr,
    STATE_AT: tl.constexpr, WORDS: tl.constexpr, COLUMNS: tl.constexpr, STATE_COLUMNS: tl.constexpr, ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, _, end = own_lanes(bounds, BLOCK)
    new = tl.load(status + at, at < end, other=0) >= _RENEWED
    turn, count, done = place_among(new), count_of(new), 0
    column, word = tl.arange(0, COLUMNS)[None, :], STATE_AT + tl.arange(0, STATE_COLUMNS)[None, :]
    while done < count:
        lane = _next_busy(at, new, turn, done, ROWS)
        row = tl.load(rows + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
        seed = mix(tl.load(ids + lane, lane >= 0, other=0) ^ tl.load(salts + tl.program_id(1)))
        bits = mix(seed[:, None] + ((first_column + column) // 2 + 1).to(tl.int64) * _GOLDEN)
        bits = tl.where(column % 2 == 0, bits, shift_right(bits, 32)).to(tl.int32)
        values = ((bits & 0xFFFFFF) - 0x800000).to(tl.float32) * scale
        tl.store(weights + row * STRIDE + column, values, (row >= 0) & (column < DIM))
        tl.store(records + row * WORDS + word, 0.0, (row >= 0) & (word < WORDS))
        done += ROWS


@triton.jit(do_not_specialize=["lanes"])
def _exchange(
    near: tl.tensor, slots: tl.tensor, far: tl.tensor, save: tl.tensor, load: tl.tensor, lanes: tl.tensor,
    WORDS: tl.constexpr, FAR_WORDS: tl.constexpr, COLUMNS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Saving and loading in one kernel keeps both directions of the bus busy."""
    word = tl.arange(0, COLUMNS)[None, :]
    start = tl.program_id(0) * BLOCK
    while start < lanes:
        at = start + tl.arange(0, BLOCK)
        busy = tl.zeros([BLOCK], tl.int1)
        if save is not None:
            busy = busy | (tl.load(save + at, at < lanes, other=-1) >= 0)
        if load is not None:
            busy = busy | (tl.load(load + at, at < lanes, other=-1) >= 0)
        turn, count, done = place_among(busy), count_of(busy), 0
        while done < count:
            lane = _next_busy(at, busy, turn, done, ROWS)
            slot = tl.load(slots + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
            record, inside = near + slot * WORDS + word, (slot >= 0) & (word < WORDS)
            if load is not None:
                source = tl.load(load + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
                arriving = tl.load(far + source * FAR_WORDS + word, inside & (source >= 0))
            if save is not None:
                target = tl.load(save + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
                leaving = inside & (target >= 0)
                tl.store(far + target * FAR_WORDS + word, tl.load(record, leaving), leaving)
                tl.debug_barrier()
            if load is not None:
                tl.store(record, arriving, inside & (source >= 0))
            done += ROWS
        start += tl.num_programs(0) * BLOCK

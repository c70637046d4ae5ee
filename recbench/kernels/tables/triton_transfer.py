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
_TILE_WORDS = 8192
_TRANSFER_PROGRAMS = 16
"""Enough to keep the bus busy. More would only slow the batch that is computing."""


def initialize(target: Rows, rows: Tensor, status: Tensor, ids: Tensor, lanes: Lanes, first: FirstValues) -> None:
    layout, columns = target.layout, columns_for(target.layout.dim)
    _initialize[grid_over(lanes, _BLOCK)](
        target.weights, target.records, rows, status, ids, lanes.bounds, first.salts, first.init_range / 2**23,
        first.first_column, layout.dim, target.weights.stride(0), layout.weight_words, layout.words, columns,
        columns_for(layout.words - layout.weight_words), min(max(1, 1024 // columns), 32), _BLOCK,
    )  # fmt: skip


def exchange(near: Rows, slots: Tensor, far: Rows, save: Tensor | None = None, load: Tensor | None = None) -> None:
    """In the order of the far rows. Translating host addresses bounds a random order, at half the bus's speed."""
    columns = columns_for(near.layout.words)
    shape = near.layout.words, far.layout.words, columns, min(max(1, _TILE_WORDS // columns), 128)
    for rows, saving in ((save, True), (load, False)):
        if rows is not None:
            in_order = rows.int().sort(descending=True)
            _transfer[(_TRANSFER_PROGRAMS,)](near.records, slots, far.records, *in_order, len(slots), saving, *shape)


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
        # Few lanes are new. Picking the next ROWS of those keeps the tile full.
        chosen = new[None, :] & (turn[None, :] == done + tl.arange(0, ROWS)[:, None])
        lane = tl.max(tl.where(chosen, at[None, :], -1), axis=1)
        row = tl.load(rows + lane, lane >= 0, other=-1).to(tl.int64)[:, None]
        seed = mix(tl.load(ids + lane, lane >= 0, other=0) ^ tl.load(salts + tl.program_id(1)))
        bits = mix(seed[:, None] + ((first_column + column) // 2 + 1).to(tl.int64) * _GOLDEN)
        bits = tl.where(column % 2 == 0, bits, shift_right(bits, 32)).to(tl.int32)
        values = ((bits & 0xFFFFFF) - 0x800000).to(tl.float32) * scale
        tl.store(weights + row * STRIDE + column, values, (row >= 0) & (column < DIM))
        tl.store(records + row * WORDS + word, 0.0, (row >= 0) & (word < WORDS))
        done += ROWS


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

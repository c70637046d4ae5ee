"""The forward pass of a table in Triton: a row for each id, or a sum for each bag."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recbench.kernels.tables.rows import Bags, Rows
from recbench.kernels.tables.triton_common import any_of, columns_for

_GATHER_VALUES, _POOL_VALUES = 2048, 512
"""In one program's tile."""


def gather(source: Rows, rows: Tensor, inverse: Tensor) -> Tensor:
    dim, columns = source.layout.dim, columns_for(source.layout.dim)
    out, tile = rows.new_empty((len(inverse), dim), dtype=torch.float32), max(1, _GATHER_VALUES // columns)
    shape = dim, source.weights.stride(0), columns, tile
    _gather[(-(-len(out) // tile),)](source.weights, rows, inverse, out, len(out), *shape)
    return out


def pool(source: Rows, rows: Tensor, inverse: Tensor, bags: Bags) -> tuple[Tensor, Tensor]:
    dim, columns = source.layout.dim, columns_for(source.layout.dim)
    out, bag_of = rows.new_empty((bags.samples * bags.tables, dim), dtype=torch.float32), torch.empty_like(inverse)
    tile = max(1, _POOL_VALUES // columns)
    _pool[-(-bags.samples // tile), bags.tables](
        source.weights, rows, inverse, bags.offsets, bags.weights, out, bag_of, bags.samples,
        dim, source.weights.stride(0), columns, tile, num_warps=2,
    )  # fmt: skip
    return out, bag_of


@triton.jit
def _read(
    weights: tl.tensor, rows: tl.tensor, inverse: tl.tensor, place: tl.tensor, wanted: tl.tensor, DIM: tl.constexpr,
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    row = tl.load(rows + tl.load(inverse + place, wanted, other=0), wanted, other=-1).to(tl.int64)[:, None]
    column = tl.arange(0, COLUMNS)[None, :]
    return tl.load(weights + row * STRIDE + column, (row >= 0) & (column < DIM), other=0).to(tl.float32)


@triton.jit(do_not_specialize=["count"])
def _gather(
    weights: tl.tensor, rows: tl.tensor, inverse: tl.tensor, out: tl.tensor, count: tl.tensor, DIM: tl.constexpr,
    STRIDE: tl.constexpr, COLUMNS: tl.constexpr, TILE: tl.constexpr,
) -> None:  # fmt: skip
    place, column = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE), tl.arange(0, COLUMNS)[None, :]
    values = _read(weights, rows, inverse, place, place < count, DIM, STRIDE, COLUMNS)
    tl.store(out + place[:, None] * DIM + column, values, (place < count)[:, None] & (column < DIM))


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

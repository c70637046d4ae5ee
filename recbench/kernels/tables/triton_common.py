"""Pieces that the Triton kernels for tables share."""

import triton
import triton.language as tl

from recbench.kernels.tables import hashing

_FIRST_MULTIPLIER = tl.constexpr(hashing.MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(hashing.MULTIPLIERS[1])


def grid_over(lanes: int, tables: int, block: int) -> tuple[int]:
    """Enough programs for each block of each table's lanes, however the lanes are shared out."""
    return (lanes // block + tables,)


def columns_for(width: int) -> int:
    return 1 << max(width - 1, 0).bit_length()


@triton.jit
def own_lanes(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Under `grid_over`: this program's lanes, its table, and the range of that table's lanes."""
    table, beyond = tables * 0, tables
    while beyond - table > 1:
        middle = (table + beyond) // 2
        reached = first_program(tl.load(bounds + middle), middle, BLOCK) <= tl.program_id(0)
        table, beyond = tl.where(reached, middle, table), tl.where(reached, beyond, middle)
    start, end = lanes_of(table, bounds, lanes, tables)
    block = tl.program_id(0) - first_program(start, table, BLOCK)
    return start + block * BLOCK + tl.arange(0, BLOCK), table, start, end


@triton.jit
def lanes_of(table: tl.tensor, bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last table's include the padding after it."""
    end = tl.where(table + 1 < tables, tl.load(bounds + table + 1).to(tl.int32), lanes)
    return tl.load(bounds + table).to(tl.int32), end


@triton.jit
def first_program(start: tl.tensor, table: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """Of the table whose lanes begin at `start`. Each table has one program to spare, for its last, partial block."""
    return start // BLOCK + table


@triton.jit
def any_of(flags: tl.tensor) -> tl.tensor:
    return tl.max(flags.to(tl.int32)) > 0


@triton.jit
def count_of(flags: tl.tensor) -> tl.tensor:
    return tl.sum(flags.to(tl.int32))


@triton.jit
def place_among(flags: tl.tensor) -> tl.tensor:
    """For each set flag, how many are set before it."""
    return tl.cumsum(flags.to(tl.int32), 0) - 1


@triton.jit
def sum_blocks(counts: tl.tensor, blocks: tl.tensor, own: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The sum of the counts before block `own`, and of all of them."""
    before = tl.zeros([1024], tl.int32)
    total = tl.zeros([1024], tl.int32)
    start = 0
    while start < blocks:
        block = start + tl.arange(0, 1024)
        count = tl.load(counts + block, block < blocks, other=0)
        before += tl.where(block < own, count, 0)
        total += count
        start += 1024
    return tl.sum(before), tl.sum(total)


@triton.jit
def shift_right(x: tl.tensor, BITS: tl.constexpr) -> tl.tensor:
    return (x.to(tl.uint64, bitcast=True) >> BITS).to(tl.int64, bitcast=True)


@triton.jit
def mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ shift_right(x, 30)) * _FIRST_MULTIPLIER
    x = (x ^ shift_right(x, 27)) * _SECOND_MULTIPLIER
    return x ^ shift_right(x, 31)


@triton.jit
def bucket_of(keys: tl.tensor, buckets: tl.tensor) -> tl.tensor:
    return shift_right(mix(keys), 33) * buckets >> 31

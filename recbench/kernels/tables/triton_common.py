"""Pieces that the Triton kernels for tables share."""

import triton
import triton.language as tl

from recbench.kernels.tables import hashing
from recbench.kernels.tables.arguments import TableOffsets

_FIRST_MULTIPLIER = tl.constexpr(hashing.MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(hashing.MULTIPLIERS[1])


def grid_over(offsets: TableOffsets, block: int) -> tuple[int, int]:
    """A program for each block of each table's lanes."""
    return max(1, -(-max(offsets.sizes) // block)), len(offsets.sizes)


def columns_for(width: int) -> int:
    return 1 << max(width - 1, 0).bit_length()


@triton.jit
def own_lanes(bounds: tl.tensor, BLOCK: tl.constexpr) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Under `grid_over`: this program's lanes, and the range of its table's."""
    start = tl.load(bounds + tl.program_id(1)).to(tl.int32)
    end = tl.load(bounds + tl.program_id(1) + 1).to(tl.int32)
    return start + tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), start, end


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

"""What the layer's kernels share. Each works on tiles of whole rows, and computes in float32.

A tile is [ROWS, BLOCK / 8, 8]. A thread holds the last dimension: 16 bytes of a 16-bit type, and one call of Philox.
"""

import triton
import triton.language as tl


@triton.jit
def tile_columns(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.arange(0, BLOCK // 8)[None, :, None] * 8 + tl.arange(0, 8)[None, None, :]


@triton.jit
def tile_rows(tile: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """In 64 bits, as a batch can have more than 2³¹ elements."""
    return (tile * ROWS + tl.arange(0, ROWS)[:, None, None]).to(tl.int64)


@triton.jit
def load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(pointers, mask, other=0.0).to(tl.float32)


@triton.jit
def load_pair(pairs: tl.tensor, rows: tl.tensor, tokens: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """From [tokens, 2]."""
    return load(pairs + 2 * rows, rows < tokens), load(pairs + 2 * rows + 1, rows < tokens)


@triton.jit
def store_pair(pairs: tl.tensor, rows: tl.tensor, tokens: tl.tensor, first: tl.tensor, second: tl.tensor) -> None:
    tl.store(pairs + 2 * rows, first, rows < tokens)
    tl.store(pairs + 2 * rows + 1, second, rows < tokens)


@triton.jit
def store_sums(
    sums: tl.tensor,
    part: tl.constexpr,
    values: tl.tensor,
    PARTS: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """This program's share of a sum over tokens, into [programs, PARTS, WIDTH]. Atomics would not be deterministic."""
    columns = tile_columns(BLOCK)
    start = (tl.program_id(0) * PARTS + part) * WIDTH
    tl.store(sums + start + columns, tl.sum(values, 0, keep_dims=True), columns < WIDTH)


@triton.jit
def row_mean(x: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    return tl.sum(tl.sum(x, 2), 1)[:, None, None] * (1.0 / WIDTH)


@triton.jit
def row_means(x: tl.tensor, y: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Both in one round between the warps."""
    first, second = tl.split(tl.sum(tl.join(tl.sum(x, 2), tl.sum(y, 2)), 1) * (1.0 / WIDTH))
    return first[:, None, None], second[:, None, None]


@triton.jit
def row_statistics(x: tl.tensor, inside: tl.tensor, EPS: tl.constexpr, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """The mean, and one over the standard deviation."""
    mean = row_mean(x, WIDTH)
    centred = tl.where(inside, x - mean, 0.0)
    return mean, tl.rsqrt(row_mean(centred * centred, WIDTH) + EPS)


@triton.jit
def dropout_factors(
    seed: tl.tensor, rows: tl.tensor, DROPPED: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """0 with probability DROPPED / 2¹⁶, and otherwise what keeps the mean. They depend only on seed, row and column."""
    zero = tl.zeros((ROWS, BLOCK // 8, 1), tl.uint32)
    group = tl.arange(0, BLOCK // 8)[None, :, None].to(tl.uint32)
    # Seven rounds are the fewest that pass BigCrush.
    a, b, c, d = tl.philox(seed, zero + group, zero + rows.to(tl.uint32), zero, zero, 7)
    lane = tl.arange(0, 8)[None, None, :]
    word = tl.where(lane < 4, tl.where(lane < 2, a, b), tl.where(lane < 6, c, d))
    bits = tl.where(lane % 2 == 0, word & 0xFFFF, word >> 16)
    return tl.where(bits >= DROPPED, 65536.0 / (65536 - DROPPED), 0.0)

"""The Triton kernels of `embed.py`. Their tiles are those of `triton_kernels.py`, but may hold a part of the width.

One row may have most of the lookups, so the sorted lookups are also cut into chunks of one size. `sum_chunks` sums
the piece of a segment that each chunk starts with. `sum_rows` adds those sums to what comes before them.

    segments   |a a a a a a a a a a|b b|c c c c c|d d d|
    chunks     |0      |1      |2      |3      |4      |
    sum_chunks  0 0 0 0 1 1 1 1 2 2     3 3 3 3 4
    sum_rows                        b b           d d d
"""

import triton
import triton.language as tl

from recbench.kernels.layer.triton_kernels import dropout_factors, load, tile_columns, tile_rows


@triton.jit(do_not_specialize=["tokens"])
def gather(
    tables: tl.tuple,
    indices: tl.tuple,
    scales: tl.tuple,
    keyed: tl.tuple,
    firsts: tl.tuple,
    seed_ptr: tl.tensor,
    out_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    tokens: tl.tensor,
    DROPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    """It also writes the keys of the `keyed` indices, which are those of the tables that need a gradient."""
    columns = _own_columns(BLOCK)
    for ahead in tl.static_range(AHEAD):
        rows = tile_rows(tl.program_id(0) * AHEAD + ahead, ROWS)
        total = tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
        for table in tl.static_range(len(tables)):
            index = tl.load(indices[table] + rows, rows < tokens, other=-1).to(tl.int64)
            total += scales[table] * load(tables[table] + index * WIDTH + columns, (index >= 0) & (columns < WIDTH))
        if DROPPED > 0:
            total *= dropout_factors(_own_seed(seed_ptr), rows, DROPPED, ROWS, BLOCK)
        tl.store(out_ptr + rows * WIDTH + columns, total, (rows < tokens) & (columns < WIDTH))

    own = tl.program_id(0) * (AHEAD * ROWS) + tl.arange(0, AHEAD * ROWS)
    wanted = (own < tokens) & (tl.program_id(1) == 0)
    for table in tl.static_range(len(keyed)):
        row = tl.load(keyed[table] + own, wanted).to(tl.int32)
        tl.store(keys_ptr + table * tokens + own, tl.where(row < 0, -1, firsts[table] + row), wanted)


@triton.jit(do_not_specialize=["tokens"])
def sum_chunks(
    d_out_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: tl.tensor,
    keys_ptr: tl.tensor,
    CHUNK: tl.constexpr,
    DROPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    chunk, columns = tl.program_id(0), _own_columns(BLOCK)
    start = chunk * CHUNK
    if start >= tl.load(starts_ptr):
        key = tl.load(keys_ptr + tl.load(order_ptr + start))
        end = tl.minimum(tl.load(starts_ptr + key + 1), start + CHUNK)
        total = _sum_lookups(d_out_ptr, seed_ptr, order_ptr, start, end, tokens, DROPPED, WIDTH, BLOCK, ROWS, AHEAD)
        tl.store(sums_ptr + chunk.to(tl.int64) * WIDTH + columns, tl.sum(total, 0, keep_dims=True), columns < WIDTH)


@triton.jit(do_not_specialize=["tokens"])
def sum_rows(
    d_out_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    tokens: tl.tensor,
    gradients: tl.tuple,
    firsts: tl.tuple,
    scales: tl.tuple,
    CHUNK: tl.constexpr,
    DROPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> None:
    key, columns = tl.program_id(0), _own_columns(BLOCK)
    start, end = tl.load(starts_ptr + key), tl.load(starts_ptr + key + 1)
    first_chunk, end_chunk = tl.cdiv(start, CHUNK), tl.cdiv(end, CHUNK)
    end = tl.minimum(end, first_chunk * CHUNK)
    total = _sum_lookups(d_out_ptr, seed_ptr, order_ptr, start, end, tokens, DROPPED, WIDTH, BLOCK, ROWS, AHEAD)
    for chunk in range(first_chunk, end_chunk, AHEAD * ROWS):
        for ahead in tl.static_range(AHEAD):
            chunks = chunk + tile_rows(ahead, ROWS)
            total += load(sums_ptr + chunks * WIDTH + columns, (chunks < end_chunk) & (columns < WIDTH))

    gradient = tl.sum(total, 0, keep_dims=True)
    for table in tl.static_range(len(gradients)):
        if (firsts[table] <= key) & (key < firsts[table + 1]):
            row = (key - firsts[table]).to(tl.int64)
            tl.store(gradients[table] + row * WIDTH + columns, gradient * scales[table], columns < WIDTH)


@triton.jit
def _sum_lookups(
    d_out_ptr: tl.tensor,
    seed_ptr: tl.tensor,
    order_ptr: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    tokens: tl.tensor,
    DROPPED: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK: tl.constexpr,
    ROWS: tl.constexpr,
    AHEAD: tl.constexpr,
) -> tl.tensor:
    """The gradients of the sorted lookups from `start` to `end`, which are all of one table."""
    columns, total = _own_columns(BLOCK), tl.zeros((ROWS, BLOCK // 8, 8), tl.float32)
    if start < end:
        table_start = tl.load(order_ptr + start).to(tl.int32) // tokens * tokens
        if DROPPED > 0:
            seed = _own_seed(seed_ptr)
        for first in range(start, end, AHEAD * ROWS):
            for ahead in tl.static_range(AHEAD):
                at = first + ahead * ROWS + tl.arange(0, ROWS)[:, None, None]
                rows = (tl.load(order_ptr + at, at < end).to(tl.int32) - table_start).to(tl.int64)
                gradient = load(d_out_ptr + rows * WIDTH + columns, (at < end) & (columns < WIDTH))
                if DROPPED > 0:
                    gradient *= dropout_factors(seed, rows, DROPPED, ROWS, BLOCK)
                total += gradient
    return total


@triton.jit
def _own_columns(BLOCK: tl.constexpr) -> tl.tensor:
    return tl.program_id(1) * BLOCK + tile_columns(BLOCK)


@triton.jit
def _own_seed(seed_ptr: tl.tensor) -> tl.tensor:
    """Each part of the width has its own, as `dropout_factors` counts columns from the tile's first."""
    return tl.load(seed_ptr) ^ tl.program_id(1)

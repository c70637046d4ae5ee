"""dQ = dS·K, from the score gradients that `key_gradients` left in memory. Its tiles are those of `forward`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from recbench.kernels.hopper.forward import streamed_blocks, visited_blocks
from recbench.kernels.hopper.tiles import (
    Queue,
    fetch,
    pass_over,
    queue_for,
    read_place,
    release,
    store_rows,
    take,
    zero_product,
)


@gluon.jit(do_not_specialize=["first_tile"])
def query_gradients(
    k: tma.tensor_descriptor,
    d_scores: tma.tensor_descriptor,
    dq: gl.tensor,
    schedule: gl.tensor,
    first_tile: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    row = schedule + (first_tile + gl.program_id(0)) * 11
    upper, lower, keys = queue_for(d_scores, SLOTS, 1), queue_for(d_scores, SLOTS, 1), queue_for(k, SLOTS, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (0, row, upper, keys, dq, scale, HEADS)),
            (_multiply, (1, row, lower, keys, dq, scale, HEADS)),
            (_load, (row, k, d_scores, upper, lower, keys)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _load(
    row: gl.tensor, k: tma.tensor_descriptor, d_scores: tma.tensor_descriptor, upper: Queue, lower: Queue, keys: Queue
) -> None:
    KEYS: gl.constexpr = k.block_shape[0]
    place = read_place(row)
    begin, end = streamed_blocks(row)
    upper_low, upper_high, upper_slots = visited_blocks(row, 0)
    lower_low, lower_high, lower_slots = visited_blocks(row, 1)
    for block in range(begin, end):
        if block < upper_high:
            fetch(upper, block - upper_low, d_scores, (upper_slots + block) * KEYS, 0)
        if (lower_low <= block) & (block < lower_high):
            fetch(lower, block - lower_low, d_scores, (lower_slots + block) * KEYS, 0)
        fetch(keys, block - begin, k, place.start + block * KEYS, place.head * k.block_shape[1])


@gluon.jit
def _multiply(
    HALF: gl.constexpr,
    row: gl.tensor,
    d_scores: Queue,
    keys: Queue,
    dq: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    QUERIES: gl.constexpr = d_scores.tiles.shape[2]
    HEAD_DIM: gl.constexpr = keys.tiles.shape[2]
    place = read_place(row)
    begin, end = streamed_blocks(row)
    low, high, _ = visited_blocks(row, HALF)
    for step in range(low - begin):
        pass_over(keys, step)
    total = zero_product(QUERIES, HEAD_DIM)
    for block in range(low, high):
        total = warpgroup_mma(take(d_scores, block - low).permute((1, 0)), take(keys, block - begin), total)
        release(d_scores, block - low)
        release(keys, block - begin)
    for step in range(high - begin, end - begin):
        pass_over(keys, step)
    # Its own queue is empty now.
    gl.static_assert(d_scores.tiles.shape[0] * d_scores.tiles.shape[1] >= HEAD_DIM)
    staging = d_scores.tiles._reinterpret(keys.tiles.dtype, [QUERIES, HEAD_DIM], keys.tiles.layout)
    store_rows(dq, total * (0.5 * scale), staging, place, place.first + HALF * QUERIES, HEADS)

"""dQ = dS·K, from the score gradients that `key_gradients` left in memory. Its tiles are those of `forward`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma

from recbench.kernels.hopper.forward import streamed_blocks, visited_blocks
from recbench.kernels.hopper.tiles import (
    Queue,
    Result,
    Stripe,
    fetch,
    pass_over,
    queue_for,
    read_place,
    release,
    store_rows,
    take,
    through_silu,
    zero_product,
)


@gluon.jit(do_not_specialize=["first_tile", "query_stripe", "key_stripe"])
def query_gradients(
    k: tma.tensor_descriptor,
    d_scores: tma.tensor_descriptor,
    q_before_silu: tma.tensor_descriptor,
    dq: gl.tensor,
    dq_sums: gl.tensor,
    factor: gl.tensor,
    peak: gl.tensor,
    schedule: gl.tensor,
    first_tile: gl.tensor,
    scale: gl.tensor,
    query_stripe: gl.tensor,
    key_stripe: gl.tensor,
    STRIPES: gl.constexpr,
    STRIDE: gl.constexpr,
    SUMS_STRIDE: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    SILU: gl.constexpr = q_before_silu is not None
    row = schedule + (first_tile + gl.program_id(0)) * 11
    result = Result(dq, STRIDE, dq_sums, SUMS_STRIDE, factor, peak)
    own, streamed = Stripe(query_stripe, STRIPES), Stripe(key_stripe, STRIPES)
    upper, lower, keys = queue_for(d_scores, SLOTS, 1), queue_for(d_scores, SLOTS, 1), queue_for(k, SLOTS, 2)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (0, row, own, upper, keys, result, scale, SILU)),
            (_multiply, (1, row, own, lower, keys, result, scale, SILU)),
            (_load, (row, streamed, k, d_scores, q_before_silu, upper, lower, keys)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _load(
    row: gl.tensor,
    stripe: Stripe,
    k: tma.tensor_descriptor,
    d_scores: tma.tensor_descriptor,
    q_before_silu: tma.tensor_descriptor,
    upper: Queue,
    lower: Queue,
    keys: Queue,
) -> None:
    KEYS: gl.constexpr = k.block_shape[0]
    place = read_place(row, stripe)
    column = place.head * k.block_shape[1]
    begin, end = streamed_blocks(row)
    upper_low, upper_high, upper_slots = visited_blocks(row, 0)
    lower_low, lower_high, lower_slots = visited_blocks(row, 1)
    for block in range(begin, end):
        if block < upper_high:
            fetch(upper, block - upper_low, d_scores, (upper_slots + block) * KEYS, 0)
        if (lower_low <= block) & (block < lower_high):
            fetch(lower, block - lower_low, d_scores, (lower_slots + block) * KEYS, 0)
        fetch(keys, block - begin, k, place.start + block * KEYS, column)
    if q_before_silu is not None:  # The tile's own rows follow the last keys.
        for part in gl.static_range(2 * d_scores.block_shape[1] // KEYS):
            fetch(keys, end - begin + part, q_before_silu, place.start + place.first + part * KEYS, column)


@gluon.jit
def _multiply(
    HALF: gl.constexpr,
    row: gl.tensor,
    stripe: Stripe,
    d_scores: Queue,
    keys: Queue,
    result: Result,
    scale: gl.tensor,
    SILU: gl.constexpr,
) -> None:
    QUERIES: gl.constexpr = d_scores.tiles.shape[2]
    KEYS: gl.constexpr = keys.tiles.shape[1]
    HEAD_DIM: gl.constexpr = keys.tiles.shape[2]
    place = read_place(row, stripe)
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
    if SILU:
        before_silu = take(keys, end - begin + HALF * QUERIES // KEYS)
        total = through_silu(total, before_silu.slice(HALF * QUERIES % KEYS, QUERIES))
    # Its own queue is empty now.
    gl.static_assert(d_scores.tiles.shape[0] * d_scores.tiles.shape[1] >= HEAD_DIM)
    staging = d_scores.tiles._reinterpret(keys.tiles.dtype, [QUERIES, HEAD_DIM], keys.tiles.layout)
    store_rows(result, total * (0.5 * scale), staging, place, place.first + HALF * QUERIES)

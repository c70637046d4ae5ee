"""The output. A program has two blocks of queries, each with its own four warps, and streams K and V past both."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from recbench.kernels.hopper.tiles import (
    Bounds,
    Queue,
    Result,
    Rules,
    Stripe,
    as_operand,
    fetch,
    indices_in,
    needs_mask,
    pass_over,
    queue_for,
    read_bounds,
    read_place,
    release,
    store_rows,
    take,
    whole_places,
    zero_product,
)
from recbench.kernels.triton_common import sees, tanh


@gluon.jit(do_not_specialize=["context", "window", "group", "query_stripe", "key_stripe"])
def attend(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    out: gl.tensor,
    schedule: gl.tensor,
    alpha: gl.tensor,
    scale: gl.tensor,
    targets: gl.tensor,
    context: gl.tensor,
    window: gl.tensor,
    group: gl.tensor,
    query_stripe: gl.tensor,
    key_stripe: gl.tensor,
    STRIPES: gl.constexpr,
    STRIDE: gl.constexpr,
    SLOTS: gl.constexpr,
) -> None:
    row = schedule + gl.program_id(0) * 11
    upper, lower = queue_for(q, 1, 1), queue_for(q, 1, 1)
    keys, values = queue_for(k, SLOTS, 2), queue_for(v, SLOTS, 2)
    rules = Rules(targets, context, window, group, Stripe(query_stripe, STRIPES), Stripe(key_stripe, STRIPES))
    result = Result(out, STRIDE, None, None, None, None)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (0, row, upper, keys, values, result, rules, alpha, scale)),
            (_multiply, (1, row, lower, keys, values, result, rules, alpha, scale)),
            (_load, (row, rules, q, k, v, upper, lower, keys, values)),
        ],
        [4, 1],
        [240, 24],
    )


@gluon.jit
def streamed_blocks(row: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The blocks of keys that either block of queries visits."""
    return gl.load(row + 5), gl.maximum(gl.load(row + 6), gl.load(row + 9))


@gluon.jit
def visited_blocks(row: gl.tensor, HALF: gl.constexpr) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    return gl.load(row + 5 + 3 * HALF), gl.load(row + 6 + 3 * HALF), gl.load(row + 7 + 3 * HALF)


@gluon.jit
def _load(
    row: gl.tensor,
    rules: Rules,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    upper: Queue,
    lower: Queue,
    keys: Queue,
    values: Queue,
) -> None:
    place, first_key = read_place(row, rules.queries), read_place(row, rules.keys).start
    begin, end = streamed_blocks(row)
    column = place.head * q.block_shape[1]
    fetch(upper, 0, q, place.start + place.first, column)
    for block in range(begin, end):
        fetch(keys, block - begin, k, first_key + block * k.block_shape[0], column)
        if block == begin:
            fetch(lower, 0, q, place.start + place.first + q.block_shape[0], column)
        fetch(values, block - begin, v, first_key + block * k.block_shape[0], column)


@gluon.jit
def _multiply(
    HALF: gl.constexpr,
    row: gl.tensor,
    queries: Queue,
    keys: Queue,
    values: Queue,
    result: Result,
    rules: Rules,
    alpha: gl.tensor,
    scale: gl.tensor,
) -> None:
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    KEYS: gl.constexpr = keys.tiles.shape[1]
    HEAD_DIM: gl.constexpr = keys.tiles.shape[2]
    DTYPE: gl.constexpr = keys.tiles.dtype
    place, bounds = read_place(row, rules.queries), read_bounds(row, rules)
    begin, end = streamed_blocks(row)
    low, high, _ = visited_blocks(row, HALF)
    first = place.first + HALF * QUERIES
    # It stays in shared memory. Held in registers it is no faster, and ptxas 12.8 can overwrite it with the weights.
    q = take(queries, 0)

    for step in range(low - begin):
        pass_over(keys, step)
        pass_over(values, step)
    total = zero_product(QUERIES, HEAD_DIM)
    if low < high:
        scores = warpgroup_mma(q, take(keys, low - begin).permute((1, 0)), zero_product(QUERIES, KEYS), use_acc=False)
        release(keys, low - begin)
        weights = as_operand(_weigh(scores, alpha, first, low * KEYS, bounds, rules), DTYPE, HEAD_DIM)
        # A block's scores are activated while the block before is multiplied with its values.
        for step in range(low + 1 - begin, high - begin):
            k = take(keys, step).permute((1, 0))
            scoring = warpgroup_mma(q, k, zero_product(QUERIES, KEYS), use_acc=False, is_async=True)
            adding = warpgroup_mma(weights, take(values, step - 1), total, is_async=True)
            scores = warpgroup_mma_wait(1, deps=[scoring])
            release(keys, step)
            activated = _weigh(scores, alpha, first, (begin + step) * KEYS, bounds, rules)
            total, _in_use = warpgroup_mma_wait(0, deps=[adding, weights])
            release(values, step - 1)
            weights = as_operand(activated, DTYPE, HEAD_DIM)
        total = warpgroup_mma(weights, take(values, high - 1 - begin), total)
        release(values, high - 1 - begin)
        store_rows(result, total * scale, q, place, first)
    for step in range(high - begin, end - begin):
        pass_over(keys, step)
        pass_over(values, step)


@gluon.jit
def _weigh(
    scores: gl.tensor, alpha: gl.tensor, first_query: gl.tensor, first_key: gl.tensor, bounds: Bounds, rules: Rules
) -> gl.tensor:
    h = scores * (0.5 * alpha)
    weights = h + h * tanh(h, True)
    if needs_mask(first_query, first_key, scores.shape[0], scores.shape[1], bounds, rules):
        queries, keys = indices_in(scores, first_query, first_key)
        i, j = whole_places(queries, keys, bounds, rules)
        weights = gl.where(sees(i, j, bounds.history_end, rules.context, rules.window, rules.group), weights, 0.0)
    return weights

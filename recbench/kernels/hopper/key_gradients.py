"""dK and dV. A program has a block of keys, and streams Q and dO past it.

With Sᵀ = K·Qᵀ and dSᵀ = V·dOᵀ ⊙ SiLU'(Sᵀ), it adds up dV = SiLU(Sᵀ)·dO and dK = dSᵀ·Q. It can leave 2·dSᵀ in memory,
for `query_gradients`. That makes five products in all, without atomics.

Two groups of four warps share a program's work, so that one activates while the other multiplies. They take half of
the keys each. At head dim 256, where dK or dV alone fills a group's registers, they take half of the products each:
one computes Sᵀ and dV, and hands SiLU' to the other, which computes dSᵀ and dK.

If K and V came out of a SiLU, the gradients can be taken back through it before they are stored. Its inputs then follow
the last Q and dO through their queues, so they arrive while the last products run.
"""

from typing import Any, NamedTuple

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
    barrier,
    fetch,
    indices_in,
    needs_mask,
    queue_for,
    read_bounds,
    read_place,
    release,
    store_rows,
    take,
    through_silu,
    whole_places,
    zero_product,
)
from recbench.kernels.triton_common import is_seen, tanh

# The named barriers of the two slots for SiLU'. Triton's own have lower numbers.
_FILLED, _FREED = gl.constexpr(8), gl.constexpr(10)


class Inputs(NamedTuple):
    keys: Queue
    values: Queue
    """A slot for each part of the program's own block."""
    queries: Queue
    d_outs: Queue


class Visits(NamedTuple):
    """The rest of a row of the schedule."""

    lead: Any
    low: Any
    steps: Any
    slots: Any


@gluon.jit(do_not_specialize=["first_tile", "context", "window", "group", "query_stripe", "key_stripe"])
def key_gradients(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    k_before_silu: tma.tensor_descriptor,
    v_before_silu: tma.tensor_descriptor,
    dk: gl.tensor,
    dv: gl.tensor,
    dk_sums: gl.tensor,
    dv_sums: gl.tensor,
    factor: gl.tensor,
    peak: gl.tensor,
    d_scores: tma.tensor_descriptor,
    slots: gl.tensor,
    schedule: gl.tensor,
    first_tile: gl.tensor,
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
    SUMS_STRIDE: gl.constexpr,
    SLOTS: gl.constexpr,
    BY_PRODUCT: gl.constexpr,
) -> None:
    """With None for `d_scores` and `slots`, the score gradients are not stored."""
    PARTS: gl.constexpr = 1 if BY_PRODUCT else 2
    SILU: gl.constexpr = k_before_silu is not None
    row = schedule + (first_tile + gl.program_id(0)) * 9
    rules = Rules(targets, context, window, group, Stripe(query_stripe, STRIPES), Stripe(key_stripe, STRIPES))
    of_keys = Result(dk, STRIDE, dk_sums, SUMS_STRIDE, factor, peak)
    of_values = Result(dv, STRIDE, dv_sums, SUMS_STRIDE, factor, peak)
    queues = Inputs(queue_for(k, PARTS, 1), queue_for(v, PARTS, 1), queue_for(q, SLOTS, 2), queue_for(d_out, SLOTS, 2))
    fence_async_shared()
    if BY_PRODUCT:
        slopes = gl.allocate_shared_memory(gl.float16, [2, k.block_shape[0], q.block_shape[0]], d_scores.layout)
        gl.warp_specialize(
            [
                (_value_products, (row, queues, slopes, rules, of_values, alpha, scale, SILU)),
                (_key_products, (row, queues, slopes, rules, d_scores, slots, of_keys, alpha * scale, SILU)),
                (_load_blocks, (row, queues, rules, q, k, v, d_out, k_before_silu, v_before_silu)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_all_products, (0, row, queues, rules, d_scores, slots, of_keys, of_values, alpha, scale, SILU)),
                (_all_products, (1, row, queues, rules, d_scores, slots, of_keys, of_values, alpha, scale, SILU)),
                (_load_blocks, (row, queues, rules, q, k, v, d_out, k_before_silu, v_before_silu)),
            ],
            [4, 1],
            [240, 24],
        )


@gluon.jit
def _load_blocks(
    row: gl.tensor,
    queues: Inputs,
    rules: Rules,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    k_before_silu: tma.tensor_descriptor,
    v_before_silu: tma.tensor_descriptor,
) -> None:
    keys, values, queries, d_outs = queues
    PARTS: gl.constexpr = keys.tiles.shape[0]
    place, visits = read_place(row, rules.keys), _read_visits(row)
    first_query, first_key = read_place(row, rules.queries).start, place.start + place.first
    column = place.head * q.block_shape[1]
    for step in range(visits.steps):
        token = first_query + _block_at(visits, step) * q.block_shape[0]
        fetch(queries, step, q, token, column)
        if step == 0:
            for part in gl.static_range(PARTS):
                fetch(keys, part, k, first_key + part * k.block_shape[0], column)
                fetch(values, part, v, first_key + part * k.block_shape[0], column)
        fetch(d_outs, step, d_out, token, column)
    if k_before_silu is not None:
        for part in gl.static_range(PARTS):
            fetch(queries, visits.steps + part, k_before_silu, first_key + part * k.block_shape[0], column)
            fetch(d_outs, visits.steps + part, v_before_silu, first_key + part * k.block_shape[0], column)


@gluon.jit
def _all_products(
    HALF: gl.constexpr,
    row: gl.tensor,
    queues: Inputs,
    rules: Rules,
    d_scores: tma.tensor_descriptor,
    slots: gl.tensor,
    dk: Result,
    dv: Result,
    alpha: gl.tensor,
    scale: gl.tensor,
    SILU: gl.constexpr,
) -> None:
    keys, values, queries, d_outs = queues
    KEYS: gl.constexpr = keys.tiles.shape[1]
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    HEAD_DIM: gl.constexpr = queries.tiles.shape[2]
    if d_scores is not None:
        outgoing = gl.allocate_shared_memory(d_scores.dtype, [2, KEYS, QUERIES], d_scores.layout)
    place, visits = read_place(row, rules.keys), _read_visits(row)
    bounds, first = read_bounds(row, rules), place.first + HALF * KEYS
    k, v = take(keys, HALF), take(values, HALF)
    key_total, value_total = zero_product(KEYS, HEAD_DIM), zero_product(KEYS, HEAD_DIM)
    for step in range(visits.steps):
        block = _block_at(visits, step)
        if d_scores is not None:
            slot = gl.load(slots + visits.slots + block)
        q = take(queries, step)
        scoring = warpgroup_mma(k, q.permute((1, 0)), zero_product(KEYS, QUERIES), use_acc=False, is_async=True)
        d_out = take(d_outs, step)
        weighing = warpgroup_mma(v, d_out.permute((1, 0)), zero_product(KEYS, QUERIES), use_acc=False, is_async=True)
        scores = warpgroup_mma_wait(1, deps=[scoring])
        weights, slope = _activate(scores, alpha, first, block * QUERIES, bounds, rules)
        weights = as_operand(weights, k.dtype, HEAD_DIM)
        d_weights = warpgroup_mma_wait(0, deps=[weighing])
        adding_values = warpgroup_mma(weights, d_out, value_total, is_async=True)
        doubled = as_operand(d_weights + d_weights * slope, k.dtype, HEAD_DIM)
        adding_keys = warpgroup_mma(doubled, q, key_total, is_async=True)
        if d_scores is not None:
            _send(d_scores, slot * (2 * KEYS) + first, doubled, outgoing, step)
        value_total, key_total, _p, _ds = warpgroup_mma_wait(0, deps=[adding_values, adding_keys, weights, doubled])
        release(queries, step)
        release(d_outs, step)
    if SILU:
        key_total = through_silu(key_total, take(queries, visits.steps + HALF))
    store_rows(dk, key_total * (0.5 * alpha * scale), k, place, first)
    if SILU:
        value_total = through_silu(value_total, take(d_outs, visits.steps + HALF))
    store_rows(dv, value_total * scale, v, place, first)
    tma.store_wait(0)


@gluon.jit
def _value_products(
    row: gl.tensor,
    queues: Inputs,
    slopes: gl.shared_memory_descriptor,
    rules: Rules,
    dv: Result,
    alpha: gl.tensor,
    scale: gl.tensor,
    SILU: gl.constexpr,
) -> None:
    keys, _, queries, d_outs = queues
    KEYS: gl.constexpr = keys.tiles.shape[1]
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    HEAD_DIM: gl.constexpr = queries.tiles.shape[2]
    place, visits = read_place(row, rules.keys), _read_visits(row)
    bounds = read_bounds(row, rules)
    k = take(keys, 0)
    total = zero_product(KEYS, HEAD_DIM)
    for step in range(visits.steps):
        scores = warpgroup_mma(k, take(queries, step).permute((1, 0)), zero_product(KEYS, QUERIES), use_acc=False)
        release(queries, step)
        first_query = _block_at(visits, step) * QUERIES
        weights, slope = _activate(scores, alpha, place.first, first_query, bounds, rules)
        if step >= 2:
            _wait(_FREED, step)
        slopes.index(step & 1).store(slope.to(gl.float16))
        _arrive(_FILLED, step)
        total = warpgroup_mma(as_operand(weights, k.dtype, HEAD_DIM), take(d_outs, step), total)
        release(d_outs, step)
    if SILU:
        total = through_silu(total, take(d_outs, visits.steps))
    store_rows(dv, total * scale, k, place, place.first)


@gluon.jit
def _key_products(
    row: gl.tensor,
    queues: Inputs,
    slopes: gl.shared_memory_descriptor,
    rules: Rules,
    d_scores: tma.tensor_descriptor,
    slots: gl.tensor,
    dk: Result,
    scale: gl.tensor,
    SILU: gl.constexpr,
) -> None:
    _, values, queries, d_outs = queues
    KEYS: gl.constexpr = values.tiles.shape[1]
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    HEAD_DIM: gl.constexpr = queries.tiles.shape[2]
    outgoing = gl.allocate_shared_memory(d_scores.dtype, [2, KEYS, QUERIES], d_scores.layout)
    place, visits = read_place(row, rules.keys), _read_visits(row)
    v = take(values, 0)
    total = zero_product(KEYS, HEAD_DIM)
    for step in range(visits.steps):
        slot = gl.load(slots + visits.slots + _block_at(visits, step))
        d_weights = warpgroup_mma(v, take(d_outs, step).permute((1, 0)), zero_product(KEYS, QUERIES), use_acc=False)
        release(d_outs, step)
        _wait(_FILLED, step)
        slope = slopes.index(step & 1).load(d_weights.type.layout)
        doubled = as_operand(d_weights + d_weights * slope.to(gl.float32), v.dtype, HEAD_DIM)
        adding = warpgroup_mma(doubled, take(queries, step), total, is_async=True)
        if step + 2 < visits.steps:
            _arrive(_FREED, step)
        _send(d_scores, slot * KEYS + place.first, doubled, outgoing, step)
        total, _in_use = warpgroup_mma_wait(0, deps=[adding, doubled])
        release(queries, step)
    if SILU:
        total = through_silu(total, take(queries, visits.steps))
    store_rows(dk, total * (0.5 * scale), v, place, place.first)
    tma.store_wait(0)


@gluon.jit
def _arrive(BARRIERS: gl.constexpr, step: gl.tensor) -> None:
    """Each thread of both groups counts. At an mbarrier, Gluon would have one thread arrive for its group."""
    gl.inline_asm_elementwise("bar.arrive $1, 256;", "=r,r", [BARRIERS + (step & 1)], gl.int32, False, 1)


@gluon.jit
def _wait(BARRIERS: gl.constexpr, step: gl.tensor) -> None:
    gl.inline_asm_elementwise("bar.sync $1, 256;", "=r,r", [BARRIERS + (step & 1)], gl.int32, False, 1)


@gluon.jit
def _read_visits(row: gl.tensor) -> Visits:
    lead, low = gl.load(row + 5), gl.load(row + 6)
    return Visits(lead, low, lead + gl.load(row + 7) - low, gl.load(row + 8))


@gluon.jit
def _block_at(visits: Visits, step: gl.tensor) -> gl.tensor:
    return gl.where(step < visits.lead, step, step - visits.lead + visits.low)


@gluon.jit
def _activate(
    scores: gl.tensor, alpha: gl.tensor, first_key: gl.tensor, first_query: gl.tensor, bounds: Bounds, rules: Rules
) -> tuple[gl.tensor, gl.tensor]:
    """SiLU, and 2·SiLU' − 1, which takes an instruction less than the slope itself."""
    h = scores * (0.5 * alpha)
    last_query, _ = whole_places(first_query + h.shape[1] - 1, first_key, bounds, rules)
    if (last_query >= bounds.length) | needs_mask(first_query, first_key, h.shape[1], h.shape[0], bounds, rules):
        keys, queries = indices_in(h, first_key, first_query)
        i, j = whole_places(queries, keys, bounds, rules)
        seen = is_seen(j, i, bounds.length, bounds.history_end, rules.context, rules.window, rules.group)
        h = gl.where(seen, h, -64.0)  # So far below zero that SiLU and its slope are exactly 0.
    t = tanh(h, True)
    weights = h + h * t
    return weights, weights - weights * t + t


@gluon.jit
def _send(
    d_scores: tma.tensor_descriptor,
    row: gl.tensor,
    tile: gl.tensor,
    outgoing: gl.shared_memory_descriptor,
    step: gl.tensor,
) -> None:
    """Starts to copy a tile to global memory. `outgoing` has room for two."""
    tma.store_wait(1)
    barrier()
    outgoing.index(step & 1).store(tile)
    fence_async_shared()
    barrier()
    tma.async_copy_shared_to_global(d_scores, [row, 0], outgoing.index(step & 1))

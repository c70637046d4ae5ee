"""dK and dV. A program has a block of keys, and streams Q and dO past it.

With Sᵀ = K·Qᵀ and dSᵀ = V·dOᵀ ⊙ SiLU'(Sᵀ), it adds up dV = SiLU(Sᵀ)·dO and dK = dSᵀ·Q. It can leave 2·dSᵀ in memory,
for `query_gradients`. That makes five products in all, without atomics.

Two groups of four warps share a program's work, so that one activates while the other multiplies. They take half of
the keys each. At head dim 256, where dK or dV alone fills a group's registers, they take half of the products each:
one computes Sᵀ and dV, and hands SiLU' to the other, which computes dSᵀ and dK.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma, warpgroup_mma, warpgroup_mma_wait

from recbench.kernels.hopper.tiles import (
    Place,
    Queue,
    Rules,
    as_operand,
    barrier,
    end_of_history,
    fetch,
    needs_mask,
    new_queue,
    places_in,
    put,
    queue_for,
    read_place,
    release,
    store_rows,
    take,
    zero_product,
)
from recbench.kernels.triton_common import is_seen, tanh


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


@gluon.jit(do_not_specialize=["first_tile", "context", "window", "group"])
def key_gradients(
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
    dk: gl.tensor,
    dv: gl.tensor,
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
    HEADS: gl.constexpr,
    SLOTS: gl.constexpr,
    BY_PRODUCT: gl.constexpr,
) -> None:
    """With None for `d_scores` and `slots`, the score gradients are not stored."""
    PARTS: gl.constexpr = 1 if BY_PRODUCT else 2
    row, rules = _key_tile(schedule, first_tile), Rules(targets, context, window, group)
    queues = Inputs(queue_for(k, PARTS, 1), queue_for(v, PARTS, 1), queue_for(q, SLOTS, 2), queue_for(d_out, SLOTS, 2))
    if BY_PRODUCT:
        slopes = new_queue(d_scores, gl.float16, 2, 1)
        fence_async_shared()
        gl.warp_specialize(
            [
                (_value_products, (row, queues, slopes, rules, dv, alpha, scale, HEADS)),
                (_key_products, (row, queues, slopes, d_scores, slots, dk, alpha * scale, HEADS)),
                (_load_blocks, (row, queues, q, k, v, d_out)),
            ],
            [4, 1],
            [240, 24],
        )
    else:
        fence_async_shared()
        gl.warp_specialize(
            [
                (_all_products, (0, row, queues, rules, d_scores, slots, dk, dv, alpha, scale, HEADS)),
                (_all_products, (1, row, queues, rules, d_scores, slots, dk, dv, alpha, scale, HEADS)),
                (_load_blocks, (row, queues, q, k, v, d_out)),
            ],
            [4, 1],
            [240, 24],
        )


@gluon.jit
def _load_blocks(
    row: gl.tensor,
    queues: Inputs,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
) -> None:
    keys, values, queries, d_outs = queues
    PARTS: gl.constexpr = keys.tiles.shape[0]
    place, visits = read_place(row), _read_visits(row)
    column = place.head * q.block_shape[1]
    for step in range(visits.steps):
        token = place.start + _block_at(visits, step) * q.block_shape[0]
        fetch(queries, step, q, token, column)
        if step == 0:
            for part in gl.static_range(PARTS):
                fetch(keys, part, k, place.start + place.first + part * k.block_shape[0], column)
                fetch(values, part, v, place.start + place.first + part * k.block_shape[0], column)
        fetch(d_outs, step, d_out, token, column)


@gluon.jit
def _all_products(
    HALF: gl.constexpr,
    row: gl.tensor,
    queues: Inputs,
    rules: Rules,
    d_scores: tma.tensor_descriptor,
    slots: gl.tensor,
    dk: gl.tensor,
    dv: gl.tensor,
    alpha: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    keys, values, queries, d_outs = queues
    KEYS: gl.constexpr = keys.tiles.shape[1]
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    HEAD_DIM: gl.constexpr = queries.tiles.shape[2]
    if d_scores is not None:
        outgoing = gl.allocate_shared_memory(d_scores.dtype, [2, KEYS, QUERIES], d_scores.layout)
    place, visits = read_place(row), _read_visits(row)
    history_end, first = end_of_history(place, rules), place.first + HALF * KEYS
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
        weights, slope = _activate(scores, alpha, first, block * QUERIES, place, history_end, rules)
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
    store_rows(dk, key_total * (0.5 * alpha * scale), k, place, first, HEADS)
    store_rows(dv, value_total * scale, v, place, first, HEADS)
    tma.store_wait(0)


@gluon.jit
def _value_products(
    row: gl.tensor,
    queues: Inputs,
    slopes: Queue,
    rules: Rules,
    dv: gl.tensor,
    alpha: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    keys, _, queries, d_outs = queues
    KEYS: gl.constexpr = keys.tiles.shape[1]
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    HEAD_DIM: gl.constexpr = queries.tiles.shape[2]
    place, visits = read_place(row), _read_visits(row)
    history_end = end_of_history(place, rules)
    k = take(keys, 0)
    total = zero_product(KEYS, HEAD_DIM)
    for step in range(visits.steps):
        scores = warpgroup_mma(k, take(queries, step).permute((1, 0)), zero_product(KEYS, QUERIES), use_acc=False)
        release(queries, step)
        first_query = _block_at(visits, step) * QUERIES
        weights, slope = _activate(scores, alpha, place.first, first_query, place, history_end, rules)
        put(slopes, step, slope.to(gl.float16))
        total = warpgroup_mma(as_operand(weights, k.dtype, HEAD_DIM), take(d_outs, step), total)
        release(d_outs, step)
    store_rows(dv, total * scale, k, place, place.first, HEADS)


@gluon.jit
def _key_products(
    row: gl.tensor,
    queues: Inputs,
    slopes: Queue,
    d_scores: tma.tensor_descriptor,
    slots: gl.tensor,
    dk: gl.tensor,
    scale: gl.tensor,
    HEADS: gl.constexpr,
) -> None:
    _, values, queries, d_outs = queues
    KEYS: gl.constexpr = values.tiles.shape[1]
    QUERIES: gl.constexpr = queries.tiles.shape[1]
    HEAD_DIM: gl.constexpr = queries.tiles.shape[2]
    outgoing = gl.allocate_shared_memory(d_scores.dtype, [2, KEYS, QUERIES], d_scores.layout)
    place, visits = read_place(row), _read_visits(row)
    v = take(values, 0)
    total = zero_product(KEYS, HEAD_DIM)
    for step in range(visits.steps):
        slot = gl.load(slots + visits.slots + _block_at(visits, step))
        d_weights = warpgroup_mma(v, take(d_outs, step).permute((1, 0)), zero_product(KEYS, QUERIES), use_acc=False)
        release(d_outs, step)
        slope = take(slopes, step).load(d_weights.type.layout)
        doubled = as_operand(d_weights + d_weights * slope.to(gl.float32), v.dtype, HEAD_DIM)
        adding = warpgroup_mma(doubled, take(queries, step), total, is_async=True)
        release(slopes, step)
        _send(d_scores, slot * KEYS + place.first, doubled, outgoing, step)
        total, _in_use = warpgroup_mma_wait(0, deps=[adding, doubled])
        release(queries, step)
    store_rows(dk, total * (0.5 * scale), v, place, place.first, HEADS)
    tma.store_wait(0)


@gluon.jit
def _key_tile(schedule: gl.tensor, first_tile: gl.tensor) -> gl.tensor:
    return schedule + (first_tile + gl.program_id(0)) * 9


@gluon.jit
def _read_visits(row: gl.tensor) -> Visits:
    lead, low = gl.load(row + 5), gl.load(row + 6)
    return Visits(lead, low, lead + gl.load(row + 7) - low, gl.load(row + 8))


@gluon.jit
def _block_at(visits: Visits, step: gl.tensor) -> gl.tensor:
    return gl.where(step < visits.lead, step, step - visits.lead + visits.low)


@gluon.jit
def _activate(
    scores: gl.tensor,
    alpha: gl.tensor,
    first_key: gl.tensor,
    first_query: gl.tensor,
    place: Place,
    history_end: gl.tensor,
    rules: Rules,
) -> tuple[gl.tensor, gl.tensor]:
    """SiLU, and 2·SiLU' − 1, which takes an instruction less than the slope itself."""
    h = scores * (0.5 * alpha)
    overruns = first_query + h.shape[1] > place.length
    if overruns | needs_mask(first_query, first_key, history_end, h.shape[1], h.shape[0], rules):
        j, i = places_in(h, first_key, first_query)
        seen = is_seen(j, i, place.length, history_end, rules.context, rules.window, rules.group)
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

"""What the warps of `key_gradients` share. A program has a block of keys, and streams Q and dO past it.

With Sᵀ = K·Qᵀ and dSᵀ = V·dOᵀ ⊙ SiLU'(Sᵀ), it adds up dV = SiLU(Sᵀ)·dO and dK = dSᵀ·Q. It can leave 2·dSᵀ in memory,
for `query_gradients`. That makes five products in all, without atomics.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from recbench.kernels.hopper.queues import Queue, fetch
from recbench.kernels.hopper.tiles import Place, Rules, barrier, needs_mask, places_in, read_place
from recbench.kernels.triton_activation import tanh
from recbench.kernels.triton_mask import is_seen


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


@gluon.jit
def key_tile(schedule: gl.tensor, first_tile: gl.tensor) -> gl.tensor:
    return schedule + (first_tile + gl.program_id(0)) * 9


@gluon.jit
def read_visits(row: gl.tensor) -> Visits:
    lead, low = gl.load(row + 5), gl.load(row + 6)
    return Visits(lead, low, lead + gl.load(row + 7) - low, gl.load(row + 8))


@gluon.jit
def block_at(visits: Visits, step: gl.tensor) -> gl.tensor:
    return gl.where(step < visits.lead, step, step - visits.lead + visits.low)


@gluon.jit
def load_blocks(
    row: gl.tensor,
    queues: Inputs,
    q: tma.tensor_descriptor,
    k: tma.tensor_descriptor,
    v: tma.tensor_descriptor,
    d_out: tma.tensor_descriptor,
) -> None:
    keys, values, queries, d_outs = queues
    PARTS: gl.constexpr = keys.tiles.shape[0]
    place, visits = read_place(row), read_visits(row)
    column = place.head * q.block_shape[1]
    for step in range(visits.steps):
        token = place.start + block_at(visits, step) * q.block_shape[0]
        fetch(queries, step, q, token, column)
        if step == 0:
            for part in gl.static_range(PARTS):
                fetch(keys, part, k, place.start + place.first + part * k.block_shape[0], column)
                fetch(values, part, v, place.start + place.first + part * k.block_shape[0], column)
        fetch(d_outs, step, d_out, token, column)


@gluon.jit
def activate(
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
def send(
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

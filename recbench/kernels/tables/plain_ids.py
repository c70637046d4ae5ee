"""Deduplication and the id map as plain loops, which Numba compiles.

They are what runs on a CPU, and what the Triton kernels must match exactly.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numba import njit
from torch import Tensor

from recbench.kernels.tables.arguments import (
    SAMPLES,
    Assignment,
    Cutoffs,
    Distinct,
    MapState,
    Rescore,
    StaticRows,
    Status,
    TableOffsets,
)
from recbench.kernels.tables.hashing import MULTIPLIERS

Array = np.ndarray
Arrays = Any
"""A MapState or an Assignment, with NumPy views in place of its tensors."""
Steps = Any
"""Cutoffs that are all numbers."""


def deduplicate(ids: Tensor, offsets: TableOffsets, counting: bool = True) -> Distinct:
    """Without `counting`, no id is sighted more than once."""
    found = _deduplicate(ids.numpy(), offsets.bounds.long().numpy(), offsets.ends.long().numpy())
    sightings, inverse = map(torch.from_numpy, found)
    return Distinct(ids, sightings if counting else sightings.clamp_(max=1), inverse)


def locate(static: StaticRows, ids: Tensor, offsets: TableOffsets) -> Tensor:
    """Each id's row, or -1."""
    rows = torch.full_like(ids, -1, dtype=torch.int32)
    for table, lanes in enumerate(map(slice, offsets.bounds.tolist(), offsets.ends.tolist())):
        known = (ids[lanes] >= 0) & (ids[lanes] < static.id_counts[table])
        rows[lanes] = torch.where(known, static.first_rows[table] + ids[lanes] // static.ranks, -1)
        static.strayed[table] |= ~known.all()
    return rows


def find(state: MapState, keys: Tensor, wanted: Tensor, offsets: TableOffsets) -> Tensor:
    """Each wanted key's row, or -1. Changes nothing."""
    return torch.from_numpy(_find(_arrays(state), keys.numpy(), wanted.numpy(), offsets.bounds.long().numpy()))


def assign(
    state: MapState, keys: Tensor, wanted: Tensor, offsets: TableOffsets, cutoffs: Cutoffs, rescore: Rescore
) -> Assignment:
    """Gives each wanted key a row. The keys of a table must be distinct."""
    status, evicted = np.zeros(len(keys), np.int8), np.full(len(keys), -1)
    rest = map(torch.from_numpy, (status, evicted, np.zeros((offsets.tables, 4), np.int32)))
    result = Assignment(find(state, keys, wanted, offsets), *rest)
    held, out = _arrays(state), _arrays(result)
    cutoffs = cutoffs._replace(step=int(cutoffs.step), protected_from=int(cutoffs.protected_from))
    previous = _assign(held, keys.numpy(), wanted.numpy(), offsets.bounds.long().numpy(), cutoffs, out)
    _store_scores(held, out, rescore(torch.from_numpy(previous)).numpy())
    return result


def _arrays(tensors: Any) -> Arrays:
    return tensors._make(part.numpy() if isinstance(part, Tensor) else part for part in tensors)


def _compiled(function: Callable[..., Any]) -> Any:
    try:
        return njit(cache=True, nogil=True)(function)
    except RuntimeError:  # There is no folder that it may cache in.
        return njit(nogil=True)(function)


@_compiled
def _bucket_of(key: int, buckets: int) -> Any:
    """As in `hashing`. The last step of its mix changes none of the bits used."""
    x = np.uint64(key)
    x = (x ^ x >> np.uint64(30)) * np.uint64(MULTIPLIERS[0])
    x = (x ^ x >> np.uint64(27)) * np.uint64(MULTIPLIERS[1])
    return np.int64(x >> np.uint64(33)) * buckets >> 31


@_compiled
def _deduplicate(ids: Array, bounds: Array, ends: Array) -> tuple[Array, Array]:
    sightings, inverse = np.zeros(len(ids), np.int32), np.arange(len(ids), dtype=np.int32)
    for table in range(len(ends)):
        slots = 3 * (ends[table] - bounds[table])
        lanes = np.full(slots, -1, np.int32)
        for at in range(bounds[table], ends[table]):
            slot = _bucket_of(ids[at], slots)
            while lanes[slot] >= 0 and ids[lanes[slot]] != ids[at]:
                slot = slot + 1 if slot + 1 < slots else 0
            if lanes[slot] < 0:
                lanes[slot] = at
            inverse[at] = lanes[slot]
            sightings[lanes[slot]] += 1
    return sightings, inverse


@_compiled
def _first_links(state: Arrays, table: int, keys: Array) -> Array:
    links, (first_row, end) = np.empty_like(keys), state.first_rows[table : table + 2]
    for at in range(len(keys)):
        links[at] = len(state.keys) + 2 * first_row + _bucket_of(keys[at], 2 * (end - first_row))
    return links


@_compiled
def _find(state: Arrays, keys: Array, wanted: Array, bounds: Array) -> Array:
    rows = np.full(len(keys), -1, np.int32)
    for table in range(len(bounds) - 1):
        lanes = bounds[table] + np.flatnonzero(wanted[bounds[table] : bounds[table + 1]])
        # Each step is taken for all keys before the next, so that their cache misses overlap.
        following = state.links[_first_links(state, table, keys[lanes])]
        while len(lanes):
            walking = 0
            for turn in range(len(lanes)):
                lane, row = lanes[turn], following[turn]
                rows[lane] = row
                lanes[walking], following[walking] = lane, state.links[max(row, 0)]
                walking += (row >= 0) & (state.keys[max(row, 0)] != keys[lane])
            lanes = lanes[:walking]
    return rows


@_compiled
def _assign(state: Arrays, keys: Array, wanted: Array, bounds: Array, cutoffs: Steps, out: Arrays) -> Array:
    """Completes `out`, which has the rows that were found. Returns the scores so far."""
    previous = np.full(len(keys), -np.inf)
    for table in range(len(bounds) - 1):
        lanes = bounds[table] + np.flatnonzero(wanted[bounds[table] : bounds[table + 1]])
        missing, renewed = _touch(state, lanes, cutoffs, out, previous)
        size, hand = state.cursors[table]
        first_row = state.first_rows[table]
        free = state.first_rows[table + 1] - first_row - size
        added, evicting = missing[:free], missing[free:]
        victims = _victims(state, first_row, size, hand, len(evicting), cutoffs)
        placed, homeless = _split(evicting, victims >= 0)
        victims = first_row + victims[victims >= 0]
        if len(homeless):
            state.overflow[table] = len(lanes)

        out.evicted[placed] = state.keys[victims]
        _unlink(state, table, victims)
        _link(state, table, first_row + size + np.arange(len(added)), keys, added, Status.ADDED, cutoffs, out)
        _link(state, table, victims, keys, placed, Status.REPLACED, cutoffs, out)
        state.cursors[table] = size + len(added), (hand + len(evicting)) % max(size, 1)
        out.counts[table] = len(lanes), renewed + len(added) + len(placed), len(placed), size + len(added)
    return previous


@_compiled
def _split(lanes: Array, chosen: Array) -> tuple[Array, Array]:
    """The chosen, and the others. Without a branch, which half of them would mispredict."""
    first, second, count = np.empty_like(lanes), np.empty_like(lanes), 0
    for turn in range(len(lanes)):
        first[count] = second[turn - count] = lanes[turn]
        count += chosen[turn]
    return first[:count], second[: len(lanes) - count]


@_compiled
def _touch(state: Arrays, lanes: Array, cutoffs: Steps, out: Arrays, previous: Array) -> tuple[Array, int]:
    """Stamps the rows that were found, which protects them. Returns the other lanes, and how many had expired."""
    found, missing = _split(lanes, out.rows[lanes] >= 0)
    renewed = 0
    out.status[missing] = Status.MISSING
    for lane in found:
        row = out.rows[lane]
        if state.last_used[row] < cutoffs.expired_before:
            out.status[lane], state.born[row] = Status.RENEWED, cutoffs.step
            renewed += 1
        else:
            counted = state.last_used[row] == cutoffs.step and not cutoffs.accumulated
            out.status[lane] = Status.REPEATED if counted else Status.FOUND
            previous[lane] = state.scores[row]
        state.last_used[row] = cutoffs.step
    return missing, renewed


@_compiled
def _victims(state: Arrays, first_row: int, size: int, hand: int, count: int, cutoffs: Steps) -> Array:
    """Each key takes the lowest score among its own samples, which are spread over the table and no one else's."""
    last_used, scores = state.last_used[first_row : first_row + size], state.scores[first_row : first_row + size]
    victims, lowest = np.full(count, -1), np.zeros(count)
    for start in range(0, size, max(count, -(-size // SAMPLES), 1)):
        sampled, first = min(count, size - start), (hand + start) % size
        unwrapped = min(sampled, size - first)
        _prefer(last_used, scores, first, victims[:unwrapped], lowest[:unwrapped], cutoffs)
        _prefer(last_used, scores, 0, victims[unwrapped:sampled], lowest[unwrapped:sampled], cutoffs)
    last_used[victims[victims >= 0]] = cutoffs.step

    offset = 0
    for turn in np.flatnonzero(victims < 0):  # All its samples are in flight, so any other row will do.
        while offset < size and last_used[(hand + offset) % size] >= cutoffs.protected_from:
            offset += 1
        if offset < size:
            victims[turn] = (hand + offset) % size
            last_used[victims[turn]] = cutoffs.step
    return victims


@_compiled
def _prefer(last_used: Array, scores: Array, first: int, victims: Array, lowest: Array, cutoffs: Steps) -> None:
    """Offers each key the next of the rows from `first` on. Without branches, so that it is vectorised."""
    last_used, scores = last_used[first:], scores[first:]
    for turn in range(len(victims)):
        score = -np.inf if last_used[turn] < cutoffs.expired_before else scores[turn]
        better = (last_used[turn] < cutoffs.protected_from) & ((score < lowest[turn]) | (victims[turn] < 0))
        victims[turn] = first + turn if better else victims[turn]
        lowest[turn] = score if better else lowest[turn]


@_compiled
def _unlink(state: Arrays, table: int, rows: Array) -> None:
    links = _first_links(state, table, state.keys[rows])
    first_rows = state.links[links]  # All at once, so that the loop finds them in the processor's cache.
    for turn in range(len(rows)):
        link = links[turn]
        while first_rows[turn] != rows[turn] and state.links[link] != rows[turn]:
            link = state.links[link]
        state.links[link] = state.links[rows[turn]]


@_compiled
def _link(
    state: Arrays, table: int, rows: Array, keys: Array, lanes: Array, status: Status, cutoffs: Steps, out: Arrays
) -> None:
    links = _first_links(state, table, keys[lanes])
    for turn in range(len(rows)):
        row, lane = rows[turn], lanes[turn]
        out.rows[lane], out.status[lane] = row, status
        state.keys[row], state.last_used[row], state.born[row] = keys[lane], cutoffs.step, cutoffs.step
        state.links[row], state.links[links[turn]] = state.links[links[turn]], row


@_compiled
def _store_scores(state: Arrays, out: Arrays, scores: Array) -> None:
    for lane in range(len(scores)):
        if out.rows[lane] >= 0 and out.status[lane] != Status.REPEATED:
            state.scores[out.rows[lane]] = scores[lane]

"""Deduplication and the id map in Triton. No result depends on the order of threads, so runs repeat exactly."""

import torch
import triton
import triton.language as tl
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
from recbench.kernels.tables.triton_common import (
    any_of,
    bucket_of,
    count_of,
    first_program,
    grid_over,
    lanes_of,
    own_lanes,
    place_among,
    sum_blocks,
)

_PROBE_BLOCK, _LOCATE_BLOCK, _MAP_BLOCK = 128, 1024, 256
_EMPTY = tl.constexpr(2**31 - 1)  # A free slot of the scratch table.
SKIPPED, REPEATED, FOUND, MISSING, RENEWED, ADDED, REPLACED = (tl.constexpr(status.value) for status in Status)
_SAMPLES = tl.constexpr(SAMPLES)
_LEAVING = tl.constexpr(-1)  # Stands in `born` from when a row is picked until its new key is linked.
# What each block counts, for the kernels after it.
_ASKED, _RENEWED, _MISSED, _UNLUCKY = (tl.constexpr(kind) for kind in range(4))
_kernel = triton.jit(do_not_specialize=["lanes", "tables", "step", "counted_at", "protected_from", "expired_before"])


def deduplicate(ids: Tensor, offsets: TableOffsets, counting: bool = True) -> Distinct:
    """A scratch hash table finds each id's first place in the batch."""
    lanes, tables = len(ids), offsets.tables
    inverse = ids.new_empty(lanes, dtype=torch.int32)
    sightings = torch.zeros_like(inverse) if counting else torch.empty_like(inverse)
    grid, batch = grid_over(lanes, tables, _PROBE_BLOCK), (offsets.bounds, lanes, tables, offsets.ends, ids)
    scratch = inverse.new_full((2 * lanes,), _EMPTY.value)
    _claim[grid](*batch, scratch, _PROBE_BLOCK)
    _resolve[grid](*batch, scratch, inverse, sightings, counting, _PROBE_BLOCK)
    return Distinct(ids, sightings, inverse)


@_kernel
def _claim(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, ends: tl.tensor, ids: tl.tensor, scratch: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Linear probing, in which the earlier place keeps a slot and the later one moves on, unless its id is the same."""
    place, table, start, end = own_lanes(bounds, lanes, tables, BLOCK)
    slots, own = 2 * (end - start).to(tl.int64), scratch + 2 * start.to(tl.int64)
    moving = place < tl.load(ends + table)
    key = tl.load(ids + place, moving, other=0)
    slot = bucket_of(key, slots)
    while any_of(moving):
        # Looking first spares the slots of common ids most of their atomics.
        holder = tl.load(own + slot, moving, other=0, cache_modifier=".cg")
        earlier = moving & (place < holder)
        holder = tl.where(earlier, tl.atomic_min(own + slot, place, earlier, sem="relaxed"), holder)
        moving = moving & (holder != _EMPTY)
        holders_key = tl.load(ids + holder, moving, other=0)
        moving = moving & (holders_key != key)
        key = tl.where(holder > place, holders_key, key)
        place = tl.maximum(holder, place)
        slot = tl.where(slot + 1 == slots, 0, slot + 1)


@_kernel
def _resolve(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, ends: tl.tensor, ids: tl.tensor, scratch: tl.tensor,
    inverse: tl.tensor, sightings: tl.tensor, COUNTING: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    place, table, start, end = own_lanes(bounds, lanes, tables, BLOCK)
    slots, own = 2 * (end - start).to(tl.int64), scratch + 2 * start.to(tl.int64)
    real = place < tl.load(ends + table)
    key = tl.load(ids + place, real, other=0)
    slot, holder, looking = bucket_of(key, slots), place, real
    while any_of(looking):
        holder = tl.where(looking, tl.load(own + slot, looking, other=0), holder)
        looking = looking & (tl.load(ids + holder, looking, other=0) != key)
        slot = tl.where(slot + 1 == slots, 0, slot + 1)
    tl.store(inverse + place, holder, place < end)
    if COUNTING:
        tl.atomic_add(sightings + holder, 1, real, sem="relaxed")
    else:
        tl.store(sightings + place, (real & (holder == place)).to(tl.int32), place < end)


def locate(static: StaticRows, ids: Tensor, offsets: TableOffsets) -> Tensor:
    lanes, tables = len(ids), offsets.tables
    rows, grid = ids.new_empty(lanes, dtype=torch.int32), grid_over(lanes, tables, _LOCATE_BLOCK)
    _locate[grid](offsets.bounds, lanes, tables, offsets.ends, ids, rows, *static, _LOCATE_BLOCK)
    return rows


@_kernel
def _locate(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, ends: tl.tensor, ids: tl.tensor, rows: tl.tensor,
    first_rows: tl.tensor, id_counts: tl.tensor, RANKS: tl.constexpr, strayed: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, table, _, end = own_lanes(bounds, lanes, tables, BLOCK)
    real = at < tl.load(ends + table)
    key = tl.load(ids + at, real, other=-1)
    known = (key >= 0) & (key < tl.load(id_counts + table))
    tl.store(rows + at, tl.where(known, tl.load(first_rows + table) + key // RANKS, -1), at < end)
    tl.store(strayed + table, 1, any_of(real & ~known))


def find(state: MapState, keys: Tensor, wanted: Tensor, offsets: TableOffsets) -> Tensor:
    lanes, tables = len(keys), offsets.tables
    rows, index = keys.new_empty(lanes, dtype=torch.int32), (state.first_rows_on_device, state.keys, state.links)
    _find[grid_over(lanes, tables, _MAP_BLOCK)](offsets.bounds, lanes, tables, rows, keys, wanted, *index, _MAP_BLOCK)
    return rows


def assign(
    state: MapState, keys: Tensor, wanted: Tensor, offsets: TableOffsets, cutoffs: Cutoffs, rescore: Rescore
) -> Assignment:
    lanes, tables, step = len(keys), offsets.tables, cutoffs.step
    grid = grid_over(lanes, tables, _MAP_BLOCK)
    rows, status = keys.new_empty(lanes, dtype=torch.int32), keys.new_empty(lanes, dtype=torch.int8)
    evicted, previous = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.float64)
    tallies, counts = rows.new_empty((4, *grid)), rows.new_empty((tables, 4))

    batch, index = (offsets.bounds, lanes, tables, rows, status), (state.first_rows_on_device, state.keys, state.links)
    usage = state.first_rows_on_device, state.last_used, state.born, state.cursors, tallies, step
    counted_at = -1 if cutoffs.accumulated else step
    stamps = state.last_used, state.scores, previous, tallies, step, counted_at, cutoffs.expired_before
    _touch[grid](*batch, keys, wanted, *index, *stamps, _MAP_BLOCK)
    _choose[grid](*batch, state.scores, *usage, cutoffs.protected_from, cutoffs.expired_before, _MAP_BLOCK)
    _conclude[(tables,)](*batch, evicted, counts, state.overflow, *usage, cutoffs.protected_from, _MAP_BLOCK, 2048)
    _unlink[grid](*batch, evicted, *index, state.born, _MAP_BLOCK)
    _link[grid](*batch, keys, rescore(previous), *index, state.born, state.scores, step, _MAP_BLOCK)
    return Assignment(rows, status, evicted, counts)


@triton.jit
def _number(step: tl.tensor) -> tl.tensor:
    """One of the cutoffs, which is either an argument or in memory."""
    if step.dtype.is_ptr():
        return tl.load(step).to(tl.int32)
    else:  # noqa: RET505 Triton would compile what follows a return.
        return step


@triton.jit
def _rows_of(table: tl.tensor, first_rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The table's first row, and its capacity."""
    first_row = tl.load(first_rows + table)
    return first_row, tl.load(first_rows + table + 1) - first_row


@triton.jit
def _first_link(key: tl.tensor, table: tl.tensor, tables: tl.tensor, first_rows: tl.tensor) -> tl.tensor:
    first_row, capacity = _rows_of(table, first_rows)
    return tl.load(first_rows + tables) + 2 * first_row.to(tl.int64) + bucket_of(key, 2 * capacity.to(tl.int64))


@triton.jit
def _walk(key: tl.tensor, looking: tl.tensor, link: tl.tensor, held_keys: tl.tensor, links: tl.tensor) -> tl.tensor:
    row = tl.load(links + link, looking, other=-1)
    looking = row >= 0
    while any_of(looking):
        following = tl.load(links + row, looking, other=-1)
        looking = looking & (tl.load(held_keys + row, looking, other=0) != key)
        row = tl.where(looking, following, row)
        looking = looking & (row >= 0)
    return row


@triton.jit
def _tally(tallies: tl.tensor, KIND: tl.constexpr) -> tl.tensor:
    """This program's, under `grid_over`."""
    return tallies + KIND * tl.num_programs(0) + tl.program_id(0)


@_kernel
def _find(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, rows: tl.tensor, keys: tl.tensor, wanted: tl.tensor,
    first_rows: tl.tensor, held_keys: tl.tensor, links: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, table, _, end = own_lanes(bounds, lanes, tables, BLOCK)
    asked = tl.load(wanted + at, at < end, other=0) != 0
    key = tl.load(keys + at, asked, other=0)
    tl.store(rows + at, _walk(key, asked, _first_link(key, table, tables, first_rows), held_keys, links), at < end)


@_kernel
def _touch(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, rows: tl.tensor, status: tl.tensor, keys: tl.tensor,
    wanted: tl.tensor, first_rows: tl.tensor, held_keys: tl.tensor, links: tl.tensor, last_used: tl.tensor,
    scores: tl.tensor, previous: tl.tensor, tallies: tl.tensor, step: tl.tensor, counted_at: tl.tensor,
    expired_before: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Finds the keys, and stamps their rows, which protects them."""
    at, table, _, end = own_lanes(bounds, lanes, tables, BLOCK)
    asked, key = tl.load(wanted + at, at < end, other=0) != 0, tl.load(keys + at, at < end, other=0)
    row = _walk(key, asked, _first_link(key, table, tables, first_rows), held_keys, links)
    used, score = tl.load(last_used + row, row >= 0, other=0), tl.load(scores + row, row >= 0, other=float("-inf"))
    code = tl.where(used == _number(counted_at), REPEATED, tl.where(used < expired_before, RENEWED, FOUND))
    code = tl.where(row >= 0, code, tl.where(asked, MISSING, SKIPPED))
    tl.store(rows + at, row, at < end)
    tl.store(status + at, code.to(tl.int8), at < end)
    tl.store(previous + at, tl.where(code == RENEWED, float("-inf"), score), at < end)

    tl.store(_tally(tallies, _ASKED), count_of(asked))
    tl.store(_tally(tallies, _RENEWED), count_of(code == RENEWED))
    tl.store(_tally(tallies, _MISSED), count_of(code == MISSING))
    tl.store(_tally(tallies, _UNLUCKY), 0)
    tl.debug_barrier()  # The compiler may have let another thread read the stamp.
    tl.store(last_used + row, _number(step), row >= 0)


@triton.jit
def _take(
    rows: tl.tensor, status: tl.tensor, last_used: tl.tensor, born: tl.tensor, at: tl.tensor, row: tl.tensor,
    code: tl.tensor, taken: tl.tensor, step: tl.tensor,
) -> None:  # fmt: skip
    tl.store(rows + at, row, taken)
    tl.store(status + at, tl.cast(code, tl.int8), taken)
    tl.store(last_used + row, _number(step), taken)
    tl.store(born + row, _LEAVING, taken)


@_kernel
def _choose(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, rows: tl.tensor, status: tl.tensor, scores: tl.tensor,
    first_rows: tl.tensor, last_used: tl.tensor, born: tl.tensor, cursors: tl.tensor, tallies: tl.tensor,
    step: tl.tensor, protected_from: tl.tensor, expired_before: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Missing keys take the free rows in turn. Each of the rest takes the lowest score among samples of its own."""
    if tl.load(_tally(tallies, _MISSED)) > 0:
        at, table, start, end = own_lanes(bounds, lanes, tables, BLOCK)
        first_row, capacity = _rows_of(table, first_rows)
        size, hand = tl.load(cursors + 2 * table), tl.load(cursors + 2 * table + 1)
        missing = tl.load(status + at, at < end, other=0) == MISSING
        block = tl.program_id(0) - first_program(start, table, BLOCK)
        before, missed = sum_blocks(_tally(tallies, _MISSED) - block, tl.cdiv(end - start, BLOCK), block)
        turn = before + place_among(missing) - (capacity - size)  # Negative while there are free rows.
        evicting = missing & (turn >= 0)

        row = tl.where(evicting, -1, first_row + capacity + turn)
        if missed > capacity - size:
            stride = tl.maximum(missed - (capacity - size), tl.cdiv(size, _SAMPLES)).to(tl.int64)
            lowest, in_flight_from = tl.zeros([BLOCK], tl.float64), _number(protected_from)
            for sample in tl.static_range(_SAMPLES):
                offset = turn + sample * stride
                sampled = evicting & (offset < size)
                other = (first_row + tl.where(hand + offset < size, hand, hand - size) + offset).to(tl.int32)
                used = tl.load(last_used + other, sampled, other=0)
                score = tl.where(used < expired_before, float("-inf"), tl.load(scores + other, sampled, other=0))
                better = sampled & (used < in_flight_from) & ((score < lowest) | (row < 0))
                row, lowest = tl.where(better, other, row), tl.where(better, score, lowest)
        tl.store(_tally(tallies, _UNLUCKY), count_of(evicting & (row < 0)))
        tl.debug_barrier()
        _take(rows, status, last_used, born, at, row, tl.where(evicting, REPLACED, ADDED), missing & (row >= 0), step)


@_kernel
def _conclude(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, rows: tl.tensor, status: tl.tensor, spare: tl.tensor,
    counts: tl.tensor, overflow: tl.tensor, first_rows: tl.tensor, last_used: tl.tensor, born: tl.tensor,
    cursors: tl.tensor, tallies: tl.tensor, step: tl.tensor, protected_from: tl.tensor, TALLIED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a table. Keys whose samples were all in flight get any row that is not, and the cursors move on."""
    table = tl.program_id(0)
    start, end = lanes_of(table, bounds, lanes, tables)
    first_row, capacity = _rows_of(table, first_rows)
    size, hand = tl.load(cursors + 2 * table), tl.load(cursors + 2 * table + 1)
    own, blocks = tallies + first_program(start, table, TALLIED), tl.cdiv(end - start, TALLIED)
    programs = lanes // TALLIED + tables
    asked = sum_blocks(own + _ASKED * programs, blocks, 0)[1]
    renewed = sum_blocks(own + _RENEWED * programs, blocks, 0)[1]
    missed = sum_blocks(own + _MISSED * programs, blocks, 0)[1]
    unlucky = sum_blocks(own + _UNLUCKY * programs, blocks, 0)[1]

    spares, scanned = 0, 0
    while (spares < unlucky) & (scanned < size):
        offset = scanned + tl.arange(0, BLOCK)
        other = first_row + tl.where(offset < size - hand, hand, hand - size) + offset
        idle = (offset < size) & (tl.load(last_used + other, offset < size, other=0) < _number(protected_from))
        place = spares + place_among(idle)
        tl.store(spare + start + place, other, idle & (place < unlucky))
        spares, scanned = tl.minimum(spares + count_of(idle), unlucky), scanned + BLOCK
    tl.debug_barrier()
    served, scanned = 0, start
    while served < spares:
        at = scanned + tl.arange(0, BLOCK)
        missing = tl.load(status + at, at < end, other=0) == MISSING
        turn = served + place_among(missing)
        row = tl.load(spare + start + turn, missing & (turn < spares), other=-1).to(tl.int32)
        served, scanned = served + count_of(missing), scanned + BLOCK
        tl.debug_barrier()
        _take(rows, status, last_used, born, at, row, REPLACED, row >= 0, step)

    added, homeless = tl.minimum(missed, capacity - size), unlucky - spares
    tl.store(overflow + table, asked, homeless > 0)
    tl.store(cursors + 2 * table, size + added)
    tl.store(cursors + 2 * table + 1, ((hand.to(tl.int64) + missed - added) % tl.maximum(size, 1)).to(tl.int32))
    tl.store(counts + 4 * table, asked)
    tl.store(counts + 4 * table + 1, renewed + missed - homeless)
    tl.store(counts + 4 * table + 2, missed - added - homeless)
    tl.store(counts + 4 * table + 3, size + added)


@_kernel
def _unlink(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, rows: tl.tensor, status: tl.tensor, evicted: tl.tensor,
    first_rows: tl.tensor, held_keys: tl.tensor, links: tl.tensor, born: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each victim bridges all the victims in its chain. Those that share a chain write the same values."""
    at, table, _, end = own_lanes(bounds, lanes, tables, BLOCK)
    walking = tl.load(status + at, at < end, other=0) == REPLACED
    key = tl.load(held_keys + tl.load(rows + at, walking, other=0), walking, other=-1)
    tl.store(evicted + at, key, at < end)
    link = _first_link(key, table, tables, first_rows)
    row = tl.load(links + link, walking, other=-1)
    bridging, unfinished = tl.zeros([BLOCK], tl.int1), any_of(walking)
    while unfinished:
        leaving = tl.load(born + row, row >= 0, other=0) == _LEAVING
        tl.store(links + link, row, bridging & ~leaving)
        link, bridging, unfinished = tl.where(leaving, link, row), leaving, any_of(row >= 0)
        row = tl.load(links + row, row >= 0, other=-1)


@_kernel
def _link(
    bounds: tl.tensor, lanes: tl.tensor, tables: tl.tensor, rows: tl.tensor, status: tl.tensor, keys: tl.tensor,
    new_scores: tl.tensor, first_rows: tl.tensor, held_keys: tl.tensor, links: tl.tensor, born: tl.tensor,
    scores: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, table, _, end = own_lanes(bounds, lanes, tables, BLOCK)
    row, code = tl.load(rows + at, at < end, other=-1), tl.load(status + at, at < end, other=0)
    scored, new = (row >= 0) & (code >= FOUND), code >= ADDED
    tl.store(scores + row, tl.load(new_scores + at, scored), scored)
    tl.store(born + row, _number(step), code >= RENEWED)
    key = tl.load(keys + at, new, other=0)
    tl.store(held_keys + row, key, new)
    link = _first_link(key, table, tables, first_rows)
    tl.store(links + row, tl.atomic_xchg(links + link, row, new, sem="relaxed"), new)

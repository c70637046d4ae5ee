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
    Segments,
    Status,
    TableOffsets,
)
from recbench.kernels.tables.triton_common import (
    any_of,
    bucket_of,
    count_of,
    grid_over,
    own_lanes,
    place_among,
    sum_blocks,
)

_PROBE_BLOCK, _SCAN_BLOCK, _MAP_BLOCK = 128, 1024, 256
_EMPTY = tl.constexpr(2**31 - 1)  # A free slot of the scratch table.
SKIPPED, REPEATED, FOUND, MISSING, RENEWED, ADDED, REPLACED = (tl.constexpr(status.value) for status in Status)
_SAMPLES = tl.constexpr(SAMPLES)
_LEAVING = tl.constexpr(-1)  # Stands in `born` from when a row is picked until its new key is linked.
# What each block counts, for the kernels after it.
_ASKED, _RENEWED, _MISSED, _UNLUCKY = (tl.constexpr(kind) for kind in range(4))


def deduplicate(ids: Tensor, offsets: TableOffsets) -> Distinct:
    """A scratch hash table names each id by its first place in the batch.

    Sorting those 32-bit names, not the 64-bit ids, then groups the places of each id.
    """
    first = ids.new_empty(len(ids), dtype=torch.int32)
    scratch = first.new_full((2 * len(ids),), _EMPTY.value)
    grid = grid_over(offsets, _PROBE_BLOCK)
    _claim[grid](ids, offsets.bounds, scratch, _PROBE_BLOCK)
    _resolve[grid](ids, offsets.bounds, scratch, first, _PROBE_BLOCK)
    names, order = first.sort(stable=True)

    grid = grid_over(offsets, _SCAN_BLOCK)
    counts = first.new_empty(grid[::-1])
    distinct, inverse, starts, ends = torch.empty_like(ids), first, torch.empty_like(first), torch.empty_like(first)
    _count_runs[grid](names, offsets.bounds, counts, _SCAN_BLOCK)
    _number_runs[grid](ids, names, order, offsets.bounds, counts, distinct, inverse, starts, ends, _SCAN_BLOCK)
    return Distinct(distinct, ends - starts, inverse, Segments(order, starts, ends))


@triton.jit
def _claim(ids: tl.tensor, bounds: tl.tensor, scratch: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Linear probing, in which the earlier place keeps a slot and the later one moves on, unless its id is the same."""
    place, start, end = own_lanes(bounds, BLOCK)
    slots, own = 2 * (end - start).to(tl.int64), scratch + 2 * start.to(tl.int64)
    moving = place < end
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


@triton.jit
def _resolve(ids: tl.tensor, bounds: tl.tensor, scratch: tl.tensor, first: tl.tensor, BLOCK: tl.constexpr) -> None:
    place, start, end = own_lanes(bounds, BLOCK)
    slots, own = 2 * (end - start).to(tl.int64), scratch + 2 * start.to(tl.int64)
    looking = place < end
    key = tl.load(ids + place, looking, other=0)
    slot = bucket_of(key, slots)
    holder = tl.zeros([BLOCK], tl.int32)
    while any_of(looking):
        holder = tl.where(looking, tl.load(own + slot, looking, other=0), holder)
        looking = looking & (tl.load(ids + holder, looking, other=0) != key)
        slot = tl.where(slot + 1 == slots, 0, slot + 1)
    tl.store(first + place, holder, place < end)


@triton.jit
def _differs(names: tl.tensor, at: tl.tensor, neighbour: tl.tensor, start: tl.tensor, end: tl.tensor) -> tl.tensor:
    name = tl.load(names + at, at < end, other=-1)
    return (at < end) & (name != tl.load(names + neighbour, (neighbour >= start) & (neighbour < end), other=-1))


@triton.jit
def _count_runs(names: tl.tensor, bounds: tl.tensor, counts: tl.tensor, BLOCK: tl.constexpr) -> None:
    at, start, end = own_lanes(bounds, BLOCK)
    own = counts + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0)
    tl.store(own, count_of(_differs(names, at, at - 1, start, end)))


@triton.jit
def _number_runs(
    ids: tl.tensor, names: tl.tensor, order: tl.tensor, bounds: tl.tensor, counts: tl.tensor, distinct: tl.tensor,
    inverse: tl.tensor, starts: tl.tensor, ends: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, start, end = own_lanes(bounds, BLOCK)
    before, total = sum_blocks(counts + tl.program_id(1) * tl.num_programs(0), tl.num_programs(0), tl.program_id(0))
    opens, closes = _differs(names, at, at - 1, start, end), _differs(names, at, at + 1, start, end)
    lane = start + before + place_among(opens)
    place = tl.load(order + at, at < end, other=0)
    tl.store(inverse + place, lane, at < end)
    tl.store(distinct + lane, tl.load(ids + place, opens), opens)
    tl.store(starts + lane, at, opens)
    tl.store(ends + lane, at + 1, closes)

    padding = (at >= start + total) & (at < end)
    tl.store(distinct + at, 0, padding)
    tl.store(starts + at, 0, padding)
    tl.store(ends + at, 0, padding)


def find(state: MapState, keys: Tensor, wanted: Tensor, offsets: TableOffsets) -> Tensor:
    rows = keys.new_empty(len(keys), dtype=torch.int32)
    _find[grid_over(offsets, _MAP_BLOCK)](
        keys, wanted, offsets.bounds, state.keys, state.links, rows, state.capacity, _MAP_BLOCK
    )
    return rows


def assign(
    state: MapState, keys: Tensor, wanted: Tensor, offsets: TableOffsets, cutoffs: Cutoffs, rescore: Rescore
) -> Assignment:
    blocks, tables = grid = grid_over(offsets, _MAP_BLOCK)
    rows, status = keys.new_empty(len(keys), dtype=torch.int32), keys.new_empty(len(keys), dtype=torch.int8)
    evicted, previous = torch.empty_like(keys), torch.empty_like(keys, dtype=torch.float64)
    tallies, counts = rows.new_empty((4, tables, blocks)), rows.new_empty((tables, 4))
    capacity, step = state.capacity, cutoffs.step

    batch, index = (offsets.bounds, rows, status), (state.keys, state.links)
    usage = state.last_used, state.born, state.cursors, tallies, capacity, step, cutoffs.protected_from
    counted_at = -1 if cutoffs.accumulated else step
    stamps = state.last_used, state.scores, previous, tallies, capacity, step, counted_at, cutoffs.expired_before
    _touch[grid](*batch, keys, wanted, *index, *stamps, _MAP_BLOCK)
    _choose[grid](*batch, state.scores, *usage, cutoffs.expired_before, _MAP_BLOCK)
    _conclude[1, tables](*batch, evicted, counts, state.overflow, blocks, *usage, 2048)
    _unlink[grid](*batch, evicted, *index, state.born, capacity, _MAP_BLOCK)
    _link[grid](*batch, keys, rescore(previous), *index, state.born, state.scores, capacity, step, _MAP_BLOCK)
    return Assignment(rows, status, evicted, counts)


@triton.jit
def _first_link(key: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    capacity = tl.cast(capacity, tl.int64)
    return capacity * (tl.num_programs(1) + 2 * tl.program_id(1)) + bucket_of(key, 2 * capacity)


@triton.jit
def _walk(key: tl.tensor, looking: tl.tensor, held_keys: tl.tensor, links: tl.tensor, capacity: tl.tensor) -> tl.tensor:
    row = tl.load(links + _first_link(key, capacity), looking, other=-1)
    looking = row >= 0
    while any_of(looking):
        following = tl.load(links + row, looking, other=-1)
        looking = looking & (tl.load(held_keys + row, looking, other=0) != key)
        row = tl.where(looking, following, row)
        looking = looking & (row >= 0)
    return row


@triton.jit
def _tally(tallies: tl.tensor, KIND: tl.constexpr, blocks: tl.tensor) -> tl.tensor:
    return tallies + (KIND * tl.num_programs(1) + tl.program_id(1)) * blocks


@triton.jit(do_not_specialize=["capacity"])
def _find(
    keys: tl.tensor, wanted: tl.tensor, bounds: tl.tensor, held_keys: tl.tensor, links: tl.tensor, rows: tl.tensor,
    capacity: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, _, end = own_lanes(bounds, BLOCK)
    asked = tl.load(wanted + at, at < end, other=0) != 0
    tl.store(rows + at, _walk(tl.load(keys + at, asked, other=0), asked, held_keys, links, capacity), at < end)


@triton.jit(do_not_specialize=["capacity", "step", "counted_at", "expired_before"])
def _touch(
    bounds: tl.tensor, rows: tl.tensor, status: tl.tensor, keys: tl.tensor, wanted: tl.tensor, held_keys: tl.tensor,
    links: tl.tensor, last_used: tl.tensor, scores: tl.tensor, previous: tl.tensor, tallies: tl.tensor,
    capacity: tl.tensor, step: tl.tensor, counted_at: tl.tensor, expired_before: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Finds the keys, and stamps their rows, which protects them."""
    at, _, end = own_lanes(bounds, BLOCK)
    asked = tl.load(wanted + at, at < end, other=0) != 0
    row = _walk(tl.load(keys + at, asked, other=0), asked, held_keys, links, capacity)
    used = tl.load(last_used + row, row >= 0, other=0)
    code = tl.where(used == counted_at, REPEATED, tl.where(used < expired_before, RENEWED, FOUND))
    code = tl.where(row >= 0, code, tl.where(asked, MISSING, SKIPPED))
    tl.store(rows + at, row, at < end)
    tl.store(status + at, code.to(tl.int8), at < end)
    tl.store(previous + at, tl.load(scores + row, (row >= 0) & (code != RENEWED), other=float("-inf")), at < end)

    block, blocks = tl.program_id(0), tl.num_programs(0)
    tl.store(_tally(tallies, _ASKED, blocks) + block, count_of(asked))
    tl.store(_tally(tallies, _RENEWED, blocks) + block, count_of(code == RENEWED))
    tl.store(_tally(tallies, _MISSED, blocks) + block, count_of(code == MISSING))
    tl.store(_tally(tallies, _UNLUCKY, blocks) + block, 0)
    tl.debug_barrier()  # The compiler may have let another thread read the stamp.
    tl.store(last_used + row, step, row >= 0)


@triton.jit
def _take(
    rows: tl.tensor, status: tl.tensor, last_used: tl.tensor, born: tl.tensor, at: tl.tensor, row: tl.tensor,
    code: tl.tensor, taken: tl.tensor, step: tl.tensor,
) -> None:  # fmt: skip
    tl.store(rows + at, row, taken)
    tl.store(status + at, tl.cast(code, tl.int8), taken)
    tl.store(last_used + row, step, taken)
    tl.store(born + row, _LEAVING, taken)


@triton.jit(do_not_specialize=["capacity", "step", "protected_from", "expired_before"])
def _choose(
    bounds: tl.tensor, rows: tl.tensor, status: tl.tensor, scores: tl.tensor, last_used: tl.tensor, born: tl.tensor,
    cursors: tl.tensor, tallies: tl.tensor, capacity: tl.tensor, step: tl.tensor, protected_from: tl.tensor,
    expired_before: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Missing keys take the free rows in turn. Each of the rest takes the lowest score among samples of its own."""
    table, block, blocks = tl.program_id(1), tl.program_id(0), tl.num_programs(0)
    if tl.load(_tally(tallies, _MISSED, blocks) + block) > 0:
        at, _, end = own_lanes(bounds, BLOCK)
        size, hand = tl.load(cursors + 2 * table), tl.load(cursors + 2 * table + 1)
        missing = tl.load(status + at, at < end, other=0) == MISSING
        before, missed = sum_blocks(_tally(tallies, _MISSED, blocks), blocks, block)
        turn = before + place_among(missing) - (capacity - size)  # Negative while there are free rows.
        evicting = missing & (turn >= 0)

        row = tl.where(evicting, -1, table * capacity + capacity + turn)
        if missed > capacity - size:
            stride = tl.maximum(missed - (capacity - size), tl.cdiv(size, _SAMPLES)).to(tl.int64)
            lowest = tl.zeros([BLOCK], tl.float64)
            for sample in tl.static_range(_SAMPLES):
                offset = turn + sample * stride
                sampled = evicting & (offset < size)
                other = (table * capacity + tl.where(hand + offset < size, hand, hand - size) + offset).to(tl.int32)
                used = tl.load(last_used + other, sampled, other=0)
                score = tl.where(used < expired_before, float("-inf"), tl.load(scores + other, sampled, other=0))
                better = sampled & (used < protected_from) & ((score < lowest) | (row < 0))
                row, lowest = tl.where(better, other, row), tl.where(better, score, lowest)
        tl.store(_tally(tallies, _UNLUCKY, blocks) + block, count_of(evicting & (row < 0)))
        tl.debug_barrier()
        _take(rows, status, last_used, born, at, row, tl.where(evicting, REPLACED, ADDED), missing & (row >= 0), step)


@triton.jit(do_not_specialize=["blocks", "capacity", "step", "protected_from"])
def _conclude(
    bounds: tl.tensor, rows: tl.tensor, status: tl.tensor, spare: tl.tensor, counts: tl.tensor, overflow: tl.tensor,
    blocks: tl.tensor, last_used: tl.tensor, born: tl.tensor, cursors: tl.tensor, tallies: tl.tensor,
    capacity: tl.tensor, step: tl.tensor, protected_from: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program a table. Keys whose samples were all in flight get any row that is not, and the cursors move on."""
    table = tl.program_id(1)
    _, start, end = own_lanes(bounds, BLOCK)
    size, hand = tl.load(cursors + 2 * table), tl.load(cursors + 2 * table + 1)
    asked = sum_blocks(_tally(tallies, _ASKED, blocks), blocks, 0)[1]
    renewed = sum_blocks(_tally(tallies, _RENEWED, blocks), blocks, 0)[1]
    missed = sum_blocks(_tally(tallies, _MISSED, blocks), blocks, 0)[1]
    unlucky = sum_blocks(_tally(tallies, _UNLUCKY, blocks), blocks, 0)[1]

    spares, scanned = 0, 0
    while (spares < unlucky) & (scanned < size):
        offset = scanned + tl.arange(0, BLOCK)
        other = table * capacity + tl.where(offset < size - hand, hand, hand - size) + offset
        idle = (offset < size) & (tl.load(last_used + other, offset < size, other=0) < protected_from)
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


@triton.jit(do_not_specialize=["capacity"])
def _unlink(
    bounds: tl.tensor, rows: tl.tensor, status: tl.tensor, evicted: tl.tensor, held_keys: tl.tensor, links: tl.tensor,
    born: tl.tensor, capacity: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Each victim bridges all the victims in its chain. Those that share a chain write the same values."""
    at, _, end = own_lanes(bounds, BLOCK)
    walking = tl.load(status + at, at < end, other=0) == REPLACED
    key = tl.load(held_keys + tl.load(rows + at, walking, other=0), walking, other=-1)
    tl.store(evicted + at, key, at < end)
    link = _first_link(key, capacity)
    row = tl.load(links + link, walking, other=-1)
    bridging, unfinished = tl.zeros([BLOCK], tl.int1), any_of(walking)
    while unfinished:
        leaving = tl.load(born + row, row >= 0, other=0) == _LEAVING
        tl.store(links + link, row, bridging & ~leaving)
        link, bridging, unfinished = tl.where(leaving, link, row), leaving, any_of(row >= 0)
        row = tl.load(links + row, row >= 0, other=-1)


@triton.jit(do_not_specialize=["capacity", "step"])
def _link(
    bounds: tl.tensor, rows: tl.tensor, status: tl.tensor, keys: tl.tensor, new_scores: tl.tensor, held_keys: tl.tensor,
    links: tl.tensor, born: tl.tensor, scores: tl.tensor, capacity: tl.tensor, step: tl.tensor, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at, _, end = own_lanes(bounds, BLOCK)
    row, code = tl.load(rows + at, at < end, other=-1), tl.load(status + at, at < end, other=0)
    scored, new = (row >= 0) & (code >= FOUND), code >= ADDED
    tl.store(scores + row, tl.load(new_scores + at, scored), scored)
    tl.store(born + row, step, code >= RENEWED)
    key = tl.load(keys + at, new, other=0)
    tl.store(held_keys + row, key, new)
    tl.store(links + row, tl.atomic_xchg(links + _first_link(key, capacity), row, new, sem="relaxed"), new)

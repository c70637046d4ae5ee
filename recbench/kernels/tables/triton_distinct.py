"""Deduplication in Triton.

A scratch hash table names each id by its first place in the batch. Sorting those 32-bit names, not the 64-bit ids,
then groups the places of each id, in an order that does not depend on which thread came first.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from recbench.kernels.tables.ids import Distinct, Lanes, Segments
from recbench.kernels.tables.triton_common import (
    any_of,
    bucket_of,
    count_of,
    grid_over,
    own_lanes,
    place_among,
    sum_blocks,
)

_EMPTY = tl.constexpr(2**31 - 1)
_PROBE_BLOCK, _SCAN_BLOCK = 128, 1024


def deduplicate(ids: Tensor, lanes: Lanes) -> Distinct:
    first = ids.new_empty(len(ids), dtype=torch.int32)
    scratch = first.new_full((2 * len(ids),), _EMPTY.value)
    grid = grid_over(lanes, _PROBE_BLOCK)
    _claim[grid](ids, lanes.bounds, scratch, _PROBE_BLOCK)
    _resolve[grid](ids, lanes.bounds, scratch, first, _PROBE_BLOCK)
    names, order = first.sort(stable=True)

    grid = grid_over(lanes, _SCAN_BLOCK)
    counts = first.new_empty(grid[::-1])
    distinct, inverse, starts, ends = torch.empty_like(ids), first, torch.empty_like(first), torch.empty_like(first)
    _count_runs[grid](names, lanes.bounds, counts, _SCAN_BLOCK)
    _number_runs[grid](ids, names, order, lanes.bounds, counts, distinct, inverse, starts, ends, _SCAN_BLOCK)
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

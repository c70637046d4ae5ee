"""Where a table's rows are kept, and how they get to where a batch computes."""

import mmap
import weakref
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbench.counts import Count, counted
from recbench.embeddings.directory import Counts
from recbench.embeddings.id_map import IdMap, Step
from recbench.errors import UsageError
from recbench.kernels.tables import TableKernels
from recbench.kernels.tables.arguments import (
    Distinct,
    FirstValues,
    Layout,
    Rows,
    Staged,
    Status,
    TableOffsets,
)

_PORTABLE_AND_MAPPED = 3
"""The flags for cudaHostRegister."""


@dataclass
class Lookup:
    """A training batch whose distinct ids have their rows."""

    step: Step
    in_flight: int
    """1, or 2 if the batch before may still be computing."""
    accumulated: bool
    """Whether it follows other batches of the same step."""
    offsets: TableOffsets
    distinct: Distinct
    rows: Tensor
    status: Tensor
    counts: list[Counts]
    source: Rows = field(init=False)
    slots: Tensor = field(init=False)
    """The batch reads `source` at these."""
    late: Tensor | None = None
    """Rows that cannot be brought in until the batch before has updated them."""

    def for_each_id(self, lanes: Tensor) -> Tensor:
        return lanes.index_select(0, self.distinct.inverse)


class Trained(NamedTuple):
    """Where a batch is updated."""

    target: Rows
    rows: Tensor
    """For each id."""
    staged: Staged | None = None


class OnDevice:
    def __init__(self, home: Rows, first: FirstValues, kernels: TableKernels) -> None:
        self.home = home
        self._first, self._kernels = first, kernels

    def bring(self, lookup: Lookup) -> None:
        """Sets the lookup's `source` and `slots`. Under prefetch, this runs while the batch before computes."""
        lookup.source, lookup.slots = self.home, lookup.rows
        self._initialize_new(lookup, self.home, lookup.rows)

    def catch_up(self, lookup: Lookup) -> None:
        """Runs once the batch before is done."""

    def peek(self, rows: Tensor, offsets: TableOffsets) -> tuple[Rows, Tensor]:
        """A source and its slots, for evaluation. Changes nothing."""
        return self.home, rows

    def trained_at(self, lookup: Lookup, read_at: Tensor) -> Trained:
        """For a batch whose ids read these slots. Its rows stay there until its step is over."""
        return Trained(lookup.source, read_at)

    def places_of(self, rows: Tensor, offsets: TableOffsets) -> list[tuple[Rows, Tensor]]:
        """Wherever the rows are now, for a batch whose slots may be out of date."""
        return [(self.home, rows)]

    def flush(self) -> None:
        """Makes `home` current."""

    def release(self, step: int) -> None:
        """The batch `step` was brought in, but will not be trained."""

    def check(self) -> None:
        pass

    def initialize(self, target: Rows, rows: Tensor, status: Tensor, ids: Tensor, offsets: TableOffsets) -> None:
        self._kernels.initialize(target, rows, status, ids, offsets, self._first)

    def _initialize_new(self, lookup: Lookup, target: Rows, rows: Tensor) -> None:
        self.initialize(target, rows, lookup.status, lookup.distinct.ids, lookup.offsets)


class OnHost(OnDevice):
    """Each distinct row's weights cross the bus once, however often the batch reads them. It is updated in place."""

    _last_used: Tensor | None = None

    def bring(self, lookup: Lookup) -> None:
        early = rows = lookup.rows
        self._initialize_new(lookup, self.home, rows)
        if lookup.in_flight > 1:
            if self._last_used is None:
                self._last_used = rows.new_full((len(self.home.records) + 1,), -1)  # The last is for the row -1.
            changing = self._last_used[rows] == lookup.step - 1
            self._last_used[rows] = torch.full_like(rows, lookup.step)
            early, lookup.late = torch.where(changing, -1, rows), torch.where(changing, rows, -1)
        lookup.source, lookup.slots = self._stage(rows)
        self._transfer(lookup.source, lookup.slots, load=early)
        records_moved = 2 * (rows >= 0).sum() + (lookup.status >= Status.RENEWED).sum()
        lookup.counts.append(Counts(("bytes_moved",), records_moved[None] * self.home.layout.row_bytes))

    def catch_up(self, lookup: Lookup) -> None:
        if lookup.late is not None:
            self._transfer(lookup.source, lookup.slots, load=lookup.late)

    def peek(self, rows: Tensor, offsets: TableOffsets) -> tuple[Rows, Tensor]:
        staged, slots = self._stage(rows)
        self._kernels.exchange(staged, slots, self.home, load=rows)
        return staged, slots

    def trained_at(self, lookup: Lookup, read_at: Tensor) -> Trained:
        return Trained(self.home, lookup.for_each_id(lookup.rows), Staged(lookup.source, read_at))

    def _transfer(self, near: Rows, slots: Tensor, load: Tensor, save: Tensor | None = None) -> None:
        def count() -> Count:
            size = near.layout.row_bytes * sum(int((rows >= 0).sum()) for rows in (load, save) if rows is not None)
            return Count(size, bus_bytes=size) if slots.is_cuda else Count(2 * size)

        with counted("row transfers", count, len(slots)):
            self._kernels.exchange(near, slots, self.home, save=save, load=load)

    def _stage(self, rows: Tensor) -> tuple[Rows, Tensor]:
        lanes = torch.arange(len(rows), dtype=torch.int32, device=rows.device)
        return Rows.empty(self.home.layout.without_state(), len(rows), rows.device), torch.where(rows < 0, -1, lanes)


class Cached(OnHost):
    """A write-back cache. A row in it is trained there, and cannot leave while a batch in flight needs it.

    So a batch that was prefetched holds slots, not values, and sees every update made since.
    """

    def __init__(self, home: Rows, first: FirstValues, kernels: TableKernels, index: IdMap) -> None:
        super().__init__(home, first, kernels)
        self.index = index
        self.cache = Rows.empty(home.layout, len(index.state.keys), index.state.keys.device)

    def bring(self, lookup: Lookup) -> None:
        rows, live = lookup.rows, lookup.rows >= 0
        slots, status, evicted, _ = self.index.assign(
            rows.long(), live.int(), lookup.offsets, lookup.step, lookup.in_flight, lookup.accumulated
        )
        kept = live & (lookup.status < Status.RENEWED)
        loading = kept & (status >= Status.RENEWED)
        self._transfer(self.cache, slots, save=evicted, load=torch.where(loading, rows, -1))
        self._initialize_new(lookup, self.cache, slots)
        lookup.source, lookup.slots = self.cache, slots

        hit = kept ^ loading
        totals = torch.stack([hit, live ^ hit, loading, evicted >= 0]).sum(dim=1)
        totals[2:].mul_(self.home.layout.row_bytes)
        lookup.counts.append(Counts(("cache_hits", "cache_misses", "bytes_moved", "bytes_moved"), totals))

    def peek(self, rows: Tensor, offsets: TableOffsets) -> tuple[Rows, Tensor]:
        cached = self._slots_of(rows, offsets)
        staged, slots = self._stage(rows)
        self._kernels.exchange(staged, slots, self.cache, load=cached)
        self._kernels.exchange(staged, slots, self.home, load=torch.where(cached < 0, rows, -1))
        return staged, slots

    def trained_at(self, lookup: Lookup, read_at: Tensor) -> Trained:
        return Trained(self.cache, read_at)

    def places_of(self, rows: Tensor, offsets: TableOffsets) -> list[tuple[Rows, Tensor]]:
        cached = self._slots_of(rows, offsets)
        return [(self.cache, cached), (self.home, torch.where(cached < 0, rows, -1))]

    def flush(self) -> None:
        for slots, rows in self._contents():
            self._kernels.exchange(self.cache, slots, self.home, save=rows)

    def reload(self) -> None:
        """Fills the cache with the rows that its index names."""
        for slots, rows in self._contents():
            self._kernels.exchange(self.cache, slots, self.home, load=rows)

    def release(self, step: int) -> None:
        self.index.release(step)

    def check(self) -> None:
        self.index.check()

    def _slots_of(self, rows: Tensor, offsets: TableOffsets) -> Tensor:
        return self.index.find(rows.long(), (rows >= 0).int(), offsets, step=0)

    def _contents(self) -> list[tuple[Tensor, Tensor]]:
        keys, used = self.index.state.keys, map(self.index.rows_in_use, range(len(self.index.tables)))
        return [
            (torch.arange(part.start, part.stop, dtype=torch.int32, device=keys.device), keys[part]) for part in used
        ]


def host_rows(layout: Layout, count: int, device: torch.device) -> Rows:
    """Rows in host memory that a GPU's kernels can address.

    They are page-locked to their exact size: torch's pinned allocator would round gigabytes up to a power of two.
    """
    if device.type != "cuda":
        return Rows.empty(layout, count, device)
    memory = mmap.mmap(-1, count * layout.row_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):  # Fewer translations for the GPU; no copy for loaders.
        with suppress(OSError):
            memory.madvise(advice)
    array = np.frombuffer(memory, np.float32)
    records = torch.from_numpy(array).view(count, layout.words).zero_()  # Faults the pages in on all cores.
    with torch.cuda.device(device):
        if error := int(torch.cuda.cudart().cudaHostRegister(records.data_ptr(), len(memory), _PORTABLE_AND_MAPPED)):
            raise UsageError(
                f"CUDA could not lock {len(memory) / 2**30:,.1f} GiB of host memory (error {error}). "
                "Lower the tables' rows or dim, or raise the limit of `ulimit -l`."
            )
    weakref.finalize(array, _release, memory, records.data_ptr(), device).atexit = False
    return Rows(layout, records)


def _release(memory: mmap.mmap, address: int, device: torch.device) -> None:
    """Holds `memory` until no kernel can be using it."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)

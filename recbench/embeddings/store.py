"""The row store: one rank's rows of some dynamic or offloaded tables, and their forward and backward passes."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recbench.counts import LOOKUP, UPDATE, Count, counted
from recbench.embeddings.accumulation import HeldGradients
from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.directory import Capacity, Counts, DynamicDirectory, StaticDirectory
from recbench.embeddings.eviction import Recency
from recbench.embeddings.id_map import IdMap
from recbench.embeddings.placements import Cached, Lookup, OnDevice, OnHost, host_rows
from recbench.embeddings.routing import RowOwnership, table_offsets
from recbench.errors import UsageError
from recbench.kernels.tables import TableKernels, kernels_for
from recbench.kernels.tables.arguments import Bags, FirstValues, Gradient, Layout, Rows, Status, TableOffsets
from recbench.kernels.tables.hashing import table_salt
from recbench.records import report, report_each

_ROWS_FILLED_AT_ONCE = 2**22
_MAPPING = "mapping ids to rows"


class Request(NamedTuple):
    """A batch's ids for the tables of one store, in their order."""

    ids: Tensor
    offsets: TableOffsets
    bags: Bags | None
    counts: Tensor | None = None
    """How often each id occurred, for sequences that their ranks have deduplicated."""

    @classmethod
    def of(cls, features: KeyedJaggedTensor, pooled: bool, features_per_table: int = 1) -> Self:
        ids, offsets = features.values().long().contiguous(), table_offsets(features, features_per_table)
        weights = features.weights_or_none()
        if not pooled:
            return cls(ids, offsets, None, None if weights is None else weights.int())
        weights = None if weights is None else weights.float().contiguous()
        return cls(ids, offsets, Bags(features.offsets().int(), len(features.keys()), weights))


class RowStore:
    """The tables share their settings, so that each kernel is launched once for all of them."""

    def __init__(
        self,
        specs: list[TableSpec],
        optimizer: TableOptimizer,
        seed: int,
        device: torch.device,
        ownership: RowOwnership = RowOwnership(),
        kernels: TableKernels | None = None,
        capacity: Capacity | None = None,
    ) -> None:
        """Without a `capacity`, a rank has room for an equal share of each dynamic table."""
        self.specs, self.optimizer, self.ownership, self.device = specs, optimizer, ownership, device
        self.kernels = kernels or kernels_for(device)
        self.spec = spec = specs[0]
        self.table_names = [spec.name for spec in specs]
        self.layout = Layout(spec.dim, spec.table.torch_dtype, optimizer.name)
        self.step = 0
        """The steps whose batches have all been looked up. Without accumulation, each training batch is a step."""
        self.batches_counted = 0
        """How many batches of the next step have been given rows. A run that resumes within it sends them again."""
        self.ahead: Lookup | None = None
        """The batch that was prefetched."""
        self.restored_counts: list[Counts] | None = None
        """What prefetching the next batch counted, before the checkpoint. Doing it again will only find its rows."""
        self._batches_prepared = 0
        self._held: HeldGradients | None = None
        self._ends_step = True
        self._side = SideStream(device)
        self._undisturbed: int | None = None
        """The step of the last lookup, until a backward pass changes some rows."""
        self._flagged: torch.Event | None = None
        salts = torch.tensor([table_salt(seed, spec.name) for spec in specs], device=device)
        self._first = FirstValues(salts, spec.table.init_range, spec.columns.start, spec.init_center)
        self._prefix = "table/" + re.sub(r"\W", lambda odd: f"-{ord(odd[0]):x}", spec.entry, flags=re.ASCII) + "/"
        self._trainable = torch.zeros((), device=device, requires_grad=True)
        capacity = capacity or Capacity(ownership.of(spec.rows), ownership.of(spec.waiting_rows))
        self.directory: DynamicDirectory | StaticDirectory = (
            DynamicDirectory(specs, capacity, device, self.kernels)
            if spec.table.dynamic
            else StaticDirectory(specs, ownership, device)
        )
        self.place()
        self._fill()
        self.synchronize()

    def prefetch(self, request: Request) -> None:
        """Gives the next batch its rows, and brings them in, while the batch that was last looked up computes."""
        self.ahead = self._prepare(request, in_flight=2)

    def accumulate(self, last: bool) -> None:
        """Before each batch whose update is to wait for `apply_accumulated`. The `last` one ends its step."""
        self._held, self._ends_step = self._held or HeldGradients(self.kernels), last

    def apply_accumulated(self, scale: Tensor) -> None:
        """One update, with the sum of the step's gradients times `scale`."""
        assert self._held is not None
        assert self._ends_step
        held, self._held = self._held, None
        with counted(UPDATE, tables=self):
            held.apply(scale, self.optimizer.rule(self.step))

    def train(self, request: Request) -> Tensor:
        """[ids or bags, dim]. Its backward pass updates the rows."""
        lookup, self.ahead = self.ahead or self._prepare(request, in_flight=1), None
        self._side.join(_made_for(lookup))
        with counted(_MAPPING, tables=self):
            self.placement.catch_up(lookup)
        # For the batch before, so an error is never more than a step late, and the device has that step to work on.
        if self._flagged:
            self._flagged.synchronize()
        self._check()
        self._flagged = lookup.flagged
        self._side.mark()
        if self._ends_step:
            self.step = self._undisturbed = lookup.step
            self.batches_counted = self._batches_prepared = 0
        self._report(lookup.counts, len(request.ids) if request.counts is None else request.counts.sum())
        return _Trained.apply(self._trainable, self, lookup, request.bags)

    def evaluate(self, request: Request) -> Tensor:
        """The same, but it inserts, evicts and counts nothing. An id without a row reads as zeros."""
        self._side.join()
        distinct = self.kernels.deduplicate(request.ids, request.offsets)
        rows = self.directory.find(distinct, request.offsets, self.step + 1)
        values, _ = self.read(*self.placement.peek(rows, request.offsets), distinct.inverse, request.bags)
        self._side.mark()
        return values

    def synchronize(self) -> None:
        """Waits for the device, and raises any error that it has flagged."""
        self._side.drain()
        self._check()

    def end_epoch(self) -> None:
        """If it was cut short, the batches that were prefetched or accumulated will never be trained."""
        self.synchronize()
        if self.batches_counted or self.restored_counts:
            self.resume_at(self.step)
            self.directory.release(self.step + 1)
            self.placement.release(self.step + 1)
            self.synchronize()

    def resume_at(self, step: int, batches_counted: int = 0) -> None:
        """Forgets the batches that are in flight."""
        self.step, self.batches_counted, self._batches_prepared = step, batches_counted, 0
        self.ahead = self.restored_counts = self._held = None
        self._ends_step = True

    def read(self, source: Rows, slots: Tensor, inverse: Tensor, bags: Bags | None) -> tuple[Tensor, Tensor | None]:
        if bags:
            return self.kernels.pool(source, slots, inverse, bags)
        return self.kernels.gather(source, slots, inverse), None

    def update(self, lookup: Lookup, gradient: Gradient) -> None:
        count = None if self._held else partial(self.count, lookup, len(gradient.values), updating=True)
        with counted(UPDATE, count, len(lookup.rows), self):
            self._update(lookup, gradient)

    def table_memory(self) -> Iterator[tuple[Tensor, float]]:
        """Each tensor of any size, with the share of it that is optimizer state."""
        rows, maps = [self.placement.home], list[IdMap]()
        if isinstance(self.placement, Cached):
            rows, maps = [*rows, self.placement.cache], [self.placement.index]
        if isinstance(directory := self.directory, DynamicDirectory):
            maps += [directory.id_map, *([directory.admission.id_map] if directory.admission else [])]
        yield from ((each.records, self.layout.state_words / self.layout.words) for each in rows)
        yield from ((column, 0) for each in maps for column in each.state if isinstance(column, Tensor))

    def count(self, lookup: Lookup, results: int, updating: bool) -> Count:
        """Of a lookup or its update. It waits for the device. A row that many ids share is counted once."""
        layout, ids, rows = self.layout, len(lookup.rows), int((lookup.rows >= 0).sum())
        streamed = 4 * (ids + results * layout.dim)
        if not updating:
            return Count(streamed + rows * 4 * layout.weight_words)
        records = rows * 4 * (layout.weight_words + layout.state_words)
        on_host = self.spec.table.placement == "host" and self.device.type == "cuda"
        return Count(streamed, bus_bytes=records) if on_host else Count(streamed + 2 * records)

    def place(self) -> None:
        """Allocates the rows that the directory has room for, in place of any others."""
        vars(self).pop("placement", None)
        table, count = self.spec.table, len(self.specs) * self.directory.capacity
        home = (Rows.empty if table.placement == "device" else host_rows)(self.layout, count, self.device)
        common = home, self._first, self.kernels
        self.placement: OnDevice
        if table.placement == "cached":
            setting = self.spec.setting_of("cache_rows" if table.cache_rows else "cache_share")
            names, slots = [spec.name for spec in self.specs], self.ownership.of(self.spec.cache_rows)
            index = IdMap(names, slots, Recency(), self.device, self.kernels, setting, self.spec.batch_setting)
            self.placement = Cached(*common, index)
        else:
            self.placement = (OnHost if table.placement == "host" else OnDevice)(*common)

    def _prepare(self, request: Request, in_flight: int) -> Lookup:
        ids, offsets, counts, step = request.ids, request.offsets, request.counts, self.step + 1
        inputs = [ids, offsets.bounds] if counts is None else [ids, offsets.bounds, counts]
        self._batches_prepared += 1
        accumulated = self._batches_prepared > max(self.batches_counted, 1)
        self.batches_counted = max(self.batches_counted, self._batches_prepared)
        aside = in_flight > 1 or self.spec.table.placement != "device"
        with self._side.running(inputs) if aside else nullcontext(), counted(_MAPPING, tables=self):
            distinct = self.kernels.deduplicate(ids, offsets)
            if counts is not None:
                distinct.sightings.zero_().index_add_(0, distinct.inverse, counts)
            admitted = self.directory.admit(distinct, offsets, step, in_flight, accumulated)
            lookup = Lookup(step, in_flight, accumulated, offsets, distinct, *admitted)
            self.placement.bring(lookup)
            lookup.flagged = self._side.queued()
        if self.restored_counts is not None and self._batches_prepared == self.batches_counted:
            lookup.counts, self.restored_counts = self.restored_counts, None
        return lookup

    def _update(self, lookup: Lookup, gradient: Gradient) -> None:
        rule = self.optimizer.rule(lookup.step)
        if self._held:
            self._held.add(*self.placement.trained_at(lookup), gradient)
        elif lookup.step == self._undisturbed:
            self.placement.update(lookup, gradient, rule)
        else:  # The model has looked up twice before a backward pass, so rows may have changed, moved or been evicted.
            self._side.join([lookup.distinct.ids, lookup.distinct.sightings])
            rows = self.directory.find(lookup.distinct, lookup.offsets, self.step + 1)
            self.placement.update_rows(torch.where(rows == lookup.rows, rows, -1), lookup.offsets, gradient, rule)
        self._undisturbed = None

    def _check(self) -> None:
        self.directory.check()
        self.placement.check()

    def _report(self, counts: list[Counts], ids: int | Tensor) -> None:
        report(**{self._prefix + "bytes_looked_up": ids * self.spec.dim * self.spec.table.torch_dtype.itemsize})
        for names, values in counts:
            report_each([self._prefix + name for name in names], values)
        if self.spec.table.dynamic and self.ownership.rank in self.ownership.owners:
            report(**{self._prefix + "capacity": len(self.specs) * self.directory.capacity})

    def _fill(self) -> None:
        """Gives a static table all its rows, and a dynamic one those of `prefill`."""
        capacity = self.directory.capacity
        if isinstance(self.directory, DynamicDirectory):
            known = torch.arange(self.spec.table.prefill, device=self.device)
            known = known[self.ownership.owner_of(known, dynamic=True) == self.ownership.rank][:capacity]
            self.directory.prefill(known)
        count = len(known) if self.spec.table.dynamic else capacity
        for start in range(0, count, _ROWS_FILLED_AT_ONCE):
            rows = torch.arange(start, min(start + _ROWS_FILLED_AT_ONCE, count), device=self.device)
            ids = known[rows] if self.spec.table.dynamic else self.ownership.static_ids(rows)
            status = torch.full_like(rows, Status.ADDED, dtype=torch.int8)
            for table in range(len(self.specs)):
                sizes = [len(rows) * (other == table) for other in range(len(self.specs))]
                bounds = torch.tensor([0, *sizes], device=self.device).cumsum(0, dtype=torch.int32)
                offsets = TableOffsets(sizes, bounds)
                self.placement.initialize(self.placement.home, (rows + table * capacity).int(), status, ids, offsets)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, store: RowStore, lookup: Lookup, bags: Bags | None) -> Tensor:
        results = len(bags.offsets) - 1 if bags else len(lookup.rows)
        with counted(LOOKUP, partial(store.count, lookup, results, updating=False), len(lookup.rows), store):
            values, bag_of = store.read(lookup.source, lookup.slots, lookup.distinct.inverse, bags)
        ctx.pending = store, lookup, bag_of, bags and bags.weights
        return values

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if ctx.pending is None:
            raise UsageError("A lookup's backward pass updates its rows, so it runs once. Sum the losses first.")
        (store, lookup, bag_of, weights), ctx.pending = ctx.pending, None
        store.update(lookup, Gradient(gradient.contiguous(), lookup.distinct, bag_of, weights))
        return None, None, None, None


def _made_for(lookup: Lookup) -> Iterator[Tensor]:
    """What the side stream may have allocated, and the compute stream will use."""
    yield from (lookup.distinct.inverse, *(lookup.distinct.segments or ()), lookup.rows, lookup.slots)
    yield from (lookup.source.records, *(counts.values for counts in lookup.counts))
    if lookup.late is not None:
        yield lookup.late


class SideStream:
    """Orders a store's work between the compute stream and one of its own. On a CPU, there is nothing to order."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._reached: torch.Event | None = None
        self._used = False

    def mark(self) -> None:
        """On the compute stream: all that is queued so far has to be done before the side stream's next work."""
        self._reached = self.queued()

    def queued(self) -> torch.Event | None:
        """Happens once all that is now queued on the current stream is done."""
        if not self._stream:
            return None
        event = torch.Event(self._device)
        event.record()
        return event

    @contextmanager
    def running(self, inputs: Iterable[Tensor]) -> Iterator[None]:
        """Runs the block after the last mark, and after the current stream, which made `inputs`."""
        if not self._stream:
            yield
            return
        self._stream.wait_stream(torch.cuda.current_stream(self._device))
        if self._reached:
            self._stream.wait_event(self._reached)
        for tensor in inputs:
            tensor.record_stream(self._stream)
        self._used = True
        with self._stream:
            yield

    def join(self, results: Iterable[Tensor] = ()) -> None:
        """Makes the current stream wait for the side stream, and a user of its `results`."""
        if self._stream and self._used:
            current = torch.cuda.current_stream(self._device)
            current.wait_stream(self._stream)
            for tensor in results:
                tensor.record_stream(current)

    def drain(self) -> None:
        if self._stream:
            torch.cuda.synchronize(self._device)

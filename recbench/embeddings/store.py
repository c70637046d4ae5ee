"""The row store: one rank's rows of some tables, and their forward and backward passes."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from torchrec import KeyedJaggedTensor

from recbench.counts import LOOKUP, MAPPING, UPDATE, Count, counted
from recbench.embeddings.accumulation import HeldGradients
from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.directory import Capacity, Counts, DynamicDirectory, StaticDirectory
from recbench.embeddings.eviction import Recency, is_built_in
from recbench.embeddings.id_map import IdMap, Step
from recbench.embeddings.placements import Cached, Lookup, OnDevice, OnHost, Trained, host_rows
from recbench.embeddings.routing import RowOwnership, table_offsets
from recbench.embeddings.side_stream import SideStream
from recbench.errors import UsageError
from recbench.kernels.tables import TableKernels, kernels_for
from recbench.kernels.tables.arguments import (
    Bags,
    FirstValues,
    Groups,
    Layout,
    Rows,
    Status,
    TableOffsets,
    UpdateRule,
)
from recbench.kernels.tables.hashing import table_salt
from recbench.records import report, report_each

_ROWS_FILLED_AT_ONCE = 2**22


class Request(NamedTuple):
    """A batch's ids for the tables of one store, in their order."""

    ids: Tensor
    offsets: TableOffsets
    bags: Bags | None
    sizes: Sequence[int] = ()
    """How many ids each table has, unless that is left to `begin_captured_step`."""
    counts: Tensor | None = None
    """How often each id occurred, for sequences that their ranks have deduplicated."""

    @classmethod
    def of(cls, features: KeyedJaggedTensor, pooled: bool, tables: int | None = None) -> Self:
        """With fewer `tables` than features, each has as many."""
        sizes, weights = features.length_per_key(), features.weights_or_none()
        each = len(sizes) // (tables or len(sizes))
        by_table = [sum(sizes[at : at + each]) for at in range(0, len(sizes), each)]
        ids, offsets = features.values().long().contiguous(), table_offsets(features.offsets(), len(by_table))
        if not pooled:
            return cls(ids, offsets, None, by_table, None if weights is None else weights.int())
        weights = None if weights is None else weights.float().contiguous()
        return cls(ids, offsets, Bags(features.offsets().int(), len(sizes), weights), by_table)


@dataclass
class Prepared:
    """A training batch, ready to be read and updated."""

    step: Step
    request: Request
    lookup: Lookup | None
    """None for static tables on the device, which need not know the distinct ids."""
    source: Rows
    slots: Tensor
    """Each id reads `source` at its own."""
    counts: list[Counts]
    trained: Trained = field(init=False)
    groups: Groups = field(init=False)
    optimizer: TableOptimizer | None = None
    """For a batch that was read ahead. As in FBGEMM, it keeps the learning rate of its lookup."""
    flagged: torch.Event | None = None
    """By then, the device has flagged what did not fit."""


class RowStore:
    """The tables differ at most in their sizes and first values, so each kernel is launched once for all of them."""

    def __init__(
        self,
        specs: list[TableSpec],
        optimizer: TableOptimizer,
        seed: int,
        device: torch.device,
        ownership: RowOwnership = RowOwnership(),
        kernels: TableKernels | None = None,
        capacity: Capacity | None = None,
        result_dtype: torch.dtype = torch.float32,
    ) -> None:
        """Without a `capacity`, a rank has room for an equal share of each dynamic table."""
        self.specs, self.optimizer, self.ownership, self.device = specs, optimizer, ownership, device
        self.kernels, self.result_dtype = kernels or kernels_for(device), result_dtype
        self.spec = spec = specs[0]
        self.table_names = [spec.name for spec in specs]
        self.layout = Layout(spec.dim, spec.table.torch_dtype, optimizer.name)
        self.step = 0
        """The steps whose batches have all been looked up. Without accumulation, each training batch is a step."""
        self.batches_counted = 0
        """How many batches of the next step have been given rows. A run that resumes within it sends them again."""
        self.ahead: Prepared | None = None
        """The batch that was prefetched."""
        self.reads_ahead = False
        """Whether `train` leaves `begin_step` to its caller."""
        self.restored_counts: list[Counts] | None = None
        """What prefetching the next batch counted, before the checkpoint. Doing it again will only find its rows."""
        self.portable = False
        """Whether it stands in for FBGEMM, and so is saved in its form."""
        self.lent: list[Callable[[], None]] = []
        """Each takes back a copy of some rows, which `portable.lend` has given to a checkpoint."""
        self._batches_prepared = 0
        self._held: HeldGradients | None = None
        self._ends_step = True
        self._side = SideStream(device)
        self._undisturbed: int | None = None
        """The step of the last lookup, until a backward pass changes some rows."""
        self._flagged: torch.Event | None = None
        salts = torch.tensor([table_salt(seed, spec.name) for spec in specs], device=device)
        init_ranges = torch.tensor([spec.table.init_range for spec in specs], dtype=torch.float32, device=device)
        self._first = FirstValues(salts, init_ranges, spec.columns.start, spec.init_center)
        self._prefixes = [spec.metric_prefix for spec in specs]
        self._size_metrics = [prefix + "bytes_looked_up" for prefix in self._prefixes]
        self._metrics: dict[tuple[tuple[str, ...], int], tuple[str, ...]] = {}
        self._trainable = torch.zeros((), device=device, requires_grad=True)
        self._on_device = _StepOnDevice(device)
        room = [capacity or Capacity(ownership.of(spec.rows), ownership.of(spec.waiting_rows)) for spec in specs]
        self.directory: DynamicDirectory | StaticDirectory = (
            DynamicDirectory(specs, room, device, self.kernels)
            if spec.table.dynamic
            else StaticDirectory(specs, ownership, device, self.kernels)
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
        """[ids, dim], or [samples, features × dim] for bags. Its backward pass updates the rows."""
        batch = self.ahead = self.ahead or self._prepare(request, in_flight=1 + self.reads_ahead)
        self._side.join(_made_for(batch))
        if batch.lookup:
            with counted(MAPPING, tables=self):
                self.placement.catch_up(batch.lookup)
        if self.reads_ahead:  # The batch before may yet change its rows, so it cannot update from a copy of them.
            batch.trained, batch.optimizer = batch.trained._replace(staged=None), self.optimizer
        else:
            self.begin_step()
        return _Trained.apply(self._trainable, self, batch)

    def begin_step(self) -> None:
        """Counts the batch that was looked up. Until then, to a checkpoint, it is one that was prefetched."""
        assert self.ahead is not None
        batch, self.ahead = self.ahead, None
        # For the batch before, so an error is never more than a step late, and the device has that step to work on.
        if self._flagged:
            self._flagged.synchronize()
        self._check()
        self._flagged = batch.flagged
        self._side.mark()
        if self._ends_step:
            self.step = self._undisturbed = batch.step
            self.batches_counted = self._batches_prepared = 0
        self._report_sizes(batch.request.sizes if batch.request.counts is None else ())
        for names, values in batch.counts:
            report_each(names, values)

    def why_not_captured(self) -> str | None:
        table, setting = self.spec.table, self.spec.setting
        if table.placement != "device":
            return f"{setting} is in host memory"
        if table.eviction and (table.eviction.ttl or not is_built_in(table.eviction)):
            return f"{setting}.eviction needs the step's number on the host"
        return None

    def begin_captured_step(self, sizes: Sequence[int]) -> None:
        """The host's part of `train`, for a batch with so many ids in each table."""
        self._check()
        self.resume_at(self.step + 1)
        with counted(MAPPING, tables=self):  # Only here does a profile of replayed steps learn of the tables.
            self._on_device.set(self.optimizer.rule(self.step), with_step=self.spec.table.dynamic)
        self._report_sizes(sizes)

    def train_captured(self, request: Request) -> Tensor:
        """The device's part. What only the update needs is forked off, until `join`."""
        with counted(MAPPING, tables=self):
            batch = self._map(request, self._on_device.step, in_flight=1, accumulated=False)
            with self._side.forked():
                self._group(batch)
                for names, values in batch.counts:
                    report_each(names, values)
        # A new leaf, as autograd ties each to the stream that it was first used on.
        return _Trained.apply(self._trainable.detach().requires_grad_(), self, batch)

    def join(self) -> None:
        self._side.join_fork()

    def evaluate(self, request: Request) -> Tensor:
        """As `train`, but it inserts, evicts and counts nothing. An id without a row reads as zeros."""
        self._side.join()
        if (slots := self._locate(request)) is not None:
            source = self.placement.home
        else:
            distinct = self.kernels.deduplicate(request.ids, request.offsets, counting=False)
            rows = self.directory.find(distinct, request.offsets, self.step + 1)
            source, slots = self.placement.peek(rows, request.offsets)
            slots = slots.index_select(0, distinct.inverse)
        values = self.read(source, slots, request.bags)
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

    def read(self, source: Rows, slots: Tensor, bags: Bags | None) -> Tensor:
        if bags:
            return self.kernels.pool(source, slots, bags, self.result_dtype)
        return self.kernels.gather(source, slots, self.result_dtype)

    def update(self, batch: Prepared, gradient: Tensor) -> None:
        self.join()
        count = None if self._held else partial(self.count, batch, updating=True)
        with counted(UPDATE, count, len(batch.slots), self):
            self._update(batch, gradient)

    def table_memory(self) -> Iterator[tuple[Tensor, float]]:
        """Each tensor of any size, with the share of it that is optimizer state."""
        rows, maps = [self.placement.home], list[IdMap]()
        if isinstance(self.placement, Cached):
            rows, maps = [*rows, self.placement.cache], [self.placement.index]
        if isinstance(directory := self.directory, DynamicDirectory):
            maps += [directory.id_map, *([directory.admission.id_map] if directory.admission else [])]
        yield from ((each.records, self.layout.state_words / self.layout.words) for each in rows)
        yield from ((column, 0) for each in maps for column in each.state if isinstance(column, Tensor))

    def count(self, batch: Prepared, updating: bool) -> Count:
        """Of a lookup or its update. It waits for the device. A row that many ids share is counted once."""
        self.join()
        layout, ids, rows, bags = self.layout, len(batch.slots), int(batch.groups.size), batch.request.bags
        streamed = 4 * ids + (bags.samples * bags.tables if bags else ids) * layout.dim * self.result_dtype.itemsize
        if not updating:
            return Count(streamed + rows * 4 * layout.weight_words)
        records = rows * 4 * (layout.weight_words + layout.state_words)
        on_host = self.spec.table.placement == "host" and self.device.type == "cuda"
        return Count(streamed, bus_bytes=records) if on_host else Count(streamed + 2 * records)

    def rows_of(self, table: int) -> slice:
        return slice(*self.first_rows[table : table + 2])

    def place(self) -> None:
        """Allocates the rows that the directory has room for, in place of any others."""
        vars(self).pop("placement", None)
        table, capacities = self.spec.table, self.directory.capacities
        self.first_rows = [0, *accumulate(capacities)]
        """Of each table in the placement's `home`, and then the end."""
        self._capacities: Counter[str] = Counter()
        if table.dynamic and self.ownership.rank in self.ownership.owners:
            for prefix, capacity in zip(self._prefixes, capacities, strict=True):
                self._capacities[prefix + "capacity"] += capacity
        home = (Rows.empty if table.placement == "device" else host_rows)(self.layout, sum(capacities), self.device)
        common = home, self._first, self.kernels
        self.placement: OnDevice
        if table.placement == "cached":
            settings = [spec.setting_of("cache_rows" if table.cache_rows else "cache_share") for spec in self.specs]
            slots, batch_setting = [self.ownership.of(spec.cache_rows) for spec in self.specs], self.spec.batch_setting
            index = IdMap(self.table_names, slots, Recency(), self.device, self.kernels, settings, batch_setting)
            self.placement = Cached(*common, index)
        else:
            self.placement = (OnHost if table.placement == "host" else OnDevice)(*common)

    def _prepare(self, request: Request, in_flight: int) -> Prepared:
        self._batches_prepared += 1
        accumulated = self._batches_prepared > max(self.batches_counted, 1)
        self.batches_counted = max(self.batches_counted, self._batches_prepared)
        aside = in_flight > 1 or self.spec.table.placement != "device"
        inputs = _tensors([request.ids, request.offsets.bounds, request.counts, *(request.bags or ())])
        with self._side.running(inputs) if aside else nullcontext(), counted(MAPPING, tables=self):
            batch = self._map(request, self.step + 1, in_flight, accumulated)
            self._group(batch)
            batch.flagged = self._side.queued()
        if self.restored_counts is not None and self._batches_prepared == self.batches_counted:
            batch.counts, self.restored_counts = self.restored_counts, None
        return batch

    def _locate(self, request: Request) -> Tensor | None:
        """Each id's row, if it is read where it lies and needs no index."""
        if isinstance(self.directory, StaticDirectory) and self.spec.table.placement == "device":
            return self.directory.locate(request.ids, request.offsets)
        return None

    def _map(self, request: Request, step: Step, in_flight: int, accumulated: bool) -> Prepared:
        """All that reading the batch needs."""
        if (rows := self._locate(request)) is not None:
            return Prepared(step, request, None, self.placement.home, rows, [])
        counting, counts = self.directory.counts_sightings, request.counts
        distinct = self.kernels.deduplicate(request.ids, request.offsets, counting and counts is None)
        if counting and counts is not None:
            distinct.sightings.zero_().index_add_(0, distinct.inverse, counts)
        admitted = self.directory.admit(distinct, request.offsets, step, in_flight, accumulated)
        lookup = Lookup(step, in_flight, accumulated, request.offsets, distinct, *admitted)
        self.placement.bring(lookup)
        return Prepared(step, request, lookup, lookup.source, lookup.for_each_id(lookup.slots), lookup.counts)

    def _group(self, batch: Prepared) -> None:
        """The rest: what its update needs, and its metrics."""
        lookup, request, counts = batch.lookup, batch.request, batch.counts
        batch.trained = self.placement.trained_at(lookup, batch.slots) if lookup else Trained(batch.source, batch.slots)
        batch.groups = self._groups_of(batch.trained.rows, request.bags)
        if isinstance(self.directory, StaticDirectory) and not lookup:
            counts.append(self.directory.count_touched(batch.groups))
        if request.counts is not None:
            before = F.pad(request.counts.cumsum(0), (1, 0))[request.offsets.bounds]
            counts.append(Counts(("bytes_looked_up",), before.diff()[:, None] * self.layout.weight_bytes))
        batch.counts = [self._by_entry(*each) for each in counts]

    def _groups_of(self, rows: Tensor, bags: Bags | None) -> Groups:
        if bags:
            return self.kernels.group(rows, self.kernels.number_bags(bags, len(rows)), bags.weights)
        return self.kernels.group(rows)

    def _update(self, batch: Prepared, gradient: Tensor) -> None:
        (target, _, staged), lookup, captured = batch.trained, batch.lookup, batch.step is self._on_device.step
        optimizer = batch.optimizer or self.optimizer
        rule = self._on_device.rule(optimizer) if captured else optimizer.rule(batch.step)
        if self._held:
            self._held.add(target, batch.groups, gradient)
        elif captured or not lookup or batch.step == self._undisturbed:
            self.kernels.update(target, batch.groups, gradient, rule, staged)
        else:  # The model has looked up twice before a backward pass, so rows may have changed, moved or been evicted.
            self._side.join([*lookup.distinct, lookup.rows])
            rows = self.directory.find(lookup.distinct, lookup.offsets, self.step + 1)
            for target, slots in self.placement.places_of(torch.where(rows == lookup.rows, rows, -1), lookup.offsets):
                groups = self._groups_of(lookup.for_each_id(slots), batch.request.bags)
                self.kernels.update(target, groups, gradient, rule)
        self._undisturbed = None

    def _check(self) -> None:
        self.directory.check()
        self.placement.check()

    def _by_entry(self, names: tuple[str, ...], values: Tensor) -> Counts:
        """Under the metrics' whole names."""
        if (key := (names, values.dim())) not in self._metrics:
            prefixes = self._prefixes if values.dim() > 1 else self._prefixes[:1]
            self._metrics[key] = tuple(prefix + name for prefix in prefixes for name in names)
        return Counts(self._metrics[key], values.view(-1))

    def _report_sizes(self, sizes: Sequence[int]) -> None:
        known, row_bytes = dict(self._capacities), self.layout.weight_bytes
        for name, size in zip(self._size_metrics, sizes, strict=False):
            known[name] = known.get(name, 0) + size * row_bytes
        report(**known)

    def _fill(self) -> None:
        """Gives a static table all its rows, and a dynamic one those of `prefill`."""
        counts, ownership, prefilled = self.directory.capacities, self.ownership, []
        if isinstance(self.directory, DynamicDirectory):
            for spec, capacity in zip(self.specs, counts, strict=True):
                ids = torch.arange(spec.table.prefill, device=self.device)
                prefilled.append(ids[ownership.owner_of(ids, dynamic=True) == ownership.rank][:capacity])
            self.directory.prefill(prefilled)
            counts = list(map(len, prefilled))
        for table, count in enumerate(counts):
            for start in range(0, count, _ROWS_FILLED_AT_ONCE):
                rows = torch.arange(start, min(start + _ROWS_FILLED_AT_ONCE, count), device=self.device)
                ids = prefilled[table][rows] if prefilled else ownership.static_ids(rows)
                status = torch.full_like(rows, Status.ADDED, dtype=torch.int8)
                offsets = TableOffsets((torch.arange(len(counts) + 1, device=self.device) > table).int() * len(rows))
                rows = (rows + self.first_rows[table]).int()
                self.placement.initialize(self.placement.home, rows, status, ids, offsets)


class _Trained(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, _: Tensor, store: RowStore, batch: Prepared) -> Tensor:
        ctx.pending = store, batch
        with counted(LOOKUP, partial(store.count, batch, updating=False), len(batch.slots), store):
            return store.read(batch.source, batch.slots, batch.request.bags)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        if ctx.pending is None:
            raise UsageError("A lookup's backward pass updates its rows, so it runs once. Sum the losses first.")
        (store, batch), ctx.pending = ctx.pending, None
        store.update(batch, gradient)
        return None, None, None


def _made_for(batch: Prepared) -> Iterator[Tensor]:
    """What another stream may have allocated, and the compute stream will use."""
    yield from _tensors([batch.source.records, batch.slots, *batch.groups, *(batch.request.bags or ())])
    yield from (counts.values for counts in batch.counts)
    if batch.lookup and batch.lookup.late is not None:
        yield from (batch.lookup.late, batch.lookup.slots)


def _tensors(parts: Iterable[object]) -> Iterator[Tensor]:
    return (part for part in parts if isinstance(part, Tensor))


class _StepOnDevice:
    """What changes from step to step, in device memory, where a graph can read it."""

    def __init__(self, device: torch.device) -> None:
        values = torch.zeros(4, dtype=torch.float64, device=device)
        self.step, self._rates, self._cells = values[0], values[1:], values.unbind()
        self._written = [0.0] * len(values)

    def set(self, rule: UpdateRule, with_step: bool) -> None:
        """With a fill for each value that changed. A copy from the host would queue behind that of the next batch."""
        for at, value in enumerate([rule.step * with_step, *(rule.rates if rule.name == "adam" else [rule.lr])]):
            if value != self._written[at]:
                self._cells[at].fill_(value)
                self._written[at] = value

    def rule(self, optimizer: TableOptimizer) -> UpdateRule:
        return optimizer.rule(0)._replace(on_device=self._rates)

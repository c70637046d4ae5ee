"""Which row of a table each id has."""

from typing import NamedTuple

import torch
from torch import Tensor

from recbench.embeddings.config import TableSpec
from recbench.embeddings.eviction import ExpiryCount, Recency
from recbench.embeddings.id_map import Entries, IdMap
from recbench.embeddings.routing import RowOwnership
from recbench.errors import UsageError
from recbench.kernels.tables import TableKernels
from recbench.kernels.tables.arguments import Distinct, Status, TableOffsets


class Counts(NamedTuple):
    """Metrics that only the device knows yet. Values of the same name add up."""

    names: tuple[str, ...]
    values: Tensor


class Admitted(NamedTuple):
    rows: Tensor
    status: Tensor
    counts: list[Counts]


class Capacity(NamedTuple):
    """How many ids one rank has room for, in each table."""

    rows: int
    waiting: int


class StaticDirectory:
    """The id is the row."""

    def __init__(self, specs: list[TableSpec], ownership: RowOwnership, device: torch.device) -> None:
        self._spec, self._ownership = specs[0], ownership
        self.capacity = ownership.of(self._spec.rows)
        self._strayed = torch.zeros((), dtype=torch.bool, device=device)
        self._strayed_on_host = torch.zeros((), dtype=torch.bool, pin_memory=device.type == "cuda")

    def find(self, distinct: Distinct, offsets: TableOffsets, step: int) -> Tensor:
        ids, sighted = distinct.ids, distinct.sightings > 0
        known = (ids >= 0) & (ids < self._spec.rows)
        self._strayed_on_host.copy_(self._strayed.logical_or_((sighted & ~known).any()), non_blocking=True)
        table = torch.repeat_interleave(offsets.bounds.diff(), output_size=len(ids))
        return torch.where(sighted & known, table * self.capacity + self._ownership.static_rows(ids), -1).int()

    def admit(
        self, distinct: Distinct, offsets: TableOffsets, step: int, in_flight: int, accumulated: bool
    ) -> Admitted:
        rows = self.find(distinct, offsets, step)
        status = torch.full_like(rows, Status.FOUND, dtype=torch.int8)
        return Admitted(rows, status, [Counts(("rows_touched",), (rows >= 0).sum()[None])])

    def release(self, step: int) -> None:
        pass

    def check(self) -> None:
        if self._strayed_on_host:
            setting = self._spec.setting
            raise UsageError(
                f"The data has an id outside the {self._spec.rows:,} rows of {setting}. "
                f"Raise {setting}.rows, or set {setting}.dynamic."
            )


class AdmissionFilter:
    """Counts the sightings of ids that have no row, exactly. When full, it forgets the least recently seen."""

    def __init__(self, id_map: IdMap, admit_after: int) -> None:
        self.id_map, self._admit_after = id_map, admit_after
        self._clear_counts()

    def restore(self, tables: list[Entries], clock_hands: list[int], seen: list[Tensor]) -> None:
        self.id_map.restore(tables, clock_hands)
        self._clear_counts()
        for table, counts in enumerate(seen):
            self.seen[self.id_map.rows_in_use(table)] = counts

    def admit(self, ids: Tensor, sightings: Tensor, offsets: TableOffsets, step: int) -> Tensor:
        rows, status, *_ = self.id_map.assign(ids, sightings, offsets, step, in_flight=1)
        seen = self.seen[rows] * (status < Status.RENEWED) + sightings * (status != Status.REPEATED)
        admitted = (rows >= 0) & (seen >= self._admit_after)
        self.seen[rows] = seen * ~admitted  # Once evicted, an id has to earn its row again.
        return admitted

    def _clear_counts(self) -> None:
        # The last element takes the writes of the lanes whose row is -1.
        self.seen = self.id_map.state.born.new_zeros(len(self.id_map.state.born) + 1)


class DynamicDirectory:
    """Ids get rows as they come, and lose them to the eviction policy."""

    def __init__(self, specs: list[TableSpec], capacity: Capacity, device: torch.device, kernels: TableKernels) -> None:
        spec, names = specs[0], [spec.name for spec in specs]
        eviction = spec.table.eviction or Recency()
        self.id_map = IdMap(names, capacity.rows, eviction, device, kernels, spec.rows_setting, spec.batch_setting)
        self.admission: AdmissionFilter | None = None
        if spec.waiting_rows:
            setting = spec.setting_of("waiting_rows")
            id_map = IdMap(names, capacity.waiting, Recency(), device, kernels, setting, spec.batch_setting)
            self.admission = AdmissionFilter(id_map, spec.table.admit_after)

    @property
    def capacity(self) -> int:
        return self.id_map.capacity

    def find(self, distinct: Distinct, offsets: TableOffsets, step: int) -> Tensor:
        """For evaluation, before the batch `step`. Rows that were already made for that one do not exist yet."""
        rows = self.id_map.find(distinct.ids, distinct.sightings, offsets, step)
        return torch.where(self.id_map.state.born[rows] >= step, -1, rows)

    def admit(
        self, distinct: Distinct, offsets: TableOffsets, step: int, in_flight: int, accumulated: bool
    ) -> Admitted:
        ids, sightings = distinct.ids, distinct.sightings
        if self.admission:
            known = self.id_map.find(ids, sightings, offsets, step) >= 0
            sightings = sightings * (known | self.admission.admit(ids, sightings * ~known, offsets, step))
        rows, status, _, counts = self.id_map.assign(ids, sightings, offsets, step, in_flight, accumulated)
        if self._expiry:
            counts = torch.cat([counts[:, :2].sum(dim=0), self._expiry.advance(rows, status, step)])[None]
        names = ("rows_touched", "inserts", "evictions", "rows_held") * len(counts)
        return Admitted(rows, status, [Counts(names, counts.view(-1))])

    def prefill(self, ids: Tensor) -> None:
        """As if each table had seen the ids once, before the first batch."""
        never, tables = torch.zeros_like(ids, dtype=torch.int32), len(self.id_map.tables)
        scores = self.id_map.eviction.score(torch.full_like(ids, -torch.inf, dtype=torch.float64), never + 1, 0)
        self.id_map.restore([Entries(ids, never, never, scores)] * tables, [0] * tables)
        self.recount(step=0)

    def release(self, step: int) -> None:
        self.id_map.release(step)
        if self.admission:
            self.admission.id_map.release(step)
        self.recount(step - 1)

    def recount(self, step: int) -> None:
        """Whenever the map has changed other than by a batch. `step` is the last one trained."""
        ttl = self.id_map.eviction.ttl
        self._expiry = ExpiryCount(self.id_map.state, ttl, step) if ttl else None

    def check(self) -> None:
        if self.admission:
            self.admission.id_map.check()
        self.id_map.check()

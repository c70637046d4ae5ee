"""Which row of a table each id has."""

from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.embeddings.config import TableSpec
from recbench.embeddings.eviction import ExpiryCount, Recency
from recbench.embeddings.id_map import Entries, IdMap, Step
from recbench.embeddings.routing import RowOwnership
from recbench.errors import UsageError
from recbench.kernels.tables import TableKernels
from recbench.kernels.tables.arguments import Distinct, Groups, StaticRows, Status, TableOffsets


class Counts(NamedTuple):
    """Metrics that only the device knows yet. Values of the same name add up."""

    names: tuple[str, ...]
    values: Tensor
    """[names], or [tables, names] in a store that may hold the tables of several entries."""


class Admitted(NamedTuple):
    rows: Tensor
    status: Tensor
    counts: list[Counts]


class Capacity(NamedTuple):
    """How many ids one rank has room for, in a table."""

    rows: int
    waiting: int


class StaticDirectory:
    """The id is the row."""

    counts_sightings = False

    def __init__(self, specs: list[TableSpec], ownership: RowOwnership, device: torch.device, kernels: TableKernels):
        self._specs, self._kernels = specs, kernels
        self.capacities = [ownership.of(spec.rows) for spec in specs]
        self._static = StaticRows(
            torch.tensor([0, *accumulate(self.capacities)], dtype=torch.int32, device=device),
            torch.tensor([spec.rows for spec in specs], device=device),
            len(ownership.owners),
            torch.zeros(len(specs), dtype=torch.int32, pin_memory=device.type == "cuda"),
        )
        self._strayed = self._static.strayed.numpy()

    def locate(self, ids: Tensor, offsets: TableOffsets) -> Tensor:
        """Each id's row, with no need to know the distinct ones."""
        return self._kernels.locate(self._static, ids, offsets)

    def count_touched(self, groups: Groups) -> Counts:
        return Counts(("rows_touched",), torch.searchsorted(groups.rows, self._static.first_rows).diff()[:, None])

    def find(self, distinct: Distinct, offsets: TableOffsets, step: int) -> Tensor:
        return torch.where(distinct.sightings > 0, self.locate(distinct.ids, offsets), -1)

    def admit(
        self, distinct: Distinct, offsets: TableOffsets, step: Step, in_flight: int, accumulated: bool
    ) -> Admitted:
        rows = self.find(distinct, offsets, step)
        status = torch.full_like(rows, Status.FOUND, dtype=torch.int8)
        return Admitted(rows, status, [Counts(("rows_touched",), (rows >= 0).sum()[None])])

    def release(self, step: int) -> None:
        pass

    def check(self) -> None:
        if self._strayed.any():
            spec = self._specs[self._strayed.argmax()]
            raise UsageError(
                f"The data has an id outside the {spec.rows:,} rows of {spec.setting}. "
                f"Raise {spec.setting}.rows, or set {spec.setting}.dynamic."
            )


class AdmissionFilter:
    """Counts the sightings of ids that have no row, exactly. When full, it forgets the least recently seen."""

    def __init__(self, id_map: IdMap, admit_after: int) -> None:
        self.id_map, self._admit_after = id_map, admit_after
        # The last element takes the writes of the lanes whose row is -1.
        self.seen = id_map.state.born.new_zeros(len(id_map.state.born) + 1)

    def restore(self, tables: list[Entries], clock_hands: list[int], seen: list[Tensor]) -> None:
        self.id_map.restore(tables, clock_hands)
        self.seen.resize_(len(self.id_map.state.born) + 1).zero_()
        for table, counts in enumerate(seen):
            self.seen[self.id_map.rows_in_use(table)] = counts

    def admit(self, ids: Tensor, sightings: Tensor, offsets: TableOffsets, step: Step) -> Tensor:
        rows, status, *_ = self.id_map.assign(ids, sightings, offsets, step, in_flight=1)
        seen = self.seen[rows] * (status < Status.RENEWED) + sightings * (status != Status.REPEATED)
        admitted = (rows >= 0) & (seen >= self._admit_after)
        self.seen[rows] = seen * ~admitted  # Once evicted, an id has to earn its row again.
        return admitted


class DynamicDirectory:
    """Ids get rows as they come, and lose them to the eviction policy."""

    def __init__(self, specs: list[TableSpec], room: list[Capacity], device: torch.device, kernels: TableKernels):
        spec, names = specs[0], [spec.name for spec in specs]
        eviction, (rows, waiting) = spec.table.eviction or Recency(), map(list, zip(*room, strict=True))
        settings = [each.rows_setting for each in specs]
        self.id_map = IdMap(names, rows, eviction, device, kernels, settings, spec.batch_setting)
        self.admission: AdmissionFilter | None = None
        if spec.waiting_rows:
            settings = [each.setting_of("waiting_rows") for each in specs]
            id_map = IdMap(names, waiting, Recency(), device, kernels, settings, spec.batch_setting)
            self.admission = AdmissionFilter(id_map, spec.table.admit_after)
        self.counts_sightings = bool(self.admission) or type(eviction).score is not Recency.score
        """Or else it only asks whether an id was sighted, which spares the commonest ids thousands of atomics."""

    @property
    def capacities(self) -> list[int]:
        return self.id_map.capacities

    def find(self, distinct: Distinct, offsets: TableOffsets, step: int) -> Tensor:
        """For evaluation, before the batch `step`. Rows that were already made for that one do not exist yet."""
        rows = self.id_map.find(distinct.ids, distinct.sightings, offsets, step)
        return torch.where(self.id_map.state.born[rows] >= step, -1, rows)

    def admit(
        self, distinct: Distinct, offsets: TableOffsets, step: Step, in_flight: int, accumulated: bool
    ) -> Admitted:
        ids, sightings = distinct.ids, distinct.sightings
        if self.admission:
            known = self.id_map.find(ids, sightings, offsets, step) >= 0
            sightings = sightings * (known | self.admission.admit(ids, sightings * ~known, offsets, step))
        rows, status, _, counts = self.id_map.assign(ids, sightings, offsets, step, in_flight, accumulated)
        if self._expiry:
            counts = torch.cat([counts[:, :2].sum(dim=0), self._expiry.advance(rows, status, step)])
        return Admitted(rows, status, [Counts(("rows_touched", "inserts", "evictions", "rows_held"), counts)])

    def prefill(self, tables: list[Tensor]) -> None:
        """As if each table had seen its ids once, before the first batch."""
        entries = []
        for ids in tables:
            never = torch.zeros_like(ids, dtype=torch.int32)
            unscored = torch.full_like(ids, -torch.inf, dtype=torch.float64)
            entries.append(Entries(ids, never, never, self.id_map.eviction.score(unscored, never + 1, 0)))
        self.id_map.restore(entries, [0] * len(tables))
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

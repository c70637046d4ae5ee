"""A bounded, collision-free map from 64-bit keys to rows."""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from recbench.embeddings.eviction import Eviction
from recbench.errors import UsageError
from recbench.kernels.tables import TableKernels
from recbench.kernels.tables.arguments import Assignment, Cutoffs, MapState, TableOffsets
from recbench.kernels.tables.hashing import bucket_of

Step = Any
"""A step's number. In a CUDA graph it is a tensor, which rules out prefetching and a time to live."""


class Entries(NamedTuple):
    """One table's keys, in the order of their rows."""

    keys: Tensor
    last_used: Tensor
    born: Tensor
    scores: Tensor


class IdMap:
    """Holds several tables. Any key can have any row, so nothing is evicted until a table is full.

    It maps a dynamic table's ids to its rows, and in just the same way a cached table's rows to its slots.
    """

    def __init__(
        self,
        tables: list[str],
        capacities: list[int],
        eviction: Eviction,
        device: torch.device,
        kernels: TableKernels,
        settings: list[str],
        batch_setting: str = "the batch size",
    ) -> None:
        """If a batch does not fit, a user has to raise its table's setting or lower `batch_setting`."""
        self.tables, self.eviction, self._kernels = tables, eviction, kernels
        self._settings, self._batch_setting = settings, batch_setting
        self._in_flight, self._accumulated = 1, False
        self._allocate(capacities, device)

    @property
    def capacities(self) -> list[int]:
        return np.diff(self.state.first_rows).tolist()

    def find(self, keys: Tensor, wanted: Tensor, offsets: TableOffsets, step: Step) -> Tensor:
        """The rows that the batch `step` would find, or -1. Changes nothing."""
        rows = self._kernels.find(self.state, keys, wanted, offsets)
        if not self.eviction.ttl:
            return rows
        return torch.where(self.state.last_used[rows] < self.expired_before(step), -1, rows)

    def assign(
        self,
        keys: Tensor,
        sightings: Tensor,
        offsets: TableOffsets,
        step: Step,
        in_flight: int,
        accumulated: bool = False,
    ) -> Assignment:
        """Gives a row to each key that was sighted. The rows of the last `in_flight` steps stay where they are.

        An `accumulated` batch follows others of the same step.
        """

        def rescore(previous: Tensor) -> Tensor:
            scores = self.eviction.score(previous, sightings, step)
            if scores.shape != previous.shape or scores.device != previous.device:
                raise UsageError(f"{type(self.eviction).__name__}.score must return a tensor like `previous`.")
            return scores.double().contiguous()

        self._in_flight = in_flight
        self._accumulated |= accumulated
        protected_from = step if in_flight == 1 else max(step + 1 - in_flight, 1)
        cutoffs = Cutoffs(step, protected_from, self.expired_before(step), accumulated)
        return self._kernels.assign(self.state, keys, sightings, offsets, cutoffs, rescore)

    def release(self, step: int) -> None:
        """The batch `step` was prefetched, but will not be trained. Its rows stay, as if it were long done."""
        for stamps in (self.state.last_used, self.state.born):
            stamps.masked_fill_(stamps == step, max(step - 2, 0))

    def expired_before(self, step: Step) -> int:
        return max(step - self.eviction.ttl, 0) if self.eviction.ttl else 0

    def check(self) -> None:
        """Raises if a batch that the device has got to did not fit."""
        if self._overflow.any():
            table = self._overflow.argmax()
            beside = " beside those of the batch before, as prefetch needs" if self._in_flight > 1 else ""
            if self._accumulated:
                beside = " beside those of the other batches of its step" + " and the step before" * bool(beside)
            raise UsageError(
                f"A batch needs {self._overflow[table]:,} distinct rows of table {self.tables[table]!r} on this rank. "
                f"They do not fit in {self.capacities[table]:,}{beside}. "
                f"Raise {self._settings[table]}, or lower {self._batch_setting}."
            )

    def rows_in_use(self, table: int) -> slice:
        first_row = int(self.state.first_rows[table])
        return slice(first_row, first_row + int(self.state.cursors[table, 0]))

    def entries(self, table: int) -> Entries:
        return Entries(*(getattr(self.state, column)[self.rows_in_use(table)] for column in Entries._fields))

    def clock_hand(self, table: int) -> int:
        return int(self.state.cursors[table, 1])

    def restore(self, tables: list[Entries], clock_hands: list[int]) -> None:
        """Replaces all contents. A table grows if it has to. If none does, the tensors stay where graphs read them."""
        needed = [max(room, len(entries.keys)) for room, entries in zip(self.capacities, tables, strict=True)]
        if needed != self.capacities:
            self._allocate(needed, self.state.keys.device)
        state = self.state
        state.links.fill_(-1)
        state.overflow.zero_()
        for table, (entries, clock_hand) in enumerate(zip(tables, clock_hands, strict=True)):
            state.cursors[table] = torch.tensor([len(entries.keys), clock_hand])
            used = self.rows_in_use(table)
            for column, values in entries._asdict().items():
                getattr(state, column)[used] = values
            buckets, order = bucket_of(state.keys[used], len(state.buckets(table))).sort()
            rows, chained = (order + used.start).int(), buckets[1:] == buckets[:-1]
            state.links[rows[:-1][chained]] = rows[1:][chained]
            first = torch.cat([chained.new_ones(min(len(rows), 1)), ~chained])
            state.links[state.buckets(table).start + buckets[first]] = rows[first]

    def _allocate(self, capacities: list[int], device: torch.device) -> None:
        self.state = MapState.empty(capacities, device)
        self._overflow = self.state.overflow.numpy()

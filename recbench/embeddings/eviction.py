"""Which rows a dynamic table gives up: when it is full, and when their time to live ends."""

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from recbench.errors import require_at_least
from recbench.kernels.tables.arguments import MapState, Status

_SPARE_BINS = 1024


class Eviction(ABC):
    """Scores a row whenever a batch uses it. The lowest scores are evicted."""

    ttl: int | None = None
    """A row that this many steps in a row have not used is gone, even if the table has room."""

    @abstractmethod
    def score(self, previous: Tensor, sightings: Tensor, step: int) -> Tensor:
        """Each id's new score, as float64, element by element and without waiting for the device.

        Args:
            previous: Its score so far, or -inf if it is new. This may be overwritten.
            sightings: How often it is in this batch. Elements with 0 are padding.
            step: The batch's number, from 1.
        """

    def describe(self) -> str:
        """A checkpoint's scores load only under a policy that describes itself alike."""
        return type(self).__name__


class Recency(Eviction):
    """Evicts the least recently used."""

    def score(self, previous: Tensor, sightings: Tensor, step: int) -> Tensor:
        return previous.fill_(step)


class TimeToLive(Recency):
    def __init__(self, ttl: int) -> None:
        """Drops rows that go unused, and when full evicts the least recently used.

        Args:
            ttl: A row is kept for this many steps after the last one that used it.
        """
        require_at_least(1, ttl=ttl)
        self.ttl = ttl


class Frequency(Eviction):
    def __init__(self, half_life: float = 1000.0, ttl: int | None = None) -> None:
        """Evicts the least frequently used.

        Args:
            half_life: Steps after which a sighting counts half.
            ttl: Also drop a row this many steps after the last one that used it.
        """
        require_at_least(0.01, half_life=half_life)
        require_at_least(1, ttl=ttl)
        self.half_life = half_life
        self.ttl = ttl

    def score(self, previous: Tensor, sightings: Tensor, step: int) -> Tensor:
        # Later sightings weigh more, which ranks rows as decay would, and visits no idle row. In logs, to stay finite.
        return torch.logaddexp2(previous, sightings.double().log2_().add_(step / self.half_life))

    def describe(self) -> str:
        return f"{super().describe()} with a half-life of {self.half_life:g}"


def is_built_in(eviction: Eviction) -> bool:
    """These are known to be alike if their settings are, and to take the step's number as a tensor too."""
    return type(eviction) in (Recency, TimeToLive, Frequency)


class ExpiryCount:
    """Counts the rows that a time to live ends, without visiting the table.

    An expired row stays where it is until its id returns or another takes it. But it counts as evicted at once. So this
    keeps a histogram of the live rows by their last use, as a ring over the steps.
    """

    def __init__(self, state: MapState, ttl: int, step: int) -> None:
        """From the map as it is after the batch `step`."""
        self._ttl, self._bins = ttl, ttl + 2
        first_rows, rows = state.first_rows_on_device, torch.arange(len(state.keys), device=state.keys.device)
        in_use = rows < (first_rows[:-1] + state.cursors[:, 0]).repeat_interleave(first_rows.diff())
        stamps = torch.where(in_use, state.last_used, -1)
        self._stamps = torch.cat([stamps, stamps.new_full((1,), -1)])  # The last takes the writes for the row -1.
        live = stamps[stamps >= max(step - ttl, 0)]
        self._by_step = torch.bincount(live % self._bins, minlength=self._bins + _SPARE_BINS)
        self._held = self._by_step.sum()

    def advance(self, rows: Tensor, status: Tensor, step: int) -> Tensor:
        """After the batch `step` has its rows: the evictions, and the rows held."""
        oldest = self._by_step[(step - self._ttl - 1) % self._bins]
        expired = oldest.clone()
        oldest.zero_()

        used, before = rows >= 0, self._stamps[rows]
        self._stamps[rows] = torch.full_like(rows, step)
        was_live = used & (before >= max(step - self._ttl, 0))
        # Idle lanes are spread over spare bins, or a GPU's atomics would queue for one address.
        spare = self._bins + torch.arange(len(rows), device=rows.device) % _SPARE_BINS
        self._by_step.index_add_(0, torch.where(was_live, before % self._bins, spare), -was_live.long())
        self._by_step[step % self._bins].add_(used.sum())
        self._held += (used ^ was_live).sum() - expired
        return torch.stack([expired + (was_live & (status == Status.REPLACED)).sum(), self._held])

"""Counts the rows that a time to live ends, without visiting the table.

An expired row stays where it is until its id returns or another takes it. But it counts as evicted at once.
"""

import torch
from torch import Tensor

from recbench.kernels.tables.ids import MapState, Status

_SPARE_BINS = 1024


class ExpiryCount:
    """A histogram of the live rows by their last use, as a ring over the steps."""

    def __init__(self, state: MapState, ttl: int, step: int) -> None:
        """From the map as it is after the batch `step`."""
        self._ttl, self._bins = ttl, ttl + 2
        in_use = torch.arange(state.capacity, device=state.keys.device) < state.cursors[:, :1]
        stamps = torch.where(in_use.flatten(), state.last_used, -1)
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

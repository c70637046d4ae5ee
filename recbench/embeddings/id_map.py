"""A bounded, collision-free map from 64-bit ids to rows, with least-recently-used eviction."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from recbench.embeddings.hashing import mix
from recbench.errors import UsageError

BUCKET_SIZE = 32
_FREE = 0
_PADDING = torch.iinfo(torch.int64).max


class Assignment(NamedTuple):
    rows: Tensor
    """The row of each id asked for."""
    new_ids: Tensor
    new_rows: Tensor
    """The distinct ids that were not in the map, and their rows, which still hold stale values."""


class IdMap:
    """An id may live in either of two hash buckets, and a new id takes the emptier.

    With one bucket an id, some overflow long before the map is 80% full. With two, none does.
    When both are full, the id replaces the least recently used row of one of them.
    """

    def __init__(self, name: str, capacity: int, device: torch.device) -> None:
        self.name = name
        self.capacity = capacity
        shape = math.ceil(capacity / BUCKET_SIZE), BUCKET_SIZE
        self.ids = torch.zeros(shape, dtype=torch.int64, device=device)
        # The number of the batch that last used each row. It also marks free rows, as no id can be spared.
        self.last_used = torch.full_like(self.ids, _FREE)
        self.last_used.view(-1)[capacity:] = _PADDING
        self.batches = torch.zeros((), dtype=torch.int64, device=device)

    def __len__(self) -> int:
        return int(self.last_used.view(-1)[: self.capacity].count_nonzero())

    def state(self) -> dict[str, Tensor]:
        """The live tensors: a checkpoint is saved from them and loaded into them."""
        return {"ids": self.ids, "last_used": self.last_used, "batches": self.batches}

    def find(self, ids: Tensor) -> Tensor:
        """Each id's row, or -1. Changes nothing."""
        distinct, inverse = ids.unique(return_inverse=True)
        return self._find(distinct)[inverse]

    def assign(self, ids: Tensor) -> Assignment:
        """Give every id of a batch a row. No row that the batch uses is evicted."""
        distinct, inverse = ids.unique(return_inverse=True)
        rows = self._find(distinct)
        self.batches += 1
        self.last_used.view(-1)[rows[rows >= 0]] = self.batches
        new = waiting = (rows < 0).nonzero()[:, 0]
        while len(waiting):
            placed = self._place_some(distinct[waiting])
            rows[waiting] = placed
            still_waiting = waiting[placed < 0]
            if len(still_waiting) == len(waiting):
                raise UsageError(
                    f"One batch has {len(distinct):,} distinct ids for the {self.capacity:,} rows that table "
                    f"{self.name!r} has on this rank, and they do not fit. Raise its `rows` in model.tables."
                )
            waiting = still_waiting
        return Assignment(rows[inverse], distinct[new], rows[new])

    def _buckets(self, ids: Tensor) -> Tensor:
        """[len(ids), 2]: two different buckets, unless the map has only one."""
        count = len(self.ids)
        hashed = mix(ids)
        first = hashed % count
        return torch.stack([first, (first + 1 + mix(hashed + 1) % max(count - 1, 1)) % count], dim=1)

    def _find(self, ids: Tensor) -> Tensor:
        buckets = self._buckets(ids)
        held = self.ids.index_select(0, buckets.flatten()).view(len(ids), 2, BUCKET_SIZE)
        which, choice, slot = (held == ids[:, None, None]).nonzero(as_tuple=True)
        row = buckets[which, choice] * BUCKET_SIZE + slot
        in_use = (self.last_used.view(-1)[row] != _FREE) & (row < self.capacity)
        return torch.full_like(ids, -1).scatter_reduce_(0, which, torch.where(in_use, row, -1), "amax")

    def _place_some(self, ids: Tensor) -> Tensor:
        """One round of insertion: each id's row, or -1 if it has to choose again."""
        choices = self._buckets(ids)
        candidates, choice_of = choices.unique(return_inverse=True)
        last_used = self.last_used[candidates]
        free = (last_used == _FREE).sum(dim=1)
        evictable = (last_used < self.batches).sum(dim=1)

        # Prefer more free rows; among full buckets, the one with the older row.
        appeal = torch.where(free > 0, free, -last_used.amin(dim=1))
        chosen = choice_of.gather(1, appeal[choice_of].argmax(dim=1, keepdim=True))[:, 0]
        chosen, order = chosen.sort(stable=True)
        queue_place = torch.arange(len(ids), device=ids.device) - torch.searchsorted(chosen, chosen)

        # All choose at once, from the same counts. A bucket gives out only half its room, and the rest look again.
        room = torch.where(free > 0, free, evictable)
        admitted = (queue_place < (room[chosen] + 1) // 2).nonzero()[:, 0]
        chosen, queue_place, order = chosen[admitted], queue_place[admitted], order[admitted]
        buckets, bucket_of = chosen.unique_consecutive(return_inverse=True)
        oldest_first = last_used[buckets].argsort(dim=1, stable=True)
        rows = candidates[chosen] * BUCKET_SIZE + oldest_first[bucket_of, queue_place]

        self.ids.view(-1)[rows] = ids[order]
        self.last_used.view(-1)[rows] = self.batches
        return torch.full_like(ids, -1).index_put_((order,), rows)

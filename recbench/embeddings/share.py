"""Which rank holds which part of a dynamic or offloaded table."""

from typing import NamedTuple

import torch
from torch import Tensor

from recbench.kernels.tables.hashing import mix, owner_rank


class Share(NamedTuple):
    """One rank's share of some rows."""

    owners: range = range(1)
    """The ranks that the rows are spread over."""
    rank: int = 0

    def of(self, rows: int) -> int:
        """A rank that owns nothing still gets a row, so that it can run the same code."""
        return -(-rows // len(self.owners)) if self.rank in self.owners else min(rows, 1)

    def owner_of(self, ids: Tensor, dynamic: bool) -> Tensor:
        """By hash. Each run of static ids is dealt out from a hashed start, so that no rank's rows have gaps."""
        count = len(self.owners)
        return self.owners.start + (owner_rank(ids, count) if dynamic else (ids + self._start(ids // count)) % count)

    def static_ids(self, rows: Tensor) -> Tensor:
        """The ids that this rank's rows belong to."""
        count = len(self.owners)
        return rows * count + (self.rank - self.owners.start - self._start(rows)) % count

    def static_rows(self, ids: Tensor) -> Tensor:
        return torch.div(ids, len(self.owners), rounding_mode="floor")

    def _start(self, rows: Tensor) -> Tensor:
        return mix(rows) % len(self.owners)

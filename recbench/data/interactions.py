"""Users' real histories, from a log of (user, item, time), for retrieval."""

import math
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from recbench.data.batch import Holdout, SequenceBatch, keyed_ids
from recbench.data.log_file import read_interactions
from recbench.data.module import RecData, Split
from recbench.data.samples import ranges
from recbench.data.schema import ITEM, Feature, SequenceSchema
from recbench.errors import UsageError, require_at_least

# How many of each user's last items a split's input lacks. The first of them is what it is judged on.
_HELD_OUT = {
    "leave_last_out": {"train": 1, "val": 1, "test": 1},
    "leave_two_out": {"train": 2, "val": 2, "test": 1},
}


@dataclass(frozen=True)
class _Histories:
    """Every interaction, by user and then by time. Those of usable user u are [starts[u], ends[u])."""

    items: np.ndarray
    seconds: np.ndarray
    starts: np.ndarray
    ends: np.ndarray


class InteractionLog(RecData):
    def __init__(
        self,
        path: str | None = None,
        max_items: int = 200,
        holdout: Literal["leave_last_out", "leave_two_out"] = "leave_last_out",
        **kwargs: Any,
    ) -> None:
        """One sequence for each user, shuffled each epoch, and split across ranks without overlap.

        Args:
            path: A delimited text file with a header and user, item and time columns.
            max_items: The model sees this many of a user's latest items.
            holdout: `leave_last_out` validates and tests on each user's last item. `leave_two_out`
                validates on the one before it, and trains on neither.
        """
        super().__init__(**kwargs)
        require_at_least(2, max_items=max_items)
        self.path = path
        self.max_items = max_items
        self.held_out = _HELD_OUT[holdout]

    def describe(self) -> SequenceSchema:
        item_count = int(self._histories.items.max()) + 1
        return SequenceSchema((Feature(ITEM, item_count),), self.max_items, timestamps=True)

    def batch_count(self, split: Split) -> int:
        users = len(self._histories.starts)
        count = math.ceil(users / (self.batch_size * self.ranks))
        if users < count * self.ranks:
            raise UsageError(
                f"{users} users cannot give each of {self.ranks} ranks {count} batches. "
                "Use fewer ranks, or a larger data.batch_size."
            )
        return count

    def batch(self, split: Split, epoch: int, index: int) -> SequenceBatch:
        histories = self._histories
        users = np.arange(len(histories.starts))
        if split == "train":
            np.random.default_rng([self.seed, epoch]).shuffle(users)
        # Batches differ in size by one user at most, so no user is dropped or repeated to fill the last.
        users = users[index * self.ranks + self.rank :: self.batch_count(split) * self.ranks]

        starts, ends = histories.starts[users], histories.ends[users] - self.held_out[split]
        counts = np.minimum(ends - starts, self.max_items)
        shown = ranges(ends - counts, counts)
        holdout = None
        if split != "train":
            sequences = np.repeat(np.arange(len(users)), ends - starts)
            seen = np.stack([sequences, histories.items[ranges(starts, ends - starts)]])
            holdout = Holdout(torch.from_numpy(histories.items[ends]), torch.from_numpy(seen))
        return SequenceBatch.of(
            keyed_ids({ITEM: (counts, histories.items[shown])}),
            counts,
            timestamps=torch.from_numpy(histories.seconds[shown]),
            holdout=holdout,
        )

    @cached_property
    def _histories(self) -> _Histories:
        if self.path is None:
            raise UsageError(
                "This run trains on a file of (user, item, time) rows, and none was given. "
                "Pass DATA=PATH to make, or --data PATH to recbench, or set data.path."
            )
        log = read_interactions(Path(self.path).expanduser())
        order = np.lexsort((log.seconds, log.users))  # Stable: rows of one time keep the file's order.
        counts = np.bincount(log.users)
        ends = counts.cumsum()
        needed = self.held_out["train"] + 1
        usable = counts >= needed
        if not usable.any():
            raise UsageError(f"No user in {self.path} has the {needed} interactions that a holdout needs.")
        if not usable.all():
            message = f"{(~usable).sum()} users in {self.path} have under {needed} interactions and are left out."
            warnings.warn(message, stacklevel=1)
        return _Histories(log.items[order], log.seconds[order].astype(np.int64), (ends - counts)[usable], ends[usable])

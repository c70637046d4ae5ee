"""Users' real histories, from a log of (user, item, time), for retrieval."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from recbench.data.batch import Holdout, SequenceBatch, keyed_ids, ranges
from recbench.data.files import Histories, InteractionColumns, movielens, read_interactions
from recbench.data.module import RecData, Split
from recbench.data.schema import ITEM, Feature, SequenceSchema
from recbench.errors import UsageError, require_at_least

# How many of each user's last items a split's input lacks. The first of them is what it is judged on.
_HELD_OUT = {
    "leave_last_out": {"train": 1, "val": 1, "test": 1},
    "leave_two_out": {"train": 2, "val": 2, "test": 1},
}


class InteractionLog(RecData):
    def __init__(
        self,
        path: str | None = None,
        max_items: int = 200,
        holdout: Literal["leave_last_out", "leave_two_out"] = "leave_last_out",
        columns: InteractionColumns | None = None,
        download: str | None = None,
        **kwargs: Any,
    ) -> None:
        """One sequence for each user, shuffled each epoch, and split across ranks without overlap.

        Args:
            path: A log of interactions, in one of the layouts of docs/data.md.
            max_items: The model sees this many of a user's latest items.
            holdout: `leave_last_out` validates and tests on each user's last item. `leave_two_out`
                validates on the one before it, and trains on neither.
            columns: The names of the user, item and time columns, where they are not common ones.
            download: The data set to fetch if there is no `path`, such as `movielens-100k` or `movielens-1m`.
        """
        super().__init__(**kwargs)
        require_at_least(2, max_items=max_items)
        if download is not None:
            movielens.require_known(download)
        self.path = path
        self.download = download
        self.max_items = max_items
        self.holdout = holdout
        self.columns = columns
        self.held_out = _HELD_OUT[holdout]
        self._orders: dict[tuple[int, int], np.ndarray] = {}

    def setup(self, stage: str) -> None:
        if not self.is_cache_sound(self._histories.unchecked):
            self._histories = read_interactions(self._file, self.columns)

    def describe(self) -> SequenceSchema:
        items = Feature(ITEM, self._histories.item_count)
        return SequenceSchema((items,), self.max_items, timestamps=self._histories.seconds is not None)

    def batch_count(self, split: Split) -> int:
        return self.batches_for(len(self._users), "users")

    def check_batch_size(self) -> None:
        self.warn_of_a_short_batch(len(self._users), f"users to train on in {self._file}")

    def batch(self, split: Split, epoch: int, index: int) -> SequenceBatch:
        histories = self._histories
        users = self._shuffled_users(epoch) if split == "train" else self._users
        # Batches differ in size by one user at most, so no user is dropped or repeated to fill the last.
        users = users[index * self.ranks + self.rank :: self.batch_count(split) * self.ranks]

        starts, ends = histories.offsets[users], histories.offsets[users + 1] - self.held_out[split]
        counts = np.minimum(ends - starts, self.max_items)
        shown = ranges(ends - counts, counts)
        holdout = None
        if split != "train":
            sequences = np.repeat(np.arange(len(users)), ends - starts)
            seen = np.stack([sequences, histories.items[ranges(starts, ends - starts)]])
            holdout = Holdout(torch.from_numpy(histories.items[ends]).long(), torch.from_numpy(seen))
        return SequenceBatch.of(
            keyed_ids({ITEM: (counts, histories.items[shown])}),
            counts,
            timestamps=None if histories.seconds is None else torch.from_numpy(histories.seconds[shown]),
            holdout=holdout,
        )

    def run_artifacts(self) -> dict[str, Any]:
        histories, users = self._histories, len(self._histories.offsets) - 1
        judged_on = {1: "each user's last item", 2: "each user's second-last item"}
        unseen = {1: "each user's last item", 2: "each user's last two items"}
        split = {
            "file": self._file.name,
            "layout": histories.layout,
            "order": "the file's" if histories.seconds is None else "by time, and then the file's",
            "rows": len(histories.items),
            "users": users,
            "items": histories.item_count,
            "users_left_out": users - len(self._users),
            "holdout": self.holdout,
            "max_items": self.max_items,
            "train": {"input": f"all but {unseen[self.held_out['train']]}"},
        }
        for name in ("val", "test"):
            split[name] = {"input": f"all but {unseen[self.held_out[name]]}", "target": judged_on[self.held_out[name]]}
        return super().run_artifacts() | {"split": split}

    def _shuffled_users(self, epoch: int) -> np.ndarray:
        """Kept for the epoch: shuffling a million users takes longer than a step."""
        if (key := (self.seed, epoch)) not in self._orders:
            self._orders = {key: np.random.default_rng(key).permutation(self._users)}
        return self._orders[key]

    @cached_property
    def _file(self) -> Path:
        if self.path is not None:
            return Path(self.path).expanduser()
        if self.download is None:
            raise UsageError(
                "This run trains on a file of (user, item, time) rows, and none was given. "
                "Pass DATA=PATH to make, or --data PATH to recbench, or set data.path."
            )
        return movielens.fetch(self.download)

    @cached_property
    def _histories(self) -> Histories:
        return read_interactions(self._file, self.columns, check=self.ranks == 1)

    @cached_property
    def _users(self) -> np.ndarray:
        """Those with an item to train on, besides the held-out ones."""
        needed = self.held_out["train"] + 1
        usable = np.diff(self._histories.offsets) >= needed
        if not usable.any():
            raise UsageError(f"No user in {self._file} has the {needed} interactions that a holdout needs.")
        if not usable.all():
            message = f"{(~usable).sum()} users in {self._file} have under {needed} interactions and are left out."
            warnings.warn(message, stacklevel=1)
        return np.flatnonzero(usable)

"""Real clicks, from a log of labels with dense and categorical columns, for DLRM."""

import math
import re
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from recbench.data.batch import ClickBatch, keyed_ids
from recbench.data.files import ClickColumns, Clicks, read_clicks
from recbench.data.module import RecData, Split
from recbench.data.schema import CLICK_GROUP, ClickSchema, Feature
from recbench.errors import UsageError, require_at_least

_SHUFFLE_ROUNDS = 4


class ClickLog(RecData):
    thread_safe = True

    def __init__(
        self,
        path: str | None = None,
        columns: ClickColumns | None = None,
        val_share: float = 0.1,
        test_share: float = 0.1,
        max_ids: int | None = None,
        log_dense: bool = True,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> None:
        """One sample for each line. The file's first samples train, the next validate, and the last test.

        Args:
            path: Criteo's TSV, or a CSV or Parquet file of clicks.
            columns: The names of the label, dense and categorical columns, where they cannot be found.
            val_share: The share of the samples to validate on.
            test_share: The share of the samples to test on.
            max_ids: Hash the values of a categorical column that has more than this many into as many ids.
            log_dense: Give the model sign(x) log(1 + |x|) for a dense value x. A missing one is 0 either way.
            shuffle: Train on the samples in a new order each epoch, instead of the file's.
        """
        super().__init__(**kwargs)
        require_at_least(0, val_share=val_share, test_share=test_share)
        require_at_least(1, max_ids=max_ids)
        if val_share + test_share >= 1:
            raise UsageError("data.val_share and data.test_share must add up to less than 1, to leave rows to train.")
        self.path, self.columns = path, columns
        self.val_share, self.test_share = val_share, test_share
        self.max_ids, self.log_dense = max_ids, log_dense
        self.shuffle = shuffle

    def setup(self, stage: str) -> None:
        if not self.is_cache_sound(self._log.unchecked):
            self._log = self._read(check=True)

    def describe(self) -> ClickSchema:
        if not self._log.categorical_names:
            raise UsageError(f"{self.path} has no categorical column. Name at least one in data.columns.categorical.")
        counts = [min(count, self.max_ids or count) for count in self._log.id_counts]
        names = _feature_names(self._log.categorical_names)
        features = tuple(Feature(name, count, CLICK_GROUP) for name, count in zip(names, counts, strict=True))
        return ClickSchema(features, len(self._log.dense_names))

    def batch_count(self, split: Split) -> int:
        return self.batches_for(len(self._splits[split]), f"{split} rows of {self.path}")

    def check_batch_size(self) -> None:
        self.warn_of_a_short_batch(len(self._splits["train"]), f"train rows in {self.path}")

    def batch(self, split: Split, epoch: int, index: int) -> ClickBatch:
        rows = self.rows(split, epoch, index)
        dense = np.nan_to_num(self._log.dense[rows])
        if self.log_dense:
            dense = np.sign(dense) * np.log1p(np.abs(dense))
        ids = self._log.categorical[rows].T
        if self.max_ids and self.max_ids < max(self._log.id_counts):
            ids = ids % self.max_ids  # Values are numbered as they appear, so the commonest seldom collide.
        ones = np.ones(len(rows), np.int32)
        bags = {feature.name: (ones, column) for feature, column in zip(self.schema.features, ids, strict=True)}
        labels = self._log.labels[rows].astype(np.float32)
        return ClickBatch(ids=keyed_ids(bags), dense=torch.from_numpy(dense), labels=torch.from_numpy(labels))

    def rows(self, split: Split, epoch: int, index: int) -> np.ndarray:
        """Those of this rank's batch. Batches differ by one row at most, so none is dropped or repeated to fill one."""
        span, parts, part = self._splits[split], self.batch_count(split) * self.ranks, index * self.ranks + self.rank
        places = np.arange(len(span) * part // parts, len(span) * (part + 1) // parts)
        if split == "train" and self.shuffle:
            places = np.sort(shuffled(places, len(span), np.random.default_rng([self.seed, epoch])))
        return span.start + places

    def run_artifacts(self) -> dict[str, Any]:
        split = {
            "file": self.path,
            "layout": self._log.layout,
            "rule": "in the file's order: the first rows train, the next validate, and the last test",
            "rows": {name: len(span) for name, span in self._splits.items()},
        }
        return super().run_artifacts() | {"split": split}

    @cached_property
    def _log(self) -> Clicks:
        return self._read(check=self.ranks == 1)

    def _read(self, check: bool) -> Clicks:
        if self.path is None:
            raise UsageError(
                "This run trains on a click log, and none was given. Get one, such as train.txt of Criteo's Display "
                "Advertising Challenge, or export your own as CSV or Parquet. "
                "Then pass DATA=PATH to make, or --data PATH to recbench, or set data.path."
            )
        return read_clicks(Path(self.path).expanduser(), self.columns, check)

    @cached_property
    def _splits(self) -> dict[Split, range]:
        rows = len(self._log.labels)
        val, test = (max(1, round(rows * share)) if share else 0 for share in (self.val_share, self.test_share))
        train = rows - val - test
        if train < 1:
            raise UsageError(f"Of the {rows} rows of {self.path}, none is left to train on. Lower data.val_share.")
        return {"train": range(train), "val": range(train, train + val), "test": range(train + val, rows)}


def shuffled(places: np.ndarray, size: int, rng: np.random.Generator) -> np.ndarray:
    """What a random permutation of range(size) has at those places, without making it.

    A Feistel network permutes the cells of a square. A cell beyond `size` is sent through it again.
    """
    side = math.isqrt(size - 1) + 1
    rounds = rng.integers(side, size=(_SHUFFLE_ROUNDS, side))
    result, pending = places.copy(), np.arange(len(places))
    while len(pending):
        row, column = np.divmod(result[pending], side)
        for shifts in rounds:
            row, column = column, (row + shifts[column]) % side
        result[pending] = row * side + column
        pending = pending[result[pending] >= size]
    return result


def _feature_names(columns: tuple[str, ...]) -> list[str]:
    """Tables are modules named after their features, which rules out `ad id`, and `type` too."""
    names: list[str] = []
    for column in columns:
        name = re.sub(r"\W", "_", column) or "_"
        while name in names or hasattr(torch.nn.ModuleDict(), name):
            name += "_"
        names.append(name)
    return names

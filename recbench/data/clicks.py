"""Real clicks, from a log of labels with dense values, categories and bags of ids, for DLRM."""

import math
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torchrec import KeyedJaggedTensor

from recbench.data.batch import ClickBatch, keyed_ids, unfilled_ids
from recbench.data.checks import TableRows
from recbench.data.files import ClickColumns, Clicks, ColumnsError, read_clicks
from recbench.data.files.columns import Format1Columns, plain_name
from recbench.data.files.source import Paths
from recbench.data.log import Log, feature_names, warn_of_one_outcome
from recbench.data.module import Split
from recbench.data.packing import filling
from recbench.data.schema import CLICK_GROUP, ClickSchema, Feature
from recbench.data.vocabulary import UNKNOWN, Vocabulary
from recbench.errors import UsageError, require_at_least

_SHUFFLE_ROUNDS = 4
_LABELS_READ_AT_ONCE = 2**12


class ClickLog(Log[Clicks]):
    thread_safe = True

    def __init__(
        self,
        path: str | list[str] | None = None,
        columns: ClickColumns | None = None,
        val_share: float = 0.1,
        test_share: float = 0.1,
        max_ids: int | None = None,
        log_dense: bool = True,
        shuffle: bool = True,
        **kwargs: Any,
    ) -> None:
        """One sample for each row. The first samples train, the next validate, and the last test.

        Args:
            path: A file of clicks, such as Criteo's TSV, or a folder, a glob or a list of such files.
            columns: The names of the label, dense and categorical columns and of the bags, where they cannot be found.
            val_share: The share of the samples to validate on, if there is no `val_path`.
            test_share: The share of the samples to test on, if there is no `test_path`.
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

    def describe(self) -> ClickSchema:
        if not (features := self._features()):
            raise UsageError(
                f"{self._main.source} has no categorical column. Name at least one in data.columns.categorical."
            )
        several = tuple(names) if len(names := self._ordered_columns()["label"]) > 1 else ()
        return ClickSchema(features, len(self._main.dense_names), len(several) or 1, several)

    def batch_count(self, split: Split) -> int:
        file, rows = self._splits[split]
        return self.batches_for(len(rows), f"{split} rows of {self._files[file].source}")

    def check_batch_size(self) -> None:
        self.warn_of_a_short_batch(len(self._splits["train"][1]), f"train rows in {self._main.source}")

    def check_first_batch(self, split: Split) -> None:
        super().check_first_batch(split)
        if words := {"val": "validation", "test": "test"}.get(split):
            self._warn_of_one_outcome(*self._splits[split], words)

    def match_model(self, stage: str, tables: TableRows, trained_on: Vocabulary | None, format_1: bool) -> None:
        if trained_on and (trained := trained_on.reading.get("log_dense", self.log_dense)) != self.log_dense:
            raise UsageError(f"The model was trained with data.log_dense at {trained}. Set it to that.")
        super().match_model(stage, tables, trained_on, format_1)

    def id_vocabulary(self) -> Vocabulary:
        return replace(super().id_vocabulary(), reading=self._like(self._main).reading)

    def batch(self, split: Split, epoch: int, index: int) -> ClickBatch:
        file, rows = self._splits[split][0], self.rows(split, epoch, index)
        log = self._files[file]
        dense = np.nan_to_num(np.asarray(log.dense).take(rows, axis=0), copy=False)
        if self.log_dense:
            dense = np.sign(dense) * np.log1p(np.abs(dense))

        tasks = len(self._ordered_columns()["label"])
        labels = np.zeros((len(rows), tasks) if tasks > 1 else len(rows)) if self._predicting else log.labels[rows]
        return ClickBatch(
            ids=self._ids(file, rows, weighted=False),
            weighted_ids=self._ids(file, rows, weighted=True),
            dense=torch.from_numpy(dense),
            labels=torch.from_numpy(labels.astype(np.float32)),
            weights=None if log.weights is None else torch.from_numpy(log.weights[rows]),
        )

    def rows(self, split: Split, epoch: int, index: int) -> np.ndarray:
        """Those of this rank's batch. Batches differ by one row at most, so none is dropped or repeated to fill one."""
        span, parts, part = self._splits[split][1], self.batch_count(split) * self.ranks, index * self.ranks + self.rank
        places = np.arange(len(span) * part // parts, len(span) * (part + 1) // parts)
        if split == "train" and self.shuffle:
            places = np.sort(shuffled(places, len(span), np.random.default_rng([self.seed, epoch])))
        return span.start + places

    def prediction_keys(self, index: int) -> dict[str, pa.Array]:
        log, rows = self._main, self.rows("predict", 0, index)
        columns = {name: (key.ids, key.codes[rows]) for name, key in log.keys.items()}
        columns |= zip(log.categorical_names, zip(log.vocabularies, log.categorical[rows].T, strict=True), strict=True)
        row = feature_names(["row"], taken=columns)[0]
        return {row: pa.array(rows)} | {name: self._for_output("train", name, *each) for name, each in columns.items()}

    def run_artifacts(self) -> dict[str, Any]:
        split = {
            "file": self.path,
            **{f"{name}_file": path for name, path in self._own_paths().items()},
            "layout": self._main.layout,
            "columns": self._main.columns,
            "rule": "in the file's order: the first rows train, the next validate, and the last test",
            "rows": {name: len(rows) for name, (_, rows) in self._splits.items() if name != "predict"},
        }
        if self._own_paths():
            split["rule"] = f"a split with a file of its own is all of it. The others are {split['rule']}"
        return super().run_artifacts() | {"split": split}

    def _ids(self, file: Split, rows: np.ndarray, weighted: bool) -> KeyedJaggedTensor | None:
        """Under the model's numbers. The codes are gathered straight into their places, and renumbered there."""
        from recbench.data import loops  # Only now, as models import this package, and need no Numba.

        log, features = self._files[file], [each for each in self.schema.features if each.weighted == weighted]
        if not features:
            return None
        bags = [bag for bag in log.bags.values() if (bag.weights is not None) == weighted]
        singles, lengths = len(features) - len(bags), np.ones((len(features), len(rows)), np.int32)
        starts = [loops.find_bags(bag.offsets, rows, own) for bag, own in zip(bags, lengths[singles:], strict=True)]
        counts = dict(zip([each.name for each in features], lengths.sum(axis=1).tolist(), strict=True))
        weights = np.empty(sum(counts.values()), np.float32) if weighted else None
        renumbered = any(self._numbering.numbers[file, name] is not None for name in counts)
        with filling(None) if renumbered else nullcontext():  # Some may be dropped, which would leave a hole.
            keyed, parts = unfilled_ids(counts, lengths.ravel(), weights)
        ids, ends = keyed.values().numpy(), keyed.offset_per_key()

        if singles:
            loops.gather_columns(log.categorical, rows, ids[: ends[singles]].reshape(singles, len(rows)))
        for place, (bag, own) in enumerate(zip(bags, starts, strict=True), singles):
            loops.gather_bags(bag.codes, own, lengths[place], parts[place])
            if weights is not None:
                loops.gather_bags(bag.weights, own, lengths[place], weights[ends[place] :])

        for feature, part in zip(features, parts, strict=True):
            if renumbered:
                part[:] = self._numbers(file, feature.name, part)
            if feature.id_count == self.max_ids:
                loops.fold(part, self.max_ids)  # Values are numbered as they appear, so the commonest seldom collide.
        return _without_unknown(keyed) if renumbered and UNKNOWN in ids else keyed

    def _read_files(self) -> dict[Split, Clicks]:
        paths = self._own_paths()
        main = paths.pop("predict", self.path)
        if main is None:
            raise UsageError(
                "This run trains on a click log, and none was given. Get one, such as train.txt of Criteo's Display "
                "Advertising Challenge, or export your own as CSV or Parquet. "
                "Then pass DATA=PATH to make, or --data PATH to recbench, or set data.path."
            )
        first = self._read_alike(main, self._trained_on)
        return {"train": first, **{split: self._read_alike(path, self._like(first)) for split, path in paths.items()}}

    def _like(self, first: Clicks) -> Vocabulary:
        """How the model's first file was read, without its ids."""
        if self._trained_on:
            return self._trained_on
        separators = {name: bag.separator for name, bag in first.bags.items() if bag.separator}
        verbatim = self._format_1 or bool(self.columns and self.columns.verbatim)
        reading = {"log_dense": self.log_dense, "verbatim": verbatim, "separators": separators}
        return Vocabulary({}, _columns_of(first), reading=reading)

    def _read_alike(self, path: Paths, like: Vocabulary | None) -> Clicks:
        """With the model's columns in their roles and their order, whatever would be guessed of this file alone."""
        columns = self.columns or ClickColumns()
        if self._format_1:
            columns = Format1Columns(**vars(replace(columns, verbatim=True)))
        elif like:
            columns = replace(columns, verbatim=like.reading.get("verbatim", False))
        log = self._read(read_clicks, path, columns)
        if like is None:
            return log

        wanted: dict[str, Any] = {role: tuple(names) for role, names in like.columns.items()}
        labels, left_out = wanted.pop("label"), map(plain_name, log.columns.get("left_out", ()))
        # A single label may have another name here, unless the file also has the model's.
        if not self._predicting and (len(labels) > 1 or (not columns.label and plain_name(labels[0]) in left_out)):
            wanted["label"] = labels
        is_alike = all(list(names) == _columns_of(log)[role] for role, names in wanted.items())
        separators = {} if columns.bag_separator else like.reading.get("separators", {})
        own = {name: bag.separator for name, bag in log.bags.items()}
        if differing := {name: each for name, each in separators.items() if own.get(name, "") not in (None, each)}:
            wanted["bag_separator"] = differing
        elif is_alike:
            return log
        try:
            return self._read(read_clicks, path, replace(columns, **wanted))
        except ColumnsError as error:
            raise UsageError(f"{log.source} needs the columns that the model is trained on. {error}") from None

    def _raw_ids(self, file: Clicks) -> dict[Feature, pa.Array]:
        names = feature_names([*file.categorical_names, *file.bags])
        found = [(ids, False) for ids in file.vocabularies]
        found += [(bag.ids, bag.weights is not None) for bag in file.bags.values()]
        return {
            Feature(name, None, CLICK_GROUP, weighted): ids for name, (ids, weighted) in zip(names, found, strict=True)
        }

    def _ordered_columns(self) -> dict[str, list[str]]:
        return dict(self._trained_on.columns) if self._trained_on else _columns_of(self._main)

    def _warn_of_one_outcome(self, file: Split, rows: range, split: str) -> None:
        log = self._files[file]
        labels = log.labels.reshape(len(log.labels), -1)[rows.start : rows.stop]
        blocks = (labels[start : start + _LABELS_READ_AT_ONCE] for start in range(0, len(rows), _LABELS_READ_AT_ONCE))
        warn_of_one_outcome(blocks, log.label_names, f"The {len(rows):,} {split} rows of {log.source}", "click")

    @cached_property
    def _splits(self) -> dict[Split, tuple[Split, range]]:
        """Each one's file, and its rows there."""
        rows, none = len(self._main.dense), ("train", range(0))
        splits: dict[Any, Any] = dict.fromkeys(("train", "val", "test", "predict"), none)
        if self._predicting:
            return splits | {"predict": ("train", range(rows))}
        shares = (0 if self.val_path else self.val_share), (0 if self.test_path else self.test_share)
        val, test = (max(1, round(rows * share)) if share else 0 for share in shares)
        train = rows - val - test
        if train < 1:
            raise UsageError(
                f"Of the {rows} rows of {self._main.source}, none is left to train on. Lower data.val_share."
            )
        parts = {"train": range(train), "val": range(train, train + val), "test": range(train + val, rows)}
        splits |= {split: ("train", part) for split, part in parts.items()}
        return splits | {split: (split, range(len(self._files[split].dense))) for split in self._own_paths()}


def _without_unknown(keyed: KeyedJaggedTensor) -> KeyedJaggedTensor:
    """An id that the model does not know is left out of the sum, and so reads as zeros."""
    ids, lengths, weights = keyed.values().numpy(), keyed.lengths().numpy(), keyed.weights_or_none()
    known = ids != UNKNOWN
    lengths -= np.bincount(lengths.cumsum().searchsorted(np.flatnonzero(~known), "right"), minlength=len(lengths))
    by_feature = lengths.reshape(len(keyed.keys()), -1)
    parts = np.split(ids[known], by_feature.sum(axis=1).cumsum()[:-1])
    features = dict(zip(keyed.keys(), zip(by_feature, parts, strict=True), strict=True))
    return keyed_ids(features, None if weights is None else weights.numpy()[known])


def _columns_of(log: Clicks) -> dict[str, list[str]]:
    found = {"label": log.label_names, "dense": log.dense_names, "categorical": log.categorical_names, "bags": log.bags}
    return {role: list(names) for role, names in found.items()}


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

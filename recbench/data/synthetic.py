"""Seeded synthetic data. Its labels follow a noisy rule, so that a model that works shows it."""

from copy import copy
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
import psutil
import torch
from scipy.special import expit
from torchrec import KeyedJaggedTensor

from recbench.data.batch import ClickBatch, Holdout, SequenceBatch, keyed_ids, unfilled_ids
from recbench.data.module import RecData, Split
from recbench.data.schema import ACTION, ITEM, ClickSchema, Feature, SequenceSchema
from recbench.data.workloads.distribution import Distribution
from recbench.errors import UsageError, require_at_least

_MAX_TASKS = 32
_SAMPLES_WEIGHED = 256
_MEAN_SECONDS_BETWEEN_ITEMS = 3600
_ONE_ID = Distribution(min=1, max=1)


class SyntheticData(RecData):
    thread_safe = True

    def __init__(self, batches: int = 100, eval_batches: int = 0, **kwargs: Any) -> None:
        """Batches drawn afresh for each rank, epoch and position.

        Args:
            batches: Training batches in an epoch, on each rank.
            eval_batches: Validation batches, and test batches, on each rank.
        """
        super().__init__(**kwargs)
        require_at_least(1, batches=batches)
        require_at_least(0, eval_batches=eval_batches)
        self.batches = batches
        self.eval_batches = eval_batches

    def batch_count(self, split: Split) -> int:
        return self.batches if split == "train" else self.eval_batches

    def require_room(self) -> None:
        """By a small batch's bytes. The kernel may grant each array of a batch that is too large, and then kill."""
        if self.batch_size <= _SAMPLES_WEIGHED**2:
            return
        small = copy(self)
        small.batch_size = _SAMPLES_WEIGHED
        each, memory = small.batch("train", 0, 0).nbytes() // _SAMPLES_WEIGHED, psutil.virtual_memory().total
        if each * self.batch_size > memory:
            raise UsageError(
                f"data.batch_size is {self.batch_size}, but a sample takes {each:,} bytes, so this machine's "
                f"{memory / 2**30:,.0f} GiB of memory hold at most {memory // each:,}. Lower it."
            )

    def rng(self, split: Split, epoch: int, index: int) -> np.random.Generator:
        epoch = epoch if split == "train" else 0
        return np.random.default_rng([self.seed, get_args(Split).index(split), epoch, index, self.rank])


@dataclass(frozen=True)
class FeatureGroup:
    """Features that are alike.

    Args:
        ids: The distribution of their ids.
        lengths: The distribution of the number of ids in a bag. Leave it out for one id.
        count: How many such features there are, named NAME_0, NAME_1, ...; a single one is named NAME.
        weighted: Whether each id comes with a weight.
        group: The entry of model.tables that serves them, if it is not NAME. Several groups can share one.
    """

    ids: Distribution
    lengths: Distribution | None = None
    count: int = 1
    weighted: bool = False
    group: str | None = None

    def __post_init__(self) -> None:
        require_at_least(1, count=self.count)

    def names(self, group: str) -> list[str]:
        return [group] if self.count == 1 else [f"{group}_{number}" for number in range(self.count)]


class SyntheticClicks(SyntheticData):
    def __init__(self, features: dict[str, FeatureGroup], dense: int = 13, **kwargs: Any) -> None:
        """Click logs for DLRM. A click is likelier with a large sum of the dense features.

        Args:
            features: The sparse features, by group.
            dense: The number of dense features.
        """
        super().__init__(**kwargs)
        require_at_least(1, dense=dense)
        if not features:
            raise UsageError("data.features is empty. Add at least one group of sparse features.")
        self.features = features
        self.dense = dense

    def describe(self) -> ClickSchema:
        self.require_room()
        features = tuple(
            Feature(name, group.ids.max + 1, group.group or group_name, group.weighted)
            for group_name, group in self.features.items()
            for name in group.names(group_name)
        )
        return ClickSchema(features, self.dense)

    def batch(self, split: Split, epoch: int, index: int) -> ClickBatch:
        rng = self.rng(split, epoch, index)
        dense = rng.standard_normal((self.batch_size, self.dense), dtype=np.float32)
        clicks = rng.random(self.batch_size) < expit(2 * dense.sum(axis=1) / self.dense**0.5 - 1)
        return ClickBatch(
            ids=self._bags(rng, weighted=False),
            weighted_ids=self._bags(rng, weighted=True),
            dense=torch.from_numpy(dense),
            labels=torch.from_numpy(clicks).float(),
        )

    def _bags(self, rng: np.random.Generator, weighted: bool) -> KeyedJaggedTensor | None:
        laws = {
            name: (group.lengths or _ONE_ID, group.ids)
            for group_name, group in self.features.items()
            if group.weighted == weighted
            for name in group.names(group_name)
        }
        if not laws:
            return None
        if all(lengths.family == "constant" for lengths, _ in laws.values()):  # So the ids can be drawn in place.
            sizes = {name: lengths.min for name, (lengths, _) in laws.items()}
            counts = {name: size * self.batch_size for name, size in sizes.items()}
            keyed, parts = unfilled_ids(counts, np.array([*sizes.values()], np.int32).repeat(self.batch_size))
            for (_, ids), part in zip(laws.values(), parts, strict=True):
                ids.fill(rng, part, compiled=True)
        else:
            bags = {}
            for name, (lengths, ids) in laws.items():
                drawn = lengths.sample(rng, self.batch_size, compiled=True)
                bags[name] = drawn, ids.sample(rng, drawn.sum(), compiled=True)
            keyed = keyed_ids(bags)
        if weighted:
            keyed._weights = torch.from_numpy(rng.random(len(keyed.values()), dtype=np.float32))
        return keyed


class SyntheticSequences(SyntheticData):
    def __init__(
        self,
        lengths: Distribution,
        items: Distribution,
        actions: Distribution | None = None,
        context: dict[str, Distribution] | None = None,
        candidates: Distribution | None = None,
        tasks: int = 1,
        **kwargs: Any,
    ) -> None:
        """User histories for HSTU. A label is a hash of the item's id, with a quarter of its bits flipped.

        Args:
            lengths: The distribution of the number of items in a history, before actions are interleaved.
            items: The distribution of item ids.
            actions: The distribution of action ids. With it, each item is followed by an action token.
            context: The contextual features, and the distribution of each one's ids.
            candidates: The distribution of the number of candidates that follow a history.
            tasks: Labels for each item or candidate.
        """
        super().__init__(**kwargs)
        if not 1 <= tasks <= _MAX_TASKS:
            raise UsageError(f"data.tasks must lie from 1 to {_MAX_TASKS}, not {tasks}.")
        self.context = context or {}
        if {ITEM, ACTION} & set(self.context):
            raise UsageError(f"A contextual feature cannot be named {ITEM!r} or {ACTION!r}. Rename it.")
        self.per_item = {ITEM: items, ACTION: actions} if actions else {ITEM: items}
        self.lengths = lengths
        self.candidates = candidates
        self.tasks = tasks

    def describe(self) -> SequenceSchema:
        self.require_room()
        return SequenceSchema(
            features=tuple(Feature(name, ids.max + 1) for name, ids in (self.context | self.per_item).items()),
            max_items=self.lengths.max + (self.candidates.max if self.candidates else 0),
            candidates=self.candidates is not None,
            tasks=self.tasks,
            timestamps=True,
        )

    def batch(self, split: Split, epoch: int, index: int) -> SequenceBatch:
        rng, size = self.rng(split, epoch, index), self.batch_size
        histories = self.lengths.sample(rng, size)
        candidates = (self.candidates or Distribution(max=0)).sample(rng, size)
        counts = histories + candidates
        features = {name: (np.ones_like(counts), ids.sample(rng, size)) for name, ids in self.context.items()}
        for name, ids in self.per_item.items():
            features[name] = counts, ids.sample(rng, counts.sum(), compiled=True)

        items = features[ITEM][1]
        is_candidate = np.arange(len(items)) >= np.repeat(counts.cumsum() - candidates, counts)
        holdout = None
        if split != "train":
            seen = np.stack([np.repeat(np.arange(size), counts), items])
            holdout = Holdout(torch.from_numpy(self.per_item[ITEM].sample(rng, size)), torch.from_numpy(seen))
        return SequenceBatch.of(
            keyed_ids(features),
            counts,
            candidates,
            labels=self._labels(rng, items[is_candidate] if self.candidates else items),
            timestamps=torch.from_numpy(rng.geometric(1 / _MEAN_SECONDS_BETWEEN_ITEMS, len(items)).cumsum()),
            holdout=holdout,
        )

    def _labels(self, rng: np.random.Generator, items: np.ndarray) -> torch.Tensor:
        hashed = (items + 1) * 0x2545F4914F6CDD1D >> 32
        flips = np.bitwise_and(*rng.integers(0, 2**self.tasks, (2, len(items))))
        return torch.from_numpy((hashed ^ flips) & (2**self.tasks - 1))

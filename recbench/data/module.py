"""The base of every data source: Lightning's loaders from a function of position, and the shape of what they gave."""

import gc
import hashlib
import numbers
import os
import warnings
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from inspect import ismethod
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
import pyarrow as pa
import torch
import torch.distributed as dist
from lightning.pytorch import LightningDataModule
from torch.utils.data import DataLoader, DistributedSampler
from torchrec import JaggedTensor, KeyedJaggedTensor

from recbench.data.batch import Batch
from recbench.data.checks import TableRows, check_batch, check_ids, in_schema_order
from recbench.data.distinct import Groups, with_distinct_ids
from recbench.data.files.cache import Unchecked, check_together
from recbench.data.loader import Batches, SlotLoader
from recbench.data.schema import Schema
from recbench.data.vocabulary import Vocabulary
from recbench.data.workloads.fitting import Skew
from recbench.errors import UsageError, require_at_least
from recbench.records import INPUTS_ARTIFACT

Split = Literal["train", "val", "test", "predict"]

# A run's workload is described from this many batches, or from fewer that have this many ids.
_BATCHES_DESCRIBED = 8
_IDS_DESCRIBED = 10_000_000

_has_workers = False
"""Whether this process has made a loader that forks."""


class RecData(LightningDataModule, ABC):
    thread_safe: ClassVar[bool] = False
    """Whether several threads may call `batch` at once, to make a pool sooner."""
    predicted_split: ClassVar[Split] = "test"
    """What `predict` goes through."""

    _table_rows: TableRows | None = None

    def __init__(
        self,
        batch_size: int,
        seed: int = 0,
        workers: int = 0,
        persistent_workers: bool = True,
        pool: int | None = None,
    ) -> None:
        """A source of batches. Subclasses give `describe`, `batch_count` and `batch`.

        Args:
            batch_size: Samples in a batch, on each rank.
            seed: The same seed gives the same batches, whatever the model, pipeline or workers.
            workers: Loader processes for each rank. With 0, the training process makes the batches.
            persistent_workers: Keep those processes between epochs.
            pool: Make this many training batches before training, and replay them in turn.
        """
        super().__init__()
        for name, value in {"batch_size": batch_size, "seed": seed}.items():
            if not isinstance(value, numbers.Integral):
                raise UsageError(f"{name} must be a whole number, not {value!r}.")
        require_at_least(1, batch_size=batch_size, pool=pool)
        require_at_least(0, seed=seed, workers=workers)
        if pool and workers:
            raise UsageError("A pool is made before training, so workers would only idle. Set data.workers to 0.")
        self.batch_size = batch_size
        self.seed = seed
        self.workers = workers
        self.persistent_workers = persistent_workers
        self.pool = pool

    @abstractmethod
    def describe(self) -> Schema:
        """What the batches hold. Raise UsageError here for data that cannot be read."""

    @abstractmethod
    def batch_count(self, split: Split) -> int:
        """Batches in an epoch, which must be the same on every rank. 0 if there is no such split."""

    @abstractmethod
    def batch(self, split: Split, epoch: int, index: int) -> Batch:
        """This rank's batch. The same arguments must give the same batch."""

    def check_batch_size(self) -> None:
        """Before training. Warn here, or raise UsageError, if the data cannot give batches of that size."""

    def match_model(self, stage: str, tables: TableRows, trained_on: Vocabulary | None, format_1: bool) -> None:
        """Before each stage: the tables that will take the ids, and what their rows stand for if they are trained.

        With `format_1`, they are trained, but come from a checkpoint that does not say on what.
        """
        self._table_rows = tables

    def id_vocabulary(self) -> Vocabulary | None:
        """For checkpoints to carry. None if the batches' ids mean the same in any data."""
        return None

    @property
    def training_digest(self) -> str | None:
        """Tells a run that resumes from one that trains on with other data. None if they cannot be told apart."""
        return None

    def reads(self, path: Path) -> bool:
        return False

    def prediction_keys(self, index: int) -> dict[str, pa.Array]:
        """Columns that say what each prediction of this rank's batch is for."""
        return {}

    def how_it_was_read(self) -> list[str]:
        """What each run prints, a text for each file."""
        return []

    def check_first_batch(self, split: Split) -> None:
        schema, batch = self.schema, self.batch(split, 0, 0)
        try:
            check_batch(batch, schema)
        except UsageError as error:
            raise UsageError(f"The first {split} batch of {type(self).__name__} is wrong: {error}") from None
        check_ids(batch, schema, self._table_rows or {})

    def checked_batch(self, split: Split, epoch: int, index: int) -> Batch:
        batch = self.batch(split, epoch, index)
        if self._table_rows is not None:
            batch = in_schema_order(batch, self.schema)
            check_ids(batch, self.schema, self._table_rows)
        return batch

    @cached_property
    def schema(self) -> Schema:
        return self.describe()

    @cached_property
    def ids_per_sample(self) -> dict[str, float]:
        """Each feature's mean in the first batch, for planning."""
        return self._ids_in_first_batch(())

    def looked_up_per_sample(self, distinct: Groups) -> dict[str, float]:
        """The same for a model that takes the distinct ids of those groups of features."""
        return self._ids_in_first_batch(distinct) if distinct else self.ids_per_sample

    def _ids_in_first_batch(self, distinct: Groups) -> dict[str, float]:
        splits: tuple[Split, ...] = ("train", "val", "test", self.predicted_split)
        split = next((split for split in splits if self.batch_count(split)), None)
        return mean_lengths(with_distinct_ids(self.batch(split, 0, 0), distinct)) if split else {}

    @property
    def rank(self) -> int:
        return self.trainer.global_rank if self.trainer else 0

    @property
    def ranks(self) -> int:
        return self.trainer.world_size if self.trainer else 1

    def batches_for(self, samples: int, what: str) -> int:
        """How many each rank gets, if they are dealt out evenly and none may be empty."""
        count = -(-samples // (self.batch_size * self.ranks))
        if samples < count * self.ranks:
            raise UsageError(
                f"The {samples} {what} cannot give each of {self.ranks} ranks {count} batches. "
                "Use fewer ranks, more data, or a larger data.batch_size."
            )
        return count

    def warn_of_a_short_batch(self, samples: int, what: str) -> None:
        if self.batch_size > samples:
            lack = f"data.batch_size is {self.batch_size}, but there are only {samples} {what}"
            warnings.warn(f"{lack}, so an epoch is one smaller batch.", stacklevel=1)

    def is_cache_sound(self, unchecked: Unchecked | None) -> bool:
        """For `setup`, which all ranks call once they have met."""
        return self.ranks == 1 or check_together(unchecked, self.rank, _gather)

    def train_dataloader(self) -> DataLoader:
        return self._loader("train")

    def val_dataloader(self) -> DataLoader | list:
        return self._loader("val") if self.batch_count("val") else []

    def test_dataloader(self) -> DataLoader | list:
        return self._loader("test") if self.batch_count("test") else []

    def predict_dataloader(self) -> DataLoader:
        return self._loader(self.predicted_split)

    def check_loader(self, loader: object) -> None:
        """Of one that the Trainer was given beside this source, to which alone the model's ids have been told."""
        batches, own = getattr(loader, "dataset", None), self.id_vocabulary()
        if own and isinstance(batches, Batches) and (other := batches.data.id_vocabulary()) and other.ids != own.ids:
            raise UsageError("This loader's log numbers its ids for itself. Give the log to the Trainer as datamodule.")

    def run_artifacts(self) -> dict[str, Any]:
        count = min(_BATCHES_DESCRIBED, self.batch_count("train"), self.pool or _BATCHES_DESCRIBED)
        workload = _describe_workload(self.batch("train", 0, index) for index in range(count))
        return {"workload": workload, INPUTS_ARTIFACT: {"datasets": self.mlflow_inputs(workload)}}

    def mlflow_inputs(self, workload: dict[str, Any]) -> list[dict[str, Any]]:
        """A source that is code has no content to digest but its schema, and what its first batches held."""
        digest = hashlib.sha256(repr((self.schema, self.seed, workload)).encode()).hexdigest()[:16]
        source = {"tags": {"class": f"{type(self).__module__}.{type(self).__qualname__}"}}
        named = {"name": type(self).__name__, "digest": digest, "context": "training"}
        return [named | {"source_type": "code", "source": source, "profile": {"batches": self.batch_count("train")}}]

    def make_pool(self, size: int) -> Iterable[Batch]:
        """The first training batches, over as many epochs as that takes."""
        with ThreadPoolExecutor(torch.get_num_threads() if self.thread_safe else 1) as threads:
            yield from threads.map(
                lambda number: self.checked_batch("train", *divmod(number, self.batch_count("train"))), range(size)
            )

    def _loader(self, split: Split) -> DataLoader:
        global _has_workers
        _has_workers |= self.workers > 0
        count = self.batch_count(split)
        device = self.trainer.strategy.root_device if self.trainer else torch.device("cpu")
        pin = device.type == "cuda"
        make: Callable[[int, int], Batch] = partial(self.checked_batch, split)
        if self.pool and split == "train":
            make = partial(_replay, [each.pin_memory() if pin else each for each in self.make_pool(self.pool)], count)
            pin = False
        # A user's own method might keep a batch of ours, to give it again.
        is_ours = all(
            ismethod(each) and each.__module__.startswith("recbench.") for each in (self.batch, self.checked_batch)
        )
        return SlotLoader(
            Batches(self, make, device if pin else None, in_place=is_ours),
            batch_size=None,
            sampler=_Positions(count),
            num_workers=self.workers,
            persistent_workers=self.persistent_workers and self.workers > 0,
            multiprocessing_context="fork" if self.workers else None,
            pin_memory=pin and not self.workers,
            generator=torch.Generator(),  # Or starting the loader would shift dropout's random numbers.
        )


def _leave_garbage_to_parent() -> None:
    """A forked worker must not collect its parent's garbage: a CUDA tensor would abort it, and a process group hang it.

    A rank from the fork server meets none of these conditions, and so collects as a new process would.
    """
    if torch.cuda._is_in_bad_fork() or dist.is_initialized() or _has_workers:
        gc.freeze()


os.register_at_fork(after_in_child=_leave_garbage_to_parent)


def _gather(own: Any) -> list[Any]:
    gathered = [None] * dist.get_world_size()
    dist.all_gather_object(gathered, own)
    return gathered


def _replay(pool: list[Batch], batches_per_epoch: int, epoch: int, index: int) -> Batch:
    return pool[(epoch * batches_per_epoch + index) % len(pool)]


class _Positions(DistributedSampler):
    """Yields (epoch, index), since persistent workers would not see an epoch set on the data set.

    It is a DistributedSampler so that Lightning does not split the batches across ranks a second time.
    """

    def __init__(self, count: int) -> None:
        super().__init__(range(count), num_replicas=1, rank=0, shuffle=False)  # type: ignore[arg-type]
        self._start = 0

    def go_to(self, epoch: int, index: int) -> None:
        """So that a resumed run does not make the batches that it skips."""
        self.epoch, self._start = epoch, index

    def __iter__(self) -> Iterator[tuple[int, int]]:
        return ((self.epoch, index) for index in range(self._start, len(self)))


def mean_lengths(batch: Batch) -> dict[str, float]:
    return {
        name: count / ids.stride()
        for ids in _id_fields(batch)
        for name, count in zip(ids.keys(), ids.length_per_key(), strict=True)
    }


def _describe_workload(batches: Iterable[Batch]) -> dict[str, Any]:
    """Each feature's length percentiles, key skew and share of distinct ids, as they were really generated or read."""
    features, described, id_count = defaultdict(list), 0, 0
    for batch in batches:
        described += 1
        for ids in _id_fields(batch):
            id_count += len(ids.values())
            for name, feature in ids.to_dict().items():
                features[name].append(feature)
        if id_count >= _IDS_DESCRIBED:
            break
    return {
        "batches_described": described,
        "features": {name: _describe_feature(parts) for name, parts in features.items()},
    }


def _describe_feature(batches: list[JaggedTensor]) -> dict[str, float]:
    lengths = np.concatenate([batch.lengths().numpy() for batch in batches])
    ids = [batch.values().numpy() for batch in batches]
    description = {
        "length_mean": lengths.mean(),
        **{f"length_p{percent}": np.percentile(lengths, percent) for percent in (50, 90, 99)},
        "length_max": lengths.max(),
    }
    if total := lengths.sum():
        counts = np.unique(np.concatenate(ids), return_counts=True)[1]
        description["top_1_percent_share"] = Skew.of(counts).top_shares[1]
        description["unique_share"] = sum(len(pd.unique(part)) for part in ids) / total
    return {name: round(float(value), 4) for name, value in description.items()}


def _id_fields(batch: Batch) -> list[KeyedJaggedTensor]:
    return [ids for ids in (batch.ids, batch.weighted_ids) if ids is not None and ids.stride()]

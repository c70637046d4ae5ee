"""Batches, in the form that TorchRec's pipelines move between devices, and as samples that can be sent one by one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recbench.data.schema import SequenceSchema
from recbench.errors import UsageError
from recbench.records import span


@dataclass
class TensorBundle(Pipelineable):
    """A dataclass whose tensors move together. Its NumPy arrays stay on the host."""

    def to(
        self, device: torch.device, non_blocking: bool = False, data_copy_stream: torch.Stream | None = None
    ) -> Self:
        """With `data_copy_stream`, it copies on that stream into memory of the current one.

        The copy stream then needs no pool of its own in the caching allocator.
        """
        if data_copy_stream is None:
            return self._map(lambda part: part.to(device, non_blocking=non_blocking))
        copies: list[tuple[Any, Any]] = []
        moved = self._allocate(device, copies)
        data_copy_stream.wait_stream(torch.accelerator.current_stream(device))  # It may still be using that memory.
        with data_copy_stream:
            for target, source in copies:
                target.copy_(source, non_blocking=non_blocking)
        return moved

    def pin_memory(self) -> Self:
        return self._map(lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        for part in self._movable().values():
            part.record_stream(stream)

    def nbytes(self) -> int:
        """Of its tensors and ids, without the ids' lengths and weights."""
        parts = [part.values() if isinstance(part, KeyedJaggedTensor) else part for part in self._movable().values()]
        return sum(part.nbytes() if isinstance(part, TensorBundle) else part.nbytes for part in parts)

    def _allocate(self, device: torch.device, copies: list[tuple[Any, Any]]) -> Self:
        def allocate(part: Any) -> Any:
            if isinstance(part, TensorBundle):
                return part._allocate(device, copies)
            empty_like: Any = KeyedJaggedTensor.empty_like if isinstance(part, KeyedJaggedTensor) else torch.empty_like
            copies.append((empty_like(part, device=device), part))
            return copies[-1][0]

        return self._map(allocate)

    def _movable(self) -> dict[str, Any]:
        return {name: part for name, part in vars(self).items() if isinstance(part, Tensor | Pipelineable)}

    def _map(self, change: Callable[[Any], Any]) -> Self:
        return replace(self, **{name: change(part) for name, part in self._movable().items()})


@dataclass(kw_only=True)
class Batch(TensorBundle):
    ids: KeyedJaggedTensor | None
    """The plain features."""
    weighted_ids: KeyedJaggedTensor | None = None
    blanks: KeyedJaggedTensor | None = None
    """For some features of sequences, a 1 for each id that only holds a place, and reads as zeros."""

    def to(self, *args: Any, **kwargs: Any) -> Self:
        with span("copy"):
            return super().to(*args, **kwargs)


@dataclass(kw_only=True)
class ClickBatch(Batch):
    dense: Tensor
    """[samples, dense features]"""
    labels: Tensor
    """[samples], or [samples, tasks] if there are several: 0.0 or 1.0"""
    weights: Tensor | None = None
    """[samples]: how much each counts, in the loss and in the quality."""


@dataclass
class Holdout(TensorBundle):
    """What retrieval is judged on. The model never sees it."""

    items: Tensor
    """[sequences]: the item that came next, or -1 for one that the model does not know."""
    seen: Tensor
    """[2, pairs]: sequence and item, for all that its user saw before, even beyond the length limit."""


@dataclass(kw_only=True)
class SequenceBatch(Batch):
    item_counts: Tensor
    """[sequences]: history and candidates together."""
    candidate_counts: Tensor
    """[sequences]: how many of the last items are candidates."""
    host_item_counts: np.ndarray
    host_candidate_counts: np.ndarray
    """Host copies, so that sizes and FLOPs are known without waiting for the device."""
    labels: Tensor | None = None
    """One bit a task, for each candidate; for each item, if the data has no candidates."""
    timestamps: Tensor | None = None
    """[items], in seconds."""
    holdout: Holdout | None = None
    item_means: Tensor | None = None
    """[candidates, tasks]: each one's mean rating in training, as a baseline for ranking. The model never sees it."""

    def __post_init__(self) -> None:
        if self.ids is not None and not self.ids.stride():  # TorchRec cannot look up no sequences, but an empty one.
            for name, ids in _keyed(self).items():
                setattr(self, name, keyed_ids(dict.fromkeys(ids.keys(), (np.zeros(1, np.int32), np.zeros(0, int)))))

    @classmethod
    def of(
        cls,
        ids: KeyedJaggedTensor,
        item_counts: np.ndarray,
        candidate_counts: np.ndarray | None = None,
        **rest: Any,
    ) -> Self:
        if candidate_counts is None:
            candidate_counts = np.zeros_like(item_counts)
        return cls(
            ids=ids,
            item_counts=torch.from_numpy(item_counts),
            candidate_counts=torch.from_numpy(candidate_counts),
            host_item_counts=item_counts,
            host_candidate_counts=candidate_counts,
            **rest,
        )


def keyed_ids(
    features: Mapping[str, tuple[np.ndarray, np.ndarray]], weights: np.ndarray | None = None
) -> KeyedJaggedTensor:
    """Join each feature's (lengths, ids). The sizes are filled in now, as the device would need a sync."""
    for name, parts in features.items():
        if wrong := [dtype for part in parts if (dtype := np.asarray(part).dtype).kind not in "iub"]:
            raise UsageError(f"The lengths and the ids of the feature {name!r} must be integers, not {wrong[0]}.")
    return KeyedJaggedTensor(
        keys=list(features),
        lengths=torch.from_numpy(np.concatenate([lengths for lengths, _ in features.values()], dtype=np.int32)),
        values=torch.from_numpy(np.concatenate([ids for _, ids in features.values()], dtype=np.int64)),
        weights=None if weights is None else torch.from_numpy(weights),
        length_per_key=[len(ids) for _, ids in features.values()],
    ).sync()


@dataclass(frozen=True)
class Ragged:
    """A table whose cells are lists."""

    lengths: np.ndarray
    """[rows, columns]"""
    values: np.ndarray
    """The cells end to end, row by row."""

    def transposed(self, order: np.ndarray | slice = slice(None)) -> Self:
        """With the columns, in that order, as its rows."""
        starts = (self.lengths.cumsum() - self.lengths.ravel()).reshape(self.lengths.shape)
        lengths = self.lengths.T[order]
        return type(self)(lengths, self.values[ranges(starts.T[order].ravel(), lengths.ravel())])

    def rows(self) -> list[tuple[np.ndarray, np.ndarray]]:
        return list(zip(self.lengths, np.split(self.values, self.lengths.sum(axis=1).cumsum()[:-1]), strict=True))


def take_apart(batch: SequenceBatch, schema: SequenceSchema) -> Ragged:
    """The batch as plain integers, with a row for each field and a column for each sample."""
    if len(fields(batch)) > len(fields(SequenceBatch)) or batch.weighted_ids is not None or batch.ids is None:
        raise UsageError("The balancer moves only the unweighted fields of a SequenceBatch. Remove model.balance.")
    items, candidates = batch.host_item_counts, batch.host_candidate_counts
    ones = np.ones_like(items)
    parts = [(ones, items), (ones, candidates)]
    for keyed in _keyed(batch).values():
        parts += [(ids.lengths().numpy()[: len(items)], ids.values().numpy()) for ids in keyed.to_dict().values()]
    if batch.labels is not None:
        parts.append((candidates if schema.candidates else items, batch.labels.numpy()))
    if batch.timestamps is not None:
        parts.append((items, batch.timestamps.numpy()))
    return Ragged(np.array([lengths for lengths, _ in parts], np.int64), np.concatenate([_bits(x) for _, x in parts]))


def put_together(table: Ragged, like: SequenceBatch) -> SequenceBatch:
    """Undoes `take_apart`, for any samples with the fields of `like`."""
    rows = iter(table.rows())
    items, candidates = next(rows)[1], next(rows)[1]
    keyed = {field: keyed_ids({name: next(rows) for name in ids.to_dict()}) for field, ids in _keyed(like).items()}
    given = {name: field for name in ("labels", "timestamps") if (field := getattr(like, name)) is not None}
    rest = {name: _from_bits(next(rows)[1], field.dtype) for name, field in given.items()}
    return type(like).of(keyed.pop("ids"), items, candidates, **keyed, **rest)


def _keyed(batch: SequenceBatch) -> dict[str, KeyedJaggedTensor]:
    return {name: ids for name in ("ids", "blanks") if (ids := getattr(batch, name)) is not None}


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges [start, start + count), end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64).view(np.int64) if values.dtype.kind == "f" else values.astype(np.int64, copy=False)


def _from_bits(bits: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(bits.view(np.float64) if dtype.is_floating_point else bits).to(dtype)

"""Batches, in the form that TorchRec's pipelines move between devices, and as samples that can be sent one by one."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from recbench.data.packing import Packer, Place, buffer_of, empty_ids, note_copy, packed_size, transfer
from recbench.data.schema import SequenceSchema
from recbench.errors import UsageError
from recbench.records import span

_KEYED_TENSORS = ("_values", "_lengths", "_offsets", "_weights")
_OF_ITEMS = ("timestamps", "action_bits")


@dataclass
class TensorBundle(Pipelineable):
    """A dataclass whose tensors move together, in one buffer. Its NumPy arrays stay on the host.

    A part that cannot lie in a buffer, such as a sparse tensor or a Pipelineable of another kind, moves by itself.
    """

    def to(
        self, device: torch.device, non_blocking: bool = False, data_copy_stream: torch.Stream | None = None
    ) -> Self:
        """With `data_copy_stream`, it copies on that stream into memory of the current one.

        The copy stream then needs no pool of its own in the caching allocator.
        """
        device, tensors = torch.device(device), self._parts()[0]
        buffer = buffer_of(tensors)
        if buffer is None and device.type == "cuda" and tensors and all(tensor.is_cpu for tensor in tensors):
            return TensorBundle.to(self._packed(pin=True), device, non_blocking, data_copy_stream)
        note_copy(device, data_copy_stream)

        def move_alone(part: Any) -> Any:
            if data_copy_stream is None:
                return part.to(device, non_blocking=non_blocking)
            with data_copy_stream:
                part = part.to(device, non_blocking=non_blocking)
            part.record_stream(torch.accelerator.current_stream(device))
            return part

        if buffer is None or buffer.device == device:
            return self._map(move_alone, move_alone)
        moved = transfer(buffer, device, non_blocking, data_copy_stream)
        return self._map(lambda tensor: Place.of(tensor).within(moved), move_alone)

    def pin_memory(self) -> Self:
        buffer = buffer_of(self._parts()[0])
        pinned = self if buffer is not None and buffer.is_pinned() else self._packed(pin=True)
        return pinned._map(lambda tensor: tensor, lambda part: part.pin_memory())

    def record_stream(self, stream: torch.Stream) -> None:
        tensors, others = self._parts()
        for part in (*{tensor.untyped_storage(): tensor for tensor in tensors}.values(), *others):
            part.record_stream(stream)

    def nbytes(self) -> int:
        """Of its tensors and ids, without the ids' lengths and weights."""
        parts = [part.values() if isinstance(part, KeyedJaggedTensor) else part for part in vars(self).values()]
        return sum(part.nbytes() for part in parts if isinstance(part, TensorBundle)) + sum(
            part.nbytes for part in parts if isinstance(part, Tensor)
        )

    def _packed(self, pin: bool = False) -> Self:
        """A copy whose tensors lie in one new buffer on the host."""
        size = packed_size(self._parts()[0])
        return self._map(Packer(torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=pin)).add)

    def _parts(self) -> tuple[list[Tensor], list[Any]]:
        """The tensors that can lie in a buffer, at any depth, and the parts that move by themselves."""
        tensors: list[Tensor] = []
        others: list[Any] = []
        self._map(tensors.append, others.append)
        return tensors, others

    def _map(self, change: Callable[[Any], Any], change_other: Callable[[Any], Any] = lambda part: part) -> Self:
        """A copy with both kinds of `_parts` changed. A Place counts as the tensor that it stands for."""
        mapped = self.__copy__()
        for name, part in vars(self).items():
            if part is None:
                continue
            if _is_packable(part):
                part = change(part)
            elif type(part) is KeyedJaggedTensor and part._inverse_indices is None:
                part = _map_keyed(part, change, change_other)
            elif isinstance(part, TensorBundle) and part._moves_as_one():
                part = part._map(change, change_other)
            elif isinstance(part, Tensor | Pipelineable):
                part = change_other(part)
            mapped.__dict__[name] = part
        return mapped

    def _moves_as_one(self) -> bool:
        """Not so for a class with a `to` of its own, which may copy its tensors in any way."""
        return type(self).to in (TensorBundle.to, Batch.to)

    def __copy__(self) -> Self:
        copied = object.__new__(type(self))
        copied.__dict__.update(vars(self))
        for name in getattr(self, "__slots__", ()):
            setattr(copied, name, getattr(self, name))
        return copied

    def __getstate__(self) -> object:
        """Unpacked, as `torch.save` refuses tensors of several types in one buffer."""
        tensors = [tensor for tensor in self._parts()[0] if isinstance(tensor, Tensor)]
        is_shared = len({tensor.untyped_storage() for tensor in tensors}) < len(tensors)
        return object.__getstate__(self._map(torch.clone) if is_shared else self)


def _is_packable(part: object) -> bool:
    if type(part) is Tensor:
        return part.layout is torch.strided and not (part.requires_grad or part.is_nested or part.is_quantized)
    return type(part) is Place


def _map_keyed(
    keyed: KeyedJaggedTensor, change: Callable[[Any], Any], change_other: Callable[[Any], Any]
) -> KeyedJaggedTensor:
    """It keeps the sizes that the host knows, but not the cached features, which are views of the old tensors."""
    mapped = object.__new__(KeyedJaggedTensor)
    state = vars(mapped)
    state.update(vars(keyed), _jt_dict=None)
    for name in _KEYED_TENSORS:
        if (tensor := state[name]) is not None:
            state[name] = change(tensor) if _is_packable(tensor) else change_other(tensor)
    return mapped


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
    action_bits: Tensor | None = None
    """[items]: a bit for each thing that the user did with it. Only DLRMv4 reads them, and not a candidate's."""
    distinct: Tensor | None = None
    """[groups, items], from `with_distinct_ids`: for each group of features, which of its ids are each item's."""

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
    lengths = np.concatenate([lengths for lengths, _ in features.values()], dtype=np.int32)
    keyed, targets = unfilled_ids({name: len(ids) for name, (_, ids) in features.items()}, lengths, weights)
    for target, (_, ids) in zip(targets, features.values(), strict=True):
        target[:] = ids
    return keyed


def by_feature(keyed: KeyedJaggedTensor | None) -> dict[str, tuple[np.ndarray, np.ndarray]]:
    """Undoes `keyed_ids`, on the host."""
    if keyed is None:
        return {}
    lengths = keyed.lengths().numpy().reshape(len(keyed.keys()), keyed.stride())
    ids = np.split(keyed.values().numpy(), keyed.offset_per_key()[1:-1])
    return dict(zip(keyed.keys(), zip(lengths, ids, strict=True), strict=True))


def unfilled_ids(
    counts: Mapping[str, int], lengths: np.ndarray, weights: np.ndarray | None = None
) -> tuple[KeyedJaggedTensor, list[np.ndarray]]:
    """With room for that many ids of each feature, and where to write them. `lengths` are all features', in int32."""
    keyed = KeyedJaggedTensor(
        keys=list(counts),
        lengths=torch.from_numpy(lengths),
        values=empty_ids(sum(counts.values())),
        weights=None if weights is None else torch.from_numpy(weights),
        length_per_key=list(counts.values()),
    ).sync()
    ids = keyed.values().numpy()
    return keyed, [ids[start:end] for start, end in pairwise(keyed.offset_per_key())]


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
    parts += [(items, field.numpy()) for name in _OF_ITEMS if (field := getattr(batch, name)) is not None]
    return Ragged(np.array([lengths for lengths, _ in parts], np.int64), np.concatenate([_bits(x) for _, x in parts]))


def put_together(table: Ragged, like: SequenceBatch) -> SequenceBatch:
    """Undoes `take_apart`, for any samples with the fields of `like`."""
    rows = iter(table.rows())
    items, candidates = next(rows)[1], next(rows)[1]
    keyed = {field: keyed_ids({name: next(rows) for name in ids.to_dict()}) for field, ids in _keyed(like).items()}
    given = {name: field for name in ("labels", *_OF_ITEMS) if (field := getattr(like, name)) is not None}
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

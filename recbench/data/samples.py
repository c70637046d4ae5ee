"""A training batch of sequences as plain integers, so that its samples can be sent one by one."""

from dataclasses import dataclass, fields
from typing import Self

import numpy as np
import torch

from recbench.data.batch import SequenceBatch, keyed_ids
from recbench.data.schema import SequenceSchema
from recbench.errors import UsageError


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
    """A row for each field, and a column for each sample."""
    if len(fields(batch)) > len(fields(SequenceBatch)) or batch.weighted_ids is not None or batch.ids is None:
        raise UsageError("The balancer moves only the unweighted fields of a SequenceBatch. Remove model.balance.")
    items, candidates = batch.host_item_counts, batch.host_candidate_counts
    ones = np.ones_like(items)
    parts = [(ones, items), (ones, candidates)]
    parts += [(ids.lengths().numpy()[: len(items)], ids.values().numpy()) for ids in batch.ids.to_dict().values()]
    if batch.labels is not None:
        parts.append((candidates if schema.candidates else items, batch.labels.numpy()))
    if batch.timestamps is not None:
        parts.append((items, batch.timestamps.numpy()))
    return Ragged(np.array([lengths for lengths, _ in parts], np.int64), np.concatenate([_bits(x) for _, x in parts]))


def put_together(table: Ragged, like: SequenceBatch) -> SequenceBatch:
    """Undoes `take_apart`, for any samples with the fields of `like`."""
    assert like.ids is not None
    rows = iter(table.rows())
    items, candidates = next(rows)[1], next(rows)[1]
    ids = keyed_ids({name: next(rows) for name in like.ids.keys()})  # noqa: SIM118
    given = {name: field for name in ("labels", "timestamps") if (field := getattr(like, name)) is not None}
    rest = {name: _from_bits(next(rows)[1], field.dtype) for name, field in given.items()}
    return type(like).of(ids, items, candidates, **rest)


def ranges(starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges [start, start + count), end to end."""
    return np.arange(counts.sum()) + np.repeat(starts - (counts.cumsum() - counts), counts)


def _bits(values: np.ndarray) -> np.ndarray:
    return values.astype(np.float64).view(np.int64) if values.dtype.kind == "f" else values.astype(np.int64, copy=False)


def _from_bits(bits: np.ndarray, dtype: torch.dtype) -> torch.Tensor:
    return torch.from_numpy(bits.view(np.float64) if dtype.is_floating_point else bits).to(dtype)

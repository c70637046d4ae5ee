"""Batches that have each id once, so that it is copied, routed, looked up and lifted once."""

from collections.abc import Mapping, Sequence
from copy import copy

import numpy as np
import pandas as pd
import torch
from torchrec import KeyedJaggedTensor

from recbench.data.batch import Batch, SequenceBatch, by_feature, keyed_ids

Groups = Sequence[tuple[str, ...]]
"""Features with an id for each item. Those of a group are read together, so its ids are distinct as tuples."""

_FIRST_CAPACITY = 2**15
"""Of the hash table. Left to pandas, it would have room for every item, and miss the cache."""


def with_distinct_ids(batch: Batch, groups: Groups) -> Batch:
    """For a batch on the host. A blank is distinct from the id that holds its place."""
    if not groups:
        return batch
    assert isinstance(batch, SequenceBatch)
    ids, blanks = by_feature(batch.ids), by_feature(batch.blanks)
    distinct = np.empty((len(groups), batch.host_item_counts.sum()), np.int32)
    items, kept = np.arange(distinct.shape[1]), dict[str, np.ndarray]()
    for names, numbers in zip(groups, distinct, strict=True):
        found, count = _numbered([each[name][1] for name in names for each in (ids, blanks) if name in each])
        numbers[:], examples = found, np.empty(count, np.int64)
        examples[found] = items
        kept |= dict.fromkeys(names, examples)

    batch = copy(batch)
    batch.ids, batch.blanks = _keeping(ids, kept), _keeping(blanks, kept) if blanks else None
    batch.distinct = torch.from_numpy(distinct)
    return batch


def _numbered(columns: list[np.ndarray]) -> tuple[np.ndarray, int]:
    """Each row's number among the distinct ones, and how many those are."""
    numbers, values = pd.factorize(columns[0], size_hint=_FIRST_CAPACITY)
    if len(columns) == 1:
        return numbers, len(values)
    rest, count = _numbered(columns[1:])
    return _numbered([numbers * count + rest])


def _keeping(features: dict[str, tuple[np.ndarray, np.ndarray]], kept: Mapping[str, np.ndarray]) -> KeyedJaggedTensor:
    """The ids that are kept belong to no sequence. They are dealt out evenly, which suits the tables' kernels best."""
    features = dict(features)
    for name in features.keys() & kept.keys():
        lengths, ids = features[name]
        features[name] = np.diff(np.arange(len(lengths) + 1) * len(kept[name]) // len(lengths)), ids[kept[name]]
    return keyed_ids(features)

"""The shape of a workload as it was really generated or read."""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import pandas as pd
from torchrec import JaggedTensor, KeyedJaggedTensor

from recbench.data.batch import Batch
from recbench.workloads.shape import Skew

_ENOUGH_IDS = 10_000_000


def mean_lengths(batch: Batch) -> dict[str, float]:
    return {
        name: count / ids.stride()
        for ids in _id_fields(batch)
        for name, count in zip(ids.keys(), ids.length_per_key(), strict=True)
    }


def describe_workload(batches: Iterable[Batch]) -> dict[str, Any]:
    """Each feature's length percentiles, key skew and share of distinct ids."""
    features, described, id_count = defaultdict(list), 0, 0
    for batch in batches:
        described += 1
        for ids in _id_fields(batch):
            id_count += len(ids.values())
            for name, feature in ids.to_dict().items():
                features[name].append(feature)
        if id_count >= _ENOUGH_IDS:
            break
    return {
        "batches_described": described,
        "features": {name: _describe_feature(parts) for name, parts in features.items()},
    }


def _id_fields(batch: Batch) -> list[KeyedJaggedTensor]:
    return [ids for ids in (batch.ids, batch.weighted_ids) if ids is not None and ids.stride()]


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

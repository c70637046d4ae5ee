"""The shape of a workload as it was really generated or read."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from torchrec import JaggedTensor

from recbench.data.batch import Batch


def describe_workload(batches: list[Batch]) -> dict[str, Any]:
    """Each feature's length percentiles, key skew and share of distinct ids."""
    features = defaultdict(list)
    for batch in batches:
        for ids in (batch.ids, batch.weighted_ids):
            for name, feature in (ids.to_dict() if ids is not None else {}).items():
                features[name].append(feature)
    return {
        "batches_described": len(batches),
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
        counts = np.sort(np.unique(np.concatenate(ids), return_counts=True)[1])
        description["top_1_percent_share"] = counts[-math.ceil(len(counts) / 100) :].sum() / total
        description["unique_share"] = sum(len(np.unique(part)) for part in ids) / total
    return {name: round(float(value), 4) for name, value in description.items()}

"""The rivals of the next item, in retrieval's softmax."""

from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from recbench.data import SequenceBatch, keyed_ids
from recbench.data.schema import ITEM

LARGEST_POOL = 4096


def sample_distinct(ids: Tensor, count: int) -> Tensor:
    """Indices into `ids`, with each distinct id equally likely. Unlike `unique`, it needs no sync."""
    ordered, order = ids.sort(stable=True)
    distinct_so_far = F.pad(ordered[1:] != ordered[:-1], (1, 0)).cumsum(0)
    drawn = torch.randint(2**62, (count,), device=ids.device) % (distinct_so_far[-1] + 1)
    return order[torch.searchsorted(distinct_so_far, drawn)]


def with_pool(batch: SequenceBatch, item_count: int, rng: np.random.Generator) -> SequenceBatch:
    """Appends the catalogue to the batch's item ids, or a uniform sample of a large one.

    The tables take it for one more sequence, so it is pipelined and trained with the rest. The encoder never sees it.
    """
    assert batch.ids is not None
    pool = np.arange(item_count) if item_count <= LARGEST_POOL else rng.integers(item_count, size=LARGEST_POOL)
    features = {}
    for name, ids in batch.ids.to_dict().items():
        added = pool if name == ITEM else pool[:0]
        features[name] = np.append(ids.lengths().numpy(), len(added)), np.append(ids.values().numpy(), added)
    return replace(batch, ids=keyed_ids(features))

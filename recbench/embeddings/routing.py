"""Sends each id of a dynamic table to the rank that owns it."""

from typing import Any

import torch
import torch.distributed as dist
from torchrec import KeyedJaggedTensor
from torchrec.distributed.sharding.rw_sharding import RwSparseFeaturesDist

from recbench.embeddings.hashing import owner_rank


class HashedRouting(RwSparseFeaturesDist):
    """TorchRec's row-wise exchange, with the rank chosen by hash and the ids left as they are."""

    def __init__(self, group: dist.ProcessGroup, features: int, device: torch.device) -> None:
        super().__init__(group, features, feature_hash_sizes=[0] * features, device=device)

    def forward(self, features: KeyedJaggedTensor) -> Any:
        ranks = self._world_size
        if ranks == 1:
            return self._dist(features)
        ids, lengths, weights = features.values(), features.lengths(), features.weights_or_none()
        owners = owner_rank(ids, ranks)
        order = owners.argsort(stable=True)
        self.unbucketize_permute_tensor = order.argsort()

        bags = torch.repeat_interleave(lengths, output_size=len(ids))
        routed_lengths = lengths.new_zeros(ranks * len(lengths))
        routed_lengths.index_add_(0, owners * len(lengths) + bags, lengths.new_ones(len(ids)))
        routed = KeyedJaggedTensor(
            keys=features.keys() * ranks,
            values=ids[order],
            weights=None if weights is None else weights[order],
            lengths=routed_lengths,
            stride=features.stride(),
        )
        return self._dist(routed)

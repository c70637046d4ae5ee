"""Dynamic tables: TorchRec's row-wise collections, with ids mapped to rows just before the lookup.

Mapping there, and not in the input distribution that pipelines run ahead, means that the previous batch's
update is already done. So no row is evicted while in use, and every pipeline computes the same.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torchrec import EmbeddingBagCollection, EmbeddingCollection, KeyedJaggedTensor
from torchrec.distributed.embedding import ShardedEmbeddingCollection
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.embeddingbag import ShardedEmbeddingBagCollection

from recbench.embeddings.id_map import IdMap
from recbench.embeddings.routing import HashedRouting
from recbench.embeddings.shards import Shard


class DynamicSequences(EmbeddingCollection):
    """Describes dynamic tables to the planner. Only its sharded form is run."""


class DynamicBags(EmbeddingBagCollection):
    """The same, for pooled lookups."""


class DynamicShard:
    """This rank's part of a dynamic table. Its last row stays zero, for ids that evaluation does not find."""

    def __init__(self, shard: Shard) -> None:
        self.shard = shard
        self.id_map = IdMap(shard.spec.name, len(shard.weights) - 1, shard.weights.device)
        shard.weights.zero_()

    def rows_of(self, ids: Tensor, insert: bool) -> Tensor:
        if not insert:
            rows = self.id_map.find(ids)
            return torch.where(rows < 0, self.id_map.capacity, rows)
        assignment = self.id_map.assign(ids)
        if len(assignment.new_ids):
            self.shard.reset(assignment.new_rows, assignment.new_ids)
        return assignment.rows


class ShardedDynamic:
    """What the two sharded collections below add to TorchRec's."""

    # From the TorchRec class that this is mixed into.
    training: bool
    _env: Any
    _device: torch.device
    _input_dists: list[Any]
    _feature_splits: list[int]

    def adopt(self, shards: Iterable[Shard]) -> None:
        self.dynamic_shards = {shard.spec.name: DynamicShard(shard) for shard in shards}

    def _create_input_dist(self, *args: Any, **kwargs: Any) -> None:
        super()._create_input_dist(*args, **kwargs)  # type: ignore[misc]
        (features,) = self._feature_splits
        self._input_dists[:] = [HashedRouting(self._env.process_group, features, self._device)]

    def compute(self, ctx: Any, dist_input: KJTList) -> Any:
        return super().compute(ctx, self._to_rows(dist_input))  # type: ignore[misc]

    def compute_and_output_dist(self, ctx: Any, input: KJTList) -> Any:
        return super().compute_and_output_dist(ctx, self._to_rows(input))  # type: ignore[misc]

    @torch.no_grad()
    def _to_rows(self, received: KJTList) -> KJTList:
        (features,) = received
        ids = features.values().split(features.length_per_key())
        rows = [
            self.dynamic_shards[name].rows_of(table_ids, insert=self.training)
            for name, table_ids in zip(features.keys(), ids, strict=True)
        ]
        mapped = KeyedJaggedTensor(
            keys=features.keys(),
            values=torch.cat(rows),
            weights=features.weights_or_none(),
            lengths=features.lengths(),
            stride=features.stride(),
            length_per_key=features.length_per_key(),
        )
        return KJTList([mapped])


class ShardedDynamicSequences(ShardedDynamic, ShardedEmbeddingCollection):
    pass


class ShardedDynamicBags(ShardedDynamic, ShardedEmbeddingBagCollection):
    pass

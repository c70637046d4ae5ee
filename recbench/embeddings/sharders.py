"""Tells TorchRec how our collections may be sharded.

Only fused kernels in device memory are offered. Left to itself, the planner would move a table that does
not fit to slow managed memory, or replicate a small one and train it with the dense optimizer.
"""

from typing import Any

from torch import nn
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ShardingType

from recbench.embeddings.dynamic import (
    DynamicBags,
    DynamicSequences,
    ShardedDynamicBags,
    ShardedDynamicSequences,
)


class _Fused:
    def __init__(self, *layouts: ShardingType) -> None:
        super().__init__()
        self._layouts = layouts

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [EmbeddingComputeKernel.FUSED.value]

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [layout.value for layout in self._layouts]


class _Dynamic(_Fused):
    sharded_module_type: Any

    def shard(self, module: nn.Module, params: Any, env: Any, device: Any = None, module_fqn: Any = None) -> Any:
        return self.sharded_module_type(module, params, env, device=device, module_fqn=module_fqn)


class _SequenceSharder(_Fused, EmbeddingCollectionSharder):
    pass


class _BagSharder(_Fused, EmbeddingBagCollectionSharder):
    pass


class _DynamicSequenceSharder(_Dynamic, EmbeddingCollectionSharder):
    module_type = DynamicSequences
    sharded_module_type = ShardedDynamicSequences


class _DynamicBagSharder(_Dynamic, EmbeddingBagCollectionSharder):
    module_type = DynamicBags
    sharded_module_type = ShardedDynamicBags


def static_layouts(ranks: int) -> list[ShardingType]:
    # On one rank, row-wise routing would sort the ids and wait for the device, all for nothing.
    return [ShardingType.TABLE_WISE] if ranks == 1 else [ShardingType.TABLE_WISE, ShardingType.ROW_WISE]


def make_sharders(ranks: int) -> list[ModuleSharder]:
    static = [kind(*static_layouts(ranks)) for kind in (_SequenceSharder, _BagSharder)]
    dynamic = [kind(ShardingType.ROW_WISE) for kind in (_DynamicSequenceSharder, _DynamicBagSharder)]
    return static + dynamic

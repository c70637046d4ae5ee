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


class _Static:
    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [EmbeddingComputeKernel.FUSED.value]

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [ShardingType.TABLE_WISE.value, ShardingType.ROW_WISE.value]


class _Dynamic(_Static):
    sharded_module_type: Any

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [ShardingType.ROW_WISE.value]

    def shard(self, module: nn.Module, params: Any, env: Any, device: Any = None, module_fqn: Any = None) -> Any:
        return self.sharded_module_type(module, params, env, device=device, module_fqn=module_fqn)


class _SequenceSharder(_Static, EmbeddingCollectionSharder):
    pass


class _BagSharder(_Static, EmbeddingBagCollectionSharder):
    pass


class _DynamicSequenceSharder(_Dynamic, EmbeddingCollectionSharder):
    module_type = DynamicSequences
    sharded_module_type = ShardedDynamicSequences


class _DynamicBagSharder(_Dynamic, EmbeddingBagCollectionSharder):
    module_type = DynamicBags
    sharded_module_type = ShardedDynamicBags


def make_sharders() -> list[ModuleSharder]:
    return [_SequenceSharder(), _BagSharder(), _DynamicSequenceSharder(), _DynamicBagSharder()]

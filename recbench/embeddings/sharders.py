"""Tells TorchRec how it may shard the static tables on the device.

Only fused kernels in device memory are offered. Left to itself, the planner would move a table that does
not fit to slow managed memory, or replicate a small one and train it with the dense optimizer.
"""

from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ModuleSharder, ShardingType


class _Fused:
    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [EmbeddingComputeKernel.FUSED.value]

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [layout.value for layout in (ShardingType.TABLE_WISE, ShardingType.ROW_WISE, ShardingType.COLUMN_WISE)]


class _SequenceSharder(_Fused, EmbeddingCollectionSharder):
    pass


class _BagSharder(_Fused, EmbeddingBagCollectionSharder):
    pass


def make_sharders() -> list[ModuleSharder]:
    # fp16 rows round to nearest everywhere, so that runs repeat and placements agree.
    return [kind(fused_params={"stochastic_rounding": False}) for kind in (_SequenceSharder, _BagSharder)]

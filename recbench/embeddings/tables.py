"""All of a model's embedding tables, behind one lookup."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedTensor,
)

from recbench.data import Batch
from recbench.embeddings.config import TableSpec
from recbench.embeddings.dynamic import DynamicBags, DynamicSequences, DynamicShard, ShardedDynamic
from recbench.embeddings.shards import fused_kernels, local_shards


class Embeddings(Mapping[str, Tensor]):
    """Looked-up rows by feature: [ids, dim] for sequences, [samples, dim] for bags.

    They are awaited on first use, so that whatever a model computes before that overlaps their exchange.
    """

    def __init__(self, pending: list[Any]) -> None:
        self._pending = pending

    @cached_property
    def _arrived(self) -> dict[str, Tensor]:
        arrived: dict[str, Tensor] = {}
        for result in (lookup.wait() for lookup in self._pending):
            if isinstance(result, KeyedTensor):
                arrived |= result.to_dict()
            else:
                arrived |= {name: jagged.values() for name, jagged in result.items()}
        return arrived

    def __getitem__(self, feature: str) -> Tensor:
        return self._arrived[feature]

    def __iter__(self) -> Iterator[str]:
        return iter(self._arrived)

    def __len__(self) -> int:
        return len(self._arrived)


@torch.fx.wrap  # The sparse-dist pipeline traces Tables.forward, and must not look inside this.
def _collect(pending: list[Any]) -> Embeddings:
    return Embeddings(pending)


class Tables(nn.Module):
    """Holds no memory until it is sharded; `initialize` then fills the shards."""

    def __init__(self, specs: list[TableSpec], pooled: bool, seed: int) -> None:
        super().__init__()
        self.specs = {spec.name: spec for spec in specs}
        self.seed = seed
        by_kind = defaultdict(list)
        for spec in specs:
            kind = ("dynamic" if spec.dynamic else "static") + ("_weighted" if spec.weighted else "")
            by_kind[kind if pooled else f"{kind}_{spec.dim}"].append(spec)  # Sequence lookups have one width.
        self.collections = nn.ModuleDict({kind: _collection(alike, pooled) for kind, alike in by_kind.items()})

    def forward(self, batch: Batch) -> Embeddings:
        # A lookup is pipelined only if it takes a field of the batch as it is.
        lookups = [
            collection(batch.weighted_ids if "weighted" in kind else batch.ids)
            for kind, collection in self.collections.items()
        ]
        return _collect(lookups)

    def initialize(self) -> None:
        """Static rows start from the same function of the id as dynamic ones, whatever the sharding."""
        for collection in self.collections.values():
            shards = local_shards(collection, self.specs, self.seed)
            if isinstance(collection, ShardedDynamic):
                collection.adopt(shards)
                continue
            for shard in shards:
                rows = torch.arange(len(shard.weights), device=shard.weights.device)
                shard.reset(rows, ids=rows + shard.first_row)

    def dynamic_shards(self) -> dict[str, DynamicShard]:
        dynamic = [collection for collection in self.collections.values() if isinstance(collection, ShardedDynamic)]
        return {name: shard for collection in dynamic for name, shard in collection.dynamic_shards.items()}

    def sharded_state(self) -> dict[str, Any]:
        """The live rows and optimizer state of every table, as tensors that know their place in the whole."""
        state = {}
        for collection in self.collections.values():
            optimizer = collection.fused_optimizer.state_dict()["state"]  # type: ignore[union-attr]
            for key, weights in collection.state_dict().items():
                table = key.split(".")[1]
                state[f"{table}.weight"] = weights
                state |= optimizer.get(key, {})
        return state

    def set_optimizer_step(self, step: int) -> None:
        """Adam corrects its bias by the step, which FBGEMM counts outside the optimizer's state."""
        for collection in self.collections.values():
            for _, kernel in fused_kernels(collection):
                kernel.set_optimizer_step(step)
                kernel.iter_cpu.fill_(step)


def _collection(specs: list[TableSpec], pooled: bool) -> nn.Module:
    config = EmbeddingBagConfig if pooled else EmbeddingConfig
    tables = [config(spec.rows, spec.dim, spec.name, feature_names=[spec.name]) for spec in specs]
    meta = torch.device("meta")
    if pooled:
        return (DynamicBags if specs[0].dynamic else EmbeddingBagCollection)(tables, specs[0].weighted, meta)
    return (DynamicSequences if specs[0].dynamic else EmbeddingCollection)(tables, meta)

"""A RowStore as one of TorchRec's sharded modules, so that its exchanges and pipelines serve it too."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.sharding.rw_sequence_sharding import RwSequenceEmbeddingDist
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.types import NoWait, ShardedModule
from torchrec.streamable import Multistreamable

from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.routing import PaddedSums, Routing, RowOwnership, select_features
from recbench.embeddings.store import Request, RowStore


@dataclass
class _Context(Multistreamable):
    sharding_contexts: list[SequenceShardingContext] = field(default_factory=list)
    """TorchRec fills in the sizes of the exchange."""
    sizes: list[int] = field(default_factory=list)
    """Each feature's ids on this rank."""

    def record_stream(self, stream: torch.Stream) -> None:
        for context in self.sharding_contexts:
            context.record_stream(stream)


class _Pending(NamedTuple):
    exchange: Any
    names: list[str]
    sizes: list[int] | None
    """None for bags."""

    def wait(self) -> dict[str, Tensor]:
        values = self.exchange.wait()
        if len(self.names) == 1:  # Splitting would cost a copy in the backward pass.
            return {self.names[0]: values}
        parts = values.chunk(len(self.names), dim=1) if self.sizes is None else values.split(self.sizes)
        return dict(zip(self.names, parts, strict=True))


class StoredCollection(ShardedModule):
    """Holds no memory until `allocate`. On one rank, it skips the exchanges."""

    store: RowStore

    def __init__(self, specs: list[TableSpec], pooled: bool) -> None:
        super().__init__()
        self.specs, self._pooled = specs, pooled
        self._names = [spec.name for spec in specs]
        self._input_dists: list[Routing] = []

    def allocate(self, optimizer: TableOptimizer, seed: int, device: torch.device, owners: range) -> None:
        ownership, spec, world = RowOwnership(owners, dist.get_rank()), self.specs[0], dist.group.WORLD
        self.store = RowStore(self.specs, optimizer, seed, device, ownership)
        if dist.get_world_size() > 1:
            owner_of = partial(ownership.owner_of, dynamic=spec.table.dynamic)
            self._input_dists.append(Routing(len(self.specs), owner_of))
            self._output_dist = (
                PaddedSums(RwPooledEmbeddingDist(world, [spec.dim] * len(self.specs)))
                if self._pooled
                else RwSequenceEmbeddingDist(world, len(self.specs), device)
            )

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return nn.Module

    def create_context(self) -> _Context:
        return _Context()

    def input_dist(self, ctx: _Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        own = select_features(features, self._names)
        ctx.sizes = own.length_per_key()
        if not self._input_dists:
            return KJTListSplitsAwaitable([NoWait(NoWait(own))], ctx)
        exchange, places = self._input_dists[0](own)
        ctx.sharding_contexts.append(SequenceShardingContext(unbucketize_permute_tensor=places))
        return KJTListSplitsAwaitable([exchange], ctx)

    def prefetch(self, dist_input: KJTList, forward_stream: Any = None, ctx: Any = None) -> None:
        self.store.prefetch(Request.of(dist_input[0], self._pooled))

    def compute(self, ctx: _Context, dist_input: KJTList) -> Tensor:
        features, store = dist_input[0], self.store
        for context in ctx.sharding_contexts:
            context.lengths_after_input_dist = features.lengths().view(len(self.specs), features.stride())
        values = (store.train if self.training else store.evaluate)(Request.of(features, self._pooled))
        return values.view(features.stride(), len(self.specs) * store.layout.dim) if self._pooled else values

    def output_dist(self, ctx: _Context, output: Tensor) -> _Pending:
        exchange = self._output_dist(output, ctx.sharding_contexts[0]) if self._input_dists else NoWait(output)
        return _Pending(exchange, self._names, None if self._pooled else ctx.sizes)

"""Row stores as TorchRec's sharded modules, so that its exchanges and pipelines serve them too."""

from abc import abstractmethod
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec import KeyedJaggedTensor, KeyedTensor
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import KJTList
from torchrec.distributed.sharding.rw_sequence_sharding import RwSequenceEmbeddingDist
from torchrec.distributed.sharding.rw_sharding import RwPooledEmbeddingDist
from torchrec.distributed.sharding.sequence_sharding import SequenceShardingContext
from torchrec.distributed.types import Awaitable, NoWait, ShardedModule
from torchrec.streamable import Multistreamable

from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.routing import Codecs, OwnerOf, PaddedSums, Routing, RowOwnership, select_features
from recbench.embeddings.store import Request, RowStore


@dataclass
class Context(Multistreamable):
    sharding_contexts: list[SequenceShardingContext] = field(default_factory=list)
    """TorchRec fills in the sizes of the exchange."""
    sizes: list[int] = field(default_factory=list)
    """Each feature's ids on this rank."""
    features: KeyedJaggedTensor = None
    """This rank's batch, for a collection whose result needs more of it than the sizes."""

    def record_stream(self, stream: torch.Stream) -> None:
        for context in self.sharding_contexts:
            context.record_stream(stream)
        if self.features is not None:
            self.features.record_stream(stream)


class RoutedCollection(ShardedModule):
    """Sends each id to the rank that owns it, and its row back. On one rank, it skips the exchanges."""

    def __init__(self, pooled: bool) -> None:
        super().__init__()
        self._pooled = pooled
        # Lists, so that the exchanges' buffers stay out of state_dict().
        self._input_dists: list[Routing] = []
        self._output_dists: list[nn.Module] = []

    def connect(self, group: Any, dims: list[int], owner_of: OwnerOf, device: torch.device, codecs: Codecs) -> None:
        """`dims` has each feature's."""
        self._input_dists.append(Routing(len(dims), owner_of, group, self._pooled))
        self._output_dists.append(
            PaddedSums(RwPooledEmbeddingDist(group, dims, codecs), group.rank())
            if self._pooled
            else RwSequenceEmbeddingDist(group, len(dims), device, codecs)
        )

    def create_context(self) -> Context:
        return Context()

    def send(self, ctx: Context, own: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        ctx.sizes = own.length_per_key()
        if not self._input_dists:
            return KJTListSplitsAwaitable([NoWait(NoWait(own))], ctx)
        exchange, places = self._input_dists[0](own)
        ctx.sharding_contexts.append(SequenceShardingContext(unbucketize_permute_tensor=places))
        return KJTListSplitsAwaitable([exchange], ctx)

    def compute(self, ctx: Context, dist_input: KJTList) -> Tensor:
        features = dist_input[0]
        for context in ctx.sharding_contexts:
            context.lengths_after_input_dist = features.lengths().view(len(ctx.sizes), features.stride())
        return self.look_up(features)

    @abstractmethod
    def look_up(self, features: KeyedJaggedTensor) -> Tensor:
        """[samples, all features' dims] for bags, and [ids, dim] for sequences."""

    def send_back(self, ctx: Context, values: Tensor) -> Awaitable:
        return self._output_dists[0](values, ctx.sharding_contexts[0]) if self._output_dists else NoWait(values)


class _Pending(NamedTuple):
    exchange: Any
    names: list[str]
    sizes: list[int] | None
    """None for bags."""

    def wait(self) -> KeyedTensor | dict[str, Tensor]:
        values = self.exchange.wait()
        if self.sizes is None:
            return KeyedTensor(self.names, [values.shape[1] // len(self.names)] * len(self.names), values)
        parts = values.split(self.sizes) if len(self.names) > 1 else [values]  # A split costs its backward pass a copy.
        return dict(zip(self.names, parts, strict=True))


class StoredCollection(RoutedCollection):
    """One row store of `Tables`. It holds no memory until `allocate`."""

    store: RowStore

    def __init__(self, specs: list[TableSpec], pooled: bool) -> None:
        super().__init__(pooled)
        self.specs = specs
        self._names = [spec.name for spec in specs]

    def allocate(
        self, optimizer: TableOptimizer, seed: int, device: torch.device, owners: range, codecs: Codecs
    ) -> None:
        ownership, spec = RowOwnership(owners, dist.get_rank()), self.specs[0]
        self.store = RowStore(self.specs, optimizer, seed, device, ownership)
        if dist.get_world_size() > 1:
            owner_of = partial(ownership.owner_of, dynamic=spec.table.dynamic)
            self.connect(dist.group.WORLD, [spec.dim] * len(self.specs), owner_of, device, codecs)

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return nn.Module

    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        return self.send(ctx, select_features(features, self._names))

    def prefetch(self, dist_input: KJTList, forward_stream: Any = None, ctx: Any = None) -> None:
        self.store.prefetch(Request.of(dist_input[0], self._pooled))

    def look_up(self, features: KeyedJaggedTensor) -> Tensor:
        store = self.store
        values = (store.train if self.training else store.evaluate)(Request.of(features, self._pooled))
        return values.view(features.stride(), len(self.specs) * store.layout.dim) if self._pooled else values

    def output_dist(self, ctx: Context, output: Tensor) -> _Pending:
        return _Pending(self.send_back(ctx, output), self._names, None if self._pooled else ctx.sizes)

"""Row stores as TorchRec's sharded modules, so that its exchanges and pipelines serve them too."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import accumulate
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

from recbench.data.lookups import Block
from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.routing import (
    Codecs,
    OwnerOf,
    PaddedSums,
    Routing,
    RowOwnership,
    select_features,
    select_tensors,
    table_offsets,
)
from recbench.embeddings.store import Request, RowStore
from recbench.kernels.jagged import joined
from recbench.kernels.tables.arguments import Bags, TableOffsets

GraphInputs = dict[str, tuple[Tensor, int]]
"""By name: a tensor of the batch, and the length of the buffer that a graph reads it from."""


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
    dtype: torch.dtype

    def wait(self) -> KeyedTensor | dict[str, Tensor]:
        values = self.exchange.wait().to(self.dtype)
        if self.sizes is None:
            return KeyedTensor(self.names, [values.shape[1] // len(self.names)] * len(self.names), values)
        parts = values.split(self.sizes) if len(self.names) > 1 else [values]  # A split costs its backward pass a copy.
        return dict(zip(self.names, parts, strict=True))


class StoredCollection(RoutedCollection):
    """One row store of `Tables`. It holds no memory until `allocate`."""

    store: RowStore

    def __init__(self, specs: list[TableSpec], pooled: bool, dtype: torch.dtype) -> None:
        super().__init__(pooled)
        self.specs, self._dtype = specs, dtype
        self._names = [spec.name for spec in specs]
        self._key = f"{specs[0].name}'s store"

    def allocate(
        self, optimizer: TableOptimizer, seed: int, device: torch.device, owners: range, codecs: Codecs
    ) -> None:
        ownership, spec = RowOwnership(owners, dist.get_rank()), self.specs[0]
        # Over several ranks, a bag's parts and a common id's gradients are yet to be summed, so the cast comes last.
        several = dist.get_world_size() > 1
        dtype = torch.float32 if several else self._dtype
        self.store = RowStore(self.specs, optimizer, seed, device, ownership, result_dtype=dtype)
        if several:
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
        return (self.store.train if self.training else self.store.evaluate)(Request.of(features, self._pooled))

    def output_dist(self, ctx: Context, output: Tensor) -> _Pending:
        return _Pending(self.send_back(ctx, output), self._names, None if self._pooled else ctx.sizes, self._dtype)

    def begin_captured_step(
        self, features: KeyedJaggedTensor, room: Callable[[int], int], rows: Mapping[str, int]
    ) -> GraphInputs:
        """Bags are padded after all of their ids, and sequences after those of each feature."""
        (ids, lengths, weights), sizes = select_tensors(features, self._names)
        self.store.begin_captured_step(sizes)
        inputs = {f"lengths of {self._key}": (lengths, len(lengths))}
        if self._pooled:
            parts = {"ids": ids} if weights is None else {"ids": ids, "weights": weights}
            return inputs | {f"{kind} of {self._key}": (part, room(len(ids))) for kind, part in parts.items()}
        for name, own in zip(self._names, ids.split(sizes), strict=True):
            inputs[f"ids of {name}"] = own, rows.get(name, len(own))
        return inputs

    def captured_lookup(self, inputs: Mapping[str, Tensor]) -> list[Block]:
        names, dim, lengths = self._names, self.specs[0].dim, inputs[f"lengths of {self._key}"]
        if self._pooled:
            offsets, weights = (
                torch.ops.fbgemm.asynchronous_complete_cumsum(lengths),
                inputs.get(f"weights of {self._key}"),
            )
            bags = Bags(offsets.int(), len(names), None if weights is None else weights.float())
            request = Request(inputs[f"ids of {self._key}"].long(), table_offsets(offsets, len(names)), bags)
            return [Block(tuple(names), (dim,) * len(names), self.store.train_captured(request))]
        ids = [inputs[f"ids of {name}"] for name in names]
        bounds = _bounds(sizes := tuple(map(len, ids)), lengths.device)
        ends = bounds[:-1] + lengths.view(len(names), len(lengths) // len(names)).sum(dim=1, dtype=torch.int32)
        values = self.store.train_captured(Request(joined(ids).long(), TableOffsets(bounds, ends), None))
        parts = values.split(sizes) if len(names) > 1 else [values]
        return [Block((name,), (dim,), part) for name, part in zip(names, parts, strict=True)]


@cache
def _bounds(sizes: tuple[int, ...], device: torch.device) -> Tensor:
    """Made by a shape's first step, which runs eagerly, and kept for its graph."""
    return torch.tensor([0, *accumulate(sizes)], dtype=torch.int32, device=device)

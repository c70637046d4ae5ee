"""Static tables on the device: those that TorchRec shards and FBGEMM holds, and those that every rank replicates."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from fbgemm_gpu.split_embedding_configs import SparseType
from fbgemm_gpu.split_table_batched_embeddings_ops_common import PoolingMode
from torch import Tensor, nn
from torchrec import JaggedTensor, KeyedJaggedTensor
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_types import EmbeddingComputeKernel
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import (
    CommOp,
    ModuleSharder,
    NoOpQuantizedCommCodec,
    NoWait,
    QuantizedCommCodecs,
    ShardingType,
)

from recbench.counts import LOOKUP, UPDATE, counted
from recbench.embeddings.config import TableOptimizer, TableSpec
from recbench.embeddings.routing import Codecs
from recbench.kernels.tables.arguments import Layout
from recbench.kernels.tables.hashing import initial_rows, table_salt
from recbench.kernels.tables.plain_rows import stepped

_VALUES_WRITTEN_AT_ONCE = 2**24
_SHORTEST_RUN = 8
_MOST_RUNS = 2**15  # Several for each warp that an H100 holds at once.
_MOST_OFFSETS = 2**18  # Of all features together. FBGEMM packs a feature's and a sample's number into 32 bits.


class _Fused:
    """Offers TorchRec's planner only fused kernels in device memory.

    Left to itself, it would move a table that does not fit to slow managed memory, or replicate a small one and train
    it with the dense optimizer.
    """

    def __init__(self, dtype: torch.dtype, codecs: Codecs, **options: Any) -> None:
        # fp16 rows round to nearest everywhere, so that runs repeat and placements agree.
        super().__init__({"stochastic_rounding": False}, codecs, **options)  # type: ignore[call-arg]
        self._dtype = dtype

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return [EmbeddingComputeKernel.FUSED.value]

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return [layout.value for layout in (ShardingType.TABLE_WISE, ShardingType.ROW_WISE, ShardingType.COLUMN_WISE)]

    def shard(self, *args: Any, **kwargs: Any) -> Any:
        collection = super().shard(*args, **kwargs)  # type: ignore[misc]
        for lookup in collection._lookups:  # A rank without tables sends this, and must agree with the others.
            lookup._dummy_embs_tensor = lookup._dummy_embs_tensor.detach().to(self._dtype).requires_grad_()
        for _, kernel in fused_kernels(collection):
            kernel.forward = _LeanLookup(kernel, self._dtype)
        return collection


class _SequenceSharder(_Fused, EmbeddingCollectionSharder):
    def shard(self, *args: Any, **kwargs: Any) -> Any:
        collection = super().shard(*args, **kwargs)
        if self._use_index_dedup and self._dtype != torch.float32:
            collection.compute_and_output_dist = partial(_cast_last, collection.compute_and_output_dist, self._dtype)
        return collection


class _BagSharder(_Fused, EmbeddingBagCollectionSharder):
    pass


def make_sharders(
    codecs: Codecs = None, deduplicate: bool = False, lookup_dtype: torch.dtype = torch.float32
) -> list[ModuleSharder]:
    for_sequences = for_bags = codecs
    if lookup_dtype != torch.float32:
        for_bags = _narrow_codecs(codecs, lookup_dtype, lookup_dtype)
        # A row that was sent once is repeated in fp32, or the gradients of its repeats would be summed in 16 bits.
        for_sequences = _narrow_codecs(codecs, lookup_dtype, torch.float32) if deduplicate else for_bags
    return [
        _SequenceSharder(lookup_dtype, for_sequences, use_index_dedup=deduplicate),
        _BagSharder(lookup_dtype, for_bags),
    ]


class _LeanLookup:
    """The `forward` of one of FBGEMM's kernels, without the work that nothing needs."""

    def __init__(self, kernel: Any, dtype: torch.dtype) -> None:
        self._kernel, self._dtype, self._features = kernel, dtype, len(kernel.feature_table_map)
        self._no_gradients = torch.zeros(self._features, dtype=torch.int32, device=kernel.current_device)
        if not kernel.use_cpu:  # The CPU's kernels cannot write bf16.
            kernel.output_dtype = SparseType.from_dtype(dtype).as_int()

    def __call__(self, indices: Tensor, offsets: Tensor, per_sample_weights: Tensor | None = None) -> Tensor:
        kernel = self._kernel
        if kernel.pooling_mode == PoolingMode.NONE:
            offsets = short_runs(offsets, self._features, len(indices))
        # FBGEMM launches the kernel for the weights' gradient in any case. With this mask, it only writes zeros.
        mask = None if per_sample_weights is None or per_sample_weights.requires_grad else self._no_gradients
        return type(kernel).forward(kernel, indices, offsets, per_sample_weights, mask).to(self._dtype)


def short_runs(offsets: Tensor, features: int, ids: int) -> Tensor:
    """Offsets that give each feature the same ids, as more and shorter sequences.

    FBGEMM's unpooled lookup gives each sequence to one warp, so a few long ones leave most of a GPU idle. Its results
    and its updates go by an id's place and feature alone.
    """
    samples = (len(offsets) - 1) // features
    runs = min(ids // _SHORTEST_RUN, _MOST_RUNS, _MOST_OFFSETS // features)
    if runs < 2 * samples or not runs:
        return offsets
    # Only the device knows where a feature's ids lie. So each gets every cut, and the runs outside it are empty.
    bounds = offsets[::samples, None]
    cuts = torch.arange(0, ids, -(-ids // runs), dtype=offsets.dtype, device=offsets.device)
    return torch.cat([cuts.clamp(bounds[:-1], bounds[1:]).flatten(), offsets[-1:]])


class _Casts(NoOpQuantizedCommCodec):
    def __init__(self, sent: torch.dtype, arrived: torch.dtype) -> None:
        self._sent, self._arrived = sent, arrived

    def encode(self, values: Tensor, ctx: Any = None) -> Tensor:
        return values.to(self._sent)

    def decode(self, values: Tensor, ctx: Any = None) -> Tensor:
        return values.to(self._arrived)


def _narrow_codecs(codecs: Codecs, dtype: torch.dtype, arrived: torch.dtype) -> Codecs:
    """FBGEMM's own take and give only fp32. What has 16 bits already is not widened for the journey."""
    narrow = {}
    for name in (exchange.name for exchange in CommOp):
        sent = codecs[name].forward.quantized_dtype if codecs else dtype
        narrow[name] = QuantizedCommCodecs(_Casts(sent if sent.itemsize < 4 else dtype, arrived), _Casts(dtype, dtype))
    return narrow


def _cast_last(look_up: Callable[..., Any], dtype: torch.dtype, *args: Any, **kwargs: Any) -> Any:
    def cast(rows: dict[str, JaggedTensor]) -> dict[str, JaggedTensor]:
        for jagged in rows.values():
            jagged._values = jagged.values().to(dtype)
        return rows

    (pending := look_up(*args, **kwargs)).callbacks.append(cast)
    return pending


@dataclass(frozen=True)
class Shard:
    """A block of one static table. `weights` is a view of its holder's own."""

    spec: TableSpec
    seed: int
    first_row: int
    first_column: int
    weights: Tensor

    @torch.no_grad()
    def fill(self) -> None:
        """With the same function of the id that a dynamic table uses, whatever the sharding."""
        salt, (rows, width) = table_salt(self.seed, self.spec.name), self.weights.shape
        columns, chunk = range(self.first_column, self.first_column + width), max(1, _VALUES_WRITTEN_AT_ONCE // width)
        for start in range(0, rows, chunk):
            ids = torch.arange(start, min(start + chunk, rows), device=self.weights.device) + self.first_row
            self.weights[start : start + chunk] = initial_rows(salt, ids, columns, self.spec.table.init_range)


def fused_kernels(collection: nn.Module) -> Iterator[tuple[list[Any], Any]]:
    """Each FBGEMM kernel of a sharded collection, after the configs of the tables that it holds."""
    for lookup in collection._lookups:  # type: ignore[union-attr]
        for group in lookup._emb_modules:
            yield group.config.embedding_tables, group.emb_module


def local_shards(collection: nn.Module, specs: dict[str, TableSpec], seed: int) -> Iterator[Shard]:
    """The rows that FBGEMM holds on this rank."""
    for tables, kernel in fused_kernels(collection):
        for table, weights in zip(tables, kernel.split_embedding_weights(), strict=True):
            first_row, first_column = table.local_metadata.shard_offsets
            yield Shard(specs[table.name], seed, first_row, first_column, weights)


class ReplicatedCollection(nn.Module):
    """Data-parallel tables: every rank has all the rows, and DDP averages their gradients.

    TorchRec's own would leave these tables to the dense optimizer, and cannot look sequences up on a CPU.
    """

    lookup_dtype = torch.float32

    def __init__(self, specs: list[TableSpec], pooled: bool, optimizer: TableOptimizer) -> None:
        super().__init__()
        self.specs, self._pooled, self.optimizer = specs, pooled, optimizer
        self.table_names = [spec.name for spec in specs]
        self.weights = nn.ParameterList(torch.empty(spec.rows, spec.dim, device="meta") for spec in specs)

    def initialize(self, seed: int) -> None:
        self._states = []
        for spec, weights in zip(self.specs, self.weights, strict=True):
            Shard(spec, seed, 0, 0, weights).fill()
            words = Layout(spec.dim, torch.float32, self.optimizer.name).state_words
            self._states.append(weights.new_zeros(spec.rows, words))

    def forward(self, features: KeyedJaggedTensor) -> Any:
        with counted(LOOKUP, tables=self):
            pairs = zip(self.table_names, self.weights, strict=True)
            return NoWait(
                {name: self._look_up(features[name], weights).to(self.lookup_dtype) for name, weights in pairs}
            )

    def _look_up(self, jagged: JaggedTensor, weights: Tensor) -> Tensor:
        ids, offsets, factors = jagged.values(), jagged.offsets(), jagged.weights_or_none()
        if not self._pooled:
            return F.embedding(ids, weights)
        offsets = offsets.to(ids.dtype)
        return F.embedding_bag(ids, weights, offsets, mode="sum", per_sample_weights=factors, include_last_offset=True)

    @torch.no_grad()
    def step(self, number: int) -> None:
        """After the backward pass. As in the other tables, only rows with a gradient move."""
        with counted(UPDATE, tables=self):
            for weights, state in zip(self.weights, self._states, strict=True):
                if weights.grad is not None:
                    touched = weights.grad.any(dim=1, keepdim=True)
                    results = stepped(weights, state, weights.grad, self.optimizer.rule(number))
                    for old, new in zip((weights, state), results, strict=True):
                        old.copy_(torch.where(touched, new, old))
                    weights.grad = None

    def table_memory(self) -> Iterator[tuple[Tensor, float]]:
        yield from ((weights, 0) for weights in self.weights)
        yield from ((state, 1) for state in self._states)

    def live_state(self) -> dict[str, Tensor]:
        tensors: dict[str, Tensor] = {}
        for spec, weights, state in zip(self.specs, self.weights, self._states, strict=True):
            tensors |= {f"{spec.name}.weight": weights.data, f"{spec.name}.optimizer": state}
        return {name: tensor for name, tensor in tensors.items() if tensor.numel()}

"""Dynamic tables for a user's own TorchRec model: the two collections, and their sharders."""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import cache, partial
from itertools import groupby
from typing import Any, ClassVar, Literal, TypedDict, Unpack

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torchrec import (
    DataType,
    EmbeddingBagConfig,
    EmbeddingConfig,
    JaggedTensor,
    KeyedJaggedTensor,
    KeyedTensor,
    PoolingType,
)
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embedding_sharding import KJTListSplitsAwaitable
from torchrec.distributed.embedding_types import BaseEmbeddingSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.sharding_plan import get_default_sharders
from torchrec.distributed.types import (
    Awaitable,
    LazyAwaitable,
    LazyGetItemMixin,
    ModuleSharder,
    ParameterSharding,
    ShardingEnv,
    ShardingEnv2D,
)
from torchrec.modules.embedding_configs import BaseEmbeddingConfig
from torchrec.modules.embedding_modules import (
    EmbeddingBagCollectionInterface,
    EmbeddingCollectionInterface,
    get_embedding_names_by_table,
)
from torchrec.optim.fused import FusedOptimizerModule
from torchrec.optim.keyed import KeyedOptimizer

from recbench.embeddings.config import Placement, Table, TableOptimizer, TableSpec
from recbench.embeddings.dynamic_tables import DynamicTables, TablesModule, mark_as_fused
from recbench.embeddings.eviction import Eviction
from recbench.embeddings.routing import Codecs, select_features
from recbench.embeddings.sharded_collection import Context, RoutedCollection
from recbench.embeddings.state_dicts import Ranks
from recbench.errors import UsageError, suggest
from recbench.kernels.tables.arguments import MAP_BYTES_PER_ROW, Layout

_DTYPES: dict[DataType, Literal["fp32", "fp16"]] = {DataType.FP32: "fp32", DataType.FP16: "fp16"}
_DEFAULT_OPTIMIZER = TableOptimizer()
_UNSUPPORTED = ("num_embeddings_post_pruning", "use_virtual_table", "enable_embedding_update", "stash_weights")


class Policies(TypedDict, total=False):
    """They mean what they do in `Table`, and hold for each table of the collection."""

    placement: Placement
    cache_rows: int | None
    cache_share: float | None
    eviction: Eviction | None
    admit_after: int
    waiting_rows: int | None
    prefill: int


class _DynamicCollection(FusedOptimizerModule, nn.Module):
    pooled: ClassVar[bool]
    path: ClassVar[str]
    """Where TorchRec's class keeps its tables."""

    def __init__(
        self,
        configs: Sequence[BaseEmbeddingConfig],
        weighted: bool,
        device: torch.device | str | None,
        optimizer: TableOptimizer,
        seed: int,
        policies: Policies,
    ) -> None:
        super().__init__()
        _check_arguments(configs, optimizer, policies)
        for config in configs:
            config.feature_names = config.feature_names or [config.name]
        self._configs, self._weighted = list(configs), weighted
        self._features = [name for config in configs for name in config.feature_names]
        self._names = [name for names in get_embedding_names_by_table(configs) for name in names]
        self.dims = [config.embedding_dim for config in configs for _ in config.feature_names]
        specs, counts = _specs_of(configs, weighted, policies), [len(config.feature_names) for config in configs]
        self.tables = DynamicTables(specs, counts, optimizer, seed, self.path, device)
        self.add_module(self.path, TablesModule(self.tables))

    @property
    def device(self) -> torch.device:
        return self.tables.device

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        return self.tables.row_optimizer

    def reset_parameters(self) -> None:
        """Forgets every id."""
        self.tables.reset()

    def forward(self, features: KeyedJaggedTensor) -> Any:
        return _look_up_alone(self, features)

    def select(self, features: KeyedJaggedTensor) -> KeyedJaggedTensor:
        """The tables' features, in their order. They are a copy, as a pipeline may free the batch's ids early."""
        if absent := set(self._features).difference(features.keys()):
            raise UsageError(f"The batch has no feature {min(absent)!r}. {suggest(min(absent), features.keys())}")
        if features.variable_stride_per_key():
            raise UsageError("Dynamic tables need the same batch size for every feature.")
        if features.values().dtype not in (torch.int32, torch.int64):
            raise UsageError(f"Ids must be int64 or int32, not {features.values().dtype}.")
        own = select_features(features, self._features)
        weights = own.weights_or_none() if self._weighted else None
        if self._weighted and weights is None:
            raise UsageError("The collection is weighted, but the batch has no weights.")
        if weights is not None and weights.requires_grad:
            raise UsageError(
                "Dynamic tables give the ids' weights no gradient, so they cannot be learned. Detach them."
            )
        return KeyedJaggedTensor(
            keys=self._names,
            values=own.values().clone(),
            weights=None if weights is None else weights.clone(),
            lengths=own.lengths().clone(),
            stride=own.stride(),
            length_per_key=own.length_per_key(),
        )

    @abstractmethod
    def assemble(self, own: KeyedJaggedTensor, values: Tensor) -> Any:
        """The result, from what `select` gave and what was looked up for it."""


@torch.fx.wrap  # Pipelines trace the model, and must not look inside this.
@torch.compiler.disable
def _look_up_alone(collection: _DynamicCollection, features: KeyedJaggedTensor) -> Any:
    trains = collection.tables.would_train(collection.training)
    if trains and DistributedDataParallel._get_active_ddp_module():
        raise UsageError(
            f"This {type(collection).__name__} is not sharded, so each rank would train rows of its own. "
            "Use DistributedModelParallel, and give it and its planner sharders=recbench.embeddings.sharders()."
        )
    own = collection.select(features)
    return collection.assemble(own, collection.tables.look_up(own, collection.pooled, trains))


class DynamicEmbeddingBagCollection(_DynamicCollection, EmbeddingBagCollectionInterface):
    """TorchRec's `EmbeddingBagCollection` for any int64 ids, which get rows as they are first seen.

    Args:
        tables: Their `num_embeddings` is the capacity, over all ranks.
        is_weighted: Multiply each id's row by its weight in the batch.
        device: Where the lookups run. It may be `meta` until the model is sharded.
        optimizer: Updates the rows, inside the backward pass.
        seed: With the table's name and the id, it decides a new row's values.
        policies: Where the rows are, and which ids get and lose them.
    """

    pooled, path = True, "embedding_bags"

    def __init__(
        self,
        tables: list[EmbeddingBagConfig],
        is_weighted: bool = False,
        device: torch.device | str | None = None,
        *,
        optimizer: TableOptimizer = _DEFAULT_OPTIMIZER,
        seed: int = 0,
        **policies: Unpack[Policies],
    ) -> None:
        super().__init__(tables, is_weighted, device, optimizer, seed, policies)
        for config in tables:
            if config.pooling != PoolingType.SUM and (is_weighted or config.pooling != PoolingType.MEAN):
                raise UsageError(f"The pooling of table {config.name!r} must be SUM, or MEAN if it is not weighted.")
        self._averaged = tuple(config.pooling == PoolingType.MEAN for config in tables for _ in config.feature_names)

    def embedding_bag_configs(self) -> list[EmbeddingBagConfig]:
        return self._configs

    def is_weighted(self) -> bool:
        return self._weighted

    def assemble(self, own: KeyedJaggedTensor, values: Tensor) -> KeyedTensor:
        if any(self._averaged):
            sizes = own.lengths().view(len(self.dims), own.stride()).T.clamp(min=1)
            values = values / F.pad(sizes, (0, 1), value=1)[:, _divisors(self._averaged, (*self.dims,), values.device)]
        return KeyedTensor(self._names, self.dims, values)


@cache
def _divisors(averaged: tuple[bool, ...], dims: tuple[int, ...], device: torch.device) -> Tensor:
    """For each column, the feature whose bags' sizes divide it, or the place after the last feature."""
    features = [feature if mean else len(dims) for feature, mean in enumerate(averaged)]
    return torch.tensor([feature for feature, dim in zip(features, dims, strict=True) for _ in range(dim)]).to(device)


class DynamicEmbeddingCollection(_DynamicCollection, EmbeddingCollectionInterface):
    """TorchRec's `EmbeddingCollection` for any int64 ids, which get rows as they are first seen.

    With `need_indices`, each result has its ids as its weights. The other arguments are those of
    `DynamicEmbeddingBagCollection`.
    """

    pooled, path = False, "embeddings"

    def __init__(
        self,
        tables: list[EmbeddingConfig],
        device: torch.device | str | None = None,
        need_indices: bool = False,
        *,
        optimizer: TableOptimizer = _DEFAULT_OPTIMIZER,
        seed: int = 0,
        **policies: Unpack[Policies],
    ) -> None:
        super().__init__(tables, False, device, optimizer, seed, policies)
        if len(set(self.dims)) > 1:
            raise UsageError(f"The tables of an embedding collection have one dim, not {sorted(set(self.dims))}.")
        self._need_indices = need_indices

    def embedding_configs(self) -> list[EmbeddingConfig]:
        return self._configs

    def embedding_dim(self) -> int:
        return self.dims[0]

    def embedding_names_by_table(self) -> list[list[str]]:
        return get_embedding_names_by_table(self._configs)

    def need_indices(self) -> bool:
        return self._need_indices

    def assemble(self, own: KeyedJaggedTensor, values: Tensor) -> dict[str, JaggedTensor]:
        sizes, lengths = own.length_per_key(), own.lengths().view(len(self.dims), own.stride())
        rows = values.split(sizes) if len(sizes) > 1 else [values]  # Splitting would cost a copy in the backward pass.
        ids = own.values().split(sizes) if self._need_indices else [None] * len(sizes)
        return {name: JaggedTensor(rows[at], ids[at], lengths[at]) for at, name in enumerate(self._names)}


class _Spec(TableSpec):
    """Its errors name the collection's arguments."""

    batch_setting = "the batch size"

    @property
    def rows_setting(self) -> str:
        return "its num_embeddings"

    def setting_of(self, key: str) -> str:
        return f"the collection's {key}"


def _check_arguments(configs: Sequence[BaseEmbeddingConfig], optimizer: object, policies: Policies) -> None:
    if not configs:
        raise UsageError("A dynamic collection needs at least one table.")
    for name, count in Counter(config.name for config in configs).items():
        if count > 1 or not name or "." in name:
            raise UsageError(f"Rename the table {name!r}: names are unique, not empty, and without a dot.")
    if not isinstance(optimizer, TableOptimizer):
        raise UsageError(f"optimizer must be a TableOptimizer, not {optimizer!r}.")
    for name in policies:
        if name not in Policies.__annotations__:
            raise UsageError(f"A dynamic collection takes no {name!r}. {suggest(name, Policies.__annotations__)}")


def _specs_of(configs: Sequence[BaseEmbeddingConfig], weighted: bool, policies: Policies) -> list[TableSpec]:
    """Neighbours that differ only by name get one entry, and so one store."""
    pairs = [(_spec_of(config, weighted, policies), len(config.feature_names)) for config in configs]
    specs: list[TableSpec] = []
    for _, run in groupby(pairs, lambda pair: (pair[0].table, pair[0].init_center, pair[1])):
        alike = [spec for spec, _ in run]
        entry = alike[0].name if len(alike) == 1 else f"{alike[0].name}_to_{alike[-1].name}"
        specs += [replace(spec, entry=entry) for spec in alike]
    return specs


def _spec_of(config: BaseEmbeddingConfig, weighted: bool, policies: Policies) -> TableSpec:
    name, rows, dim, init = config.name, config.num_embeddings, config.embedding_dim, config.init_fn
    for option in _UNSUPPORTED:
        if getattr(config, option, None):
            raise UsageError(f"Table {name!r} sets {option}, which a dynamic table does not have.")
    if config.data_type not in _DTYPES:
        raise UsageError(f"The data_type of table {name!r} must be FP32 or FP16, not {config.data_type}.")
    # TorchRec makes such a function from the two bounds.
    if not (isinstance(init, partial) and init.func is nn.init.uniform_ and init.keywords.keys() == {"a", "b"}):
        raise UsageError(
            f"Table {name!r} has an init_fn, but a dynamic table's rows start one by one, from a uniform distribution. "
            "Set weight_init_min and weight_init_max instead."
        )
    low, high = float(init.keywords["a"]), float(init.keywords["b"])
    if low > high:
        raise UsageError(f"The weight_init_min of table {name!r} is above its weight_init_max: {low:g} > {high:g}.")
    table = Table(dim, rows, dynamic=True, init_range=(high - low) / 2, dtype=_DTYPES[config.data_type], **policies)
    return _Spec(name, rows, weighted, name, table, range(dim), init_center=(high + low) / 2)


class _Assembled(LazyGetItemMixin, LazyAwaitable):
    """Waits for the exchange only when the model first uses the result."""

    def __init__(self, exchange: Awaitable, assemble: Callable[[Tensor], Any]) -> None:
        super().__init__()
        self._exchange, self._assemble = exchange, assemble

    def _wait_impl(self) -> Any:
        return self._assemble(self._exchange.wait())


class ShardedDynamicCollection(RoutedCollection, FusedOptimizerModule):
    """Either collection, with its ids spread over the ranks by hash. It starts with what the unsharded one held."""

    def __init__(self, unsharded: _DynamicCollection, ranks: Ranks, device: torch.device, codecs: Codecs) -> None:
        super().__init__(unsharded.pooled)
        unsharded.tables.check_optimizer()
        own = deepcopy(unsharded).to_empty(device=device)
        self.tables, self._type, self._select, self._assemble = own.tables, type(own), own.select, own.assemble
        self.add_module(own.path, own.get_submodule(own.path))
        self.train(own.training)
        self.tables.spread_over(ranks)
        if ranks.group:
            self.connect(ranks.group, own.dims, ranks.owner_of, device, codecs)

    @property
    def fused_optimizer(self) -> KeyedOptimizer:
        return self.tables.row_optimizer

    @property
    def unsharded_module_type(self) -> type[nn.Module]:
        return self._type

    @torch.compiler.disable
    def input_dist(self, ctx: Context, features: KeyedJaggedTensor) -> KJTListSplitsAwaitable:
        ctx.features = self._select(features)
        return self.send(ctx, ctx.features)

    @torch.compiler.disable
    def look_up(self, features: KeyedJaggedTensor) -> Tensor:
        return self.tables.look_up(features, self._pooled, self.tables.would_train(self.training))

    def output_dist(self, ctx: Context, output: Tensor) -> LazyAwaitable:
        return _Assembled(self.send_back(ctx, output), partial(self._assemble, ctx.features))


class DynamicSharder(BaseEmbeddingSharder):
    def __init__(self, module_type: type[_DynamicCollection], qcomm_codecs_registry: Codecs = None) -> None:
        super().__init__(qcomm_codecs_registry=qcomm_codecs_registry)
        self._module_type = module_type

    @property
    def module_type(self) -> type[_DynamicCollection]:
        return self._module_type

    def sharding_types(self, compute_device_type: str) -> list[str]:
        return ["row_wise"]

    def compute_kernels(self, sharding_type: str, compute_device_type: str) -> list[str]:
        return ["fused"]

    def shardable_parameters(self, module: _DynamicCollection) -> dict[str, nn.Parameter]:
        """For the planner, each table is a static one that takes as much of the device's memory."""
        stand_ins = {}
        for spec in module.tables.specs:
            layout = Layout(spec.dim, spec.table.torch_dtype, module.tables.optimizer.name)
            on_device = spec.rows if spec.table.placement == "device" else spec.cache_rows
            size = on_device * layout.row_bytes + (spec.rows + spec.waiting_rows + spec.cache_rows) * MAP_BYTES_PER_ROW
            shape = -(-size // (4 * spec.dim)), spec.dim
            stand_ins[spec.name] = nn.Parameter(torch.empty(shape, dtype=torch.float32, device="meta"))
            mark_as_fused(stand_ins[spec.name])
        return stand_ins

    def shard(
        self,
        module: _DynamicCollection,
        params: dict[str, ParameterSharding],
        env: ShardingEnv,
        device: torch.device | None = None,
        module_fqn: str | None = None,
    ) -> ShardedDynamicCollection:
        if isinstance(env, ShardingEnv2D) or (env.world_size > 1 and env.process_group is None):
            raise UsageError("Dynamic tables are sharded over one process group, with no replicas.")
        for spec in module.tables.specs:
            _check_plan(spec.name, params.get(spec.name), env.world_size)
        ranks = Ranks(env.process_group if env.world_size > 1 else None)
        return ShardedDynamicCollection(module, ranks, torch.device(device or "cpu"), self.qcomm_codecs_registry)


def _check_plan(table: str, plan: ParameterSharding | None, ranks: int) -> None:
    layouts = ("row_wise", "table_wise") if ranks == 1 else ("row_wise",)
    if plan is None or plan.sharding_type not in layouts or len(plan.ranks or range(ranks)) != ranks:
        raise UsageError(f"The ids of table {table!r} go to ranks by hash, so the plan must have it row_wise over all.")
    if plan.compute_kernel != "fused" or plan.cache_params or plan.key_value_params:
        raise UsageError(
            f"The plan must give table {table!r} the kernel 'fused', and no cache. "
            "To keep its rows in host memory, give the collection a placement."
        )
    if plan.stochastic_rounding or plan.output_dtype not in (None, DataType.FP32):
        raise UsageError(f"Remove stochastic_rounding and output_dtype from the plan of table {table!r}.")


def sharders(qcomm_codecs_registry: Codecs = None) -> list[ModuleSharder]:
    """TorchRec's default sharders, and those of the two dynamic collections.

    With TorchRec's `qcomm_codecs_registry`, the rows of those two and of its own two collections travel in fewer bits.
    """
    codecs = {"qcomm_codecs_registry": qcomm_codecs_registry}
    coded = [EmbeddingBagCollectionSharder(**codecs), EmbeddingCollectionSharder(**codecs)]
    coded += [DynamicSharder(kind, **codecs) for kind in (DynamicEmbeddingBagCollection, DynamicEmbeddingCollection)]
    return list({sharder.module_type: sharder for sharder in [*get_default_sharders(), *coded]}.values())

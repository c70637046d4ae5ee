"""The settings of tables, and their matching with the data's features."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.optim import RowWiseAdagrad

from recbench.data.schema import Feature, Schema
from recbench.embeddings.eviction import Eviction, Recency
from recbench.errors import UsageError, require_at_least, suggest
from recbench.kernels.tables.arguments import OptimizerName, UpdateRule

Placement = Literal["device", "host", "cached"]
Sharding = Literal["table_wise", "row_wise", "column_wise", "data_parallel"]
_LARGEST_COUNT = 10**7
_MAX_ROWS = 2**40
_WIDEST_SLICE = 512
_FUSED_RULES = {
    "sgd": torch.optim.SGD,
    "rowwise_adagrad": RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
}


def _require_one_of(setting: str, value: str, choices: Any) -> None:
    if value not in get_args(choices):
        raise UsageError(f"{setting} cannot be {value!r}. {suggest(str(value), get_args(choices))}")


@dataclass(frozen=True)
class Table:
    """The table of one feature, or of each feature of a group.

    Args:
        dim: Values in a row; a multiple of 4.
        rows: Rows, over all ranks. Leave it out for one row for each id that the data can hold.
        rows_per_rank: In place of `rows`, for a dynamic table that grows with the number of ranks.
        dynamic: Give ids rows as they are first seen, and evict when full, instead of using the id as the row.
        init_range: New rows are uniform within this distance of zero.
        dtype: How the rows are stored. Their optimizer state is always fp32.
        placement: Where the rows are: on the device, in host memory, or there behind a cache on the device.
        cache_rows: The size of that cache, over all ranks.
        cache_share: The same, as a share of the rows.
        sharding: How the table is spread over the ranks. Leave it out for the planner to choose.
        slices: How many equal slices a column-wise table has. Leave it out for two, or as many as keep them 512 wide.
        eviction: Which rows a full dynamic table gives up. Leave it out for the least recently used.
        admit_after: A dynamic table gives an id a row only once it has seen it this often.
        waiting_rows: For how many ids without a row it counts, over all ranks. Leave it out for as many as `rows`.
        prefill: A dynamic table starts with the ids from 0 up to this number.
    """

    dim: int
    rows: int | None = None
    dynamic: bool = False
    init_range: float = 0.05
    dtype: Literal["fp32", "fp16"] = "fp32"
    placement: Placement = "device"
    cache_rows: int | None = None
    cache_share: float | None = None
    sharding: Sharding | None = None
    slices: int | None = None
    eviction: Eviction | None = None
    admit_after: int = 1
    waiting_rows: int | None = None
    prefill: int = 0
    rows_per_rank: int | None = None

    def __post_init__(self) -> None:
        require_at_least(1, rows=self.rows, cache_rows=self.cache_rows, slices=self.slices)
        require_at_least(
            1, admit_after=self.admit_after, waiting_rows=self.waiting_rows, rows_per_rank=self.rows_per_rank
        )
        require_at_least(0, init_range=self.init_range, prefill=self.prefill)
        if self.dim < 4 or self.dim % 4:
            raise UsageError(f"A table's dim must be a positive multiple of 4, not {self.dim}.")
        if self.rows and self.rows_per_rank:
            raise UsageError("A table has both rows and rows_per_rank. Remove one, or set it to null.")
        if self.rows_per_rank and not self.dynamic:
            raise UsageError("rows_per_rank is for dynamic tables. Set dynamic, or set rows_per_rank to null.")
        _require_one_of("placement", self.placement, Placement)
        self._check_cache()
        self._check_policies()
        self._check_sharding()

    @property
    def torch_dtype(self) -> torch.dtype:
        return torch.float16 if self.dtype == "fp16" else torch.float32

    def _check_cache(self) -> None:
        sizes = (self.cache_rows is not None) + (self.cache_share is not None)
        if self.placement == "cached" and sizes != 1:
            raise UsageError("A cached table needs the size of its cache. Set one of cache_rows and cache_share.")
        if self.placement != "cached" and sizes:
            raise UsageError("Only a cached table has a cache. Set placement to cached, or remove the cache's size.")
        if self.cache_share is not None and not 0 < self.cache_share <= 1:
            raise UsageError(f"cache_share must be above 0 and at most 1, not {self.cache_share}.")

    def _check_policies(self) -> None:
        if not isinstance(self.eviction, Eviction | None):
            raise UsageError(f"eviction must be a policy such as Frequency(), not {self.eviction!r}.")
        if not self.dynamic and (self.eviction or self.admit_after > 1 or self.prefill):
            raise UsageError("eviction, admit_after and prefill are for dynamic tables. Set dynamic, or remove them.")
        for name, value in {"admit_after": self.admit_after, "ttl": self.eviction and self.eviction.ttl}.items():
            if isinstance(value, int) and value > _LARGEST_COUNT:
                raise UsageError(f"{name} must be at most {_LARGEST_COUNT:,}, not {value:,}.")
        if self.waiting_rows and self.admit_after == 1:
            raise UsageError("No id waits when admit_after is 1. Raise it, or remove waiting_rows.")
        if self.rows and self.prefill > self.rows:
            raise UsageError(f"prefill ({self.prefill:,}) cannot be more than rows ({self.rows:,}).")

    def _check_sharding(self) -> None:
        if self.slices and self.sharding != "column_wise":
            raise UsageError("Only a column-wise table has slices. Set sharding to column_wise, or remove them.")
        if self.slices and self.dim % (4 * self.slices):
            raise UsageError(f"{self.slices} slices of a dim of {self.dim} are not each a multiple of 4 wide.")
        if self.sharding == "data_parallel" and (self.dynamic or self.placement != "device" or self.dtype != "fp32"):
            raise UsageError(
                "A data_parallel table has a gradient for every row, so it must be static, fp32 and on the device. "
                "Choose another sharding."
            )


@dataclass(frozen=True)
class TableOptimizer:
    """The fused optimizer, which updates the rows inside the backward pass.

    Args:
        name: The update rule. `adagrad` keeps a sum of squares for each value, and `rowwise_adagrad` one for each row.
        lr: The learning rate.
        eps: Added to the denominator of the adaptive rules.
    """

    name: OptimizerName = "rowwise_adagrad"
    lr: float = 0.01
    eps: float = 1e-8

    def __post_init__(self) -> None:
        _require_one_of("A table optimizer's name", self.name, OptimizerName)
        require_at_least(0, lr=self.lr, eps=self.eps)

    def rule(self, step: int) -> UpdateRule:
        return UpdateRule(self.name, float(self.lr), float(self.eps), step)

    def apply_to(self, tables: nn.Module) -> None:
        """Mark TorchRec's unsharded tables, so that the planner counts the optimizer's state and FBGEMM fuses it."""
        settings = {"lr": self.lr} if self.name == "sgd" else {"lr": self.lr, "eps": self.eps}
        _apply_optimizer_in_backward(_FUSED_RULES[self.name], tables.parameters(), settings, register_hook=False)


@dataclass(frozen=True)
class TableSpec:
    """One table, with its size settled. It is named after its feature."""

    name: str
    rows: int
    weighted: bool
    entry: str
    """The key of `table` in model.tables."""
    table: Table
    columns: range
    """All of them, unless this is a slice of a column-wise table."""
    init_center: float = 0.0
    """New rows are within the table's `init_range` of this."""

    batch_setting: ClassVar[str] = "data.batch_size"

    @property
    def dim(self) -> int:
        return len(self.columns)

    @property
    def setting(self) -> str:
        return f"model.tables.{self.entry}"

    @property
    def metric_prefix(self) -> str:
        return "table/" + re.sub(r"\W", lambda odd: f"-{ord(odd[0]):x}", self.entry, flags=re.ASCII) + "/"

    @property
    def rows_setting(self) -> str:
        return self.setting_of("rows_per_rank" if self.table.rows_per_rank else "rows")

    @property
    def cache_rows(self) -> int:
        return min(self.table.cache_rows or math.ceil((self.table.cache_share or 0) * self.rows), self.rows)

    @property
    def waiting_rows(self) -> int:
        return self.table.waiting_rows or self.rows if self.table.admit_after > 1 else 0

    def setting_of(self, key: str) -> str:
        return f"{self.setting}.{key}"

    def form(self, optimizer: TableOptimizer) -> str:
        """The settings that saved values mean nothing without."""
        parts = [f"{self.dim} × {self.table.dtype}", optimizer.name]
        if self.table.dynamic:
            eviction = self.table.eviction or Recency()
            parts += [eviction.describe(), "admission" if self.waiting_rows else "no admission"]
        return ", ".join(parts)

    def slices(self) -> list["TableSpec"]:
        """For column-wise sharding: they do not depend on the ranks, so that checkpoints load on any number."""
        widest = self.dim // self.table.slices if self.table.slices else max(4, min(self.dim // 2, _WIDEST_SLICE))
        width = max(width for width in range(4, widest + 1, 4) if self.dim % width == 0)
        return [replace(self, columns=range(start, start + width)) for start in range(0, self.dim, width)]


def resolve_tables(tables: dict[str, Table], schema: Schema, ranks: int = 1) -> list[TableSpec]:
    """One table for each feature. An entry under the feature's own name wins over its group's."""
    names = Counter(feature.name for feature in schema.features)
    for name, count in names.items():
        if count > 1 or not re.fullmatch(r"\w+", name):
            raise UsageError(f"Rename the feature {name!r}: names are unique, and of letters, digits and _.")
    known = {*names, *(feature.group for feature in schema.features if feature.group)}
    for name in tables:
        if name not in known:
            raise UsageError(f"model.tables.{name} matches no feature of the data. {suggest(name, known)}")
    return [_resolve(tables, feature, ranks) for feature in schema.features]


def _resolve(tables: dict[str, Table], feature: Feature, ranks: int) -> TableSpec:
    key = feature.name if feature.name in tables else feature.group or feature.name
    if key not in tables:
        raise UsageError(f"The data's feature {feature.name!r} has no table. Add model.tables.{key}.dim.")
    table, setting = tables[key], f"model.tables.{key}"
    wanted = table.rows_per_rank * ranks if table.rows_per_rank else table.rows
    if table.dynamic and wanted is None:
        raise UsageError(f"A dynamic table needs a capacity. Set {setting}.rows, or its rows_per_rank.")
    ids = feature.id_count or 2**64
    rows = wanted or ids
    if rows > _MAX_ROWS:
        raise UsageError(f"{setting} would have {rows:,} rows. Set {setting}.dynamic, and fewer rows.")
    if not table.dynamic and rows < ids:
        raise UsageError(
            f"{setting} has {rows:,} rows, but {feature.name!r} has {ids:,} possible ids. "
            f"Leave out {setting}.rows, or set {setting}.dynamic."
        )
    return TableSpec(feature.name, rows, feature.weighted, key, table, range(table.dim))

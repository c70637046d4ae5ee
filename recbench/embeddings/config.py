"""The settings of tables, and how they are matched with the data's features."""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Literal

import torch
from torch import nn
from torch.distributed.optim import _apply_optimizer_in_backward
from torchrec.optim import RowWiseAdagrad

from recbench.data import Feature, Schema
from recbench.errors import UsageError, require_at_least, suggest

_MAX_ROWS = 2**40


@dataclass(frozen=True)
class Table:
    """The table of one feature, or of each feature of a group.

    Args:
        dim: Values in a row; a multiple of 4.
        rows: Rows, over all ranks. Leave it out for one row for each id that the data can hold.
        dynamic: Give ids rows as they are first seen, and evict when full, instead of using the id as the row.
        init_range: New rows are uniform within this distance of zero.
    """

    dim: int
    rows: int | None = None
    dynamic: bool = False
    init_range: float = 0.05

    def __post_init__(self) -> None:
        require_at_least(1, rows=self.rows)
        require_at_least(0, init_range=self.init_range)
        if self.dim < 4 or self.dim % 4:
            raise UsageError(f"FBGEMM needs a table's dim to be a positive multiple of 4, not {self.dim}.")


@dataclass(frozen=True)
class TableOptimizer:
    """FBGEMM's fused optimizer, which updates the rows inside the backward pass.

    Args:
        name: The update rule. `adam` needs a GPU.
        lr: The learning rate.
        eps: Added to the denominator of the adaptive rules.
    """

    name: Literal["sgd", "rowwise_adagrad", "adam"] = "rowwise_adagrad"
    lr: float = 0.01
    eps: float = 1e-8

    def __post_init__(self) -> None:
        require_at_least(0, lr=self.lr, eps=self.eps)

    def check(self, device: torch.device) -> None:
        if self.name == "adam" and device.type != "cuda":
            raise UsageError("FBGEMM has no Adam for the CPU. Set model.table_optimizer.name to rowwise_adagrad.")

    def apply_to(self, tables: nn.Module) -> None:
        """Mark the unsharded tables, so that the planner counts the optimizer's state and FBGEMM fuses it."""
        rule = {"sgd": torch.optim.SGD, "rowwise_adagrad": RowWiseAdagrad, "adam": torch.optim.Adam}[self.name]
        settings = {"lr": self.lr} if self.name == "sgd" else {"lr": self.lr, "eps": self.eps}
        _apply_optimizer_in_backward(rule, tables.parameters(), settings, register_hook=False)


@dataclass(frozen=True)
class TableSpec:
    """One table, with nothing left open. It is named after its feature."""

    name: str
    dim: int
    rows: int
    dynamic: bool
    weighted: bool
    init_range: float


def resolve_tables(tables: dict[str, Table], schema: Schema) -> list[TableSpec]:
    """One table for each feature. An entry under the feature's own name wins over its group's."""
    names = Counter(feature.name for feature in schema.features)
    for name, count in names.items():
        if count > 1 or not re.fullmatch(r"\w+", name):
            raise UsageError(f"Rename the feature {name!r}: names are unique, and of letters, digits and _.")
    known = {*names, *(feature.group for feature in schema.features if feature.group)}
    for name in tables:
        if name not in known:
            raise UsageError(f"model.tables.{name} matches no feature of the data. {suggest(name, known)}")
    return [_resolve(tables, feature) for feature in schema.features]


def _resolve(tables: dict[str, Table], feature: Feature) -> TableSpec:
    key = feature.name if feature.name in tables else feature.group or feature.name
    if key not in tables:
        raise UsageError(f"The data's feature {feature.name!r} has no table. Add model.tables.{key}.dim.")
    table, setting = tables[key], f"model.tables.{key}"
    if table.dynamic and table.rows is None:
        raise UsageError(f"A dynamic table needs a capacity. Set {setting}.rows.")
    ids = feature.id_count or 2**64
    rows = table.rows or ids
    if rows > _MAX_ROWS:
        raise UsageError(f"{setting} would have {rows:,} rows. Set {setting}.dynamic, and fewer rows.")
    if not table.dynamic and rows < ids:
        raise UsageError(
            f"{setting} has {rows:,} rows, but {feature.name!r} has {ids:,} possible ids. "
            f"Leave out {setting}.rows, or set {setting}.dynamic."
        )
    return TableSpec(feature.name, table.dim, rows, table.dynamic, feature.weighted, table.init_range)

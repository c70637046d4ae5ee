"""Matches the settings of tables with the data's features."""

import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from recbench.data import Feature, Schema
from recbench.embeddings.config import Table
from recbench.errors import UsageError, suggest

_MAX_ROWS = 2**40
_WIDEST_SLICE = 512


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

    @property
    def dim(self) -> int:
        return len(self.columns)

    @property
    def setting(self) -> str:
        return f"model.tables.{self.entry}"

    @property
    def rows_setting(self) -> str:
        return f"{self.setting}.{'rows_per_rank' if self.table.rows_per_rank else 'rows'}"

    @property
    def cache_rows(self) -> int:
        return min(self.table.cache_rows or math.ceil((self.table.cache_share or 0) * self.rows), self.rows)

    @property
    def waiting_rows(self) -> int:
        return self.table.waiting_rows or self.rows if self.table.admit_after > 1 else 0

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

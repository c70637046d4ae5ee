"""Direct access to the rows that FBGEMM holds on this rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recbench.embeddings.specs import TableSpec
from recbench.kernels.tables.hashing import initial_rows, table_salt

_VALUES_WRITTEN_AT_ONCE = 2**24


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
    for tables, kernel in fused_kernels(collection):
        for table, weights in zip(tables, kernel.split_embedding_weights(), strict=True):
            first_row, first_column = table.local_metadata.shard_offsets
            yield Shard(specs[table.name], seed, first_row, first_column, weights)

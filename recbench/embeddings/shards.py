"""Direct access to the rows that FBGEMM holds on this rank."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from recbench.embeddings.config import TableSpec
from recbench.embeddings.hashing import initial_rows

_VALUES_WRITTEN_AT_ONCE = 2**22


@dataclass(frozen=True)
class Shard:
    """A range of one table's rows. The tensors are views of FBGEMM's own."""

    spec: TableSpec
    seed: int
    first_row: int
    weights: Tensor
    optimizer_state: list[Tensor]

    @torch.no_grad()
    def reset(self, rows: Tensor, ids: Tensor) -> None:
        """Give the rows the first values of `ids`, and no optimizer history."""
        chunk = max(1, _VALUES_WRITTEN_AT_ONCE // self.spec.dim)
        for some_rows, some_ids in zip(rows.split(chunk), ids.split(chunk), strict=True):
            values = initial_rows(self.seed, self.spec.name, some_ids, self.spec.dim, self.spec.init_range)
            self.weights.index_copy_(0, some_rows, values)
        for state in self.optimizer_state:
            state.index_fill_(0, rows, 0)


def fused_kernels(collection: nn.Module) -> Iterator[tuple[list[Any], Any]]:
    """Each FBGEMM kernel of a sharded collection, after the configs of the tables that it holds."""
    for lookup in collection._lookups:  # type: ignore[union-attr]
        for group in lookup._emb_modules:
            yield group.config.embedding_tables, group.emb_module


def local_shards(collection: nn.Module, specs: dict[str, TableSpec], seed: int) -> Iterator[Shard]:
    for tables, kernel in fused_kernels(collection):
        states = kernel.split_optimizer_states() or [[] for _ in tables]
        for table, weights, state in zip(tables, kernel.split_embedding_weights(), states, strict=True):
            yield Shard(specs[table.name], seed, table.local_metadata.shard_offsets[0], weights, list(state))

"""The sharding plan as data, with estimates for the tables that TorchRec's planner does not see."""

from collections.abc import Mapping
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torchrec.distributed.planner import constants

from recbench.embeddings.config import TableSpec
from recbench.embeddings.routing import RowOwnership
from recbench.kernels.tables.arguments import MAP_BYTES_PER_ROW, Layout, OptimizerName

_WORKING_BYTES_PER_ID = 96
_GIB = 2**30


class Workload(NamedTuple):
    batch_size: int
    ids_per_sample: Mapping[str, float]


class PlannedShard(NamedTuple):
    rank: int
    offset: list[int] | None
    """None where rows go by hash."""
    shape: list[int]
    hbm: float
    host: float
    ms: float
    state: float = 0
    buffers: float = 0
    """The parts of `hbm` that are the optimizer's, and that grow with the batch."""


class PlannedTable(NamedTuple):
    name: str
    collection: str
    sharding: str
    kernel: str
    shards: list[PlannedShard]


class Estimator(NamedTuple):
    """Times are bytes over TorchRec's nominal bandwidths, as if all ids were distinct and none were commoner."""

    workload: Workload
    optimizer: OptimizerName
    pooled: bool
    device: torch.device
    ranks: int

    def stored(self, collection: str, spec: TableSpec, owners: range) -> PlannedTable:
        table, share = spec.table, RowOwnership(owners, owners.start)
        layout, rows = Layout(spec.dim, table.torch_dtype, self.optimizer), share.of(spec.rows)
        ids = self._ids(spec) * self.ranks / len(owners)
        results = (self.workload.batch_size * self.ranks if self.pooled else ids) * spec.dim * 4
        near_rows = rows if table.placement == "device" else share.of(spec.cache_rows)
        mapped = rows * table.dynamic + share.of(spec.waiting_rows) + share.of(spec.cache_rows)
        staged = ids * layout.without_state().row_bytes * (table.placement == "host")

        near = near_rows * layout.row_bytes + mapped * MAP_BYTES_PER_ROW
        buffers = ids * _WORKING_BYTES_PER_ID + staged + 2 * results
        far = 0 if table.placement == "device" else rows * layout.row_bytes
        crossing = 2 * ids * layout.row_bytes * (1 - near_rows / rows)
        cost = self._cost(near + buffers, far, ids * (8 * spec.dim + 2 * layout.row_bytes), crossing)
        offset = [0, spec.columns.start] if len(owners) == 1 else None
        kernel = ("dynamic_" if table.dynamic else "static_") + table.placement
        parts = self._on_gpu(near_rows * _state_bytes(layout), buffers)
        shards = [PlannedShard(rank, offset, [rows, spec.dim], *cost, *parts) for rank in owners]
        return PlannedTable(spec.name, collection, table.sharding or "row_wise", kernel, shards)

    def replicated(self, collection: str, spec: TableSpec) -> PlannedTable:
        layout = Layout(spec.dim, torch.float32, self.optimizer)
        size = spec.rows * (layout.row_bytes + 4 * spec.dim)  # With gradients.
        cost = self._cost(size, 0, 2 * size + self._ids(spec) * 8 * spec.dim, 0)
        parts = self._on_gpu(spec.rows * _state_bytes(layout), 0)
        shards = [PlannedShard(rank, [0, 0], [spec.rows, spec.dim], *cost, *parts) for rank in range(self.ranks)]
        return PlannedTable(spec.name, collection, "data_parallel", "dense", shards)

    def itemized(self, table: PlannedTable, spec: TableSpec) -> PlannedTable:
        """One of TorchRec's, whose planner gives only each shard's total."""
        shards = []
        for shard in table.shards:
            rows, layout = shard.shape[0], Layout(shard.shape[1], spec.table.torch_dtype, self.optimizer)
            beyond_rows = max(0, shard.hbm - rows * layout.without_state().row_bytes)
            state = min(beyond_rows, rows * 4 * layout.state_words)
            shards.append(shard._replace(state=state, buffers=beyond_rows - state))
        return table._replace(shards=shards)

    def _on_gpu(self, state: float, buffers: float) -> tuple[float, float]:
        return (state, buffers) if self.device.type == "cuda" else (0, 0)

    def _ids(self, spec: TableSpec) -> float:
        return self.workload.batch_size * self.workload.ids_per_sample.get(spec.name, 1.0)

    def _cost(self, near: float, far: float, traffic: float, crossing: float) -> tuple[float, float, float]:
        if self.device.type == "cuda":
            return near, far, traffic / constants.HBM_MEM_BW + crossing / constants.HBM_TO_DDR_MEM_BW
        return 0, near + far, (traffic + crossing) / constants.DDR_MEM_BW


def describe_plan(tables: list[PlannedTable], ranks: int) -> dict[str, Any]:
    """Every figure in it is an estimate. An imbalance is the largest rank's figure over the mean."""
    whole: dict[str, PlannedTable] = {}
    for table in tables:  # A stored table's column slices are planned one by one.
        whole.setdefault(table.name, table._replace(shards=[])).shards.extend(table.shards)
    shards = [shard for table in tables for shard in table.shards]
    by_rank = [_totals([shard for shard in shards if shard.rank == rank]) for rank in range(ranks)]
    figures = {name: [totals[name] for totals in by_rank] for name in by_rank[0]}
    return {
        "tables": [_describe_table(table) for table in whole.values()],
        "ranks": [{"rank": rank, **totals} for rank, totals in enumerate(by_rank)],
        "imbalance": {name: round(max(values) / fmean(values), 3) for name, values in figures.items() if any(values)},
    }


def _state_bytes(layout: Layout) -> int:
    return layout.row_bytes - layout.without_state().row_bytes


def _describe_table(table: PlannedTable) -> dict[str, Any]:
    shards = [
        {"rank": each.rank, "offset": each.offset, "shape": each.shape, **_totals([each])} for each in table.shards
    ]
    ranks = sorted({shard.rank for shard in table.shards})
    return table._asdict() | {"ranks": ranks, **_totals(table.shards), "shards": shards}


def _totals(shards: list[PlannedShard]) -> dict[str, float]:
    totals = {
        "hbm_gib": sum(shard.hbm for shard in shards) / _GIB,
        "host_gib": sum(shard.host for shard in shards) / _GIB,
        "ms": sum(shard.ms for shard in shards),
    }
    return {name: float(f"{value:.4g}") for name, value in totals.items()}

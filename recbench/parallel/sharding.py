"""Decides which rank holds which rows: we for the row stores, and TorchRec's planner for its own tables.

The plan comes with estimates of each shard's memory and time, also for the tables that the planner does not see.
"""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from copy import copy
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology, constants
from torchrec.distributed.planner.partitioners import GreedyPerfPartitioner
from torchrec.distributed.planner.stats import Stats
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError, Shard
from torchrec.distributed.types import ShardingPlan

from recbench.embeddings import Tables
from recbench.embeddings.config import TableSpec
from recbench.embeddings.routing import RowOwnership
from recbench.embeddings.static import make_sharders
from recbench.errors import UsageError
from recbench.kernels.tables.arguments import MAP_BYTES_PER_ROW, Layout, OptimizerName
from recbench.limits import usable_host_bytes

GIB = 2**30
SHARE_KEPT_FOR_THE_MODEL = 0.15

_MAX_ROWS_IN_A_STORE = 2**31 - 1
_WORKING_BYTES_PER_ID = 96
_HOT_IDS_PER_ROW = 10

# TorchRec warns that a Topology should come from a factory, which looks the hardware up as we do here.
logging.getLogger("torchrec.distributed.planner.types").addFilter(lambda record: "TopologyFactory" not in record.msg)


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


class Plan(NamedTuple):
    fused: ShardingPlan
    owners: dict[str, range]
    """The ranks of each stored collection."""
    description: dict[str, Any]
    tables: list[PlannedTable]


class Memory(NamedTuple):
    gpu: int | None
    host: int
    """Of a machine."""


class _Machine(NamedTuple):
    device: torch.device
    ranks: int
    local_ranks: int
    hbm: int | None
    host: int
    """For each rank."""


def plan_sharding(
    module: nn.Module,
    device: torch.device,
    ranks: int,
    local_ranks: int,
    workload: Workload,
    memory: Memory | None = None,
) -> Plan:
    """For a module that holds `Tables`, and by default for machines like this one. Nothing is allocated."""
    (tables,) = (part for part in module.modules() if isinstance(part, Tables))
    if memory is None:
        hbm = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else None
        memory = Memory(hbm, usable_host_bytes())
    machine = _Machine(device, ranks, local_ranks, memory.gpu, memory.host // local_ranks)
    owners = _choose_owners(tables, ranks)
    estimator = _Estimator(workload, tables.optimizer.name, tables.pooled, device, ranks, tables.batches_per_step)
    ours = [
        estimator.stored(name, spec, owners[name]) if name in owners else estimator.replicated(name, spec)
        for name, specs in tables.members.items()
        for spec in specs
        if tables.holders[spec.name] != "fbgemm"
    ]
    left = _room_left(machine, ours, tables)
    fused, theirs = _plan_fused(module, tables, left, workload)
    planned = [*(estimator.itemized(table, tables.specs[table.name]) for table in theirs), *ours]
    _warn_of_hot_tables(planned, tables, ranks, workload)
    return Plan(fused, owners, _describe_plan(planned, ranks), planned)


def place_shards(plan: Plan, devices: Sequence[torch.device]) -> None:
    """On each rank's own device. TorchRec takes a node's nth rank to have cuda:n, and torch refuses a stray shard."""
    for tables in plan.fused.plan.values():
        for table in tables.values():
            for shard in table.sharding_spec.shards:
                rank = shard.placement.rank()
                shard.placement = torch.distributed._remote_device(f"rank:{rank}/{devices[rank]}")


def check_shared_gpu(tables: Tables) -> None:
    if fused := [spec for spec in tables.specs.values() if tables.holders[spec.name] == "fbgemm"]:
        raise UsageError(
            f"Gloo ranks that share a GPU cannot have TorchRec shard {fused[0].setting}. Set process_group_backend "
            "to nccl, or choose from: sharding data_parallel, dynamic true, or placement host or cached."
        )


def _warn_of_hot_tables(planned: list[PlannedTable], tables: Tables, ranks: int, workload: Workload) -> None:
    """One rank answers all lookups of a table-wise table, or of a slice. If it has few rows, copies cost far less."""
    hot = {}
    for table in planned if ranks > 1 else ():
        spec, ids = tables.specs[table.name], ranks * workload.batch_size * workload.ids_per_sample.get(table.name, 1)
        if table.sharding in ("table_wise", "column_wise") and ids > _HOT_IDS_PER_ROW * spec.rows:
            hot[table.name] = ids, spec, table.shards[0].rank
    if hot:
        (ids, spec, rank), *others = sorted(hot.values(), key=lambda each: -each[0])
        settings = list(dict.fromkeys(each.setting_of("sharding") for _, each, _ in hot.values()))
        warnings.warn(
            f"The table {spec.name} is hot: it has {spec.rows:,} rows, and rank {rank} alone serves its {ids:,.0f} ids "
            f"a step.{f' {len(others)} more are hot too.' if others else ''} Set {', '.join(settings)} to "
            "data_parallel or, for a dynamic or offloaded table, to row_wise.",
            stacklevel=1,
        )


def _choose_owners(tables: Tables, ranks: int) -> dict[str, range]:
    """Row-wise, unless the config says otherwise. Then the largest goes first, to the emptiest rank."""
    owners, values = {}, [0] * ranks
    stored = {name: tables.members[name] for name in tables.stored()}
    for name, specs in sorted(stored.items(), key=lambda item: -item[1][0].rows * item[1][0].dim):
        spec = specs[0]
        owners[name] = range(ranks)
        if spec.table.sharding in ("table_wise", "column_wise"):
            rank = values.index(min(values))
            owners[name], values[rank] = range(rank, rank + 1), values[rank] + spec.rows * spec.dim
    return owners


def _room_left(machine: _Machine, planned: list[PlannedTable], tables: Tables) -> _Machine:
    shards = [(table, shard) for table in planned for shard in table.shards]
    hbm, host = (
        [sum(getattr(shard, memory) for _, shard in shards if shard.rank == rank) for rank in range(machine.ranks)]
        for memory in ("hbm", "host")
    )
    by_machine = max(
        sum(host[first : first + machine.local_ranks]) for first in range(0, len(host), machine.local_ranks)
    )
    if by_machine > (room := machine.host * machine.local_ranks * (1 - SHARE_KEPT_FOR_THE_MODEL)):
        spec = tables.specs[max(shards, key=lambda pair: pair[1].host)[0].name]
        raise UsageError(
            f"The tables do not fit in host memory: they take {by_machine / GIB:,.1f} GiB of the {room / GIB:,.1f} "
            f"that a machine can spare. Lower {spec.rows_setting} or its dim, set its dtype to fp16, or add machines."
        )
    if machine.hbm and max(hbm) > (room := machine.hbm * (1 - SHARE_KEPT_FOR_THE_MODEL)):
        spec = tables.specs[max(shards, key=lambda pair: pair[1].hbm)[0].name]
        raise UsageError(
            f"The tables do not fit on the GPU: they take {max(hbm) / GIB:,.1f} GiB of the {room / GIB:,.1f} that "
            f"it can spare. Lower {spec.rows_setting} or its cache, set its placement to cached, or add ranks."
        )
    stored: Counter[tuple[str, int]] = Counter()
    for table, shard in shards:
        spec = tables.specs[table.name]
        stored[table.collection, shard.rank] += max(shard.shape[0], spec.waiting_rows // len(table.shards))
        if stored[table.collection, shard.rank] > _MAX_ROWS_IN_A_STORE:
            raise UsageError(
                f"{spec.setting} has over 2^31 rows on one rank, with the tables that share its store. "
                "Lower its rows, or add ranks."
            )
    # The planner keeps its share of whatever it is given, so what is taken here is scaled to match.
    scale = 1 / (1 - SHARE_KEPT_FOR_THE_MODEL)
    return machine._replace(
        hbm=machine.hbm and max(1, machine.hbm - math.ceil(max(hbm) * scale)),
        host=max(1, machine.host - by_machine // machine.local_ranks),
    )


def _plan_fused(
    module: nn.Module, tables: Tables, machine: _Machine, workload: Workload
) -> tuple[ShardingPlan, list[PlannedTable]]:
    device, ranks, local_ranks, hbm, host = machine
    specs = [spec for spec in tables.specs.values() if tables.holders[spec.name] == "fbgemm"]
    if not specs:
        return ShardingPlan({}), []
    chosen = _Chosen()
    planner = EmbeddingShardingPlanner(
        Topology(ranks, device.type, hbm_cap=hbm, ddr_cap=host, local_world_size=local_ranks),
        workload.batch_size,
        storage_reservation=FixedPercentageStorageReservation(SHARE_KEPT_FOR_THE_MODEL),
        constraints={spec.name: _constraints(spec, ranks, workload.ids_per_sample) for spec in specs},
        partitioner=QuickPartitioner(),
        stats=[chosen],
        debug=False,
    )
    try:
        return planner.plan(module, make_sharders()), chosen.tables
    except PlannerError as error:
        gib = sum(spec.rows * spec.dim * spec.table.torch_dtype.itemsize for spec in specs) / GIB
        raise UsageError(
            f"The tables do not fit: they take {gib:,.1f} GiB before optimizer state and buffers, and {ranks} "
            f"{device.type} rank(s) have {(hbm or host) / GIB:.1f} GiB each for them. In model.tables, lower the rows "
            f"or dim, set a placement of cached, or make a table dynamic with fewer rows; or add ranks. "
            f"(TorchRec: {error.error_type.value})"
        ) from None


def _constraints(spec: TableSpec, ranks: int, ids_per_sample: Mapping[str, float]) -> ParameterConstraints:
    leaves_a_rank_empty = (ranks - 1) * math.ceil(spec.rows / ranks) >= spec.rows  # Which FBGEMM fails on.
    if spec.table.sharding == "row_wise" and leaves_a_rank_empty:
        raise UsageError(f"{spec.rows} rows are too few to split over {ranks} ranks. Change {spec.setting}.sharding.")
    # On one rank, row-wise routing would sort the ids and wait for the device, all for nothing.
    free_choice = ["table_wise"] if ranks == 1 or leaves_a_rank_empty else ["table_wise", "row_wise"]
    return ParameterConstraints(
        sharding_types=[spec.table.sharding] if spec.table.sharding else free_choice,
        min_partition=spec.slices()[0].dim,
        pooling_factors=[max(ids_per_sample.get(spec.name, 1.0), 0.01)],
        is_weighted=spec.weighted,
    )


class QuickPartitioner(GreedyPerfPartitioner):
    """Makes TorchRec's planner quick on many ranks, without changing its plan.

    The planner deep-copies each proposal that beats the best so far: half a minute for 100 tables on 128 ranks.
    """

    def partition(self, *args: Any, **kwargs: Any) -> list[Any]:
        return _Placed(super().partition(*args, **kwargs))


class _Placed(list):
    def __deepcopy__(self, _: object) -> list[Any]:
        """Later proposals change only the shards' ranks."""
        options = list(map(copy, self))
        for option in options:
            option.shards = [Shard(**vars(shard)) for shard in option.shards]
        return options


class _Chosen(Stats):
    """The planner hands its estimates only to such a listener."""

    def log(self, *, best_plan: list[Any], **_: Any) -> None:
        self.tables = [
            PlannedTable(
                option.name,
                option.path.rpartition(".")[2],
                option.sharding_type,
                option.compute_kernel,
                [
                    PlannedShard(each.rank, each.offset, each.size, each.storage.hbm, each.storage.ddr, each.perf.total)
                    for each in option.shards
                ],
            )
            for option in best_plan
        ]


class _Estimator(NamedTuple):
    """Times are bytes over TorchRec's nominal bandwidths, as if all ids were distinct and none were commoner."""

    workload: Workload
    optimizer: OptimizerName
    pooled: bool
    device: torch.device
    ranks: int
    batches_per_step: int

    def stored(self, collection: str, spec: TableSpec, owners: range) -> PlannedTable:
        table, ownership = spec.table, RowOwnership(owners, owners.start)
        layout, rows = Layout(spec.dim, table.torch_dtype, self.optimizer), ownership.of(spec.rows)
        ids = self._ids(spec) * self.ranks / len(owners)
        results = (self.workload.batch_size * self.ranks if self.pooled else ids) * spec.dim * 4
        near_rows = rows if table.placement == "device" else ownership.of(spec.cache_rows)
        mapped = rows * table.dynamic + ownership.of(spec.waiting_rows) + ownership.of(spec.cache_rows)
        staged = ids * layout.without_state().row_bytes * (table.placement == "host")

        near = near_rows * layout.row_bytes + mapped * MAP_BYTES_PER_ROW
        buffers = ids * _WORKING_BYTES_PER_ID + staged + 2 * results
        if self.batches_per_step > 1:  # Each batch's gradient is held, and they are then joined in a copy.
            buffers += self.batches_per_step * (ids * _WORKING_BYTES_PER_ID + 2 * results)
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


def _state_bytes(layout: Layout) -> int:
    return layout.row_bytes - layout.without_state().row_bytes


def _describe_plan(tables: list[PlannedTable], ranks: int) -> dict[str, Any]:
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


def _describe_table(table: PlannedTable) -> dict[str, Any]:
    shards = [
        {"rank": each.rank, "offset": each.offset, "shape": each.shape, **_totals([each])} for each in table.shards
    ]
    ranks = sorted({shard.rank for shard in table.shards})
    return table._asdict() | {"ranks": ranks, **_totals(table.shards), "shards": shards}


def _totals(shards: list[PlannedShard]) -> dict[str, float]:
    totals = {
        "hbm_gib": sum(shard.hbm for shard in shards) / GIB,
        "host_gib": sum(shard.host for shard in shards) / GIB,
        "ms": sum(shard.ms for shard in shards),
    }
    return {name: float(f"{value:.4g}") for name, value in totals.items()}

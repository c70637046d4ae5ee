"""Decides which rank holds which rows."""

import logging
from typing import Any

import psutil
import torch
from torch import nn
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.storage_reservations import FixedPercentageStorageReservation
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.types import ShardingPlan

from recbench.embeddings import Tables
from recbench.embeddings.sharders import make_sharders
from recbench.errors import UsageError

_SHARE_KEPT_FOR_THE_MODEL = 0.15

# TorchRec warns that a Topology should come from a factory, which looks the hardware up as we do here.
logging.getLogger("torchrec.distributed.planner.types").addFilter(lambda record: "TopologyFactory" not in record.msg)


def plan_sharding(
    module: nn.Module, device: torch.device, ranks: int, local_ranks: int, batch_size: int
) -> ShardingPlan:
    """Run TorchRec's planner on a module that holds `Tables`. Nothing is allocated."""
    specs = [spec for part in module.modules() if isinstance(part, Tables) for spec in part.specs.values()]
    for spec in specs:
        # Rounding the shards up can leave the last one almost `ranks` rows short.
        if spec.dynamic and spec.rows < ranks * (ranks + 1):
            raise UsageError(f"The dynamic table {spec.name!r} needs at least {ranks * (ranks + 1)} rows here.")
    on_gpu = device.type == "cuda"
    memory = torch.cuda.get_device_properties(device).total_memory if on_gpu else None
    host_memory = psutil.virtual_memory().total // local_ranks
    topology = Topology(ranks, device.type, hbm_cap=memory, ddr_cap=host_memory, local_world_size=local_ranks)
    reservation = FixedPercentageStorageReservation(_SHARE_KEPT_FOR_THE_MODEL)
    planner = EmbeddingShardingPlanner(topology, batch_size, storage_reservation=reservation, stats=[], debug=False)
    try:
        return planner.plan(module, make_sharders(ranks))
    except PlannerError as error:
        gib = sum(spec.rows * spec.dim for spec in specs) * 4 / 2**30
        raise UsageError(
            f"The tables do not fit: they take {gib:,.1f} GiB before optimizer state and buffers, and {ranks} "
            f"{device.type} rank(s) have {(memory or host_memory) / 2**30:.1f} GiB each. Lower the rows or dim in "
            f"model.tables, make a table dynamic with fewer rows, or add ranks. (TorchRec: {error.error_type.value})"
        ) from None


def describe_plan(plan: ShardingPlan) -> list[dict[str, Any]]:
    return [
        {
            "name": name,
            "collection": path.rpartition(".")[2],
            "sharding": table.sharding_type,
            "kernel": table.compute_kernel,
            "shards": [
                {"rank": rank, "offset": shard.shard_offsets, "shape": shard.shard_sizes}
                for rank, shard in zip(table.ranks, table.sharding_spec.shards, strict=True)
            ],
        }
        for path, tables in plan.plan.items()
        for name, table in tables.items()
    ]

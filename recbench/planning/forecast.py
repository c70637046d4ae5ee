"""Puts the sharding plan, the traced step, the expected loads and the tables' traffic together."""

import bisect
import logging
from copy import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import numpy as np
import torch
from lightning.pytorch import Trainer

from recbench.data import SequenceBatch, SequenceSchema
from recbench.data.batch import take_apart
from recbench.data.distinct import with_distinct_ids
from recbench.embeddings import Tables
from recbench.errors import UsageError
from recbench.parallel.config import DTYPES, Transit
from recbench.parallel.sharding import (
    GIB,
    SHARE_KEPT_FOR_THE_MODEL,
    Memory,
    Plan,
    PlannedTable,
    Workload,
    plan_sharding,
)
from recbench.planning.loads import Loads, batch_count, batch_of, estimate_loads
from recbench.planning.tracing import Activations, DenseModel
from recbench.training import RecModule, ShardedStrategy
from recbench.training.checks import check_balancing, check_optimization, limited
from recbench.training.cli import DryRun
from recbench.training.optimizers import state_per_weight

USABLE_SHARE = 0.9
"""Of a GPU's memory. The rest is left for the CUDA context, NCCL's buffers and the allocator's gaps."""

_MIB = 2**20
_ID_BYTES = 8
_VALUE_BYTES = 4
_LARGEST_BATCH = 2**31
_CUDA = torch.device("cuda")


@dataclass(frozen=True)
class PlannedCluster:
    gpus: int
    gpus_per_node: int
    gpu_gib: float
    host_gib: float
    """Of a node."""


class Forecast:
    def __init__(self, module: RecModule, trainer: Trainer, cluster: PlannedCluster) -> None:
        self._module, self._cluster, data, ranks = module, cluster, module.data, cluster.gpus
        strategy = cast(ShardedStrategy, trainer.strategy)
        self._parallelism = parallelism = strategy.parallelism
        self._transit = strategy.transit
        self._batch_size = data.batch_size
        self._tables = tables = module.build_tables(0, _CUDA, ranks, trainer.accumulate_grad_batches)
        if tables.batches_per_step > 1:
            tables.check_accumulation()
        self._moments = state_per_weight(module.chosen_optimizer or module.dense_optimizer.build)
        self._dense = dense = DenseModel(module, tables, parallelism, ranks, trainer.precision == "bf16-mixed")
        if module.balance:
            check_balancing(dense.model, data.schema, ranks)
        distinct = dense.model.distinct_inputs
        workload = Workload(data.batch_size, data.looked_up_per_sample(distinct))
        self._plan, self._refusal = _plan_tables(tables, cluster, workload)

        steps = _planned_steps(trainer, batch_count(data, ranks))
        self._loads = estimate_loads(dense.model, data, ranks, parallelism.group_size, steps, module.balance)
        other = copy(data)
        other.batch_size = data.batch_size // 4 if data.batch_size >= 16 else data.batch_size * 8
        batches = batch_of(other, 0, 1, 0), self._loads.heaviest_batch
        trained = (with_distinct_ids(module.for_training(batch, 0), distinct) for batch in batches)
        self._activations = Activations(*map(dense.trace, trained))

        shards = [shard for table in self._plan.tables for shard in table.shards]
        self._table_bytes = {
            part: np.bincount([shard.rank for shard in shards], [getattr(shard, part) for shard in shards], ranks)
            for part in ("hbm", "host", "state", "buffers")
        }

    def describe(self) -> dict[str, Any]:
        parts = self._parts(self._batch_size)
        memory: dict[str, Any] = {"hbm": sum(parts.values()), "host": self._table_bytes["host"], **parts}
        problem, loads, parallelism = self._problem(), self._loads, self._parallelism
        return {
            "estimates": True,
            "cluster": vars(self._cluster),
            "mesh": {
                "data": self._cluster.gpus // parallelism.group_size,
                "context": parallelism.context.size,
                "tensor": parallelism.tensor.size,
            },
            "batch_size": self._batch_size,
            "fits": problem is None,
            "problem": problem,
            "largest_batch": self._largest_batch(),
            "ranks": [
                {"rank": rank} | {f"{name}_gib": _rounded(sizes[rank] / GIB) for name, sizes in memory.items()}
                for rank in range(self._cluster.gpus)
            ],
            "tables": self._plan.description["tables"],
            "sent_mib": {name: _rounded(size / _MIB) for name, size in self._traffic().items()},
            "imbalance": {
                "expected": _rounded(loads.imbalance_after if self._module.balance else loads.imbalance_before),
                "unbalanced": _rounded(loads.imbalance_before),
                "balanced": _rounded(loads.imbalance_after),
            },
            "loads_from": loads.method,
        }

    def _parts(self, batch_size: int) -> dict[str, np.ndarray]:
        """Each rank's GPU memory at its peak. At another batch size, the tables stay where they are."""
        tables, weights = self._table_bytes, np.full(self._cluster.gpus, self._dense.weight_bytes)
        peaks = self._loads.peaks
        if batch_size != self._batch_size:
            peaks = np.full(len(peaks), self._loads.peak_for(batch_size, self._batch_size))
        activations = {peak: self._activations.peak_bytes(peak) for peak in set(peaks)}
        return {
            "tables": tables["hbm"] - tables["state"] - tables["buffers"],
            "optimizer": tables["state"] + self._moments * weights,
            "dense": 2 * weights,  # With their gradients.
            "lookups": tables["buffers"] * batch_size / self._batch_size,
            "activations": np.array([activations[peak] for peak in peaks]),
        }

    def _problem(self) -> str | None:
        peak, usable = np.max(sum(self._parts(self._batch_size).values())) / GIB, USABLE_SHARE * self._cluster.gpu_gib
        if self._refusal or peak <= usable:
            return self._refusal
        return f"A rank needs {peak:,.1f} GiB, and a GPU can spare {usable:,.1f} of its {self._cluster.gpu_gib:g}."

    def _largest_batch(self) -> int:
        def too_large(batch_size: int) -> bool:
            parts, capacity = self._parts(batch_size), self._cluster.gpu_gib * GIB
            tables = parts["tables"] + self._table_bytes["state"] + parts["lookups"]
            refused = tables.max() > (1 - SHARE_KEPT_FOR_THE_MODEL) * capacity
            return refused or np.max(sum(parts.values())) > USABLE_SHARE * capacity

        largest = bisect.bisect_left(range(1, _LARGEST_BATCH), True, key=too_large)
        # A refusal that the batch does not explain, as for lack of host memory, holds for any.
        return 0 if self._refusal and largest >= self._batch_size else largest

    def _traffic(self) -> dict[str, float]:
        ranks, loads, schema = self._cluster.gpus, self._loads, self._module.data.schema
        sent = _table_traffic(self._plan.tables, self._tables, ranks, self._batch_size, loads, self._transit)
        packed = DTYPES[self._transit.dense_gradients].itemsize / _VALUE_BYTES
        sent["gradients"] += 2 * (ranks - 1) / ranks * self._dense.replicated_bytes * packed
        sent["gradients"] /= self._tables.batches_per_step  # Only a step's last batch sends them.
        if self._parallelism.group_size > 1:
            sent["layers"] = self._activations.bytes_sent(loads.mean)
        if self._module.balance:
            batch = take_apart(cast(SequenceBatch, loads.heaviest_batch), cast(SequenceSchema, schema))
            share = loads.mean / max(1, self._activations.heavy.load)
            sent["balancer"] = batch.values.nbytes * share * (ranks - 1) / ranks
        return sent


class _Unchecked(DryRun):
    def after_instantiate_classes(self) -> None:
        self.model.trainer = self.trainer
        self.trainer.datamodule = self.datamodule  # type: ignore[attr-defined]


def build_unchecked(config_file: Path) -> tuple[RecModule, Trainer]:
    """A config's objects, without the checks that ask for this machine's devices."""
    logging.disable(logging.INFO)  # Lightning would tell of this machine, which is not the one planned for.
    try:
        cli = _Unchecked(["fit", f"--config={config_file}"])
    finally:
        logging.disable(logging.NOTSET)
    if not isinstance(cli.model, RecModule) or not isinstance(cli.trainer.strategy, ShardedStrategy):
        raise UsageError(
            f"Only a RecModule under ShardedStrategy can be planned, and this is {type(cli.model).__name__}."
        )
    check_optimization(cli.trainer)
    return cli.model, cli.trainer


def _plan_tables(tables: Tables, cluster: PlannedCluster, workload: Workload) -> tuple[Plan, str | None]:
    """If the tables do not fit: the plan for machines on which they would, and the refusal."""
    refusals: list[UsageError] = []
    for times in (1, 2, 16, 2**20):
        memory = Memory(int(times * cluster.gpu_gib * GIB), int(times * cluster.host_gib * GIB))
        try:
            plan = plan_sharding(tables, _CUDA, cluster.gpus, cluster.gpus_per_node, workload, memory)
            return plan, str(refusals[0]) if refusals else None
        except UsageError as error:
            refusals.append(error)
    raise refusals[-1]


def _table_traffic(
    planned: list[PlannedTable], tables: Tables, ranks: int, batch_size: int, loads: Loads, transit: Transit
) -> dict[str, float]:
    """The bytes that a rank sends for the tables in a step, on average over the ranks.

    They are `ids` to their rows' ranks, `rows` back and their gradients out, and the `gradients` of replicated tables.
    """
    sent = dict.fromkeys(("ids", "rows", "gradients"), 0.0)
    for table in planned:
        spec, holder = tables.specs[table.name], tables.holders[table.name]
        if holder == "replica":
            sent["gradients"] += 2 * spec.rows * spec.dim * DTYPES[transit.dense_gradients].itemsize
            continue
        # Where rows go by id, every rank gets a length for each sample, and sends back a partial sum for each bag.
        by_id = holder == "store" or table.sharding == "row_wise"
        slices = table.shards[:1] if by_id else table.shards
        ids, bags = batch_size * loads.ids_per_sample.get(table.name, 0), batch_size * (ranks if by_id else 1)
        has_factor = spec.weighted
        if not tables.pooled:
            ids *= loads.distinct_share.get(table.name, 1)
            if holder == "store":  # It sends each rank one sequence, with the ids' counts.
                bags, has_factor = ranks, True
        sent["ids"] += len(slices) * (ids * (_ID_BYTES + _VALUE_BYTES * has_factor) + bags * _VALUE_BYTES)
        widest = tables.lookup_dtype.itemsize if holder == "fbgemm" else _VALUE_BYTES  # A store casts on arrival.
        both_ways = sum(min(DTYPES[each].itemsize, widest) for each in (transit.rows, transit.row_gradients))
        sent["rows"] += (bags if tables.pooled else ids) * sum(each.shape[1] for each in slices) * both_ways
    return {name: size * (ranks - 1) / ranks for name, size in sent.items()}


def _planned_steps(trainer: Trainer, batches: int) -> int:
    epochs = trainer.max_epochs if trainer.max_epochs and trainer.max_epochs > 0 else 1000
    steps = epochs * max(1, limited(batches, trainer.limit_train_batches))
    return min(steps, trainer.max_steps * trainer.accumulate_grad_batches) if trainer.max_steps > 0 else steps


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")

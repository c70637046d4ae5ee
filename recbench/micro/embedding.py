"""Times the forward and backward passes of tables alone: ours, and FBGEMM's as the baseline.

A step is one pass over all the batches, which wait on the device. With a step for each batch, Lightning would take
longer than the lookup.
"""

import math
from collections.abc import Callable
from statistics import fmean
from typing import Any, Literal

import torch
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from fbgemm_gpu.split_embedding_configs import EmbOptimType, SparseType
from torch import Tensor
from torch.utils.data import DataLoader
from torchrec import KeyedJaggedTensor

from recbench.data import SyntheticClicks
from recbench.embeddings import Eviction, Table, TableOptimizer
from recbench.embeddings.config import resolve_tables
from recbench.embeddings.store import Request, RowStore
from recbench.errors import UsageError, require_at_least
from recbench.kernels.tables.arguments import Layout
from recbench.limits import usable_host_bytes
from recbench.micro.base import Benchmark, Metrics
from recbench.micro.timer import Timer

LookUp = Callable[[KeyedJaggedTensor], Tensor]

_FBGEMM_RULES = {
    "sgd": "exact_sgd",
    "rowwise_adagrad": "exact_row_wise_adagrad",
    "adagrad": "exact_adagrad",
    "adam": "adam",
}
_FBGEMM_CACHE_WAYS = 32


class LookupPasses(SyntheticClicks):
    def __init__(self, passes: int = 5, **kwargs: Any) -> None:
        """The ids for EmbeddingBenchmark: one group of unweighted features.

        Args:
            passes: How often all the batches are looked up.
        """
        super().__init__(**kwargs)
        require_at_least(1, passes=passes)
        if len(self.features) > 1 or any(group.weighted for group in self.features.values()):
            raise UsageError("The benchmark takes one group of unweighted features. Change data.features.")
        self.passes = passes

    def train_dataloader(self) -> DataLoader:
        return DataLoader(range(self.passes), batch_size=None)  # type: ignore[arg-type]


class EmbeddingBenchmark(Benchmark):
    data_class = LookupPasses

    def __init__(
        self,
        kernel: Literal["recbench", "fbgemm"] = "recbench",
        placement: Literal["device", "host", "cached"] = "device",
        cached_share_of_touched: float | None = None,
        dim: int = 128,
        dtype: Literal["fp32", "fp16"] = "fp32",
        pooled: bool = False,
        rows_share_of_touched: float | None = None,
        eviction: Eviction | None = None,
        optimizer: TableOptimizer = TableOptimizer("adam"),
    ) -> None:
        """Reports `lookup_ms`, `lookup_forward_ms` and `lookup_backward_ms`: the means of a pass, for one batch.

        Args:
            kernel: Our dynamic tables, or FBGEMM's static ones.
            placement: As for a table. FBGEMM's host tables are host-mapped too, not managed memory.
            cached_share_of_touched: The cache's size, as a share of the distinct ids of all the batches.
            dim: Values in a row.
            dtype: How the rows are stored.
            pooled: Sum each sample's rows, instead of returning them all.
            rows_share_of_touched: The capacity of our tables, likewise. Leave it out for room for every id.
            eviction: Their policy.
            optimizer: The fused optimizer.
        """
        super().__init__()
        if (placement == "cached") != (cached_share_of_touched is not None):
            raise UsageError("Set model.cached_share_of_touched if model.placement is cached, and only then.")
        if kernel == "fbgemm" and (rows_share_of_touched or eviction):
            raise UsageError("FBGEMM's tables are static. Remove model.rows_share_of_touched and model.eviction.")
        require_at_least(
            1e-6, cached_share_of_touched=cached_share_of_touched, rows_share_of_touched=rows_share_of_touched
        )
        self.kernel, self.placement, self.cached_share = kernel, placement, cached_share_of_touched
        self.dim, self.dtype_name, self.pooled = dim, dtype, pooled
        self.rows_share, self.eviction, self.optimizer = rows_share_of_touched, eviction, optimizer

    def setup(self, stage: str) -> None:
        super().setup(stage)
        self.data: LookupPasses = self.trainer.datamodule  # type: ignore[attr-defined]
        on_gpu, table = self.trainer.strategy.root_device.type == "cuda", self._table(touched=1)
        if self.kernel == "fbgemm" and not on_gpu and (self.placement != "device" or self.optimizer.name == "adam"):
            raise UsageError("On a CPU, FBGEMM has only the placement device, and no Adam.")
        if self.kernel == "fbgemm" and (self.optimizer.name, self.dtype_name) == ("adam", "fp16"):
            raise UsageError("FBGEMM's Adam fails on fp16 rows. Change model.optimizer.name or model.dtype.")
        size = len(self.data.schema.features) * (table.rows or 0)
        size *= Layout(self.dim, table.torch_dtype, self.optimizer.name).row_bytes
        if (self.placement != "device" or not on_gpu) and size > usable_host_bytes():
            raise UsageError(f"The tables take {size / 2**30:,.1f} GiB, more than the host has. Lower the ids' max.")

    def on_train_start(self) -> None:
        data = self.data
        self.batches = [batch.ids.to(self.device) for batch in data.make_pool(data.batches) if batch.ids is not None]
        self.look_up = self._build()
        longest = max(len(batch.values()) for batch in self.batches)
        results = len(data.schema.features) * data.batch_size if self.pooled else longest
        self.gradients = torch.randn(results * self.dim, device=self.device)

    def measure(self, prepared: Metrics) -> Metrics:
        """On a GPU, the times are the compute stream's, with any wait for the host."""
        with torch.autograd.set_multithreading_enabled(False):  # As in training.
            timer = Timer(self.device, on_stream=True)
            for batch in self.batches:
                values = self.look_up(batch)
                timer.lap("lookup_forward_ms")
                values.backward(self.gradients[: values.numel()].view_as(values))
                timer.lap("lookup_backward_ms")
        means, ids = timer.means(), sum(len(batch.values()) for batch in self.batches)
        return {"lookup_ms": sum(means.values()), **means, "samples": ids}

    def _build(self) -> LookUp:
        names = self.batches[0].keys()
        touched = fmean(len(torch.cat([batch[name].values() for batch in self.batches]).unique()) for name in names)
        return (self._ours if self.kernel == "recbench" else self._fbgemms)(self._table(max(touched, 1)))

    def _table(self, touched: float) -> Table:
        rows = math.ceil(self.rows_share * touched) if self.rows_share else self.data.schema.features[0].id_count
        cache_rows = math.ceil(self.cached_share * touched) if self.cached_share else None
        settings: dict[str, Any] = {"dtype": self.dtype_name, "placement": self.placement, "eviction": self.eviction}
        return Table(self.dim, rows, dynamic=True, cache_rows=cache_rows, **settings)

    def _ours(self, table: Table) -> LookUp:
        specs = resolve_tables(dict.fromkeys(self.data.features, table), self.data.schema)
        store = RowStore(specs, self.optimizer, 0, self.device)
        return lambda batch: store.train(Request.of(batch, self.pooled))

    def _fbgemms(self, table: Table) -> LookUp:
        places, on_gpu, count = fbgemm.EmbeddingLocation, self.device.type == "cuda", len(self.data.schema.features)
        location = {"device": places.DEVICE, "host": places.MANAGED, "cached": places.MANAGED_CACHING}[self.placement]
        where = (location, fbgemm.ComputeDevice.CUDA) if on_gpu else (places.HOST, fbgemm.ComputeDevice.CPU)
        kernel = fbgemm.SplitTableBatchedEmbeddingBagsCodegen(
            [(table.rows, table.dim, *where)] * count,
            cache_sets=math.ceil(count * (table.cache_rows or 0) / _FBGEMM_CACHE_WAYS),
            weights_precision=SparseType(table.dtype),
            optimizer=EmbOptimType(_FBGEMM_RULES[self.optimizer.name]),
            learning_rate=self.optimizer.lr,
            eps=self.optimizer.eps,
            stochastic_rounding=False,
            pooling_mode=fbgemm.PoolingMode.SUM if self.pooled else fbgemm.PoolingMode.NONE,
            device=self.device,
            uvm_host_mapped=True,
        )
        offsets = {id(batch): batch.offsets().long() for batch in self.batches}
        return lambda batch: kernel(batch.values(), offsets[id(batch)])

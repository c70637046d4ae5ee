"""TorchRec's train pipelines, stepped by Lightning."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist
from torchrec.distributed.types import NoWait

from recbench.data import Batch
from recbench.embeddings import Tables
from recbench.embeddings.sharded_collection import StoredCollection
from recbench.errors import UsageError
from recbench.parallel.recommender import ShardedRecommender
from recbench.records import report, span

PipelineName = Literal["base", "sparse_dist", "prefetch"]

_NOTHING_PIPELINED = "No table's lookup could be pipelined: {}. Set model.pipeline to base."


class Pipeline:
    """What we add to a TorchRec pipeline, whose `progress(batches)` trains on one batch and `reset()` empties it."""

    progress: Callable[[Iterator[Batch]], Any]
    reset: Callable[[], None]

    def __init__(
        self, model: ShardedRecommender, optimizer: Optimizer, backward: Callable[[Tensor], None], inplace_copy: bool
    ) -> None:
        super().__init__(model, optimizer, model.device, enable_inplace_copy_batch=inplace_copy)  # type: ignore[call-arg]
        self._backward = backward  # Through Lightning, so that callbacks see it.
        self._tables = model.module.tables

    @classmethod
    def check(cls, tables: Tables) -> None:
        """Before training: whether it has anything to do."""

    def pause(self) -> None:
        """Let the model be called directly, for validation. Batches in flight stay so."""

    def resume(self) -> None:
        pass

    def describe(self) -> dict[str, Any]:
        """What really ran ahead, for the run's record."""
        return {}


class BasePipeline(Pipeline, TrainPipelineBase):
    """Copies the next batch to the device while this one trains."""


class SparseDistPipeline(Pipeline, TrainPipelineSparseDist):
    """Also sends the next batch's ids to their tables' ranks while this one trains."""

    _pipelined: tuple[str, ...] = ()

    @classmethod
    def check(cls, tables: Tables) -> None:
        if all(spec.table.sharding == "data_parallel" for spec in tables.specs.values()):
            raise UsageError(_NOTHING_PIPELINED.format("data_parallel tables exchange no ids"))

    def pause(self) -> None:
        if self._model_attached:
            self.detach()

    def resume(self) -> None:
        if not self._model_attached:
            # The next batch's ids are already on their way. Sending them again would mix up two exchanges.
            self.attach(sparse_dist=False)

    def describe(self) -> dict[str, Any]:
        tables = {name: [spec.name for spec in specs] for name, specs in self._tables.members.items()}
        return {
            "pipelined": {name: tables[name] for name in self._pipelined},
            "not_pipelined": {name: tables[name] for name in tables if name not in self._pipelined},
        }

    def wait_sparse_data_dist(self, context: Any) -> None:
        with span("input distribution"):
            super().wait_sparse_data_dist(context)

    def _pipeline_model(self, *args: Any, **kwargs: Any) -> None:
        super()._pipeline_model(*args, **kwargs)
        self._pipelined = tuple(
            name for name, each in self._tables.collections.items() if each in self._pipelined_modules
        )
        if not self._pipelined:
            raise UsageError(_NOTHING_PIPELINED.format("it must take a field of the batch as it is"))


class PrefetchPipeline(SparseDistPipeline):
    """Also gives the next batch's ids their rows, and brings those to the device, while this one trains."""

    @classmethod
    def check(cls, tables: Tables) -> None:
        super().check(tables)
        if not tables.stored():
            warnings.warn(
                "No table is dynamic or offloaded, so prefetch does only what sparse_dist does.", stacklevel=1
            )

    def describe(self) -> dict[str, Any]:
        prefetched = [name for name in self._pipelined if name in self._tables.stored()]
        return super().describe() | {"prefetched": prefetched}

    def wait_sparse_data_dist(self, context: Any) -> None:
        """TorchRec calls this between the forward and backward passes of the batch before."""
        super().wait_sparse_data_dist(context)
        requests = context.input_dist_tensors_requests
        for module in self._pipelined_modules:
            if isinstance(module, StoredCollection):
                with span("embedding"), self._data_dist_stream or nullcontext():
                    features = requests[module.forward.name].wait()
                    module.prefetch(features)
                requests[module.forward.name] = NoWait(features)


PIPELINES: dict[PipelineName, type[Pipeline]] = {
    "base": BasePipeline,
    "sparse_dist": SparseDistPipeline,
    "prefetch": PrefetchPipeline,
}


def timed_batches(loader: DataLoader, epoch: int, start: int, stop: int) -> Iterator[Batch]:
    """An epoch's batches [start, stop), reporting the time that each is waited for.

    It is a new object each epoch even with persistent workers, whose one iterator TorchRec would
    remember as exhausted.
    """
    started = time.perf_counter()
    loader.sampler.go_to(epoch, start)  # type: ignore[attr-defined]
    with span("data"):
        batches = islice(loader, stop - start)
    while True:
        with span("data"):
            batch = next(batches, None)
        if batch is None:
            return
        report(data_ms=(time.perf_counter() - started) * 1000)
        yield batch
        started = time.perf_counter()

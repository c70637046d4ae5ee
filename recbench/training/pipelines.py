"""TorchRec's train pipelines, stepped by Lightning."""

import time
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, Literal

from torch import Tensor
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torchrec.distributed.train_pipeline import TrainPipelineBase, TrainPipelineSparseDist

from recbench.data import Batch
from recbench.errors import UsageError
from recbench.parallel.sharded import ShardedRecommender
from recbench.records import report

PipelineName = Literal["base", "sparse_dist"]


class Pipeline:
    """What we add to a TorchRec pipeline, whose `progress(batches)` trains on one batch and `reset()` empties it."""

    progress: Callable[[Iterator[Batch]], Any]
    reset: Callable[[], None]

    def __init__(self, model: ShardedRecommender, optimizer: Optimizer, backward: Callable[[Tensor], None]) -> None:
        super().__init__(model, optimizer, model.device)  # type: ignore[call-arg]
        self._backward = backward  # Through Lightning, so that callbacks see it.

    def pause(self) -> None:
        """Let the model be called directly, for validation. Batches in flight stay so."""

    def resume(self) -> None:
        pass


class BasePipeline(Pipeline, TrainPipelineBase):
    """Copies the next batch to the device while this one trains."""


class SparseDistPipeline(Pipeline, TrainPipelineSparseDist):
    """Also sends the next batch's ids to their tables' ranks while this one trains."""

    def pause(self) -> None:
        if self._model_attached:
            self.detach()

    def resume(self) -> None:
        if not self._model_attached:
            # The next batch's ids are already on their way. Sending them again would mix up two exchanges.
            self.attach(sparse_dist=False)

    def _pipeline_model(self, *args: Any, **kwargs: Any) -> None:
        super()._pipeline_model(*args, **kwargs)
        if len(self._pipelined_modules) < len(self._model.module.tables.collections):
            raise UsageError("TorchRec could not pipeline every table's lookup. Set model.pipeline to base.")


PIPELINES: dict[PipelineName, type[Pipeline]] = {"base": BasePipeline, "sparse_dist": SparseDistPipeline}


def timed_batches(loader: DataLoader, epoch: int, start: int, stop: int) -> Iterator[Batch]:
    """An epoch's batches [start, stop), reporting the time that each is waited for.

    It is a new object each epoch even with persistent workers, whose one iterator TorchRec would
    remember as exhausted.
    """
    started = time.perf_counter()
    loader.sampler.set_epoch(epoch)  # type: ignore[attr-defined]
    for batch in islice(loader, start, stop):
        report(data_ms=(time.perf_counter() - started) * 1000)
        yield batch
        started = time.perf_counter()

"""TorchRec's train pipelines, stepped by Lightning."""

import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from itertools import islice
from typing import Any, Literal, NamedTuple
from weakref import WeakMethod

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader
from torch.utils.hooks import RemovableHandle
from torchrec.distributed.train_pipeline import train_pipelines as torchrec
from torchrec.distributed.train_pipeline.runtime_forwards import InSyncEmbeddingPipelinedForward
from torchrec.distributed.types import NoWait

from recbench.data import Batch
from recbench.data.lookups import blocks_of
from recbench.embeddings import Tables
from recbench.embeddings.sharded_collection import StoredCollection
from recbench.errors import UsageError, require_at_least
from recbench.parallel.recommender import ShardedRecommender, Trained
from recbench.records import phase, report, span

PipelineName = Literal["base", "sparse_dist", "prefetch", "fused_sparse_dist", "semi_sync"]
BuildPipeline = Callable[[nn.Module, Optimizer, torch.device], torchrec.TrainPipeline]

_NOTHING_PIPELINED = "No table's lookup could be pipelined: {}. Set model.pipeline to base."


class Pipeline(torchrec.TrainPipeline):
    """What we add to a TorchRec pipeline, whose `progress(batches)` trains on one batch and `reset()` empties it."""

    runs_ahead = True
    """Whether it may start the lookups itself, which then cannot be inside a CUDA graph."""
    warning: str | None = None
    """How it changes the losses, if it does."""

    @classmethod
    def check(cls, tables: Tables) -> None:
        """Before training: whether it can work with these, and has anything to do."""

    def connect(self, model: ShardedRecommender, backward: Callable[[Tensor], None], inplace_copy: bool) -> None:
        """`backward` goes through Lightning, so that callbacks see it."""
        self._sharded, self._tables, self._lightning_backward = model, model.module.tables, backward
        if getattr(self, "_free_features_storage_early", False):
            raise UsageError("model.pipeline: free_features_storage_early would free the buffer of the whole batch.")
        if inplace_copy:
            self._enable_inplace_copy_batch = True
        if self.warning:
            warnings.warn(self.warning, stacklevel=1)

    def start_epoch(self, step: int) -> None:
        """`step` counts through the whole run."""
        self.reset()

    def train_batch(self, batches: Iterator[Batch]) -> Trained:
        self._backward_passes = 0
        calls_ours = type(self) in (LeanPipeline, BasePipeline, SparseDistPipeline, PrefetchPipeline, FusedPipeline)
        with nullcontext() if calls_ours else self._redirecting_backward():
            try:
                trained = self.progress(batches)
            except StopIteration:  # Lightning would take it for the end of the epoch.
                raise UsageError(
                    f"model.pipeline: {type(self).__name__} stopped before the epoch's last batch. It must train them "
                    "all, so leave execute_all_batches true."
                ) from None
        if self._backward_passes != 1 or not isinstance(trained, Trained):
            raise UsageError(
                f"model.pipeline: Each {type(self).__name__}.progress must call the model, call backward() once on its "
                "loss, step the optimizer, and return the model's second result."
            )
        return trained

    def pause(self) -> None:
        """Let the model be called directly, for validation. Batches in flight stay so."""

    def resume(self) -> None:
        pass

    def describe(self) -> dict[str, Any]:
        """What really ran ahead, for the run's record."""
        return {"warning": self.warning} if self.warning else {}

    def _redirecting_backward(self) -> RemovableHandle:
        _Loss.on_backward = WeakMethod(self._backward_through_lightning)
        return self._sharded.register_forward_hook(lambda _, __, output: (output[0].as_subclass(_Loss), output[1]))

    def _backward_through_lightning(self, loss: Tensor) -> None:
        self._backward_passes += 1
        self._lightning_backward(loss.as_subclass(Tensor))

    _backward = _backward_through_lightning  # TorchRec's own would first sum the loss, with one more kernel.


class _Loss(Tensor):
    """Some pipelines call `backward()` on the loss themselves. What they compute from it has this class too."""

    on_backward: Any

    def backward(self) -> None:  # type: ignore[override]
        _Loss.on_backward()(self)


class BasePipeline(Pipeline, torchrec.TrainPipelineBase):
    """Copies the next batch to the device while this one trains."""

    runs_ahead = False


class LeanPipeline(BasePipeline):
    """`base` under CUDA graphs, where TorchRec's profiler ranges and stream contexts would bound the step."""

    _cur_batch: Any

    def progress(self, batches: Iterator[Batch]) -> Trained:
        batch = self._cur_batch if self._cur_batch is not None else self._copy(next(batches))
        self._optimizer.zero_grad()
        if self._memcpy_stream:
            (compute := torch.accelerator.current_stream()).wait_stream(self._memcpy_stream)
            batch.record_stream(compute)
        loss, trained = self._model(batch)
        self._backward(loss)
        self._cur_batch = self._copy(next(batches, None))
        self._optimizer.step()
        return trained

    def _copy(self, batch: Any) -> Any:
        if batch is None:
            return None
        if self._enable_inplace_copy_batch:
            return batch.to(self._device, non_blocking=True, data_copy_stream=self._memcpy_stream)
        with self._memcpy_stream or nullcontext():
            return batch.to(self._device, non_blocking=True)


class SparseDistPipeline(Pipeline, torchrec.TrainPipelineSparseDist):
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
        return super().describe() | {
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


class _Arriving(NamedTuple):
    """A lookup's rows, which may have been made on another stream."""

    exchange: Any
    stream: torch.Stream | None

    def wait(self) -> Any:
        with self.stream or nullcontext():
            rows = self.exchange.wait()
        if self.stream:
            (current := torch.cuda.current_stream()).wait_stream(self.stream)
            for block in blocks_of(rows):
                block.values.record_stream(current)
        return rows


class _LookedUp(InSyncEmbeddingPipelinedForward):
    """A collection's `forward`. Its rows stay attached, so that one backward pass also updates the tables."""

    def __call__(self, *_: Any, **__: Any) -> _Arriving:
        return self.get_context().embedding_a2a_requests.pop(self.name)


class _StartsLookups(SparseDistPipeline):
    """TorchRec's own methods for this need a GPU, and let another stream reuse the rows while they are read."""

    _pipelined_forward_type = _LookedUp
    _emb_lookup_stream: torch.Stream | None = None

    def start_epoch(self, step: int) -> None:
        super().start_epoch(step)
        self._follow_compute_stream()  # It filled the tables.

    def train_batch(self, batches: Iterator[Batch]) -> Trained:
        if self._tables.batches_per_step > 1:
            self._follow_compute_stream()  # It applies the accumulated gradients.
        return super().train_batch(batches)

    def start_embedding_lookup(self, batch: Batch, context: Any) -> None:
        stream = self._emb_lookup_stream if self._device.type == "cuda" else None
        with phase("forward_ms"), span("embedding"), stream or nullcontext():
            for module in self._pipelined_modules:
                name = module.forward.name
                with self._data_dist_stream or nullcontext():
                    features = context.input_dist_tensors_requests.pop(name).wait()
                own = context.module_contexts.pop(name)
                if self._data_dist_stream:
                    (current := torch.cuda.current_stream()).wait_stream(self._data_dist_stream)
                    features.record_stream(current)
                    own.record_stream(current)
                context.embedding_a2a_requests[name] = _Arriving(module.compute_and_output_dist(own, features), stream)

    def _follow_compute_stream(self) -> None:
        if self._data_dist_stream and self._emb_lookup_stream:
            self._emb_lookup_stream.wait_stream(torch.cuda.current_stream())


class FusedPipeline(_StartsLookups, torchrec.TrainPipelineFusedSparseDist):
    """Also looks a batch up on another stream, during the optimizer's step of the batch before."""


class SemiSyncPipeline(_StartsLookups, torchrec.TrainPipelineSemiSync):
    warning = (
        "The semi-synchronous pipeline reads each batch's rows before the batch ahead of it has updated them. "
        "So its losses and its quality differ from those of the other pipelines."
    )

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, device: torch.device, start_batch: int = 0, **settings: Any
    ) -> None:
        """Also looks the next batch up before the backward pass of this one.

        Args:
            start_batch: The first step of the run in which it does so.
        """
        require_at_least(0, start_batch=start_batch)
        super().__init__(model, optimizer, device, start_batch=start_batch, **settings)

    @classmethod
    def check(cls, tables: Tables) -> None:
        super().check(tables)
        if tables.batches_per_step > 1:
            raise UsageError(
                "The semi-synchronous pipeline would read only some of a step's batches early. "
                "Remove trainer.accumulate_grad_batches, or choose another model.pipeline."
            )

    def connect(self, *args: Any, **kwargs: Any) -> None:
        if self._stash_gradients:
            raise UsageError("model.pipeline: stash_gradients leaves out an optimizer step, which Lightning counts on.")
        super().connect(*args, **kwargs)

    def start_epoch(self, step: int) -> None:
        super().start_epoch(step)
        self._next_index, self._early = step, False

    def describe(self) -> dict[str, Any]:
        return super().describe() | {"stale_steps": 1, "start_batch": self._start_batch}

    def start_sparse_data_dist(self, batch: Batch, context: Any) -> None:
        if self._enable_inplace_copy_batch and self._data_dist_stream:  # TorchRec records no event after such a copy.
            self._data_dist_stream.wait_stream(self._memcpy_stream)
        super().start_sparse_data_dist(batch, context)

    def start_embedding_lookup(self, batch: Batch, context: Any) -> None:
        if self._early:  # Otherwise it waits for its own step, and for that step's learning rate.
            with self._tables.reading_ahead():
                super().start_embedding_lookup(batch, context)

    def _mlp_forward(self, batch: Batch, context: Any) -> Any:
        if self._early:
            for store in self._tables.stores():
                store.begin_step()
        else:
            super().start_embedding_lookup(batch, context)
        if self._data_dist_stream:  # With the lookup, the compute stream has waited for the copy.
            batch.record_stream(torch.cuda.current_stream())
        self._early = context.index >= self._start_batch
        return self._model_fwd(batch)


PIPELINES: dict[str, Any] = {
    "base": BasePipeline,
    "sparse_dist": SparseDistPipeline,
    "prefetch": PrefetchPipeline,
    "fused_sparse_dist": FusedPipeline,
    "semi_sync": SemiSyncPipeline,
}
_OURS: dict[type, type] = {
    torchrec.TrainPipelineSemiSync: SemiSyncPipeline,
    torchrec.TrainPipelineFusedSparseDist: FusedPipeline,
    torchrec.TrainPipelineSparseDist: SparseDistPipeline,
    torchrec.TrainPipelineBase: BasePipeline,
}
_REFUSED = {
    "does not train": ("EvalPipelineSparseDist", "EvalPipelineFusedSparseDist"),
    "compiles the tables too. Use model.compile": ("TrainPipelinePT2", "TrainPipelineSparseDistCompAutograd"),
    "is made for FBGEMM's cache. Use prefetch": ("PrefetchTrainPipelineSparseDist",),
}


def build_pipeline(build: BuildPipeline, model: ShardedRecommender, optimizer: Optimizer) -> Pipeline:
    """Puts our methods between a user's and TorchRec's."""
    try:
        pipeline: Any = build(model, optimizer, model.device)
    except TypeError as error:
        raise UsageError(f"model.pipeline cannot be built from a model, an optimizer and a device: {error}") from error
    own = type(pipeline)
    for why, names in _REFUSED.items():
        if any(base.__name__ in names for base in own.__mro__):
            raise UsageError(f"model.pipeline: {own.__name__} {why}.")
    if not isinstance(pipeline, Pipeline):
        ours = next((ours for theirs, ours in _OURS.items() if isinstance(pipeline, theirs)), Pipeline)
        bases = (ours,) if own in _OURS else (own, ours)
        pipeline.__class__ = type(own.__name__, bases, {"__module__": own.__module__})
    return pipeline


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

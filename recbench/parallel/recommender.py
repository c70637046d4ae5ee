"""A model with its tables, on one device and spread over the ranks."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import bf16_compress_hook
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import CommOp, ShardedModule

from recbench.data import Batch
from recbench.embeddings import Tables
from recbench.embeddings.routing import Codecs, allow_unequal_batches, keep_ids_local
from recbench.embeddings.static import make_sharders
from recbench.models import Model, Output
from recbench.parallel.config import Transit
from recbench.parallel.dense import SplitWeights
from recbench.parallel.mesh import Mesh, RankGroup
from recbench.parallel.sharding import Plan
from recbench.records import phase, span


class Recommender(nn.Module):
    """Hands a model its embeddings. Pipelines trace this, and treat the model as a black box."""

    def __init__(self, tables: Tables, model: Model) -> None:
        super().__init__()
        self.tables = tables
        self.model = model
        self.fast_path: Callable[[Batch], Output] | None = None
        """Compiles or replays the training steps."""

    def forward(self, batch: Batch) -> Output:
        if self.fast_path and self.training and torch.is_grad_enabled() and not isinstance(batch, torch.fx.Proxy):
            return self.fast_path(batch)
        with span("embedding"):
            embeddings = self.tables(batch)
        with span("dense forward"):
            return self.model(batch, embeddings)


class Trained(NamedTuple):
    batch: Batch
    loss: Tensor


class ShardedRecommender(DistributedModelParallel):
    """Shards the tables in place, and replicates the model. It returns what TorchRec's pipelines expect."""

    loss_terms: int | Tensor
    """How many the last batch had, over all ranks."""

    def __init__(
        self,
        recommender: Recommender,
        plan: Plan,
        device: torch.device,
        mesh: Mesh,
        replication: DataParallelWrapper,
        split_weights: SplitWeights,
        transit: Transit,
    ) -> None:
        several, codecs = mesh.ranks > 1, _codecs(transit)
        deduplicate = several and device.type == "cuda"  # A CPU has no kernel for it.
        # TorchRec fills the shards at random. Dropout's random numbers should not depend on their sizes.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            super().__init__(
                recommender,
                device=device,
                plan=plan.fused,
                sharders=make_sharders(codecs, deduplicate, recommender.tables.lookup_dtype),
                init_data_parallel=several,
                data_parallel_wrapper=replication,
            )
        recommender.tables.initialize(device, plan.owners, codecs)
        if several and transit.dense_gradients == "bf16":
            self._dmp_wrapped_module.register_comm_hook(None, _average_in_bf16)
        # NCCL runs a group's collectives in order. In the tables' group, the next ids would wait for the forward pass.
        self._loss_group = mesh.new_group(np.arange(mesh.ranks)[None], on_host=False) if several else None
        self.plan_description, self.mesh, self.split_weights = plan.description, mesh, split_weights
        # A pipeline calls this method itself, a batch ahead.
        for collection in recommender.tables.collections.values():
            if isinstance(collection, ShardedModule):
                collection.input_dist = _within_span("input distribution", collection.input_dist)
        for collection in recommender.tables.fused():
            (allow_unequal_batches if several else keep_ids_local)(collection)

    def forward(self, batch: Batch) -> tuple[Tensor, Trained]:
        with phase("forward_ms"):
            loss, self.loss_terms = _share_of_global_mean(super().forward(batch), self._loss_group)
        return loss, Trained(batch, loss.detach())

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """Around the forward and backward pass of a batch whose gradients are to stay on their rank for now."""
        with self.split_weights.no_sync(), getattr(self._dmp_wrapped_module, "no_sync", nullcontext)():
            yield


def _within_span(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def named(*args: Any, **kwargs: Any) -> Any:
        with span(name):
            return function(*args, **kwargs)

    return named


def _codecs(transit: Transit) -> Codecs:
    """Not from TorchRec's `get_qcomm_codecs_registry`, which swaps bf16 for fp16 on a CPU."""
    if transit.rows == transit.row_gradients == "fp32":
        return None
    codecs = get_qcomm_codecs(QCommsConfig(CommType(transit.rows), CommType(transit.row_gradients)))
    return {exchange.name: codecs for exchange in CommOp}


def _average_in_bf16(group: Any, bucket: dist.GradBucket) -> torch.futures.Future[Tensor]:
    """Under its own name, DDP refuses the hook without NCCL. Gloo has bf16 too."""
    return bf16_compress_hook(group, bucket)


def _share_of_global_mean(output: Output, group: RankGroup | None) -> tuple[Tensor, int | Tensor]:
    """Scaled so that its average over the ranks, which is what gradients get, is the mean of all terms; their count."""
    terms = output.loss_terms
    if group is None:
        return output.loss_sum / (terms.clamp(min=1) if isinstance(terms, Tensor) else max(terms, 1)), terms
    terms = group.start_all_reduce(output.loss_sum.new_empty((), dtype=torch.int64).fill_(terms))()
    return output.loss_sum * group.size / terms.clamp(min=1), terms

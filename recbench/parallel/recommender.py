"""A model with its tables, on one device and spread over the ranks."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torchrec.distributed import DistributedModelParallel
from torchrec.distributed.model_parallel import DataParallelWrapper
from torchrec.distributed.types import ShardedModule

from recbench.data import Batch
from recbench.embeddings import Tables
from recbench.embeddings.routing import allow_unequal_batches, keep_ids_local
from recbench.embeddings.static import make_sharders
from recbench.models import Model, Output
from recbench.parallel.dense import SplitWeights
from recbench.parallel.mesh import Mesh
from recbench.parallel.sharding import Plan
from recbench.records import phase, span


class Recommender(nn.Module):
    """Hands a model its embeddings. Pipelines trace this, and treat the model as a black box."""

    def __init__(self, tables: Tables, model: Model) -> None:
        super().__init__()
        self.tables = tables
        self.model = model

    def forward(self, batch: Batch) -> Output:
        with span("embedding"):
            embeddings = self.tables(batch)
        with span("dense forward"):
            return self.model(batch, embeddings)


class Trained(NamedTuple):
    batch: Batch
    loss: Tensor


class ShardedRecommender(DistributedModelParallel):
    """Shards the tables in place, and replicates the model. It returns what TorchRec's pipelines expect."""

    def __init__(
        self,
        recommender: Recommender,
        plan: Plan,
        device: torch.device,
        mesh: Mesh,
        replication: DataParallelWrapper,
        split_weights: SplitWeights,
    ) -> None:
        # TorchRec fills the shards at random. Dropout's random numbers should not depend on their sizes.
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            super().__init__(
                recommender,
                device=device,
                plan=plan.fused,
                sharders=make_sharders(),
                init_data_parallel=dist.get_world_size() > 1,
                data_parallel_wrapper=replication,
            )
        recommender.tables.initialize(device, plan.owners)
        self.plan_description, self.mesh, self.split_weights = plan.description, mesh, split_weights
        # A pipeline calls this method itself, a batch ahead.
        for collection in recommender.tables.collections.values():
            if isinstance(collection, ShardedModule):
                collection.input_dist = _within_span("input distribution", collection.input_dist)
        for collection in recommender.tables.fused():
            if dist.get_world_size() == 1:
                keep_ids_local(collection)
            else:
                allow_unequal_batches(collection)

    def forward(self, batch: Batch) -> tuple[Tensor, Trained]:
        with phase("forward_ms"):
            loss = _share_of_global_mean(super().forward(batch))
        return loss, Trained(batch, loss.detach())


def _within_span(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    def named(*args: Any, **kwargs: Any) -> Any:
        with span(name):
            return function(*args, **kwargs)

    return named


def _share_of_global_mean(output: Output) -> Tensor:
    """Scaled so that its average over the ranks, which is what gradients get, is the mean of all terms."""
    ranks = dist.get_world_size()
    if ranks == 1:
        return output.loss_sum / max(output.loss_terms, 1)
    terms = torch.full((), output.loss_terms, device=output.loss_sum.device)
    dist.all_reduce(terms)
    return output.loss_sum * ranks / terms.clamp(min=1)

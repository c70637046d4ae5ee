"""Lightning modules, the strategy that shards them, and the pipelines that step them."""

from recbench.training.models import DLRM, DLRMv4, HSTURanking, HSTURetrieval
from recbench.training.module import RecModule
from recbench.training.optimizers import DenseOptimizer
from recbench.training.pipelines import (
    BasePipeline,
    FusedPipeline,
    PrefetchPipeline,
    SemiSyncPipeline,
    SparseDistPipeline,
)
from recbench.training.schedules import Schedule
from recbench.training.strategy import ShardedStrategy
from recbench.training.writers import Exporter, PredictionWriter

__all__ = [
    "DLRM",
    "BasePipeline",
    "DLRMv4",
    "DenseOptimizer",
    "Exporter",
    "FusedPipeline",
    "HSTURanking",
    "HSTURetrieval",
    "PredictionWriter",
    "PrefetchPipeline",
    "RecModule",
    "Schedule",
    "SemiSyncPipeline",
    "ShardedStrategy",
    "SparseDistPipeline",
]

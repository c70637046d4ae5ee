"""Runs under each pipeline, for test_pipelines.py. Each of two ranks also runs this file."""

import os
import sys
from dataclasses import replace

import tiny
import torch
from helpers import fit
from lightning.pytorch import Callback
from rank_jobs import SameStart, shared_data

from recbench.embeddings import TableOptimizer
from recbench.training import DenseOptimizer, Schedule

TABLES = {
    "static": {},
    "dynamic": {"dynamic": True, "rows": 2048},
    "host": {"placement": "host"},
    "cached": {"placement": "cached", "cache_rows": 400, "dynamic": True, "rows": 2048},
}


class StaleRows(Callback):
    """Semi-synchronous training, plainly: replicated tables show a forward pass their rows of a step ago.

    They are updated at that step's rate.
    """

    def __init__(self, start=0):
        self.start = start

    def on_train_batch_start(self, trainer, module, batch, index):
        self.fresh = [each.detach().clone() for each in module.recommender.tables.parameters()]
        self.stale = index and trainer.global_step > self.start
        self.show(module, self.old if self.stale else self.fresh)
        self.old = self.fresh

    def on_before_backward(self, trainer, module, loss):
        self.show(module, self.fresh)
        tables = module.recommender.tables
        rate = tables._lr
        tables.set_learning_rate(self.old_rate if self.stale else rate)
        self.old_rate = rate

    def show(self, module, rows):
        for weights, values in zip(module.recommender.tables.parameters(), rows, strict=True):
            weights.data.copy_(values)


def run(kind, pipeline, device="cpu", table="static", optimizer="adagrad", own=None, strategy=None, **training):
    """The module, and its losses. `table` may also be `replicated`, which goes for all the tables."""
    recipe = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer(optimizer, 0.1, eps=1e-3)}
    recipe |= {"schedule": Schedule(5), **(own or {})}
    module = tiny.module(kind, table=TABLES.get(table), dropout=0, pipeline=pipeline, **recipe)
    if table == "replicated":
        module.tables = {name: replace(each, sharding="data_parallel") for name, each in module.tables.items()}
    training = {"max_epochs": 2, "val_check_interval": 3} | training
    return module, fit(module, shared_data(kind), device, strategy=SameStart(**strategy or {}), **training)[1]


def stale_losses(kind, device="cpu", optimizer="adagrad", start=0):
    return run(kind, "base", device, "replicated", optimizer, callbacks=[StaleRows(start)])[1]


if __name__ == "__main__":
    on_gpu = {"strategy": {"process_group_backend": "nccl", "ranks_per_gpu": 2}}
    ranks = on_gpu if sys.argv[1] == "cuda" else {"devices": 2}
    found = {
        (kind, pipeline): {"losses": run(kind, pipeline, sys.argv[1], "dynamic", **ranks)[1]}
        for kind in ("dlrm", "ranking")
        for pipeline in ("fused_sparse_dist", "semi_sync")
    }
    torch.save(found, f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")

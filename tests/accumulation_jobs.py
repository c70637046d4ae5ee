"""Runs with and without accumulation, for test_accumulation.py. Each of two ranks runs this, and saves its results."""

import os
import sys
from types import SimpleNamespace

import rank_jobs
import tiny
import torch
from helpers import fit
from lightning.pytorch.callbacks import LambdaCallback
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

from recbench.data import SyntheticClicks, SyntheticSequences
from recbench.embeddings import TableOptimizer
from recbench.parallel.config import TensorParallel
from recbench.training import DenseOptimizer

DYNAMIC = {"dynamic": True, "rows": 2048}
CACHED = {"placement": "cached", "cache_rows": 400}
# The model, its main table, the tables' optimizer and the pipeline.
CASES = {
    "static": ("dlrm", {}, "rowwise_adagrad", "base"),
    "static sequences": ("ranking", {"sharding": "table_wise"}, "sgd", "sparse_dist"),
    "dynamic": ("dlrm", DYNAMIC, "sgd", "sparse_dist"),
    "dynamic sequences": ("ranking", DYNAMIC, "adagrad", "prefetch"),
    "replicated": ("ranking", {"sharding": "data_parallel"}, "adam", "base"),
    "dynamic cached": ("dlrm", DYNAMIC | CACHED, "adam", "prefetch"),
    "host slices": ("dlrm", {"placement": "host", "sharding": "column_wise"}, "adagrad", "prefetch"),
    "dynamic host": ("ranking", DYNAMIC | {"placement": "host"}, "rowwise_adagrad", "base"),
    "cached": ("ranking", CACHED, "sgd", "sparse_dist"),
}
ON_TWO_RANKS = ["static", "static sequences", "dynamic sequences", "replicated", "dynamic cached"]
SMALL_BATCHES, CLIP = 5, 0.05


def regrouped(kind, joined):
    """Five batches of 8 an epoch, of which each `joined` make one. Two ranks share each batch's two parts."""

    class Regrouped(SyntheticClicks if kind == "dlrm" else SyntheticSequences):
        def batch(self, split, epoch, index):
            parts = []
            for small in range(index * joined, min((index + 1) * joined, SMALL_BATCHES)):
                for half in range(self.rank, 2, self.ranks):
                    part = tiny.data(kind, batch_size=4)
                    part.trainer = SimpleNamespace(global_rank=half)
                    parts.append(part.batch(split, epoch, small))
            fields = {name: rank_jobs.join([vars(part)[name] for part in parts]) for name in vars(parts[0])}
            return type(parts[0])(**fields)

    return tiny.data(kind, Regrouped, batches=-(-SMALL_BATCHES // joined), eval_batches=0)


def make_module(kind, table, optimizer, pipeline):
    # SGD, as an adaptive rule would hide gradients of the wrong scale. So would a small eps, and magnify rounding.
    rules = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer(optimizer, 0.1, eps=0.01)}
    return tiny.module(kind, table=table, dropout=0, pipeline=pipeline, **rules)


def train(case, device="cpu", joined=1, strategy=None, **settings):
    module, strategy = make_module(*case), strategy or rank_jobs.SameStart()
    trainer, losses = fit(module, regrouped(case[0], joined), device, strategy=strategy, max_epochs=2, **settings)
    dense = {name: weight.cpu() for name, weight in strategy.lightning_module_state_dict().items()}
    return rank_jobs.outcome(module, trainer, losses) | {"dense": dense, "steps": trainer.global_step}


def after_batch(number, action):
    """Counted from 0, over all epochs."""

    def act(trainer, *_):
        if trainer.fit_loop.epoch_loop.total_batch_idx == number:
            action(trainer)

    return LambdaCallback(on_train_batch_end=act)


class CountingAverages(rank_jobs.SameStart):
    averages = 0

    def model_to_device(self):
        super().model_to_device()
        self.module.sharded._dmp_wrapped_module.register_comm_hook(None, self.count)

    def count(self, group, bucket):
        self.averages += bucket.is_last()
        return allreduce_hook(group, bucket)


def on_two_ranks(device):
    ranks = {"ranks_per_gpu": 2, "process_group_backend": "nccl"} if device == "cuda" else {}
    settings = {"device": device, "devices": 1 if ranks else 2, "accumulate_grad_batches": 2}
    results = {}
    for name in ON_TWO_RANKS:
        strategy = CountingAverages(**ranks)
        results[name] = train(CASES[name], strategy=strategy, **settings) | {"averages": strategy.averages}
    for name, size in {"clipped": 1, "clipped and split": 2}.items():
        strategy = rank_jobs.SameStart(tensor_parallel=TensorParallel(size), **ranks)
        results[name] = train(CASES["dynamic sequences"], strategy=strategy, gradient_clip_val=CLIP, **settings)

    saving = {"callbacks": [after_batch(2, lambda trainer: trainer.save_checkpoint("within"))]}
    train(CASES["dynamic cached"], strategy=rank_jobs.SameStart(**ranks), max_steps=2, **saving, **settings)
    resumed = train(CASES["dynamic cached"], strategy=rank_jobs.SameStart(**ranks), ckpt_path="within", **settings)
    return results | {"resumed": resumed}


if __name__ == "__main__":
    torch.save(on_two_ranks(sys.argv[1]), f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")

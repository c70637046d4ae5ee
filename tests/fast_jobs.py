"""Run by each of two ranks, for test_fast_path.py, which reads what they save."""

import os
import sys
from functools import partial

import tiny
import torch
from helpers import fit
from rank_jobs import SameStart

from recbench.embeddings import TableOptimizer
from recbench.training import DenseOptimizer

LEARNING = {"optimizer": DenseOptimizer("adagrad", 0.02), "table_optimizer": TableOptimizer("adagrad", 0.01)}
RUNGS = {
    "torchrec": {},
    "cuda-graph": {"compile": True, "cuda_graph": True, "pipeline": "sparse_dist"},
    "lean-sparse": {"compile": True, "cuda_graph": True, "table_kernels": "recbench", "lookup_dtype": "bf16"},
}


def losses(kind, device, settings, batches, batch_size=8, strategy=None, **training):
    sharing = {"process_group_backend": "nccl", "ranks_per_gpu": 2} if device == "cuda" else {}
    module = tiny.module(kind, dropout=0, **LEARNING | settings)
    data = tiny.data(kind, batches=batches, batch_size=batch_size, eval_batches=0)
    strategy, devices = SameStart(**sharing | (strategy or {})), 1 if sharing else 2
    found = fit(module, data, device, strategy=strategy, devices=devices, **training)[1]
    return {"losses": found, "kernels": module.kernels()}


def compiled():
    torch.compile = partial(torch.compile, backend="aot_eager")
    return {each: losses("dlrm", "cpu", {"compile": each, "pipeline": "sparse_dist"}, 6) for each in (False, True)}


def rungs():
    return {
        name: losses("dlrm", "cuda", settings, 200, 256, precision="bf16-mixed") for name, settings in RUNGS.items()
    }


def jagged():
    """The ranks meet their shapes in different steps, so one replays while the other does not."""
    found = {}
    for name, training in {
        "plain": {"gradient_clip_val": 0.1},
        "accumulated": {"accumulate_grad_batches": 2, "strategy": {"find_unused_parameters": True}},
    }.items():
        for graphs in (False, True):
            settings = {"cuda_graph": graphs, "graph_sizes": [48, 56, 64, 72, 128], "pipeline": "prefetch"}
            found[name, graphs] = losses("ranking", "cuda", settings | {"dynamic": True}, 24, **training)
    return found


if __name__ == "__main__":
    torch.save(globals()[sys.argv[1]](), f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")

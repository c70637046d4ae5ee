"""Static tables under either `table_kernels`. Each of three ranks runs this file for test_own_kernels.py."""

import sys
from dataclasses import replace

import tiny
import torch
from helpers import fit
from rank_jobs import SameStart, shared_data

from recbench.embeddings import TableOptimizer
from recbench.parallel.config import Transit
from recbench.training import DenseOptimizer

SHARDINGS = {"plain": None, "plain_1": "column_wise", "weighted": "table_wise"}


def run(kernels, ranks=1, device="cpu", optimizer="rowwise_adagrad", kind="dlrm", own=None, transit=None, **settings):
    rates = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer(optimizer, 0.05, eps=1e-3)}
    module = tiny.module(kind, dropout=0, table_kernels=kernels, **rates, **own or {})
    module.tables = {name: replace(table, sharding=SHARDINGS.get(name)) for name, table in module.tables.items()}
    strategy = SameStart(transit=transit or Transit())
    return fit(module, shared_data(kind), device, strategy=strategy, devices=ranks, limit_val_batches=0, **settings)


def on_three_ranks():
    trainer, first = run("recbench", 3, max_steps=3)
    trainer.save_checkpoint("ours")
    results = {"first": first, "rest": run("recbench", 3, ckpt_path="theirs")[1]}
    for kind in ("dlrm", "ranking"):
        narrow = {"own": {"lookup_dtype": "bf16"}, "transit": Transit("bf16", "bf16"), "precision": "bf16-mixed"}
        results[kind] = run("recbench", 3, kind=kind, **narrow)[1]
    return results


if __name__ == "__main__":
    torch.save(on_three_ranks(), f"{sys.argv[1]}.rank{torch.distributed.get_rank()}.pt")

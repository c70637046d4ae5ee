"""Run by each of two ranks for test_ranks.py, which reads what they save."""

import itertools
import os
from pathlib import Path
from unittest.mock import patch

import tiny
import torch
from helpers import fit, spooled_rows, spooling_callback
from lightning.pytorch.callbacks import ModelCheckpoint
from torchrec.distributed.types import ShardingType

from recbench.data import InteractionLog
from recbench.embeddings import Table, TableOptimizer, sharders
from recbench.embeddings.shards import local_shards
from recbench.training import DenseOptimizer, HSTURetrieval

CASES = list(itertools.product(["ranking", "dlrm"], ["table_wise", "row_wise", "dynamic"], ["base", "sparse_dist"]))
TRAINING = {"max_epochs": 2, "val_check_interval": 4}


def make_module(kind, layout, pipeline):
    # Plain SGD, since an adaptive rule would hide gradients of the wrong scale.
    optimizers = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer("sgd", 0.5)}
    return tiny.module(kind, layout == "dynamic", dropout=0, pipeline=pipeline, **optimizers)


def outcome(module, trainer, losses):
    tables = module.recommender.tables
    dynamic = tables.dynamic_shards()
    rows = {}
    for collection in tables.collections.values():
        for shard in local_shards(collection, tables.specs, tables.seed):
            ids = places = torch.arange(len(shard.weights))
            if shard.spec.name in dynamic:
                ids = torch.arange(1000)
                places = dynamic[shard.spec.name].id_map.find(ids)
                ids, places = ids[places >= 0], places[places >= 0]
            else:
                ids = ids + shard.first_row
            rows[shard.spec.name] = dict(zip(ids.tolist(), shard.weights[places].tolist(), strict=True))
    quality = {name: value.item() for name, value in trainer.callback_metrics.items()}
    return {
        "losses": losses,
        "dense": module.recommender.model.state_dict(),
        "rows": rows,
        "quality": quality,
    }


def untrained_retrieval(folder, **settings):
    module = HSTURetrieval(
        tables={"item": Table(8)}, optimizer=DenseOptimizer(lr=0), table_optimizer=TableOptimizer(lr=0)
    )
    return outcome(module, *fit(module, InteractionLog(str(folder / "log.csv"), batch_size=4), **settings))


def main():
    results = {}
    for case in CASES:
        kind, layout, _ = case
        module, name = make_module(*case), "-".join(case)
        saver = ModelCheckpoint(name, "{step}", every_n_train_steps=3, save_top_k=-1)
        sharding = "table_wise" if layout == "dynamic" else layout
        with patch.object(sharders, "static_layouts", return_value=[ShardingType(sharding)]):
            trained = fit(module, tiny.data(kind), callbacks=[saver], enable_checkpointing=True, devices=2, **TRAINING)
            results[case] = outcome(module, *trained)
            resumed = fit(make_module(*case), tiny.data(kind), ckpt_path=f"{name}/step=3.ckpt", devices=2, **TRAINING)
            results[case]["resumed"] = resumed[1]

    results["retrieval"] = untrained_retrieval(Path(), devices=2)
    perf = spooling_callback()
    straggler = tiny.Fault(step=3, rank=1, sleep=0.4)
    fit(tiny.module("dlrm"), tiny.data("dlrm"), callbacks=[perf, straggler], devices=2)
    rank = int(os.environ["RANK"])
    results["steps"] = spooled_rows(perf, rank)
    torch.save(results, f"rank{rank}.pt")


if __name__ == "__main__":
    main()

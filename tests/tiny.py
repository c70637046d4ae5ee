"""Small models and data, and faults to plant in them."""

import time

from lightning.pytorch import Callback

from recbench.data import Distribution, FeatureGroup, SyntheticClicks, SyntheticSequences
from recbench.embeddings import Table
from recbench.models.dlrm import DLRMConfig
from recbench.models.hstu import HSTUConfig
from recbench.training import DLRM, HSTURanking, HSTURetrieval

IDS = Distribution(max=999, exponent=1.05, tail="truncate")
KINDS = ["ranking", "retrieval", "dlrm"]


def module(kind, dynamic=False, rows=2048, dropout=0.1, table=None, **settings):
    main = Table(16, rows, dynamic=True) if dynamic else Table(16, **table or {})
    if kind == "dlrm":
        tables = {"plain": main, "plain_1": Table(16), "weighted": main}
        return DLRM(tables=tables, network=DLRMConfig([16], [16], "dcn", 1, 4), **settings)
    network = HSTUConfig(layers=2, width=24, heads=2, head_dim=16, dropout=dropout, encoding="time")
    tables = {"item": main, "action": Table(16), "user": Table(8)}
    if kind == "ranking":
        return HSTURanking(tables=tables, network=network, head=[8], **settings)
    return HSTURetrieval(tables=tables, network=network, negatives=16, **settings)


def data(kind, base=None, **settings):
    settings = {"batch_size": 8, "batches": 6, "eval_batches": 2} | settings
    if kind == "dlrm":
        bags = Distribution(max=4)
        features = {
            "plain": FeatureGroup(IDS, bags, count=3),
            "weighted": FeatureGroup(IDS, bags, weighted=True),
        }
        return (base or SyntheticClicks)(features, dense=4, **settings)
    return (base or SyntheticSequences)(
        lengths=Distribution(max=12),
        items=IDS,
        actions=Distribution(max=3),
        context={"user": IDS},
        candidates=Distribution(max=3) if kind == "ranking" else None,
        tasks=2,
        **settings,
    )


class SlowClicks(SyntheticClicks):
    def batch(self, split, epoch, index):
        if (split, index) == ("train", 4):
            time.sleep(0.5)
        return super().batch(split, epoch, index)


class Fault(Callback):
    def __init__(self, step: int, rank: int = 0, sleep: float | None = None):
        """Raises at a step, or sleeps at that and every later one."""
        self.step, self.rank, self.sleep = step, rank, sleep

    def on_train_batch_start(self, trainer, module, batch, index):
        if trainer.global_step >= self.step and trainer.global_rank == self.rank:
            if self.sleep is None:
                raise RuntimeError("a planted fault")
            time.sleep(self.sleep)

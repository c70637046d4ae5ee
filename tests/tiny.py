"""Small models and data, and faults to plant in them."""

import time

import numpy as np
import torch
from lightning.pytorch import Callback

from recbench.data import (
    Distribution,
    FeatureGroup,
    InteractionLog,
    SyntheticClicks,
    SyntheticListening,
    SyntheticSequences,
)
from recbench.embeddings import Table, TableOptimizer
from recbench.models.dlrm import DLRMConfig
from recbench.models.dlrmv4 import DLRMv4Config
from recbench.models.hstu import HSTUConfig
from recbench.training import DLRM, DenseOptimizer, DLRMv4, HSTURanking, HSTURetrieval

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


def dlrmv4(network=None, tables=None, **settings):
    """By default, for `listening`."""
    shape = {"layers": 2, "width": 32, "heads": 2, "head_dim": 16, "input_hidden": 12, "head_hidden": 20}
    shape |= {"dropout": 0, "input_dropout": 0} | (network or {})
    own = {"item": Table(16), "artist": Table(8), "album": Table(16), "user": Table(8)}
    return DLRMv4(DLRMv4Config(**shape), tables=tables or own | {"cross": Table(8, 4096, dynamic=True)}, **settings)


def listening(base=SyntheticListening, **settings):
    catalog = {"lengths": Distribution(max=12), "items": IDS, "albums": 300, "artists": 30, "users": 50}
    batches = {"batch_size": 8, "batches": 6, "eval_batches": 2, "samples_per_user": 3}
    return base(**catalog | batches | {"crosses": [["user", "hour"]]} | settings)


def paper_module(network=None, dim=12, **settings):
    shape = {"layers": 2, "width": 10, "heads": 2, "head_dim": 8, "variant": "paper"} | (network or {})
    settings = {"negatives": 8, "negatives_from": "catalog"} | settings
    return HSTURetrieval(tables={"item": Table(dim)}, network=HSTUConfig(**shape), **settings)


def histories(users=41, items=60, seed=0):
    """Each user mostly steps from an item to the next. The first lists them all, which fixes their numbers."""
    rng = np.random.default_rng(seed)
    steps = [rng.choice([1, 1, 1, 7], rng.integers(4, 16)) for _ in range(users - 1)]
    return [[*range(items), 0, 1], *(((rng.integers(items) + each.cumsum()) % items).tolist() for each in steps)]


def log(path, histories, last_delay=0, **settings):
    """Writes the histories as a file. The last two items of each come `last_delay` seconds late."""
    rows = [
        f"{user},{item},{place**2 + last_delay * (place >= len(items) - 2)}\n"
        for user, items in enumerate(histories)
        for place, item in enumerate(items)
    ]
    path.write_text("user,item,time\n" + "".join(rows))
    return InteractionLog(str(path), **{"batch_size": 8, "max_items": 10, "holdout": "leave_two_out"} | settings)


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


class Greedy(Callback):
    def on_train_batch_start(self, *_):
        torch.empty(2**60, dtype=torch.uint8)


def click_module(table=None, **settings):
    """For a ClickLog."""
    rates = {"optimizer": DenseOptimizer(lr=0.02), "table_optimizer": TableOptimizer(lr=0.2)}
    return DLRM(tables={"categorical": Table(8, **table or {})}, network=DLRMConfig([16], [16]), **rates | settings)

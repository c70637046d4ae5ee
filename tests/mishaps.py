"""Failures to plant in a rank."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule

from recbench.data import SyntheticClicks

STEP = 3


class Mishap(Callback):
    def __init__(self, how: str, rank: int = 1, deaf_peers: bool = False):
        """Deaf peers wait for good, in two threads, as they would in NCCL for a rank that is gone."""
        self.how, self.rank, self.deaf_peers = how, rank, deaf_peers

    def on_train_batch_start(self, trainer, module, batch, index):
        if index != STEP:
            return
        trainer.strategy.barrier()  # So that every rank has written its rows.
        if trainer.global_rank == self.rank:
            Path(f"{self.how}.time").write_text(str(time.time()))
            getattr(self, self.how)()
        elif self.deaf_peers:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            ThreadPoolExecutor().submit(threading.Event().wait).result()

    def raises(self):
        raise RuntimeError("a planted fault")

    def dies(self):
        os.kill(os.getpid(), signal.SIGKILL)

    def hangs(self):
        time.sleep(3600)

    def freezes(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def dawdles(self):
        time.sleep(3)


class UnequalClicks(SyntheticClicks):
    def batch_count(self, split):
        return super().batch_count(split) - (split == "train" and self.rank == 1)


class AllReduce(LightningModule):
    """Like a micro-benchmark, it has no tables and no optimizer."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def train_dataloader(self):
        return range(8)

    def training_step(self, batch):
        torch.distributed.all_reduce(torch.ones(1))

    def configure_optimizers(self):
        return None

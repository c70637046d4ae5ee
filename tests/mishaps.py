"""Failures to plant in a rank."""

import os
import resource
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import torch
from lightning.pytorch import Callback, LightningModule

from recbench.data import SyntheticClicks

STEP = 3
LATE_SECONDS = 0.08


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

    def crashes(self):
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        signal.raise_signal(signal.SIGSEGV)

    def exhausts_memory(self):
        torch.empty(2**60, dtype=torch.uint8)

    def is_interrupted(self):
        signal.raise_signal(signal.SIGINT)

    def is_terminated(self):
        signal.raise_signal(signal.SIGTERM)

    def fills_the_disk(self):
        with suppress(OSError):
            Path("mlruns/ballast").write_bytes(bytes(2**23))

    def limits_file_size(self):
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**15, 2**15))

    def hangs(self):
        time.sleep(3600)

    def freezes(self):
        os.kill(os.getpid(), signal.SIGSTOP)

    def dawdles(self):
        time.sleep(3)


class SlowRank(Callback):
    def __init__(self, phase: str):
        """Rank 1 sleeps in that pass of the dense model."""
        self.phase = phase

    def on_train_start(self, trainer, module):
        if trainer.global_rank == 1 and self.phase == "forward":
            module.recommender.model.register_forward_pre_hook(lambda *_: time.sleep(LATE_SECONDS))

    def on_before_backward(self, trainer, module, loss):
        if trainer.global_rank == 1 and self.phase == "backward":
            loss.register_hook(lambda _: time.sleep(LATE_SECONDS))


class Gate(Callback):
    """A run that finds a file `ticket` takes it. Any other sticks in a step until it is told to stop."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == STEP and Path("ticket").exists():
            Path("ticket").unlink()
        elif index == STEP:
            Path("stuck").touch()
            while not trainer.received_sigterm:
                time.sleep(0.05)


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

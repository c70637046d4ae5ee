"""Refuses loaders of unequal lengths, whose ranks would wait for each other in different collectives."""

from collections import Counter

import torch
import torch.distributed as dist
from lightning.pytorch import Callback, LightningModule, Trainer

from recbench.errors import UsageError


class UnequalBatches(UsageError):
    rank: int
    """The first whose count is the odd one."""


class EqualBatchCounts(Callback):
    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_equal(trainer, "training", trainer.num_training_batches)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_equal(trainer, "validation", sum(trainer.num_val_batches))

    def on_test_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        _require_equal(trainer, "test", sum(trainer.num_test_batches))


def _require_equal(trainer: Trainer, stage: str, count: float) -> None:
    own = torch.tensor(count, dtype=torch.float64, device=trainer.strategy.root_device)  # It may be infinite.
    gathered = [torch.empty_like(own) for _ in range(trainer.world_size)]
    dist.all_gather(gathered, own)
    counts = torch.stack(gathered).tolist()
    tally = Counter(counts)
    if len(tally) > 1:
        usual = max(tally, key=lambda each: (tally[each], each))
        rank = next(rank for rank, each in enumerate(counts) if each != usual)
        error = UnequalBatches(
            f"Rank {rank} has {counts[rank]:.0f} {stage} batches, and rank {counts.index(usual)} has {usual:.0f}. "
            f"Give every rank the same number, by dropping the rest or with a limit_*_batches of {min(counts):.0f}."
        )
        error.rank = rank
        raise error

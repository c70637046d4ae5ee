"""Refuses Trainer settings that sharded training would break, silently ignore, or trip over only later."""

import math
import os
import warnings
from importlib import metadata
from pathlib import Path

from lightning.pytorch import Trainer
from lightning.pytorch.callbacks import (
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
    WeightAveraging,
)

from recbench.data import RecData, Schema, SequenceSchema, Split
from recbench.errors import UsageError, require_at_least
from recbench.models import Model
from recbench.tracking.disk import is_writable

SHARDED = "sharded"
"""ShardedStrategy's `strategy_name`. The strategy imports the module, so the module knows it only by this."""

_SEEDS = range(2**32)


def check_trainer(trainer: Trainer, data: RecData, stage: str) -> None:
    _check_hardware(trainer)
    check_precision(trainer.precision)
    if stage == "fit":
        check_optimization(trainer)
        data.check_batch_size()
        _check_schedule(trainer, data)
        _check_checkpoint_folders(trainer)
    splits: dict[str, Split] = {"fit": "train", "validate": "val", "test": "test"}
    if not data.batch_count(split := splits.get(stage, data.predicted_split)):
        raise UsageError(f"The data has no {split} batches. For synthetic data, set data.eval_batches.")
    data.check_first_batch(split)
    if stage == "fit" and trainer.limit_val_batches and data.batch_count("val"):
        data.check_first_batch("val")


def check_precision(precision: str | int | None) -> None:
    if str(precision) not in ("None", "32", "32-true", "bf16", "bf16-mixed"):
        raise UsageError(
            f"Precision {precision} is not supported: tables stay in float32, and cannot take a scaled loss. "
            "Set trainer.precision to bf16-mixed or 32-true."
        )


def check_seed(seed: bool | int | None) -> None:
    name, value = "seed_everything", str(seed or 0)
    if seed is True:
        name, value = "PL_GLOBAL_SEED", os.environ.get("PL_GLOBAL_SEED", "0")
    if not value.strip().isdecimal() or int(value) not in _SEEDS:
        raise UsageError(f"{name} must be a whole number from 0 to {_SEEDS[-1]}, not {value}.")


def check_optimization(trainer: Trainer) -> None:
    require_at_least(1, **{"trainer.accumulate_grad_batches": trainer.accumulate_grad_batches})
    require_at_least(0, **{"trainer.gradient_clip_val": trainer.gradient_clip_val})
    check_callbacks(trainer)
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise UsageError("trainer.overfit_batches is not supported. Set data.pool to replay a few batches.")
    if trainer.strategy._layer_sync:  # type: ignore[attr-defined]
        raise UsageError("trainer.sync_batchnorm is not supported. Use torch.nn.SyncBatchNorm in the model itself.")


def check_callbacks(trainer: Trainer) -> None:
    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        name = type(callback).__name__
        if isinstance(callback, StochasticWeightAveraging | WeightAveraging):
            raise UsageError(f"{name} averages copies of the whole model, and sharded tables have none. Remove it.")
        if isinstance(callback, GradientAccumulationScheduler):
            raise UsageError(
                f"{name} is not supported, as the tables' kernels are chosen before training. "
                "Set trainer.accumulate_grad_batches instead."
            )


def check_monitor(watcher: str, monitored: str, data: RecData) -> None:
    if monitored == "train/loss":
        raise UsageError(f"{watcher} cannot monitor train/loss, which bypasses Lightning. Monitor a val/ metric.")
    if monitored.startswith("val/") and not data.batch_count("val"):
        raise UsageError(f"{watcher} monitors {monitored}, but there is no validation. Set data.eval_batches.")


def check_balancing(model: Model, schema: Schema, ranks: int) -> None:
    if type(model).sample_work is Model.sample_work or not isinstance(schema, SequenceSchema):
        raise UsageError(
            f"The balancer moves sequences by their FLOPs, and {type(model).__name__} gives none for its samples. "
            "Remove model.balance, or give a model of sequences a `sample_work` method."
        )
    if ranks == 1:
        warnings.warn("model.balance changes nothing on one rank.", stacklevel=1)


def limited(batches: int, limit: int | float) -> int:
    """How many of them one of Lightning's limit_*_batches leaves."""
    return min(batches, limit) if isinstance(limit, int) else int(batches * limit)


def _check_hardware(trainer: Trainer) -> None:
    strategy, device = trainer.strategy, trainer.strategy.root_device.type
    if getattr(strategy, "strategy_name", None) != SHARDED:
        found = type(strategy).__name__
        raise UsageError(f"{found} cannot shard tables. Set trainer.strategy to recbench.training.ShardedStrategy.")
    if device not in ("cpu", "cuda"):
        raise UsageError(f"FBGEMM does not run on {device}. Set trainer.accelerator to cpu or cuda.")
    if device == "cuda" and any(metadata.distributions(name="fbgemm-gpu-cpu")):
        raise UsageError(
            "This run is on a GPU, but FBGEMM's CPU build is installed. "
            "`recbench doctor` gives the command that swaps it. Or set trainer.accelerator to cpu."
        )


def _check_checkpoint_folders(trainer: Trainer) -> None:
    """Or the run would fail only once it has trained. A logger's folder is not known until the run starts."""
    for saver in trainer.checkpoint_callbacks:
        if isinstance(saver, ModelCheckpoint) and (saver.save_top_k or saver.save_last):
            folder = saver.dirpath or (None if trainer.loggers else Path(trainer.default_root_dir, "checkpoints"))
            if folder and not is_writable(Path(folder)):
                raise UsageError(
                    f"Checkpoints cannot be saved in {folder}, as that place is read-only. "
                    "Set trainer.default_root_dir or ModelCheckpoint's dirpath to another folder."
                )


def _check_schedule(trainer: Trainer, data: RecData) -> None:
    limit = trainer.limit_train_batches
    batches = limited(data.batch_count("train"), limit)
    if not batches:
        raise UsageError(f"trainer.limit_train_batches={limit} leaves no batch to train on. Raise it.")

    interval = trainer.val_check_interval
    if (
        trainer.check_val_every_n_epoch
        and trainer.limit_val_batches
        and isinstance(interval, int)
        and interval > batches
    ):
        raise UsageError(f"trainer.val_check_interval is {interval}, but an epoch has {batches} batches. Lower it.")

    for callback in trainer.callbacks:  # type: ignore[attr-defined]
        check_monitor(type(callback).__name__, str(getattr(callback, "monitor", "")), data)

    steps = (trainer.max_epochs or 0) * math.ceil(batches / trainer.accumulate_grad_batches)
    if 0 < steps < trainer.max_steps:
        warnings.warn(f"trainer.max_epochs ends the run after {steps} steps, before trainer.max_steps.", stacklevel=1)

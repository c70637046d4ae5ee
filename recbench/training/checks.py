"""Refuses Trainer settings that sharded training would break or silently ignore."""

from importlib import metadata

from lightning.pytorch import Trainer

from recbench.data import RecData
from recbench.errors import UsageError
from recbench.training.strategy import ShardedStrategy

_FUSED = "The tables' optimizer steps inside the backward pass"


def check_trainer(trainer: Trainer, data: RecData, stage: str) -> None:
    if not isinstance(trainer.strategy, ShardedStrategy):
        found = type(trainer.strategy).__name__
        raise UsageError(f"{found} cannot shard tables. Set trainer.strategy to recbench.training.ShardedStrategy.")
    if (device := trainer.strategy.root_device.type) not in ("cpu", "cuda"):
        raise UsageError(f"FBGEMM does not run on {device}. Set trainer.accelerator to cpu or cuda.")
    if device == "cuda" and any(metadata.distributions(name="fbgemm-gpu-cpu")):
        raise UsageError(
            "This run is on a GPU, but FBGEMM's CPU build is installed. "
            "Run `make setup BUILD=cuda`, or set trainer.accelerator to cpu."
        )
    if trainer.precision not in ("32-true", "bf16-mixed"):
        raise UsageError(
            f"Precision {trainer.precision} is not supported: tables stay in float32, and cannot take a scaled "
            "loss. Set trainer.precision to bf16-mixed or 32-true."
        )
    if trainer.accumulate_grad_batches != 1:
        raise UsageError(f"{_FUSED}, so gradients cannot accumulate. Remove trainer.accumulate_grad_batches.")
    if trainer.gradient_clip_val:
        raise UsageError(f"{_FUSED}, before gradients could be clipped. Remove trainer.gradient_clip_val.")
    if trainer.overfit_batches:  # type: ignore[attr-defined]
        raise UsageError("trainer.overfit_batches is not supported. Set data.pool to replay a few batches.")

    data.batch_count("train")
    if stage != "fit" and not data.batch_count("val" if stage == "validate" else "test"):
        raise UsageError(f"The data has no batches to {stage} on. For synthetic data, set data.eval_batches.")

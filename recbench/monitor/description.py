"""What a run keeps about its training, beside the rows."""

import math
from collections.abc import Mapping
from typing import Any

from lightning.pytorch import Trainer

from recbench.tracking.spool import Spool


def describe_training(spool: Spool, trainer: Trainer) -> None:
    for part in (trainer.lightning_module, getattr(trainer, "datamodule", None), trainer.strategy):
        write_artifacts(spool, part)
    record = spool.read_record()
    record.planned_steps = planned_steps(trainer)
    spool.write_record(record)


def planned_steps(trainer: Trainer) -> int | None:
    batches = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
    return int(batches) if 0 < batches < math.inf else None


def write_artifacts(spool: Spool, part: object) -> None:
    """A part of the training can add JSON artifacts through a method `run_artifacts() -> {name: content}`."""
    for name, content in getattr(part, "run_artifacts", dict)().items():
        spool.write_json(name, content)


def flatten(nested: Mapping[str, Any], prefix: str = "") -> dict[str, str]:
    """Dotted keys, spelt as overrides are: without `init_args`."""
    flat: dict[str, str] = {}
    for key, value in nested.items():
        if isinstance(value, Mapping):
            flat |= flatten(value, prefix if key == "init_args" else f"{prefix}{key}.")
        elif value is not None:
            flat[f"{prefix}{key}"] = str(value)
    return flat

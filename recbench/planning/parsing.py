"""A config's objects, without the checks that ask for this machine's devices."""

import logging
from pathlib import Path

from lightning.pytorch import Trainer

from recbench.errors import UsageError
from recbench.training import RecModule, ShardedStrategy
from recbench.training.checks import check_optimization
from recbench.training.cli import DryRun


class _Unchecked(DryRun):
    def after_instantiate_classes(self) -> None:
        self.model.trainer = self.trainer
        self.trainer.datamodule = self.datamodule  # type: ignore[attr-defined]


def build_unchecked(config_file: Path) -> tuple[RecModule, Trainer]:
    logging.disable(logging.INFO)  # Lightning would tell of this machine, which is not the one planned for.
    try:
        cli = _Unchecked(["fit", f"--config={config_file}"])
    finally:
        logging.disable(logging.NOTSET)
    if not isinstance(cli.model, RecModule) or not isinstance(cli.trainer.strategy, ShardedStrategy):
        raise UsageError(
            f"Only a RecModule under ShardedStrategy can be planned, and this is {type(cli.model).__name__}."
        )
    check_optimization(cli.trainer)
    return cli.model, cli.trainer

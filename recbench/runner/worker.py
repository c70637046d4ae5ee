"""What runs in the forked processes. Training is imported here, so that the runner itself never loads torch."""

import os
import sys
import warnings
from pathlib import Path

from recbench.errors import UsageError
from recbench.tracking.spool import Spool

_PACKAGE = Path(__file__).parents[1]


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def check(config_file: Path) -> tuple[int, list[str]]:
    """Raises UsageError if the config cannot train here. Returns its number of ranks, and any warnings."""
    from lightning.pytorch.loggers import MLFlowLogger

    from recbench.training.cli import DryRun

    _send_output_to(Path(os.devnull))
    with warnings.catch_warnings(record=True) as caught:
        trainer = DryRun(["fit", f"--config={config_file}"]).trainer
    if trainer.num_nodes > 1:
        raise UsageError("`recbench run` starts ranks on this machine only. Set trainer.num_nodes to 1.")
    if any(isinstance(logger, MLFlowLogger) for logger in trainer.loggers):
        raise UsageError("`recbench run` makes the MLflow runs itself. Remove the MLFlowLogger from trainer.logger.")
    return trainer.world_size, [str(each.message) for each in caught if Path(each.filename).is_relative_to(_PACKAGE)]


def train(config_file: Path, spool: Spool, launch_variables: dict[str, str]) -> None:
    from recbench.training.cli import RecCLI

    os.environ.update(launch_variables)
    _send_output_to(log_file(spool, int(launch_variables["RANK"])))
    try:
        RecCLI(["fit", f"--config={config_file}"], spool)
    except UsageError as error:
        print(error, file=sys.stderr)
        sys.exit(2)


def log_file(spool: Spool, rank: int) -> Path:
    return spool.artifacts / f"rank{rank}.log"


def _send_output_to(path: Path) -> None:
    with path.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)

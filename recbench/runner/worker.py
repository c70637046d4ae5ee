"""What runs in the forked processes. Training is imported here, so that the runner itself never loads torch.

A fork server of another version calls these functions by name, so their names, arguments and results must stay.
"""

import faulthandler
import json
import os
import sys
import warnings
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from recbench.credentials import hide_in_logs, hide_in_stream
from recbench.errors import UsageError
from recbench.runner.config import merge, read_yaml
from recbench.supervisor.cluster import Cluster
from recbench.supervisor.rank_status import report_failure, serve_stack_dumps
from recbench.supervisor.session import StudySession
from recbench.tracking.disk import explaining_full_disk
from recbench.tracking.spool import Spool

_PACKAGE = Path(__file__).parents[1]
_ACCOUNTS = ".read"


@dataclass(frozen=True)
class Topology:
    """What a check finds beside the number of ranks. It goes through a file, as every version's runner expects."""

    nodes: int = 1
    device: str | None = None
    backend: str | None = None
    hang_timeout: float | None = None

    @classmethod
    def read(cls, config_file: Path) -> Self:
        path = config_file.with_suffix(".json")
        return cls(**json.loads(path.read_text())) if path.exists() else cls()

    def write(self, config_file: Path) -> None:
        config_file.with_suffix(".json").write_text(json.dumps(asdict(self)))


def how_data_was_read(config_file: Path) -> list[str]:
    """Once it is checked, a text for each data file. An older version's check leaves none."""
    path = config_file.with_suffix(_ACCOUNTS)
    return json.loads(path.read_text()) if path.exists() else []


def has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


def resources(config_file: Path) -> tuple[int, bool]:
    """The ranks that the config would get, and whether on GPUs. Unlike `check`, it takes one that cannot train here."""
    from recbench.training.devices import available_ranks

    trainer = _trainer(config_file)
    strategy = trainer.get("strategy")
    strategy = strategy.get("init_args", strategy) if isinstance(strategy, dict) else None
    sharing = strategy.get("ranks_per_gpu", 1) if isinstance(strategy, dict) else 1
    if type(sharing) is not int:
        raise UsageError(f"trainer.strategy.ranks_per_gpu must be a whole number, not {sharing!r}.")
    return available_ranks(trainer["accelerator"], trainer["devices"], sharing, Cluster.detect())


def has_fp8(config_file: Path) -> bool:
    """Whether all the GPUs that the config would get have it."""
    from recbench.training.devices import gpus_have_fp8

    return gpus_have_fp8(_trainer(config_file)["devices"])


def check(config_file: Path) -> tuple[int, list[str]]:
    """Raises UsageError if the config cannot train here. Returns its number of ranks, and any warnings."""
    from recbench.monitor.callback import hang_timeout, mlflow_logger
    from recbench.training.cli import DryRun

    _send_output_to(Path(os.devnull))
    with warnings.catch_warnings(record=True) as caught:
        trainer = DryRun(["fit", f"--config={config_file}"]).trainer
        accounts = trainer.datamodule.how_it_was_read()  # type: ignore[attr-defined]
    if trainer.num_nodes > 1 and not Cluster.detect():
        raise UsageError("Alone, `recbench run` has one node. Start it with torchrun or srun, or remove num_nodes.")
    if mlflow_logger(trainer):
        raise UsageError("`recbench run` makes the MLflow runs itself. Remove the MLFlowLogger from trainer.logger.")
    backend = getattr(trainer.strategy, "_get_process_group_backend", lambda: None)()
    Topology(trainer.num_nodes, trainer.strategy.root_device.type, backend, hang_timeout(trainer)).write(config_file)
    config_file.with_suffix(_ACCOUNTS).write_text(json.dumps(accounts))
    return trainer.world_size, [str(each.message) for each in caught if Path(each.filename).is_relative_to(_PACKAGE)]


def train(config_file: Path, spool: Spool, launch_variables: dict[str, str]) -> None:
    from recbench.training.cli import RecCLI

    os.environ.update(launch_variables)
    rank = int(launch_variables["RANK"])
    try:
        with spool.create(), explaining_full_disk("a file"):  # Its own lock, as it may outlive the runner.
            _send_output_to(spool.log_file(rank))
            faulthandler.enable(2, all_threads=False)  # Or a crash in native code would leave no trace in the log.
            hide_in_stream(sys.stdout)
            hide_in_stream(sys.stderr)
            serve_stack_dumps(spool, rank)
            RecCLI(["fit", f"--config={config_file}"], StudySession(spool))
    except BaseException as error:
        report_failure(spool, rank, error)
        if not isinstance(error, UsageError):
            raise
        print(error, file=sys.stderr)
        sys.exit(2)


def after_training(spool: Spool) -> None:
    """In the server, which knows the variant's own variables, and outlives a runner that is killed."""
    hide_in_logs(spool.artifacts)


def _trainer(config_file: Path) -> dict[str, Any]:
    trainer = merge({"trainer": {"accelerator": "auto", "devices": "auto"}}, read_yaml(config_file))["trainer"]
    if not isinstance(trainer, dict):
        raise UsageError(f"trainer must be a mapping of keys to values, not {trainer!r}.")
    return trainer


def _send_output_to(path: Path) -> None:
    with path.open("ab") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)

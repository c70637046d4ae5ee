"""`recbench fit`, `validate` and `test`: Lightning's own command line, with our defaults and checks."""

import logging
import os
import signal
import warnings
from pathlib import Path
from typing import Any

import torch
from jsonargparse import ArgumentError
from lightning.pytorch import LightningModule
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI
from lightning.pytorch.utilities.exceptions import MisconfigurationException

from recbench.data import RecData
from recbench.errors import UsageError
from recbench.monitor.callback import PerfCallback
from recbench.parallel.cluster import Cluster, show_lightning
from recbench.parallel.launch import RankStrategy
from recbench.parallel.meeting import Meeting
from recbench.tracking.credentials import hide
from recbench.tracking.ranks.link import node_timeout
from recbench.tracking.spool import Spool
from recbench.training import checkpoint
from recbench.training.checks import check_precision
from recbench.training.config_errors import explain_config_error
from recbench.training.devices import settle_devices
from recbench.training.module import RecModule
from recbench.training.strategy import ShardedStrategy

_TRAINER_DEFAULTS = {
    "strategy": {"class_path": "recbench.training.ShardedStrategy"},
    "logger": False,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,  # It would count one rank's shards, and no FLOPs.
}
_CHECKPOINT_KEYWORDS = ("last", "hpc")
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",
    "Total length of `list` across ranks is zero",
    "LightningCLI's args parameter",
    ".*LeafSpec",
)


class RecCLI(LightningCLI):
    _ends_failed_job = False

    def __init__(self, args: list[str] | None = None, spool: Spool | None = None) -> None:
        """Parses `args`, or the process's own, and runs them. A caller that passes `spool` uploads it."""
        self._spool, self._cluster = spool, Cluster.detect()
        show_lightning(self._cluster)
        logging.getLogger("lightning").propagate = False  # TorchRec adds a root handler, which doubles each line.
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        super().__init__(
            LightningModule,
            RecData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_defaults=_TRAINER_DEFAULTS | {"num_nodes": self._cluster.nodes if self._cluster else 1},
            seed_everything_default=0,
            save_config_callback=None,  # PerfCallback keeps the config with the run.
            auto_configure_optimizers=False,
            load_from_checkpoint_support=False,
            parser_kwargs={"prog": "recbench"},
            args=args,
        )

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        return {name: skipped for name, skipped in LightningCLI.subcommands().items() if name != "predict"}

    def init_parser(self, **kwargs: Any) -> LightningArgumentParser:
        return super().init_parser(exit_on_error=False, allow_abbrev=False, **kwargs)

    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.add_class_arguments(PerfCallback, "perf")
        parser.add_argument("--record", type=bool, default=True, help="Attach PerfCallback, as set under `perf`.")

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except ArgumentError as error:
            raise UsageError(explain_config_error(error, self._subcommand_parsers["fit"])) from None
        config = self.config[self.config.subcommand]
        check_precision(config.trainer.precision)  # As asked for: on a CPU, Lightning would swap 16-mixed for bf16.
        settle_devices(config.trainer, self._cluster)
        if config.ckpt_path and config.ckpt_path not in _CHECKPOINT_KEYWORDS:
            checkpoint.check_exists(Path(config.ckpt_path))
        if not config.ckpt_path and self.config.subcommand != "fit":
            warnings.warn("There is no --ckpt_path, so the model evaluated is an untrained one.", stacklevel=1)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise UsageError(explain_config_error(error, self.parser)) from None

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        listed = self._get(self.config_init, "trainer").get("callbacks") or []
        callbacks = listed if isinstance(listed, list) else [listed]
        if self._get(self.config, "record") and not any(isinstance(each, PerfCallback) for each in callbacks):
            callbacks = [*callbacks, self._get(self.config_init, "perf")]
        for callback in callbacks:
            if isinstance(callback, PerfCallback):
                config = self._parser(self.subcommand).dump(self.config[self.subcommand], skip_none=False)
                callback.config_yaml = hide(config)
                callback.borrowed_spool, callback.ends_failed_job = self._spool, self._ends_failed_job
        return super().instantiate_trainer(callbacks=callbacks, **kwargs)

    def _run_subcommand(self, subcommand: str) -> None:
        try:
            super()._run_subcommand(subcommand)
        except MisconfigurationException as error:
            raise UsageError(str(error)) from None

    def after_instantiate_classes(self) -> None:
        """A dry build, so that a mistake is reported once, before any rank or run has started."""
        self.model.trainer = self.datamodule.trainer = self.trainer
        self.trainer.datamodule = self.datamodule  # type: ignore[attr-defined]
        if isinstance(self.trainer.strategy, RankStrategy):
            self.trainer.strategy.check()
        self.model.setup(self.subcommand)
        if not isinstance(self.trainer.strategy, ShardedStrategy):
            return  # A benchmark of one part. A RecModule has just refused any other strategy.
        if not isinstance(self.model, RecModule):
            raise UsageError(f"{type(self.model).__name__} has no tables to shard. Set trainer.strategy to auto.")
        with torch.device("meta"):
            recommender = self.model.build_recommender(seed=0)
        self.trainer.strategy.plan(recommender, self.datamodule)


class Command(RecCLI):
    """The process's own command line. Nothing else watches over its ranks, so it ends them if one fails."""

    _ends_failed_job = True

    def __init__(self) -> None:
        cluster = Cluster.detect()
        self._meeting = Meeting(cluster) if cluster else None
        self._met = False
        try:
            super().__init__()
        except Exception as error:
            if isinstance(error, UsageError):
                self._meet(error)
            if hasattr(self, "trainer") and self.trainer.strategy.launcher:
                self.trainer.strategy.launcher.kill(signal.SIGKILL)  # The ranks that have no watcher yet.
            raise

    def after_instantiate_classes(self) -> None:
        if self.trainer.num_nodes > 1 and "MASTER_ADDR" not in os.environ:
            raise UsageError("There is no launcher for trainer.num_nodes. Use torchrun or srun, or set it to 1.")
        node_timeout()
        super().after_instantiate_classes()
        self._meet(None)

    def _meet(self, problem: UsageError | None) -> None:
        """Or the other nodes would wait for one whose checks have failed."""
        if self._meeting and not self._met:
            self._met = True
            self._meeting.agree(problem)


class DryRun(RecCLI):
    """Checks a `fit` command, and stops short of training."""

    def fit(self, **_: Any) -> None:
        pass

"""`recbench fit` and the commands after it: Lightning's own command line, with our defaults, checks and messages."""

import logging
import os
import re
import signal
import warnings
from collections.abc import Iterator
from copy import copy
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, ClassVar, Literal

import torch
from jsonargparse import ArgumentError, ArgumentParser
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.callbacks import LearningRateMonitor
from lightning.pytorch.cli import LightningArgumentParser, LightningCLI, instantiate_class
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.utilities.exceptions import MisconfigurationException
from lightning.pytorch.utilities.model_helpers import is_overridden
from lightning.pytorch.utilities.types import LRSchedulerConfig
from torch.optim import LBFGS, SGD, Adagrad, Adam, Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from recbench.credentials import hide
from recbench.data import RecData
from recbench.embeddings import Eviction
from recbench.errors import UsageError, suggest
from recbench.kernels import Attention
from recbench.monitor.callback import PerfCallback
from recbench.parallel.config import Transit
from recbench.supervisor.cluster import Cluster, Rendezvous, export_launcher_env
from recbench.supervisor.link import node_timeout
from recbench.supervisor.session import RunSession, own_session
from recbench.training import checkpoint
from recbench.training.checks import check_monitor, check_precision, check_seed
from recbench.training.devices import resolve_devices, warn_of_few_cores
from recbench.training.module import RecModule
from recbench.training.optimizers import DenseOptimizer, state_per_weight
from recbench.training.pipelines import PIPELINES
from recbench.training.strategy import RankStrategy, ShardedStrategy, match_data
from recbench.training.writers import Exporter, PredictionWriter

_TRAINER_DEFAULTS = {
    "strategy": {"class_path": "recbench.training.ShardedStrategy"},
    "logger": False,
    "num_sanity_val_steps": 0,
    "enable_model_summary": False,  # It would count one rank's shards, and no FLOPs.
}
_CHECKPOINT_KEYWORDS = ("last", "hpc")
_WRITERS = {"predict": PredictionWriter, "export": Exporter}
_IRRELEVANT_WARNINGS = (
    ".*does not have many workers",
    "Total length of `list` across ranks is zero",
    "LightningCLI's args parameter",
    ".*LeafSpec",
    ".*deprecating ShardedTensor",
)
_UNKNOWN_KEY = re.compile(
    r"Option '(?P<key>[^']*)' is not accepted"
    r"|(?:Group '(?P<group>[^']*)'|Subcommand '\w+') does not accept option '(?P<member>[^']*)'"
    r"|nrecognized arguments: --(?P<flag>[^=\s]+)"
)
_UNKNOWN_CLASS = re.compile(r"Expected a dot import path string: (\w+)$")


class _ExportingTrainer(Trainer):
    def export(
        self,
        model: LightningModule,
        datamodule: RecData,
        ckpt_path: str | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Write the tables under their raw ids, and the dense weights.

        Args:
            ckpt_path: The checkpoint to export.
            weights_only: Whether to refuse a checkpoint that holds other objects than tensors and plain values.
        """
        self.limit_predict_batches = 1  # `Exporter` needs only the loop's start, by when the checkpoint is loaded.
        if bar := self.progress_bar_callback:
            bar.disable()
        if isinstance(self.strategy, ShardedStrategy):
            self.strategy.transit = Transit()  # Rows that travelled in 16 bits would be rounded.
        self.predict(model, None, datamodule, False, ckpt_path, weights_only)


class RecCLI(LightningCLI):
    _trainer_class: ClassVar[type[Trainer]] = Trainer

    def __init__(self, args: list[str] | None = None, session: RunSession | None = None) -> None:
        """Parses `args`, or the process's own, and runs them. `session` says who owns the run."""
        self._monitored: str | None = None
        self._session, self._cluster = session or own_session(), Cluster.detect()
        export_launcher_env(self._cluster)
        logging.getLogger("lightning").propagate = False  # TorchRec adds a root handler, which doubles each line.
        for message in _IRRELEVANT_WARNINGS:
            warnings.filterwarnings("ignore", message)
        super().__init__(
            LightningModule,
            RecData,
            subclass_mode_model=True,
            subclass_mode_data=True,
            trainer_class=self._trainer_class,
            trainer_defaults=_TRAINER_DEFAULTS | {"num_nodes": self._cluster.nodes if self._cluster else 1},
            seed_everything_default=0,
            save_config_callback=None,  # PerfCallback keeps the config with the run.
            auto_configure_optimizers=False,  # It would build them at once, before the model has any weights.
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
        parser.add_optimizer_args((SGD, Adagrad, Adam, Optimizer))  # TorchRec has stubs under those three names.
        parser.add_lr_scheduler_args()
        parser.add_argument(
            "--lr_scheduler_interval",
            type=Literal["epoch", "step"],
            default="epoch",
            help="Whether lr_scheduler is stepped after each epoch, or after each optimizer step.",
        )

    def parse_arguments(self, parser: LightningArgumentParser, args: Any) -> None:
        try:
            super().parse_arguments(parser, args)
        except ArgumentError as error:
            raise UsageError(explain_config_error(error, self._subcommand_parsers["fit"])) from None
        config = self.config[self.config.subcommand]
        check_precision(config.trainer.precision)  # As asked for: on a CPU, Lightning would swap 16-mixed for bf16.
        check_seed(config.seed_everything)
        resolve_devices(config.trainer, self._cluster)
        if config.ckpt_path and config.ckpt_path not in _CHECKPOINT_KEYWORDS:
            checkpoint.check_exists(Path(config.ckpt_path))
        if self.config.subcommand in _WRITERS and config.ckpt_path in (None, "", *_CHECKPOINT_KEYWORDS):
            raise UsageError(
                f"`recbench {self.config.subcommand}` needs a trained model. Give its folder as --ckpt_path."
            )
        if not config.ckpt_path and self.config.subcommand != "fit":
            warnings.warn("There is no --ckpt_path, so the model evaluated is an untrained one.", stacklevel=1)

    def instantiate_classes(self) -> None:
        try:
            super().instantiate_classes()
        except (ValueError, MisconfigurationException) as error:
            raise UsageError(explain_config_error(error, self.parser)) from None
        self._choose_optimizer()
        self._choose_scheduler()

    def _choose_optimizer(self) -> None:
        if not (init := self._recipe("optimizer")):
            return
        module, name = self.model, type(self.model).__name__
        module.chosen_optimizer = partial(_build, "optimizer", init)
        if isinstance(module.chosen_optimizer([torch.zeros(1, 1)]), LBFGS):
            raise UsageError("LBFGS runs each batch several times, and each run would train the tables. Take another.")
        try:
            state_per_weight(module.chosen_optimizer)  # It takes a step, which some refuse only then.
        except RuntimeError as error:
            raise UsageError(f"optimizer: {error}") from None
        if is_overridden("configure_optimizers", module, RecModule):
            module.configure_optimizers = partial(RecModule.configure_optimizers, module)
            warnings.warn(f"`optimizer` is set, so {name}.configure_optimizers is not used.", stacklevel=1)
        elif module.dense_optimizer != DenseOptimizer():
            warnings.warn("`optimizer` is set, so model.optimizer is not used, nor its lr.", stacklevel=1)

    def _choose_scheduler(self) -> None:
        interval = self._get(self.config, "lr_scheduler_interval")
        if not (init := self._recipe("lr_scheduler")):
            if interval != "epoch":
                raise UsageError("lr_scheduler_interval is that of lr_scheduler. Set that too, or neither.")
            return
        build = partial(_build_scheduler, init, interval, self.trainer.check_val_every_n_epoch or 1)
        config = build((self.model.chosen_optimizer or self.model.dense_optimizer.build)([torch.zeros(1, 1)]))
        self._monitored = config.monitor
        self.model.learning_rates.build_scheduler = build

    def _recipe(self, key: str) -> Any:
        """The class and the arguments of the optimizer or the scheduler."""
        init = self._get(self.config_init, key)
        if init and not isinstance(self.model, RecModule):
            raise UsageError(f"{type(self.model).__name__} takes no `{key}`. Remove it.")
        return init

    def instantiate_trainer(self, **kwargs: Any) -> Any:
        listed = self._get(self.config_init, "trainer").get("callbacks") or []
        callbacks = listed if isinstance(listed, list) else [listed]
        if self._get(self.config, "record") and not any(isinstance(each, PerfCallback) for each in callbacks):
            callbacks = [*callbacks, self._get(self.config_init, "perf")]
        for callback in callbacks:
            if isinstance(callback, PerfCallback):
                config = self._parser(self.subcommand).dump(self.config[self.subcommand], skip_none=False)
                callback.config_yaml = hide(config)
                callback.with_session(copy(self._session))
        has_logger = self._get(self.config_init, "trainer").get("logger")
        if not has_logger and any(isinstance(each, LearningRateMonitor) for each in callbacks):
            kwargs["logger"] = CSVLogger(self._get(self.config_init, "trainer").get("default_root_dir") or ".")
        if self.subcommand in _WRITERS:
            callbacks = [*callbacks, _WRITERS[self.subcommand](self._get(self.config, "output"))]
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
        if not self.trainer.local_rank:
            warn_of_few_cores(self.trainer.num_devices, self.trainer.strategy.root_device.type == "cuda", self._cluster)
        stage = "predict" if self.subcommand in _WRITERS else str(self.subcommand)
        path = self._get(self.config, "ckpt_path")
        if isinstance(self.model, RecModule):
            match_data(self.model, stage, None if path in _CHECKPOINT_KEYWORDS else path)
        self.model.setup(stage)
        if not isinstance(self.trainer.strategy, ShardedStrategy):
            return  # A benchmark of one part. A RecModule has just refused any other strategy.
        if not isinstance(self.model, RecModule):
            raise UsageError(f"{type(self.model).__name__} has no tables to shard. Set trainer.strategy to auto.")
        if self._monitored and self.subcommand == "fit":
            check_monitor("lr_scheduler", self._monitored, self.datamodule)
        with torch.device("meta"):
            recommender = self.model.build_recommender(seed=0)
        self.trainer.strategy.plan(recommender, self.datamodule)


class FitCLI(RecCLI):
    """The process's own command line. Nothing else watches over its ranks, so it ends them if one fails."""

    _trainer_class = _ExportingTrainer

    def __init__(self) -> None:
        cluster = Cluster.detect()
        self._rendezvous = Rendezvous(cluster) if cluster else None
        self._met = False
        try:
            super().__init__(session=own_session(ends_failed_job=True))
        except Exception as error:
            if isinstance(error, UsageError):
                self._meet(error)
            if hasattr(self, "trainer") and self.trainer.strategy.launcher:
                self.trainer.strategy.launcher.kill(signal.SIGKILL)  # The ranks that have no sidecar yet.
            raise

    @staticmethod
    def subcommands() -> dict[str, set[str]]:
        given = {"model", "dataloaders", "datamodule", "return_predictions"}
        return RecCLI.subcommands() | dict.fromkeys(_WRITERS, given)

    def predict(self, **kwargs: Any) -> None:
        self.trainer.predict(**kwargs, return_predictions=False)

    def _prepare_subcommand_parser(self, klass: type, subcommand: str, **kwargs: Any) -> LightningArgumentParser:
        parser = super()._prepare_subcommand_parser(klass, subcommand, **kwargs)
        if subcommand in _WRITERS:
            meaning = "The Parquet file to write." if subcommand == "predict" else "The folder to write."
            parser.add_argument("--output", required=True, help=meaning)
        return parser

    def after_instantiate_classes(self) -> None:
        if self.trainer.num_nodes > 1 and "MASTER_ADDR" not in os.environ:
            raise UsageError("There is no launcher for trainer.num_nodes. Use torchrun or srun, or set it to 1.")
        node_timeout()
        super().after_instantiate_classes()
        self._meet(None)

    def _meet(self, problem: UsageError | None) -> None:
        """Or the other nodes would wait for one whose checks have failed."""
        if self._rendezvous and not self._met:
            self._met = True
            self._rendezvous.exchange(problem)


class DryRun(RecCLI):
    """Checks a `fit` command, and stops short of training."""

    def fit(self, **_: Any) -> None:
        pass


def _build(key: str, init: Any, argument: Any) -> Any:
    try:
        return instantiate_class(argument, init)
    except (TypeError, ValueError) as error:
        raise UsageError(f"{key}: {error}") from None


def _build_scheduler(init: Any, interval: str, epochs_per_validation: int, optimizer: Optimizer) -> LRSchedulerConfig:
    config = LRSchedulerConfig(scheduler := _build("lr_scheduler", init, optimizer), interval=interval)
    if isinstance(scheduler, ReduceLROnPlateau):
        if not hasattr(scheduler, "monitor"):
            raise UsageError("lr_scheduler needs a monitor. Take lightning.pytorch.cli.ReduceLROnPlateau, and set it.")
        config.reduce_on_plateau, config.monitor = True, scheduler.monitor
        config.frequency = epochs_per_validation if interval == "epoch" else 1
    return config


def explain_config_error(error: BaseException, parser: ArgumentParser) -> str:
    causes = list(_causes(error))
    if ours := next((cause for cause in causes if isinstance(cause, UsageError)), None):
        return str(ours)
    message = str(error)
    # The innermost error that jsonargparse itself chose to show.
    cause = next(str(cause) for cause in reversed(causes) if str(cause).partition("\n")[0] in message)
    path = re.findall(r'Parser key "([^"]+)"', message)

    if unknown := _UNKNOWN_KEY.search(message):
        key = ".".join(filter(None, unknown.groups()))
        owners = re.findall(r"given class_path '([\w.]+)'", message[: unknown.start()])
        if owners := re.findall(r"^\. Got value: Namespace\(class_path='([\w.]+)'", message[unknown.end() :]) or owners:
            parser = ArgumentParser()
            parser.add_class_arguments(resolve_name(owners[-1]), fail_untyped=False)
        valid = {action.dest for action in parser._actions if not action.dest.endswith("help")}
        place = f" under {'.'.join(path)}" if path else ""
        return f"Unknown key {key!r}{place}. {suggest(key, valid)}"
    if path[1:2] == ["pipeline"]:
        cause = _pipeline_problem(message)
    elif unknown := _UNKNOWN_CLASS.search(cause):
        bases = RecModule, RecData, Attention, Eviction, Optimizer, LRScheduler
        names = [name for base in bases for name in _concrete_subclasses(base)]
        cause = f"There is no class {unknown[1]!r}. {suggest(unknown[1], names)} Give your own by its import path."
    if "Union subtypes" in cause:
        cause = _telling_branch(cause)
    if "argument after ** must be a mapping" in cause:
        cause = "A group of settings was given one value. Name the setting within it, as in tensor_parallel.size=2."
    cause = re.sub(r"<class '([\w.]+)'>", r"\1", cause).replace("typing.Literal", "choice of ")
    return f"{'.'.join(path)}: {cause}" if path else cause


def _pipeline_problem(message: str) -> str:
    if problem := re.search(
        r'a callable class: (?:Parser key "\w+":\s+)*(.*?)\.*( Got value: Namespace.*)?$', message, re.MULTILINE
    ):
        return f"{problem[1]}."
    name = "".join(re.findall(r"dot import path string: (.*)", message)[:1])
    if name in PIPELINES:
        return f"A pipeline's name takes no arguments. Give its class, {PIPELINES[name].__name__}, as class_path."
    return f"There is no pipeline {name!r}. {suggest(name, PIPELINES)} Give your own by its import path."


def _telling_branch(union_error: str) -> str:
    """Of the reasons why each type of a union refused a value, the last that is more than a mismatch of types."""
    reasons = re.findall(r"^\s*- (.*)", union_error, re.MULTILINE) or [union_error]
    telling = [each for each in reasons if not re.match(r"Expected a <class '(NoneType|str)'>|Does not validate", each)]
    return (telling or reasons)[-1]


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _concrete_subclasses(base: type[object]) -> Iterator[str]:
    for subclass in base.__subclasses__():
        if not getattr(subclass, "__abstractmethods__", None):
            yield subclass.__name__
        yield from _concrete_subclasses(subclass)

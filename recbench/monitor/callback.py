"""`PerfCallback` drives a `Recorder` from a Lightning `fit`. Nothing else of the measuring half knows Lightning."""

import math
import signal
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from importlib import import_module
from importlib.util import find_spec
from operator import attrgetter
from typing import TYPE_CHECKING, Any, Self

import yaml
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from recbench.errors import UsageError
from recbench.monitor.batch_size import batch_size
from recbench.monitor.phases import Block
from recbench.monitor.recorder import Recorder
from recbench.monitor.recording import Recording, surviving
from recbench.monitor.waits import timing_collective_waits, timing_gradient_wait
from recbench.monitor.wrapping import wrapping
from recbench.supervisor.cluster import Place
from recbench.supervisor.session import RunSession, StandaloneSession, own_session
from recbench.tracking.location import DEFAULT_EXPERIMENT, UsersRun

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
"""Lightning's two import names, which share no class."""


def _callback_classes() -> tuple[type, ...]:
    """Of the package that the project has imported or, if it has yet to, of all that are installed."""
    imported = [name for name in _PACKAGES if name in sys.modules]
    installed = [name for name in _PACKAGES if find_spec(name.partition(".")[0])]
    return tuple(import_module(name).Callback for name in imported or installed or _PACKAGES)


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
    from lightning.pytorch.loggers import MLFlowLogger
else:
    Callback = type("Callback", _callback_classes(), {})


class PerfCallback(Callback):
    def __init__(
        self,
        experiment: str = DEFAULT_EXPERIMENT,
        run_name: str | None = None,
        warmup_steps: int = 5,
        tags: dict[str, str] | None = None,
        profile_steps: int = 0,
        profile_start: int | None = None,
    ) -> None:
        """Records each training step's time and memory, on every rank, to MLflow.

        If the Trainer has an MLFlowLogger, or an MLflow run is active, that run is used, and `experiment` and
        `run_name` are not.

        Args:
            experiment: The MLflow experiment, which is created if need be.
            run_name: The run's name. Leave it out for MLflow to make one up.
            warmup_steps: The first steps, which are recorded but left out of the summaries.
            tags: MLflow tags for the run.
            profile_steps: Trace this many steps on every rank. They are left out of the summaries.
            profile_start: The first of them. Leave it out for the run's last steps or, if its length is not
                known, the first after warm-up.
        """
        self.experiment = experiment
        self.run_name = run_name
        self.warmup_steps = warmup_steps
        self.tags = tags or {}
        self.profile_steps = profile_steps
        self.profile_start = profile_start
        self.config_yaml: str | None = None
        """A config that reruns this run. The run keeps it, and takes its params from it."""
        self.session: RunSession = own_session()
        self._recorder: Recorder | None = None
        self._hooks: StepHooks | None = None
        self._new_recorder()  # It checks the arguments.

    def with_session(self, session: RunSession) -> Self:
        """For recbench's own commands, which own their runs in other ways than a user's script does."""
        self.session = session
        return self

    def __getstate__(self) -> dict[str, Any]:
        """A spawned loader worker may be sent the whole Trainer. The run stays in this process."""
        if not self._recorder:
            return vars(self)
        return vars(self) | {"session": StandaloneSession(), "_recorder": None, "_hooks": None}

    def setup(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        if stage != "fit":
            return
        traces = self.session.perf.get("profile_steps", self.profile_steps)
        if traces and _is_a(trainer.profiler, "profilers.PyTorchProfiler"):  # type: ignore[attr-defined]
            raise UsageError("torch runs one profiler at a time. Remove the Trainer's, or profile_steps.")
        logger = self._logger(trainer)
        self._recorder = recorder = self._new_recorder()
        recorder.session, recorder.params = self.session, self._params(trainer)
        run = UsersRun(logger._tracking_uri, logger.run_id or "") if logger else None
        recorder.open(_place(trainer), trainer.strategy.root_device, run, self.config_yaml)
        if self.session.ends_job:  # Or Lightning would kill rank 0 as soon as another rank had died.
            getattr(trainer.strategy.launcher, "procs", []).clear()

    def on_train_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        assert self._recorder is not None
        self.session.take_over_sigterm()  # Lightning has just set its own handler.
        self._write_artifacts(trainer, pl_module, getattr(trainer, "datamodule", None), trainer.strategy)
        self._hooks = StepHooks(trainer, self._recorder.start(_planned_steps(trainer)))
        trainer.strategy.barrier()  # Or the other ranks' first step would include waiting for the above.

    def on_train_epoch_start(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._hooks:
            self._hooks.resume()

    def on_train_batch_start(
        self, trainer: "Trainer", pl_module: "LightningModule", batch: Any, batch_idx: int
    ) -> None:
        if self._hooks:
            self._hooks.batch_start()

    def on_before_backward(self, trainer: "Trainer", pl_module: "LightningModule", loss: Tensor) -> None:
        if self._hooks:
            self._hooks.before_backward(loss)

    def on_after_backward(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if self._hooks:
            self._hooks.after_backward()

    def on_before_optimizer_step(self, trainer: "Trainer", pl_module: "LightningModule", optimizer: Optimizer) -> None:
        if self._hooks:
            self._hooks.phases.switch("optimizer")

    def on_train_batch_end(
        self, trainer: "Trainer", pl_module: "LightningModule", outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if self._hooks:
            self._hooks.batch_end(outputs, batch)

    def on_validation_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        if not (self._hooks and self._recorder):
            return
        self._hooks.interrupt()
        if trainer.is_global_zero and not self._logger(trainer):  # A logger sends these itself.
            logged = trainer.callback_metrics
            with surviving("log the metrics"):
                self._recorder.log_metrics({name: logged[name] for name in logged if name.startswith(("val", "test"))})

    def on_train_end(self, trainer: "Trainer", pl_module: "LightningModule") -> None:
        assert self._recorder is not None
        self._hooks = None
        self._recorder.stop()
        with surviving("write the module's artifacts"):
            self._write_artifacts(trainer, pl_module)  # Again, as only now does it know what really ran.
        trainer.strategy.barrier()  # Every rank's rows are on disk before rank 0 ends the run.

    def teardown(self, trainer: "Trainer", pl_module: "LightningModule", stage: str) -> None:
        self._close(None)

    def on_exception(self, trainer: "Trainer", pl_module: "LightningModule", exception: BaseException) -> None:
        if isinstance(exception, SystemExit) and _is_a(exception, "utilities.exceptions.SIGTERMException"):
            exception.code = exception.code or 128 + signal.SIGTERM  # Or it would exit with 0, as if it had finished.
        self._close(exception)

    def _close(self, error: BaseException | None) -> None:
        recorder, self._recorder, self._hooks = self._recorder, None, None
        if recorder:
            recorder.close(error)

    def _new_recorder(self) -> Recorder:
        settings = self.warmup_steps, self.tags, self.profile_steps, self.profile_start
        return Recorder(self.experiment, self.run_name, *settings)

    def _logger(self, trainer: "Trainer") -> "MLFlowLogger | None":
        return None if self.session.in_study else mlflow_logger(trainer)

    def _params(self, trainer: "Trainer") -> dict[str, Any]:
        if self.config_yaml:
            return yaml.safe_load(self.config_yaml)
        params = {} if self._logger(trainer) else dict(trainer.lightning_module.hparams)
        if trainer.accumulate_grad_batches > 1:
            params["trainer.accumulate_grad_batches"] = trainer.accumulate_grad_batches
        return params

    def _write_artifacts(self, trainer: "Trainer", *parts: object) -> None:
        """A part of the training can add JSON artifacts through a method `run_artifacts() -> {name: content}`."""
        if trainer.is_global_zero and self._recorder and self._recorder.spool:
            for part in parts:
                for name, content in getattr(part, "run_artifacts", dict)().items():
                    self._recorder.spool.write_json(name, content)


class StepHooks:
    """Turns a Trainer's events into steps and phases. For those that have no hook, it wraps the Trainer's methods."""

    def __init__(self, trainer: "Trainer", recording: Recording) -> None:
        self.phases = recording.phases
        self._trainer, self._recording = trainer, recording
        self._interrupted = True
        self._in_batch = False

        loop = trainer.fit_loop.epoch_loop
        # Either may call iter(loader), which can start workers, open files and fill a shuffle buffer.
        for owner, name in ((trainer.fit_loop, "setup_data"), (loop, "on_run_start")):
            recording.resources.enter_context(wrapping(type(owner), name, self.start_loader))
        self._call_after(loop, "_on_before_fetch", self.before_fetch)
        self._call_after(loop, "_on_after_fetch", self.after_fetch)
        # on_save_checkpoint is not called for checkpoints of the weights alone.
        self._call_after(trainer, "save_checkpoint", self.interrupt)
        # An optimizer that has no hooks, such as DeepSpeed's, has its phase end with the batch.
        recording.resources.enter_context(register_optimizer_step_post_hook(self.after_optimizer))
        strategy = trainer.strategy
        with_ddp = isinstance(strategy.model, DistributedDataParallel) or getattr(strategy, "uses_ddp", False)
        self._gradient_wait: ExitStack | None = None
        if with_ddp and trainer.world_size > 1:
            recording.resources.enter_context(timing_collective_waits())
            self._gradient_wait = recording.resources.enter_context(ExitStack())

    def interrupt(self) -> None:
        """The time since the last step was not training. The clocks restart when training goes on."""
        self._interrupted = not self._in_batch

    def resume(self) -> None:
        if self._interrupted:
            self._interrupted = False
            self._recording.restart()

    def start_loader(self, method: Callable[..., None], loop: Any, *args: Any) -> None:
        if loop.trainer is not self._trainer:
            return method(loop, *args)
        self.resume()
        with Block(self.phases, "data"):
            return method(loop, *args)

    def before_fetch(self) -> None:
        self.resume()
        self.phases.switch("data")

    def after_fetch(self) -> None:
        self.phases.switch(None if self._in_batch else "copy")
        if self._in_batch:  # A `training_step` that takes the iterator.
            self.phases.batch_arrived()

    def batch_start(self) -> None:
        self.resume()
        self._in_batch = True
        self.phases.switch(None)
        self.phases.batch_arrived()

    def before_backward(self, loss: Tensor) -> None:
        self.phases.switch("backward")
        if self._gradient_wait:
            self._gradient_wait.enter_context(timing_gradient_wait(loss))

    def after_backward(self) -> None:
        if self._gradient_wait:
            self._gradient_wait.close()
        self.phases.switch(None)

    def after_optimizer(self, optimizer: Optimizer, *_: Any) -> None:
        if self.phases.current == "optimizer" and any(optimizer is each for each in self._trainer.optimizers):
            self.phases.switch(None)

    def batch_end(self, outputs: Any, batch: Any) -> None:
        self.phases.switch(None)
        steps = self._recording.steps
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1 and "loss" not in steps.row:
            accumulated = self._trainer.accumulate_grad_batches
            divided = accumulated > 1 and self._trainer.lightning_module.automatic_optimization  # By Lightning.
            steps.add({"loss": loss * accumulated if divided else loss})
        if "samples" not in steps.row and (samples := self._samples(batch)) is not None:
            steps.add({"samples": samples})
        self._in_batch = False
        self._recording.end_step()

    def _samples(self, batch: Any) -> int | None:
        loader = self._trainer.train_dataloader
        if isinstance(loader, Mapping | list | tuple) and len(loader) > 1:  # Their batches may hold the same samples.
            return None
        return batch_size(batch, getattr(loader, "batch_size", None), self._trainer.is_last_batch)

    def _call_after(self, owner: object, name: str, action: Callable[[], None]) -> None:
        """On the class, as an instance that held a closure could not be pickled."""

        def around(method: Callable[..., Any], instance: object, *args: Any, **kwargs: Any) -> Any:
            result = method(instance, *args, **kwargs)
            if instance is owner:
                action()
            return result

        self._recording.resources.enter_context(wrapping(type(owner), name, around))


def mlflow_logger(trainer: "Trainer") -> "MLFlowLogger | None":
    loggers: list[Any] = trainer.loggers
    return next((logger for logger in loggers if _is_a(logger, "loggers.MLFlowLogger")), None)


def hang_timeout(trainer: "Trainer") -> float | None:
    """The seconds that ranks may wait for one of them. A single rank keeps none waiting."""
    timeout = getattr(trainer.strategy, "timeout", None) or getattr(trainer.strategy, "_timeout", None)
    return timeout.total_seconds() if timeout and trainer.world_size > 1 else None


def _is_a(instance: object, name: str) -> bool:
    """Under either of Lightning's import names."""
    return any(isinstance(instance, attrgetter(name)(sys.modules[each])) for each in _PACKAGES if each in sys.modules)


def _place(trainer: "Trainer") -> Place:
    strategy: Any = trainer.strategy
    address = strategy.cluster_environment.main_address if trainer.num_nodes > 1 and trainer.world_size > 1 else ""
    ranks = trainer.global_rank, trainer.local_rank, trainer.world_size, trainer.num_nodes
    return Place(*ranks, address, hang_timeout(trainer), strategy.broadcast)


def _planned_steps(trainer: "Trainer") -> int | None:
    def batches_in(steps: float) -> float:
        """An epoch's last step may have fewer batches than the others."""
        per_step, per_epoch = trainer.accumulate_grad_batches, trainer.num_training_batches
        if not (steps < math.inf and 0 < per_epoch < math.inf):
            return steps * per_step
        epochs, rest = divmod(steps, math.ceil(per_epoch / per_step))
        return epochs * per_epoch + rest * per_step

    batches = batches_in(trainer.estimated_stepping_batches) - batches_in(trainer.global_step)
    return int(batches) if 0 < batches < math.inf else None

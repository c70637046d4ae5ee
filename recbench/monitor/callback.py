"""The Lightning callback that records every step of a `fit`. Nothing else of the measuring half knows Lightning."""

import math
import signal
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing, suppress
from typing import Any, Self

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from recbench.errors import UsageError, require_at_least, say
from recbench.monitor.environment import describe_environment, peak_tflops
from recbench.monitor.profiler import STEPS_AFTER, TraceWindow
from recbench.monitor.recorder import StepRecorder
from recbench.records import RunRecord, Status, dotted_items, recording_to
from recbench.supervisor.rank_status import report_failure, stopping_signal
from recbench.supervisor.session import Place, RunSession, StandaloneSession
from recbench.tracking.disk import DiskFull, write_whole
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool, StepWriter


class PerfCallback(Callback):
    def __init__(
        self,
        experiment: str = "recbench",
        run_name: str | None = None,
        warmup_steps: int = 5,
        tags: dict[str, str] | None = None,
        profile_steps: int = 0,
        profile_start: int | None = None,
    ) -> None:
        """Records each training step's time and memory, on every rank, to MLflow.

        If the Trainer has an MLFlowLogger, its run is used, and `experiment` and `run_name` are not.

        Args:
            experiment: The MLflow experiment, which is created if need be.
            run_name: The run's name. Leave it out for MLflow to make one up.
            warmup_steps: The first steps, which are recorded but left out of the summaries.
            tags: MLflow tags for the run.
            profile_steps: Trace this many steps on every rank. They are left out of the summaries.
            profile_start: The first of them. Leave it out for the run's last steps or, if its length is not
                known, the first after warm-up.
        """
        require_at_least(0, warmup_steps=warmup_steps, profile_steps=profile_steps)
        require_at_least(1, profile_start=profile_start)
        if profile_start and not profile_steps:
            raise UsageError("profile_start is set, but no step is traced. Set profile_steps too.")
        self.experiment = experiment
        self.run_name = run_name
        self.warmup_steps = warmup_steps
        self.tags = tags or {}
        self.profile_steps = profile_steps
        self.profile_start = profile_start
        self.config_yaml: str | None = None
        """A config that reruns this run. The run keeps it, and takes its params from it."""
        self.session: RunSession = StandaloneSession()
        self._spool: Spool | None = None
        self._recording: ExitStack | None = None

    def with_session(self, session: RunSession) -> Self:
        """For recbench's own commands, which own their runs in other ways than a user's script does."""
        self.session = session
        return self

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self.profile_steps and isinstance(trainer.profiler, PyTorchProfiler):  # type: ignore[attr-defined]
            raise UsageError("torch runs one profiler at a time. Remove the Trainer's, or profile_steps.")
        logger, place = mlflow_logger(trainer), _place(trainer)
        uri = logger._tracking_uri if logger else tracking_uri()
        self._spool = self.session.open(place, uri)
        if trainer.is_global_zero:
            self.session.describe(self._spool, self._describe_run(self._spool, trainer))
        self.session.start(place, uri)
        if self.session.ends_job:  # Or Lightning would kill rank 0 as soon as another rank had died.
            getattr(trainer.strategy.launcher, "procs", []).clear()

    def _describe_run(self, spool: Spool, trainer: Trainer) -> RunRecord:
        logger, config = mlflow_logger(trainer), self.config_yaml
        if config:
            write_whole(spool.artifacts / "config.yaml", config)
        params = yaml.safe_load(config) if config else {} if logger else trainer.lightning_module.hparams
        environment = describe_environment(trainer.strategy.root_device)
        spool.write_json("environment", environment)
        return RunRecord(
            self.experiment,
            self.run_name,
            start_time=time.time(),
            ranks=trainer.world_size,
            peak_tflops=peak_tflops(environment["hardware"].get("gpu", "")),
            params=_as_text(params),
            tags=_as_text({key: environment[key] for key in ("versions", "hardware", "git")} | self.tags),
            logger_run_id=logger.run_id if logger else None,
        )

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._spool is not None
        self.session.take_over_sigterm()  # Lightning has just set its own handler.
        if trainer.is_global_zero:
            _describe_training(self._spool, trainer)
        rank, device = trainer.global_rank, trainer.strategy.root_device
        with ExitStack() as resources:
            writer = resources.enter_context(closing(StepWriter(self._spool.steps_file(rank))))
            window = None
            if traced := self._steps_to_trace(trainer):
                held = resources.enter_context(closing(StepWriter(self._spool.held_steps_file(rank))))
                window = TraceWindow(traced, device, rank, self._spool.artifacts, writer, held)
            recorder = StepRecorder(device, rank, self.warmup_steps, (window or writer).write, resources)
            resources.callback(recorder.flush)
            if window:
                resources.callback(window.close, recorder.flush)
            resources.enter_context(recording_to(recorder))
            self._recorder, self._hooks = recorder, StepHooks(trainer, recorder, window, resources)
            self._recording = resources.pop_all()
        trainer.strategy.barrier()  # Or the other ranks' first step would include waiting for the above.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._hooks.resume()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._hooks.batch_start()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._recording:
            self._hooks.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording:
            self._hooks.after_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recording:
            self._hooks.before_optimizer()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._hooks.batch_end(outputs, batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._recording or self._spool is None:
            return
        self._hooks.interrupt()
        if trainer.is_global_zero and not mlflow_logger(trainer):  # A logger sends these itself.
            logged = trainer.callback_metrics
            metrics = {name: float(value) for name, value in logged.items() if name.startswith(("val", "test"))}
            self._spool.add_metrics(metrics, step=self._recorder.steps - 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_recording()
        if trainer.is_global_zero and self._spool:
            _write_artifacts(self._spool, pl_module)  # Again, as only now does it know what really ran.
            if self.profile_steps and not self._spool.trace_file(0).exists():
                say("the run ended before any step was traced. Set profile_start lower.")
        trainer.strategy.barrier()  # Every rank's rows are on disk before rank 0 ends the run.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_run("FINISHED")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException) and not exception.code:
            exception.code = 128 + signal.SIGTERM  # Or the process would exit with 0, as if it had finished.
        if self._spool:  # First, as the device may be stuck in a collective.
            report_failure(self._spool, trainer.global_rank, exception)
        # A failed device or a full disk cannot finish the last rows. The first error matters more.
        with suppress(RuntimeError, OSError, DiskFull):
            self._stop_recording()
        with suppress(DiskFull):
            self._end_run("KILLED" if stopping_signal(exception) else "FAILED")

    def _steps_to_trace(self, trainer: Trainer) -> range:
        if not self.profile_steps:
            return range(0)
        # Last by default: a profiler leaves the process larger, and may leave it slower.
        last = (_planned_steps(trainer) or 0) - STEPS_AFTER - self.profile_steps
        first = self.profile_start or max(last, self.warmup_steps + 1)
        return range(first, first + self.profile_steps)

    def _stop_recording(self) -> None:
        resources, self._recording = self._recording, None
        if resources:
            del self._recorder, self._hooks  # They hold CUDA events, which would keep the Trainer from pickling.
            resources.close()

    def _end_run(self, status: Status) -> None:
        self._spool = None
        self.session.close(status)


class StepHooks:
    """Turns a Trainer's events into steps and phases. For those that have no hook, it wraps the Trainer's methods."""

    def __init__(
        self, trainer: Trainer, recorder: StepRecorder, window: TraceWindow | None, resources: ExitStack
    ) -> None:
        self._trainer, self._recorder, self._window = trainer, recorder, window
        self._interrupted = True
        self._in_batch = False
        self._fetch_started = 0.0
        self._last_mark: Any = None
        self._times_own_forward: bool | None = None

        loop = trainer.fit_loop.epoch_loop
        _call_after(loop, "_on_before_fetch", self.before_fetch, resources)
        _call_after(loop, "_on_after_fetch", self.after_fetch, resources)
        # on_save_checkpoint is not called for checkpoints of the weights alone.
        _call_after(trainer, "save_checkpoint", self.interrupt, resources)
        for optimizer in trainer.optimizers:
            resources.callback(optimizer.register_step_post_hook(self.after_optimizer).remove)

    def interrupt(self) -> None:
        """The time since the last step was not training. The clocks restart when training goes on."""
        self._interrupted = not self._in_batch

    def resume(self) -> None:
        if self._interrupted:
            self._interrupted = False
            self._recorder.restart()
            self._trace_next_step()

    def batch_start(self) -> None:
        self.resume()
        self._name_phase(None if self._times_own_forward else "forward")
        self._in_batch = True
        self._last_mark = None if self._times_own_forward else self._recorder.mark()

    def before_backward(self, loss: Tensor) -> None:
        self._name_phase("backward", loss)
        if self._times_own_forward is None:
            # A pipeline fetches and copies before its forward pass, so it marks that phase itself.
            self._times_own_forward = self._recorder.has("forward_ms")
        if self._times_own_forward:
            self._last_mark = self._recorder.mark()
        else:
            self._end_phase("forward_ms")

    def after_backward(self) -> None:
        self._name_phase(None)
        self._end_phase("backward_ms")

    def before_optimizer(self) -> None:
        self._name_phase("optimizer")
        self._last_mark = self._recorder.mark()

    def batch_end(self, outputs: Any, batch: Any) -> None:
        recorder = self._recorder
        loss = outputs.get("loss") if isinstance(outputs, Mapping) else outputs
        if isinstance(loss, Tensor) and loss.numel() == 1 and not recorder.has("loss"):
            accumulated = self._trainer.accumulate_grad_batches  # Lightning has divided the loss by this.
            recorder.add({"loss": loss if accumulated == 1 else loss * accumulated})
        if not recorder.has("samples") and (samples := _batch_size(batch)) is not None:
            recorder.add({"samples": samples})
        recorder.end_step()
        self._in_batch, self._last_mark = False, None
        self._trace_next_step()

    def after_optimizer(self, *_: Any) -> None:
        self._name_phase(None)
        self._end_phase("optimizer_ms")

    def _trace_next_step(self) -> None:
        if self._window:
            if self._window.prepare(self._recorder.steps, self._recorder.flush):
                self._recorder.restart()
            self._window.begin_step()

    def _name_phase(self, name: str | None, loss: Tensor | None = None) -> None:
        if self._window:
            self._window.begin_phase(name, loss)

    def _end_phase(self, column: str) -> None:
        if self._last_mark is not None:
            self._last_mark = self._recorder.end_phase(column, self._last_mark)

    def before_fetch(self) -> None:
        self.resume()
        self._name_phase(None if self._times_own_forward else "data")
        self._fetch_started = time.perf_counter()

    def after_fetch(self) -> None:
        self._recorder.add({"data_ms": (time.perf_counter() - self._fetch_started) * 1000})
        self._name_phase(None if self._times_own_forward else "copy")


def mlflow_logger(trainer: Trainer) -> MLFlowLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, MLFlowLogger)), None)


def hang_timeout(trainer: Trainer) -> float | None:
    """The seconds that ranks may wait for one of them. A single rank keeps none waiting."""
    timeout = getattr(trainer.strategy, "timeout", None) or getattr(trainer.strategy, "_timeout", None)
    return timeout.total_seconds() if timeout and trainer.world_size > 1 else None


def _place(trainer: Trainer) -> Place:
    strategy: Any = trainer.strategy
    address = strategy.cluster_environment.main_address if trainer.num_nodes > 1 and trainer.world_size > 1 else ""
    ranks = trainer.global_rank, trainer.local_rank, trainer.world_size, trainer.num_nodes
    return Place(*ranks, address, hang_timeout(trainer), strategy.broadcast)


def _describe_training(spool: Spool, trainer: Trainer) -> None:
    for part in (trainer.lightning_module, getattr(trainer, "datamodule", None), trainer.strategy):
        _write_artifacts(spool, part)
    record = spool.read_record()
    record.planned_steps = _planned_steps(trainer)
    spool.write_record(record)


def _planned_steps(trainer: Trainer) -> int | None:
    batches = (trainer.estimated_stepping_batches - trainer.global_step) * trainer.accumulate_grad_batches
    return int(batches) if 0 < batches < math.inf else None


def _write_artifacts(spool: Spool, part: object) -> None:
    """A part of the training can add JSON artifacts through a method `run_artifacts() -> {name: content}`."""
    for name, content in getattr(part, "run_artifacts", dict)().items():
        spool.write_json(name, content)


def _as_text(nested: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in dotted_items(nested) if not isinstance(value, Mapping | None)}


def _call_after(owner: object, name: str, action: Callable[[], None], resources: ExitStack) -> None:
    method = getattr(owner, name)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        result = method(*args, **kwargs)
        action()
        return result

    setattr(owner, name, wrapped)
    resources.callback(delattr, owner, name)


def _batch_size(batch: Any) -> int | None:
    """The first dimension of the batch's tensors, if they all agree."""
    parts = batch.values() if isinstance(batch, dict) else batch if isinstance(batch, list | tuple) else [batch]
    sizes = {part.shape[0] for part in parts if isinstance(part, Tensor) and part.ndim}
    return sizes.pop() if len(sizes) == 1 else None

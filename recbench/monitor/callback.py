"""The Lightning callback that records every step of a `fit`."""

import signal
import sys
import time
from contextlib import ExitStack, closing, nullcontext, suppress
from typing import Any

import yaml
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import MLFlowLogger
from lightning.pytorch.profilers import PyTorchProfiler
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor
from torch.optim import Optimizer

from recbench.errors import UsageError, require_at_least
from recbench.monitor.description import describe_training, flatten, planned_steps, write_artifacts
from recbench.monitor.environment import describe_environment, peak_tflops
from recbench.monitor.profiler import STEPS_AFTER, TraceWindow
from recbench.monitor.recorder import StepRecorder
from recbench.monitor.trainer_watch import StepHooks
from recbench.monitor.watched import Watched
from recbench.monitor.witness import note_failure
from recbench.records import RunRecord, Status, recording_to
from recbench.tracking.disk import DiskFull, Lock, write_whole
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.spool import Spool, StepWriter
from recbench.tracking.uploader import BackgroundUpload, upload_timeout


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
        """The config that reruns this run. `recbench fit` sets it."""
        self.borrowed_spool: Spool | None = None
        """A spool that its owner will upload. `recbench run` sets it."""
        self.ends_failed_job = False
        """Whether one rank's failure ends the processes of all. `recbench fit` sets it."""
        self._spool: Spool | None = None
        self._lock: Lock | None = None
        self._watched: Watched | None = None
        self._upload: BackgroundUpload | None = None
        self._recording: ExitStack | None = None

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage != "fit":
            return
        if self.profile_steps and isinstance(trainer.profiler, PyTorchProfiler):  # type: ignore[attr-defined]
            raise UsageError("torch runs one profiler at a time. Remove the Trainer's, or profile_steps.")
        logger = _mlflow_logger(trainer)
        uri = logger._tracking_uri if logger else tracking_uri()
        watched = not self.borrowed_spool and trainer.world_size > 1 and (trainer.num_nodes > 1 or self.ends_failed_job)
        upload_timeout(uri)  # A bad setting is refused before training, not after it.
        spool = self.borrowed_spool or trainer.strategy.broadcast(Spool.new(uri))
        if watched and not trainer.is_global_zero:  # Its own, whether or not it shares a file system with rank 0.
            spool = Spool(spool_root(uri) / spool.path.name).part(trainer.global_rank)
        self._spool, self._lock = spool, spool.create()
        if trainer.is_global_zero and not self.borrowed_spool:
            spool.address_to(uri)
        if trainer.is_global_zero:
            self._begin_record(spool, trainer, pl_module)
        if watched:
            self._watched = Watched(trainer, spool, uri, self.ends_failed_job)
        elif trainer.is_global_zero and not self.borrowed_spool:
            self._upload = BackgroundUpload(spool, uri)

    def _begin_record(self, spool: Spool, trainer: Trainer, pl_module: LightningModule) -> None:
        logger = _mlflow_logger(trainer)
        params = {} if logger else dict(pl_module.hparams)
        if self.config_yaml:
            write_whole(spool.artifacts / "config.yaml", self.config_yaml)
            params = yaml.safe_load(self.config_yaml)
        environment = describe_environment(trainer.strategy.root_device)
        spool.write_json("environment", environment)
        named = spool.read_record() if spool.record_file.exists() else None  # By the owner of a borrowed spool.
        record = RunRecord(
            named.experiment if named else self.experiment,
            named.name if named else self.run_name,
            start_time=time.time(),
            ranks=trainer.world_size,
            peak_tflops=peak_tflops(environment["hardware"].get("gpu", "")),
            params=flatten(params),
            tags=flatten({key: environment[key] for key in ("versions", "hardware", "git")} | self.tags),
            logger_run_id=logger.run_id if logger else None,
        )
        spool.write_record(record)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        assert self._spool is not None
        if self._watched:
            self._watched.take_over_sigterm()  # Lightning has just set its own handler.
        if trainer.is_global_zero:
            describe_training(self._spool, trainer)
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
            self._recorder, self._watch = recorder, StepHooks(trainer, recorder, window, resources)
            self._recording = resources.pop_all()
        trainer.strategy.barrier()  # Or the other ranks' first step would include waiting for the above.

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._watch.resume()

    def on_train_batch_start(self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int) -> None:
        self._watch.batch_start()

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Tensor) -> None:
        if self._recording:
            self._watch.before_backward(loss)

    def on_after_backward(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._recording:
            self._watch.after_backward()

    def on_before_optimizer_step(self, trainer: Trainer, pl_module: LightningModule, optimizer: Optimizer) -> None:
        if self._recording:
            self._watch.before_optimizer()

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._watch.batch_end(outputs, batch)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if not self._recording or self._spool is None:
            return
        self._watch.interrupt()
        if trainer.is_global_zero and not _mlflow_logger(trainer):  # A logger sends these itself.
            logged = trainer.callback_metrics
            metrics = {name: float(value) for name, value in logged.items() if name.startswith(("val", "test"))}
            self._spool.add_metrics(metrics, step=self._recorder.steps - 1)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._stop_recording()
        if trainer.is_global_zero and self._spool:
            write_artifacts(self._spool, pl_module)  # Again, as only now does it know what really ran.
            if self.profile_steps and not self._spool.trace_file(0).exists():
                print("recbench: the run ended before any step was traced. Set profile_start lower.", file=sys.stderr)
        trainer.strategy.barrier()  # Every rank's rows are on disk before rank 0 ends the run.

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end_run("FINISHED")

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        if self._spool:  # First, as the device may be stuck in a collective.
            note_failure(self._spool, trainer.global_rank, exception)
        if isinstance(exception, SIGTERMException) and not exception.code:
            exception.code = 128 + signal.SIGTERM  # Or the process would exit with 0, as if it had finished.
        # A failed device or a full disk cannot finish the last rows. The first error matters more.
        with suppress(RuntimeError, OSError, DiskFull):
            self._stop_recording()
        with suppress(DiskFull):
            self._end_run("KILLED" if isinstance(exception, KeyboardInterrupt | SIGTERMException) else "FAILED")

    def _steps_to_trace(self, trainer: Trainer) -> range:
        if not self.profile_steps:
            return range(0)
        # Last by default: a profiler leaves the process larger, and may leave it slower.
        last = (planned_steps(trainer) or 0) - STEPS_AFTER - self.profile_steps
        first = self.profile_start or max(last, self.warmup_steps + 1)
        return range(first, first + self.profile_steps)

    def _stop_recording(self) -> None:
        resources, self._recording = self._recording, None
        if resources:
            del (
                self._recorder,
                self._watch,
            )  # They hold CUDA events, which would keep the Trainer from pickling.
            resources.close()

    def _end_run(self, status: Status) -> None:
        spool, upload, self._spool, self._upload = self._spool, self._upload, None, None
        watched, lock, self._watched, self._lock = self._watched, self._lock, None, None
        try:
            with lock or nullcontext():
                if watched:
                    watched.finish(failed=status != "FINISHED")
                if spool and upload:
                    spool.end(status)
        finally:
            if upload:
                upload.finish()


def _mlflow_logger(trainer: Trainer) -> MLFlowLogger | None:
    return next((logger for logger in trainer.loggers if isinstance(logger, MLFlowLogger)), None)

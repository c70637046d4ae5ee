"""`Recorder`, which records a run of any PyTorch training. `PerfCallback` is an adapter over it."""

import os
import time
from argparse import Namespace
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from typing import Any, Generic, Self, SupportsFloat, TypeVar

import torch

from recbench.errors import UsageError, require_at_least, say, suggest
from recbench.monitor.environment import describe_environment, device_in_use, peak_tflops
from recbench.monitor.hooks import TorchHooks
from recbench.monitor.phases import COLUMNS, Block
from recbench.monitor.profiler import STEPS_AFTER
from recbench.monitor.recording import Recording, surviving
from recbench.records import ENDS_RUN_TAG, WARNING_TAG, RunRecord, Status, dotted_items, report
from recbench.supervisor.cluster import Place
from recbench.supervisor.rank_status import exiting_on_sigterm, report_failure, stopping_signal
from recbench.supervisor.session import RunSession, own_session
from recbench.tracking.disk import DiskFull, write_whole
from recbench.tracking.location import (
    DEFAULT_EXPERIMENT,
    UsersRun,
    chosen_experiment,
    stored_name,
    tracking_uri,
    users_run,
)
from recbench.tracking.spool import Spool

Batch = TypeVar("Batch")

_open: "Recorder | None" = None


class Recorder:
    def __init__(
        self,
        experiment: str = DEFAULT_EXPERIMENT,
        run_name: str | None = None,
        warmup_steps: int = 5,
        tags: dict[str, str] | None = None,
        profile_steps: int = 0,
        profile_start: int | None = None,
        params: Mapping[str, Any] | Namespace | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        """Records each step's time and memory to MLflow, from the start of a `with` to its end. Every rank enters one.

        Args:
            experiment: The MLflow experiment, which is created if need be.
            run_name: The run's name. Leave it out for MLflow to make one up.
            warmup_steps: The first steps, which are recorded but left out of the summaries.
            tags: MLflow tags for the run.
            profile_steps: Trace this many steps on every rank. They are left out of the summaries.
            profile_start: The first of them. Leave it out for the first after warm-up.
            params: The settings that `compare` is to list, nested or not.
            device: The one that trains. Leave it out for the GPU that holds most of the tensors, or else the CPU.
        """
        require_at_least(0, warmup_steps=warmup_steps, profile_steps=profile_steps)
        require_at_least(1, profile_start=profile_start)
        if profile_start and not profile_steps:
            raise UsageError("profile_start is set, but no step is traced. Set profile_steps too.")
        self.experiment, self.run_name, self.tags = experiment, run_name, tags or {}
        self.warmup_steps, self.profile_steps, self.profile_start = warmup_steps, profile_steps, profile_start
        self.params = vars(params) if isinstance(params, Namespace) else params or {}
        self.device = None if device is None else torch.device(device)
        self.session: RunSession = own_session()
        self.spool: Spool | None = None
        self.recording: Recording | None = None
        self._place, self._device = Place(), torch.device("cpu")
        self._hooks: TorchHooks | None = None

    # For a plain loop

    def __enter__(self) -> Self:
        _require_none_open()  # Before the ranks meet.
        place, device = Place.find(), self.device or device_in_use()
        try:
            self.open(place, device)
            self.start()
            self._hook_into_torch()
            place.broadcast(None)  # Or the other ranks' first step would include waiting for the above.
            self._require_recording("with").restart()
        except BaseException as error:
            self.close(error)
            raise
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        if self.recording and not self.recording.steps.steps and not error and not self._place.rank:
            say("no step was recorded. Call recorder.step() at the end of each.")
        # A TorchRec pipeline ends with StopIteration.
        finished = isinstance(error, StopIteration | GeneratorExit) or (
            isinstance(error, SystemExit) and not error.code
        )
        self.close(None if finished else error)

    def step(self, **values: SupportsFloat) -> None:
        """Ends a step, and begins the next. It takes what `report` takes, such as `samples` and `loss`."""
        recording = self.recording or self._require_recording("step")
        if recording.phases.paused:
            raise UsageError("recorder.step() was called while the recorder is paused. Call it after that block.")
        report(**values)
        recording.end_step()
        if recording.steps.steps == 1:
            self._look_again(recording)
        if self._hooks:
            self._hooks.begin_pass()

    def batches(self, batches: Iterable[Batch]) -> "TimedBatches[Batch]":
        """The same batches, with the wait for each timed as `data_ms`. A DataLoader's is timed without this."""
        return TimedBatches(batches, self._fetch)

    def phase(self, name: str) -> AbstractContextManager[None]:
        """Times a block as `forward`, `backward` or `optimizer`."""
        if name not in COLUMNS:
            raise UsageError(f"There is no phase {name!r}. {suggest(str(name), COLUMNS)}")
        return Block(self._require_recording("phase").phases, name)

    def paused(self) -> AbstractContextManager[None]:
        """Leaves a block out of the steps, such as validation or saving a checkpoint."""
        return self._require_recording("paused").paused()

    def log_metrics(self, metrics: Mapping[str, SupportsFloat]) -> None:
        """Logs rank 0's values of what is no part of a step, such as `val/auc`. It waits for a GPU's tensors."""
        recording = self._require_recording("log_metrics")
        if self.spool and not self._place.rank:
            numbers = {name: float(value) for name, value in metrics.items()}
            with surviving("log the metrics"):
                self.spool.add_metrics(numbers, step=max(recording.steps.steps - 1, 0))

    def _require_recording(self, method: str) -> Recording:
        if not self.recording:
            raise _outside_the_with(method)
        return self.recording

    def _fetch(self, get: Callable[[Any], Any], source: object) -> Any:
        if not self._hooks:
            raise _outside_the_with("batches")
        return self._hooks.fetch(get, source)

    def _hook_into_torch(self) -> None:
        assert self.recording is not None
        self._unhook = self.recording.resources.enter_context(ExitStack())
        self._hooks = TorchHooks(self.recording.phases, self._unhook)
        self._unhook.enter_context(exiting_on_sigterm())

    def _look_again(self, recording: Recording) -> None:
        """The first step may have moved the model to a GPU, or made the pipeline or the process group."""
        with surviving("follow what the first step has set up"):
            self._unhook.close()
            if not self.device and (device := device_in_use()) != self._device:
                self._device = device
                recording.move_to(device)
                self._describe_environment()
            self._hook_into_torch()
            if self._place.ranks == 1 and torch.distributed.is_initialized() and torch.distributed.get_world_size() > 1:
                say("each rank makes a run of its own. For one run, enter the Recorder after init_process_group().")
            recording.restart()

    # For an adapter, which calls `open`, `start`, `stop` and `close` on every rank

    def open(self, place: Place, device: torch.device, run: UsersRun | None = None, config: str | None = None) -> None:
        """Begins the run, or joins the user's own. `config` is YAML that would run it again."""
        global _open
        _require_none_open()
        self._place, self._device, session = place, device, self.session
        run = None if session.in_study else run or users_run()
        uri, experiment = run.uri if run else tracking_uri(), chosen_experiment(self.experiment)
        if not (run or session.in_study or place.rank):
            stored_name(uri, experiment)  # One that the store would not take is refused before training.
        self.spool, _open = session.open(place, uri), self
        if self.spool.steps_file(place.rank).exists():
            raise UsageError("Under `recbench run`, a command records one run, and this would be its second.")
        if not place.rank:
            if config:
                write_whole(self.spool.artifacts / "config.yaml", config)
            tags = _as_text(self.tags) | ({ENDS_RUN_TAG: "true"} if run and not run.ends_itself else {})
            record = RunRecord(experiment, self.run_name, time.time(), ranks=place.ranks, tags=tags)
            record.params, record.logger_run_id = _as_text(self.params), run.id if run else None
            session.describe(self.spool, record)
            self._describe_environment()
        session.start(place, uri)

    def start(self, planned_steps: int | None = None) -> Recording:
        """Begins the first step."""
        assert self.spool is not None
        if not self._place.rank and planned_steps:
            with self._record() as record:
                record.planned_steps = planned_steps
        perf = self.session.perf
        warmup_steps, count = perf.get("warmup_steps", self.warmup_steps), perf.get("profile_steps", self.profile_steps)
        # Last by default: a profiler leaves the process larger, and may leave it slower.
        last = (planned_steps or 0) - STEPS_AFTER - count
        first = perf.get("profile_start", self.profile_start) or max(last, warmup_steps + 1)
        traced = range(first, first + count)
        self.recording = Recording(self.spool, self._place.rank, self._device, warmup_steps, traced)
        return self.recording

    def stop(self, failed: bool = False) -> None:
        """Writes the last rows."""
        recording, self.recording, self._hooks = self.recording, None, None
        if not recording:
            return
        with surviving("write the last steps"):
            recording.close(failed)
            if recording.steps.fault and not self._place.rank:
                with self._record() as record:
                    record.tags[WARNING_TAG] = recording.steps.fault
        if recording.missed_its_trace and not (failed or self._place.rank):
            say("the run ended before any step was traced. Set profile_start lower.")

    def close(self, error: BaseException | None = None) -> None:
        """Ends the run, as finished unless there is an `error`, and waits for its upload."""
        if not self.spool:
            return
        if error is None:
            try:
                self.stop()
            except BaseException as late:  # A full disk, or Ctrl-C.
                self.close(late)
                raise
            self._end("FINISHED")
            return
        with suppress(DiskFull), surviving("note the failure"):  # First, as the device may be stuck in a collective.
            report_failure(self.spool, self._place.rank, error)
        with suppress(DiskFull):  # The first error matters more.
            self.stop(failed=True)
        with suppress(DiskFull):
            self._end("KILLED" if stopping_signal(error) else "FAILED")

    def _end(self, status: Status) -> None:
        global _open
        self.spool = _open = None
        with surviving("end the run"):
            self.session.close(status)

    def _describe_environment(self) -> None:
        if self.spool and not self._place.rank:
            environment = describe_environment(self._device)
            self.spool.write_json("environment", environment)
            with self._record() as record:
                record.peak_tflops = peak_tflops(environment["hardware"].get("gpu", ""))
                found = _as_text({key: environment[key] for key in ("versions", "hardware", "git")})
                record.tags |= found | _as_text(self.tags)

    @contextmanager
    def _record(self) -> Iterator[RunRecord]:
        assert self.spool is not None
        yield (record := self.spool.read_record())
        self.spool.write_record(record)


class TimedBatches(Generic[Batch]):
    """It can be iterated for several epochs, as its source can, or be given to a pipeline, which calls `next`."""

    def __init__(self, source: Iterable[Batch], fetch: Callable[[Callable[[Any], Any], Any], Any]) -> None:
        self._source, self._fetch = source, fetch
        self._begun: Iterator[Batch] | None = None

    def __len__(self) -> int:
        return len(self._source)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Batch]:
        if self._begun is not None:
            return self
        epoch = TimedBatches(self._source, self._fetch)
        epoch._begun = self._fetch(iter, self._source)
        return epoch

    def __next__(self) -> Batch:
        if self._begun is None:
            self._begun = self._fetch(iter, self._source)
        return self._fetch(next, self._begun)


def _outside_the_with(method: str) -> UsageError:
    return UsageError(f"recorder.{method}() works only inside `with Recorder(...) as recorder:`.")


def _require_none_open() -> None:
    if _open:
        raise UsageError(
            "Two recorders cannot run at once. End the first Recorder or PerfCallback's run, or remove one."
        )


def _leave_to_parent() -> None:
    """A forked loader worker has the hooks too, and must not touch the GPU's clock."""
    global _open
    if _open and _open.recording:
        _open.recording.phases.paused = True
    _open = None


def _as_text(nested: Mapping[str, Any]) -> dict[str, str]:
    return {key: str(value) for key, value in dotted_items(nested) if not isinstance(value, Mapping | None)}


os.register_at_fork(after_in_child=_leave_to_parent)

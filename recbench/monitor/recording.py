"""One rank's recording: its steps, their phases and its trace, from the start of training to its end."""

from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager

import torch

from recbench.errors import UsageError, say
from recbench.monitor.ceilings import measure_ceilings
from recbench.monitor.phases import Phases
from recbench.monitor.probes import open_probes
from recbench.monitor.profiler import TraceWindow
from recbench.monitor.steps import CudaStepRecorder, StepRecorder
from recbench.records import recording_to
from recbench.tracking.ceilings import CEILINGS_ARTIFACT
from recbench.tracking.disk import DiskFull
from recbench.tracking.spool import Spool, StepWriter

_SECONDS_FOR_A_STUCK_DEVICE = 5


class Recording:
    def __init__(self, spool: Spool, rank: int, device: torch.device, warmup_steps: int, traced: range) -> None:
        self._spool, self._rank, self._warmup_steps, self._traced = spool, rank, warmup_steps, traced
        self._patience: float | None = None
        with ExitStack() as resources:
            self._rows = resources.enter_context(closing(StepWriter(spool.steps_file(rank))))
            if traced:
                self._held_rows = resources.enter_context(closing(StepWriter(spool.held_steps_file(rank))))
            self._of_device = resources.enter_context(ExitStack())
            self._use(device)
            self.resources = resources.pop_all()

    @property
    def missed_its_trace(self) -> bool:
        return bool(self._traced) and self.steps.steps <= self._traced.start

    def restart(self) -> None:
        """The time since the last step was not training."""
        self.steps.restart()
        self._trace_next_step()

    def end_step(self) -> None:
        if self.phases.current:
            self.phases.switch(None)
        self.phases.forward_since = None
        self.steps.end_step()
        if self._window:
            self._trace_next_step()

    @contextmanager
    def paused(self) -> Iterator[None]:
        if self.phases.paused:
            yield
            return
        outer = self.phases.switch(None)
        self.phases.forward_since = None
        self.phases.paused, paused = True, self.steps.pause()
        try:
            with recording_to(None):
                yield
        finally:
            self.phases.paused = False
            self.steps.resume(paused)
            if (
                self._window and "backward_ms" not in self.steps.row
            ):  # Between two steps, so the trace can leave it out.
                self._trace_next_step()
            self.phases.switch(outer)

    def move_to(self, device: torch.device) -> None:
        """Between two steps."""
        self._of_device.close()
        done = self.steps.steps
        self._use(device)
        self.steps.steps = done

    def close(self, failed: bool) -> None:
        self._patience = _SECONDS_FOR_A_STUCK_DEVICE if failed else None
        self.resources.close()
        # Only now, so that no step is slowed, and no peak of memory is raised.
        if self._window and self._window.dtypes is not None and not (failed or self._rank):
            with surviving("measure the device's ceilings"):
                self._spool.write_json(CEILINGS_ARTIFACT, measure_ceilings(self._window.device, self._window.dtypes))

    def _use(self, device: torch.device) -> None:
        resources, window = self._of_device, None
        if self._traced:
            window = TraceWindow(self._traced, device, self._rank, self._spool.artifacts, self._rows, self._held_rows)
        kind = CudaStepRecorder if device.type == "cuda" else StepRecorder
        probes = open_probes(device, self._spool.path.stem, resources)
        self.steps = kind(device, self._rank, self._warmup_steps, (window or self._rows).write, probes)
        self.phases, self._window = Phases(self.steps, window), window
        resources.callback(self._flush)
        if window:
            resources.callback(window.close, self._flush)
        resources.enter_context(recording_to(self.steps))

    def _flush(self) -> None:
        self.steps.flush(self._patience)

    def _trace_next_step(self) -> None:
        if window := self._window:
            self._window = None  # Unless all goes well.
            with surviving("trace the steps"):
                if window.prepare(self.steps.steps, self._flush):
                    self.steps.restart()
                window.begin_step()
                self._window = window


@contextmanager
def surviving(task: str) -> Iterator[None]:
    """Once training has begun, no fault of ours may end it, but for a full disk."""
    try:
        yield
    except DiskFull:
        raise
    except Exception as error:
        say(f"could not {task}: {error if isinstance(error, UsageError) else repr(error)}")

"""Traces a window of one rank's steps with torch.profiler, and stores it among the run's artifacts."""

import gzip
import json
import math
import os
import pickle
import sys
import sysconfig
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import cache, partial
from pathlib import Path
from statistics import median
from types import FrameType
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch.profiler import ProfilerActivity, profile, record_function

from recbench.errors import UsageError
from recbench.frames import frames_of
from recbench.monitor.annotations import Annotations
from recbench.monitor.probes import trim_heap
from recbench.monitor.waits import timing_collective_waits
from recbench.records import FORMAT_VERSION, StepRow, naming_spans
from recbench.tracking.spool import PROFILE_FOLDER, StepWriter, memory_name, trace_name
from recbench.tracking.traces import STEP_PREFIX, WAIT_SPAN, Trace

# The first absorbs the other ranks' export. A pipeline's last two steps also fetch nothing, so they are not typical.
STEPS_AFTER = 2
_ALLOCATIONS_KEPT = 200_000
_LINES_THREAD = 2**22 + 1  # Beyond any real thread's id.
_PERIOD_SECONDS = 0.001
_PLUMBING = (Path(torch.__file__).parent, Path(__file__).parent)
_INSTALLED = {"site-packages", "dist-packages"}


class TraceWindow:
    """The profiler starts a step before `steps`, as its first is slow. Each step that it disturbs is `traced`."""

    def __init__(
        self, steps: range, device: torch.device, rank: int, artifacts: Path, rows: StepWriter, held_rows: StepWriter
    ) -> None:
        self._steps, self._disturbed = steps, range(steps.start - 1, steps.stop + STEPS_AFTER)
        self.device, self._rank, self._artifacts = device, rank, artifacts
        self._rows, self._held_rows = rows, held_rows
        self._allocator = torch.cuda.get_allocator_backend() if device.type == "cuda" else None
        # A GPU's own timeline shows its waits. A CPU's have to be marked.
        self._marks_waits = device.type == "cpu" and dist.is_initialized() and dist.get_world_size() > 1
        self._tracing: ExitStack | None = None
        self._step_span, self._phase_span = ExitStack(), ExitStack()
        self._step = 0
        self._began: dict[str, int] = {}
        self._held: list[StepRow] = []
        self.dtypes: set[str] | None = None
        """Those of the stored trace's matrix products. None until there is one."""

    def write(self, row: StepRow) -> None:
        """The traced steps' rows wait for the trace, which has their `gpu_busy_ms`."""
        row["traced"] = row["step"] in self._disturbed
        if self._tracing and row["traced"]:
            self._held.append(row)
            self._held_rows.write(row)  # In case the process is killed before then.
        else:
            self._rows.write(row)

    def prepare(self, step: int, flush: Callable[[], None]) -> bool:
        """Between two steps. Returns whether that took time, to start or to stop."""
        self._end_spans()
        self._step = step
        if self._disturbed.start <= step < self._steps.stop and not self._tracing:
            self._start()
            return True
        if step == self._steps.stop and self._tracing:
            self.close(flush)
            return True
        return False

    def begin_step(self) -> None:
        if self._tracing and self._step in self._steps:
            self._annotations.before_traced_steps = False
            name = f"{STEP_PREFIX}{self._step}"
            self._step_span.enter_context(record_function(name))
            self._began[name] = time.time_ns()

    def begin_phase(self, name: str | None) -> None:
        """Ends the phase before."""
        if self._tracing:
            self._phase_span.close()
            if name:
                self._phase_span.enter_context(record_function(name))

    def close(self, flush: Callable[[], None]) -> None:
        """Stores the steps that are whole. `flush` has the recorder write every row that it still holds."""
        if not self._tracing:
            return
        try:
            with self._tracing:
                self._end_spans()
                flush()
                snapshot = torch.cuda.memory._snapshot() if self._allocator == "native" else None
            self._began.pop(f"{STEP_PREFIX}{self._step}", None)
            if self._began:
                self._store(snapshot)
                trim_heap()  # The records of shapes pin the holes between them.
        finally:
            self._tracing = None
            del self._annotations  # It refers to every module.
            for row in self._held:
                self._rows.write(row)

    def _start(self) -> None:
        if torch.autograd._profiler_enabled():  # Ours would end it, and take its events.
            raise UsageError("torch runs one profiler at a time, and yours is running.")
        activities = [ProfilerActivity.CPU, *([ProfilerActivity.CUDA] if self._allocator else [])]
        warnings.filterwarnings("ignore", ".*Profiler clears events at the end of each cycle")  # There is only one.
        with ExitStack() as tracing:
            if self._allocator == "native":
                torch.cuda.memory._record_memory_history(
                    context="alloc", stacks="python", max_entries=_ALLOCATIONS_KEPT
                )
                tracing.callback(torch.cuda.memory._record_memory_history, None)
            self._profile = tracing.enter_context(profile(activities=activities, record_shapes=True))
            self._annotations = Annotations(self.device)
            self._annotations.watch(tracing)
            self._sampler = tracing.enter_context(LineSampler())
            tracing.enter_context(naming_spans(record_function))
            if self._marks_waits:
                tracing.enter_context(timing_collective_waits(partial(record_function, WAIT_SPAN)))
            self._tracing = tracing.pop_all()

    def _end_spans(self) -> None:
        self._phase_span.close()
        self._step_span.close()

    def _store(self, snapshot: dict[str, Any] | None) -> None:
        with tempfile.TemporaryDirectory() as folder:
            self._profile.export_chrome_trace(str(raw := Path(folder, "trace.json")))
            content = json.loads(raw.read_text(errors="replace"), strict=False)
        del self._profile
        content["traceEvents"] = self._complete(content["traceEvents"], snapshot)
        memory, dtypes = self._annotations.memory(), self._annotations.complete(content["traceEvents"])
        content["recbench"] = {"format_version": FORMAT_VERSION, "allocator": self._allocator, "memory": memory}

        (self._artifacts / PROFILE_FOLDER).mkdir(exist_ok=True)
        (self._artifacts / trace_name(self._rank)).write_bytes(gzip.compress(json.dumps(content).encode(), 6))
        if snapshot:
            (self._artifacts / memory_name(self._rank)).write_bytes(pickle.dumps(snapshot))
        self.dtypes = dtypes
        busy = Trace.parse(content).busy_ms()
        for row in self._held:
            if busy.get(int(row["step"]), math.inf) <= row["step_ms"]:  # Not if the trace has work that was paused.
                row["gpu_busy_ms"] = busy[int(row["step"])]

    def _complete(self, events: list[dict[str, Any]], snapshot: dict[str, Any] | None) -> list[dict[str, Any]]:
        """Drops the spans of steps that were cut short or begun anew, and adds the events of our own."""
        spans = [each for each in events if each.get("cat") == "user_annotation" and STEP_PREFIX in each["name"]]
        whole = {
            span["name"]: span for span in sorted(spans, key=lambda span: span["ts"]) if span["name"] in self._began
        }
        dropped = set(map(id, spans)) - set(map(id, whole.values()))
        # Both clocks saw each step begin, which is all that relates them.
        origin = min(self._began.values())
        shift = median(span["ts"] - (self._began[name] - origin) / 1000 for name, span in whole.items())
        track = {"pid": os.getpid(), "tid": _LINES_THREAD}

        def event(kind: str, name: str, start_ns: int, end_ns: int) -> dict[str, Any]:
            times = {"ts": (start_ns - origin) / 1000 + shift, "dur": (end_ns - start_ns) / 1000}
            return {"ph": "X", "cat": kind, "name": name, **times, **track}

        history = [entry for device in snapshot["device_traces"] for entry in device] if snapshot else []
        return [
            *(each for each in events if id(each) not in dropped),
            {"ph": "M", "name": "thread_name", "args": {"name": "Source line (sampled)"}, **track},
            *(event("python_line", *sample) for sample in self._sampler.samples if sample.line),
            *(
                event("allocator", entry["action"], entry["time_us"] * 1000, entry["time_us"] * 1000)
                for entry in history
                if entry["action"] in ("segment_alloc", "segment_free")
            ),
        ]


class LineSample(NamedTuple):
    """A run of samples on one line, in Unix nanoseconds."""

    line: str
    start: int
    end: int


class LineSampler:
    """Samples the source line of the thread that enters it.

    torch.profiler's own stacks give only a function's first line, and slow the host severalfold, which changes what
    waits for what.
    """

    def __enter__(self) -> Self:
        self.samples: list[LineSample] = []
        self._done = threading.Event()
        self._thread = threading.Thread(target=self._sample, args=[threading.get_ident()], daemon=True)
        # A call that blocks while it holds the GIL must hand it over as it returns, while still on its line.
        self._switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(_PERIOD_SECONDS / 5)
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()
        sys.setswitchinterval(self._switch_interval)

    def _sample(self, followed: int) -> None:
        while True:
            due = time.time_ns() + round(_PERIOD_SECONDS * 1e9)
            if self._done.wait(_PERIOD_SECONDS):
                return
            line = _describe(frames_of(followed))
            if self.samples and self.samples[-1].line == line:
                due = self.samples.pop().start
            self.samples.append(LineSample(line, due, time.time_ns()))


def _describe(frames: Iterable[FrameType]) -> str:
    """The innermost line outside torch and, if that is a library's, the line of the user's that led there."""
    lines: list[str] = []
    for frame in frames:
        file, installed = _locate(frame.f_code.co_filename)
        if file and not (installed and lines):
            lines.append(f"{file}:{frame.f_lineno} in {frame.f_code.co_name}")
            if not installed:
                break
    return ", from ".join(lines)


@cache
def _locate(filename: str) -> tuple[str | None, bool]:
    """The file's path from its import root, unless it is plumbing, and whether it belongs to an installed library."""
    path = Path(filename)
    installed = not _INSTALLED.isdisjoint(path.parts)
    standard = filename.startswith("<") or (path.is_relative_to(sysconfig.get_path("stdlib")) and not installed)
    if standard or any(map(path.is_relative_to, _PLUMBING)):
        return None, installed
    roots = [root for root in (Path(entry).absolute() for entry in sys.path) if path.is_relative_to(root)]
    return min((str(path.relative_to(root)) for root in roots), key=len, default=filename), installed

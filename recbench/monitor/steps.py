"""Builds one rank's step rows, and writes each once the device has caught up with it.

This runs in every step, with cold caches, where each call of a Python function costs about a microsecond.
"""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any, SupportsFloat

import torch
from torch import Tensor

from recbench.errors import say
from recbench.monitor.probes import Probe
from recbench.records import EVENT_COLUMNS, StepRow
from recbench.tracking.disk import DiskFull

Write = Callable[[StepRow], None]

# A GPU's rows are finished a few at a time, as all but the first then find the caches warm.
_STEPS_WRITTEN_TOGETHER, _SECONDS_BETWEEN_WRITES = 8, 0.1
_PAUSED = "(paused)"  # No column can have this name.


class StepRecorder:
    """On the host's clock. A fault of its own ends the recording, and not the user's training."""

    def __init__(self, device: torch.device, rank: int, warmup_steps: int, write: Write, probes: list[Probe]) -> None:
        self.steps = 0
        self.fault: str | None = None
        self.row: StepRow = {}
        self._rank, self._warmup_steps, self._write = rank, warmup_steps, write
        self._probes = [probe.read for probe in probes]
        self._before_pauses: list[StepRow] = []
        self.restart()

    def restart(self) -> None:
        """Forget all since the last step's end, and begin the next step now."""
        self._read_probes()
        self.row, self._before_pauses = {}, []

    def pause(self) -> Any:
        """Returns the mark for `resume`. What lies between the two is left out of the step."""
        self._before_pauses.append(self._read_probes())
        return self.mark()

    def resume(self, paused: Any) -> None:
        self._read_probes()

    def add(self, values: Mapping[str, SupportsFloat]) -> None:
        row = self.row
        for column, value in values.items():
            if type(value) not in (int, float):
                value = self._number(column, value) if isinstance(value, Tensor) else float(value)
            row[column] = row.get(column, 0.0) + value  # type: ignore[operator]

    def add_each(self, columns: Sequence[str], values: Tensor) -> None:
        if values.shape != (len(columns),):
            raise ValueError(f"Cannot report {len(columns)} names with values of shape {tuple(values.shape)}.")
        if not self._read_later(columns, values):
            _add(self.row, columns, values.tolist())

    def mark(self) -> Any:
        return time.perf_counter()

    def end_phase(self, column: str, start: Any) -> Any:
        """Returns the end's mark, which can start another phase."""
        end, row = time.perf_counter(), self.row
        row[column] = row.get(column, 0.0) + (end - start) * 1000
        return end

    def end_step(self) -> None:
        row, self.row, step = self.row, {}, self.steps
        self.steps += 1
        if self.fault:
            return
        try:
            for read in self._probes:
                read(row)
            while self._before_pauses:
                for name, value in self._before_pauses.pop().items():
                    if name.endswith("_gib") and name in row:
                        row[name] = max(row[name], value)
                    elif name.endswith("_ms") or name in EVENT_COLUMNS:
                        row[name] += value
            row["rank"], row["step"], row["warmup"] = self._rank, step, step < self._warmup_steps
            row["end_time"], row["step_ms"] = time.time(), row["wall_ms"]
            self._write(row)
        except Exception as error:
            self._give_up(error, step)

    def flush(self, seconds: float | None = None) -> None:
        """Waits for the device, and writes every ended step. After a failure it may be stuck, and gets `seconds`."""

    def _number(self, column: str, value: Tensor) -> float:
        if value.numel() != 1:
            raise ValueError(f"Cannot report {column!r}: it has shape {tuple(value.shape)}, not one value.")
        return 0.0 if value.is_cuda and self._read_later((column,), value) else value.item()

    def _read_later(self, columns: Sequence[str], values: Tensor) -> bool:
        """Returns whether the values will be added once the device has them."""
        return False

    def _read_probes(self) -> StepRow:
        row: StepRow = {}
        try:
            for read in self._probes:
                read(row)
        except Exception as error:
            self._give_up(error, self.steps)
        return row

    def _give_up(self, error: Exception, step: int) -> None:
        if isinstance(error, DiskFull):
            raise error
        if not self.fault:
            self.fault = f"Recording stopped at step {step}, after {error!r}."
            say(f"{self.fault} Training goes on.")


class _HostBuffer:
    """Pinned, so that a copy into it does not wait. Buffers are reused, as pinning one costs more than the copy."""

    __slots__ = ("columns", "copied", "flat", "spare", "tensor")

    def __init__(self, like: Tensor, spare: "list[_HostBuffer]") -> None:
        with torch.inference_mode(False):  # Or one made during validation could not be reused in training.
            self.tensor = torch.empty(like.shape, dtype=like.dtype, device="cpu", pin_memory=True)
        self.flat, self.spare = self.tensor.view(-1), spare
        self.columns: Sequence[str] = ()
        self.copied: torch.Event | None = None
        """None for a copy on the compute stream, which is done when its step is."""


class _Pending:
    """What a step's row still lacks of the device."""

    __slots__ = ("copies", "end", "events", "row", "spans", "start")

    def __init__(self, start: Any) -> None:
        self.start = self.end = start
        self.events = [start]
        self.spans: list[tuple[str, Any, Any]] = []
        self.copies: list[_HostBuffer] = []
        self.row: StepRow


class CudaStepRecorder(StepRecorder):
    """On the compute stream's clock. A row waits until the device has passed its end, so the host never has to."""

    def __init__(self, device: torch.device, rank: int, warmup_steps: int, write: Write, probes: list[Probe]) -> None:
        self._device, self._write_whole = device, write
        self._stream = torch.accelerator.current_stream(device)
        self._raw_stream = self._stream.device_index, torch.cuda.current_stream(device).cuda_stream
        self._spare_events: list[torch.Event] = []  # Making one costs more than recording it.
        self._spare_buffers: defaultdict[tuple[torch.dtype, torch.Size], list[_HostBuffer]] = defaultdict(list)
        self._last_written = 0.0
        self._pending = _Pending(None)
        self._unwritten: deque[_Pending] = deque()
        super().__init__(device, rank, warmup_steps, self._queue, probes)

    def restart(self) -> None:
        super().restart()
        self._pending = _Pending(self.mark())

    def resume(self, paused: Any) -> None:
        super().resume(paused)
        self._pending.spans.append((_PAUSED, paused, self.mark()))

    def mark(self) -> Any:
        if not self.fault:
            try:
                event = self._spare_events.pop() if self._spare_events else torch.Event("cuda", enable_timing=True)
                event.record(self._stream)
                self._pending.events.append(event)
                return event
            except Exception as error:
                self._give_up(error, self.steps)
        return None

    def end_phase(self, column: str, start: Any) -> Any:
        if (end := self.mark()) is not None:
            self._pending.spans.append((column, start, end))
            self.row.setdefault(column, 0.0)
        return end

    def flush(self, seconds: float | None = None) -> None:
        if seconds is None:
            torch.cuda.synchronize(self._device)
        deadline = time.monotonic() + (seconds or 0)
        while not self.fault and not self._write_finished_steps() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _read_later(self, columns: Sequence[str], values: Tensor) -> bool:
        """The copy is queued now, so the caller is free to change the tensor."""
        if (index := values.get_device()) >= 0 and not self.fault:
            try:
                spare = self._spare_buffers[values.dtype, values.shape]
                buffer = spare.pop() if spare else _HostBuffer(values, spare)
                buffer.tensor.copy_(values.data, True)
                in_order = (index, torch._C._cuda_getCurrentRawStream(index)) == self._raw_stream
                buffer.copied = None if in_order else torch.accelerator.current_stream(index).record_event()
                buffer.columns = columns
                self._pending.copies.append(buffer)
            except Exception as error:
                self._give_up(error, self.steps)
        return index >= 0

    def _queue(self, row: StepRow) -> None:
        if (end := self.mark()) is None:
            return
        step, self._pending = self._pending, _Pending(end)
        step.row, step.end = row, step.events.pop()  # It is the next step's start, and is reused only after that.
        self._unwritten.append(step)
        if not self.steps % _STEPS_WRITTEN_TOGETHER or row["end_time"] - self._last_written > _SECONDS_BETWEEN_WRITES:
            self._last_written = row["end_time"]
            self._write_finished_steps()

    def _write_finished_steps(self) -> bool:
        """Returns whether those were all."""
        unwritten = self._unwritten
        while unwritten and (step := unwritten[0]).end.query():
            for buffer in step.copies:
                if buffer.copied and not buffer.copied.query():
                    return False
            row = unwritten.popleft().row
            for column, start, end in step.spans:
                row[column] = row.get(column, 0.0) + start.elapsed_time(end)
            for buffer in step.copies:
                _add(row, buffer.columns, buffer.flat.tolist())
                buffer.spare.append(buffer)
            row["step_ms"] = row["gpu_ms"] = step.start.elapsed_time(step.end) - row.pop(_PAUSED, 0.0)
            self._spare_events += step.events
            self._write_whole(row)
        return not unwritten


def _add(row: StepRow, columns: Sequence[str], values: list[float]) -> None:
    for column, value in zip(columns, values, strict=True):
        row[column] = row.get(column, 0.0) + value

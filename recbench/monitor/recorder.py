"""Builds one rank's step rows, and writes each once the device has caught up with it."""

import time
from collections import defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple, SupportsFloat

import torch
from torch import Tensor

from recbench.monitor.clocks import Clock, CudaClock, HostClock
from recbench.monitor.probes import open_probes
from recbench.records import StepRow


class Copy(NamedTuple):
    on_host: Tensor
    done: torch.Event | None
    """None for a copy on the compute stream, which is done when its step is."""


class Readback:
    """Buffers are reused, as pinning one costs more than the copy."""

    def __init__(self, device: torch.device) -> None:
        self._compute_stream = torch.accelerator.current_stream(device)
        self._spare: defaultdict[tuple[torch.dtype, int], list[Tensor]] = defaultdict(list)

    def start(self, value: Tensor) -> Copy:
        """The copy is queued now, so the caller is free to change the tensor."""
        kind = value.dtype, value.numel()
        on_host = spare.pop() if (spare := self._spare[kind]) else _pinned(*kind)
        on_host.copy_(value.flatten() if value.ndim > 1 else value, non_blocking=True)
        stream = torch.accelerator.current_stream(value.get_device())
        return Copy(on_host, None if stream == self._compute_stream else stream.record_event())

    def finish(self, copy: Copy) -> list[float]:
        self._spare[copy.on_host.dtype, len(copy.on_host)].append(copy.on_host)
        return copy.on_host.tolist()


def _pinned(dtype: torch.dtype, count: int) -> Tensor:
    with torch.inference_mode(False):  # Or one made during validation could not be reused in training.
        return torch.empty(count, dtype=dtype, device="cpu", pin_memory=True)


class _Step:
    __slots__ = ("copies", "end", "marks", "phases", "row", "start")

    def __init__(self, start: Any) -> None:
        self.start = self.end = start
        self.row: StepRow = {}
        self.marks = [start]
        self.phases: list[tuple[str, Any, Any]] = []
        self.copies: list[tuple[Sequence[str], Copy]] = []


class StepRecorder:
    def __init__(
        self,
        device: torch.device,
        rank: int,
        warmup_steps: int,
        write: Callable[[StepRow], None],
        resources: ExitStack,
    ) -> None:
        self.steps = 0
        self._rank, self._warmup_steps, self._write = rank, warmup_steps, write
        self._device, self._on_cuda = device, device.type == "cuda"
        self._clock: Clock = CudaClock(device) if self._on_cuda else HostClock()
        self._probes = open_probes(device, resources)
        self._unwritten: deque[_Step] = deque()
        self._readback = Readback(device) if self._on_cuda else None
        self.restart()

    def restart(self) -> None:
        """Forget all since the last step's end, and begin the next step now."""
        for probe in self._probes:
            probe.read({})
        self._step = _Step(self._clock.mark())

    def add(self, values: Mapping[str, SupportsFloat]) -> None:
        row = self._step.row
        for column, value in values.items():
            if isinstance(value, Tensor):
                if value.numel() != 1:
                    raise ValueError(f"Cannot report {column!r}: it has shape {tuple(value.shape)}, not one value.")
                if value.requires_grad:
                    value = value.detach()
                if self._readback and value.is_cuda:
                    self._step.copies.append(((column,), self._readback.start(value)))
                    value = 0.0
            row[column] = row.get(column, 0.0) + float(value)

    def add_each(self, columns: Sequence[str], values: Tensor) -> None:
        if values.shape != (len(columns),):
            raise ValueError(f"Cannot report {len(columns)} names with values of shape {tuple(values.shape)}.")
        if self._readback and values.is_cuda:
            self._step.copies.append((columns, self._readback.start(values.detach())))
        else:
            _add(self._step.row, columns, values.tolist())

    def has(self, column: str) -> bool:
        return column in self._step.row

    def mark(self) -> Any:
        mark = self._clock.mark()
        self._step.marks.append(mark)
        return mark

    def end_phase(self, column: str, start: Any) -> Any:
        """Returns the end's mark, which can start another phase."""
        end = self.mark()
        self._step.phases.append((column, start, end))
        self._step.row.setdefault(column, 0.0)
        return end

    def end_step(self) -> None:
        step = self._step
        step.end = self._clock.mark()
        row = step.row
        for probe in self._probes:
            probe.read(row)
        row.update(rank=self._rank, step=self.steps, warmup=self.steps < self._warmup_steps, end_time=time.time())
        self.steps += 1
        self._step = _Step(step.end)
        self._unwritten.append(step)
        self._write_finished_steps()

    def flush(self) -> None:
        """Wait for the device, and write every ended step. For when training is over."""
        if self._on_cuda:
            torch.cuda.synchronize(self._device)
        self._write_finished_steps()

    def _write_finished_steps(self) -> None:
        unwritten, clock = self._unwritten, self._clock
        while unwritten and clock.reached(unwritten[0].end):
            for _, copy in unwritten[0].copies:
                if copy.done and not copy.done.query():
                    return
            step = unwritten.popleft()
            row = step.row
            for column, start, end in step.phases:
                row[column] += clock.ms_between(start, end)
            if self._readback:
                for columns, copy in step.copies:
                    _add(row, columns, self._readback.finish(copy))
            if self._on_cuda:
                row["step_ms"] = row["gpu_ms"] = clock.ms_between(step.start, step.end)
            else:
                row["step_ms"] = row["wall_ms"]
            clock.recycle(step.marks)
            self._write(row)


def _add(row: StepRow, columns: Sequence[str], values: list[float]) -> None:
    for column, value in zip(columns, values, strict=True):
        row[column] = row.get(column, 0.0) + value

"""Counters that are read once a step. None of them waits for the device."""

import ctypes
import gc
import math
import os
import resource
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from importlib.util import find_spec
from typing import Any, Protocol

import torch

from recbench.errors import say
from recbench.monitor.wrapping import wrapping
from recbench.records import StepRow

_GIB = 2**30
_SECONDS_BETWEEN_RSS_READINGS = 0.01
_SECONDS_BETWEEN_ASKING_THE_DRIVER = 1
_SECONDS_BETWEEN_ASKING_THE_SCHEDULER = 0.001


class Probe(Protocol):
    def read(self, row: StepRow) -> None:
        """Add what happened since the last read to `row`, and start anew."""


class HostTime:
    _wall = _cpu = 0.0

    def read(self, row: StepRow) -> None:
        wall, cpu = time.perf_counter(), time.process_time()
        row["wall_ms"], row["cpu_ms"] = (wall - self._wall) * 1000, (cpu - self._cpu) * 1000
        self._wall, self._cpu = wall, cpu


class CpuWait:
    """The time for which the thread that makes it was ready to run, and had no core."""

    _waited_ns, _due = 0, 0.0

    def __init__(self, resources: ExitStack) -> None:
        self._schedstat = os.open("/proc/thread-self/schedstat", os.O_RDONLY)
        resources.callback(os.close, self._schedstat)

    def read(self, row: StepRow) -> None:
        # A step that has lost its core is not this short. What little it waited counts for the next.
        if (now := time.monotonic()) < self._due:
            row.setdefault("cpu_wait_ms", 0.0)
            return
        waited_ns = int(os.pread(self._schedstat, 64, 0).split()[1])
        row.setdefault("cpu_wait_ms", (waited_ns - self._waited_ns) / 1e6)
        self._waited_ns, self._due = waited_ns, now + _SECONDS_BETWEEN_ASKING_THE_SCHEDULER


class PeakRss:
    """Linux keeps the peak, and lets a process reset its own."""

    _gib = _due = 0.0

    def __init__(self, resources: ExitStack) -> None:
        self._status = os.open("/proc/self/status", os.O_RDONLY)
        resources.callback(os.close, self._status)
        self._reset = os.open("/proc/self/clear_refs", os.O_WRONLY)
        resources.callback(os.close, self._reset)
        os.write(self._reset, b"5")
        # getrusage is far cheaper than the status file, but never goes below what the process held before `exec`.
        inherited = resource.getrusage(resource.RUSAGE_THREAD).ru_maxrss
        self._inherited_kib = inherited if inherited > self._read_status() else 0

    def read(self, row: StepRow) -> None:
        # Very short steps share a reading while it stays the same. One that touches much memory is never that short.
        if (now := time.monotonic()) >= self._due:
            kib = resource.getrusage(resource.RUSAGE_THREAD).ru_maxrss
            gib = (kib if kib > self._inherited_kib else self._read_status()) * 1024 / _GIB
            os.write(self._reset, b"5")
            self._gib, self._due = gib, now + _SECONDS_BETWEEN_RSS_READINGS * (gib == self._gib)
        row["rss_gib"] = self._gib

    def _read_status(self) -> int:
        status = os.pread(self._status, 4096, 0)
        at = status.index(b"VmHWM:") + 6
        return int(status[at : status.index(b"kB", at)])


def trim_heap() -> None:
    """Gives back what malloc keeps after our own work, which would count in every later step's `rss_gib`."""
    with suppress(AttributeError):  # Only glibc has it.
        ctypes.CDLL(None).malloc_trim(0)


class GarbageCollection:
    _started = _seconds = 0.0

    def __init__(self, resources: ExitStack) -> None:
        gc.callbacks.append(self._on_collection)
        resources.callback(gc.callbacks.remove, self._on_collection)

    def read(self, row: StepRow) -> None:
        row["gc_ms"], self._seconds = self._seconds * 1000, 0.0

    def _on_collection(self, phase: str, info: dict[str, int]) -> None:
        if phase == "start":
            self._started = time.perf_counter()
        else:
            self._seconds += time.perf_counter() - self._started


class Compilations:
    """Graphs from torch.compile, captures of CUDA graphs, and kernels that Triton compiled or loaded from its disk."""

    _watched = _counted = 0
    _started = _watched_ms = _counted_ms = 0.0

    def __init__(self, resources: ExitStack, device: torch.device) -> None:
        if device.type == "cuda":
            resources.enter_context(wrapping(torch.cuda.CUDAGraph, "capture_begin", self._begin))
            resources.enter_context(wrapping(torch.cuda.CUDAGraph, "capture_end", self._end))
        if device.type == "cuda" and find_spec("triton"):
            resources.enter_context(self._counting_triton())

    def read(self, row: StepRow) -> None:
        dynamo = sys.modules.get("torch._dynamo.utils")  # Slow to import, and unused if nobody has.
        total, total_ms = self._watched, self._watched_ms
        if dynamo:
            total += dynamo.counters["stats"]["unique_graphs"]
            spent = dynamo.cumulative_time_spent_ns
            total_ms += (spent.get("entire_frame_compile", 0) + spent.get("entire_backward_compile", 0)) / 1e6
        row["compiles"] = total - self._counted if total > self._counted else 0  # torch's can be reset.
        row["compile_ms"] = total_ms - self._counted_ms if total_ms > self._counted_ms else 0.0
        self._counted, self._counted_ms = total, total_ms

    def _begin(self, real: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        self._started = time.perf_counter()
        return real(*args, **kwargs) if real else None

    def _end(self, real: Callable[..., Any] | None, /, *args: Any, **kwargs: Any) -> Any:
        result = real(*args, **kwargs) if real else None
        self._watched += 1
        self._watched_ms += (time.perf_counter() - self._started) * 1000
        return result

    @contextmanager
    def _counting_triton(self) -> Iterator[None]:
        from triton import knobs

        hooks = knobs.runtime
        before, after = hooks.jit_cache_hook, hooks.jit_post_compile_hook

        hooks.jit_cache_hook, hooks.jit_post_compile_hook = partial(self._begin, before), partial(self._end, after)
        try:
            yield
        finally:
            hooks.jit_cache_hook, hooks.jit_post_compile_hook = before, after


class CudaMemory:
    _retries = _mallocs = _reserved = 0
    _used_gib, _asked = 0.0, -math.inf
    _has_replayed = False
    """A CUDA graph's tensors take memory that the allocator counts as free."""

    def __init__(self, device: torch.device, resources: ExitStack) -> None:
        resources.enter_context(wrapping(torch.cuda.CUDAGraph, "replay", self._replay))
        self._index = torch.cuda.current_device() if device.index is None else device.index
        self._counts_mallocs = torch.cuda.get_allocator_backend() == "native"
        self._runtime = torch.cuda.cudart()

    def read(self, row: StepRow) -> None:
        # What torch.cuda's own functions call, once they have spent longer on checking their argument.
        stats = torch._C._cuda_memoryStats(self._index)
        torch._C._cuda_resetPeakMemoryStats(self._index)
        reserved, now = stats["reserved_bytes"]["all"], time.monotonic()
        # Asking the driver can take longer than all the rest of a step's recording.
        if reserved["current"] != self._reserved or now - self._asked > _SECONDS_BETWEEN_ASKING_THE_DRIVER:
            free, total = self._runtime.cudaMemGetInfo(self._index)
            self._used_gib, self._reserved, self._asked = (total - free) / _GIB, reserved["current"], now
        if not self._has_replayed:
            row["gpu_alloc_gib"] = stats["allocated_bytes"]["all"]["peak"] / _GIB
        row["gpu_reserved_gib"] = reserved["peak"] / _GIB
        row["gpu_used_gib"] = self._used_gib
        if self._counts_mallocs:
            retries, mallocs = stats["num_alloc_retries"], stats["num_device_alloc"]
            row["malloc_retries"], row["device_mallocs"] = retries - self._retries, mallocs - self._mallocs
            self._retries, self._mallocs = retries, mallocs

    def _replay(self, replay: Callable[..., None], graph: torch.cuda.CUDAGraph) -> None:
        self._has_replayed = True
        replay(graph)


def open_probes(device: torch.device, run: str, resources: ExitStack) -> list[Probe]:
    probes: list[Probe] = [HostTime(), GarbageCollection(resources), Compilations(resources, device)]
    try:
        probes.append(PeakRss(resources))
    except (OSError, ValueError):
        say("this system cannot reset the peak of resident memory; rss_gib is left out.")
    with suppress(OSError):  # Some sandboxes have no such file.
        probes.append(CpuWait(resources))
    if device.type == "cuda":
        from recbench.monitor.gpu_state import GpuState, nvml

        probes.append(CudaMemory(device, resources))
        try:
            probes.append(GpuState(device, run, resources))
        except nvml.NVMLError as error:
            say(f"NVML cannot read this GPU ({error}); its power, clock and throttling are left out.")
    return probes

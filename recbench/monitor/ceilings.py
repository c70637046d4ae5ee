"""Measures what a device sustains in matrix products, in its memory and over the bus. Each rate is measured once."""

import hashlib
import json
import time
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from recbench.counts import FP8
from recbench.errors import say
from recbench.monitor.environment import cpu_name
from recbench.monitor.probes import trim_heap
from recbench.tracking.ceilings import BUS, MEMORY, ON_RANDOM
from recbench.tracking.disk import write_whole
from recbench.user_cache import cache_dir

_SECONDS = {"cuda": 0.6, "cpu": 0.04}
"""For each trial. A GPU's clock has settled halfway."""
_BYTES = {"cuda": 2**28, "cpu": 2**25}
_MOST_SPREAD = 1.3
_Trial = tuple[float, Callable[[], object]]
"""A call, after its bytes or FLOPs."""


class _Disturbed(Exception):
    pass


def measure_ceilings(device: torch.device, dtypes: Collection[str]) -> dict[str, Any]:
    """The run's artifact. A rate that cannot be measured now is left out."""
    path, known = _cache_file(device), {}
    with suppress(OSError, ValueError):
        known = json.loads(path.read_bytes())
    wanted = [*sorted(dtypes), MEMORY]
    if device.type == "cuda":
        wanted += [BUS, *(dtype + ON_RANDOM for dtype in sorted(dtypes))]
    if missing := [name for name in wanted if name not in known]:
        try:
            with torch.no_grad(), torch.autocast(device.type, enabled=False):
                for name in missing:
                    known[name] = _rate(name, device)
        except (_Disturbed, torch.OutOfMemoryError) as error:
            cause = "other work is using it" if isinstance(error, _Disturbed) else "it has too little free memory"
            say(f"the GPU's ceilings could not all be measured, as {cause}. The data sheet's stand in.")
        if device.type == "cuda":  # Or the trials' memory would count towards the next run of this process.
            torch.cuda.empty_cache()
            torch._C._host_emptyCache()
        else:
            trim_heap()
        with suppress(OSError):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_whole(path, json.dumps(known))
    return {"rates": {name: known[name] for name in wanted if name in known}, "cache_bytes": _cache_bytes(device)}


def _cache_file(device: torch.device) -> Path:
    if device.type == "cuda":
        which = torch.cuda.get_device_properties(device).uuid, torch.backends.cuda.matmul.fp32_precision
    else:
        which = f"{cpu_name()} × {torch.get_num_threads()}", torch.backends.mkldnn.matmul.fp32_precision  # type: ignore[attr-defined]
    key = hashlib.sha256(f"{which[0]} {which[1]} {torch.__version__}".encode()).hexdigest()[:16]
    return cache_dir() / "ceilings" / f"{key}.json"


def _cache_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).L2_cache_size
    sizes = Path("/sys/devices/system/cpu/cpu0/cache").glob("index*/size")
    return 1024 * max((int(size.read_text().strip().removesuffix("K")) for size in sizes), default=0)


def _rate(name: str, device: torch.device) -> float:
    """The fastest trial's. A CPU and the bus are seldom ours alone, so there it is of the best call."""
    rates = []
    for amount, call in _trials(name, device):
        times = _seconds(call, device)
        if device.type == "cpu" or name == BUS:
            rates.append(amount / min(times))
        elif fmean(times) <= _MOST_SPREAD * min(times):
            rates.append(amount / fmean(times))
        else:
            raise _Disturbed
    return max(rates)


def _trials(name: str, device: torch.device) -> Iterator[_Trial]:
    size = _BYTES[device.type]
    generator = torch.Generator(device)  # The user's own random numbers stay as they would be.
    if name == MEMORY:
        first, second = (torch.rand(size // 4, dtype=torch.float32, device=device, generator=generator) for _ in "ab")
        yield 3 * size, lambda: first.add_(second)
        yield size, lambda: first.fill_(1)
    elif name == BUS:
        host = torch.ones(size // 2, dtype=torch.uint8, device="cpu", pin_memory=True)
        there = torch.empty_like(host, device=device)
        yield host.nbytes, lambda: there.copy_(host, non_blocking=True)
        yield host.nbytes, lambda: host.copy_(there, non_blocking=True)
    else:
        dtype, is_random = getattr(torch, name.removesuffix(ON_RANDOM)), name.endswith(ON_RANDOM)
        for m, k, n in _shapes(device)[: 1 if is_random else None]:
            draw = partial(torch.randn, generator=generator) if is_random else torch.zeros
            left, right = (draw(rows, k, device=device).to(dtype) for rows in (m, n))
            yield 2 * m * k * n, _product(left, right.t())


def _product(left: torch.Tensor, right: torch.Tensor) -> Callable[[], object]:
    if left.dtype != getattr(torch, FP8):
        return partial(torch.mm, left, right, out=left.new_empty(len(left), right.shape[1]))
    one = left.new_ones((), dtype=torch.float32)
    return partial(torch._scaled_mm, left, right, one, one, out_dtype=torch.bfloat16, use_fast_accum=True)


def _shapes(device: torch.device) -> list[tuple[int, int, int]]:
    if device.type == "cpu":
        return [(512, 512, 512)]
    # With a row of tiles for each multiprocessor, none is idle in the last wave.
    return [(128 * torch.cuda.get_device_properties(device).multi_processor_count, 4096, 4096), (4096, 4096, 4096)]


def _seconds(call: Callable[[], object], device: torch.device) -> list[float]:
    """Of each call, under unbroken load."""
    call()
    until = time.monotonic() + _SECONDS[device.type]
    if device.type == "cpu":
        marks = [time.monotonic()]
        while len(marks) < 3 or marks[-1] < until:
            call()
            marks.append(time.monotonic())
        return [end - start for start, end in pairwise(marks)]

    events: list[torch.Event] = []
    while len(events) < 9 or time.monotonic() < until:
        call()
        events.append(torch.Event(device, enable_timing=True))
        events[-1].record(torch.cuda.current_stream(device))
        if len(events) > 32:  # Far enough ahead that the GPU never waits, and no further.
            events[-32].synchronize()
    events[-1].synchronize()
    return [start.elapsed_time(end) / 1000 for start, end in pairwise(events[len(events) // 2 :])]

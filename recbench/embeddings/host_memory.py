"""Host memory that a GPU's kernels can address."""

import mmap
import weakref
from contextlib import suppress
from pathlib import Path

import numpy as np
import psutil
import torch

from recbench.errors import UsageError
from recbench.kernels.tables.rows import Layout, Rows

_PORTABLE_AND_MAPPED = 3


def host_rows(layout: Layout, count: int, device: torch.device) -> Rows:
    """Page-locked to their exact size: torch's pinned allocator would round gigabytes up to a power of two."""
    if device.type != "cuda":
        return Rows.empty(layout, count, device)
    memory = mmap.mmap(-1, count * layout.row_bytes, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    for advice in (mmap.MADV_HUGEPAGE, mmap.MADV_DONTFORK):  # Fewer translations for the GPU; no copy for loaders.
        with suppress(OSError):
            memory.madvise(advice)
    array = np.frombuffer(memory, np.float32)
    records = torch.from_numpy(array).view(count, layout.words).zero_()  # Faults the pages in on all cores.
    with torch.cuda.device(device):
        if error := int(torch.cuda.cudart().cudaHostRegister(records.data_ptr(), len(memory), _PORTABLE_AND_MAPPED)):
            raise UsageError(
                f"CUDA could not lock {len(memory) / 2**30:,.1f} GiB of host memory (error {error}). "
                "Lower the rows or dim in model.tables, or raise the limit of `ulimit -l`."
            )
    weakref.finalize(array, _release, memory, records.data_ptr(), device).atexit = False
    return Rows(layout, records)


def usable_host_bytes() -> int:
    """The machine's memory, or its container's limit."""
    limits = [psutil.virtual_memory().total]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limits)


def _release(memory: mmap.mmap, address: int, device: torch.device) -> None:
    """Holds `memory` until no kernel can be using it."""
    torch.cuda.synchronize(device)
    torch.cuda.cudart().cudaHostUnregister(address)

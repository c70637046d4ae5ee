"""The cores and the memory that this process may use. A container or a SLURM job gets less than the machine has."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

_OWN = Path("/proc/self")
_BINDING_THREADS = ("OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY")


def usable_host_bytes(process: Path = _OWN) -> int:
    limits = [psutil.virtual_memory().total]
    for group in _cgroups(process, "memory"):
        for name in ("memory.max", "memory.limit_in_bytes"):
            with suppress(OSError, ValueError):
                limits.append(int((group / name).read_text()))
    return min(limits)


def usable_cores(process: Path = _OWN) -> float | None:
    """A quota may give a fraction. None where OpenMP has bound this thread, which hides what the process was given."""
    if any(os.environ.get(name, "").lower() not in ("", "false", "none", "disabled") for name in _BINDING_THREADS):
        return None
    limits: list[float] = [len(os.sched_getaffinity(0))]
    for group in _cgroups(process, "cpu"):
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = (int(word) for name in names for word in (group / name).read_text().split())
                if quota > 0:
                    limits.append(round(quota / period, 2) if quota % period else quota // period)
    return min(limits)


def _cgroups(process: Path, controller: str) -> Iterator[Path]:
    """The folders of the process's group and of all above it, as any may set the limit. Of cgroups v1 and v2."""
    try:
        groups, mounts = (os.fsdecode((process / name).read_bytes()).splitlines() for name in ("cgroup", "mountinfo"))
    except OSError:
        return
    paths = {name: path for _, names, path in (line.split(":", 2) for line in groups) for name in names.split(",")}
    for mount in mounts:
        _, _, _, root, folder, *_, kind, _, options = mount.split(" ")
        if kind == "cgroup2" or (kind == "cgroup" and controller in options.split(",")):
            # A container may have only its own group mounted, and not the host's root.
            with suppress(KeyError, ValueError):
                own = Path(paths["" if kind == "cgroup2" else controller]).relative_to(root)
                yield from (folder / each for each in (own, *own.parents))

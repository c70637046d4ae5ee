"""Which build of FBGEMM a process imports. Nothing here downloads.

pip installs the CUDA build everywhere, since TorchRec requires it, but it cannot be imported without CUDA. There, a CPU
build in the user's cache stands in for it.
"""

import ctypes
import re
import sysconfig
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any

from recbench.errors import UsageError, pip_command
from recbench.user_cache import cache_dir

CUDA_BUILD, CPU_BUILD = "fbgemm-gpu", "fbgemm-gpu-cpu"
_MODULE = "fbgemm_gpu"


class UnusableBuild(UsageError, ImportError):
    pass


@dataclass(frozen=True)
class CpuFbgemm:
    """The CPU build that this environment needs in place of its CUDA build."""

    version: str
    reason: str

    @property
    def folder(self) -> Path:
        return cache_dir() / "fbgemm" / f"{CPU_BUILD}-{self.version}-{sysconfig.get_config_var('SOABI')}"

    @property
    def cached(self) -> bool:
        return (self.folder / _MODULE / "__init__.py").is_file()

    @property
    def problem(self) -> str:
        return f"FBGEMM's CUDA build is installed, but {self.reason}."

    @property
    def manual_fix(self) -> str:
        return swap_command(f"{CPU_BUILD}=={self.version}")


def needed_cpu_fbgemm() -> CpuFbgemm | None:
    versions = installed_versions(["torch", CUDA_BUILD, CPU_BUILD])
    if CPU_BUILD in versions or not {"torch", CUDA_BUILD} <= versions.keys():
        return None
    version, _, variant = versions[CUDA_BUILD].partition("+")
    if not re.fullmatch(r"(cu\d+)?", variant) or not (reason := why_no_cuda(versions["torch"], has_driver())):
        return None
    found = PathFinder.find_spec(_MODULE)
    installed = metadata.distribution(CUDA_BUILD).locate_file(f"{_MODULE}/__init__.py")
    # One that comes earlier on the path is the user's own choice.
    return CpuFbgemm(version, reason) if found and found.origin and Path(found.origin) == installed else None


def installed_versions(names: Iterable[str]) -> dict[str, str]:
    return {name: found.version for name in names for found in list(metadata.distributions(name=name))[:1]}


def versions_in_use(names: Iterable[str]) -> dict[str, str]:
    """With a stand-in in the place of the build that it stands in for."""
    versions = installed_versions(names)
    if (stand_in := needed_cpu_fbgemm()) and stand_in.cached and versions.pop(CUDA_BUILD, None):
        versions[CPU_BUILD] = stand_in.version
    return versions


def has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def why_no_cuda(torch: str, has_driver: bool) -> str | None:
    if not has_driver:
        return "this machine has no NVIDIA driver"
    return f"torch {torch} has no CUDA" if torch.endswith("+cpu") else None


def swap_command(requirement: str) -> str:
    """The two builds share one folder, so both are removed first."""
    removal = pip_command("uninstall", "-y", CUDA_BUILD, CPU_BUILD)
    return f"{removal} && {pip_command('install', '--no-deps', requirement)}"


class CpuFbgemmFinder:
    """For `sys.meta_path`. It does nothing until FBGEMM is imported, and nothing where the installed build will do."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name != _MODULE or not (stand_in := needed_cpu_fbgemm()):
            return None
        if stand_in.cached:
            return PathFinder.find_spec(name, [str(stand_in.folder)])
        if (spec := PathFinder.find_spec(name)) and spec.origin:
            spec.loader = _ExplainingLoader(spec.origin, stand_in)
        return spec


class _ExplainingLoader(SourceFileLoader):
    def __init__(self, path: str, stand_in: CpuFbgemm) -> None:
        super().__init__(_MODULE, path)
        self._stand_in = stand_in

    def exec_module(self, module: ModuleType) -> None:
        try:
            super().exec_module(module)
        except (OSError, ImportError) as error:
            raise UnusableBuild(
                f"{self._stand_in.problem} Have `recbench doctor --fetch` put the CPU build in your cache, "
                f"or swap the builds: {self._stand_in.manual_fix}"
            ) from error

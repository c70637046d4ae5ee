"""A workbench for the training performance of recommendation models."""

import sys
from typing import TYPE_CHECKING, Any

from recbench.install.fbgemm import CpuFbgemmFinder
from recbench.moved import MovedModules
from recbench.records import report

if TYPE_CHECKING:
    from recbench.monitor.callback import PerfCallback

__all__ = ["PerfCallback", "report"]

sys.meta_path[:0] = [CpuFbgemmFinder, MovedModules()]


def __getattr__(name: str) -> Any:
    # On demand, so that the command line starts without importing torch.
    if name == "PerfCallback":
        from importlib import import_module

        return import_module("recbench.monitor.callback").PerfCallback
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

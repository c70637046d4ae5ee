"""A workbench for the training performance of recommendation models."""

import sys
from importlib import import_module
from typing import TYPE_CHECKING, Any

from recbench.install.builds import ImportGuard
from recbench.install.fbgemm import CpuFbgemmFinder
from recbench.moved import MovedModules
from recbench.records import report

if TYPE_CHECKING:
    from recbench.analysis.frames import load_runs, load_steps
    from recbench.monitor.callback import PerfCallback
    from recbench.monitor.recorder import Recorder

__all__ = ["PerfCallback", "Recorder", "load_runs", "load_steps", "report"]

_ON_DEMAND = {
    "PerfCallback": "monitor.callback",
    "Recorder": "monitor.recorder",
    "load_runs": "analysis.frames",
    "load_steps": "analysis.frames",
}

sys.meta_path[:0] = [ImportGuard, CpuFbgemmFinder, MovedModules()]


def __getattr__(name: str) -> Any:
    # On demand, so that the command line starts without importing torch.
    if name in _ON_DEMAND:
        return getattr(import_module(f"recbench.{_ON_DEMAND[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Keeps the released paths of modules that have moved, for `import`, `class_path` and `python -m`."""

import sys
from importlib import import_module
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from importlib.util import find_spec
from types import CodeType, ModuleType
from typing import Any

MOVED = {
    "recbench.analysis.calibration": "recbench.micro.selfcheck.calibration",
    "recbench.micro.callback": "recbench.micro.selfcheck.callback",
    "recbench.micro.compare": "recbench.micro.selfcheck.compare",
    "recbench.micro.ranks": "recbench.micro.base",
    "recbench.parallel.launch": "recbench.training.strategy",
    "recbench.runner.bare_loop": "recbench.micro.selfcheck.bare_loop",
    "recbench.runner.builds": "recbench.install.builds",  # Every version's fork server loads it by this name.
}


class MovedModules(Loader):
    """For `sys.meta_path`. An old path gives the very same module as the new one."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        moved = find_spec(MOVED[name]) if name in MOVED else None
        return moved and ModuleSpec(name, self, origin=moved.origin)

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED[module.__name__])

    def get_code(self, name: str) -> CodeType:
        """For `python -m`."""
        return find_spec(MOVED[name]).loader.get_code(MOVED[name])  # type: ignore[union-attr]

"""Has whatever Python would import from a checkout come from a worktree, also under an editable install's hook.

A fork server loads this file by its path, and a command gets a copy as its `sitecustomize`. Either may be of any
version of recbench, or of none, so it imports only the standard library.
"""

from __future__ import annotations

import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from typing import Any


class FromWorktree:
    def __init__(self, checkout: str, worktree: str) -> None:
        self._checkout, self._worktree = Path(checkout), Path(worktree)
        self._kept = [self._worktree, *environments_in(self._checkout)]  # The temporary folder may lie within it too.

    def install(self) -> None:
        sys.path[:] = map(self._move, sys.path)
        sys.meta_path.insert(0, self)

    def as_sitecustomize(self) -> None:
        """Ends the process if its script is the checkout's, and otherwise runs the `sitecustomize` that this hides."""
        script = sys.argv[0] if getattr(sys, "argv", None) else ""
        if Path(script).is_file() and self._move(script) != script:
            advice = "Name it by a relative path, or as an argument of its own in the experiment's command."
            os.write(2, f"recbench: {script} is the working tree's, and not this commit's. {advice}\n".encode())
            os._exit(1)  # Python would print an exception, and go on.
        self.install()
        others = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
        if (hidden := importlib.machinery.PathFinder.find_spec("sitecustomize", others)) and hidden.loader:
            hidden.loader.exec_module(importlib.util.module_from_spec(hidden))

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        # Submodules too, as an editable install's hook also offers those that the commit's package lacks.
        later = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if not (spec and spec.has_location and spec.origin and self._is_checkouts(spec.origin)):
            return spec
        moved = self._move(spec.origin)
        if not Path(moved).exists() or self._is_checkouts(moved):  # The worktree has links to untracked folders.
            raise ModuleNotFoundError(f"No module named {name!r} in this commit", name=name)
        return importlib.util.spec_from_file_location(name, moved)

    def _is_checkouts(self, entry: str) -> bool:
        path = Path(entry).resolve()
        stays = "site-packages" in path.parts or any(map(path.is_relative_to, self._kept))
        return path.is_relative_to(self._checkout) and not stays

    def _move(self, entry: str) -> str:
        if not self._is_checkouts(entry):
            return entry
        return str(self._worktree / Path(entry).resolve().relative_to(self._checkout))


def environments_in(checkout: Path) -> list[Path]:
    """The folders of this Python that lie within a checkout. One that holds the checkout, as /usr may, is not one."""
    folders = (Path(each).resolve() for each in (sys.prefix, sys.base_prefix, Path(sys.executable).parent))
    return [folder for folder in folders if checkout in folder.parents]

"""Takes the source from the folder above, or from this one where it is an unpacked sdist."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class SharedSource(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            return
        here = Path(self.root)
        source = here if (here / "PKG-INFO").exists() else here.parent
        experiments = "recbench/experiments" if self.target_name == "wheel" else "experiments"
        build_data["force_include"] |= {str(source / "recbench"): "recbench", str(source / "experiments"): experiments}

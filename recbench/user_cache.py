"""Where downloads are kept for the user, and whether any are allowed."""

import os
from pathlib import Path


def cache_dir() -> Path:
    """The folder may not exist yet."""
    if chosen := os.environ.get("RECBENCH_CACHE_DIR"):
        return Path(chosen).expanduser().absolute()
    base = Path(os.environ.get("XDG_CACHE_HOME", ""))
    return (base if base.is_absolute() else Path.home() / ".cache") / "recbench"  # XDG ignores a relative path.


def offline() -> bool:
    """Whether RECBENCH_OFFLINE forbids downloads. A value that is not clearly a no forbids them."""
    return os.environ.get("RECBENCH_OFFLINE", "").strip().lower() not in ("", "0", "false", "no", "off")

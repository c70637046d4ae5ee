"""Fetches FBGEMM's CPU build into the user's cache, through pip and so from wherever the user's pip looks."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from filelock import FileLock

from recbench.errors import UsageError
from recbench.fbgemm_build import CPU_BUILD, StandIn
from recbench.tracking.credentials import hide
from recbench.user_cache import offline

_LINES_OF_PIP_SHOWN = 4


def fetch(stand_in: StandIn) -> None:
    """Once, however many processes ask at a time. The folder is whole or absent."""
    if stand_in.cached:
        return
    if offline():
        raise UsageError(
            f"{stand_in.problem} RECBENCH_OFFLINE forbids fetching the CPU build. "
            f"Unset it, or run: {stand_in.manual_fix}"
        )
    folder = stand_in.folder
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not stand_in.cached:
                _fetch_alone(stand_in)
    except OSError as error:
        raise UsageError(
            f"{stand_in.problem} The CPU build cannot be kept in {folder.parent}: {error.strerror}. "
            f"Set RECBENCH_CACHE_DIR to another folder, or run: {stand_in.manual_fix}"
        ) from None


def _fetch_alone(stand_in: StandIn) -> None:
    folder, requirement = stand_in.folder, f"{CPU_BUILD}=={stand_in.version}"
    print(
        f"recbench: {stand_in.problem} Fetching {requirement} with pip, once, into {folder}. "
        "The environment stays as it is. RECBENCH_OFFLINE=1 forbids this.",
        file=sys.stderr,
    )
    for remains in folder.parent.glob(f"{folder.name}*/"):  # Of a fetch that was killed.
        shutil.rmtree(remains, ignore_errors=True)
    with tempfile.TemporaryDirectory(prefix=f"{folder.name}.draft-", dir=folder.parent) as scratch:
        draft = Path(scratch, "build")
        options = ["--no-deps", "--only-binary=:all:", "--no-user", "--no-input", "--disable-pip-version-check"]
        command = [sys.executable, "-P", *_pip(), "install", "--quiet", *options, f"--target={draft}", requirement]
        pip = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace")
        if pip.returncode or not draft.is_dir():
            said = hide("\n".join(pip.stderr.strip().splitlines()[-_LINES_OF_PIP_SHOWN:]))
            raise UsageError(
                f"pip could not fetch {requirement}:\n{said}\n"
                f"Check the network and `pip config list`, and try again. Or run: {stand_in.manual_fix}"
            )
        draft.rename(folder)


def _pip() -> list[str]:
    """An environment made by uv has no pip, but Python carries a wheel of it, which can be run as it is."""
    folders = (sysconfig.get_config_var("WHEEL_PKG_DIR"), Path(sysconfig.get_path("stdlib"), "ensurepip/_bundled"))
    wheels = [wheel for folder in folders if folder for wheel in Path(folder).glob("pip-*.whl")]
    return [f"{wheels[0]}/pip"] if wheels and not find_spec("pip") else ["-m", "pip"]

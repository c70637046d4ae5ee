"""Checks that torch, FBGEMM and TorchRec go together, and fetches FBGEMM's CPU build where that is lacking."""

import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path

from recbench.credentials import hide
from recbench.errors import UsageError, pip_command
from recbench.install.fbgemm import (
    CPU_BUILD,
    CUDA_BUILD,
    CpuFbgemm,
    has_driver,
    installed_versions,
    needed_cpu_fbgemm,
    swap_command,
    why_no_cuda,
)
from recbench.user_cache import offline

_TORCH_MINOR_LESS_FBGEMM_MINOR = 5  # FBGEMM 1.8 is built for torch 2.13.
_TORCH = "2.13.0"
_LINES_OF_PIP_SHOWN = 4


def check_builds() -> None:
    """For commands that are about to import FBGEMM. It fetches the CPU build if that is all that is lacking."""
    if problem := installed_mismatch():
        raise UsageError(problem)
    if stand_in := needed_cpu_fbgemm():
        fetch(stand_in)


def installed_mismatch() -> str | None:
    """One that no stand-in can cure."""
    versions = installed_versions(["torch", "torchrec", CUDA_BUILD, CPU_BUILD])
    if needed_cpu_fbgemm():
        versions[CPU_BUILD] = versions.pop(CUDA_BUILD)
    return find_mismatch(versions, has_driver())


def find_mismatch(versions: dict[str, str], has_driver: bool) -> str | None:
    if "torch" not in versions:
        return f"torch is not installed. Run: {pip_command('install', f'torch=={_TORCH}')}"
    torch = versions["torch"]
    lack = why_no_cuda(torch, has_driver)
    wanted = f"1.{_minor(torch) - _TORCH_MINOR_LESS_FBGEMM_MINOR}"
    if "torchrec" not in versions:
        return f"torchrec is not installed. Run: {pip_command('install', f'torchrec=={wanted}.*')}"
    fix = f"Run: {swap_command(f'{CPU_BUILD if lack else CUDA_BUILD}=={wanted}.*')}"

    builds = [name for name in versions if name.startswith("fbgemm")]
    if not builds:
        return f"FBGEMM is not installed. {fix}"
    if len(builds) > 1:
        return f"FBGEMM's CPU and CUDA builds are both installed, and overwrite each other. {fix}"
    if not versions[builds[0]].startswith(f"{wanted}."):
        return f"torch {torch} needs FBGEMM {wanted}, but {versions[builds[0]]} is installed. {fix}"
    if builds[0] == CUDA_BUILD and lack and not versions[CUDA_BUILD].endswith("+cpu"):
        return f"FBGEMM's CUDA build is installed, but {lack}. {fix}"
    return None


def _minor(version: str) -> int:
    return int(re.findall(r"\d+", version)[1])


def fetch(stand_in: CpuFbgemm) -> None:
    """Once, however many processes ask at a time. The folder is whole or absent."""
    if stand_in.cached:
        return
    if offline():
        raise UsageError(
            f"{stand_in.problem} RECBENCH_OFFLINE forbids fetching the CPU build. "
            f"Unset it, or run: {stand_in.manual_fix}"
        )
    from filelock import FileLock  # Late, as `doctor` must start without it.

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


def _fetch_alone(stand_in: CpuFbgemm) -> None:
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

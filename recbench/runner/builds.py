"""Checks that torch, FBGEMM and TorchRec go together, without importing them: a mismatch can crash that."""

import re

from recbench.errors import UsageError, pip_command
from recbench.fbgemm_build import (
    CPU_BUILD,
    CUDA_BUILD,
    has_driver,
    installed_versions,
    needed_stand_in,
    swap_command,
    why_no_cuda,
)

_TORCH_MINOR_LESS_FBGEMM_MINOR = 5  # FBGEMM 1.8 is built for torch 2.13.
_TORCH = "2.13.0"


def check_builds() -> None:
    """For commands that are about to import FBGEMM. It fetches the CPU build if that is all that is lacking."""
    if problem := installed_mismatch():
        raise UsageError(problem)
    if stand_in := needed_stand_in():
        from recbench.runner.fetch import fetch  # Late, as `doctor` must start without filelock.

        fetch(stand_in)


def installed_mismatch() -> str | None:
    """One that no stand-in can cure."""
    versions = installed_versions(["torch", "torchrec", CUDA_BUILD, CPU_BUILD])
    if needed_stand_in():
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

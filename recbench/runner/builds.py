"""Checks that torch, FBGEMM and TorchRec go together, without importing them: a mismatch can crash that."""

import ctypes
import re
from importlib import metadata

from recbench.errors import UsageError

_TORCH_MINOR_LESS_FBGEMM_MINOR = 5  # FBGEMM 1.8 is built for torch 2.13.


def check_builds() -> None:
    names = ("torch", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu")
    versions = {name: found.version for name in names for found in list(metadata.distributions(name=name))[:1]}
    if problem := find_mismatch(versions, _has_driver()):
        raise UsageError(problem)


def find_mismatch(versions: dict[str, str], has_driver: bool) -> str | None:
    if missing := [name for name in ("torch", "torchrec") if name not in versions]:
        return f"{missing[0]} is not installed. Run `make setup` in the recbench checkout."
    torch = versions["torch"]
    can_use_cuda = has_driver and not torch.endswith("+cpu")
    wanted = f"1.{_minor(torch) - _TORCH_MINOR_LESS_FBGEMM_MINOR}"
    package = "fbgemm-gpu" if can_use_cuda else "fbgemm-gpu-cpu"
    fix = f"Run: pip uninstall -y fbgemm-gpu fbgemm-gpu-cpu && pip install --no-deps '{package}=={wanted}.*'"

    builds = [name for name in versions if name.startswith("fbgemm")]
    if not builds:
        return f"FBGEMM is not installed. {fix}"
    if len(builds) > 1:
        return f"FBGEMM's CPU and CUDA builds are both installed, and overwrite each other. {fix}"
    if not versions[builds[0]].startswith(f"{wanted}."):
        return f"torch {torch} needs FBGEMM {wanted}, but {versions[builds[0]]} is installed. {fix}"
    if builds[0] == "fbgemm-gpu" and not can_use_cuda and not versions["fbgemm-gpu"].endswith("+cpu"):
        lack = f"torch {torch} has no CUDA" if has_driver else "this machine has no NVIDIA driver"
        return f"FBGEMM's CUDA build is installed, but {lack}. {fix}"
    return None


def _minor(version: str) -> int:
    return int(re.findall(r"\d+", version)[1])


def _has_driver() -> bool:
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True

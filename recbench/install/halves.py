"""What the training half needs beyond the measuring half, and the pip command that adds it."""

import re
import sys
from importlib.util import find_spec

from recbench.errors import pip_command
from recbench.install.fbgemm import CUDA_BUILD, installed_versions

TORCHES = ("2.11", "2.12", "2.13", "2.14")
_TORCH_MINOR_LESS_FBGEMM_MINOR = 5  # FBGEMM 1.8 is built for torch 2.13.
REQUIREMENTS = {
    "jsonargparse": "jsonargparse[signatures]>=4.54,<5",
    "lightning": "lightning>=2.6.6,<2.7",
    "numba": "numba>=0.61",
}

TRAINING = "recbench.training"
_CALLBACK = "recbench.monitor.callback"
_EVERYTHING = ("torch", "torchrec", *REQUIREMENTS)
# Of each part of recbench, what it imports that the measuring half does not bring.
NEEDS = {
    _CALLBACK: ("lightning",),
    "recbench.data.batch": ("torch", "torchrec"),
    "recbench.data.module": ("torch", "torchrec", "lightning"),
    "recbench.embeddings": ("torch", "torchrec", "numba"),
    "recbench.kernels": ("torch",),
    "recbench.kernels.tables": ("torch", "numba"),
    "recbench.micro": _EVERYTHING,
    "recbench.models": ("torch", "torchrec"),
    "recbench.parallel": ("torch", "torchrec", "numba"),
    "recbench.planning": _EVERYTHING,
    TRAINING: _EVERYTHING,
}


def only_measuring_half() -> bool:
    """Whether that is the project that was installed. What it leaves out may be there all the same."""
    return installed_versions(["recbench"]).get("recbench", "").endswith("+measure")


def what_to_install(part: str) -> str | None:
    """One line, if that part of recbench lacks a package."""
    absent = [module for module in NEEDS[part] if not _is_there(module)]
    if not absent or (part == _CALLBACK and _is_there("pytorch_lightning")):
        return None
    wanted = [REQUIREMENTS[module] for module in NEEDS[part] if module in REQUIREMENTS]
    if {"torch", "torchrec"} & set(absent):
        wanted[:0] = matching_set(installed_versions(["torch"]).get("torch"))
    user = "PerfCallback" if part == _CALLBACK else "recbench's training half"
    return f"{absent[0]} is not installed, and {user} needs it. Run: {pip_command('install', *wanted)}"


def matching_set(torch: str | None) -> list[str]:
    """Requirements that keep this torch if recbench takes it. Asked for TorchRec alone, pip takes the newest FBGEMM."""
    if torch and release(torch) in TORCHES:
        return [f"{name}=={paired_with(torch)}.*" for name in ("torchrec", CUDA_BUILD)]
    return [f"torch=={TORCHES[-1]}.*", *matching_set(TORCHES[-1])]


def paired_with(torch: str) -> str:
    """The release of TorchRec, and of FBGEMM, that goes with this torch."""
    return f"1.{int(release(torch).partition('.')[2]) - _TORCH_MINOR_LESS_FBGEMM_MINOR}"


def release(version: str) -> str:
    """2.13, of 2.13.0+cpu."""
    return ".".join(re.findall(r"\d+", version)[:2])


def _is_there(module: str) -> bool:
    return bool(sys.modules.get(module) or find_spec(module))

"""Checks Python, the packages, FBGEMM's build and the driver. It has to work where torch cannot be imported."""

import json
import platform
import re
import shutil
import signal
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import metadata
from importlib.util import find_spec
from typing import Literal

from recbench.errors import pip_command
from recbench.install.builds import installed_mismatch
from recbench.install.fbgemm import (
    CPU_BUILD,
    CUDA_BUILD,
    has_driver,
    installed_versions,
    needed_cpu_fbgemm,
    swap_command,
)
from recbench.install.halves import (
    REQUIREMENTS,
    TORCHES,
    TRAINING,
    only_measuring_half,
    paired_with,
    release,
    what_to_install,
)
from recbench.tracking.location import helper_variables
from recbench.user_cache import offline

_SHOWN = ("recbench", "torch", "torchrec", "triton", "lightning")
_CHECKED_WITH_FBGEMM = ("torch", "torchrec", CUDA_BUILD)
_SECONDS_TO_IMPORT, _SECONDS_FOR_THE_DRIVER = 300, 20
# It names each module first, since an import can crash the process.
_TRIAL = """
import json, sys, recbench
for module in sys.argv[1:]:
    print("\\nimporting", module, flush=True)
    __import__(module)
import torch
print("\\ncuda", json.dumps([torch.version.cuda, torch.cuda.is_available()]))
"""


@dataclass(frozen=True)
class Finding:
    level: Literal["ok", "note", "problem"]
    """With a problem, some command would fail."""
    subject: str
    text: str
    fix: str = ""


def check() -> Iterator[Finding]:
    yield Finding("ok", "python", f"{platform.python_version()} at {sys.executable}")
    left_out = what_to_install(TRAINING) if only_measuring_half() else None
    yield from _packages(training=not left_out)
    modules, cuda = ["torch"], None
    if left_out:
        text = "This is the measuring half, without recbench's own models and tables."
        yield Finding("note", "training", text, f"To add them, run: {left_out.partition('Run: ')[2]}")
    else:
        yield (fbgemm := _fbgemm())
        if fbgemm.level != "problem":
            yield from _untested_set()
        modules += ["lightning", "numba", *(["fbgemm_gpu", "torchrec", TRAINING] if fbgemm.level == "ok" else [])]
    if installed_versions(["torch"]):
        imports, cuda = _imports(modules)
        yield imports
    yield _driver(cuda, training=not left_out)


def _reinstall(package: str) -> str:
    version = installed_versions([package]).get(package, "").partition("+")[0]
    if not version:
        return f"Run: {pip_command('install', package)}"
    return f"Run: {pip_command('install', '--force-reinstall', '--no-deps', f'{package}=={version}')}"


def _packages(training: bool) -> Iterator[Finding]:
    if not find_spec("packaging"):
        yield Finding("problem", "packages", "packaging is not installed.", _reinstall("packaging"))
        return
    from packaging.requirements import Requirement

    # A source tree that is not installed states no requirements.
    stated = (metadata.requires("recbench") if installed_versions(["recbench"]) else None) or []
    if training and only_measuring_half():
        stated += REQUIREMENTS.values()
    unmet = []
    for wanted in map(Requirement, stated):
        if wanted.marker and not wanted.marker.evaluate():
            continue
        wanted.marker = None  # It would only clutter the advice.
        found = installed_versions([wanted.name]).get(wanted.name)
        if wanted.name not in _CHECKED_WITH_FBGEMM and not (found and wanted.specifier.contains(found, True)):
            text = f"recbench needs {wanted}, but {f'{found} is' if found else 'it is not'} installed."
            unmet.append(Finding("problem", "packages", text, f"Run: {pip_command('install', str(wanted))}"))
    shown = installed_versions(_SHOWN) | (installed_versions(["mlflow"]) or installed_versions(["mlflow-skinny"]))
    versions = ", ".join(f"{name} {version}" for name, version in shown.items())
    yield from unmet or [Finding("ok", "packages", versions)]


def _fbgemm() -> Finding:
    if mismatch := installed_mismatch():
        text, run, command = mismatch.partition("Run: ")
        return Finding("problem", "fbgemm", text.strip(), run + command)
    if not (stand_in := needed_cpu_fbgemm()):
        ((name, version),) = installed_versions([CUDA_BUILD, CPU_BUILD]).items()
        return Finding("ok", "fbgemm", f"{name} {version}")
    if stand_in.cached:
        return Finding("ok", "fbgemm", f"{CPU_BUILD} {stand_in.version} in {stand_in.folder}, as {stand_in.reason}")
    if offline():
        text = f"{stand_in.problem} RECBENCH_OFFLINE forbids fetching the CPU build."
        return Finding("problem", "fbgemm", text, f"Unset it, or run: {stand_in.manual_fix}")
    text = f"{stand_in.problem} The first run will fetch the CPU build."
    return Finding("note", "fbgemm", text, "To fetch it now, run: recbench doctor --fetch")


def _untested_set() -> Iterator[Finding]:
    """The commands let these pass, since they may work, and may be the very thing that is being compared."""
    torch, torchrec = installed_versions(["torch", "torchrec"]).values()
    if release(torch) not in TORCHES:
        yield Finding("note", "torch", f"recbench is made for torch {TORCHES[0]} to {TORCHES[-1]}, not {torch}.")
    elif release(torchrec) != (paired := paired_with(torch)):
        fix = f"Run: {pip_command('install', f'torchrec=={paired}.*')}"
        yield Finding("note", "torchrec", f"torch {torch} goes with TorchRec {paired}, not {torchrec}.", fix)


def _imports(modules: list[str]) -> tuple[Finding, tuple[str | None, bool] | None]:
    """Also torch's CUDA version, and whether it can use a GPU."""
    command, variables = [sys.executable, "-P", "-c", _TRIAL, *modules], helper_variables()
    try:
        trial = subprocess.run(
            command,
            env=variables,
            capture_output=True,
            text=True,
            errors="replace",
            timeout=_SECONDS_TO_IMPORT,
        )
    except subprocess.TimeoutExpired:
        fix = f"See where it stops: {sys.executable} -X importtime -c 'import recbench, {', '.join(modules)}'"
        return Finding("problem", "imports", f"They take more than {_SECONDS_TO_IMPORT} s.", fix), None
    if cuda := re.search(r"^cuda (.*)", trial.stdout, re.MULTILINE):
        return Finding("ok", "imports", ", ".join(modules)), tuple(json.loads(cuda[1]))
    module = ["recbench", *re.findall(r"^importing (\S+)", trial.stdout, re.MULTILINE)][-1]
    cause = trial.stderr.strip().rpartition("\n")[2] if trial.returncode > 0 else signal.strsignal(-trial.returncode)
    return Finding("problem", "imports", f"{module} cannot be imported: {cause}", repair(module, str(cause))), None


def repair(module: str, cause: str) -> str:
    if (missing := re.search(r"No module named '(\w+)'", cause)) and missing[1] != module:
        return f"Install the package that this names as missing: {pip_command('check')}"
    if module.startswith("recbench"):
        return f"See where it fails: {sys.executable} -c 'import {module}'"
    if module != "fbgemm_gpu":
        return _reinstall(module)
    if stand_in := needed_cpu_fbgemm():
        return f"Delete {stand_in.folder}, and run: recbench doctor --fetch"
    ((name, version),) = installed_versions([CUDA_BUILD, CPU_BUILD]).items()
    return f"Run: {swap_command(f'{name}=={version}')}"


def _driver(cuda: tuple[str | None, bool] | None, training: bool = True) -> Finding:
    if not has_driver():
        return Finding("ok", "driver", "none, so experiments run on the CPU, at their small size")
    gpus = _gpus()
    if cuda is None:
        return Finding("note", "driver", f"{gpus}. Whether torch can use it was not checked.")
    built_for, available = cuda
    versions = installed_versions(["torch", CPU_BUILD])
    if not built_for:
        torch = f"torch=={versions['torch'].partition('+')[0]}"
        fix = f"To use the GPU, run: {pip_command('install', '--force-reinstall', torch)}"
        return Finding("note", "driver", f"{gpus}, but torch {versions['torch']} has no CUDA.", fix)
    if not available:
        fix = f"Check CUDA_VISIBLE_DEVICES, and update the driver unless `nvidia-smi` shows CUDA {built_for} or newer."
        return Finding("problem", "driver", f"{gpus}, but torch, built for CUDA {built_for}, finds no GPU.", fix)
    if training and CPU_BUILD in versions:
        fix = f"Run: {swap_command(f'{CUDA_BUILD}=={versions[CPU_BUILD]}')}"
        return Finding("problem", "driver", f"{gpus}, but FBGEMM's CPU build is installed.", fix)
    return Finding("ok", "driver", f"{gpus}; torch is built for CUDA {built_for}")


def _gpus() -> str:
    unnamed = "There is an NVIDIA driver"
    if not shutil.which("nvidia-smi"):
        return unnamed
    query = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    try:
        gpus = subprocess.check_output(query, text=True, timeout=_SECONDS_FOR_THE_DRIVER).strip().splitlines()
    except subprocess.SubprocessError:
        return f"{unnamed}, and nvidia-smi fails"
    return gpus[0].replace(", ", f", with {len(gpus)} × ", 1) if gpus else unnamed

"""Checks that torch, FBGEMM and TorchRec go together, and fetches FBGEMM's CPU build where that is lacking."""

import shutil
import subprocess
import sys
import sysconfig
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from recbench.credentials import hide
from recbench.errors import UsageError, pip_command
from recbench.install.fbgemm import (
    CPU_BUILD,
    CUDA_BUILD,
    CpuFbgemm,
    UnusableBuild,
    has_driver,
    installed_versions,
    needed_cpu_fbgemm,
    swap_command,
    why_no_cuda,
)
from recbench.install.halves import NEEDS, TORCHES, TRAINING, matching_set, paired_with, release, what_to_install
from recbench.user_cache import offline

_LINES_OF_PIP_SHOWN = 4


def check_builds() -> None:
    """For commands that are about to import FBGEMM. It fetches the CPU build if that is all that is lacking."""
    if problem := installed_mismatch():
        raise UsageError(what_to_install(TRAINING) or problem)
    if stand_in := needed_cpu_fbgemm():
        fetch(stand_in)


class NotInstalled(UsageError, ModuleNotFoundError):
    pass


class ImportGuard:
    """For `sys.meta_path`. It finds nothing, but stops the import of a part of recbench that would fail obscurely."""

    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> None:
        if name not in NEEDS:
            return
        if advice := what_to_install(name):
            raise NotInstalled(advice)
        if "torchrec" in NEEDS[name] and _fbgemm_would_crash() and (problem := installed_mismatch()):
            raise UnusableBuild(problem)


def _fbgemm_would_crash() -> bool:
    """Less strict than the commands are: a nightly build, or one that the user has imported, is their own affair."""
    if sys.modules.get("fbgemm_gpu") or not (torch := installed_versions(["torch"]).get("torch")):
        return False
    releases = {release(version) for version in installed_versions([CUDA_BUILD, CPU_BUILD]).values()}
    return not find_spec("fbgemm_gpu") or any(each.startswith("1.") for each in releases - {paired_with(torch)})


def installed_mismatch() -> str | None:
    """One that no stand-in can cure."""
    versions = installed_versions(["torch", "torchrec", CUDA_BUILD, CPU_BUILD])
    return find_mismatch(versions, has_driver(), stand_in=needed_cpu_fbgemm() is not None)


def find_mismatch(versions: dict[str, str], has_driver: bool, stand_in: bool = False) -> str | None:
    install_set = pip_command("install", *matching_set(versions.get("torch")))
    for name in ("torch", "torchrec"):
        if name not in versions:
            return f"{name} is not installed. Run: {install_set}"
    torch = versions["torch"]
    lack, wanted = None if stand_in else why_no_cuda(torch, has_driver), paired_with(torch)
    builds = [name for name in versions if name.startswith("fbgemm")]
    if not builds:
        problem = "FBGEMM is not installed."
    elif len(builds) > 1:
        problem = "FBGEMM's CPU and CUDA builds are both installed, and overwrite each other."
    elif release(versions[builds[0]]) != wanted:
        problem = f"torch {torch} needs FBGEMM {wanted}, but {versions[builds[0]]} is installed."
    elif builds[0] == CUDA_BUILD and lack and not versions[CUDA_BUILD].endswith("+cpu"):
        problem = f"FBGEMM's CUDA build is installed, but {lack}."
    else:
        return None

    if release(torch) not in TORCHES:
        return f"{problem} recbench takes only torch {TORCHES[0]} to {TORCHES[-1]}. Run: {install_set}"
    if has_driver and "+cu" in torch:
        problem += " Have pip use the index that this torch came from, so that both are built for one CUDA."
    if builds == [CUDA_BUILD] and not lack:
        return f"{problem} Run: {install_set}"
    swap = swap_command(f"{CPU_BUILD if lack else CUDA_BUILD}=={wanted}.*")
    # Each release of TorchRec has requirements of its own, so it cannot be swapped in without them.
    return f"{problem} Run: {swap if release(versions['torchrec']) == wanted else f'{install_set} && {swap}'}"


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

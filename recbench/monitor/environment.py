"""The software and hardware that a run's speed depends on."""

import ctypes
import os
import platform
import re
import subprocess
from pathlib import Path
from typing import Any

import psutil
import torch

from recbench.credentials import hide, is_credential
from recbench.install.fbgemm import versions_in_use
from recbench.limits import usable_cores
from recbench.tracking.ceilings import data_sheet

_PACKAGES = ("recbench", "torch", "torchrec", "fbgemm-gpu", "fbgemm-gpu-cpu", "triton", "lightning", "numpy")
_AFFECTS_SPEED = re.compile(
    r"(G?OMP|MKL|KMP|OPENBLAS|MALLOC|CUDA|CUBLAS|CUDNN|NCCL|GLOO|TRITON|FBGEMM|PYTORCH)_|TORCH"
    r"|(FI|OFI|UCX)_(?!\w*UUID$)"  # The libraries under NCCL's plug-ins. Their UUID is a job's key to the fabric.
)


def peak_tflops(gpu_name: str) -> float | None:
    return float(sheet.tflops) if (sheet := data_sheet(gpu_name)) else None


def device_in_use() -> torch.device:
    """The GPU that holds most of this process's tensors, or else the CPU. It does not start CUDA."""
    gpus = torch.cuda.device_count() if torch.cuda.is_initialized() else 0
    held = [torch.cuda.memory_allocated(index) for index in range(gpus)]
    return torch.device("cuda", held.index(max(held))) if any(held) else torch.device("cpu")


def describe_environment(device: torch.device) -> dict[str, Any]:
    hardware: dict[str, Any] = {
        "device": device.type,
        "cpu": cpu_name(),
        "cpu_cores": os.cpu_count(),
        "usable_cores": usable_cores(),
        "torch_threads": torch.get_num_threads(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30, 1),
        "platform": platform.platform(),
    }
    versions = {"python": platform.python_version(), **versions_in_use(_PACKAGES)}
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        hardware |= {"gpu": gpu.name, "gpu_memory_gib": round(gpu.total_memory / 2**30, 1)}
        driver = _output_of("nvidia-smi", "--id=0", "--query-gpu=driver_version", "--format=csv,noheader")
        versions |= {"cuda": str(torch.version.cuda), "driver": driver or "unknown"}
        if torch.distributed.is_available() and torch.distributed.is_nccl_available():
            versions["nccl"] = _nccl_version()
    commit = _output_of("git", "rev-parse", "HEAD")
    return {
        "versions": versions,
        "hardware": hardware,
        "git": {"commit": commit, "dirty": bool(_output_of("git", "status", "--porcelain", "-uno"))} if commit else {},
        "float32_matmul_precision": torch.get_float32_matmul_precision(),
        "variables": {
            name: hide(value)
            for name, value in sorted(os.environ.items())
            if _AFFECTS_SPEED.match(name) and not is_credential(name, value)
        },
    }


def _nccl_version() -> str:
    """Of the library that is loaded, which need not be the one that torch was built with."""
    code = ctypes.c_int()
    try:
        ctypes.CDLL("libnccl.so.2", os.RTLD_NOLOAD).ncclGetVersion(ctypes.byref(code))
    except OSError:  # It is linked into torch.
        return ".".join(map(str, torch.cuda.nccl.version()[:3]))
    return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}"


def cpu_name() -> str:
    cpuinfo = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", cpuinfo.read_text()) if cpuinfo.exists() else None
    return found[1] if found else platform.machine()


def _output_of(*command: str) -> str | None:
    try:
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=10).stdout.strip()
    except (OSError, subprocess.SubprocessError):
        return None

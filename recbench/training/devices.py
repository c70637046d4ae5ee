"""Fits `trainer.devices` and `trainer.num_nodes` to the launcher, and to the GPUs and cores that there are."""

import os
import re
import socket
import warnings
from typing import Any

import torch
from jsonargparse import Namespace
from lightning.pytorch.accelerators import CUDAAccelerator

from recbench.errors import UsageError
from recbench.kernels.devices import has_fp8
from recbench.limits import usable_cores
from recbench.supervisor.cluster import Cluster

_ALL = ("auto", "-1")
_ON_GPUS = ("auto", "gpu", "cuda")
_CORES_FOR_A_GPU = 2  # One launches the kernels, and NCCL's thread spins on another.


def resolve_devices(trainer: Namespace, cluster: Cluster | None) -> None:
    """Under a launcher, fills in the devices that the config leaves open."""
    strategy = trainer.strategy
    sharing = max(1, strategy.get("init_args.ranks_per_gpu", 1)) if isinstance(strategy, Namespace) else 1
    if cluster:
        _follow_launcher(trainer, cluster, sharing)
    gpus = CUDAAccelerator.auto_device_count() if trainer.accelerator in _ON_GPUS else 0
    if gpus:  # With none, `auto` is the CPU, and Lightning refuses the others.
        check_gpus(_count(trainer.devices) or gpus, sharing, gpus, cluster)


def available_ranks(accelerator: Any, devices: Any, sharing: int, cluster: Cluster | None) -> tuple[int, bool]:
    """How many of the ranks that these settings ask for there can be, and whether they are on GPUs."""
    gpus = CUDAAccelerator.auto_device_count() if accelerator in _ON_GPUS else 0
    if cluster:
        return cluster.ranks, bool(gpus)
    asked = _count(devices)
    return (min(asked or gpus, gpus) * sharing if gpus else asked or 1), bool(gpus)


def gpus_have_fp8(devices: Any) -> bool:
    gpus, count = CUDAAccelerator.auto_device_count(), _count(devices)
    is_list = isinstance(devices, list) or "," in str(devices)
    numbers = map(int, re.findall(r"\d+", str(devices))) if is_list else range(count or gpus)
    return all(has_fp8(torch.device("cuda", number)) for number in numbers if number < gpus)


def check_gpus(devices: int, sharing: int, gpus: int, cluster: Cluster | None) -> None:
    if devices <= gpus:
        return
    ranks, choices = devices * sharing, f"from 1 to {gpus}" if gpus > 1 else "1"
    fewer = f"Have {cluster.launcher} start {choices} a node" if cluster else f"Set trainer.devices to {choices}"
    used = max(count for count in range(1, gpus + 1) if ranks % count == 0)
    advice = " srun must show each task all of its node's GPUs." if cluster and cluster.launcher == "srun" else ""
    raise UsageError(
        f"There are more ranks than GPUs: {ranks} ranks on a node with {gpus} GPU(s). {fewer}, or let ranks share "
        f"a GPU with trainer.devices={used} and trainer.strategy.ranks_per_gpu={ranks // used}, or set "
        f"trainer.accelerator to cpu.{advice}"
    )


def warn_of_few_cores(ranks: int, on_gpus: bool, cluster: Cluster | None) -> None:
    """`ranks` are those of this node."""
    if (cores := usable_cores()) is None:
        return
    if cluster and cluster.launcher == "srun" and cores < int(os.environ.get("SLURM_CPUS_ON_NODE", 0)):
        cores *= ranks  # srun has bound each task to its own part of the node's.
    if cores < (needed := ranks * (_CORES_FOR_A_GPU if on_gpus else 1)):
        fix = "Raise --cpus-per-task" if "SLURM_JOB_ID" in os.environ else "Use more cores or fewer ranks"
        warnings.warn(
            f"{ranks} rank(s) on {socket.gethostname()} have {cores:g} core(s) and need {needed}, so their times will "
            f"include waiting for one. {fix}.",
            stacklevel=1,
        )


def _follow_launcher(trainer: Namespace, cluster: Cluster, sharing: int) -> None:
    here = cluster.ranks_per_node
    started = f"{cluster.launcher} started {here} rank(s) on each of {cluster.nodes} node(s)"
    if trainer.num_nodes != cluster.nodes:
        fix = f"Leave it out, or set it to {cluster.nodes}."
        raise UsageError(f"trainer.num_nodes is {trainer.num_nodes}, but {started}. {fix}")
    if here % sharing:
        divisors = ", ".join(str(count) for count in range(1, here + 1) if here % count == 0)
        raise UsageError(f"trainer.strategy.ranks_per_gpu is {sharing}, but {started}. Choose from: {divisors}.")
    asked = _count(trainer.devices)
    if asked is None:
        trainer.devices = here // sharing
    elif asked * sharing != here:
        fix = f"Set it to auto or {here // sharing}, or start {asked * sharing} rank(s) a node."
        raise UsageError(f"trainer.devices is {trainer.devices}, but {started}. {fix}")


def _count(devices: Any) -> int | None:
    """None for as many as there are."""
    if isinstance(devices, list):
        return len(devices)
    if (text := str(devices).strip()) in _ALL:
        return None
    if "," in text:
        return len([part for part in text.split(",") if part.strip()])
    if not text.isdecimal():
        raise UsageError(f"trainer.devices is auto, a number or a list of GPUs, not {devices!r}.")
    return int(text)

"""Where torchrun or srun has put this process, and how the processes that they started meet."""

import json
import os
import re
import socket
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import psutil

from recbench.errors import UsageError, say

if TYPE_CHECKING:
    from torch.distributed import Store

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM's batch script and salloc's shell are steps too.
_FIRST_SLURM_PORT, _SLURM_PORTS = 15000, 10000
_TIME_TO_MEET = timedelta(minutes=10)
_SECONDS_OF_SILENT_WAITING = 30
_RANKS_SHOWN = 8


@dataclass(frozen=True)
class Cluster:
    launcher: str
    rank: int
    ranks: int
    local_rank: int
    ranks_per_node: int
    address: str
    port: int

    @property
    def nodes(self) -> int:
        return self.ranks // self.ranks_per_node

    @classmethod
    def detect(cls, variables: Mapping[str, str] = os.environ) -> Self | None:
        """None if this process has to start the ranks itself, as srun's only task does, or a command in its shell."""
        try:
            if "TORCHELASTIC_RUN_ID" in variables:  # First, since srun may have started torchrun.
                return cls._of_torchrun(variables)
            in_step = 0 <= int(variables.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP
            launched = in_step and int(variables["SLURM_STEP_NUM_TASKS"]) > 1 and not _typed_in_sruns_shell(variables)
            return cls._of_srun(variables) if launched else None
        except (KeyError, ValueError) as error:
            raise UsageError(f"The variables of torchrun or srun are incomplete or damaged: {error!r}.") from None

    @classmethod
    def _of_torchrun(cls, variables: Mapping[str, str]) -> Self:
        rank, ranks, local_rank, here = (
            int(variables[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
        )
        launcher = variables.get("RECBENCH_LAUNCHER", "torchrun")
        return cls(launcher, rank, ranks, local_rank, here, variables["MASTER_ADDR"], int(variables["MASTER_PORT"]))

    @classmethod
    def _of_srun(cls, variables: Mapping[str, str]) -> Self:
        rank, ranks, local_rank, job, step = (
            int(variables[f"SLURM_{name}"]) for name in ("PROCID", "STEP_NUM_TASKS", "LOCALID", "JOB_ID", "STEP_ID")
        )
        counts = [
            int(count)  # Such as 8(x3),4
            for count, times in re.findall(r"(\d+)(?:\(x(\d+)\))?", variables["SLURM_STEP_TASKS_PER_NODE"])
            for _ in range(int(times or 1))
        ]
        # The first of such as gpu[03-05,09],other
        first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", variables["SLURM_STEP_NODELIST"]).partition(",")[0]
        port = variables.get("MASTER_PORT") or _FIRST_SLURM_PORT + (job * 10 + step) % _SLURM_PORTS
        here = counts[int(variables["SLURM_NODEID"])]
        return cls("srun", rank, ranks, local_rank, here, variables.get("MASTER_ADDR") or first, int(port))

    def layout_problem(self) -> UsageError | None:
        """Lightning and TorchRec take every node to have the same number of consecutive ranks."""
        nodes = int(os.environ.get("GROUP_WORLD_SIZE") or os.environ.get("SLURM_STEP_NUM_NODES") or self.nodes)
        if self.ranks != nodes * self.ranks_per_node or self.rank % self.ranks_per_node != self.local_rank:
            fix = "--ntasks-per-node and --distribution=block" if self.launcher == "srun" else "one --nproc-per-node"
            return UsageError(f"Every node must have the same number of consecutive ranks. Give {self.launcher} {fix}.")
        return None

    def variables(self) -> dict[str, str]:
        """As torchrun sets them, so that Lightning finds its place in one way under either launcher."""
        numbers = {"RANK": self.rank, "WORLD_SIZE": self.ranks, "MASTER_PORT": self.port}
        numbers |= {"LOCAL_RANK": self.local_rank, "LOCAL_WORLD_SIZE": self.ranks_per_node}
        numbers |= {"GROUP_RANK": self.rank // self.ranks_per_node}
        names = {"MASTER_ADDR": self.address, "RECBENCH_LAUNCHER": self.launcher}
        names |= {"TORCHELASTIC_RUN_ID": os.environ.get("TORCHELASTIC_RUN_ID", "recbench")}
        return names | {name: str(number) for name, number in numbers.items()}


def _typed_in_sruns_shell(variables: Mapping[str, str]) -> bool:
    """Of the tasks of `srun --pty bash`, only the first has a shell, so no other runs what is typed there.

    The variable alone does not tell, as `srun --pty recbench` has it too, and an srun typed in that shell inherits it.
    But only an interactive shell gives a command a process group of its own within the terminal's session.
    """
    if "SLURM_PTY_PORT" not in variables:
        return False
    with suppress(psutil.Error, OSError):
        for process in (own := psutil.Process(), *own.parents()):
            if str(process.pid) == variables.get("SLURM_TASK_PID"):
                break
            if process.terminal() and os.getpgid(process.pid) != os.getsid(process.pid):
                return True
    return False


def export_launcher_env(cluster: Cluster | None) -> None:
    if cluster:
        if problem := cluster.layout_problem():
            raise problem
        os.environ.update(cluster.variables())
    else:
        os.environ.pop("SLURM_NTASKS", None)  # Or it would wait, in a batch script, for tasks that nobody starts.


class Rendezvous:
    """Lets launched processes tell each other something before there is a process group, through torch's TCPStore.

    Under srun, rank 0 hosts that for as long as this lives, and a process group on the same port shares it.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hosts = cluster.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def exchange(self, problem: UsageError | None, value: Any = None) -> Any:
        """Rank 0's value, as JSON carries it. If any rank has a problem, all raise it."""
        advice = "Start the same command on every node, and check MASTER_ADDR and MASTER_PORT."
        own = [problem and str(problem), socket.gethostname(), value]
        problems, hosts, values = zip(*self.gather(own, advice), strict=True)
        if problem:
            raise problem
        for rank, theirs in enumerate(problems):
            if theirs:
                raise UsageError(f"Rank {rank} on {hosts[rank]}: {theirs}")
        return values[0]

    def gather(self, value: Any, advice: str) -> list[Any]:
        from torch.distributed import DistError, TCPStore  # Late, as a runner otherwise does without torch.

        cluster = self._cluster
        try:
            self._store = store = TCPStore(
                cluster.address,
                cluster.port,
                None,
                self._hosts,
                _TIME_TO_MEET,
                wait_for_workers=False,
                multi_tenant=True,
            )
            return _gather(store, cluster.rank, cluster.ranks, value, advice)
        except DistError as error:
            place, cause = f"{cluster.address}, port {cluster.port}", str(error).partition("\n")[0]
            raise UsageError(f"The {cluster.ranks} ranks did not all meet at {place}. {advice} {cause}") from None


def gatherer(cluster: Cluster | None, advice: str) -> Callable[[Any], list[Any]]:
    """A function that gives each rank the values of all, by the process group or, before there is one, the launcher.

    The ranks talk through a store, as a collective would have to run on a GPU that may not have been chosen yet.
    """
    import torch.distributed as dist

    if dist.is_available() and dist.is_initialized():
        store = dist.distributed_c10d._get_default_store()
        return partial(_gather, store, dist.get_rank(), dist.get_world_size(), advice=advice)
    assert cluster is not None
    return partial(Rendezvous(cluster).gather, advice=advice)


def _gather(store: "Store", rank: int, ranks: int, value: Any, advice: str) -> list[Any]:
    """Every rank's value, as JSON carries it. `advice` is for when some do not come."""
    # torchrun's store outlives a command, and a restart of its workers.
    prefix = f"recbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
    prefix += f"/{store.add(f'{prefix}/meetings/{rank}', 1)}"
    keys = [f"{prefix}/{each}" for each in range(ranks)]
    store.set(keys[rank], json.dumps(value))
    _wait_for_ranks(store, keys, advice)
    values = [json.loads(store.get(key)) for key in keys]
    # The store may go with the first process that exits.
    if store.add(f"{prefix}/readers", 1) == ranks:
        store.set(f"{prefix}/read", "")
    if rank == 0:
        store.wait([f"{prefix}/read"])
    return values


def _wait_for_ranks(store: "Store", keys: list[str], advice: str) -> None:
    """By polling, as the store's own wait is deaf to Ctrl-C, and cannot say who is missing."""

    def missing() -> str:
        ranks = [str(rank) for rank, key in enumerate(keys) if not store.check([key])]
        return f"rank {', '.join(ranks[:_RANKS_SHOWN])} of {len(keys)}"

    started, told = time.monotonic(), False
    while not store.check(keys):
        waited = time.monotonic() - started
        if waited > _TIME_TO_MEET.total_seconds():
            raise UsageError(f"The ranks did not all meet: {missing()} never came. {advice}")
        if waited > _SECONDS_OF_SILENT_WAITING and not told:
            say(f"waiting for {missing()}. {advice}")
            told = True
        time.sleep(0.02)


@dataclass(frozen=True)
class Place:
    """A process among the ranks of its job."""

    rank: int = 0
    local_rank: int = 0
    ranks: int = 1
    nodes: int = 1
    address: str = ""
    """Of rank 0's node."""
    hang_timeout: float | None = None
    broadcast: Callable[[Any], Any] = lambda value: value
    """Gives every rank the value of rank 0, which JSON can carry."""

    @classmethod
    def find(cls) -> Self:
        """By the process group or, before there is one, by the launcher. Every rank has to call it."""
        import torch.distributed as dist

        cluster = Cluster.detect()
        if dist.is_available() and dist.is_initialized():
            rank, ranks = dist.get_rank(), dist.get_world_size()
        elif cluster:
            rank, ranks = cluster.rank, cluster.ranks
        else:
            return cls()
        if ranks == 1:
            return cls()
        gather = gatherer(cluster, "Every rank has to enter its Recorder.")
        # A launcher's count of nodes holds even where they have one name, as containers may.
        nodes = gather([socket.gethostname(), os.environ.get("GROUP_RANK") or os.environ.get("SLURM_NODEID")])
        address = cluster.address if cluster else os.environ.get("MASTER_ADDR", nodes[0][0])
        local_rank, count = nodes[:rank].count(nodes[rank]), len(set(map(tuple, nodes)))
        return cls(rank, local_rank, ranks, count, address, broadcast=lambda value: gather(value)[0])

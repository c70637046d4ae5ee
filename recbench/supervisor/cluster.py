"""Where torchrun or srun has put this process, and how the processes that they started meet."""

import json
import os
import re
import socket
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, Self

from recbench.errors import UsageError

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # SLURM's batch script and salloc's shell are steps too.
_FIRST_SLURM_PORT, _SLURM_PORTS = 15000, 10000
_TIME_TO_MEET = timedelta(minutes=10)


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
        """None if this process has to start the ranks itself, as srun's only task does."""
        try:
            if "TORCHELASTIC_RUN_ID" in variables:  # First, since srun may have started torchrun.
                return cls._of_torchrun(variables)
            in_step = 0 <= int(variables.get("SLURM_STEP_ID", -1)) < _FIRST_SPECIAL_STEP
            return cls._of_srun(variables) if in_step and int(variables["SLURM_STEP_NUM_TASKS"]) > 1 else None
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
        problems, hosts, values = zip(
            *self._gather([problem and str(problem), socket.gethostname(), value]), strict=True
        )
        if problem:
            raise problem
        for rank, theirs in enumerate(problems):
            if theirs:
                raise UsageError(f"Rank {rank} on {hosts[rank]}: {theirs}")
        return values[0]

    def _gather(self, value: Any) -> list[Any]:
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
            # torchrun's store outlives a command, and a restart of its workers.
            prefix = f"recbench/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}"
            prefix += f"/{store.add(f'{prefix}/meetings/{cluster.rank}', 1)}"
            store.set(f"{prefix}/{cluster.rank}", json.dumps(value))
            values = [json.loads(store.get(f"{prefix}/{rank}")) for rank in range(cluster.ranks)]
            # The store may go with the first process that exits.
            if store.add(f"{prefix}/readers", 1) == cluster.ranks:
                store.set(f"{prefix}/read", "")
            if cluster.rank == 0:
                store.wait([f"{prefix}/read"])
        except DistError as error:
            place, cause = f"{cluster.address}, port {cluster.port}", str(error).partition("\n")[0]
            advice = "Start the same command on every node, and check MASTER_ADDR and MASTER_PORT."
            raise UsageError(f"The {cluster.ranks} ranks did not all meet at {place}. {advice} {cause}") from None
        return values

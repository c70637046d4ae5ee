"""Lets launched processes tell each other something before there is a process group, through torch's TCPStore."""

import json
import os
import socket
from datetime import timedelta
from typing import Any

from torch.distributed import DistError, TCPStore

from recbench.errors import UsageError
from recbench.supervisor.cluster import Cluster

_TIMEOUT = timedelta(minutes=10)


class Rendezvous:
    """Under srun, rank 0 hosts the store for as long as this lives, and a process group on that port shares it."""

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._hosts = cluster.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"

    def agree(self, problem: UsageError | None, value: Any = None) -> Any:
        """Rank 0's value, as JSON carries it. If any rank has a problem, all raise it."""
        problems, hosts, values = zip(
            *self._exchange([problem and str(problem), socket.gethostname(), value]), strict=True
        )
        if problem:
            raise problem
        for rank, theirs in enumerate(problems):
            if theirs:
                raise UsageError(f"Rank {rank} on {hosts[rank]}: {theirs}")
        return values[0]

    def _exchange(self, value: Any) -> list[Any]:
        cluster = self._cluster
        try:
            self._store = store = TCPStore(
                cluster.address, cluster.port, None, self._hosts, _TIMEOUT, wait_for_workers=False, multi_tenant=True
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

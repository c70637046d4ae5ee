"""The `recbench run` processes that a launcher has started. Each is the agent of one rank, and rank 0's leads.

All go through the same steps. Without a launcher there is only the leader, which then starts every rank.
"""

import socket
import time
from dataclasses import replace
from typing import Any, Self, TypeVar

from recbench.errors import UsageError
from recbench.supervisor.cluster import Cluster, Rendezvous
from recbench.supervisor.link import LOST, Invitation, Link, accept, connect, invite, listen, node_timeout

Value = TypeVar("Value")

_SECONDS_TO_LEAVE = 60


class AgentLost(Exception):
    """No further run can start."""


class AgentGroup:
    def __init__(self, cluster: Cluster | None = None) -> None:
        self.cluster = cluster
        self.rank = cluster.rank if cluster else 0
        self.links: dict[int, Link] = {}
        """The leader's to all others, and theirs to the leader."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def __enter__(self) -> Self:
        if self.cluster:
            node_timeout()  # A bad setting is refused before anyone waits.
            self._meet(self.cluster)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for link in self.links.values():
            if isinstance(error, UsageError):
                link.send("refusal", str(error) if self.is_leader else f"Rank {self._name()}: {error}")
            elif error:
                link.send("farewell", f"Rank {self._name()} has stopped.")
        # Once one agent exits, torchrun signals the others, and the leader may still be uploading.
        deadline = time.monotonic() + _SECONDS_TO_LEAVE
        while error and not self.is_leader and time.monotonic() < deadline:
            if (message := self.links[0].receive(1)) and message.kind == LOST:
                break
        for link in self.links.values():
            link.close()

    def share(self, value: Value) -> Value:
        """The leader's value, once all have come this far. If one raised a UsageError instead, so do all."""
        self._gather(None)
        return self._spread(value)

    def require_same(self, settings: dict[str, Any]) -> None:
        for rank, theirs in self._gather(settings).items():
            if differing := [name for name in settings | theirs if settings.get(name) != theirs.get(name)]:
                advice = "Give every node the same experiment file, arguments and kind of device."
                raise UsageError(f"Ranks 0 and {rank} differ in {differing[0]}. {advice}")
        self._spread(None)

    def next_ranks(self, ranks: int) -> dict[int, dict[str, str]]:
        """The variables of each rank that this agent starts for a run. Every run meets at a port of its own."""
        with listen(self.cluster.nodes if self.cluster else 1) as free:
            port = free.getsockname()[1]
        port = self.share(port)
        if self.cluster:  # torchrun's store would still hold the keys of the run before.
            return {self.rank: replace(self.cluster, port=port).variables() | {"TORCHELASTIC_USE_AGENT_STORE": "False"}}
        # With these set, Lightning does not launch ranks itself.
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "WORLD_SIZE": str(ranks), "NODE_RANK": "0"}
        return {rank: shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(ranks)}

    def _meet(self, cluster: Cluster) -> None:
        rendezvous, problem = Rendezvous(cluster), cluster.layout_problem()
        if not self.is_leader:
            invitation = Invitation(*rendezvous.exchange(problem)).by_own_route(cluster.address, cluster.nodes)
            self.links = {0: connect(invitation, self.rank)}
            return
        listener, invitation = invite(cluster.address, cluster.nodes)
        rendezvous.exchange(problem, invitation)
        self.links = accept(listener, invitation, cluster.ranks)
        if missing := sorted(set(range(1, cluster.ranks)) - set(self.links)):
            raise UsageError(f"Rank {missing[0]} did not reach rank 0. Nodes must be able to reach any of its ports.")

    def _gather(self, value: Any) -> dict[int, Any]:
        if self.is_leader:
            return {rank: self._receive(rank) for rank in sorted(self.links)}
        self.links[0].send("value", value)
        return {}

    def _spread(self, value: Any) -> Any:
        if not self.is_leader:
            return self._receive(0)
        for link in self.links.values():
            link.send("value", value)
        return value

    def _receive(self, rank: int) -> Any:
        message = self.links[rank].wait_for("value", "refusal", "farewell")
        if message.kind == "refusal":
            raise UsageError(message.body)
        if message.kind != "value":
            raise AgentLost(f"Rank {rank} vanished: {message.body}." if message.kind == LOST else message.body)
        return message.body

    def _name(self) -> str:
        return f"{self.rank} on {socket.gethostname()}"

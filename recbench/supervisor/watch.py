"""Follows one run to its end. Rank 0's watch decides, and each other rank's reports to it.

Another rank sends its files and its state until it is told to stop. It then sends the rest, and rank 0 confirms.
"""

import signal
import socket
import sys
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import Protocol

from recbench.supervisor.link import LOST, Link, Message
from recbench.supervisor.shipping import FILE, FileSender, store_part
from recbench.tracking.disk import DiskFull
from recbench.tracking.failures import Failure, State, find_hang, first_failure, stopped_by
from recbench.tracking.spool import Spool

SECONDS_BETWEEN_POLLS = 0.25
_SECONDS_OF_GRACE = 2  # For the report of a failure's cause, which may come after that of its echo.


class LocalRanks(Protocol):
    def states(self) -> dict[int, State]: ...
    def stop(self) -> None: ...


class Watch(ABC):
    def __init__(self, spool: Spool, rank: int, local: LocalRanks) -> None:
        self.failure: Failure | None = None
        self._spool, self._rank, self._local = spool, rank, local
        self._interruption: Failure | None = None

    def run(self) -> None:
        """Sets `failure`. Even if this is interrupted, the ranks are stopped and their files brought to rank 0."""
        try:
            self.failure = self._wait()
        except BaseException as error:
            self._interruption = self.failure = self._as_failure(error)
            self.failure = self._wait() or self.failure
            raise
        finally:
            self._conclude()

    def _local_states(self) -> dict[int, State]:
        if self._interruption:
            return {self._rank: State(socket.gethostname(), failure=self._interruption)}
        return self._local.states()

    def _as_failure(self, error: BaseException) -> Failure:
        if isinstance(error, Exception):
            return Failure(self._rank, "signal", f"had to be stopped. {error}", time.time())
        return stopped_by(signal.SIGTERM if isinstance(error, SystemExit) else signal.SIGINT, self._rank, time.time())

    @abstractmethod
    def _wait(self) -> Failure | None: ...

    @abstractmethod
    def _conclude(self) -> None: ...


class LeadingWatch(Watch):
    def __init__(
        self, spool: Spool, local: LocalRanks, links: dict[int, Link], ranks: int, hang_timeout: float | None
    ) -> None:
        super().__init__(spool, 0, local)
        self._links, self._hang_timeout = links, hang_timeout
        self._states = dict.fromkeys(range(ranks), State())
        self._awaited = set(links)
        self._progress: list[tuple[int, int | None]] = []
        self._moved = time.monotonic()
        self._disk_full: Failure | None = None

    def _wait(self) -> Failure | None:
        deadline = None
        while deadline is None or time.monotonic() < deadline:
            local = self._local_states()
            self._states |= local
            for rank, state in self._states.items():
                if rank in self._links:
                    self._receive_from(rank)
                elif rank not in local and state.running and not self._interruption:
                    self._fail(rank, "never reached rank 0.", time.time())
            if all(state.finished for state in self._states.values()):
                return None
            if self._failures():
                alone = not self._links and (len(self._states) == 1 or self._interruption)
                deadline = deadline or time.monotonic() + (0 if alone else _SECONDS_OF_GRACE)
            elif hang := self._hang(1):
                return self._with_host(hang)
            time.sleep(SECONDS_BETWEEN_POLLS)
        # A collective's own timeout may have come first.
        return self._with_host(first_failure([*self._failures(), *filter(None, [self._hang(0.5)])]))

    def _conclude(self) -> None:
        for link in self._links.values():
            link.send("stop", self.failure and asdict(self.failure))
        self._local.stop()
        while self._awaited:
            for rank in list(self._awaited):
                self._receive_from(rank)
            time.sleep(0.02)
        self.failure = self.failure or self._disk_full

    def _store(self, rank: int, message: Message) -> None:
        try:
            store_part(self._spool, rank, message)
        except DiskFull as error:
            self._disk_full = self._disk_full or Failure(0, "fault", f"cannot go on. {error}", time.time(), exit_code=2)

    def _receive_from(self, rank: int) -> None:
        link = self._links[rank]
        while rank in self._awaited and (message := link.receive(0)):
            if message.kind == FILE:
                self._store(rank, message)
            elif message.kind == "state":
                if self._states[rank].running:
                    self._states[rank] = _state_from(message)
            elif message.kind == "shipped":
                self._awaited.remove(rank)
                link.send("received", not self._disk_full)
            else:  # The link is lost, or its other end is leaving.
                self._awaited.remove(rank)
                if self._states[rank].running:
                    self._fail(rank, f"vanished: {message.body}.", link.last_heard)
        state = self._states[rank]
        self._states[rank] = replace(state, silence=max(state.silence, time.time() - link.last_heard))

    def _fail(self, rank: int, what: str, when: float) -> None:
        self._states[rank] = replace(self._states[rank], failure=Failure(rank, "fault", what, when))

    def _failures(self) -> list[Failure]:
        return list(filter(None, [self._disk_full, *(state.failure for state in self._states.values())]))

    def _hang(self, share_of_timeout: float) -> Failure | None:
        progress = [(state.row_bytes, state.collectives) for state in self._states.values()]
        if progress != self._progress:
            self._progress, self._moved = progress, time.monotonic()
        still = time.monotonic() - self._moved
        if self._hang_timeout and still >= share_of_timeout * self._hang_timeout:
            return find_hang(self._states, still, time.time())
        return None

    def _with_host(self, failure: Failure) -> Failure:
        return replace(failure, host=self._states[failure.rank].host)


class FollowingWatch(Watch):
    def __init__(self, spool: Spool, rank: int, local: LocalRanks, link: Link) -> None:
        super().__init__(spool, rank, local)
        self._link, self._shipper = link, FileSender(spool, rank, link)
        self._received = False

    def clean_up(self) -> None:
        """For when the rank no longer writes to its spool."""
        if self._received:
            self._spool.remove()
        else:
            print(f"recbench: rank {self._rank}'s rows are kept in {self._spool.path}", file=sys.stderr)

    def _wait(self) -> Failure | None:
        while True:
            state = self._local_states()[self._rank]
            self._shipper.ship()  # In between, so that all of a finished rank's files have been sent.
            self._link.send("state", {**asdict(state), "sent": time.time()})
            message = self._link.receive(SECONDS_BETWEEN_POLLS)
            if message and message.kind == "stop":
                return message.body and Failure(**message.body)
            if message and message.kind == LOST:
                lost = Failure(0, "fault", f"vanished: {message.body}.", self._link.last_heard)
                return first_failure([lost, *filter(None, [state.failure])])

    def _conclude(self) -> None:
        self._local.stop()
        self._shipper.ship()
        self._link.send("shipped")
        self._received = self._link.wait_for("received").body is True


def _state_from(message: Message) -> State:
    fields = dict(message.body)
    ahead = fields.pop("sent") - message.arrived  # The nodes' clocks need not agree.
    if failure := fields.pop("failure"):
        failure = Failure(**failure | {"time": failure["time"] - ahead})
    return State(**fields, failure=failure)

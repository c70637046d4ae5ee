"""Follows one run to its end, however its ranks were started. Rank 0's supervisor decides, and the others report to it.

Another rank's sends its files and its state until it is told to stop. It then sends the rest, and rank 0's confirms.
"""

import signal
import socket
import time
from abc import ABC, abstractmethod
from dataclasses import asdict, replace
from typing import Protocol

from recbench.errors import say
from recbench.supervisor.link import LOST, MOST_BYTES, Link, Message
from recbench.supervisor.rank_status import State, find_hang, stopping_signal
from recbench.tracking.disk import DiskFull, explaining_full_disk
from recbench.tracking.failures import Failure, Kind, end_run, first_failure, stopped_by
from recbench.tracking.spool import Spool

FILE = "file"
SECONDS_BETWEEN_POLLS = 0.25
_SECONDS_OF_GRACE = 2  # For the report of a failure's cause, which may come after the errors that it gave its peers.
_LOG_LINES_SHOWN = 15


class LocalRanks(Protocol):
    """The ranks that a supervisor sees itself: those that a study has started, or the one beside a sidecar."""

    def states(self) -> dict[int, State]: ...

    def stop(self) -> None:
        """The run is over. Their files are sent once more after this."""

    def wait(self, failure: Failure | None) -> None:
        """Returns once they no longer need their spool."""


def supervise(
    spool: Spool, rank: int, ranks: int, local: LocalRanks, links: dict[int, Link], hang_timeout: float | None
) -> Failure | None:
    """Returns the failure that ended the run, if any. Rank 0's spool is then whole and ended, and the others' are gone.

    That holds even if this is interrupted. `links` go from rank 0 to all ranks that it does not see itself, and back.
    """
    if rank:
        return _RankSupervisor(spool, rank, local, links[0]).run()
    return _LeaderSupervisor(spool, local, links, ranks, hang_timeout).run()


class _Supervisor(ABC):
    def __init__(self, spool: Spool, rank: int, local: LocalRanks) -> None:
        self.failure: Failure | None = None
        self._spool, self._rank, self._local = spool, rank, local
        self._interruption: Failure | None = None

    def run(self) -> Failure | None:
        try:
            self.failure = self._watch()
        except BaseException as error:
            self._interruption = self.failure = self._as_failure(error)
            self.failure = self._watch() or self.failure
            if not self._rank and self.failure.kind != Kind.SIGNAL:  # torchrun's answer to another agent's death.
                say(self.failure)
            raise
        finally:
            try:
                self._collect_files()
                self._local.wait(self.failure)
            finally:
                self._close_spool()
        return self.failure

    def _local_states(self) -> dict[int, State]:
        if self._interruption:
            return {self._rank: State(socket.gethostname(), failure=self._interruption)}
        return self._local.states()

    def _as_failure(self, error: BaseException) -> Failure:
        if isinstance(error, Exception):
            return Failure(self._rank, Kind.SIGNAL, f"had to be stopped. {error}", time.time())
        return stopped_by(stopping_signal(error) or signal.SIGINT, self._rank, time.time())

    @abstractmethod
    def _watch(self) -> Failure | None: ...

    @abstractmethod
    def _collect_files(self) -> None: ...

    @abstractmethod
    def _close_spool(self) -> None: ...


class _LeaderSupervisor(_Supervisor):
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

    def _watch(self) -> Failure | None:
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

    def _collect_files(self) -> None:
        for link in self._links.values():
            link.send("stop", self.failure and asdict(self.failure))
        self._local.stop()
        while self._awaited:
            for rank in list(self._awaited):
                self._receive_from(rank)
            time.sleep(0.02)
        self.failure = self.failure or self._disk_full

    def _close_spool(self) -> None:
        self.failure = self.failure and self._with_log(self.failure)
        end_run(self._spool, self.failure)

    def _store(self, rank: int, message: Message) -> None:
        try:
            store_part(self._spool, rank, message)
        except DiskFull as error:
            full = Failure(0, Kind.FAULT, f"cannot go on. {error}", time.time(), exit_code=2)
            self._disk_full = self._disk_full or full

    def _receive_from(self, rank: int) -> None:
        link = self._links[rank]
        while rank in self._awaited and (message := link.receive(0)):
            if message.kind == FILE:
                self._store(rank, message)
            elif message.kind == "state":
                if self._states[rank].running:
                    self._states[rank] = _state_from(message)
            elif message.kind == "sent all":
                self._awaited.remove(rank)
                link.send("received", not self._disk_full)
            else:  # The link is lost, or its other end is leaving.
                self._awaited.remove(rank)
                if self._states[rank].running:
                    self._fail(rank, f"vanished: {message.body}.", link.last_heard)
        state = self._states[rank]
        self._states[rank] = replace(state, silence=max(state.silence, time.time() - link.last_heard))

    def _fail(self, rank: int, what: str, when: float) -> None:
        self._states[rank] = replace(self._states[rank], failure=Failure(rank, Kind.FAULT, what, when))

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
        state = self._states.get(failure.rank)  # A command's ranks are not watched one by one.
        return replace(failure, host=state.host) if state else failure

    def _with_log(self, failure: Failure) -> Failure:
        """For a rank that left no traceback."""
        log = self._spool.log_file(failure.rank)
        if failure.detail or failure.kind == Kind.SIGNAL or failure.exit_code == 2 or not log.exists():
            return failure
        tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
        return replace(failure, detail="\n".join([f"The run's artifact {log.name} ends:", *tail]) if tail else "")


class _RankSupervisor(_Supervisor):
    def __init__(self, spool: Spool, rank: int, local: LocalRanks, link: Link) -> None:
        super().__init__(spool, rank, local)
        self._link, self._sender = link, FileSender(spool, rank, link)
        self._received = False

    def _watch(self) -> Failure | None:
        while True:
            state = self._local_states()[self._rank]
            self._sender.send_new()  # In between, so that all of a finished rank's files have been sent.
            self._link.send("state", {**asdict(state), "sent": time.time()})
            message = self._link.receive(SECONDS_BETWEEN_POLLS)
            if message and message.kind == "stop":
                return message.body and Failure(**message.body)
            if message and message.kind == LOST:
                lost = Failure(0, Kind.FAULT, f"vanished: {message.body}.", self._link.last_heard)
                return first_failure([lost, *filter(None, [state.failure])])

    def _collect_files(self) -> None:
        self._local.stop()
        self._sender.send_new()
        self._link.send("sent all")
        self._received = self._link.wait_for("received").body is True

    def _close_spool(self) -> None:
        if self._received:
            self._spool.remove()
        else:
            say(f"rank {self._rank}'s rows are kept in {self._spool.path}")


class FileSender:
    """Sends a rank's files to rank 0 as they grow. It names a kind of file, never a path."""

    def __init__(self, spool: Spool, rank: int, link: Link) -> None:
        self._files, self._link = spool.rank_files(rank), link
        self._sent = dict.fromkeys(self._files, 0)

    def send_new(self) -> None:
        for kind, path in self._files.items():
            if not path.exists():
                continue
            with path.open("rb") as file:
                file.seek(self._sent[kind])
                while data := file.read(MOST_BYTES):
                    self._link.send(FILE, [kind, self._sent[kind]], data)
                    self._sent[kind] += len(data)


def store_part(spool: Spool, rank: int, message: Message) -> None:
    """A part that does not follow on from the file's end is dropped, as one that is sent twice would be."""
    kind, position = message.body
    if path := spool.rank_files(rank).get(kind):
        with explaining_full_disk(path):
            path.parent.mkdir(exist_ok=True)
            with path.open("ab") as file:
                if file.tell() == position:
                    file.write(message.data)


def _state_from(message: Message) -> State:
    fields = dict(message.body)
    ahead = fields.pop("sent") - message.arrived  # The nodes' clocks need not agree.
    if failure := fields.pop("failure"):
        failure = Failure(**failure | {"time": failure["time"] - ahead})
    return State(**fields, failure=failure)

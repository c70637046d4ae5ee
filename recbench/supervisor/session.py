"""Who owns a run: who makes its spool, supervises its ranks and has it uploaded. A rank's recorder asks its session."""

import os
import signal
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

from recbench.records import RunRecord, Status
from recbench.supervisor.link import invite, node_timeout
from recbench.supervisor.rank_status import serve_stack_dumps
from recbench.supervisor.sidecar import Settings, SidecarClient
from recbench.tracking.disk import Lock
from recbench.tracking.location import spool_root
from recbench.tracking.spool import Spool
from recbench.tracking.uploader import UploaderProcess, upload_timeout


@dataclass(frozen=True)
class Place:
    """A process among the ranks of its job."""

    rank: int
    local_rank: int
    ranks: int
    nodes: int
    address: str
    """Of rank 0's node."""
    hang_timeout: float | None
    broadcast: Callable[[Any], Any]
    """Gives every rank the value of rank 0."""


@dataclass(kw_only=True)
class RunSession(ABC):
    """Every rank calls `open`, `start` and `close`, once for each run."""

    ends_job: bool = field(default=False, init=False)
    """Whether, from `start` to `close`, the session ends every rank's process once one has failed."""
    _lock: Lock | None = field(default=None, init=False)

    @abstractmethod
    def open(self, place: Place, uri: str) -> Spool:
        """The spool that this rank writes to."""

    def describe(self, spool: Spool, record: RunRecord) -> None:
        """On rank 0, before `start`."""
        spool.write_record(record)

    @abstractmethod
    def start(self, place: Place, uri: str) -> None:
        """Starts whatever watches the run."""

    @abstractmethod
    def close(self, status: Status) -> None: ...

    def take_over_sigterm(self) -> None:
        """Lightning's handler starts a collective, which the other ranks do not expect."""
        if self.ends_job:
            signal.signal(signal.SIGTERM, self._on_sigterm)

    def _on_sigterm(self, *_: object) -> None:
        if self.ends_job:  # Once the run is over, its upload must not be cut short.
            sys.exit(128 + signal.SIGTERM)


@dataclass
class StudySession(RunSession):
    """Of a rank that a study has started. The study owns the spool, and so does all but write to it."""

    spool: Spool

    def open(self, place: Place, uri: str) -> Spool:
        self._lock = self.spool.create()
        return self.spool

    def describe(self, spool: Spool, record: RunRecord) -> None:
        if spool.record_file.exists():
            named = spool.read_record()
            record.experiment, record.name = named.experiment, named.name
        super().describe(spool, record)

    def start(self, place: Place, uri: str) -> None:
        pass

    def close(self, status: Status) -> None:
        with self._lock or nullcontext():
            self._lock = None


@dataclass(kw_only=True)
class StandaloneSession(RunSession):
    """Of a run that nothing else watches: `recbench fit`, or a user's own script.

    Each rank gets a sidecar if its files have to reach another node, or if its job may have to be ended. Otherwise
    the ranks share a spool, and rank 0 has it uploaded.
    """

    ends_failed_job: bool = False
    """A user's own script is left to end as it would without us."""
    _spool: Spool | None = field(default=None, init=False)
    _sidecar: SidecarClient | None = field(default=None, init=False)
    _uploader: UploaderProcess | None = field(default=None, init=False)

    def open(self, place: Place, uri: str) -> Spool:
        upload_timeout(uri)  # A bad setting is refused before training, not after it.
        spool = place.broadcast(Spool.new(uri))
        if place.rank and self._needs_sidecars(place):  # Its own, whether or not it shares a file system with rank 0.
            spool = Spool(spool_root(uri) / spool.path.name).for_rank(place.rank)
        self._spool, self._lock = spool, spool.create()
        if not place.rank:
            spool.address_to(uri)
        return spool

    def start(self, place: Place, uri: str) -> None:
        assert self._spool is not None
        if self._needs_sidecars(place):
            self._start_sidecar(self._spool, place, uri)
        elif not place.rank:
            self._uploader = UploaderProcess(self._spool, uri)

    def close(self, status: Status) -> None:
        spool, lock, sidecar, uploader = self._spool, self._lock, self._sidecar, self._uploader
        self._spool = self._lock = self._sidecar = self._uploader = None
        sidecar_ends_us, self.ends_job = self.ends_job and status != "FINISHED", False
        try:
            with lock or nullcontext():
                if sidecar and not sidecar_ends_us:
                    sidecar.finish()
                if spool and uploader:
                    spool.end(status)
        finally:
            if uploader:
                uploader.wait()

    def _needs_sidecars(self, place: Place) -> bool:
        return place.ranks > 1 and (place.nodes > 1 or self.ends_failed_job)

    def _start_sidecar(self, spool: Spool, place: Place, uri: str) -> None:
        node_timeout()  # A bad setting is refused here, where it can be raised.
        listener, invitation = (None, None) if place.rank else invite(place.address, place.nodes)
        settings = Settings(
            str(spool.path),
            uri,
            os.getpid(),
            place.rank,
            place.local_rank,
            place.ranks,
            place.broadcast(invitation),
            listener.fileno() if listener else None,
            self.ends_failed_job,
            place.hang_timeout if self.ends_failed_job else None,
        )
        with listener or nullcontext():
            self._sidecar, self.ends_job = SidecarClient(settings), self.ends_failed_job
        if self.ends_job:
            serve_stack_dumps(spool, place.rank)
            self.take_over_sigterm()

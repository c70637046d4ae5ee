"""Who owns a run: who makes its spool, supervises its ranks and has it uploaded. A rank's recorder asks its session."""

import json
import os
import signal
import sys
import time
from abc import ABC, abstractmethod
from contextlib import nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import ClassVar

from recbench.records import RunRecord, Status
from recbench.supervisor.cluster import Place
from recbench.supervisor.link import Invitation, invite, node_timeout
from recbench.supervisor.rank_status import serve_stack_dumps
from recbench.supervisor.sidecar import Settings, SidecarClient
from recbench.tracking.disk import Lock, is_held
from recbench.tracking.failures import written_failure
from recbench.tracking.location import spool_root
from recbench.tracking.spool import Spool
from recbench.tracking.uploader import UploaderProcess, upload_timeout

STUDY_VARIABLE = "RECBENCH_STUDY"
"""How a study tells its command of the run: JSON with the `spool`, and the settings under `perf`."""


@dataclass(kw_only=True)
class RunSession(ABC):
    """Every rank calls `open`, `start` and `close`, once for each run."""

    in_study: ClassVar[bool] = False
    """Whether a study has made the run. No run of the user's own then takes its place."""
    perf: dict[str, int] = field(default_factory=dict)
    """Settings that win over the recorder's own."""
    ends_job: bool = field(default=False, init=False)
    """Whether, from `start` to `close`, the session ends every rank's process once one has failed."""
    _lock: Lock | None = field(default=None, init=False)

    @abstractmethod
    def open(self, place: Place, uri: str) -> Spool:
        """The spool that this rank writes to."""

    def describe(self, spool: Spool, record: RunRecord) -> None:
        """On rank 0, before `start`."""
        if self.in_study and spool.record_file.exists():
            named = spool.read_record()
            record.experiment, record.name = named.experiment, named.name
            record.params |= named.params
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
    """Of a rank that a study has forked. The study owns the spool, and so does all but write to it."""

    in_study = True
    spool: Spool

    def open(self, place: Place, uri: str) -> Spool:
        self._lock = self.spool.create()
        return self.spool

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
    _training: Lock | None = field(default=None, init=False)
    _sidecar: SidecarClient | None = field(default=None, init=False)
    _uploader: UploaderProcess | None = field(default=None, init=False)

    def open(self, place: Place, uri: str) -> Spool:
        upload_timeout(uri)  # A bad setting is refused before training, not after it.
        spool = Spool(Path(place.broadcast(None if place.rank else str(self._new_spool(uri).path))))
        if place.rank and self._needs_sidecars(place):  # Its own, whether or not it shares a file system with rank 0.
            spool = Spool(spool_root(uri) / spool.path.name).for_rank(place.rank)
        self._spool, self._lock = spool, spool.create()
        self._training = Lock.shared(spool.training_lock)
        if not place.rank and not self.in_study:
            spool.address_to(uri)
        return spool

    def start(self, place: Place, uri: str) -> None:
        assert self._spool is not None
        if self._needs_sidecars(place):
            self._start_sidecar(self._spool, place, uri)
        elif not place.rank and not self.in_study:
            self._uploader = UploaderProcess(self._spool, uri)

    def close(self, status: Status) -> None:
        spool, lock, sidecar, uploader = self._spool, self._lock, self._sidecar, self._uploader
        training, self._training = self._training, None
        self._spool = self._lock = self._sidecar = self._uploader = None
        sidecar_ends_us, self.ends_job = self.ends_job and status != "FINISHED", False
        try:
            with lock or nullcontext():
                if training:
                    training.close()
                if sidecar and not sidecar_ends_us:
                    sidecar.finish()
                if spool and uploader:
                    spool.end(_status_of_all_ranks(spool) if status == "FINISHED" else status)
        finally:
            if uploader:
                uploader.wait()

    def _new_spool(self, uri: str) -> Spool:
        return Spool.new(uri)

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
            Invitation(*place.broadcast(invitation)).by_own_route(place.address, place.nodes),
            listener.fileno() if listener else None,
            self.ends_failed_job,
            place.hang_timeout if self.ends_failed_job else None,
        )
        with listener or nullcontext():
            self._sidecar, self.ends_job = SidecarClient(settings), self.ends_failed_job
        if self.ends_job:
            serve_stack_dumps(spool, place.rank)
            self.take_over_sigterm()


@dataclass(kw_only=True)
class CommandSession(StandaloneSession):
    """Of a script that a study's `command` has started. The study makes the spool, and ends and uploads it."""

    in_study = True
    spool: Spool

    def start(self, place: Place, uri: str) -> None:
        super().start(place, uri)
        serve_stack_dumps(self._spool or self.spool, place.rank)

    def _new_spool(self, uri: str) -> Spool:
        return self.spool


def own_session(ends_failed_job: bool = False) -> RunSession:
    """For a process that recbench has not forked."""
    if STUDY_VARIABLE not in os.environ:
        return StandaloneSession(ends_failed_job=ends_failed_job)
    study = json.loads(os.environ[STUDY_VARIABLE])
    return CommandSession(spool=Spool(Path(study["spool"])), perf=study["perf"], ends_failed_job=ends_failed_job)


def _status_of_all_ranks(spool: Spool) -> Status:
    """Waits for the other ranks. Unlike a barrier, a lock does not wait for one that has died."""
    while is_held(spool.training_lock):
        time.sleep(0.02)
    failure = written_failure(spool)
    return failure.status if failure else "FINISHED"

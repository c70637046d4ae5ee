"""The process that supervises one rank which a launcher has started, and the rank's handle on it.

It outlives its rank. Its settings are a line on stdin, and a second line says that the rank is done. On stdout, it
writes an empty line once it has started, and then the rank's exit code if the job is to end.
"""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from recbench.errors import UsageError, say
from recbench.supervisor.link import Invitation, Link, accept, connect
from recbench.supervisor.rank_status import RankProbe, State
from recbench.supervisor.supervise import SECONDS_BETWEEN_POLLS, supervise
from recbench.tracking.disk import DiskFull
from recbench.tracking.failures import Failure, Kind, is_out_of_memory
from recbench.tracking.location import helper_variables
from recbench.tracking.spool import Spool
from recbench.tracking.uploader import UploaderProcess

_SECONDS_BETWEEN_CENSUSES = 2
_SECONDS_TO_EXIT = 3
_DEATH = "died without a Python error, as after SIGKILL, a crash or running out of host memory."


@dataclass(frozen=True)
class Settings:
    spool: str
    uri: str
    pid: int
    rank: int
    local_rank: int
    ranks: int
    invitation: Invitation
    listener: int | None
    """Rank 0's socket, as a file descriptor."""
    ends_job: bool
    """Whether any rank's failure ends this rank's process."""
    hang_timeout: float | None


class SidecarClient:
    """In the rank. It starts the sidecar."""

    def __init__(self, settings: Settings) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=helper_variables(),
            pass_fds=[] if settings.listener is None else [settings.listener],
            start_new_session=True,  # Launchers signal a rank's whole process group.
        )
        self._tell(json.dumps(asdict(settings)))  # Not as arguments, which other users can read.
        assert self._process.stdout is not None
        self._process.stdout.readline()  # Until it has started, it takes a core from the first steps.
        if settings.ends_job:
            # Not a daemon: a rank that has failed stays until the rows are safe.
            threading.Thread(target=self._exit_when_told, name="recbench-exit").start()

    def finish(self) -> None:
        """Says that the rank is done, and waits until its rows are safe."""
        self._tell("")
        self._process.wait()

    def _tell(self, line: str) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # It has ended, and said why.
            self._process.stdin.write(f"{line}\n".encode())

    def _exit_when_told(self) -> None:
        """Without cleaning up, as other threads may be in collectives that will never end."""
        assert self._process.stdout is not None
        if exit_code := self._process.stdout.read(8):
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(int(exit_code))


class _Rank:
    """In the sidecar: its parent, as `supervise` sees it."""

    def __init__(self, settings: Settings) -> None:
        self.links: dict[int, Link] = {}
        self.failure: Failure | None = None
        self._settings = settings
        self._probe = RankProbe(Spool(Path(settings.spool)), settings.rank, settings.hang_timeout)
        self._done = False
        self._descendants: set[psutil.Process] = set()
        self._counted = 0.0

    def connect(self) -> None:
        settings = self._settings
        if settings.rank:
            self.links = {0: connect(settings.invitation, settings.rank)}
        else:
            self.links = accept(socket.socket(fileno=settings.listener), settings.invitation, settings.ranks)

    def states(self) -> dict[int, State]:
        if self._settings.ends_job and time.monotonic() - self._counted > _SECONDS_BETWEEN_CENSUSES:
            self._count_descendants()  # Once the rank is dead, they cannot be traced to it.
        alive = self._alive()
        done = self._is_done()
        return {self._settings.rank: self._probe.state(done, None if alive or done else _DEATH)}

    def stop(self) -> None:
        """Not yet. A launcher that sees a rank exit may kill the upload."""

    def wait(self, failure: Failure | None) -> None:
        self.failure, settings = failure, self._settings
        if failure and settings.local_rank == 0:  # Once for each node's log.
            say(failure.headline if settings.rank or is_out_of_memory(failure.what) else failure)
        # A user's own program goes on as it would without us, and writes to its spool until it is done.
        while not settings.ends_job and self._alive() and not self._is_done():
            time.sleep(SECONDS_BETWEEN_POLLS)
        if failure and settings.ends_job and settings.rank:
            self.links[0].wait_for()  # Rank 0 closes it after the upload.

    def end(self, exit_code: int) -> None:
        self._count_descendants()
        for process in self._descendants:
            with suppress(psutil.Error):
                process.kill()
        with suppress(OSError):
            os.write(sys.stdout.fileno(), str(exit_code).encode())
        deadline = time.monotonic() + _SECONDS_TO_EXIT
        while self._alive() and time.monotonic() < deadline:
            time.sleep(0.01)
        if self._alive():
            os.kill(self._settings.pid, signal.SIGKILL)

    def _alive(self) -> bool:
        return os.getppid() == self._settings.pid

    def _is_done(self) -> bool:
        if not self._done and select.select([0], [], [], 0)[0]:
            self._done = bool(os.read(0, 1))
        return self._done

    def _count_descendants(self) -> None:
        """Sidecars and uploaders have sessions of their own, and end by themselves."""
        self._counted = time.monotonic()
        self._descendants = set(filter(psutil.Process.is_running, self._descendants))
        with suppress(psutil.Error, ProcessLookupError):
            session = os.getsid(self._settings.pid)
            for process in psutil.Process(self._settings.pid).children(recursive=True) if self._alive() else []:
                with suppress(ProcessLookupError):
                    if os.getsid(process.pid) == session:
                        self._descendants.add(process)


def _run(settings: Settings, spool: Spool, rank: _Rank) -> None:
    uploader = None if settings.rank else UploaderProcess(spool, settings.uri)
    with suppress(OSError):  # The rank waits for this line, unless it has died.
        os.write(sys.stdout.fileno(), b"\n")
    try:
        rank.connect()
    except UsageError as error:
        say(f"{error} Its rows stay in {spool.path}")
        rank.failure = Failure(settings.rank, Kind.FAULT, "never reached rank 0.", time.time(), exit_code=2)
        return
    try:
        supervise(spool, settings.rank, settings.ranks, rank, rank.links, settings.hang_timeout)
        if uploader:
            uploader.wait()
    except DiskFull as error:
        say(error)
    for link in rank.links.values():
        link.close()


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM signals every process, and the rows have yet to be saved.
    line = b""
    while (byte := os.read(0, 1)) not in (b"\n", b""):  # Unbuffered, so that the second line is left to `select`.
        line += byte
    fields = json.loads(line)
    settings = Settings(**fields | {"invitation": Invitation(*fields["invitation"])})
    spool, rank = Spool(Path(settings.spool)), _Rank(settings)
    with spool.create():  # The run is alive for as long as its rows may still arrive.
        _run(settings, spool, rank)
    if rank.failure and settings.ends_job:
        rank.end(rank.failure.exit_code)


if __name__ == "__main__":
    main()

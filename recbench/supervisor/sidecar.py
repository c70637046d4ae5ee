"""The process that watches one rank of a `fit`, and outlives it. `monitor/watched.py` starts it.

Its settings are a line on stdin, and a second line says that the rank is done. If the job is to end, it writes the
rank's exit code to stdout.
"""

import json
import os
import select
import signal
import socket
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from recbench.errors import UsageError
from recbench.supervisor.link import accept, connect
from recbench.supervisor.probe import RankProbe
from recbench.supervisor.watch import SECONDS_BETWEEN_POLLS, FollowingWatch, LeadingWatch
from recbench.tracking.disk import DiskFull
from recbench.tracking.ending import end_run
from recbench.tracking.failures import Failure, State
from recbench.tracking.spool import Spool
from recbench.tracking.uploader import BackgroundUpload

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
    address: str
    port: int
    token: str
    listener: int | None
    """Rank 0's socket, as a file descriptor."""
    ends_job: bool
    hang_timeout: float | None


class _Rank:
    """This process's parent."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._probe = RankProbe(Spool(Path(settings.spool)), settings.rank, settings.hang_timeout)
        self._done = False
        self._descendants: set[psutil.Process] = set()
        self._counted = 0.0

    def states(self) -> dict[int, State]:
        if self._settings.ends_job and time.monotonic() - self._counted > _SECONDS_BETWEEN_CENSUSES:
            self._count_descendants()  # Once the rank is dead, they cannot be traced to it.
        alive = self._alive()
        done = self._is_done()
        return {self._settings.rank: self._probe.state(done, None if alive or done else _DEATH)}

    def stop(self) -> None:
        """Not yet. A launcher that sees a rank exit may kill the upload."""

    def let_finish(self) -> None:
        """A user's own program goes on as it would without us, and writes to its spool until it is done."""
        while not self._settings.ends_job and self._alive() and not self._is_done():
            time.sleep(SECONDS_BETWEEN_POLLS)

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
        """Watchers and uploaders have sessions of their own, and end by themselves."""
        self._counted = time.monotonic()
        self._descendants = set(filter(psutil.Process.is_running, self._descendants))
        with suppress(psutil.Error, ProcessLookupError):
            session = os.getsid(self._settings.pid)
            for process in psutil.Process(self._settings.pid).children(recursive=True) if self._alive() else []:
                with suppress(ProcessLookupError):
                    if os.getsid(process.pid) == session:
                        self._descendants.add(process)


def _lead(settings: Settings, spool: Spool, rank: _Rank) -> Failure | None:
    upload = BackgroundUpload(spool, settings.uri)
    links = accept(socket.socket(fileno=settings.listener), settings.token, settings.ranks)
    watch = LeadingWatch(spool, rank, links, settings.ranks, settings.hang_timeout)
    watch.run()
    if watch.failure:
        _say(watch.failure)
    rank.let_finish()
    try:
        end_run(spool, watch.failure)
        upload.finish()
    except DiskFull as error:
        _say(error)
    for link in links.values():
        link.close()
    return watch.failure


def _follow(settings: Settings, spool: Spool, rank: _Rank) -> Failure | None:
    try:
        link = connect(settings.address, settings.port, settings.token, settings.rank)
    except UsageError as error:
        _say(f"{error} Its rows stay in {spool.path}")
        return Failure(settings.rank, "fault", "never reached rank 0.", time.time(), exit_code=2)
    watch = FollowingWatch(spool, settings.rank, rank, link)
    watch.run()
    if watch.failure and settings.local_rank == 0:  # Once for each node's log.
        _say(watch.failure.headline)
    rank.let_finish()
    if watch.failure and settings.ends_job:
        link.wait_for()  # Rank 0 closes it after the upload.
    link.close()
    watch.clean_up()
    return watch.failure


def _say(words: object) -> None:
    with suppress(OSError):  # The terminal may have gone with the rank.
        print(f"recbench: {words}", file=sys.stderr)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM signals every process, and the rows have yet to be saved.
    line = b""
    while (byte := os.read(0, 1)) not in (b"\n", b""):  # Unbuffered, so that the second line is left to `select`.
        line += byte
    settings = Settings(**json.loads(line))
    rank = _Rank(settings)
    spool = Spool(Path(settings.spool))
    with spool.create():  # The run is alive for as long as its rows may still arrive.
        failure = (_follow if settings.rank else _lead)(settings, spool, rank)
    if failure and settings.ends_job:
        rank.end(failure.exit_code)


if __name__ == "__main__":
    main()

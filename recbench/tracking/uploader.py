"""The process that uploads a run while it trains. A thread would stall steps through the GIL."""

import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from recbench.tracking.delivery import cause_of, deliver, no_answer, open_store, sync_command, upload_timeout
from recbench.tracking.ending import settle
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Flusher, Spool

_SECONDS_BETWEEN_PUSHES, _SECONDS_BETWEEN_LOOKS = 10, 0.2


class BackgroundUpload:
    """The training process's handle on the uploader."""

    def __init__(self, spool: Spool, uri: str) -> None:
        self._spool, self._uri = spool, uri
        self._process = self._start()

    def finish(self) -> None:
        """For when the spool is ended, or no longer locked by any writer. The uploader bounds the wait."""
        if self._process.wait() < 0 and self._start().wait() < 0:  # If it was killed, another does its work.
            _say_kept(self._spool, self._uri, "Its process was killed.")

    def _start(self) -> subprocess.Popen:
        return subprocess.Popen(
            [sys.executable, "-m", __name__, str(self._spool.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            # The URI may hold credentials, so it stays out of the command line and the spool.
            env=helper_variables() | {"MLFLOW_TRACKING_URI": self._uri},
            start_new_session=True,  # Ctrl-C stops the training, not its upload.
        )


def helper_variables() -> dict[str, str]:
    """For a process that has to import this recbench, installed or not."""
    search_path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


class _Sender(threading.Thread):
    """A thread, so that the process can leave while a request hangs."""

    def __init__(self, spool: Spool, uri: str) -> None:
        super().__init__(daemon=True)
        self.run_is_over = threading.Event()
        self.problem: str | None = None
        self._spool, self._uri = spool, uri

    def run(self) -> None:
        upload = None
        # Nothing at first, so that a short run is over before MLflow's import competes with it for the CPU.
        while not self.run_is_over.wait(_SECONDS_BETWEEN_PUSHES):
            with suppress(Exception):  # The next push sends it again, and the last reports what fails.
                from recbench.tracking.upload import Upload

                upload = upload or Upload(open_store(self._uri), self._spool)
                upload.push()
        if upload:
            with suppress(Exception):  # Its run may have been deleted, or lost in a restart.
                settle(self._spool)
                upload.finish()
                return
        try:
            deliver(open_store(self._uri), self._spool)
        except Exception as error:
            self.problem = cause_of(error, self._uri)


def _wait_for_end(spool: Spool) -> None:
    flusher = Flusher(spool)
    with suppress(OSError, ValueError):  # The upload reports a spool that cannot be read.
        while spool.is_written() and spool.read_record().status == "RUNNING":
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            flusher.poll()


def _say_kept(spool: Spool, uri: str, problem: str) -> None:
    kept = f"The run is kept in {spool.path}. To upload it later: {sync_command(uri)}"
    with suppress(OSError):  # The terminal may have gone with the trainer.
        print(f"recbench: the upload failed. {problem}\n{kept}", file=sys.stderr, flush=True)


def _follow(spool: Spool, uri: str) -> int:
    if not spool.claim() or not spool.exists():  # `recbench sync` was sooner.
        return 0
    sender = _Sender(spool, uri)
    sender.start()
    _wait_for_end(spool)
    sender.run_is_over.set()
    import recbench.tracking.upload  # noqa: F401  The time that this takes is not the server's.

    sender.join(upload_timeout(uri))
    if problem := no_answer(uri) if sender.is_alive() else sender.problem:
        _say_kept(spool, uri, problem)
    return 1 if problem else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM signals every process. This one ends soon after its run.
    os.nice(10)
    os._exit(_follow(Spool(Path(sys.argv[1])), tracking_uri()))

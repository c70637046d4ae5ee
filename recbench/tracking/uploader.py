"""Takes spools to their store, which may be slow, absent or broken."""

import logging
import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal, NamedTuple

from recbench.credentials import hide
from recbench.errors import UsageError
from recbench.tracking.disk import Lock, as_disk_full
from recbench.tracking.ending import finalize_spool
from recbench.tracking.location import spool_root, sqlite_file, tracking_uri, without_credentials
from recbench.tracking.spool import REMOVED, Flusher, Spool, all_spools, spool_folders

if TYPE_CHECKING:
    from recbench.tracking.store import MlflowStore

_DEFAULT_UPLOAD_TIMEOUT = 60
_MOST_CAUSE_CHARACTERS = 500
_SECONDS_BETWEEN_PUSHES, _SECONDS_BETWEEN_LOOKS = 10, 0.2


def upload_timeout(uri: str) -> float | None:
    """Seconds for which the end of a run or a study waits for a store. A file here is waited for."""
    setting = os.environ.get("RECBENCH_UPLOAD_TIMEOUT", _DEFAULT_UPLOAD_TIMEOUT)
    with suppress(ValueError):
        if 0 <= float(setting) < math.inf:
            return None if sqlite_file(uri) else min(float(setting), threading.TIMEOUT_MAX)
    raise UsageError(f"RECBENCH_UPLOAD_TIMEOUT is a number of seconds, not {setting!r}.")


def sync_command(uri: str) -> str:
    database = sqlite_file(uri)
    if database and database.resolve() == Path("mlruns/mlflow.db").resolve():
        return "recbench sync"
    return f"MLFLOW_TRACKING_URI={shlex.quote(without_credentials(uri))} recbench sync"


def cause_of(error: Exception, uri: str) -> str:
    """In a line, and without credentials. A database's errors go on to quote their whole statement."""
    if "database or disk is full" in str(error):
        return f"The disk of {without_credentials(uri)} is full. Free some space."
    words = hide(str(as_disk_full(error, "a file") or error), uri)
    return words.strip().partition("\n")[0][:_MOST_CAUSE_CHARACTERS] or type(error).__name__


def no_answer(uri: str) -> str:
    return f"{without_credentials(uri)} took longer than RECBENCH_UPLOAD_TIMEOUT, {upload_timeout(uri):g} s."


def open_store(uri: str) -> "MlflowStore":
    from recbench.tracking.store import MlflowStore  # Late, so that MLflow's import does not delay training.

    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")  # The default is two minutes for each try.
    logging.getLogger("mlflow.store.db.utils").addFilter(_has_no_traceback)
    return MlflowStore(uri)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """MLflow logs a database's errors before it raises them."""
    return not record.exc_info


def deliver(store: "MlflowStore", spool: Spool) -> str:
    """Uploads and removes a spool that the caller has claimed. Returns its run's id."""
    from recbench.tracking.mlflow_run import RunWriter

    finalize_spool(spool)
    upload = RunWriter(store, spool)
    upload.finish()
    return upload.run_id


class UploadQueue:
    """Uploads in a thread, so that its owner need not wait for a server. What fails is tried again with the next."""

    def __init__(self, uri: str) -> None:
        self.uri = uri
        self.run_ids: dict[Spool, str] = {}
        self.waiting: dict[Spool, Lock] = {}
        self.problem: str | None = None
        """Why the last try left spools waiting."""
        self._timeout = upload_timeout(uri)
        self._tries: SimpleQueue[threading.Event] = SimpleQueue()
        threading.Thread(target=self._serve, name="recbench-upload", daemon=True).start()

    def add(self, spool: Spool, claim: Lock, seconds: float) -> None:
        """Waits up to `seconds` for a server, unless that has already fallen behind."""
        behind = bool(self.waiting)
        self.waiting[spool] = claim
        self._try().wait(None if self._timeout is None else 0 if behind else seconds)

    def drain(self) -> bool:
        """Returns whether all is uploaded. The wait is bounded."""
        if self.waiting and not self._try().wait(self._timeout):
            self.problem = self.problem or no_answer(self.uri)
        return not self.waiting

    def kept(self) -> str:
        """What to tell of the spools that are waiting."""
        kept = f"{len(self.waiting)} run(s) are kept in {spool_root(self.uri)}"
        return f"The upload failed. {self.problem}\n{kept}. To upload them later: {sync_command(self.uri)}"

    def _try(self) -> threading.Event:
        self._tries.put(done := threading.Event())
        return done

    def _serve(self) -> None:
        while True:
            tries = [self._tries.get()]
            while not self._tries.empty():
                tries.append(self._tries.get())
            self._upload_all()
            for done in tries:
                done.set()

    def _upload_all(self) -> None:
        store = None
        for spool in list(self.waiting):
            try:
                store = store or open_store(self.uri)
                self.run_ids[spool] = deliver(store, spool)
                self.waiting.pop(spool).close()
            except Exception as error:  # Each kind of store raises its own.
                self.problem = cause_of(error, self.uri)
                if not store:
                    return
        if not self.waiting:
            self.problem = None


class Synced(NamedTuple):
    result: Literal["uploaded", "alive", "kept"]
    sentence: str


class Sync:
    def __init__(self, uri: str, redirect: bool = False) -> None:
        """With `redirect`, it also takes the spools that are meant for other stores."""
        self._uri, self._redirect = uri, redirect

    def all(self) -> Iterator[Synced]:
        """Oldest first. What is wrong with one spool does not stop the others."""
        for folder in spool_folders(self._uri):
            for half_deleted in folder.glob(f"*{REMOVED}"):
                shutil.rmtree(half_deleted, ignore_errors=True)
        for spool in sorted(all_spools(self._uri), key=_start_time):
            try:
                if synced := self._one(spool):
                    yield synced
            except Exception as error:
                yield Synced("kept", f"{spool.path} is not uploaded. {cause_of(error, self._uri)}")

    def _one(self, spool: Spool) -> Synced | None:
        claim = None if spool.is_written() else spool.claim()
        if not claim:
            return Synced("alive", f"{spool.path} is left alone, as its run is alive.") if spool.exists() else None
        with claim:
            if not spool.exists():
                return None
            if not spool.record_file.exists():
                _discard_if_empty(spool)
                return None
            record = spool.read_record()
            if not spool.is_meant_for(self._uri):
                self._readdress(spool)
            if isinstance(self._store, Exception):
                raise self._store
            run_id = deliver(self._store, spool)
        run = self._store.client.get_run(run_id).info
        return Synced("uploaded", f"{record.experiment}/{run.run_name} ({run_id}): {run.status}")

    def _readdress(self, spool: Spool) -> None:
        if not self._redirect:
            meant = spool.store()
            advice = f"It is meant for another store: run `{sync_command(meant)}`" if meant else "It names no store"
            raise UsageError(f"{advice}. To put it in this one, add --redirect.")
        record = spool.read_record()
        record.logger_run_id = None
        spool.write_record(record)
        spool.address_to(self._uri, spool.tags())

    @cached_property
    def _store(self) -> "MlflowStore | Exception":
        """Tried once, as a server that is absent takes a while to give up on."""
        try:
            return open_store(self._uri)
        except Exception as error:
            return error


def _discard_if_empty(spool: Spool) -> None:
    """Its process may have died before it had written anything."""
    if any(path.stat().st_size for path in spool.path.glob("*.steps")):
        if spool.whole == spool:
            raise UsageError(f"It has lost its {spool.record_file.name}. Restore that, or delete the folder.")
        advice = f"If {spool.whole.path.name} still waits there, move this folder beside it. Otherwise delete it."
        raise UsageError(f"It has one rank's rows of a run that rank 0's node uploads. {advice}")
    spool.remove()


def _start_time(spool: Spool) -> float:
    with suppress(OSError, ValueError, TypeError):
        return float(spool.read_record().start_time)
    return 0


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
                from recbench.tracking.mlflow_run import RunWriter

                upload = upload or RunWriter(open_store(self._uri), self._spool)
                upload.push()
        if upload:
            with suppress(Exception):  # Its run may have been deleted, or lost in a restart.
                finalize_spool(self._spool)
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
    import recbench.tracking.mlflow_run  # noqa: F401  The time that this takes is not the server's.

    sender.join(upload_timeout(uri))
    if problem := no_answer(uri) if sender.is_alive() else sender.problem:
        _say_kept(spool, uri, problem)
    return 1 if problem else 0


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM signals every process. This one ends soon after its run.
    os.nice(10)
    os._exit(_follow(Spool(Path(sys.argv[1])), tracking_uri()))

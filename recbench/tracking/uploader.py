"""Takes spools to their store, which may be slow, absent or broken.

`Uploader` does all uploading. A study has one, `sync` has one, and a run that trains by itself has one in a process of
its own, which is this module.
"""

import math
import os
import shlex
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, Literal, NamedTuple

from recbench.credentials import hide, hide_in_stream, without_credentials
from recbench.errors import UsageError, say
from recbench.tracking.disk import Lock, as_disk_full
from recbench.tracking.failures import finalize_spool
from recbench.tracking.location import helper_variables, spool_root, sqlite_file, tracking_uri, use_mlflow_defaults
from recbench.tracking.spool import REMOVED, Flusher, Spool, all_spools, spool_folders

if TYPE_CHECKING:
    from recbench.tracking.mlflow_run import RunWriter
    from recbench.tracking.store import MlflowStore

_DEFAULT_UPLOAD_TIMEOUT = 60
_SECONDS_BETWEEN_PUSHES, _SECONDS_BETWEEN_LOOKS = 10, 0.2
_MOST_CAUSE_CHARACTERS = 500


class Uploader:
    """Works in a thread, so that its owner need not wait for a server, and can leave while a request hangs.

    MLflow is imported only with the first upload, so that it does not delay training.
    """

    def __init__(self, uri: str, on_arrival: "Callable[[MlflowStore, str], None] | None" = None) -> None:
        """`on_arrival` is given a run's id whenever a part of it, or all, has reached the store."""
        self.uri, self._on_arrival = uri, on_arrival
        self.run_ids: dict[Spool, str] = {}
        """Of those that are uploaded."""
        self.waiting: dict[Spool, Lock] = {}
        self.problem: str | None = None
        """Why the last try left spools waiting."""
        self._timeout = upload_timeout(uri)
        self._store: MlflowStore | None = None
        self._live: dict[Spool, RunWriter | None] = {}
        self._tries: SimpleQueue[threading.Event] = SimpleQueue()
        self._thread = threading.Thread(target=self._serve, name="recbench-upload", daemon=True)

    def push(self, spool: Spool) -> None:
        """Starts sending the steps that a live run has so far. What fails is sent with the next push."""
        self._live.setdefault(spool, None)
        self._try()

    def add(self, spool: Spool, claim: Lock) -> None:
        """Takes a run that is over. It waits here until a `flush` or `finish` gets it into the store."""
        self.waiting[spool] = claim

    def flush(self, seconds: float) -> None:
        """Starts uploading all that waits. It gives a server `seconds`, unless that has already fallen behind."""
        behind = len(self.waiting) > 1
        self._try().wait(None if self._timeout is None else 0 if behind else seconds)

    def finish(self) -> bool:
        """Returns whether all is uploaded. The wait for a server is bounded."""
        if self.waiting and not self._try().wait(self._timeout):
            too_slow = f"{without_credentials(self.uri)} took longer than RECBENCH_UPLOAD_TIMEOUT, {self._timeout:g} s."
            self.problem = self.problem or too_slow
        return not self.waiting

    def kept(self) -> str:
        """What to tell of the spools that are waiting."""
        return _kept_message(self.uri, list(self.waiting), str(self.problem))

    def store(self) -> "MlflowStore":
        from recbench.tracking.store import MlflowStore

        self._store = self._store or MlflowStore(self.uri)
        return self._store

    def upload(self, spool: Spool) -> str:
        """On the caller's thread: uploads and removes a claimed spool of a run that is over. Returns its run's id."""
        finalize_spool(spool)
        if writer := self._live.pop(spool, None):
            with suppress(Exception):  # Its run may have been deleted, or lost in a restart. Then it starts anew.
                return writer.finish()
        return self._new_writer(spool).finish()

    def _new_writer(self, spool: Spool) -> "RunWriter":
        from recbench.tracking.mlflow_run import RunWriter

        return RunWriter(self.store(), spool)

    def _try(self) -> threading.Event:
        if not self._thread.is_alive():
            self._thread.start()
        self._tries.put(done := threading.Event())
        return done

    def _serve(self) -> None:
        while True:
            tries = [self._tries.get()]
            while not self._tries.empty():
                tries.append(self._tries.get())
            self._push_live()
            self._upload_waiting()
            for done in tries:
                done.set()

    def _push_live(self) -> None:
        for spool in set(self._live) - set(self.waiting):
            with suppress(Exception):  # The run's last upload reports what fails.
                self._live[spool] = writer = self._live[spool] or self._new_writer(spool)
                writer.push()
                self._arrived(writer.run_id)

    def _arrived(self, run_id: str) -> None:
        if self._on_arrival:
            with suppress(Exception):  # The run is stored all the same.
                self._on_arrival(self.store(), run_id)

    def _upload_waiting(self) -> None:
        for spool in list(self.waiting):
            try:
                self.store()
                self.run_ids[spool] = self.upload(spool)
                self.waiting.pop(spool).close()
                self._arrived(self.run_ids[spool])
            except Exception as error:  # Each kind of store raises its own.
                self.problem = cause_of(error, self.uri)
                if not self._store:  # It cannot be opened, so the rest would fail too.
                    return
                self._store = None  # The next try opens it anew.
        if not self.waiting:
            self.problem = None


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


def _kept_message(uri: str, spools: list[Spool], problem: str) -> str:
    lines, root = [f"The upload failed. {problem}"], spool_root(uri)
    if kept := sum(spool.path.is_dir() for spool in spools):
        lines.append(f"{kept} run(s) are kept in {root}. To upload them later: {sync_command(uri)}")
    if kept < len(spools):
        lines.append(f"{len(spools) - kept} run(s) are no longer in {root}.")
    return "\n".join(lines)


class Synced(NamedTuple):
    result: Literal["uploaded", "alive", "kept"]
    sentence: str


def sync(uri: str, redirect: bool = False) -> Iterator[Synced]:
    """Uploads the spools that dead processes have left, oldest first. What is wrong with one does not stop the others.

    With `redirect`, it also takes those that are meant for other stores, or for a user's run that is gone.
    """
    for folder in spool_folders(uri):
        for half_deleted in folder.glob(f"*{REMOVED}"):
            shutil.rmtree(half_deleted, ignore_errors=True)
    uploader = Uploader(uri)
    for spool in sorted(all_spools(uri), key=_start_time):
        try:
            if synced := _sync_one(uploader, spool, redirect):
                yield synced
        except Exception as error:
            yield Synced("kept", f"{spool.path} is not uploaded. {cause_of(error, uri)}")


def _sync_one(uploader: Uploader, spool: Spool, redirect: bool) -> Synced | None:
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
        if not spool.is_meant_for(uploader.uri):
            _readdress(spool, uploader.uri, redirect)
        if uploader.problem:
            raise UsageError(uploader.problem)
        try:
            store = uploader.store()
        except UsageError as error:  # Tried once, as a server that is absent takes a while to give up on.
            uploader.problem = str(error)
            raise
        if redirect and record.logger_run_id and not store.live_run(record.logger_run_id):
            _readdress(spool, uploader.uri, redirect)
        run = store.client.get_run(uploader.upload(spool)).info
    return Synced("uploaded", f"{record.experiment}/{run.run_name} ({run.run_id}): {run.status}")


def _readdress(spool: Spool, uri: str, redirect: bool) -> None:
    if not redirect:
        meant = spool.store()
        advice = f"It is meant for another store: run `{sync_command(meant)}`" if meant else "It names no store"
        raise UsageError(f"{advice}. To put it in this one, add --redirect.")
    record = spool.read_record()
    record.logger_run_id = None
    spool.write_record(record)
    spool.address_to(uri, spool.tags())


def _discard_if_empty(spool: Spool) -> None:
    """Its process may have died before it had written anything."""
    if any(path.stat().st_size for path in spool.path.glob("*.steps")):
        if spool.main == spool:
            raise UsageError(f"It has lost its {spool.record_file.name}. Restore that, or delete the folder.")
        advice = f"If {spool.main.path.name} still waits there, move this folder beside it. Otherwise delete it."
        raise UsageError(f"It has one rank's rows of a run that rank 0's node uploads. {advice}")
    spool.remove()


def _start_time(spool: Spool) -> float:
    with suppress(OSError, ValueError, TypeError):
        return float(spool.read_record().start_time)
    return 0


class UploaderProcess:
    """Uploads a run while it trains. A thread of the training process would stall its steps through the GIL."""

    def __init__(self, spool: Spool, uri: str) -> None:
        self._spool, self._uri = spool, uri
        self._process = self._start()

    def wait(self) -> None:
        """For when the spool is ended, or no longer locked by any writer. The process bounds the wait."""
        if self._process.wait() < 0 and self._start().wait() < 0:  # If it was killed, another does its work.
            say(_kept_message(self._uri, [self._spool], "Its process was killed."))

    def _start(self) -> subprocess.Popen:
        """Returns once it has started, which takes a core for long enough to slow the first steps."""
        process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(self._spool.path)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            # The URI may hold credentials, so it stays out of the command line and the spool.
            env=helper_variables() | {"MLFLOW_TRACKING_URI": self._uri},
            start_new_session=True,  # Ctrl-C stops the training, not its upload.
        )
        assert process.stdout is not None
        with process.stdout:
            process.stdout.read()
        return process


def _follow(spool: Spool, uploader: Uploader) -> bool:
    """Returns whether the run is in the store."""
    if not (claim := spool.claim()) or not spool.exists():  # `recbench sync` was sooner.
        return True
    flusher, pushed = Flusher(spool), time.monotonic()
    with suppress(OSError, ValueError):  # The upload reports a spool that cannot be read.
        while spool.is_written() and spool.read_record().status == "RUNNING":
            # Nothing at first, so that a short run is over before MLflow's import competes with it for the CPU.
            if time.monotonic() - pushed > _SECONDS_BETWEEN_PUSHES and spool.has_trained():
                uploader.push(spool)
                pushed = time.monotonic()
            flusher.poll()
            time.sleep(_SECONDS_BETWEEN_LOOKS)
        if spool.read_record().status == "FINISHED" and not spool.has_trained():  # As after Lightning's Tuner.
            spool.remove()
            return True
    import recbench.tracking.mlflow_run  # noqa: F401  The time that this takes is not the server's.

    uploader.add(spool, claim)
    if not uploader.finish():
        say(uploader.kept())
    return not uploader.waiting


class _LinkPrinter:
    """Says once where the run can be seen. Only here is the store open, and the training does not wait for it."""

    def __init__(self) -> None:
        self._printed = False

    def __call__(self, store: "MlflowStore", run_id: str) -> None:
        from recbench.tracking.ui import where_to_see

        if not self._printed:
            words, self._printed = where_to_see(store, run_id), True
            if sys.stderr.isatty():  # A progress bar may be on this line, and may redraw the one above it too.
                print(end="\r\x1b[K", file=sys.stderr)
                words += "\n"
            say(words)


def main() -> None:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # SLURM signals every process. This one ends soon after its run.
    os.nice(10)
    use_mlflow_defaults()
    hide_in_stream(sys.stderr)  # MLflow's errors and warnings quote the URI.
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # The pipe's end says that this has started.
    os._exit(0 if _follow(Spool(Path(sys.argv[1])), Uploader(tracking_uri(), _LinkPrinter())) else 1)


if __name__ == "__main__":
    main()

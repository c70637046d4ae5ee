"""Takes the spools of runs that are over to their store, which may be slow, absent or broken."""

import logging
import math
import os
import shlex
import threading
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING

from recbench.errors import UsageError
from recbench.tracking.credentials import hide
from recbench.tracking.disk import as_disk_full
from recbench.tracking.ending import settle
from recbench.tracking.location import spool_root, sqlite_file, without_credentials
from recbench.tracking.locks import Lock
from recbench.tracking.spool import Spool

if TYPE_CHECKING:
    from recbench.tracking.store import Store

_DEFAULT_UPLOAD_TIMEOUT = 60
_MOST_CAUSE_CHARACTERS = 500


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


def open_store(uri: str) -> "Store":
    from recbench.tracking.store import Store  # Late, so that MLflow's import does not delay training.

    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "30")  # The default is two minutes for each try.
    logging.getLogger("mlflow.store.db.utils").addFilter(_has_no_traceback)
    return Store(uri)


def _has_no_traceback(record: logging.LogRecord) -> bool:
    """MLflow logs a database's errors before it raises them."""
    return not record.exc_info


def deliver(store: "Store", spool: Spool) -> str:
    """Uploads and removes a spool that the caller has claimed. Returns its run's id."""
    from recbench.tracking.upload import Upload

    settle(spool)
    upload = Upload(store, spool)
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

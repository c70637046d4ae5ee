"""Uploads the spools that dead processes have left."""

import shutil
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from recbench.errors import UsageError
from recbench.tracking.delivery import cause_of, deliver, open_store, sync_command
from recbench.tracking.spool import REMOVED, Spool, all_spools, spool_folders

if TYPE_CHECKING:
    from recbench.tracking.store import Store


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
    def _store(self) -> "Store | Exception":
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

"""How a run ended: which rank's failure caused the others', and writing that into its spool."""

import json
import re
import shutil
import signal
from contextlib import suppress
from dataclasses import asdict, dataclass
from enum import StrEnum

from recbench.credentials import hide, hide_in_logs
from recbench.records import Status
from recbench.tracking.disk import DiskFull, write_whole
from recbench.tracking.spool import COMMAND, Spool

FAILURE_TAG = "recbench.failure"

_OUT_OF_MEMORY = re.compile(r"(OutOf)?MemoryError|out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


class Kind(StrEnum):
    """In the order of blame. Launchers answer a fault by signalling the other ranks."""

    FAULT = "fault"
    """The rank's own error or death."""
    SIGNAL = "signal"
    HANG = "hang"
    PEER_ERROR = "echo"
    """An error of a collective, as another rank's failure gives. Spools of format 1 have it under this word."""


@dataclass(frozen=True)
class Failure:
    rank: int
    kind: Kind
    what: str
    """Follows "Rank N" in a sentence."""
    time: float
    detail: str = ""
    exit_code: int = 1
    collectives: int | None = None
    """How many the rank had started."""
    host: str = ""

    @property
    def status(self) -> Status:
        return "KILLED" if self.kind == Kind.SIGNAL else "FAILED"

    @property
    def headline(self) -> str:
        if self.rank == COMMAND:
            return f"The command {self.what}"
        name = f"Rank {self.rank} on {self.host}" if self.host else f"Rank {self.rank}"
        return f"{name} {self.what}" if self.kind == Kind.SIGNAL else f"{name} failed first: it {self.what}"

    def __str__(self) -> str:
        return f"{self.headline}\n{self.detail}".rstrip()


def is_out_of_memory(message: str) -> bool:
    """By the words of torch's allocators, CUDA, its libraries and Python."""
    return bool(_OUT_OF_MEMORY.search(message))


def stopped_by(number: int, rank: int, time: float) -> Failure:
    what = f"was stopped by {signal.Signals(number).name}."
    return Failure(rank, Kind.SIGNAL, what, time, exit_code=128 + number)


def first_failure(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: (list(Kind).index(failure.kind), failure.time))


def write_failure(spool: Spool, rank: int, failure: Failure) -> None:
    """By the rank itself. Only the first counts: cleaning up after it may fail too."""
    if not (path := spool.failure_file(rank)).exists():
        spool.free_reserve()
        with suppress(FileNotFoundError, DiskFull):  # The error itself matters more.
            write_whole(path, json.dumps(hide(asdict(failure))))


def read_failure(spool: Spool, rank: int) -> Failure | None:
    path = spool.failure_file(rank)
    return Failure(**json.loads(path.read_text())) if path.exists() else None


def written_failure(spool: Spool) -> Failure | None:
    """The first of those that the ranks have left, in this spool or in their own beside it."""
    places = [(each, rank) for rank in range(spool.read_record().ranks) for each in (spool, spool.for_rank(rank))]
    written = [failure for place in places if (failure := read_failure(*place))]
    return first_failure(written) if written else None


def end_run(spool: Spool, failure: Failure | None) -> None:
    if failure:
        _blame(spool, failure)
    spool.end(failure.status if failure else "FINISHED")


def finalize_spool(spool: Spool) -> None:
    """Readies a run that is over for its upload, also if no process lived to end it. It can be repeated."""
    record = spool.read_record()
    if record.status == "FINISHED":
        return
    others = {rank: other for rank in range(1, record.ranks) if (other := spool.for_rank(rank)).exists()}
    last_write = max(path.stat().st_mtime for path in [spool.record_file, *spool.path.glob("*.steps")])
    failure = written_failure(spool)
    if record.status == "RUNNING":
        spool.end(failure.status if failure else "KILLED", last_write)
    if failure and FAILURE_TAG not in record.tags:
        _blame(spool, failure)
    for rank, other in others.items():
        if not other.is_written():
            _merge_rank_files(other, spool, rank)
            other.remove()
    hide_in_logs(spool.artifacts)  # The process that does so may have died too.


def _blame(spool: Spool, failure: Failure) -> None:
    spool.free_reserve()
    write_whole(spool.artifacts / "failure.txt", hide(f"{failure}\n"))
    record = spool.read_record()
    record.tags[FAILURE_TAG] = failure.headline
    if failure.rank != COMMAND:
        record.tags["recbench.failed_rank"] = str(failure.rank)
    spool.write_record(record)


def _merge_rank_files(other: Spool, main: Spool, rank: int) -> None:
    """What a dead rank had not sent yet."""
    for theirs, ours in zip(other.rank_files(rank).values(), main.rank_files(rank).values(), strict=True):
        if theirs.exists() and (not ours.exists() or theirs.stat().st_size > ours.stat().st_size):
            ours.parent.mkdir(exist_ok=True)
            shutil.move(theirs, ours)

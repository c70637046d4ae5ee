"""A run on local disk. Training writes it; another process uploads it, and only then removes it.

docs/runs.md describes its files.
"""

import json
import os
import shutil
import struct
import time
import uuid
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

from recbench.credentials import hide
from recbench.errors import UsageError
from recbench.records import FORMAT_VERSION, RunRecord, Status, StepRow
from recbench.tracking.disk import Lock, explaining_full_disk, is_held, write_whole
from recbench.tracking.location import DATABRICKS, spool_root, sqlite_file, store_name

COMMAND = -1
"""In the place of a rank: a study's `command` as a whole."""
PROFILE_FOLDER = "profile"
REMOVED = ".removed"
"""The suffix of a spool that is being deleted."""
_SECONDS_BETWEEN_FLUSHES = 5
_RESERVE_BYTES = 2**17
_TAG = struct.Struct("<i")
_MOST_LAYOUT_BYTES = 2**24


def trace_name(rank: int) -> str:
    return f"{PROFILE_FOLDER}/rank{rank}.trace.json.gz"


def memory_name(rank: int) -> str:
    return f"{PROFILE_FOLDER}/rank{rank}.memory.pickle"


@dataclass(frozen=True)
class Spool:
    path: Path

    @classmethod
    def new(cls, tracking_uri: str) -> Self:
        return cls(spool_root(tracking_uri) / uuid.uuid4().hex)

    def for_rank(self, rank: int) -> "Spool":
        """Where a rank writes whose files are sent on to this spool."""
        return Spool(self.path.with_suffix(f".rank{rank}"))

    @property
    def main(self) -> "Spool":
        """Rank 0's spool, to which this one's files are sent, or else itself."""
        return Spool(self.path.with_suffix(""))

    @property
    def artifacts(self) -> Path:
        return self.path / "artifacts"

    @property
    def record_file(self) -> Path:
        return self.path / "run.json"

    @property
    def training_lock(self) -> Path:
        """Held by the ranks alone, where nothing supervises them."""
        return self.path / "training.lock"

    def steps_file(self, rank: int) -> Path:
        return self.path / f"rank{rank}.steps"

    def held_steps_file(self, rank: int) -> Path:
        """Rows that reach the steps file only once their trace is stored."""
        return self.path / f"rank{rank}.held.steps"

    def log_file(self, rank: int) -> Path:
        return self.artifacts / ("command.log" if rank == COMMAND else f"rank{rank}.log")

    def trace_file(self, rank: int) -> Path:
        return self.artifacts / trace_name(rank)

    def failure_file(self, rank: int) -> Path:
        return self.path / f"rank{rank}.failure"

    def rank_files(self, rank: int) -> dict[str, Path]:
        """All that another rank sends to rank 0, by kind."""
        return {
            "steps": self.steps_file(rank),
            "held": self.held_steps_file(rank),
            "log": self.log_file(rank),
            "trace": self.trace_file(rank),
            "memory": self.artifacts / memory_name(rank),
        }

    def create(self) -> Lock:
        """Each process that writes to it calls this. The run is alive until all have closed their locks, or died."""
        with explaining_full_disk(self.path):
            self.path.mkdir(parents=True, exist_ok=True)
            lock = Lock.shared(self.path / "writing.lock")
            self.artifacts.mkdir(exist_ok=True)  # Only now does it count as a spool.
        with suppress(OSError), (self.path / "reserve").open("xb") as reserve:
            reserve.write(os.urandom(_RESERVE_BYTES))  # Zeros would take no room on a disk that compresses.
        return lock

    def exists(self) -> bool:
        return self.artifacts.is_dir()

    def has_trained(self) -> bool:
        """Whether any rank has begun to record, even if it has ended no step."""
        return any(self.path.glob("*.steps"))

    def is_written(self) -> bool:
        return is_held(self.path / "writing.lock")

    def is_alive(self) -> bool:
        return self.is_written() or is_held(self.path / "uploading.lock")

    def claim(self) -> Lock | None:
        """The sole right to upload it. None if another process has that, or has already done it."""
        return Lock.if_free(self.path / "uploading.lock")

    def free_reserve(self) -> None:
        """Makes room to say how the run ended, should the disk be full."""
        (self.path / "reserve").unlink(missing_ok=True)

    def remove(self) -> None:
        """Renamed first, as half a spool must never be uploaded over the whole."""
        shutil.rmtree(self.path.rename(f"{self.path}{REMOVED}"), ignore_errors=True)

    def address_to(self, tracking_uri: str, tags: dict[str, str] | None = None) -> None:
        """Names its store, and tags for its run. Not in the record, which a rank of any version may write anew."""
        store = store_name(tracking_uri)
        if (database := sqlite_file(tracking_uri)) and spool_root(tracking_uri) == self.path.parent:
            store = database.name  # The two move together.
        write_whole(self.path / "address.json", json.dumps({"store": store, "tags": hide(tags or {})}))

    def store(self) -> str | None:
        """The URI that it is meant for, without credentials."""
        store = self._address().get("store")
        if store and "/" not in store and store != DATABRICKS:
            store = f"sqlite:///{self.path.parents[1] / store}"
        return store and store_name(store)

    def is_meant_for(self, tracking_uri: str) -> bool:
        return self.store() == store_name(tracking_uri)

    def tags(self) -> dict[str, str]:
        return self._address().get("tags", {})

    def write_record(self, record: RunRecord) -> None:
        write_whole(self.record_file, json.dumps(asdict(record) | hide({"params": record.params, "tags": record.tags})))

    def read_record(self) -> RunRecord:
        try:
            fields = json.loads(self.record_file.read_bytes())
            if fields["format_version"] <= FORMAT_VERSION:
                return RunRecord(**fields)
        except (ValueError, KeyError, TypeError) as error:
            raise UsageError(f"{self.record_file} is damaged ({error}). Repair it, or delete its folder.") from None
        formats = f"Its format is {fields['format_version']}, and this one reads up to {FORMAT_VERSION}"
        raise UsageError(f"{self.path} was written by a newer recbench. {formats}. Upgrade to read it.")

    def end(self, status: Status, when: float | None = None) -> None:
        self.free_reserve()
        record = self.read_record()
        record.status, record.end_time = status, when or time.time()
        self.write_record(record)

    def write_json(self, name: str, content: Any) -> None:
        write_whole(self.artifacts / f"{name}.json", json.dumps(hide(content), indent=2))

    def add_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Metrics that belong to no step row, such as validation's."""
        with explaining_full_disk(path := self.path / "metrics.jsonl"), path.open("a") as file:
            file.write(json.dumps({"step": step, "time": time.time(), "metrics": metrics}) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        """Up to a line that was cut short."""
        entries = []
        with suppress(FileNotFoundError, ValueError):
            for line in (self.path / "metrics.jsonl").read_bytes().splitlines():
                entries.append(json.loads(line))
        return entries

    def _address(self) -> dict[str, Any]:
        path = self.path / "address.json"
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (ValueError, TypeError) as error:
            raise UsageError(f"{path} is damaged ({error}). Repair it, or delete it.") from None


class Flusher:
    """Has a run's rows survive a power cut. That takes time, so it is for a process that does not train."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._flushed = spool, time.monotonic()

    def poll(self) -> None:
        if time.monotonic() - self._flushed > _SECONDS_BETWEEN_FLUSHES:
            for path in self._spool.path.glob("*.steps"):
                with suppress(OSError), path.open("rb") as file:
                    os.fsync(file.fileno())
            self._flushed = time.monotonic()


def spool_folders(tracking_uri: str) -> list[Path]:
    """The store's own, and the working directory's, where the runs for any server or folder wait."""
    return list(dict.fromkeys(spool_root(uri).resolve() for uri in (tracking_uri, "http://", "file:")))


def all_spools(tracking_uri: str) -> list[Spool]:
    """Whichever store they are meant for. Another rank's is left out where rank 0's is beside it."""
    found = (Spool(path) for folder in spool_folders(tracking_uri) for path in sorted(folder.glob("*")))
    spools = [spool for spool in found if spool.path.suffix != REMOVED and spool.exists()]
    return [spool for spool in spools if spool.main == spool or spool.main not in spools]


def abandoned_spools(tracking_uri: str) -> list[Spool]:
    """Those that no living process writes or uploads, and that so wait for `recbench sync`."""
    return [spool for spool in all_spools(tracking_uri) if not spool.is_alive()]


def _row_format(columns: int) -> struct.Struct:
    return struct.Struct(f"<i{columns}d")


class StepWriter:
    """Appends one rank's step rows to a file, at the cost of one small write a step.

    The file is a series of entries, each starting with a little-endian int32. A negative one, -n, is followed by
    n bytes of JSON: the column names of the next layout. Any other is a layout's number, followed by one
    float64 for each of its columns. An entry cut short, as by a kill, is ignored, and so is all from a damaged one on.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        with explaining_full_disk(path):
            self._file = path.open("xb", buffering=0)
        self._layouts: dict[tuple[str, ...], Callable[..., bytes]] = {}

    def write(self, row: StepRow) -> None:
        if pack := self._layouts.get(columns := tuple(row)):
            entry = pack(*row.values())
        else:
            names = json.dumps(columns).encode()
            self._layouts[columns] = pack = partial(_row_format(len(columns)).pack, len(self._layouts))
            entry = _TAG.pack(-len(names)) + names + pack(*row.values())
        try:
            while entry:  # A disk that is filling up takes a part.
                entry = entry[self._file.write(entry) :]
        except OSError:
            with explaining_full_disk(self._path):  # Only now, as entering it would cost every step time.
                raise

    def close(self) -> None:
        with explaining_full_disk(self._path):
            self._file.close()


class StepReader:
    """Follows a file that may still be growing, or may not exist yet."""

    def __init__(self, path: Path) -> None:
        self.damaged = False
        self._path = path
        self._position = 0
        self._layouts: list[tuple[list[str], struct.Struct]] = []

    def read_new(self) -> list[StepRow]:
        if not self._path.exists():
            return []
        with self._path.open("rb") as file:
            file.seek(self._position)
            data = file.read()
        rows: list[StepRow] = []
        try:
            self._parse(data, rows)
        except (IndexError, ValueError, TypeError):
            self.damaged = True
        return rows

    def _parse(self, data: bytes, rows: list[StepRow]) -> None:
        at = 0
        while at + _TAG.size <= len(data):
            (tag,) = _TAG.unpack_from(data, at)
            if -tag > _MOST_LAYOUT_BYTES:
                raise ValueError("No layout is that long.")
            end = at + (_TAG.size - tag if tag < 0 else self._layouts[tag][1].size)
            if end > len(data):
                return
            if tag < 0:
                columns = json.loads(data[at + _TAG.size : end])
                self._layouts.append((columns, _row_format(len(columns))))
            else:
                columns, row_format = self._layouts[tag]
                rows.append(dict(zip(columns, row_format.unpack_from(data, at)[1:], strict=True)))
            self._position += end - at
            at = end

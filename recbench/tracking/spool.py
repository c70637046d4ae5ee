"""A run on local disk. Training writes it; another process uploads it, and only then removes it."""

import json
import time
import uuid
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

from recbench.errors import UsageError
from recbench.records import FORMAT_VERSION, RunRecord, Status
from recbench.tracking.location import spool_root

PROFILE_FOLDER = "profile"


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

    @property
    def artifacts(self) -> Path:
        return self.path / "artifacts"

    def create(self) -> None:
        self.artifacts.mkdir(parents=True, exist_ok=True)

    def steps_file(self, rank: int) -> Path:
        return self.path / f"rank{rank}.steps"

    def log_file(self, rank: int) -> Path:
        return self.artifacts / f"rank{rank}.log"

    def trace_file(self, rank: int) -> Path:
        return self.artifacts / trace_name(rank)

    def memory_file(self, rank: int) -> Path:
        return self.artifacts / memory_name(rank)

    def write_record(self, record: RunRecord) -> None:
        draft = self.path / "run.json.draft"
        draft.write_text(json.dumps(asdict(record)))
        draft.replace(self.path / "run.json")  # A reader never sees half of it.

    def read_record(self) -> RunRecord:
        fields = json.loads((self.path / "run.json").read_text())
        if fields["format_version"] > FORMAT_VERSION:
            raise UsageError(f"{self.path} was written by a newer recbench. Upgrade to read it.")
        return RunRecord(**fields)

    def end(self, status: Status) -> None:
        record = self.read_record()
        record.status, record.end_time = status, time.time()
        self.write_record(record)

    def add_metrics(self, metrics: dict[str, float], step: int) -> None:
        """Metrics that belong to no step row, such as validation's."""
        with (self.path / "metrics.jsonl").open("a") as file:
            file.write(json.dumps({"step": step, "time": time.time(), "metrics": metrics}) + "\n")

    def read_metrics(self) -> list[dict[str, Any]]:
        path = self.path / "metrics.jsonl"
        whole_lines = path.read_text().split("\n")[:-1] if path.exists() else []
        return [json.loads(line) for line in whole_lines]

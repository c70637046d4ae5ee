"""Reads a rank's state from the files that it leaves in its spool. `monitor/witness.py` writes them."""

import json
import socket
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from recbench.tracking.failures import Failure, State
from recbench.tracking.spool import Spool

_MOST_SECONDS_BETWEEN_QUESTIONS = 10


def failure_file(spool: Spool, rank: int) -> Path:
    return spool.path / f"rank{rank}.failure"


def noted_failure(spool: Spool, rank: int) -> Failure | None:
    return Failure(**note) if (note := _read(failure_file(spool, rank))) else None


def answer_file(spool: Spool, rank: int) -> Path:
    return spool.path / f"rank{rank}.answer"


def doorbell(spool: Spool, rank: int) -> str:
    """A datagram to this abstract socket has the rank write its answer."""
    return f"\0recbench-{spool.path.name}-{rank}"


class RankProbe:
    """It asks the rank where it is only once its rows have stopped, so that training is not disturbed."""

    def __init__(self, spool: Spool, rank: int, hang_timeout: float | None) -> None:
        self._spool, self._rank = spool, rank
        self._patience = hang_timeout and min(hang_timeout / 4, _MOST_SECONDS_BETWEEN_QUESTIONS)
        self._row_bytes = 0
        self._last_row_or_question = time.time()
        self._unanswered_since: float | None = None
        self._failure: Failure | None = None

    def state(self, finished: bool, death: str | None) -> State:
        """`death` says how the process ended, if it did so badly."""
        now, steps = time.time(), self._spool.steps_file(self._rank)
        self._failure = self._failure or noted_failure(self._spool, self._rank)
        if not self._failure and death:
            self._failure = Failure(self._rank, "fault", death, now)

        answer = _read(answer_file(self._spool, self._rank))
        if answer.get("time", 0) >= (self._unanswered_since or 0):
            self._unanswered_since = None
        if (row_bytes := steps.stat().st_size if steps.exists() else 0) != self._row_bytes:
            self._row_bytes, self._last_row_or_question, self._unanswered_since = row_bytes, now, None
        if self._patience and now - self._last_row_or_question > self._patience:
            self._last_row_or_question, self._unanswered_since = now, self._unanswered_since or now
            self._ask()
        return State(
            socket.gethostname(),
            finished and not self._failure,
            self._failure,
            row_bytes,
            answer.get("collectives"),
            answer.get("stack", ""),
            silence=now - (self._unanswered_since or now),
        )

    def _ask(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as bell, suppress(OSError):  # Then there is no answer.
            bell.sendto(b"?", socket.MSG_DONTWAIT, doorbell(self._spool, self._rank))


def _read(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}

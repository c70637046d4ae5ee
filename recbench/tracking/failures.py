"""How a rank failed, and which of several failures is the cause of the others."""

import re
import signal
from dataclasses import dataclass
from typing import Literal

from recbench.records import Status

Kind = Literal["fault", "signal", "hang", "echo"]
"""A fault is a rank's own error or death. An echo is an error of a collective, as a peer's failure gives."""

_BLAME_ORDER = ("fault", "signal", "hang", "echo")  # Launchers answer a fault by signalling the other ranks.
_LEAST_SILENCE = 3  # A healthy rank may hold the GIL for a while.
_OUT_OF_MEMORY = re.compile(r"(OutOf)?MemoryError|out of memory|_STATUS_ALLOC_FAILED|can't allocate memory")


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
        return "KILLED" if self.kind == "signal" else "FAILED"

    @property
    def headline(self) -> str:
        name = f"Rank {self.rank} on {self.host}" if self.host else f"Rank {self.rank}"
        return f"{name} {self.what}" if self.kind == "signal" else f"{name} failed first: it {self.what}"

    def __str__(self) -> str:
        return f"{self.headline}\n{self.detail}".rstrip()


@dataclass(frozen=True)
class State:
    """What can be seen of a rank from outside its process."""

    host: str = ""
    finished: bool = False
    failure: Failure | None = None
    row_bytes: int = 0
    collectives: int | None = None
    """As of the last time that it wrote no row for a while."""
    stack: str = ""
    silence: float = 0.0
    """Seconds for which it has not answered."""

    @property
    def running(self) -> bool:
        return not (self.finished or self.failure)


def is_out_of_memory(message: str) -> bool:
    """By the words of torch's allocators, CUDA, its libraries and Python."""
    return bool(_OUT_OF_MEMORY.search(message))


def stopped_by(number: int, rank: int, time: float) -> Failure:
    return Failure(rank, "signal", f"was stopped by {signal.Signals(number).name}.", time, exit_code=128 + number)


def first_failure(failures: list[Failure]) -> Failure:
    return min(failures, key=lambda failure: (_BLAME_ORDER.index(failure.kind), failure.time))


def find_hang(states: dict[int, State], seconds: float, time: float) -> Failure | None:
    """Of ranks that have all stood still for `seconds`, one that the others wait for. All may just be busy."""
    running = {rank: state for rank, state in sorted(states.items()) if state.running}
    for rank, state in running.items():
        if state.silence > max(seconds / 2, _LEAST_SILENCE):
            return Failure(rank, "hang", f"hangs, and does not answer. No rank has moved for {seconds:.0f} s.", time)
    counts = {rank: (state.failure or state).collectives for rank, state in states.items() if not state.finished}
    started = {rank: count for rank, count in counts.items() if count is not None}
    last = min(running.keys() & started.keys(), key=lambda rank: (started[rank], rank), default=None)
    if last is None or started[last] == max(started.values()):
        return None
    what = f"hangs. Other ranks have waited for it in a collective for {seconds:.0f} s."
    return Failure(last, "hang", what, time, f"It is at:\n{states[last].stack}")

"""What a supervisor learns of a rank: its error or signal and, if it stands still, its stack.

The rank leaves both as files in its spool. Their names, and the address at which it is asked, are the same in every
version, as a study's ranks may run another checkout's recbench.
"""

import json
import os
import re
import signal
import socket
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path

from recbench.errors import UsageError
from recbench.frames import frames_of
from recbench.tracking.disk import DiskFull, as_disk_full, write_whole
from recbench.tracking.failures import Failure, Kind, read_failure, stopped_by, write_failure
from recbench.tracking.spool import Spool

_MOST_SECONDS_BETWEEN_QUESTIONS = 10
_LEAST_SILENCE = 3  # A healthy rank may hold the GIL for a while.
# Gloo raises plain RuntimeErrors.
_FROM_A_COLLECTIVE = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL (error|communicator)")
_FRAMES_SHOWN = 6
_MOST_HEADLINE_CHARACTERS, _MOST_DETAIL_CHARACTERS = 1000, 50_000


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


class RankProbe:
    """The supervisor's view of a rank. It asks for the stack only once the rows stop, so as not to disturb training."""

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
        self._failure = self._failure or read_failure(self._spool, self._rank)
        if not self._failure and death:
            self._failure = Failure(self._rank, Kind.FAULT, death, now)

        dump = _stack_dump_file(self._spool, self._rank)
        answer = json.loads(dump.read_text()) if dump.exists() else {}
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
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as asker, suppress(OSError):  # Then no answer comes.
            asker.sendto(b"?", socket.MSG_DONTWAIT, _stack_request_address(self._spool, self._rank))


def find_hang(states: dict[int, State], seconds: float, time: float) -> Failure | None:
    """Of ranks that have all stood still for `seconds`, one that the others wait for. All may just be busy."""
    running = {rank: state for rank, state in sorted(states.items()) if state.running}
    if silent := [rank for rank, state in running.items() if state.silence > max(seconds / 2, _LEAST_SILENCE)]:
        what = f"hangs, and does not answer. No rank has moved for {seconds:.0f} s."
        if len(silent) > 1:
            what += f" In all, {len(silent)} ranks do not answer, and any of them may be the cause."
        return Failure(silent[0], Kind.HANG, what, time)
    counts = {rank: (state.failure or state).collectives for rank, state in states.items() if not state.finished}
    started = {rank: count for rank, count in counts.items() if count is not None}
    last = min(running.keys() & started.keys(), key=lambda rank: (started[rank], rank), default=None)
    if last is None or started[last] == max(started.values()):
        return None
    what = f"hangs. Other ranks have waited for it in a collective for {seconds:.0f} s."
    return Failure(last, Kind.HANG, what, time, f"It is at:\n{states[last].stack}")


def stopping_signal(error: BaseException) -> signal.Signals | None:
    """The signal that an exception stands for. Our handlers of SIGTERM raise SystemExit with the shell's code."""
    if isinstance(error, KeyboardInterrupt):
        return signal.SIGINT
    return signal.SIGTERM if isinstance(error, SystemExit) and error.code == 128 + signal.SIGTERM else None


@contextmanager
def exiting_on_sigterm() -> Iterator[None]:
    """So that a rank can write its last rows. A handler of the user's own stays."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    signal.signal(signal.SIGTERM, _exit)
    try:
        yield
    finally:
        _remove_handler()


def _exit(number: int, _: object) -> None:
    sys.exit(128 + number)


def _remove_handler() -> None:
    if signal.getsignal(signal.SIGTERM) is _exit:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def _before_fork() -> None:
    """A child must die of SIGTERM as it would without us, or `Pool.terminate` hangs. That may come at once."""
    if signal.getsignal(signal.SIGTERM) is _exit:
        _forking.mask = signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGTERM})


def _after_fork(in_child: bool) -> None:
    if (mask := vars(_forking).pop("mask", None)) is not None:
        if in_child:
            _remove_handler()
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


_forking = threading.local()
os.register_at_fork(
    before=_before_fork, after_in_parent=partial(_after_fork, False), after_in_child=partial(_after_fork, True)
)


def report_failure(spool: Spool, rank: int, error: BaseException) -> None:
    """In the rank."""
    write_failure(spool, rank, _as_failure(as_disk_full(error, "a file") or error, rank))


@cache
def serve_stack_dumps(spool: Spool, rank: int) -> None:
    """In the rank, from a thread that sleeps until it is asked. A second call does nothing."""
    requests = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    requests.bind(_stack_request_address(spool, rank))
    training = threading.get_ident()

    def serve() -> None:
        with requests, suppress(FileNotFoundError, DiskFull):  # The run is over, or soon will be.
            while True:
                requests.recv(1)
                where = {"stack": _stack_of(training), "time": time.time(), "collectives": _collectives()}
                # A busy disk can take seconds to sync, and a rank that is so late is taken to hang.
                write_whole(_stack_dump_file(spool, rank), json.dumps(where), durable=False)

    threading.Thread(target=serve, name="recbench-stack-dumps", daemon=True).start()


def _stack_of(thread: int) -> str:
    """No frame may outlive this call. This thread would free its tensors later, which blocks while NCCL waits."""
    lines = ((frame, frame.f_lineno) for frame in frames_of(thread))
    return "".join(reversed(traceback.StackSummary.extract(lines, limit=_FRAMES_SHOWN).format()))


def _stack_request_address(spool: Spool, rank: int) -> str:
    return f"\0recbench-{spool.path.name}-{rank}"  # An abstract socket, which leaves no file behind.


def _stack_dump_file(spool: Spool, rank: int) -> Path:
    return spool.path / f"rank{rank}.answer"


def _as_failure(error: BaseException, rank: int) -> Failure:
    import torch.distributed as dist  # Late, as a supervisor does without torch.

    now = time.time()
    if number := stopping_signal(error):
        return stopped_by(number, rank, now)
    if isinstance(error, UsageError):
        # One that all ranks raise may name the rank that it is about.
        return Failure(getattr(error, "rank", rank), Kind.FAULT, f"cannot go on. {error}", now, exit_code=2)
    kind = Kind.PEER_ERROR if isinstance(error, dist.DistError) or _FROM_A_COLLECTIVE.search(str(error)) else Kind.FAULT
    first_line = str(error).strip().partition("\n")[0][:_MOST_HEADLINE_CHARACTERS]
    detail = "".join(traceback.format_exception(error))[-_MOST_DETAIL_CHARACTERS:]
    return Failure(rank, kind, f"raised {type(error).__name__}: {first_line}", now, detail, collectives=_collectives())


def _collectives() -> int:
    """How many this rank has started, in all its groups. The rank that others wait for has started the fewest."""
    import torch.distributed as dist

    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # Only gloo, NCCL and UCC count.
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count

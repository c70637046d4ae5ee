"""What a rank tells the process that watches it: its error and, if it stands still, where it is."""

import json
import re
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import asdict

import torch.distributed as dist
from lightning.pytorch import Trainer
from lightning.pytorch.utilities.exceptions import SIGTERMException

from recbench.credentials import hide
from recbench.errors import UsageError
from recbench.supervisor.probe import answer_file, doorbell, failure_file
from recbench.tracking.disk import DiskFull, as_disk_full, write_whole
from recbench.tracking.failures import Failure, stopped_by
from recbench.tracking.spool import Spool

# Gloo raises plain RuntimeErrors.
_FROM_A_COLLECTIVE = re.compile(r"gloo/transport|Connection (closed|reset) by peer|NCCL (error|communicator)")
_FRAMES_SHOWN = 6
_MOST_HEADLINE_CHARACTERS, _MOST_DETAIL_CHARACTERS = 1000, 50_000


def hang_timeout(trainer: Trainer) -> float | None:
    """The seconds that ranks may wait for one of them. A single rank keeps none waiting."""
    timeout = getattr(trainer.strategy, "timeout", None) or getattr(trainer.strategy, "_timeout", None)
    return timeout.total_seconds() if timeout and trainer.world_size > 1 else None


def note_failure(spool: Spool, rank: int, error: BaseException) -> None:
    """Only the first counts: cleaning up after it may fail too."""
    if not (path := failure_file(spool, rank)).exists():
        spool.free_reserve()
        with suppress(FileNotFoundError, DiskFull):  # The error itself matters more.
            write_whole(path, json.dumps(hide(asdict(_describe(error, rank)))))


def answer_questions(spool: Spool, rank: int) -> None:
    """From a thread that sleeps until it is asked, which it is not while the rank writes rows."""
    bell = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
    bell.bind(doorbell(spool, rank))
    training = threading.get_ident()

    def answer() -> None:
        with bell, suppress(FileNotFoundError, DiskFull):  # The run is over, or soon will be.
            while True:
                bell.recv(1)
                stack = "".join(traceback.format_stack(sys._current_frames()[training], _FRAMES_SHOWN))
                where = {"time": time.time(), "collectives": _collectives(), "stack": stack}
                write_whole(answer_file(spool, rank), json.dumps(where))

    threading.Thread(target=answer, name="recbench-witness", daemon=True).start()


def _describe(error: BaseException, rank: int) -> Failure:
    now, error = time.time(), as_disk_full(error, "a file") or error
    if isinstance(error, KeyboardInterrupt | SIGTERMException):
        return stopped_by(signal.SIGINT if isinstance(error, KeyboardInterrupt) else signal.SIGTERM, rank, now)
    if isinstance(error, UsageError):
        # One that all ranks raise may name the rank that it is about.
        return Failure(getattr(error, "rank", rank), "fault", f"cannot go on. {error}", now, exit_code=2)
    echo = isinstance(error, dist.DistError) or _FROM_A_COLLECTIVE.search(str(error))
    first_line = str(error).strip().partition("\n")[0][:_MOST_HEADLINE_CHARACTERS]
    detail = "".join(traceback.format_exception(error))[-_MOST_DETAIL_CHARACTERS:]
    what = f"raised {type(error).__name__}: {first_line}"
    return Failure(rank, "echo" if echo else "fault", what, now, detail, collectives=_collectives())


def _collectives() -> int:
    """How many this rank has started, in all its groups. The rank that others wait for has started the fewest."""
    count = 0
    for group in list(dist.distributed_c10d._world.pg_map):
        with suppress(RuntimeError):  # Only gloo, NCCL and UCC count.
            count += group._get_sequence_number_for_group()  # type: ignore[attr-defined]
    return count

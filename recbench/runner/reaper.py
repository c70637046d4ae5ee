"""The process between a study and its `command`. It sees to it that nothing the command starts outlives the run.

Its job is a line on stdin, and it stops the command once that is closed, also by the study's death. It then prints the
command's exit code, or why it could not start.
"""

import ctypes
import json
import os
import select
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from recbench.credentials import hide_in_logs
from recbench.tracking.spool import COMMAND, Spool

_PR_SET_CHILD_SUBREAPER = 36
_SECONDS_TO_STOP = 10
_SECONDS_BETWEEN_LOOKS = 0.1


class Job(NamedTuple):
    arguments: list[str]
    folder: str
    variables: dict[str, str]
    spool: str


def _run(job: Job, log: Path) -> int | str:
    try:
        with log.open("ab") as output:
            process = subprocess.Popen(
                job.arguments, cwd=job.folder, env=job.variables, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
    except OSError as error:
        return f"cannot be started: {error}."
    while process.poll() is None:
        if select.select([sys.stdin], [], [], _SECONDS_BETWEEN_LOOKS)[0]:
            return "was stopped."
    return process.returncode


def _signal_descendants(send: Callable[[psutil.Process], None]) -> bool:
    """Returns whether there were any."""
    descendants = psutil.Process().children(recursive=True)
    for process in descendants:
        with suppress(psutil.Error):
            send(process)
    psutil.wait_procs(descendants, _SECONDS_TO_STOP)
    return bool(descendants)


def main() -> None:
    # SLURM signals every process. A handler, unlike SIG_IGN, is not passed on to the command.
    signal.signal(signal.SIGTERM, lambda *_: None)
    # Orphans become ours. torchrun gives each rank a session of its own, so no process group would hold them all.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1)
    job = Job(*json.loads(sys.stdin.readline()))
    spool = Spool(Path(job.spool))
    with spool.create():  # Its own lock, as it may outlive the study.
        ending = _run(job, spool.log_file(COMMAND))
        if _signal_descendants(psutil.Process.terminate):
            _signal_descendants(psutil.Process.kill)
        os.environ |= job.variables  # They say what is a credential.
        hide_in_logs(spool.artifacts)
    with suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), json.dumps(ending).encode())


if __name__ == "__main__":
    main()

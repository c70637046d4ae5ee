"""The process that uploads a run while it trains. A thread would stall steps through the GIL.

`python -m recbench.tracking.uploader SPOOL` uploads what a run left behind.
"""

import argparse
import os
import select
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool

if TYPE_CHECKING:
    from recbench.tracking.upload import Upload

_SECONDS_BETWEEN_PUSHES = 10


class BackgroundUpload:
    """The training process's handle on the uploader."""

    def __init__(self, spool: Spool, uri: str) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, str(spool.path), f"--follow={os.getpid()}"],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            # The URI may hold credentials, so it stays out of the command line and the spool.
            env=helper_variables() | {"MLFLOW_TRACKING_URI": uri},
            start_new_session=True,  # Ctrl-C stops the training, not its upload.
        )

    def finish(self) -> None:
        # A byte, not just end-of-file: forked loader workers may still hold the pipe open.
        self._process.communicate(b"\n")


def helper_variables() -> dict[str, str]:
    """For a process that has to import this recbench, installed or not."""
    search_path = [*filter(None, [os.environ.get("PYTHONPATH")]), str(Path(__file__).parents[2])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(search_path)}


def keeping_spool_hint(spool: Spool) -> str:
    return f"The run is kept. To upload it: python -m recbench.tracking.uploader {spool.path}"


def _open(spool: Spool) -> "Upload":
    # Late, so that a short run is over before MLflow's import competes with it for the CPU.
    from recbench.tracking.store import Store
    from recbench.tracking.upload import Upload

    return Upload(Store(tracking_uri()), spool)


def _follow(spool: Spool, trainer_pid: int) -> "Upload | None":
    os.nice(10)
    upload = None
    while not select.select([sys.stdin], [], [], _SECONDS_BETWEEN_PUSHES)[0] and os.getppid() == trainer_pid:
        with suppress(Exception):  # The next push sends it again, and the last reports what fails.
            upload = upload or _open(spool)
            upload.push()
    return upload


def main() -> int:
    parser = argparse.ArgumentParser(description="Upload a spooled run to MLflow.")
    parser.add_argument("spool", type=Path)
    parser.add_argument("--follow", type=int, metavar="PID", help="push until this parent process is done")
    args = parser.parse_args()
    spool = Spool(args.spool)
    if not spool.artifacts.is_dir():
        parser.error(f"{args.spool} is not a spool")
    upload = _follow(spool, args.follow) if args.follow else None
    try:
        if spool.read_record().status == "RUNNING":
            spool.end("KILLED")
        (upload or _open(spool)).finish()
    except Exception as error:
        print(f"recbench: the upload failed: {error}\n{keeping_spool_hint(spool)}", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())

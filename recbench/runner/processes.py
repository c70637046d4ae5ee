"""Fresh processes, forked from a server that has only done the imports. That saves ten seconds each."""

import multiprocessing
import multiprocessing.connection
import multiprocessing.forkserver
import os
import socket
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, Self, TypeVar

from recbench.runner import worker
from recbench.tracking.spool import Spool

Result = TypeVar("Result")

_CONTEXT = multiprocessing.get_context("forkserver")
_SECONDS_TO_STOP = 10


def start_server() -> None:
    """Returns at once; the imports go on in the background."""
    # A process that has asked the CUDA driver anything cannot fork children that use it.
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    _CONTEXT.set_forkserver_preload(["recbench.training.cli"])
    multiprocessing.forkserver.ensure_running()


def call_in_fresh_process(function: Callable[..., Result], *args: Any) -> Result:
    with ProcessPoolExecutor(1, _CONTEXT) as pool:
        return pool.submit(function, *args).result()


class Ranks:
    """The processes of one run. None outlives the `with` block."""

    def __init__(self, count: int, config_file: Path, spool: Spool) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        # With these set, Lightning does not launch ranks itself.
        shared = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port),
            "WORLD_SIZE": str(count),
            "NODE_RANK": "0",
        }
        variables = [shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(count)]
        self._processes = [_CONTEXT.Process(target=worker.train, args=(config_file, spool, own)) for own in variables]
        self.failure: tuple[int, int] | None = None
        """The rank that failed first, and its exit code."""

    def __enter__(self) -> Self:
        for process in self._processes:
            process.start()
        return self

    def wait(self, seconds: float) -> bool:
        """Whether the run is over: all ranks have ended, or one has failed."""
        if running := [process.sentinel for process in self._processes if process.is_alive()]:
            multiprocessing.connection.wait(running, seconds)
        codes = [process.exitcode for process in self._processes]
        self.failure = next(((rank, code) for rank, code in enumerate(codes) if code), None)
        return self.failure is not None or None not in codes

    def __exit__(self, *_: object) -> None:
        for process in self._processes:
            process.terminate()
        deadline = time.monotonic() + _SECONDS_TO_STOP
        for process in self._processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()  # A rank that waits for a dead one never reaches its signal handler.
            process.join()

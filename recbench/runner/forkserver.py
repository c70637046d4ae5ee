"""Forks fresh processes from one that has only done the imports. That saves ten seconds each.

It is run by its path, with any interpreter, and serves that environment's own recbench if it has one, which may be
another version. So it imports recbench late, and only by names that every version keeps: `runner.builds.check_builds`,
`training.cli`, `runner.worker` and `tracking.spool.Spool`.
"""

import ctypes
import importlib
import importlib.machinery
import importlib.util
import json
import multiprocessing
import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

_FORK = multiprocessing.get_context("fork")
_SECONDS_TO_STOP, _SECONDS_TO_STOP_SEVERAL = 10, 3
_PR_SET_PDEATHSIG = 1


def send(connection: Connection, message: Any) -> None:
    connection.send_bytes(json.dumps(message).encode())  # Not pickle: the two ends may be different versions.


def receive(connection: Connection) -> Any:
    return json.loads(connection.recv_bytes())


def _import_from_worktree(checkout: str, worktree: str) -> None:
    spec = importlib.util.spec_from_file_location("from_worktree", Path(__file__).with_name("from_worktree.py"))
    assert spec is not None
    assert spec.loader is not None
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    module.FromWorktree(checkout, worktree).install()


def _choose_recbench(same_interpreter: bool) -> None:
    """The one on PYTHONPATH, else another interpreter's own, else the one that this file is in."""
    find = importlib.machinery.PathFinder.find_spec
    search_path = list(filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))
    spec = find("recbench", search_path) if same_interpreter else importlib.util.find_spec("recbench")
    if not spec or not spec.origin:
        spec = find("recbench", [str(Path(__file__).parents[2])])
    assert spec is not None
    assert spec.loader is not None
    sys.modules["recbench"] = package = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(package)


def _fork(runner: Connection, function: Callable[..., Any], *args: Any) -> multiprocessing.process.BaseProcess:
    def as_a_new_process() -> None:
        runner.close()
        os.setpgid(0, 0)  # So that its loader workers can be found after its death.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        function(*args)

    process = _FORK.Process(target=as_a_new_process)
    process.start()
    return process


def _outcome(function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    try:
        return {"result": function(*args)}
    except Exception as error:
        for_users = any(kind.__name__ == "UsageError" for kind in type(error).__mro__)
        return {"error": str(error) if for_users else f"{type(error).__name__}: {error}"}


def _call(runner: Connection, function: Callable[..., Any], *args: Any) -> dict[str, Any]:
    reader, writer = _FORK.Pipe(duplex=False)
    process = _fork(runner, lambda: send(writer, _outcome(function, *args)))
    writer.close()
    try:
        if runner not in wait([runner, reader]):
            return receive(reader)
    except EOFError:
        pass
    finally:
        _stop([process])
    return {"error": f"Its process ended with {process.exitcode}, and no message."}


def _train(runner: Connection, worker: Any, config_file: str, spool: str, ranks: list[dict[str, str]]) -> None:
    """Sends the ranks' exit codes whenever they change, until any word from the runner stops them all."""
    arguments = Path(config_file), importlib.import_module("recbench.tracking.spool").Spool(Path(spool))
    processes, sent = [], None
    try:
        for variables in ranks:
            processes.append(_fork(runner, worker.train, *arguments, variables))
        while True:
            if (codes := [process.exitcode for process in processes]) != sent:
                send(runner, {"result": (sent := codes)})
            running = [process.sentinel for process, code in zip(processes, codes, strict=True) if code is None]
            # With a timeout, as a dead rank's loader workers keep its sentinel open.
            if runner in wait([runner, *running], 0.25):
                return
    finally:
        # A rank that waits for another never reaches its signal handler.
        _stop(processes, _SECONDS_TO_STOP if ranks[0]["WORLD_SIZE"] == "1" else _SECONDS_TO_STOP_SEVERAL)
        if hasattr(worker, "after_training"):  # An older version's has none.
            worker.after_training(arguments[1])


def _stop(processes: list[multiprocessing.process.BaseProcess], seconds: float = _SECONDS_TO_STOP) -> None:
    for process in processes:
        process.terminate()
    deadline = time.monotonic() + seconds
    for process in processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        assert process.pid is not None
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.join()


@contextmanager
def _without_starting_cuda() -> Iterator[None]:
    """Imports ask whether there is a GPU. torch answers through NVML, but for a MIG instance it would start CUDA."""
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
    if not visible.startswith("MIG-"):
        yield
        return
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"  # NVML counts the GPU that the instance is a part of.
    try:
        yield
    finally:
        os.environ["CUDA_VISIBLE_DEVICES"] = visible


@_without_starting_cuda()
def _load(same_interpreter: bool, moved: list[str], last_paths: list[str]) -> Any:
    if moved:
        _import_from_worktree(*moved)
    sys.path += last_paths
    _choose_recbench(same_interpreter)
    importlib.import_module("recbench.runner.builds").check_builds()
    importlib.import_module("recbench.training.cli")
    return importlib.import_module("recbench.runner.worker")


def _serve(runner: Connection) -> None:
    loaded = _outcome(_load, *receive(runner))
    while True:
        request, *arguments = receive(runner)
        if request == "stop":
            send(runner, {"result": None})
        elif "error" in loaded:
            send(runner, loaded)
        elif request == "train":
            _train(runner, loaded["result"], *arguments)
        elif not hasattr(loaded["result"], request):  # The worker is older than this question.
            send(runner, {"result": None})
        else:
            send(runner, _call(runner, getattr(loaded["result"], request), *map(Path, arguments)))


if __name__ == "__main__":
    for number in (signal.SIGINT, signal.SIGTERM):  # The runner decides what they end.
        signal.signal(number, signal.SIG_IGN)
    with suppress(EOFError, ConnectionError):  # The runner is gone.
        _serve(Connection(int(sys.argv[1])))
    os._exit(0)  # Unloading torch would take seconds.

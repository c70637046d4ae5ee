"""Starts Python processes in a fraction of a second, by forking them from one that has imported the libraries.

After `install`, `subprocess.Popen` does this by itself for `python -m MODULE` and `python SCRIPT`, here and in every
process that is started so. The result is a real child of its caller, with the directory, variables, files, session,
signals and /proc entries that `exec` would have given it. recbench itself is imported anew in each.

    pytest ─┬─ zygote                 has imported LIBRARIES, and runs nothing
            └─ recbench fit ─┬─ zygote     a copy, made before `fit` began
                             └─ uploader

A zygote forks twice, and the process in the middle ends. The caller is a subreaper for that moment, so Linux makes it
the orphan's parent.

These start cold, as they would without this file: `python -c`, an interpreter with an option other than -u or -P, one
whose variables differ in READ_AT_START, whatever a forked process starts, and everything while COLD is set.

A test of what is imported needs a cold process. So does one of what `gc.collect()` costs, as the libraries' objects
are frozen here.
"""

import atexit
import ctypes
import fcntl
import gc
import json
import os
import pickle
import runpy
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import store_template

COLD = "RECBENCH_TEST_COLD"
CONSTANTS = "RECBENCH_TEST_CONSTANTS"  # JSON: by module, the constants to change before `python -m` calls its `main`.
LIBRARIES = (
    *("torch", "torch._dynamo", "torch.distributed.checkpoint", "torch.distributed.optim", "torch.distributed.run"),
    *("triton", "numba", "attrs", "filelock", "alembic.command", "sqlalchemy.dialects.sqlite"),
    *("lightning.pytorch.cli", "torchrec", "torchrec.distributed.train_pipeline", "torchrec.models.dlrm"),
    *("mlflow", "mlflow.db", "mlflow.store.tracking.sqlalchemy_store", "mlflow.store.model_registry.sqlalchemy_store"),
    *("pandas", "pyarrow.csv", "pyarrow.parquet", "scipy.optimize", "matplotlib.figure", "rich.progress", "pytest"),
)
READ_AT_START = ("PYTHON", "LANG", "LC_", "LD_", "OMP_", "NUMBA_", "TRITON_INTERPRET", "TORCH_LOGS")

_LIBC = ctypes.CDLL(None, use_errno=True)
_PR_SET_CHILD_SUBREAPER, _CLONE_NEWNET = 36, 0x40000000
_ROOM = 100_000  # Bytes for a process's arguments, and as many for its variables.
_MOST_FILES = 64
_fork_exec = subprocess._fork_exec


@dataclass
class Command:
    argv: list[str]
    variables: dict[str, str]
    folder: str
    descriptors: list[int]
    """The numbers that the files which come with the command are to have."""
    ignored_signals: list[int]
    new_session: bool
    group: int
    namespace: str | None


class Zygote:
    """The caller's end. Without a connection, the zygote is started when it is first needed."""

    def __init__(self, variables, connection=None):
        self._variables, self._connection = variables, connection
        self._owner, self._lock = os.getpid(), threading.Lock()

    def serves(self, variables):
        mine = os.getpid() == self._owner
        return mine and not variables.get(COLD) and _read_at_start(variables) == _read_at_start(self._variables)

    def fork(self, command, files):
        """The new process's id, or None if the zygote has been killed along with its parent's other children."""
        ours, theirs = socket.socketpair()
        with self._lock, ours, theirs:
            self._connection = self._connection or self._start()
            _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 1)
            try:
                socket.send_fds(self._connection, [pickle.dumps(command)], [theirs.fileno(), *files])
                theirs.close()
                return int(ours.recv(16) or 0) or None
            except ConnectionError:
                return None
            finally:
                _LIBC.prctl(_PR_SET_CHILD_SUBREAPER, 0)

    def close(self):
        if self._connection:
            self._connection.close()

    def _start(self):
        ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", "import warm; warm.main()", str(theirs.fileno()), " " * _ROOM],
                env=self._variables | {"PYTHONPATH": str(Path(__file__).parent), "ROOM": " " * _ROOM},
                cwd="/",
                stdin=subprocess.PIPE,  # Python's streams remember whether they can seek, and a pipe cannot.
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                pass_fds=[theirs.fileno()],
            )
        assert ours.recv(1), self._process.stdout.read().decode()
        return ours


def install(zygote=None):
    """Replaces only the call in which `Popen` forks. Its pipes, waiting and signals are the standard library's."""
    zygote = zygote or Zygote(dict(os.environ))
    os.register_at_fork(after_in_child=zygote.close)  # So that the zygote ends with this process.

    def fork_exec(*arguments):
        args, _, _, kept, folder, env, stdin, _, _, stdout, _, stderr, _, errors, _, session, group = arguments[:17]
        argv, namespace = list(map(os.fsdecode, args)), None
        if argv[:3] == ["ip", "netns", "exec"]:
            namespace, argv = argv[3], argv[4:]
        variables = dict(os.environ if env is None else (os.fsdecode(entry).split("=", 1) for entry in env))
        has_preexec_fn = any(map(callable, arguments))
        if _program(argv) and zygote.serves(variables) and Path(folder or ".").is_dir() and not has_preexec_fn:
            files = {number: number if file == -1 else file for number, file in enumerate([stdin, stdout, stderr])}
            files |= {number: number for number in kept if number != errors}
            ignored = [each for each in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(each) == signal.SIG_IGN]
            folder, group = str(Path(folder or ".").absolute()), os.getpgrp() if group == -1 else group
            command = Command(argv, variables, folder, list(files), ignored, session, group, namespace)
            if pid := zygote.fork(command, files.values()):
                return pid
        return _fork_exec(*arguments)

    subprocess._fork_exec, subprocess._USE_POSIX_SPAWN = fork_exec, False


def _program(argv):
    """What follows the interpreter and its options, if this can start warm."""
    words = argv[1:] if argv[0] == sys.executable else []
    while words[:1] in (["-u"], ["-P"]):
        words = words[1:]
    return words if words and (words[0] == "-m" or not words[0].startswith("-")) else None


def _read_at_start(variables):
    return {name: value for name, value in variables.items() if name.startswith(READ_AT_START) and name != "PYTHONPATH"}


def main():
    """The first zygote. Only the processes that it forks get past `_serve`."""
    variables, connection = dict(os.environ), socket.socket(fileno=int(sys.argv[1]))
    sys.path.remove(variables["PYTHONPATH"])
    gc.disable()
    for name in LIBRARIES:
        import_module(name)
    store_template.install()
    sys.modules["sqlalchemy.orm"].configure_mappers()
    gc.freeze()  # Or each process would copy all these objects' pages, by collecting among them.
    gc.enable()
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    connection.send(b"!")

    while True:
        command, reply, files = _serve(connection)
        _take_place(command)
        ours, connection = socket.socketpair(type=socket.SOCK_SEQPACKET)
        if os.fork():
            break
        ours.close()  # This is the new process's own zygote, which must not hold its files open.
        for file in (reply, *files):
            os.close(file)
    connection.close()
    _become(command, reply, files, ours.detach(), variables)
    try:
        _run(command.argv)
    except SystemExit as end:
        if not isinstance(end.code, int | None):
            raise
        _exit(end.code or 0)
    _exit(0)


def _serve(connection):
    while True:
        request, files, *_ = socket.recv_fds(connection, 2 * _ROOM, _MOST_FILES)
        if not request:
            os._exit(0)
        if not (middle := os.fork()):
            middle = os.getpid()
            if os.fork():
                os._exit(0)
            connection.close()
            while os.getppid() == middle:
                time.sleep(0.002)
            return pickle.loads(request), files[0], files[1:]
        for file in files:
            os.close(file)
        os.waitpid(middle, 0)


def _take_place(command):
    """What the process's own children inherit through its zygote."""
    if command.new_session:
        os.setsid()
    else:
        os.setpgid(0, command.group)
    if command.namespace:
        with Path("/run/netns", command.namespace).open() as namespace:
            assert _LIBC.setns(namespace.fileno(), _CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())


def _become(command, reply, files, zygote, zygotes_variables):
    """Does what `exec` and the start of Python would have done."""
    reply, zygote, *files = (_move_above(max(command.descriptors), file) for file in (reply, zygote, *files))
    for file, number in zip(files, command.descriptors, strict=True):
        os.dup2(file, number)
        os.close(file)
    os.chdir(command.folder)
    os.environ.clear()
    os.environ.update(command.variables)
    _show_in_proc(command)
    for number, handler in {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}.items():
        signal.signal(number, signal.SIG_IGN if number in command.ignored_signals else handler)
    with suppress(BrokenPipeError):  # The caller has died.
        os.write(reply, str(os.getpid()).encode())
    os.close(reply)
    install(Zygote(zygotes_variables, socket.socket(fileno=zygote)))

    # What the libraries settle when they are imported.
    rank_zero = sys.modules["lightning.fabric.utilities.rank_zero"]
    rank_zero.rank_zero_only.rank = rank_zero._get_rank() or 0
    sys.modules["torch"].default_generator.seed()
    sys.modules["numpy"].random.seed()
    sys.modules["tempfile"].tempdir = None


def _move_above(number, file):
    moved = fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, number + 1)
    os.close(file)
    return moved


def _show_in_proc(command):
    """/proc shows the memory in which the first zygote got its arguments and variables."""
    bounds = [int(field) for field in Path("/proc/self/stat").read_text().rpartition(")")[2].split()[45:49]]
    variables = [f"{name}={value}" for name, value in command.variables.items()]
    for words, (start, end) in ((command.argv, bounds[:2]), (variables, bounds[2:])):
        ctypes.memmove(start, os.fsencode("\0".join(words)).ljust(end - start, b"\0"), end - start - 1)


def _run(argv):
    program = _program(argv)
    options = argv[1 : -len(program)]
    if "-u" in options:
        sys.stdout.reconfigure(line_buffering=True)
    first = [] if "-P" in options else [Path() if program[0] == "-m" else Path(program[0]).resolve().parent]
    search_path = filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    sys.path[:0] = [str(Path(entry).absolute()) for entry in (*first, *search_path)]
    sys.modules["__main__"] = module = ModuleType("__main__")
    sys.orig_argv = argv
    if program[0] == "-m":
        sys.argv[:] = ["-m", *program[2:]]
        if constants := json.loads(os.environ.get(CONSTANTS, "{}")).get(program[1]):
            with patch.multiple(program[1], **constants):
                sys.exit(sys.modules[program[1]].main())
        runpy._run_module_as_main(program[1])
    else:
        sys.argv[:], script = program, Path(program[0]).absolute()
        module.__file__ = str(script)
        exec(compile(script.read_bytes(), script, "exec"), vars(module))


def _exit(code):
    """As Python exits, up to the unloading of the libraries, which takes a second."""
    threading._shutdown()
    atexit._run_exitfuncs()
    vars(sys.modules["__main__"]).clear()  # Closes the files that a script has left open.
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError, ValueError):
            stream.flush()
    _LIBC.fflush(None)
    os._exit(code)

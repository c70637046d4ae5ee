"""The runner's end of `forkserver.py`: one server for each Python environment that an experiment uses."""

import os
import shutil
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Self

from recbench.credentials import shown_value
from recbench.errors import UsageError
from recbench.runner import forkserver
from recbench.runner.config import Config, Scientific, as_file, is_whole
from recbench.runner.experiment import Resources
from recbench.supervisor.rank_status import RankProbe, State
from recbench.tracking.failures import Failure
from recbench.tracking.location import users_variables
from recbench.tracking.spool import Spool
from recbench.user_cache import cache_dir

# By default, OpenMP's idle threads spin for milliseconds, which on a busy machine takes the core from those with work.
# Not to spin at all is far slower on an idle one.
_BRIEF_SPINNING = {"OMP_WAIT_POLICY": "passive", "GOMP_SPINCOUNT": "3000"}


@dataclass(frozen=True)
class PythonEnv:
    """The interpreter and the environment that a variant runs in."""

    python: str | None = None
    changes: tuple[tuple[str, str | None], ...] = ()
    """To the runner's own variables. None removes one, and PYTHONPATH goes before the runner's."""
    folder: Path = field(default_factory=Path.cwd)
    """The working directory."""
    moved: tuple[Path, ...] = ()
    """A checkout, and the worktree that is imported from in its place."""

    @classmethod
    def take_from(cls, config: Config) -> Self:
        """Removes `python` and `env`, which leaves what `recbench fit` takes."""
        python, env = config.pop("python", None), config.pop("env", None) or {}
        if not isinstance(env, dict):
            raise UsageError(f"env must be a mapping of variables to values, not {env!r}.")
        for name, value in env.items():
            # YAML has by now made True of `on`, and 12.1 of `12.10`.
            if (
                not name
                or "=" in name
                or "\0" in f"{name}{value}"
                or not (is_whole(value) or isinstance(value, str | Scientific | None))
            ):
                raise UsageError(f"env cannot set {name!r} to {value!r}. Give a variable's name, and text in quotes.")
        for entry in str(env.get("PYTHONPATH") or "").split(os.pathsep):
            if not Path(entry).exists():  # Python would pass over it, and a build would be compared with itself.
                raise UsageError(f"env.PYTHONPATH has {entry!r}, which does not exist.")
        if python is not None:
            if not (found := shutil.which(Path(str(python)).expanduser())):
                raise UsageError(f"python is {python!r}, which is not a program that can be run. Check its path.")
            python = str(Path(found).absolute())  # Not resolved: a virtual environment's is a link to another's.
        return cls(python, tuple(sorted((name, value if value is None else str(value)) for name, value in env.items())))

    def own_paths(self) -> list[Path]:
        """Those of the PYTHONPATH among its changes."""
        entries = (dict(self.changes).get("PYTHONPATH") or "").split(os.pathsep)
        return [Path(entry).resolve() for entry in entries if entry]

    def shown_variables(self) -> dict[str, str]:
        return {name: "(unset)" if value is None else shown_value(name, value) for name, value in self.changes}

    def variables(self, **needed: str) -> dict[str, str]:
        """`needed` wins over the runner's own, but not over the changes."""
        changes = dict(self.changes)
        if first := changes.get("PYTHONPATH"):
            changes["PYTHONPATH"] = os.pathsep.join(filter(None, [first, os.environ.get("PYTHONPATH")]))
        cache = {"RECBENCH_CACHE_DIR": str(cache_dir())}  # The same one, whatever its working directory or HOME.
        variables = {**users_variables(), **needed, **cache, **changes}
        return {name: value for name, value in variables.items() if value is not None}


class ServerKilled(UsageError):
    """As by the kernel, when memory runs out. It cuts a study off, and is no verdict on its config."""


class ForkServer:
    """It starts importing at once, in the background. No process outlives `close`."""

    def __init__(self, env: PythonEnv, last_paths: list[Path]) -> None:
        self._python = env.python or sys.executable
        self._connection, theirs = Pipe()
        self._answered = False
        self._exit_codes: list[int | None] = []
        spinning = {} if _BRIEF_SPINNING.keys() & {*os.environ, *dict(env.changes)} else _BRIEF_SPINNING
        with theirs:
            try:
                self._process = subprocess.Popen(
                    [self._python, "-P", forkserver.__file__, str(theirs.fileno())],
                    cwd=env.folder,
                    # A process that has asked the CUDA driver anything cannot fork children that use it.
                    env=env.variables(PYTORCH_NVML_BASED_CUDA_CHECK="1", **spinning),
                    stdin=subprocess.DEVNULL,
                    stdout=sys.__stderr__,
                    pass_fds=[theirs.fileno()],
                    start_new_session=True,  # It has to outlive a runner whose group is killed, to stop the ranks.
                )
            except OSError as error:
                raise UsageError(f"Cannot start {self._python}: {error.strerror}.") from None
        self._send(env.python is None, list(map(str, env.moved)), list(map(str, last_paths)))

    def close(self) -> None:
        self._connection.close()
        if not self._answered:  # It has forked nothing that needs stopping, and may be importing for a long time yet.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(0.2)
            self._process.kill()
        self._process.wait()

    def has_gpu(self) -> bool:
        self._send("has_gpu")
        return self._answer()

    def resources(self, config: Config) -> Resources:
        def ask(question: str) -> Any:
            with as_file({"trainer": config.get("trainer") or {}}) as file:
                self._send(question, str(file))
                return self._answer()

        ranks, on_gpu = ask("resources")
        return Resources(ranks, on_gpu, lambda: ask("has_fp8"))

    def check(self, config_file: Path) -> tuple[int, list[str]]:
        """See `worker.check`."""
        self._send("check", str(config_file))
        return self._answer()

    def start(self, config_file: Path, spool: Spool, ranks: list[dict[str, str]]) -> None:
        """A rank for each set of variables. `stop` must follow, however they end."""
        self._send("train", str(config_file), str(spool.path), ranks)
        self._exit_codes = [None] * len(ranks)

    def exit_codes(self) -> list[int | None]:
        """At most one more failure at each call, since their order is all that an older version's ranks tell."""
        failed = sum(map(bool, self._exit_codes))
        while sum(map(bool, self._exit_codes)) == failed and self._connection.poll():
            self._exit_codes = self._answer()
        return self._exit_codes

    def stop(self) -> None:
        """Returns once the ranks and their children have ended."""
        self._send("stop")
        with suppress(UsageError):  # The server is gone, and its ranks with it.
            while self._answer() is not None:
                pass

    def _send(self, *message: Any) -> None:
        with suppress(ConnectionError):  # `_answer` reports it.
            forkserver.send(self._connection, message)

    def _answer(self) -> Any:
        try:
            answer = forkserver.receive(self._connection)
        except (EOFError, ConnectionError):
            if (code := self._process.wait()) == -signal.SIGKILL:
                raise ServerKilled(f"{self._python} {how_it_ended(code)} Memory may have run out.") from None
            ending = f"{self._python} ended with {code}"
            raise UsageError(f"{ending}. It must be Python 3.11 or newer, with recbench's dependencies.") from None
        self._answered = True
        if "error" in answer:
            raise UsageError(answer["error"])
        return answer["result"]


class ForkedRanks:
    """The ranks of one run that a server has forked, as `supervise` sees them."""

    def __init__(
        self,
        server: ForkServer,
        config_file: Path,
        spool: Spool,
        variables: dict[int, dict[str, str]],
        hang_timeout: float | None,
        on_poll: Callable[[], None],
    ) -> None:
        self._server, self._on_poll = server, on_poll
        self._probes = {rank: RankProbe(spool, rank, hang_timeout) for rank in variables}
        server.start(config_file, spool, list(variables.values()))

    def states(self) -> dict[int, State]:
        self._on_poll()
        codes = zip(self._probes.items(), self._server.exit_codes(), strict=True)
        return {rank: probe.state(code == 0, how_it_ended(code) if code else None) for (rank, probe), code in codes}

    def stop(self) -> None:
        self._server.stop()

    def wait(self, failure: Failure | None) -> None:
        """`stop` has waited."""


def how_it_ended(code: int) -> str:
    if code > 0:
        return f"exited with {code}."
    return f"was killed by {next((each.name for each in signal.Signals if each == -code), f'signal {-code}')}."

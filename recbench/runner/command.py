"""An experiment's `command`: filling its braces from the settings, and following its process as a supervisor does."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from recbench.errors import UsageError, suggest
from recbench.records import dotted_items
from recbench.runner import reaper
from recbench.runner.config import Config, as_argument, is_whole, parse_yaml
from recbench.runner.forkserver_client import PythonEnv, how_it_ended
from recbench.supervisor.rank_status import RankProbe, State, find_hang
from recbench.supervisor.session import STUDY_VARIABLE
from recbench.tracking.failures import Failure, Kind, written_failure
from recbench.tracking.location import helper_variables
from recbench.tracking.spool import COMMAND, Spool, StepReader

_BRACES = re.compile(r"\{\{|\}\}|\{([^{}]*)\}")
_LEAST_PERF = {"warmup_steps": 0, "profile_steps": 0, "profile_start": 1}
_DEFAULT_HANG_TIMEOUT = 600
_HOW_TO_RECORD = (
    "Put the training loop in `with recbench.Recorder() as recorder:`, and end each step with `recorder.step()`. "
    "Under Lightning, add `recbench.PerfCallback()` to the Trainer's callbacks."
)


@dataclass(frozen=True)
class Command:
    template: list[str]
    arguments: list[str]
    params: dict[str, str]
    """The user's own settings."""
    unused: list[str]
    """Those of them that fill no brace."""
    perf: dict[str, int]
    """For the script's recorder."""
    hang_timeout: float

    @classmethod
    def of(cls, config: Config) -> Self:
        """From a variant's config, without its `python` and `env`."""
        settings = dict(config)
        template, perf = _template(settings.pop("command")), _perf(settings.pop("perf", None) or {})
        hang_timeout = _seconds(settings.pop("hang_timeout", _DEFAULT_HANG_TIMEOUT))
        params = {key: as_argument(value) for key, value in dotted_items(settings) if value is not None}
        used: set[str] = set()

        def fill(brace: re.Match[str]) -> str:
            if (name := brace[1]) is None:
                return brace[0][0]
            if (value := _look_up(settings, name)) is None:
                nearest = f" {suggest(name, params)}" if params else ""
                advice = "Give it a value under `base` or with --set. For a brace itself, write two."
                raise UsageError(f"No setting fills {brace[0]} in the command.{nearest} {advice}")
            used.update(key for key in params if f"{key}.".startswith(f"{name}."))
            return as_argument(value)

        arguments = [_BRACES.sub(fill, each) for each in template]
        if any("\0" in each for each in arguments):
            raise UsageError("An argument of the command holds a NUL character, which no program can be given.")
        return cls(template, arguments, params, [key for key in params if key not in used], perf, hang_timeout)

    def located(self, env: PythonEnv) -> Self:
        """With its program's whole path."""
        program, *rest = self.arguments
        if program == "python" and "PATH" not in dict(env.changes):
            return replace(self, arguments=[env.python or sys.executable, *rest])
        is_path = os.sep in program
        wanted = env.folder / Path(program).expanduser() if is_path else program
        if found := shutil.which(wanted, path=_variables(env).get("PATH", "")):
            return replace(self, arguments=[str(Path(found).absolute()), *rest])
        if (env.folder / program).is_file():
            advice = f"Start with its interpreter, as in [python, {program}]."
            raise UsageError(f"The command {program!r} is a file here, but not a program that can be run. {advice}")
        raise UsageError(f"The command {program!r} is not found {'in ' + str(env.folder) if is_path else 'on PATH'}.")


def _template(written: Any) -> list[str]:
    if not isinstance(written, list) or not written:
        example = '[python, train.py, "--batch-size={batch_size}"]'
        raise UsageError(f"command must be a list, as no shell is involved. For example: {example}")
    template = []
    for each in written:
        if isinstance(each, dict) and list(each.values()) == [None]:  # What YAML makes of {name} without quotes.
            each = f"{{{next(iter(each))}}}"
        if each is None or isinstance(each, dict | list):
            raise UsageError(f"Each argument of command must be text, and {each!r} is not. Put it in quotes.")
        template.append(str(each))
    return template


def _look_up(settings: Config, name: str) -> Any:
    value: Any = settings
    for part in name.split("."):
        value = (value.get("init_args", {}) | value).get(part) if isinstance(value, dict) else None
    return value


def _perf(written: Any) -> dict[str, int]:
    if not isinstance(written, dict):
        raise UsageError(f"perf holds the recorder's settings, such as perf.warmup_steps, and cannot be {written!r}.")
    perf = {}
    for name, value in written.items():
        if name not in _LEAST_PERF:
            raise UsageError(f"Unknown key {name!r} under perf. {suggest(name, _LEAST_PERF)}")
        number = int(value) if str(value).isdecimal() else parse_yaml(str(value), f"perf.{name}")
        if not is_whole(number) or number < _LEAST_PERF[name]:
            raise UsageError(f"perf.{name} must be a whole number of at least {_LEAST_PERF[name]}, not {value!r}.")
        perf[name] = int(number)
    return perf


def _seconds(written: Any) -> float:
    with suppress(TypeError, ValueError):
        if 0 < float(written) < math.inf:
            return float(written)
    raise UsageError(f"hang_timeout is a number of seconds above 0, not {written!r}.")


def _variables(env: PythonEnv) -> dict[str, str]:
    """As in the interpreter's environment once activated, so that `torchrun` is that one's."""
    variables = {"PYTHONUNBUFFERED": "1"} | env.variables()  # Or a script that is killed would leave no log.
    if "PATH" not in dict(env.changes):
        folders = [str(Path(env.python or sys.executable).parent), variables.get("PATH", os.defpath)]
        variables["PATH"] = os.pathsep.join(folders)
    return variables


def has_gpu(env: PythonEnv) -> bool:
    question = [env.python or sys.executable, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    return subprocess.run(question, env=_variables(env), capture_output=True).returncode == 0


class RunningCommand:
    """To `supervise`, the command is the run's only rank, whatever it starts."""

    def __init__(self, command: Command, env: PythonEnv, spool: Spool, on_poll: Callable[[], None]) -> None:
        self._command, self._spool, self._on_poll = command, spool, on_poll
        self._probes: dict[int, RankProbe] = {}
        self._row_bytes, self._moved = 0, time.monotonic()
        self._end: State | None = None
        spool.write_json("command", {"arguments": command.arguments, "folder": str(env.folder)})
        study = json.dumps({"spool": str(spool.path), "perf": command.perf})
        job = reaper.Job(command.arguments, str(env.folder), _variables(env) | {STUDY_VARIABLE: study}, str(spool.path))
        self._reaper = subprocess.Popen(
            [sys.executable, "-P", "-m", reaper.__name__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=helper_variables(),
            text=True,
            start_new_session=True,  # It has to outlive a runner whose group is killed, to stop the command.
        )
        print(json.dumps(job), file=self._reaper.stdin, flush=True)  # Not as arguments, which other users can read.

    def states(self) -> dict[int, State]:
        self._on_poll()
        if not self._end:
            failure = self._hang() if self._reaper.poll() is None else self._failure()
            if failure or self._reaper.returncode is not None:
                self._end = State(finished=not failure, failure=failure)
        return {0: self._end or State()}

    def stop(self) -> None:
        if self._reaper.returncode is None:
            self._reaper.communicate()

    def wait(self, failure: Failure | None) -> None:
        """`stop` has waited."""

    def _failure(self) -> Failure | None:
        ending = json.loads(self._reaper.communicate()[0] or '"lost its reaper process."')
        written = written_failure(self._spool)
        if written and (written.kind == Kind.FAULT or not ending):
            return written
        if ending:  # The ranks' other failures are only their launcher's answer to this.
            return Failure(
                COMMAND, Kind.FAULT, ending if isinstance(ending, str) else how_it_ended(ending), time.time()
            )
        if not StepReader(self._spool.steps_file(0)).read_new():
            return Failure(COMMAND, Kind.FAULT, f"recorded no step. {_HOW_TO_RECORD}", time.time())
        return None

    def _hang(self) -> Failure | None:
        timeout, spool = self._command.hang_timeout, self._spool
        for rank in range(len(self._probes), spool.read_record().ranks):
            self._probes[rank] = RankProbe(spool, rank, timeout)
        states = {rank: probe.state(False, None) for rank, probe in self._probes.items()}
        if (row_bytes := sum(path.stat().st_size for path in spool.path.glob("*.steps"))) != self._row_bytes:
            self._row_bytes, self._moved = row_bytes, time.monotonic()
        if time.monotonic() - self._moved < timeout:
            return None
        if written := written_failure(spool):  # The others wait for a rank that has failed.
            return written
        what = f"hangs: it has ended no step for {timeout:g} s. If it needs longer, add a larger `hang_timeout`."
        if not row_bytes:
            what += f" If it has no recorder yet: {_HOW_TO_RECORD}"
        blamed = find_hang(states, timeout, time.time())
        rank = blamed.rank if blamed else 0
        where = f"Rank {rank} was last seen at:\n{states[rank].stack}" if states[rank].stack else ""
        return Failure(COMMAND, Kind.HANG, what, time.time(), where)

"""What `recbench run --resume` continues: an experiment's latest invocation, as its stored runs tell of it."""

import hashlib
import json
import socket
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Self

from recbench.errors import UsageError
from recbench.records import StudyTag
from recbench.runner.config import Config
from recbench.tracking.spool import Spool, all_spools

if TYPE_CHECKING:
    from recbench.tracking.catalog import Catalog

PLAN_ARTIFACT = "study"
_SECONDS_TO_STOP = 15  # The ranks of a runner that was killed get ten.
_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True)
class StudySettings:
    """Each run of an invocation keeps a copy."""

    variants: list[str]
    repeats: int
    settings: dict[str, str]
    """For each key, a digest of its values in all variants. Their own configs would grow with the square of a grid."""

    @classmethod
    def of(cls, variants: list[str], repeats: int, configs: dict[str, Config]) -> Self:
        values = defaultdict(list)
        for variant, config in sorted(configs.items()):
            for key, value in _leaves(config):
                values[key].append((variant, value))
        return cls(variants, repeats, {key: _digest(each) for key, each in values.items()})

    def require_same(self, stopped: "StudySettings") -> None:
        advice = "Give the arguments and the file that it had, or leave out --resume to start a new one."
        if set(self.variants) != set(stopped.variants):
            raise UsageError(f"The study to resume has other variants: {', '.join(stopped.variants)}. {advice}")
        keys = [key for key in self.settings | stopped.settings if self.settings.get(key) != stopped.settings.get(key)]
        if keys:
            more = f" and {len(keys) - _DIFFERENCES_SHOWN} more" if len(keys) > _DIFFERENCES_SHOWN else ""
            differing = ", ".join(keys[:_DIFFERENCES_SHOWN]) + more
            raise UsageError(f"The config differs from that of the study to resume, in {differing}. {advice}")


@dataclass(frozen=True)
class ResumeState:
    invocation: str
    plan: StudySettings
    finished: dict[tuple[int, str], dict[str, float]]
    """The metrics of each finished run, by repeat and variant."""

    @classmethod
    def latest(cls, catalog: "Catalog", experiment: str) -> Self:
        runs = [run for run in catalog.runs(experiment) if run.invocation] if experiment in catalog.experiments else []
        if not runs:
            raise nothing_to_resume(experiment)
        runs = [run for run in runs if run.invocation == runs[-1].invocation]
        if not (plan := next(filter(None, (run.json(PLAN_ARTIFACT) for run in reversed(runs))), None)):
            raise UsageError(f"The latest runs of {experiment} have no {PLAN_ARTIFACT}.json. Leave out --resume.")
        finished = {(int(run.tags[StudyTag.REPEAT]), run.name): run.metrics for run in runs if run.status == "FINISHED"}
        return cls(
            str(runs[0].invocation), StudySettings(plan["variants"], plan["repeats"], plan["settings"]), finished
        )


def nothing_to_resume(experiment: str) -> UsageError:
    return UsageError(f"There is nothing to resume: the store has no study of {experiment}. Leave out --resume.")


def wait_until_stopped(uri: str, experiment: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while any(spool.is_alive() and _is_of(spool, uri, experiment) for spool in all_spools(uri)):
        if time.monotonic() > deadline:
            raise _still_running(experiment)
        time.sleep(0.25)


@contextmanager
def sole_runner(experiment: str, invocation: str) -> Iterator[None]:
    """An abstract socket's name is a lock that leaves no file behind."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as lock:
        try:
            lock.bind(f"\0recbench-study-{invocation}")
        except OSError:
            raise _still_running(experiment) from None
        yield


def _still_running(experiment: str) -> UsageError:
    return UsageError(f"A study of {experiment} is still running. Wait for it, or stop it, before you resume.")


def _is_of(spool: Spool, uri: str, experiment: str) -> bool:
    with suppress(OSError, UsageError):
        in_a_study = spool.is_meant_for(uri) and StudyTag.INVOCATION in spool.tags()
        return in_a_study and spool.read_record().experiment == experiment
    return False


def _leaves(config: Config, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in config.items():
        if isinstance(value, dict) and value:
            yield from _leaves(value, prefix if key == "init_args" else f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}", value


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:12]

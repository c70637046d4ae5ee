"""What `recbench run --resume` continues: an experiment's latest study, as its stored runs tell of it."""

import hashlib
import json
import socket
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

from recbench.credentials import HIDDEN
from recbench.errors import UsageError
from recbench.records import StudyTag, dotted_items
from recbench.runner.config import Config, Scientific
from recbench.tracking.location import sqlite_file
from recbench.tracking.spool import Spool, all_spools
from recbench.tracking.uploader import sync

if TYPE_CHECKING:
    from recbench.tracking.runs import Run

SETTINGS_ARTIFACT = "study"
_SECONDS_TO_STOP = 15  # The ranks of a runner that was killed get ten.
_DIFFERENCES_SHOWN = 5


@dataclass(frozen=True)
class StudySettings:
    """Each run of a study keeps a copy."""

    variants: list[str]
    repeats: int
    settings: dict[str, str]
    """For each key, a digest of its values in all variants. Their own configs would grow with the square of a grid."""
    if_hidden: dict[str, str] = field(default_factory=dict)
    """The digests that variables have in a study of an earlier release, which took more of them for credentials."""

    @classmethod
    def of(cls, variants: list[str], repeats: int, configs: dict[str, Config]) -> Self:
        values = defaultdict(list)
        for variant, config in sorted(configs.items()):
            for key, value in dotted_items(config):
                values[key].append((variant, _as_in_earlier_studies(value)))
        variables = {key: each for key, each in values.items() if key.startswith("env.")}
        if_hidden = {key: _digest([(variant, HIDDEN) for variant, _ in each]) for key, each in variables.items()}
        return cls(variants, repeats, {key: _digest(each) for key, each in values.items()}, if_hidden)

    def as_json(self) -> dict[str, Any]:
        return {"variants": self.variants, "repeats": self.repeats, "settings": self.settings}

    def require_same(self, stopped: "StudySettings") -> None:
        advice = "Give the arguments and the file that it had, or leave out --resume to start a new one."
        if set(self.variants) != set(stopped.variants):
            raise UsageError(f"The study to resume has other variants: {', '.join(stopped.variants)}. {advice}")
        ours, theirs = self.settings, stopped.settings
        hidden = {key for key, digest in self.if_hidden.items() if theirs.get(key) == digest}
        keys = [key for key in ours | theirs if ours.get(key) != theirs.get(key) and key not in hidden]
        if keys:
            more = f" and {len(keys) - _DIFFERENCES_SHOWN} more" if len(keys) > _DIFFERENCES_SHOWN else ""
            differing = ", ".join(keys[:_DIFFERENCES_SHOWN]) + more
            raise UsageError(f"The config differs from that of the study to resume, in {differing}. {advice}")


@dataclass(frozen=True)
class ResumeState:
    id: str
    settings: StudySettings
    finished: "dict[tuple[int, str], Run]"
    """By repeat and variant."""

    @classmethod
    def find(cls, uri: str, experiment: str, note: Callable[[str], None]) -> Self:
        """The study's dead runs are uploaded first, as some may have finished."""
        _wait_until_stopped(uri, experiment)
        for result, sentence in sync(uri):
            note(f"Uploaded {sentence}" if result == "uploaded" else sentence)
        if not (runs := [run for run in _stored_runs(uri, experiment) if run.invocation]):
            raise UsageError(f"There is nothing to resume: the store has no study of {experiment}. Leave out --resume.")
        runs = [run for run in runs if run.invocation == runs[-1].invocation]
        if not (stored := next(filter(None, (run.json(SETTINGS_ARTIFACT) for run in reversed(runs))), None)):
            raise UsageError(f"The latest runs of {experiment} have no {SETTINGS_ARTIFACT}.json. Leave out --resume.")
        settings = StudySettings(stored["variants"], stored["repeats"], stored["settings"])
        finished = {(int(run.tags[StudyTag.REPEAT]), run.name): run for run in runs if run.status == "FINISHED"}
        return cls(str(runs[0].invocation), settings, finished)


def _stored_runs(uri: str, experiment: str) -> "list[Run]":
    from recbench.tracking.catalog import Catalog

    if (database := sqlite_file(uri)) and not database.exists():
        return []
    try:
        catalog = Catalog(uri)
    except UsageError as error:
        raise UsageError(f"--resume needs the store, which knows the runs that have finished. {error}") from None
    return catalog.runs(experiment) if experiment in catalog.experiments else []


def _wait_until_stopped(uri: str, experiment: str) -> None:
    deadline = time.monotonic() + _SECONDS_TO_STOP
    while any(spool.is_alive() and _is_of(spool, uri, experiment) for spool in all_spools(uri)):
        if time.monotonic() > deadline:
            raise _still_running(experiment)
        time.sleep(0.25)


@contextmanager
def sole_runner(experiment: str, study_id: str) -> Iterator[None]:
    """An abstract socket's name is a lock that leaves no file behind."""
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as lock:
        try:
            lock.bind(f"\0recbench-study-{study_id}")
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


def _as_in_earlier_studies(value: Any) -> Any:
    """They have the digest of 1e-2 as text."""
    if isinstance(value, dict):
        return {key: _as_in_earlier_studies(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_in_earlier_studies, value))
    return str(value) if isinstance(value, Scientific) else value


def _digest(values: object) -> str:
    return hashlib.sha256(json.dumps(values, default=str).encode()).hexdigest()[:12]

"""What `recbench run --resume` continues: an experiment's latest study, as its stored runs tell of it.

Until the store has one of its runs, a study is known only by its note, a file beside the spools.
"""

import hashlib
import json
import socket
import subprocess
import time
import uuid
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from recbench.credentials import HIDDEN, without_credentials
from recbench.errors import UsageError
from recbench.records import StudyTag, at_commit, dotted_items
from recbench.runner.config import Config, Scientific
from recbench.tracking.disk import make_store_folder, write_whole
from recbench.tracking.location import spool_root, sqlite_file
from recbench.tracking.spool import Spool, all_spools
from recbench.tracking.uploader import sync

if TYPE_CHECKING:
    from recbench.tracking.runs import Run

SETTINGS_ARTIFACT = "study"
_SECONDS_TO_STOP = 15  # The ranks of a runner that was killed get ten.
_DIFFERENCES_SHOWN = 5
_SHORT_COMMIT = 10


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
class Origin:
    """When a study started, and the code that its runs measure."""

    time: float
    commit: str | None = None
    changes: str | None = None
    """A digest of those that are not committed, if it is known."""

    @classmethod
    def here(cls, started: float) -> Self:
        commit = _git("rev-parse", "HEAD")
        return cls(started, commit, commit and _digest(_git("diff-index", "--patch", "HEAD")))

    @property
    def place(self) -> str:
        return f"at commit {self.commit[:_SHORT_COMMIT]}" if self.commit else "at no known commit"

    def __str__(self) -> str:
        return f"{datetime.fromtimestamp(self.time).astimezone():%Y-%m-%d %H:%M:%S}, {self.place}"


@dataclass(frozen=True)
class StudyNote:
    id: str
    origin: Origin
    variants: list[str] | None
    repeats: int | None
    flags: dict[str, str]
    """A digest of each that shapes the configs, which are not resolved yet."""

    @classmethod
    def new(cls, variants: list[str] | None, repeats: int | None, flags: dict[str, Any]) -> Self:
        digests = {flag: _digest(value) for flag, value in flags.items()}
        return cls(uuid.uuid4().hex, Origin.here(time.time()), variants, repeats, digests)


class Notes:
    """Of one experiment's studies in one store."""

    def __init__(self, uri: str, experiment: str) -> None:
        database = sqlite_file(uri)  # By its name alone, as the two move together.
        store = database.name if database else without_credentials(uri).rstrip("/")
        self._folder, self._prefix = spool_root(uri).parent, f"recbench-study-{_digest([store, experiment])}"
        self._made_folder = False

    def file(self, note: StudyNote) -> Path:
        return self._folder / f"{self._prefix}-{note.id}.json"

    def add(self, note: StudyNote) -> None:
        with suppress(OSError, UsageError):  # No spool can be made there either, and that is reported.
            self._made_folder = not self._folder.exists()
            make_store_folder(self._folder)
            write_whole(self.file(note), json.dumps(asdict(note)))

    def latest(self) -> StudyNote | None:
        return max(self._all(), key=lambda note: note.origin.time, default=None)

    def withdraw(self, note: StudyNote) -> None:
        """A command that is refused leaves nothing behind."""
        with suppress(OSError):
            self.file(note).unlink()
            if self._made_folder and {path.name for path in self._folder.iterdir()} <= {".gitignore"}:
                (self._folder / ".gitignore").unlink(missing_ok=True)
                self._folder.rmdir()

    def remove_until(self, started: float) -> None:
        """For when the store has a run of the study that started then."""
        with suppress(OSError, UsageError):
            for note in self._all():
                if note.origin.time <= started:
                    self.file(note).unlink(missing_ok=True)

    def _all(self) -> Iterator[StudyNote]:
        for path in self._folder.glob(f"{self._prefix}-*.json"):
            try:
                fields = json.loads(path.read_bytes())
                yield StudyNote(**fields | {"origin": Origin(**fields["origin"])})
            except FileNotFoundError:  # Its study has just ended.
                pass
            except (ValueError, KeyError, TypeError) as error:
                raise UsageError(f"{path} is damaged ({error}). Delete it.") from None


@dataclass(frozen=True)
class ResumeState:
    id: str
    origin: Origin
    variants: list[str] | None
    repeats: int | None
    settings: StudySettings | None = None
    """None if it was cut off before its first run."""
    finished: "dict[tuple[int, str], Run]" = field(default_factory=dict)
    """By repeat and variant."""

    @classmethod
    def find(cls, uri: str, experiment: str, asked: StudyNote, note: Callable[[str], None]) -> Self:
        """The study's dead runs are uploaded first, as some may have finished."""
        _wait_until_stopped(uri, experiment)
        for result, sentence in sync(uri):
            note(f"Uploaded {sentence}" if result == "uploaded" else sentence)
        runs = _latest_study(uri, experiment)
        stored = next(filter(None, (run.json(SETTINGS_ARTIFACT) for run in reversed(runs))), {})
        origin = _origin_of(runs, stored) if runs else None
        notes = Notes(uri, experiment)
        if (cut_off := notes.latest()) and (not origin or cut_off.origin.time > origin.time):
            with sole_runner(experiment, cut_off.id):  # Or it is still in its checks.
                pass
            older = f" To resume the study of {origin} instead, delete {notes.file(cut_off)}." if origin else ""
            found = f"The latest study of {experiment}, of {cut_off.origin}, was cut off before its first run."
            if flags := [flag for flag, digest in asked.flags.items() if cut_off.flags.get(flag) != digest]:
                advice = "Give the arguments that it had, or leave out --resume to start a new one."
                raise UsageError(f"{found} It had another {flags[0]}. {advice}{older}")
            note(f"{found} It now starts from the beginning.")
            return cls(cut_off.id, cut_off.origin, cut_off.variants, cut_off.repeats)
        if not origin:
            raise UsageError(f"There is nothing to resume: the store has no study of {experiment}. Leave out --resume.")
        if not stored:
            raise UsageError(f"The latest runs of {experiment} have no {SETTINGS_ARTIFACT}.json. Leave out --resume.")
        note(f"Resuming the study of {origin}.")
        settings = StudySettings(stored["variants"], stored["repeats"], stored["settings"])
        finished = {(int(run.tags[StudyTag.REPEAT]), _variant_of(run)): run for run in runs if run.status == "FINISHED"}
        return cls(str(runs[0].invocation), origin, settings.variants, settings.repeats, settings, finished)

    def check_code(self, now: Origin, variants: list[str], repeats: int) -> list[str]:
        """Refuses to add runs to finished ones of another commit. Returns the warnings."""
        wanted = {(repeat, variant) for repeat in range(repeats) for variant in variants}
        if not self.finished or wanted <= self.finished.keys():
            return []
        if self.origin.commit and now.commit and self.origin.commit != now.commit:
            raise UsageError(
                f"The study's finished runs were made {self.origin.place}, and the rest would be made {now.place}. "
                "Check out its commit, or leave out --resume to start a new one."
            )
        if self.origin.commit != now.commit:
            return [f"The study's finished runs were made {self.origin.place}, and the rest are made {now.place}."]
        if self.origin.changes not in (None, now.changes):
            return ["The uncommitted changes are not those that the study's finished runs had."]
        return []


def _variant_of(run: "Run") -> str:
    return at_commit(run.name, commit) if (commit := run.tags.get(StudyTag.AGAINST)) else run.name


def _origin_of(runs: "list[Run]", stored: dict[str, Any]) -> Origin:
    if "origin" in stored:
        return Origin(**stored["origin"])
    # An earlier release's has only what its runs have recorded.
    finished_first = sorted(runs, key=lambda run: run.status != "FINISHED")
    return Origin(runs[0].start_time, next(filter(None, (run.tags.get("git.commit") for run in finished_first)), None))


def _git(*arguments: str) -> str | None:
    with suppress(OSError, subprocess.CalledProcessError):
        return subprocess.run(["git", *arguments], capture_output=True, check=True).stdout.decode("latin-1").strip()
    return None


def _latest_study(uri: str, experiment: str) -> "list[Run]":
    from recbench.tracking.catalog import Catalog

    if (database := sqlite_file(uri)) and not database.exists():
        return []
    try:
        catalog = Catalog(uri)
    except UsageError as error:
        raise UsageError(f"--resume needs the store, which knows the runs that have finished. {error}") from None
    if experiment not in catalog.experiments:
        return []
    latest = next(catalog.latest(experiment, tags={StudyTag.INVOCATION: True}), None)
    return catalog.study(experiment, str(latest.invocation)) if latest else []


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

"""One invocation of an experiment: check every variant, then run their repeats one at a time."""

import random
import signal
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Self

import yaml

from recbench.errors import UsageError
from recbench.records import RunRecord, Status, StudyTag, may_be_secret
from recbench.runner import worker
from recbench.runner.overrides import Config, merge
from recbench.runner.processes import Build, Server
from recbench.tracking.spool import Spool
from recbench.tracking.step_file import StepReader
from recbench.tracking.uploader import keeping_spool_hint

if TYPE_CHECKING:
    from recbench.tracking.store import Store

_LOG_LINES_SHOWN = 15

OnProgress = Callable[[int, int | None], None]
"""Takes the steps done, and the steps planned if they are known."""


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, float]
    failure: str | None
    run_id: str | None = None


@dataclass(frozen=True)
class _Checked:
    build: Build
    config_file: Path
    ranks: int
    tags: dict[str, str]


class _Name(str):
    """Written in quotes. Without them, Lightning's parser takes a commit such as 11824955e6 for a number."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Name, lambda dumper, name: dumper.represent_scalar("tag:yaml.org,2002:str", name, style='"'))


def in_random_blocks(variants: list[str], repeats: range) -> Iterator[tuple[int, str]]:
    """Each variant once in each block, so that a drift in the machine's speed meets them all, and favours none."""
    for repeat in repeats:
        for variant in random.SystemRandom().sample(variants, len(variants)):
            yield repeat, variant


class Study:
    def __init__(self, experiment: str, import_paths: list[Path]) -> None:
        """`import_paths` are searched last, for the modules that a `class_path` names."""
        self.invocation = uuid.uuid4().hex
        self._experiment, self._import_paths = experiment, import_paths
        self._servers: dict[Build, Server] = {}
        self._checked: dict[str, _Checked] = {}

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="recbench-")
        return self

    def __exit__(self, *_: object) -> None:
        with self._scratch:
            for build in list(self._servers):
                self.release(build)

    def server(self, build: Build) -> Server:
        """Starts it if need be. Its imports go on in the background."""
        if build not in self._servers:
            self._servers[build] = Server(build, self._import_paths)
        return self._servers[build]

    def release(self, build: Build) -> None:
        if server := self._servers.pop(build, None):
            server.close()

    def check(self, variant: str, build: Build, config: Config, tags: dict[str, str]) -> list[str]:
        """Raises UsageError if the variant cannot train here, and returns its warnings."""
        naming = {"perf.experiment": _Name(self._experiment), "perf.run_name": _Name(variant), "record": True}
        config_file = Path(self._scratch.name, f"{uuid.uuid4().hex}.yaml")
        complete = merge({"trainer.enable_progress_bar": False}, config, naming)
        config_file.write_text(yaml.dump(complete, Dumper=_Dumper, sort_keys=False))
        try:
            ranks, warnings = self.server(build).check(config_file)
        except UsageError as error:
            raise UsageError(f"{self._experiment}, variant {variant}: {error}") from None
        own: dict[str, str] = {StudyTag.INVOCATION: self.invocation, StudyTag.POSITION: str(len(self._checked))}
        self._checked[variant] = _Checked(build, config_file, ranks, {**own, **tags})
        return warnings

    def run(self, variant: str, repeat: int, store: "Store", on_progress: OnProgress) -> Outcome:
        """Whatever ends the run, its steps are uploaded. That waits until it is over, so as not to disturb it."""
        spool = Spool.new(store.uri)
        spool.create()
        spool.write_record(RunRecord(self._experiment, variant, time.time()))
        try:
            failure = self._train(self._checked[variant], spool, on_progress)
        except BaseException:
            self._upload(spool, "KILLED", variant, repeat, store)
            raise
        summary, run_id = self._upload(spool, "FAILED" if failure else "FINISHED", variant, repeat, store)
        return Outcome(summary, failure, run_id)

    def _train(self, checked: _Checked, spool: Spool, on_progress: OnProgress) -> str | None:
        reader, done = StepReader(spool.steps_file(0)), 0

        def poll() -> None:
            nonlocal done
            done += len(reader.read_new())
            on_progress(done, spool.read_record().planned_steps)

        failure = self.server(checked.build).train(checked.config_file, spool, checked.ranks, poll)
        if failure is None:
            return None
        rank, code = failure
        log = worker.log_file(spool, rank)
        tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:] if log.exists() else []
        ending = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with {code}"
        return "\n".join([f"Rank {rank} {ending}. The run's artifact {log.name} ends:", *tail])

    def _upload(
        self, spool: Spool, status: Status, variant: str, repeat: int, store: "Store"
    ) -> tuple[dict[str, float], str]:
        from recbench.tracking.upload import Upload  # Late, so that servers start before MLflow is imported.

        record = spool.read_record()
        record.experiment, record.name = self._experiment, variant
        record.tags |= self._checked[variant].tags | {StudyTag.REPEAT: str(repeat)}
        spool.write_record(record)
        spool.end(status)
        try:
            upload = Upload(store, spool)
            return upload.finish(), upload.run_id
        except Exception as error:
            raise UsageError(f"The upload failed: {error}\n{keeping_spool_hint(spool)}") from None


def study_tags(build: Build, size: str, threshold: float) -> dict[str, str]:
    """With what a variant chose of its build, so that `compare` can list it."""
    shown = {name: "(hidden)" if may_be_secret(name, value or "") else value for name, value in build.env}
    tags = {f"env.{name}": "(unset)" if value is None else value for name, value in shown.items()}
    tags |= {StudyTag.SIZE: size, StudyTag.THRESHOLD: str(threshold)}
    return tags | ({"env.python": build.python} if build.python else {})

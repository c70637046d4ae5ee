"""One invocation of an experiment: check every variant, then run their repeats one at a time."""

import random
import sys
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

import yaml

from recbench.errors import UsageError
from recbench.records import RunRecord, Skip, StudyTag, may_be_secret
from recbench.runner.config import Config, merge
from recbench.runner.forkserver_client import ForkedRanks, ForkServer, PythonEnv
from recbench.runner.resume import PLAN_ARTIFACT, StudySettings
from recbench.runner.worker import Topology
from recbench.supervisor.agents import AgentGroup
from recbench.supervisor.watch import FollowingWatch, LeadingWatch
from recbench.tracking.ending import end_run
from recbench.tracking.failures import Failure, is_out_of_memory
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.spool import Flusher, Spool, StepReader
from recbench.tracking.uploader import UploadQueue

_LOG_LINES_SHOWN = 15
_SECONDS_FOR_AN_UPLOAD = 5  # After that, the next run starts beside it.

OnProgress = Callable[[int, int | None], None]
"""Takes the steps done, and the steps planned if they are known."""


@dataclass(frozen=True)
class Outcome:
    summary: dict[str, float]
    failure: str | None
    spool: Spool | None = None

    @property
    def out_of_memory(self) -> bool:
        return is_out_of_memory((self.failure or "").partition("\n")[0])


@dataclass(frozen=True)
class Checked:
    build: PythonEnv
    config_file: Path
    ranks: int
    layout: Topology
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
    def __init__(
        self, experiment: str, import_paths: list[Path], crew: AgentGroup | None = None, invocation: str | None = None
    ) -> None:
        """`import_paths` are searched last, for the modules that a `class_path` names."""
        self.invocation = invocation or uuid.uuid4().hex
        self.plan: StudySettings | None = None
        self.uploads = UploadQueue(tracking_uri())
        self.experiment, self._import_paths = experiment, import_paths
        self._servers: dict[PythonEnv, ForkServer] = {}
        self._crew = crew or AgentGroup()
        self.checked: dict[str, Checked] = {}
        self.skipped: list[Skip] = []

    def __enter__(self) -> Self:
        self._scratch = tempfile.TemporaryDirectory(prefix="recbench-")
        return self

    def __exit__(self, *_: object) -> None:
        with self._scratch:
            self.release_all()

    def server(self, build: PythonEnv) -> ForkServer:
        """Starts it if need be. Its imports go on in the background."""
        if build not in self._servers:
            self._servers[build] = ForkServer(build, self._import_paths)
        return self._servers[build]

    def release(self, build: PythonEnv) -> None:
        if server := self._servers.pop(build, None):
            server.close()

    def release_all(self) -> None:
        for build in list(self._servers):
            self.release(build)

    def check(self, variant: str, build: PythonEnv, config: Config, tags: dict[str, str]) -> list[str]:
        """Raises UsageError if the variant cannot train here, and returns its warnings."""
        naming = {"perf.experiment": _Name(self.experiment), "perf.run_name": _Name(variant), "record": True}
        config_file = Path(self._scratch.name, f"{uuid.uuid4().hex}.yaml")
        complete = merge({"trainer.enable_progress_bar": False}, config, naming)
        config_file.write_text(yaml.dump(complete, Dumper=_Dumper, sort_keys=False))
        try:
            ranks, warnings = self.server(build).check(config_file)
        except UsageError as error:
            raise UsageError(f"{self.experiment}, variant {variant}: {error}") from None
        own: dict[str, str] = {StudyTag.INVOCATION: self.invocation, StudyTag.POSITION: str(len(self.checked))}
        self.checked[variant] = Checked(build, config_file, ranks, Topology.read(config_file), {**own, **tags})
        return warnings

    def skip(self, variant: str, reason: str, extends: str | None) -> None:
        """Notes it in the runs of the others, in its place among those that are checked."""
        self.skipped.append(Skip(variant, reason, extends, len(self.checked)))

    def run(self, variant: str, repeat: int, on_progress: OnProgress) -> Outcome:
        """Whatever ends the run, its steps are uploaded. That waits until it is over, so as not to disturb it."""
        from recbench.tracking.summary import final_metrics  # Late, so that servers start before pandas loads.

        checked, spool = self.checked[variant], Spool.new(self.uploads.uri)
        variables = self._crew.next_ranks(checked.ranks)
        self._crew.share(spool.path.name)
        with spool.create():
            self._describe(spool, variant, repeat)
            claim = spool.claim()
            assert claim is not None
            local = self._start(checked, spool, variables, _poller(spool, on_progress))
            watch = LeadingWatch(spool, local, self._crew.links, checked.ranks, checked.layout.hang_timeout)
            try:
                watch.run()
            except BaseException:
                if watch.failure and watch.failure.kind != "signal":  # torchrun's answer to another agent's death.
                    print(f"recbench: {watch.failure}", file=sys.stderr)
                raise
            finally:
                failure = watch.failure and _with_log(watch.failure, spool)
                end_run(spool, failure)
                summary = final_metrics(spool)
                self.uploads.add(spool, claim, _SECONDS_FOR_AN_UPLOAD)
        return Outcome(summary, str(failure) if failure else None, spool)

    def follow(self, variant: str) -> Failure | None:
        """This agent's part in the leader's `run`."""
        checked = self.checked[variant]
        variables = self._crew.next_ranks(checked.ranks)
        spool = Spool(spool_root(self.uploads.uri) / self._crew.share("")).part(self._crew.rank)
        with spool.create():
            local = self._start(checked, spool, variables, lambda: None)
            watch = FollowingWatch(spool, self._crew.rank, local, self._crew.links[0])
            try:
                watch.run()
            finally:
                watch.clean_up()
        return watch.failure

    def _start(
        self, checked: Checked, spool: Spool, variables: dict[int, dict[str, str]], poll: Callable[[], None]
    ) -> ForkedRanks:
        server = self.server(checked.build)
        return ForkedRanks(server, checked.config_file, spool, variables, checked.layout.hang_timeout, poll)

    def _describe(self, spool: Spool, variant: str, repeat: int) -> None:
        """Before the run, so that `recbench sync` can put it in its study if this process dies."""
        spool.address_to(self.uploads.uri, self.checked[variant].tags | {StudyTag.REPEAT: str(repeat)})
        if self.skipped:
            spool.write_json("skipped", {"variants": list(map(asdict, self.skipped))})
        if self.plan:
            spool.write_json(PLAN_ARTIFACT, asdict(self.plan))
        spool.write_record(RunRecord(self.experiment, variant, time.time()))


def _poller(spool: Spool, on_progress: OnProgress) -> Callable[[], None]:
    reader, flusher, done = StepReader(spool.steps_file(0)), Flusher(spool), 0

    def poll() -> None:
        nonlocal done
        done += len(reader.read_new())
        on_progress(done, spool.read_record().planned_steps)
        flusher.poll()

    return poll


def _with_log(failure: Failure, spool: Spool) -> Failure:
    """For a rank that left no traceback."""
    log = spool.log_file(failure.rank)
    if failure.detail or failure.kind == "signal" or failure.exit_code == 2 or not log.exists():
        return failure
    tail = log.read_text(errors="replace").splitlines()[-_LOG_LINES_SHOWN:]
    return replace(failure, detail="\n".join([f"The run's artifact {log.name} ends:", *tail]))


def shown_variables(build: PythonEnv) -> dict[str, str]:
    shown = {name: "(hidden)" if may_be_secret(name, value or "") else value for name, value in build.env}
    return {name: "(unset)" if value is None else value for name, value in shown.items()}


def study_tags(build: PythonEnv, size: str, threshold: float) -> dict[str, str]:
    """With what a variant chose of its build, so that `compare` can list it."""
    tags = {f"env.{name}": value for name, value in shown_variables(build).items()}
    tags |= {StudyTag.SIZE: size, StudyTag.THRESHOLD: str(threshold)}
    return tags | ({"env.python": build.python} if build.python else {})

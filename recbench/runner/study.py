"""A study is one `recbench run` or `bisect` of an experiment. It checks variants, and does their runs one at a time."""

import random
import tempfile
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, Self

from recbench.errors import UsageError
from recbench.records import RunRecord, StudyTag
from recbench.runner.command import Command, RunningCommand
from recbench.runner.config import Config, Quoted, as_file, merge
from recbench.runner.experiment import Resources, Size
from recbench.runner.forkserver_client import ForkedRanks, ForkServer, PythonEnv
from recbench.runner.resolve import ResolvedVariant
from recbench.runner.worker import Topology, how_data_was_read
from recbench.supervisor.agents import AgentGroup
from recbench.supervisor.supervise import LocalRanks, supervise
from recbench.tracking.failures import Failure
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.spool import Flusher, Spool, StepReader
from recbench.tracking.uploader import Uploader

if TYPE_CHECKING:
    from recbench.tracking.runs import Run

_SECONDS_FOR_AN_UPLOAD = 5  # After that, the next run starts beside it.

OnProgress = Callable[[int, int | None], None]
"""Takes the steps done, and the steps planned if they are known."""


@dataclass(frozen=True)
class Outcome:
    run: "Run"
    """A copy, which needs no store."""
    failure: Failure | None


class Display(Protocol):
    """How a study shows what it is doing."""

    def note(self, words: str) -> None: ...

    def progress(self, label: str, run: Callable[[OnProgress], Outcome]) -> Outcome:
        """Does the run, and tells how it went."""


@dataclass(frozen=True)
class CheckedVariant:
    run_name: str
    env: PythonEnv
    job: Path | Command
    """The file that `recbench fit --config` takes, or the user's own command."""
    tags: dict[str, str]
    ranks: int = 1
    topology: Topology = field(default_factory=Topology)


def in_random_blocks(variants: list[str], repeats: range) -> Iterator[tuple[int, str]]:
    """Each variant once in each block, so that a drift in the machine's speed meets them all, and favours none."""
    for repeat in repeats:
        for variant in random.SystemRandom().sample(variants, len(variants)):
            yield repeat, variant


class Study:
    """It is also the `Machine` that its experiment is resolved for, as its fork servers know what there is."""

    def __init__(
        self, experiment: str, import_paths: list[Path], agents: AgentGroup | None = None, id: str | None = None
    ) -> None:
        """`import_paths` are searched last, for the modules that a `class_path` names."""
        self.experiment, self.id = experiment, id or uuid.uuid4().hex
        self.uploader = Uploader(tracking_uri())
        self.checked: dict[str, CheckedVariant] = {}
        self.artifacts: dict[str, Any] = {}
        """JSON that each of its runs keeps, by name."""
        self._import_paths, self._agents = import_paths, agents or AgentGroup()
        self._servers: dict[PythonEnv, ForkServer] = {}
        self._files = ExitStack()

    def __enter__(self) -> Self:
        self._copies = Path(self._files.enter_context(tempfile.TemporaryDirectory(prefix="recbench-")))
        return self

    def __exit__(self, *_: object) -> None:
        with self._files:
            self.release_all()

    def size(self, env: PythonEnv, asked: Size | None) -> Size:
        server = self.server(env)
        if self._agents.is_leader:
            import recbench.tracking.store  # noqa: F401  Only now, while the server imports torch.
        return self._agents.share(asked or ("full" if server.has_gpu() else "small"))

    def resources(self, env: PythonEnv, config: Config) -> Resources:
        return self.server(env).resources(config)

    def server(self, env: PythonEnv) -> ForkServer:
        """Starts it if need be. Its imports go on in the background."""
        if env not in self._servers:
            self._servers[env] = ForkServer(env, self._import_paths)
        return self._servers[env]

    def release(self, env: PythonEnv) -> None:
        if server := self._servers.pop(env, None):
            server.close()

    def release_all(self) -> None:
        for env in list(self._servers):
            self.release(env)

    def check(self, variant: ResolvedVariant) -> list[str]:
        """Raises UsageError if the variant cannot train here, and returns its warnings."""
        tags = variant.tags | {StudyTag.INVOCATION: self.id, StudyTag.POSITION: str(len(self.checked))}
        run_name, env = variant.run_name or variant.name, variant.env
        try:
            if variant.command:
                self.checked[variant.name] = CheckedVariant(run_name, env, variant.command.located(env), tags)
                return []
            config_file = self._write_config(variant.config, run_name)
            ranks, warnings = self.server(env).check(config_file)
        except UsageError as error:
            raise type(error)(f"{self.experiment}, variant {variant.name}: {error}") from None
        self.checked[variant.name] = CheckedVariant(run_name, env, config_file, tags, ranks, Topology.read(config_file))
        return warnings

    def how_data_was_read(self) -> list[str]:
        configs = [each.job for each in self.checked.values() if isinstance(each.job, Path)]
        return list(dict.fromkeys(account for config in configs for account in how_data_was_read(config)))

    def run(self, variant: str, repeat: int, on_progress: OnProgress) -> Outcome:
        """Whatever ends the run, its steps are uploaded. That waits until it is over, so as not to disturb it."""
        from recbench.tracking.runs import copy_run  # Late, so that servers start before pandas loads.

        spool, variables = Spool.new(self.uploader.uri), self._agents.next_ranks(self.checked[variant].ranks)
        self._agents.share(spool.path.name)
        with spool.create():
            self._describe(spool, variant, repeat)
            claim = spool.claim()
            assert claim is not None
            try:
                failure = self._supervise(variant, spool, variables, _poller(spool, on_progress))
                return Outcome(copy_run(spool, self._copies / spool.path.name), failure)
            finally:
                self.uploader.add(spool, claim)
                self.uploader.flush(_SECONDS_FOR_AN_UPLOAD)

    def follow(self, variant: str) -> Failure | None:
        """Another agent's part in the leader's `run`."""
        variables = self._agents.next_ranks(self.checked[variant].ranks)
        spool = Spool(spool_root(self.uploader.uri) / self._agents.share("")).for_rank(self._agents.rank)
        with spool.create():
            return self._supervise(variant, spool, variables, lambda: None)

    def finish_uploads(self, display: Display) -> bool:
        """Returns whether the store has all the runs. If not, it says where they are."""
        if not (uploaded := self.uploader.finish()):
            for line in self.uploader.kept().splitlines():
                display.note(line)
        return uploaded

    def _write_config(self, config: Config, run_name: str) -> Path:
        naming = {"perf.experiment": Quoted(self.experiment), "perf.run_name": Quoted(run_name), "record": True}
        config = merge({"trainer.enable_progress_bar": False}, config, naming)
        return self._files.enter_context(as_file(config))

    def _supervise(
        self, variant: str, spool: Spool, variables: dict[int, dict[str, str]], on_poll: Callable[[], None]
    ) -> Failure | None:
        checked, agents = self.checked[variant], self._agents
        timeout = checked.topology.hang_timeout
        local: LocalRanks
        if isinstance(checked.job, Command):
            local = RunningCommand(checked.job, checked.env, spool, on_poll)
        else:
            local = ForkedRanks(self.server(checked.env), checked.job, spool, variables, timeout, on_poll)
        return supervise(spool, agents.rank, checked.ranks, local, agents.links, timeout)

    def _describe(self, spool: Spool, variant: str, repeat: int) -> None:
        """Before the run, so that `recbench sync` can put it in its study if this process dies."""
        spool.address_to(self.uploader.uri, self.checked[variant].tags | {StudyTag.REPEAT: str(repeat)})
        for name, content in self.artifacts.items():
            spool.write_json(name, content)
        params = job.params if isinstance(job := self.checked[variant].job, Command) else {}
        spool.write_record(RunRecord(self.experiment, self.checked[variant].run_name, time.time(), params=params))


def _poller(spool: Spool, on_progress: OnProgress) -> Callable[[], None]:
    reader, flusher, done = StepReader(spool.steps_file(0)), Flusher(spool), 0

    def poll() -> None:
        nonlocal done
        done += len(reader.read_new())
        on_progress(done, spool.read_record().planned_steps)
        flusher.poll()

    return poll

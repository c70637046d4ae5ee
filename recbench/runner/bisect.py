"""Finds the first slow commit. Each is run in turns with the good one, so that a drifting machine misleads neither."""

import math
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from recbench.analysis.comparison import INCONCLUSIVE, Judgement, judge
from recbench.analysis.metrics import main_metric
from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.runner.config import Config
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.study import OnProgress, Outcome, Study, in_random_blocks
from recbench.tracking.catalog import Catalog
from recbench.tracking.runs import Run

Mark = Literal["good", "bad", "skip"]
_POINTS_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_MOST_REPEATS_FACTOR = 4
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 10, 60
Watch = Callable[[str, Callable[[OnProgress], Outcome]], Outcome]
"""Does a run, under a label."""


def git(folder: Path, *arguments: str | Path) -> str:
    variables = {name: value for name, value in os.environ.items() if name not in _POINTS_ELSEWHERE}
    command = ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *map(str, arguments)]
    try:
        done = subprocess.run(command, env=variables, capture_output=True, text=True, errors="replace", check=True)
    except FileNotFoundError:
        raise UsageError("git is not installed.") from None
    except subprocess.CalledProcessError as error:
        raise UsageError(f"git {arguments[0]} failed in {folder}: {error.stderr.strip()}") from None
    return done.stdout.strip()


class CommitRange:
    """The commits between a good one and a bad one."""

    def __init__(self, folder: Path, good: str, bad: str) -> None:
        try:
            self.root = Path(git(folder, "rev-parse", "--show-toplevel"))
        except UsageError as error:
            raise UsageError(f"{folder.absolute()} is not in a git checkout. Name one with --repo. {error}") from None
        self.good, self.bad = self._resolve("--good", good), self._resolve("--bad", bad)
        if self.good == self.bad or git(self.root, "rev-list", "-1", self.good, f"^{self.bad}"):
            raise UsageError(f"--good must be an ancestor of --bad, but {good} is not one of {bad}.")

    def describe(self, commit: str) -> str:
        return git(self.root, "log", "-1", "--no-show-signature", "--format=%H %s", commit)

    def _resolve(self, flag: str, revision: str) -> str:
        try:
            return git(self.root, "rev-parse", "--verify", "--end-of-options", f"{revision}^{{commit}}")
        except UsageError:
            raise UsageError(f"{flag} {revision} is not a commit of {self.root}.") from None


class BisectClone:
    def __init__(self, span: CommitRange, folder: Path) -> None:
        self._folder, self._clone = folder, folder / "clone"
        self._good, self._bad, self._skipped = [span.good], span.bad, set[str]()
        # It borrows the objects. A worktree of the user's own repository would outlive a kill.
        git(folder, "init", f"--object-format={git(span.root, 'rev-parse', '--show-object-format')}", self._clone)
        source, own = span.root / git(span.root, "rev-parse", "--git-common-dir"), self._clone / ".git"
        (own / "objects/info/alternates").write_bytes(bytes(source / "objects") + b"\n")
        if (source / "shallow").exists():
            shutil.copy(source / "shallow", own)
        git(self._clone, "update-ref", "--no-deref", "HEAD", span.bad)
        git(self._clone, "bisect", "start", "--no-checkout", span.bad, span.good)

    def check_out(self, commit: str) -> Path:
        try:
            git(self._clone, "worktree", "add", "--quiet", "--detach", self._folder / commit, commit)
        except UsageError as error:
            raise UsageError(f"{error}\nA partial clone lacks old commits' files: bisect in a full one.") from None
        return self._folder / commit

    def remove(self, worktree: Path) -> None:
        git(self._clone, "worktree", "remove", "--force", worktree)

    def suspects(self) -> list[str]:
        """The commits that may be the first bad one, oldest first."""
        return git(self._clone, "rev-list", "--reverse", "--topo-order", self._bad, "--not", *self._good).split()

    def next_commit(self) -> str | None:
        return git(self._clone, "rev-parse", "BISECT_HEAD") if self._untested() else None

    def mark(self, commit: str, mark: Mark) -> None:
        if mark == "good":
            self._good.append(commit)
        elif mark == "bad":
            self._bad = commit
        else:
            self._skipped.add(commit)
        if self._untested():  # Otherwise git has nothing to choose, and says so by failing.
            git(self._clone, "bisect", mark, commit)

    def _untested(self) -> set[str]:
        return set(self.suspects()) - self._skipped - {self._bad}


class Trial(NamedTuple):
    commit: str
    mark: Mark
    judgement: Judgement | None
    """None if the commit does not run."""
    reason: str = ""


class Job(NamedTuple):
    """What is run at every commit."""

    build: PythonEnv
    config: Config
    tags: dict[str, str]
    repeats: int
    threshold: float


class _DoesNotRun(Exception):
    def __init__(self, reason: str, commit: str) -> None:
        super().__init__(reason)
        self.commit = commit


class Bisection:
    def __init__(
        self, span: CommitRange, scratch: BisectClone, study: Study, catalog: Catalog, job: Job, watch: Watch
    ) -> None:
        self._span, self._scratch, self._study, self._catalog = span, scratch, study, catalog
        self._job, self._watch = job, watch
        self._blocks = 0
        self._longest_seconds = 0.0
        self._slowdown: Judgement | None = None

    def trials(self) -> Iterator[Trial]:
        """The bad commit first, as there is nothing to find unless it is slower."""
        try:
            with self._prepared(self._span.good):
                yield (first := self._try(self._span.bad))
                if first.mark != "bad":
                    return
                self._slowdown = first.judgement
                while commit := self._scratch.next_commit():
                    trial = self._try(commit)
                    self._scratch.mark(commit, trial.mark)
                    yield trial
        except _DoesNotRun as error:
            raise UsageError(f"The good commit does not run. {error}") from None

    def _try(self, commit: str) -> Trial:
        runs: dict[str, list[Run]] = {self._span.good: [], commit: []}
        try:
            with self._prepared(commit):
                while True:
                    self._run_blocks(runs)
                    baseline, candidate = (RunSet(short(each), list(own)) for each, own in runs.items())
                    judgement = judge(baseline, candidate, main_metric("step_ms", []), self._job.threshold)
                    last = len(runs[commit]) >= _MOST_REPEATS_FACTOR * self._job.repeats
                    if (mark := self._mark(judgement, last)) or last:
                        return Trial(commit, mark or "skip", judgement)
        except _DoesNotRun as error:
            if error.commit != commit:
                raise
            return Trial(commit, "skip", None, str(error))

    def _mark(self, judgement: Judgement, last: bool) -> Mark | None:
        """A noisy machine may never show that two commits are the same. It is enough that this is not the slow one."""
        if judgement.verdict != INCONCLUSIVE:
            return "bad" if judgement.regressed else "good"
        sought, found = self._slowdown and self._slowdown.estimate, judgement.estimate
        if not (sought and found and found.interval):
            return None
        if last:
            return "good" if found.interval[1] < sought.change else None
        looks_unchanged = found.change < 1 + self._job.threshold
        return "good" if looks_unchanged and found.interval[1] < math.sqrt(sought.change) else None

    def _run_blocks(self, runs: dict[str, list[Run]]) -> None:
        for block, commit in in_random_blocks(list(runs), range(self._blocks, self._blocks + self._job.repeats)):
            self._blocks = block + 1
            label = f"{short(commit)}, run {len(runs[commit]) + 1}"
            outcome = self._run(commit, block, label)
            if "step_ms.mean" not in outcome.summary or outcome.failure:
                raise _DoesNotRun("Its run failed." if outcome.failure else "It times no step.", commit)
            assert outcome.spool is not None
            if not (uploads := self._study.uploads).drain():
                raise UsageError(f"Bisect reads its runs from the store, and so cannot go on. {uploads.kept()}")
            run = self._catalog.run(uploads.run_ids[outcome.spool])
            assert run is not None
            runs[commit].append(run)

    def _run(self, commit: str, block: int, label: str) -> Outcome:
        started = time.monotonic()
        limit = _PATIENCE_FACTOR * self._longest_seconds + _PATIENCE_SECONDS if self._slowdown else math.inf

        def run(on_progress: OnProgress) -> Outcome:
            def poll(done: int, planned: int | None) -> None:
                on_progress(done, planned)
                if time.monotonic() - started > limit:
                    raise _DoesNotRun(f"It had not ended after {limit:.0f} s.", commit)

            return self._study.run(short(commit), block, poll)

        outcome = self._watch(label, run)
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - started)
        return outcome

    @contextmanager
    def _prepared(self, commit: str) -> Iterator[None]:
        worktree = self._scratch.check_out(commit)
        build = moved_build(self._job.build, self._span.root, worktree)
        try:
            try:
                self._study.check(short(commit), build, self._job.config, self._job.tags)
            except UsageError as error:
                raise _DoesNotRun(str(error), commit) from None
            yield
        finally:
            self._study.release(build)
            self._scratch.remove(worktree)


def short(commit: str) -> str:
    return commit[:10]


def moved_build(build: PythonEnv, checkout: Path, worktree: Path) -> PythonEnv:
    """What would be imported from the user's checkout comes from the worktree, and from nowhere else."""
    changes = dict(build.env)
    own = [Path(entry).resolve() for entry in (changes.get("PYTHONPATH") or "").split(os.pathsep) if entry]
    inherited = {entry: Path(entry).resolve() for entry in [str(build.folder), *sys.path]}
    # A virtual environment may lie within the checkout.
    inside = {
        entry: path
        for entry, path in ({str(path): path for path in own} | inherited).items()
        if path.is_relative_to(checkout) and not path.is_relative_to(Path(sys.prefix).resolve())
    }
    moved = [worktree / path.relative_to(checkout) for path in [*inside.values(), checkout, checkout / "src"]]
    paths = [*filter(Path.is_dir, moved), *(path for path in own if str(path) not in inside)]
    changes["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(str, paths)))
    folder = moved[list(inside).index(str(build.folder))] if str(build.folder) in inside else worktree
    folder = folder if folder.is_dir() else worktree
    return replace(build, env=tuple(changes.items()), folder=folder, moved=(checkout.resolve(), worktree.resolve()))

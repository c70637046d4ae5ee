"""Finds the first slow commit. Each is run in turns with the good one, so that a drifting machine misleads neither."""

import math
import os
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from recbench.analysis.comparison import INCONCLUSIVE, Judgement, judge, time_metric
from recbench.analysis.output import tables
from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.records import StudyTag
from recbench.runner.config import merge
from recbench.runner.experiment import Experiment
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resolve import Options, ResolvedVariant, names_files, resolve_one
from recbench.runner.study import Display, OnProgress, Outcome, Study, in_random_blocks
from recbench.tracking.runs import Run

Mark = Literal["good", "bad", "skip"]

_POINTS_ELSEWHERE = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_PLACEHOLDERS = (":!*.gitignore", ":!*.gitkeep", ":!*README*")  # All that git has of a folder of data.
_LEAST_DEFAULT_REPEATS, _MOST_REPEATS_FACTOR = 3, 4
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 10, 60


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
    """A scratch copy of the user's repository, in which `git bisect` runs. Nothing is written to the user's own."""

    def __init__(self, commits: CommitRange, folder: Path) -> None:
        self._folder, self._clone = folder, folder / "clone"
        self._good, self._bad, self._skipped = [commits.good], commits.bad, set[str]()
        # It borrows the objects. A worktree of the user's own repository would outlive a kill.
        git(folder, "init", f"--object-format={git(commits.root, 'rev-parse', '--show-object-format')}", self._clone)
        source, own = commits.root / git(commits.root, "rev-parse", "--git-common-dir"), self._clone / ".git"
        (own / "objects/info/alternates").write_bytes(bytes(source / "objects") + b"\n")
        if (source / "shallow").exists():
            shutil.copy(source / "shallow", own)
        git(self._clone, "update-ref", "--no-deref", "HEAD", commits.bad)
        git(self._clone, "bisect", "start", "--no-checkout", commits.bad, commits.good)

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

    @property
    def result(self) -> str:
        if self.judgement is None:
            return self.reason
        return f"{tables.change(self.judgement)} ({tables.interval(self.judgement)}), {self.judgement.verdict}."


class Found(NamedTuple):
    experiment: str
    """Which the runs are stored under."""
    suspects: list[str]
    """The first slow commit, or several if skipped ones hide it."""
    trials: dict[str, Trial]


def bisect(
    experiment: Experiment,
    variant: str | None,
    options: Options,
    commits: CommitRange,
    repeats: int | None,
    display: Display,
) -> Found:
    repeats = repeats or max(experiment.repeats, _LEAST_DEFAULT_REPEATS)
    outside = [] if Path.cwd().is_relative_to(commits.root) else [Path.cwd()]
    study, trials = Study(f"{experiment.name}-bisect", outside), {}
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder, study:
        resolved = resolve_one(experiment, variant, options, study)
        study.release_all()  # Each commit gets a server of its own.
        study.uploader.store()  # A store that cannot be used is refused before any run.
        clone, good = BisectClone(commits, Path(folder)), short(commits.good)
        for warning in resolved.warnings:
            display.note(f"Warning: {warning}")
        display.note(f"{len(clone.suspects())} commit(s) after {good}. Each is run in turns with that one.")
        bisection = _Bisection(commits, clone, study, resolved.variants[0], repeats, experiment.threshold, display)
        try:
            for trial in bisection.trials():
                trials[trial.commit] = trial
                display.note(f"{short(trial.commit)}: {trial.mark}. {trial.result}")
        finally:
            study.finish_uploads(display)
        if (bad := trials[commits.bad]).mark != "bad":
            state = "is not shown to be slower than the good one" if bad.judgement else "does not run"
            raise UsageError(f"The bad commit {state}, so there is nothing to find: {bad.result}")
        return Found(study.experiment, clone.suspects(), trials)


class _DoesNotRun(Exception):
    def __init__(self, reason: str, commit: str) -> None:
        super().__init__(reason)
        self.commit = commit


class _Bisection:
    def __init__(
        self,
        commits: CommitRange,
        clone: BisectClone,
        study: Study,
        variant: ResolvedVariant,
        repeats: int,
        threshold: float,
        display: Display,
    ) -> None:
        self._commits, self._clone, self._study, self._display = commits, clone, study, display
        self._variant, self._repeats, self._threshold = _with_absolute_data(variant), repeats, threshold
        self._blocks = 0
        self._longest_seconds = 0.0
        self._slowdown: Judgement | None = None

    def trials(self) -> Iterator[Trial]:
        """The bad commit first, as there is nothing to find unless it is slower."""
        try:
            with self._prepared(self._commits.good):
                yield (first := self._try(self._commits.bad))
                if first.mark != "bad":
                    return
                self._slowdown = first.judgement
                while commit := self._clone.next_commit():
                    trial = self._try(commit)
                    self._clone.mark(commit, trial.mark)
                    yield trial
        except _DoesNotRun as error:
            raise UsageError(f"The good commit does not run. {error}") from None

    def _try(self, commit: str) -> Trial:
        runs: dict[str, list[Run]] = {self._commits.good: [], commit: []}
        try:
            with self._prepared(commit):
                while True:
                    self._run_blocks(runs)
                    baseline, candidate = (RunSet(short(each), list(own)) for each, own in runs.items())
                    judgement = judge(baseline, candidate, time_metric(baseline, candidate), self._threshold)
                    last = len(runs[commit]) >= _MOST_REPEATS_FACTOR * self._repeats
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
        looks_unchanged = found.change < 1 + self._threshold
        return "good" if looks_unchanged and found.interval[1] < math.sqrt(sought.change) else None

    def _run_blocks(self, runs: dict[str, list[Run]]) -> None:
        for block, commit in in_random_blocks(list(runs), range(self._blocks, self._blocks + self._repeats)):
            self._blocks = block + 1
            label = f"{short(commit)}, run {len(runs[commit]) + 1}"
            outcome = self._run(commit, block, label)
            if "step_ms.mean" not in outcome.run.metrics or outcome.failure:
                raise _DoesNotRun("Its run failed." if outcome.failure else "It times no step.", commit)
            if (step := outcome.run.diverged_at) is not None:  # NaN may be quicker or slower to compute with.
                raise _DoesNotRun(f"It diverged at step {step:,}.", commit)
            runs[commit].append(outcome.run)

    def _run(self, commit: str, block: int, label: str) -> Outcome:
        started = time.monotonic()
        limit = _PATIENCE_FACTOR * self._longest_seconds + _PATIENCE_SECONDS if self._slowdown else math.inf

        def run(on_progress: OnProgress) -> Outcome:
            def poll(done: int, planned: int | None) -> None:
                on_progress(done, planned)
                if time.monotonic() - started > limit:
                    raise _DoesNotRun(f"It had not ended after {limit:.0f} s.", commit)

            return self._study.run(short(commit), block, poll)

        outcome = self._display.progress(label, run)
        self._longest_seconds = max(self._longest_seconds, time.monotonic() - started)
        return outcome

    @contextmanager
    def _prepared(self, commit: str) -> Iterator[None]:
        worktree = self._clone.check_out(commit)
        env = _in_worktree(self._variant.env, self._commits.root, worktree)
        tags = {key: value for key, value in self._variant.tags.items() if key != StudyTag.EXTENDS}
        if command := self._variant.command:
            arguments = [_argument_in_worktree(each, self._commits.root, worktree) for each in command.arguments]
            command = replace(command, arguments=arguments)
        try:
            try:
                self._study.check(replace(self._variant, name=short(commit), env=env, tags=tags, command=command))
            except UsageError as error:
                raise _DoesNotRun(str(error), commit) from None
            yield
        finally:
            self._study.release(env)
            self._clone.remove(worktree)


def short(commit: str) -> str:
    return commit[:10]


def _with_absolute_data(variant: ResolvedVariant) -> ResolvedVariant:
    """The runs start in a worktree, which has no untracked data."""
    data = variant.config.get("data")
    settings = data.get("init_args", {}) if isinstance(data, dict) else {}
    paths = {f"data.{key}": _absolute(settings[key]) for key in ("path", "val_path", "test_path") if key in settings}
    return replace(variant, config=merge(variant.config, paths)) if paths else variant


def _absolute(path: object) -> object:
    if isinstance(path, list):
        return list(map(_absolute, path))
    return str(Path(path).absolute()) if isinstance(path, str) and names_files(path) else path


def _argument_in_worktree(argument: str, checkout: Path, worktree: Path) -> str:
    """A path to what git tracks is to the commit's own. One to anything else, such as data, stays what it was."""
    flag = found[0] if (found := re.match(r"[\w.+-]+=", argument)) else ""
    value = argument.removeprefix(flag)
    if not (("/" in value or "." in value) and os.path.exists(value)):  # noqa: PTH110  Path's raises on a long one.
        return argument
    # Its last part is not resolved, as a virtual environment's Python is a link.
    path = Path(value).resolve() if Path(value).is_dir() else Path(value).parent.resolve() / Path(value).name
    if path.is_relative_to(checkout):
        within = path.relative_to(checkout)
        if git(checkout, "ls-files", "--", f":(literal){within}", *_PLACEHOLDERS):
            path = worktree / within
        elif path.suffix in (".py", ".sh"):  # Where it lies, it would import the checkout's code.
            (worktree / within).parent.mkdir(parents=True, exist_ok=True)
            path = Path(shutil.copy(path, worktree / within))
    return f"{flag}{path}{'/' * value.endswith('/')}"


def _in_worktree(env: PythonEnv, checkout: Path, worktree: Path) -> PythonEnv:
    """What would be imported from the user's checkout comes from the worktree, and from nowhere else."""
    changes = dict(env.changes)
    own = [Path(entry).resolve() for entry in (changes.get("PYTHONPATH") or "").split(os.pathsep) if entry]
    inherited = {entry: Path(entry).resolve() for entry in [str(env.folder), *sys.path]}
    # A virtual environment may lie within the checkout.
    inside = {
        entry: path
        for entry, path in ({str(path): path for path in own} | inherited).items()
        if path.is_relative_to(checkout) and not path.is_relative_to(Path(sys.prefix).resolve())
    }
    moved = [worktree / path.relative_to(checkout) for path in [*inside.values(), checkout, checkout / "src"]]
    paths = [*filter(Path.is_dir, moved), *(path for path in own if str(path) not in inside)]
    changes["PYTHONPATH"] = os.pathsep.join(dict.fromkeys(map(str, paths)))
    folder = moved[list(inside).index(str(env.folder))] if str(env.folder) in inside else worktree
    folder = folder if folder.is_dir() else worktree
    return replace(env, changes=tuple(changes.items()), folder=folder, moved=(checkout.resolve(), worktree.resolve()))

"""Finds the first slow commit. Each is run in turns with the good one, so that a drifting machine misleads neither."""

import math
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Literal, NamedTuple

from recbench.analysis.judgement import INCONCLUSIVE, Judgement, judge, time_metric
from recbench.analysis.output import tables
from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.records import FIRST_REPEATS, StudyTag
from recbench.runner.checkouts import Repository, ScratchClone, git
from recbench.runner.experiment import Experiment
from recbench.runner.resolve import Options, ResolvedVariant, resolve_one
from recbench.runner.study import Display, OnProgress, Outcome, Study, in_random_blocks
from recbench.tracking.runs import Run

Mark = Literal["good", "bad", "skip"]

_MOST_REPEATS_FACTOR = 4
_PATIENCE_FACTOR, _PATIENCE_SECONDS = 10, 60


class CommitRange(Repository):
    """The commits between a good one and a bad one."""

    def __init__(self, folder: Path, good: str, bad: str) -> None:
        super().__init__(folder, "Name one with --repo.")
        self.good, self.bad = self.commit("--good", good), self.commit("--bad", bad)
        if self.good == self.bad or git(self.root, "rev-list", "-1", self.good, f"^{self.bad}"):
            raise UsageError(f"--good must be an ancestor of --bad, but {good} is not one of {bad}.")


class BisectClone(ScratchClone):
    """A scratch copy of the user's repository, in which `git bisect` runs. Nothing is written to the user's own."""

    def __init__(self, commits: CommitRange, folder: Path) -> None:
        super().__init__(commits, folder, commits.bad)
        self._good, self._bad, self._skipped = [commits.good], commits.bad, set[str]()
        git(self._clone, "bisect", "start", "--no-checkout", commits.bad, commits.good)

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
    repeats = repeats or max(experiment.repeats, FIRST_REPEATS)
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
        self._variant, self._repeats, self._threshold = variant, repeats, threshold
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
        tree = self._clone.check_out(commit)
        tags = {key: value for key, value in self._variant.tags.items() if key != StudyTag.EXTENDS}
        (variant,) = tree.place([replace(self._variant, name=short(commit), tags=tags)])
        try:
            try:
                self._study.check(variant)
            except UsageError as error:
                raise _DoesNotRun(str(error), commit) from None
            yield
        finally:
            self._study.release(variant.env)
            self._clone.remove(tree)


def short(commit: str) -> str:
    return commit[:10]

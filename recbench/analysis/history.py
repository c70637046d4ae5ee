"""One metric of one run name over the commits: which runs count, in what order, and where it changed."""

import math
import shlex
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, replace
from statistics import median

from recbench import columns
from recbench.analysis.causes.machine import machine_differences
from recbench.analysis.commits import CommitGraph, commit_of, is_dirty, short
from recbench.analysis.differences import Difference, differences
from recbench.analysis.metrics import Metric, main_metric
from recbench.analysis.runsets import RunSet
from recbench.analysis.setups import Setups, has_summary, known_flaw
from recbench.analysis.shifts import LEAST_VALUES, Shift, Shifts, find_shifts
from recbench.errors import UsageError
from recbench.tracking.runs import Run

_RECENT_COMMITS = 20
_RUNS_FOR_NAMES = 3
_DERIVED_COSTS = ("ms_per_sample", "step_ms.variation")


@dataclass(frozen=True)
class Point:
    commit: str
    value: float
    """The median of its runs'."""
    runs: list[Run]
    """Oldest first."""

    @property
    def time(self) -> float:
        return self.runs[0].start_time


@dataclass(frozen=True)
class Change:
    """A step or a drift, with what git and the runs can tell of it."""

    shift: Shift
    subject: str | None
    """Of the first commit after it."""
    commits: int | None
    """How many lie between the measured ones around it, with the later one. None without git."""
    differences: list[Difference]
    """What else the runs on its two sides differ in."""
    doubts: list[str]

    @property
    def ratio(self) -> float | None:
        return self.shift.after / self.shift.before if min(self.shift.before, self.shift.after) > 0 else None


@dataclass(frozen=True)
class History:
    path: str
    metric: Metric
    has_direction: bool
    points: list[Point]
    in_git_order: bool
    fit: Shifts | None
    """None if there are too few points."""
    changes: list[Change]
    """Steps and drifts, oldest first."""
    left_out: Counter[str]
    """How many runs, by the reason."""
    warnings: list[str]


def history_of(runs: list[Run], metric_name: str, graph: CommitGraph, revision: str | None = None) -> History:
    """Of runs that share a name, oldest first. It ends at `revision`, or else at the repository's HEAD."""
    path, kept = f"{runs[0].experiment}/{runs[0].name}", _Kept(runs)
    kept.drop(lambda run: (flaw := known_flaw(run)) and f"they {flaw}")
    kept.drop(lambda run: None if commit_of(run) else "they were made outside a git checkout, and have no commit")
    kept.drop(lambda run: "their tree had uncommitted changes" if is_dirty(run) else None)
    metric, has_direction = _metric(metric_name, kept.runs)
    values = {run: value for run in kept.runs if (value := _value(metric, run)) is not None and math.isfinite(value)}
    kept.drop(lambda run: None if run in values else f"they have no {metric_name}")

    end = None if revision is None else graph.digits(revision)
    by_commit, warnings = _in_order(kept, graph, end, path)
    in_git_order = not warnings
    setups = Setups(kept.runs)
    last, of_the_last = next(reversed(by_commit.items()))
    # Whoever names a commit asks for its machine and its workload.
    reference = of_the_last[-1] if end and last.startswith(end) else _usual_run(by_commit, setups)
    kept.drop(lambda run: setups.difference(run, reference))
    if not (by_commit := kept.among(by_commit)).get(last):
        command = f"recbench history {shlex.quote(f'{path}@{short(last)}')}"
        warnings.append(f"The last commit ran on other hardware or another workload. For that history: {command}")
    _keep_one_config(kept, by_commit, setups)

    points = [Point(commit, median(map(values.__getitem__, own)), own) for commit, own in kept.among(by_commit).items()]
    fit = find_shifts([point.value for point in points]) if len(points) >= LEAST_VALUES else None
    changes = [_change(shift, points, graph if in_git_order else None, setups) for shift in fit.shifts] if fit else []
    return History(path, metric, has_direction, points, in_git_order, fit, changes, kept.left_out, warnings)


def left_out_lines(left_out: Counter[str]) -> list[str]:
    return [f"{count:,} run(s), as {reason}" for reason, count in left_out.most_common()]


class _Kept:
    """The runs that are still in, and a count of the others."""

    def __init__(self, runs: list[Run]) -> None:
        self.runs, self.left_out = runs, Counter[str]()

    def drop(self, reason_of: Callable[[Run], str | None]) -> None:
        reasons = {run: reason_of(run) for run in self.runs}
        self.left_out.update(filter(None, reasons.values()))
        first, self.runs = self.runs[0], [run for run in self.runs if not reasons[run]]
        if not self.runs:
            sentence = f"No run of {first.experiment}/{first.name} can be part of a history. Left out are:"
            raise UsageError("\n  ".join([sentence, *left_out_lines(self.left_out)]))

    def among(self, by_commit: dict[str, list[Run]]) -> dict[str, list[Run]]:
        kept = set(self.runs)
        return {commit: own for commit, runs in by_commit.items() if (own := [run for run in runs if run in kept])}


def _metric(name: str, runs: list[Run]) -> tuple[Metric, bool]:
    """Also whether its name tells which way is better. Only a few runs are read for the names of their columns."""
    column, statistic = columns.split_statistic(name)
    more = False if column in _DERIVED_COSTS else columns.column(column).more_is_better
    latest = [run for run in runs if name in run.metrics or f"{column}.{statistic}" in run.metrics][-1:]
    # A run without step records has `gc_ms` only as its summary `gc_ms.mean`.
    named = [replace(run, metrics=run.metrics | {name: 0}) for run in latest]
    return main_metric(name, named or runs[-_RUNS_FOR_NAMES:], bool(more)), more is not None


def _value(metric: Metric, run: Run) -> float | None:
    """The summary that the store lists, if it has this one, as reading the step records takes far longer."""
    logged = run.metrics.get("{}.{}".format(*columns.split_statistic(metric.name)), run.metrics.get(metric.name))
    if logged is not None and has_summary(run):
        return logged
    return metric.value(run)


def _in_order(kept: _Kept, graph: CommitGraph, end: str | None, path: str) -> tuple[dict[str, list[Run]], list[str]]:
    """The runs by their commits, oldest first, and a warning if that is not git's order."""
    named = dict.fromkeys(str(commit_of(run)) for run in kept.runs)
    full, tip = graph.full_hashes(named), graph.commit(end or "HEAD")
    commits = {run: full.get(commit := str(commit_of(run)), commit) for run in kept.runs}
    order, warnings = list(dict.fromkeys(commits.values())), []
    if tip and len(full) >= min(LEAST_VALUES, len(named) / 2):
        kept.drop(lambda run: None if commit_of(run) in full else "the repository lacks their commit")
        order, words = graph.line_through(set(order), tip), short(tip) if end else "HEAD"
        reason = f"their commit is on another branch than {words}, or after it"
    else:
        problem = graph.problem or f"The repository in {graph.folder} has {len(full):,} of the {len(named):,} commits."
        problem = f"The repository in {graph.folder} lacks {end or 'a HEAD'}." if full and not tip else problem
        warnings.append(
            f"{problem} So the commits are in the order of their first runs, which is wrong for any that was measured "
            "late or is on a branch. Name a full clone with --repo."
        )
        if end:
            if len(matches := [at for at, commit in enumerate(order) if commit.startswith(end)]) != 1:
                raise UsageError(
                    f"{path!r} has usable runs of {len(matches)} commits that start with {end}, not of one."
                )
            order = order[: matches[0] + 1]
        reason = f"their commit was first measured after {short(order[-1])}"
    by_commit: dict[str, list[Run]] = {commit: [] for commit in order}
    kept.drop(lambda run: None if commits[run] in by_commit else reason)
    for run in kept.runs:
        by_commit[commits[run]].append(run)
    return by_commit, warnings


def _usual_run(by_commit: dict[str, list[Run]], setups: Setups) -> Run:
    """One of the setup of most of the last commits. A new machine takes over, and one run on a laptop does not."""
    commits_of: dict[Run, set[str]] = defaultdict(set)
    for commit, runs in reversed(list(by_commit.items())[-_RECENT_COMMITS:]):
        for run in reversed(runs):
            commits_of[next((other for other in commits_of if not setups.difference(run, other)), run)].add(commit)
    return max(commits_of, key=lambda run: len(commits_of[run]))


def _keep_one_config(kept: _Kept, by_commit: dict[str, list[Run]], setups: Setups) -> None:
    """A commit may change the config. But of two configs at one commit, the rarer is someone's trial with --set."""
    settings = {run: setups.settings(run) for run in kept.runs}
    uses = Counter(each for runs in by_commit.values() for each in {settings[run] for run in runs})
    trials = set()
    for runs in by_commit.values():
        usual = max((settings[run] for run in runs), key=uses.__getitem__)
        trials |= {run for run in runs if settings[run] != usual}
    kept.drop(lambda run: "their config is not that of their commit's other runs" if run in trials else None)


def _change(shift: Shift, points: list[Point], graph: CommitGraph | None, setups: Setups) -> Change:
    before, after = points[shift.move.start], points[shift.move.end]
    around = (points[shift.places[0] - 1], points[shift.places[1]]) if shift.move.is_step else (before, after)
    sides = [RunSet(short(point.commit), point.runs[-1:]) for point in around]
    others = [
        each
        for each in differences(*sides)
        if not each.key.startswith("git.") and (each.kind != "config" or setups.is_changed(each.key, *each[2:]))
    ]
    subject = graph.subject(after.commit) if graph else None
    commits = graph.count_between(before.commit, after.commit) if graph else None
    return Change(shift, subject, commits, others, machine_differences(*sides))

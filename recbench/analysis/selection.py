"""From what a user typed to sets of runs, and which of them is set against which."""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from typing import TYPE_CHECKING

from recbench.analysis.differences import workload_difference
from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.records import Skip, StudyTag
from recbench.tracking.runs import Run

if TYPE_CHECKING:
    from recbench.tracking.catalog import Catalog

_MATCHES_SHOWN = 8
Pair = tuple[RunSet, RunSet]
"""A baseline and its candidate."""


def select(catalog: "Catalog", typed: str) -> RunSet:
    """`EXPERIMENT/RUN_NAME[~N]`, a run name that only one experiment has, or ids or their first digits."""
    found = dict(_by_path(catalog, typed)) or dict(_by_ids(catalog, typed)) or dict(_by_name(catalog, typed))
    if len(found) == 1:
        return next(iter(found.values()))
    if found:
        raise UsageError(_listing(f"{typed!r} is ambiguous. It could be:", list(found)))
    experiment = typed if typed in catalog.experiments else _split_back(typed)[0]
    if experiment in catalog.experiments and (runs := catalog.runs(experiment)):
        names = list(dict.fromkeys(f"{experiment}/{run.name}{typed[len(experiment) :]}" for run in reversed(runs)))
        raise UsageError(_listing(f"{typed!r} is an experiment. Choose among its runs:", names))
    raise UsageError(_unknown(catalog, typed))


def select_experiment(catalog: "Catalog", typed: str, invocation: str | None = None) -> list[RunSet] | None:
    """The variants of its latest invocation, in the file's order. None if `typed` names no experiment."""
    name, back = (typed, 0) if typed in catalog.experiments else _split_back(typed)
    if name not in catalog.experiments:
        return None
    every = catalog.runs(name)
    if not every:
        raise UsageError(f"The experiment {name!r} has no runs.")
    runs = [run for run in every if run.invocation == invocation] if invocation else _of_invocation(every, back, name)
    runs = sorted(runs, key=lambda run: int(run.tags.get(StudyTag.POSITION, 0)))
    names = list(dict.fromkeys(run.name for run in runs))
    groups = [RunSet(name, [run for run in runs if run.name == name]) for name in names]
    if not invocation and (others := sorted({run.name for run in every} - set(names))):
        groups[0].remarks.append(f"Left out, as that `recbench run` did not make them: {', '.join(others)}.")
    return groups


def skipped_beside(groups: list[RunSet]) -> list[Skip]:
    """The variants that the invocation of `groups` left out."""
    listed = groups[0].runs[0].json("skipped").get("variants", []) if groups and groups[0].runs[0].invocation else []
    return [Skip(**fields) for fields in listed]


def tell_apart(groups: list[RunSet], typed: list[str]) -> None:
    """Groups with one name are named as they were typed."""
    names = [group.name for group in groups]
    for group, spelling in zip(groups, typed, strict=True):
        if names.count(group.name) > 1:
            group.name = re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24}\b", r"\1", spelling)


def _by_path(catalog: "Catalog", typed: str) -> Iterator[tuple[str, RunSet]]:
    for experiment in catalog.experiments:  # Both names may hold slashes.
        if typed.startswith(f"{experiment}/") and (group := _named(catalog, experiment, typed[len(experiment) + 1 :])):
            yield f"{group.runs[-1].id} (the run {group.name!r} of {experiment!r})", group


def _by_name(catalog: "Catalog", typed: str) -> Iterator[tuple[str, RunSet]]:
    for experiment in catalog.experiments:
        if group := _named(catalog, experiment, typed):
            yield f"{experiment}/{typed}", group


def _by_ids(catalog: "Catalog", typed: str) -> Iterator[tuple[str, RunSet]]:
    ids = list(dict.fromkeys(part.strip() for part in typed.split(",")))
    if not all(re.fullmatch(r"[0-9a-f]{6,32}", part) for part in ids):
        return
    runs = []
    for part in ids:
        whole = catalog.run(part) if len(part) == 32 else None
        matches = [whole] if whole else [run for run in _every_run(catalog) if run.id.startswith(part)]
        if len(matches) > 1:
            raise UsageError(_listing(f"{part!r} is ambiguous. It could be:", list(map(_with_id, matches))))
        if not matches and len(ids) > 1:
            raise UsageError(_unknown(catalog, part))
        runs += matches
    if runs:
        yield typed, RunSet(runs[0].name, list({run.id: run for run in runs}.values()))


def _named(catalog: "Catalog", experiment: str, typed: str) -> RunSet | None:
    for name, back in ((typed, 0), _split_back(typed)):
        if named := [run for run in catalog.runs(experiment) if run.name == name]:
            group = RunSet(typed, _of_invocation(named, back, f"{experiment}/{name}"))
            if group.runs[0].invocation and (others := sum(not run.invocation for run in named)):
                group.remarks.append(f"{others} run(s) named {name} are left out, as `recbench run` did not make them.")
            return group
    return None


def _split_back(typed: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*)~([0-9]{1,9})", typed, re.DOTALL)
    return (found[1], int(found[2])) if found else (typed, 0)


def _of_invocation(runs: list[Run], back: int, name: str) -> list[Run]:
    """Counted back from the latest. Runs that no `recbench run` made count only where there are no others."""
    invocations: list[str | None] = list(dict.fromkeys(run.invocation for run in reversed(runs) if run.invocation))
    if back and back >= len(invocations):
        raise UsageError(
            f"{name!r} comes from {len(invocations)} invocation(s) of `recbench run`, so it has no ~{back}."
        )
    return [run for run in runs if run.invocation == invocations[back]] if invocations else runs


def _every_run(catalog: "Catalog") -> list[Run]:
    return [run for experiment in catalog.experiments for run in catalog.runs(experiment)]


def _with_id(run: Run) -> str:
    return f"{run.id} ({run.experiment}/{run.name})"


def _unknown(catalog: "Catalog", typed: str) -> str:
    runs = _every_run(catalog)[::-1]
    paths = list(dict.fromkeys(f"{run.experiment}/{run.name}" for run in runs))
    spellings = [
        *((path, path) for path in paths),
        *((run.experiment, run.experiment) for run in runs),
        *((run.name, f"{run.experiment}/{run.name}") for run in runs),
        *((run.id, _with_id(run)) for run in runs),
    ]
    close = get_close_matches(typed.lower(), {spelling.lower() for spelling, _ in spellings}, _MATCHES_SHOWN)
    near = dict.fromkeys(meant for match in close for spelling, meant in spellings if spelling.lower() == match)
    if near:
        return _listing(f"There is no run {typed!r}. The nearest are:", list(near))
    return _listing(f"There is no run {typed!r}. " + ("The latest are:" if paths else "The store has none."), paths)


def _listing(sentence: str, choices: list[str]) -> str:
    shown = [choice if choice.isprintable() else repr(choice) for choice in choices[:_MATCHES_SHOWN]]
    more = [f"and {len(choices) - len(shown)} more"] if len(choices) > len(shown) else []
    return "\n  ".join([sentence, *shown, *more])


def pair_with_baselines(groups: list[RunSet]) -> list[Pair]:
    """Each variant with the nearest that it extends, else with the first, among those that have its workload."""
    pairs = []
    for position, group in enumerate(groups):
        extended = _extended(group, groups)
        # A variant that extends this one cannot also be its baseline.
        earlier = [other for other in groups[:position] if other.tag(StudyTag.EXTENDS) != group.name]
        # One that failed would match any workload, and leave this one without a verdict.
        choices = [other for other in extended + earlier if other.ranked or not group.ranked]
        if baseline := next((other for other in choices if not workload_difference(other, group)), None):
            pairs.append((baseline, group))
        elif extended:
            difference = workload_difference(extended[0], group) or "that has no ranked run"
            group.remarks.append(f"{group.name} is not set against {extended[0].name}: {difference}.")
    return pairs


def _extended(group: RunSet, groups: list[RunSet]) -> list[RunSet]:
    """The nearest with figures among the variants that it extends, else the nearest, else none."""
    by_name, lineage = {other.name: other for other in groups}, [group]
    while (parent := by_name.get(lineage[-1].tag(StudyTag.EXTENDS) or "")) and parent not in lineage:
        if parent.ranked:
            return [parent]
        lineage.append(parent)
    return lineage[1:2]

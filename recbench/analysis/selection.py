"""From what a user typed to sets of runs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from typing import TYPE_CHECKING

from recbench.analysis.runsets import RunSet
from recbench.errors import UsageError
from recbench.records import StudyTag
from recbench.tracking.runs import Run

if TYPE_CHECKING:
    from recbench.tracking.catalog import Catalog

SHORT_COMMIT = 7
_MATCHES_SHOWN = 8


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


def select_each(catalog: "Catalog", typed: list[str]) -> list[RunSet]:
    """Sets that would have one name are named as they were typed."""
    run_sets = [select(catalog, each) for each in typed]
    names = [run_set.name for run_set in run_sets]
    return [
        replace(run_set, name=_with_short_ids(spelling)) if names.count(run_set.name) > 1 else run_set
        for run_set, spelling in zip(run_sets, typed, strict=True)
    ]


def select_study(catalog: "Catalog", typed: str) -> list[RunSet] | None:
    """The variants of `EXPERIMENT[~N]`. None if `typed` names no experiment."""
    name, back = (typed, 0) if typed in catalog.experiments else _split_back(typed)
    if name not in catalog.experiments:
        return None
    if not (every := catalog.runs(name)):
        raise UsageError(f"The experiment {name!r} has no runs.")
    first, *rest = variants = by_variant(_of_study(every, back, name))
    if others := sorted({run.name for run in every} - {variant.runs[0].name for variant in variants}):
        first = replace(first, remarks=[f"Left out, as that `recbench run` did not make them: {', '.join(others)}."])
    return [first, *rest]


def by_variant(runs: list[Run]) -> list[RunSet]:
    """A study's runs, in the order of the experiment file. Those of `--against`'s commit precede their variant."""
    runs = sorted(runs, key=lambda run: int(run.tags.get(StudyTag.POSITION, 0)))
    variants: dict[str, dict[str | None, list[Run]]] = {}
    for run in runs:
        variants.setdefault(run.name, {}).setdefault(run.tags.get(StudyTag.AGAINST), []).append(run)
    return [
        RunSet(f"{name}@{commit[:SHORT_COMMIT]}" if commit else name, sides[commit])
        for name, sides in variants.items()
        for commit in sorted(sides, key=lambda commit: not commit)
    ]


def _by_path(catalog: "Catalog", typed: str) -> Iterator[tuple[str, RunSet]]:
    for experiment in catalog.experiments:  # Both names may hold slashes.
        if typed.startswith(f"{experiment}/") and (
            run_set := _named(catalog, experiment, typed[len(experiment) + 1 :])
        ):
            yield f"{run_set.runs[-1].id} (the run {run_set.name!r} of {experiment!r})", run_set


def _by_name(catalog: "Catalog", typed: str) -> Iterator[tuple[str, RunSet]]:
    for experiment in catalog.experiments:
        if run_set := _named(catalog, experiment, typed):
            yield f"{experiment}/{typed}", run_set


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
        if named := [run for run in catalog.runs(experiment) if run.name == name and StudyTag.AGAINST not in run.tags]:
            runs = _of_study(named, back, f"{experiment}/{name}")
            others = sum(not run.invocation for run in named) if runs[0].invocation else 0
            remark = f"{others} run(s) named {name} are left out, as `recbench run` did not make them."
            return RunSet(typed, runs, [remark] if others else [])
    return None


def _split_back(typed: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*)~([0-9]{1,9})", typed, re.DOTALL)
    return (found[1], int(found[2])) if found else (typed, 0)


def _of_study(runs: list[Run], back: int, name: str) -> list[Run]:
    """Counted back from the latest. Runs that no `recbench run` made count only where there are no others."""
    studies = list(dict.fromkeys(run.invocation for run in reversed(runs) if run.invocation))
    if back and back >= len(studies):
        raise UsageError(f"{name!r} was run {len(studies)} time(s) by `recbench run`, so it has no ~{back}.")
    return [run for run in runs if run.invocation == studies[back]] if studies else runs


def _every_run(catalog: "Catalog") -> list[Run]:
    return [run for experiment in catalog.experiments for run in catalog.runs(experiment)]


def _with_short_ids(typed: str) -> str:
    return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24}\b", r"\1", typed)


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

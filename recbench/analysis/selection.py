"""From what a user typed to sets of runs."""

import re
from collections.abc import Iterator
from dataclasses import replace
from difflib import get_close_matches
from itertools import islice

from recbench.analysis.commits import COMMIT_TAG, CommitGraph, commit_of, is_dirty, short
from recbench.analysis.runsets import RunSet
from recbench.analysis.setups import Setups, known_flaw
from recbench.errors import UsageError
from recbench.records import StudyTag, at_commit
from recbench.tracking.catalog import Catalog
from recbench.tracking.runs import Run
from recbench.tracking.search import Prefix

_MATCHES_SHOWN = 8
_MOST_COUNTED = 20
_DIGITS_OF_A_NEAR_ID = 3


def select(catalog: Catalog, typed: str) -> RunSet:
    """`EXPERIMENT/RUN_NAME[~N or @REV]`, a run name that only one experiment has, or ids or their first digits."""
    found = dict(_by_path(catalog, typed)) or dict(_by_ids(catalog, typed)) or dict(_by_name(catalog, typed))
    if not found and (place := _place(catalog, typed)):
        experiment, name, revision = place
        if revision is None:
            raise UsageError(f"{typed!r} has only the runs that --against made of another commit. Add @ and its hash.")
        return _of_commit(catalog, experiment, name, revision)
    if len(found) == 1:
        return next(iter(found.values()))
    if found:
        raise UsageError(_listing(f"{typed!r} is ambiguous. It could be:", list(found)))
    raise _nothing_selected(catalog, typed)


def select_name(catalog: Catalog, typed: str) -> tuple[str, str, str | None]:
    """The experiment, the name and the revision in `[EXPERIMENT/]RUN_NAME[@REV]`."""
    if not (place := _place(catalog, typed)):
        raise _nothing_selected(catalog, typed)
    return place


def _of_commit(catalog: Catalog, experiment: str, name: str, revision: str) -> RunSet:
    """From every study, but only those that measured the commit as it is, and that compare with its latest run."""
    path, digits = f"{experiment}/{name}", CommitGraph().digits(revision)
    runs = catalog.runs(experiment, name, {COMMIT_TAG: Prefix(short(digits))})
    commits = {run: commit for run in runs if (commit := commit_of(run)) and _is_same(commit, digits)}
    if not commits:
        latest = dict.fromkeys(filter(None, map(commit_of, islice(catalog.latest(experiment, name), _MOST_COUNTED))))
        which = short(digits) + (f" ({revision})" if not digits.startswith(revision.lower()) else "")
        others = "Its latest are:" if latest else "Its latest runs were made outside a git checkout."
        choices = [f"{path}@{short(commit)}" for commit in latest]
        raise UsageError(_listing(f"{path!r} has no run of the commit {which}. {others}", choices))
    if not all(_is_same(commit, max(commits.values(), key=len)) for commit in commits.values()):
        choices = [f"{path}@{commit}" for commit in dict.fromkeys(commits.values())]
        raise UsageError(_listing(f"{revision!r} is ambiguous. It could be:", choices))
    if not (clean := [run for run in commits if not is_dirty(run)]):
        sentence = f"All runs of {path!r} at {short(digits)} had uncommitted changes. To take them, give their ids:"
        raise UsageError(_listing(sentence, [run.id for run in reversed(commits)]))
    sound = [run for run in clean if not known_flaw(run)]
    setups = Setups(sound)
    tried = [run for run in sound if setups.settings(run) != setups.settings(sound[-1])]
    unlike = dict.fromkeys(tried, "their settings are not its latest run's") | (
        setups.unlike(sound[-1]) if sound else {}
    )
    reasons = [*unlike.values(), *["their tree had uncommitted changes"] * (len(commits) - len(clean))]
    title = at_commit(name, digits) if revision == digits else f"{name}@{revision}"
    remarks = [f"{reasons.count(each)} run(s) of {title} are left out, as {each}." for each in dict.fromkeys(reasons)]
    return RunSet(title, [run for run in clean if run not in unlike], remarks)


def select_each(catalog: Catalog, typed: list[str]) -> list[RunSet]:
    """Sets that would have one name are named as they were typed."""
    run_sets = [select(catalog, each) for each in typed]
    names = [run_set.name for run_set in run_sets]
    return [
        replace(run_set, name=_with_short_ids(spelling)) if names.count(run_set.name) > 1 else run_set
        for run_set, spelling in zip(run_sets, typed, strict=True)
    ]


def select_study(catalog: Catalog, typed: str) -> list[RunSet] | None:
    """The variants of `EXPERIMENT[~N]`. None if `typed` names no experiment."""
    name, back = (typed, 0) if typed in catalog.experiments else _split_back(typed)
    if name not in catalog.experiments:
        return None
    invocation = _invocation(catalog, name, None, back)
    if not (runs := catalog.study(name, invocation) if invocation else catalog.runs(name)):
        raise UsageError(f"The experiment {name!r} has no runs.")
    first, *rest = by_variant(runs)
    made = {run.name for run in runs}
    if others := [other for other in catalog.names(name) if other not in made]:
        listed = ", ".join(sorted(others[:_MOST_COUNTED])) + " and others" * (len(others) > _MOST_COUNTED)
        first = replace(first, remarks=[f"Left out, as that `recbench run` did not make them: {listed}."])
    return [first, *rest]


def by_variant(runs: list[Run]) -> list[RunSet]:
    """A study's runs, in the order of the experiment file. Those of `--against`'s commit precede their variant."""
    runs = sorted(runs, key=lambda run: int(run.tags.get(StudyTag.POSITION, 0)))
    variants: dict[str, dict[str | None, list[Run]]] = {}
    for run in runs:
        variants.setdefault(run.name, {}).setdefault(run.tags.get(StudyTag.AGAINST), []).append(run)
    return [
        RunSet(at_commit(name, commit) if commit else name, sides[commit])
        for name, sides in variants.items()
        for commit in sorted(sides, key=lambda commit: not commit)
    ]


def _by_path(catalog: Catalog, typed: str) -> Iterator[tuple[str, RunSet]]:
    for experiment in catalog.experiments:  # Both names may hold slashes.
        if typed.startswith(f"{experiment}/") and (
            run_set := _named(catalog, experiment, typed[len(experiment) + 1 :])
        ):
            yield f"{run_set.runs[-1].id} (the run {run_set.name!r} of {experiment!r})", run_set


def _by_name(catalog: Catalog, typed: str) -> Iterator[tuple[str, RunSet]]:
    for experiment in catalog.experiments:
        if run_set := _named(catalog, experiment, typed):
            yield f"{experiment}/{typed}", run_set


def _by_ids(catalog: Catalog, typed: str) -> Iterator[tuple[str, RunSet]]:
    ids = list(dict.fromkeys(part.strip() for part in typed.split(",")))
    if not all(re.fullmatch(r"[0-9a-f]{6,32}", part) for part in ids):
        return
    runs = []
    for part in ids:
        whole = catalog.run(part) if len(part) == 32 else None
        matches = [whole] if whole else catalog.with_id_prefix(part)
        if len(matches) > 1:
            raise UsageError(_listing(f"{part!r} is ambiguous. It could be:", list(map(_with_id, matches))))
        if not matches and len(ids) > 1:
            raise UsageError(_unknown(catalog, part))
        runs += matches
    if runs:
        yield typed, RunSet(runs[0].name, list({run.id: run for run in runs}.values()))


def _named(catalog: Catalog, experiment: str, typed: str) -> RunSet | None:
    own = {str(StudyTag.AGAINST): False}
    for name, back in dict.fromkeys([(typed, 0), _split_back(typed)]):
        if not any(catalog.latest(experiment, name, own)):
            continue
        # Runs that no `recbench run` made count only where there are no others.
        if not (invocation := _invocation(catalog, experiment, name, back)):
            return RunSet(typed, catalog.runs(experiment, name, own))
        others = len(list(islice(catalog.latest(experiment, name, {StudyTag.INVOCATION: False}), _MOST_COUNTED)))
        count = f"At least {others}" if others == _MOST_COUNTED else others
        remark = f"{count} run(s) named {name} are left out, as `recbench run` did not make them."
        runs = catalog.runs(experiment, name, {**own, StudyTag.INVOCATION: invocation})
        return RunSet(typed, runs, [remark] if others else [])
    return None


def _place(catalog: Catalog, typed: str) -> tuple[str, str, str | None] | None:
    """A name may hold an @, and so may a revision. The longest name that the store has wins."""
    cuts = [(typed[:at], typed[at + 1 :]) for at in reversed(range(len(typed))) if typed[at] == "@"]
    for path, revision in [(typed, None), *cuts]:
        within = [(each, path[len(each) + 1 :]) for each in catalog.experiments if path.startswith(f"{each}/")]
        for places in (within, [(each, path) for each in catalog.experiments]):
            latest = [run for experiment, name in places if (run := next(catalog.latest(experiment, name), None))]
            if len(latest) > 1:
                suffix = typed[len(path) :]
                choices = [f"{run.experiment}/{run.name}{suffix} (in {run.experiment!r})" for run in latest]
                raise UsageError(_listing(f"{typed!r} is ambiguous. It could be:", choices))
            if latest:
                return latest[0].experiment, latest[0].name, revision
    return None


def _is_same(commit: str, other: str) -> bool:
    """Either may be short."""
    return commit.startswith(other) or other.startswith(commit)


def _split_back(typed: str) -> tuple[str, int]:
    found = re.fullmatch(r"(.*)~([0-9]{1,9})", typed, re.DOTALL)
    return (found[1], int(found[2])) if found else (typed, 0)


def _invocation(catalog: Catalog, experiment: str, name: str | None, back: int) -> str | None:
    """Of a study, counted back from the latest. None if no `recbench run` made any of the runs."""
    tags = {str(StudyTag.INVOCATION): True} | ({} if name is None else {str(StudyTag.AGAINST): False})
    studies = set()
    for run in catalog.latest(experiment, name, tags):
        studies.add(run.invocation)
        if len(studies) > back:
            return run.invocation
    if back:
        path = experiment if name is None else f"{experiment}/{name}"
        raise UsageError(f"{path!r} was run {len(studies)} time(s) by `recbench run`, so it has no ~{back}.")
    return None


def _nothing_selected(catalog: Catalog, typed: str) -> UsageError:
    spellings = typed, _split_back(typed)[0], typed.partition("@")[0]
    experiment = next((each for each in spellings if each in catalog.experiments), None)
    if experiment is not None and (names := catalog.names(experiment)):
        paths = [f"{experiment}/{name}{typed[len(experiment) :]}" for name in names]
        return UsageError(_listing(f"{typed!r} is an experiment. Choose among its runs:", paths))
    return UsageError(_unknown(catalog, typed))


def _with_short_ids(typed: str) -> str:
    return re.sub(r"\b([0-9a-f]{8})[0-9a-f]{24}\b", r"\1", typed)


def _with_id(run: Run) -> str:
    return f"{run.id} ({run.experiment}/{run.name})"


def _unknown(catalog: Catalog, typed: str) -> str:
    named = [(experiment, name) for experiment in catalog.experiments for name in catalog.names(experiment)]
    paths = [f"{experiment}/{name}" for experiment, name in named]
    digits = re.match(r"[0-9a-f]{6}", typed.lower())
    spellings = [
        *((path, path) for path in paths),
        *((experiment, experiment) for experiment, _ in named),
        *((name, path) for (_, name), path in zip(named, paths, strict=True)),
        *(
            (run.id, _with_id(run))
            for run in (catalog.with_id_prefix(digits[0][:_DIGITS_OF_A_NEAR_ID]) if digits else ())
        ),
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

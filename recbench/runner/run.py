"""`recbench run` from start to end. Under a launcher every agent takes the same steps, and the leader decides."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from recbench.errors import UsageError, require_at_least
from recbench.runner.config import parse_settings
from recbench.runner.experiment import Experiment, available, find, load
from recbench.runner.forkserver_client import ServerKilled
from recbench.runner.resolve import Options, Resolved, for_launcher, resolve
from recbench.runner.resume import SETTINGS_ARTIFACT, Notes, Origin, ResumeState, StudyNote, StudySettings, sole_runner
from recbench.runner.study import Display, Study, in_random_blocks
from recbench.supervisor.agents import AgentGroup
from recbench.supervisor.cluster import Cluster
from recbench.tracking.disk import explaining_full_disk
from recbench.tracking.location import is_server, stored_name, tracking_uri
from recbench.tracking.spool import abandoned_spools
from recbench.tracking.uploader import cause_of, sync_command

if TYPE_CHECKING:
    from recbench.tracking.runs import Run
    from recbench.tracking.store import MlflowStore


@dataclass(frozen=True)
class Request:
    options: Options
    variants: list[str] | None = None
    repeats: int | None = None
    resume: bool = False
    dry_run: bool = False


class RunDisplay(Display, Protocol):
    def dry_run(self, title: str, study: Study, resolved: Resolved, repeats: int, cluster: Cluster | None) -> None: ...

    def results(self, experiment: str, runs: "list[Run]", store: "MlflowStore | None") -> None:
        """Without a store, the runs are the study's own copies."""


def run_experiment(name_or_file: str, request: Request, display: RunDisplay) -> bool:
    """Returns whether no run failed."""
    cluster, options = Cluster.detect(), request.options
    flags = {"--size": options.size, "--set": options.settings, "--data": options.data, "--profile": options.profile}
    asked = StudyNote.new(request.variants, request.repeats, flags)
    notes = Notes(tracking_uri(), name_or_file if name_or_file in available() else Path(name_or_file).stem)
    if not (request.resume or request.dry_run or (cluster and cluster.rank)):
        notes.add(asked)  # At once: were it cut off without a trace, --resume would take the study before it.
    with explaining_full_disk("a file"), ExitStack() as stack:
        with _withdrawing_if_refused(notes, asked):
            agents = stack.enter_context(AgentGroup(cluster))
            experiment = _load(name_or_file, cluster)  # Only now, so that the other agents hear if this one lacks it.
            names, repeats, stopped = _choose(experiment, request, asked, agents, display.note)
            study = Study(experiment.name, [Path.cwd()], agents, stopped.id if stopped else asked.id)
            stack.enter_context(sole_runner(study.experiment, study.id))
            stack.enter_context(study)
            resolved = resolve(experiment, names, options, study)
            settings, warnings = _settings(resolved, names, repeats), []
            if stopped and stopped.settings:
                settings.require_same(stopped.settings)
                warnings = stopped.check_code(asked.origin, [each.name for each in resolved.variants], repeats)
            origin = _origin(asked.origin, stopped)
            study.artifacts[SETTINGS_ARTIFACT] = settings.as_json() | {"origin": asdict(origin)}
            warnings += _check(study, resolved)
            agents.require_same(_shared_settings(experiment, request, study, resolved))
        if not (cluster and cluster.local_rank):  # Once for each node's log.
            for account in study.how_data_was_read():
                display.note(account)
            for warning in dict.fromkeys(warnings):
                display.note(f"Warning: {warning}")
        if not agents.is_leader:
            return agents.share(True) if request.dry_run else _follow(study, agents, display)

        title = f"{experiment.name}, {resolved.size} size: {len(study.checked)} variant(s), {repeats} run(s) of each"
        if request.dry_run:
            display.dry_run(title, study, resolved, repeats, cluster)
            return agents.share(True)
        _begin(study, resolved, title, bool(stopped), display)
        try:
            return agents.share(_lead(study, agents, repeats, stopped.finished if stopped else {}, display))
        finally:
            if study.uploader.run_ids or (stopped and stopped.settings):
                notes.remove_until(origin.time)


@contextmanager
def _withdrawing_if_refused(notes: Notes, note: StudyNote) -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        if not isinstance(error, ServerKilled):
            notes.withdraw(note)
        raise


def _load(name_or_file: str, cluster: Cluster | None) -> Experiment:
    experiment = load(find(name_or_file))
    if cluster and experiment.has_command:
        launcher = cluster.launcher
        raise UsageError(f"A `command` starts its own ranks. Put {launcher} into it, and not before `recbench run`.")
    return for_launcher(experiment) if cluster else experiment


def _choose(
    experiment: Experiment, request: Request, asked: StudyNote, agents: AgentGroup, note: Callable[[str], None]
) -> tuple[list[str], int, ResumeState | None]:
    """The variants, their repeats and, for the leader, the study to resume, which supplies what was not asked for."""
    names = experiment.select(request.variants)
    require_at_least(1, **{"--repeats": request.repeats})
    if request.resume and request.dry_run:
        raise UsageError("--resume reads the store, which --dry-run does not open. Give one of them.")
    request.options.layers(experiment.has_command)  # A mistake in them is refused before anything is uploaded.
    resuming = request.resume and agents.is_leader
    stopped = ResumeState.find(tracking_uri(), experiment.name, asked, note) if resuming else None
    stopped_names = agents.share(stopped.variants if stopped else None)
    if stopped_names and (not request.variants or set(names) == set(stopped_names)):
        names = experiment.select(stopped_names)
    return names, request.repeats or (stopped.repeats if stopped else None) or experiment.repeats, stopped


def _origin(now: Origin, stopped: ResumeState | None) -> Origin:
    """A study keeps its date. Its code is that of its finished runs."""
    if not stopped:
        return now
    return stopped.origin if stopped.finished else replace(now, time=stopped.origin.time)


def _settings(resolved: Resolved, names: list[str], repeats: int) -> StudySettings:
    configs = {
        each.name: {"--size": resolved.size, "python": each.env.python, "env": each.env.shown_variables()} | each.config
        for each in resolved.variants
    }
    for config in configs.values():
        config.pop("hang_timeout", None)  # Raising it is a reason to resume.
    return StudySettings.of(names, repeats, configs)


def _check(study: Study, resolved: Resolved) -> list[str]:
    """Returns the warnings."""
    for variant in resolved.variants:
        if not variant.command:
            study.server(variant.env)  # So that all import at once.
    if resolved.skipped:
        study.artifacts["skipped"] = {"variants": list(map(asdict, resolved.skipped))}
    return resolved.warnings + [warning for variant in resolved.variants for warning in study.check(variant)]


def _shared_settings(experiment: Experiment, request: Request, study: Study, resolved: Resolved) -> dict[str, object]:
    """What all nodes must agree on. `--data` is left out, as each may have its copy elsewhere."""
    settings: dict[str, object] = {"--dry-run": request.dry_run, "--profile": request.options.profile}
    settings["the variants"] = list(study.checked)
    for variant, checked in study.checked.items():
        config = experiment.config(
            variant, resolved.size, parse_settings(request.options.settings, experiment.has_command)
        )
        settings[f"the config of {variant}"] = json.dumps(config, default=str)
        settings[f"the devices of {variant}"] = asdict(checked.topology)
    return settings


def _follow(study: Study, agents: AgentGroup, display: Display) -> bool:
    order: list[tuple[int, str]] = agents.share([])
    for repeat, variant in order:
        if (failure := study.follow(variant)) and agents.cluster and agents.cluster.local_rank == 0:
            display.note(f"{variant}, run {repeat + 1}: failed. {failure.headline}")  # Once for each node's log.
    return agents.share(True)


def _begin(study: Study, resolved: Resolved, title: str, resuming: bool, display: Display) -> None:
    uri = study.uploader.uri
    stored_name(uri, study.experiment)
    if not is_server(uri):  # A server may be back later, but a wrong path or a broken file stays so.
        study.uploader.store().experiment_id(study.experiment)
    display.note(title)
    for skip in resolved.skipped:
        display.note(f"{skip.name}: skipped. It {skip.reason}.")
    if not resuming and (left := abandoned_spools(uri)):
        display.note(f"Warning: {len(left)} earlier run(s) were never uploaded. To do that: {sync_command(uri)}")


def _lead(
    study: Study, agents: AgentGroup, repeats: int, finished: "dict[tuple[int, str], Run]", display: RunDisplay
) -> bool:
    order = [each for each in in_random_blocks(list(study.checked), range(repeats)) if each not in finished]
    if finished:
        display.note(f"Resuming: {len(finished)} run(s) have finished, and {len(order)} are left.")
    outcomes, warned = [], False
    try:
        for repeat, variant in agents.share(order):
            if (problem := study.uploader.problem) and not warned:
                display.note(f"Warning: the runs go on, and are kept until the store is back. {problem}")
                warned = True
            label = f"{variant}, run {repeat + 1} of {repeats}"
            outcomes.append(display.progress(label, partial(study.run, variant, repeat)))
    except BaseException:
        display.note("The study has stopped. To continue it, give the same command with --resume.")
        study.finish_uploads(display)
        raise
    study.release_all()
    _show_results(study, list(finished.values()), [outcome.run for outcome in outcomes], display)
    return not any(outcome.failure for outcome in outcomes)


def _show_results(study: Study, earlier: "list[Run]", copies: "list[Run]", display: RunDisplay) -> None:
    """From the store if it has the runs, as it alone has their traces, and takes the report."""
    from recbench.tracking.catalog import Catalog

    if study.finish_uploads(display):
        ids = {run.id for run in earlier} | set(study.uploader.run_ids.values())
        try:
            catalog = Catalog(study.uploader.uri)
            stored = [run for run in catalog.study(study.experiment, study.id) if run.id in ids]
            display.results(study.experiment, stored, catalog.store)
            return
        except UsageError as error:
            display.note(f"Warning: {cause_of(error, study.uploader.uri)}")
    display.results(study.experiment, earlier + copies, None)
    display.note(f"For the report, once the store has the runs: recbench compare {study.experiment} --log")

"""`recbench run` from start to end. Under a launcher every agent takes the same steps, and the leader decides."""

import json
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from recbench.errors import UsageError, require_at_least
from recbench.records import FIRST_REPEATS, StudyTag
from recbench.runner.against import Against, checked_out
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
    from recbench.analysis.comparison import Criteria
    from recbench.tracking.runs import Run
    from recbench.tracking.store import MlflowStore


@dataclass(frozen=True)
class Request:
    options: Options
    variants: list[str] | None = None
    repeats: int | None = None
    resume: bool = False
    dry_run: bool = False
    against: str | None = None
    max_repeats: int | None = None
    """With it, repeats are added until the verdicts are decided."""
    threshold: float | None = None
    gated: bool = False
    seeks_best: bool = False

    @property
    def needs_verdicts(self) -> bool:
        return self.against is not None or self.max_repeats is not None or self.gated

    def flags(self, against: str | None) -> dict[str, object]:
        """Those that were given, of the ones that a resumed study must keep and that no config holds."""
        flags = {"--against": against, "--until-decided and its limit": self.max_repeats, "--threshold": self.threshold}
        if self.max_repeats is not None and self.seeks_best:  # It has a say in which variants go on.
            flags["--best or --within"] = True
        return {flag: value for flag, value in flags.items() if value is not None}


class RunDisplay(Display, Protocol):
    def dry_run(self, title: str, study: Study, resolved: Resolved, repeats: int, cluster: Cluster | None) -> None: ...

    def criteria(self) -> "Criteria":
        """What the runs are judged by."""

    def results(self, experiment: str, runs: "list[Run]", store: "MlflowStore | None") -> None:
        """Without a store, the runs are the study's own copies."""


def run_experiment(name_or_file: str, request: Request, display: RunDisplay) -> bool:
    """Returns whether no run failed."""
    cluster, options = Cluster.detect(), request.options
    if cluster and request.against is not None:
        raise UsageError(f"--against checks its commit out on one machine. Run it without {cluster.launcher}.")
    flags = {"--size": options.size, "--set": options.settings, "--data": options.data, "--profile": options.profile}
    asked = StudyNote.new(request.variants, request.repeats, flags | request.flags(request.against))
    notes = Notes(tracking_uri(), name_or_file if name_or_file in available() else Path(name_or_file).stem)
    if not (request.resume or request.dry_run or (cluster and cluster.rank)):
        notes.add(asked)  # At once: were it cut off without a trace, --resume would take the study before it.
    with explaining_full_disk("a file"), ExitStack() as stack:
        with _withdrawing_if_refused(notes, asked):
            agents = stack.enter_context(AgentGroup(cluster))
            file = find(name_or_file)  # Only now, so that the other agents hear if this one lacks it.
            experiment = _load(file, request, cluster)
            against = None if request.against is None else stack.enter_context(checked_out(request.against, file))
            names, repeats, stopped = _choose(experiment, request, asked, agents, display.note)
            study = Study(experiment.name, [Path.cwd()], agents, stopped.id if stopped else asked.id)
            stack.enter_context(sole_runner(study.experiment, study.id))
            stack.enter_context(study)
            stops = _stops(repeats, request.max_repeats)
            resolved = (against.resolve if against else resolve)(experiment, names, options, study)
            if request.needs_verdicts and not against and len(resolved.variants) < 2:
                raise UsageError("There is nothing to judge: it takes two variants, or --against.")
            given = request.flags(against.commit if against else None) | ({"--repeats": repeats} if stops[1:] else {})
            settings, warnings = _settings(resolved, names, repeats, given), []
            resolved = against.add_to(resolved, options, study) if against else resolved
            if stopped and stopped.settings:
                settings.require_same(stopped.settings)
                warnings = stopped.check_code(asked.origin, [each.name for each in resolved.variants], stops[-1])
            origin = _origin(asked.origin, stopped)
            study.artifacts[SETTINGS_ARTIFACT] = settings.as_json() | {"origin": asdict(origin)}
            warnings += _check(study, resolved, stops)
            if cluster:
                agents.require_same(_shared_settings(experiment, request, study, resolved))
        if not (cluster and cluster.local_rank):  # Once for each node's log.
            for account in study.how_data_was_read():
                display.note(account)
            for warning in dict.fromkeys(warnings):
                display.note(f"Warning: {warning}")
        if not agents.is_leader:
            return agents.share(True) if request.dry_run else _follow(study, agents, display)

        title = _title(study, resolved, stops, against)
        if request.dry_run:
            display.dry_run(title, study, resolved, repeats, cluster)
            return agents.share(True)
        _begin(study, resolved, title, bool(stopped), display)
        try:
            return agents.share(_lead(study, agents, stops, stopped.finished if stopped else {}, display))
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


def _load(file: Path, request: Request, cluster: Cluster | None) -> Experiment:
    experiment = load(file)
    if request.threshold is not None:
        experiment = replace(experiment, threshold=request.threshold)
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
    if request.repeats == 1 and (request.gated or request.max_repeats):
        raise UsageError(
            f"One repeat cannot tell a change from noise. Give --repeats {FIRST_REPEATS}, or leave it out."
        )
    if request.resume and request.dry_run:
        raise UsageError("--resume reads the store, which --dry-run does not open. Give one of them.")
    request.options.layers(experiment.has_command)  # A mistake in them is refused before anything is uploaded.
    resuming = request.resume and agents.is_leader
    stopped = ResumeState.find(tracking_uri(), experiment.name, asked, note) if resuming else None
    stopped_names = agents.share(stopped.variants if stopped else None)
    if stopped_names and (not request.variants or set(names) == set(stopped_names)):
        names = experiment.select(stopped_names)
    default = max(experiment.repeats, FIRST_REPEATS) if request.needs_verdicts else experiment.repeats
    return names, request.repeats or (stopped.repeats if stopped else None) or default, stopped


def _stops(repeats: int, most: int | None) -> list[int]:
    """The counts of repeats after which the study may end."""
    if most is None:
        return [repeats]
    if most <= repeats:
        raise UsageError(f"--until-decided starts with {repeats} repeats, so --max-repeats must be more, not {most}.")
    from recbench.analysis.statistics import looks

    return looks(repeats, most)


def _title(study: Study, resolved: Resolved, stops: list[int], against: Against | None) -> str:
    variants = len({each.run_name for each in study.checked.values()})
    runs = f"{stops[0]} to {stops[-1]}" if stops[1:] else stops[0]
    title = f"{study.experiment}, {resolved.size} size: {variants} variant(s), {runs} run(s) of each"
    return f"{title}, in turns with {against.short}" if against else title


def _origin(now: Origin, stopped: ResumeState | None) -> Origin:
    """A study keeps its date. Its code is that of its finished runs."""
    if not stopped:
        return now
    return stopped.origin if stopped.finished else replace(now, time=stopped.origin.time)


def _settings(resolved: Resolved, names: list[str], repeats: int, flags: dict[str, object]) -> StudySettings:
    configs = {
        each.name: {"--size": resolved.size, "python": each.env.python, "env": each.env.shown_variables()} | each.config
        for each in resolved.variants
    }
    for config in configs.values():
        config.pop("hang_timeout", None)  # Raising it is a reason to resume.
        config |= flags
    return StudySettings.of(names, repeats, configs)


def _check(study: Study, resolved: Resolved, stops: list[int]) -> list[str]:
    """Returns the warnings."""
    for variant in resolved.variants:
        if not variant.command:
            study.server(variant.env)  # So that all import at once.
    if resolved.skipped:
        study.artifacts["skipped"] = {"variants": list(map(asdict, resolved.skipped))}
    looks: dict[str, str] = {StudyTag.LOOKS: ",".join(map(str, stops))} if stops[1:] else {}
    variants = (replace(variant, tags=variant.tags | looks) for variant in resolved.variants)
    return resolved.warnings + [warning for variant in variants for warning in study.check(variant)]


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
    order: list[tuple[int, str]]
    while order := agents.share([]):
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
    study: Study, agents: AgentGroup, stops: list[int], finished: "dict[tuple[int, str], Run]", display: RunDisplay
) -> bool:
    """A resumed study comes to the same decisions again, as each is made on the blocks before it alone."""
    runs, failed, warned, going = dict(finished), False, False, list(study.checked)
    if finished:
        left = sum((repeat, variant) not in finished for repeat in range(stops[0]) for variant in going)
        rest = "" if stops[1:] else f", and {left} are left"
        display.note(f"Resuming: {len(finished)} run(s) have finished{rest}.")
    try:
        for start, stop in pairwise([0, *stops]):
            if start:
                so_far = [run for (repeat, _), run in runs.items() if repeat < start]
                if not (going := _unsettled(study, so_far, going, display)):
                    break
                display.note(f"Not decided after {start} repeats. Going on to {stop} with {', '.join(going)}.")
            if not (order := [each for each in _in_turns(study, going, range(start, stop)) if each not in finished]):
                continue
            for repeat, variant in agents.share(order):
                if (problem := study.uploader.problem) and not warned:
                    display.note(f"Warning: the runs go on, and are kept until the store is back. {problem}")
                    warned = True
                label = f"{variant}, run {repeat + 1} of {stop}"
                outcome = display.progress(label, partial(study.run, variant, repeat))
                runs[repeat, variant], failed = outcome.run, failed or bool(outcome.failure)
        agents.share([])
    except BaseException:
        display.note("The study has stopped. To continue it, give the same command with --resume.")
        study.finish_uploads(display)
        raise
    study.release_all()
    _show_results(study, list(finished.values()), [run for key, run in runs.items() if key not in finished], display)
    return not failed


def _in_turns(study: Study, variants: list[str], repeats: range) -> Iterator[tuple[int, str]]:
    """A variant and its like at the other commit run next to each other, where a drift has least time to part them."""
    sides = defaultdict(list)
    for variant in variants:
        sides[study.checked[variant].run_name].append(variant)
    for repeat, name in in_random_blocks(list(sides), repeats):
        yield from in_random_blocks(sides[name], range(repeat, repeat + 1))


def _unsettled(study: Study, runs: "list[Run]", going: list[str], display: RunDisplay) -> list[str]:
    """One that has stopped stays so, as its later runs would be paired with runs of another time."""
    from recbench.analysis.comparison import compare_study  # Late, so that servers start before pandas loads.
    from recbench.analysis.selection import by_variant

    try:
        verdicts = compare_study(study.experiment, by_variant(runs), display.criteria())
    except UsageError:  # More runs would not bring a metric that these lack. The results say so.
        return []
    return [variant for variant in going if variant in {each.name for each in verdicts.unsettled}]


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

"""The leader's part in `recbench run`: it orders the runs, sees to their upload, and prints the results."""

from functools import partial
from typing import TYPE_CHECKING

from recbench.cli.results import print_table
from recbench.cli.running import with_progress
from recbench.cli.terminal import log, text
from recbench.errors import UsageError
from recbench.runner.experiment import Size
from recbench.runner.resume import ResumeState, nothing_to_resume, wait_until_stopped
from recbench.runner.study import Outcome, Study, in_random_blocks
from recbench.supervisor.agents import AgentGroup
from recbench.tracking.location import is_server, sqlite_file, tracking_uri
from recbench.tracking.spool import abandoned_spools
from recbench.tracking.uploader import Sync, cause_of, open_store, sync_command

if TYPE_CHECKING:
    from recbench.tracking.catalog import Catalog


def find_stopped(experiment: str) -> ResumeState:
    """Its dead runs are uploaded first, as some may have finished."""
    from recbench.tracking.catalog import Catalog

    wait_until_stopped(uri := tracking_uri(), experiment)
    for result, sentence in Sync(uri).all():
        log.print(text(f"Uploaded {sentence}" if result == "uploaded" else sentence))
    if (database := sqlite_file(uri)) and not database.exists():
        raise nothing_to_resume(experiment)
    try:
        catalog = Catalog(uri)
    except UsageError as error:
        raise UsageError(f"--resume needs the store, which knows the runs that have finished. {error}") from None
    return ResumeState.latest(catalog, experiment)


def lead(study: Study, crew: AgentGroup, title: str, size: Size, stopped: ResumeState | None, ui_port: int) -> int:
    uri = study.uploads.uri
    if not is_server(uri):  # A server may be back later, but a wrong path or a broken file stays so.
        open_store(uri).experiment_id(study.experiment)
    log.print(title)
    for skip in study.skipped:
        log.print(text(f"{skip.name}: skipped. It {skip.reason}."))
    if not stopped and (left := abandoned_spools(uri)):
        log.print(f"Warning: {len(left)} earlier run(s) were never uploaded. To do that: {sync_command(uri)}")
    try:
        outcomes = _run_all(study, crew, stopped.finished if stopped else {})
    except BaseException:
        log.print("The study has stopped. To continue it, give the same command with --resume.")
        _drain(study)
        raise
    study.release_all()

    print_table(f"{study.experiment} ({size} size)", outcomes)
    if not (_drain(study) and _conclude(study, ui_port)):
        log.print(text(f"For the verdicts, once the store has the runs: recbench compare {study.experiment}"))
    return 1 if any(outcome.failure for runs in outcomes.values() for outcome in runs) else 0


def _run_all(
    study: Study, crew: AgentGroup, finished: dict[tuple[int, str], dict[str, float]]
) -> dict[str, list[Outcome]]:
    assert study.plan is not None
    repeats = study.plan.repeats
    order = [each for each in in_random_blocks(list(study.checked), range(repeats)) if each not in finished]
    if finished:
        log.print(f"Resuming: {len(finished)} run(s) have finished, and {len(order)} are left.")
    outcomes: dict[str, list[Outcome]] = {variant: [] for variant in study.checked}
    for (_, variant), metrics in finished.items():
        outcomes.setdefault(variant, []).append(Outcome(metrics, None))
    warned = False
    for repeat, variant in crew.share(order):
        if study.uploads.problem and not warned:
            log.print(text(f"Warning: the runs go on, and are kept until the store is back. {study.uploads.problem}"))
            warned = True
        label = f"{variant}, run {repeat + 1} of {repeats}"
        outcomes[variant].append(with_progress(label, partial(study.run, variant, repeat)))
    return outcomes


def _drain(study: Study) -> bool:
    if not (drained := study.uploads.drain()):
        log.print(*map(text, study.uploads.kept().splitlines()), sep="\n")
    return drained


def _conclude(study: Study, ui_port: int) -> bool:
    """Returns whether the store answered."""
    from recbench.tracking.catalog import Catalog
    from recbench.tracking.ui import run_list_link

    try:
        catalog = Catalog(uri := study.uploads.uri)
        _judge(catalog, study.experiment, study.invocation)
        link = run_list_link(catalog.store, catalog.experiments[study.experiment], ui_port)
    except UsageError as error:
        log.print(text(f"Warning: {cause_of(error, uri)}"))
        return False
    hint = "" if is_server(uri) else " (start it with `recbench ui`)"
    print(f"In MLflow{hint}:\n{link}", flush=True)
    return True


def _judge(catalog: "Catalog", experiment: str, invocation: str) -> None:
    """From the store, so that it is what `recbench compare` will say."""
    from recbench.analysis.comparison import compare_all
    from recbench.analysis.output import report
    from recbench.analysis.selection import pair_with_baselines, select_experiment, skipped_beside
    from recbench.analysis.sparse_ratio import sparse_ratio_of
    from recbench.cli.results import log_to_mlflow, print_sections, print_verdicts, warn

    groups = select_experiment(catalog, experiment, invocation) or []
    verdicts = compare_all(experiment, groups, pair_with_baselines(groups), skipped=skipped_beside(groups))
    explanations = report.explain_all(verdicts)
    print_sections(verdicts)
    if verdicts.comparisons:
        print_verdicts(verdicts, explanations)
    elif len(groups) > 1 and not sparse_ratio_of(groups):
        log.print("There are no verdicts, as no two variants have the same workload.")
    warn(verdicts.warnings)
    log_to_mlflow(catalog.store, verdicts, explanations, report.render(verdicts, explanations))

"""`recbench run`."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path

from recbench.cli.dry_run import print_dry_run
from recbench.cli.running import overrides, prepare, with_progress
from recbench.cli.table import print_table
from recbench.cli.terminal import log, text
from recbench.errors import require_at_least
from recbench.parallel.cluster import Cluster
from recbench.records import StudyTag
from recbench.runner.crew import AgentLost, Crew
from recbench.runner.experiment import Experiment, find, load
from recbench.runner.needs import Size
from recbench.runner.overrides import Config, merge, parse_settings
from recbench.runner.processes import Build
from recbench.runner.study import Outcome, Study, in_random_blocks, study_tags
from recbench.tracking.location import is_server, tracking_uri


def main(args: Namespace) -> int:
    try:
        with Crew(Cluster.detect()) as crew:
            return _run(args, crew)
    except AgentLost as error:
        log.print(f"recbench: the job ends here. {error}")
        return 1


def _run(args: Namespace, crew: Crew) -> int:
    experiment = load(find(args.experiment))
    if crew.cluster and "devices" in merge(experiment.small).get("trainer", {}):
        # That count stands in for a machine's GPUs. Here the launcher has said how many ranks there are.
        experiment = replace(experiment, small=experiment.small | {"trainer.devices": "auto"})
    variants = experiment.select(args.variant and [name.strip() for name in ",".join(args.variant).split(",")])
    require_at_least(1, **{"--repeats": args.repeats})
    repeats = args.repeats or experiment.repeats
    layers = overrides(args)

    with Study(experiment.name, [Path.cwd()], crew) as study:
        first = study.server(prepare(experiment, variants[0], args.size or "full", layers)[0])
        if crew.leads and not args.dry_run:
            import recbench.tracking.store  # noqa: F401  Only now, while the server imports torch.

        size: Size = crew.share(args.size or ("full" if first.has_gpu() else "small"))
        experiment = experiment.fitted(
            variants, size, layers, lambda config: study.server(Build.take_from(config)).resources(config)
        )
        if set(variants) <= experiment.skipped.keys():
            experiment.require(variants[0])
        warnings = _check(study, experiment, variants, size, layers)
        crew.require_same(_settings(args, study, experiment, size))
        if not crew.leads:
            return crew.share(0) if args.dry_run else _follow(study, crew)

        for warning in dict.fromkeys(warnings):
            log.print(f"Warning: {warning}")
        title = f"{experiment.name}, {size} size: {len(study.checked)} variant(s), {repeats} run(s) of each"
        if args.dry_run:
            print_dry_run(title, study, repeats, crew.cluster)
            return crew.share(0)
        return crew.share(_lead(study, crew, title, size, repeats, args.port))


def _lead(study: Study, crew: Crew, title: str, size: Size, repeats: int, ui_port: int) -> int:
    from recbench.tracking.store import Store
    from recbench.tracking.ui import run_list_link

    store = Store(tracking_uri())
    experiment_id = store.experiment_id(study.experiment)
    log.print(title)
    for skip in study.skipped:
        log.print(text(f"{skip.name}: skipped. It {skip.reason}."))
    outcomes: dict[str, list[Outcome]] = {variant: [] for variant in study.checked}
    for repeat, variant in crew.share(list(in_random_blocks(list(study.checked), range(repeats)))):
        label = f"{variant}, run {repeat + 1} of {repeats}"
        outcomes[variant].append(with_progress(label, partial(study.run, variant, repeat, store)))
    study.release_all()

    print_table(f"{study.experiment} ({size} size)", outcomes)
    _conclude(study.experiment, study.invocation)
    hint = "" if is_server(store.uri) else " (start it with `make ui` or `recbench ui`)"
    print(f"In MLflow{hint}:\n{run_list_link(store, experiment_id, ui_port)}", flush=True)
    return 1 if any(outcome.failure for runs in outcomes.values() for outcome in runs) else 0


def _follow(study: Study, crew: Crew) -> int:
    order: list[tuple[int, str]] = crew.share([])
    for repeat, variant in order:
        if (failure := study.follow(variant)) and crew.cluster and crew.cluster.local_rank == 0:
            log.print(f"{variant}, run {repeat + 1}: failed. {failure.headline}")  # Once for each node's log.
    return crew.share(0)


def _settings(args: Namespace, study: Study, experiment: Experiment, size: Size) -> dict[str, object]:
    """What all nodes must agree on. `--data` is left out, as each may have its copy elsewhere."""
    settings: dict[str, object] = {"--dry-run": args.dry_run, "--profile": args.profile}
    settings["the variants"] = list(study.checked)
    for variant, checked in study.checked.items():
        config = experiment.config(variant, size, parse_settings(args.set))
        settings[f"the config of {variant}"] = json.dumps(config, default=str)
        settings[f"the devices of {variant}"] = asdict(checked.layout)
    return settings


def _conclude(experiment: str, invocation: str) -> None:
    """From the store, so that it is what `recbench compare` will say."""
    from recbench.analysis.comparison import compare_all
    from recbench.analysis.output import report
    from recbench.analysis.selection import pair_with_baselines, select_experiment, skipped_beside
    from recbench.analysis.sparse_ratio import sparse_ratio_of
    from recbench.cli.verdicts import log_to_mlflow, print_sections, print_verdicts, warn
    from recbench.tracking.catalog import Catalog

    catalog = Catalog(tracking_uri())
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


def _check(study: Study, experiment: Experiment, variants: list[str], size: Size, layers: list[Config]) -> list[str]:
    """Returns the warnings."""
    running = [variant for variant in variants if variant not in experiment.skipped]
    prepared = {variant: prepare(experiment, variant, size, layers) for variant in running}
    for build, _ in prepared.values():
        study.server(build)  # So that all import at once.
    unnamed = (name for name in experiment.skipped if name not in variants)
    warnings = [
        f"{name} {experiment.skipped[name]}, so the variants that extend it run without its overrides."
        for name in unnamed
        if size in experiment.variants[name].needs.sizes
    ]
    for variant in variants:
        nearest = (name for name in experiment.ancestors(variant) if name in running)
        extends = next(nearest, experiment.variants[variant].extends)
        if variant in experiment.skipped:
            study.skip(variant, experiment.skipped[variant], extends)
            continue
        build, config = prepared[variant]
        tags = study_tags(build, size, experiment.threshold)
        if extends:
            tags[StudyTag.EXTENDS] = extends
        warnings += study.check(variant, build, config, tags)
    return warnings

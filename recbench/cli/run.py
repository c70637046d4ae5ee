"""`recbench run`."""

import json
from argparse import Namespace
from dataclasses import asdict, replace
from pathlib import Path

from recbench.cli.dry_run import print_dry_run
from recbench.cli.leading import find_stopped, lead
from recbench.cli.running import overrides, prepare
from recbench.cli.terminal import log
from recbench.errors import UsageError, require_at_least
from recbench.records import StudyTag
from recbench.runner.config import Config, merge, parse_settings
from recbench.runner.experiment import Experiment, Size, find, load
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resume import StudySettings, sole_runner
from recbench.runner.study import Study, shown_variables, study_tags
from recbench.supervisor.agents import AgentGroup, AgentLost
from recbench.supervisor.cluster import Cluster
from recbench.tracking.disk import explaining_full_disk


def main(args: Namespace) -> int:
    try:
        with explaining_full_disk("a file"), AgentGroup(Cluster.detect()) as crew:
            return _run(args, crew)
    except AgentLost as error:
        log.print(f"recbench: the job ends here. {error}")
        return 1


def _run(args: Namespace, crew: AgentGroup) -> int:
    experiment = load(find(args.experiment))
    if crew.cluster and "devices" in merge(experiment.small).get("trainer", {}):
        # That count stands in for a machine's GPUs. Here the launcher has said how many ranks there are.
        experiment = replace(experiment, small=experiment.small | {"trainer.devices": "auto"})
    named = args.variant and [name.strip() for name in ",".join(args.variant).split(",")]
    variants = experiment.select(named)
    require_at_least(1, **{"--repeats": args.repeats})
    if args.resume and args.dry_run:
        raise UsageError("--resume reads the store, which --dry-run does not open. Give one of them.")
    layers = overrides(args)
    stopped = find_stopped(experiment.name) if args.resume and crew.leads else None
    if stopped_variants := crew.share(stopped and stopped.plan.variants):
        variants = experiment.select(stopped_variants if set(named or []) in (set(), set(stopped_variants)) else named)
    repeats = args.repeats or (stopped.plan if stopped else experiment).repeats

    study = Study(experiment.name, [Path.cwd()], crew, stopped.invocation if stopped else None)
    with sole_runner(study.experiment, study.invocation), study:
        first = study.server(prepare(experiment, variants[0], args.size or "full", layers)[0])
        if crew.leads and not args.dry_run:
            import recbench.tracking.store  # noqa: F401  Only now, while the server imports torch.

        size: Size = crew.share(args.size or ("full" if first.has_gpu() else "small"))
        experiment = experiment.fitted(
            variants, size, layers, lambda config: study.server(PythonEnv.take_from(config)).resources(config)
        )
        if set(variants) <= experiment.skipped.keys():
            experiment.require(variants[0])
        study.plan = _plan(experiment, variants, size, repeats, layers)
        if stopped:
            study.plan.require_same(stopped.plan)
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
        return crew.share(lead(study, crew, title, size, stopped, args.port))


def _plan(experiment: Experiment, variants: list[str], size: Size, repeats: int, layers: list[Config]) -> StudySettings:
    configs = {}
    for variant in set(variants) - experiment.skipped.keys():
        build, config = prepare(experiment, variant, size, layers)
        configs[variant] = {"--size": size, "python": build.python, "env": shown_variables(build), **config}
    return StudySettings.of(variants, repeats, configs)


def _follow(study: Study, crew: AgentGroup) -> int:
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

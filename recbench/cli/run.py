"""`recbench run`."""

from argparse import Namespace
from functools import partial
from pathlib import Path

from recbench.cli.running import overrides, prepare, with_progress
from recbench.cli.table import print_table
from recbench.cli.terminal import log
from recbench.errors import UsageError, require_at_least
from recbench.records import StudyTag
from recbench.runner.experiment import Experiment, Size, find, load
from recbench.runner.overrides import Config
from recbench.runner.study import Outcome, Study, in_random_blocks, study_tags
from recbench.tracking.location import is_server, tracking_uri


def main(args: Namespace) -> int:
    experiment = load(find(args.experiment))
    variants = experiment.select(args.variant and [name.strip() for name in ",".join(args.variant).split(",")])
    require_at_least(1, **{"--repeats": args.repeats})
    repeats = args.repeats or experiment.repeats
    layers = overrides(args)

    with Study(experiment.name, [Path.cwd()]) as study:
        first = study.server(prepare(experiment, variants[0], args.size or "full", layers)[0])
        # Only now, so that MLflow is imported while the server imports torch.
        from recbench.tracking.store import Store
        from recbench.tracking.ui import run_list_link

        size: Size = args.size or ("full" if first.has_gpu() else "small")
        variants = _of_size(experiment, variants, size, asked_for=bool(args.variant))
        _check(study, experiment, variants, size, layers)
        store = Store(tracking_uri())
        experiment_id = store.experiment_id(experiment.name)
        log.print(f"{experiment.name}, {size} size: {len(variants)} variant(s), {repeats} run(s) of each")

        outcomes: dict[str, list[Outcome]] = {variant: [] for variant in variants}
        for repeat, variant in in_random_blocks(variants, range(repeats)):
            label = f"{variant}, run {repeat + 1} of {repeats}"
            outcomes[variant].append(with_progress(label, partial(study.run, variant, repeat, store)))

    print_table(f"{experiment.name} ({size} size)", outcomes)
    _conclude(experiment.name, study.invocation)
    hint = "" if is_server(store.uri) else " (start it with `make ui` or `recbench ui`)"
    print(f"In MLflow{hint}:\n{run_list_link(store, experiment_id, args.port)}")
    return 1 if any(outcome.failure for runs in outcomes.values() for outcome in runs) else 0


def _conclude(experiment: str, invocation: str) -> None:
    """From the store, so that it is what `recbench compare` will say."""
    from recbench.analysis.comparison import compare_all
    from recbench.analysis.output import report
    from recbench.analysis.selection import pair_with_baselines, select_experiment
    from recbench.cli.verdicts import log_to_mlflow, print_benchmarks, print_verdicts, warn
    from recbench.tracking.catalog import Catalog

    catalog = Catalog(tracking_uri())
    groups = select_experiment(catalog, experiment, invocation) or []
    verdicts = compare_all(experiment, groups, pair_with_baselines(groups))
    explanations = report.explain_all(verdicts)
    print_benchmarks(groups)
    if verdicts.comparisons:
        print_verdicts(verdicts, explanations)
    elif len(groups) > 1:
        log.print("There are no verdicts, as no two variants have the same workload.")
    warn(verdicts.warnings)
    log_to_mlflow(catalog.store, verdicts, explanations, report.render(verdicts, explanations))


def _of_size(experiment: Experiment, variants: list[str], size: Size, asked_for: bool) -> list[str]:
    if unfit := [variant for variant in variants if size not in experiment.variants[variant].sizes]:
        notice = f"The {size} size of {experiment.name} does not have {', '.join(unfit)}."
        if asked_for or unfit == variants:
            raise UsageError(f"{notice} Choose other variants, or the other --size.")
        log.print(notice)
    return [variant for variant in variants if variant not in unfit]


def _check(study: Study, experiment: Experiment, variants: list[str], size: Size, layers: list[Config]) -> None:
    prepared = {variant: prepare(experiment, variant, size, layers) for variant in variants}
    for build, _ in prepared.values():
        study.server(build)  # So that all import at once.
    warnings = []
    for variant, (build, config) in prepared.items():
        tags = study_tags(build, size, experiment.threshold)
        if extends := experiment.variants[variant].extends:
            tags[StudyTag.EXTENDS] = extends
        warnings += study.check(variant, build, config, tags)
    for warning in dict.fromkeys(warnings):
        log.print(f"Warning: {warning}")

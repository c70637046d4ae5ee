"""`recbench run`."""

import tempfile
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from recbench.cli.table import print_table
from recbench.errors import UsageError, require_at_least
from recbench.runner import processes, worker
from recbench.runner.builds import check_builds
from recbench.runner.experiment import Size, find, load
from recbench.runner.overrides import Config, parse_settings
from recbench.tracking.location import is_server, tracking_uri

if TYPE_CHECKING:
    from recbench.runner.study import Outcome, Study
    from recbench.tracking.store import Store


def main(args: Namespace) -> int:
    experiment = load(find(args.experiment))
    variants = experiment.select(args.variant and [name.strip() for name in ",".join(args.variant).split(",")])
    require_at_least(1, **{"--repeats": args.repeats})
    repeats = args.repeats or experiment.repeats
    overrides = _overrides(args)
    check_builds()

    processes.start_server()
    # Only now, so that MLflow is imported while the server imports torch.
    from recbench.runner.study import Study
    from recbench.tracking.store import Store
    from recbench.tracking.ui import run_list_link

    log = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)
    size: Size = args.size or ("full" if processes.call_in_fresh_process(worker.has_gpu) else "small")
    if unfit := [variant for variant in variants if size not in experiment.variants[variant].sizes]:
        notice = f"The {size} size of {experiment.name} does not have {', '.join(unfit)}."
        if args.variant or unfit == variants:
            raise UsageError(f"{notice} Choose other variants, or the other --size.")
        log.print(notice)
        variants = [variant for variant in variants if variant not in unfit]
    with tempfile.TemporaryDirectory(prefix="recbench-") as scratch:
        study = Study(experiment, size, overrides, Path(scratch))
        for warning in dict.fromkeys(warning for variant in variants for warning in study.check(variant)):
            log.print(f"Warning: {warning}")
        store = Store(tracking_uri())
        experiment_id = store.experiment_id(experiment.name)
        log.print(f"{experiment.name}, {size} size: {len(variants)} variant(s), {repeats} run(s) of each")

        outcomes: dict[str, list[Outcome]] = {variant: [] for variant in variants}
        for repeat in range(repeats):  # In turns, so that a drift in the machine's speed meets every variant.
            for variant in variants:
                label = f"{variant}, run {repeat + 1} of {repeats}"
                outcomes[variant].append(_run_with_progress(study, variant, repeat, store, label, log))

    print_table(f"{experiment.name} ({size} size)", outcomes)
    hint = "" if is_server(store.uri) else " (start it with `make ui` or `recbench ui`)"
    print(f"In MLflow{hint}:\n{run_list_link(store, experiment_id, args.port)}")
    return 1 if any(outcome.failure for runs in outcomes.values() for outcome in runs) else 0


def _overrides(args: Namespace) -> list[Config]:
    overrides = parse_settings(args.set)
    if args.data is not None:
        path = Path(args.data).expanduser().absolute()  # So that the run's config.yaml works from anywhere.
        if not path.exists():
            raise UsageError(f"The data file {path} does not exist. Check DATA or --data.")
        overrides.append({"data.path": str(path)})
    return overrides


def _run_with_progress(
    study: "Study", variant: str, repeat: int, store: "Store", label: str, log: Console
) -> "Outcome":
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    # Redrawn only when polled: on a small machine, an animation would take time from the run.
    with Progress(*columns, console=log, auto_refresh=False, transient=True, disable=not log.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        outcome = study.run(
            variant,
            repeat,
            store,
            lambda done, total: bar.update(task, completed=done, total=total, refresh=True),
        )
    if outcome.failure:
        log.print(f"{label}: failed. {outcome.failure}")
    elif "step_ms.mean" in outcome.summary:
        log.print(f"{label}: {outcome.summary['step_ms.mean']:,.1f} ms a step")
    else:
        log.print(f"{label}: no step after warm-up. Train for longer, or lower perf.warmup_steps.")
    return outcome

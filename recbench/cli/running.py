"""What `recbench run` and `recbench bisect` share: their configs, and the progress of a run."""

from argparse import Namespace
from collections.abc import Callable
from pathlib import Path

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from recbench.cli.terminal import log
from recbench.errors import UsageError
from recbench.runner.config import SUFFIXES, Config, parse_settings, read_data_config
from recbench.runner.experiment import Experiment, Size
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.study import OnProgress, Outcome

_STEPS_PROFILED = 5


def overrides(args: Namespace) -> list[Config]:
    layers: list[Config] = [{"perf.profile_steps": _STEPS_PROFILED}] if args.profile else []
    layers += parse_settings(args.set)
    if args.data is not None:
        path = Path(args.data).expanduser().absolute()  # So that the run's config.yaml works from anywhere.
        if not path.exists():
            raise UsageError(f"The data file {path} does not exist. Check DATA or --data.")
        if path.suffix in SUFFIXES:
            layers.insert(0, read_data_config(path))  # Below --set, which can then change its batch size.
        else:
            layers.append({"data.path": str(path)})
    return layers


def prepare(experiment: Experiment, variant: str, size: Size, layers: list[Config]) -> tuple[PythonEnv, Config]:
    config = experiment.config(variant, size, layers)
    try:
        return PythonEnv.take_from(config), config
    except UsageError as error:
        raise UsageError(f"{experiment.name}, variant {variant}: {error}") from None


def with_progress(label: str, run: Callable[[OnProgress], Outcome]) -> Outcome:
    columns = (
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
    )
    # Redrawn only when polled: on a small machine, an animation would take time from the run.
    with Progress(*columns, console=log, auto_refresh=False, transient=True, disable=not log.is_terminal) as bar:
        task = bar.add_task(label, total=None)
        outcome = run(lambda done, total: bar.update(task, completed=done, total=total, refresh=True))
    if outcome.out_of_memory:  # Its traceback, which is in the run's failure.txt, would tell no more.
        log.print(f"{label}: out of memory. {str(outcome.failure).splitlines()[0]}")
    elif outcome.failure:
        log.print(f"{label}: failed. {outcome.failure}")
    elif "step_ms.mean" in outcome.summary:
        log.print(f"{label}: {outcome.summary['step_ms.mean']:,.1f} ms a step")
    else:
        log.print(f"{label}: no untraced step after warm-up. Train for longer, or warm up or trace fewer steps.")
    return outcome

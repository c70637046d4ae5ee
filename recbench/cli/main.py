"""The `recbench` command."""

import argparse
import atexit
import gc
import io
import os
import signal
import sys
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import Any

from recbench.credentials import hide_in_stream
from recbench.errors import UsageError, say
from recbench.records import DEFAULT_MAX_REPEATS
from recbench.tracking.disk import as_disk_full
from recbench.tracking.location import turn_telemetry_off, use_mlflow_defaults

_DEFAULT_PORT = 5000
_SELECTING = (
    "Runs are selected as EXPERIMENT/RUN_NAME, which is all of that name, or those of the latest `recbench run` if it "
    "made any; as EXPERIMENT/RUN_NAME~1, for those of the one before; as EXPERIMENT/RUN_NAME@REV, for a commit's; or "
    "by their ids, with commas between."
)
_LIGHTNING_COMMANDS = {
    "fit": "train one config, with Lightning's own command line",
    "validate": "evaluate a checkpoint on the validation data",
    "test": "evaluate a checkpoint on the test data",
    "predict": "write a checkpoint's scores, or each user's top items, as Parquet",
    "export": "write a checkpoint's tables under their raw ids, and its dense weights",
}
_LONG_COMMANDS = ("run", "bisect", *_LIGHTNING_COMMANDS)


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recbench",
        description="Measure the training performance of recommendation models.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run an experiment's variants and compare them", allow_abbrev=False)
    run.add_argument("--variant", metavar="A,B", action="append", help="run only these variants")
    run.add_argument("--repeats", metavar="N", type=int, help="runs of each variant (default: the experiment's)")
    run.add_argument("--dry-run", action="store_true", help="check the variants, and print what would start")
    run.add_argument("--resume", action="store_true", help="do the runs that its latest study has not finished")
    _add_experiment_arguments(run)
    meaning = "also run this commit, in turns with the working tree, and judge each variant against itself there"
    run.add_argument("--against", metavar="REV", help=meaning)
    run.add_argument("--until-decided", action="store_true", help="add repeats while a verdict is inconclusive")
    run.add_argument("--max-repeats", metavar="N", type=int, help=f"their limit (default: {DEFAULT_MAX_REPEATS})")
    _add_threshold(run)
    _add_gate(run)
    _add_best(run, "--best")
    meaning = "of the UI that the links lead to (default: that of a running `recbench ui` on this store, else 5000)"
    run.add_argument("--port", type=int, help=meaning)

    _add_compare(commands)
    _add_explain(commands)
    _add_history(commands)
    _add_bisect(commands)
    _add_plan(commands)
    _add_describe(commands)
    sync = commands.add_parser("sync", help="upload the runs that dead processes have left", allow_abbrev=False)
    sync.add_argument("--redirect", action="store_true", help="also take those that were meant for another store")
    runs = commands.add_parser("runs", help="list the stored runs", epilog=_SELECTING, allow_abbrev=False)
    runs.add_argument("experiment", metavar="EXPERIMENT", nargs="?", help="or some runs (default: all of the store's)")
    runs.add_argument("--json", action="store_true", help="print JSON, with all summaries and params")
    commands.add_parser("list", help="list the experiments")
    doctor = commands.add_parser("doctor", help="check the installation and the store", allow_abbrev=False)
    doctor.add_argument("--fetch", action="store_true", help="first fetch FBGEMM's CPU build, if it is needed")
    ui = commands.add_parser("ui", help="start the MLflow UI on this machine", allow_abbrev=False)
    ui.add_argument("--port", type=int, default=_DEFAULT_PORT, help="default: %(default)s")
    for name, summary in _LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _add_experiment_arguments(command: argparse.ArgumentParser) -> None:
    _add_config_arguments(command, "full with a GPU, small without")
    command.add_argument("--profile", action="store_true", help="trace the last steps of every run, for `explain`")


def _add_config_arguments(command: argparse.ArgumentParser, default_size: str) -> None:
    command.add_argument("experiment", metavar="NAME|FILE", help="a name from `recbench list`, or an experiment file")
    command.add_argument("--size", choices=["small", "full"], help=f"default: {default_size}")
    command.add_argument(
        "--data", metavar="PATH", help="a data file, folder or glob, or a .yaml file from `recbench describe`"
    )
    command.add_argument("--set", metavar="KEY=VALUE", action="append", default=[], help="override a config key")


def _add_threshold(command: argparse.ArgumentParser) -> None:
    meaning = "the least change that counts (default: the experiment's, or 0.05)"
    command.add_argument("--threshold", metavar="SHARE", type=float, help=meaning)


def _add_gate(command: argparse.ArgumentParser) -> None:
    meaning = "exit with 1 if a candidate is slower, is worse in another check, failed, diverged, or has too few runs"
    command.add_argument("--fail-on-regression", action="store_true", help=meaning)
    command.add_argument("--strict", action="store_true", help="the same, and also if a verdict is inconclusive")


def _add_best(command: argparse.ArgumentParser, directed: str) -> None:
    meaning = "name the variant that is best in this metric, and those that cannot be told from it"
    command.add_argument("--best", metavar="METRIC", help=meaning)
    meaning = "a limit on the choice of the best, such as gpu_alloc_gib.max=40. It is a floor where more is better"
    command.add_argument("--within", metavar="METRIC=X", action="append", default=[], help=meaning)
    meaning = f"which way {directed} is better (needed unless its name tells)"
    command.add_argument("--better", choices=("less", "more"), help=meaning)


class _Given(argparse.Action):
    """Tells a value that was typed from the same by default."""

    def __call__(self, parser: object, namespace: argparse.Namespace, values: object, option: object = None) -> None:
        vars(namespace).update({self.dest: values, f"{self.dest}_given": True})


def _add_compare(commands: "argparse._SubParsersAction") -> None:
    summary = "say whether runs are slower than their baseline"
    compare = commands.add_parser("compare", help=summary, epilog=_SELECTING, allow_abbrev=False)
    compare.add_argument("baseline", metavar="BASE", help="runs, or an experiment to compare all its variants")
    compare.add_argument("candidates", metavar="CANDIDATE", nargs="*", help="runs to set against BASE")
    meaning = "a column's mean, COLUMN.p50, .p90, .p99 or .max, or a logged metric"
    meaning += " (default: %(default)s, or ms_per_sample where the samples a step differ)"
    compare.add_argument("--metric", metavar="M", default="step_ms", action=_Given, help=meaning)
    compare.set_defaults(metric_given=False)
    _add_threshold(compare)
    _add_best(compare, "--metric, or else --best,")
    _add_gate(compare)
    compare.add_argument("--log", action="store_true", help="also put the report and the verdicts in MLflow")
    output = compare.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--markdown", action="store_true", help="print Markdown, for a pull request")
    output.add_argument("--csv", action="store_true", help="print CSV")
    output.add_argument("--html", metavar="FILE", type=Path, help="write the report")


def _add_explain(commands: "argparse._SubParsersAction") -> None:
    explain = commands.add_parser("explain", help="rank what slows a run", epilog=_SELECTING, allow_abbrev=False)
    explain.add_argument("run", metavar="RUN")
    explain.add_argument("--against", metavar="BASE", help="account for the difference from these runs")
    _add_threshold(explain)
    explain.add_argument("--json", action="store_true", help="print JSON")


def _add_history(commands: "argparse._SubParsersAction") -> None:
    history = commands.add_parser("history", help="find the commits at which a metric changed", allow_abbrev=False)
    history.add_argument("runs", metavar="EXPERIMENT/NAME", help="a variant, or any other name of runs")
    meaning = "a column's mean, COLUMN.p50, .p90, .p99 or .max, or a logged metric (default: %(default)s)"
    history.add_argument("--metric", metavar="M", default="step_ms", help=meaning)
    history.add_argument("--repo", metavar="DIR", type=Path, help="has the commits (default: the working directory's)")
    output = history.add_mutually_exclusive_group()
    output.add_argument("--json", action="store_true", help="print JSON")
    output.add_argument("--html", metavar="FILE", type=Path, help="write a page with the chart")


def _add_bisect(commands: "argparse._SubParsersAction") -> None:
    bisect = commands.add_parser("bisect", help="find the commit that slowed an experiment", allow_abbrev=False)
    bisect.add_argument("--good", metavar="REV", required=True, help="a commit that is fast")
    bisect.add_argument("--bad", metavar="REV", required=True, help="a later one that is slow")
    bisect.add_argument("--repo", metavar="DIR", type=Path, default=Path(), help="default: the working directory's")
    bisect.add_argument("--variant", metavar="A", help="the variant to run (default: the first)")
    meaning = "runs of each commit, and up to four times as many while in doubt (default: the experiment's, at least 3)"
    bisect.add_argument("--repeats", metavar="N", type=int, help=meaning)
    _add_threshold(bisect)
    _add_experiment_arguments(bisect)


def _add_plan(commands: "argparse._SubParsersAction") -> None:
    plan = commands.add_parser("plan", help="estimate what an experiment needs on N GPUs", allow_abbrev=False)
    plan.add_argument("--gpus", metavar="N", type=int, required=True, help="one for each rank")
    plan.add_argument("--variant", metavar="A", help="the variant to plan (default: the first)")
    plan.add_argument("--gpus-per-node", metavar="N", type=int, default=8, help="default: %(default)s")
    plan.add_argument("--gpu-memory", metavar="GIB", type=float, default=79.2, help="default: an H100's %(default)s")
    plan.add_argument("--host-memory", metavar="GIB", type=float, default=1024, help="of a node (default: %(default)s)")
    plan.add_argument("--json", action="store_true", help="print JSON")
    _add_config_arguments(plan, "full")


def _add_describe(commands: "argparse._SubParsersAction") -> None:
    describe = commands.add_parser("describe", help="measure a log's shape, and fit a workload", allow_abbrev=False)
    meaning = "a log of interactions or of clicks: a file, a folder or a glob"
    describe.add_argument("path", metavar="PATH", type=Path, help=meaning)
    describe.add_argument("more", metavar="MORE", nargs="*", default=[], type=Path, help="further parts of that log")
    describe.add_argument("--json", action="store_true", help="print JSON")
    meaning = "write a synthetic data config with this shape and none of the data"
    describe.add_argument("--write-config", metavar="FILE", type=Path, help=meaning)
    describe.add_argument("--scale", metavar="N", type=float, help="give that config N times the samples and ids")
    describe.add_argument("--kind", choices=("interactions", "clicks"), help="default: what the file looks like")
    describe.add_argument("--format", metavar="F", help="the layout, such as csv or jsonl. Default: by the content")
    describe.add_argument("--label", metavar="A,B", help="the label column, or several")

    group = describe.add_argument_group("columns of interactions, by name or by position from 1")
    for role in ("user", "item", "time", "action"):
        group.add_argument(f"--{role}", metavar="COLUMN", help=f"the {role} column")
    group.add_argument("--no-time", dest="time", action="store_const", const=False, help="keep the file's order")
    group.add_argument("--time-format", metavar="F", help="s, ms, us, ns, or a pattern such as %%d/%%m/%%Y")
    group.add_argument("--threshold", metavar="X", type=float, help="a label at or above this is positive")
    group.add_argument("--positive", metavar="A,B", help="the label column holds actions, and each of these is a task")
    for owner in ("user", "event"):
        group.add_argument(f"--{owner}-features", metavar="A,B", help=f"categorical columns about each {owner}")

    group = describe.add_argument_group("columns of clicks, by name")
    for role in ("dense", "categorical"):
        group.add_argument(f"--{role}", metavar="A,B", help=f"the {role} columns")
    group.add_argument("--bags", metavar="A,B", help="the columns with a list of ids in each cell")
    group.add_argument("--bag-separator", metavar="TEXT", help="what joins those ids. Default: by the content")
    group.add_argument("--id-weights", metavar="BAG=A", help="the column of a bag's weights; commas join several")
    group.add_argument("--weight", metavar="COLUMN", help="the samples' weights")
    group.add_argument("--keys", metavar="A,B", help="columns that identify a sample, and are not features")
    group.add_argument("--ignore", metavar="A,B", help="columns to leave out")
    group.add_argument("--verbatim", action="store_const", const=True, help="keep NA and 7.0 as ids of their own")


def main() -> int:
    command = sys.argv[1] if sys.argv[1:] else ""
    _Output("stderr")
    going_on = "the pipe that stdout goes to is closed. The work goes on without its output."
    stdout = _Output("stdout", going_on if command in _LONG_COMMANDS else None)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot show is no reason to fail.
    hide_in_stream(sys.stderr)  # Libraries' errors quote URIs. Results are made of what is already clean.
    sys.path.append(str(Path.cwd()))  # So that a `class_path` can name a module in the working directory.
    try:
        status = _run(command)
        sys.stdout.flush()
    except (UsageError, OSError) as error:
        if not (refusal := error if isinstance(error, UsageError) else as_disk_full(error, "a file")):
            raise
        say(refusal)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    # A launcher would take another rank's status for a failure, and kill the first.
    is_first_rank = os.environ.get("RANK", os.environ.get("LOCAL_RANK", "0")) == "0"
    return status or (128 + signal.SIGPIPE if stdout.is_unread and is_first_rank else 0)


def _run(command: str) -> int:
    if command in _LIGHTNING_COMMANDS:
        hide_in_stream(sys.stdout)  # The user's own code prints there.
        turn_telemetry_off()
        return import_module("recbench.cli.lightning").main()
    args = build_parser().parse_args()
    use_mlflow_defaults()
    # Collecting among the objects of MLflow's import would take half of a `compare`. No training is in here.
    gc.set_threshold(500_000)
    atexit.register(gc.freeze)
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so that all is cleaned up.
    return import_module(f"recbench.cli.{args.command}").main(args)


class _Output:
    """Drops what is written to a standard stream once its reader has left, as after `| head`, so no work is lost."""

    def __init__(self, name: str, notice: str | None = None) -> None:
        self.is_unread, self._notice = False, notice
        self._descriptor = 1 if name == "stdout" else 2
        if getattr(sys, name) is None:  # As after `2>&-`. The next file to be opened would get the messages.
            self._discard()
            setattr(sys, name, os.fdopen(self._descriptor, "w", errors="backslashreplace", closefd=False))
        stream = getattr(sys, name)
        stream.write, stream.flush = partial(self._try, stream.write), partial(self._try, stream.flush)

    def _try(self, method: Callable[..., Any], *text: str) -> Any:
        try:
            return method(*text)
        except BrokenPipeError:
            self._discard()
            self.is_unread = True
            if self._notice:
                say(self._notice)
            return method(*text)

    def _discard(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), self._descriptor)
        os.set_inheritable(self._descriptor, True)

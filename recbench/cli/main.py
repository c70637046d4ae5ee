"""The `recbench` command."""

import argparse
import io
import signal
import sys
from importlib import import_module
from pathlib import Path

from recbench.errors import UsageError

_DEFAULT_PORT = 5000
_LIGHTNING_COMMANDS = {
    "fit": "train one config, with Lightning's own command line",
    "validate": "evaluate a checkpoint on the validation data",
    "test": "evaluate a checkpoint on the test data",
}


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="recbench",
        description="Measure the training performance of recommendation models.",
        allow_abbrev=False,
    )
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")

    run = commands.add_parser("run", help="run an experiment's variants and compare them", allow_abbrev=False)
    run.add_argument("experiment", metavar="NAME|FILE", help="a name from `recbench list`, or an experiment file")
    run.add_argument("--variant", metavar="A,B", action="append", help="run only these variants")
    run.add_argument("--repeats", metavar="N", type=int, help="runs of each variant (default: the experiment's)")
    run.add_argument("--size", choices=["small", "full"], help="default: full with a GPU, small without")
    run.add_argument("--data", metavar="PATH", help="the data file; short for --set data.path=PATH")
    run.add_argument(
        "--set",
        metavar="KEY=VALUE",
        action="append",
        default=[],
        help="override a config key in every variant",
    )
    run.set_defaults(port=_DEFAULT_PORT)

    commands.add_parser("list", help="list the experiments")
    ui = commands.add_parser("ui", help="start the MLflow UI on this machine", allow_abbrev=False)
    ui.add_argument("--port", type=int, default=_DEFAULT_PORT, help="default: %(default)s")
    for name, summary in _LIGHTNING_COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # A name that the locale cannot show is no reason to fail.
    sys.path.append(str(Path.cwd()))  # So that a `class_path` can name a module in the working directory.
    try:
        if sys.argv[1:2] and sys.argv[1] in _LIGHTNING_COMMANDS:
            return import_module("recbench.cli.lightning").main()
        args = build_parser().parse_args()
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # Unwinds, so that all is cleaned up.
        return import_module(f"recbench.cli.{args.command}").main(args)
    except UsageError as error:
        print(f"recbench: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT

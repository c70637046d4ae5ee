"""`recbench runs`."""

import json
import math
from argparse import Namespace
from typing import Any

import pandas as pd

from recbench import columns
from recbench.analysis.frames import load_runs
from recbench.cli.terminal import log, print_table

_FIGURES = ("step_ms.mean", "samples_per_s")
_SHORT_ID, _SHORT_COMMIT = 8, 10


def main(args: Namespace) -> int:
    frame = load_runs(args.experiment)
    runs = [{key: value for key, value in run.items() if pd.notna(value)} for run in frame.to_dict("records")]
    if args.json:
        print(json.dumps([{key: _for_json(value) for key, value in run.items()} for run in runs], indent=2))
    elif runs:
        headers = ["Run", "Experiment", "Name", "Status", "Started", "Commit", *map(columns.heading, _FIGURES)]
        print_table(None, headers, map(_cells, runs), numeric=range(len(headers) - len(_FIGURES), len(headers)))
    else:
        log.print("There are no runs.")
    return 0


def _cells(run: dict[str, Any]) -> list[str]:
    started = f"{run['start_time'].to_pydatetime().astimezone():%Y-%m-%d %H:%M}"
    status = run["status"] + (f", diverged at step {run['diverged_at_step']:,}" if "diverged_at_step" in run else "")
    facts = [run["run_id"][:_SHORT_ID], run["experiment"], run["name"], status, started]
    figures = [columns.formatted(name, run[name]) if name in run else "-" for name in _FIGURES]
    return [*facts, run.get("commit", "-")[:_SHORT_COMMIT], *figures]


def _for_json(value: Any) -> Any:
    if isinstance(value, pd.Timestamp):
        return value.isoformat()
    return None if isinstance(value, float) and math.isinf(value) else value

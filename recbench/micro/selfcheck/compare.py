"""Times `recbench compare` on long runs, from the command's start to its end. The runs' rows are random."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd

from recbench.records import EVENT_COLUMNS, MEASURED_COLUMNS
from recbench.tracking.runs import STEPS_ARTIFACT
from recbench.tracking.store import MlflowStore

_EXPERIMENT = "long"


def fill(store: MlflowStore, folder: Path, runs: int, variants: int, steps: int) -> None:
    """With every column that a run on a GPU has, and a stall in one step of a thousand."""
    rng, experiment = np.random.default_rng(0), store.experiment_id(_EXPERIMENT)
    for number in range(runs):
        rows = pd.DataFrame({column: rng.normal(1, 0.01, steps) for column in (*MEASURED_COLUMNS, "data_ms", "loss")})
        rows[[*EVENT_COLUMNS, "compile_ms"]] = 0.0
        rows["step_ms"] = rows["gpu_ms"] = rng.lognormal(3, 0.1, steps) + 200 * (rng.random(steps) < 0.001)
        rows = rows.assign(rank=0, step=rows.index, warmup=rows.index < 5, samples=8192.0, flops=1e12)
        rows.to_parquet(folder / STEPS_ARTIFACT)
        run_id = store.client.create_run(experiment, run_name=f"variant-{number % variants}").info.run_id
        store.client.log_artifact(run_id, str(folder / STEPS_ARTIFACT))
        store.client.set_terminated(run_id)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, default in {"runs": 20, "variants": 4, "steps": 100_000, "rounds": 5}.items():
        parser.add_argument(f"--{name}", type=int, default=default, help="default: %(default)s")
    args = parser.parse_args()
    if min(args.runs, args.variants, args.steps, args.rounds) < 1:
        parser.error("Every count must be at least 1.")
    with tempfile.TemporaryDirectory() as folder:
        uri, report = f"sqlite:///{folder}/mlflow.db", Path(folder, "report.html")
        fill(MlflowStore(uri), Path(folder), args.runs, args.variants, args.steps)
        seconds: dict[str, list[float]] = {"--json": [], f"--html={report}": []}
        for output in list(seconds) * args.rounds:
            started, command = time.perf_counter(), [sys.executable, "-m", "recbench", "compare", _EXPERIMENT, output]
            subprocess.run(command, env=os.environ | {"MLFLOW_TRACKING_URI": uri}, capture_output=True, check=True)
            seconds[output].append(time.perf_counter() - started)
        for output, times in seconds.items():
            print(f"{output[:6]}  {median(times):6.2f} s ({min(times):.2f} to {max(times):.2f})")
        print(f"report  {report.stat().st_size / 1e6:6.2f} MB")


if __name__ == "__main__":
    main()

"""Times `compare`, `run` and `history` in stores of 200 and 2,000 runs.

It makes one real study of `smoke`, and fills each store with copies of it: all their params, tags, metrics and files,
under the commits of a new git repository. The stores take turns, so that a busy machine slows both alike.
"""

import argparse
import os
import resource
import shutil
import socket
import sqlite3
import subprocess
import sys
import tempfile
import time
import uuid
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from pathlib import Path
from statistics import median

import numpy as np
import psutil

STUDY = ("run", "smoke", "--variant=dlrm", "--repeats=2")
COMMANDS = {
    "compare smoke": ("compare", "smoke"),
    "compare NAME~1 NAME": ("compare", "smoke/dlrm~1", "smoke/dlrm"),
    "compare NAME@REV NAME": ("compare", "smoke/dlrm@HEAD~50", "smoke/dlrm"),
    "history": ("history", "smoke/dlrm"),
    "history of the tail": ("history", "smoke/dlrm", "--metric=step_ms.p99"),
    "run": STUDY,
}
DAY_MS = 86_400_000


def recbench(folder: Path, uri: str, *arguments: str) -> tuple[float, float, str]:
    """The wall and CPU seconds, and what it printed."""
    command, variables = [sys.executable, "-m", "recbench", *arguments], os.environ | {"MLFLOW_TRACKING_URI": uri}
    started, used = time.perf_counter(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return time.perf_counter() - started, sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - used, done.stdout


def make_commits(folder: Path, count: int) -> list[str]:
    subprocess.run(["git", "init", "--quiet", "--initial-branch=main", folder], check=True)
    commit = "commit refs/heads/main\ncommitter A <a@example.org> {0} +0000\ndata <<END\nChange {0}\nEND\n"
    stream = "".join(map(commit.format, range(count)))
    subprocess.run(["git", "-C", folder, "fast-import", "--quiet"], input=stream, text=True, check=True)
    return subprocess.check_output(["git", "-C", folder, "rev-list", "--reverse", "main"], text=True).split()


def fill(database: Path, runs: int, repository: Path) -> None:
    """In SQL, as MLflow would take many minutes. The step time has 2% noise, and rises by 5% halfway."""
    rng = np.random.default_rng(0)
    with closing(sqlite3.connect(database)) as store, store:
        store.row_factory = sqlite3.Row
        originals = [row["run_uuid"] for row in store.execute("SELECT run_uuid FROM runs")]
        tables = ("runs", "params", "tags", "latest_metrics", "metrics")
        rows = {table: list(map(dict, store.execute(f"SELECT * FROM {table}"))) for table in tables}
        commits = make_commits(repository, runs // len(originals) - 1)
        for at, commit in enumerate(commits):
            ids, days = {original: uuid.uuid4().hex for original in originals}, len(commits) - at
            tags = {"recbench.invocation": uuid.uuid4().hex}
            factor = rng.lognormal(0, 0.02) * (1.05 if at >= len(commits) // 2 else 1)
            for table in tables:
                copies = [row | {"run_uuid": ids[row["run_uuid"]]} for row in rows[table]]
                for row in copies:
                    if table == "runs":  # The copies share the original's files.
                        row |= {key: row[key] - days * DAY_MS for key in ("start_time", "end_time")}
                    elif table == "tags":
                        row["value"] = tags.get(row["key"], row["value"])
                    elif row["key"] in ("step_ms.mean", "step_ms.p99"):
                        row["value"] *= factor
                if table == "tags":
                    of_git = {"git.commit": commit, "git.dirty": "False"}.items()
                    copies += [
                        {"key": key, "value": value, "run_uuid": run} for run in ids.values() for key, value in of_git
                    ]
                names = ", ".join(copies[0]), ", ".join(f":{name}" for name in copies[0])
                store.executemany("INSERT INTO {} ({}) VALUES ({})".format(table, *names), copies)
        counts = ", ".join(f"{len(rows[table]) // len(originals):,} {table}" for table in tables[1:])
    print(f"{runs:,} runs, of {counts} each: {database.stat().st_size / 2**20:,.0f} MiB", flush=True)


@contextmanager
def serving(uri: str) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", f"--backend-store-uri={uri}", f"--port={port}", "--workers=1"]
    light = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    server = psutil.Popen(
        [*command, "--no-serve-artifacts"], env=light, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        while server.poll() is None:
            with suppress(OSError), socket.create_connection(("127.0.0.1", port)):
                break
            time.sleep(0.5)
        yield f"http://127.0.0.1:{port}"
    finally:
        for process in [*server.children(recursive=True), server]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, nargs=2, default=[200, 2000])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--server", action="store_true", help="go through an MLflow server, whose CPU is not counted")
    args = parser.parse_args()
    os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as servers:
        (first := Path(scratch, "first")).mkdir()
        recbench(first, f"sqlite:///{first}/mlruns/mlflow.db", *STUDY)
        stores = {}
        for runs in args.runs:
            folder = Path(shutil.copytree(first, Path(scratch, str(runs))))
            recbench(folder, uri := f"sqlite:///{folder}/mlruns/mlflow.db", "runs")  # Points it to its own files.
            fill(folder / "mlruns/mlflow.db", runs, folder)
            stores[runs] = folder, servers.enter_context(serving(uri)) if args.server else uri

        small, large = args.runs
        print(f"Medians of {args.repeats}, in seconds, imports included:")
        print(f"{'':24}{f'wall, {small}':>12}{large:>8}{'ratio':>8}{f'CPU, {small}':>12}{large:>8}{'ratio':>8}")
        for label, arguments in COMMANDS.items():
            timings = defaultdict(list)
            for repeat in range(args.repeats):
                for runs in args.runs[:: -1 if repeat % 2 else 1]:
                    *seconds, printed = recbench(*stores[runs], *arguments)
                    timings[runs].append(seconds)
                    if arguments[0] == "history" and "1 change." not in printed:
                        sys.exit(f"The history is not the one that was planted:\n{printed}")
            pairs = ([median(each[clock] for each in timings[runs]) for runs in args.runs] for clock in (0, 1))
            print(f"{label:24}" + "".join(f"{a:12.2f}{b:8.2f}{b / a:8.2f}" for a, b in pairs), flush=True)


if __name__ == "__main__":
    main()

"""Runs with made-up rows, in a real store, and the commands called in this process."""

import json
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from mlflow.entities import Metric, Param

from recbench.cli import compare, explain
from recbench.cli.main import build_parser
from recbench.tracking.location import tracking_uri
from recbench.tracking.store import MlflowStore

HOSTILE = "=1+1 <img src=x onerror=alert(1)> a|b `c` *d* [e](f) $g$ @h '\" or 1=1 % \x1b[2J\n</td>"


def rows(ms=10.0, steps=100, seed=0, rank=0, **columns):
    """Five steps of warm-up, then `steps`. A run's mean varies by 0.5%."""
    rng, step = np.random.default_rng(seed), np.arange(steps + 5)
    times = ms * rng.lognormal(0, 0.005) * rng.lognormal(0, 0.01, len(step)) * np.where(step < 5, 30, 1)
    return pd.DataFrame({"rank": rank, "step": step, "warmup": step < 5, "step_ms": times} | columns)


class Shelf:
    def __init__(self, experiment="study"):
        self.store, self.experiment, self.count = MlflowStore(tracking_uri()), experiment, 0

    def add(self, name, frame=None, status="FINISHED", tags=None, params=None, metrics=None, files=None):
        client, self.count = self.store.client, self.count + 1
        experiment = self.store.experiment_id(self.experiment)
        run_id = client.create_run(experiment, 1_700_000_000_000 + self.count, tags, name).info.run_id
        logged = [Metric(key, value, 0, 0) for key, value in (metrics or {}).items()]
        client.log_batch(run_id, logged, [Param(*each) for each in (params or {}).items()])
        with tempfile.TemporaryDirectory() as folder:
            if frame is not None:
                frame.to_parquet(Path(folder, "steps.parquet"))
            for file, content in (files or {}).items():
                Path(folder, file).parent.mkdir(exist_ok=True)
                Path(folder, file).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
            client.log_artifacts(run_id, folder)
        if status != "RUNNING":
            client.set_terminated(run_id, status)
        return run_id

    def study(self, variants, repeats=3, invocation="first", **settings):
        """As `recbench run` would leave it. `variants` has a function from a seed to rows, and settings, by name."""
        for repeat in range(repeats):
            for position, (name, (make, own)) in reversed(list(enumerate(variants.items()))):
                tags = {"invocation": invocation, "repeat": str(repeat), "position": str(position)}
                tags = {f"recbench.{key}": value for key, value in tags.items()} | own.get("tags", {})
                self.add(name, make(self.count), **settings | own | {"tags": tags})


def taking(ms, columns=None, **settings):
    return lambda seed: rows(ms, seed=seed, **columns or {}), settings


def call(capsys, *arguments, status=0):
    args = build_parser().parse_args(list(map(str, arguments)))
    assert {"compare": compare, "explain": explain}[args.command].main(args) == status
    return capsys.readouterr()


def as_json(capsys, *arguments, status=0):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(call(capsys, *arguments, "--json", status=status).out, parse_constant=refuse)


def git(*arguments, given=None):
    return subprocess.run(["git", *arguments], input=given, text=True, capture_output=True, check=True).stdout.strip()


def commits(count, branch="main", parents=()):
    """Adds them to a branch of the working directory's repository, which it makes. The first has the `parents`."""
    git("init", "--quiet", "--initial-branch=main")
    links = "".join(f"{'merge' if at else 'from'} {parent}\n" for at, parent in enumerate(parents))
    one = "commit refs/heads/{0}\ncommitter A <a@example.org> 0 +0000\ndata <<END\nChange {1} of {0}\nEND\n{2}"
    git("fast-import", "--quiet", given="".join(one.format(branch, at, "" if at else links) for at in range(count)))
    return git("rev-list", "--first-parent", f"-{count}", branch).split()[::-1]


def at(commit, dirty=False, **tags):
    """A run's tags. `__` in a keyword stands for a dot."""
    return {"git.commit": commit, "git.dirty": str(dirty)} | {key.replace("__", "."): tags[key] for key in tags}

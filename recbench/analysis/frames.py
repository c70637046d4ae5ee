"""Stored runs and their steps as pandas DataFrames, for notebooks and `recbench runs`."""

import warnings

import pandas as pd

from recbench.analysis.commits import commit_of
from recbench.analysis.selection import select
from recbench.analysis.setups import known_divergence
from recbench.columns import is_quality
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.runs import Run

_FACTS = ("run_id", "experiment", "name", "status", "start_time", "commit", "diverged_at_step")


def load_runs(selection: str | None = None) -> pd.DataFrame:
    """A row for each run, oldest first: what it is, its summaries such as `step_ms.mean`, and its `params.*`.

    Args:
        selection: An experiment, or runs as `recbench compare` takes them. Leave it out for all of the store's.
    """
    runs = _selected(selection)
    facts = pd.DataFrame(map(_facts, runs), columns=list(_FACTS))
    facts["start_time"] = pd.to_datetime(facts["start_time"], unit="s", utc=True).dt.round("ms")
    facts["diverged_at_step"] = facts["diverged_at_step"].astype("Int64")
    metrics = pd.DataFrame(list(map(_metrics, runs))).sort_index(axis=1)
    params = pd.DataFrame([run.params for run in runs]).sort_index(axis=1).add_prefix("params.")
    # Of a series, MLflow gives only the last point. A user's own metric may be named as a fact is.
    metrics = metrics[[name for name in metrics if not name.startswith("step/")]]
    return pd.concat([facts, metrics.rename(columns={name: f"metrics.{name}" for name in _FACTS}), params], axis=1)


def load_steps(selection: str) -> pd.DataFrame:
    """Those runs' step records, one for each rank and step, with their `run_id`. Warm-up and traced ones are there."""
    frames = []
    for run in _selected(selection):
        if run.stored_rows is None:
            warnings.warn(f"{run} is left out: it {run.rows_problem}.", stacklevel=2)
        else:
            frames.append(run.stored_rows.assign(run_id=run.id))
    steps = pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["run_id"])
    return steps[["run_id", *steps.columns.drop("run_id")]]


def _selected(selection: str | None) -> list[Run]:
    catalog = Catalog(tracking_uri())
    if selection is not None and selection not in catalog.experiments:
        return select(catalog, selection).runs
    experiments = catalog.experiments if selection is None else [selection]
    return sorted((run for name in experiments for run in catalog.runs(name)), key=lambda run: run.start_time)


def _facts(run: Run) -> tuple[object, ...]:
    return run.id, run.experiment, run.name, run.status, run.start_time, commit_of(run), known_divergence(run)


def _metrics(run: Run) -> dict[str, float]:
    if known_divergence(run) is None:
        return run.metrics
    return {name: value for name, value in run.metrics.items() if not is_quality(name)}

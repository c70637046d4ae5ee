"""Spools made without training, and what a store must then hold."""

import time

import pandas as pd
from helpers import stored_runs

from recbench.records import RunRecord
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool, StepWriter
from recbench.tracking.store import MlflowStore


def row(step, rank=0, **values):
    return {"rank": rank, "step": step, "warmup": step < 1, "end_time": 1000.0 + step, **values}


def write_rows(path, steps, rank=0):
    writer = StepWriter(path)
    for step in steps:
        writer.write(row(step, rank, step_ms=1 + step))
    writer.close()


def dead_spool(experiment="study", name="run", steps=0, uri=None, **fields):
    spool = Spool.new(uri := uri or tracking_uri())
    with spool.create():
        spool.address_to(uri)
        spool.write_record(RunRecord(experiment, name, time.time(), **fields))
        if steps:
            write_rows(spool.steps_file(0), range(steps))
    return spool


def check_whole(run, status, steps, ranks=1):
    """No step is lost or doubled, in the rows or in the series."""
    client, run_id = MlflowStore(tracking_uri()).client, run.info.run_id
    rows = pd.read_parquet(client.download_artifacts(run_id, "steps.parquet", "."))
    assert run.info.status == status
    assert rows[["step", "rank"]].to_numpy().tolist() == [
        [step, rank] for step in range(steps) for rank in range(ranks)
    ]
    history = sorted((point.step, point.value) for point in client.get_metric_history(run_id, "step/step_ms"))
    assert history == list(rows.groupby("step").step_ms.max().items())
    means = [point for point in client.get_metric_history(run_id, "step_ms.mean") if point.step == steps - 1]
    assert len({point.value for point in means}) == (~rows.warmup & ~rows.traced).any()  # Earlier ones are so far.


def only_run(experiment):
    (run,) = stored_runs(experiment)
    return run

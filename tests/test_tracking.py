import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from helpers import artifact, child_environment, stored_rows, stored_runs
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spools import dead_spool, row

from recbench.credentials import without_credentials
from recbench.errors import UsageError
from recbench.runner.forkserver_client import PythonEnv
from recbench.tracking.location import tracking_uri, use_mlflow_defaults
from recbench.tracking.mlflow_run import RunWriter
from recbench.tracking.spool import StepReader, StepWriter
from recbench.tracking.store import MlflowStore
from recbench.tracking.summary import across_ranks, series_points, summarize, to_frame, window_start


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=30)
@given(st.lists(st.dictionaries(st.sampled_from("abc"), st.floats(allow_nan=False)), max_size=6), st.data())
def test_a_step_file_can_be_read_while_it_is_half_written(rows, data):
    path = Path("steps")
    path.unlink(missing_ok=True)
    writer = StepWriter(path)
    for each in rows:
        writer.write(each)
    whole, reader = path.read_bytes(), StepReader(path)
    writer.close()
    path.write_bytes(whole[: data.draw(st.integers(0, len(whole)))])
    early = reader.read_new()
    path.write_bytes(whole)
    assert early + reader.read_new() == rows


def test_ranks_combine_as_worst_time_and_summed_work():
    rows = [
        row(0, 0, step_ms=900, rss_gib=9, samples=10, flops=1, loss=1, compiles=5),
        row(0, 1, step_ms=900, rss_gib=9, samples=10, flops=1, loss=math.nan, compiles=5),
        row(1, 0, step_ms=100, rss_gib=2, samples=10, flops=1e13, loss=1, compiles=1),
        row(1, 1, step_ms=200, rss_gib=1, samples=30, flops=3e13, loss=2, compiles=1),
        row(2, 0, step_ms=1),
    ]
    steps = across_ranks(to_frame(rows))
    assert steps.index.tolist() == [0, 1]
    assert steps.loc[1, ["step_ms", "rss_gib", "samples", "loss", "compiles"]].tolist() == [
        200,
        2,
        40,
        1.5,
        1,
    ]
    assert math.isnan(steps.loss[0])
    summary = summarize(steps, ranks=2, peak_tflops=400)
    assert [summary[key] for key in ("step_ms.max", "samples_per_s", "tflops", "mfu")] == [
        200,
        200,
        100,
        0.25,
    ]
    assert "mfu" not in summarize(steps, ranks=2, peak_tflops=None)


def test_the_steps_tail_is_logged_so_that_a_history_of_it_reads_no_steps():
    rows = [row(step, 0, step_ms=step, cpu_ms=step) for step in range(102)]
    summary = summarize(across_ranks(to_frame(rows)), ranks=1, peak_tflops=None)
    assert {name: value for name, value in summary.items() if name.endswith(".p99")} == {"step_ms.p99": 100}


def test_long_series_are_thinned_but_keep_their_spikes():
    rows = [row(step, step_ms=99 if step == 77_777 else 1) for step in range(100_000)]
    points = {step: value for _, value, _, step in series_points(across_ranks(to_frame(rows)))}
    assert set(range(2000)) <= set(points)
    assert len(points) < 3500
    assert points[77_777] == 99
    assert (np.diff(window_start(np.arange(100_000))) >= 0).all()


def test_pushing_in_parts_and_retrying_logs_each_point_once():
    spool, store = dead_spool(params={"a key?": "x" * 7000}), MlflowStore(tracking_uri())
    writer, upload = StepWriter(spool.steps_file(0)), RunWriter(store, spool)
    upload.push()
    for step in range(2030):
        writer.write(row(step, step_ms=step))
        if step in (9, 2003):
            spool.add_metrics({"val/auc": step}, step)
            upload.push()
            series = dict.fromkeys(["step/step_ms", "step/timed/step_ms"], min(step, 1999))
            so_far = {"step_ms.mean": (1 + step) / 2, "val/auc": step}
            assert stored_runs("study")[0].data.metrics == series | so_far
    writer.close()
    spool.end("FINISHED")
    RunWriter(store, spool).finish()

    (run,) = stored_runs("study")
    history = store.client.get_metric_history(run.info.run_id, "step/step_ms")
    assert sorted(point.step for point in history) == [*range(2000), 2007, 2015, 2023, 2029]
    assert len(store.client.get_metric_history(run.info.run_id, "val/auc")) == 2
    assert min(point.step for point in store.client.get_metric_history(run.info.run_id, "step/timed/step_ms")) == 1
    assert run.data.metrics["step_ms.mean"] == 1015
    assert len(stored_rows(run)) == 2030
    assert pq.read_schema(artifact(run, "steps.parquet")).metadata == {b"recbench.format_version": b"1"}
    assert list(run.data.params) == ["a key_"]


def test_an_experiment_deleted_in_the_ui_can_be_run_again():
    store = MlflowStore(tracking_uri())
    old = store.experiment_id("study")
    store.client.delete_experiment(old)
    assert store.experiment_id("study") == store.experiment_id("study") != old
    assert store.client.get_experiment(old).lifecycle_stage == "deleted"


def test_a_broken_store_is_named():
    Path("junk.db").write_text("not a database" * 100)
    with pytest.raises(UsageError, match=r"junk\.db.*MLFLOW_TRACKING_URI"):
        MlflowStore("sqlite:///junk.db")
    assert without_credentials("https://me:p@ss@host/path") == "https://host/path"
    assert without_credentials("sqlite:////a@b/c.db") == "sqlite:////a@b/c.db"


def test_importing_recbench_and_opening_a_store_change_none_of_mlflows_settings(empty_store):
    script = """if True:
        import os, sys
        before = dict(os.environ), sys.stderr.write
        import recbench.supervisor.session
        from recbench.tracking.catalog import Catalog
        from recbench.tracking.location import tracking_uri
        Catalog(tracking_uri())
        assert (dict(os.environ), sys.stderr.write) == before
    """
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)


def test_our_own_processes_have_defaults_which_reach_none_of_the_users_code(monkeypatch):
    monkeypatch.setattr("recbench.tracking.location._defaulted", set())
    monkeypatch.delenv("MLFLOW_DISABLE_TELEMETRY")
    monkeypatch.delenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", raising=False)
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_TIMEOUT", "500")
    use_mlflow_defaults()
    assert os.environ["MLFLOW_DISABLE_TELEMETRY"] == "true"
    assert os.environ["MLFLOW_HTTP_REQUEST_MAX_RETRIES"] == "3"
    assert "MLFLOW_HTTP_REQUEST_MAX_RETRIES" not in PythonEnv().variables()
    assert os.environ["MLFLOW_HTTP_REQUEST_TIMEOUT"] == PythonEnv().variables()["MLFLOW_HTTP_REQUEST_TIMEOUT"] == "500"

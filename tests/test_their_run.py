"""The rows go to the user's own MLflow run or experiment, and come back as DataFrames."""

import json
import os
from importlib import import_module

import mlflow
import pytest
import torch
from helpers import QUIET, make_trainer, recbench, stored_rows, stored_runs
from hypothesis import given
from hypothesis import strategies as st
from mlflow.utils.validation import _validate_metric_name
from test_callback import Plain, batches

from recbench import PerfCallback, Recorder, load_runs, load_steps
from recbench.errors import UsageError
from recbench.tracking.location import tracking_uri
from recbench.tracking.mlflow_run import _Keys
from recbench.tracking.store import MlflowStore


def plain_loop(*names, steps=8, **settings):
    with Recorder(*names, **settings) as recorder:
        for step in range(steps):
            recorder.step(samples=3, loss=step)


def lightning(*names):
    make_trainer(callbacks=[PerfCallback(*names)]).fit(Plain(), batches())


either_recorder = pytest.mark.parametrize("train", [plain_loop, lightning])


@pytest.fixture
def their_store(tmp_path):
    """Only MLflow's own setting names it."""
    store = MlflowStore(f"sqlite:///{tmp_path}/theirs/runs.db")
    mlflow.set_tracking_uri(store.uri)
    del os.environ["MLFLOW_TRACKING_URI"]
    yield store
    mlflow.set_tracking_uri(None)


@either_recorder
def test_an_active_run_takes_the_rows_and_stays_theirs_to_end(train, their_store, tmp_path):
    experiment = their_store.experiment_id("theirs")
    with mlflow.start_run(experiment_id=experiment, run_name="their name"):
        mlflow.log_param("width", 7)
        train("mine", "my name")
        assert mlflow.get_run(mlflow.active_run().info.run_id).info.status == "RUNNING"
    (run,) = their_store.client.search_runs([each.experiment_id for each in their_store.client.search_experiments()])
    assert (run.info.run_name, run.info.status, run.data.params["width"]) == ("their name", "FINISHED", "7")
    assert (len(stored_rows(run)), run.data.metrics["samples.mean"]) == (8, 3)
    assert not (tmp_path / "mlruns").exists()


@either_recorder
def test_the_run_in_the_variable_takes_the_rows_and_is_ended(train):
    store = MlflowStore(tracking_uri())
    os.environ["MLFLOW_RUN_ID"] = store.client.create_run(store.experiment_id("theirs")).info.run_id
    train("mine")
    (run,) = stored_runs("theirs")
    assert (run.info.status, len(stored_rows(run)), stored_runs("mine")) == ("FINISHED", 8, [])


def test_a_second_recording_numbers_its_steps_and_metrics_on(their_store):
    with mlflow.start_run(experiment_id=their_store.experiment_id("theirs")) as run:
        for _ in range(2):
            with Recorder() as recorder:
                recorder.step()
                recorder.log_metrics({"val/auc": 0.5})
    for name in ("step/step_ms", "val/auc"):
        assert sorted(point.step for point in their_store.client.get_metric_history(run.info.run_id, name)) == [0, 1]


def test_rows_for_a_run_that_does_not_exist_are_kept_until_they_are_redirected(capfd):
    os.environ["MLFLOW_RUN_ID"] = "0" * 32
    plain_loop("mine")
    assert "recbench sync --redirect" in capfd.readouterr().err
    recbench("sync", status=1)
    recbench("sync", "--redirect")
    assert len(stored_rows(stored_runs("mine")[0])) == 8


def test_the_experiment_in_the_variable_counts_where_the_code_names_none():
    os.environ["MLFLOW_EXPERIMENT_NAME"] = "theirs"
    lightning()
    plain_loop("mine")
    assert [len(stored_runs(name)) for name in ("theirs", "mine", "recbench")] == [1, 1, 0]


def test_a_prefix_is_put_before_the_name_and_need_not_be_typed():
    plain_loop("mine", "without")
    os.environ["RECBENCH_EXPERIMENT_PREFIX"] = "/Users/ads"
    plain_loop("mine", "with")
    assert [run.info.run_name for run in stored_runs("/Users/ads/mine")] == ["with"]
    assert load_runs("mine")[["experiment", "name"]].to_numpy().tolist() == [["mine", "with"]]


def test_databricks_is_refused_without_a_prefix_before_training():
    os.environ["MLFLOW_TRACKING_URI"] = "databricks"
    with pytest.raises(UsageError, match="RECBENCH_EXPERIMENT_PREFIX"):
        plain_loop("mine")


@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_a_logger_of_either_package_takes_the_rows_and_sigterm_is_no_success(package, tmp_path):
    pl, demos = import_module(package), import_module(f"{package}.demos")

    class Stopped(demos.BoringModel):
        def on_train_batch_end(self, outputs, batch, index):
            if index == 2:
                os.kill(os.getpid(), 15)

    MlflowStore(tracking_uri())
    logger = pl.loggers.MLFlowLogger("theirs", tracking_uri=tracking_uri(), artifact_location=str(tmp_path))
    trainer = pl.Trainer(
        accelerator="cpu", logger=logger, callbacks=[PerfCallback("mine")], enable_checkpointing=False, **QUIET
    )
    with pytest.raises(SystemExit) as leaving:
        trainer.fit(Stopped())
    (run,) = stored_runs("theirs")
    assert (leaving.value.code, len(stored_rows(run)), stored_runs("mine")) == (143, 3, [])


def test_names_that_mlflows_rules_would_merge_are_all_kept():
    with Recorder("mine", params={"a@b": 1, "a_b": 2}) as recorder:
        recorder.log_metrics({"val/HR@10": 0.1, "val/HR_10": 0.9, "val/NDCG@10": 0.5})
        recorder.step()
        recorder.log_metrics({"val/HR@10": torch.tensor(0.25)})
    (run,) = stored_runs("mine")
    validation = {key: value for key, value in run.data.metrics.items() if key.startswith("val")}
    assert validation == {"val/HR_10": 0.9, "val/HR_10_2": 0.25, "val/NDCG_10": 0.5}
    assert run.data.tags["recbench.renamed.val/HR_10_2"] == "val/HR@10"
    assert run.data.params == {"a_b": "2", "a_b_2": "1"}


@given(st.lists(st.sets(st.text("a_@/.2", min_size=1, max_size=4) | st.just("a" * 300) | st.just("a" * 301))))
def test_every_name_keeps_one_valid_key_of_its_own(batches_of_names):
    keys, seen = _Keys(), set()
    for names in batches_of_names:
        keyed = keys.of({name: name for name in names})
        assert set(keyed.values()) == names
        seen |= keyed.items()
    assert len(seen) == len(dict(seen)) == len({name for _, name in seen})
    for key, _ in seen:
        _validate_metric_name(key)


def test_runs_and_steps_come_back_as_frames_and_in_the_terminal():
    plain_loop("mine", "base\x1b[2J", params={"lr": 0.1})
    plain_loop("mine", "short", steps=0)
    plain_loop("other", "later", steps=6)

    runs = load_runs("mine")
    assert list(runs)[:6] == ["run_id", "experiment", "name", "status", "start_time", "commit"]
    assert runs[["name", "status"]].to_numpy().tolist() == [["base\x1b[2J", "FINISHED"], ["short", "FINISHED"]]
    assert (runs["samples.mean"][0], runs["params.lr"][0], runs["step_ms.mean"].isna()[1]) == (3, "0.1", True)
    assert load_runs().experiment.tolist() == ["mine", "mine", "other"]

    steps = load_steps("other/later")
    assert (steps.loss.tolist(), set(steps.run_id)) == (list(range(6)), set(load_runs("other/later").run_id))
    with pytest.warns(UserWarning, match="short .* recorded no step"):
        assert load_steps("mine").groupby("run_id").size().to_dict() == {runs.run_id[0]: 8}
    with pytest.raises(UsageError, match="The nearest are"):
        load_runs("mien")

    listed = json.loads(recbench("runs", "mine", "--json")[0])
    assert [(run["run_id"], run.get("samples.mean")) for run in listed] == list(
        zip(runs.run_id, [3, None], strict=True)
    )
    table = recbench("runs")[0]
    assert all(word in table for word in ("base\\x1b[2J", "later", runs.run_id[1][:8]))

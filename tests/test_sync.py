"""`recbench sync` on what dead processes leave, and the formats that later releases must still open."""

import json
import os
import shutil
import signal
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

import pandas as pd
import psutil
import pyarrow.parquet as pq
import pytest
from helpers import ROOT, artifact, child_environment, stored_rows, stored_runs
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from spools import check_whole, dead_spool, only_run, write_rows

from recbench.cli import sync
from recbench.errors import UsageError
from recbench.runner.config import parse_yaml
from recbench.runner.resume import Origin, ResumeState, StudySettings, sole_runner
from recbench.supervisor.link import invite
from recbench.supervisor.sidecar import Settings, SidecarClient
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.runs import Folder, Run
from recbench.tracking.spool import REMOVED, Spool, StepReader, abandoned_spools
from recbench.tracking.uploader import Uploader, UploaderProcess, upload_timeout

SAMPLES = ROOT / "tests/samples/v1"
pytestmark = pytest.mark.usefixtures("empty_store")


def run_sync(redirect=False):
    return sync.main(Namespace(redirect=redirect))


def left():
    return sorted(spool_root(tracking_uri()).iterdir())


def test_a_dead_run_is_uploaded_once_and_ends_when_it_died(capsys):
    spool = dead_spool(steps=5)
    for path in spool.path.iterdir():
        os.utime(path, (2e9, 2e9))
    shutil.copytree(spool.path, "copy")
    assert run_sync() == 0
    shutil.copytree("copy", spool.path)  # As if sync had been killed just before it removed the spool,
    shutil.copytree("copy", f"{spool.path}0{REMOVED}")  # and while it removed another.
    assert run_sync() == 0
    assert run_sync() == 0
    assert not left()
    check_whole(run := only_run("study"), "KILLED", 5)
    assert run.info.end_time == 2e12
    uploaded = f"Uploaded study/run ({run.info.run_id}): KILLED"
    assert capsys.readouterr().out.splitlines() == [uploaded, uploaded, "There is nothing to upload."]


def test_a_spool_that_is_gone_is_not_said_to_be_kept():
    uploader, gone, damaged = Uploader(tracking_uri()), dead_spool(steps=1), dead_spool(steps=1)
    with gone.claim() as first, damaged.claim() as second:
        uploader.add(gone, first)
        uploader.add(damaged, second)
        shutil.rmtree(gone.path)
        damaged.record_file.unlink()
        assert not uploader.finish()
    assert "1 run(s) are kept in" in uploader.kept()
    assert "1 run(s) are no longer in" in uploader.kept()


def has_started(uploader):
    """It lowers its priority once its imports are done."""
    return uploader.nice() == min(psutil.Process().nice() + 10, 19)


def test_an_uploader_has_started_before_training_goes_on():
    with (spool := dead_spool(steps=2)).create():
        uploader = UploaderProcess(spool, tracking_uri())
        started = has_started(psutil.Process(uploader._process.pid))
    uploader.wait()
    assert started
    check_whole(only_run("study"), "KILLED", 2)


def test_a_sidecar_and_its_uploader_have_started_before_training_goes_on():
    spool, (listener, invitation) = dead_spool(ranks=2), invite("127.0.0.1", 1)
    with listener:
        place = os.getpid(), 0, 0, 2
        client = SidecarClient(
            Settings(str(spool.path), tracking_uri(), *place, invitation, listener.fileno(), False, None)
        )
    sidecar = psutil.Process(client._process.pid)
    uploaders = [each for each in sidecar.children() if "recbench.tracking.uploader" in each.cmdline()]
    started = list(map(has_started, uploaders))
    for process in [*uploaders, sidecar]:
        process.kill()
    client.finish()
    assert started == [True]


def test_a_run_is_alive_for_as_long_as_its_rank_and_no_longer_than_that():
    spool = dead_spool(steps=3)
    script = """if True:
        import os, pathlib, sys
        from recbench.tracking.spool import Spool
        Spool(pathlib.Path(sys.argv[1])).create()
        if not os.fork():
            print(os.getpid(), flush=True)
        sys.stdin.read()
    """
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script, spool.path], env=child_environment(), **pipes) as rank:
        loader_worker = int(rank.stdout.readline())
        rank.send_signal(signal.SIGSTOP)
        before = {path: path.stat().st_mtime_ns for path in spool.path.rglob("*")}
        assert (run_sync(), abandoned_spools(tracking_uri()), stored_runs("study")) == (0, [], [])
        assert before == {path: path.stat().st_mtime_ns for path in spool.path.rglob("*")}
        rank.kill()
        rank.wait()
        os.kill(loader_worker, 0)  # It lives on.
        assert abandoned_spools(tracking_uri()) == [spool]
    with spool.claim():
        assert (run_sync(), stored_runs("study")) == (0, [])


def test_spools_that_cannot_be_read_are_kept_and_do_not_block_the_rest(capsys):
    junk, newer, lost = (dead_spool(name=name, steps=2) for name in ("junk", "newer", "lost"))
    junk.record_file.write_bytes(b"\xff{")
    newer.record_file.write_text(json.dumps({"format_version": 2, "novelty": 1}))
    lost.record_file.unlink()
    dead_spool(name="stillborn").record_file.unlink()
    dead_spool(name="sound", steps=2)
    assert run_sync() == 1
    assert (only_run("study").info.run_name, left()) == ("sound", sorted(each.path for each in (junk, newer, lost)))
    said = capsys.readouterr().err
    assert all(words in said for words in ("run.json is damaged", "newer recbench. Its format is 2", "lost its run"))


@pytest.mark.parametrize(("tail", "damaged"), [(bytes(4096), False), (b"\0\0\0\0half", False), (b"junk" * 9, True)])
def test_the_rows_before_a_bad_end_are_uploaded(tail, damaged):
    spool = dead_spool(steps=4)
    spool.add_metrics({"val/auc": 0.5}, 3)
    for path in (spool.steps_file(0), spool.path / "metrics.jsonl"):
        path.write_bytes(path.read_bytes() + tail)
    assert run_sync() == 0
    check_whole(run := only_run("study"), "KILLED", 4)
    assert run.data.metrics["val/auc"] == 0.5
    assert ("recbench.warning" in run.data.tags) == artifact(run, "rank0.steps").exists() == damaged


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=50)
@given(st.binary(max_size=200))
def test_no_bytes_after_a_row_cost_that_row(tail):
    (path := Path("steps")).unlink(missing_ok=True)
    write_rows(path, range(3))
    path.write_bytes(path.read_bytes() + tail)
    assert [row["step"] for row in StepReader(path).read_new()[:3]] == [0, 1, 2]


def test_rows_that_were_held_or_not_yet_sent_are_found():
    spool = dead_spool(steps=4, ranks=2)
    write_rows(spool.held_steps_file(0), range(3, 6))
    write_rows(spool.steps_file(1), range(2), rank=1)
    with (part := spool.for_rank(1)).create():
        write_rows(part.steps_file(1), range(6), rank=1)
    assert (abandoned_spools(tracking_uri()), run_sync(), left()) == ([spool], 0, [])
    check_whole(only_run("study"), "KILLED", 6, ranks=2)


@pytest.mark.parametrize("other", ["http://me:hunter2@127.0.0.1:1", "sqlite:///mlruns/other.db"])
def test_a_spool_goes_to_another_store_only_when_told_to(other, capsys):
    spool = dead_spool(steps=2, uri=other)
    assert (run_sync(), stored_runs("study")) == (1, [])
    said = capsys.readouterr().err
    assert f"MLFLOW_TRACKING_URI={spool.store()} recbench sync" in said
    assert "hunter2" not in said + (spool.path / "address.json").read_text()
    assert run_sync(redirect=True) == 0
    check_whole(only_run("study"), "KILLED", 2)


@pytest.mark.parametrize("uri", ["databricks", "databricks://profile", "runs", "./runs/", "file:runs", "/my runs"])
def test_a_spool_is_meant_for_the_store_that_it_was_made_for_and_that_it_names(uri):
    spool = dead_spool(uri=uri)
    assert spool.is_meant_for(uri)
    assert spool.is_meant_for(spool.store())
    assert not spool.is_meant_for(f"sqlite:///mlruns/{uri}")


@pytest.mark.parametrize("uri", ["mlruns", "./mlruns", "file:mlruns"])
def test_a_spool_lies_outside_a_store_that_is_a_folder(uri):
    os.environ.update(MLFLOW_TRACKING_URI=uri, MLFLOW_ALLOW_FILE_STORE="true")
    dead_spool(steps=2)
    os.environ["MLFLOW_TRACKING_URI"] = Path("mlruns").absolute().as_uri()
    assert (run_sync(), left()) == (0, [])
    check_whole(run := only_run("study"), "KILLED", 2)
    assert {path.name for path in Path("mlruns").glob("*/")} <= {"0", ".trash", run.info.experiment_id}


def test_a_spool_for_a_folder_can_be_redirected():
    dead_spool(steps=2, uri="file:runs")
    assert (run_sync(), run_sync(redirect=True)) == (1, 0)
    check_whole(only_run("study"), "KILLED", 2)


def test_the_sample_spool_of_format_1_is_uploaded_whole():
    shutil.copytree(SAMPLES / "spool", spool_root(tracking_uri()) / "sample")
    assert (run_sync(), left()) == (0, [])
    check_whole(run := only_run("sample"), "KILLED", 6, ranks=2)
    pd.testing.assert_frame_equal(stored_rows(run), pd.read_parquet(SAMPLES / "steps.parquet"))
    assert (run.info.run_name, run.data.params["data.batch_size"]) == ("dlrm", "8")
    assert run.data.tags["recbench.repeat"] == "0"
    assert "val/auc" in run.data.metrics
    for path in Spool(SAMPLES / "spool").artifacts.iterdir():
        assert artifact(run, path.name).read_bytes() == path.read_bytes()


def test_the_sample_rows_of_format_1_open_and_a_newer_format_is_refused():
    run = Run("id", "sample", "dlrm", Folder(SAMPLES))
    assert (run.ranks, run.timed_steps.index.tolist()) == ([0, 1], [1, 2, 3, 4, 5])
    assert run.steps.samples.tolist() == [16] * 6
    assert run.rows[["step_ms", "cpu_ms", "forward_ms", "rss_gib", "loss"]].gt(0).all(axis=None)
    newer = pq.read_table(SAMPLES / "steps.parquet").replace_schema_metadata({"recbench.format_version": "2"})
    pq.write_table(newer, "steps.parquet")
    assert "needs a newer recbench" in Run("id", "sample", "dlrm", Folder(Path())).rows_problem


def test_a_plan_names_what_differs_and_a_study_has_one_runner():
    configs = {"a": {"data": {"init_args": {"batch_size": 8, "seed": 0}}}, "b": {"data": None}}
    plan = StudySettings.of(["a", "b"], 2, configs)
    StudySettings.of(["b", "a"], 3, dict(reversed(configs.items()))).require_same(plan)
    with pytest.raises(UsageError, match=r"in data\.batch_size\. Give"):
        StudySettings.of(["a", "b"], 2, configs | {"a": {"data": {"batch_size": 9, "seed": 0}}}).require_same(plan)
    with pytest.raises(UsageError, match="other variants: a, b"):
        StudySettings.of(["a"], 2, configs).require_same(plan)
    name = str(os.getpid())
    with sole_runner("study", name), pytest.raises(UsageError, match="still running"), sole_runner("study", name):
        pass


def test_a_study_that_took_an_exponent_for_text_can_be_resumed():
    earlier = StudySettings.of(["a"], 1, {"a": {"lr": "1e-2", "betas": ["9e-1", 0.5]}})
    StudySettings.of(["a"], 1, {"a": parse_yaml("{lr: 1e-2, betas: [9e-1, 0.5]}", "")}).require_same(earlier)


def test_resuming_other_code_is_refused_or_warned_of_only_if_runs_would_be_mixed():
    stopped = ResumeState("id", Origin(0, "abc", "x"), ["a"], 2, finished={(0, "a"): None})
    assert stopped.check_code(Origin(1, "abc", "x"), ["a"], 2) == stopped.check_code(Origin(1, "def"), ["a"], 1) == []
    assert "uncommitted changes" in stopped.check_code(Origin(1, "abc", "y"), ["a"], 2)[0]
    assert "at no known commit" in stopped.check_code(Origin(1), ["a"], 2)[0]
    with pytest.raises(UsageError, match=r"at commit abc, and the rest would be made at commit def"):
        stopped.check_code(Origin(1, "def", "x"), ["a"], 2)


@pytest.mark.parametrize("setting", ["soon", "-1", "nan", "inf"])
def test_a_bad_upload_timeout_is_refused(setting, monkeypatch):
    monkeypatch.setenv("RECBENCH_UPLOAD_TIMEOUT", setting)
    with pytest.raises(UsageError, match="number of seconds"):
        upload_timeout(tracking_uri())

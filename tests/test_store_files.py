"""The MLflow store as files: shared by processes, moved, copied and migrated."""

import json
import shutil
import sqlite3
import subprocess
import sys
import time
from contextlib import closing
from pathlib import Path
from urllib.request import urlopen

import mlflow.db
import pytest
import sqlalchemy
import warm
from alembic import command
from helpers import child_environment, recbench, stored_runs
from launching import free_port
from made_up import Shelf, as_json, call, taking
from mlflow.store.db.utils import _get_alembic_config
from mlflow.store.tracking.dbmodels.initial_models import Base

from recbench import load_runs
from recbench.errors import UsageError
from recbench.records import RunRecord
from recbench.tracking.catalog import Catalog
from recbench.tracking.database import Schema, known_revisions, read_schema, require_usable
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool, StepWriter
from recbench.tracking.store import MlflowStore
from recbench.tracking.ui import serve

DATABASE = Path("mlruns/mlflow.db")
MLFLOW_2_22 = "0584bdc529eb"


def sql(statement, database=DATABASE):
    with closing(sqlite3.connect(database)) as store, store:
        return store.execute(statement).fetchall()


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def add_run(name, experiment="study", location=None):
    store = MlflowStore(tracking_uri())
    experiment_id = (
        store.client.create_experiment(experiment, location) if location else store.experiment_id(experiment)
    )
    store.client.log_dict(store.client.create_run(experiment_id, run_name=name).info.run_id, {"of": name}, "note.json")


def notes(experiment="study"):
    return [run.json("note").get("of") for run in Catalog(tracking_uri()).runs(experiment)]


def leave_spool(name, step_ms):
    """As a process does that is killed."""
    spool = Spool.new(tracking_uri())
    lock = spool.create()
    spool.address_to(tracking_uri())
    spool.write_record(RunRecord("study", name, time.time(), "FINISHED", time.time()))
    with closing(lock), closing(StepWriter(spool.steps_file(0))) as writer:
        for step in range(20):
            writer.write({"rank": 0, "step": step, "warmup": 0, "end_time": time.time(), "step_ms": step_ms})


@pytest.mark.parametrize("noted", [True, False], ids=["today's", "from before the folder was noted"])
@pytest.mark.parametrize("target", ["other machine/mlruns", "déjà vu/100%/runs", "mlruns/inner"])
def test_a_copy_has_its_own_artifacts(empty_store, monkeypatch, noted, target):
    add_run("first")
    add_run("logged", "logger's", location=str(Path("mlruns/7").absolute()))
    if not noted:
        sql("DROP TABLE recbench_folder")
    Path(target).parent.mkdir(parents=True, exist_ok=True)
    shutil.move(shutil.copytree("mlruns", "parcel"), target)
    for note in Path("mlruns").glob("*/*/artifacts/note.json"):
        note.write_text('{"of": "the original"}')
    original = contents("mlruns/artifacts"), DATABASE.read_bytes()

    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path(target).absolute()}/mlflow.db")
    add_run("second")
    assert notes() == ["first", "second"]
    assert notes("logger's") == ["logged"]
    assert (contents("mlruns/artifacts"), DATABASE.read_bytes()) == original


def test_artifacts_kept_elsewhere_stay_where_they_are(store_file, monkeypatch, tmp_path):
    for folder in ("home", "disk"):
        Path(folder).mkdir()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / shutil.copy(store_file, 'home')}")
    add_run("beside", "beside", location=str(tmp_path / "home/project/files"))
    add_run("outside", "outside", location=str(tmp_path / "shared/artifacts"))
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{tmp_path / shutil.move('home/mlflow.db', 'disk')}")
    assert notes("beside") == ["beside"]
    assert notes("outside") == ["outside"]


def test_a_database_that_moved_alone_says_what_to_bring(empty_store, monkeypatch, capsys, tmp_path):
    add_run("first")
    Path("new/mlruns").mkdir(parents=True)
    shutil.copy(DATABASE, "new/mlruns")
    monkeypatch.chdir("new")
    assert notes() == [None]
    assert f"Copy {tmp_path}/mlruns/artifacts to {tmp_path}/new/mlruns/artifacts" in capsys.readouterr().err
    shutil.copytree(tmp_path / "mlruns/artifacts", "mlruns/artifacts")
    assert notes() == ["first"]


@pytest.mark.slow
def test_a_moved_store_serves_sync_compare_explain_and_the_ui(empty_store, monkeypatch):
    leave_spool("fast", 10)
    with monkeypatch.context() as as_a_user:
        as_a_user.setenv(warm.COLD, "1")
        recbench("sync")
    leave_spool("slow", 20)
    Path("there").mkdir()
    shutil.move("mlruns", "there")
    monkeypatch.chdir("there")

    recbench("sync")
    (comparison,) = json.loads(recbench("compare", "study/fast", "study/slow", "--json")[0])["comparisons"]
    assert comparison["ratio"] == pytest.approx(2)
    assert "findings" in json.loads(recbench("explain", "study/fast", "--json")[0])
    port = free_port()
    with serve(MlflowStore(tracking_uri()), port):
        for run in stored_runs("study"):
            with urlopen(f"http://127.0.0.1:{port}/get-artifact?path=steps.parquet&run_uuid={run.info.run_id}") as file:
                assert file.read(4) == b"PAR1"
    assert not Path("../mlruns").exists()


@pytest.mark.slow
@pytest.mark.real_migration
def test_four_processes_start_at_once_on_an_empty_store():
    script = """if True:
        import sys, time
        from recbench.records import RunRecord
        from recbench.tracking.location import tracking_uri
        from recbench.tracking.spool import Spool, StepWriter
        from recbench.tracking.uploader import Uploader
        import recbench.tracking.mlflow_run
        print(flush=True)
        input()
        spool = Spool.new(tracking_uri())
        spool.create()
        spool.write_record(RunRecord("study", sys.argv[1], time.time()))
        writer = StepWriter(spool.steps_file(0))
        for step in range(100):
            writer.write({"rank": 0, "step": step, "warmup": 0, "end_time": time.time(), "step_ms": 1})
        spool.end("FINISHED")
        Uploader(tracking_uri()).upload(spool)
    """
    Path("script.py").write_text(script)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": child_environment(), "bufsize": 0}
    processes = [subprocess.Popen([sys.executable, "script.py", name], **pipes) for name in "abcd"]
    for process in processes:  # All have done their imports before any goes on.
        process.stdout.readline()
    assert not Path("mlruns").exists()
    for process in processes:
        process.stdin.write(b"\n")
    assert [process.wait() for process in processes] == [0] * 4
    runs = Catalog(tracking_uri()).runs("study")
    assert sorted((run.name, run.status, len(run.rows)) for run in runs) == [(name, "FINISHED", 100) for name in "abcd"]


@pytest.fixture(scope="module")
def older_file(tmp_path_factory):
    """Made by MLflow's own migrations, up to the last of version 2.22."""
    path = tmp_path_factory.mktemp("older") / "mlflow.db"
    Base.metadata.create_all(sqlalchemy.create_engine(f"sqlite:///{path}"))
    command.upgrade(_get_alembic_config(f"sqlite:///{path}"), MLFLOW_2_22)
    sql("INSERT INTO experiments (experiment_id, name, lifecycle_stage) VALUES (1, 'study', 'active')", path)
    columns = "run_uuid, name, experiment_id, status, lifecycle_stage, user_id, start_time, artifact_uri"
    sql(f"INSERT INTO runs ({columns}) VALUES ('r', 'old', 1, 'FINISHED', 'active', '', 1, '/x/1/r/artifacts')", path)
    return path


@pytest.fixture
def older_store(older_file):
    Path("mlruns/1/r/artifacts").mkdir(parents=True)
    Path("mlruns/1/r/artifacts/note.json").write_text('{"of": "old"}')
    shutil.copy(older_file, DATABASE)


def dump(database):
    with closing(sqlite3.connect(database)) as store:
        return list(store.iterdump())


def test_an_older_store_is_backed_up_once_and_migrated(older_store, older_file, capsys):
    assert read_schema(tracking_uri()) == Schema("older", MLFLOW_2_22)
    assert notes() == notes() == ["old"]
    (backup,) = Path("mlruns").glob("*.backup")
    assert dump(backup) == dump(older_file)
    assert backup.name in capsys.readouterr().err
    assert read_schema(tracking_uri()) == Schema("current", known_revisions()[0])


def test_an_older_store_that_is_read_only_is_read_as_it_is(older_store, read_only):
    read_only("mlruns")
    assert notes() == ["old"]


@pytest.mark.parametrize("journal", ["delete", "wal", "wal with a log", "wal in use"])
def test_a_read_only_copy_of_a_store_is_read_and_takes_no_write(empty_store, read_only, journal, monkeypatch, capsys):
    Shelf().study({"fast": taking(10), "slow": taking(20)}, repeats=2)
    shutil.copytree("mlruns", "copy")
    with closing(sqlite3.connect("copy/mlflow.db", isolation_level=None)) as writer:
        writer.execute(f"PRAGMA journal_mode = {journal.split()[0]}")
        writer.execute("UPDATE experiments SET name = 'kept' WHERE name = 'study'")
        if journal in ("delete", "wal"):
            writer.close()
        shutil.copytree("copy", "archive", ignore=shutil.ignore_patterns("*-shm"))
        folder = "copy" if journal == "wal in use" else "archive"
        shutil.rmtree("mlruns")
        read_only(folder)
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")

        assert as_json(capsys, "compare", "kept")["comparisons"][0]["ratio"] == pytest.approx(2, rel=0.05)
        assert as_json(capsys, "explain", "kept/slow")["step_ms"] == pytest.approx(20, rel=0.05)
        assert sorted(load_runs("kept").name) == ["fast", "fast", "slow", "slow"]
        with pytest.raises(UsageError, match=f"Cannot write to the MLflow store .* as .*{folder} is read-only"):
            call(capsys, "compare", "kept", "--log")


def test_spools_in_a_read_only_store_are_named_and_kept(empty_store, read_only):
    leave_spool("left", 10)
    read_only("mlruns")
    assert "is not uploaded. Cannot use" in recbench("sync", status=1)[1]
    assert "1 run(s) in" in recbench("doctor", status=1)[0]


def test_an_interrupted_migration_leaves_the_store_as_it_was(older_store, older_file, monkeypatch):
    def stop_halfway(url):
        command.upgrade(_get_alembic_config(url), "+2")
        raise SystemExit(143)

    monkeypatch.setattr(mlflow.db.upgrade, "callback", stop_halfway)
    with pytest.raises(SystemExit):
        MlflowStore(tracking_uri())
    assert dump(DATABASE) == dump(older_file)
    assert not list(Path("mlruns").glob("*draft*"))


def test_a_migration_does_not_overwrite_what_another_program_writes_meanwhile(older_store, monkeypatch):
    monkeypatch.setattr(mlflow.db.upgrade, "callback", lambda url: sql("UPDATE runs SET name = 'renamed'"))
    with pytest.raises(UsageError, match="Another program wrote"):
        MlflowStore(tracking_uri())
    assert sql("SELECT name FROM runs") == [("renamed",)]


def test_a_newer_store_is_refused_untouched(empty_store):
    sql("UPDATE alembic_version SET version_num = 'f00df00df00d'")
    before = DATABASE.read_bytes()
    with pytest.raises(UsageError, match=r"newer MLflow.*f00df00df00d.*pip install --upgrade mlflow"):
        MlflowStore(tracking_uri())
    assert DATABASE.read_bytes() == before


def test_an_older_database_that_cannot_be_backed_up_is_not_migrated():
    with pytest.raises(UsageError, match=r"postgresql://host/runs has .* Back it up, .* mlflow db upgrade"):
        require_usable("postgresql://me:hunter2@host/runs", Schema("older", MLFLOW_2_22))

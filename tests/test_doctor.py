"""`recbench doctor`. test_fbgemm_build.py has it in a broken environment."""

import re
import shutil
import socket
import sqlite3
import sys
from contextlib import closing
from itertools import islice
from pathlib import Path

import pytest
from helpers import recbench

from recbench.install import software, store
from recbench.tracking.database import known_revisions
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool


def findings():
    return {each.subject: f"{each.level}: {each.text} {each.fix}" for each in store.check()}


@pytest.mark.slow
@pytest.mark.cold
def test_a_sound_installation_passes_and_nothing_is_created():
    stdout, _ = recbench("doctor")
    subjects = [line.split()[1] for line in stdout.splitlines() if line.startswith(("ok", "note"))]
    assert subjects == ["python", "packages", "fbgemm", "imports", "driver", "store", "disk", "spools"]
    assert not list(Path().iterdir())


@pytest.mark.parametrize(
    ("revision", "expected"),
    [(0, "ok: .* up to date"), (5, "note: .* back it up and migrate"), (None, "problem: .* --upgrade mlflow")],
)
def test_the_schema_is_judged_and_left_alone(empty_store, revision, expected):
    with closing(sqlite3.connect("mlruns/mlflow.db")) as database, database:
        name = "f00d" if revision is None else known_revisions()[revision]
        database.execute("UPDATE alembic_version SET version_num = ?", [name])
    before = Path("mlruns/mlflow.db").read_bytes()
    assert re.match(expected, findings()["store"])
    assert {path.name: path.read_bytes() for path in Path("mlruns").iterdir()} == {"mlflow.db": before}


UNUSABLE = {
    "sqlite:///junk": "store: not a database. Put a backup",
    "sqlite:///junk/mlflow.db": "disk: junk is a file",
    "./mlruns": "store: neither a database nor a server",
    "mysql+pymysql://me:hunter2@127.0.0.1:{closed}/runs": "store: pip install pymysql",
    "http://me:hunter2@127.0.0.1:{closed}": "store: Connection refused. Start the server",
    "http://127.0.0.1:{silent}": "store: no answer in 1 s",
}


@pytest.mark.parametrize("uri", UNUSABLE)
def test_a_store_that_cannot_be_used_is_a_problem(monkeypatch, uri):
    subject, expected = UNUSABLE[uri].split(": ")
    Path("junk").write_text("not a database" * 100)
    if "silent" in uri:
        monkeypatch.setattr("recbench.tracking.store._SECONDS_TO_ANSWER", 1)
    if "pymysql" in uri:
        monkeypatch.setitem(sys.modules, "pymysql", None)
    with socket.socket() as closed, socket.create_server(("127.0.0.1", 0)) as silent:
        closed.bind(("127.0.0.1", 0))
        ports = {"closed": closed.getsockname()[1], "silent": silent.getsockname()[1]}
        monkeypatch.setenv("MLFLOW_TRACKING_URI", uri.format(**ports))
        found = findings()[subject]
    assert found.startswith("problem")
    assert expected in found
    assert "hunter2" not in found


def test_a_full_disk_is_a_problem(monkeypatch):
    usage = shutil.disk_usage(".")._replace(free=2**20)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    assert findings()["disk"].startswith("problem: Only 0.00 GiB")


def test_only_a_spool_whose_process_is_gone_waits_for_sync():
    with closing(Spool.new(tracking_uri()).create()):
        assert findings()["spools"].startswith("ok")
    assert re.match(r"note: 1 run.* recbench sync", findings()["spools"])


def test_a_package_of_the_wrong_version_is_named_with_its_fix(monkeypatch):
    for name, fields in {"recbench-1": "Requires-Dist: rich>=14\nRequires-Dist: absent", "rich-13.0": ""}.items():
        Path(f"site/{name}.dist-info").mkdir(parents=True)
        Path(f"site/{name}.dist-info/METADATA").write_text("Name: {}\nVersion: {}\n".format(*name.split("-")) + fields)
    monkeypatch.syspath_prepend("site")
    _, old, absent = islice(software.check(), 3)
    assert old.level == "problem"
    assert old.text == "recbench needs rich>=14, but 13.0 is installed."
    assert old.fix.endswith("-m pip install 'rich>=14'")
    assert absent.fix.endswith("-m pip install absent")


@pytest.mark.parametrize(
    ("cuda", "build", "level", "fix"),
    [
        (("13.0", True), "fbgemm-gpu", "ok", ""),
        (("13.0", True), "fbgemm-gpu-cpu", "problem", "install --no-deps fbgemm-gpu==1.8.0"),
        (("13.0", False), "fbgemm-gpu", "problem", "shows CUDA 13.0 or newer."),
        ((None, False), "fbgemm-gpu-cpu", "note", "--force-reinstall torch==2.13.0"),
    ],
)
def test_a_driver_is_set_against_the_builds(monkeypatch, cuda, build, level, fix):
    monkeypatch.setattr(software, "has_driver", lambda: True)
    monkeypatch.setattr(software, "installed_versions", lambda _: {"torch": "2.13.0", build: "1.8.0"})
    found = software._driver(cuda)
    assert found.level == level
    assert found.fix.endswith(fix)

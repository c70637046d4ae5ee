"""Credentials reach nothing that is stored or printed."""

import gzip
import json
import os
import socket
import string
import subprocess
from base64 import b64encode
from pathlib import Path
from unittest.mock import patch
from urllib.parse import quote

import pytest
import yaml
from helpers import recbench, start, stored_runs
from hypothesis import given
from hypothesis import strategies as st
from launching import free_port
from spools import dead_spool

from recbench.credentials import hide, hide_in_logs, without_credentials
from recbench.errors import UsageError
from recbench.runner import experiment
from recbench.runner.forkserver_client import PythonEnv
from recbench.runner.resume import StudySettings
from recbench.tracking.location import tracking_uri
from recbench.tracking.store import MlflowStore
from recbench.tracking.ui import serve
from recbench.tracking.uploader import sync

MARK = "s3cr3t"
PLANTED = {
    "HF_TOKEN": f"hf_{MARK}A",
    "AWS_SECRET_ACCESS_KEY": f"/a+{MARK}/B=",
    "PGPASSWORD": f"{MARK}C",
    "NCCL_AUTH_KEY": f"{MARK}'D\"",
    "TORCH_MIRROR": f"https://mirror.invalid/?token={MARK}E",
    "CUDA_NOTE": f"uses hf_{MARK}A",
    "WAREHOUSE": f"postgresql://me:{MARK}F@warehouse.invalid/events",
}


@pytest.mark.parametrize(
    ("uri", "shown"),
    [
        ("https://me:p@ss@host/path", "https://host/path"),
        ("https://token@host:8443/a@b", "https://host:8443/a@b"),
        ("http://me:a/b#c?d@host:5000", "http://host:5000"),
        ("http://me:[pw@[::1]:5000/", "http://[::1]:5000/"),
        ("https://host:1/mlflow?anything=x&mail=a@b", "https://host:1/mlflow"),
        ("postgresql+psycopg://me:pw@host/runs?sslpassword=x", "postgresql+psycopg://host/runs"),
        ("mssql+pyodbc:///?odbc_connect=PWD%3Dx", "mssql+pyodbc:///"),
        ("sqlite:////a:b@c/d.db", "sqlite:////a:b@c/d.db"),
    ],
)
def test_a_uri_is_shown_without_its_credentials(uri, shown):
    assert without_credentials(uri) == shown


@given(st.text(string.ascii_letters + string.digits + string.punctuation, max_size=20), st.booleans())
def test_a_secret_is_hidden_however_it_is_spelt(tail, in_uri):
    secret = f"{MARK}-{tail}"
    variable = {"MLFLOW_TRACKING_URI": f"http://me:{quote(secret, safe='')}@host"} if in_uri else {"A_TOKEN": secret}
    with patch.dict(os.environ, variable):
        for spelt in (secret, repr(secret), json.dumps(secret), yaml.safe_dump(secret)):
            assert MARK not in hide(f"before {spelt} after")
        assert hide({"key": [1.5, f"with {quote(secret, safe='')}"]}) == {"key": [1.5, "with (hidden)"]}
        if in_uri:
            assert hide(f"Basic {b64encode(f'me:{secret}'.encode()).decode()}") == "Basic (hidden)"


def test_what_is_no_secret_stays(monkeypatch, tmp_path):
    harmless = {"TOKENIZERS_PARALLELISM": "parallel", "MAX_TOKENS": "1000000", "SSH_AUTH_SOCK": "/run/agent"}
    harmless |= {"GOOGLE_APPLICATION_CREDENTIALS": str(tmp_path), "GIT_AUTHOR": "Someone", "KEYBOARD": "dvorak"}
    harmless |= {
        "PGPASSWORD": "recbench",
        "PWD": "/gone/folder",
        "DB": "postgresql://ubuntu@host/db",
        "A_KEY": "123456",
    }
    for name, value in harmless.items():
        monkeypatch.setenv(name, value)
    text = f"recbench.training.DLRM parallel 1000000 /run/agent {tmp_path} Someone dvorak /gone/folder /home/ubuntu"
    text += " 0.123456 http://host:5000/#/runs?workflowType=ml&viewStateShareKey=recbench me@example.org"
    assert hide(text) == text


@pytest.mark.parametrize(
    "variable",
    [
        *("HF_TOKEN=hunter", "PGPASSWORD=hunter", "DB_PASS=correcthorse", "MYSQL_PWD=hunter", "GITHUB_PAT=hunter"),
        *("WANDB_API_KEY=hunter", "SECRET_KEY_BASE=hunter", "AWS_ACCESS_KEY_ID=AKIAEXAMPLE", "MY_TOKEN_2=hunter"),
        *("OPENAI_KEY=sk-4fT9xQ2mL8", "AZURE_STORAGE_KEY=Zm9vYmFy+/==", "TOKEN_PROD=ghp_9aX2bY3c", "AUTH=hunter2"),
        *("COSMOS_PRIMARY_KEY=a1b2c3d4e5f6", "SLACK_WEBHOOK_URL=https://hooks.invalid/T0/B0/x"),
    ],
)
def test_a_credential_is_hidden(variable, monkeypatch):
    name, _, value = variable.partition("=")
    monkeypatch.setenv(name, value)
    assert PythonEnv(changes=((name, value),)).shown_variables() == {name: "(hidden)"}
    assert hide(f"it is {value}.") == "it is (hidden)."


@pytest.mark.parametrize(
    "variable",
    [
        *("CACHE_KEY=baseline", "CACHE_KEY=3f9a0c7e11d2", "SORT_KEY=timestamp", "JOIN_KEY=user_id", "KEY=baseline-v2"),
        *("MAX_TOKENS=1000000", "TOKEN_BUDGET=1000000", "EOS_TOKEN=<|endoftext|>", "FIRST_PASS=forward"),
        *("AUTH_MODE=oauth2pkce", "DATA_URL=https://data.invalid/a?sort_key=timestamp&key=user_id"),
        *("DATA=abfss://container@account.dfs.core.windows.net/log", "REMOTE=ssh://git@git.invalid/x.git"),
    ],
)
def test_a_setting_is_left_alone(variable, monkeypatch):
    name, _, value = variable.partition("=")
    monkeypatch.setenv(name, value)
    assert PythonEnv(changes=((name, value),)).shown_variables() == {name: value}
    assert hide(f"it is {value}") == f"it is {value}"


def test_a_token_in_the_place_of_a_user_is_left_out():
    assert hide("https://ghp_9aX2bY3c@git.invalid/x") == "https://git.invalid/x"
    assert hide("https://me@git.invalid/x") == "https://me@git.invalid/x"


def test_resume_notices_a_changed_setting_unless_the_stored_study_hid_it():
    def settings(value):
        return StudySettings.of(["a"], 1, {"a": {"env": PythonEnv(changes=(("MAX_TOKENS", value),)).shown_variables()}})

    with pytest.raises(UsageError, match=r"in env\.MAX_TOKENS"):
        settings("2048").require_same(settings("1024"))
    settings("2048").require_same(settings("(hidden)"))


def test_no_credential_can_change_the_keys_of_json(empty_store, monkeypatch):
    monkeypatch.setenv("DB_PASSWORD", "baseline")
    for name in "ab":
        dead_spool(name=name, steps=8, status="FINISHED", end_time=2e9)
    list(sync(tracking_uri()))
    (comparison,) = json.loads(recbench("compare", "study", "--json")[0])["comparisons"]
    assert "baseline" in comparison


def test_a_log_keeps_its_lines_in_place(monkeypatch):
    monkeypatch.setenv("A_TOKEN", MARK)
    monkeypatch.setenv("B_TOKEN", "a-much-longer-secret")
    lines = [b"\xff plain", MARK.encode(), b"a-much-longer-secret here", b"http://me:pw@host", f"end {MARK}".encode()]
    Path("rank0.log").write_bytes(b"\n".join(lines))
    hide_in_logs(Path())
    after = Path("rank0.log").read_bytes().split(b"\n")
    assert [line.rstrip() for line in after] == [b"\xff plain", b"*", b"(hidden) here", b"http://host", b"end *"]
    assert list(map(len, after)) == list(map(len, lines))


@pytest.fixture
def planted(monkeypatch, tmp_path):
    """Works in a checkout whose remote has a password. Returns a config; what holds secrets by right is outside."""
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", "remote", "add", "origin", f"https://me:{MARK}G@git.invalid/x.git"], check=True)
    identity = ["-c", "user.name=a", "-c", "user.email=a@b"]
    subprocess.run(["git", *identity, "commit", "--quiet", "--allow-empty", "--message=first"], check=True)
    Path("work/tmp").mkdir(parents=True)
    monkeypatch.chdir("work")
    for name, value in (PLANTED | {"TMPDIR": str(Path("tmp").absolute())}).items():
        monkeypatch.setenv(name, value)
    short = {"trainer.accelerator": "cpu", "data": {"batches": 9, "batch_size": 4, "eval_batches": 0}}
    short |= {"perf": {"warmup_steps": 1, "profile_steps": 2, "tags": {"note": PLANTED["HF_TOKEN"]}}}
    return experiment.load(experiment.find("smoke")).config("dlrm", "small", [short])


def leak(**settings):
    source = f"https://me:{MARK}H@data.invalid/log?sig={MARK}I&part=1"
    return [{"class_path": "leaking.Leak", "init_args": {"source": source, **settings}}]


def search_everything(printed):
    """Returns the names of the files that it has searched."""
    files = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    files |= {path: gzip.decompress(content) for path, content in files.items() if path.suffix == ".gz"}
    assert [path for path, content in files.items() if MARK.encode() in content + bytes(path)] == []
    assert [line for text in printed for line in text.splitlines() if MARK in line] == []
    return {path.name for path in files}


@pytest.mark.slow
def test_runs_on_a_server_and_their_reports_hold_no_secret(planted, monkeypatch):
    failing = {"trainer.callbacks": leak(fails=True, natively=True), "env": {"OWN_TOKEN": f"{MARK}J"}}
    variants = {"sound": {"trainer.callbacks": leak(natively=True)}, "failing": failing}
    Path("../leaky.yaml").write_text(yaml.safe_dump({"base": planted, "repeats": 1, "variants": variants}))
    with serve(MlflowStore(tracking_uri()), port := free_port()):
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:{MARK}K@127.0.0.1:{port}")
        printed = [*recbench("run", "../leaky.yaml", status=1), *recbench("compare", "leaky", "--html=report.html")]
        runs = {run.info.run_name: run for run in stored_runs("leaky")}
    assert {"rank0.log", "failure.txt", "config.yaml", "variables.json", "report.html"} <= search_everything(printed)
    assert runs["sound"].data.tags["note"] == "(hidden)"
    failure = runs["failing"].data.tags["recbench.failure"]
    assert failure.endswith("refused https://data.invalid/log?sig=(hidden)&part=1 with (hidden)")
    assert all("HF_TOKEN=(hidden)" in log.read_text() for log in Path().rglob("rank0.log"))


@pytest.mark.slow
def test_a_spool_and_the_errors_of_an_absent_store_hold_no_secret(planted, monkeypatch):
    planted["trainer"]["callbacks"] = leak(fails=True)
    Path("../config.yaml").write_text(yaml.safe_dump(planted))
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"me:{MARK}K@127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://{address}/?access_token={MARK}L")
        printed = [*recbench("fit", "--config=../config.yaml", status=1), *start("sync").communicate()]
        monkeypatch.setenv("MLFLOW_TRACKING_URI", f"postgresql://{address}/runs?sslpassword={MARK}M")
        printed += recbench("compare", "any", status=2)
    assert {"run.json", "config.yaml", "environment.json", "variables.json"} <= search_everything(printed)
    assert "RuntimeError: refused https://data.invalid" in printed[1]
    assert "Cannot use the MLflow store postgresql://127.0.0.1" in printed[-1]

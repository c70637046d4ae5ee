"""Both ways of installing, each in a new virtual environment, from the index that pip is set up to use."""

import json
import os
import pickle
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from pathlib import Path

import pytest
import yaml
from helpers import ROOT, artifact

from recbench.install.fbgemm import has_driver
from recbench.runner import experiment
from recbench.tracking.location import tracking_uri

pytestmark = [pytest.mark.install, pytest.mark.timeout(3600)]

without_a_gpu = pytest.mark.skipif(has_driver(), reason="FBGEMM's CUDA build needs no stand-in here")

DUMP_RUNS = """
import pickle, sys
from pathlib import Path
from types import SimpleNamespace

from mlflow import MlflowClient

client = MlflowClient(sys.argv[1])
runs = client.search_runs([client.get_experiment_by_name(sys.argv[2]).experiment_id])
plain = [SimpleNamespace(info=SimpleNamespace(**dict(run.info)), tags=run.data.tags) for run in runs]
Path("runs.pickle").write_bytes(pickle.dumps(plain))
"""


class Installation:
    def __init__(self, way, folder):
        self.folder, self.bin, self.cache = folder, folder / "env/bin", folder / "cache"
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        source = commit_of_the_working_tree(folder / "source")
        if way == "wheel":
            self.run("pip", "wheel", "--no-deps", f"--wheel-dir={folder}", source)
            (self.wheel,) = folder.glob("*.whl")
            shutil.rmtree(source)
            self.run("pip", "install", self.wheel)
        else:
            self.run("pip", "install", f"git+{source.as_uri()}")
            shutil.rmtree(source)

    def run(self, program, *args, status=0, **variables):
        ours = ("PYTHONPATH", "TRITON_INTERPRET", "RECBENCH_OFFLINE", "VIRTUAL_ENV")
        inherited = {name: value for name, value in os.environ.items() if name not in ours}
        variables = inherited | {"RECBENCH_CACHE_DIR": str(self.cache)} | variables
        done = subprocess.run([self.bin / program, *args], env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout, done.stderr

    def stored_runs(self, experiment):
        """Read by the installed MLflow, whose schema may be newer than the pinned one knows."""
        self.run("python", "-c", DUMP_RUNS, tracking_uri(), experiment)
        return pickle.loads(Path("runs.pickle").read_bytes())


def commit_of_the_working_tree(folder):
    listed = ["git", "-C", ROOT, "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    for name in subprocess.check_output(listed, text=True).split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    for command in (["init"], ["add", "--all"], ["-c", "user.name=a", "-c", "user.email=a@b", "commit", "-m", "All"]):
        subprocess.run(["git", "-C", folder, *command], check=True, capture_output=True)
    return folder


@pytest.fixture(scope="module")
def installed(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp(request.param)
    try:
        yield Installation(request.param, folder)
    finally:
        shutil.rmtree(folder)  # Gigabytes.


def installed_from(*ways):
    return pytest.mark.parametrize("installed", ways, indirect=True)


def fbgemm_of(run):
    return {name: version for name, version in run.tags.items() if name.startswith("versions.fbgemm")}


@installed_from("wheel", "git")
def test_smoke_runs_straight_after_the_install(installed):
    packages = installed.run("pip", "freeze")
    stdout, stderr = installed.run("recbench", "run", "smoke")
    runs = installed.stored_runs("smoke")
    assert sorted(run.info.run_name for run in runs) == sorted(experiment.load(experiment.find("smoke")).variants)
    assert all(run.info.status == "FINISHED" and artifact(run, "steps.parquet").exists() for run in runs)
    assert "hstu-ranking" in stdout
    if not has_driver():
        assert stderr.count("Fetching fbgemm-gpu-cpu") == 1
        assert all(fbgemm_of(run) == {"versions.fbgemm-gpu-cpu": "1.8.0"} for run in runs)
    assert installed.run("pip", "freeze") == packages
    installed.run("pip", "check")
    assert "No problems" in installed.run("recbench", "doctor")[0]


@installed_from("wheel")
def test_the_wheel_is_portable_and_whole(installed):
    assert installed.wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(installed.wheel) as wheel:
        names = set(wheel.namelist())
        (metadata,) = (wheel.read(name) for name in names if name.endswith("/METADATA"))
    assert not [each for each in message_from_bytes(metadata).get_all("Requires-Dist") if "@" in each or "+" in each]
    assert {name.partition("/")[0].partition("-")[0] for name in names} == {"recbench"}
    shipped = {f"recbench/experiments/{path.name}" for path in ROOT.glob("experiments/*")}
    own = (path for path in ROOT.glob("recbench/**/*.*") if "__pycache__" not in path.parts)
    assert shipped | {str(path.relative_to(ROOT)) for path in own} <= names


@without_a_gpu
@installed_from("wheel")
def test_the_library_and_commands_without_fbgemm_fetch_nothing(installed):
    empty = {"RECBENCH_CACHE_DIR": "empty"}
    assert "smoke" in installed.run("recbench", "list", **empty)[0]
    installed.run("recbench", "compare", "smoke", status=2, **empty)
    installed.run("python", "-c", "from recbench import PerfCallback", **empty)
    assert "recbench doctor --fetch" in installed.run("python", "-c", "import recbench.training", status=1, **empty)[1]
    stderr = installed.run("recbench", "run", "smoke", status=2, RECBENCH_OFFLINE="1", **empty)[1]
    assert "pip install --no-deps fbgemm-gpu-cpu==1.8.0" in stderr
    assert not Path("empty").exists()


@without_a_gpu
@installed_from("wheel")
def test_every_process_uses_the_stand_in(installed):
    installed.run("recbench", "doctor", "--fetch")
    short = {"trainer.devices": 2, "data": {"batches": 8, "batch_size": 4, "eval_batches": 0}}
    config = experiment.load(experiment.find("smoke")).config("dlrm", "small", [short])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    own = {"python": str(installed.bin / "python"), "env": {"PYTHONPATH": None, "HOME": str(Path.cwd())}}
    Path("own.yaml").write_text(yaml.safe_dump({"base": config, "repeats": 1, "variants": {"own": own}}))

    installed.run("recbench", "run", "own.yaml", RECBENCH_OFFLINE="1")
    installed.run("recbench", "fit", "--config=config.yaml", "--perf.experiment=own", RECBENCH_OFFLINE="1")
    assert [fbgemm_of(run) for run in installed.stored_runs("own")] == [{"versions.fbgemm-gpu-cpu": "1.8.0"}] * 2
    assert json.loads(installed.run("recbench", "plan", "own.yaml", "--gpus=2", "--json")[0])["fits"]
    installed.run("python", "-c", "import recbench.training")

    commit = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", "Nothing"]
    for command in (["git", "init"], commit, commit):
        subprocess.run(command, check=True, capture_output=True)
    span = ["--good=HEAD~1", "--bad=HEAD", "--repeats=2", "--threshold=0.9", "--set=trainer.devices=1"]
    assert "not shown to be slower" in installed.run("recbench", "bisect", "own.yaml", *span, status=2)[1]
    assert {run.info.status for run in installed.stored_runs("own-bisect")} == {"FINISHED"}

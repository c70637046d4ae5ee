"""Each way of installing, each in a new virtual environment, from the index that pip is set up to use."""

import json
import os
import pickle
import re
import shlex
import shutil
import subprocess
import sys
import zipfile
from email import message_from_bytes
from importlib import metadata
from pathlib import Path

import measuring_half
import pytest
import yaml
from helpers import ROOT, artifact

from recbench.install.fbgemm import has_driver
from recbench.install.halves import TORCHES, paired_with, release
from recbench.runner import experiment
from recbench.tracking.location import tracking_uri

pytestmark = [pytest.mark.install, pytest.mark.timeout(3600)]

without_a_gpu = pytest.mark.skipif(has_driver(), reason="FBGEMM's CUDA build needs no stand-in here")
NEWEST_FBGEMM = paired_with(TORCHES[-1])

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
    """The way is `wheel`, `git`, or `measure`, which is the measuring half from git, beside torch and torchmetrics."""

    def __init__(self, way, folder):
        self.folder, self.bin, self.cache = folder, folder / "env/bin", folder / "cache"
        subprocess.run([sys.executable, "-m", "venv", folder / "env"], check=True)
        source = commit_of_the_working_tree(folder / "source")
        self.run("pip", "wheel", "--no-deps", f"--wheel-dir={folder}", source)
        (self.wheel,) = folder.glob("*.whl")
        if way == "measure":
            self.run("pip", "install", f"torch=={metadata.version('torch').partition('+')[0]}", "torchmetrics")
        self.packages_before = self.packages()
        url = f"git+{source.as_uri()}"
        self.run("pip", "install", {"wheel": self.wheel, "git": url, "measure": f"{url}#subdirectory=measure"}[way])
        shutil.rmtree(source)

    def packages(self):
        return set(self.run("pip", "freeze")[0].splitlines())

    def python(self, *args, **options):
        return self.run("python", *args, **options)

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


def files_of(wheel):
    with zipfile.ZipFile(wheel) as archive:
        return {name for name in archive.namelist() if ".dist-info/" not in name}


def fbgemm_of(run):
    return {name: release(version) for name, version in run.tags.items() if name.startswith("versions.fbgemm")}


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
        assert all(fbgemm_of(run) == {"versions.fbgemm-gpu-cpu": NEWEST_FBGEMM} for run in runs)
    assert installed.run("pip", "freeze") == packages
    installed.run("pip", "check")
    assert "No problems" in installed.run("recbench", "doctor")[0]


@installed_from("wheel")
def test_the_wheel_is_portable_and_whole(installed):
    assert installed.wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(installed.wheel) as wheel:
        names = set(wheel.namelist())
        (fields,) = (wheel.read(name) for name in names if name.endswith("/METADATA"))
    assert not [each for each in message_from_bytes(fields).get_all("Requires-Dist") if "@" in each or "+" in each]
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
    assert f"pip install --no-deps fbgemm-gpu-cpu=={NEWEST_FBGEMM}." in stderr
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
    assert [*map(fbgemm_of, installed.stored_runs("own"))] == [{"versions.fbgemm-gpu-cpu": NEWEST_FBGEMM}] * 2
    assert json.loads(installed.run("recbench", "plan", "own.yaml", "--gpus=2", "--json")[0])["fits"]
    installed.run("python", "-c", "import recbench.training")

    commit = ["git", "-c", "user.name=a", "-c", "user.email=a@b", "commit", "--allow-empty", "-m", "Nothing"]
    for command in (["git", "init"], commit, commit):
        subprocess.run(command, check=True, capture_output=True)
    span = ["--good=HEAD~1", "--bad=HEAD", "--repeats=2", "--threshold=0.9", "--set=trainer.devices=1"]
    assert "not shown to be slower" in installed.run("recbench", "bisect", "own.yaml", *span, status=2)[1]
    assert {run.info.status for run in installed.stored_runs("own-bisect")} == {"FINISHED"}


@installed_from("measure")
def test_the_measuring_half_only_adds_packages(installed):
    packages = installed.packages()
    assert installed.packages_before < packages
    assert not [each for each in packages if re.match("torchrec|fbgemm|numba|(pytorch.)?lightning==", each)]
    installed.run("pip", "check")
    assert "No problems" in installed.run("recbench", "doctor")[0]


@installed_from("measure")
def test_the_measuring_half_records_runs_and_compares(installed):
    measuring_half.check_a_plain_loop_is_recorded_and_compared(installed.python)
    assert all(run.tags["versions.recbench"].endswith("+measure") for run in installed.stored_runs("mine"))
    measuring_half.check_a_command_is_run_and_judged(installed.python)


@installed_from("measure")
def test_the_advice_works_as_printed_and_either_project_replaces_the_other(installed):
    (line,) = installed.run("recbench", "run", "smoke", status=2)[1].splitlines()
    installed.python(*shlex.split(line.partition("Run: ")[2])[1:])
    installed.run("recbench", "run", "smoke", "--variant=dlrm-dynamic")
    matching_set = {each for each in installed.packages() if re.match("(torch|torchrec|fbgemm.gpu)==", each)}
    assert len(matching_set) == 3
    assert matching_set & installed.packages_before

    installed.run("pip", "install", "build")
    source = commit_of_the_working_tree(Path("source"))
    installed.python("-m", "build", "--outdir=dist", source / "measure")  # Builds the wheel from the sdist.
    (light,) = Path("dist").glob("*.whl")
    assert files_of(light) == files_of(installed.wheel)
    for wheel in (installed.wheel, light):
        installed.run("pip", "install", wheel)
        (found,) = installed.folder.glob("env/lib/*/site-packages/recbench-*")
        assert found.stem == wheel.name.partition("-py3")[0]
        assert matching_set <= installed.packages()
        assert "No problems" in installed.run("recbench", "doctor")[0]

"""The measuring half alone, and the versions that the whole package takes. test_install.py really installs them."""

import os
import re
import subprocess
import sys
import sysconfig
import tomllib
import venv
from importlib import metadata
from pathlib import Path

import measuring_half
import pytest
from helpers import ROOT
from packaging.requirements import Requirement

from recbench.install import software
from recbench.install.builds import find_mismatch
from recbench.install.halves import REQUIREMENTS, TORCHES, matching_set, paired_with

WHOLE, MEASURING = (tomllib.loads((ROOT / each / "pyproject.toml").read_text())["project"] for each in ("", "measure"))
TRAINING_HALF = ["torchrec", "fbgemm-gpu", "jsonargparse", "lightning", "numba"]


def requirements(project):
    return {each.name: each for each in map(Requirement, project["dependencies"])}


def test_the_two_projects_agree():
    assert MEASURING["version"] == f"{WHOLE['version']}+measure"
    for key in ("name", "requires-python", "scripts"):
        assert MEASURING[key] == WHOLE[key]
    whole, measuring = requirements(WHOLE), requirements(MEASURING)
    measuring["mlflow"] = measuring.pop("mlflow-skinny")
    assert whole.keys() - measuring.keys() == {"torch", "torchmetrics", *TRAINING_HALF}
    for name, looser in measuring.items():
        (least,) = (bound.version for bound in whole[name].specifier if bound.operator == ">=")
        assert least in looser.specifier
    assert set(REQUIREMENTS.values()) <= set(WHOLE["dependencies"])


def test_the_whole_package_takes_each_matching_set_and_no_other_release():
    whole = requirements(WHOLE)
    for torch in (f"2.{minor}" for minor in range(8, 20)):
        versions = {"torch": torch, "torchrec": paired_with(torch), "fbgemm-gpu": paired_with(torch)}
        taken = {f"{version}.1+cu128" in whole[name].specifier for name, version in versions.items()}
        assert taken == {torch in TORCHES}


@pytest.mark.parametrize(
    ("torch", "wanted"),
    [
        ("2.11.0+cu128", ["torchrec==1.6.*", "fbgemm-gpu==1.6.*"]),
        ("2.9.1", ["torch==2.14.*", "torchrec==1.9.*", "fbgemm-gpu==1.9.*"]),
        (None, ["torch==2.14.*", "torchrec==1.9.*", "fbgemm-gpu==1.9.*"]),
    ],
)
def test_the_advice_keeps_a_torch_that_recbench_takes(torch, wanted):
    assert matching_set(torch) == wanted


@pytest.mark.parametrize(
    ("torch", "builds", "has_driver", "expected"),
    [
        ("2.12.1", ["fbgemm-gpu"], True, r"needs FBGEMM 1.7, but 1.9.0 is installed. Run: PIP install SET"),
        ("2.12.1+cu128", ["fbgemm-gpu"], True, r"the index that this torch came from.* Run: PIP install SET"),
        ("2.12.1", ["fbgemm-gpu-cpu"], False, r"Run: PIP install SET && PIP uninstall .* 'fbgemm-gpu-cpu==1.7.\*'"),
        (
            "2.9.1",
            ["fbgemm-gpu"],
            True,
            r"2.9.1 .* takes only torch 2.11 to 2.14. Run: PIP install 'torch==2.14.\*' .*",
        ),
    ],
)
def test_the_newest_torchrec_beside_an_older_torch_is_named_with_its_fix(torch, builds, has_driver, expected):
    found = find_mismatch({"torch": torch, "torchrec": "1.9.2"} | dict.fromkeys(builds, "1.9.0"), has_driver)
    found = found.replace(f"{sys.executable} -m pip", "PIP").replace("'torchrec==1.7.*' 'fbgemm-gpu==1.7.*'", "SET")
    assert re.search(f"{expected}$", found)


@pytest.mark.parametrize(
    ("torch", "torchrec", "fbgemm", "note"),
    [("2.13.0", "1.9.2", "1.8.0", "goes with TorchRec 1.8, not 1.9.2"), ("2.10.0", "1.5.0", "1.5.0", "not 2.10.0")],
)
def test_an_untested_set_that_may_work_is_only_noted(monkeypatch, torch, torchrec, fbgemm, note):
    versions = {"torch": torch, "torchrec": torchrec}
    assert find_mismatch(versions | {"fbgemm-gpu": fbgemm}, has_driver=True) is None
    monkeypatch.setattr(software, "installed_versions", lambda _: versions)
    (found,) = software._untested_set()
    assert found.level == "note"
    assert note in found.text


class Environment:
    """Links to those of this environment's packages that torch and the measuring half require, and to no other."""

    def __init__(self):
        venv.create("env", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
        self.add("torch", *requirements(MEASURING))
        (found := self.site / f"recbench-{MEASURING['version']}.dist-info").mkdir()
        fields = ["Name: recbench", f"Version: {MEASURING['version']}"]
        fields += [f"Requires-Dist: {each}" for each in MEASURING["dependencies"]]
        (found / "METADATA").write_text("\n".join(fields))

    def add(self, *names):
        for distribution in (each for name in names for each in metadata.distributions(name=name)):
            tops = {file.parts[0] for file in distribution.files} - {"..", "__pycache__"}
            if new := [top for top in tops if not (self.site / top).exists()]:
                for top in new:
                    (self.site / top).symlink_to(distribution.locate_file(top))
                needed = map(Requirement, distribution.requires or [])
                self.add(*(each.name for each in needed if not each.marker or each.marker.evaluate({"extra": ""})))

    def run(self, *args, status=0):
        command, variables = [Path("env/bin/python").absolute(), *args], os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
        assert done.returncode == status, done.stdout + done.stderr
        return done.stdout, done.stderr


@pytest.fixture
def env():
    return Environment()


def advised(line):
    return re.findall(r"'([\w-]+)", line.partition("-m pip install")[2])


@pytest.mark.parametrize("command", ["fit", "test", "run smoke", "plan smoke --gpus=2"])
def test_a_command_of_the_training_half_says_what_to_install_in_one_line(env, empty_store, command):
    (line,) = env.run("-m", "recbench", *command.split(), status=2)[1].splitlines()
    assert line.startswith("recbench: torchrec is not installed")
    assert advised(line) == TRAINING_HALF
    assert f"'torchrec=={paired_with(metadata.version('torch'))}.*'" in line


@pytest.mark.slow
@pytest.mark.parametrize("command", ["fit", "run smoke"])
def test_a_torchrec_that_is_there_is_left_out_of_the_advice(env, empty_store, command):
    env.add("torchrec", "fbgemm-gpu-cpu")
    (line,) = env.run("-m", "recbench", *command.split(), status=2)[1].splitlines()
    assert line.startswith("recbench: jsonargparse is not installed")
    assert advised(line) == ["jsonargparse", "lightning", "numba"]


@pytest.mark.parametrize(
    ("statement", "packages"),
    [
        ("import recbench.embeddings", ["torchrec", "fbgemm-gpu", "numba"]),
        ("from recbench.training import DLRM", TRAINING_HALF),
        ("from recbench import PerfCallback", ["lightning"]),
    ],
)
def test_an_import_says_what_to_install(env, statement, packages):
    assert advised(env.run("-c", f"try: {statement}\nexcept ModuleNotFoundError as error: print(error)")[0]) == packages


@pytest.mark.slow
def test_what_an_import_asks_for_is_enough(env):
    env.add("pytorch-lightning")
    env.run("-c", "from recbench import PerfCallback")
    env.add("torchrec", "fbgemm-gpu-cpu", "numba")
    env.run("-c", "import recbench.embeddings")


def test_an_fbgemm_for_another_torch_is_named_before_it_is_imported(env):
    env.add("torchrec", "numba")
    for found in env.site.glob("fbgemm_gpu*"):
        found.unlink()
    (env.site / "fbgemm_gpu.py").write_text("import os; os.abort()")
    (found := env.site / "fbgemm_gpu_cpu-1.5.0.dist-info").mkdir()
    (found / "METADATA").write_text("Name: fbgemm-gpu-cpu\nVersion: 1.5.0")
    assert "but 1.5.0 is installed" in env.run("-c", "import recbench.embeddings", status=1)[1]


def test_the_ui_says_what_to_install(env, empty_store):
    (line,) = env.run("-m", "recbench", "ui", status=2)[1].splitlines()
    assert line.endswith(f"-m pip install mlflow=={metadata.version('mlflow-skinny')}")


@pytest.mark.slow
def test_the_doctor_finds_no_problem_with_or_without_torch(env):
    stdout, _ = env.run("-m", "recbench", "doctor")
    assert re.search(r"note +training .*\n.* pip install 'torchrec==.*\nok +imports +torch\n", stdout)
    for found in [env.site / "torch", *env.site.glob("torch-*")]:
        found.unlink()
    assert "pip install 'torch==2.14.*'" in env.run("-m", "recbench", "doctor")[0]
    assert "smoke" in env.run("-m", "recbench", "list")[0]


@pytest.mark.slow
def test_a_plain_loop_is_recorded_and_compared(env, empty_store):
    measuring_half.check_a_plain_loop_is_recorded_and_compared(env.run)


@pytest.mark.slow
def test_a_command_is_run_and_judged(env, empty_store):
    measuring_half.check_a_command_is_run_and_judged(env.run)

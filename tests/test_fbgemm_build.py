"""The CPU build that stands in for FBGEMM's CUDA build. Real pip fetches a toy one here, from a folder."""

import os
import re
import subprocess
import sysconfig
import venv
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = pytest.mark.slow

CHECK = "from recbench.runner.builds import check_builds; check_builds()"
WHICH = """if True:
    import recbench.install.fbgemm, fbgemm_gpu
    print(fbgemm_gpu.variant, recbench.install.fbgemm.versions_in_use(["fbgemm-gpu", "fbgemm-gpu-cpu"]))
"""
STANDS_IN = "cpu {'fbgemm-gpu-cpu': '1.8.0'}\n"


def distribution(name, version):
    folder = f"{name.replace('-', '_')}-{version}.dist-info"
    return {
        f"{folder}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{folder}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        f"{folder}/RECORD": f"{folder}/METADATA,,\n{folder}/WHEEL,,\n{folder}/RECORD,,\n",
    }


class Environment:
    """As `pip install` leaves one on a machine without a GPU."""

    def __init__(self):
        venv.create("env", symlinks=True)
        self.site = Path(sysconfig.get_path("purelib", vars={"base": "env"}))
        files = distribution("torch", "2.13.0+cpu") | distribution("torchrec", "1.8.0")
        files |= distribution("fbgemm-gpu", "1.8.0") | {"fbgemm_gpu/__init__.py": "raise OSError('no libcuda')"}
        for name, text in files.items():
            (self.site / name).parent.mkdir(exist_ok=True)
            (self.site / name).write_text(text)
        for name, package in {"filelock": "filelock", "pip": "pip", "pyyaml": "yaml"}.items():
            (self.site / package).symlink_to(metadata.distribution(name).locate_file(package))
        Path("index").mkdir()
        for version in ("1.8.0", "1.9.0"):
            files = distribution("fbgemm-gpu-cpu", version) | {"fbgemm_gpu/__init__.py": "variant = 'cpu'"}
            with zipfile.ZipFile(f"index/fbgemm_gpu_cpu-{version}-py3-none-any.whl", "w") as wheel:
                for name, text in files.items():
                    wheel.writestr(name, text)
        self.cache = Path("the cache").absolute()
        self.variables = {"PYTHONPATH": str(ROOT), "RECBENCH_CACHE_DIR": str(self.cache), "PATH": os.environ["PATH"]}
        self.variables |= {"PIP_CONFIG_FILE": os.devnull, "PIP_NO_INDEX": "1", "PIP_FIND_LINKS": "index"}

    def start(self, *args, **variables):
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([Path("env/bin/python").absolute(), *args], env=self.variables | variables, **pipes)

    def run(self, *args, status=0, **variables):
        stdout, stderr = (process := self.start(*args, **variables)).communicate()
        assert process.returncode == status, stdout + stderr
        return stdout, stderr


@pytest.fixture
def env():
    return Environment()


@pytest.mark.parametrize("has_pip", [True, False])
def test_processes_that_start_together_fetch_once_and_leave_the_environment_alone(env, has_pip):
    if not has_pip:
        (env.site / "pip").unlink()
    before = sorted(Path("env").rglob("*"))
    results = [each.communicate() for each in [env.start("-c", f"{CHECK}\n{WHICH}", PIP_USER="1") for _ in range(3)]]
    assert [stdout for stdout, _ in results] == [STANDS_IN] * 3, results
    assert sum("Fetching fbgemm-gpu-cpu==1.8.0" in stderr for _, stderr in results) == 1
    assert sorted(Path("env").rglob("*")) == before
    assert env.run("-c", WHICH) == env.run("-c", f"{CHECK}\n{WHICH}", RECBENCH_OFFLINE="1") == (STANDS_IN, "")


def test_the_stand_in_follows_the_installed_version(env):
    env.run("-c", CHECK)
    for name, (old, new) in {"torch": ("2.13.0+cpu", "2.14.1"), "fbgemm_gpu": ("1.8.0", "1.9.0")}.items():
        file = env.site / f"{name}-{old}.dist-info/METADATA"
        file.write_text(file.read_text().replace(old, new))
        if name == "torch":
            assert "pip install 'torchrec==1.9.*' 'fbgemm-gpu==1.9.*'" in env.run("-c", CHECK, status=1)[1]
    assert env.run("-c", f"{CHECK}\n{WHICH}")[0] == STANDS_IN.replace("1.8.0", "1.9.0")


def test_the_library_fetches_nothing_and_gives_the_fix(env):
    env.run("-c", "import recbench, importlib.util; assert importlib.util.find_spec('fbgemm_gpu')")
    error = env.run("-c", WHICH, status=1)[1].splitlines()[-1]
    assert "recbench doctor --fetch" in error
    assert error.endswith("pip install --no-deps fbgemm-gpu-cpu==1.8.0")
    env.run("-m", "recbench", "--help")
    assert not env.cache.exists()


def test_offline_nothing_is_fetched_and_the_fix_works_as_printed(env):
    stderr = env.run("-m", "recbench", "fit", status=2, RECBENCH_OFFLINE="1")[1]
    assert "RECBENCH_OFFLINE forbids" in stderr
    assert not env.cache.exists()
    subprocess.run(re.search("run: (.*)", stderr)[1], shell=True, env=env.variables, check=True)
    assert env.run("-c", f"{CHECK}\n{WHICH}", RECBENCH_OFFLINE="1") == (STANDS_IN, "")


def test_a_failed_or_killed_fetch_leaves_nothing_that_is_used(env):
    stderr = env.run("-m", "recbench", "fit", status=2, PIP_FIND_LINKS="env")[1]
    assert "No matching distribution" in stderr
    assert "Traceback" not in stderr
    assert not list(env.cache.glob("fbgemm/*/"))
    folder = Path(re.search(r"into (.*)\. The", stderr)[1])
    Path(f"{folder}.draft-killed/build/fbgemm_gpu").mkdir(parents=True)
    assert env.run("-c", f"{CHECK}\n{WHICH}")[0] == STANDS_IN
    assert list(env.cache.glob("fbgemm/*/")) == [folder]


def test_a_cache_that_cannot_be_written_is_named(env):
    env.cache.write_text("a file")
    assert "Set RECBENCH_CACHE_DIR" in env.run("-m", "recbench", "fit", status=2)[1]


def test_a_build_that_the_user_put_first_is_left_in_its_place(env):
    env.run("-c", CHECK)
    Path("own/fbgemm_gpu").mkdir(parents=True)
    Path("own/fbgemm_gpu/__init__.py").write_text("variant = 'own'")
    assert env.run("-c", WHICH, PYTHONPATH=f"{ROOT}:own")[0].startswith("own ")


def test_the_doctor_works_without_torch_and_mlflow_and_fetches_only_if_asked(env):
    (env.site / "filelock").rename("filelock.away")
    (env.site / "torch.py").write_text("import os; os.abort()")
    stdout, stderr = env.run("-m", "recbench", "doctor", status=1)
    assert re.search(r"note +fbgemm .* first run will fetch.*\n.* recbench doctor --fetch", stdout)
    assert re.search(r"problem imports +torch cannot be imported: Aborted\n.*--no-deps torch==2.13.0\n", stdout)
    assert re.search(r"problem store .*No module named 'filelock'\n.*Install the package", stdout)
    assert stderr == ""
    assert not env.cache.exists()
    Path("filelock.away").rename(env.site / "filelock")
    stdout, _ = env.run("-m", "recbench", "doctor", "--fetch", status=1)
    assert re.search(r"ok +fbgemm .* in .*the cache", stdout)
    assert re.search(r"problem store .*No module named 'mlflow'\n.*-m pip install mlflow", stdout)

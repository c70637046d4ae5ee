import fcntl
import gc
import json
import os
import shutil
import signal
import subprocess
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

# Before the imports that read them.
os.environ.update(MLFLOW_DISABLE_TELEMETRY="true", RECBENCH_OFFLINE="1", OMP_NUM_THREADS="1")
os.environ["PYTHONUNBUFFERED"] = "1"  # As a study sets it for its command, which could otherwise not start warm.
os.environ["OMP_WAIT_POLICY"] = "passive"  # The same goes for its fork server.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each process that a test starts would compile recbench.

import pytest
import store_template
import torch
import warm
from hypothesis import settings

from recbench.tracking.store import MlflowStore

# The workers take whole files, so that a module's fixtures are built once. These go first, so that both end together.
LONGEST_FILES = ("survival", "nodes", "cli", "parallel", "builds", "ranks", "docs", "commands", "failures", "explain")
MARKERS = {
    "cold": (warm.COLD, "its processes start as a user's do, and are not forked by tests/warm.py"),
    "real_migration": (store_template.REAL_MIGRATION, "MLflow creates its stores, which are not copies of a template"),
}

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_configure(config):
    for name, (_, meaning) in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    # A test run started in the background ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    store_template.install()
    if not torch.cuda.is_available():  # With a GPU, importing the libraries starts CUDA, which does not survive a fork.
        os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.
        # A study's reaper would wait for its own zygote, which ignores SIGTERM.
        os.environ[warm.CONSTANTS] = json.dumps({"recbench.runner.reaper": {"_SECONDS_TO_STOP": 0.3}})
        warm.install()


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if "quick_interpreter" in item.fixturenames:  # It runs Triton's kernels, on the GPU if there is one.
            item.add_marker(pytest.mark.gpu(optional=True))
    # Tests that download gigabytes run only if `-m` names them.
    if "install" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("install")])
        items[:] = [item for item in items if not item.get_closest_marker("install")]
    places = {f"test_{name}": place for place, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: (needs_the_gpu_alone(item), places.get(item.path.stem, len(places))))


def needs_the_gpu_alone(item):
    return torch.cuda.is_available() and any(mark.kwargs.get("alone") for mark in item.iter_markers("gpu"))


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item):
    """Workers share the GPU, except with a test that judges its timings or takes most of its memory."""
    if not torch.cuda.is_available() or not item.get_closest_marker("gpu"):
        return (yield)
    with Path(tempfile.gettempdir(), f"recbench-tests-gpu-{os.getuid()}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX if needs_the_gpu_alone(item) else fcntl.LOCK_SH)
        try:
            return (yield)
        finally:
            if torch.cuda.memory_reserved() > 2**30:
                gc.collect()
                torch.cuda.empty_cache()
            fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would not do it, while a forked loader worker lives.


def pytest_runtest_setup(item):
    if not torch.cuda.is_available() and any(not mark.kwargs.get("optional") for mark in item.iter_markers("gpu")):
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    """For fixtures that outlive a test."""
    os.environ["RECBENCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolation(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working directory, cache and MLflow store, and leaves no process group behind."""
    monkeypatch.chdir(tmp_path)
    marked = request.node.get_closest_marker
    with patch.dict(os.environ):  # Lightning's launcher writes to it.
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ["RECBENCH_CACHE_DIR"] = str(tmp_path_factory.getbasetemp() / "caches" / tmp_path.name)
        os.environ |= {variable: "1" for name, (variable, _) in MARKERS.items() if marked(name)}
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture
def injected_clock(request, monkeypatch):
    """Only a sleep moves the host's clock, and it takes no time. A GPU's clock cannot be set, so there it is real."""
    if "device" in request.fixturenames and request.getfixturevalue("device") == "cuda":
        return
    now = [1e6]

    def sleep(seconds):
        now[0] += seconds + 1e-6  # Rounding must not make it shorter.

    monkeypatch.setattr(time, "sleep", sleep)
    for name in ("perf_counter", "time"):
        monkeypatch.setattr(time, name, lambda: now[0])


@pytest.fixture
def one_core():
    """For this thread, and the processes that it starts cold."""
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    yield
    os.sched_setaffinity(0, cores)


@pytest.fixture(scope="session")
def store_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowStore(f"sqlite:///{path}")
    return path


@pytest.fixture
def empty_store(store_file, tmp_path):
    """For a test that needs the store to be there already, or whose processes start cold."""
    (tmp_path / "mlruns").mkdir()
    shutil.copy(store_file, tmp_path / "mlruns")


@pytest.fixture
def read_only(tmp_path):
    """Makes a folder so by a mount, as permissions do not stop root."""
    mounted = []

    def mount(name):
        (folder := tmp_path / name).mkdir(parents=True, exist_ok=True)
        if subprocess.run(["mount", "--bind", "-o", "ro", folder, folder], capture_output=True).returncode:
            pytest.skip("needs the right to mount")
        mounted.append(folder)

    yield mount
    for folder in mounted:
        subprocess.run(["umount", "--lazy", folder], check=True)


@pytest.fixture
def frequent_pushes(monkeypatch):
    """The uploader of a live run pushes at once, and often."""
    monkeypatch.setenv(warm.CONSTANTS, json.dumps({"recbench.tracking.uploader": {"_SECONDS_BETWEEN_PUSHES": 0.5}}))

import os
import shutil
from unittest.mock import patch

import pytest
import torch
from hypothesis import settings

from recbench.tracking.store import MlflowStore

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ["RECBENCH_OFFLINE"] = "1"
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Read when Triton is first imported.

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(config, items):
    """Tests that download gigabytes run only if `-m` names them."""
    if "install" not in config.option.markexpr:
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("install")])
        items[:] = [item for item in items if not item.get_closest_marker("install")]


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="session")
def session_cache(tmp_path_factory):
    """For fixtures that outlive a test."""
    os.environ["RECBENCH_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def isolation(tmp_path, tmp_path_factory, monkeypatch):
    """Each test has its own working directory, cache and MLflow store, and leaves no process group behind."""
    monkeypatch.chdir(tmp_path)
    with patch.dict(os.environ):  # Lightning's launcher writes to it.
        os.environ.pop("MLFLOW_TRACKING_URI", None)
        os.environ["RECBENCH_CACHE_DIR"] = str(tmp_path_factory.getbasetemp() / "caches" / tmp_path.name)
        yield
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


@pytest.fixture(scope="session")
def store_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("store") / "mlflow.db"
    MlflowStore(f"sqlite:///{path}")
    return path


@pytest.fixture
def empty_store(store_file, tmp_path):
    """A copy, as creating one takes seconds."""
    (tmp_path / "mlruns").mkdir()
    shutil.copy(store_file, tmp_path / "mlruns")

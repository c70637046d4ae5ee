"""What several test files share."""

import os
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from lightning.pytorch import Callback, Trainer, seed_everything

from recbench import PerfCallback, Recorder
from recbench.supervisor.session import StudySession
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import Spool, StepReader
from recbench.tracking.store import MlflowStore
from recbench.tracking.summary import to_frame
from recbench.training import ShardedStrategy

ROOT = Path(__file__).parents[1]
QUIET = {"enable_progress_bar": False, "enable_model_summary": False}
# On a GPU that others share, events are recorded late and kernels take longer.
on_an_idle_device = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu(alone=True))])


def make_trainer(device="cpu", **settings):
    defaults = {
        "devices": 1,
        "max_epochs": 1,
        "logger": False,
        "enable_checkpointing": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(accelerator=device, **(QUIET | defaults | settings))


def fit(module, data, device="cpu", callbacks=(), ckpt_path=None, strategy=None, **settings):
    """Train a RecModule. Returns the trainer and this rank's losses."""
    seed_everything(0, verbose=False)
    losses = Losses()
    trainer = make_trainer(device, strategy=strategy or ShardedStrategy(), callbacks=[losses, *callbacks], **settings)
    trainer.fit(module, data, ckpt_path=ckpt_path)
    return trainer, losses.values


class Losses(Callback):
    def __init__(self):
        self.values = []

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        self.values.append(outputs["loss"].item())


def assert_same_losses(actual, expected, device):
    # Atomic additions make a GPU's sums vary in their last bits.
    assert actual == (expected if device == "cpu" else pytest.approx(expected, rel=1e-3))


def spooling_callback(spool=None, **settings):
    """A PerfCallback that leaves its rows in a spool, for tests that are not about the upload."""
    return PerfCallback(**settings).with_session(StudySession(spool or Spool.new(tracking_uri())))


def spooling_recorder(spool=None, **settings):
    recorder = Recorder(**settings)
    recorder.session = StudySession(spool or Spool.new(tracking_uri()))
    return recorder


def spool_of(callback):
    return callback.session.spool


def spooled_rows(callback, rank=0):
    return to_frame(StepReader(spool_of(callback).steps_file(rank)).read_new())


def stored_runs(experiment):
    """Oldest first."""
    client = MlflowStore(tracking_uri()).client
    found = client.get_experiment_by_name(experiment)
    return client.search_runs([found.experiment_id], order_by=["start_time"]) if found else []


def artifact(run, name):
    return Path(run.info.artifact_uri.removeprefix("file://")) / name


def stored_rows(run):
    return pd.read_parquet(artifact(run, "steps.parquet"))


def child_environment():
    """Children import recbench from this tree, and plug-ins from the tests."""
    paths = [str(ROOT), str(ROOT / "tests"), *filter(None, [os.environ.get("PYTHONPATH")])]
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def start(*args):
    command = [sys.executable, "-m", "recbench", *map(str, args)]
    return subprocess.Popen(command, env=child_environment(), stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def recbench(*args, status=0):
    process = start(*args)
    stdout, stderr = process.communicate()
    assert process.returncode == status, stderr
    return stdout, stderr

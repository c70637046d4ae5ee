"""PerfCallback in the kinds of Lightning project that are not like ours."""

import subprocess
import sys
import time
from dataclasses import dataclass

import pytest
import torch
from helpers import ROOT, child_environment, make_trainer, stored_rows, stored_runs
from lightning.pytorch import LightningDataModule
from lightning.pytorch.demos import BoringModel
from lightning.pytorch.strategies import SingleDeviceStrategy
from lightning.pytorch.tuner import Tuner
from test_callback import PAUSE_MS, Plain, batches, pause, record
from torch.utils.data import DataLoader
from torchrec import JaggedTensor, KeyedJaggedTensor

from recbench import PerfCallback
from recbench.monitor.batch_size import batch_size
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.summary import across_ranks, summarize


@pytest.mark.slow
def test_a_project_may_have_only_the_older_import_name(empty_store):
    script = """if True:
        import sys
        sys.modules["lightning"] = None
        from recbench import PerfCallback
        import pytorch_lightning as pl
        from pytorch_lightning.demos import BoringModel
        assert issubclass(PerfCallback, pl.Callback)
        pl.Trainer(max_steps=3, logger=False, devices=1, callbacks=[PerfCallback("older")]).fit(BoringModel())
    """
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
    assert len(stored_rows(stored_runs("older")[0])) == 3


class SpawningData(LightningDataModule):
    def collate(self, rows):
        """A bound method, so a worker is sent the data module, and with it the Trainer."""
        return torch.stack(rows)

    def train_dataloader(self):
        return DataLoader(
            torch.randn(8, 32), 4, collate_fn=self.collate, num_workers=1, multiprocessing_context="spawn"
        )


@pytest.mark.slow
def test_a_spawned_loader_worker_can_be_sent_the_trainer(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "tests")
    make_trainer(callbacks=[PerfCallback("mine")], max_epochs=2, limit_val_batches=0).fit(
        BoringModel(), datamodule=SpawningData()
    )
    (run,) = stored_runs("mine")
    assert (run.info.status, stored_rows(run).samples.tolist()) == ("FINISHED", [4] * 4)


@pytest.mark.usefixtures("frequent_pushes")
def test_the_tuner_leaves_no_run():
    class Tuned(Plain):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return DataLoader(torch.randn(16, 4), self.batch_size)

    module, trainer = Tuned(), make_trainer(callbacks=[PerfCallback("mine")])
    Tuner(trainer).lr_find(module, num_training=3)
    Tuner(trainer).scale_batch_size(module, max_trials=1, steps_per_trial=1)
    assert not stored_runs("mine")
    trainer.fit(module)
    (run,) = stored_runs("mine")
    assert stored_rows(run).samples.sum() == 16
    assert not list(spool_root(tracking_uri()).iterdir())


class Hookless:
    """As DeepSpeed's ZeRO optimizer: no torch Optimizer, and it has more to do after the one within has stepped."""

    def __init__(self, inner):
        self._inner = inner
        self.param_groups, self.state, self.defaults = inner.param_groups, inner.state, inner.defaults
        self.zero_grad, self.state_dict, self.load_state_dict = inner.zero_grad, inner.state_dict, inner.load_state_dict

    def step(self, closure):
        loss = self._inner.step(closure)
        pause()
        return loss


@pytest.mark.usefixtures("injected_clock")
def test_an_optimizer_without_hooks_is_timed_to_the_batchs_end():
    class Wrapping(SingleDeviceStrategy):
        def setup_optimizers(self, trainer):
            super().setup_optimizers(trainer)
            self.optimizers = [Hookless(*self.optimizers)]

    assert record(Plain(), strategy=Wrapping("cpu")).optimizer_ms.round().tolist() == [PAUSE_MS] * 8


@pytest.mark.usefixtures("injected_clock")
def test_with_accumulation_the_phases_add_up_to_the_step():
    class Slow(Plain):
        def on_before_optimizer_step(self, optimizer):
            time.sleep(0.04)

    rows = record(Slow(every_step=lambda _: time.sleep(0.01)), loader=batches(10), accumulate_grad_batches=2)
    summary = summarize(across_ranks(rows), 1, None)
    means = [round(summary[f"{phase}_ms.mean"]) for phase in ("forward", "backward", "optimizer", "step")]
    assert means == [10, 0, 20, 30]


def test_accumulation_is_a_param():
    make_trainer(callbacks=[PerfCallback("mine")], accumulate_grad_batches=4).fit(Plain(), batches())
    assert stored_runs("mine")[0].data.params["trainer.accumulate_grad_batches"] == "4"


@dataclass
class Batch:
    dense: torch.Tensor
    sparse: KeyedJaggedTensor


class Attributes(dict):
    __getattr__ = dict.get


def holding_itself():
    batch = [torch.ones(8)]
    batch.append(batch)
    return batch


def keyed(samples):
    return KeyedJaggedTensor(["a", "b"], torch.arange(6 * samples), lengths=torch.full((2 * samples,), 3))


@pytest.mark.parametrize(
    ("batch", "size"),
    [
        ({"features": {"dense": torch.ones(8, 4)}, "labels": [torch.ones(8)], "epoch": torch.tensor(1)}, 8),
        ({"features": {"dense": torch.ones(8, 4)}, "task_weights": torch.ones(3)}, None),
        (Batch(torch.ones(8, 4), keyed(8)), 8),
        ((keyed(8), torch.ones(3)), None),
        (JaggedTensor(torch.ones(20), offsets=torch.tensor([0, 5, 20])), 2),
        (
            KeyedJaggedTensor(
                ["a", "b"], torch.ones(3), lengths=torch.ones(3).int(), stride_per_key_per_rank=[[1], [2]]
            ),
            None,
        ),
        (torch.nested.nested_tensor([torch.ones(5), torch.ones(15)], layout=torch.jagged), 2),
        ((torch.ones(20), torch.tensor([0, 5, 20])), None),
        ((torch.ones(100), [[1, 2]] * 100), 100),
        ("text", None),
        ([Attributes(dense=torch.ones(8))], 8),
        (holding_itself(), None),
    ],
)
def test_a_batchs_size_is_right_or_absent(batch, size):
    assert batch_size(batch) == size


@pytest.mark.parametrize(
    ("collate", "samples"),
    [(torch.stack, [4, 4, 2]), (torch.cat, None), (lambda rows: torch.stack(rows, dim=1), None)],
    ids=["by sample", "packed tokens", "time first"],
)
def test_a_first_dimension_that_the_loader_contradicts_is_no_count_of_samples(collate, samples):
    rows = record(Plain(), loader=DataLoader(torch.randn(10, 7, 4), 4, collate_fn=collate))
    assert (rows.samples.tolist() if "samples" in rows else None) == samples

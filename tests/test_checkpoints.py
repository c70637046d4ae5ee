"""`fit --ckpt_path` goes on as if the run had never stopped."""

import shutil
from pathlib import Path

import pytest
import tiny
import torch
from helpers import ROOT, assert_same_losses, fit, make_trainer
from lightning.pytorch.callbacks import ModelCheckpoint

from recbench.embeddings import TableOptimizer
from recbench.errors import UsageError
from recbench.training import ShardedStrategy

PIPELINES = ["base", "sparse_dist"]
SAMPLE = ROOT / "tests/samples/v1/checkpoint"


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_a_checkpoint_continues_like_an_unbroken_run(kind, pipeline, device):
    def run(**settings):
        optimizer = TableOptimizer("adam" if device == "cuda" else "rowwise_adagrad")
        rows = 33 if kind == "dlrm" else 80  # Few enough to evict.
        module = tiny.module(kind, True, rows, pipeline=pipeline, table_optimizer=optimizer)
        return fit(module, tiny.data(kind), device, max_epochs=2, **settings)[1]

    saver = ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1)
    unbroken = run(callbacks=[saver], enable_checkpointing=True)
    for step in (4, 6):  # Within an epoch, and at its end.
        assert_same_losses(run(ckpt_path=f"step={step}.ckpt"), unbroken[step:], device)


def test_a_checkpoint_gives_the_same_quality_and_refuses_another_model():
    trainer, _ = fit(tiny.module("dlrm", dynamic=True), tiny.data("dlrm"))
    for _ in range(2):
        trainer.save_checkpoint("saved")
    assert [path.name for path in Path().iterdir()] == ["saved"]

    def validate(module):
        return make_trainer(strategy=ShardedStrategy()).validate(module, tiny.data("dlrm"), "saved", verbose=False)[0]

    assert validate(tiny.module("dlrm", dynamic=True)) == {
        name: value.item() for name, value in trainer.callback_metrics.items()
    }
    with pytest.raises(UsageError, match="dynamic and offloaded tables of saved"):
        validate(tiny.module("dlrm"))
    with pytest.raises(UsageError, match="Cannot load the tables"):
        validate(tiny.module("dlrm", dynamic=True, rows=8))


@pytest.mark.parametrize("validation", [{}, {"val_check_interval": 2}, {"limit_val_batches": 0}], ids=str)
def test_a_run_that_max_steps_ended_goes_on_within_its_epoch(validation, tmp_path, device):
    def run(**settings):
        module, data = tiny.paper_module(pipeline="sparse_dist"), tiny.log(tmp_path / "log.csv", tiny.histories())
        return fit(module, data, device, max_epochs=2, **validation, **settings)

    unbroken = run()[1]
    assert len(unbroken) == 12
    for step in (1, 4, 5, 6, 8):
        trainer, first = run(max_steps=step, enable_checkpointing=True, default_root_dir=str(step))
        trainer.save_checkpoint(after := f"{step}/after")
        for path in filter(None, [trainer.checkpoint_callback.best_model_path, after]):
            saved_at = torch.load(Path(path, "trainer.pt"))["global_step"]
            assert_same_losses(first[:saved_at] + run(ckpt_path=path)[1], unbroken, device)


def test_a_resumed_run_does_not_make_the_batches_that_it_skips():
    class Counted(tiny.SyntheticClicks):
        def batch(self, split, epoch, index):
            made.append(index)
            return super().batch(split, epoch, index)

    made = []
    fit(tiny.module("dlrm"), tiny.data("dlrm", eval_batches=0), max_steps=4)[0].save_checkpoint("saved")
    fit(tiny.module("dlrm"), tiny.data("dlrm", Counted, eval_batches=0), ckpt_path="saved")
    assert set(made) - {0} == {4, 5}  # The planner looks at the first.


def sample_run(**settings):
    """It has a dynamic table that has evicted, and one of FBGEMM's."""
    data = tiny.data("dlrm", eval_batches=0)
    return fit(tiny.module("dlrm", dynamic=True, rows=33), data, **settings)


def test_a_checkpoint_of_format_1_goes_on_with_the_losses_that_it_had():
    assert sample_run(ckpt_path=SAMPLE)[1] == pytest.approx([0.701588, 0.613886, 0.669928], rel=1e-4)


def test_a_checkpoint_of_a_later_format_is_refused():
    path = shutil.copytree(SAMPLE, "later") + "/trainer.pt"
    content = torch.load(path)
    content["recbench"]["format_version"] += 1000
    torch.save(content, path)
    with pytest.raises(UsageError, match="newer recbench"):
        sample_run(ckpt_path="later")

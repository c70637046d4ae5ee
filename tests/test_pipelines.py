"""The fused and the semi-synchronous pipeline, and a user's own."""

import json
from functools import partial

import pipeline_jobs
import pytest
import torch
from helpers import artifact, recbench, spooled_rows, spooling_callback, stored_runs
from launching import write
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from made_up import call
from pipeline_jobs import TABLES, run, stale_losses
from test_cli import dlrm_config
from test_experiment_files import dry_run
from test_ranks import launch, mean_losses
from torchrec.distributed.train_pipeline import train_pipelines as torchrec

from recbench.errors import UsageError
from recbench.training import BasePipeline, SemiSyncPipeline
from recbench.training.pipelines import LeanPipeline

pytestmark = pytest.mark.filterwarnings("ignore:The semi-synchronous", "ignore:You're resuming")
close = partial(pytest.approx, rel=1e-4)


class LateLoading(torchrec.TrainPipelineSparseDist):
    def __init__(self, model, optimizer, device, late: bool = True):
        super().__init__(model, optimizer, device, enqueue_batch_after_forward=late)


class Doubling(torchrec.TrainPipeline):
    warning = "It doubles the gradients."

    def __init__(self, model, optimizer, device):
        self.model, self.optimizer, self.device = model, optimizer, device

    def progress(self, batches):
        self.optimizer.zero_grad()
        loss, result = self.model(next(batches).to(self.device))
        (2 * loss).backward()
        self.optimizer.step()
        return result


class Forgetful(BasePipeline):
    def _backward(self, loss):
        pass


@pytest.mark.parametrize("kind", ["dlrm", "ranking"])
def test_the_fused_pipeline_keeps_the_losses(kind, device):
    plain = run(kind, "base", device)[1]
    for table in TABLES:
        module, losses = run(kind, "fused_sparse_dist", device, table, own={"inplace_copy": device == "cuda"})
        assert losses == close(plain)
        assert not module.kernels()["not_pipelined"]
    accumulated = [run(kind, name, device, accumulate_grad_batches=2)[1] for name in ("base", "fused_sparse_dist")]
    assert accumulated[1] == close(accumulated[0])


@pytest.mark.parametrize(("kind", "optimizer"), [("dlrm", "adam"), ("ranking", "adagrad")])
def test_semi_sync_trains_on_rows_that_are_one_step_stale(kind, optimizer, device):
    stale = stale_losses(kind, device, optimizer)
    assert stale != pytest.approx(run(kind, "base", device, optimizer=optimizer)[1], rel=3e-4)
    for table in TABLES:
        own = {"inplace_copy": (device, table) == ("cuda", "host")}
        assert run(kind, "semi_sync", device, table, optimizer, own)[1] == close(stale)


def test_semi_sync_starts_at_a_step_of_the_whole_run(device):
    losses = run("dlrm", partial(SemiSyncPipeline, start_batch=8), device, "dynamic")[1]
    assert losses == close(stale_losses("dlrm", device, start=8))
    assert losses != close(stale_losses("dlrm", device))


def test_semi_sync_counts_each_batch_in_its_own_row_and_says_that_it_is_stale(device):
    rows = {}
    for name in ("base", "semi_sync"):
        module, _ = run("dlrm", name, device, "dynamic", callbacks=[perf := spooling_callback(warmup_steps=0)])
        rows[name] = spooled_rows(perf)
    assert rows["semi_sync"].filter(like="table/").equals(rows["base"].filter(like="table/"))
    assert (rows["semi_sync"][["forward_ms", "backward_ms", "optimizer_ms"]] > 0).all(axis=None)
    assert module.kernels()["stale_steps"] == 1
    with pytest.warns(UserWarning, match="its losses and its quality differ"):
        run("dlrm", "semi_sync", device, max_steps=1)


@pytest.mark.parametrize("table", ["dynamic", "cached"])
def test_a_semi_sync_checkpoint_holds_the_rows_of_its_step(table, device, tmp_path):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=4, save_top_k=-1)
    saving = run("dlrm", "semi_sync", device, table, "adam", callbacks=[saver], enable_checkpointing=True)[1]
    assert saving == close(stale_losses("dlrm", device, "adam"))

    class FreshAfterResuming(pipeline_jobs.StaleRows):
        def on_train_batch_start(self, trainer, module, batch, index):
            super().on_train_batch_start(trainer, module, batch, index * (trainer.global_step != 4))

    expected = run("dlrm", "base", device, "replicated", "adam", callbacks=[FreshAfterResuming()])[1]
    assert run("dlrm", "semi_sync", device, table, "adam", ckpt_path=tmp_path / "step=4.ckpt")[1] == close(expected[4:])


def test_two_ranks_train_like_one(device, tmp_path):
    found = launch(device, 2, tmp_path, gpu=device == "cuda", script=pipeline_jobs.__file__)
    for kind in ("dlrm", "ranking"):
        assert mean_losses(found, (kind, "fused_sparse_dist")) == close(run(kind, "base", device)[1])
        assert mean_losses(found, (kind, "semi_sync")) == close(stale_losses(kind, device))


@pytest.mark.parametrize(
    "pipeline",
    [
        LateLoading,
        LeanPipeline,
        torchrec.TrainPipelineBase,
        torchrec.TrainPipelineFusedSparseDist,
        torchrec.TrainPipelineSemiSync,  # It starts at step 900.
    ],
)
def test_a_class_trains_and_is_named(pipeline, device):
    module, losses = run("dlrm", pipeline, device, "dynamic")
    assert losses == close(run("dlrm", "base", device)[1])
    assert module.kernels()["pipeline"] == f"{pipeline.__module__}.{pipeline.__name__}"


def test_a_users_own_progress_goes_through_lightning():
    class Watches(Callback):
        def __init__(self):
            self.differentiated = []

        def on_before_backward(self, trainer, module, loss):
            self.differentiated.append(loss.item())

    with pytest.warns(UserWarning, match="It doubles"):
        module, losses = run("dlrm", Doubling, callbacks=[watches := Watches()])
    assert watches.differentiated == [2 * loss for loss in losses]
    assert module.kernels()["warning"] == Doubling.warning


@pytest.mark.parametrize(
    ("pipeline", "training", "words"),
    [
        ("semisync", {}, "no pipeline 'semisync'.*semi_sync"),
        ("semi_sync", {"accumulate_grad_batches": 2}, r"Remove trainer\.accumulate_grad_batches"),
        (partial(torchrec.TrainPipelineSemiSync, stash_gradients=True), {}, "stash_gradients leaves out"),
        (torchrec.TrainPipelinePT2, {}, r"Use model\.compile"),
        (torchrec.EvalPipelineSparseDist, {}, "does not train"),
        (torchrec.StagedTrainPipeline, {}, "cannot be built from a model"),
        (torchrec.PrefetchTrainPipelineSparseDist, {}, "Use prefetch"),
        (partial(torchrec.TrainPipelineSparseDist, execute_all_batches=False), {}, "stopped before the epoch's last"),
        (None, {}, "no pipeline None"),
        (Forgetful, {}, r"Forgetful\.progress must .* call backward\(\) once"),
    ],
)
def test_what_cannot_train_as_asked_is_refused(pipeline, training, words):
    with pytest.raises(UsageError, match=words):
        run("dlrm", pipeline, **training)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("semisync", "no pipeline 'semisync'. Did you mean 'semi_sync'"),
        ({"class_path": "semi_sync"}, "Give its class, SemiSyncPipeline, as class_path"),
        ({"class_path": "test_pipelines.LateLoading", "init_args": {"lat": False}}, "'lat'.*Did you mean 'late'"),
    ],
)
def test_a_mistake_in_the_config_is_named(setting, words):
    with pytest.raises(UsageError, match=words):
        dry_run("dlrm", "base", {"model.pipeline": setting})


def test_flags_choose_a_class_and_its_arguments():
    cli = dry_run("dlrm", "base", flags=["--model.pipeline=test_pipelines.LateLoading", "--model.pipeline.late=false"])
    built = cli.model._own_pipeline(None, None, torch.device("cpu"))
    assert (type(built), built._enqueue_batch_after_forward) == (LateLoading, False)


@pytest.mark.slow
def test_a_study_warns_of_the_stale_variant(capsys):
    late = {"model.pipeline": {"class_path": "SemiSyncPipeline", "init_args": {"start_batch": 2}}}
    study = {"base": dlrm_config(), "repeats": 1, "variants": {"plain": {}, "stale": late}}
    recbench("run", write("study.yaml", study))
    kernels = {run.info.run_name: json.loads(artifact(run, "kernels.json").read_text()) for run in stored_runs("study")}
    assert {name: each.get("start_batch") for name, each in kernels.items()} == {"plain": None, "stale": 2}
    for command in (["compare", "study"], ["explain", "study/stale"]):
        shown = call(capsys, *command)
        assert "semi-synchronous pipeline reads" in " ".join((shown.out + shown.err).split())

import gc

import pytest
import tiny
import torch
from helpers import assert_same_losses, fit, make_trainer, on_an_idle_device, spooled_rows, spooling_callback
from lightning.pytorch import Callback

from recbench.data import Distribution, SyntheticClicks
from recbench.kernels import ReferenceAttention, TritonAttention
from recbench.training import DenseOptimizer, ShardedStrategy

PIPELINES = ["base", "sparse_dist"]


class TrainedBatches(Callback):
    """Notes each batch that really goes through the model in training."""

    def __init__(self):
        self.seen = []

    def on_train_start(self, trainer, module):
        module.recommender.model.bottom.register_forward_pre_hook(self.note)

    def note(self, bottom, inputs):
        if bottom.training:
            self.seen.append(inputs[0].tolist())


@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize(
    ("loader", "settings", "steps"),
    [
        ({}, {}, [6, 6, 6]),
        ({"workers": 2}, {"val_check_interval": 2, "num_sanity_val_steps": 1}, [6, 6, 6]),
        ({"workers": 1, "persistent_workers": False}, {"val_check_interval": 5}, [6, 6, 6]),
        ({"workers": 1}, {"limit_train_batches": 4, "max_steps": 9}, [4, 4, 1]),
        ({"batches": 1}, {}, [1, 1, 1]),
    ],
)
def test_every_batch_is_trained_exactly_once(pipeline, loader, settings, steps, device):
    data, trained = tiny.data("dlrm", **loader), TrainedBatches()
    trainer, _ = fit(tiny.module("dlrm", pipeline=pipeline), data, device, [trained], max_epochs=3, **settings)
    positions = [(epoch, index) for epoch, count in enumerate(steps) for index in range(count)]
    assert trained.seen == [data.batch("train", *position).dense.tolist() for position in positions]
    assert trainer.global_step == sum(steps)


class CollectingClicks(SyntheticClicks):
    def batch(self, *position):
        if torch.utils.data.get_worker_info():
            gc.collect()
        return super().batch(*position)


@pytest.mark.gpu
def test_a_worker_survives_the_gpu_garbage_that_it_inherits():
    gc.disable()
    try:
        cycle = [torch.ones(8, device="cuda"), torch.cuda.current_stream().record_event()]
        cycle[0].record_stream(torch.cuda.Stream())
        cycle.append(cycle)
        del cycle
        assert len(list(tiny.data("dlrm", CollectingClicks, workers=1).train_dataloader())) == 6
    finally:
        gc.enable()


@pytest.mark.timeout(120)
@pytest.mark.parametrize("loader", ["ours", "a user's own"])
def test_a_worker_survives_the_process_group_of_an_earlier_fit(loader, monkeypatch):
    monkeypatch.setattr("recbench.data.module._has_workers", False)  # As an earlier test may have had some.
    gc.disable()
    try:
        fit(tiny.module("dlrm"), tiny.data("dlrm"), "cpu")
        torch.distributed.destroy_process_group()
        if loader == "ours":
            batches = tiny.data("dlrm", CollectingClicks, workers=1).train_dataloader()
        else:
            torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
            batches = torch.utils.data.DataLoader(range(6), num_workers=1, collate_fn=lambda _: gc.collect())
        assert len(list(batches)) == 6
    finally:
        gc.enable()


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_seeds_and_pipelines_give_the_same_losses(kind, device):
    def losses(**settings):
        return fit(tiny.module(kind, **settings), tiny.data(kind), device, max_epochs=2, val_check_interval=4)[1]

    expected = losses()
    assert len(set(expected)) == 12
    for settings in [
        {},
        {"pipeline": "sparse_dist"},
        {"inplace_copy": True},
        {"pipeline": "sparse_dist", "inplace_copy": True},
    ]:
        assert_same_losses(losses(**settings), expected, device)


def test_inplace_copy_warns_that_a_cpu_has_no_copy():
    with pytest.warns(UserWarning, match="model.inplace_copy changes nothing on a CPU"):
        fit(tiny.module("dlrm", inplace_copy=True), tiny.data("dlrm"))


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_bf16_follows_float32(kind, device):
    def losses(precision):
        return fit(tiny.module(kind, dropout=0), tiny.data(kind), device, precision=precision)[1]

    narrow, wide = losses("bf16-mixed"), losses("32-true")
    assert narrow != wide
    assert narrow == pytest.approx(wide, rel=0.05)


@pytest.mark.parametrize("kind", ["ranking", "retrieval"])
def test_the_default_attention_trains_like_the_reference(kind, device):
    default, reference = (
        fit(tiny.module(kind, attention=attention), tiny.data(kind), device)[1]
        for attention in (None, ReferenceAttention())
    )
    assert default == pytest.approx(reference, rel=1e-3)


@pytest.mark.parametrize(("kind", "least_auc"), [("ranking", 0.6), ("dlrm", 0.8)])
def test_models_learn(kind, least_auc, device):
    module = tiny.module(kind, dynamic=True, optimizer=DenseOptimizer(lr=0.01))
    trainer, _ = fit(module, tiny.data(kind, batch_size=64, batches=40, eval_batches=8), device)
    assert trainer.callback_metrics["val/auc"] > least_auc
    assert trainer.callback_metrics["val/ne"] < 1


@pytest.mark.parametrize("pipeline", PIPELINES)
@on_an_idle_device
def test_a_slow_loader_shows_in_data_ms(pipeline, device):
    perf = spooling_callback()
    fit(tiny.module("dlrm", pipeline=pipeline), tiny.data("dlrm", tiny.SlowClicks, batches=8), device, [perf])
    rows = spooled_rows(perf)
    fetched_at = 4 - {"base": 1, "sparse_dist": 2}[pipeline]
    assert rows.index[rows.data_ms >= 500].tolist() == [fetched_at]
    slow = rows.loc[fetched_at]
    assert slow.forward_ms + slow.backward_ms + slow.optimizer_ms < slow.step_ms - 450


@pytest.mark.parametrize("pipeline", PIPELINES)
def test_work_is_that_of_the_batch_trained(pipeline, device):
    perf, data = spooling_callback(), tiny.data("ranking")
    _, losses = fit(tiny.module("ranking", pipeline=pipeline), data, device, [perf])
    rows = spooled_rows(perf)
    assert rows.tokens.tolist() == [2 * data.batch("train", 0, index).item_counts.sum() + 8 for index in range(6)]
    assert rows.samples.tolist() == [8] * 6
    assert rows.loss.tolist() == losses


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", ["ranking", "retrieval"])
def test_batches_without_items(kind, dynamic, device):
    data = tiny.data(kind)
    data.lengths, data.candidates = Distribution(max=0), data.candidates and Distribution(max=0)
    assert fit(tiny.module(kind, dynamic), data, device, limit_val_batches=0)[1] == [0] * 6


@pytest.mark.gpu
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_nothing_from_the_lookup_to_the_steps_end_waits_for_the_gpu(kind):
    class ForbidSyncs(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            if index == 2:
                module.recommender.model.register_forward_pre_hook(lambda *_: torch.cuda.set_sync_debug_mode("error"))

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

        on_exception = on_train_batch_end

    perf = spooling_callback()
    trainer = make_trainer("cuda", strategy=ShardedStrategy(), callbacks=[perf, ForbidSyncs()], precision="bf16-mixed")
    module = tiny.module(kind) if kind == "dlrm" else tiny.module(kind, attention=TritonAttention())
    trainer.fit(module, tiny.data(kind, eval_batches=0))
    assert len(spooled_rows(perf)) == 6

import pytest
import tiny
import torch
from helpers import make_trainer, spooled_rows, spooling_callback
from lightning.pytorch import Callback
from torch.profiler import ProfilerActivity, profile
from torchrec.distributed.dist_data import KJTAllToAll

from recbench.errors import UsageError
from recbench.micro.idle import IdleShare
from recbench.training import ShardedStrategy

WARMUP, STEPS = 4, 12
CACHED = {"placement": "cached", "cache_share": 0.5}


class Waits(Callback):
    """The calls after the warm-up that wait for a stream to empty, and the copies from or to pageable memory."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == WARMUP:
            self.profiler = profile(activities=[ProfilerActivity.CPU, ProfilerActivity.CUDA])
            self.profiler.start()

    def on_train_batch_end(self, trainer, module, outputs, batch, index):
        if index == STEPS - 2:
            self.profiler.stop()
            events = self.profiler.events()
            assert any("Pinned -> Device" in event.name for event in events)
            # The profiler's own sync, as it stops, is of the whole device.
            assert sum(event.name == "cudaDeviceSynchronize" for event in events) <= 2
            self.found = [
                (event.name, event.cpu_parent and event.cpu_parent.name)
                for event in events
                if event.name == "cudaStreamSynchronize" or "Pageable" in event.name
            ]


class Reader(Callback):
    def on_after_backward(self, trainer, module):
        torch.ones(1).cuda(non_blocking=True).item()


def train(kind, callbacks, device="cuda", **settings):
    module = tiny.module(kind, **settings)
    trainer = make_trainer(
        device, strategy=ShardedStrategy(), callbacks=callbacks, precision="bf16-mixed", limit_val_batches=0
    )
    trainer.fit(module, tiny.data(kind, batches=STEPS))
    return module


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ranking", {}),
        ("ranking", {"pipeline": "sparse_dist", "recompute": "selective"}),
        ("ranking", {"pipeline": "prefetch", "table": CACHED, "recompute": "layer"}),
        ("retrieval", {"pipeline": "prefetch", "dynamic": True}),
        ("dlrm", {"pipeline": "sparse_dist"}),
    ],
    ids=str,
)
def test_a_step_on_one_rank_neither_waits_nor_compiles(kind, settings):
    waits, perf = Waits(), spooling_callback()
    train(kind, [waits, perf], **settings)
    assert waits.found == []
    steady = spooled_rows(perf)[WARMUP:]
    assert steady["compiles"].sum() == 0
    assert steady["malloc_retries"].sum() == 0


@pytest.mark.gpu
def test_a_planted_wait_is_found():
    waits = Waits()
    train("dlrm", [waits, Reader()])
    assert {"cudaStreamSynchronize", "Memcpy HtoD (Pageable -> Device)"} <= {name for name, _ in waits.found}


@pytest.mark.gpu(alone=True)
def test_a_tiny_model_leaves_the_gpu_mostly_idle():
    perf = spooling_callback()
    train("dlrm", [perf, IdleShare(start=WARMUP)])
    (share,) = spooled_rows(perf)["gpu_idle_share"].dropna()
    assert 0.3 < share < 1


def test_idle_share_is_refused_on_a_cpu():
    with pytest.raises(UsageError, match="one rank on a GPU"):
        train("dlrm", [IdleShare()], "cpu")


@pytest.mark.parametrize("kind", ["ranking", "dlrm"])
def test_one_rank_exchanges_no_ids_with_itself(kind):
    collections = train(kind, [], "cpu", pipeline="sparse_dist").recommender.tables.fused()
    routes = [route for collection in collections for route in collection._input_dists]
    assert routes
    assert not any(isinstance(part, KJTAllToAll) for route in routes for part in route.modules())

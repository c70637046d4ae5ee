import gc
import os
import subprocess
import sys
import time
from collections import deque
from dataclasses import dataclass, replace
from functools import cache
from itertools import islice
from types import SimpleNamespace

import psutil
import pytest
import tiny
import torch
from helpers import ROOT, make_trainer
from lightning.pytorch import seed_everything
from test_packing import contents, is_packed, own_batch

from recbench.data import ClickBatch, Distribution, FeatureGroup, SyntheticClicks
from recbench.errors import UsageError
from recbench.training import ShardedStrategy

pytestmark = [pytest.mark.timeout(120), pytest.mark.filterwarnings("ignore:This DataLoader will create")]

BATCHES = 30


def clicks(base=SyntheticClicks, **settings):
    features = {"bag": FeatureGroup(tiny.IDS, Distribution(3, 3), count=2)}
    return base(features, **{"batch_size": 8, "batches": BATCHES, "workers": 2} | settings)


def expected(data, epoch=0, start=0):
    return [contents(data.batch("train", epoch, index)) for index in range(start, data.batch_count("train"))]


def slot_of(batch, batches):
    """None if it lies in none."""
    slot = (batch.ids.values().untyped_storage().data_ptr() - batches._memory.ctypes.data) / batches._memory.shape[1]
    return slot if 0 <= slot < len(batches._memory) else None


class OwnFields(SyntheticClicks):
    def batch(self, split, epoch, index):
        return replace(own_batch(), note=f"batch {index}", scale=torch.tensor(index))


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("kind", ["fixed bags", "own fields", "dlrm", "ranking"])
def test_workers_give_the_sources_batches_packed_in_slots(kind, workers):
    base = {"fixed bags": SyntheticClicks, "own fields": OwnFields}.get(kind)
    data = clicks(base, workers=workers) if base else tiny.data(kind, batches=BATCHES, workers=workers)
    batches, held, found = iter(data.train_dataloader()), deque(maxlen=6), []
    for batch in batches:
        assert is_packed(batch)
        assert slot_of(batch, batches) is not None
        held.append(batch)
        found.append(contents(batch))
    assert found == expected(data)
    assert [contents(batch) for batch in held] == found[-6:]


@pytest.mark.parametrize("persistent", [True, False])
def test_what_a_consumer_keeps_is_never_overwritten(persistent):
    data = clicks(persistent_workers=persistent)
    loader = data.train_dataloader()
    views = [batch.ids.values()[2:].numpy() for batch in loader]
    loader.sampler.go_to(1, 0)
    kept = list(loader)
    loader.sampler.go_to(2, 0)
    assert [contents(batch) for batch in loader] == expected(data, 2)
    del loader
    gc.collect()
    assert [contents(batch) for batch in kept] == expected(data, 1)
    assert [view.tolist() for view in views] == [data.batch("train", 0, n).ids.values()[2:].tolist() for n in range(30)]


@pytest.mark.parametrize("count", [1, 3, BATCHES])
def test_epochs_that_are_cut_short_lose_no_slot(count):
    data = clicks(batches=count)
    loader = data.train_dataloader()
    for epoch in range(12):
        loader.sampler.go_to(epoch, start := epoch % count)
        batches = iter(loader)
        assert [contents(batch) for batch in islice(batches, 2)] == expected(data, epoch, start)[:2]
    assert slot_of(next(iter(loader)), batches) is not None


class Growing(SyntheticClicks):
    def rng(self, split, epoch, index):
        self.batch_size = 24_000 if index == 1 else 8
        return super().rng(split, epoch, index)


def test_a_batch_larger_than_its_slot_arrives_whole():
    data = clicks(Growing, batches=4, dense=1)
    kept = list(batches := iter(data.train_dataloader()))
    assert [slot_of(batch, batches) is None for batch in kept] == [False, True, False, False]
    assert all(map(is_packed, kept))
    assert [contents(batch) for batch in kept] == expected(data)


class Remembering(SyntheticClicks):
    @cache  # noqa: B019
    def remembered(self, index):
        return super().batch("train", 0, index)

    def batch(self, split, epoch, index):
        return self.remembered(index % 7)


def test_a_source_may_keep_its_batches():
    data = clicks(Remembering, workers=1)
    assert [contents(batch) for batch in data.train_dataloader()] == expected(data)


@dataclass(kw_only=True)
class MovedByHand(ClickBatch):
    def to(self, device, non_blocking=False):
        return replace(self, dense=self.dense.to(device, non_blocking=non_blocking))


class MovingByHand(SyntheticClicks):
    def batch(self, *position):
        return MovedByHand(**vars(super().batch(*position)))


def test_a_batch_whose_copies_cannot_be_watched_leaves_its_slot():
    data = clicks(MovingByHand)
    batch = next(batches := iter(data.train_dataloader()))
    assert slot_of(batch, batches) is None
    assert contents(batch) == expected(data)[0]


class Failing(SyntheticClicks):
    def batch(self, split, epoch, index):
        if epoch == 1 and index < 20:
            raise UsageError("a planted fault")
        if epoch == 2:
            os._exit(1)
        return super().batch(split, epoch, index)


def test_a_workers_errors_and_its_death_reach_the_consumer():
    data = clicks(Failing, workers=1)
    loader = data.train_dataloader()
    loader.sampler.go_to(1, 0)
    batches = iter(loader)
    for _ in range(20):
        with pytest.raises(UsageError, match="a planted fault"):
            next(batches)
    assert [contents(batch) for batch in batches] == expected(data, 1, 20)
    loader.sampler.go_to(2, 0)
    with pytest.raises(RuntimeError, match="exited unexpectedly"):
        list(loader)


def test_dropping_the_loader_stops_its_workers_at_once():
    loader = clicks().train_dataloader()
    batch = next(iter(loader))
    workers, started = [each.pid for each in loader._iterator._workers], time.monotonic()
    del loader
    assert time.monotonic() - started < 4
    assert not any(map(psutil.pid_exists, workers))
    assert contents(batch) == expected(clicks())[0]


def test_lightning_can_make_the_loader_again_to_predict():
    def scores(workers):
        seed_everything(0, verbose=False)
        tables = make_trainer(strategy=ShardedStrategy()).predict(
            tiny.module("dlrm"), datamodule=tiny.data("dlrm", workers=workers)
        )
        return [table.to_pydict() for table in tables]

    assert scores(1) == scores(0) != []


@pytest.mark.gpu
@pytest.mark.parametrize("way", ["copy stream", "inplace", "by hand"])
def test_a_slot_is_kept_until_the_device_has_copied_it(way):
    data, device, stream, moved = clicks(workers=1), torch.device("cuda", 0), torch.cuda.Stream(), []
    data.trainer = SimpleNamespace(global_rank=0, world_size=1, strategy=SimpleNamespace(root_device=device))
    for batch in (batches := iter(data.train_dataloader())):
        assert batch.dense.is_pinned()
        assert slot_of(batch, batches) is not None
        with torch.cuda.stream(stream if way == "copy stream" else None):
            torch.cuda._sleep(40_000_000)  # The copy waits for far longer than a worker takes to make a batch.
            if way == "by hand":
                moved.append(batch._map(lambda tensor: tensor.to(device, non_blocking=True)))
            else:
                moved.append(batch.to(device, non_blocking=True, data_copy_stream=stream if way == "inplace" else None))
    torch.cuda.synchronize()
    assert [contents(batch) for batch in moved] == expected(data)
    kept = list(data.train_dataloader())
    assert all(batch.dense.is_pinned() for batch in kept)
    assert [contents(batch) for batch in kept] == expected(data)


@pytest.mark.slow
def test_the_benchmark_of_feeding_prints_a_row_for_each_source():
    command = [sys.executable, ROOT / "benchmarks/feed_rate.py", "--workers=1", "--batches=4", "--log-batches=1"]
    rows = [line.split("|") for line in subprocess.check_output(command, text=True).splitlines()[4:]]
    assert [(row[1].strip(), float(row[3]) > 0) for row in rows] == [("synthetic", True), ("log", True)]

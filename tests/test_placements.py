"""Whole training runs, with the tables in each place and under each pipeline."""

import json
from functools import cache

import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import fit, make_trainer, spool_of, spooled_rows, spooling_callback
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint

from recbench.embeddings import Frequency, Table, TableOptimizer, TimeToLive
from recbench.errors import UsageError
from recbench.kernels.tables.hashing import initial_rows, table_salt
from recbench.training import DenseOptimizer, ShardedStrategy

PIPELINES = ["base", "sparse_dist", "prefetch"]
TRAINING = {"max_epochs": 2, "val_check_interval": 4}


def placements(kind):
    # Barely what two batches need, so that rows keep coming and going.
    cache_rows = 48 if kind == "dlrm" else 96
    return {
        "device": {},
        "host": {"placement": "host"},
        "cached": {"placement": "cached", "cache_rows": cache_rows},
    }


def run(kind, device, table, **settings):
    trainer, losses = fit(tiny.module(kind, table=table, **settings), tiny.data(kind), device, **TRAINING)
    return losses, trainer.callback_metrics["val/loss" if kind != "retrieval" else "val/ndcg_at_10"].item()


@cache
def static_losses(kind, device, optimizer, dtype):
    return run(kind, device, {"dtype": dtype}, table_optimizer=TableOptimizer(optimizer))[0]


def assert_same(actual, expected, device):
    # Atomic additions in the dense model make a GPU's sums vary in their last bits.
    assert actual == (expected if device == "cpu" else pytest.approx(expected, rel=1e-4))


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_placements_and_pipelines_give_the_same_losses(kind, dynamic, device):
    first = None
    for name, placement in placements(kind).items():
        for pipeline in PIPELINES if dynamic or name != "device" else []:
            table = placement | ({"dynamic": True, "rows": 2048} if dynamic else {})
            losses, quality = run(kind, device, table, pipeline=pipeline, inplace_copy=name == "cached")
            first = first or [*losses, quality]
            assert_same([*losses, quality], first, device)
    assert len(set(first)) == 13
    assert first[:-1] == pytest.approx(static_losses(kind, device, "rowwise_adagrad", "fp32"), rel=1e-4)


@pytest.mark.parametrize("dtype", ["fp32", "fp16"])
@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adagrad", "adam"])
@pytest.mark.parametrize("kind", ["ranking", "dlrm"])
def test_a_store_trains_like_fbgemm(kind, optimizer, dtype, device):
    if optimizer == "adam" and (device, dtype) != ("cuda", "fp32"):
        pytest.skip("FBGEMM has Adam only for fp32 rows on a GPU")
    table = placements(kind)["cached"] | {"dynamic": True, "rows": 2048, "dtype": dtype}
    losses, _ = run(kind, device, table, pipeline="prefetch", table_optimizer=TableOptimizer(optimizer))
    assert losses == pytest.approx(static_losses(kind, device, optimizer, dtype), rel=1e-3 if dtype == "fp16" else 1e-4)


def test_a_store_takes_the_static_tables_that_fbgemms_adam_cannot_train(device):
    def losses_and_kernels(**table):
        module = tiny.module("dlrm", table_optimizer=TableOptimizer("adam"))
        module.tables = dict.fromkeys(module.tables, Table(16, **table))
        values = fit(module, tiny.data("dlrm"), device, **TRAINING)[1]
        return values, {planned["kernel"] for planned in module.sharded.plan_description["tables"]}

    expected, _ = losses_and_kernels(sharding="data_parallel")
    losses, kernels = losses_and_kernels()
    assert losses == pytest.approx(expected, rel=1e-4)
    assert kernels == {"fused" if device == "cuda" else "static_device"}
    losses, kernels = losses_and_kernels(dtype="fp16")
    assert losses == pytest.approx(expected, rel=1e-3)
    assert kernels == {"static_device"}


OVERFILLED = {
    "frequency": {"eviction": Frequency(half_life=3), "placement": "cached", "cache_share": 0.8},
    "expiry": {"eviction": TimeToLive(3), "admit_after": 2, "placement": "host"},
}


@pytest.mark.parametrize("pipeline", ["base", "prefetch"])
@pytest.mark.parametrize(("kind", "policy"), [("ranking", "frequency"), ("dlrm", "frequency"), ("ranking", "expiry")])
def test_an_overfilled_table_continues_from_a_checkpoint_like_an_unbroken_run(kind, policy, pipeline, device):
    def steps(*callbacks, **settings):
        table = OVERFILLED[policy] | {"dynamic": True, "rows": 120 if kind == "ranking" else 60}
        optimizer, perf = TableOptimizer("adam" if device == "cuda" else "rowwise_adagrad"), spooling_callback()
        module = tiny.module(kind, table=table, dropout=0, pipeline=pipeline, table_optimizer=optimizer)
        _, losses = fit(module, tiny.data(kind, batches=8), device, [perf, *callbacks], max_epochs=2, **settings)
        return losses, spooled_rows(perf).filter(like="table/").sort_index(axis=1)

    losses, counts = steps(
        ModelCheckpoint(".", "{step}", every_n_train_steps=2, save_top_k=-1), enable_checkpointing=True
    )
    assert counts[8:].filter(like="evictions").sum().min() > 0
    for step in (8, 10):  # At an epoch's end, and with a batch prefetched.
        resumed_losses, resumed_counts = steps(ckpt_path=f"step={step}.ckpt")
        assert_same(resumed_losses, losses[step:], device)
        assert resumed_counts.to_dict("list") == counts[step:].to_dict("list")


@pytest.mark.parametrize("pipeline", ["base", "prefetch"])
def test_an_overflow_stops_the_run_before_any_checkpoint(pipeline, device, tmp_path):
    module = tiny.module("dlrm", table={"placement": "cached", "cache_rows": 4}, pipeline=pipeline)
    module.tables["weighted"] = Table(16)  # Of two that overflow, a GPU may tell of either first.
    saver = ModelCheckpoint("saved", every_n_train_steps=1)
    with pytest.raises(UsageError, match=r"model.tables.plain.cache_rows"):
        fit(module, tiny.data("dlrm"), device, [saver], enable_checkpointing=True)
    assert not list(tmp_path.glob("saved/*"))


def test_prefetch_gives_the_next_batch_its_rows_before_this_ones_backward_pass():
    class Held(Callback):
        def on_before_backward(self, trainer, module, loss):
            held.append(set(module.recommender.tables.stores()[0].directory.id_map.entries(0).keys.tolist()))

    held, data = [], tiny.data("dlrm")
    fit(tiny.module("dlrm", dynamic=True, pipeline="prefetch"), data, callbacks=[Held()])
    batches = [set(data.batch("train", 0, index).ids["plain_0"].values().tolist()) for index in range(6)]
    assert held == [set().union(*batches[: step + 2]) for step in range(6)]


def test_a_run_records_what_was_pipelined_and_refuses_if_nothing_was():
    module, perf = tiny.module("dlrm", dynamic=True, pipeline="prefetch"), spooling_callback()
    module.tables["weighted"] = Table(16, sharding="data_parallel")
    fit(module, tiny.data("dlrm"), callbacks=[perf])
    ran = json.loads((spool_of(perf).artifacts / "kernels.json").read_text())
    assert ran["pipelined"] == {"stored_plain_0": ["plain_0", "plain_2"], "static": ["plain_1"]}
    assert ran["not_pipelined"] == {"replicated_weighted": ["weighted"]}
    assert ran["prefetched"] == ["stored_plain_0"]
    assert ran["stores"] == "plain"

    module = tiny.module("dlrm", pipeline="sparse_dist")
    module.tables = dict.fromkeys(module.tables, Table(16, sharding="data_parallel"))
    with pytest.raises(UsageError, match="No table's lookup could be pipelined"):
        fit(module, tiny.data("dlrm"))
    with pytest.warns(UserWarning, match="No table is dynamic or offloaded"):
        fit(tiny.module("dlrm", pipeline="prefetch"), tiny.data("dlrm"))


@pytest.mark.gpu
@pytest.mark.parametrize("pipeline", PIPELINES)
@pytest.mark.parametrize("placement", ["device", "host", "cached"])
def test_no_store_and_no_metric_waits_for_the_gpu(placement, pipeline):
    class ForbidSyncs(Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            torch.cuda.set_sync_debug_mode("error" if index > 1 else "default")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

        on_exception = on_train_batch_end

    policies = {"dynamic": True, "rows": 2048, "eviction": Frequency(ttl=3), "admit_after": 2}
    module = tiny.module("dlrm", table=placements("dlrm")[placement] | policies, pipeline=pipeline)
    perf = spooling_callback()
    module.tables["plain_1"] = Table(16, placement="host")
    trainer = make_trainer("cuda", strategy=ShardedStrategy(), callbacks=[perf, ForbidSyncs()])
    trainer.fit(module, tiny.data("dlrm", eval_batches=0))
    assert spooled_rows(perf)["table/plain/inserts"].sum() > 0


@pytest.mark.gpu
@pytest.mark.parametrize("placement", ["device", "host", "cached"])
def test_prefetch_reads_no_stale_row_when_the_gpu_lags(placement):
    class Lag(Callback):
        def on_before_backward(self, *_):
            torch.cuda._sleep(100_000_000)

    def trained_rows(pipeline):
        table = placements("dlrm")[placement] | {"dynamic": True, "rows": 2048}
        module = tiny.module("dlrm", table=table, pipeline=pipeline, table_optimizer=TableOptimizer("sgd", 5.0))
        trainer = make_trainer("cuda", strategy=ShardedStrategy(), callbacks=[Lag()])
        torch.manual_seed(0)
        trainer.fit(module, tiny.data("dlrm", eval_batches=0, batches=12))
        store = module.recommender.tables.stores()[0]
        store.placement.flush()
        store.synchronize()
        return store.placement.home.weights[store.directory.id_map.rows_in_use(0)].to("cpu", copy=True)

    torch.testing.assert_close(trained_rows("prefetch"), trained_rows("base"))


@pytest.mark.parametrize("table", [{}, {"sharding": "data_parallel"}, {"placement": "host"}], ids=str)
def test_element_wise_adagrad_is_torchs_and_resumes(table, device):
    def train(**settings):
        module = tiny.module("dlrm", optimizer=DenseOptimizer("sgd", 0.1), table_optimizer=TableOptimizer("adagrad"))
        module.tables = dict.fromkeys(module.tables, Table(16, **table))
        return module, *fit(module, data, device, limit_val_batches=0, **settings)

    data = tiny.data("dlrm")
    untrained = train(max_steps=0)[0].recommender
    rows = {
        name: initial_rows(table_salt(0, name), torch.arange(1000), range(16), 0.05).to(device).requires_grad_()
        for name in untrained.tables.specs
    }
    rules = torch.optim.Adagrad(rows.values(), 0.01, eps=1e-8), torch.optim.SGD(untrained.model.parameters(), 0.1)
    expected = []
    for index in range(6):
        batch = data.batch("train", 0, index).to(torch.device(device))
        pooled = {
            name: F.embedding_bag(
                bags.values(),
                rows[name],
                bags.offsets()[:-1].long(),
                mode="sum",
                per_sample_weights=bags.weights_or_none(),
            )
            for name, bags in (batch.ids.to_dict() | batch.weighted_ids.to_dict()).items()
        }
        loss = untrained.model(batch, pooled).loss_sum / 8
        loss.backward()
        expected.append(loss.item())
        for rule in rules:
            rule.step()
            rule.zero_grad()

    _, trainer, losses = train(max_steps=3)
    trainer.save_checkpoint("saved")
    assert losses + train(ckpt_path="saved")[2] == pytest.approx(expected, rel=1e-5 if device == "cpu" else 1e-4)

"""Accumulated batches train as one batch of all their samples does, tables included."""

from functools import cache

import numpy as np
import pytest
import tiny
import torch
from accumulation_jobs import CACHED, CASES, CLIP, DYNAMIC, ON_TWO_RANKS, after_batch, make_module, regrouped, train
from helpers import ROOT, assert_same_losses, fit, make_trainer, spooled_rows, spooling_callback
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import GradientAccumulationScheduler, ModelCheckpoint
from rank_jobs import SameStart
from stores import held_ids, make_store, request
from test_ranks import all_values, launch

from recbench.embeddings import Frequency, Recency, TimeToLive
from recbench.errors import UsageError
from recbench.training import ShardedStrategy

pytestmark = pytest.mark.filterwarnings("ignore:You're resuming", "ignore:You defined a `validation_step`")


@cache
def large_batches(name, device, joined=2, **settings):
    return train(CASES[name], device, joined, **settings)


def assert_same_model(ranks, expected, device):
    closeness = {"rtol": 1e-4, "atol": 2e-6} if device == "cpu" else {"rtol": 1e-3, "atol": 1e-4}
    for rank in ranks:
        assert rank["steps"] == expected["steps"]
        torch.testing.assert_close(rank["dense"], expected["dense"], **closeness)
    for table, values in expected["values"].items():
        actual = all_values([{"": rank} for rank in ranks], "", table)
        assert actual.keys() == values.keys()
        np.testing.assert_allclose([actual[key] for key in values], list(values.values()), **closeness)


def kernels(outcome):
    return {table["kernel"] for table in outcome["plan"]["tables"]}


@pytest.mark.parametrize("name", CASES)
def test_two_batches_of_8_train_as_one_of_16(name, device):
    """Each epoch ends with a step of one batch."""
    accumulated = train(CASES[name], device, accumulate_grad_batches=2)
    assert_same_model([accumulated], large_batches(name, device), device)
    assert "fused" not in kernels(accumulated)
    assert "fused" in kernels(large_batches(name, device)) or CASES[name][2] == "adam"


def test_max_steps_counts_optimizer_steps(device):
    accumulated = train(CASES["dynamic sequences"], device, accumulate_grad_batches=3, max_steps=3)
    assert len(accumulated["losses"]) == 3 + 2 + 3
    assert_same_model([accumulated], large_batches("dynamic sequences", device, 3, max_steps=3), device)


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def two_ranks(request, tmp_path_factory):
    folder, device = tmp_path_factory.mktemp("accumulation"), request.param
    return launch(device, 2, folder, device == "cuda", ROOT / "tests/accumulation_jobs.py"), device


@pytest.mark.parametrize("name", ON_TWO_RANKS)
def test_two_ranks_train_so_too_and_average_once_a_step(two_ranks, name):
    ranks, device = two_ranks
    assert_same_model([rank[name] for rank in ranks], large_batches(name, device), device)
    assert ranks[0][name]["averages"] == 6


@pytest.mark.parametrize("name", ["clipped", "clipped and split"])
def test_two_ranks_clip_the_whole_gradient_of_a_step(two_ranks, name):
    ranks, device = two_ranks
    expected = large_batches("dynamic sequences", device, gradient_clip_val=CLIP)
    assert_same_model([rank[name] for rank in ranks], expected, device)
    assert expected["losses"][1:] != pytest.approx(large_batches("dynamic sequences", device)["losses"][1:], rel=1e-3)


def test_two_ranks_resume_within_a_step(two_ranks):
    ranks, device = two_ranks
    assert_same_model([rank["resumed"] for rank in ranks], large_batches("dynamic cached", device), device)


@pytest.mark.parametrize("pipeline", ["base", "prefetch"])
def test_validation_and_checkpoints_within_a_step_change_nothing(pipeline, device):
    """With dropout, and a table that evicts by how often it has seen each id."""

    def run(**settings):
        table = DYNAMIC | {"rows": 220, "eviction": Frequency(2), "placement": "cached", "cache_rows": 210}
        module = tiny.module("ranking", table=table, pipeline=pipeline)
        settings = {"accumulate_grad_batches": 3, "max_epochs": 2} | settings
        _, losses = fit(module, tiny.data("ranking", batches=7, eval_batches=1), device, **settings)
        entries = module.recommender.tables.stored()["stored_item"].store.directory.id_map.entries(0)
        return losses, dict(zip(entries.keys.tolist(), entries.scores.tolist(), strict=True))

    losses, scores = run()
    assert len(scores) == 220
    savers = [ModelCheckpoint(".", "{step}", save_top_k=-1), after_batch(10, lambda it: it.save_checkpoint("saved"))]
    assert_same_losses(run(val_check_interval=5, callbacks=savers, enable_checkpointing=True)[0], losses, device)
    for path, done in {"step=1.ckpt": 5, "saved": 11}.items():
        resumed = run(ckpt_path=path, val_check_interval=5)
        assert_same_losses(resumed[0], losses[done:], device)
        assert resumed[1] == scores


def test_a_stop_within_a_step_trains_none_of_it_until_the_run_resumes(device):
    def run(**settings):
        module = make_module("dlrm", {"sharding": "data_parallel"}, "sgd", "prefetch")
        return fit(module, regrouped("dlrm", 1), device, accumulate_grad_batches=2, **settings)

    stopped, first = run(callbacks=[after_batch(2, lambda trainer: setattr(trainer, "should_stop", True))])
    stopped.save_checkpoint("stopped")
    assert stopped.global_step == 1
    assert_same_losses(first + run(ckpt_path="stopped")[1], run()[1], device)


def test_a_record_is_of_one_batch_with_its_own_loss(device):
    perf = spooling_callback()
    module = make_module(*CASES["dynamic sequences"])
    _, losses = fit(module, regrouped("ranking", 1), device, [perf], strategy=SameStart(), accumulate_grad_batches=2)
    rows, plain = spooled_rows(perf), train(CASES["dynamic sequences"], device, max_steps=1)
    assert rows.loss.tolist() == losses
    assert losses[0] == pytest.approx(plain["losses"][0], rel=1e-3)
    assert rows.samples.tolist() == [8] * 5
    assert rows.optimizer_ms.notna().tolist() == [False, True, False, True, True]


@pytest.mark.parametrize(
    ("table", "callbacks", "message"),
    [
        (DYNAMIC | {"admit_after": 2}, [], "model.tables.plain.admit_after cannot be exact"),
        ({}, [GradientAccumulationScheduler({0: 2})], "GradientAccumulationScheduler is not supported"),
        (CACHED | {"cache_rows": 24}, [], "beside those of the other batches of its step.*cache_rows"),
    ],
)
def test_what_cannot_be_exact_is_refused(table, callbacks, message):
    with pytest.raises(UsageError, match=message):
        fit(tiny.module("dlrm", table=table), tiny.data("dlrm"), callbacks=callbacks, accumulate_grad_batches=6)


STEPS = st.lists(st.lists(st.lists(st.integers(0, 30), max_size=4), min_size=1, max_size=3), min_size=6, max_size=10)


@settings(max_examples=40, suppress_health_check=list(HealthCheck))
@given(
    STEPS,
    st.sampled_from([{}, {"placement": "host"}, {"placement": "cached", "cache_rows": 24}]),
    st.sampled_from(["sgd", "rowwise_adagrad", "adagrad", "adam"]),
    st.sampled_from([Recency(), TimeToLive(1), Frequency(2, ttl=2)]),
    st.booleans(),
)
def test_a_store_counts_a_steps_batches_as_one(device, steps, placement, optimizer, eviction, prefetching):
    whole, parts = (make_store(device, "a", optimizer, rows=31, eviction=eviction, **placement) for _ in range(2))
    upcoming = [request(parts, [ids]) for step in steps for ids in step]
    for step in steps:
        expected = whole.train(request(whole, [[id_ for ids in step for id_ in ids]]))
        expected.backward(0.5 * (expected.detach() + 1))
        seen = []
        for number in range(len(step)):
            parts.accumulate(last=number == len(step) - 1)
            seen.append(parts.train(upcoming.pop(0)))
            if prefetching and upcoming:
                parts.prefetch(upcoming[0])
            seen[-1].backward(seen[-1].detach() + 1)
        parts.apply_accumulated(torch.tensor(0.5, device=device))
        torch.testing.assert_close(torch.cat(seen), expected)
    parts.synchronize()
    torch.testing.assert_close(parts.directory.id_map.entries(0), whole.directory.id_map.entries(0))


def test_a_full_table_evicts_no_row_whose_gradient_it_holds(device):
    store = make_store(device, "a", "sgd", rows=4, eviction=Frequency())
    for step in [[[1, 2] * 50], [[3, 4], [5, 6]]]:
        for ids in step:
            store.accumulate(last=ids is step[-1])
            first = store.train(request(store, [ids]))
            first.sum().backward()
        store.apply_accumulated(torch.tensor(1.0, device=device))
    torch.testing.assert_close(store.evaluate(request(store, [[5, 6]])), first.detach() - 0.1)
    assert set(held_ids(store)) == {3, 4, 5, 6}


@pytest.mark.gpu
def test_accumulating_and_clipping_do_not_wait_for_the_gpu():
    class ForbidSyncs(Callback):
        def on_before_backward(self, trainer, *_):
            if trainer.global_step:
                torch.cuda.set_sync_debug_mode("error")

        def on_train_batch_end(self, *_):
            torch.cuda.set_sync_debug_mode("default")

        on_exception = on_train_batch_end

    trainer = make_trainer(
        "cuda", strategy=ShardedStrategy(), callbacks=[ForbidSyncs()], accumulate_grad_batches=2, gradient_clip_val=1
    )
    trainer.fit(tiny.module("dlrm", dynamic=True), tiny.data("dlrm", eval_batches=0))
    assert trainer.global_step == 3

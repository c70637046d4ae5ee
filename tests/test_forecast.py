"""`recbench plan`."""

import json
import sys

import pytest
import tiny
import torch
from helpers import recbench, stored_runs
from torch.profiler import profile

from recbench.cli.main import main
from recbench.parallel.dense import Parallelism
from recbench.planning.tracing import Activations, DenseModel

SMALL_HSTU = ["parallel", "--size=small", "--set=data.batches=4"]
MIB = 2**20


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*args, status=0):
        monkeypatch.setattr(sys, "argv", ["recbench", "plan", *args])
        monkeypatch.setattr("gc.set_threshold", lambda _: None)
        monkeypatch.setattr("signal.signal", lambda *_: None)
        assert main() == status
        printed = capsys.readouterr()
        return printed.err if status else json.loads(printed.out) if "--json" in args else printed.out

    return run


def test_128_gpus_are_planned_without_allocating_the_model(command):
    plan = command("hstu", "--gpus=128", "--json", "--set=model.tables.item.rows_per_rank=15625000")
    assert plan["fits"] is True
    assert plan["estimates"] is True
    assert len(plan["ranks"]) == 128
    tables = {table["name"]: table for table in plan["tables"]}
    assert {"name": "item", "sharding": "row_wise", "kernel": "dynamic_device"}.items() <= tables["item"].items()
    assert {tables[name]["sharding"] for name in ("action", "age", "region")} == {"data_parallel"}
    rank, rows_gib = plan["ranks"][1], (2e9 / 128 + 3_125_000) * 128 * 4 / 2**30  # Items and users.
    assert rank["optimizer_gib"] == pytest.approx(2 * rows_gib + rank["dense_gib"], rel=0.01)
    parts = ("tables", "optimizer", "dense", "lookups", "activations")
    assert rank["hbm_gib"] == pytest.approx(sum(rank[f"{part}_gib"] for part in parts), rel=1e-3)
    assert plan["imbalance"]["balanced"] < 1.03 < 1.8 < plan["imbalance"]["expected"]


@pytest.mark.slow
def test_each_of_dlrmv4s_savings_lowers_its_plan(command):
    def plan(rung):
        return command("dlrmv4", "--gpus=2", "--json", f"--variant={rung}", "--set=data.batches=2")["ranks"][0]

    plain, distinct, candidates, split = map(
        plan, ["no-recompute", "distinct-inputs", "candidates-only", "tensor-parallel"]
    )
    assert distinct["lookups_gib"] < plain["lookups_gib"] / 5
    assert plain["activations_gib"] > distinct["activations_gib"] > candidates["activations_gib"]
    assert split["dense_gib"] < candidates["dense_gib"]


@pytest.mark.slow
def test_the_largest_batch_is_where_it_stops_fitting(command):
    def plan(batch_size):
        settings = ["--size=small", "--gpu-memory=0.2", f"--set=data.batch_size={batch_size}"]
        return command("dlrm", "--gpus=2", "--json", *settings)

    largest = plan(256)["largest_batch"]
    assert plan(int(0.97 * largest))["fits"]
    assert "GiB" in plan(int(1.03 * largest))["problem"]


def test_tables_that_do_not_fit_still_get_their_figures(command):
    printed = command("hstu", "--gpus=1", "--gpu-memory=8", "--set=data.batches=2", "--set=model.network.layers=1")
    assert "every figure is an estimate" in printed
    assert "It does not fit. The tables do not fit on the GPU" in printed
    assert "No batch would fit" in printed
    assert "dynamic_device" in printed


@pytest.mark.slow
def test_fbgemms_rows_travel_in_the_lookups_type(command):
    plan = ["dlrm", "--size=small", "--variant=base", "--gpus=2", "--json"]
    wide, narrow = (command(*plan, f"--set=model.lookup_dtype={each}")["sent_mib"] for each in ("fp32", "bf16"))
    assert narrow["rows"] == pytest.approx(wide["rows"] / 2, rel=1e-3)


def test_what_is_sent_follows_the_formulas(command):
    fixed = [*SMALL_HSTU, "--gpus=4", "--json", "--set=data.lengths={min: 100, max: 100}"]
    data, tensor, context = (command(*fixed, f"--variant={name}") for name in ("data", "tensor", "context-1x2"))
    rows = 8 * 201 * 128 * 4 / MIB  # One rank's activations. Q, K and V are each as large.
    every_row = 2 * 8 * 101 * 32 * 4 * 3 / 4 / MIB
    assert 0.6 * every_row < data["sent_mib"]["rows"] < 0.9 * every_row  # The commonest items go once.
    evenly = [f"--set=data.{ids}={{max: {2**60}, exponent: 0}}" for ids in ("items", "context.user")]
    packed = command(*fixed, *evenly, "--set=trainer.strategy.transit={rows: bf16, dense_gradients: bf16}")["sent_mib"]
    assert packed["rows"] == pytest.approx(0.75 * every_row, rel=1e-3)
    assert packed["gradients"] == pytest.approx(data["sent_mib"]["gradients"] / 2, rel=1e-3)
    weights = data["ranks"][0]["dense_gib"] / 2 * 1024
    assert data["sent_mib"]["gradients"] == pytest.approx(1.5 * (weights + 100 * 32 * 4 / MIB), rel=1e-3)
    # Both ways: in and out of the group, and in each of two layers the ring's hops.
    assert context["sent_mib"]["layers"] == pytest.approx(2 * rows + 2 * (2 + 4) * rows, rel=1e-3)
    # Both ways: into the group, and in each layer an all-reduce of two batches and of the norm's sums. Then weights.
    split = 2 * 5 * 128 * 128 * 4 / 2 / MIB
    assert tensor["sent_mib"]["layers"] == pytest.approx(2 * rows + 2 * 2 * 2 * rows * (1 + 2 / 128) + split, rel=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("variant", ["data", "context-1x2"])
def test_activations_follow_the_ops_and_recompute(command, variant):
    def units(*settings):
        """What a layer adds, in tensors of [tokens, width]."""
        fixed = [*SMALL_HSTU, "--gpus=2", "--json", f"--variant={variant}", "--set=data.lengths={min: 500, max: 500}"]
        plans = (command(*fixed, *settings, f"--set=model.network.layers={layers}") for layers in (2, 4))
        shallow, deep = (plan["ranks"][0]["activations_gib"] for plan in plans)
        return (deep - shallow) / 2 / (8 * 1001 * 128 * 4 / 2**30)

    assert units() == pytest.approx(11, abs=0.2)
    assert units("--set=model.recompute=selective") == pytest.approx(6, abs=0.2)
    assert units("--set=model.recompute=layer") == pytest.approx(1, abs=0.2)
    assert units("--set=model.ops=PlainOps") == pytest.approx(13.25, abs=0.2)
    assert units("--set=model.ops=PlainOps", "--set=model.recompute=selective") == pytest.approx(6, abs=0.2)


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["hstu", "--gpus=0"], "--gpus must be at least 1"),
        (["hstu", "--gpus=12"], "Choose --gpus-per-node from: 1, 2, 3, 4, 6, 12"),
        (["hstu", "--gpus=2", "--gpu-memory=nan"], "--gpu-memory is in GiB"),
        ([*SMALL_HSTU, "--gpus=3", "--variant=context-1x2"], "Choose their product from: 1, 3"),
        ([*SMALL_HSTU, "--gpus=2", "--set=model.network.head_dim=300"], "head_dim up to 256"),
        ([*SMALL_HSTU, "--gpus=2", "--set=model.network.width=9000"], "a width of up to 8192"),
        ([*SMALL_HSTU, "--gpus=2", "--set=trainer.accumulate_grad_batches=0"], "at least 1"),
        (["comms", "--gpus=2"], "Only a RecModule"),
    ],
)
def test_a_mistake_exits_with_2(command, args, message):
    assert message in command(*args, status=2)


def test_the_papers_variant_is_planned_with_a_gpus_padding_and_its_pool_of_negatives(command, tmp_path):
    def floats_kept(length, negatives_from):
        path = tmp_path / f"{length}.csv"
        tiny.log(path, (torch.arange(users * (length + 2)) % items).view(users, -1).tolist())
        settings = f"--set=data.path={path}", f"--set=model.negatives_from={negatives_from}"
        return command("movielens-1m", "--gpus=1", "--json", *settings)["ranks"][0]["activations_gib"] * 2**30 / 4

    users, items, layers = 128, 4096, 2
    assert floats_kept(2, "batch") > layers * 2 * users * 64**2  # The padded scores, before and after the SiLU.
    assert floats_kept(60, "batch") < users * 60 * items < floats_kept(60, "catalog")


def test_traced_memory_is_what_a_real_step_takes():
    """In a batch larger than both traces."""
    module = tiny.module("dlrm")
    light, heavy, real = (tiny.data("dlrm", batch_size=size) for size in (64, 256, 4096))
    module.trainer = type("Trainer", (), {"datamodule": real})()
    tables = module.build_tables(0, torch.device("cpu"), 1)
    dense = DenseModel(module, tables, Parallelism(), 1, mixed=False)
    expected = Activations(*(dense.trace(data.batch("train", 0, 0)) for data in (light, heavy))).peak_bytes(4096)

    model = module.build_model(real.schema, dict.fromkeys(tables.specs, 16), torch.device("cpu"))
    batch, rows = real.batch("train", 0, 0), {name: torch.randn(4096, 16, requires_grad=True) for name in tables.specs}
    with profile(profile_memory=True) as profiled:
        model(batch, rows).loss_sum.backward()
    events = [each for each in profiled.profiler.kineto_results.events() if each.name() == "[memory]"]
    changes = [each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())]
    assert expected == pytest.approx(torch.tensor(changes).cumsum(0).max().item(), rel=0.05)


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize("name", ["hstu", "dlrm"])
def test_the_memory_figure_is_within_a_tenth_of_the_measured_peak(name):
    if torch.cuda.get_device_properties(0).total_memory < 70 * 2**30:
        pytest.skip("needs a GPU of 80 GB")
    planned = json.loads(recbench("plan", name, "--gpus=1", "--json")[0])["ranks"][0]["hbm_gib"]
    recbench("run", name, "--variant=base", "--repeats=1", "--set=trainer.devices=1", "--set=perf.warmup_steps=1")
    measured = stored_runs(name)[0].data.metrics["gpu_alloc_gib.max"]
    print(f"{name}: {planned} GiB planned, {measured} measured")
    assert planned == pytest.approx(measured, rel=0.1)

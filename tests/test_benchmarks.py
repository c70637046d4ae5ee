"""What the benchmarks of parts time, the benchmarks of several ranks, and the rule for the best split."""

import json
import os
import time
from itertools import count
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from fbgemm_gpu.split_table_batched_embeddings_ops_training import SplitTableBatchedEmbeddingBagsCodegen
from helpers import (
    artifact,
    make_trainer,
    recbench,
    spool_of,
    spooled_rows,
    spooling_callback,
    stored_rows,
    stored_runs,
)

from recbench.analysis.splits import best_split, read_profile, transfer_ms
from recbench.data import Distribution, FeatureGroup
from recbench.embeddings import TableOptimizer
from recbench.errors import UsageError
from recbench.kernels import BucketedAttention
from recbench.kernels.blocks import PlainSoftmaxBlocks
from recbench.micro.attention import AttentionSweep
from recbench.micro.base import Steps
from recbench.micro.comms import CollectiveBenchmark, OverlapBenchmark
from recbench.micro.embedding import EmbeddingBenchmark, LookupPasses
from recbench.micro.passes import Passes
from recbench.micro.ring import RingBenchmark
from recbench.micro.sweep import SdpaBaseline, ShapeGrid
from recbench.micro.timer import Timer, alternate
from recbench.monitor.clocks import HostClock
from recbench.parallel.mesh import Mesh
from recbench.training.strategy import RankStrategy

COLLECTIVES = ["all_to_all", "all_to_all_skewed", "all_reduce", "all_gather", "reduce_scatter", "jagged", "pooled"]
HEADER = "a,b,fwd_q_comm_ms,fwd_out_comm_ms,fwd_kv_comm_ms\n"
QUICK = ["--repeats=1", "--set=data.steps=3"]
GPU_CYCLES = 40_000_000  # At least 10 ms, at up to 4 GHz.


class ManualClock(HostClock):
    """Its time passes only in the calls that a test puts a price on."""

    def __init__(self, monkeypatch):
        self.ms, self._monkeypatch = 0, monkeypatch

    def mark(self):
        return self.ms

    def ms_between(self, start, end):
        return end - start

    def advance(self, ms):
        self.ms += ms

    def priced(self, function, ms, backward_ms=0):
        def call(*args, **kwargs):
            self.advance(ms)
            result = function(*args, **kwargs)
            if backward_ms:
                result.register_hook(lambda _: self.advance(backward_ms))
            return result

        return call

    def charge(self, owner, name, ms, backward_ms=0):
        self._monkeypatch.setattr(owner, name, self.priced(getattr(owner, name), ms, backward_ms))


@pytest.fixture
def clock(monkeypatch):
    """For the benchmarks' timer alone. A barrier is dear, so that it shows in any time that includes it."""
    clock = ManualClock(monkeypatch)
    monkeypatch.setattr("recbench.micro.timer.HostClock", lambda: clock)
    clock.charge(RankStrategy, "barrier", 1000)
    return clock


def measure(benchmark, device="cpu"):
    perf = spooling_callback(warmup_steps=0)
    strategy = RankStrategy() if benchmark.distributed else "auto"
    make_trainer(device, strategy=strategy, callbacks=[perf]).fit(benchmark, Steps(2))
    return spooled_rows(perf)


def assert_in_both_steps(rows, prefix="", **expected):
    found = rows[[prefix + name for name in expected]].set_axis(list(expected), axis=1)
    assert found.to_dict("records") == [pytest.approx(expected)] * 2


def assert_part_of(part_ms, whole_ms):
    assert part_ms.between(0, whole_ms, inclusive="right").all()


def fbgemm_tables():
    """Ours would first compile their kernels."""
    return EmbeddingBenchmark("fbgemm", dim=8, optimizer=TableOptimizer("sgd"))


def lookups():
    features = {"ids": FeatureGroup(count=2, ids=Distribution(max=99))}
    return LookupPasses(passes=2, batches=3, batch_size=16, features=features)


def test_a_timer_gives_the_mean_of_each_names_laps(clock):
    timer = Timer()
    for ms, name in [(1, "a"), (10, "b"), (3, "a")]:
        clock.advance(ms)
        timer.lap(name)
    clock.advance(100)
    with timer.span("b"):
        clock.advance(20)
    clock.advance(7)
    assert timer.means() == {"a": 2, "b": 15}
    assert timer.elapsed_ms() == 7


def test_cases_take_turns_and_their_warm_up_is_left_out():
    calls = count()
    assert alternate({"a": calls.__next__, "b": calls.__next__}, rounds=2, warmup=1) == {"a": [2, 4], "b": [3, 5]}


@pytest.mark.gpu
def test_a_timer_waits_for_every_stream():
    timer = Timer(torch.device("cuda"))
    with torch.cuda.stream(side := torch.cuda.Stream()):
        torch.cuda._sleep(GPU_CYCLES)
    assert timer.elapsed_ms() > 10
    assert side.query()


@pytest.mark.gpu(alone=True)
def test_a_timer_on_the_stream_times_the_gpu_and_lets_the_host_run_ahead():
    torch.cuda._sleep(GPU_CYCLES)  # Loading the kernel is no part of a lap.
    timer = Timer(torch.device("cuda"), on_stream=True)
    for name, length in {"short": 5, "long": 15}.items():
        torch.cuda._sleep(length * GPU_CYCLES)
        timer.lap(name)
    assert not torch.cuda.current_stream().query()
    means = timer.means()
    assert means["short"] > 50
    assert means["long"] == pytest.approx(3 * means["short"], rel=0.25)


@pytest.mark.gpu(alone=True)
def test_the_gpu_is_held_back_while_the_host_queues_the_passes():
    x, busy = torch.ones(8, device="cuda", requires_grad=True), []

    def forward():
        busy.append(not torch.cuda.current_stream().query())
        time.sleep(0.005)
        return x * 2

    Passes(forward, [x], x).time(iterations=5, least_ms=0)
    assert busy[:3] == [False, True, True]


@pytest.mark.parametrize(("least_ms", "timed"), [(0, 3), (35, 5), (10_000, 50)])
def test_short_passes_are_repeated_after_one_of_warm_up(clock, least_ms, timed):
    x = torch.ones(8, requires_grad=True)
    passes = Passes(clock.priced(x.sin, 3, backward_ms=5), [x], x)
    assert passes.time(3, least_ms) == {"forward_ms": 3, "backward_ms": 5, "both_ms": 8}
    assert clock.ms == (1 + timed) * 8


def test_a_sweep_times_the_attention_and_its_baseline_apart(clock):
    clock.charge(BucketedAttention, "__call__", 3, backward_ms=5)
    clock.charge(SdpaBaseline, "__call__", 1, backward_ms=2)
    rows = measure(AttentionSweep({"one": ShapeGrid([2], [16], [1], [32])}, iterations=2, least_ms=0))
    assert_in_both_steps(rows, "b2-t16-h1-d32/", forward_ms=3, backward_ms=5, both_ms=8)
    assert_in_both_steps(rows, "b2-t16-h1-d32/yardstick_", forward_ms=1, backward_ms=2, both_ms=3)


def test_a_lookups_times_are_those_of_one_batch(clock):
    clock.charge(SplitTableBatchedEmbeddingBagsCodegen, "forward", 3, backward_ms=5)
    perf = spooling_callback(warmup_steps=0)
    make_trainer(callbacks=[perf]).fit(fbgemm_tables(), lookups())
    rows = spooled_rows(perf)
    assert_in_both_steps(rows, lookup_forward_ms=3, lookup_backward_ms=5, lookup_ms=8, samples=3 * 16 * 2)
    # It would make the run incomparable with those stored without one.
    assert not (spool_of(perf).artifacts / "benchmark.json").exists()


def test_the_lookups_of_a_pass_fit_in_its_step(device):
    perf = spooling_callback(warmup_steps=0)
    make_trainer(device, callbacks=[perf]).fit(fbgemm_tables(), lookups())
    rows = spooled_rows(perf)
    assert_part_of(3 * rows["lookup_ms"], rows["step_ms"])


def test_a_collectives_latency_is_one_call_without_its_check_or_barrier(clock):
    clock.charge(dist, "all_to_all_single", 2)
    rows = measure(CollectiveBenchmark("all_to_all", [4000], iterations=3))
    assert_in_both_steps(rows, "4000B/", latency_ms=2, algbw_gb_per_s=0.002, bytes=4000)


@pytest.mark.parametrize("mode", ["sync", "async", "host_read"])
def test_nothing_is_hidden_where_the_times_add_up(clock, mode):
    clock.charge(dist, "all_to_all_single", 20)
    clock.charge(torch, "mm", 1)
    rows = measure(OverlapBenchmark(mode, "4KiB", width=8, products=3, iterations=2))
    assert_in_both_steps(rows, comm_alone_ms=20, compute_alone_ms=5, together_ms=25, hidden_share=0)


def test_ring_attention_times_its_blocks_and_passes_without_the_barriers(clock):
    clock.charge(PlainSoftmaxBlocks, "forward", 3)
    clock.charge(PlainSoftmaxBlocks, "backward", 5)
    rows = measure(RingBenchmark("softmax", 16, 1, 1, 32))
    assert_in_both_steps(rows, "1x1/", fwd_comp_ms=3, forward_ms=3, bwd_comp_ms=5, backward_ms=5)


@pytest.mark.parametrize(
    ("benchmark", "data", "advice"),
    [
        (CollectiveBenchmark(), Steps(), "Set trainer.strategy to recbench.training.strategy.RankStrategy"),
        (EmbeddingBenchmark(), Steps(), "with the data recbench.micro.embedding.LookupPasses"),
        (AttentionSweep({"one": ShapeGrid()}), lookups(), "with the data recbench.micro.base.Steps"),
    ],
    ids=["collective", "embedding", "sweep"],
)
def test_a_benchmark_names_the_strategy_or_data_that_it_needs(benchmark, data, advice):
    with pytest.raises(UsageError, match=advice):
        make_trainer().fit(benchmark, data)


def test_the_best_split_has_the_least_time_in_hops():
    Path("hops.csv").write_text(f"{HEADER}1,4,,,10\n2,2,3,4,12\n4,1,3,4,\n")
    profile = read_profile(Path("hops.csv"))
    assert [transfer_ms("forward", split, hops) for split, hops in profile.items()] == [30, 19, 21]
    assert best_split("forward", profile) == (2, 2)
    assert best_split("backward", profile) is None


@pytest.mark.skipif("RECBENCH_RING_CSV" not in os.environ, reason="needs the public profile of 128 GPUs")
def test_the_best_forward_split_of_the_public_profile_is_8_by_16():
    assert best_split("forward", read_profile(Path(os.environ["RECBENCH_RING_CSV"]))) == (8, 16)


@pytest.mark.parametrize("row", ["1,4,,,fast", "0,4,,,1", "2,4,1,1,1", "2,2,1,1,1", "4,1,-1,1,", "4,1,1,1,1,1"])
def test_a_broken_profile_is_refused_by_its_line(row):
    Path("hops.csv").write_text(f"{HEADER}2,2,3,4,12\n{row}\n")
    with pytest.raises(UsageError, match="line 3"):
        read_profile(Path("hops.csv"))


def test_each_benchmark_runs_on_one_rank(device):
    """On a GPU, that is over NCCL."""
    for collective in COLLECTIVES:
        rows = measure(CollectiveBenchmark(collective, ["64KiB", 100], 2), device)
        assert rows["64KiB/bytes"].tolist() == pytest.approx([65536] * 2, rel=0.05)
        assert_part_of(2 * (rows["100B/latency_ms"] + rows["64KiB/latency_ms"]), rows["wall_ms"])
    for mode in ["sync", "async", "host_read", *["side_stream"] * (device == "cuda")]:
        rows = measure(OverlapBenchmark(mode, "4KiB", 32, 2, 2), device)
        assert_part_of(2 * rows["together_ms"], rows["wall_ms"])
    for attention in ("hstu", "softmax"):
        assert measure(RingBenchmark(attention, 100, 3, 2, 32), device)["1x1/fwd_bytes"].tolist() == [0, 0]
    on_device, on_host = (Mesh(1).new_group(torch.zeros(1, 1).long().numpy(), host) for host in (False, True))
    x = torch.arange(16, dtype=torch.uint8, device=device)
    assert on_device.reduce_scatter(on_device.all_gather(x)).tolist() == x.tolist()
    if device == "cuda":  # Gloo cannot send to itself.
        assert on_device.pass_on(x)().tolist() == x.tolist()
    assert on_host.unshard(on_host.shard(x, 0), 0).tolist() == x.tolist()


@pytest.mark.parametrize(
    "benchmark", [CollectiveBenchmark("all_to_all", [400]), OverlapBenchmark("sync", 400, 8)], ids=["sweep", "overlap"]
)
def test_a_payload_that_does_not_arrive_fails_the_run(benchmark, monkeypatch):
    exchange = dist.all_to_all_single
    monkeypatch.setattr(dist, "all_to_all_single", lambda out, sent, *_, **__: exchange(out[3:], sent[3:]))
    with pytest.raises(RuntimeError, match="gave rank 0 3 wrong element"):
        measure(benchmark)


@pytest.mark.slow
def test_comms_gives_bandwidths_as_nccl_tests_defines_them():
    printed, _ = recbench("run", "comms", "--size=small", "--set=trainer.devices=3", "--set=model.iterations=1", *QUICK)
    runs = {run.info.run_name: run for run in stored_runs("comms")}
    assert len(runs) == 10
    for name, run in runs.items():
        rows = stored_rows(run)
        assert len(rows) == 3 * 3
        if name.startswith("overlap"):
            saved = rows["comm_alone_ms"] + rows["compute_alone_ms"] - rows["together_ms"]
            assert rows["hidden_share"].tolist() == pytest.approx((saved / rows["comm_alone_ms"]).tolist())
            continue
        assert rows["4MiB/bytes"].tolist() == pytest.approx([2**22] * 9, rel=0.01)
        rate = rows["4MiB/bytes"] / (rows["4MiB/latency_ms"] / 1000) / 1e9
        assert rows["4MiB/algbw_gb_per_s"].tolist() == pytest.approx(rate.tolist())
        factor = 4 / 3 if name == "all-reduce" else 2 / 3
        assert rows["4MiB/busbw_gb_per_s"].tolist() == pytest.approx((factor * rate).tolist())
        assert run.data.metrics["4MiB/algbw_gb_per_s.mean"] == pytest.approx(rate[-3:].min(), rel=1e-3)
    for shown in (printed, artifact(runs["all-reduce"], "report.html").read_text()):
        assert "busbw GB/s" in shown
        assert "Hidden" in shown
    compared = json.loads(recbench("compare", "comms", "--metric=1MiB/latency_ms", "--json")[0])["comparisons"]
    assert {each["baseline"] for each in compared} == {"all-to-all", "overlap-sync"}


@pytest.mark.slow
def test_ring_attention_sends_the_bytes_of_the_formulas_and_names_the_best_split():
    settings = ["--variant=hstu-bf16-gradients,softmax", "--set=model.dtype=bf16", "--set=model.tokens=32"]
    printed, _ = recbench("run", "ring-attention", "--size=small", *settings, *QUICK)
    chunk, lse = 32 * 4 * 64 * 2, 32 * 4 * 4
    runs = stored_runs("ring-attention")
    assert len(runs) == 2
    for run in runs:
        name, rows = run.info.run_name, stored_rows(run)
        softmax, wider = name.startswith("softmax"), 1 if name.endswith("bf16-gradients") else 2
        assert len(rows) == 4 * 3
        for a, b in [(1, 4), (2, 2), (4, 1)]:
            own = rows.filter(like=f"{a}x{b}/").rename(columns=lambda column: column.partition("/")[2])
            extra = softmax * (a - 1) * lse
            assert set(own["fwd_bytes"]) == {2 * chunk * (a + b - 2) + extra}
            backward = chunk * ((2 + softmax + wider) * (a - 1) + (2 + 2 * wider) * (b - 1))
            assert set(own["bwd_bytes"]) == {backward + extra}
            hops = ["fwd_q", "fwd_out", "bwd_dqol", "bwd_dq"] * (a > 1) + ["fwd_kv", "bwd_kv", "bwd_dkv"] * (b > 1)
            times = {"fwd_comp_ms", "bwd_comp_ms", "forward_ms", "backward_ms", *(f"{hop}_comm_ms" for hop in hops)}
            assert set(own.filter(like="_ms")) == times
            assert (own[list(times)] > 0).all(axis=None)
        assert_part_of(rows.filter(regex="/(forward|backward)_ms").sum(axis=1), rows["step_ms"])
    a, b = json.loads(recbench("compare", "ring-attention", "--json")[0])["best_splits"]["softmax"]["forward"]
    assert f"The best forward split of softmax is {a}×{b}" in printed

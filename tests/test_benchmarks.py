"""The benchmarks of several ranks, and the rule for the best split."""

import json
import os
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from helpers import artifact, make_trainer, recbench, spooled_rows, spooling_callback, stored_rows, stored_runs

from recbench.analysis.splits import best_split, read_profile, transfer_ms
from recbench.errors import UsageError
from recbench.micro.base import Steps
from recbench.micro.comms import CollectiveBenchmark, OverlapBenchmark
from recbench.micro.ring import RingBenchmark
from recbench.parallel.mesh import Mesh
from recbench.training.strategy import RankStrategy

COLLECTIVES = ["all_to_all", "all_to_all_skewed", "all_reduce", "all_gather", "reduce_scatter", "jagged", "pooled"]
HEADER = "a,b,fwd_q_comm_ms,fwd_out_comm_ms,fwd_kv_comm_ms\n"
QUICK = ["--repeats=1", "--set=data.steps=3"]


def measure(benchmark, device):
    perf = spooling_callback(warmup_steps=0)
    make_trainer(device, strategy=RankStrategy(), callbacks=[perf]).fit(benchmark, Steps(2))
    return spooled_rows(perf)


def test_the_best_split_has_the_least_time_in_hops():
    Path("hops.csv").write_text(f"{HEADER}1,4,,,10\n2,2,3,4,12\n4,1,3,4,\n")
    profile = read_profile(Path("hops.csv"))
    assert [transfer_ms("forward", split, hops) for split, hops in profile.items()] == [30, 19, 21]
    assert (best_split("forward", profile), best_split("backward", profile)) == ((2, 2), None)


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
        assert (rows["100B/latency_ms"] > 0).all()
    for mode in ["sync", "async", "host_read", *["side_stream"] * (device == "cuda")]:
        assert (measure(OverlapBenchmark(mode, "4KiB", 32, 2, 2), device)["together_ms"] > 0).all()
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
        measure(benchmark, "cpu")


@pytest.mark.slow
def test_comms_gives_bandwidths_as_nccl_tests_defines_them():
    printed, _ = recbench("run", "comms", "--size=small", "--set=trainer.devices=3", *QUICK)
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
    settings = ["--set=model.dtype=bf16", "--set=model.tokens=32"]
    printed, _ = recbench("run", "ring-attention", "--size=small", *settings, *QUICK)
    chunk, lse = 32 * 4 * 64 * 2, 32 * 4 * 4
    for run in stored_runs("ring-attention"):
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
    a, b = json.loads(recbench("compare", "ring-attention", "--json")[0])["best_splits"]["softmax"]["forward"]
    assert f"The best forward split of softmax is {a}×{b}" in printed

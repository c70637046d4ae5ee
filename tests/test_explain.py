"""`recbench explain` names the planted cause first, and finds nothing in healthy runs."""

import gzip
import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import pytest
import torch
from helpers import ROOT, child_environment
from made_up import Shelf, as_json, call, rows

from recbench.analysis.causes.ranks import straggler_from_waits
from recbench.training import faults

pytestmark = pytest.mark.usefixtures("empty_store", "one_thread", "nothing_compiled")

RECORDED = ROOT / "tests" / "recorded"


@pytest.fixture
def one_thread():
    """On a busy machine torch's threads wait for each other, for longer than a planted mistake takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def nothing_compiled():
    torch.compiler.reset()


def causes(explained):
    return [finding["cause"] for finding in explained["findings"]]


def first(capsys, run, *flags):
    return as_json(capsys, "explain", run, *flags)["findings"][0]


def test_a_healthy_run_has_no_findings_and_an_extra_kernel_is_found_against_it(capsys, device):
    planted.train("healthy", device=device)
    planted.train("again", device=device)
    planted.train("sorting", faults.SortedGradients(1 if device == "cuda" else 40), device=device)
    assert causes(as_json(capsys, "explain", "healthy")) == []
    assert causes(as_json(capsys, "explain", "again", "--against=healthy")) == []

    explained = as_json(capsys, "explain", "sorting", "--against=healthy")
    assert (causes(explained), "aten::sort" in explained["findings"][0]["where"]) == (["kernel"], True)
    total = explained["findings"][0]["ms_per_step"] + explained["unexplained_ms"]
    assert total == pytest.approx(explained["difference_ms"])
    assert explained["unexplained_ms"] < total / 2
    reverse = as_json(capsys, "explain", "healthy", "--against=sorting")
    assert (causes(reverse), [saving["cause"] for saving in reverse["savings"]]) == ([], ["kernel"])


def test_the_compilers_own_work_is_no_kernel(capsys):
    planted.train("healthy")
    # Slower by more than the compiling, so that there is time left to blame on kernels.
    planted.train("compiling", faults.CompiledWindow(every=4), seconds=0.04)
    explained = as_json(capsys, "explain", "compiling", "--against=healthy")
    assert causes(explained) == ["recompile"]


@pytest.mark.parametrize(
    ("cause", "plant", "steps"),
    [
        ("data_wait", lambda: {"loader_seconds": 0.04}, list(range(5, 30))),
        ("gc", lambda: [faults.CollectByHand(every=10)], [10, 20]),
        ("recompile", lambda: [faults.CompiledWindow(every=10)], [10, 20]),
        ("memory_growth", lambda: [faults.KeptOutputs(mib=16)], list(range(5, 30))),
    ],
)
def test_the_rows_alone_show(cause, plant, steps, capsys, device):
    callbacks, settings = ([], fault) if isinstance(fault := plant(), dict) else (fault, {})
    settings |= {"samples": 8} if cause == "recompile" else {}  # Or the GPU's queue would hide it.
    planted.train("run", *callbacks, device=device, steps=30, profile_steps=0, **settings)
    explained = as_json(capsys, "explain", "planted/run")
    finding = explained["findings"][0]
    assert (causes(explained), finding["steps"], finding["rank"]) == ([cause], steps, 0)
    assert {"host_sync", "exposed_comms", "kernel"} <= {each["cause"] for each in explained["unchecked"]}


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cause", "fault", "call_made"),
    [
        ("host_sync", faults.GradientNorms, "aten::item"),
        ("allocator", faults.DriverWorkspace, "cudaFree"),
        ("allocator", faults.GrowingBuffer, "aten::empty"),
        ("recompile", faults.TritonWindow, None),
    ],
)
def test_a_gpu_shows(cause, fault, call_made, capsys, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("triton").absolute()))
    planted.train("run", fault(), device="cuda", precision="bf16-mixed", samples=32768)
    finding = first(capsys, "run")
    assert finding["cause"] == cause
    if call_made:
        assert "faults.py" in finding["where"]
        assert call_made in finding["where"]


@pytest.mark.gpu
def test_a_loader_that_the_gpu_hides_is_no_finding(capsys):
    planted.train("run", device="cuda", loader_seconds=0.005, profile_steps=0)
    assert causes(as_json(capsys, "explain", "run")) == []


@pytest.mark.slow
def test_two_ranks(capsys, device):
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([sys.executable, *launcher, planted.__file__, device], env=child_environment(), check=True)
    assert as_json(capsys, "explain", "healthy")["findings"] == []
    for name, cause, where in [
        ("slow-forward", "straggler", "forward, at planted.py"),
        ("slow-backward", "straggler", "backward"),
        ("slow-loader", "data_wait", ""),
    ]:
        for flags in ([], ["--against=healthy"]):
            (finding,) = as_json(capsys, "explain", name, *flags)["findings"]
            assert (finding["cause"], finding["rank"]) == (cause, 1)
            assert finding["ms_per_step"] == pytest.approx(1000 * planted.LATE_SECONDS, rel=0.3)
            assert (finding["where"] or "").startswith(where)
    assert "straggler (in backward needs a trace" in call(capsys, "explain", "slow-backward-untraced").out

    exposed = first(capsys, "exposed")
    assert (exposed["cause"], exposed["overlap_share"] < 0.3) == ("exposed_comms", True)
    assert exposed["where"].startswith("gloo:all_reduce")
    if device == "cpu":
        assert causes(as_json(capsys, "explain", "hidden")) == []


def shelve_recorded(shelf, name, change=lambda trace: trace):
    trace = change((RECORDED / f"{name}.trace.json.gz").read_bytes())
    return shelf.add(name, pd.read_csv(RECORDED / f"{name}.csv"), files={"profile/rank0.trace.json.gz": trace})


@pytest.mark.parametrize(
    ("name", "cause", "where"),
    [
        ("starved-loader", "data_wait", ""),
        ("driver-malloc", "allocator", "in on_after_backward (cudaFree"),
        ("fragmented", "allocator", "in aten::empty"),
        ("host-sync", "host_sync", "in on_after_backward (cudaStreamSynchronize in aten::item)"),
        ("recompile", "recompile", ""),
        ("triton-recompile", "recompile", ""),
        ("extra-kernel", "kernel", "in aten::sort"),
        ("garbage", "gc", ""),
        ("leak", "memory_growth", "gpu_alloc_gib"),
    ],
)
def test_runs_recorded_on_an_h100(name, cause, where, capsys):
    shelf = Shelf()
    shelve_recorded(shelf, "healthy")
    shelve_recorded(shelf, name)
    explained = as_json(capsys, "explain", name, "--against=healthy")
    assert causes(explained) == [cause]
    assert where in (explained["findings"][0]["where"] or "")
    assert abs(explained["unexplained_ms"]) < 0.3 * max(explained["difference_ms"], 1)
    assert ("outside torch's allocator" in explained["findings"][0]["evidence"]) == (name == "driver-malloc")
    assert causes(as_json(capsys, "explain", name)) == ([] if cause == "kernel" else [cause])
    assert causes(as_json(capsys, "explain", "healthy")) == []


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        (lambda trace: trace[: len(trace) // 2], "it is cut short"),
        (lambda trace: gzip.compress(gzip.decompress(trace)[:5000]), "it is damaged"),
        (lambda trace: gzip.compress(b"[1]"), "it is damaged"),
        (lambda trace: gzip.compress(b'{"traceEvents": []}'), "it holds no whole step"),
    ],
)
def test_a_broken_trace_leaves_the_rows(change, problem, capsys):
    shelve_recorded(Shelf(), "fragmented", change)
    printed = call(capsys, "explain", "fragmented")
    assert "1. allocator" in printed.out
    assert "Not checked: host_sync" in printed.out
    assert problem in printed.err


def test_only_the_data_wait_that_idles_the_gpu_counts(capsys):
    shelf = Shelf()
    for name, step_ms in (("hidden", 100.0), ("exposed", 125.0)):
        phases = {"forward_ms": 30.0, "backward_ms": 60.0, "optimizer_ms": 10.0}
        shelf.add(name, rows(step_ms=step_ms, gpu_ms=step_ms, data_ms=90.0, **phases))
    assert causes(as_json(capsys, "explain", "hidden")) == []
    assert first(capsys, "exposed")["ms_per_step"] == 25


def test_a_recompile_that_the_gpu_hides_and_an_idle_gpu_are_mentioned(capsys):
    step = np.arange(105)
    busy = {"traced": step >= 100, "gpu_busy_ms": np.where(step >= 100, 8.0, np.nan)}
    Shelf().add("run", rows(step_ms=24.0, gpu_ms=24.0, compiles=1.0 * (step % 10 == 0), **busy))
    printed = call(capsys, "explain", "run").out
    assert "No findings" in printed
    assert "Below the threshold: recompile 0.00 ms" in printed
    assert "The GPU works for only 8.00 ms" in printed


def test_light_batches_in_the_trace_are_not_taken_for_an_idle_gpu(capsys):
    traced = np.arange(105) >= 100
    step_ms = np.where(traced, 8.0, 24.0)
    columns = {"tokens": step_ms, "traced": traced, "gpu_busy_ms": np.where(traced, 8.0, np.nan)}
    Shelf().add("run", rows(step_ms=step_ms, gpu_ms=step_ms, **columns))
    assert "The GPU works for only" not in call(capsys, "explain", "run").out


def test_causes_are_ranked_and_larger_batches_are_not_blamed_on_the_allocator(capsys):
    tokens = np.random.default_rng(0).uniform(1, 10, 105)
    step, zero = np.arange(105), {"malloc_retries": 0.0, "compiles": 0.0}
    sizes = {"tokens": tokens, "device_mallocs": 1.0 * (tokens > 8)}
    shelf = Shelf()
    shelf.add("zipf", rows(step_ms=10 * tokens, gpu_ms=10 * tokens, **sizes, **zero))
    assert causes(as_json(capsys, "explain", "zipf")) == []

    pauses, compiles = 100.0 * (step % 10 == 1), 1.0 * (step % 50 == 0)
    shelf.add("both", rows(step_ms=50 + pauses + 1000 * compiles, gc_ms=pauses + 300 * compiles, compiles=compiles))
    found = as_json(capsys, "explain", "both")["findings"]
    assert [(each["cause"], each["ms_per_step"]) for each in found] == [("recompile", 20), ("gc", 10)]


def test_a_straggler_is_reported_once_and_not_as_the_others_communication(capsys):
    shelf = Shelf()
    for name, waits in (("even", [2, 2, 2, 2]), ("uneven", [32, 32, 2, 32]), ("chatty", [22, 22, 22, 22])):
        jitter = np.random.default_rng(0).random((4, 105))
        ranks = [rows(50 + max(waits), rank=rank, comm_wait_ms=waits[rank] + jitter[rank]) for rank in range(4)]
        shelf.add(name, pd.concat(ranks))
    assert causes(as_json(capsys, "explain", "even")) == []
    (finding,) = as_json(capsys, "explain", "uneven", "--against=even")["findings"]
    assert (finding["cause"], finding["rank"], round(finding["ms_per_step"])) == ("straggler", 2, 30)
    (finding,) = as_json(capsys, "explain", "chatty", "--against=even")["findings"]
    assert (finding["cause"], round(finding["ms_per_step"])) == ("exposed_comms", 20)


@pytest.mark.parametrize(("steps", "ranks"), [(5, 2), (5, 16), (100, 2), (100, 16)])
def test_chance_seldom_makes_a_straggler_and_does_not_hide_one(steps, ranks):
    def blamed(waits):
        return [straggler_from_waits(each, np.arange(steps), list(range(ranks))).rank for each in waits]

    waits = np.random.default_rng(0).normal(50, 4, (1000, steps, ranks))
    assert sum(rank is not None for rank in blamed(waits)) <= 20
    waits[:, :, 1] -= 40
    assert set(blamed(waits)) == {1}


def test_loading_a_kernel_is_a_sync(capsys):
    """Written after a real trace: aten::mm returns once the GPU has finished, and it then idles for 20 ms."""
    events = []
    for step in range(5, 9):
        at = step * 100_000
        events.append({"cat": "user_annotation", "name": f"ProfilerStep#{step}", "ts": at, "dur": 100_000})
        events.append({"cat": "cpu_op", "name": "aten::mm", "ts": at + 1_000, "dur": 50_000})
        events.append({"cat": "overhead", "name": "Lazy Function Loading", "ts": at + 50_500, "dur": 100})
        for number, (start, length) in enumerate([(0, 50_000), (70_000, 30_000)]):
            link = {"args": {"correlation": 2 * step + number}}
            events.append({"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": at + start, "dur": 1} | link)
            events.append({"cat": "kernel", "name": "gemm", "ts": at + start, "dur": length} | link)
    Shelf().add("run", rows(100), files=written_traces(events, ranks=1))
    (finding,) = as_json(capsys, "explain", "run")["findings"]
    assert (finding["cause"], finding["ms_per_step"]) == ("host_sync", pytest.approx(20))
    assert "loading a kernel in aten::mm" in finding["where"]


def written_traces(events, ranks):
    trace = {"traceEvents": [{"ph": "X", "tid": 1} | each for each in events], "recbench": {"allocator": "native"}}
    return {f"profile/rank{rank}.trace.json.gz": gzip.compress(json.dumps(trace).encode()) for rank in range(ranks)}


def test_nccl_kernels_beside_compute_count_as_overlap(capsys):
    """A written trace, since NCCL needs a GPU for each rank. Of a 40 ms all-reduce, 10 ms run beside a kernel."""
    events = []
    for step in range(5, 9):
        at = step * 100_000
        events.append({"cat": "user_annotation", "name": f"ProfilerStep#{step}", "ts": at, "dur": 100_000})
        for number, (name, start, length) in enumerate([("gemm", 100, 69_000), ("ncclAllReduce(x)", 59_100, 40_000)]):
            link = {"args": {"correlation": 2 * step + number}}
            events.append({"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": at + 10 + number, "dur": 1} | link)
            events.append({"cat": "kernel", "name": name, "ts": at + start, "dur": length} | link)
    files = written_traces(events, ranks=2)
    Shelf().add("run", pd.concat([rows(100, rank=rank) for rank in range(2)]), files=files)
    (finding,) = as_json(capsys, "explain", "run")["findings"]
    assert (finding["cause"], finding["where"]) == ("exposed_comms", "ncclAllReduce")
    assert (finding["ms_per_step"], finding["overlap_share"]) == pytest.approx((30, 0.25))

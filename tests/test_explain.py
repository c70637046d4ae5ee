"""`recbench explain` names the planted cause first, and finds nothing in healthy runs.

What it concludes from a CPU's timings depends on what else the machine does. So that is tested on recorded runs, and
a live run only has to show its cause among others.
"""

import gzip
import json
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import planted
import pytest
import torch
from helpers import ROOT
from made_up import Shelf, as_json, call, rows

from recbench.analysis.causes.ranks import straggler_from_waits
from recbench.tracking.traces import trace_name
from recbench.training import faults

pytestmark = pytest.mark.usefixtures("empty_store", "one_thread")

RECORDED = ROOT / "tests" / "recorded"
LOOPS = ("lightning", "plain")
in_either_loop = pytest.mark.parametrize("loop", LOOPS)
recorded_or_on_a_gpu = pytest.mark.parametrize(
    ("source", "loop"),
    [("recorded", None), *(pytest.param("cuda", loop, marks=pytest.mark.gpu(alone=True)) for loop in LOOPS)],
)


@pytest.fixture
def one_thread():
    """On a busy machine torch's threads wait for each other, for longer than a planted mistake takes."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def causes(explained):
    return [finding["cause"] for finding in explained["findings"]]


def first(capsys, run, *flags):
    explained = as_json(capsys, "explain", run, *flags)
    assert explained["findings"], json.dumps(explained)
    return explained["findings"][0]


def shelve_recorded(name, folder=RECORDED, change=lambda trace: trace):
    paths = folder / f"{name}.trace.json.gz", folder / f"{name}.rank1.trace.json.gz"
    traces = {trace_name(rank): change(path.read_bytes()) for rank, path in enumerate(paths) if path.exists()}
    Shelf().add(name, pd.read_csv(folder / f"{name}.csv"), files=traces)


def plant(source, *names, loop=None):
    for name in names:
        if source == "recorded":
            shelve_recorded(name, RECORDED / "cpu")
        else:
            planted.on_one_rank(name, source, loop)


@pytest.mark.parametrize("cause", ["data_wait", "gc", "recompile", "memory_growth"])
@in_either_loop
def test_a_live_run_shows(cause, loop, capsys):
    plant("cpu", cause, loop=loop)
    explained = as_json(capsys, "explain", cause)
    assert cause in causes(explained)


@in_either_loop
def test_live_traces_show_an_extra_kernel(loop, capsys):
    planted.train("healthy", loop=loop, steps=20, seconds=0)
    planted.train("sorting", faults.SortedGradients(100), loop=loop, steps=20, seconds=0)
    assert "kernel" in causes(as_json(capsys, "explain", "sorting", "--against=healthy"))


@pytest.mark.slow
@in_either_loop
def test_live_ranks_show_a_straggler_and_exposed_collectives(loop, capsys):
    planted.launch_two_ranks("cpu", "slow-forward", "exposed", loop=loop)
    assert "straggler" in causes(as_json(capsys, "explain", "slow-forward"))
    assert "exposed_comms" in causes(as_json(capsys, "explain", "exposed"))


@recorded_or_on_a_gpu
def test_a_healthy_run_has_no_findings_and_an_extra_kernel_is_found_against_it(source, loop, capsys):
    plant(source, "healthy", "again", "kernel", loop=loop)
    assert causes(as_json(capsys, "explain", "healthy")) == []
    assert causes(as_json(capsys, "explain", "again", "--against=healthy")) == []

    explained = as_json(capsys, "explain", "kernel", "--against=healthy")
    assert causes(explained) == ["kernel"]
    assert "aten::sort" in explained["findings"][0]["where"]
    before, after = (each["value"] for each in as_json(capsys, "compare", "healthy", "kernel")["variants"])
    assert explained["difference_ms"] == pytest.approx(after - before)
    assert explained["findings"][0]["ms_per_step"] == pytest.approx(after - before, rel=0.5)
    assert explained["unexplained_ms"] < (after - before) / 2
    reverse = as_json(capsys, "explain", "healthy", "--against=kernel")
    assert causes(reverse) == []
    assert [saving["cause"] for saving in reverse["savings"]] == ["kernel"]


def test_the_compilers_own_work_is_no_kernel(capsys):
    plant("recorded", "healthy", "compiling")
    assert causes(as_json(capsys, "explain", "compiling", "--against=healthy")) == ["recompile"]


@recorded_or_on_a_gpu
@pytest.mark.parametrize(
    ("cause", "steps"),
    [("data_wait", range(5, 30)), ("gc", [10, 20]), ("recompile", [10, 20]), ("memory_growth", range(5, 30))],
)
def test_the_step_records_alone_show(cause, steps, source, loop, capsys):
    plant(source, cause, loop=loop)
    explained = as_json(capsys, "explain", cause)
    assert causes(explained) == [cause]
    assert explained["findings"][0]["steps"] == list(steps)
    assert explained["findings"][0]["rank"] == 0
    assert {"host_sync", "exposed_comms", "kernel"} <= {each["cause"] for each in explained["unchecked"]}


@pytest.mark.gpu(alone=True)
@pytest.mark.parametrize(
    ("cause", "fault", "call_made"),
    [
        ("host_sync", faults.GradientNorms, "aten::item"),
        ("allocator", faults.DriverWorkspace, "cudaFree"),
        ("allocator", faults.GrowingBuffer, "aten::empty"),
        ("recompile", faults.TritonWindow, None),
    ],
)
@in_either_loop
def test_a_gpu_shows(cause, fault, call_made, loop, capsys, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(Path("triton").absolute()))
    if fault is faults.TritonWindow:  # Or a process that ran the other loop would still hold its kernels.
        monkeypatch.delitem(sys.modules, "recbench.training.fault_kernel", raising=False)
    # One pass over the gradients costs little more than the threshold, and is not always a finding.
    copies = 8 if fault is faults.GradientNorms else 1
    mistakes = [fault() for _ in range(copies)]
    planted.train("run", *mistakes, loop=loop, device="cuda", precision="bf16-mixed", samples=32768)
    finding = first(capsys, "run")
    assert finding["cause"] == cause
    if call_made:
        assert "faults.py" in finding["where"]
        assert call_made in finding["where"]


@pytest.mark.gpu(alone=True)
def test_a_loader_that_the_gpu_hides_is_no_finding(capsys):
    planted.train("run", device="cuda", loader_seconds=0.005, profile_steps=0)
    assert causes(as_json(capsys, "explain", "run")) == []


@pytest.mark.parametrize(
    ("source", "loop"),
    [
        ("recorded", None),
        *(pytest.param("cuda", loop, marks=[pytest.mark.gpu(alone=True), pytest.mark.slow]) for loop in LOOPS),
    ],
)
def test_two_ranks(source, loop, capsys):
    if source == "cuda":
        planted.launch_two_ranks("cuda", loop=loop)
    else:
        plant(source, "healthy-ranks", "slow-forward", "slow-backward", "slow-backward-untraced", "slow-loader")
        plant(source, "exposed", "hidden")
    assert causes(as_json(capsys, "explain", "healthy-ranks")) == []
    for name, cause, where in [
        ("slow-forward", "straggler", "forward, at planted.py"),
        ("slow-backward", "straggler", "backward"),
        ("slow-loader", "data_wait", ""),
    ]:
        for flags in ([], ["--against=healthy-ranks"]):
            finding, *others = as_json(capsys, "explain", name, *flags)["findings"]
            assert (finding["cause"], finding["rank"], others) == (cause, 1, [])
            assert finding["ms_per_step"] == pytest.approx(1000 * planted.LATE_SECONDS, rel=0.3)
            assert (finding["where"] or "").startswith(where)
    if source == "cuda":  # Its rows have the waits. The recorded ones are older.
        assert first(capsys, "slow-backward-untraced")["rank"] == 1
    else:
        assert "straggler (in backward needs a trace" in call(capsys, "explain", "slow-backward-untraced").out

    exposed = first(capsys, "exposed")
    assert exposed["cause"] == "exposed_comms"
    assert exposed["overlap_share"] < 0.3
    assert exposed["where"].startswith("gloo:all_reduce")
    if source == "recorded":
        assert causes(as_json(capsys, "explain", "hidden")) == []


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
    shelve_recorded("healthy")
    shelve_recorded(name)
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
def test_a_broken_trace_leaves_the_step_records(change, problem, capsys):
    shelve_recorded("fragmented", change=change)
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


def test_a_long_step_is_a_stall_unless_the_rows_show_its_cause(capsys):
    shelf, spike = Shelf(), 2750.0 * (np.arange(105) == 17)
    shelf.add("spiky", rows(step_ms=250 + spike))
    shelf.add("long", rows(steps=50_000, step_ms=250 + 2750.0 * (np.arange(50_005) == 17)))
    for name in ("spiky", "long"):
        (finding,) = as_json(capsys, "explain", name)["findings"]
        assert (finding["cause"], finding["steps"]) == ("stall", [17])
        assert "Step 17 took 3,000 ms" in finding["evidence"]
    ranks = [rows(rank=rank, step_ms=250 + spike, comm_wait_ms=spike * (rank != 2)) for rank in range(3)]
    shelf.add("ranks", pd.concat(ranks))
    assert [(each["cause"], each["rank"]) for each in as_json(capsys, "explain", "ranks")["findings"]] == [("stall", 2)]

    for column, cause in {"data_ms": "data_wait", "gc_ms": "gc", "cpu_wait_ms": "busy_machine"}.items():
        pause = np.pad(spike, (0, 4900))
        shelf.add(cause, rows(steps=5000, step_ms=100 + pause, **{column: pause}))
        (finding,) = as_json(capsys, "explain", cause)["findings"]
        assert (finding["cause"], "one pause, of 2,750 ms in step 17" in finding["evidence"]) == (cause, True)

    step, tokens = np.arange(20), np.random.default_rng(0).normal(1000, 100, 20)
    shelf.add("twice", rows(steps=15, step_ms=10 + 500.0 * np.isin(step, (8, 14))))
    shelf.add("also heaviest", rows(steps=15, step_ms=10 + 500.0 * (step == 17), tokens=tokens + 400 * (step == 17)))
    assert [first(capsys, name)["steps"] for name in ("twice", "also heaviest")] == [[8, 14], [17]]

    updates = np.where(np.arange(105) % 16 == 0, 60, np.nan)
    shelf.add("updating", rows(step_ms=10 + np.nan_to_num(updates), optimizer_ms=updates))
    shelf.add("heavy batch", rows(step_ms=(tokens := 100 + np.arange(105) + spike), tokens=tokens))
    shelf.add("accumulating", rows(step_ms=100 + 400.0 * (np.arange(105) % 4 == 0)))
    for name in ("heavy batch", "accumulating", "updating"):
        assert causes(as_json(capsys, "explain", name)) == []


@pytest.mark.parametrize(("column", "tables"), [("rss_gib", "host_gib"), ("gpu_alloc_gib", "hbm_gib")])
def test_a_rank_that_holds_more_memory_is_named_unless_its_tables_or_batches_explain_that(column, tables, capsys):
    def add(name, *held, **settings):
        Shelf().add(name, pd.concat(rows(rank=rank, **{column: gib}) for rank, gib in enumerate(held)), **settings)

    add("heavy", 0.5, 0.5 + 200 / 1024)
    (finding,) = as_json(capsys, "explain", "heavy")["findings"]
    assert (finding["cause"], finding["rank"], finding["where"]) == ("memory_imbalance", 1, column)
    assert "200 MiB more" in finding["evidence"]
    plan = {"ranks": [{"rank": 0, tables: 0}, {"rank": 1, tables: 0.2}], "imbalance": {}}
    add("planned", 0.5, 0.7, files={"sharding_plan.json": plan})
    add("uneven batches", *np.random.default_rng(0).uniform(10, 30, (8, 105)))
    for name in ("planned", "uneven batches"):
        assert causes(as_json(capsys, "explain", name)) == []


def test_waits_that_only_the_warm_up_has_hide_no_straggler(capsys):
    waits = np.where(np.arange(105) == 0, 1.0, np.nan)
    phases = [{"forward_ms": 10.0 + 80 * rank, "backward_ms": 90.0 - 80 * rank} for rank in range(2)]
    Shelf().add("run", pd.concat(rows(100, rank=rank, comm_wait_ms=waits, **phases[rank]) for rank in range(2)))
    finding = first(capsys, "run")
    assert (finding["cause"], finding["rank"], finding["ms_per_step"]) == ("straggler", 1, 80)


def test_what_passes_the_threshold_is_never_called_below_it(capsys):
    jitter = np.random.default_rng(0).random(105) / 10
    Shelf().add("run", pd.concat(rows(100, rank=rank, comm_wait_ms=7 * rank + jitter * rank) for rank in range(2)))
    printed = call(capsys, "explain", "run").out
    assert "No more than healthy runs have: straggler 7.0" in printed
    assert "Below the threshold" not in printed


def test_causes_that_add_up_to_more_than_the_difference_leave_a_negative_remainder(capsys):
    """A new kernel takes 30 ms, and for some of that the GPU used to be idle."""
    for name, step_ms, kernel_ms in (("before", 100.0, 0.001), ("after", 120.0, 30), ("hidden", 101.0, 30)):
        events = []
        for step in range(5, 9):
            at, link = step * 200_000, {"args": {"correlation": step}}
            events.append({"cat": "user_annotation", "name": f"ProfilerStep#{step}", "ts": at, "dur": 200_000})
            events.append({"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": at + 1, "dur": 1} | link)
            events.append({"cat": "kernel", "name": "sort", "ts": at + 2, "dur": 1000 * kernel_ms} | link)
        Shelf().add(name, rows(step_ms=step_ms), files=written_traces(events, ranks=1))
    explained = as_json(capsys, "explain", "after", "--against=before")
    assert (causes(explained), explained["unexplained_ms"]) == (["kernel"], pytest.approx(-10, abs=0.01))
    assert "-10.00 is unexplained" in call(capsys, "explain", "after", "--against=before").out
    assert causes(as_json(capsys, "explain", "hidden", "--against=before")) == []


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


def played_steps(launch_us, sync=True, stream=7):
    """The events of five steps, and a step's ms. Each has 40 kernels of 200 µs, a read, and 60 tiny kernels."""
    events, host, free_at, starts = [], 0, {}, []

    def launch(kind, length, stream):
        nonlocal host
        link, start = {"args": {"correlation": len(events)}}, max(host + 5, free_at.get(stream, 0))
        events.append({"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": host, "dur": 1} | link)
        events.append({"cat": kind, "name": "work", "tid": stream, "ts": start, "dur": length} | link)
        host, free_at[stream] = host + launch_us, start + length

    for step in range(5, 10):
        starts.append(host)
        for _ in range(40):
            launch("kernel", 200, 7)
        launch("gpu_memcpy", 1, stream)
        if sync:
            wait = max(free_at[stream] - host, 5)
            events.append({"cat": "cuda_runtime", "name": "cudaStreamSynchronize", "ts": host, "dur": wait})
            host += wait
        for _ in range(60):
            launch("kernel", 1, 7)
        span = {"ts": starts[-1], "dur": host - starts[-1]}
        events.append({"cat": "user_annotation", "name": f"ProfilerStep#{step}"} | span)
    return events, max(host, *free_at.values()) / 5000


@pytest.mark.parametrize("stream", [7, 8], ids=["the busy stream", "another stream"])
@pytest.mark.parametrize("traced_pace", [1, 1.5, 2])
@pytest.mark.parametrize("launch_us", [30, 100, 130, 250])
def test_a_sync_costs_what_removing_it_saves_though_tracing_slows_the_host(launch_us, traced_pace, stream, capsys):
    (_, step_ms), (_, without) = (played_steps(launch_us, sync, stream) for sync in (True, False))
    traced, _ = played_steps(launch_us * traced_pace, stream=stream)
    Shelf().add("run", rows(step_ms=step_ms), files=written_traces(traced, ranks=1))
    found = [(each["cause"], each["ms_per_step"]) for each in as_json(capsys, "explain", "run")["findings"]]
    saved = step_ms - without
    assert found == ([("host_sync", pytest.approx(saved, rel=0.1))] if saved > 0.1 else [])


def test_nccl_kernels_beside_compute_count_as_overlap(capsys):
    """Written, as ranks that share a GPU hide next to nothing. Of a 40 ms all-reduce, 10 ms run beside a kernel."""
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

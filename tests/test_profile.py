"""Traces: what they hold, and that their steps stay out of the summaries."""

import gc
import gzip
import json
import pickle
import sys
import time
from collections import Counter
from pathlib import Path

import planted
import pytest
import tiny
import torch
from helpers import (
    artifact,
    fit,
    make_trainer,
    on_an_idle_device,
    spool_of,
    spooled_rows,
    spooling_callback,
    stored_rows,
    stored_runs,
)

from recbench import PerfCallback
from recbench.monitor.profiler import LineSampler
from recbench.tracking.traces import Trace, trace_name


def trace_of(callback):
    return Trace.read(spool_of(callback).artifacts / trace_name(0))


@pytest.mark.usefixtures("empty_store")
@on_an_idle_device
def test_the_last_steps_are_traced_and_left_out_of_the_summaries(device):
    planted.train("run", device=device, steps=20, profile_steps=3)
    (run,) = stored_runs("planted")
    rows = stored_rows(run)
    assert (rows.step.tolist(), rows.step[rows.traced].tolist()) == (list(range(20)), list(range(14, 20)))
    assert run.data.metrics["step_ms.mean"] == pytest.approx(rows.step_ms[5:14].mean(), rel=1e-4)

    trace = Trace.read(artifact(run, trace_name(0)))
    assert trace.steps.index.tolist() == [15, 16, 17]
    for phase in ("data", "copy", "forward", "backward", "optimizer"):
        assert trace.named(phase).query("step >= 0").step.tolist() == [15, 16, 17]
    events = json.loads(gzip.decompress(artifact(run, trace_name(0)).read_bytes()))["traceEvents"]
    assert all({"ph", "name", "pid", "tid"} <= event.keys() for event in events)
    if device == "cpu":
        assert "gpu_busy_ms" not in rows
        forward = trace.named("forward").iloc[-1]
        assert trace.line_during(forward.start, forward.end).endswith(" in training_step")
    else:
        busy = rows.set_index("step").gpu_busy_ms.dropna()
        assert busy.index.tolist() == [15, 16, 17]
        assert run.data.metrics["gpu_busy_ms.mean"] == pytest.approx(run.data.metrics["step_ms.p50"], rel=0.15)
        snapshot = pickle.loads(artifact(run, "profile/rank0.memory.pickle").read_bytes())
        assert any(entry.get("frames") for entry in snapshot["device_traces"][0])
        assert "<html>" in torch.cuda._memory_viz.trace_plot(snapshot)


@pytest.mark.parametrize("pipeline", ["base", "prefetch"])
def test_a_pipelines_phases_are_named_and_its_losses_unchanged(pipeline, device):
    def losses(*callbacks):
        module = tiny.module("dlrm", dynamic=True, pipeline=pipeline)
        return fit(module, tiny.data("dlrm", batches=10), device, callbacks, val_check_interval=4)[1]

    perf = spooling_callback(warmup_steps=1, profile_steps=3, profile_start=3)
    assert losses(perf) == pytest.approx(losses(), rel=1e-5)
    trace = trace_of(perf)
    assert trace.steps.index.tolist() == [3, 4, 5]  # Validation, before step 4, is in none of them.
    for phase in ("data", "copy", "input distribution", "embedding", "dense forward", "backward", "optimizer"):
        assert set(trace.named(phase).step) >= {3, 4, 5}, phase
    assert trace.named("dense forward").query("step >= 0").step.tolist() == [3, 4, 5]


def test_a_failure_within_the_window_keeps_the_whole_steps():
    perf = spooling_callback(warmup_steps=0, profile_steps=5, profile_start=1)
    with pytest.raises(RuntimeError, match="planted"):
        fit(tiny.module("dlrm"), tiny.data("dlrm"), callbacks=[perf, tiny.Fault(step=3)])
    assert (spooled_rows(perf).step.tolist(), trace_of(perf).steps.index.tolist()) == ([0, 1, 2], [1, 2])
    assert not torch.autograd._profiler_enabled()


def test_a_window_that_cannot_be_traced_is_said_so(capsys):
    perf = spooling_callback(profile_steps=2, profile_start=50)
    fit(tiny.module("dlrm"), tiny.data("dlrm"), callbacks=[perf])
    assert "ended before any step was traced" in capsys.readouterr().err
    with pytest.raises(ValueError, match="Set profile_steps too"):
        PerfCallback(profile_start=3)
    with pytest.raises(ValueError, match="one profiler at a time"):
        perf.setup(make_trainer(profiler="pytorch"), planted.Net(2, 0), "fit")


def test_the_sampler_finds_the_line_of_a_call_that_holds_the_gil():
    interval = sys.getswitchinterval()
    gc.collect()  # Or a full collection might outlast the calls.
    with LineSampler() as sampler:
        for _ in range(10):
            sum(range(3_000_000))
            line = sys._getframe().f_lineno - 1
            time.sleep(0.003)
    spent = Counter()
    for sample in sampler.samples:
        spent[sample.line] += sample.end - sample.start
    assert f"{Path(__file__).name}:{line} in " in spent.most_common(1)[0][0]
    assert sys.getswitchinterval() == interval

"""The wait for a core, and a GPU's power, clock and throttling: how they are measured, and what is made of them."""

import io
import os
import subprocess
import time

import numpy as np
import pandas as pd
import pytest
import torch
from helpers import spooled_rows, spooling_recorder
from made_up import Shelf, as_json, call, rows
from test_explain import causes, first

from recbench.analysis.comparison import compare_study
from recbench.analysis.explanation import explain_all
from recbench.analysis.output.overview import overview
from recbench.analysis.selection import select_each
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import tracking_uri
from recbench.tracking.summary import across_ranks, summarize, timed, with_index_types

pytestmark = pytest.mark.usefixtures("empty_store")

STEP = np.arange(105)


def gpu(ms, mhz, watts, rank=0, **reasons):
    throttled = dict.fromkeys(("power", "setting", "thermal", "hardware"), 0.0) | reasons
    state = {"gpu_clock_mhz": mhz, "gpu_power_w": watts} | {f"throttled/{key}": on for key, on in throttled.items()}
    return rows(rank=rank, step_ms=ms, gpu_ms=ms, samples=100.0, **state)


def notes_of(*names):
    verdicts = compare_study("study", select_each(Catalog(tracking_uri()), list(names)))
    return overview(verdicts, explain_all(verdicts), fits=lambda _: True).notes


def warnings_of(capsys, *runs):
    return " ".join(as_json(capsys, "compare", *runs)["comparisons"][0]["warnings"])


def test_a_thread_that_shares_its_core_waits_for_it_and_one_that_sleeps_does_not():
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])  # Of this thread, and of what it starts.
    rivals = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        with spooling_recorder() as recorder:
            for _ in range(3):
                end = time.thread_time() + 0.03
                while time.thread_time() < end:
                    pass
                recorder.step()
            time.sleep(0.3)
            recorder.step()
    finally:
        os.sched_setaffinity(0, cores)
        for rival in rivals:
            rival.kill()
            rival.wait()
    *working, sleeping = spooled_rows(recorder).itertuples()
    assert sum(row.cpu_wait_ms for row in working) > 90  # Twice its 90 ms of work, if the core is shared evenly.
    # In all, as a wait between reading the clock and the scheduler counts one step early.
    assert sum(row.step_ms - row.cpu_wait_ms for row in [*working, sleeping]) > 90 + 295
    assert sleeping.cpu_wait_ms < sleeping.step_ms - 295


def test_a_program_that_reports_the_machines_state_itself_keeps_its_values():
    with spooling_recorder() as recorder:
        recorder.step(cpu_wait_ms=12345, gpu_power_w=300)
    assert spooled_rows(recorder)[["cpu_wait_ms", "gpu_power_w"]].to_numpy().tolist() == [[12345, 300]]


def test_a_busy_machine_is_named_once_and_warned_of(capsys):
    shelf = Shelf()
    shelf.add("idle", rows(step_ms=100.0, cpu_wait_ms=2.0, data_ms=3.0, gc_ms=0.0))
    shelf.add("again", rows(step_ms=100.0, cpu_wait_ms=4.0, data_ms=3.0, gc_ms=0.0))
    shelf.add("busy", rows(step_ms=294.0, cpu_wait_ms=196.0, data_ms=9.0, gc_ms=0.0))
    shelf.add("older", rows(step_ms=100.0))
    for name, wait_ms in (("ranks", 15.0), ("busy ranks", 40.0)):
        shelf.add(name, pd.concat(rows(rank=rank, step_ms=100.0, cpu_wait_ms=wait_ms) for rank in range(2)))
    assert causes(as_json(capsys, "explain", "idle")) == causes(as_json(capsys, "explain", "ranks")) == []
    for arguments in (["again"], ["ranks"], ["again", "--against=idle"]):
        assert "busy_machine" not in causes(as_json(capsys, "explain", *arguments, "--threshold=0.001"))
    assert causes(as_json(capsys, "explain", "busy ranks")) == ["busy_machine"]
    shelf.add("slowed ranks", pd.concat(rows(rank=rank, step_ms=120.0, cpu_wait_ms=60.0) for rank in range(2)))
    assert causes(as_json(capsys, "explain", "slowed ranks", "--against=ranks")) == ["busy_machine"]
    assert causes(as_json(capsys, "explain", "busy")) == ["busy_machine"]
    explained = as_json(capsys, "explain", "busy", "--against=idle")
    assert (causes(explained), explained["unexplained_ms"]) == (["busy_machine"], pytest.approx(0))
    assert "waited for a core for 2% and 67% of a step" in warnings_of(capsys, "idle", "busy")
    assert "one waited for a core for 67%" in warnings_of(capsys, "older", "busy")
    assert warnings_of(capsys, "idle", "again") == warnings_of(capsys, "older", "idle") == ""
    (note,) = (note for note in notes_of("idle", "busy") if "busy," in note)
    assert "1 of 2 variant(s) waited for a core, for up to 67%" in note
    assert not any("machine" in note for note in notes_of("idle", "again"))
    assert "busy_machine" in call(capsys, "explain", "older").out.partition("Not checked")[2]


def test_a_wait_for_a_core_that_the_gpu_hides_is_no_finding(capsys):
    shelf, traced = Shelf(), {"traced": STEP >= 100, "gpu_busy_ms": np.where(STEP >= 100, 98.0, np.nan)}
    for name, columns in {"idle": {"cpu_wait_ms": 0.0}, "untraced": {}, "traced": traced}.items():
        shelf.add(name, rows(**{"step_ms": 100.0, "gpu_ms": 100.0, "cpu_wait_ms": 60.0} | columns))
    assert causes(as_json(capsys, "explain", "traced")) == []
    assert causes(as_json(capsys, "explain", "untraced", "--against=idle")) == []
    assert "the most that it cost" in first(capsys, "untraced")["evidence"]


def test_a_gpu_at_its_power_limit_is_healthy_and_a_hot_one_is_not(capsys):
    shelf, hot = Shelf(), 1.0 * (STEP >= 55)
    shelf.add("light", gpu(50.0, 1980, 400))
    shelf.add("healthy", gpu(100.0, 1400, 700, power=1.0))
    shelf.add("again", gpu(102.0, 1372, 700, power=1.0))
    shelf.add("heats-up", gpu(100 + 40 * hot, 1400 - 400 * hot, 700 - 200 * hot, power=1 - hot, thermal=hot))
    shelf.add("capped", gpu(140.0, 1000, 400, setting=1.0))
    shelf.add("one-hot", pd.concat([gpu(140.0, 1400, 500), gpu(140.0, 1000, 400, rank=1, thermal=1.0)]))

    for arguments in (["healthy"], ["again", "--against=healthy"], ["healthy", "--against=light"]):
        assert causes(as_json(capsys, "explain", *arguments)) == []
    assert warnings_of(capsys, "healthy", "again") == ""
    assert [note.partition(",")[0] for note in notes_of("healthy", "capped") if "throttled" in note] == [
        "capped: the GPU was throttled"
    ]
    for arguments, ms, rank, words in [
        (["heats-up"], 20, 0, "by heat in 50 of 100 steps, to 1,000 MHz"),
        (["capped"], 0, 0, "a lowered limit"),
        (["capped", "--against=healthy"], 40, 0, "estimated from the two clocks"),
        (["one-hot"], 40, 1, "1,400 MHz of the others"),
    ]:
        finding = first(capsys, *arguments)
        assert (finding["cause"], finding["ms_per_step"], finding["rank"]) == ("throttling", pytest.approx(ms), rank)
        assert words in finding["evidence"]
    assert [each["cause"] for each in as_json(capsys, "explain", "healthy", "--against=capped")["savings"]] == [
        "throttling"
    ]
    assert "1,400 MHz (at 700 W, held down by its power limit) and 1,000 MHz" in warnings_of(
        capsys, "healthy", "capped"
    )


def test_the_low_clock_of_a_gpu_that_waits_for_data_is_not_blamed(capsys):
    for name, data_ms, mhz in (("fed", 0.0, 1980), ("starved", 100.0, 1000)):
        Shelf().add(name, rows(step_ms=100 + data_ms, data_ms=data_ms, gpu_clock_mhz=mhz))
    assert causes(as_json(capsys, "explain", "starved", "--against=fed")) == ["data_wait"]


def test_energy_is_that_of_all_gpus_and_a_step_counts_by_its_length():
    ms, hot = np.where(STEP % 2, 300.0, 100.0), 1.0 * (STEP % 2)
    ranks = [gpu(ms, 1400, np.where(STEP % 2, 600, 200), thermal=hot), gpu(ms, 1200, 100, rank=1)]
    summary = summarize(across_ranks(with_index_types(pd.concat(ranks))), 2, None)
    assert summary["joules_per_sample"] == pytest.approx((0.3 * 700 + 0.1 * 300) / 400)
    assert (summary["throttled_share/thermal"], summary["throttled_share/power"]) == (0.75, 0)
    assert summary["gpu_clock_mhz.mean"] == 1200
    on_a_cpu = summarize(across_ranks(with_index_types(rows(samples=1.0))), 1, None)
    assert not [name for name in on_a_cpu if name.startswith(("joules", "throttled", "gpu"))]


@pytest.mark.gpu(alone=True)
def test_power_clock_and_energy_agree_with_nvidia_smi():
    query = "--query-gpu=timestamp,power.draw,clocks.sm", "--format=csv,noheader,nounits", "--loop-ms=100"
    uuid, x = torch.cuda.get_device_properties(0).uuid, torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    with subprocess.Popen(["nvidia-smi", f"--id=GPU-{uuid}", *query], stdout=subprocess.PIPE, text=True) as smi:
        with spooling_recorder(warmup_steps=150) as recorder:  # nvidia-smi gives the mean of the last second.
            for _ in range(450):
                for _ in range(8):
                    x @ x
                torch.cuda.synchronize()
                recorder.step(samples=2)
        time.sleep(0.2)
        smi.terminate()
        readings = pd.read_csv(io.StringIO(smi.communicate()[0]), names=["time", "watts", "mhz"]).dropna()
    steps = across_ranks(spooled_rows(recorder))
    summary, ends = summarize(steps, 1, None), timed(steps)["end_time"]
    seconds = pd.to_datetime(readings["time"]).map(lambda local: local.to_pydatetime().timestamp())
    during = readings[seconds.between(ends.min(), ends.max())]
    print(summary, during[["watts", "mhz"]].describe())
    assert summary["gpu_power_w.mean"] == pytest.approx(during["watts"].mean(), rel=0.05)
    assert summary["gpu_clock_mhz.mean"] == pytest.approx(during["mhz"].mean(), rel=0.05)
    joules = during["watts"].mean() * (ends.max() - ends.min())
    assert summary["joules_per_sample"] == pytest.approx(joules / (2 * (len(ends) - 1)), rel=0.05)
    assert "throttled_share/power" in summary

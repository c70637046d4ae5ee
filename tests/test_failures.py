"""A rank that fails ends its job, is named, and costs neither the rows so far nor a stray process."""

import os
import weakref
from pathlib import Path

import pytest
import torch
from helpers import artifact, stored_rows, stored_runs
from launching import BATCHES, RECBENCH, TORCHRUN, config, mishap, rows_by_rank, run_alone, strategy, wait_until, write
from mishaps import STEP
from spools import dead_spool

from recbench.runner import forkserver
from recbench.supervisor import rank_status, supervise
from recbench.supervisor.rank_status import State, find_hang
from recbench.tracking.failures import Failure, first_failure
from recbench.tracking.location import spool_root, tracking_uri

TIMEOUT = 6
IMPATIENT = strategy(timeout=f"0:00:{TIMEOUT:02}")
BENCHMARK = {"model": {"class_path": "mishaps.AllReduce", "init_args": {}}} | strategy(
    "recbench.parallel.launch.RankStrategy", timeout=f"0:00:{TIMEOUT:02}"
)
SECONDS_TO_END = 10  # As docs/nodes.md states.


def check_failed(run, rank, words, steps=STEP):
    assert run.info.status == "FAILED"
    assert run.data.tags["recbench.failed_rank"] == str(rank)
    assert words in artifact(run, "failure.txt").read_text()
    assert rows_by_rank(stored_rows(run)) == ([steps] * 2 if steps else [])


def seconds_to_end(run, how):
    return run.info.end_time / 1000 - float(Path(f"{how}.time").read_text())


def test_a_cause_is_blamed_before_an_earlier_echo_or_signal():
    echo, signal, late, early = (
        Failure(rank, kind, "", when)
        for rank, (kind, when) in enumerate([("echo", 0), ("signal", 1), ("fault", 3), ("fault", 2)])
    )
    assert first_failure([echo, signal, late, early]) is early
    assert first_failure([echo, signal]) is signal


def test_ranks_that_are_all_busy_do_not_hang():
    assert find_hang({0: State(collectives=5), 1: State(collectives=5, silence=10)}, 60, 0) is None
    assert find_hang({0: State(collectives=5), 1: State(finished=True, collectives=9)}, 60, 0) is None
    timed_out = State(failure=Failure(0, "echo", "", 0, collectives=6))
    assert find_hang({0: timed_out, 1: State(collectives=6), 2: State(collectives=5)}, 60, 0).rank == 2


def test_one_of_several_silent_ranks_is_not_called_the_cause():
    silent = State(silence=40)
    assert "any of them" not in find_hang({0: State(), 1: silent}, 60, 0).headline
    assert "2 ranks do not answer" in find_hang({0: silent, 1: State(), 2: silent}, 60, 0).headline


def stack_of_this_thread(spool):
    rank_status.serve_stack_dumps(spool, 0)
    probe = rank_status.RankProbe(spool, 0, hang_timeout=1)
    return wait_until(lambda: probe.state(False, None).stack)


def test_an_answer_keeps_no_tensor_of_the_stack_alive():
    def forward(depth):
        activations = torch.ones(1)
        inner = forward(depth - 1) if depth else []
        assert depth or "stack_of_this_thread" in stack_of_this_thread(dead_spool())
        return [*inner, weakref.ref(activations)]

    assert [each() for each in forward(9)] == [None] * 10


def test_an_answer_does_not_wait_for_the_disk(monkeypatch):
    spool, synced = dead_spool(), []
    monkeypatch.setattr(os, "fsync", synced.append)
    assert stack_of_this_thread(spool)
    assert not synced


class SimulatedRanks:
    """Two ranks, and the clock of their supervisor. Rank 0 waits for good in a collective that rank 1 never joins."""

    def __init__(self, second_rank):
        self.now, self._second_rank = 1000.0, second_rank

    def time(self):
        return self.now

    monotonic = time

    def sleep(self, seconds):
        self.now += seconds

    def states(self):
        return {0: State(collectives=6), 1: self._second_rank()}

    def stop(self):
        self.sleep(forkserver._SECONDS_TO_STOP_SEVERAL)  # As neither obeys SIGTERM.

    def wait(self, failure):
        pass


@pytest.mark.parametrize("timeout", [TIMEOUT, 1800])
@pytest.mark.parametrize("how", ["dies", "hangs", "freezes"])
def test_a_job_ends_within_the_stated_time(how, timeout, monkeypatch):
    def second_rank():
        return State(collectives=5) if how == "hangs" else probe.state(False, "died." if how == "dies" else None)

    ranks, spool = SimulatedRanks(second_rank), dead_spool()
    for module in (supervise, rank_status):
        monkeypatch.setattr(module, "time", ranks)
    probe, started = rank_status.RankProbe(spool, 1, timeout), ranks.now
    failure = supervise.supervise(spool, 0, 2, ranks, {}, timeout)
    assert failure.rank == 1
    assert {"dies": "died", "hangs": "in a collective", "freezes": "does not answer"}[how] in failure.headline
    least = 0 if how == "dies" else timeout
    assert least < ranks.now - started < least + SECONDS_TO_END


@pytest.mark.slow
def test_run_names_each_kind_of_failure_and_goes_on():
    variants = {
        "raises": mishap("raises"),
        "dies": mishap("dies", deaf_peers=True) | {"data.workers": 1},
        "hangs": mishap("hangs") | BENCHMARK,
        "freezes": mishap("freezes", rank=0) | IMPATIENT,
        "unequal": {"data.class_path": "mishaps.UnequalClicks"},
        "dawdles": mishap("dawdles") | IMPATIENT,
    }
    file = write("bad.yaml", {"base": config(**{"trainer.devices": 2}), "variants": variants})
    code, output = run_alone(*RECBENCH, "run", file)
    assert code == 1, output
    runs = {run.info.run_name: run for run in stored_runs("bad")}
    check_failed(runs["raises"], 1, "failed first: it raised RuntimeError: a planted fault")
    check_failed(runs["dies"], 1, "failed first: it was killed by SIGKILL")
    check_failed(runs["hangs"], 1, "time.sleep(3600)")
    check_failed(runs["freezes"], 0, "hangs, and does not answer")
    check_failed(runs["unequal"], 1, f"Rank 1 has {BATCHES - 1} training batches, and rank 0 has {BATCHES}", steps=0)
    assert runs["dawdles"].info.status == "FINISHED"
    assert rows_by_rank(stored_rows(runs["dawdles"])) == [BATCHES] * 2
    assert output.count("failed first") == 5
    assert "closed by peer" not in output
    for how in ("hangs", "freezes"):
        assert seconds_to_end(runs[how], how) > TIMEOUT


@pytest.mark.slow
@pytest.mark.usefixtures("empty_store")
@pytest.mark.parametrize(
    ("launcher", "how", "settings", "words"),
    [
        pytest.param("lightning", "dies", {"deaf_peers": True}, "died without a Python error", marks=pytest.mark.cold),
        ("torchrun", "hangs", {}, "time.sleep(3600)"),
    ],
)
def test_fit_ends_and_names_the_rank(launcher, how, settings, words):
    overrides = mishap(how, **settings) | {"trainer.devices": 2, "data.workers": 1}
    if how == "hangs":
        overrides |= IMPATIENT
    start = RECBENCH if launcher == "lightning" else [*TORCHRUN, "--standalone", "--nproc-per-node=2", *RECBENCH[1:]]
    code, output = run_alone(*start, "fit", "--config", write("config.yaml", config(**overrides)))
    assert code == 1, output
    (run,) = stored_runs("recbench")
    check_failed(run, 1, words)
    assert f"recbench: {run.data.tags['recbench.failure']}" in output
    assert not list(spool_root(tracking_uri()).iterdir())

"""Recorder in a plain loop, with planted causes."""

import copy
import gc
import os
import pickle
import signal
import subprocess
import sys
import threading
import time
from argparse import Namespace
from itertools import islice

import pytest
import torch
from helpers import (
    child_environment,
    make_trainer,
    on_an_idle_device,
    spooled_rows,
    spooling_recorder,
    stored_rows,
    stored_runs,
)
from test_callback import PAUSE_MS, PLANTED, Plain, batches, pause, record, steps_where
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader

from recbench import PerfCallback, Recorder, report
from recbench.errors import UsageError
from recbench.monitor import probes, profiler
from recbench.tracking.catalog import Catalog
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.summary import across_ranks, summarize

PHASES = ("data_ms", "forward_ms", "backward_ms", "optimizer_ms")
with_injected_clock = pytest.mark.usefixtures("injected_clock")


class Loop:
    """It pauses in one part of the planted step."""

    def __init__(self, slow=None, device="cpu"):
        self.slow, self.step = slow, 0
        self.model = torch.nn.Linear(4, 1, device=device)
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.01)
        self.optimizer.register_step_pre_hook(lambda *_: self.reach("optimizer_ms"))
        self.data = torch.randn(8, 3, 4, device=device)

    def reach(self, part):
        if (part, self.step) == (self.slow, PLANTED):
            pause()

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        self.reach("data_ms")
        return self.data[index]

    def forward(self, batch):
        self.reach("forward_ms")
        loss = self.model(batch).square().mean()
        loss.register_hook(lambda _: self.reach("backward_ms"))
        return loss

    def train(self, batch):
        self.optimizer.zero_grad()
        (loss := self.forward(batch)).backward()
        self.reach("between")
        self.optimizer.step()
        return loss

    def record(self, style="loader", recorder=None):
        with recorder or spooling_recorder(device=self.data.device) as recorder:
            source = {"loader": DataLoader(self, batch_size=None), "bare": self}.get(style) or recorder.batches(self)
            for batch in source:
                loss = self.train_marked(batch, recorder) if style == "marked" else self.train(batch)
                recorder.step(samples=len(batch), loss=loss)
                self.step += 1
        return spooled_rows(recorder) if recorder.session.in_study else None

    def train_marked(self, batch, recorder):
        with recorder.phase("forward"):
            loss = self.forward(batch)
        with recorder.phase("backward"):
            loss.backward()
        self.reach("between")
        with recorder.phase("optimizer"):
            self.optimizer.step()
        return loss


def slow_columns(rows):
    return {
        column: steps for column in PHASES if column in rows and (steps := steps_where(rows[column] > PAUSE_MS - 5))
    }


@with_injected_clock
@pytest.mark.parametrize("style", ["loader", "batches", "marked"])
@pytest.mark.parametrize("slow", [*PHASES, "between"])
@on_an_idle_device
def test_a_pause_shows_in_its_own_phase_alone(slow, style, device):
    rows = Loop(slow, device).record(style)
    assert slow_columns(rows) == ({} if slow == "between" else {slow: [PLANTED]}), rows.iloc[PLANTED]
    assert steps_where(rows.step_ms > PAUSE_MS - 5) == [PLANTED]
    assert (rows[list(PHASES[1:])].sum(axis=1) <= rows.step_ms + 0.01).all()


def test_it_records_the_columns_that_the_callback_does():
    rows = Loop().record()
    assert set(rows) == set(record(Plain()))
    assert rows.notna().all(axis=None)


@with_injected_clock
def test_data_that_it_cannot_see_is_not_taken_for_the_forward_pass():
    rows = Loop("data_ms").record("bare")
    assert {"backward_ms", "optimizer_ms"} == set(PHASES) & set(rows)


@with_injected_clock
def test_a_fetch_after_the_forward_pass_does_not_shorten_it():
    loop = Loop()
    with spooling_recorder() as recorder:
        ahead = recorder.batches(loop)
        for _ in range(3):
            loss = loop.forward(loop.data[0])
            next(ahead)
            loss.backward()
            recorder.step()
    assert "forward_ms" not in spooled_rows(recorder)


@with_injected_clock
@pytest.mark.parametrize("ends", ["exhausted", "without gradients"])
def test_what_follows_validation_is_not_taken_for_the_forward_pass(ends):
    loop = Loop()
    with spooling_recorder() as recorder:
        with torch.set_grad_enabled(ends == "exhausted"):
            list(islice(DataLoader([1, 2]), 3 if ends == "exhausted" else 1))
        pause()
        recorder.step(loss=loop.train(loop.data[0]))
    assert "forward_ms" not in spooled_rows(recorder)


@with_injected_clock
def test_a_wait_for_data_that_serves_several_steps_is_shared_among_them_in_the_mean():
    with spooling_recorder(warmup_steps=0) as recorder:
        for _ in recorder.batches(map(pause, range(2))):
            for _ in range(4):
                recorder.step()
    summary = summarize(across_ranks(spooled_rows(recorder)), 1, None)
    assert round(summary["data_ms.mean"]) == round(summary["step_ms.mean"]) == PAUSE_MS / 4


def test_timed_batches_last_for_several_epochs_and_serve_as_an_iterator():
    with spooling_recorder() as recorder:
        timed = recorder.batches([1, 2, 3])
        assert (len(timed), list(timed), list(islice(timed, 1)), list(timed)) == (3, [1, 2, 3], [1], [1, 2, 3])
        assert (next(timed), list(timed), next(timed, None)) == (1, [2, 3], None)


@with_injected_clock
def test_accumulated_passes_add_up_within_a_step():
    loop = Loop()
    with spooling_recorder() as recorder:
        for at, batch in enumerate(DataLoader(loop, batch_size=None)):
            time.sleep(0.01)
            loss = checkpoint(loop.model, batch.requires_grad_(), use_reentrant=True).sum()
            loss.register_hook(lambda _: time.sleep(0.02))
            loss.backward()
            if at % 4 == 3:
                loop.optimizer.step()
                recorder.step()
    rows = spooled_rows(recorder)
    assert rows[["forward_ms", "backward_ms", "step_ms"]].round().to_numpy().tolist() == [[40, 80, 120]] * 2


@with_injected_clock
@pytest.mark.parametrize("within_the_step", [False, True])
@on_an_idle_device
def test_a_paused_block_is_left_out(within_the_step, device):
    loop = Loop("forward_ms", device)

    def validate():
        with recorder.paused():
            for _ in DataLoader([1]):
                report(tokens=1)
                pause()

    with spooling_recorder(device=device) as recorder:
        for loop.step in range(6):
            with recorder.phase("forward"):
                loop.forward(loop.data[0])
            if within_the_step:
                validate()
            recorder.step()
            if not within_the_step:
                validate()
    rows = spooled_rows(recorder)
    assert steps_where(rows.step_ms > PAUSE_MS - 5) == steps_where(rows.wall_ms > PAUSE_MS - 5) == [PLANTED]
    assert not {"tokens", "data_ms"} & set(rows)


@with_injected_clock
def test_another_threads_loader_is_no_wait():
    loop = Loop("data_ms")
    loop.step = PLANTED
    with spooling_recorder() as recorder:
        (reader := threading.Thread(target=lambda: list(DataLoader(loop, batch_size=None)))).start()
        reader.join()
        recorder.step()
    assert "data_ms" not in spooled_rows(recorder)


def test_it_changes_no_loss_and_leaves_nothing_behind():
    def torchs_state():
        from torch.optim import optimizer
        from torch.utils.data import dataloader

        hooks = optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks, gc.callbacks
        methods = torch.autograd.backward, DataLoader.__iter__, dataloader._BaseDataLoaderIter.__next__
        return [*map(len, hooks), *methods, signal.getsignal(signal.SIGTERM)]

    torch.manual_seed(0)
    plain, before = Loop(), torchs_state()
    losses = [plain.train(batch).item() for batch in plain.data]
    torch.manual_seed(0)
    recorded = Loop()
    assert recorded.record().loss.tolist() == losses
    assert torchs_state() == before
    with spooling_recorder():
        pickle.dumps(copy.deepcopy(recorded.model))


@pytest.mark.parametrize("compiled", ["model", "optimizer", "step"])
def test_torch_compile_compiles_no_more_with_it(compiled):
    def train(recorder):
        torch.compiler.reset()
        graphs, model = [], torch.nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

        def maybe_compiled(part, function):
            return (
                torch.compile(function, backend=lambda graph, _: graphs.append(graph) or graph)
                if part == compiled
                else function
            )

        forward, update = maybe_compiled("model", model), maybe_compiled("optimizer", lambda: optimizer.step())
        step = maybe_compiled("step", lambda batch: (forward(batch).sum().backward(), update()))
        with torch._dynamo.config.patch(recompile_limit=4, fail_on_recompile_limit_hit=True):
            for batch in batches(12):
                step(batch)
                if recorder:
                    recorder.step()
        return len(graphs)

    alone = train(None)
    with spooling_recorder() as recorder:
        assert train(recorder) == alone > 0
    rows = spooled_rows(recorder)
    assert steps_where(rows.compiles > 0) == []
    assert (rows.filter(PHASES).sum(axis=1) <= rows.step_ms).all()


def test_a_run_reaches_mlflow_with_its_params_metrics_and_trace():
    settings = {"warmup_steps": 1, "tags": {"team": "ads"}, "profile_steps": 2}
    with Recorder("mine", "first", params=Namespace(lr=0.1, model={"width": 4}), **settings) as recorder:
        loop = Loop()
        for batch in batches():
            recorder.step(samples=3, loss=loop.train(batch), hits=2)
        recorder.log_metrics({"val/auc": torch.tensor(0.75)})
    (run,) = stored_runs("mine")
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    assert run.data.params == {"lr": "0.1", "model.width": "4"}
    assert (run.data.tags["team"], run.data.tags["hardware.device"]) == ("ads", "cpu")
    assert (run.data.metrics["val/auc"], run.data.metrics["hits.mean"]) == (0.75, 2)
    assert stored_rows(run).traced.tolist() == [False, *[True] * 5, False, False]

    trace = Catalog(tracking_uri()).run(run.info.run_id).traces[0][0]
    assert list(trace.steps.index) == [2, 3]
    assert all(len(trace.named(column.removesuffix("_ms")).query("step >= 0")) == 2 for column in PHASES)


def stop_with(error):
    with Recorder("mine") as recorder:
        recorder.step()
        raise error


@pytest.mark.parametrize(
    ("error", "status"),
    [
        (ZeroDivisionError(), "FAILED"),
        (KeyboardInterrupt(), "KILLED"),
        (SystemExit(0), "FINISHED"),
        (StopIteration(), "FINISHED"),
    ],
)
def test_an_exception_is_raised_on_and_sets_the_status(error, status):
    with pytest.raises(type(error)):
        stop_with(error)
    (run,) = stored_runs("mine")
    assert (run.info.status, len(stored_rows(run))) == (status, 1)


def test_misuse_is_refused():
    recorder = spooling_recorder()
    for call in (recorder.step, recorder.paused, lambda: recorder.phase("forward"), lambda: [*recorder.batches([1])]):
        with pytest.raises(UsageError, match="only inside `with Recorder"):
            call()
    with recorder:
        with pytest.raises(UsageError, match="Two recorders"), Recorder():
            pass
        with pytest.raises(UsageError, match="Two recorders"):
            make_trainer(callbacks=[PerfCallback()]).fit(Plain(), batches())
        with pytest.raises(UsageError, match="Did you mean 'forward'"):
            recorder.phase("foward")
        with pytest.raises(ValueError, match="measures 'step_ms' itself"):
            recorder.step(step_ms=1)
        with recorder.paused(), pytest.raises(UsageError, match="paused"):
            recorder.step()
        recorder.step()
    assert len(spooled_rows(recorder)) == 1
    with pytest.raises(UsageError, match=r"recorder.step\(\) works only inside"):
        recorder.step()


def test_a_fault_in_recording_does_not_end_the_training(monkeypatch, capsys):
    loop = Loop()
    read = probes.HostTime.read
    monkeypatch.setattr(probes.HostTime, "read", lambda *args: 1 / (loop.step - PLANTED) and read(*args))
    loop.record(recorder=Recorder("mine"))
    (run,) = stored_runs("mine")
    assert (loop.step, len(stored_rows(run)), run.info.status) == (8, PLANTED, "FINISHED")
    assert run.data.tags["recbench.warning"].startswith(f"Recording stopped at step {PLANTED}, after ZeroDivisionError")
    assert capsys.readouterr().err.count("Training goes on") == 1


@pytest.mark.parametrize("method", ["_start", "_store"])
def test_a_fault_in_tracing_loses_only_the_trace(method, monkeypatch, capsys):
    monkeypatch.setattr(profiler.TraceWindow, method, lambda *_: 1 / 0)
    rows = Loop().record(recorder=spooling_recorder(warmup_steps=1, profile_steps=2))
    assert rows.step.tolist() == list(range(8))
    assert "could not trace the steps: ZeroDivisionError" in capsys.readouterr().err


def test_losing_the_spool_does_not_end_the_training(capsys):
    with Recorder("mine") as recorder:
        recorder.step()
        spool_root(tracking_uri()).rename("lost")  # Deleting it would race with the uploader's writes.
        recorder.step()
        recorder.log_metrics({"val/auc": 1})
    assert "could not end the run" in capsys.readouterr().err


def test_a_handler_of_the_users_own_stays():
    received = []
    before = signal.signal(signal.SIGTERM, lambda *_: received.append(1))
    try:
        with spooling_recorder():
            os.kill(os.getpid(), signal.SIGTERM)
    finally:
        signal.signal(signal.SIGTERM, before)
    assert received == [1]


def test_a_forked_child_dies_of_sigterm_as_it_would_without_it():
    with spooling_recorder():
        for _ in range(20):
            if not (child := os.fork()):
                try:
                    time.sleep(60)
                finally:
                    os._exit(0)
            os.kill(child, signal.SIGTERM)
            assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGTERM
        assert signal.SIGTERM not in signal.pthread_sigmask(signal.SIG_BLOCK, [])


def test_a_profiler_of_the_users_own_keeps_its_events(capsys):
    with torch.profiler.profile() as theirs:
        Loop().record(recorder=spooling_recorder(warmup_steps=1, profile_steps=2))
    assert sum(event.name == "aten::addmm" for event in theirs.events()) == 8
    assert "yours is running" in capsys.readouterr().err


def test_it_loads_neither_lightning_nor_torchrec_nor_mlflow(empty_store):
    script = """if True:
        import sys
        from recbench import Recorder
        with Recorder("alone") as recorder:
            recorder.step()
        assert not {"lightning", "pytorch_lightning", "torchrec", "fbgemm_gpu", "numba", "mlflow"} & set(sys.modules)
    """
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
    assert len(stored_rows(stored_runs("alone")[0])) == 1


@pytest.mark.gpu
def test_recording_never_waits_for_the_gpu():
    loop, losses = Loop(device="cuda"), []
    with spooling_recorder() as recorder:
        torch.cuda.set_sync_debug_mode("error")
        try:
            for batch in DataLoader(loop, batch_size=None):
                losses.append(loop.train(batch))
                recorder.step(loss=losses[-1])
            with pytest.raises(RuntimeError, match="synchroniz"):  # The check can fail.
                losses[-1].item()
        finally:
            torch.cuda.set_sync_debug_mode("default")
    rows = spooled_rows(recorder)
    assert rows.loss.tolist() == torch.stack(losses).tolist()
    assert rows.step_ms.equals(rows.gpu_ms)
    assert rows.notna().all(axis=None)


@pytest.mark.gpu(alone=True)
def test_the_host_runs_ahead_of_the_gpu():
    loop = Loop(device="cuda")
    with spooling_recorder() as recorder:
        for step, batch in enumerate(DataLoader(loop, batch_size=None)):
            torch.cuda._sleep(10**9 * (step == PLANTED))
            recorder.step(loss=loop.train(batch))
    rows = spooled_rows(recorder)
    assert steps_where(rows.gpu_ms > 300) == steps_where(rows.forward_ms > 300) == [PLANTED]
    assert steps_where(rows.wall_ms > 300) == []


@pytest.mark.gpu
def test_a_gpu_that_is_first_used_in_the_first_step_and_a_cuda_graph_are_recorded(empty_store):
    script = """if True:
        import torch
        from recbench import Recorder
        with Recorder("late") as recorder:
            model, batch, graph = torch.nn.Linear(4, 1).cuda(), torch.ones(2, 4).cuda(), torch.cuda.CUDAGraph()
            with torch.cuda.stream(torch.cuda.Stream()):
                model(batch).sum().backward()
            torch.cuda.synchronize()
            recorder.step()
            with torch.cuda.graph(graph):
                model(batch).sum().backward()
            for _ in range(3):
                graph.replay()
                recorder.step()
    """
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
    (run,) = stored_runs("late")
    assert run.data.tags["hardware.device"] == "cuda"
    assert stored_rows(run).gpu_ms.notna().tolist() == [False, True, True, True]

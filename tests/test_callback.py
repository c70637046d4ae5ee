"""PerfCallback in a plain Lightning project, with planted causes."""

import gc
import mmap
import os
import subprocess
import sys
import time
from importlib import metadata

import pytest
import torch
from helpers import (
    child_environment,
    make_trainer,
    on_an_idle_device,
    spooled_rows,
    spooling_callback,
    stored_rows,
    stored_runs,
)
from lightning.pytorch import LightningModule
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import MLFlowLogger

from recbench import PerfCallback, report
from recbench.monitor.environment import describe_environment
from recbench.tracking.location import spool_root, tracking_uri
from recbench.tracking.store import MlflowStore

PLANTED = 4
PAUSE_MS = 400


def pause(*_):
    time.sleep(PAUSE_MS / 1000)


class Plain(LightningModule):
    def __init__(self, planted=None, every_step=None, width=4):
        super().__init__()
        self.save_hyperparameters("width", logger=False)
        self.layer = torch.nn.Linear(width, 1)
        self.planted, self.every_step = planted, every_step

    def training_step(self, batch, index):
        self.loss = self.layer(batch).square().mean()
        if self.every_step:
            self.every_step(self)
        if self.planted and index == PLANTED:
            self.planted(self)
        return self.loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def batches(count=8, device="cpu"):
    return torch.utils.data.DataLoader(torch.randn(count, 3, 4, device=device), batch_size=None)


def record(module, device="cpu", loader=None, callbacks=(), **settings):
    perf = spooling_callback(warmup_steps=2)
    trainer = make_trainer(device, callbacks=[perf, *callbacks], **settings)
    trainer.fit(module, batches(device=device) if loader is None else loader)
    return spooled_rows(perf)


def steps_where(condition):
    """Step 0 is left out: it does all kinds of set-up."""
    return [step for step in condition.index[condition] if step]


@on_an_idle_device
def test_a_sleep_shows_in_wall_time_but_not_cpu_time(device):
    rows = record(Plain(pause), device)
    assert rows.wall_ms[PLANTED] >= PAUSE_MS
    assert rows.forward_ms[PLANTED] >= PAUSE_MS - 5
    assert rows.wall_ms.median() < PAUSE_MS
    assert rows.cpu_ms[PLANTED] < PAUSE_MS / 2
    assert rows.step.tolist() == list(range(8))
    assert rows.warmup.tolist() == [True] * 2 + [False] * 6
    assert rows.step_ms.equals(rows.gpu_ms if device == "cuda" else rows.wall_ms)


def test_spinning_shows_in_cpu_time():
    def spin(_):
        started = time.thread_time()
        while time.thread_time() < started + 0.3:
            pass

    assert steps_where(record(Plain(spin)).cpu_ms >= 300) == [PLANTED]


def test_what_cannot_be_measured_is_absent():
    assert set(record(Plain())) == {
        *("rank", "step", "warmup", "traced", "loss_not_finite", "end_time"),
        *("step_ms", "wall_ms", "cpu_ms", "cpu_wait_ms", "data_ms", "gc_ms", "compiles", "compile_ms"),
        *("forward_ms", "backward_ms", "optimizer_ms", "rss_gib", "samples", "loss"),
    }


@pytest.mark.parametrize(
    ("column", "plant"),
    [
        ("backward_ms", lambda module: module.loss.register_hook(pause)),
        ("optimizer_ms", lambda module: setattr(module, "on_before_optimizer_step", pause_once(module))),
    ],
)
@on_an_idle_device
def test_a_pause_shows_in_its_own_phase(column, plant, device, injected_clock):
    rows = record(Plain(plant), device)
    for phase in ("forward_ms", "backward_ms", "optimizer_ms", "data_ms"):
        assert steps_where(rows[phase] >= PAUSE_MS - 5) == ([PLANTED] if phase == column else [])


def pause_once(module):
    return lambda _: (pause(), delattr(module, "on_before_optimizer_step"))


def test_a_slow_loader_shows_in_data_ms(injected_clock):
    class Slow(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            if index == PLANTED:
                pause()
            return torch.ones(3, 4)

    rows = record(Plain(), loader=torch.utils.data.DataLoader(Slow(), batch_size=None))
    assert steps_where(rows.data_ms >= PAUSE_MS) == steps_where(rows.wall_ms >= PAUSE_MS) == [PLANTED]
    assert steps_where(rows.forward_ms >= PAUSE_MS) == []


@pytest.mark.parametrize("settings", [{}, {"reload_dataloaders_every_n_epochs": 1}], ids=["kept", "reloaded"])
def test_the_start_of_each_later_epochs_loader_is_data_wait(settings, injected_clock):
    class SlowStart(torch.utils.data.IterableDataset):
        def __iter__(self):
            pause()
            return iter(torch.ones(3, 3, 4))

    class Validating(Plain):
        def validation_step(self, batch):
            pause()

        def val_dataloader(self):
            return batches(1)

    loader = torch.utils.data.DataLoader(SlowStart(), batch_size=None)
    rows = record(Validating(), loader=loader, max_epochs=3, **settings)
    assert steps_where(rows.data_ms >= PAUSE_MS) == steps_where(rows.step_ms >= PAUSE_MS) == [3, 6]
    assert steps_where(rows.step_ms - rows.data_ms >= PAUSE_MS) == []


def test_a_passing_buffer_shows_in_that_steps_peak_alone():
    def allocate(_):
        with mmap.mmap(-1, 2**28, mmap.MAP_PRIVATE) as buffer:
            buffer[::4096] = bytes(2**16)

    rss = record(Plain(allocate)).rss_gib
    assert rss[PLANTED] - rss[PLANTED - 1] == pytest.approx(0.25, abs=0.02)
    assert rss[PLANTED + 1] == pytest.approx(rss[PLANTED - 1], abs=0.02)


def test_peak_rss_ignores_the_size_of_the_process_that_started_this_one():
    script = """if True:
        import os, sys
        if len(sys.argv) == 1:
            ballast = b"x" * 2**31
            os.execv(sys.executable, [*sys.orig_argv, "again"])
        from contextlib import ExitStack
        from recbench.monitor.probes import PeakRss
        PeakRss(ExitStack()).read(row := {})
        print(row["rss_gib"])
    """
    assert 0.05 < float(subprocess.check_output([sys.executable, "-c", script], env=child_environment())) < 1.5


def test_garbage_collection_and_compilation_show_at_their_step():
    def collect_and_compile(_):
        gc.collect()
        torch.compile(lambda x: x + 1, backend="eager")(torch.ones(1))

    gc.disable()
    try:
        rows = record(Plain(collect_and_compile))
    finally:
        gc.enable()
    assert steps_where(rows.gc_ms > 0) == [PLANTED]
    assert rows.compiles.tolist() == [step == PLANTED for step in range(8)]


def test_steps_add_up_and_leave_out_validation_and_checkpoints(injected_clock):
    class Validated(Plain):
        def val_dataloader(self):
            return batches(1)

        def validation_step(self, batch):
            report(tokens=1000)
            pause()

        def on_save_checkpoint(self, checkpoint):
            pause()

        def on_train_epoch_end(self):
            time.sleep(0.1 * (self.current_epoch == 0))

    saver = ModelCheckpoint(".", every_n_train_steps=5, save_weights_only=True)
    rows = record(Validated(), callbacks=[saver], enable_checkpointing=True, max_epochs=2, val_check_interval=3)
    assert steps_where(rows.wall_ms >= PAUSE_MS) == []
    assert "tokens" not in rows
    assert rows.wall_ms[8] >= 100  # Other time between steps counts.
    uncounted = rows.end_time.diff() * 1000 - rows.wall_ms
    assert steps_where(uncounted > PAUSE_MS - 1) == steps_where(uncounted.abs() > 1) == [3, 5, 6, 10, 11, 14, 15]


def test_reports_add_up_within_their_step(device):
    counter = torch.zeros(1, device=device)

    def count(_):
        report(hits=counter.add_(1), samples=5)
        report(hits=0.5)
        counter.add_(1)

    rows = record(Plain(lambda _: report(rare=7), count), device)
    assert rows.hits.tolist() == [2 * step + 1.5 for step in range(8)]
    assert rows.samples.tolist() == [5] * 8
    assert rows.rare.dropna().to_dict() == {PLANTED: 7}


def test_accumulated_steps_keep_their_loss_and_have_no_optimizer_phase():
    losses = []
    rows = record(Plain(every_step=lambda module: losses.append(module.loss.item())), accumulate_grad_batches=2)
    assert rows.loss.tolist() == losses
    assert rows.optimizer_ms.notna().tolist() == [False, True] * 4


@pytest.mark.parametrize("values", [{"wall_ms": 1}, {"step": 1}, {"a b?": 1}, {"hits": torch.ones(2)}])
def test_bad_reports_are_refused(values):
    with pytest.raises(ValueError, match=next(iter(values)).rstrip("?")):
        record(Plain(lambda _: report(**values)))


def test_a_run_reaches_mlflow():
    perf = PerfCallback("mine", "it's <mine>", warmup_steps=2, tags={"team": "ads"})
    make_trainer(callbacks=[perf]).fit(Plain(pause), batches())
    (run,) = stored_runs("mine")
    rows, metrics = stored_rows(run), run.data.metrics
    assert (run.info.run_name, run.info.status, run.data.params) == (
        "it's <mine>",
        "FINISHED",
        {"width": "4"},
    )
    assert (run.data.tags["team"], run.data.tags["hardware.device"]) == ("ads", "cpu")
    assert metrics["step_ms.mean"] == pytest.approx(rows.step_ms[2:].mean(), rel=1e-4)
    assert metrics["samples_per_s"] == pytest.approx(3000 / metrics["step_ms.mean"], rel=1e-3)
    history = MlflowStore(tracking_uri()).client.get_metric_history(run.info.run_id, "step/wall_ms")
    assert {point.step: point.value for point in history} == rows.wall_ms.to_dict()
    assert not list(spool_root(tracking_uri()).iterdir())


def test_a_failed_run_keeps_its_steps():
    with pytest.raises(ZeroDivisionError):
        make_trainer(callbacks=[PerfCallback("mine")]).fit(Plain(lambda _: 1 / 0), batches())
    (run,) = stored_runs("mine")
    assert (run.info.status, len(stored_rows(run))) == ("FAILED", PLANTED)


def test_a_loggers_run_is_written_to_and_spans_fits(tmp_path):
    MlflowStore(tracking_uri())
    logger = MLFlowLogger("theirs", tracking_uri=tracking_uri(), artifact_location=str(tmp_path))
    for number in range(2):
        perf = PerfCallback("mine")
        perf.config_yaml = f"fit: {number}"
        make_trainer(callbacks=[perf], logger=logger).fit(Plain(), batches())
    (run,) = stored_runs("theirs")
    assert (run.data.params["fit"], run.data.tags["changed.fit"]) == ("0", "1")
    assert stored_rows(run).step.tolist() == list(range(16))
    assert run.info.status == "FINISHED"
    assert "step_ms.mean" in run.data.metrics
    assert not stored_runs("mine")


def test_the_training_process_loads_neither_torchrec_nor_mlflow(empty_store):
    script = """if True:
        import os, sys, torch, lightning
        before = {name: value for name, value in os.environ.items() if 'MLFLOW' in name}
        from lightning.pytorch.demos import BoringModel
        from recbench import PerfCallback
        lightning.Trainer(max_steps=3, logger=False, devices=1, callbacks=[PerfCallback("alone")]).fit(BoringModel())
        assert not {"torchrec", "fbgemm_gpu", "mlflow.store"} & set(sys.modules)
        assert {name: value for name, value in os.environ.items() if 'MLFLOW' in name} == before
    """
    subprocess.run([sys.executable, "-c", script], env=child_environment(), check=True)
    assert len(stored_rows(stored_runs("alone")[0])) == 3


def test_the_environment_holds_speed_settings_but_no_secrets(monkeypatch):
    settings = ["FI_PROVIDER", "NCCL_ALGO", "OFI_NCCL_PROTOCOL", "UCX_TLS"]
    for name in (*settings, "TORCH_HUB_TOKEN", "AWS_SECRET_ACCESS_KEY", "FI_CXI_AUTH_KEY", "FI_PSM3_UUID", "FILE"):
        monkeypatch.setenv(name, "value")
    variables = describe_environment(torch.device("cpu"))["variables"]
    assert [name for name, value in variables.items() if value == "value"] == settings


@pytest.mark.usefixtures("one_core")
def test_the_environment_holds_the_usable_cores_and_nccls_version(device):
    environment = describe_environment(torch.device(device))
    assert (environment["hardware"]["usable_cores"], environment["hardware"]["cpu_cores"]) == (1, os.cpu_count())
    from_pip = {each.version for each in metadata.distributions() if each.name.startswith("nvidia-nccl")}
    assert environment["versions"].get("nccl") in (from_pip if device == "cuda" else {None})


@pytest.mark.gpu(alone=True)
def test_gpu_work_shows_at_its_step_though_the_host_runs_ahead():
    rows = record(Plain(lambda _: torch.cuda._sleep(10**9)), "cuda")
    assert steps_where(rows.gpu_ms > 300) == steps_where(rows.forward_ms > 300) == [PLANTED]
    assert steps_where(rows.wall_ms > 300) == []


@pytest.mark.gpu
def test_a_passing_gpu_buffer_shows_in_that_steps_peak_alone():
    torch.cuda.empty_cache()
    rows = record(Plain(lambda _: torch.empty(2**30, dtype=torch.uint8, device="cuda")), "cuda")
    assert steps_where(rows.gpu_alloc_gib > rows.gpu_alloc_gib[1] + 0.99) == [PLANTED]
    assert steps_where(rows.device_mallocs > 0) == [PLANTED]
    assert rows.gpu_reserved_gib[PLANTED + 1] == pytest.approx(rows.gpu_reserved_gib[1] + 1, abs=0.01)
    assert (rows.gpu_used_gib > rows.gpu_reserved_gib).all()


@pytest.mark.gpu(alone=True)
def test_provoked_allocator_retries_show_at_their_step():
    def outgrow_the_cache(_):
        for gib in (2, 3):  # The second fits under the limit only once the first is given back.
            torch.empty(gib * 2**30, dtype=torch.uint8, device="cuda")

    torch.cuda.empty_cache()
    limit = torch.cuda.memory_reserved() + 4 * 2**30
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    try:
        rows = record(Plain(outgrow_the_cache), "cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert rows.malloc_retries.tolist() == [step == PLANTED for step in range(8)]


@pytest.mark.gpu
def test_a_triton_compilation_shows_at_its_step():
    from recbench.kernels import JaggedMask, TritonAttention

    def attend(_):
        x, offsets = torch.ones(4, 7, 16, device="cuda").half(), torch.tensor([0, 4], device="cuda")
        TritonAttention()(x, x, x, JaggedMask(offsets, offsets[:1], [4]), 1.0)

    assert record(Plain(attend), "cuda").compiles.tolist() == [step == PLANTED for step in range(8)]


@pytest.mark.gpu
def test_a_report_from_a_side_stream_is_read_only_once_it_is_ready():
    def report_late(_):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10**9)
            report(late=torch.full((1,), 7, device="cuda"))

    assert record(Plain(report_late), "cuda").late.dropna().to_dict() == {PLANTED: 7}


@pytest.mark.gpu
def test_recording_never_waits_for_the_gpu():
    class Strict(Plain):
        def on_train_start(self):
            torch.cuda.set_sync_debug_mode("error")

        def on_train_epoch_end(self):
            with pytest.raises(RuntimeError, match="synchroniz"):  # The check can fail.
                self.loss.item()
            torch.cuda.set_sync_debug_mode("default")

    try:
        rows = record(Strict(every_step=lambda module: report(copy=module.loss)), "cuda")
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert rows["copy"].tolist() == rows.loss.tolist()
    assert rows.notna().all(axis=None)

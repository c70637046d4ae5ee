"""Whatever happens to a run or to its server, each finished step arrives there once, under a true status."""

import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import ROOT, child_environment, recbench, start, stored_runs
from launching import BATCHES, RECBENCH, config, job, mishap, run_alone, wait_until, write
from mishaps import STEP
from mlflow.artifacts import load_text
from serving import MlflowServer, Proxy
from spools import check_whole, dead_spool, only_run

from recbench.tracking.failures import is_out_of_memory
from recbench.tracking.location import tracking_uri
from recbench.tracking.spool import abandoned_spools
from recbench.tracking.store import MlflowStore
from recbench.tracking.summary import window_start

pytestmark = pytest.mark.slow

OWN_SCRIPT = [sys.executable, ROOT / "tests/own_script.py"]
ONE_RANK = {"trainer.devices": 1}
ENDS = {  # The status, the steps that finish, and the exit status of `fit`.
    "raises": ("FAILED", STEP, 1),
    "exhausts_memory": ("FAILED", STEP, 1),
    "is_interrupted": ("KILLED", STEP, 128 + signal.SIGINT),
    "is_terminated": ("KILLED", STEP + 1, 128 + signal.SIGTERM),  # Lightning lets the step end.
    "dies": ("KILLED", STEP, -signal.SIGKILL),
}


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory, store_file):
    server = MlflowServer(tmp_path_factory.mktemp("server"))
    shutil.copy(store_file, server.folder)
    yield server
    server.kill()


@pytest.fixture
def server(shared_server, monkeypatch):
    shared_server.start()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", shared_server.uri)
    monkeypatch.setenv("RECBENCH_UPLOAD_TIMEOUT", "300")  # The machine may be busy.
    return shared_server


@pytest.fixture
def proxy(server, monkeypatch):
    with Proxy(server, delay=0.05) as slow:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", slow.uri)
        yield slow


def no_spool_is_left():
    return not list(Path("mlruns/spool").iterdir())


def steps_done():
    return Path("steps").stat().st_size if Path("steps").exists() else 0


def cut_power(launched):
    """All are stopped first, so that none can see another die."""
    for action in (psutil.Process.suspend, psutil.Process.kill):
        for process in launched.processes():
            with suppress(psutil.NoSuchProcess):
                action(process)
    launched.wait()


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize("how", ENDS)
@pytest.mark.parametrize("program", ["script", "fit"])
def test_a_mishap_keeps_the_steps_and_shows_in_both_statuses(program, how):
    name, (status, steps, exit_status) = f"{program}-{how}", ENDS[how]
    file = write("config.yaml", config(**mishap(how, rank=0), **ONE_RANK, **{"perf.experiment": name}))
    with job() as launched:
        launched.start([*OWN_SCRIPT, name, how] if program == "script" else [*RECBENCH, "fit", "--config", file])
        (code,), (output,) = launched.wait()
    assert code == (1 if name == "script-is_interrupted" else exit_status), output  # That 1 is Lightning's.
    check_whole(run := only_run(name), status, steps)
    assert is_out_of_memory(run.data.tags.get("recbench.failure", "")) == (how == "exhausts_memory")
    assert no_spool_is_left()


def test_a_study_goes_on_through_each_mishap_with_a_slow_server(server, proxy, monkeypatch):
    traced = {"perf.profile_start": 2, "perf.profile_steps": 3}
    variants = {how: mishap(how, rank=0) for how in ENDS} | {
        "dies_traced": mishap("dies", rank=0) | traced,
        "crashes": mishap("crashes", rank=0),
        "sound": {},
    }
    stdout, stderr = recbench("run", write("slow.yaml", {"base": config(**ONE_RANK), "variants": variants}), status=1)
    assert "1 of 1 out of memory" in stdout
    assert "recbench sync" not in stderr
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    killed = dict.fromkeys(["dies", "dies_traced", "crashes"], ("FAILED", STEP))
    expected = ENDS | killed | {"sound": ("FINISHED", BATCHES)}
    runs = stored_runs("slow")
    assert sorted(run.info.run_name for run in runs) == sorted(expected)
    for run in runs:
        check_whole(run, *expected[run.info.run_name][:2])
    (crashed,) = (run for run in runs if run.info.run_name == "crashes")
    assert " in crashes\n" in load_text(f"runs:/{crashed.info.run_id}/rank0.log")
    assert no_spool_is_left()


@pytest.mark.usefixtures("frequent_pushes")
def test_training_outlasts_a_restart_of_its_slow_server_and_the_death_of_its_uploader(server, proxy):
    def last_step_stored():
        client, runs = MlflowStore(server.uri).client, stored_runs("restarted")
        history = runs and client.get_metric_history(runs[0].info.run_id, "step/step_ms")
        return max((point.step for point in history), default=0)

    with job() as launched:
        launched.start([*OWN_SCRIPT, "restarted", "waits"])
        wait_until(last_step_stored)
        assert "nothing to upload" in recbench("sync")[0]
        assert only_run("restarted").info.status == "RUNNING"
        server.kill()
        wait_until(lambda: proxy.refused)
        refused_at = steps_done()
        wait_until(lambda: steps_done() > refused_at + 3)
        server.start()
        wait_until(lambda: last_step_stored() > refused_at)
        (uploader,) = (each for each in launched.processes() if "recbench.tracking.uploader" in each.cmdline())
        uploader.kill()
        Path("stop").touch()
        (code,), (output,) = launched.wait()
    assert code == 0, output
    check_whole(only_run("restarted"), "FINISHED", steps_done())
    assert no_spool_is_left()


def test_a_server_that_never_answers_holds_up_neither_a_script_nor_a_study(proxy):
    proxy.open.clear()
    uri, impatient = proxy.uri.replace("//", "//me:hunter2@"), {"RECBENCH_UPLOAD_TIMEOUT": "1"}
    Path("stop").touch()
    file = write("unheard.yaml", {"base": config(**ONE_RANK), "variants": {"a": {}, "b": {}}})
    for command in ([*OWN_SCRIPT, "unheard-script", "waits"], [*RECBENCH, "run", file]):
        code, output = run_alone(*command, MLFLOW_TRACKING_URI=uri, **impatient)
        assert code == 0, output
        assert "hunter2" not in output, output
        assert "Traceback" not in output, output
        assert f"MLFLOW_TRACKING_URI={proxy.uri} recbench sync" in output
    step_ms = dict(line.split()[:2] for line in output.splitlines() if line.startswith(("a ", "b ")))
    assert [name for name, ms in step_ms.items() if float(ms) > 0] == ["a", "b"]

    proxy.delay = 0
    proxy.open.set()
    assert recbench("sync")[0].count("FINISHED") == 3
    check_whole(only_run("unheard-script"), "FINISHED", 1)
    for run in stored_runs("unheard"):
        check_whole(run, "FINISHED", BATCHES)
    assert "inconclusive" in recbench("compare", "unheard")[0]


def test_sync_doubles_nothing_when_it_is_killed_repeated_or_run_twice_at_once(server, proxy, monkeypatch):
    proxy.delay = 0
    dead_spool("doubled", "first", steps=1500)
    proxy.before_answer = lambda path: False
    secret = proxy.uri.replace("//", "//me:hunter2@")
    code, output = run_alone(*RECBENCH, "sync", MLFLOW_TRACKING_URI=secret, MLFLOW_HTTP_REQUEST_MAX_RETRIES="0")
    assert code == 1
    assert "is not uploaded" in output
    assert "hunter2" not in output

    for request in ("runs/create", "runs/log-batch", "runs/update"):
        victim = start("sync")
        proxy.before_answer = lambda path, at=request, victim=victim: not path.endswith(at) or victim.kill()
        victim.communicate()
        assert victim.returncode == -signal.SIGKILL

    proxy.before_answer = lambda path: True
    first = only_run("doubled")  # It gets a twin, as from a request that was held up on its way.
    MlflowStore(server.uri).client.create_run(first.info.experiment_id, tags=first.data.tags)
    for number in range(3):
        dead_spool("doubled", f"other{number}", steps=1500)
    both = [start("sync"), start("sync")]
    assert sum(each.communicate()[0].count("Uploaded") for each in both) == 4
    assert [each.returncode for each in both] == [0, 0]
    assert no_spool_is_left()
    monkeypatch.setenv("MLFLOW_TRACKING_URI", server.uri)
    runs = stored_runs("doubled")
    assert len(runs) == 4
    for run in runs:
        check_whole(run, "KILLED", 1500)


@pytest.mark.usefixtures("server")
def test_a_power_cut_under_two_ranks_loses_no_step():
    settings = mishap("hangs") | {"trainer.devices": 2, "data.workers": 1, "perf.experiment": "cut"}
    with job() as launched:
        launched.start([*RECBENCH, "fit", "--config", write("config.yaml", config(**settings))])
        wait_until(Path("hangs.time").exists)
        assert not abandoned_spools(tracking_uri())
        cut_power(launched)
    recbench("sync")
    check_whole(only_run("cut"), "KILLED", STEP, ranks=2)
    assert no_spool_is_left()


@pytest.mark.usefixtures("server")
def test_a_study_is_resumed_after_each_signal():
    gate = {"trainer.callbacks": [{"class_path": "mishaps.Gate"}]}
    variants = {"a": {}, "b": {}, "unwanted": {}}
    file = write("night.yaml", {"base": config(**gate, **ONE_RANK), "variants": variants})
    assert "nothing to resume" in recbench("run", file, "--resume", status=2)[1]

    arguments = ["--variant=a,b", "--repeats=2"]
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGKILL):
        Path("ticket").touch()
        with start("run", file, *arguments) as runner:
            wait_until(lambda: Path("stuck").exists() or runner.poll() is not None)
            runner.send_signal(number)
            stderr = runner.communicate()[1]
        assert runner.returncode == (-number if number == signal.SIGKILL else 128 + number), stderr
        assert ("--resume" in stderr) == no_spool_is_left() == (number != signal.SIGKILL)
        Path("stuck").unlink()
        arguments = ["--resume"]

    assert "in data.batch_size." in recbench("run", file, "--resume", "--set=data.batch_size=4", status=2)[1]
    Path("ticket").touch()
    stdout, stderr = recbench("run", file, "--resume")
    assert "3 run(s) have finished, and 1 are left" in stderr
    assert "2 repeats" in stdout
    assert [line.split()[0] for line in stdout.splitlines() if line.startswith(("a ", "b "))] == ["a", "b"]
    assert "The change is in step time, against " in stdout

    runs = stored_runs("night")
    assert len({run.data.tags["recbench.invocation"] for run in runs}) == 1
    assert [run.info.status for run in runs] == ["FINISHED", "KILLED"] * 3 + ["FINISHED"]
    repeats = sorted((run.info.run_name, run.data.tags["recbench.repeat"]) for run in runs[::2])
    assert repeats == [(name, repeat) for name in "ab" for repeat in "01"]
    for run in runs[::2]:
        check_whole(run, "FINISHED", BATCHES)
    for run in runs[1::2]:
        check_whole(run, "KILLED", STEP + 1)
    assert no_spool_is_left()


@pytest.fixture
def small_disk():
    Path("mlruns").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", "mlruns"], capture_output=True).returncode:
        pytest.skip("needs the right to mount a tmpfs")
    yield
    subprocess.run(["umount", "--lazy", "mlruns"], check=True)


@pytest.mark.usefixtures("server")
@pytest.mark.parametrize(
    ("command", "how"), [("fit", "fills_the_disk"), ("run", "fills_the_disk"), ("fit", "limits_file_size")]
)
def test_a_full_disk_is_named_and_the_steps_so_far_are_kept(command, how, request):
    if how == "fills_the_disk":
        request.getfixturevalue("small_disk")
    name = f"{command}-{how}"
    settings = config(**mishap(how, rank=0), **ONE_RANK, **{"data.batches": 1000, "perf.experiment": name})
    file = write(f"{name}.yaml", settings if command == "fit" else {"base": settings})
    code, output = run_alone(*RECBENCH, command, *(["--config"] if command == "fit" else []), file)
    assert code == (2 if command == "fit" else 1), output
    assert "Traceback" not in output, output
    assert "The disk is full, or a limit is reached" in output
    run = only_run(name)
    steps = len(MlflowStore(tracking_uri()).client.get_metric_history(run.info.run_id, "step/step_ms"))
    check_whole(run, "FAILED", steps)
    assert STEP <= steps < 1000


@pytest.mark.usefixtures("small_disk")
def test_a_store_whose_disk_is_full_is_named_and_takes_the_run_later(store_file):
    shutil.copy(store_file, "mlruns")
    Path("mlruns/ballast").write_bytes(bytes(shutil.disk_usage("mlruns").free - 2**18))
    dead_spool(steps=1900)
    stderr = recbench("sync", status=1)[1]
    assert "mlflow.db is full. Free some space" in stderr, stderr
    assert "Traceback" not in stderr, stderr
    Path("mlruns/ballast").unlink()
    recbench("sync")
    check_whole(only_run("study"), "KILLED", 1900)


@pytest.mark.usefixtures("server")
def test_a_long_run_arrives_whole():
    command = [sys.executable, ROOT / "benchmarks/long_run.py", "--steps=100000", "--without-training"]
    printed = subprocess.run(command, env=child_environment(), capture_output=True, text=True, check=True).stdout
    client, run = MlflowStore(tracking_uri()).client, only_run("long-run")
    rows = pd.read_parquet(client.download_artifacts(run.info.run_id, "steps.parquet", "."))
    assert run.info.status == "FINISHED"
    assert rows.step.tolist() == list(range(100_000))
    assert "100,000 steps" in printed
    history = sorted((point.step, point.value) for point in client.get_metric_history(run.info.run_id, "step/step_ms"))
    peaks = rows.step_ms.groupby(window_start(rows.step.to_numpy())).idxmax()
    assert history == list(rows.step_ms[peaks].items())

"""The commands, as a user types them."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

import psutil
import pytest
from helpers import artifact, child_environment, recbench, start, stored_rows, stored_runs
from launching import RECBENCH, wait_until, write

from recbench.runner import experiment
from recbench.tracking.location import spool_root, tracking_uri


def dlrm_config(**overrides):
    short = {"trainer.accelerator": "cpu", "data.batches": 8, "data.batch_size": 16}
    return experiment.load(experiment.find("smoke")).config("dlrm-dynamic", "small", [short, overrides])


def fault(**settings):
    return {"trainer.callbacks": [{"class_path": "tiny.Fault", "init_args": settings}]}


def printed_ratios(words):
    """Found by their signs, since which columns a table has depends on the timings."""
    changes = [word.replace(",", "") for word in words if word.endswith(("%", "×"))]
    return [1 + float(change[:-1]) / 100 if change.endswith("%") else float(change[:-1]) for change in changes]


def test_help_and_list_import_nothing_heavy():
    for command, expected in [("--help", "validate"), ("list", "Each model with static")]:
        timed = [sys.executable, "-X", "importtime", "-m", "recbench", command]
        result = subprocess.run(timed, env=child_environment(), capture_output=True, text=True, check=True)
        assert expected in result.stdout
        imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
        assert "argparse" in imported
        assert not imported & {"torch", "mlflow", "numpy", "lightning"}


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["run", "smok"], "Did you mean 'smoke'"),
        (["run", "gone.yaml"], "Cannot read gone.yaml"),
        (["run", "smoke", "--variant", "dlrm,dlmr"], "no variant 'dlmr'"),
        (["run", "smoke", "--repeats", "0"], "--repeats must be at least 1"),
        (["run", "smoke", "--set", "max_steps"], "KEY=VALUE"),
        (["run", "movielens", "--data", "gone.csv"], "gone.csv does not exist"),
        (["run", "smoke", "--set", "model.network.width=8"], "variant dlrm: Unknown key 'network.width'"),
        (
            ["run", "smoke", "--set", "trainer.logger={class_path: MLFlowLogger, tracking_uri: 'sqlite:///a.db'}"],
            "itself",
        ),
        (["fit", "--model=DLRM", "--model.pipline=base"], "Did you mean 'pipeline'"),
    ],
)
def test_a_mistake_exits_with_2_before_any_training(args, message):
    stdout, stderr = recbench(*args, status=2)
    assert message in stderr
    assert "Traceback" not in stderr
    assert stdout == ""
    assert not Path("mlruns").exists()


def unread(*args, streams):
    """The exit status and the messages of a command, the reader of whose `streams` has left."""
    reader, writer = os.pipe()
    os.close(reader)
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE} | dict.fromkeys(streams, writer)
    done = subprocess.run([*RECBENCH, *args], env=child_environment(), text=True, **pipes)
    os.close(writer)
    return done.returncode, done.stderr


@pytest.mark.parametrize("args", [["list"], ["plan", "smoke", "--gpus", "1", "--size", "small"]])
def test_a_reader_that_leaves_ends_the_command_quietly(args):
    status, stderr = unread(*args, streams=["stdout"])
    assert status == 141
    assert "pipe" not in stderr.lower()


def test_a_mistake_keeps_its_status_and_stays_off_stdout_if_stderr_is_closed():
    assert unread("run", "smok", streams=["stderr"])[0] == 2
    shell = ["sh", "-c", '"$@" 2>&-', "sh", *RECBENCH, "run", "smok"]
    done = subprocess.run(shell, env=child_environment(), capture_output=True)
    assert (done.returncode, done.stdout) == (2, b"")


def test_training_outlives_the_reader_of_its_output():
    status, stderr = unread("fit", "--config", write("config.yaml", dlrm_config()), streams=["stdout"])
    assert (status, stderr.count("the pipe that stdout goes to is closed"), "Traceback" in stderr) == (141, 1, False)
    assert unread("run", write("cut.yaml", {"base": dlrm_config()}), streams=["stdout", "stderr"])[0] == 141
    (alone,), (in_study,) = stored_runs("recbench"), stored_runs("cut")
    assert alone.info.status == in_study.info.status == "FINISHED"
    assert artifact(in_study, "report.html").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Cannot use .*/mlruns/spool: Read-only file system"),
        (["--trainer.enable_checkpointing=true", "--trainer.default_root_dir=mlruns"], "Checkpoints cannot be saved"),
    ],
)
def test_fit_names_a_read_only_folder(flags, message, read_only):
    read_only("mlruns")
    _, stderr = recbench("fit", "--config", write("config.yaml", dlrm_config()), *flags, status=2)
    assert re.match(f"recbench: {message}", stderr.splitlines()[-1])
    assert "Traceback" not in stderr


def test_fit_says_in_a_line_that_a_step_is_out_of_memory():
    config = dlrm_config(**{"trainer.callbacks": [{"class_path": "tiny.Greedy"}]})
    _, stderr = recbench("fit", "--config", write("config.yaml", config), status=1)
    assert stderr.splitlines()[-1].startswith("recbench: Out of memory. Lower data.batch_size")
    assert "Traceback" not in stderr


@pytest.mark.parametrize("flags", [[], ["--size=small"]])
def test_a_study_whose_imports_are_killed_is_the_one_to_resume(flags):
    Path("doomed").write_text("#!/bin/sh\nkill -9 $$\n")
    Path("doomed").chmod(0o755)
    arguments = ["run", write("cut.yaml", {"base": {"python": str(Path("doomed").absolute())}}), *flags]
    assert "was killed by SIGKILL" in recbench(*arguments, status=2)[1]
    assert "was cut off before its first run" in recbench(*arguments, "--resume", status=2)[1]


def test_mismatched_builds_exit_with_2(monkeypatch):
    Path("site/torch-2.9.0.dist-info").mkdir(parents=True)
    Path("site/torch-2.9.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.9.0\n")
    monkeypatch.setenv("PYTHONPATH", child_environment()["PYTHONPATH"] + ":site")
    assert "torch 2.9.0 needs FBGEMM 1.4" in recbench("run", "smoke", status=2)[1]


@pytest.mark.slow
@pytest.mark.cold
def test_smoke_ends_with_a_table_and_its_configs_rerun_it():
    stdout, _ = recbench("run", "smoke", "--set", "trainer.max_steps=8", "--set", "trainer.accelerator=cpu")
    runs = sorted(stored_runs("smoke"), key=lambda run: run.data.tags["recbench.position"])
    assert [run.info.run_name for run in runs] == list(experiment.load(experiment.find("smoke")).variants)
    step_ms = {run.info.run_name: run.data.metrics["step_ms.mean"] for run in runs}
    for run in runs:
        name = run.info.run_name
        line = next(line.split() for line in stdout.splitlines() if line.startswith(f"{name} "))
        assert float(line[1].replace(",", "")) == pytest.approx(step_ms[name], rel=1e-3, abs=0.006)
        static = name.removesuffix("-dynamic")
        expected = [] if name == static else [step_ms[name] / step_ms[static]]
        assert printed_ratios(line) == pytest.approx(expected, rel=0.006, abs=0.001)
        assert static in line or "against the nearest variant above" in stdout
        assert run.info.status == "FINISHED"
        assert len(stored_rows(run)) == 8
        assert run.data.metrics["tflops"] > 0
    *shown, _link = stdout.splitlines()
    assert max(map(len, shown)) <= 100
    assert sum(line.startswith("──") for line in shown) == 1
    assert stdout.count("--repeats 3") == 1
    assert "inconclusive" not in stdout
    assert f"/#/experiments/{runs[0].info.experiment_id}/runs?" in stdout.splitlines()[-1]
    assert not list(spool_root(tracking_uri()).iterdir())

    original = runs[1]
    assert original.data.params["model.tables.item.dynamic"] == "True"
    assert json.loads(artifact(original, "kernels.json").read_text())["attention"] == "BucketedAttention"
    plan = json.loads(artifact(original, "sharding_plan.json").read_text())
    assert {table["name"] for table in plan["tables"]} == {"item", "action", "user"}
    recbench("fit", "--config", artifact(original, "config.yaml"))
    rerun = stored_runs("smoke")[-1]
    assert rerun.info.run_id != original.info.run_id
    assert stored_rows(rerun).loss.tolist() == stored_rows(original).loss.tolist()
    assert rerun.data.params == original.data.params


@pytest.mark.slow
def test_a_failed_variant_is_kept_and_the_rest_go_on():
    variants = {"broken": fault(step=3, rank=1), "sound": {}}
    file = write("pair.yaml", {"repeats": 2, "base": dlrm_config(**{"trainer.devices": 2}), "variants": variants})
    stdout, stderr = recbench("run", file, status=1)
    assert "2 of 2 failed" in stdout
    assert stderr.count("failed first: it raised RuntimeError: a planted fault") == 2
    runs = sorted(stored_runs("pair"), key=lambda run: (run.data.tags["recbench.repeat"], run.info.run_name))
    assert [(run.info.run_name, run.info.status) for run in runs] == [
        ("broken", "FAILED"),
        ("sound", "FINISHED"),
    ] * 2
    assert [stored_rows(run).groupby("rank").size().tolist() for run in runs] == [[3, 3], [8, 8]] * 2
    assert stored_rows(runs[1]).loss.tolist() == stored_rows(runs[3]).loss.tolist()
    assert runs[1].data.metrics["samples.mean"] == 32


@pytest.mark.slow
def test_kvzch_logs_its_tables_metrics_and_its_plan_beside_the_measured_memory():
    stdout, _ = recbench("run", "kvzch", "--size=small", "--repeats=1", "--set=data.batches=20")
    runs = {run.info.run_name: run for run in stored_runs("kvzch")}
    expected = stored_rows(runs["regular-base"]).loss.tolist()
    for run in runs.values():
        assert stored_rows(run).loss.tolist() == pytest.approx(expected, rel=1e-4)

    run = runs["kvzch-prefetch"]
    totals = stored_rows(run).groupby("step").sum().iloc[-1].filter(like="table/large/").rename(lambda name: name[12:])
    logged = {key[17:]: value for key, value in run.data.metrics.items() if key.startswith("step/table/large/")}
    assert logged.pop("hit_rate") == totals.cache_hits / (totals.cache_hits + totals.cache_misses)
    assert logged.pop("occupancy") == totals.rows_held / 250_000
    assert logged == totals.to_dict()
    assert {"inserts", "evictions", "bytes_moved"} < logged.keys()
    assert f"{run.data.metrics['cache_hit_rate.mean']:.1%}" in stdout

    plan = json.loads(artifact(run, "sharding_plan.json").read_text())
    tables = {table["name"]: (table["sharding"], table["kernel"], table["ranks"]) for table in plan["tables"]}
    assert tables["large"] == ("row_wise", "dynamic_cached", [0, 1])
    assert tables["wide"][:2] == ("column_wise", "fused")
    peaks = stored_rows(run).groupby("rank").rss_gib.max()
    assert [rank["measured_rss_gib"] for rank in plan["ranks"]] == peaks.round(3).tolist()
    assert run.data.metrics["plan/host_gib"] == max(rank["host_gib"] for rank in plan["ranks"]) < peaks.min()


@pytest.mark.slow
def test_the_embedding_benchmark_skips_what_a_cpu_lacks():
    assert (
        "fbgemm-host has no small size."
        in recbench("run", "embedding", "--size=small", "--variant=fbgemm-host", status=2)[1]
    )
    _, stderr = recbench("run", "embedding", "--size=small", "--set=data.batch_size=256", "--set=data.passes=3")
    assert "fbgemm-host: skipped. It has no small size." in stderr
    runs = {run.info.run_name: run.data.metrics for run in stored_runs("embedding")}
    for metrics in runs.values():
        assert 0 < 20 * metrics["lookup_ms.mean"] / metrics["step_ms.mean"] <= 1
    assert runs["device"]["table/ids/evictions.max"] == 0 < runs["device-evicting"]["table/ids/evictions.max"]
    assert runs["cached-20"]["cache_hit_rate.mean"] < runs["cached-80"]["cache_hit_rate.mean"] < 1
    assert "fbgemm-device" in runs


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "label"),
    [
        ("micro.remap --ids=100 --capacity=200 --batches=2", "growth"),
        ("runner.bare_loop smoke --variant=dlrm --rounds=2 --set=model.pipeline=sparse_dist", "bare-on-one-thread"),
    ],
)
def test_the_side_by_side_benchmarks_print_a_ratio(command, label):
    arguments = [sys.executable, "-m", *f"recbench.{command}".split()]
    printed = subprocess.run(arguments, env=child_environment(), capture_output=True, text=True, check=True).stdout
    first, figure, *_ = printed.splitlines()[-1].split()
    assert first == label
    assert float(figure) > 0


@pytest.mark.slow
def test_fit_launches_its_ranks_and_its_checkpoint_is_evaluated():
    config = write("config.yaml", dlrm_config(**{"trainer.enable_checkpointing": True}))
    printed, _ = recbench("fit", "--config", config, "--trainer.devices=2", "--trainer.max_steps=8", "--print_config")
    Path("printed.yaml").write_text(printed)
    recbench("fit", "--config", "printed.yaml")
    (run,) = stored_runs("recbench")
    assert len(stored_rows(run)) == 16
    evaluate = ["--config", artifact(run, "config.yaml"), "--ckpt_path", *Path("checkpoints").iterdir()]
    assert f"{run.data.metrics['val/auc']:.6f}"[:-1] in recbench("validate", *evaluate)[0]
    assert "test/auc" in recbench("test", *evaluate)[0]


@pytest.mark.slow
@pytest.mark.usefixtures("frequent_pushes")
def test_a_long_fit_shows_up_live_and_survives_a_kill():
    def runs_with_step_times():
        """Not just any metric: MLflow stores a push 1,000 points at a time, so its series appear one by one."""
        assert process.poll() is None, process.communicate()
        return [run for run in stored_runs("recbench") if "step/step_ms" in run.data.metrics]

    config = dlrm_config(**fault(step=0, sleep=0.1), **{"data.batches": 10_000, "perf.warmup_steps": 0})
    with start("fit", "--config", write("config.yaml", config)) as process:
        try:
            (live,) = wait_until(runs_with_step_times)
        finally:
            process.kill()
        process.communicate()  # Returns once the uploader, which shares stderr, has ended too.
    assert live.info.status == "RUNNING"
    (run,) = stored_runs("recbench")
    assert run.info.status == "KILLED"
    assert "step_ms.mean" in run.data.metrics


@pytest.mark.slow
def test_the_ui_serves_the_runs_on_loopback():
    recbench("run", write("mine.yaml", {"base": dlrm_config()}))
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--port" in recbench("ui", "--port", port, status=2)[1]
    with start("ui", "--port", port) as process:
        try:
            name, link = process.stdout.readline().split()
            api = f"http://127.0.0.1:{port}/api/2.0/mlflow/experiments/get-by-name?experiment_name={name}"
            served = json.load(build_opener(ProxyHandler({})).open(api))["experiment"]
            servers = psutil.Process(process.pid).children(recursive=True)
            sockets = [each for server in servers for each in server.net_connections() if each.status == "LISTEN"]
        finally:
            process.terminate()
    assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    assert link.startswith(f"http://127.0.0.1:{port}/#/experiments/{served['experiment_id']}/runs?")
    tags = {tag["key"]: tag["value"] for tag in served["tags"]}
    assert "metrics.`step_ms.mean`" in tags[f"mlflow.sharedViewState.{link.rpartition('=')[2]}"]
    assert not psutil.wait_procs(servers, timeout=120)[1]

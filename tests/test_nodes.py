"""Under torchrun and srun, on nodes that share no files."""

import json
import os
import pty
import shlex
import socket
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pytest
import triton
from helpers import child_environment, recbench
from jsonargparse import Namespace
from launching import (
    BATCHES,
    RECBENCH,
    TORCHRUN,
    config,
    free_port,
    job,
    mishap,
    rows_by_rank,
    srun_variables,
    wait_until,
    write,
)
from mishaps import STEP
from network import INTERFACE, two_nodes
from torch._inductor.runtime.cache_dir_utils import cache_dir as inductors_folder

from recbench.errors import UsageError
from recbench.supervisor import link
from recbench.supervisor.cluster import Cluster
from recbench.supervisor.node_defaults import keep_compiled_kernels_apart
from recbench.supervisor.supervise import FILE, FileSender, store_part
from recbench.tracking.spool import Spool, StepReader
from recbench.tracking.store import MlflowStore
from recbench.tracking.traces import Trace
from recbench.training.devices import check_gpus, resolve_devices, warn_of_few_cores
from recbench.user_cache import cache_dir

SERVER = "http://127.0.0.1:5000"  # In the first node's namespace, so the second cannot reach it.
OWN_PROJECT = """
from lightning.pytorch import Trainer
from lightning.pytorch.demos import BoringModel
from recbench import PerfCallback

settings = {"max_steps": 5, "logger": False, "enable_checkpointing": False, "accelerator": "cpu"}
Trainer(num_nodes=2, devices=1, strategy="ddp", callbacks=[PerfCallback("own")], **settings).fit(BoringModel())
"""


def cluster(ranks_per_node=4):
    return Cluster("torchrun", 0, 2 * ranks_per_node, 0, ranks_per_node, "first", 1)


def trainer(ranks_per_gpu=1, **settings):
    strategy = Namespace(init_args=Namespace(ranks_per_gpu=ranks_per_gpu))
    return Namespace({"accelerator": "cpu", "devices": "auto", "num_nodes": 2, "strategy": strategy} | settings)


def test_srun_is_read_only_within_a_step_of_several_tasks():
    variables = srun_variables(11, 3, 8, "gpu[007-009,012]", 99)
    assert Cluster.detect(variables) == Cluster("srun", 11, 24, 3, 8, "gpu007", 99)
    assert Cluster.detect(variables | {"SLURM_STEP_NUM_TASKS": "1"}) is None
    assert Cluster.detect({name: value for name, value in variables.items() if "STEP" not in name}) is None
    within = {"TORCHELASTIC_RUN_ID": "a", "RANK": "5", "WORLD_SIZE": "6", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "2"}
    assert Cluster.detect(variables | within | {"MASTER_ADDR": "b"}) == Cluster("torchrun", 5, 6, 1, 2, "b", 99)
    assert "--ntasks-per-node" in str(Cluster.detect(variables | {"SLURM_LOCALID": "0"}).layout_problem())


@pytest.mark.parametrize(
    ("shell", "line", "launched"),
    [
        ("-i", "{ask}", False),
        ("-i", "setsid --wait {ask} < /dev/null", False),  # As a study's fork server is started.
        ("-i", "setsid --wait sh -c 'SLURM_TASK_PID=$$ exec \"$@\"' - {ask}", True),  # An srun within it.
        ("+i", "{ask}", True),  # srun --pty SCRIPT
    ],
)
def test_the_shell_of_an_interactive_srun_is_no_launcher(shell, line, launched):
    code = "from recbench.supervisor.cluster import Cluster; print(bool(Cluster.detect()))"
    line = line.format(ask=shlex.join([sys.executable, "-c", code]))
    command = ["setsid", "--ctty", "bash", "--norc", shell, "-c", f"export SLURM_TASK_PID=$$; {line} > answer; exit"]
    variables = child_environment() | srun_variables(0, 1, 8, "here", 99) | {"SLURM_PTY_PORT": "1", "HISTFILE": ""}
    ours, theirs = pty.openpty()
    with os.fdopen(ours), os.fdopen(theirs) as terminal:
        subprocess.run(command, env=variables, stdin=terminal, stderr=terminal, check=True)
    assert Path("answer").read_text() == f"{launched}\n"


@pytest.mark.filterwarnings("error")
@pytest.mark.usefixtures("one_core")
def test_too_few_cores_are_warned_of_whether_ranks_share_them_or_not():
    srun = Cluster.detect(srun_variables(0, 2, 8, "first", 99))
    warn_of_few_cores(1, False, None)
    with pytest.warns(UserWarning, match=r"4 rank\(s\) on .* have 1 core\(s\) and need 4"):
        warn_of_few_cores(4, False, cluster())
    os.environ.update(SLURM_JOB_ID="7", SLURM_CPUS_ON_NODE="8")
    warn_of_few_cores(8, False, srun)
    with pytest.warns(UserWarning, match=r"have 8 core\(s\) and need 16.*--cpus-per-task"):
        warn_of_few_cores(8, True, srun)


@pytest.fixture
def nodes_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    for name in ("TRITON_CACHE_DIR", "TRITON_HOME", "TORCHINDUCTOR_CACHE_DIR"):
        os.environ.pop(name, None)
    return tmp_path / f"recbench-{os.getuid()}-{socket.gethostname()}"


def compilers_folders():
    """As Triton and Inductor themselves find them."""
    return Path(triton.knobs.cache.dir), Path(inductors_folder())


def test_kernels_are_compiled_into_a_private_folder_of_the_node(nodes_folder):
    assert compilers_folders()[0].is_relative_to(Path.home())
    keep_compiled_kernels_apart()
    assert compilers_folders() == (nodes_folder / "triton", nodes_folder / "inductor")
    assert nodes_folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("variable", ["TRITON_CACHE_DIR", "TRITON_HOME"])
def test_the_users_own_folders_for_kernels_are_kept(variable, nodes_folder, tmp_path):
    os.environ.update(dict.fromkeys([variable, "TORCHINDUCTOR_CACHE_DIR"], str(tmp_path / "mine")))
    keep_compiled_kernels_apart()
    assert all(folder.is_relative_to(tmp_path / "mine") for folder in compilers_folders())


def test_no_kernel_is_loaded_from_a_folder_that_others_can_write(nodes_folder):
    nodes_folder.mkdir()
    nodes_folder.chmod(0o777)
    keep_compiled_kernels_apart()
    assert {folder.parent for folder in compilers_folders()} == {cache_dir() / "compiled" / socket.gethostname()}


@pytest.mark.parametrize(("settings", "devices"), [({}, 4), ({"devices": -1}, 4), ({"ranks_per_gpu": 2}, 2)])
def test_the_launcher_gives_the_devices(settings, devices):
    resolve_devices(settled := trainer(**settings), cluster())
    assert settled.devices == devices


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"devices": [0, 1]}, "Set it to auto or 4, or start 2 rank"),
        ({"num_nodes": 1}, "Leave it out, or set it to 2"),
        ({"ranks_per_gpu": 3}, "Choose from: 1, 2, 4"),
    ],
)
def test_a_config_that_contradicts_the_launcher_is_refused(settings, message):
    with pytest.raises(UsageError, match=message):
        resolve_devices(trainer(**settings), cluster())


def test_more_ranks_than_gpus_are_refused_with_the_choices():
    check_gpus(devices=4, sharing=2, gpus=4, cluster=None)
    with pytest.raises(UsageError, match=r"from 1 to 4.*devices=3 and trainer.strategy.ranks_per_gpu=2"):
        check_gpus(devices=6, sharing=1, gpus=4, cluster=None)


@pytest.mark.gpu
def test_fit_refuses_more_ranks_than_gpus():
    file = write("config.yaml", config(**{"trainer.accelerator": "cuda", "trainer.devices": 64}))
    assert "ranks_per_gpu" in recbench("fit", "--config", file, status=2)[1]


def test_files_arrive_in_parts_and_only_where_rank_0_puts_them(tmp_path):
    theirs, ours = Spool(tmp_path / "theirs"), Spool(tmp_path / "ours")
    for spool in (theirs, ours):
        spool.create().close()
    before = set(tmp_path.rglob("*"))
    listener, invitation = link.invite("unused", nodes=1)
    address = listener.getsockname()
    with socket.create_connection(address) as stray, ThreadPoolExecutor() as pool:
        stray.sendall(b"GET / HTTP/1.1\r\n\r\n")
        accepted = pool.submit(link.accept, listener, invitation, 2)
        other_job, sender = link.connect(invitation._replace(token="other"), 1), link.connect(invitation, 1)
        assert other_job.receive(10).kind == link.LOST
    shipper, content = FileSender(theirs, 1, sender), b""
    for part in (b"first", bytes(link.MOST_BYTES + 1)):
        theirs.steps_file(1).write_bytes(content := content + part)
        shipper.send_new()
    sender.send(FILE, ["../elsewhere", 0], b"x")
    sender.close()
    while (message := accepted.result()[1].receive(10)).kind == FILE:
        store_part(ours, 1, message)
    assert ours.steps_file(1).read_bytes() == content
    assert set(tmp_path.rglob("*")) - before == {ours.steps_file(1), theirs.steps_file(1)}


def test_bisect_refuses_a_launcher(monkeypatch):
    for name, value in srun_variables(0, 1, 2, "127.0.0.1", 1).items():
        monkeypatch.setenv(name, value)
    assert "without srun" in recbench("bisect", "smoke", "--good=a", "--bad=b", status=2)[1]


@pytest.mark.slow
def test_a_dry_run_prints_what_would_start_and_leaves_nothing():
    with job() as launched:
        options = ["--size=small", "--variant=base", "--dry-run", "--set=env.MY_TOKEN=hunter2"]
        launched.start([*TORCHRUN, "--standalone", "--nproc-per-node=1", *RECBENCH[1:], "run", "dlrm", *options])
        (code,), (output,) = launched.wait()
    assert code == 0, output
    row = next(line.split() for line in output.splitlines() if line.startswith("base "))
    assert row == ["base", "3", "1", "1", "cpu", "gloo", sys.executable, "MY_TOKEN=(hidden)"]
    assert all(words in output for words in ("small size", "by torchrun", "mlruns/mlflow.db"))
    assert not list(Path().iterdir())


@pytest.mark.slow
@pytest.mark.parametrize("command", ["run", "fit"])
def test_a_check_that_fails_on_one_node_ends_all_with_2(command, tmp_path):
    port = free_port()
    with job() as launched:
        for rank, settings in enumerate([config(), config(**{"trainer.devices": 3})]):
            (folder := tmp_path / str(rank)).mkdir()
            file = write(folder / "job.yaml", {"base": settings} if command == "run" else settings)
            arguments = [file] if command == "run" else ["--config", file]
            launched.start([*RECBENCH, command, *arguments], folder, **srun_variables(rank, 2, 1, "127.0.0.1", port))
        codes, outputs = launched.wait()
    assert codes == [2, 2], outputs
    assert all("trainer.devices is 3, but srun started 1 rank(s) on each of 2" in output for output in outputs)
    assert f"Rank 1 on {socket.gethostname()}" in outputs[0]
    assert not list(tmp_path.glob("*/mlruns"))


class Site:
    """Two nodes, and an MLflow server whose files the tests read."""

    def __init__(self, nodes, folder):
        self.nodes, self._folder = nodes, folder

    def first_from(self, node):
        """As where /etc/hosts gives a machine's own name as loopback."""
        return "127.0.1.1" if node == self.nodes[0] else self.nodes[0].address

    def torchrun(self, launched, *command, **variables):
        for number, node in enumerate(self.nodes):
            place = ["--nnodes=2", f"--node-rank={number}", f"--master-addr={self.first_from(node)}"]
            node.start(launched, [*TORCHRUN, *place, *command], MLFLOW_TRACKING_URI=SERVER, **variables)

    def srun(self, launched, *command, **variables):
        for rank, node in enumerate(self.nodes):
            place = srun_variables(rank, 2, 1, self.first_from(node), 15000)
            node.start(launched, command, MLFLOW_TRACKING_URI=SERVER, **place, **variables)

    def write(self, name, content):
        for node in self.nodes:
            write(node.folder / name, content)
        return name

    def runs(self, experiment):
        client = MlflowStore(f"sqlite:///{self._folder}/mlflow.db").client
        return client.search_runs([client.get_experiment_by_name(experiment).experiment_id])

    def artifact(self, run, name):
        return self._folder / "artifacts" / run.info.artifact_uri.removeprefix("mlflow-artifacts:/") / name

    def rows(self, run):
        return pd.read_parquet(self.artifact(run, "steps.parquet"))

    def spools(self):
        return [len(list(node.folder.glob("mlruns/spool/*"))) for node in self.nodes]


@pytest.fixture(scope="module")
def site(tmp_path_factory, store_file):
    folder = tmp_path_factory.mktemp("site")
    (folder / "mlflow.db").write_bytes(store_file.read_bytes())
    with two_nodes(folder) as nodes, job() as server:
        store = [f"--backend-store-uri=sqlite:///{folder}/mlflow.db", f"--artifacts-destination={folder}/artifacts"]
        command = [sys.executable, "-m", "mlflow", "server", "--workers=1", *store]
        nodes[0].start(server, command, MLFLOW_SERVER_ENABLE_JOB_EXECUTION="false")
        probe = nodes[0].inside([sys.executable, "-Sc", "import socket; socket.create_connection(('127.0.0.1', 5000))"])
        wait_until(lambda: subprocess.run(probe, capture_output=True).returncode == 0, server.outputs)
        yield Site(nodes, folder)


@pytest.mark.slow
def test_run_on_two_nodes_gives_each_repeat_one_run_with_every_ranks_files(site):
    variants = {"traced": {"perf.profile_steps": 2}, "raises": mishap("raises", deaf_peers=True)}
    file = site.write("pair.yaml", {"repeats": 2, "base": config(), "variants": variants})
    with job() as launched:
        site.torchrun(launched, *RECBENCH[1:], "run", file)
        codes, outputs = launched.wait()
    assert codes == [1, 1], outputs
    assert ["In MLflow" in output for output in outputs] == [True, False], outputs
    assert all("failed first: it raised RuntimeError: a planted fault" in output for output in outputs)
    runs = site.runs("pair")
    ends = sorted((run.info.run_name, run.info.status, rows_by_rank(site.rows(run))) for run in runs)
    assert ends == [("raises", "FAILED", [STEP] * 2)] * 2 + [("traced", "FINISHED", [BATCHES] * 2)] * 2
    for run in runs:
        assert run.data.params["trainer.num_nodes"] == "2"
        assert run.data.params["trainer.devices"] == "1"
        variables = json.loads(site.artifact(run, "environment.json").read_text())["variables"]
        assert variables["GLOO_SOCKET_IFNAME"] == INTERFACE
        assert variables["TRITON_CACHE_DIR"].endswith(f"{socket.gethostname()}/triton")
        assert "GLOBAL_RANK: 1" in site.artifact(run, "rank1.log").read_text()
        if run.info.run_name == "traced":
            Trace.read(site.artifact(run, "profile/rank1.trace.json.gz"))
    assert site.spools() == [0, 0]


@pytest.mark.slow
def test_the_callback_alone_gathers_the_rows_of_two_nodes(site):
    for node in site.nodes:
        (node.folder / "own.py").write_text(OWN_PROJECT)
    with job() as launched:
        site.torchrun(launched, "own.py", GLOO_SOCKET_IFNAME=INTERFACE)  # The script makes its own process group.
        codes, outputs = launched.wait()
    assert codes == [0, 0], outputs
    (run,) = site.runs("own")
    assert run.info.status == "FINISHED"
    assert rows_by_rank(site.rows(run)) == [5, 5]
    assert site.spools() == [0, 0]


@pytest.mark.slow
def test_fit_on_two_nodes_gives_one_run(site):
    file = site.write("fit.yaml", config(**{"perf": {"experiment": "fit", "profile_steps": 2}}))
    with job() as launched:
        site.srun(launched, *RECBENCH, "fit", "--config", file)
        codes, outputs = launched.wait()
    assert codes == [0, 0], outputs
    (run,) = site.runs("fit")
    assert run.info.status == "FINISHED"
    assert rows_by_rank(site.rows(run)) == [BATCHES] * 2
    assert site.spools() == [0, 0]
    assert run.data.metrics["samples.mean"] == 16
    Trace.read(site.artifact(run, "profile/rank1.trace.json.gz"))


@pytest.mark.slow
def test_a_node_that_vanishes_ends_the_job_and_its_rows_so_far_are_kept(site):
    file = site.write("cut.yaml", config(**mishap("hangs"), **{"perf.experiment": "cut"}))
    first, second = site.nodes

    def steps_of_rank_1():
        return sum(len(StepReader(path).read_new()) for path in first.folder.glob("mlruns/spool/*/rank1.steps"))

    with job() as launched:
        site.srun(launched, *RECBENCH, "fit", "--config", file, RECBENCH_NODE_TIMEOUT="5")
        wait_until(lambda: (second.folder / "hangs.time").exists() and steps_of_rank_1() == STEP, launched.outputs)
        second.unplug()  # No socket is closed, so gloo would wait for half an hour.
        try:
            codes, outputs = launched.wait()
        finally:
            second.plug_in()
    assert codes == [1, 1], outputs
    (run,) = site.runs("cut")
    assert run.info.status == "FAILED"
    assert rows_by_rank(site.rows(run)) == [STEP] * 2
    assert run.data.tags["recbench.failure"].endswith("vanished: nothing was heard from it for 5 s.")
    assert run.data.tags["recbench.failed_rank"] == "1"
    (kept,) = second.folder.glob("mlruns/spool/*")
    assert str(kept) in outputs[1]
    assert not list(first.folder.glob("mlruns/spool/*"))

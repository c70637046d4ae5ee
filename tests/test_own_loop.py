"""A user's own loop in processes of its own: its ranks join in one run, which survives signals and outages."""

import os
import sys

import pytest
from helpers import ROOT, recbench, stored_rows, stored_runs
from launching import TORCHRUN, free_port, job, rows_by_rank, run_alone, srun_variables

SCRIPT = ROOT / "tests/own_loop.py"
TWO_RANKS = [*TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
PHASES = ["forward_ms", "backward_ms", "optimizer_ms"]

pytestmark = pytest.mark.slow


def assert_one_whole_run(ranks):
    (run,) = stored_runs("mine")
    rows = stored_rows(run)
    assert (run.info.status, rows_by_rank(rows)) == ("FINISHED", [12] * ranks)
    assert rows.own_rank.tolist() == rows["rank"].tolist()
    assert "recbench.warning" not in run.data.tags
    return rows


def test_torchruns_ranks_join_before_there_is_a_process_group():
    code, output = run_alone(*TWO_RANKS, SCRIPT, "--group=within")
    assert code == 0, output
    assert assert_one_whole_run(2).query("step > 0").comm_wait_ms.notna().all()


def test_rank_0_waits_for_a_rank_that_ends_later():
    code, output = run_alone(*TWO_RANKS, SCRIPT, "--mishap=lingers", "--rank=1")
    assert code == 0, output
    assert_one_whole_run(2)


def test_ranks_that_a_script_starts_itself_join():
    code, output = run_alone(sys.executable, SCRIPT, "--spawn=2")
    assert code == 0, output
    assert_one_whole_run(2)


@pytest.mark.parametrize("group", ["", "within"])
def test_sruns_ranks_join_from_nodes_that_share_no_folder(group, tmp_path):
    (tmp_path / "other").mkdir()
    port = free_port()
    with job() as started:
        for rank, folder in enumerate([".", "other"]):
            variables = srun_variables(rank, 2, 1, "127.0.0.1", port)
            variables |= {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1"} if group else {}
            started.start([sys.executable, SCRIPT, f"--group={group}"], folder, **variables)
        codes, outputs = started.wait()
    assert codes == [0, 0], outputs
    assert_one_whole_run(2)
    assert not list((tmp_path / "other/mlruns/spool").iterdir())


@pytest.mark.parametrize("group", ["before", ""])
def test_a_rank_that_raises_is_named(group):
    # Without a group, rank 0 is done by then.
    code, _ = run_alone(*TWO_RANKS, SCRIPT, f"--group={group}", "--mishap=raises", "--rank=1")
    (run,) = stored_runs("mine")
    assert (code, run.data.tags["recbench.failed_rank"]) == (1, "1")
    assert "raised RuntimeError: planted" in run.data.tags["recbench.failure"]
    assert run.info.status == "FAILED"


@pytest.mark.parametrize(("signal", "code"), [("SIGTERM", 143), ("SIGKILL", -9)])
def test_a_signal_leaves_the_finished_steps(signal, code):
    assert run_alone(sys.executable, SCRIPT, f"--mishap={signal}")[0] == code
    (run,) = stored_runs("mine")
    assert (run.info.status, len(stored_rows(run))) == ("KILLED", 3)


def test_training_ends_well_without_its_server_and_the_run_is_kept():
    absent = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "RECBENCH_UPLOAD_TIMEOUT": "1"}
    code, output = run_alone(sys.executable, SCRIPT, **absent)
    assert (code, "recbench sync" in output) == (0, True), output
    recbench("sync", "--redirect")
    assert_one_whole_run(1)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_torchrecs_dlrm_is_recorded_with_three_lines_and_has_its_phases(device):
    example = ROOT / "examples/torchrec_dlrm.py"
    assert sum("recorder" in line.lower() for line in example.read_text().splitlines()) == 3
    launcher, ranks = (TWO_RANKS, 2) if device == "cpu" else ([sys.executable], 1)
    visible = os.environ.get("CUDA_VISIBLE_DEVICES", "0") if device == "cuda" else ""
    code, output = run_alone(*launcher, example, "--steps=10", CUDA_VISIBLE_DEVICES=visible)
    assert code == 0, output
    (run,) = stored_runs("torchrec_dlrm")
    rows = stored_rows(run)
    assert (run.info.status, run.data.tags["hardware.device"], rows_by_rank(rows)) == ("FINISHED", device, [10] * ranks)
    assert (rows[[*PHASES, "data_ms"]] > 0).all(axis=None)
    assert (rows[PHASES].sum(axis=1) < rows.step_ms).all()
    assert run.data.metrics["samples.mean"] == 512 * ranks

"""Two and four real NCCL ranks, which take turns on one GPU. That shows behaviour, and never speed."""

from itertools import product

import nccl_jobs
import parallel_jobs
import planted
import pytest
import rank_jobs
from helpers import artifact, stored_rows, stored_runs
from launching import RECBENCH, config, mishap, run_alone, strategy, write
from made_up import Shelf, as_json, rows
from mishaps import LATE_SECONDS
from test_explain import RECORDED, shelve_recorded, written_traces
from test_parallel import assert_trains_like
from test_ranks import assert_like_one_rank, assert_only_rounded, launch, mean_losses

from recbench.runner import experiment
from recbench.tracking.traces import Trace

two_and_four = pytest.mark.parametrize("ranks", [2, 4])


def over_nccl(ranks, **settings):
    on_the_gpu = {"trainer.accelerator": "gpu", "trainer.devices": 1}
    return on_the_gpu | strategy(process_group_backend="nccl", ranks_per_gpu=ranks, **settings)


def stragglers():
    """An experiment. `record_samples.py` keeps its runs, for machines without a GPU."""
    short = {"data.batches": 50, "perf": {"warmup_steps": 10, "profile_steps": 5}}
    base = experiment.load(experiment.find("dlrm")).config("sparse-dist", "small", [short, over_nccl(2)])
    slow = {
        f"slow-{phase}": {"trainer.callbacks": [{"class_path": "mishaps.SlowRank", "init_args": {"phase": phase}}]}
        for phase in ("forward", "backward")
    }
    return {"repeats": 1, "base": base, "variants": {"healthy": {}} | slow}


def assert_finds_the_slow_ranks(capsys):
    for phase, flags in product(("forward", "backward"), ([], ["--against=healthy"])):
        finding = as_json(capsys, "explain", f"slow-{phase}", *flags)["findings"][0]
        assert (finding["cause"], finding["rank"]) == ("straggler", 1)
        assert finding["ms_per_step"] == pytest.approx(1000 * LATE_SECONDS, rel=0.25)
        assert phase in finding["where"]
    healthy = as_json(capsys, "explain", "healthy")
    assert "straggler" not in [each["cause"] for each in healthy["findings"]]
    assert sum(each["ms_per_step"] for each in healthy["findings"]) < healthy["step_ms"]


def test_recorded_slow_ranks_are_found_and_their_waiting_is_not_work(capsys):
    for name in stragglers()["variants"]:
        shelve_recorded(name, RECORDED / "nccl")
    assert_finds_the_slow_ranks(capsys)
    waiting = Trace.read(RECORDED / "nccl/slow-forward.trace.json.gz")
    assert waiting.nccl.query("step >= 0")["ms"].sum() > 5 * 1000 * LATE_SECONDS
    assert [0.1 < ms < 2 for ms in waiting.busy_ms().values()] == [True] * 5


@pytest.mark.parametrize("spin_ms", [0, 40])
def test_a_spinning_kernel_hides_no_sync(spin_ms, capsys):
    """In each step: 50 ms of work that the host waits for, 10 ms of idle time, and then NCCL's wait."""
    events = []
    for step in range(5, 10):
        at = step * (60 + spin_ms) * 1000
        events.append({"cat": "user_annotation", "name": f"ProfilerStep#{step}", "ts": at, "dur": 60_000})
        events.append({"cat": "cuda_runtime", "name": "cudaStreamSynchronize", "ts": at + 10, "dur": 49_000})
        kernels = [("gemm", 1, 49_000), ("add", 59_000, 1_000), ("ncclDevKernel_AllReduce", 60_000, spin_ms * 1000)]
        for number, (name, start, length) in enumerate(kernels):
            link = {"args": {"correlation": 3 * step + number}}
            launch = {"cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": at + min(start, 59_500), "dur": 1}
            events += [launch | link, {"cat": "kernel", "name": name, "ts": at + start, "dur": length} | link]
    Shelf().add("run", rows(step_ms=60.0 + spin_ms), files=written_traces(events, ranks=1))
    (finding,) = as_json(capsys, "explain", "run")["findings"]
    assert (finding["cause"], finding["ms_per_step"]) == ("host_sync", pytest.approx(10, rel=0.01))


@pytest.mark.gpu
@two_and_four
@pytest.mark.parametrize("kind", rank_jobs.MAIN_TABLE)
def test_every_table_and_pipeline_trains_and_resumes_like_one_cpu(kind, ranks, tmp_path):
    on_one = {case: nccl_jobs.train_and_save(case, tmp_path / "one") for case in nccl_jobs.cases(kind, ranks)}
    found = launch(f"tables-{kind}", ranks, tmp_path, gpu=True, script=nccl_jobs.__file__)
    assert found[0]["backend"] == "nccl"
    for case, alone in on_one.items():
        assert_like_one_rank(found, case, alone, tolerance=1e-3)
        if nccl_jobs.is_saved(case):
            on_the_ranks = [mean_losses(found, case, saved_by) for saved_by in ("resumed", "moved")]
            for losses in (*on_the_ranks, nccl_jobs.resume(case, tmp_path)):
                assert losses == pytest.approx(alone["losses"][3:], rel=1e-3), case
    for layout in rank_jobs.IN_16_BITS:
        assert_only_rounded(found, ("16 bits", layout), nccl_jobs.train((kind, layout, "base")))
    assert mean_losses(found, "odd") == pytest.approx(rank_jobs.odd_losses(kind, 1, part_count=4), rel=1e-3)


@pytest.mark.gpu
@two_and_four
def test_the_balancer_and_tensor_and_context_parallelism_train_like_one_cpu(ranks, tmp_path):
    found, alone = launch("parallel", ranks, tmp_path, True, nccl_jobs.__file__), parallel_jobs.train(max_epochs=1)
    assert found[0].keys() == (parallel_jobs.ON_TWO if ranks == 2 else parallel_jobs.ON_FOUR).keys()
    for case in found[0]:
        assert_trains_like(found, case, alone, 1e-3)


@pytest.mark.gpu(alone=True)
def test_the_next_batchs_ids_do_not_wait_for_the_forward_pass(tmp_path):
    for host_was_ahead in launch("ids_ahead", 2, tmp_path, gpu=True, script=nccl_jobs.__file__):
        assert host_was_ahead[3:] == [True] * 5  # The first steps load kernels, which waits for the GPU.


@pytest.mark.gpu(alone=True)
def test_a_rank_that_raises_dies_or_hangs_is_named():
    words = {"raises": "a planted fault", "dies": "killed by SIGKILL", "hangs": "time.sleep(3600)"}
    variants = {
        f"{how}-{ranks}": mishap(how, rank=ranks - 1) | over_nccl(ranks, timeout="0:00:08")
        for how in words
        for ranks in (2, 4)
    }
    code, output = run_alone(*RECBENCH, "run", write("bad.yaml", {"base": config(), "variants": variants}))
    runs = stored_runs("bad")
    assert (code, len(runs)) == (1, len(variants)), output
    for run in runs:
        how, ranks = run.info.run_name.split("-")
        assert (run.info.status, run.data.tags["recbench.failed_rank"]) == ("FAILED", str(int(ranks) - 1)), output
        assert words[how] in artifact(run, "failure.txt").read_text(), output


@pytest.mark.gpu(alone=True)
def test_a_slow_rank_is_the_first_finding_and_waiting_is_not_work(capsys):
    code, output = run_alone(*RECBENCH, "run", write("nccl.yaml", stragglers()))
    assert code == 0, output
    assert_finds_the_slow_ranks(capsys)
    for run in stored_runs("nccl"):
        traced = stored_rows(run).dropna(subset="gpu_busy_ms")
        assert len(traced) == 2 * 5
        assert traced.dropna(subset="gpu_power_w")["rank"].nunique() == 1  # The GPU's power counts once.
        assert (traced["gpu_busy_ms"] < traced["step_ms"]).all()
        assert run.data.metrics["gpu_busy_ms.max"] < run.data.metrics["step_ms.mean"]


@pytest.mark.gpu(alone=True)
@pytest.mark.usefixtures("empty_store")
@pytest.mark.parametrize("loop", ["lightning", "plain"])
def test_a_slow_rank_of_a_users_own_ddp_is_found(loop, capsys):
    slow = "slow-forward", "slow-backward-untraced", "slow-before-a-metric"
    planted.launch_two_ranks("cuda", "healthy-ranks", *slow, loop=loop, backend="nccl")
    for name in slow:
        for flags in ([], ["--against=healthy-ranks"]):
            finding = as_json(capsys, "explain", name, *flags)["findings"][0]
            assert (finding["cause"], finding["rank"]) == ("straggler", 1), name
            assert finding["ms_per_step"] == pytest.approx(1000 * planted.LATE_SECONDS, rel=0.25), name

"""Dynamic collections in a user's DistributedModelParallel, pipeline and checkpoints."""

import re
import subprocess
import sys

import dynamic_jobs as jobs
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from dynamic_jobs import AMPLE, CROWDED, carry_on, dynamic_model, load, shard, train
from helpers import ROOT, child_environment
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.testing import assert_close
from torchrec import EmbeddingBagConfig
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.planner import EmbeddingShardingPlanner, Topology
from torchrec.distributed.planner.types import PlannerError
from torchrec.distributed.sharding_plan import column_wise, construct_module_sharding_plan, data_parallel, row_wise
from torchrec.distributed.train_pipeline import PrefetchTrainPipelineSparseDist, TrainPipelineBase
from torchrec.distributed.types import ShardingPlan
from torchrec.models.dlrm import DLRM, DLRMTrain
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter

from recbench.embeddings import DynamicEmbeddingBagCollection, TableOptimizer, sharders
from recbench.errors import UsageError

COLLECTIONS = ["bags", "weighted", "sequences", "static"]

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


def python(*words, ranks=None, folder=".", gpu=False):
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "--standalone", "--local-addr=127.0.0.1"]
    environment = child_environment() | ({} if gpu else {"CUDA_VISIBLE_DEVICES": ""})
    command = [sys.executable, *(launcher if ranks else []), *map(str, words)]
    return subprocess.check_output(command, cwd=folder, env=environment, text=True)


def launch(job, ranks, folder, gpu=False):
    python(jobs.__file__, job, ranks=ranks, folder=folder, gpu=gpu)
    return torch.load(folder / f"{job}.rank0.pt", weights_only=False)


def join_one_rank(device="cpu"):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)


def assert_carries_on(loaded, saved):
    """What was loaded is exact. Ranks sum in another order, which Adam magnifies where a gradient is tiny."""
    assert_close(loaded["contents"], saved["contents"], rtol=0, atol=0)
    assert_close(loaded["outputs"], saved["outputs"], rtol=1e-4, atol=1e-5)
    assert loaded["losses"] == pytest.approx(saved["losses"], rel=1e-3)
    assert_close(loaded["later"], saved["later"], rtol=1e-2, atol=1e-2)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dynamic")


@pytest.fixture(scope="module")
def saved_on_one(folder):
    train(model := dynamic_model(), range(4))
    dcp.save(model.state_dict(), checkpoint_id=folder / "one")
    return carry_on(model)


@pytest.fixture(scope="module")
def two(folder, saved_on_one):
    return launch("on_two_ranks", 2, folder)


@pytest.fixture(scope="module")
def three(folder, two):
    return launch("on_three_ranks", 3, folder)


@pytest.mark.parametrize("optimizer", ["sgd", "rowwise_adagrad", "adagrad"])
def test_one_rank_trains_as_static_tables_do_under_the_pipeline(device, optimizer):
    join_one_rank(device)
    static = train(shard(jobs.static_twin(optimizer), device), range(5), spread=torch.clone)
    dynamic = train(shard(dynamic_model(optimizer, device="meta"), device), range(5))
    assert dynamic.losses == pytest.approx(static.losses, rel=1e-3)
    assert dynamic.pipelined == COLLECTIONS


@pytest.mark.gpu
def test_adam_trains_as_fbgemms_does():
    join_one_rank("cuda")
    static = train(shard(jobs.static_twin("adam"), "cuda"), range(5), spread=torch.clone)
    assert train(shard(dynamic_model("adam"), "cuda"), range(5)).losses == pytest.approx(static.losses, rel=1e-3)


@pytest.mark.gpu
def test_torchrecs_prefetch_pipeline_trains_alike():
    join_one_rank("cuda")
    models = [shard(dynamic_model("sgd", beside_static=False, **AMPLE["cached"]), "cuda") for _ in range(2)]
    expected = train(models[0], range(5)).losses
    assert train(models[1], range(5), PrefetchTrainPipelineSparseDist).losses == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("kind", [TrainPipelineBase, TrainPipelineSparseDist])
def test_torchrecs_dlrm_learns_with_the_default_planner(device, kind):
    join_one_rank(device)
    configs = [EmbeddingBagConfig(100, 8, name) for name in ("user", "item", "shop")]
    tables = DynamicEmbeddingBagCollection(configs, device="meta", optimizer=TableOptimizer("adam", lr=0.1))
    torch.manual_seed(0)
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    model = DistributedModelParallel(DLRMTrain(DLRM(tables, 1, [8], [16, 1])), device=place, sharders=sharders())
    weights = dict(in_backward_optimizer_filter(model.named_parameters()))
    assert not any("embedding" in name for name in weights)
    dense = KeyedOptimizerWrapper(weights, lambda weights: torch.optim.SGD(weights, lr=0.01))
    pipeline = kind(model, CombinedOptimizer([model.fused_optimizer, dense]), place)
    data = (jobs.batch(0) for _ in range(40))
    losses = [pipeline.progress(data)[0].item() for _ in range(30)]
    assert losses[-1] < losses[0] / 2
    if kind is TrainPipelineSparseDist:
        assert pipeline._pipelined_modules == [model.module.model.sparse_arch.embedding_bag_collection]


def test_the_manuals_examples_run():
    section = (ROOT / "docs/embeddings.md").read_text().partition("## In your own model")[2]
    alone, sharded, saved = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    exec(alone, names := {})
    assert names["pooled"]["item"].shape == (2, 16)
    join_one_rank()
    names |= {"model": torch.nn.Sequential(names["tables"]), "device": torch.device("cpu")}
    exec(sharded + saved, names)
    assert names["model"].eval()(names["batch"])["item"].all()


def test_the_models_fused_optimizer_sets_the_learning_rate():
    join_one_rank()
    scheduled = shard(dynamic_model("sgd", beside_static=False))
    torch.optim.lr_scheduler.LambdaLR(scheduled.fused_optimizer, lambda _: 0.1)
    slow = shard(dynamic_model("sgd", beside_static=False, lr=jobs.LR / 10))
    assert train(scheduled, range(3)).losses == pytest.approx(train(slow, range(3)).losses, rel=1e-6)


@pytest.mark.parametrize(
    ("layout", "refusal"),
    [
        (row_wise(), None),
        (column_wise([0, 0]), "must have it row_wise"),
        (data_parallel(), "must have it row_wise"),
        (row_wise(compute_kernel="fused_uvm_caching"), "give the collection a placement"),
    ],
)
def test_a_plan_made_by_hand(layout, refusal):
    join_one_rank()
    model = torch.nn.Sequential(DynamicEmbeddingBagCollection([EmbeddingBagConfig(50, 8, "user")]))
    (sharder,) = (each for each in sharders() if each.module_type is DynamicEmbeddingBagCollection)
    plan = ShardingPlan({"0": construct_module_sharding_plan(model[0], {"user": layout}, sharder, 1, 1, "cpu")})
    features = jobs.batch(0).sparse_features
    expected = model(features).values()
    if refusal:
        with pytest.raises(UsageError, match=refusal):
            DistributedModelParallel(model, plan=plan, sharders=sharders())
    else:
        sharded = DistributedModelParallel(model, plan=plan, sharders=sharders()).eval()
        assert_close(sharded(features).values(), expected)


def test_the_planner_counts_what_a_table_takes_of_the_gpu():
    def plan(**policies):
        config = EmbeddingBagConfig(10**7, 128, "user")  # 4.8 GiB of weights, and twice that for Adam.
        tables = DynamicEmbeddingBagCollection([config], optimizer=TableOptimizer("adam"), **policies)
        planner = EmbeddingShardingPlanner(Topology(2, "cuda", hbm_cap=6 * 2**30))
        return planner.plan(torch.nn.Sequential(tables), sharders()).plan["0"]["user"]

    assert plan(placement="cached", cache_share=0.2).ranks == [0, 1]
    with pytest.raises(PlannerError):
        plan()


@pytest.mark.slow
@pytest.mark.parametrize("case", ["sgd", "rowwise_adagrad", "unequal batches"])
def test_two_ranks_train_as_static_tables_do_under_the_pipeline(two, case):
    static, dynamic = two[case]
    assert dynamic.losses == pytest.approx(static.losses, rel=1e-4)
    assert dynamic.pipelined == COLLECTIONS


@pytest.mark.slow
def test_torchrecs_codecs_round_what_travels(two):
    assert two["16 bits"].losses == pytest.approx(two["32 bits"].losses, rel=1e-3)
    assert two["16 bits"].losses != two["32 bits"].losses


@pytest.mark.slow
@pytest.mark.parametrize("name", [*AMPLE, "crowded"])
def test_two_ranks_resume_exactly(two, name):
    assert_close(*two[name], rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("name", AMPLE)
def test_a_checkpoint_of_two_ranks_carries_on_unsharded_on_one_and_on_three(folder, two, three, name):
    saved, _ = two[name]
    assert_carries_on(carry_on(load(dynamic_model(**AMPLE[name]), folder / name)), saved)
    join_one_rank()
    assert_carries_on(carry_on(load(shard(dynamic_model(**AMPLE[name])), folder / name)), saved)
    assert_carries_on(three[name], saved)


@pytest.mark.slow
def test_a_checkpoint_joined_into_one_file_loads_at_another_capacity(folder, two):
    dcp_to_torch_save(folder / "device", "whole.pt")
    (larger := dynamic_model(rows=999)).load_state_dict(torch.load("whole.pt"))
    assert_carries_on(carry_on(larger), two["device"][0])


@pytest.mark.slow
def test_a_checkpoint_of_one_process_carries_on_on_two_ranks(two, saved_on_one):
    assert_carries_on(two["from one"], saved_on_one)


@pytest.mark.slow
def test_a_full_table_loses_no_id_on_other_ranks(folder, two, three):
    saved, _ = two["crowded"]
    assert len(saved["contents"]["bags.embedding_bags.tag.keys"]) == sum(three["shares"]) == CROWDED["rows"]
    assert max(three["shares"]) > 34, "the ids were meant to hash unevenly"
    alone = carry_on(load(dynamic_model(**CROWDED), folder / "crowded"), vocabulary=200)
    for loaded in (alone, three["crowded"][0]):
        assert_close(loaded["contents"], saved["contents"], rtol=0, atol=0)
        assert_close(loaded["outputs"], saved["outputs"], rtol=1e-4, atol=1e-5)
    assert_close(*three["crowded"], rtol=0, atol=0)


@pytest.mark.slow
def test_a_file_for_each_rank_and_the_calls_of_get_model_state_dict(two):
    trained, *copies = two["other calls"]
    assert_close(copies, [trained] * 4, rtol=1e-4, atol=1e-5)


@pytest.mark.slow
def test_what_two_ranks_refuse(two):
    assert "sharders=recbench.embeddings.sharders()" in two["refusals"]["unsharded"]
    assert "one part in 2" in two["refusals"]["one part"]
    assert "cannot be moved" in two["refusals"]["moved"]
    assert "load_state_dict() too" in two["refusals"]["in place"]
    assert "same state on every rank" in two["refusals"]["differ"]


@pytest.mark.gpu
def test_a_checkpoint_of_two_ranks_on_a_gpu_carries_on_on_one(tmp_path):
    results = launch("sharing_a_gpu", 2, tmp_path, gpu=True)
    join_one_rank("cuda")
    for name, (saved, resumed) in results.items():
        assert_carries_on(resumed, saved)
        model = shard(dynamic_model(beside_static=False, **AMPLE[name]), "cuda")
        assert_carries_on(carry_on(load(model, tmp_path / name)), saved)


@pytest.mark.slow
def test_the_example_is_saved_on_two_ranks_and_loaded_on_one(device):
    example = ROOT / "examples/dynamic_table.py"
    trained = python(example, "--save=checkpoint", ranks=2)
    loaded = python(example, "--load=checkpoint", "--steps=0", gpu=device == "cuda")
    further = python(example, "--load=checkpoint", "--steps=5", gpu=device == "cuda")
    before, after, later = (float(re.search(r"batch: (.*)", each)[1]) for each in (trained, loaded, further))
    assert before == pytest.approx(after, abs=2e-4)
    assert max(before, later) < 0.4  # Guessing scores 0.69.

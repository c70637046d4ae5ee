"""FBGEMM's tables under our sharders, against the same under TorchRec's own."""

import os
import sys
from itertools import product

import pytest
import torch
import torch.distributed as dist
from test_ranks import launch
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
)
from torchrec.distributed import sharding_plan
from torchrec.distributed.embedding import EmbeddingCollectionSharder
from torchrec.distributed.embeddingbag import EmbeddingBagCollectionSharder
from torchrec.distributed.types import ShardingEnv

from recbench.embeddings import TableOptimizer
from recbench.embeddings.static import fused_kernels, make_sharders, short_runs
from recbench.parallel.config import Transit
from recbench.parallel.recommender import _codecs

NAMES, ROWS, DIM = ["a", "b"], 50, 8
LAYOUTS = {
    "table_wise": sharding_plan.table_wise(rank=0),  # Which leaves any other rank without a table.
    "row_wise": sharding_plan.row_wise(),
    "column_wise": sharding_plan.column_wise(ranks=[0, 1]),
}
TRANSITS = [Transit(), Transit("bf16", "bf16"), Transit("fp16")]


@pytest.fixture
def one_rank(device):
    dist.init_process_group("nccl" if device == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    return torch.device(device, 0) if device == "cuda" else torch.device(device)


def sharded(kind, device, sharders=None, layout="table_wise"):
    """Without `sharders`, by TorchRec's."""
    pooled, meta = kind != "sequences", torch.device("meta")
    configs = [
        (EmbeddingBagConfig if pooled else EmbeddingConfig)(ROWS, DIM, name, feature_names=[name]) for name in NAMES
    ]
    module = EmbeddingBagCollection(configs, kind == "weighted", meta) if pooled else EmbeddingCollection(configs, meta)
    TableOptimizer("sgd", 0.5).apply_to(module)
    sharder = (sharders or [EmbeddingCollectionSharder(), EmbeddingBagCollectionSharder()])[pooled]
    ranks = dist.get_world_size()
    plan = sharding_plan.construct_module_sharding_plan(
        module, dict.fromkeys(NAMES, LAYOUTS[layout]), sharder, ranks, ranks, device.type
    )
    for table in plan.values():
        for shard in table.sharding_spec.shards if device.type == "cuda" else ():
            shard.placement = torch.distributed._remote_device(f"rank:{shard.placement.rank()}/{device}")
    collection = sharder.shard(module, plan, ShardingEnv.from_process_group(dist.group.WORLD), device)
    generator = torch.Generator().manual_seed(dist.get_rank())
    for weights in rows_of(collection):
        weights.copy_(torch.randn(weights.shape, generator=generator))
    return collection


def rows_of(collection):
    return [weights for _, kernel in fused_kernels(collection) for weights in kernel.split_embedding_weights()]


def features(kind, device, lengths=(300, 0, 41, 1, 2, 0)):
    generator = torch.Generator().manual_seed(dist.get_rank())
    ids = torch.randint(ROWS, (sum(lengths),), generator=generator)
    weights = torch.rand(len(ids), generator=generator) if kind == "weighted" else None
    return KeyedJaggedTensor(NAMES, ids, weights, torch.tensor(lengths)).to(device)


def step(collection, batch):
    """What it looks up, and its rows afterwards. The gradient is exact in bf16."""
    found = collection(batch).wait()
    values = torch.cat([found[name].values() for name in NAMES]) if isinstance(found, dict) else found.values()
    values.backward((torch.arange(values.numel()) % 7 - 3).view_as(values).to(values))
    return values.detach().cpu(), [weights.cpu() for weights in rows_of(collection)]


def assert_only_the_result_is_rounded(narrow, plain, parts=1):
    """Each of the `parts` of a sum may be rounded too."""
    assert narrow[0].dtype == torch.bfloat16
    largest = plain[0].abs().max().item()
    torch.testing.assert_close(narrow[0].float(), plain[0], rtol=2**-7, atol=(parts - 1) * largest / 128 + 1e-4)
    torch.testing.assert_close(narrow[1], plain[1], rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("kind", ["sequences", "bags", "weighted"])
def test_lookups_and_updates_are_torchrecs(kind, one_rank):
    plain, ours, narrow = (
        step(sharded(kind, one_rank, sharders), features(kind, one_rank))
        for sharders in (None, make_sharders(), make_sharders(lookup_dtype=torch.bfloat16))
    )
    torch.testing.assert_close(ours, plain, rtol=0, atol=0 if one_rank.type == "cpu" else 1e-5)
    assert_only_the_result_is_rounded(narrow, plain)


def test_only_weights_that_ask_for_it_get_a_gradient(one_rank):
    def gradient(sharders, learned):
        """What FBGEMM hands to autograd, whether or not that has any use for it."""
        (_, kernel), found = next(fused_kernels(sharded("weighted", one_rank, sharders))), []
        batch = features("weighted", one_rank)
        out = kernel(batch.values(), batch.offsets(), weights := batch.weights().requires_grad_(learned))
        out.grad_fn.register_hook(lambda inputs, _: found.extend(inputs))
        out.sum().backward()
        return next(each for each in found if each is not None and each.shape == weights.shape)

    assert gradient(None, False).any()
    assert not gradient(make_sharders(), False).any()
    torch.testing.assert_close(gradient(make_sharders(), True), gradient(None, True), rtol=0, atol=0)


@pytest.mark.parametrize("lengths", [[[4000, 0, 96]], [[0, 0], [999, 2], [1, 1], [0, 0]], [[2**20] * 2] * 100])
def test_few_long_sequences_become_short_runs_of_the_same_features(lengths):
    offsets = torch.tensor([0, *(length for feature in lengths for length in feature)]).cumsum(0)
    cut = short_runs(offsets, len(lengths), int(offsets[-1]))
    runs, rest = divmod(len(cut) - 1, len(lengths))
    assert (rest, cut[::runs].tolist()) == (0, offsets[:: len(lengths[0])].tolist())
    assert 0 <= cut.diff().min() <= cut.diff().max() <= offsets.diff().max() / 10
    assert len(cut) <= 2**18 + 1


@pytest.mark.parametrize(("samples", "length"), [(0, 0), (5, 0), (4096, 10), (2**15, 200)])
def test_many_or_short_sequences_are_left_alone(samples, length):
    offsets = torch.arange(samples + 1) * length
    assert short_runs(offsets, 1, samples * length) is offsets


def on_two_ranks(device_type):
    device = torch.device("cuda", 0) if device_type == "cuda" else torch.device("cpu")
    # NCCL lets ranks share a GPU if it takes them for different hosts.
    os.environ.update(NCCL_HOSTID=f"host-{os.environ['RANK']}", NCCL_IB_DISABLE="1", NCCL_SOCKET_IFNAME="lo")
    if device.type == "cuda":
        torch.cuda.set_device(device)  # Or TorchRec's device mesh would take the GPU of the rank's number.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    for kind, layout in product(["sequences", "weighted"], LAYOUTS):
        plain = step(sharded(kind, device, layout=layout), features(kind, device))
        # A CPU cannot deduplicate.
        for transit, deduplicate in product(TRANSITS, sorted({False, kind == "sequences" and device.type == "cuda"})):
            sharders = make_sharders(_codecs(transit), deduplicate, torch.bfloat16)
            yield step(sharded(kind, device, sharders, layout), features(kind, device)), plain


def test_two_ranks_return_bf16_under_every_sharding_and_transit(device, tmp_path):
    for results in launch(device, 2, tmp_path, device == "cuda", __file__):
        assert len(results) >= 18
        for narrow, plain in results:
            assert_only_the_result_is_rounded(narrow, plain, parts=2)


if __name__ == "__main__":
    torch.save(list(on_two_ranks(sys.argv[1])), f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")
    dist.destroy_process_group()

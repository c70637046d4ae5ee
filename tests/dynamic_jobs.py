"""A user's model with dynamic tables, its static twin, and what ranks do with them for test_dynamic_ranks.py."""

import os
import sys
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.optim import _apply_optimizer_in_backward

from recbench.embeddings import (
    DynamicEmbeddingBagCollection,
    DynamicEmbeddingCollection,
    Frequency,
    TableOptimizer,
    sharders,
    state_dicts,
)
from recbench.errors import UsageError

# isort: split
from torchrec import (
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingCollection,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.distributed import DistributedModelParallel, TrainPipelineSparseDist
from torchrec.distributed.fbgemm_qcomm_codec import CommType, QCommsConfig, get_qcomm_codecs_registry
from torchrec.distributed.planner import EmbeddingShardingPlanner, ParameterConstraints, Topology
from torchrec.optim import RowWiseAdagrad
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.optimizers import in_backward_optimizer_filter
from torchrec.streamable import Pipelineable

FEATURES = ["tags", "unused", "history", "user", "price", "hour", "item", "seen", "shop"]
POOLED = ["user", "shop", "seen@item", "item", "tags", "seen@tag"]
SAMPLES, VOCABULARY, LR = 12, 40, 0.3
RULES = {
    "sgd": torch.optim.SGD,
    "rowwise_adagrad": RowWiseAdagrad,
    "adagrad": torch.optim.Adagrad,
    "adam": torch.optim.Adam,
}
AMPLE = {
    "device": {},
    "host": {"placement": "host", "admit_after": 2},
    "cached": {"placement": "cached", "cache_share": 0.5, "eviction": Frequency(ttl=2)},
}
CROWDED = {"rows": 101, "eviction": Frequency(3), "admit_after": 2, "waiting_rows": 150}


@dataclass
class Batch(Pipelineable):
    dense_features: torch.Tensor
    sparse_features: KeyedJaggedTensor
    weighted_features: KeyedJaggedTensor
    labels: torch.Tensor

    def to(self, device, non_blocking=False):
        return Batch(*(part.to(torch.device(device), non_blocking=non_blocking) for part in vars(self).values()))

    def record_stream(self, stream):
        for part in vars(self).values():
            part.record_stream(stream)


def hashed(ids):
    """Spreads small ids over all of int64."""
    return ids * 0x2545F4914F6CDD1D


def configs(rows):
    """`user` and `shop` share a store. `item` has two features, and `seen` is in two tables."""
    ranges = {"weight_init_min": -0.2, "weight_init_max": 0.4}
    bags = [
        EmbeddingBagConfig(rows, 8, "user", **ranges),
        EmbeddingBagConfig(rows, 8, "shop", pooling=PoolingType.MEAN, **ranges),
        EmbeddingBagConfig(rows, 4, "item", feature_names=["seen", "item"], pooling=PoolingType.MEAN, **ranges),
        EmbeddingBagConfig(rows, 12, "tag", feature_names=["tags", "seen"], **ranges),
    ]
    sequences = [
        EmbeddingConfig(rows, 4, "event", feature_names=["history", "item"], **ranges),
        EmbeddingConfig(rows, 4, "author", feature_names=["user"], **ranges),
    ]
    return bags, [EmbeddingBagConfig(rows, 4, "price", **ranges)], sequences


class Model(nn.Module):
    def __init__(self, bags, weighted, sequences, beside_static):
        super().__init__()
        self.bags, self.weighted, self.sequences = bags, weighted, sequences
        torch.manual_seed(0)
        self.head, self.attend = nn.Linear(52, 1), nn.Linear(4, 1)
        self.static = EmbeddingBagCollection([EmbeddingBagConfig(VOCABULARY, 4, "hour")]) if beside_static else None
        if beside_static:
            _apply_optimizer_in_backward(torch.optim.SGD, self.static.parameters(), {"lr": LR})

    def forward(self, batch):
        features = batch.sparse_features
        bags, weighted = self.bags(features), self.weighted(batch.weighted_features)
        pooled = torch.cat([*(bags[name] for name in POOLED), weighted.values()], dim=1)
        logits, sequences = self.head(pooled).squeeze(1), self.sequences(features)
        for name in ("history", "item", "user"):
            logits = logits + self.attend(sequences[name].to_padded_dense(3)).tanh().sum(dim=(1, 2))
        if self.static:
            logits = logits + self.static(features).values().sum(dim=1)
        return nn.functional.binary_cross_entropy_with_logits(logits, batch.labels), logits.detach()


def dynamic_model(optimizer="adam", rows=200, device=None, beside_static=True, lr=LR, **policies):
    bags, weighted, sequences = configs(rows)
    settings = {"device": device, "optimizer": TableOptimizer(optimizer, lr), **policies}
    return Model(
        DynamicEmbeddingBagCollection(bags, **settings),
        DynamicEmbeddingBagCollection(weighted, is_weighted=True, **settings),
        DynamicEmbeddingCollection(sequences, **settings),
        beside_static,
    )


def static_twin(optimizer):
    """TorchRec's own tables, whose row `id` starts as that of `hashed(id)` does in a dynamic one."""
    bags, weighted, sequences = configs(VOCABULARY)
    twin = Model(
        EmbeddingBagCollection(bags), EmbeddingBagCollection(weighted, True), EmbeddingCollection(sequences), True
    )
    ids, probe = hashed(torch.arange(VOCABULARY)), dynamic_model()
    lengths, weights = torch.full([len(FEATURES)], VOCABULARY), torch.ones(len(FEATURES) * VOCABULARY)
    for name in ("bags", "weighted", "sequences"):
        dynamic, static = getattr(probe, name), getattr(twin, name)
        dynamic(KeyedJaggedTensor(FEATURES, ids.repeat(len(FEATURES)), weights, lengths))
        state = dynamic.state_dict()
        static.load_state_dict({key: state[key][:VOCABULARY] for key in static.state_dict()})
        settings = {"lr": LR} if optimizer == "sgd" else {"lr": LR, "eps": 1e-8}
        _apply_optimizer_in_backward(RULES[optimizer], static.parameters(), settings)
    return twin


def batch(step, rank=0, ranks=1, spread=hashed, vocabulary=VOCABULARY, sizes=None):
    """A rank's part of a batch that is the same on any number of ranks."""
    random = torch.Generator().manual_seed(step)
    shape = len(FEATURES), SAMPLES
    ids, lengths = torch.randint(vocabulary, (*shape, 3), generator=random), torch.randint(4, shape, generator=random)
    weights, labels = torch.rand(ids.shape, generator=random), torch.rand(SAMPLES, generator=random).round()
    hours = ids[FEATURES.index("hour")] % VOCABULARY
    ids = spread(ids.clone())
    ids[FEATURES.index("hour")] = hours
    own = torch.arange(SAMPLES).split(sizes or SAMPLES // ranks)[rank]
    used = torch.arange(3) < lengths[:, own, None]
    ids, weights, lengths = ids[:, own][used], weights[:, own][used], lengths[:, own].flatten().int()
    plain, weighted = (KeyedJaggedTensor(FEATURES, ids, each, lengths) for each in (None, weights))
    return Batch(torch.zeros(len(own), 1), plain, weighted, labels[own])


def own_batch(step, **options):
    return batch(step, *((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else ()), **options)


def shard(model, device="cpu", codecs=None):
    """With a planner of the user's own, which keeps TorchRec's tables in its fused kernels."""
    static = [each for each in model.modules() if isinstance(each, EmbeddingBagCollection | EmbeddingCollection)]
    before = {name: each.state_dict() for name, each in model.named_children() if each in static}
    whole = ParameterConstraints(sharding_types=["table_wise"], compute_kernels=["fused"])
    constraints = {key.split(".")[1]: whole for state in before.values() for key in state}
    planner = EmbeddingShardingPlanner(Topology(dist.get_world_size(), device), constraints=constraints)
    plan = planner.collective_plan(model, sharders(), dist.group.WORLD)
    place = torch.device(device, 0) if device == "cuda" else torch.device(device)
    sharded = DistributedModelParallel(model, device=place, plan=plan, sharders=sharders(codecs))
    for name, state in before.items():  # TorchRec draws its own tables anew.
        getattr(sharded.module, name).load_state_dict(state)
    return sharded


def train(model, steps, kind=TrainPipelineSparseDist, **options):
    """Under the pipeline if it is sharded. The losses are the whole batch's."""
    dense = KeyedOptimizerWrapper(
        dict(in_backward_optimizer_filter(model.named_parameters())), lambda weights: torch.optim.SGD(weights, lr=0.1)
    )
    model.train()
    if not isinstance(model, DistributedModelParallel):
        losses = []
        for step in steps:
            dense.zero_grad()
            loss, _ = model(batch(step, **options).to(model.head.weight.device))
            loss.backward()
            dense.step()
            losses.append(loss.item())
        return SimpleNamespace(losses=losses)
    pipeline = kind(model, CombinedOptimizer([model.fused_optimizer, dense]), model.device)
    data, losses = (own_batch(step, **options) for step in steps), []
    for step in steps:
        logits = pipeline.progress(data)
        losses.append(nn.functional.binary_cross_entropy_with_logits(logits.cpu(), own_batch(step, **options).labels))
    pipelined = [module.forward.name for module in pipeline._pipelined_modules]
    pipeline.detach()
    return SimpleNamespace(losses=torch.stack(gathered(torch.stack(losses))).mean(dim=0).tolist(), pipelined=pipelined)


def gathered(value):
    parts = [None] * dist.get_world_size()
    dist.all_gather_object(parts, value)
    return parts


@torch.no_grad()
def outputs(model, **options):
    model.eval()
    if not isinstance(model, DistributedModelParallel):
        return model(batch(99, **options).to(model.head.weight.device))[1].cpu()
    return torch.cat(gathered(model(own_batch(99, **options).to(model.device))[1].cpu()))


def load(model, folder):
    state = model.state_dict()
    dcp.load(state, checkpoint_id=folder)
    assert not any(model.load_state_dict(state))
    return model


def contents(model):
    """Each dynamic table's ids over all ranks, with their rows, optimizer state and scores, and those that wait."""
    state = {key: value for key, value in model.state_dict().items() if not key.startswith("static")}
    local = {key: value.local_tensor() if hasattr(value, "local_shards") else value for key, value in state.items()}
    local = {key: value.cpu().numpy() for key, value in local.items()}  # Far quicker to pickle.
    parts, found = gathered(local) if dist.is_initialized() else [local], {}
    state = {key: torch.from_numpy(np.concatenate([np.atleast_1d(part[key]) for part in parts])) for key in local}
    for key in filter(lambda key: key.endswith("held"), state):
        prefix = key.removesuffix("held")
        columns = ["seen"] if prefix.endswith("waiting_") else ["weight", "optimizer_state"]
        whole = {name: state[prefix + name][state[key]] for name in ["keys", "scores", "last_used", *columns]}
        found |= {prefix + name: values[whole["keys"].argsort()] for name, values in whole.items()}
    return found


def carry_on(model, **options):
    """All that a model which was loaded must have in common with the one that was saved."""
    seen = {"contents": contents(model), "outputs": outputs(model, **options)}
    return seen | {"losses": train(model, range(4, 8), **options).losses, "later": contents(model)}


def refusal(action):
    try:
        action()
    except UsageError as error:
        return str(error)


def saved_and_resumed(name, device="cpu", vocabulary=VOCABULARY, steps=4, **settings):
    model = shard(dynamic_model(device="meta", **settings), device)
    train(model, range(100, 100 + steps), vocabulary=vocabulary)
    dcp.save(model.state_dict(), checkpoint_id=name)
    resumed = load(shard(dynamic_model(device="meta", **settings), device), name)
    return carry_on(model, vocabulary=vocabulary), carry_on(resumed, vocabulary=vocabulary)


def through_other_calls():
    """The outputs of a trained model, and of its copies by each other way that PyTorch has."""
    model, copies = shard(dynamic_model(beside_static=False)), [shard(dynamic_model(beside_static=False)) for _ in "ab"]
    train(model, range(3))
    torch.save(model.state_dict(), path := f"rank{dist.get_rank()}.pt")
    copies[0].load_state_dict(torch.load(path, weights_only=False))
    dcp.save(get_model_state_dict(model.module), checkpoint_id="inner")
    dcp.load(state := get_model_state_dict(copies[1].module), checkpoint_id="inner")
    set_model_state_dict(copies[1].module, state)
    copies.append(whole := dynamic_model(beside_static=False))
    whole.load_state_dict(get_model_state_dict(model.module, options=StateDictOptions(full_state_dict=True)))
    before = outputs(whole)
    return [outputs(model), *map(outputs, copies[:2]), before, outputs(shard(whole))]


def on_two_ranks():
    results = {}
    for optimizer in ("sgd", "rowwise_adagrad"):
        twin = train(shard(static_twin(optimizer)), range(5), spread=torch.clone)
        results[optimizer] = twin, train(shard(dynamic_model(optimizer, device="meta")), range(5))
    twin = train(shard(static_twin("sgd")), range(3), sizes=[9, 3], spread=torch.clone)
    results["unequal batches"] = twin, train(shard(dynamic_model("sgd")), range(3), sizes=[9, 3])
    codecs = get_qcomm_codecs_registry(QCommsConfig(CommType.FP16, CommType.FP16))
    results["16 bits"] = train(shard(dynamic_model("sgd", beside_static=False), codecs=codecs), range(3))
    results["32 bits"] = train(shard(dynamic_model("sgd", beside_static=False)), range(3))
    results |= {name: saved_and_resumed(name, **settings) for name, settings in AMPLE.items()}
    results["crowded"] = saved_and_resumed("crowded", vocabulary=200, steps=15, **CROWDED)
    results["from one"] = carry_on(load(shard(dynamic_model(device="meta")), "one"))
    results["other calls"] = through_other_calls()

    sharded = shard(dynamic_model(beside_static=False))
    written, lopsided = shard(dynamic_model(beside_static=False)), dynamic_model(beside_static=False)
    dcp.load(written.module.state_dict(), checkpoint_id="inner")
    if dist.get_rank() == 0:
        lopsided(own_batch(0))
    results["refusals"] = {
        "in place": refusal(written.state_dict),
        "differ": refusal(lambda: shard(lopsided)),
        "unsharded": refusal(lambda: DistributedModelParallel(dynamic_model(beside_static=False))(own_batch(0))),
        "one part": refusal(lambda: dynamic_model(beside_static=False).load_state_dict(sharded.state_dict())),
        "moved": refusal(lambda: sharded.to("meta")),
    }
    return results


def on_three_ranks():
    state_dicts._BYTES_MOVED_AT_ONCE = 1024  # So that the rows take several rounds, as a large table's do.
    results = {name: carry_on(load(shard(dynamic_model(**settings)), name)) for name, settings in AMPLE.items()}
    model = load(shard(dynamic_model(**CROWDED)), "crowded")
    shares = [
        each.shard_sizes[0] for each in model.state_dict()["bags.embedding_bags.tag.keys"].metadata().shards_metadata
    ]
    dcp.save(model.state_dict(), checkpoint_id="crowded on three")
    again = load(shard(dynamic_model(**CROWDED)), "crowded on three")
    return results | {"shares": shares, "crowded": (carry_on(model, vocabulary=200), carry_on(again, vocabulary=200))}


def sharing_a_gpu():
    """With no static table, whose plan would want a device for each rank."""
    return {name: saved_and_resumed(name, "cuda", beside_static=False, **each) for name, each in AMPLE.items()}


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.save(globals()[sys.argv[1]](), f"{sys.argv[1]}.rank{os.environ['RANK']}.pt")
    dist.destroy_process_group()

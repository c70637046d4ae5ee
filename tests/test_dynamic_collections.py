"""Dynamic collections by themselves, with no process group."""

import copy
import io
import pickle
import subprocess
import sys

import dynamic_jobs as jobs
import pytest
import torch
import torch.distributed.checkpoint as dcp
from dynamic_jobs import AMPLE, CROWDED, carry_on, contents, dynamic_model, outputs, train
from helpers import child_environment
from stores import EXTREMES, Reports
from torch.distributed.checkpoint.state_dict import get_model_state_dict, set_model_state_dict
from torch.distributed.optim import _apply_optimizer_in_backward
from torch.multiprocessing.reductions import StorageWeakRef
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint
from torchrec import (
    DataType,
    EmbeddingBagCollection,
    EmbeddingBagConfig,
    EmbeddingConfig,
    KeyedJaggedTensor,
    PoolingType,
)
from torchrec.optim.clipping import GradientClipping, GradientClippingOptimizer
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper

from recbench.embeddings import DynamicEmbeddingBagCollection, DynamicEmbeddingCollection, Frequency, TableOptimizer
from recbench.errors import UsageError
from recbench.records import recording_to

PLACEMENTS = {"device": {}, "host": {"placement": "host"}, "cached": {"placement": "cached", "cache_rows": 3}}


def table(rows=8, names="t", config=None, **settings):
    configs = [EmbeddingBagConfig(rows, 4, name, **config or {}) for name in names]
    return DynamicEmbeddingBagCollection(configs, **{"optimizer": TableOptimizer("sgd", lr=1)} | settings)


def ids(*values, device="cpu", keys="t", **more):
    """A bag for each id, in each feature."""
    lengths = torch.ones(len(values) * len(keys), dtype=torch.int32)
    values = torch.tensor(values * len(keys), dtype=torch.int64)
    return KeyedJaggedTensor(list(keys), values, lengths=lengths, **more).to(torch.device(device))


def held(tables, name="t"):
    state = tables.state_dict()
    return state[f"embedding_bags.{name}.keys"][state[f"embedding_bags.{name}.held"]].tolist()


def rows(tables, *values):
    with torch.no_grad():
        return tables(ids(*values, device=tables.device)).values().cpu()


def test_the_results_are_those_of_torchrecs_collections(device):
    static, dynamic = jobs.static_twin("sgd"), dynamic_model().to(device)
    small, large = jobs.batch(0, spread=torch.clone).weighted_features, jobs.batch(0).to(device).weighted_features
    for name in ("bags", "weighted"):
        expected, found = getattr(static, name)(small), getattr(dynamic, name)(large)
        assert (found.keys(), found.length_per_key()) == (expected.keys(), expected.length_per_key())
        assert_close(found.values().cpu(), expected.values())
    expected, found = static.sequences(small), dynamic.sequences(large)
    assert list(found) == list(expected)
    for name, jagged in expected.items():
        assert_close((found[name].values().cpu(), found[name].lengths().cpu()), (jagged.values(), jagged.lengths()))
        assert found[name].weights_or_none() is None
    assert dynamic.sequences.embedding_names_by_table() == static.sequences.embedding_names_by_table()


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_it_trains_as_static_tables_do(device, placement):
    policies = {"placement": placement, "cache_share": 0.25 if placement == "cached" else None}
    expected = train(jobs.static_twin("sgd"), range(6), spread=torch.clone).losses
    model = dynamic_model("sgd", **policies).to(device)
    model.static = copy.deepcopy(model.static)  # torch's optimizer in the backward pass does not survive a move.
    _apply_optimizer_in_backward(torch.optim.SGD, model.static.parameters(), {"lr": jobs.LR})
    assert train(model, range(6)).losses == pytest.approx(expected, rel=1e-4)


def test_need_indices_gives_the_ids():
    tables = DynamicEmbeddingCollection([EmbeddingConfig(8, 4, "t")], need_indices=True)
    assert tables(ids(*EXTREMES))["t"].weights().tolist() == EXTREMES


def test_an_empty_batch(device):
    tables = table(names="ab", config={"pooling": PoolingType.MEAN}, device=device)
    values = tables(ids(keys="ab", device=device)).values()
    values.sum().backward()
    assert values.shape == (0, 8)


@pytest.mark.parametrize("data_type", [DataType.FP32, DataType.FP16])
@pytest.mark.parametrize(("low", "high"), [(None, None), (1.0, 1.5)])
def test_new_rows_fill_the_configs_range(device, data_type, low, high):
    tables = table(400, config={"weight_init_min": low, "weight_init_max": high, "data_type": data_type}, device=device)
    values = tables(ids(*range(400), device=device)).values()
    assert values.dtype == torch.float32
    assert (values.min().item(), values.max().item()) == pytest.approx((low or -0.05, high or 0.05), abs=0.003)


def test_new_rows_depend_on_the_seed():
    first, same, other = (table(seed=seed)(ids(5)).values() for seed in (0, 0, 1))
    assert torch.equal(first, same)
    assert not torch.equal(first, other)


@pytest.mark.parametrize("how", ["eval", "no_grad", "inference_mode", "frozen"])
def test_nothing_changes_outside_training(device, how):
    tables = table(device=device)
    with torch.inference_mode():  # The first use builds the stores, which have to train later.
        tables(ids(1, device=device))
    tables(ids(1, device=device)).values().sum().backward()
    before = tables.state_dict()
    tables.train(how != "eval").requires_grad_(how != "frozen")
    with getattr(torch, how, torch.enable_grad)():
        values = tables(ids(1, 2, device=device)).values()
    assert not values.requires_grad
    assert values.any(dim=1).tolist() == [True, False]
    assert_close(tables.state_dict(), before, rtol=0, atol=0)


@pytest.mark.parametrize("placement", PLACEMENTS)
def test_two_lookups_before_a_backward_pass_both_count(device, placement):
    tables = table(device=device, **PLACEMENTS[placement])
    first, second = (tables(ids(*each, device=device)).values() for each in ([1, 2, 3], [3, 4, 5]))
    (first.sum() + second.sum()).backward()
    start = torch.cat([first, second[1:]]).detach().cpu()
    assert_close(rows(tables, 1, 2, 3, 4, 5), start - torch.tensor([[1], [1], [2], [1], [1]]))


def test_the_gradient_of_an_evicted_id_does_not_reach_its_successor(device):
    tables = table(1, device=device)
    first, second = (tables(ids(each, device=device)).values() for each in (1, 2))
    (10 * first + second).sum().backward()
    assert_close(rows(tables, 2), second.detach().cpu() - 1)


def test_the_policies_apply():
    tables = table(3, eviction=Frequency(), admit_after=2, prefill=1)
    assert held(tables) == [0]
    for batch in ([0, 0, 0, 7], [7, 7, 7], [8, 8], [9, 9]):
        tables(ids(*batch))
    assert held(tables) == [0, 7, 9]


def test_a_step_records_the_tables_columns():
    with recording_to(sink := Reports()):
        table(names="ab")(ids(1, 2, 2, keys="ab"))
        table()(ids(1))
    assert (sink.row["table/a_to_b/inserts"], sink.row["table/a_to_b/capacity"], sink.row["rows_held"]) == (4, 16, 1)


def test_a_scheduler_changes_the_learning_rate_of_a_copy_too():
    tables = copy.deepcopy(table(device="meta")).to_empty(device="cpu")
    torch.optim.lr_scheduler.LambdaLR(tables.fused_optimizer, lambda _: 0.25)
    values = tables(ids(1)).values()
    values.sum().backward()
    assert_close(rows(tables, 1), values.detach() - 0.25)


def through_a_file(model, fresh):
    torch.save(model.state_dict(), file := io.BytesIO())
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    return fresh


def through_a_distributed_checkpoint(model, fresh):
    dcp.save(get_model_state_dict(model), checkpoint_id="checkpoint")
    dcp.load(state := get_model_state_dict(fresh), checkpoint_id="checkpoint")
    set_model_state_dict(fresh, state)
    return fresh


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("way", [through_a_file, through_a_distributed_checkpoint])
@pytest.mark.parametrize("name", [*AMPLE, "crowded"])
def test_a_saved_model_carries_on_exactly(device, way, name):
    settings, data = AMPLE.get(name, CROWDED), {"vocabulary": 200}
    model, fresh = (dynamic_model(beside_static=False, **settings).to(device) for _ in range(2))
    train(model, range(100, 112), **data)
    train(fresh, range(2), **data)
    loaded = way(model, fresh)
    assert_close(carry_on(loaded, **data), carry_on(model, **data), rtol=0, atol=0)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_carries_on_by_itself(device, duplicate):
    train(model := dynamic_model(beside_static=False, **AMPLE["cached"]).to(device), range(3))
    other = duplicate(model)
    assert_close(carry_on(other), carry_on(model), rtol=0, atol=0)


def test_the_rows_move_with_the_module(device):
    train(model := dynamic_model(beside_static=False, **AMPLE["cached"]), range(3))
    before, expected = contents(model), outputs(model)
    model.bags.to("meta").to_empty(device="cpu")
    assert_close(outputs(model.to(device)), expected, rtol=1e-4, atol=1e-5)
    assert_close(contents(model.cpu()), before, rtol=0, atol=0)


def test_a_state_loads_into_any_placement_and_any_capacity_that_holds_it():
    (saved := table())(ids(*EXTREMES))
    for other in (table(5), table(100, **PLACEMENTS["cached"])):
        other.load_state_dict(saved.state_dict())
        assert_close(rows(other, *EXTREMES), rows(saved, *EXTREMES))
    (small := table(4))(ids(7))
    with pytest.raises(UsageError, match=r"needs 5 rows for 5 ids.*Raise its num_embeddings"):
        small.load_state_dict(saved.state_dict())
    assert held(small) == [7]


def test_a_table_that_a_state_lacks_is_reported_and_kept():
    (saved := table(names="a"))(ids(1, keys="a"))
    (both := table(names="ab"))(ids(2, keys="ab"))
    missing, unexpected = both.load_state_dict(saved.state_dict() | {"embedding_bags.c.keys": None}, strict=False)
    assert ({key.split(".")[1] for key in missing}, unexpected) == ({"b"}, ["embedding_bags.c.keys"])
    assert (held(both, "a"), held(both, "b")) == ([1], [2])


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: table(optimizer=TableOptimizer("adam")), "saved as 4 × fp32, adam"),
        (lambda: table(eviction=Frequency()), "saved as .*Frequency"),
        (lambda: table(admit_after=2), "saved as .*Recency, admission"),
        (lambda: EmbeddingBagCollection([EmbeddingBagConfig(8, 4, "t")]), "only from a dynamic table"),
    ],
)
def test_a_state_that_would_lose_something_is_refused(other, message):
    with pytest.raises(UsageError, match=message):
        table().load_state_dict(other().state_dict(), strict=False)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("next_use", [lambda tables: tables(ids(1)), torch.nn.Module.state_dict, copy.deepcopy])
@pytest.mark.parametrize("same_step", [False, True])
def test_loading_in_place_is_not_taken_for_enough(next_use, same_step):
    saved, fresh = table(), table()
    saved(ids(1))
    if same_step:
        fresh(ids(2))
    dcp.save(saved.state_dict(), checkpoint_id="checkpoint")
    state, _ = fresh.state_dict(), fresh.state_dict()
    dcp.load(state, checkpoint_id="checkpoint")
    with pytest.raises(UsageError, match="load_state_dict"):
        next_use(fresh)
    fresh.load_state_dict(state)
    assert_close(rows(fresh, 1), rows(saved, 1))


@pytest.mark.parametrize(("entry", "through"), [("weight", torch.detach), ("step", lambda entry: entry.data)])
def test_a_write_to_a_state_that_is_gone_is_noticed(entry, through):
    through((tables := table()).state_dict()[f"embedding_bags.t.{entry}"]).add_(1)
    with pytest.raises(UsageError, match="load_state_dict"):
        tables(ids(1))


def test_the_tables_do_not_keep_a_state_in_memory():
    memory = StorageWeakRef((tables := table()).state_dict()["embedding_bags.t.weight"].untyped_storage())
    assert memory.expired()
    assert held(tables) == []


def test_torchrec_clips_the_dense_gradients_beside_tables_that_were_on_meta():
    tables, scale = table(device="meta").to_empty(device="cpu"), torch.nn.Parameter(torch.zeros(()))
    dense = KeyedOptimizerWrapper({"scale": scale}, lambda weights: torch.optim.SGD(weights, lr=1))
    clipped = GradientClippingOptimizer(CombinedOptimizer([tables.fused_optimizer, dense]), GradientClipping.NORM, 0.5)
    (tables(ids(1)).values().sum() + 100 * scale).backward()
    clipped.step()
    assert scale.item() == pytest.approx(-0.5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_frozen_tables_can_be_recomputed(reentrant):
    def gradient(tables):
        scale = torch.ones((), requires_grad=True)
        checkpoint(lambda by: (tables(ids(1)).values() * by).sum(), scale, use_reentrant=reentrant).backward()
        return scale.grad

    with pytest.raises(UsageError, match="activation checkpointing"):
        gradient(table())
    frozen = table(prefill=2).requires_grad_(False)
    assert gradient(frozen) == rows(frozen, 1).sum() != 0


def with_torchrecs_optimizer():
    _apply_optimizer_in_backward(torch.optim.SGD, (tables := table()).parameters(), {"lr": 0.1})
    tables(ids(1))


def half_frozen():
    (tables := table(names="ab")).embedding_bags["a"].requires_grad_(False)
    tables(ids(1, keys="ab"))


def backward_twice():
    loss = table()(ids(1)).values().sum()
    loss.backward(retain_graph=True)
    loss.backward()


REFUSALS = {
    "at least one table": lambda: table(names=""),
    "Rename the table 't'": lambda: table(names="tt"),
    "Did you mean 'placement'": lambda: table(placment="host"),
    "Did you mean 'host'": lambda: table(placement="hots"),
    "Did you mean 'rowwise_adagrad'": lambda: TableOptimizer("row_wise_adagrad"),
    "must be a TableOptimizer": lambda: table(optimizer=torch.optim.SGD),
    "must be a policy": lambda: table(eviction="lru"),
    "has an init_fn": lambda: table(config={"init_fn": torch.nn.init.normal_}),
    "is above its weight_init_max": lambda: table(config={"weight_init_min": 1}),
    "must be FP32 or FP16": lambda: table(config={"data_type": DataType.INT8}),
    "sets use_virtual_table": lambda: table(config={"use_virtual_table": True}),
    "MEAN if it is not weighted": lambda: table(config={"pooling": PoolingType.MEAN}, is_weighted=True),
    "multiple of 4": lambda: DynamicEmbeddingCollection([EmbeddingConfig(8, 6, "t")]),
    "have one dim": lambda: DynamicEmbeddingCollection([EmbeddingConfig(8, 4, "a"), EmbeddingConfig(8, 8, "b")]),
    "no feature 't'": lambda: table()(ids(1, keys="a")),
    "has no weights": lambda: table(is_weighted=True)(ids(1)),
    "cannot be learned": lambda: table(is_weighted=True)(ids(1, weights=torch.ones(1, requires_grad=True))),
    "same batch size": lambda: table()(ids(1, keys="ta", stride_per_key_per_rank=[[2], [0]])),
    "must be int64": lambda: table()(KeyedJaggedTensor(["t"], torch.ones(1), lengths=torch.tensor([1]))),
    "Raise its num_embeddings, or lower the batch size": lambda: table(2)(ids(1, 2, 3)),
    "Raise the collection's cache_rows": lambda: table(**PLACEMENTS["cached"])(ids(1, 2, 3, 4)),
    "to_empty": lambda: table(device="meta")(ids(1)),
    "cannot be cast": lambda: table().half(),
    "apply_optimizer_in_backward cannot": with_torchrecs_optimizer,
    "frozen as a whole": half_frozen,
    "runs once": backward_twice,
}


@pytest.mark.parametrize("message", REFUSALS)
def test_what_is_not_supported_is_refused(message):
    with pytest.raises(UsageError, match=message):
        REFUSALS[message]()


@pytest.mark.slow
def test_the_import_leaves_lightning_out():
    code = "import sys, recbench.embeddings; print('lightning' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], env=child_environment(), text=True) == "False\n"

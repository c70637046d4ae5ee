"""The rankers' exact savings, and the other settings that HSTU's modules pass to their layers."""

from dataclasses import replace

import numpy as np
import pytest
import rank_jobs
import tiny
import torch
import torch.nn.functional as F
from helpers import fit, spooled_rows, spooling_callback
from lightning.pytorch import Callback
from parallel_jobs import NO_SAVINGS
from test_padding import ALL_FEATURES, CASES, COUNTS, Case, assert_same, one_pass, padded
from test_ranking_logs import TABLES, events, log, ranking
from torch import nn

from recbench.data import SequenceBatch, keyed_ids
from recbench.data.batch import by_feature
from recbench.data.distinct import with_distinct_ids
from recbench.embeddings import TableOptimizer
from recbench.embeddings.eviction import Frequency, TimeToLive
from recbench.errors import UsageError
from recbench.kernels import BucketedAttention, JaggedMask, PlainOps
from recbench.models.hstu import HSTUConfig, hstu_flops
from recbench.models.hstu_tasks import RankingModel
from recbench.training import DenseOptimizer, DLRMv4, HSTURanking
from recbench.training import module as training_module

SGD = {"optimizer": DenseOptimizer("sgd", 0.1), "table_optimizer": TableOptimizer("sgd", 0.5)}
RANKERS = {
    "hstu": lambda **settings: (tiny.module("ranking", dynamic=True, dropout=0, **settings), tiny.data("ranking")),
    "hstu-log": lambda **settings: (ranking(**settings), log(events(), batch_size=5)),
    "meta-log": lambda **settings: (ranking({"variant": "meta"}, **settings), log(events(), batch_size=5)),
    "dlrmv4": lambda **settings: (tiny.dlrmv4(**settings), tiny.listening()),
    "dlrmv4-log": lambda **settings: (tiny.dlrmv4(tables=TABLES, **settings), log(events(), batch_size=5)),
}


class Rows(Callback):
    """How many the first input MLP took, and the last layer gave, in the first step."""

    def on_train_start(self, trainer, module):
        encoder, self.counts = module.recommender.model.encoder, {}
        for name, part in {"lifted": getattr(encoder, "item_mlp", None), "last": encoder.layers[-1]}.items():
            (part or encoder.item_lift).register_forward_hook(lambda *call, name=name: self.note(name, call[2]))

    def note(self, name, output):
        self.counts.setdefault(name, len(output))


@pytest.mark.parametrize("ranker", RANKERS.values(), ids=RANKERS)
def test_the_savings_change_neither_the_training_nor_its_flops(ranker, device):
    def train(**settings):
        (module, data), rows, perf = ranker(**SGD, **settings), Rows(), spooling_callback()
        found = rank_jobs.outcome(module, *fit(module, data, device, [rows, perf]))
        kernels = {name: module.kernels()[name] for name in NO_SAVINGS}
        return found | {"rows": rows.counts, "flops": spooled_rows(perf)["flops"].tolist(), "kernels": kernels}

    saving, plain = train(), train(**NO_SAVINGS)
    assert (saving["kernels"], plain["kernels"]) == (dict.fromkeys(NO_SAVINGS, True), NO_SAVINGS)
    assert all(saving["rows"][name] < plain["rows"][name] for name in ("lifted", "last"))
    assert saving["flops"] == plain["flops"]
    assert saving["losses"] == pytest.approx(plain["losses"], rel=1e-4)
    assert saving["quality"] == pytest.approx(plain["quality"], rel=1e-3)
    torch.testing.assert_close(saving["dense"], plain["dense"], rtol=1e-3, atol=1e-5)
    for table, values in plain["values"].items():
        np.testing.assert_allclose([saving["values"][table][key] for key in values], [*values.values()], atol=1e-4)


def test_loader_workers_find_the_distinct_ids_unless_batches_change_after_them(device, monkeypatch):
    def losses(workers):
        here.clear()
        module = tiny.dlrmv4(**SGD)
        return rank_jobs.outcome(module, *fit(module, tiny.listening(workers=workers), device))["losses"], len(here)

    def noting(batch, groups):
        here.append(None)  # A worker adds to its own copy.
        return with_distinct_ids(batch, groups)

    here = []
    monkeypatch.setattr(training_module, "with_distinct_ids", noting)
    expected, steps = losses(0)
    assert steps == len(expected) > 1
    assert losses(2) == (pytest.approx(expected, rel=1e-5), 1)  # The one that sizes the slots.
    monkeypatch.setattr(DLRMv4, "for_training", lambda self, batch, index: batch, raising=False)
    assert losses(2) == (pytest.approx(expected, rel=1e-5), steps)


@pytest.mark.parametrize("recompute", ["none", "selective", "layer"])
@pytest.mark.parametrize("network", [{"target_group": 2}, {"window": 3}, {"variant": "meta", "layers": 1}])
def test_the_last_layer_may_skip_all_but_the_candidates_padded_or_not(network, recompute):
    case = Case("candidates", ALL_FEATURES, network, recompute=recompute)
    saving, plain = case.model(), case.model()
    plain.encoder.candidates_only = False
    for counts in COUNTS[0], [1], [0, 0], []:
        inputs = case.batch(counts)
        expected = one_pass(plain, *inputs)
        for model, given in (saving, inputs), (saving, padded(saving, *inputs)), (plain, padded(plain, *inputs)):
            assert_same(one_pass(model, *given), expected)


def test_a_group_keeps_each_tuple_once_and_a_blank_apart_from_its_id():
    counts, huge = np.array([4, 0, 2]), -(2**63)
    ids = {"user": (np.ones(3, int), [7, 7, 7]), "item": (counts, [5, huge, 5, 0, 0, huge])}
    ids |= {"a": (counts, [1, 1, 2, 0, 0, 1]), "b": (counts, [3, 4, 3, 3, 3, 3])}
    blanks = {"a": (counts, [0, 0, 0, 1, 0, 0])}
    batch = with_distinct_ids(
        SequenceBatch.of(keyed_ids(ids), counts, blanks=keyed_ids(blanks)), [("item",), ("a", "b")]
    )
    assert batch.ids.length_per_key() == batch.ids.lengths().view(4, 3).sum(dim=1).tolist() == [3, 3, 5, 5]
    for given, found in (ids, by_feature(batch.ids)), (blanks, by_feature(batch.blanks)):
        for name in given.keys() - {"user"}:
            assert found[name][1][batch.distinct[int(name != "item")]].tolist() == given[name][1]


@pytest.mark.parametrize(
    ("settings", "why"),
    [
        ({"table": {"rows": 2048, "dynamic": True, "admit_after": 2}}, "tables.item may admit or evict"),
        ({"table": {"rows": 2048, "dynamic": True, "eviction": Frequency()}}, "tables.item may admit or evict"),
        ({"compile": True}, "pad to a row for each item"),
    ],
)
def test_where_repeats_matter_they_stay_and_asking_otherwise_is_refused(settings, why):
    def keeps_repeats(**settings):
        module, data = tiny.module("ranking", **settings), tiny.data("ranking")
        fit(module, data, max_steps=0)
        return not module.kernels()["distinct_inputs"]

    assert keeps_repeats(**settings)
    assert not keeps_repeats(table={"rows": 2048, "dynamic": True, "eviction": TimeToLive(3)})
    with pytest.raises(UsageError, match=f"{why}.*Remove model.distinct_inputs"):
        keeps_repeats(distinct_inputs=True, **settings)


class OwnEncoder(HSTURanking):
    def build_encoder(self, schema, dims, device):
        return super().build_encoder(schema, dims, device)


class OwnModel(HSTURanking):
    def build_model(self, schema, dims, device):
        return RankingModel(self.build_encoder(schema, dims, device), self.head)


class Normalising:
    def __call__(self, q, k, v, mask, scale):
        return super().__call__(q / q.norm(dim=-1, keepdim=True), k, v, mask, scale)


class OwnAttention(Normalising, BucketedAttention):
    pass


def savings_and_losses(kind=HSTURanking, **settings):
    module = tiny.module("ranking", dynamic=True, dropout=0, **SGD, **settings)
    module.__class__ = kind
    losses = rank_jobs.outcome(module, *fit(module, tiny.data("ranking", batches=3)))["losses"]
    return [module.kernels()[name] for name in NO_SAVINGS], losses


@pytest.mark.parametrize("kind", [OwnEncoder, OwnModel])
def test_a_subclass_with_its_own_model_gets_only_the_savings_that_it_asks_for(kind):
    assert savings_and_losses(kind)[0] == [False, False]
    assert savings_and_losses(kind, candidates_only=True)[0] == [True, False]
    assert savings_and_losses(kind, distinct_inputs=True)[0] == [False, True]


def test_an_attention_of_ones_own_is_never_bypassed():
    savings, expected = savings_and_losses(attention=OwnAttention())
    assert savings == [False, True]
    asked = savings_and_losses(attention=OwnAttention(), candidates_only=True)
    assert asked == ([True, True], pytest.approx(expected, rel=1e-5))


def test_ops_of_ones_own_have_to_say_that_they_have_metas_variant():
    class Own(PlainOps):
        def project(self, x, weights, settings):
            return super().project(x, weights, settings)

    class Knowing(Own):
        has_meta_variant = True

    with pytest.raises(UsageError, match="Own does not say that it has Meta's variant"):
        fit(tiny.dlrmv4(ops=Own()), tiny.listening(), max_steps=1)
    fit(tiny.dlrmv4(ops=Knowing()), tiny.listening(), max_steps=1)


def test_without_candidates_there_are_none_to_score_alone():
    fit(module := tiny.module("ranking"), tiny.data("retrieval"), max_steps=1)
    assert {"candidates_only": False, "distinct_inputs": True}.items() <= module.kernels().items()
    with pytest.raises(UsageError, match=r"no candidates.*model\.candidates_only"):
        fit(tiny.module("ranking", candidates_only=True), tiny.data("retrieval"))


@pytest.mark.parametrize("window", [None, 5])
def test_the_last_layer_counts_the_flops_of_the_scored_tokens_and_the_keys_of_all(window):
    config = HSTUConfig(1, 8, 2, 4, window=window, variant="meta")
    mask = JaggedMask(torch.tensor([0, 23]), torch.tensor([3]), [23], 2, window)
    pairs = mask.dense(torch.tensor([0]), 23)[0, -3:].sum().item()
    flops = hstu_flops(config, 2, np.array([18]), np.array([3]), scored=np.array([3]))
    assert flops == 6 * 8 * 8 * (2 * 23 + 5 * 3) + 14 * 8 * pairs


@pytest.mark.parametrize("task", ["candidates", "batch"])
def test_both_tasks_take_metas_layer(task):
    case = replace(CASES[task], network={"variant": "meta", "layers": 1}, recompute="none")
    model, seen = case.model(), []
    model.encoder.candidates_only = False
    (layer,) = model.encoder.layers
    layer.register_forward_hook(lambda _, inputs, output: seen.extend([*inputs, output]))
    one_pass(model, *case.batch(COUNTS[0]))
    x, mask, output = seen
    u, v, q, k = layer.uvqk(layer.input_norm(x)).unflatten(1, (4, 2, -1)).unbind(1)
    u, attended = F.silu(u).flatten(1), layer.attention(q, k, v, mask, 1 / 19).flatten(1)
    torch.testing.assert_close(
        output, x + layer.output(torch.cat([u, attended, u * layer.attention_norm(attended)], 1))
    )


def test_the_warm_up_covers_the_keys_product_and_only_the_distinct_rows_of_the_inputs():
    fit(module := tiny.dlrmv4(), tiny.listening(batch_size=60, samples_per_user=6), max_steps=1)
    most = {
        tuple(linear.weight.shape): rows
        for part, (_, rows) in module.product_rows().items()
        for linear in part.modules()
        if isinstance(linear, nn.Linear)
    }
    assert most[4 * 32, 32] == most[2 * 32, 32] > 60 * 10
    assert 60 < most[12, 16] < most[2 * 32, 32] / 4


def test_fp8_is_refused_where_it_cannot_run():
    with pytest.raises(UsageError, match="PlainOps has no FP8"):
        fit(tiny.module("retrieval", fp8=True, ops=PlainOps()), tiny.data("retrieval"))
    with pytest.raises(UsageError, match=r"model\.fp8 or model\.cuda_graph"):
        tiny.module("ranking", fp8=True, cuda_graph=True)


@pytest.mark.gpu
def test_fp8_trains_like_bf16_and_resumes_with_its_scales():
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs a GPU with FP8")

    def train(fp8, **trainer):
        module = tiny.dlrmv4({"width": 128, "head_dim": 64}, fp8=fp8, **SGD)
        return module, *fit(module, tiny.listening(batch_size=32), "cuda", precision="bf16-mixed", **trainer)

    (module, _, losses), (*_, expected) = train(True), train(False)
    assert module.kernels()["fp8"]
    assert losses != expected
    assert losses == pytest.approx(expected, rel=0.02)
    train(True, max_steps=3)[1].save_checkpoint("third.ckpt")
    assert train(True, ckpt_path="third.ckpt")[2] == pytest.approx(losses[3:], rel=2e-3)
    assert train(False, ckpt_path="third.ckpt")[2] == pytest.approx(expected[3:], rel=0.02)

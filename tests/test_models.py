import math

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from scipy import stats
from torch.utils.flop_counter import FlopCounterMode

from recbench.data import Feature, Holdout, SequenceBatch, SequenceSchema, keyed_ids
from recbench.kernels import BucketedAttention, JaggedMask, PlainOps, ReferenceAttention
from recbench.models.dlrm import DLRMConfig, DLRMModel
from recbench.models.hstu import HSTU, HSTUConfig, hstu_flops
from recbench.models.hstu_tasks import RankingModel, RetrievalModel, sample_distinct, unit_rows
from recbench.models.hstu_tokens import distinct_rows
from recbench.training.quality import click_quality, holdout_ranks, retrieval_quality

DIMS = {"user": 4, "item": 8, "action": 8}


def encoder(schema, **settings):
    torch.manual_seed(0)
    config = HSTUConfig(layers=2, width=12, heads=3, head_dim=5, dropout=0, **settings)
    return HSTU(config, schema, DIMS, BucketedAttention(), PlainOps()).double()


def look_up(batch):
    generator = torch.Generator().manual_seed(1)
    tables = {name: torch.randn(1000, dim, generator=generator).double() for name, dim in DIMS.items()}
    return {name: tables[name][ids.values()] for name, ids in batch.ids.to_dict().items()}


def encode_by_the_formulas(model, user, items, actions, times, candidates):
    """One sequence, token by token."""
    config, width = model.config, model.config.width
    pairs = torch.stack([items, actions], dim=1).flatten(0, 1)
    x = torch.cat([model.context_lifts[0](user)[None], model.item_lift(pairs)])
    length, end = len(x), len(x) - 2 * candidates
    if config.encoding == "position":
        x = x * width**0.5 + model.encoding.positions[[min(i, end) for i in range(length)]]
    if config.encoding == "time":
        positions = [0] + [end - min(i, end) + 1 for i in range(1, length)]
        ages = [0] + [min(int(math.sqrt((times[-1] - time) / 60)), 2048) for time in times.repeat_interleave(2)]
        x = x * width**0.5 + model.encoding.positions[positions] + model.encoding.ages[ages]

    mask = JaggedMask(torch.tensor([0, length]), torch.tensor([2 * candidates]), [length], 1, config.window)
    for layer in model.layers:
        u, v, q, k = F.silu(layer.uvqk(F.layer_norm(x, (width,)))).chunk(4, dim=1)
        heads = (part.view(length, config.heads, -1) for part in (q, k, v))
        attended = ReferenceAttention()(*heads, mask, 1 / (2 * model.schema.max_items + 1)).flatten(1)
        x = x + (u * F.layer_norm(attended, attended.shape[1:])) @ layer.output.weight.T
    return x[end::2] if model.schema.candidates else x[1::2]


@pytest.mark.parametrize("kind", ["ranking", "retrieval"])
@pytest.mark.parametrize(
    "settings", [{"encoding": "position"}, {"encoding": "time"}, {"encoding": "none", "window": 3}]
)
def test_hstu_follows_its_formulas(kind, settings):
    data = tiny.data(kind, batch_size=40)
    batch, model = data.batch("train", 0, 0), encoder(data.schema, **settings)
    assert batch.item_counts.min() <= 1
    embeddings, counts = look_up(batch), batch.item_counts.tolist()
    by_sequence = (x.split(counts) for x in (embeddings["item"], embeddings["action"], batch.timestamps))
    sequences = zip(embeddings["user"], *by_sequence, batch.candidate_counts.tolist(), strict=True)
    expected = torch.cat([encode_by_the_formulas(model, *sequence) for sequence in sequences])
    torch.testing.assert_close(model(batch, embeddings), expected)


def test_a_candidate_sees_neither_its_action_nor_other_candidates():
    data = tiny.data("ranking")
    model, counts = encoder(data.schema), np.array([5])

    def outputs(items, actions):
        features = {"user": (np.array([1]), [3]), "item": (counts, items), "action": (counts, actions)}
        batch = SequenceBatch.of(keyed_ids(features), counts, np.array([2]))
        return model(batch, look_up(batch))

    usual = outputs([1, 2, 3, 4, 5], [0, 0, 0, 0, 0])
    torch.testing.assert_close(outputs([1, 2, 3, 5, 4], [0, 0, 0, 1, 2]), usual.flip(0))
    assert not torch.allclose(outputs([1, 2, 3, 4, 5], [0, 1, 0, 0, 0]), usual)


def test_ranking_unpacks_a_label_for_each_task():
    data = tiny.data("ranking")
    batch = data.batch("train", 0, 0)
    embeddings = {name: rows.float() for name, rows in look_up(batch).items()}
    output = RankingModel(encoder(data.schema).float(), [4])(batch, embeddings)
    assert (output.labels @ torch.tensor([1.0, 2.0])).tolist() == batch.labels.tolist()
    assert output.loss_terms == 2 * batch.candidate_counts.sum()


def test_retrieval_loss_is_a_sampled_softmax_over_next_items():
    counts, ids = np.array([0, 3, 0, 1, 2]), [5, 6, 5, 7, 8, 6]
    batch = SequenceBatch.of(keyed_ids({"item": (counts, ids)}), counts)
    schema = SequenceSchema((Feature("item", 1000),), 3)
    model = RetrievalModel(encoder(schema).float(), 8, negatives=9, temperature=0.05)
    embeddings = {"item": look_up(batch)["item"].float()}
    torch.manual_seed(5)
    output = model(batch, embeddings)
    torch.manual_seed(5)
    negatives = sample_distinct(torch.tensor(ids), 9).tolist()

    queries = model.to_item_space(model.encoder(batch, embeddings))
    expected = 0
    for at in (0, 1, 4):
        rivals = [at + 1, *(other for other in negatives if ids[other] != ids[at + 1])]
        expected -= (F.cosine_similarity(queries[at][None], embeddings["item"][rivals]) / 0.05).log_softmax(0)[0]
    torch.testing.assert_close(output.loss_sum, expected)
    assert output.loss_terms == 3


def test_negatives_are_uniform_over_distinct_ids():
    torch.manual_seed(0)
    ids = torch.tensor([2] * 50 + [0, 1, 3, 3])
    assert stats.chisquare(torch.bincount(ids[sample_distinct(ids, 4000)])).pvalue > 0.001


def test_hstu_flops_match_the_published_vector():
    config = HSTUConfig(layers=8, width=1024, heads=4, head_dim=256)
    assert round(hstu_flops(config, 3, np.full(32, 4096), np.zeros(32)).sum() / 1e12, 2) == 63.89


@pytest.mark.parametrize("window", [0, 5, 17, 100])
@pytest.mark.parametrize("context", [0, 3])
def test_a_window_takes_off_the_flops_of_the_pairs_it_hides(window, context):
    def flops_and_pairs(window):
        mask = JaggedMask(torch.tensor([0, context + 20]), torch.tensor([6]), [context + 20], context, window)
        flops = hstu_flops(HSTUConfig(1, 8, 1, 8, window=window), context, np.array([14]), np.array([6])).sum()
        return np.array([flops, mask.dense(torch.tensor([0]), context + 20).sum()])

    flops, pairs = flops_and_pairs(None) - flops_and_pairs(window)
    assert flops == pairs * 3.5 * 4 * 8


@pytest.mark.parametrize("interaction", ["dot", "dcn", "concat"])
def test_dlrm_flops_match_torchs_counter(interaction):
    batch, dims = tiny.data("dlrm").batch("train", 0, 0), dict.fromkeys("abc", 8)
    model = DLRMModel(DLRMConfig([16], [32, 8], interaction, 2, 4), 4, dims)
    with FlopCounterMode(display=False) as counter:
        model(batch, {name: torch.randn(8, 8, requires_grad=True) for name in dims}).loss_sum.backward()
    assert model.work(batch).flops == counter.get_total_flops()


def test_ranks_skip_seen_items_and_lose_ties():
    scores = torch.tensor([[9.0, 8, 7, 1], [9, 8, 7, 1], [5, 5, 5, 5], [math.nan] * 4])
    holdout = Holdout(items=torch.tensor([2, 1, 0, 0]), seen=torch.tensor([[0, 1], [0, 1]]))
    assert holdout_ranks(scores, holdout).tolist() == [2, 2, 4, 4]
    expected = {"hr_at_10": 0.75, "ndcg_at_10": (1 + 0.5 + 1 / math.log2(11)) / 4}
    assert retrieval_quality(torch.tensor([1, 3, 10, 11])) == pytest.approx(expected)


def test_auc_and_normalised_entropy():
    labels = torch.tensor([[0.0], [0], [1], [0], [1]])
    assert click_quality(torch.arange(5.0)[:, None], labels)["auc"] == pytest.approx(5 / 6)
    assert click_quality(torch.full((5, 1), math.log(2 / 3)), labels)["ne"] == pytest.approx(1)
    assert set(click_quality(torch.zeros(5, 1), torch.ones(5, 1))) == {"loss"}


def test_the_quick_row_operations_match_the_plain_ones(device):
    torch.manual_seed(0)
    x = torch.randn(40, 24, device=device).mul(torch.logspace(-3, 3, 40, device=device)[:, None]).requires_grad_()
    indices, gradient = torch.randperm(40, device=device)[:30], torch.randn(30, 24, device=device)
    quick, plain = unit_rows(distinct_rows(x, indices)), F.normalize(x[indices], dim=1)
    torch.testing.assert_close(quick, plain)
    torch.testing.assert_close(*(torch.autograd.grad(y, x, gradient) for y in (quick, plain)), rtol=1e-3, atol=1e-5)
    assert unit_rows(torch.zeros(2, 24, device=device)).eq(0).all()

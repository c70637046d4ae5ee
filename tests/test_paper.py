"""The paper's variant of HSTU, and negatives from the catalogue."""

import math

import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import fit
from scipy import stats

from recbench.data import Feature, SequenceBatch, SequenceSchema, keyed_ids
from recbench.errors import UsageError
from recbench.kernels import BucketedAttention, FusedOps, PlainOps
from recbench.models.hstu import HSTU, HSTUConfig
from recbench.models.hstu_tasks import LARGEST_POOL, RetrievalModel, with_pool
from recbench.parallel.config import TensorParallel
from recbench.parallel.dense import Parallelism

COUNTS = np.array([5, 0, 9, 1, 8, 2])


def make(timestamps=True, ops=None, width=10, head_dim=5, **settings):
    torch.manual_seed(0)
    config = HSTUConfig(2, width, 2, head_dim, dropout=0, variant="paper", **settings)
    schema, dim = SequenceSchema((Feature("item", 7),), 9, timestamps=timestamps), width + 2
    model = HSTU(config, schema, {"item": dim}, None, ops or PlainOps())
    for weight in model.parameters():
        if weight.requires_grad:
            torch.nn.init.normal_(weight, std=0.4)  # As they start, the biases are too small to show a mistake.
    rng = np.random.default_rng(0)
    seconds = torch.from_numpy((10 ** rng.uniform(-1, 7, COUNTS.sum())).astype(np.int64).cumsum())
    ids = keyed_ids({"item": (COUNTS, rng.integers(7, size=COUNTS.sum()))})
    return model, SequenceBatch.of(ids, COUNTS, timestamps=seconds if timestamps else None), torch.randn(7, dim)


def by_the_formulas(model, rows, seconds):
    """One sequence, pair by pair."""
    x = rows[:, :10] * 10**0.5 + model.encoding.positions[: len(rows)]
    for layer in model.layers:
        bias = layer.attention
        u, v, q, k = F.silu(F.layer_norm(x, [10], eps=1e-6) @ layer.uvqk.weight.T).view(-1, 4, 2, 5).unbind(1)
        attended = torch.zeros_like(v)
        for i, j in zip(*np.tril_indices(len(x)), strict=True):
            if i - j > (model.config.window or 9):
                continue
            score = (q[i] * k[j]).sum(dim=1, keepdim=True) + bias.by_position[i - j]
            if model.timed:
                gap = abs(seconds[min(i + 1, len(x) - 1)] - seconds[j])
                score = score + bias.by_time[min(128, int(math.log(max(gap, 1)) / 0.301))]
            attended[i] += F.silu(score) * v[j] / 9
        x = x + (u.flatten(1) * F.layer_norm(attended.flatten(1), [10], eps=1e-6)) @ layer.output.weight.T
    return x


@pytest.mark.parametrize(
    ("timestamps", "settings", "timed"),
    [(True, {}, True), (True, {"window": 3}, True), (True, {"time_bias": False}, False), (False, {}, False)],
)
def test_outputs_and_gradients_follow_the_formulas(timestamps, settings, timed, device):
    model, batch, table = make(timestamps, **settings)
    assert model.timed == timed
    model, batch = model.double().to(device), batch.to(torch.device(device))
    rows = table.double().to(device)[batch.ids.values()].requires_grad_()
    seconds = batch.timestamps if timestamps else torch.zeros(len(rows))
    sequences = zip(rows.split(COUNTS.tolist()), seconds.split(COUNTS.tolist()), strict=True)
    expected = torch.cat([by_the_formulas(model, each, times.tolist()) for each, times in sequences])
    actual = model(batch, {"item": rows})
    torch.testing.assert_close(actual, expected)

    trained = [rows, *(weight for weight in model.parameters() if weight.requires_grad)]
    assert len(trained) == 2 + 2 * (3 + timed)
    torch.testing.assert_close(*(torch.autograd.grad(out.sin().sum(), trained) for out in (actual, expected)))


@pytest.mark.gpu
def test_the_fused_ops_agree_with_the_plain_ones_at_the_papers_width():
    results = []
    for ops in (PlainOps(), FusedOps()):
        model, batch, table = make(ops=ops, width=50, head_dim=25)
        out = model.cuda()(batch.to(torch.device("cuda")), {"item": table[batch.ids.values()].cuda()})
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        results.append([out, *torch.autograd.grad(out.square().mean(), trained)])
    for plain, fused in zip(*results, strict=True):
        assert (fused - plain).norm() < 1e-3 * plain.norm()


def test_each_position_draws_its_own_negatives_from_the_catalogue():
    encoder, batch, table = make()
    model, ids = RetrievalModel(encoder, 12, negatives=4, temperature=0.05), batch.ids.values()
    pooled = with_pool(batch, 7, np.random.default_rng(0))
    torch.manual_seed(1)
    output = model(pooled, {"item": table[pooled.ids.values()]})
    torch.manual_seed(1)
    drawn = torch.randint(7, (len(ids), 4)).tolist()

    queries, expected = encoder(batch, {"item": table[ids]}), 0
    for at in set(range(len(ids))) - set(COUNTS.cumsum() - 1):
        rivals = [ids[at + 1].item(), *(item for item in drawn[at] if item != ids[at + 1])]
        expected -= (F.cosine_similarity(queries[at][None], table[rivals, :10]) / 0.05).log_softmax(0)[0]
    torch.testing.assert_close(output.loss_sum, expected)
    assert output.loss_terms == 20


def test_a_large_catalogue_is_sampled_uniformly():
    pool = with_pool(make()[1], 10**9, np.random.default_rng(0)).ids.values()[COUNTS.sum() :]
    assert len(pool) == LARGEST_POOL
    assert stats.kstest(pool / 10**9, "uniform").pvalue > 0.001


def test_every_pipeline_gives_the_same_losses_with_a_pool(device):
    def losses(pipeline):
        module = tiny.module("retrieval", dynamic=True, negatives_from="catalog", pipeline=pipeline)
        return fit(module, tiny.data("retrieval"), device, max_epochs=2)[1]

    base = losses("base")
    assert losses("sparse_dist") == pytest.approx(base, rel=1e-4)
    assert losses("prefetch") == pytest.approx(base, rel=1e-4)


def test_what_the_variant_cannot_do_is_refused(tmp_path):
    data = tiny.log(tmp_path / "log.csv", tiny.histories())
    with pytest.raises(UsageError, match=r"item\.dim to be 12"):
        fit(tiny.paper_module(dim=16), data)
    with pytest.raises(UsageError, match="its own attention"):
        fit(tiny.paper_module(attention=BucketedAttention()), data)
    with pytest.raises(UsageError, match="no timestamps"):
        make(timestamps=False, time_bias=True)
    with pytest.raises(UsageError, match="Only the paper's variant"):
        HSTUConfig(time_bias=True)
    with pytest.raises(UsageError, match="items alone"):
        HSTU(HSTUConfig(variant="paper"), tiny.data("retrieval").schema, {"item": 128, "action": 128}, None, PlainOps())
    with pytest.raises(UsageError, match="cannot be split"):
        Parallelism(TensorParallel(2)).check(make()[0], ranks=2)

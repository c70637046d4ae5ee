"""Tables that share a store: against a store for each, and in the steps that a CUDA graph captures."""

from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest
import torch
import torch.distributed as dist
from stores import Reports
from triton_tools import quick_interpreter  # noqa: F401

from recbench.data import Batch, keyed_ids
from recbench.embeddings import Frequency, Recency, Table, TableOptimizer, Tables, TimeToLive, store
from recbench.embeddings.config import TableSpec
from recbench.errors import UsageError
from recbench.kernels.tables import triton_kernels
from recbench.records import recording_to, report_each

STATIC = {"a": Table(8, 3), "b": Table(8, 500, init_range=0.5), "c": Table(8, 60)}
DYNAMIC = {
    "a": Table(8, 3, dynamic=True, prefill=2),
    "b": Table(8, 40, dynamic=True, init_range=0.5, eviction=Recency()),
    "c": Table(8, 30, dynamic=True),
}
CHOOSY = {
    name: replace(table, eviction=Frequency(2), admit_after=2, waiting_rows=50) for name, table in DYNAMIC.items()
}
MIXED = {"a": STATIC["a"], "b": DYNAMIC["b"], "c": STATIC["c"]}
KINDS = {"static": STATIC, "dynamic": DYNAMIC, "choosy": CHOOSY, "mixed": MIXED}


@pytest.fixture(autouse=True)
def _one_rank():
    if dist.is_initialized():
        yield
        return
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


def make_tables(tables, kind, device="cpu", optimizer="adam", **settings):
    specs = [TableSpec(name, each.rows, kind == "weighted", name, each, range(8)) for name, each in tables.items()]
    device, settings = torch.device(device), {"table_kernels": "recbench"} | settings
    made = Tables(specs, kind != "sequence", TableOptimizer(optimizer, lr=0.1), 0, device, 1, **settings)
    made.initialize(device, dict.fromkeys(made.stored(), range(1)))
    return made


def make_batch(step, kind, device="cpu"):
    rng, features = np.random.default_rng(step), {}
    for name, table in STATIC.items():
        lengths = rng.integers(0, 5, 6) * ((step, name) != (2, "c"))
        features[name] = lengths, 1 + ((table.rows - 1) * rng.random(lengths.sum()) ** 2).astype(int)
    count = sum(len(ids) for _, ids in features.values())
    if kind == "weighted":
        return Batch(ids=None, weighted_ids=keyed_ids(features, rng.random(count, np.float32))).to(device)
    blanks = keyed_ids({"b": (features["b"][0], features["b"][1] % 3 == 0)}) if kind == "sequence" else None
    return Batch(ids=keyed_ids(features), blanks=blanks).to(device)


def loss_of(embeddings):
    """No gradient is near zero, which the adaptive rules would magnify the rounding of."""
    return sum((rows.float() + 9).square().sum() for rows in embeddings.values())


def train(tables, batch):
    with recording_to(reports := Reports()):
        embeddings = tables(batch)
        loss_of(embeddings).backward()
    return {name: rows.detach() for name, rows in embeddings.items()}, reports.row


class Captured:
    """Trains as `model.cuda_graph` does. Without a GPU, it runs the work again in place of each replay."""

    ROWS = dict.fromkeys("abc", 24)

    def __init__(self, tables):
        self.tables, self.buffers, self.graph, self.steps = tables, {}, None, 0

    def __call__(self, batch):
        with recording_to(reports := Reports()):
            for name, (tensor, length) in self.tables.begin_captured_step(batch, lambda _: 80, self.ROWS).items():
                self.buffers.setdefault(name, tensor.new_empty(length)).zero_()[: len(tensor)] = tensor
            if self.steps == 1 and tensor.is_cuda:
                self.graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(self.graph):
                    self.work()
            self.graph.replay() if self.graph else self.work()
            for kept in self.kept:
                report_each(*kept)
        self.steps += 1
        return {name: rows.clone() for name, rows in self.rows.items()}, reports.row

    def add_each(self, names, values):
        self.kept.append((names, values))

    def work(self):
        self.kept = []
        with recording_to(self):
            embeddings = self.tables.captured_lookup(self.buffers, self.ROWS)
        self.tables.join()
        loss_of(embeddings).backward()
        self.rows = {name: rows.detach() for name, rows in embeddings.items()}


@pytest.mark.parametrize("kind", ["plain", "sequence"])
@pytest.mark.parametrize("tables", ["static", "dynamic", "choosy"])
def test_tables_train_and_count_in_one_store_as_each_does_in_its_own(tables, kind):
    together = make_tables(KINDS[tables], kind)
    apart = [make_tables({name: table}, kind) for name, table in KINDS[tables].items()]
    assert len(together.stores()) == 1
    for step in range(8):
        rows, counts = zip(*(train(each, make_batch(step, kind)) for each in apart), strict=True)
        expected = [first | second | third for first, second, third in (rows, counts)]
        torch.testing.assert_close(train(together, make_batch(step, kind)), expected, rtol=0, atol=0)


def test_bags_come_as_one_tensor_in_the_order_of_the_features():
    (block,) = make_tables(STATIC, "plain")(make_batch(0, "plain")).blocks()
    assert (block.features, block.values.shape) == (("a", "b", "c"), (6, 24))


def compare_captured(tables, kind, device, steps, kernels_for=store.kernels_for, **settings):
    ordinary = make_tables(KINDS[tables], kind, **settings)
    with patch.object(store, "kernels_for", kernels_for):
        padded = make_tables(KINDS[tables], kind, device, **settings)
    assert padded.why_not_captured() is None
    captured, tolerance = Captured(padded), 1e-2 if settings.get("lookup_dtype") else 1e-4
    for step in range(steps):
        for each in (ordinary, padded):
            each.set_learning_rate(0.1 / (1 + step // 2))
        expected, counts = train(ordinary, make_batch(step, kind))
        actual, captured_counts = captured(make_batch(step, kind, device))
        assert captured_counts == counts
        for name, rows in expected.items():
            torch.testing.assert_close(actual[name][: len(rows)].cpu(), rows, rtol=tolerance, atol=tolerance)
            assert not actual[name][len(rows) :].any()
        seen = [dict(each.eval()(make_batch(99, kind, on))) for each, on in [(ordinary, "cpu"), (padded, device)]]
        torch.testing.assert_close(*seen, rtol=tolerance, atol=tolerance, check_device=False)
        ordinary.train(), padded.train()
    return counts


@pytest.mark.parametrize("kind", ["plain", "weighted", "sequence"])
@pytest.mark.parametrize("tables", KINDS)
def test_captured_steps_train_and_count_as_ordinary_ones(tables, kind, device):
    counts = compare_captured(tables, kind, device, steps=12)
    assert tables in ("static", "choosy") or counts["table/b/evictions"]


@pytest.mark.usefixtures("quick_interpreter")
@pytest.mark.parametrize(("tables", "kind"), [("static", "weighted"), ("mixed", "sequence"), ("dynamic", "plain")])
def test_tritons_kernels_skip_the_padding_and_write_bf16(tables, kind):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    compare_captured(tables, kind, device, 3, lambda _: triton_kernels(), lookup_dtype=torch.bfloat16)


@pytest.mark.parametrize("kind", ["weighted", "sequence"])
def test_results_in_bf16_are_rounded_once_and_their_gradients_summed_in_fp32(kind, device):
    wide, narrow = (make_tables(MIXED, kind, device, lookup_dtype=dtype) for dtype in (torch.float32, torch.bfloat16))
    for step in range(3):
        batch = make_batch(step, kind, device)
        expected, actual = {name: rows.bfloat16() for name, rows in wide(batch).items()}, dict(narrow(batch))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)
        (loss_of(expected) + loss_of(actual)).backward()


@pytest.mark.parametrize(
    ("tables", "ids", "message"),
    [
        (STATIC, [60], "outside the 60 rows of model.tables.c. Raise model.tables.c.rows"),
        (DYNAMIC, range(31), "31 distinct rows of table 'c'.*in 30. Raise model.tables.c.rows"),
    ],
)
def test_a_captured_step_raises_for_the_table_that_a_batch_does_not_fit(tables, ids, message, device):
    features = {name: (np.array([len(own)]), np.array(own)) for name, own in {"a": [0], "b": [0], "c": ids}.items()}
    captured, batch = Captured(make_tables(tables, "plain", device)), Batch(ids=keyed_ids(features)).to(device)
    captured(batch)
    with pytest.raises(UsageError, match=message):
        captured(batch)


@pytest.mark.parametrize(
    ("table", "settings", "reason"),
    [
        (Table(8, 9, placement="host"), {}, "model.tables.a is in host memory"),
        (Table(8, 9, dynamic=True, eviction=TimeToLive(2)), {}, "model.tables.a.eviction"),
        (Table(8, 9), {"batches_per_step": 2}, "accumulated"),
    ],
)
def test_what_cannot_be_captured_says_why(table, settings, reason):
    assert reason in make_tables({"a": table}, "plain", **settings).why_not_captured()

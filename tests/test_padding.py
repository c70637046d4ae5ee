"""HSTU on batches padded for a CUDA graph or torch.compile."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch._dynamo.testing import CompileCounterWithBackend
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import make_fx
from triton_tools import KERNEL_DEVICE, poisoned_memory, quick_interpreter  # noqa: F401

from recbench.data import Feature, SequenceBatch, SequenceSchema, keyed_ids
from recbench.data.lookups import Block, Embeddings
from recbench.errors import UsageError
from recbench.kernels import (
    Attention,
    BucketedAttention,
    ChunkedAttention,
    FusedOps,
    LayerOps,
    PlainOps,
    ReferenceAttention,
    TritonAttention,
)
from recbench.models.hstu import HSTU, HSTUConfig
from recbench.models.hstu_tasks import RankingModel, RetrievalModel, with_pool

CATALOG, DIM = 23, 12
ALL_FEATURES = ("item", "action", "user", "genre")
COUNTS = [[5, 0, 9, 1, 8, 2, 3], [0, 3, 9, 9, 7, 2, 0], [1, 2, 3, 4, 5, 6, 7]]


@dataclass(frozen=True)
class Case:
    task: str
    """`candidates` or `items` to rank, or `batch` or `catalog` for retrieval's negatives."""
    features: tuple[str, ...] = ("item",)
    network: dict = field(default_factory=dict)
    attention: Attention = field(default_factory=BucketedAttention)
    ops: LayerOps = field(default_factory=PlainOps)
    recompute: str = "none"
    dropout: float = 0
    max_items: int = 9

    def model(self, device="cpu"):
        torch.manual_seed(0)
        features = tuple(Feature(name, CATALOG, per_item=name == "genre") for name in self.features)
        schema = SequenceSchema(features, self.max_items, self.task == "candidates", 2, True, self.task == "batch")
        config = HSTUConfig(**{"width": DIM, "head_dim": 5, "dropout": self.dropout} | self.network)
        attention = None if config.variant == "paper" else self.attention
        encoder = HSTU(config, schema, dict.fromkeys(self.features, DIM), attention, self.ops, self.recompute)
        encoder.candidates_only = schema.candidates
        ranks = self.task in ("candidates", "items")
        return (RankingModel(encoder, [8]) if ranks else RetrievalModel(encoder, DIM, 6, 0.2)).to(device)

    def batch(self, counts, device="cpu"):
        """With its embeddings."""
        rng, counts = np.random.default_rng(counts), np.array(counts, np.int64)
        candidates = counts.clip(max=2) * (self.task == "candidates")
        lengths = {name: np.ones_like(counts) if name == "user" else counts for name in self.features}
        ids = keyed_ids({name: (each, rng.integers(CATALOG, size=each.sum())) for name, each in lengths.items()})
        labels = torch.from_numpy(rng.integers(4, size=(candidates if self.task == "candidates" else counts).sum()))
        seconds = torch.from_numpy((10 ** rng.uniform(0, 6, counts.sum())).astype(np.int64).cumsum())
        batch = SequenceBatch.of(ids, counts, candidates, labels=labels, timestamps=seconds)
        if self.task == "catalog":
            batch = with_pool(batch, CATALOG, rng)
        table = torch.from_numpy(rng.normal(size=(CATALOG, DIM))).float()
        embeddings = {name: table[each.values()].to(device) for name, each in batch.ids.to_dict().items()}
        return batch.to(torch.device(device)), embeddings


PAPER = {"variant": "paper", "width": 10}
CASES = {
    "published": Case("catalog", network=PAPER),
    "paper-window": Case("batch", network=PAPER | {"window": 3, "time_bias": False, "encoding": "time"}),
    "candidates": Case("candidates", ALL_FEATURES, {"encoding": "time", "target_group": 2}),
    "candidates-alone": Case("candidates", network={"encoding": "none"}, recompute="selective"),
    "items": Case("items", ("item", "user"), {"window": 4}, ChunkedAttention(4)),
    "batch": Case("batch", ALL_FEATURES, {"width": 8}, recompute="layer"),
    "catalog": Case("catalog", ALL_FEATURES, {"encoding": "time"}),
}
FUSED = replace(CASES["candidates"], attention=TritonAttention(), ops=FusedOps())
each_case = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def padded(model, batch, embeddings, room=lambda count: 40):
    batch, rows = model.pad(batch, room)
    return batch, {name: F.pad(x, (0, 0, 0, rows.get(name, len(x)) - len(x))) for name, x in embeddings.items()}


def one_pass(model, batch, embeddings, forward=None, seed=1, autocast=False):
    """The loss, its terms, and the gradients of the embeddings and the weights."""
    if seed is not None:
        torch.manual_seed(seed)
    with torch.autocast(batch.item_counts.device.type, torch.bfloat16, enabled=autocast, cache_enabled=False):
        output = (forward or model)(batch, {name: x.requires_grad_() for name, x in embeddings.items()})
    trained = embeddings | {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    gradients = torch.autograd.grad(output.loss_sum, list(trained.values()), materialize_grads=True)
    return {"loss": output.loss_sum.detach(), "terms": output.loss_terms} | dict(zip(trained, gradients, strict=True))


def assert_same(found, expected, tolerance=1e-4):
    """Any more rows than expected must be zeros."""
    assert found["terms"] == expected["terms"]
    for name in expected.keys() - {"terms"}:
        got, wanted = torch.atleast_1d(found[name], expected[name])
        assert (got[: len(wanted)] - wanted).norm() <= tolerance * wanted.norm() + 1e-6, name
        assert not got[len(wanted) :].any(), name


def tensors_of(batch):
    return {name: part for name, part in vars(batch).items() if isinstance(part, torch.Tensor)}


@each_case
@pytest.mark.parametrize("room", [lambda count: count, lambda count: count + 1, lambda count: 70], ids=["0", "1", "70"])
def test_padding_changes_neither_the_loss_nor_a_gradient(case, room):
    model = case.model()
    for counts in *COUNTS[:2], [9], [1], [0, 0], []:
        inputs = case.batch(counts)
        assert_same(one_pass(model, *padded(model, *inputs, room)), one_pass(model, *inputs))


@pytest.mark.usefixtures("poisoned_memory", "quick_interpreter")
def test_nor_with_the_triton_kernels():
    case = replace(FUSED, network=FUSED.network | {"layers": 1})
    model, inputs = case.model(KERNEL_DEVICE), case.batch([5, 0, 9], KERNEL_DEVICE)
    assert_same(one_pass(model, *padded(model, *inputs, lambda count: 20)), one_pass(model, *inputs))


@each_case
def test_a_recording_of_one_batch_serves_another(case):
    model = replace(case, recompute="none").model()  # Under make_fx, a checkpoint expects a compiler.
    first, other = (padded(model, *case.batch(counts)) for counts in COUNTS[:2])

    def step(tensors, embeddings):
        return one_pass(model, replace(first[0], **tensors), embeddings, seed=None)

    recording = make_fx(step)(tensors_of(first[0]), first[1])  # It refuses to read a tensor's value.
    torch.manual_seed(1)
    assert_same(recording(tensors_of(other[0]), other[1]), one_pass(model, *case.batch(COUNTS[1])))


@pytest.mark.parametrize("recompute", ["selective", "layer"])
@pytest.mark.parametrize("ops", [PlainOps(), FusedOps()], ids=["plain", "fused"])
@pytest.mark.usefixtures("quick_interpreter")
def test_recompute_drops_the_same_without_winding_the_generator_back(ops, recompute, monkeypatch):
    case = replace(CASES["candidates"], ops=ops, dropout=0.3)
    model = case.model(KERNEL_DEVICE)
    inputs = padded(model, *case.batch([5, 3], KERNEL_DEVICE), lambda count: 10)
    expected = one_pass(model, *inputs)
    monkeypatch.delattr(torch, "get_rng_state")
    assert_same(one_pass(replace(case, recompute=recompute).model(KERNEL_DEVICE), *inputs), expected, tolerance=1e-6)


@pytest.mark.parametrize("name", ["published", "candidates"])
def test_rows_may_be_bf16(name):
    model, (batch, embeddings) = CASES[name].model(), CASES[name].batch(COUNTS[0])
    narrow = {name: x.bfloat16() for name, x in embeddings.items()}
    found = one_pass(model, *padded(model, batch, narrow))
    assert_same(found, one_pass(model, batch, {name: x.float() for name, x in narrow.items()}), tolerance=1e-2)


def test_what_cannot_be_padded_is_refused():
    class DrawsInPlace(PlainOps):
        def output(self, attended, *rest):
            return super().output(attended * torch.empty_like(attended).bernoulli_(0.5), *rest)

    refused = {
        r"reads mask\.lengths.*model\.attention": Case("items", attention=ReferenceAttention()),
        "has 9 items.*max_items": Case("items", max_items=8),
        r"bernoulli_.*model\.recompute": Case("items", ops=DrawsInPlace(), recompute="layer"),
    }
    for message, case in refused.items():
        model = case.model()
        with pytest.raises(UsageError, match=message):
            one_pass(model, *padded(model, *case.batch(COUNTS[0])))


def compiled(model, **options):
    def forward(batch, embeddings):
        return model(batch, Embeddings.of([Block((name,), (DIM,), rows) for name, rows in embeddings.items()]))

    return torch.compile(forward, **options)


def marked(batch, embeddings):
    """As `FastPath` hands them to a compiled model."""
    batch = replace(batch, **{name: tensor.clone() for name, tensor in tensors_of(batch).items()})
    for tensor in *tensors_of(batch).values(), *embeddings.values():
        torch._dynamo.maybe_mark_dynamic(tensor, 0)
    return batch, embeddings


def assert_compiling_changes_nothing(model, forward, batch, embeddings):
    inputs = padded(model, batch, embeddings, lambda count: count)
    assert_same(one_pass(model, *marked(*inputs), forward), one_pass(model, *inputs))


@pytest.fixture
def counter():
    torch.compiler.reset()
    counters.clear()
    yield CompileCounterWithBackend("aot_eager")
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_one_compiled_graph_serves_all_batches(name, counter):
    case = replace(CASES[name], network=CASES[name].network | {"layers": 1 + (name == "published")}, dropout=0.2)
    model = case.model()
    forward = compiled(model, backend=counter, fullgraph=True)
    for counts in [2, 2], COUNTS[0], [9] * 11, [1], []:
        assert_compiling_changes_nothing(model, forward, *case.batch(counts))
    assert counter.frame_count == 1


@pytest.mark.slow
@pytest.mark.parametrize("name", ["published", "candidates"])
@pytest.mark.usefixtures("quick_interpreter")
def test_layers_that_cannot_be_traced_run_between_graphs_that_serve_all_batches(name, counter):
    case = replace(CASES[name], network=CASES[name].network | {"layers": 1}, ops=FusedOps())
    model, counts = case.model(KERNEL_DEVICE), []
    forward = compiled(model, backend=counter)
    for lengths in [2, 2], COUNTS[0], [1]:
        assert_compiling_changes_nothing(model, forward, *case.batch(lengths, KERNEL_DEVICE))
        counts.append(counter.frame_count)
    assert 2 <= counts[0] == counts[-1]
    assert all("compiler.disable" in reason.partition("\n")[0] for reason in counters["graph_break"])


class Replayed:
    """The forward and the backward pass, each in a CUDA graph of its own, as in training."""

    def __init__(self, model, batch, embeddings, forward=None, autocast=False):
        self.batch, self.embeddings = batch, embeddings
        self.trained = embeddings | {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
        self.graphs, stream = (torch.cuda.CUDAGraph(), torch.cuda.CUDAGraph()), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            one_pass(model, batch, embeddings, forward, autocast=autocast)
        precision = torch.autocast("cuda", torch.bfloat16, enabled=autocast, cache_enabled=False)
        with torch.cuda.graph(self.graphs[0], stream=stream), precision:
            output = (forward or model)(batch, embeddings)
        with torch.cuda.graph(self.graphs[1], self.graphs[0].pool(), stream=stream):
            gradients = torch.autograd.grad(output.loss_sum, list(self.trained.values()), materialize_grads=True)
        self.results = {"loss": output.loss_sum.detach(), "terms": output.loss_terms}
        self.results |= dict(zip(self.trained, gradients, strict=True))

    @torch.no_grad()
    def __call__(self, batch, embeddings, seed=1):
        static = tensors_of(self.batch) | self.embeddings
        for name, tensor in (tensors_of(batch) | embeddings).items():
            static[name].copy_(tensor)
        if seed is not None:
            torch.manual_seed(seed)
        for graph in self.graphs:
            graph.replay()
        return {name: result.clone() for name, result in self.results.items()}


def with_heads_of(head_dim):
    return replace(FUSED, network=FUSED.network | {"head_dim": head_dim}, max_items=300)


LONG_COUNTS = [[300, 0, 9, 140, 1], [65, 64, 200, 3, 0], [2, 2, 1, 1, 0]]
ON_A_GPU = {name: (case, COUNTS, False) for name, case in CASES.items()} | {
    "portable": (with_heads_of(16), LONG_COUNTS, False),
    **{f"bf16-{head_dim}": (with_heads_of(head_dim), LONG_COUNTS, True) for head_dim in (64, 128, 256)},
}


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "counts", "autocast"), ON_A_GPU.values(), ids=ON_A_GPU)
def test_a_cuda_graph_of_one_batch_serves_others(case, counts, autocast):
    # So few items draw the same negatives from a catalogue, padded or not.
    model, room = case.model("cuda"), max(map(sum, counts)) + 3
    replayed = Replayed(model, *padded(model, *case.batch(counts[0], "cuda"), lambda _: room), autocast=autocast)
    for each in reversed(counts):
        inputs = case.batch(each, "cuda")
        found = replayed(*padded(model, *inputs, lambda _: room))
        assert_same(found, one_pass(model, *inputs, autocast=autocast), 5e-2 if autocast else 1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize("recompute", ["none", "selective", "layer"])
@pytest.mark.parametrize("case", [CASES["candidates"], FUSED], ids=["plain", "fused"])
def test_each_replay_drops_anew_and_both_passes_drop_the_same(case, recompute):
    case = replace(case, dropout=0.3)
    models = [each.model("cuda") for each in (case, replace(case, recompute=recompute))]
    for model in models:
        model.encoder.dropout.p = 0  # Only the layers' own is left.
    inputs, static = (padded(model, *case.batch(COUNTS[0], "cuda")) for _ in range(2))
    replayed = Replayed(models[1], *static)
    assert_same(replayed(*inputs), one_pass(models[0], *inputs), 1e-3)
    assert len({replayed(*inputs, seed=None)["loss"].item() for _ in range(3)}) == 3


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case", [replace(CASES["published"], task="items"), CASES["batch"], FUSED], ids=["paper", "batch", "fused"]
)
@pytest.mark.usefixtures("counter")
def test_inductors_kernels_replay_too(case):
    model = case.model("cuda")
    with torch._inductor.config.patch(fallback_random=True):  # So that it draws the same negatives.
        first = marked(*padded(model, *case.batch(COUNTS[0], "cuda")))
        replayed = Replayed(model, *first, compiled(model))
    for counts in COUNTS[1:]:
        inputs = case.batch(counts, "cuda")
        assert_same(replayed(*padded(model, *inputs)), one_pass(model, *inputs), 1e-3)

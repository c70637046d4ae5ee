"""`model.compile` and `model.cuda_graph` train as the plain step does, and refuse what they cannot follow."""

from dataclasses import replace

import fast_jobs
import numpy as np
import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import fit, spooled_rows, spooling_callback
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch import Callback
from lightning.pytorch.callbacks import ModelCheckpoint
from test_ranks import launch, mean_losses
from torch._dynamo import trace_rules

from recbench import report
from recbench.data import ClickSchema, Distribution, SyntheticClicks, SyntheticSequences
from recbench.data.lookups import Block, Embeddings, side_by_side
from recbench.embeddings import Table, TableOptimizer
from recbench.errors import UsageError
from recbench.models import Model, Output, Work
from recbench.models.dlrm import DLRMConfig, DLRMModel
from recbench.training import DenseOptimizer, RecModule, Schedule
from recbench.training.fast_path import FastSettings
from recbench.training.graphs import Passes

GPU = "cuda"
LEARNING = {"optimizer": DenseOptimizer(lr=0.01), "table_optimizer": TableOptimizer("adagrad", lr=0.1)}
INSIDE = ["dense", "optimizer", "lookups", "table updates"]


@pytest.fixture(autouse=True)
def nothing_compiled():
    torch.compiler.reset()


@pytest.fixture
def without_kernels(monkeypatch):
    """Traced and differentiated as under Inductor, whose C++ takes a CPU half a minute for each model."""
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function: real(function, backend="aot_eager"))


class Uneven(SyntheticClicks):
    def batch(self, split, epoch, index):
        self.batch_size = 8 + index % 3
        return super().batch(split, epoch, index)


class PaddedLater(SyntheticSequences):
    """Each batch lies in one buffer, as on a GPU. The first has eight candidates, so its labels need no padding."""

    def batch(self, split, epoch, index):
        self.candidates = Distribution(max=3) if index else Distribution(min=1, max=1)
        return super().batch(split, epoch, index)._packed()


def train(kind, device, source=None, training=None, batches=12, **settings):
    """Every step's loss, and then the quality and the dense weights."""
    torch.manual_seed(0)
    module = tiny.module(kind, **{"dropout": 0} | LEARNING | settings)
    trainer, losses = fit(module, tiny.data(kind, source, batches=batches), device, **training or {})
    weights = torch.cat([each.detach().flatten() for each in module.recommender.model.parameters()])
    return module, [*losses, *map(float, trainer.callback_metrics.values()), float(weights.norm())]


def assert_replays_like_plain(kind, fast=None, **settings):
    module, found = train(kind, GPU, cuda_graph=True, **fast or {}, **settings)
    assert found == pytest.approx(train(kind, GPU, **settings)[1], rel=2e-3)
    assert module.kernels()["cuda_graph"]["steps_replayed"] >= 6
    return module.kernels()["cuda_graph"]


class Regression(Model):
    def __init__(self, dense, dims, quirk):
        super().__init__()
        self.linear, self.quirk = torch.nn.Linear(dense + sum(dims.values()), 1), quirk
        self.unused = torch.nn.Linear(1, 1)

    def forward(self, batch, embeddings):
        logits = self.quirk(self.linear(torch.cat([batch.dense, *embeddings.values()], dim=1))[:, 0], batch)
        return Output(F.binary_cross_entropy_with_logits(logits, batch.labels, reduction="sum"), len(logits))

    def work(self, batch):
        return Work(len(batch.labels), 1.0)


class Own(RecModule):
    schema_type = ClickSchema

    def __init__(self, quirk=lambda logits, batch: logits, **settings):
        super().__init__({"plain": Table(8), "weighted": Table(4)}, **settings)
        self.quirk = quirk

    def build_model(self, schema, dims, device):
        return Regression(schema.dense, dims, self.quirk)


def fit_own(module, device="cpu", source=None, batches=12, **training):
    return fit(module, tiny.data("dlrm", source, batches=batches, eval_batches=0), device, **training)[1]


@given(st.integers(0, 10**9))
def test_padding_adds_under_a_quarter_and_makes_few_sizes(count):
    room = FastSettings(False, True, None).room
    assert count <= room(count) <= max(1.25 * count, 128)
    assert len({room(each) for each in np.linspace(count, 2 * count, 50, dtype=int).tolist()}) <= 5


def test_a_batch_beyond_the_largest_size_names_the_setting():
    room = FastSettings(False, True, [300, 100]).room
    assert [room(0), room(100), room(101)] == [100, 100, 300]
    with pytest.raises(UsageError, match=r"301 ids or items, but the largest of model\.graph_sizes is 300"):
        room(301)
    with pytest.raises(UsageError, match=r"model\.graph_sizes needs"):
        Own(graph_sizes=[])


@pytest.mark.parametrize("setting", ["table_kernels", "lookup_dtype"])
def test_an_unknown_choice_is_refused(setting):
    with pytest.raises(UsageError, match=f"There is no {setting} 'fp16'"):
        Own(**{setting: "fp16"})


def first_passes(forward, **weights):
    """A shape's first step runs without a graph, so it needs no GPU."""
    passes = Passes("Mine", {"x": (x := torch.ones(1), 1)}, workspace=None)
    passes(lambda _, own: Output(forward(**own), 1), {"x": x}, weights, lambda: None, True).loss_sum.backward()


def test_two_weights_never_share_a_gradient():
    first, second = (torch.nn.Parameter(torch.ones(3)) for _ in range(2))
    first_passes(lambda a, b: ((a + b) * torch.arange(3)).sum(), a=first, b=second)
    first.grad.zero_()
    assert second.grad.tolist() == [0, 1, 2]


def test_a_weights_hook_still_sees_its_gradient():
    weight = torch.nn.Parameter(torch.ones(3))
    weight.register_hook(lambda gradient: 2 * gradient)
    first_passes(lambda scale: scale.sum(), scale=weight)
    assert weight.grad.tolist() == [2, 2, 2]


def test_a_weight_that_a_graph_would_not_train_is_refused():
    kept = torch.nn.Parameter(torch.ones(3))
    with pytest.raises(UsageError, match="keeps its weight scale in a list or a closure"):
        first_passes(lambda scale: kept.sum(), scale=kept)


def test_a_users_own_transfer_hooks_are_still_called_in_training():
    seen = []

    class Watching(Own):
        def on_after_batch_transfer(self, batch, dataloader_idx):
            seen.append("module")
            return batch

    class Watched(SyntheticClicks):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            seen.append("data")
            return batch

    fit_own(Watching(), batches=2)
    fit_own(Own(), source=Watched, batches=2)
    assert seen == ["module", "module", "data", "data"]


def test_a_cpu_refuses_graphs():
    with pytest.raises(UsageError, match=r"model\.cuda_graph needs a CUDA device"):
        fit_own(Own(cuda_graph=True))


@given(st.permutations("abcd"))
def test_blocks_are_joined_in_the_models_order_and_stay_whole_where_they_can(order):
    first, second, third = (torch.randn(3, width) for width in (5, 4, 1))
    blocks = [Block(("a", "b"), (2, 3), first), Block(("c", "d"), (2, 2), second), Block(("d",), (1,), third)]
    rows = {"a": first[:, :2], "b": first[:, 2:], "c": second[:, :2], "d": torch.cat([second[:, 2:], third], 1)}
    columns = side_by_side(Embeddings.of(blocks), order)
    assert torch.equal(torch.cat(columns, 1), torch.cat([rows[name] for name in order], 1))
    assert any(each is first for each in columns) == ("ab" in "".join(order))


def test_the_narrow_cross_network_is_torchrecs_and_stays_in_bf16():
    plain, narrow = (DLRMModel(DLRMConfig([8], [8], "dcn", 2, 4), 3, {"a": 8}, narrow=each) for each in (False, True))
    for bias in plain.interaction.crossnet.bias:
        torch.nn.init.normal_(bias)
    narrow.load_state_dict(plain.state_dict())
    x = torch.randn(5, 16)
    torch.testing.assert_close(narrow.interaction(x), plain.interaction(x))
    with torch.autocast("cpu", torch.bfloat16):
        assert [each.interaction(x.bfloat16()).dtype for each in (plain, narrow)] == [torch.float32, torch.bfloat16]


def test_inductor_trains_dlrm_alike_and_compiles_once(device):
    perf = spooling_callback(warmup_steps=0)
    module, found = train("dlrm", device, Uneven, {"callbacks": [perf], "val_check_interval": 5}, compile=True)
    assert found == pytest.approx(train("dlrm", device, Uneven, {"val_check_interval": 5})[1], rel=1e-3)
    assert module.kernels()["compile"] == {"backend": "inductor", "graphs": 1, "leaves_parts_out": False}
    assert (spooled_rows(perf)["compiles"] > 0).tolist() == [True] + [False] * 11


@pytest.mark.usefixtures("without_kernels")
def test_hstu_compiles_once_for_jagged_batches(device):
    pipeline, perf = "sparse_dist", spooling_callback(warmup_steps=0)
    module, found = train("ranking", device, PaddedLater, {"callbacks": [perf]}, compile=True, pipeline=pipeline)
    assert found == pytest.approx(train("ranking", device, PaddedLater, pipeline=pipeline)[1], rel=1e-3)
    assert module.kernels()["compile"]["graphs"] >= 1
    assert not spooled_rows(perf)["compiles"][1:].any()


@pytest.mark.usefixtures("without_kernels")
@pytest.mark.parametrize(
    ("quirk", "words"),
    [
        (lambda logits, batch: logits if logits.sum() > 0 else -logits, r"Regression cannot be compiled\. Data-dep"),
        (lambda logits, batch: logits + batch.ids.lengths().sum(), r"reads batch\.ids, which model\.compile"),
    ],
)
def test_a_model_that_cannot_be_compiled_is_refused(quirk, words):
    with pytest.raises(UsageError, match=words):
        fit_own(Own(quirk, compile=True))


@pytest.mark.usefixtures("without_kernels")
def test_a_model_that_keeps_recompiling_is_refused():
    class Renames(Callback):
        name = ""

        def on_train_batch_start(self, *_):
            self.name += "x"

    renames = Renames()
    with pytest.raises(UsageError, match=r"keeps being compiled again.*name == 'x+'.*model\.compile"):
        fit_own(Own(lambda logits, batch: logits * len(renames.name), compile=True), callbacks=[renames])


@pytest.mark.usefixtures("without_kernels")
def test_a_part_that_a_user_leaves_out_is_recorded():
    quirk = torch.compiler.disable(lambda logits, batch: logits * float(batch.labels.mean()))
    torch.manual_seed(0)
    found = fit_own(module := Own(quirk, compile=True))
    assert found == pytest.approx(fit_own(Own(quirk)), rel=1e-5)
    assert module.kernels()["compile"]["leaves_parts_out"]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dlrm", "ranking"])
@pytest.mark.parametrize("dynamic", [False, True])
def test_lookups_and_updates_replay_with_schedules_clipping_and_validation(kind, dynamic):
    recipe = {"schedule": Schedule(3, "linear"), "table_optimizer": TableOptimizer("adam", lr=0.05)}
    training = {"gradient_clip_val": 0.05, "val_check_interval": 5, "max_epochs": 2}
    assert assert_replays_like_plain(kind, dynamic=dynamic, training=training, **recipe)["replays"] == INSIDE


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dlrm", "ranking"])
@pytest.mark.parametrize("pipeline", ["sparse_dist", "prefetch", "fused_sparse_dist", "semi_sync"])
def test_every_pipeline_replays_the_dense_part(kind, pipeline):
    graphs = assert_replays_like_plain(kind, pipeline=pipeline, dynamic=True, training={"val_check_interval": 5})
    assert graphs["replays"] == INSIDE[:2]
    assert "pipeline" in graphs["lookups_outside_because"]


@pytest.mark.gpu
@pytest.mark.parametrize(
    "settings",
    [
        {"table_kernels": "fbgemm", "source": Uneven},
        {"table": {"placement": "host"}},
        {"training": {"accumulate_grad_batches": 3}, "source": Uneven},
    ],
)
def test_lookups_that_cannot_replay_stay_outside(settings):
    assert assert_replays_like_plain("dlrm", **settings)["replays"] == INSIDE[:2]


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["dlrm", "ranking"])
def test_all_the_fast_settings_together_match_within_bf16_error(kind):
    training, source = {"precision": "bf16-mixed"}, Uneven if kind == "dlrm" else None
    module, found = train(kind, GPU, source, training, 40, compile=True, cuda_graph=True, lookup_dtype="bf16")
    assert found[:40] == pytest.approx(train(kind, GPU, source, training, 40)[1][:40], rel=0.05)
    assert module.kernels()["cuda_graph"]["replays"] == INSIDE


@pytest.mark.usefixtures("without_kernels")
def test_the_papers_recipe_trains_alike_on_the_same_negatives(device, tmp_path, monkeypatch, request):
    def by_position(high, size, device):
        """Real draws would depend on the padding."""
        return (7 * torch.arange(size[0], device=device)[:, None] + torch.arange(size[1], device=device)) % high

    def losses(**settings):
        torch.manual_seed(0)
        adam = {"optimizer": DenseOptimizer(lr=0.01), "table_optimizer": TableOptimizer("adam", lr=0.01)}
        module = tiny.paper_module({"dropout": 0}, **adam, **settings)
        return fit(module, tiny.log(tmp_path / "log.csv", tiny.histories()), device, max_epochs=8)[1]

    monkeypatch.setattr(torch, "randint", by_position)
    request.addfinalizer(trace_rules.clear_lru_cache)  # Its table of torch's functions would lack the real one.
    plain = losses()
    assert np.mean(plain[-5:]) < 0.5 * plain[0]
    assert losses(compile=True, cuda_graph=device == GPU, table_kernels="recbench") == pytest.approx(plain, rel=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "optimizer",
    [
        *(DenseOptimizer(name, 0.01, weight_decay=0.1).build for name in ("adamw", "adagrad", "sgd")),
        lambda weights: torch.optim.SGD(weights, 0.05, momentum=0.9),
        lambda weights: torch.optim.RMSprop(weights, 0.01),
        lambda weights: torch.optim.Adam(weights, 0.01),
    ],
)
def test_optimizers_follow_a_scheduler_and_resume(optimizer, tmp_path):
    class Scheduled(Own):
        def configure_optimizers(self):
            built = optimizer(self.recommender.model.parameters())
            return [built], [{"scheduler": torch.optim.lr_scheduler.StepLR(built, 3, 0.5), "interval": "step"}]

    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=5, save_top_k=-1)
    found = fit_own(Scheduled(cuda_graph=True), GPU, callbacks=[saver], enable_checkpointing=True)
    assert found == pytest.approx(fit_own(Scheduled(), GPU), rel=1e-4)
    for graphs in (True, False):
        resumed = fit_own(Scheduled(cuda_graph=graphs), GPU, ckpt_path=tmp_path / "step=5.ckpt")
        assert resumed == pytest.approx(found[5:], rel=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("compile", [False, True])
def test_dropout_draws_new_masks_in_every_step(compile):
    still = {"optimizer": DenseOptimizer(lr=0), "table_optimizer": TableOptimizer(lr=0)}
    for dropout, distinct in ((0, 1), (0.5, 12)):
        module = tiny.module("ranking", dropout=dropout, cuda_graph=True, compile=compile, **still)
        _, losses = fit(module, tiny.data("ranking", batches=12, eval_batches=0, pool=1), GPU)
        assert len(set(np.round(losses, 6))) == distinct


@pytest.mark.gpu
def test_rows_stay_true_and_lack_what_a_graph_hides():
    def reporting(logits, batch):
        report(clicks=batch.labels.sum(), on_the_host=1)
        return logits

    rows = {}
    for graphs in (False, True):
        module, perf = Own(reporting, cuda_graph=graphs, table_kernels="recbench"), spooling_callback(warmup_steps=0)
        fit_own(module, GPU, callbacks=[perf])
        rows[graphs] = spooled_rows(perf)
    counts = ["clicks", "samples", "flops", *rows[False].filter(like="table/")]
    assert rows[True][counts].equals(rows[False][counts])
    assert "on_the_host" in rows[False]
    assert "on_the_host" not in rows[True]
    replayed = rows[True][3:]
    assert (replayed[["forward_ms", "backward_ms", "optimizer_ms", "gpu_reserved_gib"]] > 0).all(axis=None)
    assert replayed["gpu_alloc_gib"].isna().all()
    assert (rows[True]["compiles"][1], replayed["compiles"].sum()) == (3, 0)


class Cyclic(Own):
    def configure_optimizers(self):
        built = super().configure_optimizers()
        return [built], [{"scheduler": torch.optim.lr_scheduler.OneCycleLR(built, 0.1, 12), "interval": "step"}]


class Factored(Own):
    def configure_optimizers(self):
        return torch.optim.Adafactor(self.recommender.model.parameters())


class Growing(SyntheticClicks):
    def batch(self, split, epoch, index):
        batch = super().batch(split, epoch, index)
        return replace(batch, weights=torch.ones(8 + index))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "settings", "words"),
    [
        (Own, {"quirk": lambda logits, batch: logits * logits.sum().item()}, "forward pass of Regression cannot be"),
        (Own, {"quirk": lambda logits, batch: logits * torch.rand(())}, "random numbers on the host"),
        (Own, {"quirk": lambda logits, batch: logits + batch.ids.lengths().sum()}, r"reads batch\.ids"),
        (Own, {"graph_sizes": [4]}, r"the largest of model\.graph_sizes is 4"),
        (Cyclic, {}, "its betas keep changing"),
        (Factored, {}, "Adafactor cannot be captured"),
    ],
)
def test_what_cannot_be_replayed_is_refused(kind, settings, words):
    with pytest.raises(UsageError, match=words) as refusal:
        fit_own(kind(cuda_graph=True, **settings), GPU)
    assert "model." in str(refusal.value)
    assert torch.rand(1, device=GPU).item() < 1  # A failed capture must not leave the generator in its graph.


@pytest.mark.gpu
def test_batches_that_never_repeat_a_shape_are_refused():
    with pytest.raises(UsageError, match="come in over 32 shapes"):
        fit_own(Own(cuda_graph=True), GPU, Growing, batches=40)


def test_two_ranks_train_alike_when_compiled(tmp_path):
    found = launch("compiled", 2, tmp_path, script=fast_jobs.__file__)
    assert mean_losses(found, True) == pytest.approx(mean_losses(found, False), rel=1e-5)
    assert found[1][True]["kernels"]["compile"]["graphs"] == 1


@pytest.mark.gpu
def test_on_two_nccl_ranks_every_rung_follows_torchrec_for_200_steps(tmp_path):
    found = launch("rungs", 2, tmp_path, gpu=True, script=fast_jobs.__file__)
    plain = np.array(mean_losses(found, "torchrec"))
    assert plain[-20:].mean() < 0.75 * plain[0]
    for rung in ("cuda-graph", "lean-sparse"):
        print(rung, "differs by at most", np.abs(mean_losses(found, rung) / plain - 1).max())
        assert mean_losses(found, rung) == pytest.approx(plain, rel=0.01)
        assert found[1][rung]["kernels"]["cuda_graph"]["steps_replayed"] == 199


@pytest.mark.gpu
def test_two_nccl_ranks_replay_jagged_batches_of_different_shapes(tmp_path):
    found = launch("jagged", 2, tmp_path, gpu=True, script=fast_jobs.__file__)
    for name in ("plain", "accumulated"):
        assert mean_losses(found, (name, True)) == pytest.approx(mean_losses(found, (name, False)), rel=2e-3)
        assert found[0][name, True]["kernels"]["cuda_graph"]["shapes"] > 1

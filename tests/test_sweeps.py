"""The sweeps of attention and of a layer over shapes, and of the ratio of sparse to dense work."""

import json
import re
from pathlib import Path

import pytest
import torch
import yaml
from helpers import artifact, make_trainer, recbench, spool_of, spooled_rows, spooling_callback, stored_runs
from made_up import HOSTILE, Shelf, as_json, call, taking

from recbench.data import Feature, Schema
from recbench.embeddings import Table
from recbench.embeddings.config import resolve_tables
from recbench.errors import UsageError
from recbench.kernels import BucketedAttention
from recbench.micro.attention import AttentionSweep
from recbench.micro.base import Steps
from recbench.micro.layer import LayerSweep
from recbench.micro.passes import Passes
from recbench.micro.sweep import SdpaBaseline, Shape, ShapeGrid
from recbench.runner import experiment
from recbench.training.cli import DryRun

REFERENCE = Shape(32, 4096, 4, 256)


class Greedy(BucketedAttention):
    """Asks for a petabyte at one length."""

    def __call__(self, q, k, v, mask, scale):
        if mask.lengths[0] == 32:
            torch.empty(2**48, device=q.device)
        return super().__call__(q, k, v, mask, scale)


def measure(sweep, device):
    perf = spooling_callback(warmup_steps=0)
    make_trainer(device, callbacks=[perf]).fit(sweep, Steps(2))
    return spooled_rows(perf), json.loads((spool_of(perf).artifacts / "benchmark.json").read_text())


def built(name, variant, size):
    config = experiment.load(experiment.find(name)).config(variant, size, [{"trainer.accelerator": "cpu"}])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return DryRun(["fit", "--config=config.yaml"])


def test_flops_are_those_of_nvidias_published_rates():
    forward, both = built("attention", "default", "full").model.flops(REFERENCE)
    assert forward / 1.77e9 == pytest.approx(622, rel=0.002)
    assert (both - forward) / 7.63e9 == pytest.approx(360, rel=0.002)
    forward, both = built("hstu-layer", "plain", "full").model.flops(REFERENCE)
    assert forward == pytest.approx(32 * (2 * 1024 * 4096**2 + 10 * 4096 * 1024**2), rel=0.001)
    assert 8 * both == pytest.approx(63.89e12, rel=0.003)  # The reference model's step, at 4,099 tokens.


def test_the_baseline_attends_causally_within_each_sequence(device):
    shape = Shape(2, 64, 3, 32)
    q, k, v = torch.randn(3, 128, 3, 32, device=device, dtype=torch.bfloat16)
    token = torch.arange(128, device=device)
    sees = (token[:, None] >= token) & (token[:, None] // 64 == token // 64)
    scores = torch.einsum("ihd,jhd->hij", q.float(), k.float()).masked_fill(~sees, -torch.inf) / 32**0.5
    expected = torch.einsum("hij,jhd->ihd", scores.softmax(2), v.float())
    torch.testing.assert_close(SdpaBaseline()(q, k, v, shape.mask(device), 1).float(), expected, atol=0.03, rtol=0.02)


def test_kept_bytes_are_what_the_forward_pass_leaves_allocated(device):
    x = torch.ones(1024, device=device, requires_grad=True)
    assert Passes(lambda: (x + 1 + 1).view(32, 32), [x], x).kept_bytes() == 4096
    assert Passes(lambda: x.sin().sin().sin(), [x], x).kept_bytes() == 3 * 4096


def test_a_shape_that_runs_out_of_memory_is_kept_and_the_sweep_goes_on(device, empty_store, capsys):
    grids = {HOSTILE: ShapeGrid([2], [16, 32, 64], [1], [32, 64]), "jagged": ShapeGrid([8], [24], [1], [32], zipf=1.2)}
    rows, described = measure(AttentionSweep(grids, Greedy(), iterations=1, least_ms=0), device)
    jagged = Shape(8, 24, 1, 32, 1.2).lengths
    assert len(set(jagged)) > 2
    assert rows["tokens"].tolist() == [2 * 2 * (16 + 64) + jagged.sum()] * 2

    Shelf().add("mine", rows, files={"benchmark.json": described})
    sweep = as_json(capsys, "compare", "study")["sweeps"]["mine"]
    assert sweep["yardstick"] == {"cpu": "torch SDPA", "cuda": "cuDNN"}[device]
    lost, fine, zipf = (sweep["points"][name] for name in ("b2-t32-h1-d64", "b2-t64-h1-d64", "b8-t24-h1-d32-z1.2"))
    assert lost["problem"] == "out of memory"
    assert lost["ms"] == {}
    assert lost["yardstick_ms"].keys() == {"forward", "backward", "both"}
    assert zipf["tflops"].keys() == {"forward", "backward", "both"}
    assert zipf["time_over_yardstick"] == {}
    ours, theirs = (rows[f"b2-t64-h1-d64/{whose}backward_ms"].mean() for whose in ("", "yardstick_"))
    assert fine["time_over_yardstick"]["backward"] == pytest.approx(ours / theirs)
    assert fine["tflops"]["backward"] == pytest.approx(2.5 * 2 * 2 * 64 * 64**2 / ours / 1e9)

    assert call(capsys, "compare", "study", "--html=report.html").out.count("out of memory") == 2
    page = Path("report.html").read_text()
    maps = re.findall(r'<table class="heat">.*?</table>', page, re.DOTALL)
    assert [each.count("out of memory") for each in maps] == [2] * 6 + [0] * 3
    assert "<img src=x" not in page


def test_a_sweep_that_lost_a_shape_is_not_faster_for_it(empty_store, capsys):
    Shelf().study({"whole": taking(10, {}), "short": taking(5, {"b1-t9-h1-d32/out_of_memory": 1.0})})
    printed = call(capsys, "compare", "study/whole", "study/short")
    assert "only one of them ran out of memory at b1-t9-h1-d32" in " ".join(printed.err.split())


@pytest.mark.slow
def test_recompute_keeps_less_of_a_layer(device):
    def kept(recompute):
        sweep = LayerSweep(
            recompute=recompute, grids={"one": ShapeGrid([64], [32], [2], [32])}, iterations=1, least_ms=0
        )
        rows, _ = measure(sweep, device)
        baseline_columns = {name.partition("/yardstick_")[2] for name in rows.filter(like="yardstick").dropna(axis=1)}
        assert baseline_columns == {"forward_ms", "backward_ms", "both_ms"}
        return rows["b64-t32-h2-d32/activation_gib"].iloc[-1] * 2**30 / (64 * 32 * 64 * 2)

    none, selective, layer = map(kept, ["none", "selective", "layer"])
    assert none > selective > layer == pytest.approx(1, rel=0.05)  # The output alone.


@pytest.mark.parametrize("settings", [{"length": []}, {"heads": [4, 0]}, {"zipf": 1}])
def test_a_bad_grid_is_refused(settings):
    with pytest.raises(UsageError, match=f"A grid's {next(iter(settings))}"):
        ShapeGrid(**settings)


@pytest.mark.parametrize(
    ("times", "params", "turn"),
    [
        ((10, 12, 16, 32), "data.bag", 5000),
        ((10, 10, 11, 12), "data.bag", None),
        ((10, 5, 16, 32), "data.bag", None),
        ((10, 12, 16, 32), "model.x", 0),
    ],
)
def test_the_step_turns_embedding_bound_where_it_has_doubled(empty_store, capsys, times, params, turn):
    def load(ms, ids):
        work = {"flops": 1e9, "table/a/bytes_looked_up": ids * 0.75e6, "table/b/bytes_looked_up": ids * 0.25e6}
        return taking(ms, work, params={params: str(ids)})

    Shelf().study({f"${2**at}$": load(ms, 2**at) for at, ms in reversed(list(enumerate(times)))}, repeats=1)
    ratio = as_json(capsys, "compare", "study")["sparse_ratio"]
    if params == "model.x":  # Then more than the lookups differ.
        assert ratio is None
        return
    assert [each["bytes_per_mflop"] for each in ratio["loads"]] == [1000, 2000, 4000, 8000]
    assert ratio["turn_bytes_per_mflop"] == (turn and pytest.approx(turn, rel=0.03))
    printed = call(capsys, "compare", "study", "--html=report.html").out
    assert ("turns embedding-bound" if turn else "too noisy" if 5 in times else "stays dense-bound") in printed
    assert 'alt="Sparse against dense work"' in Path("report.html").read_text()


@pytest.mark.slow
def test_embedding_bound_counts_the_bytes_looked_up():
    variants = "--variant=bags-of-1,bags-of-4,bags-of-8"
    printed, _ = recbench("run", "embedding-bound", "--size=small", variants, "--set=data.batches=12")
    runs = {run.info.run_name: run for run in stored_runs("embedding-bound")}
    assert runs["bags-of-8"].data.metrics["table/ids/bytes_looked_up.mean"] == pytest.approx(512 * 4 * 8 * 128, 1e-4)
    for shown in (printed, artifact(runs["bags-of-1"], "report.html").read_text()):
        assert "Bytes a dense MFLOP" in shown


def test_rows_per_rank_grow_with_the_ranks():
    schema, table = Schema((Feature("item", 2**62),)), Table(8, dynamic=True, rows_per_rank=3_125_000)
    (spec,) = resolve_tables({"item": table}, schema, 16)
    assert spec.rows == 50_000_000
    assert spec.rows_setting == "model.tables.item.rows_per_rank"
    with pytest.raises(UsageError, match="both rows and rows_per_rank"):
        Table(8, 10, dynamic=True, rows_per_rank=10)
    with pytest.raises(UsageError, match="rows_per_rank is for dynamic tables"):
        Table(8, rows_per_rank=10)

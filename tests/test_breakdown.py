"""The breakdown names where a step goes, counts its work rightly, and sets no floor above a measured time."""

import gzip
import json
import os
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import psutil
import pytest
import tiny
import torch
import torch.nn.functional as F
from helpers import ROOT, fit, make_trainer, on_an_idle_device, stored_rows, stored_runs
from layers import make_inputs, make_layer
from lightning.pytorch import LightningModule
from made_up import HOSTILE, Shelf, as_json, call, rows
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode
from torchrec.datasets.random import RandomRecDataset

from recbench import PerfCallback, Recorder
from recbench.counts import FP8, Count, counted
from recbench.embeddings import TableOptimizer
from recbench.kernels import FusedOps
from recbench.kernels.devices import has_fp8
from recbench.kernels.jagged import JaggedMask
from recbench.monitor import ceilings
from recbench.monitor.probes import trim_heap
from recbench.tracking.traces import trace_name

pytestmark = pytest.mark.usefixtures("empty_store")

RECORDED = ROOT / "tests" / "recorded"
H100 = {"hardware.gpu": "NVIDIA H100 80GB HBM3", "hardware.device": "cuda"}
BATCH, LENGTH, WIDTH, ROWS = 8, 16, 32, 5000


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 2, -1)).permute(2, 0, 3, 1, 4)
        return x + nn.GELU()(F.scaled_dot_product_attention(q, k, v)).transpose(1, 2).flatten(2)


class Stranger(nn.Module):
    def __init__(self, recompute=False):
        super().__init__()
        self.items, self.blocks = nn.Embedding(ROWS, WIDTH), nn.ModuleList([Block(), Block()])
        self.head = nn.Sequential(nn.Linear(WIDTH, 64), nn.ReLU(), nn.Linear(64, 1))
        self.recompute = recompute

    def forward(self, ids):
        x = self.items(ids)
        for block in self.blocks:
            x = checkpoint(block, x, use_reentrant=True) if self.recompute else block(x)
        return self.head(x)


def ids_on(device):
    return torch.arange(BATCH * LENGTH, device=device).view(BATCH, LENGTH) % 10


def train(model, device="cpu", name="run", profile_steps=2, forward=None):
    optimizer, losses = torch.optim.Adam(model.to(device).parameters()), []
    with Recorder("study", name, warmup_steps=2, profile_steps=profile_steps) as recorder:
        for ids in recorder.batches([ids_on(device)] * 9):
            (loss := (forward or model)(ids).square().mean()).backward()
            optimizer.step()
            optimizer.zero_grad()
            recorder.step(samples=BATCH)
            losses.append(loss.detach())
    return torch.stack(losses)


def lines_of(explained):
    return {line["name"]: line for line in explained["breakdown"]}


def memory_of(explained):
    return {part["name"]: part["gib"] * 2**30 for part in explained["memory"]}


def shelve(name, run=None, with_ceilings=True, change=lambda frame: frame):
    folder = RECORDED / "breakdown" / name
    files = {trace_name(0): (folder / "trace.json.gz").read_bytes()}
    files |= {"ceilings.json": (folder / "ceilings.json").read_bytes()} if with_ceilings else {}
    Shelf().add(run or name, change(pd.read_csv(folder / "steps.csv")), tags=H100, files=files)


@on_an_idle_device
def test_a_strangers_model_is_split_by_module_and_kind(device, capsys):
    torch.manual_seed(0)
    traced = train(model := Stranger(), device)
    torch.manual_seed(0)
    assert torch.allclose(traced, train(Stranger(), device, "untraced", profile_steps=0), rtol=1e-4)
    lines = lines_of(explained := as_json(capsys, "explain", "run"))

    with FlopCounterMode(display=False) as counter:
        model(ids_on(device)).square().mean().backward()
    products = sum(flops for op, flops in counter.get_flop_counts()["Global"].items() if "mm" in str(op))
    assert sum(line["flops"] for line in lines.values() if line["kind"] == "matrix products") == products
    tokens = BATCH * LENGTH
    qkv = lines["blocks.*.qkv: matrix products"]
    assert qkv["flops"] == 2 * 3 * 2 * tokens * WIDTH * 3 * WIDTH  # Both blocks, with their backward passes.
    assert 0 < qkv["backward_ms"] < qkv["ms_per_step"]
    assert lines["blocks.*: attention"]["flops"] == 2 * 3.5 * 4 * tokens * LENGTH * WIDTH
    assert lines["head.1: elementwise"]["bytes"] == (2 + 3) * tokens * 64 * 4
    assert lines["table items: lookup"]["bytes"] == tokens * (8 + 4 * WIDTH) + 10 * 4 * WIDTH
    assert lines["table items: gradient"]["backward_ms"] == lines["table items: gradient"]["ms_per_step"]
    assert lines["table items: gradient"]["bytes"] == tokens * (8 + 4 * WIDTH) + ROWS * 4 * WIDTH
    assert "blocks.*.norm: normalization" in lines
    assert "outside any module: reductions" in lines

    weights, table = 4 * sum(each.numel() for each in model.parameters()), 4 * ROWS * WIDTH
    assert lines["optimizer Adam: update"]["bytes"] == pytest.approx(7 * weights, rel=1e-3)
    memory = memory_of(explained)
    assert (memory["tables"], memory["dense weights"]) == (table, weights - table)
    assert memory["optimizer state"] == pytest.approx(2 * weights, rel=1e-3)
    timed = stored_rows(next(run for run in stored_runs("study") if run.info.run_name == "run")).query(
        "~warmup & ~traced"
    )
    peak = timed["rss_gib" if device == "cpu" else "gpu_reserved_gib"].max()
    assert sum(memory.values()) == pytest.approx(peak * 2**30, rel=1e-6)
    assert [line["ms_per_step"] for line in explained["breakdown"]] == sorted(
        (line["ms_per_step"] for line in lines.values()), reverse=True
    )
    assert sum(line["share"] for line in lines.values()) == pytest.approx(1, rel=0.01)
    if device == "cuda":
        assert not any(line["beats_ceiling"] for line in lines.values())
        assert {each["name"] for each in explained["profile"]["ceilings"] if each["source"] == "measured"} == {
            "float32",
            "float32 on random inputs",
            "memory",
            "bus",
        }


def test_recomputed_work_is_charged_to_its_module(device, capsys):
    train(Stranger(recompute=True), device)
    lines = lines_of(as_json(capsys, "explain", "run"))
    in_blocks = [line for line in lines.values() if line["kind"] == "matrix products" and "head" not in line["place"]]
    assert [(line["place"], line["flops"]) for line in in_blocks] == [
        ("blocks.*.qkv", 2 * 4 * 2 * BATCH * LENGTH * WIDTH * 3 * WIDTH)
    ]


def test_a_lightning_modules_children_have_their_names_and_its_closure_is_no_update(device, capsys):
    class Theirs(LightningModule):
        def __init__(self):
            super().__init__()
            self.ranker = Stranger()

        def training_step(self, ids):
            return self.ranker(ids).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    perf = PerfCallback("study", "run", warmup_steps=1, profile_steps=2)
    loader = DataLoader(ids_on("cpu").repeat(8, 1), BATCH)
    make_trainer(device, callbacks=[perf]).fit(Theirs(), loader)
    lines = lines_of(as_json(capsys, "explain", "run"))
    assert {"ranker.head.0: matrix products", "table ranker.items: lookup", "outside any module: reductions"} <= {
        *lines
    }
    assert lines["optimizer SGD: update"]["backward_ms"] == 0


@pytest.mark.gpu(alone=True)
def test_products_in_fp8_are_counted_against_their_own_ceiling(capsys):
    if not has_fp8(torch.device("cuda")):
        pytest.skip("needs a GPU with FP8")
    tokens, width = 2**15, 512
    layer = make_layer(FusedOps(), width, 4, 128, fp8=True)
    x = make_inputs(tokens, width, torch.bfloat16)[0].requires_grad_()
    train(layer, "cuda", forward=lambda _: layer(x, None))
    lines = lines_of(explained := as_json(capsys, "explain", "run"))
    (products,) = (line for line in lines.values() if line["kind"] == "matrix products")
    assert products["flops"] == 30 * tokens * width**2
    assert 0 < products["floor_ms"] < products["ms_per_step"]
    assert FP8 in {each["name"] for each in explained["profile"]["ceilings"]}


def test_the_state_of_an_optimizer_that_steps_in_no_traced_step_is_counted(capsys):
    model, unrelated = nn.Linear(64, 64), torch.optim.Adam([nn.Parameter(torch.ones(10_000))])
    optimizer = torch.optim.Adagrad(model.parameters())
    with Recorder("study", "run", warmup_steps=1, profile_steps=1) as recorder:
        for _ in range(7):
            model(torch.ones(64)).sum().backward()
            recorder.step()
    optimizer.step()
    unrelated.step()
    memory = memory_of(as_json(capsys, "explain", "run"))
    assert memory["dense weights"] == 4 * 65 * 64
    assert memory["optimizer state"] == pytest.approx(4 * 65 * 64, rel=0.001)


def test_a_compiled_model_is_not_compiled_again(capsys):
    model = Stranger()
    model.head = torch.compile(model.head, backend="aot_eager")
    model.blocks[0].forward = torch.compile(lambda x: (print(end=""), model.blocks[1](x))[1], backend="aot_eager")
    torch.compiler.reset()
    train(model)
    compiles = stored_rows(stored_runs("study")[0]).compiles
    assert (compiles[0] > 0, compiles[1:].sum()) == (True, 0)
    assert lines_of(as_json(capsys, "explain", "run"))["head: matrix products"]["backward_ms"] > 0


def test_what_is_compiled_within_the_traced_steps_is_not_compiled_again(capsys):
    head, shapes = Stranger().head, iter([4] * 3 + [5] * 6)
    torch.compiler.reset()
    compiled = torch.compile(head, backend="eager", dynamic=False)
    train(head, forward=lambda _: compiled(torch.ones(next(shapes), WIDTH)))
    assert stored_rows(stored_runs("study")[0]).compiles.tolist() == [1, 0, 0, 1, 0, 0, 0, 0, 0]


def test_separate_models_of_one_class_have_separate_lines(capsys):
    towers = [nn.Sequential(nn.Linear(4, width)) for width in (2, 3)]
    scripted = torch.jit.script(nn.Linear(5, 1))
    train(scripted, forward=lambda _: scripted(torch.cat([nn.ReLU()(tower(torch.ones(1, 4))) for tower in towers], 1)))
    assert "will lack" not in capsys.readouterr().err
    lines = lines_of(as_json(capsys, "explain", "run"))
    assert [lines[f"{name}.0: matrix products"]["flops"] for name in ("Sequential", "Sequential#2")] == [32, 48]
    assert {line["place"] for line in lines.values() if "ReLU" in line["place"]} == {"ReLU"}


def test_traced_steps_that_are_far_slower_than_the_others_get_a_warning(capsys):
    shelve("dlrm")
    shelve(
        "dlrm", "slowed", change=lambda frame: frame.assign(step_ms=frame["step_ms"] / np.where(frame["traced"], 1, 3))
    )
    assert "Warning: an untraced step takes only" in call(capsys, "explain", "slowed").out
    assert [as_json(capsys, "explain", name)["profile"]["distorted"] for name in ("dlrm", "slowed")] == [False, True]


def test_a_users_count_is_shown_and_a_faulty_one_does_not_end_the_training(capsys):
    model = Stranger()

    def forward(ids):
        with counted(HOSTILE, lambda: Count(bytes=torch.tensor(1e15))):
            out = model.head(torch.ones(4, WIDTH))
        with counted("faulty", lambda: 1 / 0):
            return out * 2

    train(model, forward=forward)
    assert capsys.readouterr().err.count("the breakdown will lack some names or counts: ZeroDivisionError") == 1
    lines = lines_of(as_json(capsys, "explain", "run"))
    assert lines["outside any module: faulty"]["bytes"] is None
    overcounted = lines[f"head.0: {HOSTILE}"]
    assert (overcounted["beats_ceiling"], overcounted["floor_ms"]) == (True, None)
    shown = call(capsys, "explain", "run").out
    assert "ran faster than the ceilings allow" in shown
    assert "\x1b[2J" not in shown


@pytest.mark.parametrize("dynamic", [False, True])
def test_our_tables_have_their_lines_and_their_memory(dynamic, device, capsys):
    table_optimizer = TableOptimizer("adagrad")
    module = tiny.module("dlrm", dynamic, pipeline="sparse_dist", table_optimizer=table_optimizer)
    fit(module, tiny.data("dlrm", batches=8), device, [PerfCallback("study", "run", warmup_steps=1, profile_steps=2)])
    lines = lines_of(explained := as_json(capsys, "explain", "run"))
    lookup, update = (lines[f"table weighted: {kind}"] for kind in ("lookup", "update"))
    assert 0 < lookup["bytes"] < update["bytes"]
    assert (lookup["backward_ms"], update["backward_ms"]) == (0, update["ms_per_step"])
    assert ("table weighted: mapping ids to rows" in lines) == dynamic
    assert ("table weighted: unread gradient of per-id weights" in lines) != dynamic
    products = sum(line["flops"] for line in lines.values() if line["kind"] == "matrix products")
    assert products == 8 * module.recommender.model.flops_per_sample

    specs, memory = module.recommender.tables.specs.values(), memory_of(explained)
    weights = sum(4 * spec.rows * spec.dim for spec in specs)
    dense = 4 * sum(each.numel() for each in module.recommender.model.parameters())
    index = sum(36 * spec.rows for spec in specs if spec.table.dynamic)
    assert memory["tables"] == pytest.approx(weights + index, rel=0.01)
    assert memory["dense weights"] == pytest.approx(dense, rel=0.05)
    assert memory["optimizer state"] == pytest.approx(weights + 2 * dense, rel=0.01)


def test_torchrecs_own_dlrm_has_its_tables_and_their_memory(device, capsys):
    example = runpy.run_path(ROOT / "examples" / "torchrec_dlrm.py")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    pipeline = example["build_pipeline"](16, torch.device("cuda:0" if device == "cuda" else device))
    batches = iter(RandomRecDataset(example["FEATURES"], 64, hash_size=1, ids_per_feature=1, num_dense=13))
    with Recorder("study", "run", warmup_steps=1, profile_steps=1, device=device) as recorder:
        for _ in range(7):
            pipeline.progress(batches)
            recorder.step()
    assert "will lack" not in capsys.readouterr().err
    explained = as_json(capsys, "explain", "run")
    assert memory_of(explained)["tables"] == pytest.approx(8 * 100_000 * 32 * 4, rel=0.001)
    results, rows, most_ids = 8 * 64 * 32 * 4, 8 * 32 * 4, 2 * 8 * 65 * 8  # Every id is 0, so a table reads one row.
    assert 0 < lines_of(explained)["tables feature_*_table (8): lookup"]["bytes"] - results - rows <= most_ids


@pytest.mark.parametrize("seed", range(20))
def test_the_pairs_that_attention_is_counted_for_are_those_of_its_mask(seed):
    rng = np.random.default_rng(seed)
    context, window = int(rng.integers(3)), rng.choice([None, 0, 1, 5, 100])
    targets = rng.integers(0, 6, 5)
    lengths = context + rng.integers(0, 12, 5) + targets
    offsets = torch.tensor([0, *lengths.cumsum()])
    mask = JaggedMask(offsets, torch.tensor(targets), lengths.tolist(), context, window, host_targets=targets.tolist())
    assert mask.visible_pairs() == mask.dense(torch.arange(5), int(lengths.max())).sum()


def test_ceilings_are_measured_once_and_leave_the_random_numbers_alone():
    state, cpu = torch.get_rng_state(), torch.device("cpu")
    first = ceilings.measure_ceilings(cpu, ["float32"])
    assert torch.equal(state, torch.get_rng_state())
    assert 1e8 < first["rates"]["memory"] < 1e13
    assert 1e8 < first["rates"]["float32"] < 1e14
    assert ceilings.measure_ceilings(cpu, ["float32"]) == first
    (cached,) = Path(os.environ["RECBENCH_CACHE_DIR"], "ceilings").iterdir()
    cached.write_text("{cut sh")
    assert ceilings.measure_ceilings(cpu, [])["rates"].keys() == {"memory"}


@on_an_idle_device
def test_ceilings_leave_no_memory_for_the_next_run_to_be_blamed_for(device, monkeypatch, tmp_path):
    def measure(cache):
        monkeypatch.setenv("RECBENCH_CACHE_DIR", str(tmp_path / cache))
        assert "memory" in ceilings.measure_ceilings(torch.device(device), ["float32"])["rates"]

    measure("first")  # Which loads the libraries' kernels for good.
    if device == "cuda":
        torch.cuda.empty_cache()
        torch._C._host_emptyCache()
    else:  # Training leaves such a hole in the heap. malloc takes the trials' memory from it, and keeps that.
        blocks = [bytearray(2**16) for _ in range(2**12)]
        blocks[:] = [max(blocks, key=lambda block: np.frombuffer(block).ctypes.data)]
        trim_heap()
    resident, reserved = psutil.Process().memory_info().rss, torch.cuda.memory_reserved()
    measure("second")
    assert psutil.Process().memory_info().rss - resident < 2**25
    assert torch.cuda.memory_reserved() == reserved


def test_without_a_profile_the_rows_give_the_phases_and_the_slack(capsys):
    phases = {"forward_ms": 3.0, "backward_ms": 5.0, "optimizer_ms": 1.0}
    Shelf().add("run", rows(10, **phases, gpu_alloc_gib=6.0, gpu_reserved_gib=8.0))
    explained = as_json(capsys, "explain", "run")
    assert [line["name"] for line in explained["breakdown"]][:2] == ["backward", "forward"]
    assert {line["floor_ms"] for line in explained["breakdown"]} == {None}
    assert explained["breakdown"][0]["share"] == pytest.approx(0.5, rel=0.03)
    assert explained["memory"] == [{"name": "tensors", "gib": 6}, {"name": "allocator slack", "gib": 2}]
    assert "run with --profile" in call(capsys, "explain", "run").out


def test_a_trace_without_modules_or_shapes_gives_kinds_and_no_floors(capsys):
    trace = (RECORDED / "healthy.trace.json.gz").read_bytes()
    assert b"Input Dims" not in gzip.decompress(trace)
    Shelf().add("run", pd.read_csv(RECORDED / "healthy.csv"), tags=H100, files={trace_name(0): trace})
    lines = as_json(capsys, "explain", "run")["breakdown"]
    assert "matrix products" in {line["kind"] for line in lines}
    assert {line["floor_ms"] for line in lines} == {None}
    assert "Profile the run again" in call(capsys, "explain", "run").out


@pytest.mark.parametrize("with_ceilings", [True, False])
@pytest.mark.parametrize("name", ["hstu", "dlrm", "kvzch", "torchrec"])
def test_an_h100s_kernels_are_on_named_lines_that_take_longer_than_their_floors(name, with_ceilings, capsys):
    shelve(name, with_ceilings=with_ceilings)
    explained = as_json(capsys, "explain", name)
    kernels = [line for line in explained["breakdown"] if line["kind"]]
    events = json.loads(gzip.decompress((RECORDED / "breakdown" / name / "trace.json.gz").read_bytes()))["traceEvents"]
    total_ms = sum(each["dur"] for each in events if each["cat"] in ("kernel", "gpu_memcpy", "gpu_memset")) / 1000
    assert sum(line["ms_per_step"] for line in kernels) == pytest.approx(total_ms)
    named = [line for line in kernels if line["place"] != "outside any module" and line["kind"] != "other"]
    assert sum(line["ms_per_step"] for line in named) / total_ms == pytest.approx(explained["profile"]["named_share"])
    assert explained["profile"]["named_share"] >= 0.95
    assert [line["name"] for line in kernels if line["beats_ceiling"]] == []
    assert {each["source"] for each in explained["profile"]["ceilings"] if each["name"] == "memory"} == {
        "measured" if with_ceilings else "data sheet"
    }
    shown = call(capsys, "explain", name).out
    assert ("from the data sheet" in shown, "measured on the device" in shown) == (not with_ceilings, with_ceilings)
    if name != "torchrec":  # Whose tensors all fit in the cache.
        assert sum(line["floor_ms"] or 0 for line in kernels) > 0.4 * total_ms


def test_a_graphs_kernels_have_kinds_and_no_floors_and_its_memory_is_one_part(capsys):
    shelve("dlrm-ladder")
    explained = as_json(capsys, "explain", "dlrm-ladder")
    replayed = {line["kind"]: line for line in explained["breakdown"] if line["place"] == "CUDA graph"}
    assert {"matrix products", "elementwise", "lookup", "update", "mapping ids to rows"} < replayed.keys()
    assert {line["floor_ms"] for line in replayed.values()} == {None}
    assert 0.6 < replayed["matrix products"]["backward_ms"] / replayed["matrix products"]["ms_per_step"] < 0.7
    assert lines_of(explained)["optimizer Adagrad: update"]["floor_ms"] > 0
    assert explained["profile"]["named_share"] > 0.95
    reserved = pd.read_csv(RECORDED / "breakdown" / "dlrm-ladder" / "steps.csv").query("not (warmup or traced)")
    assert sum(memory_of(explained).values()) / 2**30 == pytest.approx(reserved["gpu_reserved_gib"].max())
    assert "activations" not in memory_of(explained)
    assert memory_of(explained)["tables"] / 2**30 == pytest.approx(13.9, abs=0.1)  # 29.2M rows of 128 floats.

    call(capsys, "compare", "dlrm-ladder", "--html=report.html")
    assert "GPU allocated" not in Path("report.html").read_text()


def first_lines(shown):
    """The names in the table of the traced step, in its order."""
    rows = shown.partition("by the time that could be gained")[2].splitlines()[3:]
    return [row.partition("  ")[0] for row in rows if not row.startswith("GPU idle")]


def test_dlrms_cross_network_and_kvzchs_unread_gradient_lead(capsys):
    for name in ("dlrm", "kvzch"):
        shelve(name)
    shown = call(capsys, "explain", "dlrm").out
    assert first_lines(shown)[0] == "model.interaction.crossnet: elementwise"
    assert "of it in model.interaction.crossnet. Fusing them" in shown
    assert first_lines(call(capsys, "explain", "kvzch").out)[0].endswith("(50): unread gradient of per-id weights")


def test_hstus_counts_add_up_to_its_formula_and_the_lines_have_their_bounds(capsys):
    for name in ("hstu", "kvzch"):
        shelve(name)
    lines = lines_of(as_json(capsys, "explain", "hstu"))
    steps = pd.read_csv(RECORDED / "breakdown" / "hstu" / "steps.csv").dropna(subset="gpu_busy_ms")
    layers = {line["kind"]: line for line in lines.values() if line["place"] == "model.encoder.layers.*"}
    counted_flops = layers["attention"]["flops"] + layers["matrix products"]["flops"]
    assert counted_flops == pytest.approx(steps["flops"].iloc[-2], rel=0.005)
    assert [layers[kind]["bound"] for kind in ("attention", "SiLU")] == ["compute", "memory"]
    transfers = lines_of(as_json(capsys, "explain", "kvzch"))["table large: row transfers"]
    assert transfers["bound"] == "bus"
    assert transfers["gain_ms"] < transfers["ms_per_step"] / 10  # The prefetch hides them.


def test_a_step_that_the_host_bounds_says_so_first(capsys):
    shelve("torchrec")
    shelve("kvzch", change=lambda frame: frame.assign(step_ms=frame["step_ms"] * np.where(frame["traced"], 1, 1.5)))
    profile = as_json(capsys, "explain", "torchrec")["profile"]
    assert profile["idle_share"] > 0.8
    sentence = call(capsys, "explain", "torchrec").out.splitlines()[1]
    assert sentence.startswith(f"The host bounds this step. It makes {profile['launches']:.0f} launches")
    assert f"idle for {profile['idle_share']:.0%}" in sentence
    # Its untraced steps are longer, but its trace has no gaps.
    assert as_json(capsys, "explain", "kvzch")["profile"]["host_bound"] is False


def test_a_higher_clock_in_the_traced_steps_is_no_idle_time(capsys):
    def throttled(frame):
        return frame.assign(gpu_clock_mhz=np.where(frame["traced"], 2000, 1000))

    shelve("dlrm", change=lambda frame: frame.assign(gpu_clock_mhz=2000))
    shelve("dlrm", "throttled", change=throttled)
    assert as_json(capsys, "explain", "dlrm")["profile"]["idle_share"] > 0.1
    assert as_json(capsys, "explain", "throttled")["profile"]["idle_share"] == 0


def test_the_report_has_the_lines_of_each_profiled_variant(capsys):
    shelve("dlrm")
    shelve("torchrec", HOSTILE)
    call(capsys, "compare", "study", "--html=report.html")
    page = Path("report.html").read_text()
    assert "model.interaction.crossnet: elementwise" in page
    assert "The host bounds this step." in page
    assert page.count("by module, table and kernel") == 2
    assert "<img src=x" not in page


def test_against_a_baseline_the_two_are_side_by_side(capsys):
    shelve("dlrm")
    shelve("kvzch")
    explained = as_json(capsys, "explain", "kvzch", "--against=dlrm")
    assert explained["baseline"]["breakdown"] == as_json(capsys, "explain", "dlrm")["breakdown"]
    shown = [line.split() for line in call(capsys, "explain", "kvzch", "--against=dlrm").out.splitlines()]
    ms = lines_of(explained["baseline"])["model.interaction.crossnet: elementwise"]["ms_per_step"]
    assert ["model.interaction.crossnet:", "elementwise", f"{ms:.2f}", "-", f"{-ms:.2f}"] in shown
    before, after = (memory_of(each)["tables"] / 2**30 for each in (explained["baseline"], explained))
    assert ["tables", f"{before:.2f}", f"{after:.2f}", f"{after - before:+.2f}"] in shown

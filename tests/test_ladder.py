"""Variants that need more than the machine has or run out of memory, and the ladder that shows them."""

import json
import re
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from helpers import artifact, fit, recbench, stored_rows, stored_runs
from lightning.pytorch import Callback
from made_up import HOSTILE, Shelf, as_json, call, taking
from torch.nn.utils import parameters_to_vector

from recbench.columns import known_column, split_statistic
from recbench.errors import UsageError
from recbench.runner import experiment, worker
from recbench.runner.config import merge
from recbench.runner.experiment import Resources
from recbench.training.cli import DryRun

BF16_ERROR = torch.finfo(torch.bfloat16).eps
MOVEMENT_ERROR = 0.15  # Three times the distance between training in bf16 and in float32.
# A few batches, replayed, so that the loss falls. Adam would blow rounding in small gradients up to whole steps.
LEARNING = {
    "model": {"network.dropout": 0, "optimizer": {"name": "sgd", "lr": 5}, "table_optimizer.name": "sgd"},
    "data": {"workers": 0, "pool": 2, "batches": 8},
    "perf.warmup_steps": 2,
}
CUDA_OOM = "Rank 0 failed first: it raised OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
NEEDY = """
variants:
  a: {x: 1}
  b: {extends: a, needs: {gpu: true}, fused: true}
  c: {extends: b, needs.ranks: 2, balanced: true}
  d: {extends: c, needs: {ranks_multiple_of: 2}, split: true}
  e: {extends: d, x: 2}
"""


def load(text):
    Path("mine.yaml").write_text(text)
    return experiment.load(Path("mine.yaml"))


@pytest.mark.parametrize(
    ("resources", "skipped", "kept"),
    [
        (Resources(4, on_gpu=True), "", ["fused", "balanced", "split"]),
        (Resources(3, on_gpu=True), "d", ["fused", "balanced"]),
        (Resources(1, on_gpu=True), "cd", ["fused"]),
        (Resources(2, on_gpu=False), "b", ["balanced", "split"]),
    ],
)
def test_later_rungs_go_on_without_the_overrides_of_a_skipped_one(resources, skipped, kept):
    fitted = load(NEEDY).without_unrunnable(["e"], "full", [], lambda _: resources)
    assert list(fitted.skipped) == list(skipped)
    assert fitted.config("e", "full", []) == {"x": 2} | dict.fromkeys(kept, True)


def test_fp8_is_skipped_on_a_gpu_without_it():
    def skipped(resources):
        return (
            load("variants: {a: {needs: {fp8: true}}}")
            .without_unrunnable(["a"], "full", [], lambda _: resources)
            .skipped
        )

    assert skipped(Resources(1, on_gpu=True, has_fp8=lambda: True)) == {}
    assert skipped(Resources(1, on_gpu=True, has_fp8=lambda: None)) == {"a": "needs a newer build, with FP8"}
    assert skipped(Resources(1, on_gpu=True)) == {"a": "needs a GPU with FP8, which is Ada, Hopper or newer"}
    assert skipped(Resources(1, on_gpu=False)) == {"a": "needs a GPU, and would run on the CPU"}


def test_a_variant_is_judged_by_its_own_ranks_and_one_without_the_size_keeps_its_overrides():
    def resources(config):
        Path("config.yaml").write_text(yaml.safe_dump(config))
        return Resources(*worker.resources(Path("config.yaml")))

    loaded = load("""
        base: {trainer: {accelerator: cpu}}
        variants:
          big: {sizes: [full], x: 1}
          heir: {extends: big, needs: {ranks: 2}}
          more: {extends: heir, needs: {ranks: 2}, trainer.devices: 2}
        grid: {y: [5]}
    """)
    fitted = loaded.without_unrunnable(list(loaded.variants), "small", [], resources)
    assert fitted.skipped == {"big+y=5": "has no small size", "heir+y=5": "needs at least 2 ranks, and would have 1"}
    assert fitted.config("more+y=5", "small", []) == {"trainer": {"accelerator": "cpu", "devices": 2}, "x": 1, "y": 5}


@pytest.mark.parametrize(
    ("needs", "message"),
    [
        ("gpu", "needs must be a mapping"),
        ("{rank: 2}", "Unknown key 'rank' under variants.a.needs. Did you mean 'ranks'"),
        ("{ranks: 0}", "needs.ranks must be a whole number of at least 1, not 0"),
        ("{ranks: 2+}", "needs.ranks must be a whole number"),
        ("{ranks_multiple_of: true}", "needs.ranks_multiple_of must be a whole number"),
        ("{gpu: 2}", "needs.gpu must be true or false"),
        ("{fp8: e4m3}", "needs.fp8 must be true or false"),
    ],
)
def test_bad_needs_are_refused(needs, message):
    with pytest.raises(UsageError, match=message):
        load(f"variants: {{a: {{needs: {needs}}}}}")


def test_the_ladder_keeps_skipped_and_out_of_memory_rungs_in_their_places(empty_store, capsys):
    def rung(ms, extends=None, **settings):
        tags = {"recbench.failure": CUDA_OOM} if settings else {}
        metrics = {"tflops": 4000 / ms, "mfu": 4 / ms}
        tags |= {"recbench.extends": extends} if extends else {}
        return taking(ms, {"gpu_alloc_gib": ms / 10}, tags=tags, metrics=metrics, **settings)

    skipped = [{"name": HOSTILE, "reason": "needs at least 2 ranks, and would have 1", "extends": "b", "position": 2}]
    rungs = {"a": rung(40), "b": rung(10, "a"), "c": rung(5, "b", status="FAILED"), "d": rung(20, "c")}
    Shelf().study(rungs, files={"skipped.json": {"variants": skipped}})

    found = as_json(capsys, "compare", "study")
    assert [(each["name"], each["state"], each.get("baseline"), each.get("verdict")) for each in found["ladder"]] == [
        ("a", "ran", None, None),
        ("b", "ran", "a", "faster"),
        (HOSTILE, "skipped", None, None),
        ("c", "out of memory", None, None),
        ("d", "ran", "b", "slower"),
    ]
    assert [found["ladder"][1][name] for name in ("tflops", "mfu", "gpu_alloc_gib")] == pytest.approx([400, 0.4, 1])
    for flags in ([], ["--markdown"], ["--html=report.html"]):
        printed = call(capsys, "compare", "study", *flags).out
        assert "1 slower, 1 faster, 1 out of memory, 1 skipped" in printed
        assert "skipped: needs at least 2 ranks" in printed
    assert ",skipped,," in call(capsys, "compare", "study", "--csv").out
    ladder = re.search(r'<section class="ladder">.*?</section>', Path("report.html").read_text(), re.DOTALL)[0]
    assert re.findall(r"width: ([\d.]+)%", ladder)[:4] == ["25.0", "100.0", "100.0", "25.0"]
    assert "<img" not in ladder
    assert ladder.index("&lt;img src=x") < ladder.index("out of memory")


def test_variants_that_branch_are_no_ladder_but_list_the_skipped(empty_store, capsys):
    heir = taking(10, tags={"recbench.extends": "a"})
    skipped = [{"name": "big", "reason": "has no small size", "extends": None, "position": 3}]
    Shelf().study({"a": taking(10), "b": heir, "c": heir}, repeats=1, files={"skipped.json": {"variants": skipped}})
    assert as_json(capsys, "compare", "study")["ladder"] == []
    assert re.search(r"big +It has no small size", call(capsys, "compare", "study").out)


def test_variations_of_the_last_rung_are_no_rungs(empty_store, capsys):
    parents = {"b": "a", "c": "b", "c1": "c", "c2": "c"}
    heirs = {name: taking(10, tags={"recbench.extends": parent}) for name, parent in parents.items()}
    Shelf().study({"a": taking(10), **heirs}, repeats=1)
    assert [each["name"] for each in as_json(capsys, "compare", "study")["ladder"]] == ["a", "b", "c"]


@pytest.mark.slow
def test_a_study_goes_on_past_a_variant_that_runs_out_of_memory(capsys):
    Path("greedy.py").write_text(
        "import torch\nfrom lightning.pytorch import Callback\n\n"
        "class Greedy(Callback):\n"
        "    def on_train_batch_end(self, trainer, module, *_):\n"
        "        torch.empty(2**48, device=module.device)\n"
    )
    smoke = experiment.load(experiment.find("smoke"))
    variants = {
        "first": {},
        "second": {"extends": "first"},
        "pair": {"extends": "second", "needs": {"ranks": 2}, "trainer.strategy.tensor_parallel.size": 2},
        "greedy": {"extends": "pair", "trainer.callbacks": [{"class_path": "greedy.Greedy"}]},
        "last": {"extends": "greedy", "trainer.callbacks": []},
    }
    base = smoke.config("hstu-ranking", "small", [{"trainer.devices": 1, "data.batches": 8, "perf.warmup_steps": 2}])
    Path("mine.yaml").write_text(yaml.safe_dump({"base": base, "variants": variants}, sort_keys=False))
    printed, progress = recbench("run", "mine.yaml", status=1)
    assert "pair: skipped. It needs at least 2 ranks, and would have 1." in progress
    assert re.search(r"^greedy .* out of memory", printed, re.MULTILINE)
    assert "greedy: 1 of 1 out of memory." in printed
    # Which columns fit in the table, and whether a change is in percent, depend on the times.
    last = as_json(capsys, "compare", "mine")["ladder"][-1]
    assert (last["name"], last["state"], last["baseline"]) == ("last", "ran", "second")
    assert re.search(r"^last .*\d[%×]", printed, re.MULTILINE)
    page = artifact(stored_runs("mine")[0], "report.html").read_text()
    assert page.index("skipped: needs at least 2 ranks") < page.index('bad">out of memory')
    assert "Skipped: pair needs at least 2 ranks" in recbench("run", "mine.yaml", "--dry-run")[0]


class Movement(Callback):
    """How training has changed the layers' weights, which shows a wrong kernel long before the loss does."""

    def on_train_start(self, trainer, module):
        self.first = self.weights(module)

    def on_train_end(self, trainer, module):
        self.change = self.weights(module) - self.first

    def weights(self, module):
        return parameters_to_vector(module.recommender.model.encoder.layers.parameters()).detach()


@pytest.mark.slow
def test_every_rung_trains_to_the_same_loss_on_one_device(device):
    size, ladder = "full" if device == "cuda" else "small", experiment.load(experiment.find("hstu-ladder"))
    modest = {
        "trainer": {"devices": 1, "precision": "bf16-mixed"},
        "model.network": {"layers": 2, "width": 128, "heads": 2, "head_dim": 256 if device == "cuda" else 32},
        "model.tables": {"item.rows_per_rank": 100_000, "user.rows_per_rank": 100_000},
        "data": {"batch_size": 8, "lengths.max": 300 if device == "cuda" else 40},
    }
    ladder = ladder.without_unrunnable(list(ladder.variants), size, [], lambda _: Resources(1, on_gpu=device == "cuda"))

    def train(rung, *overrides):
        Path("config.yaml").write_text(yaml.safe_dump(ladder.config(rung, size, [LEARNING, modest, *overrides])))
        built, moved = DryRun(["fit", "--config=config.yaml"]), Movement()
        return fit(built.model, built.datamodule, device, [moved], precision="bf16-mixed")[1], moved.change

    first, *rungs = (name for name in ladder.variants if name not in ladder.skipped)
    assert len(rungs) == 5 + (device == "cuda")
    losses, change = train(first)
    for rung in rungs:
        own_losses, own_change = train(rung)
        assert own_losses == pytest.approx(losses, rel=BF16_ERROR), rung
        assert (own_change - change).norm() < MOVEMENT_ERROR * change.norm(), rung
    _, windowed = train(rungs[-1], {"model.network.window": 8})
    assert (windowed - change).norm() > MOVEMENT_ERROR * change.norm()


@pytest.mark.slow
def test_every_rung_trains_to_the_same_loss_on_two_ranks():
    content = yaml.safe_load(experiment.find("hstu-ladder").read_text())
    content["small"] = merge(content["small"], LEARNING, {"data.lengths.max": 24})
    Path("ladder.yaml").write_text(yaml.safe_dump(content, sort_keys=False))
    recbench("run", "ladder.yaml", "--size=small", "--repeats=1")
    runs = {run.info.run_name: run for run in stored_runs("ladder")}
    assert len(runs) == 8
    kernels = json.loads(artifact(runs["tensor-parallel"], "kernels.json").read_text())
    assert {"ops": "PlainOps", "recompute": "selective", "pipeline": "prefetch"}.items() <= kernels.items()
    assert stored_rows(runs["baseline"])["table/item/capacity"].tolist() == [50_000] * 2 * 8
    logged = {key.removeprefix("step/") for run in runs.values() for key in run.data.metrics}
    assert {"imbalance_after", "comm_wait_ms", "plan/ms"} <= logged
    assert [key for key in logged if not known_column(split_statistic(key)[0])] == []
    losses = {name: stored_rows(run).groupby("step")["loss"].mean().tolist() for name, run in runs.items()}
    assert losses["baseline"][-1] < 0.999 * losses["baseline"][0]
    for rung, own in losses.items():
        assert own == pytest.approx(losses["baseline"], rel=1e-5), rung  # The small size trains in float32.


@pytest.mark.slow
def test_every_rung_of_dlrmv4_trains_to_the_same_loss(device):
    ladder, size = experiment.load(experiment.find("dlrmv4")), "full" if device == "cuda" else "small"
    ladder = ladder.without_unrunnable(list(ladder.variants), size, [], lambda _: Resources(1, device == "cuda"))
    modest = {
        "trainer.devices": 1,
        "model": {"network.input_dropout": 0, "optimizer.lr": 0.1, "schedule.warmup_steps": 0},
        "data": {"batch_size": 16, "batches": 6, "lengths": {"max": 40, "median": 20}, "items.max": 9999},
    }
    modest["data"] |= {"albums": 3600, "artists": 1400, "users": 1000}

    def train(rung):
        Path("config.yaml").write_text(yaml.safe_dump(ladder.config(rung, size, [LEARNING, modest])))
        built = DryRun(["fit", "--config=config.yaml"])
        return fit(built.model, built.datamodule, device)[1]

    first, *others = (train(name) for name in ladder.variants if name not in ladder.skipped)
    assert len(others) == 5 + (device == "cuda")
    assert first[-2] < 0.9 * first[0]
    for losses in others:
        assert losses == pytest.approx(first, rel=1e-2 if device == "cuda" else 1e-4)


@pytest.mark.slow
def test_every_rung_of_dlrm_but_the_stale_one_follows_the_first(device, monkeypatch):
    """The tables learn the pool by heart, so the losses depend on their updates too."""
    ladder, steps = experiment.load(experiment.find("dlrm-ladder")), 200 if device == "cuda" else 24
    ladder = ladder.without_unrunnable(list(ladder.variants), "small", [], lambda _: Resources(1, device == "cuda"))
    learning = {"data": {"batches": steps, "pool": 8}, "model": {"optimizer.lr": 0.001, "table_optimizer.lr": 0.002}}
    learning["trainer.accelerator"] = device
    if device == "cpu":  # Inductor's C++ would take a minute.
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="aot_eager"))

    def train(rung, *overrides):
        Path("config.yaml").write_text(yaml.safe_dump(ladder.config(rung, "small", [learning, *overrides])))
        built = DryRun(["fit", "--config=config.yaml"])
        return np.array(fit(built.model, built.datamodule, device, precision="bf16-mixed")[1])

    first, *rungs = (name for name in ladder.variants if name not in (*ladder.skipped, "semi-sync", "fresh-batches"))
    losses = train(first)
    errors = {rung: np.abs(train(rung) - losses).max() for rung in rungs}
    untrained_tables = np.abs(train(first, {"model.table_optimizer.lr": 0}) - losses).max()
    print(losses[[0, -1]], errors, untrained_tables)
    assert len(errors) == 4 + (device == "cuda")
    assert max(errors.values()) < min(0.02 * losses[0], untrained_tables / 5)

from pathlib import Path

import pytest
import yaml

from recbench.errors import UsageError
from recbench.install.builds import find_mismatch
from recbench.runner import experiment
from recbench.runner.config import as_file, merge, parse_settings
from recbench.runner.forkserver_client import PythonEnv
from recbench.training.cli import DryRun


def load(text):
    Path("mine.yaml").write_text(text)
    return experiment.load(experiment.find("mine.yaml"))


def dry_run(name, variant, *overrides, flags=()):
    config = experiment.load(experiment.find(name)).config(
        variant, "small", [{"trainer.accelerator": "cpu"}, *overrides]
    )
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return DryRun(["fit", "--config=config.yaml", *flags])


@pytest.mark.parametrize(
    "override",
    [
        {"model.size.x": 9},
        {"model.init_args.size.x": 9},
        {"model": {"size": {"x": 9}}},
        {"model": {"init_args": {"size.x": 9}, "class_path": "A"}},
    ],
)
def test_overrides_may_be_dotted_or_nested(override):
    base = {"model": {"class_path": "pkg.A", "init_args": {"size": {"x": 1, "y": 2}}}}
    assert merge(base, override)["model"]["init_args"] == {"size": {"x": 9, "y": 2}}
    assert base["model"]["init_args"]["size"]["x"] == 1


def test_another_class_starts_afresh_and_tags_keep_their_dots():
    base = {"model": {"class_path": "A", "x": 1}, "perf": {"tags": {"a.b": "1"}}}
    assert merge(base, {"model": {"y": 2, "class_path": "B"}, "perf.tags.c.d": "2"}) == {
        "model": {"class_path": "B", "init_args": {"y": 2}},
        "perf": {"tags": {"a.b": "1", "c.d": "2"}},
    }


def test_a_class_named_alone_keeps_the_arguments():
    swapped = merge({"model": {"class_path": "A", "x": 1}}, {"model.class_path": "B"})
    assert swapped == {"model": {"class_path": "B", "init_args": {"x": 1}}}


def test_layers_apply_as_base_small_ancestors_variant_command_line():
    loaded = load("""
        base: {a: 0, b: 0, c: 0, d: 0, e: 0}
        small: {b: 1, c: 1, d: 1, e: 1}
        variants:
          on: {extends: "off", d: 3, e: 3}
          off: {c: 2, d: 2, e: 2}
    """)
    assert loaded.config("on", "small", [{"e": 4}]) == {"a": 0, "b": 1, "c": 2, "d": 3, "e": 4}
    assert loaded.config("off", "full", [])["b"] == 0


def test_a_number_may_have_an_exponent():
    loaded = load("""
        threshold: 1e-2
        repeats: 1E1
        base: {share: 1e0, rows: 2.5e6, name: "1e3x", env: {EPS: 1e-8}}
        variants: {1e3: {needs: {ranks: 2e1}}, heir: {extends: 1e3}}
        grid: {lr: [-.5e-3]}
    """)
    assert (loaded.threshold, loaded.repeats, loaded.variants["1e3+lr=-.5e-3"].needs.ranks) == (0.01, 10, 20)
    config = loaded.config("heir+lr=-.5e-3", "full", parse_settings(["size=1e3"]))
    assert PythonEnv.take_from(config).changes == (("EPS", "1e-8"),)
    assert config == {"share": 1, "rows": 2_500_000, "name": "1e3x", "lr": -0.0005, "size": 1000}
    with as_file(config) as file:
        assert file.read_text() == "share: 1.0\nrows: 2500000\nname: 1e3x\nlr: -0.0005\nsize: 1000\n"
    with pytest.raises(UsageError, match="repeats must be a whole number, not '1e-1'"):
        load("repeats: 1e-1")


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--seed_everything=-1", "seed_everything must be a whole number from 0 to 4294967295, not -1"),
        ("--seed_everything=4294967296", "seed_everything must be a whole number from 0 to 4294967295"),
        ("--seed_everything=true", "PL_GLOBAL_SEED must be a whole number from 0"),
        ("--data.seed=-1", "seed must be at least 0"),
        ("--data.batch_size=0", "batch_size must be at least 1"),
        ("--data.batch_size=2.5", "data.batch_size: Expected a int"),
        (f"--data.batch_size={10**13}", "data.batch_size is 10+, but a sample takes .* hold at most"),
        (f"--data.batch_size={10**30}", "data.batch_size is 10+, but a sample takes .* hold at most"),
    ],
)
@pytest.mark.parametrize("variant", ["dlrm", "hstu-ranking"])
def test_an_impossible_seed_or_batch_size_is_refused(variant, flag, message, monkeypatch):
    monkeypatch.setenv("PL_GLOBAL_SEED", "-1")
    with pytest.raises(UsageError, match=message):
        dry_run("smoke", variant, flags=[flag])


@pytest.mark.parametrize(("name", "variant", "most"), [("criteo", "dlrm", 32), ("movielens", "hstu", 10)])
def test_a_batch_cannot_be_larger_than_the_data(name, variant, most):
    lines = [f"{row % 10},i{row % 7},{row},{row % 2}\n" for row in range(40)]
    Path("log.csv").write_text("".join(["user,item,time,label\n", *lines]))
    dry_run(name, variant, {"data.path": "log.csv", "data.batch_size": most})
    with pytest.warns(UserWarning, match=f"data.batch_size is {most + 1}, but there are only {most} "):
        dry_run(name, variant, {"data.path": "log.csv", "data.batch_size": most + 1})


def test_a_grid_expands_every_variant():
    loaded = load("{variants: {a: , b: {extends: a, z: 1}}, grid: {data.size: [1, 2], y: [p]}}")
    assert list(loaded.variants) == ["a+size=1+y=p", "a+size=2+y=p", "b+size=1+y=p", "b+size=2+y=p"]
    assert loaded.variants["b+size=2+y=p"].extends == "a+size=2+y=p"
    assert loaded.config("b+size=2+y=p", "full", []) == {"z": 1, "data": {"size": 2}, "y": "p"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "is empty"),
        ("[a]", "must be a mapping"),
        ("varients: {}", "Unknown key 'varients'. Did you mean 'variants'"),
        ("repeats: many", "repeats must be a whole number"),
        ("repeats: 0", "at least 1"),
        ("threshold: 5", "such as 0.05 for 5%"),
        ("threshold: 5%", "threshold must be a number"),
        ("variants:\n  a: {}\n  a: {}", "line 3: the key 'a' is repeated"),
        ("variants: {a: 3}", "variants.a must be a mapping"),
        ("variants: {base: , b: {extends: bsae}}", "Did you mean 'base'"),
        ("variants: {a: {extends: b}, b: {extends: a}}", "circle: a > b > a"),
        ("variants: {a: {sizes: full}}", "variants.a.sizes must be a list"),
        ("variants: {a: {small: 3}}", "variants.a.small must be a mapping"),
        ("grid: {x: 3}", "grid.x must be a list"),
        ("base:\n\ttrainer: {}", "line 2.*Replace the tabs"),
        ("repeats:\xa03\nbase: {}", "line 2.*non-breaking spaces"),
        ("base: &loop {a: *loop}", "line 1: .*recursive"),
    ],
)
def test_a_broken_experiment_file_is_refused(text, message):
    with pytest.raises(UsageError, match=f"mine.yaml.*{message}"):
        load(text)


@pytest.mark.parametrize("name", ["hstu", "dlrm", "movielens"])
def test_shipped_experiments_can_be_built(name):
    Path("log.csv").write_text("user,item,time\n" + "".join(f"{user},1,1\n{user},2,2\n" for user in range(64)))
    pipelines = {"sparse-dist": "sparse_dist", "fixed-length": "prefetch", "fixed-length-recompute": "prefetch"}
    for variant in experiment.load(experiment.find(name)).variants.keys() - {"fixed-length-fp8"}:  # It needs a GPU.
        cli = dry_run(name, variant, {"data.path": "log.csv"} if name == "movielens" else {})
        assert cli.model.pipeline_name == pipelines.get(variant, "base")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ({"trainer.strategy.tensor_parallel.size": 3, "trainer.devices": 6}, "divide the 2 heads. Choose from: 1, 2 "),
        ({"trainer.strategy.context_parallel.size": 4, "trainer.devices": 2}, "the 2 rank.*product from: 1, 2"),
        ({"trainer.strategy.context_parallel": {"size": 2, "backward": "2x2"}}, "backward is '2x2'.*from: 1x2, 2x1"),
        ({"trainer.strategy.tensor_parallel.sequence": True}, "Raise tensor_parallel.size"),
        ({"trainer.strategy.tensor_parallel.sise": 2}, "Did you mean 'tensor_parallel.size'"),
        ({"trainer.strategy.context_parallel.size": 2, "model.attention": "ReferenceAttention"}, "no `blocks` method"),
        ({"trainer.strategy.tensor_parallel": 2}, "as in tensor_parallel.size=2"),
        ({"trainer.strategy.ranks_per_gpu": 2}, "no GPU to share"),
        ({"model.tables.item.sharding": "table_row_wise"}, "table_wise.*row_wise.*column_wise.*data_parallel"),
        ({"model.pipline": "base"}, "'pipline' under model. Did you mean 'pipeline'"),
        ({"model.network.layrs": 1}, "Did you mean 'network.layers'"),
        ({"model.tables.item.dynamc": True}, "Did you mean 'dynamic'"),
        ({"model.tables.itme.dim": 8}, "matches no feature.*Did you mean 'item'"),
        ({"trainer.max_step": 3}, "Did you mean 'trainer.max_steps'"),
        ({"model.class_path": "HSTURankin"}, "Did you mean 'HSTURanking'"),
        ({"model.network.layers": "two"}, "model.network.layers: Expected.*int.*two"),
        ({"model.pipeline": "fast"}, "model.pipeline.*sparse_dist"),
        ({"model.attention": "TritonAttention"}, "needs a CUDA device"),
        ({"model.tables.item.placement": "cached"}, "Set one of cache_rows and cache_share"),
        ({"model.tables.item.cache_rows": 9}, "Set placement to cached"),
        ({"model.tables.item": {"placement": "cached", "cache_share": 10}}, "at most 1, not 10"),
        ({"model.tables.item.eviction": "Frequency"}, "are for dynamic tables"),
        ({"model.tables.item.eviction": "Frequncy"}, "Did you mean 'Frequency'"),
        ({"model.tables.item.eviction": {"class_path": "TimeToLive", "ttl": 0}}, "ttl must be at least 1"),
        ({"model.tables.item": {"dynamic": True, "rows": 9, "prefill": 10}}, "more than rows"),
        ({"model.tables.item": {"placement": "host", "sharding": "data_parallel"}}, "Choose another sharding"),
        ({"model.tables.item": {"placement": "host", "rows": 10**11}}, "in host memory.*model.tables.item.rows"),
        ({"model.tables.action.sharding": "row_wise", "trainer.devices": 5}, "8 rows are too few"),
        ({"model.tables.item.dim": 30}, "multiple of 4"),
        ({"model.tables.item.dim": 64}, "item has 64, action has 32"),
        ({"model.tables.item.rows": 10}, "10 rows, but 'item' has 50,000 possible ids"),
        ({"model.tables.item.dynamic": True}, "needs a capacity"),
        ({"model.tables.item.rows": 10**11}, "do not fit"),
        ({"data.items.max": 2**62}, "Set model.tables.item.dynamic"),
        ({"data.context.city": {"max": 9}}, "'city' has no table"),
        ({"data.pool": 2, "data.workers": 2}, "workers would only idle"),
        ({"data": {"class_path": "InteractionLog", "batch_size": 4}}, "DATA=PATH"),
        (
            {"data": {"class_path": "InteractionLog", "batch_size": 4, "path": "gone.csv"}},
            "gone.csv: No such file",
        ),
        ({"model": {"class_path": "DLRM", "tables": {}}}, "DLRM needs data with a ClickSchema"),
        ({"trainer.accumulate_grad_batches": 0}, "accumulate_grad_batches must be at least 1"),
        ({"trainer.gradient_clip_val": -1}, "gradient_clip_val"),
        ({"trainer.precision": "bf16-true"}, "bf16-mixed"),
        ({"trainer.precision": "16-mixed"}, "bf16-mixed"),
        ({"trainer.val_check_interval": 51}, "an epoch has 50 batches"),
        ({"trainer.limit_train_batches": 0.01}, "no batch to train on"),
        ({"trainer.sync_batchnorm": True}, "sync_batchnorm"),
        ({"trainer.callbacks": [{"class_path": "EarlyStopping", "init_args": {"monitor": "train/loss"}}]}, "val/"),
        ({"trainer.strategy.process_group_backend": "nccl"}, "NCCL needs GPUs"),
        ({"trainer.strategy.ddp_comm_hook": "print"}, "Unknown key 'ddp_comm_hook'"),
        ({"trainer.strategy": "ddp"}, "ShardedStrategy"),
        ({"ckpt_path": "nowhere"}, "nowhere is not a checkpoint"),
    ],
)
def test_a_bad_config_is_refused_before_training(override, message):
    with pytest.raises(UsageError, match=message) as refusal:
        dry_run("smoke", "hstu-ranking", override)
    assert "\n" not in str(refusal.value)


def test_an_eviction_policy_is_plugged_in_by_class_path():
    policy = {"class_path": "recbench.embeddings.Frequency", "half_life": 7}
    cli = dry_run("smoke", "hstu-ranking-dynamic", {"model.tables.item.eviction": policy})
    assert cli.model.tables["item"].eviction.half_life == 7


def test_a_variant_has_its_own_small_overrides_and_sizes():
    loaded = load("variants: {a: {x: 1, small: {x: 2, y: 2}, sizes: [full]}, b: {extends: a, y: 3}}")
    assert [loaded.config("b", size, []) for size in ("full", "small")] == [{"x": 1, "y": 3}, {"x": 2, "y": 3}]
    assert [variant.needs.sizes for variant in loaded.variants.values()] == [("full",), ("small", "full")]


def test_flags_reach_into_tables_and_distributions():
    flags = ["--model.tables.item.dynamic=true", "--model.tables.item.rows=999", "--data.items.max=77"]
    cli = dry_run("smoke", "hstu-ranking", flags=flags)
    assert (
        cli.model.tables["item"].rows,
        cli.model.tables["item"].dim,
        cli.datamodule.schema.item_count,
    ) == (999, 32, 78)


@pytest.mark.parametrize(
    ("torch", "fbgemm", "has_driver", "problem"),
    [
        ("2.13.0+cpu", {"fbgemm-gpu-cpu": "1.8.0"}, False, None),
        ("2.11.0+cu130", {"fbgemm-gpu": "1.6.0"}, True, None),
        ("2.13.0", {"fbgemm-gpu-cpu": "1.6.0"}, False, "needs FBGEMM 1.8, but 1.6.0"),
        ("2.13.0", {"fbgemm-gpu": "1.8.0"}, False, "no NVIDIA driver"),
        ("2.13.0+cpu", {"fbgemm-gpu": "1.8.0"}, True, "has no CUDA"),
        ("2.13.0", {"fbgemm-gpu": "1.8.0", "fbgemm-gpu-cpu": "1.8.0"}, False, "both installed"),
        ("2.13.0", {}, False, "not installed"),
    ],
)
def test_mismatched_builds_are_named_with_their_fix(torch, fbgemm, has_driver, problem):
    found = find_mismatch({"torch": torch, "torchrec": "1.8.0", **fbgemm}, has_driver)
    assert found is None if problem is None else problem in found and found.endswith("'fbgemm-gpu-cpu==1.8.*'")

"""The manual's examples work as they are written."""

import re
from pathlib import Path

import yaml
from helpers import ROOT, recbench, stored_runs
from stores import held_ids, make_store, request

from recbench.runner import experiment
from recbench.training.cli import DryRun


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def test_the_example_experiment_can_be_built():
    Path("example.yaml").write_text(example("experiments.md", "yaml"))
    config = experiment.load(Path("example.yaml")).config("window-sdd+batch_size=16", "small", [])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    cli = DryRun(["fit", "--config=config.yaml"])
    assert (cli.model.network.window, cli.model.pipeline_name, cli.datamodule.batch_size) == (32, "sparse_dist", 16)


def test_the_example_model_trains_on_the_example_features_and_tables():
    Path("mine.py").write_text(example("models.md", "python"))
    model = {"class_path": "mine.Logistic", **yaml.safe_load(example("embeddings.md", "yaml"))}
    data = {
        "class_path": "SyntheticClicks",
        "batch_size": 8,
        "batches": 7,
        **yaml.safe_load(example("workloads.md", "yaml")),
    }
    base = {"trainer": {"max_epochs": 1, "devices": 1, "enable_checkpointing": False}, "model": model, "data": data}
    Path("own.yaml").write_text(yaml.safe_dump({"base": base}))
    recbench("run", "own.yaml", "--set=model.tables.plain.dim=4", "--set=model.tables.price.dim=4")
    (run,) = stored_runs("own")
    assert run.data.metrics["flops.mean"] == 6 * 8 * (13 + 50 * 4 + 128)


def test_the_example_eviction_policy_evicts_the_first_in():
    exec(example("embeddings.md", "python"), defined := {})
    store = make_store(tables="a", rows=3, eviction=defined["FirstInFirstOut"]())
    for ids in ([1], [2], [3], [1], [4]):
        store.train(request(store, [ids]))
    assert set(held_ids(store)) == {2, 3, 4}

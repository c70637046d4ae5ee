"""The manual's examples work as they are written."""

import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import yaml
from helpers import ROOT, artifact, child_environment, recbench, stored_runs
from stores import held_ids, make_store, request

from recbench.cli.main import build_parser
from recbench.runner import experiment
from recbench.runner.config import parse_settings
from recbench.training.cli import DryRun

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)[1]


def commands(page):
    """The words of each command for Python or recbench, with `make experiment` as the `recbench run` that it is."""
    for block in re.findall(r"```(?:sh|console)\n(.*?)```", page.read_text(), re.DOTALL):
        for line in block.splitlines():
            words = shlex.split(re.sub(r"^\$ |\.venv/bin/| \[.*\]", "", line), comments=True)
            if words[:2] == ["make", "experiment"]:
                given = dict(word.split("=", 1) for word in words[2:])
                data = ["--data", given["DATA"]] if "DATA" in given else []
                yield ["recbench", "run", given.get("NAME", "smoke"), *data, *shlex.split(given.get("ARGS", ""))]
            elif words[:1] in (["recbench"], ["python"]):
                yield words


def run_examples(page, shortening=(), without=()):
    """Returns what each printed."""
    printed = []
    for program, *words in commands(ROOT / "docs" / page):
        if program == "python":
            subprocess.run([sys.executable, *words], env=child_environment(), check=True)
        elif not any(part in word for part in without for word in words):
            printed.append(recbench(*words, *(shortening if words[0] == "run" else ()))[0])
    return printed


@each_page
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", linked.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]


def test_every_page_and_experiment_is_listed():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text() for page in PAGES[1:])
    listed = (ROOT / "docs/experiments.md").read_text()
    assert all(f"`{file.stem}`" in listed for file in (ROOT / "experiments").glob("*.yaml"))


def test_commands_parse_and_name_experiments_that_exist():
    shown = [words[1:] for page in PAGES for words in commands(page) if words[0] == "recbench" and words[1] != "fit"]
    assert len(shown) > 25
    for args in map(build_parser().parse_args, shown):
        if args.command in ("run", "plan") and not args.experiment.endswith(".yaml"):
            named = experiment.load(experiment.find(args.experiment))
            assert named.config(args.variant or next(iter(named.variants)), "small", parse_settings(args.set))


def test_the_example_experiment_can_be_built():
    Path("example.yaml").write_text(example("experiments.md", "yaml"))
    config = experiment.load(Path("example.yaml")).config("window-sdd+batch_size=16", "small", [])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    cli = DryRun(["fit", "--config=config.yaml"])
    assert (cli.model.network.window, cli.model.pipeline_name, cli.datamodule.batch_size) == (32, "sparse_dist", 16)


def test_the_example_model_trains_on_the_example_features_and_tables():
    Path("mine.py").write_text(example("adding-a-model.md", "python"))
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


@pytest.mark.slow
def test_the_callbacks_page():
    Path("train.py").write_text(example("callback.md", "python"))
    (verdict,) = run_examples("callback.md")
    assert "after" in verdict
    sizes = [run.data.metrics["flops.mean"] / (4 * 128 * 64) for run in stored_runs("mine")]
    assert sizes == pytest.approx([64] * 3 + [4096] * 3, rel=1e-4)


@pytest.mark.slow
def test_the_page_on_adding_a_model():
    Path("mine.py").write_text(example("adding-a-model.md", "python"))
    Path("mine.yaml").write_text(example("adding-a-model.md", "yaml"))
    (table,) = run_examples("adding-a-model.md")
    assert "AUC" in table


@pytest.mark.slow
def test_the_page_on_comparing():
    shortening = ["--size=small", "--variant=healthy,recompile", "--repeats=1"]
    recbench("run", "regressions", *shortening)  # The page compares before it shows how to run.
    verdicts, explained = run_examples("comparing.md", without=["run", "mine/", "dlrm/", "bisect", "driver-malloc"])
    assert "recompile" in verdicts
    assert "1. recompile" in explained


@pytest.mark.slow
def test_the_page_on_workloads():
    tiny.log(Path("ratings.csv"), tiny.histories())
    Path("train.txt").write_text("".join(f"{row % 2}" + f"\t{row}" * 13 + "\tab" * 26 + "\n" for row in range(9)))
    model = {"class_path": "HSTURetrieval", "init_args": {"tables": {"item": {"dim": 8}}}}
    Path("model.yaml").write_text(yaml.safe_dump({"model": model, "trainer": {"max_steps": 6, "devices": 1}}))
    shortening = ["--size=small", "--variant=base", "--repeats=1", "--set=trainer.max_steps=6"]
    described, clicks, *_ = run_examples("workloads.md", shortening)
    assert "41 users" in described
    assert '"rows": 9' in clicks
    assert [run.info.status for run in stored_runs("hstu") + stored_runs("recbench")] == ["FINISHED"] * 2


@pytest.mark.slow
def test_the_page_on_scaling_out():
    table, as_json = run_examples("scaling.md")
    assert "128" in table
    assert len(yaml.safe_load(as_json)["ranks"]) == 16


@pytest.mark.slow
def test_movielens_1m_reports_on_the_test_items_and_states_how():
    tiny.log(Path("ratings.csv"), tiny.histories())
    stdout, _ = recbench("run", "movielens-1m", "--data=ratings.csv", "--size=small", "--set=data.batch_size=8")
    assert "Test" in stdout
    for run in (runs := stored_runs("movielens-1m")):
        assert {"test/hr_at_10", "test/ndcg_at_10", "val/best_step"} <= run.data.metrics.keys()
        assert "leave_two_out" in artifact(run, "split.json").read_text()
        assert "val/ndcg_at_10" in artifact(run, "protocol.json").read_text()
    assert len(runs) == 2

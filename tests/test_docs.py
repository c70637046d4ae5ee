"""The manual's examples work as they are written, and what its pages refer to exists."""

import json
import re
import shlex
import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest
import tiny
import torch
import yaml
from click_logs import write_day
from helpers import ROOT, artifact, child_environment, recbench, stored_runs
from stores import held_ids, make_store, request

from recbench.cli.main import build_parser
from recbench.runner import experiment
from recbench.runner.config import parse_settings
from recbench.training.cli import DryRun

DOCS = ROOT / "docs"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.glob("*.md"))]
FENCED = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELLS = ("sh", "bash", "console")
LIGHTNING_COMMANDS = ("fit", "validate", "test", "predict", "export")
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
shown_without_a_gpu = pytest.mark.skipif(torch.cuda.is_available(), reason="the page shows a machine without a GPU")


def blocks(page):
    """The language and the text of each fenced block."""
    return FENCED.findall((DOCS / page).read_text())


def example(page, language):
    return next(text for kind, text in blocks(page) if kind == language)


def commands_in(language, text):
    """The words of each command, with `make experiment` and `python -m recbench` as the `recbench` that they run."""
    for line in text.replace("\\\n", " ").splitlines() if language in SHELLS else ():
        if language == "console" and not line.startswith("$ "):
            continue
        plain = re.sub(r"^\$ |\.venv/bin/| \[--.*\]| [|>] .*", "", line)  # No prompt, optional flag or redirection.
        words = shlex.split(re.sub(r"^.* -m recbench ", "recbench ", plain), comments=True)
        if words[:2] == ["make", "experiment"]:
            given = dict(word.split("=", 1) for word in words[2:])
            data = ["--data", given["DATA"]] if "DATA" in given else []
            yield ["recbench", "run", given.get("NAME", "smoke"), *data, *shlex.split(given.get("ARGS", ""))]
        elif words[:1] in (["recbench"], ["python"]):
            yield words


def commands(page):
    return [words for block in blocks(page) for words in commands_in(*block)]


def run(words, *shortening):
    """Returns what the command printed. Only `recbench run` is shortened."""
    program, *arguments = words
    if program == "python":
        return subprocess.check_output([sys.executable, *arguments], env=child_environment(), text=True)
    return recbench(*arguments, *(shortening if arguments[0] == "run" else ()))[0]


def assert_shown(page, printed):
    """The page's first output is what was printed, apart from spacing. `...` stands for anything."""
    rest = " ".join(printed.split())
    for piece in filter(str.strip, re.split(r"\.\.\.|─+", example(page, "text"))):
        _, found, rest = rest.partition(" ".join(piece.split()))
        assert found, f"{page} shows\n{piece}\nbut the command printed\n{printed}"


def assert_prints(printed, value):
    """Whatever the table's layout, and with two decimals or more."""
    numbers = [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*\.\d+", printed)]
    assert pytest.approx(value, rel=0.001, abs=0.006) in numbers, printed


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """As GitHub makes them: a heading that is repeated gets a number."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    names = [re.sub(r"\]\(.*?\)|[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
    return [f"{name}-{count}" if (count := names[:at].count(name)) else name for at, name in enumerate(names)]


@pytest.fixture
def ratings():
    """The made-up log that data.md and workloads.md describe."""
    random = np.random.default_rng(0)
    popularity = (np.arange(1, 2001) + 30.0) ** -1.1
    shares, lines = popularity / popularity.sum(), ["userId,movieId,rating,timestamp"]
    for user in range(1, 501):
        for hour in range(max(3, int(random.lognormal(3.5, 0.8)))):
            item, rating = random.choice(2000, p=shares) + 1, random.integers(1, 6)
            lines.append(f"{user},{item},{rating},{1_700_000_000 + 3600 * hour + user}")
    Path("ratings.csv").write_text("\n".join(lines) + "\n")


@each_page
def test_links_anchors_and_images_lead_somewhere(page):
    broken = []
    for link in re.findall(r'(?:\]\(|\b(?:src|href)=")(?!\w+:)([^)"\s]+)', prose(page)):
        target, _, anchor = link.partition("#")
        linked = page.parent / target if target else page
        if not linked.exists() or (anchor and linked.suffix == ".md" and anchor not in anchors(linked)):
            broken.append(link)
    assert broken == []


def test_every_page_and_experiment_is_listed():
    readme, experiments = (ROOT / "README.md").read_text(), (DOCS / "experiments.md").read_text()
    assert [page.name for page in DOCS.glob("*.md") if f"(docs/{page.name})" not in readme] == []
    assert [file.stem for file in ROOT.glob("experiments/*.yaml") if f"`{file.stem}`" not in experiments] == []


def test_commands_parse_and_name_experiments_that_exist():
    shown = [words[1:] for page in PAGES for words in commands(page) if words[0] == "recbench"]
    assert len(shown) > 40
    for args in (build_parser().parse_args(words) for words in shown if words[0] not in LIGHTNING_COMMANDS):
        if args.command in ("run", "plan") and not args.experiment.endswith(".yaml"):
            named = experiment.load(experiment.find(args.experiment))
            chosen = [args.variant] if isinstance(args.variant, str) else args.variant
            for variant in named.select(chosen and ",".join(chosen).split(",")):
                assert named.config(variant, "small", parse_settings(args.set))


def test_the_example_experiment_can_be_built():
    Path("window.yaml").write_text(example("experiments.md", "yaml"))
    config = experiment.load(Path("window.yaml")).config("window-sdd+batch_size=16", "small", [])
    Path("config.yaml").write_text(yaml.safe_dump(config))
    cli = DryRun(["fit", "--config=config.yaml"])
    assert cli.model.network.window == 32
    assert cli.model.pipeline_name == "sparse_dist"
    assert cli.datamodule.batch_size == 16


def test_the_example_model_trains_on_the_example_features_and_tables():
    Path("mine.py").write_text(example("adding-a-model.md", "python"))
    model = {"class_path": "mine.Logistic", **yaml.safe_load(example("embeddings.md", "yaml"))}
    features = yaml.safe_load(example("workloads.md", "yaml"))
    data = {"class_path": "SyntheticClicks", "batch_size": 8, "batches": 7, **features}
    base = {"trainer": {"max_epochs": 1, "devices": 1, "enable_checkpointing": False}, "model": model, "data": data}
    Path("own.yaml").write_text(yaml.safe_dump({"base": base}))
    recbench("run", "own.yaml", "--set=model.tables.plain.dim=4", "--set=model.tables.price.dim=4")
    (trained,) = stored_runs("own")
    assert trained.data.metrics["flops.mean"] == 6 * 8 * (13 + 50 * 4 + 128)


def test_the_example_eviction_policy_evicts_the_first_in():
    exec(example("embeddings.md", "python"), defined := {})
    store = make_store(tables="a", rows=3, eviction=defined["FirstInFirstOut"]())
    for ids in ([1], [2], [3], [1], [4]):
        store.train(request(store, [ids]))
    assert set(held_ids(store)) == {2, 3, 4}


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", ["data.md", "embeddings.md", "models.md", pytest.param("experiments.md", marks=shown_without_a_gpu)]
)
def test_a_page_opens_with_what_its_command_prints(page, ratings):
    Path("window.yaml").write_text(example("experiments.md", "yaml"))
    assert_shown(page, run(commands(page)[0]))


@pytest.mark.slow
def test_the_tutorial_and_the_page_on_measurements():
    Path("my_change.py").write_text(example("tutorial.md", "python"))
    Path("tutorial.yaml").write_text(example("tutorial.md", "yaml"))
    on_the_change = commands("tutorial.md")[1:4]  # `smoke`, the UI and two checkouts have their own tests.
    table, compared, explained = (run(words, "--repeats=1") for words in on_the_change)
    runs = stored_runs("tutorial")
    assert len(runs) == 2
    for each in runs:
        assert_prints(table, each.data.metrics["step_ms.mean"])
    assert "my_change.CollectGarbage" in compared
    assert "is unexplained" in explained

    header, *records = run(["python", "-c", example("measurements.md", "python")]).splitlines()
    assert header.split() == example("measurements.md", "text").splitlines()[0].split()
    assert [record.split()[2] for record in records] == ["0", "1", "2"]


@pytest.mark.slow
def test_the_callbacks_page():
    Path("train.py").write_text(example("callback.md", "python"))
    *_, verdict = map(run, commands("callback.md"))
    metrics = [each.data.metrics for each in stored_runs("mine")]
    assert [each["flops.mean"] / (4 * 128 * 64) for each in metrics] == pytest.approx([64] * 3 + [4096] * 3, rel=1e-4)
    assert_prints(verdict, fmean(each["step_ms.mean"] for each in metrics[3:]))


@pytest.mark.slow
def test_the_pages_on_your_own_loop_and_script():
    Path("loop.py").write_text(example("recorder.md", "python"))
    *_, listed = map(run, commands("recorder.md"))
    Path("width.yaml").write_text(example("commands.md", "yaml"))
    table = run(*commands("commands.md"), "--repeats=1")
    for name, printed in [("mine", listed), ("width", table)]:
        assert sorted(each.data.params["width"] for each in stored_runs(name)) == ["4096", "64"]
        for each in stored_runs(name):
            assert_prints(printed, each.data.metrics["step_ms.mean"])


@pytest.mark.slow
def test_the_page_on_adding_a_model():
    Path("mine.py").write_text(example("adding-a-model.md", "python"))
    Path("mine.yaml").write_text(example("adding-a-model.md", "yaml"))
    (table,) = map(run, commands("adding-a-model.md"))
    (trained,) = stored_runs("mine")
    assert "AUC" in table
    assert_prints(table, trained.data.metrics["val/auc"])


@pytest.mark.slow
def test_the_page_on_comparing():
    """Its commands that need only two variants of `regressions`. The others take a GPU, or the reader's own runs."""
    recbench("run", "regressions", "--size=small", "--variant=healthy,recompile", "--repeats=1")
    made = {"regressions", "regressions/healthy", "regressions/recompile", None}
    printed = {"compare": "", "explain": ""}
    for words in commands("comparing.md"):
        if words[1] in printed:
            args = build_parser().parse_args(words[1:])
            selected = {args.run, args.against} if args.command == "explain" else {args.baseline, *args.candidates}
            if selected <= made and "--fail-on-regression" not in words:
                printed[args.command] += run(words)
    for each in stored_runs("regressions"):
        assert_prints(printed["compare"], each.data.metrics["step_ms.mean"])
    assert "1. recompile" in printed["explain"]


@pytest.mark.slow
def test_the_page_on_columns():
    Path("impressions.csv").write_text(example("columns.md", "csv"))
    assert_shown("columns.md", *map(run, commands("columns.md")))


@pytest.mark.slow
def test_the_page_on_the_training_recipe():
    Path("recipe.yaml").write_text(example("training.md", "yaml"))
    _, rates = map(run, commands("training.md")[:2])
    assert_shown("training.md", rates)


@pytest.mark.slow
def test_the_page_on_using_a_model():
    Path("clicks.yaml").write_text(example("using-a-model.md", "yaml"))
    write_day("monday.csv", 1)
    write_day("tuesday.csv", 2, ads=55)
    assert_shown("using-a-model.md", "".join(map(run, commands("using-a-model.md"))))


@pytest.mark.slow
def test_the_page_on_workloads(ratings):
    Path("train.txt").write_text("".join(f"{line % 2}" + f"\t{line}" * 13 + "\tab" * 26 + "\n" for line in range(9)))
    model = {"class_path": "HSTURetrieval", "init_args": {"tables": {"item": {"dim": 8}}}}
    Path("model.yaml").write_text(yaml.safe_dump({"model": model, "trainer": {"max_steps": 6, "devices": 1}}))
    shortening = ["--size=small", "--variant=base", "--repeats=1", "--set=trainer.max_steps=6"]
    described, clicks, *_ = [run(words, *shortening) for words in commands("workloads.md")]
    assert_shown("workloads.md", described)
    assert json.loads(clicks)["rows"] == 9
    assert json.loads(clicks)["clicks"] == 4
    assert [each.info.status for each in stored_runs("hstu") + stored_runs("recbench")] == ["FINISHED"] * 2


@pytest.mark.slow
def test_the_page_on_scaling_out():
    table, as_json = (run(words) for words in commands("scaling.md") if words[1] == "plan")  # The rest need a GPU.
    assert_shown("scaling.md", table)
    plan = json.loads(as_json)
    assert len(plan["ranks"]) == 16
    assert plan["sent_mib"]["layers"] > 0  # Only split layers exchange anything.


@pytest.mark.slow
def test_movielens_1m_reports_on_the_test_items_and_states_how():
    tiny.log(Path("ratings.csv"), tiny.histories())
    stdout, _ = recbench("run", "movielens-1m", "--data=ratings.csv", "--size=small", "--set=data.batch_size=8")
    runs = stored_runs("movielens-1m")
    assert "Test" in stdout
    assert len(runs) == 2
    for each in runs:
        assert {"test/hr_at_10", "test/ndcg_at_10", "val/best_step"} <= each.data.metrics.keys()
        assert_prints(stdout, each.data.metrics["test/ndcg_at_10"])
        assert "leave_two_out" in artifact(each, "split.json").read_text()
        assert "val/ndcg_at_10" in artifact(each, "protocol.json").read_text()

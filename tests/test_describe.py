import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import yaml
from click_logs import write_ruled_clicks
from helpers import child_environment, recbench, stored_rows, stored_runs
from hypothesis import given, settings
from hypothesis import strategies as st

from recbench.cli import describe as command
from recbench.cli.main import build_parser
from recbench.data import Distribution, SyntheticSequences
from recbench.data.workloads.fitting import Skew, fit_ids, fit_lengths, ks_distance
from recbench.errors import UsageError
from recbench.runner import experiment
from recbench.runner.resolve import Options
from recbench.training.cli import DryRun


@pytest.fixture
def describe(capsys):
    def describe(*args):
        assert command.main(build_parser().parse_args(["describe", *map(str, args)])) == 0
        return capsys.readouterr()

    return describe


def weighted(rng, weights, size):
    return rng.choice(len(weights), size, p=weights / weights.sum())


# Lengths and items, from NumPy's generators rather than ours.
SHAPES = {
    "zipf": (
        lambda rng: rng.zipf(1.8, 4000).clip(max=500) + 4,
        lambda rng, size: weighted(rng, np.arange(1.0, 5001) ** -1.1, size),
    ),
    "log-normal": (
        lambda rng: np.ceil(rng.lognormal(2.8, 1, 4000)).astype(int),
        lambda rng, size: weighted(rng, rng.lognormal(0, 1.5, 8000), size),
    ),
    "constant": (lambda rng: np.full(2000, 20), lambda rng, size: weighted(rng, np.arange(1.0, 951) ** -0.5, size)),
    "uniform": (lambda rng: rng.integers(5, 60, 2000), lambda rng, size: rng.integers(2000, size=size)),
    "sparse long tail": (lambda rng: rng.geometric(0.25, 15000), lambda rng, size: rng.zipf(1.1, size)),
    "two humps and a hot set": (
        lambda rng: np.where(rng.random(2000) < 0.7, rng.integers(3, 9, 2000), rng.integers(90, 150, 2000)),
        lambda rng, size: rng.integers(np.where(rng.random(size) < 0.8, 50, 10_000)),
    ),
}


def write_log(shape, path="log.csv"):
    rng, (draw_lengths, draw_items) = np.random.default_rng(1), SHAPES[shape]
    lengths = draw_lengths(rng)
    items = draw_items(rng, lengths.sum())
    users = np.repeat(np.arange(len(lengths)), lengths)
    ids = {"user": np.char.add("secret-", users.astype(str)), "item": np.char.add("secret-", items.astype(str))}
    pd.DataFrame({**ids, "time": 1_600_000_000 + np.arange(len(users))}).to_csv(path, index=False)
    return lengths, items


def figures(lengths, items):
    counts = pd.Series(items).value_counts()
    top_share = counts.iloc[: math.ceil(len(counts) / 100)].sum() / len(items)
    return {"p50": np.median(lengths), "p90": np.percentile(lengths, 90), "top": top_share, "items": len(counts)}


def generated_figures(config, epochs=1):
    """The means over epochs of what SyntheticSequences makes of the config."""
    arguments = yaml.safe_load(Path(config).read_text())["data"]["init_args"]
    data = SyntheticSequences(**arguments | {name: Distribution(**arguments[name]) for name in ("lengths", "items")})
    measured = []
    for epoch in range(epochs):
        batches = [data.batch("train", epoch, index).ids["item"] for index in range(data.batch_count("train"))]
        lengths, items = [batch.lengths() for batch in batches], [batch.values() for batch in batches]
        measured.append(figures(np.concatenate(lengths), np.concatenate(items)))
    return pd.DataFrame(measured).mean().to_dict()


@pytest.mark.parametrize("shape", SHAPES)
def test_a_fitted_workload_reproduces_a_generated_log(shape, describe):
    lengths, items = write_log(shape)
    source, printed = figures(lengths, items), describe("log.csv", "--json", "--write-config=fitted.yaml")
    report = json.loads(printed.out)
    assert report["rows"] == len(items)
    assert report["users"] == len(lengths)
    assert report["items"] == source["items"]
    assert report["lengths"]["p50"] == source["p50"]
    assert report["lengths"]["p90"] == source["p90"]
    assert report["item_skew"]["top_1_percent_share"] == pytest.approx(source["top"])
    assert "Warning" not in printed.err

    generated = generated_figures("fitted.yaml", epochs=3)
    assert generated == pytest.approx(source, rel=0.1)
    assert report["item_skew"]["fit"]["top_1_percent_share"] == pytest.approx(generated["top"], rel=0.05)


@pytest.mark.parametrize("name", ["ml-100k.inter", "ml-1m-sequences.txt"])
def test_a_fitted_workload_reproduces_movielens(name, describe):
    path = Path(os.environ.get("RECBENCH_DATA_DIR", ""), name)
    if not path.exists():
        pytest.skip(f"RECBENCH_DATA_DIR has no {name}")
    lines = [line.split() for line in path.read_text().splitlines()]
    pairs = [line[:2] for line in lines[1:]] if "inter" in name else [(u, i) for u, *items in lines for i in items]
    log = pd.DataFrame(pairs, columns=["user", "item"])
    describe(path, "--write-config=fitted.yaml")
    source = figures(log["user"].value_counts(), log["item"])
    assert generated_figures("fitted.yaml", epochs=3) == pytest.approx(source, rel=0.1)


def test_known_laws_are_recovered():
    rng = np.random.default_rng(0)
    lengths = fit_lengths(np.rint(rng.lognormal(np.log(40), 0.7, 20_000)).astype(int))
    assert (lengths.median, lengths.sigma) == pytest.approx((40, 0.7), rel=0.03)
    ids = fit_ids(Skew.of(np.bincount(weighted(rng, np.arange(1.0, 50_001) ** -0.9, 100_000))))
    assert (ids.exponent, ids.max) == pytest.approx((0.9, 50_000), rel=0.1)  # Though under half of them were seen.


def test_short_percentiles_on_the_brink_hold_in_every_epoch():
    lengths = np.repeat([1, 2, 3, 4], [5001, 3998, 500, 501])
    epochs = fit_lengths(lengths).sample(np.random.default_rng(0), 20 * len(lengths)).reshape(20, -1)
    assert np.percentile(epochs, [50, 90], axis=1).T.tolist() == [[1, 3]] * 20


@settings(max_examples=12)
@given(st.lists(st.integers(1, 9) | st.integers(1, 10**5), min_size=1, max_size=60).map(np.array))
def test_any_counts_can_be_fitted(counts):
    law = fit_lengths(counts)
    assert law.min == counts.min()
    assert law.max == counts.max()
    assert ks_distance(law, counts) <= 0.06
    assert fit_ids(Skew.of(counts)).max >= len(counts) - 1


def test_scaling_keeps_the_shape_and_the_config_holds_no_data(describe):
    source = figures(*write_log("constant", "secret.csv"))
    describe("secret.csv", "--write-config=fitted.yaml", "--scale=10")
    config = Path("fitted.yaml").read_text()
    assert "secret" not in config
    assert yaml.safe_load(config)["data"]["init_args"]["batches"] == 10 * 2000 / 32
    assert generated_figures("fitted.yaml") == pytest.approx(source | {"items": 10 * source["items"]}, rel=0.1)


def test_a_log_more_even_than_chance_gets_a_warning(describe):
    Path("log.csv").write_text("who,[what],when\n" + "".join(f"{n % 50},{n % 500},{n}\n" for n in range(5000)))
    printed = describe("log.csv", "--user=who", "--item=[what]", "--time=when")
    assert "5,000 rows, 50 users, 500 items" in printed.out
    assert "constant on 100 to 100" in printed.out
    assert "no fit reproduces the top 1% of items" in printed.err


def built(name, variant, *flags):
    args = build_parser().parse_args(["run", name, "--set=trainer.accelerator=cpu", *flags])
    layers = Options(settings=args.set, data=args.data).layers()
    config = experiment.load(experiment.find(name)).config(variant, "small", layers)
    Path("config.yaml").write_text(yaml.safe_dump(config))
    return DryRun(["fit", "--config=config.yaml"]).datamodule


def test_a_click_log_is_described_and_its_shape_runs_in_criteo(describe):
    labels, _ = write_ruled_clicks("clicks.csv", 20_000)
    report = json.loads(describe("clicks.csv", "--json", "--write-config=fitted.yaml").out)
    assert report["rows"] == 20_000
    assert report["users"] is None
    assert report["clicks"] == labels.sum()
    assert report["dense"]["age"]["missing_share"] == pytest.approx(0.2, abs=0.01)
    assert [column["distinct"] for column in report["categorical"].values()] == [200, 20, 20, 500]
    assert "site" not in Path("fitted.yaml").read_text()
    assert "1 dense and 2 categorical" in describe("clicks.csv", "--dense=age", "--categorical=ad, site").out

    schema = built("criteo", "dlrm", "--data=fitted.yaml").schema
    assert schema.dense == 2
    assert [feature.id_count for feature in schema.features] == [200, 20, 20, 500]


def test_a_fitted_shape_takes_the_place_of_an_experiments_own(describe):
    lengths, _ = write_log("two humps and a hot set")
    describe("log.csv", "--write-config=fitted.yaml")
    for name, variant in [("hstu", "base"), ("movielens", "hstu")]:
        data = built(name, variant, "--data=fitted.yaml", "--set=data.batch_size=5")
        assert data.lengths == fit_lengths(lengths)
        assert data.batch_size == 5
    with pytest.raises(UsageError, match="only `data`"):
        built("hstu", "base", "--data=config.yaml")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--scale=2"], "Add --write-config"),
        (["--scale=nan", "--write-config=a.yaml"], "above 0"),
        (["--write-config=log.csv"], "not a config to overwrite"),
        (["--write-config=no/a.yaml"], "Cannot write"),
        (["--user=user", "--kind=clicks"], "of one kind"),
        (["--threshold=4", "--bags=item"], "--threshold is for interactions, and --bags for clicks"),
        (["--id-weights=item"], "as in seen=dwell"),
        (["--format=cvs"], "Did you mean .csv"),
    ],
)
def test_bad_options_are_refused(flags, message, describe):
    Path("log.csv").write_text("user,item,time\n1,1,1\n")
    with pytest.raises(UsageError, match=message):
        describe("log.csv", *flags)


@pytest.mark.slow
def test_describe_needs_no_torch_and_its_config_trains():
    write_log("uniform")
    arguments = [sys.executable, "-Ximporttime", "-mrecbench", "describe", "log.csv", "--write-config=fitted.yaml"]
    imports = subprocess.run(arguments, env=child_environment(), capture_output=True, text=True, check=True).stderr
    assert " scipy\n" in imports
    assert " torch\n" not in imports

    model = {"class_path": "HSTURetrieval", "init_args": {"tables": {"item": {"dim": 8}}, "network": {"layers": 1}}}
    trainer = {"devices": 1, "max_steps": 3, "enable_checkpointing": False}
    Path("model.yaml").write_text(yaml.safe_dump({"model": model, "trainer": trainer, "perf": {"experiment": "mine"}}))
    recbench("fit", "--config=model.yaml", "--config=fitted.yaml")
    assert stored_rows(*stored_runs("mine"))["samples"].tolist() == [32] * 3


def test_columns_can_be_given_by_position_with_a_time_format(describe):
    Path("log.csv").write_text("".join(f"0{day}/02/2024,item{day % 3},user{day % 2}\n" for day in range(1, 8)))
    positions = ["--time=1", "--item=2", "--user=3"]
    with pytest.raises(UsageError, match=r"time_format.*are flags"):
        describe("log.csv", *positions)
    found = json.loads(describe("log.csv", *positions, "--time-format=%d/%m/%Y", "--json").out)
    assert found["rows"] == 7
    assert found["users"] == 2
    assert found["items"] == 3


def test_bags_are_fitted_and_the_twin_has_their_lengths_and_weights(describe):
    rng = np.random.default_rng(0)
    lengths = np.where(rng.random(4000) < 0.6, 0, np.ceil(rng.lognormal(2, 0.7, 4000)).astype(int))
    ids = [rng.zipf(1.5, length) % 900 for length in lengths]
    seen, dwell = (["^".join(map(str, row)) for row in rows] for rows in (ids, [row / 7 for row in ids]))
    clicks, sales = rng.integers(2, size=(2, 4000))
    log = pd.DataFrame({"click": clicks, "sold": sales, "ad": "a", "seen": seen, "dwell": dwell, "none": "", "q": 1})
    log.to_csv("log.csv", index=False)
    flags = ["log.csv", "--label=click,sold", "--bags=seen,none", "--id-weights=seen=dwell", "--ignore=q"]
    report = json.loads(describe(*flags, "--json", "--write-config=fitted.yaml").out)
    assert report["columns"] == {
        "label": ["click", "sold"],
        "dense": [],
        "categorical": ["ad"],
        "bags": ["seen", "none"],
        "id_weights": ["dwell"],
        "left_out": ["q"],
    }
    assert report["labels"]["sold"] == {"positives": sales.sum(), "rate": sales.mean()}
    assert report["bags"]["seen"]["distinct"] == len(np.unique(np.concatenate(ids)))
    assert report["bags"]["seen"]["lengths"]["mean"] == lengths.mean()
    printed = describe(*flags).out
    assert "\n  bags: seen, none\n" in printed
    assert "Ids in each bag of seen. Fit" in printed
    assert f"sold {sales.sum():,} (" in printed

    data = built("criteo", "dlrm", "--data=fitted.yaml", "--set=data.batch_size=20000")
    batch = data.batch("train", 0, 0)
    drawn = batch.weighted_ids["categorical_1"].lengths().numpy()
    assert [(drawn == 0).mean(), drawn.mean()] == pytest.approx([(lengths == 0).mean(), lengths.mean()], rel=0.05)
    assert not batch.ids["categorical_2"].lengths().any()


def test_the_roles_and_times_of_a_ratings_log_are_shown_and_its_twin_has_them(describe):
    rows = (f"{n % 10},{n % 7},{n % 5 + 1},{1_700_000_000 + n},{n % 2},x\n" for n in range(100))
    Path("log.csv").write_text("user,item,stars,time,[b]age,text\n" + "".join(rows))
    flags = ["log.csv", "--label=3", "--threshold=4", "--action=stars", "--user-features=[b]age"]
    assert describe(*flags, "--write-config=fitted.yaml").out.splitlines()[:10] == [
        "100 rows, 10 users, 7 items. Read as: a table separated by commas.",
        "  user: user",
        "  item: item",
        "  time: time",
        "  label: stars, positive from 4",
        "  action: stars",
        "  user features: [b]age",
        "  left out: text",
        "The times run from 2023-11-14 22:13:20 to 2023-11-14 22:14:59 UTC.",
        "Positive labels: stars 40 (40.0%).",
    ]
    schema = built("hstu", "base", "--data=fitted.yaml").schema
    assert {each.name: each.id_count for each in schema.features}["action"] == pytest.approx(5, abs=1)
    assert schema.tasks == 1
    report = json.loads(describe("log.csv", "--no-time", "--json").out)
    assert (report["time_range"], list(report["columns"])) == (None, ["user", "item", "left_out"])

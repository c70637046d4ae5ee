"""`recbench predict` and `recbench export`."""

import json
import os
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import yaml
from click_logs import write_day
from helpers import fit, make_trainer, recbench

from recbench.data import ClickLog
from recbench.embeddings import TimeToLive
from recbench.errors import UsageError
from recbench.training import Exporter, PredictionWriter, ShardedStrategy

TABLES = [
    {},
    {"dtype": "fp16"},
    {"sharding": "data_parallel"},
    {"placement": "cached", "cache_rows": 45},
    {"dynamic": True, "rows": 44},
    {"dynamic": True, "rows": 60, "sharding": "column_wise", "admit_after": 28},
    {"dynamic": True, "rows": 60, "eviction": TimeToLive(2)},
]


def write(writer, module, data, device="cpu"):
    make_trainer(device, strategy=ShardedStrategy(), callbacks=[writer]).predict(module, data, ckpt_path="saved")


def exported(name, folder="out"):
    frame = pd.read_parquet(f"{folder}/{name}.parquet")
    assert frame.id.is_unique
    return dict(zip(frame.id, map(list, frame.embedding), strict=True))


def trained_rows(module, data, raw_ids, name):
    """By raw id, as the trained model looks them up for the training file's own rows."""
    found = {}
    for index in range(data.batch_count("train")):
        rows = module.recommender.eval().tables(data.batch("train", 0, index).to(module.device))[name]
        found |= zip(raw_ids[data.rows("train", 0, index)], rows.tolist(), strict=True)
    return found


@pytest.mark.parametrize(("table", "max_ids"), [*((table, None) for table in TABLES), ({}, 7)])
def test_exported_rows_are_the_trained_ones_id_by_id(table, max_ids, device):
    frame = write_day("day1.csv", 1)
    module, data = tiny.click_module(table), ClickLog("day1.csv", max_ids=max_ids, batch_size=40)
    fit(module, data, device, max_epochs=3)[0].save_checkpoint("saved")
    write_day("day2.csv", 2, ads=70)  # Whose new ids were never trained.
    with pytest.warns(UserWarning, match="no row"):
        write(Exporter("out"), tiny.click_module(table), ClickLog("day2.csv", max_ids=max_ids, batch_size=600), device)
    for name in ("ad_id", "site_id"):
        trained = trained_rows(module, data, frame[name].to_numpy(), name)
        assert exported(name) == {raw: row for raw, row in trained.items() if any(row)}
    assert 0 < len(exported("ad_id")) < 50 if table.get("dynamic") else len(exported("ad_id")) == 50
    torch.testing.assert_close(torch.load("out/dense.pt"), module.recommender.model.state_dict(), check_device=False)
    assert json.loads(Path("out/export.json").read_text())["columns"]["dense"] == ["dense_price", "dense_age"]


@pytest.mark.parametrize("kind", tiny.KINDS)
def test_data_without_a_vocabulary_is_exported_and_predicted_under_its_numbers(kind):
    module, data = tiny.module(kind, dynamic=True), tiny.data(kind)
    fit(module, data)[0].save_checkpoint("saved")
    write(Exporter("out"), tiny.module(kind, dynamic=True), tiny.data(kind))
    batch = data.batch("train", 0, 0)
    looked_up = module.recommender.eval().tables(batch)
    if kind == "dlrm":
        rows, bags = exported("weighted"), batch.weighted_ids["weighted"]
        terms = torch.tensor([rows[each] for each in bags.values().tolist()]) * bags.weights()[:, None]
        torch.testing.assert_close(terms.sum(dim=0), looked_up["weighted"].sum(dim=0))
    for name in () if kind == "dlrm" else ("item", "user"):
        rows = exported(name)
        assert [rows[each] for each in batch.ids[name].values().tolist()] == looked_up[name].tolist()

    write(PredictionWriter("scores.parquet"), tiny.module(kind, dynamic=True), tiny.data(kind))
    scores = {"dlrm": ["score"], "ranking": ["score_0", "score_1"], "retrieval": ["rank", "item", "score"]}
    assert pd.read_parquet("scores.parquet").columns.tolist() == ["batch", "row", *scores[kind]]


def test_top_items_are_the_unseen_ones_that_the_test_would_rank_first():
    histories = [[f"i{item}" for item in items] for items in tiny.histories()]
    trainer, _ = fit(module := tiny.paper_module(), data := tiny.log(Path("log.csv"), histories), max_epochs=3)
    trainer.save_checkpoint("saved")
    (quality,) = trainer.test(module, data)
    write(PredictionWriter("top.parquet"), tiny.paper_module(), tiny.log(Path("less.csv"), [h[:-1] for h in histories]))
    top = pd.read_parquet("top.parquet")
    assert top.user.tolist() == np.repeat(range(1, 41), 10).tolist()  # The first has seen them all.
    assert not any(item in histories[user][:-1] for user, item in zip(top.user, top.item, strict=True))
    assert top.groupby("user").score.is_monotonic_decreasing.all()
    new = [user for user, items in enumerate(histories) if items[-1] not in items[:-1]]
    hits = top[top.item == [histories[user][-1] for user in top.user]]
    assert 0 < len(hits) <= round(41 * quality["test/hr_at_10"]) <= len(hits) + 41 - len(new)


def test_items_without_a_row_are_not_recommended():
    histories, module = tiny.histories(), tiny.paper_module()
    module.tables["item"] = replace(module.tables["item"], dynamic=True, rows=200)
    module.top_k, module.negatives_from = 99, "batch"
    fit(module, data := tiny.log(Path("log.csv"), [*histories, [1, 2, 1000]]))[0].save_checkpoint("saved")
    write(PredictionWriter("top.parquet"), module, data)
    write(Exporter("out"), module, data)
    assert 1000 not in exported("item")
    assert {1} < set(pd.read_parquet("top.parquet").item) <= set(exported("item"))


def test_nothing_of_the_users_is_overwritten_and_a_failure_leaves_the_old_file():
    write_day("day1.csv", 1)
    trainer, _ = fit(module := tiny.click_module(), data := ClickLog("day1.csv", batch_size=300))
    trainer.save_checkpoint("saved")
    for writer, output in ((PredictionWriter, "day1.csv"), (Exporter, "day1.csv"), (Exporter, "saved")):
        with pytest.raises(UsageError, match="--output"):
            writer(output)
    write(Exporter("out"), module, data)
    Path("out/notes.txt").write_text("mine")
    write(Exporter("out"), module, data)
    assert len(list(Path("out").iterdir())) == 5

    write_day("day2.csv", 2).to_parquet("day2.parquet")
    with pytest.raises(UsageError, match="is the data itself"):
        write(PredictionWriter("day2.parquet"), module, ClickLog("day2.parquet", batch_size=300))

    write(PredictionWriter("new/scores.parquet"), module, data)
    next(module.recommender.model.top.parameters()).data.fill_(torch.nan)
    trainer.save_checkpoint("saved")
    with pytest.raises(UsageError, match="scores are NaN"):
        write(PredictionWriter("new/scores.parquet"), module, data)
    assert [path.name for path in Path("new").iterdir()] == ["scores.parquet"]
    assert pd.read_parquet("new/scores.parquet").score.between(0, 1).sum() == 600


@pytest.mark.slow
def test_the_commands_give_on_two_ranks_what_one_has_trained():
    tables = {"categorical": {"dim": 8, "dynamic": True, "rows": 200}, "site_id": {"dim": 8, "sharding": "row_wise"}}
    config = {
        "trainer": {"accelerator": "cpu", "devices": 2, "strategy": {"init_args": {"transit": {"rows": "bf16"}}}},
        "model": {"class_path": "DLRM", "init_args": {"tables": tables, "network": {"bottom": [16], "top": [16]}}},
        "data": {"class_path": "ClickLog", "init_args": {"path": "day1.csv", "batch_size": 40}},
    }
    Path("config.yaml").write_text(yaml.safe_dump(config))
    first, second = (
        write_day("day1.csv", 1),
        write_day("day2.csv", 2, rows=101, columns=("dense_age", "dense_price", "site_id", "ad_id")),
    )
    module, data = tiny.click_module({"dynamic": True, "rows": 200}), ClickLog("day1.csv", batch_size=40)
    module.tables["site_id"] = tiny.Table(8)
    with patch.dict(os.environ):  # What Lightning sets there would make a command take itself for a launched rank.
        fit(module, data, max_epochs=3)[0].save_checkpoint("saved")

    given = ("--config=config.yaml", "--ckpt_path=saved")
    assert "out/ad_id.parquet: 50 rows of 8 values" in recbench("export", *given, "--output=out")[0]
    for name in ("ad_id", "site_id"):
        assert exported(name) == trained_rows(module, data, first[name].to_numpy(), name)
    printed, told = recbench("predict", *given, "--output=scores.parquet", "--data.path=day2.csv")
    assert "Wrote 101 rows to scores.parquet." in printed
    assert told.count("categorical: ad_id, site_id") == 1
    scores = pd.read_parquet("scores.parquet")
    assert scores.row.tolist() == list(range(101))
    assert scores[["ad_id", "site_id"]].to_numpy().tolist() == second[["ad_id", "site_id"]].to_numpy().tolist()
    assert scores.score.round().tolist() == second.label.tolist()

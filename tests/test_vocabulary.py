"""An id means the same in every file that a model meets."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
import torch
from click_logs import write_day
from helpers import ROOT, fit, make_trainer
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from recbench.data import ClickLog, InteractionLog
from recbench.data.vocabulary import UNKNOWN, extended, for_output
from recbench.errors import UsageError
from recbench.training import ShardedStrategy

DYNAMIC = {"dynamic": True, "rows": 200}
SAMPLE = ROOT / "tests/samples/v2"
distinct_ids = st.lists(st.sampled_from([None, "", "7", "007", *"abcdef"]), unique=True)


def clicks(path, **settings):
    return ClickLog(path, **{"batch_size": 50} | settings)


def train(table=None, device="cpu", **settings):
    write_day("day1.csv", 1)
    trainer, _ = fit(module := tiny.click_module(table), clicks("day1.csv", **settings), device, max_epochs=3)
    trainer.save_checkpoint("saved")
    return module


def run(stage, module, data, path="saved", device="cpu"):
    return getattr(make_trainer(device, strategy=ShardedStrategy()), stage)(module, datamodule=data, ckpt_path=path)


def scores(module, data, path="saved"):
    return pa.concat_tables(run("predict", module, data, path)).to_pandas()


@given(distinct_ids, distinct_ids, st.none() | st.integers(0, 12))
def test_known_ids_keep_their_numbers_and_new_ones_take_what_room_there_is(known, found, most):
    ids, numbers = extended(pa.array(known, pa.large_string()), pa.array(found, pa.large_string()), most)
    new = [each for each in found if each not in known]
    all_ids = known + new[: None if most is None else max(most - len(known), 0)]
    assert ids.to_pylist() == all_ids
    expected = [all_ids.index(each) if each in all_ids else UNKNOWN for each in found]
    assert list(range(len(found)) if numbers is None else numbers) == expected


@pytest.mark.parametrize(
    ("ids", "written"),
    [(["7", None, "-2"], [7, None, -2]), (["7", "007"], None), (["7", "x"], None), (["9" * 20], None)],
)
def test_ids_are_written_as_integers_only_if_nothing_is_lost(ids, written):
    assert for_output(pa.array(ids, pa.large_string())).to_pylist() == (written or ids)


@pytest.mark.parametrize(("table", "settings"), [(None, {}), (DYNAMIC, {}), (None, {"max_ids": 49})], ids=str)
def test_a_model_is_as_good_on_another_day(table, settings, device):
    module = train(table, device, **settings)
    write_day("day2.csv", 2)
    for model, path in ((tiny.click_module(table), "saved"), (module, None)):
        (result,) = run("test", model, clicks("day2.csv", test_share=0.5, **settings), path, device)
        assert result["test/auc"] > (0.98 if settings else 0.9999)


def test_scores_do_not_depend_on_the_order_of_rows_or_columns_or_on_the_format():
    train()
    frame = write_day("day2.csv", 2)
    expected = scores(tiny.click_module(), clicks("day2.csv"))
    assert expected.ad_id.tolist() == frame.ad_id.tolist()
    frame.drop(columns="label").assign(extra_id="x").iloc[::-1, ::-1].to_parquet("day2.parquet", index=False)
    found = scores(tiny.click_module(), clicks("day2.parquet"))
    assert found.score[::-1].tolist() == pytest.approx(expected.score.tolist(), abs=1e-6)


@pytest.mark.parametrize("table", [None, DYNAMIC, {"rows": 60}], ids=str)
def test_unseen_ids_read_as_zeros_and_are_counted(table):
    module = train(table)
    ads = ["ad0", "ad1", *(f"new{number}" for number in range(70))]
    pd.DataFrame({"dense_price": 0.5, "dense_age": 1.5, "ad_id": ads, "site_id": 100}).to_csv("new.csv", index=False)
    with pytest.warns(UserWarning, match="no row for 70 of the 72 ids of 'ad_id'. They read as zeros"):
        found = scores(tiny.click_module(table), data := clicks("new.csv", batch_size=100)).score
    batch, recommender = data.batch("predict", 0, 0), module.recommender.eval()
    rows = dict(recommender.tables(batch)) | {"ad_id": torch.zeros(72, 8)}
    of_zeros = recommender.model(batch, rows).logits.sigmoid()[0].item()
    assert found[2:].tolist() == pytest.approx([of_zeros] * 70, abs=1e-6)
    assert found[0] - found[1] > 0.9


@pytest.mark.parametrize("rows", [300, 1500])
@pytest.mark.parametrize("table", [DYNAMIC, {"rows": 80}], ids=str)
def test_further_training_goes_through_a_new_file_and_gives_its_ids_rows(table, rows, device):
    write_day("day1.csv", 1)
    saver = ModelCheckpoint("first", save_last=True)
    fit(tiny.click_module(table), clicks("day1.csv"), device, [saver], max_epochs=3, enable_checkpointing=True)
    write_day("day2.csv", 2, ads=40, first=40, rows=rows)
    data = clicks("day2.csv")
    trainer, losses = fit(tiny.click_module(table), data, device, ckpt_path="first/last.ckpt", max_epochs=7)
    assert len(losses) == 4 * data.batch_count("train")
    trainer.save_checkpoint("saved")
    write_day("day3.csv", 3, ads=80)
    (result,) = run("test", tiny.click_module(table), clicks("day3.csv", test_share=0.5), device=device)
    assert result["test/auc"] > 0.999


def test_a_full_static_table_trains_on_without_the_new_ids_and_says_so():
    train()
    write_day("day2.csv", 2, ads=70)
    with pytest.warns(UserWarning, match="20 of the 70 ids of 'ad_id'.*dynamic table"):
        fit(module := tiny.click_module(), clicks("day2.csv"), ckpt_path="saved", max_epochs=4)
    assert len(module.trained_ids.ids["ad_id"]) == 50


def test_files_for_validation_and_test_share_the_numbers_of_the_one_for_training():
    write_day("day1.csv", 1)
    write_day("day2.csv", 2, rows=120, columns=("site_id", "ad_id", "dense_age", "dense_price", "label"))
    write_day("day3.csv", 3, rows=70)
    data = clicks("day1.csv", val_path="day2.csv", test_path=["day3.csv", "day2.csv"])
    trainer, _ = fit(tiny.click_module(select_by="val/auc"), data, max_epochs=3)
    assert trainer.callback_metrics["val/auc"] == trainer.callback_metrics["test/auc"] == 1
    assert data.run_artifacts()["split"]["rows"] == {"train": 600, "val": 120, "test": 190}
    assert data.batch("val", 0, 0).dense[:, 0].max() < np.log(2)


def test_retrieval_ranks_alike_on_a_file_in_another_order_and_misses_unknown_items():
    histories = tiny.histories()
    trainer, _ = fit(tiny.paper_module(), tiny.log(Path("one.csv"), histories), max_epochs=3)
    trainer.save_checkpoint("saved")

    def quality(histories):
        return run("test", tiny.paper_module(), tiny.log(Path("two.csv"), histories))[0]

    assert quality(histories[::-1]) == pytest.approx(expected := quality(histories))
    assert expected["test/hr_at_10"] > 0.2
    with pytest.warns(UserWarning, match="no row for 2 of the 62 ids of 'item'"):
        assert quality([[1000, *items, 1001] for items in histories])["test/hr_at_10"] == 0


def test_unknown_items_in_a_history_are_not_taken_for_the_first_row():
    trainer, _ = fit(module := tiny.paper_module(), tiny.log(Path("one.csv"), tiny.histories()))
    trainer.save_checkpoint("saved")
    with pytest.warns(UserWarning, match="no row"):
        run("test", tiny.paper_module(), data := tiny.log(Path("two.csv"), [[0, 1000, 5, 6]]))
    rows = module.recommender.eval().tables(data.batch("test", 0, 0))["item"]
    assert rows.any(dim=1).tolist() == [True, False, True]


def test_what_does_not_fit_the_checkpoint_is_refused():
    train()
    write_day("fewer.csv", 2, columns=("label", "dense_price", "ad_id", "site_id"))
    with pytest.raises(UsageError, match=r"(?s)needs the columns that the model is trained on.*dense_age"):
        run("test", tiny.click_module(), clicks("fewer.csv"))
    with pytest.raises(UsageError, match=r"trained with data\.max_ids at None"):
        run("test", tiny.click_module(), clicks("day1.csv", max_ids=50))
    with pytest.raises(UsageError, match="trained on the features ad_id, site_id, and this data has item"):
        run("test", tiny.paper_module(), InteractionLog(tiny.log(Path("log.csv"), [[1, 2, 3]]).path, batch_size=1))
    ids = Path("saved/vocabulary/0.parquet")
    ids.write_bytes(ids.read_bytes().replace(b"ad", b"da", 1))
    with pytest.raises(UsageError, match="vocabulary, which may be damaged"):
        run("test", tiny.click_module(), clicks("day1.csv"))
    shutil.rmtree("saved/vocabulary")
    with pytest.raises(UsageError, match="has lost its folder `vocabulary`"):
        run("test", tiny.click_module(), clicks("day1.csv"))


def test_a_logs_checkpoint_of_format_1_works_on_its_own_file_with_a_warning():
    write_day("day1.csv", 1)
    with pytest.warns(UserWarning, match="has no vocabulary, so its ids cannot be checked"):
        (result,) = run("test", tiny.click_module(), clicks("day1.csv"), ROOT / "tests/samples/v1/log-checkpoint")
    assert result["test/auc"] == 1


def test_a_checkpoint_of_format_2_works_on_another_file():
    write_day("day2.csv", 2)
    assert run("test", tiny.click_module(), clicks("day2.csv"), SAMPLE / "checkpoint")[0]["test/auc"] == 1

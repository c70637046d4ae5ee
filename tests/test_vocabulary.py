"""An id means the same in every file that a model meets."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import tiny
import torch
from click_logs import write_day, write_quirks
from helpers import ROOT, fit, make_trainer, spooled_rows, spooling_callback
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.callbacks import ModelCheckpoint

from recbench.data import ClickLog, InteractionLog
from recbench.data.files import ClickColumns
from recbench.data.vocabulary import UNKNOWN, extended, for_output
from recbench.errors import UsageError
from recbench.training import DenseOptimizer, Schedule, ShardedStrategy

DYNAMIC = {"dynamic": True, "rows": 200}
SAMPLE = ROOT / "tests/samples/v2"
QUIRKS = ROOT / "tests/samples/v1/quirks-checkpoint"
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


SAVED_WHEN = {
    "after an epoch": ({}, {}),
    "on an epoch's last batch": ({"every_n_train_steps": 10}, {}),
    "after a validation": ({"save_on_train_epoch_end": False}, {}),
    "within an epoch": ({"every_n_train_steps": 6}, {"max_steps": 18}),
    "after an epoch that was cut short": ({}, {"max_steps": 18}),
}


@pytest.mark.parametrize("rows", [250, 1000])
@pytest.mark.parametrize("when", SAVED_WHEN)
def test_on_other_data_the_recipe_starts_afresh_and_then_resumes(when, rows):
    def rates(path, folder, **settings):
        perf, module = spooling_callback(), tiny.click_module(schedule=Schedule(decay="linear"))
        module.dense_optimizer = DenseOptimizer(*settings.pop("optimizer", ("adam", 0.01)))
        saver = ModelCheckpoint(folder, "{step}", save_last=True, save_top_k=-1, **settings.pop("saving", {}))
        fit(module, clicks(path), "cpu", [perf, saver], enable_checkpointing=True, **settings)
        return spooled_rows(perf).dense_lr.tolist()

    write_day("day1.csv", 1)
    write_day("day2.csv", 2, rows=rows)
    first = rates("day1.csv", "first", max_epochs=2, saving=SAVED_WHEN[when][0], **SAVED_WHEN[when][1])
    steps, further = 2 * rows // 62.5, {"max_epochs": 4, "optimizer": ("adam" if rows == 250 else "sgd", 0.5)}
    with pytest.warns(UserWarning, match="a new epoch starts, with the config's rates"):
        second = rates("day2.csv", "second", ckpt_path="first/last.ckpt", **further)
    assert second == pytest.approx(0.5 * (1 - np.arange(steps) / steps))
    halfway = f"second/step={len(first) + len(second) // 2}.ckpt"
    assert rates("day2.csv", "third", ckpt_path=halfway, **further) == second[len(second) // 2 :]


def test_a_resumed_run_says_what_it_cannot_take_from_the_config():
    def resume(path="day1.csv", optimizer=("adam", 0.01), **settings):
        (module := tiny.click_module()).dense_optimizer = DenseOptimizer(*optimizer)
        return fit(module, clicks(path), ckpt_path="saved", **{"max_epochs": 4} | settings)[1]

    train()
    with pytest.warns(UserWarning, match="keeps its dense learning rate of 0.02, not 0.5"):
        resume(optimizer=("adam", 0.5))
    with pytest.raises(UsageError, match="optimizer is Adam"):
        resume(optimizer=("sgd", 0.01))
    write_day("day2.csv", 2)
    with pytest.raises(UsageError, match=r"has done 3 epoch.*Raise trainer\.max_epochs"):
        resume("day2.csv", max_epochs=3)


@pytest.mark.parametrize("batch_size", [60, 240])
def test_a_run_that_resumes_at_or_beyond_the_end_of_a_shorter_epoch_goes_on_with_the_next(batch_size):
    write_day("day1.csv", 1)
    fit(tiny.click_module(), clicks("day1.csv"), max_steps=8)[0].save_checkpoint("saved")
    data = clicks("day1.csv", batch_size=batch_size)
    assert len(fit(tiny.click_module(), data, ckpt_path="saved", max_epochs=2)[1]) == data.batch_count("train")


def test_another_file_is_read_with_the_models_label_and_separator():
    genres = np.array(["Film Noir", "Drama", "Film Noir|Comedy", "Drama|Comedy"] * 150)
    frame = pd.DataFrame({"click": [1, 0] * 300, "dense_price": 0.5, "genres": genres})
    frame.to_csv("day1.csv", index=False)
    frame[genres == "Film Noir"].assign(label=0).to_csv("day2.csv", index=False)
    named = {"columns": ClickColumns(bags=("genres",))}
    fit(tiny.click_module(), clicks("day1.csv", **named), max_epochs=3)[0].save_checkpoint("saved")
    assert run("test", tiny.click_module(), clicks("day2.csv", **named))[0]["test/loss"] < 0.05


def test_ids_of_the_files_for_validation_and_test_do_not_count_as_trained():
    write_day("day2.csv", 2, ads=80)
    with pytest.warns(UserWarning, match="day2.csv: the model has no row for 30 of the 80 ids of 'ad_id'"):
        assert len(train(val_path="day2.csv").trained_ids.ids["ad_id"]) == 50


def test_a_loader_that_numbers_the_ids_for_itself_is_refused():
    trainer = (module := train()).trainer
    write_day("day2.csv", 2)
    assert trainer.test(module, clicks("day1.csv", batch_size=9).test_dataloader())[0]["test/auc"] == 1
    with pytest.raises(UsageError, match="Give the log to the Trainer as datamodule"):
        trainer.test(module, clicks("day2.csv").test_dataloader())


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
    with pytest.raises(UsageError, match=r"trained with data\.log_dense at True"):
        run("test", tiny.click_module(), clicks("day1.csv", log_dense=False))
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


def test_a_checkpoint_of_format_1_gets_its_file_as_it_was_read_then_and_so_do_its_successors():
    write_quirks("quirks.csv")
    with pytest.warns(UserWarning, match="has no vocabulary"):
        trainer, losses = fit(tiny.click_module(), clicks("quirks.csv"), ckpt_path=QUIRKS, max_epochs=4)
    assert max(losses) < 0.05
    trainer.save_checkpoint("saved")
    write_quirks("other.csv", seed=1)
    assert run("test", tiny.click_module(), clicks("other.csv"))[0]["test/auc"] == 1


def test_a_checkpoint_of_format_2_works_on_another_file():
    write_day("day2.csv", 2)
    assert run("test", tiny.click_module(), clicks("day2.csv"), SAMPLE / "checkpoint")[0]["test/auc"] == 1

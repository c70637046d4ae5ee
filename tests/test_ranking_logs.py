"""Interaction logs with labels, actions and features, and with a file for each split."""

import os
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from helpers import fit, make_trainer, recbench, stored_runs
from sklearn.metrics import roc_auc_score

from recbench.data import InteractionLog
from recbench.data.batch import put_together, take_apart
from recbench.data.files import InteractionColumns
from recbench.embeddings import Table, TableOptimizer
from recbench.errors import UsageError
from recbench.models.hstu import HSTUConfig
from recbench.training import DenseOptimizer, HSTURanking, HSTURetrieval, ShardedStrategy

FEATURES = {"action": "rating", "user_features": ("age group",), "event_features": ("device",)}
RATED = {"label": "rating", "threshold": 4}
TABLES = {name: Table(8) for name in ("item", "action", "user_features", "event_features")}
MOVIELENS = Path(os.environ.get("RECBENCH_DATA_DIR", ""), "ml-100k.inter")


def events(users=20, length=12, seed=0):
    """An event's time is its number, so a batch's timestamps say which events it holds."""
    rng, rows = np.random.default_rng(seed), users * length
    user = np.repeat(np.arange(users), length)
    drawn = {"item": rng.integers(30, size=rows), "rating": rng.integers(1, 6, rows)}
    features = {"age group": user % 2, "device": rng.choice(["phone", "tv"], rows)}
    return pd.DataFrame({"user": user, "time": np.arange(rows), **drawn, **features})


def log(frame, columns=RATED | FEATURES, name="log.csv", **settings):
    frame.to_csv(name, index=False)
    settings = {"batch_size": 20, "max_items": 6, "candidates": 3, "train_candidates": 4} | settings
    return InteractionLog(name, columns=InteractionColumns(**columns), **settings)


def ranking(network=None, **settings):
    shape = HSTUConfig(layers=3, width=16, heads=1, head_dim=16, dropout=0, **network or {})
    return HSTURanking(head=[16], network=shape, **{"tables": TABLES} | settings)


def places(batch):
    """Each event's, from its sequence's first candidate."""
    ends = np.repeat(batch.host_item_counts.cumsum() - batch.host_candidate_counts, batch.host_item_counts)
    return np.arange(len(ends)) - ends


def true_times(batch):
    """The batch gives all candidates the first one's."""
    return batch.timestamps.numpy() + places(batch).clip(min=0)


def candidate_times(batch):
    return true_times(batch)[places(batch) >= 0]


def trained(module, data):
    fit(module, data, max_steps=1)
    return module.recommender.eval()


@pytest.mark.parametrize(
    ("holdout", "split", "shown"),
    [
        ("leave_last_out", "val", range(3, 12)),
        ("leave_two_out", "val", range(9)),
        ("leave_two_out", "test", range(3, 12)),
    ],
)
def test_each_users_last_events_are_the_candidates(holdout, split, shown):
    frame = events(users=1)
    batch = log(frame, holdout=holdout).batch(split, 0, 0)
    assert true_times(batch).tolist() == list(shown)
    assert batch.candidate_counts.tolist() == [3]
    assert batch.labels.tolist() == (frame.rating[shown[-3:]] >= 4).tolist()


def test_training_predicts_each_event_equally_often_and_never_sees_a_held_out_one():
    frame, drawn = events(), Counter()
    data = log(frame, holdout="leave_two_out")
    for epoch in range(100):
        batch = data.batch("train", epoch, 0)
        assert (true_times(batch) % 12).max() < 6
        times = candidate_times(batch)
        assert batch.labels.tolist() == (frame.rating[times] >= 4).tolist()
        drawn.update(times % 12)
    assert [drawn[place] for place in range(6)] == pytest.approx([2000 * 4 / 9] * 6, rel=0.1)


def test_the_ranks_together_have_the_samples_of_one():
    data = log(events(), batch_size=10)
    alone = np.concatenate([data.batch("train", 3, index).timestamps for index in range(2)])
    parts = []
    for rank in range(2):
        data.trainer = SimpleNamespace(global_rank=rank, world_size=2)
        parts.append(data.batch("train", 3, 0).timestamps)
    assert np.concatenate(parts).tolist() == alone.tolist()


@pytest.mark.parametrize("network", [{}, {"encoding": "time"}, {"target_group": 8}], ids=str)
@pytest.mark.parametrize("split", ["train", "val"])
def test_a_candidates_label_cannot_reach_its_input(split, network):
    frame = events()
    frame.loc[:4, "rating"] = range(1, 6)  # So that the actions keep their numbers.
    recommender = trained(ranking(network), data := log(frame))
    epoch = next(each for each in range(99) if candidate_times(data.batch(split, each, 0)).min() > 4)
    batch = data.batch(split, epoch, 0)

    def with_other_ratings(times):
        changed = frame.assign(rating=frame.rating.mask(frame.time.isin(times), np.where(frame.rating < 4, 5, 1)))
        return log(changed, name="other.csv").batch(split, epoch, 0)

    flipped = with_other_ratings(candidates := candidate_times(batch))
    assert (flipped.labels != batch.labels).all()
    assert flipped.ids.values().equal(batch.ids.values())
    assert recommender(flipped).logits.equal(recommender(batch).logits)
    # The history's ratings do reach it, so the model would have shown a leak.
    of_history = with_other_ratings(np.setdiff1d(frame.time[5:], candidates))
    assert not recommender(of_history).logits.allclose(recommender(batch).logits)


def test_the_time_until_the_next_event_cannot_reach_a_candidate():
    """In a log of watch times, it is the label."""
    recommender = trained(ranking({"encoding": "time"}), log(frame := events()))

    def logits(late_from):
        later = frame.assign(time=frame.time + 9000 * (frame.time % 12 >= late_from))
        return recommender(log(later).batch("val", 0, 0)).logits

    assert logits(10).equal(logits(12))
    assert not logits(9).allclose(logits(12))


def test_a_users_features_do_not_pass_later_items_on_to_earlier_ones():
    network = HSTUConfig(layers=3, width=16, heads=1, head_dim=16, dropout=0)
    recommender = trained(HSTURetrieval(tables=TABLES, network=network), data := log(events(), FEATURES))
    batch = data.batch("train", 0, 0)
    rows = {name: values.detach().requires_grad_() for name, values in recommender.tables(batch).items()}
    recommender.model.encoder(batch, rows)[2].sum().backward()
    reached = {name: values.grad.any(dim=1).nonzero()[:, 0].tolist() for name, values in rows.items()}
    assert reached == {"item": [0, 1, 2], "action": [0, 1], "device": [0, 1, 2], "age_group": [0]}


def test_ranking_learns_from_features_and_reports_the_items_mean_rating_beside_it(device):
    frame = events(users=200)
    frame["rating"] = 1 + 2 * (frame["age group"] + (frame.device == "tv")) - (frame.item % 2) * (frame["age group"])
    rates = {"optimizer": DenseOptimizer(lr=0.01), "table_optimizer": TableOptimizer(lr=0.1)}
    tables = {name: table for name, table in TABLES.items() if name != "action"}
    data = log(frame, RATED | FEATURES | {"action": None})
    metrics = fit(ranking(tables=tables, **rates), data, device, max_epochs=6)[0].callback_metrics
    held_out = frame.time % 12 >= 9
    means = frame[held_out].item.map(frame[~held_out].groupby("item").rating.mean())
    assert metrics["val/item_mean_auc"] == pytest.approx(roc_auc_score(frame[held_out].rating >= 4, means))
    assert metrics["val/auc"] > 0.99


def test_actions_can_be_the_tasks():
    frame = events().assign(kind=lambda frame: np.array(["view", "click", "buy"])[frame.rating % 3])
    data = log(frame, {"label": "kind", "positive": ("buy", "click"), "action": "kind"})
    batch = data.batch("val", 0, 0)
    assert batch.labels.tolist() == frame.kind[candidate_times(batch)].map({"view": 0, "buy": 1, "click": 2}).tolist()
    metrics = fit(ranking(tables={"item": Table(8), "action": Table(8)}), data)[0].callback_metrics
    assert metrics["val/auc"] == pytest.approx((metrics["val/auc/buy"] + metrics["val/auc/click"]) / 2)


def test_a_model_keeps_its_tasks_whichever_of_them_another_file_has():
    frame = events().assign(kind=lambda frame: np.array(["view", "click", "buy"])[frame.rating % 3])

    def judge(frame, *positive):
        trainer = make_trainer(strategy=ShardedStrategy())
        return trainer.test(module, log(frame, {"label": "kind", "positive": positive}), verbose=False)[0]

    fit(module := ranking(tables={"item": Table(8)}), log(frame, {"label": "kind", "positive": ("buy", "click")}))
    with pytest.warns(UserWarning, match="No event is positive for the task 'buy'"):
        assert "test/auc/click" in judge(frame.replace("buy", "view"), "buy", "click")
    with pytest.raises(UsageError, match="tasks are buy, click"):
        judge(frame, "click", "buy")


def test_a_splits_file_that_does_not_follow_the_history_is_named():
    frame = events()
    frame[frame.time % 12 > 6].to_csv("val.csv", index=False)
    with pytest.warns(UserWarning, match=r"20 users' events in val\.csv begin before their last one in log\.csv"):
        log(frame, val_path="val.csv").check_first_batch("val")


def test_the_balancer_can_move_such_samples():
    batch = (data := log(events())).batch("train", 0, 0)
    moved = put_together(take_apart(batch, data.schema).transposed(np.arange(20)[::-1]).transposed(), batch)
    recommender = trained(ranking(), data)
    assert moved.blanks.values().sum() == batch.host_candidate_counts.sum()
    assert recommender(moved).loss_sum.item() == pytest.approx(recommender(batch).loss_sum.item(), rel=1e-5)


@pytest.mark.parametrize("columns", [RATED | FEATURES, {}], ids=["ranking", "retrieval"])
def test_every_event_of_a_splits_own_file_is_judged_from_the_files_before(columns):
    frame = events(users=3).assign(item=lambda frame: frame.time * 7 % 5)
    part = np.select([frame.time % 12 < 4, frame.time % 12 < 8], ["train", "val"], "test")
    part[frame.user == 2] = "test"  # Who has no history.
    for name in ("val", "test"):
        frame[part == name][::-1].to_csv(f"{name}.csv", index=False)
    data = log(frame[part == "train"], columns, val_path="val.csv", test_path="test.csv", batch_size=99)
    raw = data.id_vocabulary().ids["item"].cast(pa.int64()).to_numpy()
    for split, history in (("val", range(4)), ("test", range(2, 8))):
        batch, wanted = data.batch(split, 0, 0), frame[part == split]
        shown = true_times(batch)
        assert raw[batch.ids["item"].values()].tolist() == frame.item[shown].tolist()
        if columns:
            times = candidate_times(batch)
            assert sorted(times) == wanted.time.tolist()
            assert batch.labels.tolist() == (frame.rating[times] >= 4).tolist()
            shown = np.setdiff1d(shown, times)
        else:
            assert sorted(raw[batch.holdout.items]) == sorted(wanted.item)
        assert set(shown) == {12 * user + place for user in (0, 1) for place in history}
    assert set(np.concatenate([data.batch("train", epoch, 0).timestamps % 12 for epoch in range(9)])) == {0, 1, 2, 3}


def test_candidates_without_ratings_get_the_scores_that_they_would_have_in_the_log():
    frame = events()
    fit(ranking(), log(frame))[0].save_checkpoint("saved")

    def predict(data):
        tables = make_trainer(strategy=ShardedStrategy()).predict(ranking(), data, ckpt_path="saved")
        return pa.concat_tables(tables).to_pandas()

    within, last = predict(log(frame)), frame.time % 12 >= 9
    assert within[["user", "item"]].to_numpy().tolist() == frame[last][["user", "item"]].to_numpy().tolist()
    frame[last].drop(columns="rating").to_csv("candidates.csv", index=False)
    pd.testing.assert_frame_equal(predict(log(frame[~last], predict_path="candidates.csv")), within)


def test_held_out_events_without_a_positive_label_are_named_before_training():
    frame = events().assign(rating=lambda frame: frame.rating.where(frame.time % 12 < 9, 1))
    with pytest.warns(UserWarning, match=r"validation events of log\.csv have no positive label in 'rating'"):
        fit(ranking(), log(frame), max_steps=1)


@pytest.mark.slow
def test_the_experiment_runs_on_two_balanced_ranks():
    events(users=40, length=30).to_csv("log.csv", index=False)
    settings = ["trainer.max_epochs=10", "trainer.devices=2", "model.balance=true", "model.pipeline=sparse_dist"]
    printed, told = recbench("run", "movielens-ranking", "--data=log.csv", *(f"--set={each}" for each in settings))
    assert "label: rating, positive from 4" in told
    assert "Item-mean" in printed
    (run,) = stored_runs("movielens-ranking")
    assert 0.3 < run.data.metrics["val/auc"] < 0.7  # The ratings are random.
    (used,) = run.inputs.dataset_inputs
    assert (Path(used.dataset.name).name, used.tags[0].value) == ("log.csv", "training")


@pytest.mark.slow
@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs MovieLens 100K in RECBENCH_DATA_DIR")
def test_the_experiment_beats_the_items_mean_rating_on_movielens():
    recbench("run", "movielens-ranking", "--data", MOVIELENS)
    (run,) = stored_runs("movielens-ranking")
    assert run.data.metrics["val/auc"] > run.data.metrics["val/item_mean_auc"] + 0.02

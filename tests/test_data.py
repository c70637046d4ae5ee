import json
import os
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml
from test_docs import blocks

from recbench.data import InteractionLog
from recbench.runner import experiment
from recbench.training.cli import DryRun
from recbench.training.quality import holdout_ranks, retrieval_quality

MOVIELENS = Path(os.environ.get("RECBENCH_DATA_DIR", "")) / "ml-100k.inter"
CLEAN = "user_id,item_id,timestamp\nann,007,120\nbob,7,60\nann,7,60\n"


def write(text):
    path = Path("log.csv")
    path.write_text(text)
    return path


def on_rank(data, rank, ranks):
    data.trainer = SimpleNamespace(global_rank=rank, world_size=ranks)
    return data


@pytest.mark.parametrize("kind", ["ranking", "dlrm"])
def test_synthetic_batches_depend_on_seed_rank_epoch_and_index_alone(kind):
    def ids(seed=0, rank=0, split="train", epoch=0, index=0):
        return tuple(on_rank(tiny.data(kind, seed=seed), rank, 2).batch(split, epoch, index).ids.values().tolist())

    assert ids() == ids()
    assert len({ids(), ids(seed=1), ids(rank=1), ids(split="val"), ids(epoch=1), ids(index=1)}) == 6
    assert ids(split="val", epoch=3) == ids(split="val")


def test_a_pool_replays_the_first_batches():
    fresh, pooled = (
        [batch.labels.tolist() for batch in tiny.data("dlrm", pool=n).train_dataloader()] for n in (None, 4)
    )
    assert pooled == fresh[:4] + fresh[:2] != fresh


def test_the_workload_is_described_from_the_batches():
    described = tiny.data("dlrm", batch_size=500).run_artifacts()["workload"]["features"]
    assert list(described) == ["plain_0", "plain_1", "plain_2", "weighted"]
    feature = described["weighted"]
    assert feature["length_p50"] == 2
    assert feature["length_max"] == 4
    assert 0.3 < feature["top_1_percent_share"] < 0.5
    assert 0.2 < feature["unique_share"] < 0.4


def histories(users, length):
    """User u has items 100u, 100u + 1, ..., in that order in time, and the reverse in the file."""
    rows = [f"{user},{100 * user + step},{step}" for user in range(users) for step in reversed(range(length))]
    return str(write("\n".join(["user,item,time", *rows])))


@pytest.mark.parametrize(
    ("holdout", "split", "shown", "target"),
    [
        ("leave_last_out", "train", [2, 3, 4], None),
        ("leave_last_out", "val", [2, 3, 4], 5),
        ("leave_two_out", "train", [1, 2, 3], None),
        ("leave_two_out", "val", [1, 2, 3], 4),
        ("leave_two_out", "test", [2, 3, 4], 5),
    ],
)
def test_held_out_items_stay_out_of_the_input(holdout, split, shown, target):
    batch = InteractionLog(histories(1, 6), max_items=3, holdout=holdout, batch_size=4).batch(split, 0, 0)
    # Items are numbered in the file's order, so number 5 is the first in time.
    assert (5 - batch.ids.values()).tolist() == batch.timestamps.tolist() == shown
    if target is None:
        assert batch.holdout is None
    else:
        assert (5 - batch.holdout.items).tolist() == [target]
        assert (5 - batch.holdout.seen[1]).tolist() == list(range(target))


@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_each_user_is_in_one_batch_of_an_epoch(ranks):
    data = InteractionLog(histories(23, 2), batch_size=4)
    orders = []
    for epoch in range(2):
        batches = [
            on_rank(data, rank, ranks).batch("train", epoch, index)
            for rank in range(ranks)
            for index in range(on_rank(data, rank, ranks).batch_count("train"))
        ]
        assert all(1 <= len(batch.item_counts) <= 4 for batch in batches)
        orders.append((torch.cat([batch.ids.values() for batch in batches]) // 2).tolist())
        assert sorted(orders[-1]) == list(range(23))
    assert orders[0] != orders[1]


def test_users_too_short_to_hold_out_are_counted():
    with pytest.warns(UserWarning, match="1 users .* left out"):
        assert InteractionLog(str(write(CLEAN)), batch_size=4).batch("val", 0, 0).item_counts.tolist() == [1]


def test_a_run_states_its_split():
    path = write("7 1 2 3 4\n8 1 2\n9 5 2 1\n")
    data = InteractionLog(str(path), holdout="leave_two_out", batch_size=4)
    with pytest.warns(UserWarning, match="left out"):
        split = json.loads(json.dumps(data.run_artifacts()["split"]))
    assert [split[key] for key in ("file", "rows", "users", "items", "users_left_out")] == ["log.csv", 9, 3, 5, 1]
    assert split["val"] == {"input": "all but each user's last two items", "target": "each user's second-last item"}
    assert split["test"]["target"] == "each user's last item"


def test_the_manuals_columns_reach_the_reader_through_a_config():
    write("shopper,isbn,bought\nann,a,02/01/2024 00:00\nann,b,01/01/2024 00:00\n")
    shown = next(text for _, text in blocks("columns.md") if "shopper" in text)
    config = experiment.load(experiment.find("movielens")).config(
        "hstu", "small", [{"data.path": "log.csv"}, {"data": yaml.safe_load(shown)}]
    )
    Path("config.yaml").write_text(yaml.safe_dump(config))
    batch = DryRun(["fit", "--config=config.yaml"]).datamodule.batch("val", 0, 0)
    assert batch.ids.values().tolist() == [1]
    assert batch.timestamps.tolist() == [1_704_067_200]


def test_a_bare_class_name_is_found_and_recorded_by_its_short_path():
    data = {"class_path": "InteractionLog", "init_args": {"path": histories(2, 3), "batch_size": 4}}
    config = experiment.load(experiment.find("movielens")).config("hstu", "small", []) | {"data": data}
    Path("config.yaml").write_text(yaml.safe_dump(config))
    assert DryRun(["fit", "--config=config.yaml"]).config.fit.data.class_path == "recbench.data.InteractionLog"


def test_a_log_without_times_gives_batches_without():
    data = InteractionLog(str(write("7 1 2 3 4\n9 5 2 1\n")), batch_size=4)
    batch = data.batch("test", 0, 0)
    assert data.schema.timestamps is False
    assert batch.timestamps is None
    assert batch.ids.values().tolist() == [0, 1, 2, 4, 1]
    assert batch.holdout.items.tolist() == [3, 0]


@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs MovieLens 100K in RECBENCH_DATA_DIR")
def test_popularity_scores_its_known_figures_on_movielens():
    batch = InteractionLog(str(MOVIELENS), batch_size=1000).batch("val", 0, 0)
    popularity = torch.bincount(batch.holdout.seen[1], minlength=1682).expand(943, -1)
    quality = retrieval_quality(holdout_ranks(popularity, batch.holdout))
    assert quality == pytest.approx({"hr_at_10": 0.086, "ndcg_at_10": 0.045}, abs=0.002)

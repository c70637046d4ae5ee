from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
from helpers import ROOT

from recbench.data import InteractionLog
from recbench.errors import UsageError
from recbench.readers.log_file import read_interactions
from recbench.training.quality import holdout_ranks, retrieval_quality

MOVIELENS = ROOT.parent / "shared/data/ml-100k.inter"
CLEAN = "user_id,item_id,timestamp\nann,007,120\nbob,7,60\nann,7,60\n"


def write(text, encoding="utf-8"):
    path = Path("log.csv")
    path.write_bytes(text.encode(encoding))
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
    assert (feature["length_p50"], feature["length_max"]) == (2, 4)
    assert 0.3 < feature["top_1_percent_share"] < 0.5
    assert 0.2 < feature["unique_share"] < 0.4


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (CLEAN, "utf-8"),
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace("\n", "\r\n").rstrip(), "utf-8"),
        ("My export\n\n" + CLEAN.replace("\nbob", "\n\n,,\n  \nbob"), "utf-8"),
        ('Time,rating,"Movie ID",userId\n120,1, 007 ,"ann"\n6e1,,7,bob\n60.0,5,7,ann\n', "utf-8"),
        (CLEAN.replace("user_id,item_id,timestamp", "user_id:token,item_id:token,timestamp:float"), "utf-8"),
        (CLEAN.replace("120", "1970-01-01T01:02:00+01:00").replace("60", "1970-01-01 00:01"), "utf-8"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(text, encoding):
    log = read_interactions(write(text, encoding))
    assert (log.users.tolist(), log.items.tolist(), log.seconds.tolist()) == (
        [0, 1, 0],
        [0, 1, 1],
        [120, 60, 60],
    )


@pytest.mark.parametrize(
    ("zeros", "units"), [(0, []), (3, ["milliseconds."]), (6, ["microseconds."]), (9, ["nanoseconds."])]
)
def test_epoch_times_are_read_in_their_own_unit(zeros, units, recwarn):
    seconds = [874_724_710, 1_700_000_000, 1_700_000_060]
    log = read_interactions(write("user,item,time\n" + "".join(f"ann,7,{each * 10**zeros}\n" for each in seconds)))
    assert log.seconds.tolist() == seconds
    assert [str(warning.message).split()[-1] for warning in recwarn] == units


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        ("1,2,3\n", "no header"),
        ("user,item,time\n", "no rows"),
        ("user,uid,item,time\n1,1,1,1\n", "line 1: several columns could be the user"),
        (CLEAN + "\ncy,1\n", "line 6 has 2 fields"),
        (CLEAN + "\n,1,5\n", "line 6: the user '' is missing"),
        (CLEAN + "cy,#REF!,5\n", "line 5: the item '#REF!' is missing"),
        (CLEAN + "cy,1,soon\n", "line 5: the time 'soon'"),
        (CLEAN.replace("120", "01/02/2024"), "line 2: the time '01/02/2024'"),
        (CLEAN + "café,1,5\n", "line 5: this is not UTF-8"),
    ],
)
def test_a_broken_log_is_refused_with_its_line(text, message):
    with pytest.raises(UsageError, match=message):
        read_interactions(write(text, "latin-1"))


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


@pytest.mark.skipif(not MOVIELENS.exists(), reason="needs a copy of MovieLens 100K")
def test_popularity_scores_its_known_figures_on_movielens():
    batch = InteractionLog(str(MOVIELENS), batch_size=1000).batch("val", 0, 0)
    popularity = torch.bincount(batch.holdout.seen[1], minlength=1682).expand(943, -1)
    quality = retrieval_quality(holdout_ranks(popularity, batch.holdout))
    assert quality == pytest.approx({"hr_at_10": 0.086, "ndcg_at_10": 0.045}, abs=0.002)

"""Columns get the roles that they are given, are guessed only where that is safe, and give one id one spelling."""

import uuid
from decimal import Decimal
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbench.data.files import (
    ClickColumns,
    ColumnsError,
    InteractionColumns,
    numbering,
    read_any,
    read_clicks,
    read_interactions,
    text,
)
from recbench.errors import UsageError

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

EVENTS = """user,item,time,stars,did,liked,city,device
ann,x,30,4.5,buy,1,Rome,phone
bob,y,10,2,view,0,,pc
ann,y,20,4,cart,yes,Oslo,NULL
bob,z,40,3.5,buy,0,NaN,phone
"""
BAGS = "label,sold,price,ad,seen,dwell,share,request\n1,1,2,a,7^8,.5^2,1.5,r1\n0,0,3,b,,,0,r1\n1,0,4,a,8,3,2,r2\n"
NOON = 1_677_672_000  # Of 1 March 2023


def write(content):
    path = Path("log")
    if isinstance(content, str):
        path.write_text(content)
    else:
        pq.write_table(pa.table(content), path)
    return path


def spelled(categories):
    return categories.ids.take(categories.codes).to_pylist()


def lists(bag):
    return [spelled(bag)[start:end] for start, end in zip(bag.offsets, bag.offsets[1:], strict=False)]


def test_labels_actions_and_features_follow_their_events():
    columns = InteractionColumns(
        label="stars", threshold=4, action=5, user_features=("city", "user"), event_features=("device",)
    )
    with pytest.warns(UserWarning, match="'city': not the same in all events of a user"):
        log = read_interactions(write(EVENTS), columns)
    assert log.user_ids.to_pylist() == ["ann", "bob"]
    assert log.item_ids.take(log.items).to_pylist() == ["y", "x", "y", "z"]
    assert log.ratings.tolist() == [[4], [4.5], [2], [3.5]]
    assert (log.threshold, log.task_names, log.time_range) == (4, ("stars",), (10, 40))
    assert spelled(log.action) == ["cart", "buy", "view", "buy"]
    assert spelled(log.event_features["device"]) == [None, "phone", "pc", "phone"]
    assert spelled(log.user_features["city"]) == ["Oslo", None]  # Of the first in time, not in the file.
    assert spelled(log.user_features["user"]) == ["ann", "bob"]
    assert log.columns["action"] == "did"
    assert log.columns["left_out"] == ["liked"]
    assert "label: stars, positive from 4\n" in log.account()


@pytest.mark.parametrize(
    ("columns", "tasks", "labels"),
    [
        (InteractionColumns(label="liked"), ("liked",), [[1], [1], [0], [0]]),
        (InteractionColumns(label="did", positive=("buy", "cart")), ("buy", "cart"), [[0, 1], [1, 0], [0, 0], [1, 0]]),
        (InteractionColumns(label=4, positive=(4.0, "4.5")), ("4", "4.5"), [[1, 0], [0, 1], [0, 0], [0, 0]]),
        (InteractionColumns(label=("stars",), threshold=3.5, time=False), ("stars",), [[1], [1], [0], [1]]),
    ],
)
def test_ratings_from_the_threshold_on_are_the_labels(columns, tasks, labels):
    log = read_interactions(write(EVENTS), columns)
    assert log.task_names == tasks
    assert (log.ratings >= log.threshold).tolist() == labels


def test_a_rating_at_a_threshold_that_float32_rounds_is_positive():
    log = read_interactions(write("user,item,time,r\na,x,1,0.7\n"), InteractionColumns(label="r", threshold=0.7))
    assert log.ratings.astype(float) >= log.threshold


def test_movielens_third_column_is_its_rating():
    log = read_interactions(write("1\t2\t5\t881250949\n"), InteractionColumns(label="rating", threshold=4))
    assert log.ratings.tolist() == [[5]]
    assert log.account().endswith("The times run from 1997-12-04 15:55:49 to 1997-12-04 15:55:49 UTC.")


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"label": "stars"}, "line 2: the label '4.5' is neither 0 nor 1. Set data.columns.threshold .*positive"),
        ({"label": "did", "threshold": 1}, "line 2: the label 'buy' is not a number"),
        ({"label": "did", "positive": ("sell",)}, "'sell' .* never occurs in 'did', which has .*'buy', 'view'"),
        ({"label": "liked", "event_features": ("liked",)}, "'liked' is the label, and as a feature"),
        ({"action": "did", "user_features": (5,)}, "'did' is the action, and as a feature"),
        ({"label": "item"}, "'item' is used twice"),
        ({"threshold": 4}, "need a label"),
        ({"label": "did", "threshold": 4, "positive": ("buy",)}, "both threshold and positive"),
    ],
)
def test_wrong_roles_of_interactions_are_refused(columns, message):
    with pytest.raises(UsageError, match=message):
        read_interactions(write(EVENTS), InteractionColumns(**columns))


def test_a_file_without_outcomes_is_read_with_the_columns_of_one_that_has_them():
    log = read_interactions(write(EVENTS), InteractionColumns(label="rating", threshold=4), labelled=False)
    assert (log.ratings, log.task_names) == (None, ("rating",))
    columns = ClickColumns(("bought", "kept"), ("price",), ("request", "ad"), ("seen",), weight="w", ignore=("later",))
    clicks = read_clicks(write(BAGS), columns, labelled=False)
    assert (clicks.labels, clicks.weights, clicks.label_names) == (None, None, ("bought", "kept"))
    assert clicks.categorical_names == ("request", "ad")
    with pytest.raises(ColumnsError, match="no column 'bought'"):
        read_clicks(write(BAGS), columns)


def with_times(**columns):
    return write(pd.DataFrame({"user": "ann", "item": ["x", "y", "z"], **columns}).to_csv(index=False))


MOMENTS = NOON + np.array([7200, 0, 3600])


@pytest.mark.parametrize(
    ("columns", "time"),
    [
        ({"date": 20230301, "hourmin": [1400, 1200, 1300], "time_ms": 1000 * MOMENTS}, "time_ms"),
        ({"date": "2023-03-01", "timestamp": MOMENTS}, "timestamp"),
        ({"date": "2024-06-01", "timestamp": MOMENTS}, "timestamp"),
        ({"date": "2023-03-01", "click_time": MOMENTS}, "click_time"),
        ({"event_time": MOMENTS, "time": [3, 290, 133]}, "event_time"),
        ({"timestamp": MOMENTS, "created_at": MOMENTS[::-1] - 10**6, "watch_time": 5}, "timestamp"),
        ({"timestamp": [3, 1, 2], "signup_time": NOON + 1}, "timestamp"),
    ],
)
def test_the_column_that_plainly_has_the_times_is_taken_and_named(columns, time):
    with pytest.warns(UserWarning, match=f"'{time}' is taken for the time, and not"):
        log = read_any(with_times(**columns))
    assert log.columns["time"] == time
    assert log.items.tolist() == [1, 2, 0]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"time": MOMENTS, "timestamp": MOMENTS[::-1]}, "could be the time: 'time', 'timestamp'"),
        ({"date": "2023-03-01", "time": ["14:00", "12:00", "13:00"]}, "could be the time: 'date', 'time'"),
        ({"date": "2024-06-01", "created_at": MOMENTS}, "could be the time: 'date', 'created_at'"),
        ({"time": [3, 290, 133], "started_at": MOMENTS}, "could be the time: 'time', 'started_at'"),
        ({"stars": 4, "bought": MOMENTS}, "no column is named as the time, but times are in 'bought'"),
        ({"bought": "01/02/2023"}, "but times are in 'bought'"),
    ],
)
def test_a_time_in_doubt_is_asked_for(columns, message):
    path = with_times(**columns)
    with pytest.raises(ColumnsError, match=message):
        read_any(path)
    log = read_any(path, InteractionColumns(time=False))
    assert (log.items.tolist(), log.seconds, log.time_range) == ([0, 1, 2], None, None)


@pytest.mark.parametrize(
    "times",
    [
        ["3/13/2023 12:30:00 PM", "3/13/2023 12:30:00 AM", "3/13/2023 1:30:00 AM"],
        ["13/03/2023 12:30 pm", "13/03/2023 12:30 am", "13/03/2023 01:30 am"],
        ["1.6787106E+12", "1.6786674E+12", "1.678671E+12"],
        ["1678710600000", "1678667400000", "1.678671e+12"],
    ],
)
def test_times_on_a_12_hour_clock_or_with_exponents_are_read(times):
    assert read_any(with_times(time=times)).seconds.tolist() == [1678667400, 1678671000, 1678710600]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("user,item,time\na,x,1.70137E+12\na,y,1.7046E+12\n", "line 2: the time '1.70137E.12' was rounded"),
        ("user,item,time\na,x,1701369987000\na,y,1.7046E+12\n", "line 3: the time '1.7046E.12' was rounded"),
        ({"user": [1], "item": [1], "time": pa.array([1.7e9], pa.float32())}, "row 1: the time .* has lost digits"),
        ({"user": [1, 1], "item": [1.0, 2.0**60], "time": [1, 2]}, "row 2: the item .* has lost digits"),
        ({"label": [1], "ad_id": pa.array([2.0**24], pa.float32())}, "row 1: the 'ad_id' value .* has lost digits"),
        ("label,ad_id\n1,1152921504606846976.0\n", "line 2: the 'ad_id' value .* has lost digits"),
        ("label,ad_id\n1,7\n0,1.23E+15\n", "line 3: the 'ad_id' value '1.23E.15' was rounded"),
        ("label,ad_id\n1,7\n0,#REF!\n", "line 3: the 'ad_id' value '#REF!' is a spreadsheet's error"),
    ],
)
def test_ids_and_times_that_have_lost_digits_are_refused(content, message):
    with pytest.raises(UsageError, match=message):
        read_any(write(content))


KEY = uuid.UUID(int=2**127 + 5)


@pytest.mark.parametrize(
    ("stored", "ids"),
    [
        ([7, None, -3, 7], ["7", None, "-3"]),
        ([7.0, float("nan"), None, 1e10], ["7", None, "10000000000"]),
        ([7.0, 2.5, 1e10], ["7", "2.5", "10000000000"]),
        (["7", "7.0", "7.00", "7E+0", "007", "-3.0", "1e5"], ["7", "007", "-3", "1e5"]),
        (["4.5", "4.5E+00", "1.10", "1.1"], ["4.5", "1.10", "1.1"]),
        (["", "NULL", "NaN", None, r"\N", "Oslo"], [None, "Oslo"]),
        ([Decimal("7.00"), Decimal(f"{2**60 + 1}.00")], ["7", str(2**60 + 1)]),
        (pa.array([2**64 - 1, 7], pa.uint64()), [str(2**64 - 1), "7"]),
        ([True, False, None], ["true", "false", None]),
        (["True", "TRUE", "true", "False"], ["true", "false"]),
        (["日本😀".encode(), b"\xc0\xaf", b"\xed\xa0\x80", b"a\xe6"], ["日本😀", "c0af", "eda080", "61e6"]),
        (["é".encode(), b"7.0", b"\xff\x00", None], ["é", "7", "ff00", None]),
        (pa.array([KEY.bytes], pa.binary(16)), [str(KEY)]),
    ],
)
def test_an_id_has_one_spelling_however_it_was_stored(stored, ids):
    log = read_clicks(write({"label": [0] * len(stored), "ad_id": stored}))
    assert log.vocabularies[0].type == pa.large_string()
    assert log.vocabularies[0].to_pylist() == ids
    assert log.id_counts == (len(ids),)


@settings(max_examples=40)
@given(st.lists(st.tuples(st.lists(st.none() | st.integers(-3, 70), min_size=1), st.booleans()), min_size=1))
def test_blocks_of_integers_and_of_text_share_their_numbers(blocks):
    codes, expected = [], {}
    numbers = numbering.Numbering(codes.extend)
    for ids, is_text in blocks:
        block = pa.array(ids, pa.int64())
        numbers.add(block.cast(pa.string()).fill_null("") if is_text else block)
        if len(ids) % 2:
            numbers.flush()
    vocabulary = numbers.vocabulary().to_pylist()
    texts = ["" if each is None else str(each) for ids, _ in blocks for each in ids]
    assert codes == [expected.setdefault(text, len(expected)) for text in texts]
    assert vocabulary == list(expected)


@pytest.mark.parametrize("block", [70, 2**20])
@pytest.mark.filterwarnings("error::UserWarning")
def test_bags_weights_keys_and_several_labels(block, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", block)
    columns = ClickColumns(
        ("label", "sold"), ("price",), id_weights={"seen": "dwell"}, weight="share", keys=("request",)
    )
    log = read_clicks(write(BAGS), columns)
    assert log.labels.tolist() == [[1, 1], [0, 0], [1, 0]]
    assert lists(log.bags["seen"]) == [["7", "8"], [], ["8"]]
    assert log.bags["seen"].weights.tolist() == [0.5, 2, 3]
    assert log.weights.tolist() == [1.5, 0, 2]
    assert spelled(log.keys["request"]) == ["r1", "r1", "r2"]
    assert log.columns == {
        "label": ["label", "sold"],
        "dense": ["price"],
        "categorical": ["ad"],
        "bags": ["seen"],
        "id_weights": ["dwell"],
        "weight": "share",
        "keys": ["request"],
    }


@pytest.mark.parametrize(
    "cells",
    [
        ["7^8^9", "", "8"],
        ["7|8.0|9|", "NULL", "8"],
        ["7,8,9", "", "8"],
        ["7 8  9", "", "8"],
        ["[7, 8, 9]", "[]", "[8]"],
        ["[7 8\n 9]", "", "[8]"],
        ["['7', '8', '9']", "[]", '["8"]'],
        ["{7,8,9}", "{}", "{8}"],
    ],
)
@pytest.mark.parametrize("columns", [None, ClickColumns(categorical=("seen",)), ClickColumns(bags=("seen",))])
def test_joined_numbers_are_a_bag(cells, columns):
    log = read_clicks(write({"label": [1, 0, 1], "seen": cells}), columns)
    assert lists(log.bags["seen"]) == [["7", "8", "9"], [], ["8"]]
    assert log.dense_names == log.categorical_names == ()


def test_joined_words_are_a_bag_once_they_are_named():
    path = write({"label": [1, 0], "genres": ["Film Noir|Drama", "Drama"], "cross": ["US|en", "CH|fr"]})
    with pytest.warns(UserWarning, match="'genres': each cell is read as one id"):
        assert read_clicks(path).categorical_names == ("genres", "cross")
    log = read_clicks(path, ClickColumns(categorical=("genres", "cross")))
    assert lists(log.bags["genres"]) == [["Film Noir", "Drama"], ["Drama"]]
    assert log.categorical_names == ("cross",)
    assert not read_clicks(path, ClickColumns(categorical=("genres",), bags=())).bags
    log = read_clicks(path, ClickColumns(bags=("genres",), bag_separator=" "))
    assert lists(log.bags["genres"]) == [["Film", "Noir|Drama"], ["Drama"]]


@pytest.mark.parametrize(
    "cells", [["[18-25]", "[26-35]"], ["[0, 5]", "[6, 9]"], ["{ab-12}", "{cd-34}"], ["[new] a b", "c"], ["1^2", "3^4"]]
)
def test_ranges_titles_and_crosses_are_single_ids(cells):
    assert read_clicks(write({"label": [1, 0], "kind": cells})).vocabularies[0].to_pylist() == cells


def test_list_columns_are_bags_and_lists_of_fractions_are_their_weights_or_left_out():
    lists_of = {"seen": [[7, None], None, [7]], "dwell": [[0.5, 1], [], [2]], "tags": [["a"], ["b", "a"], []]}
    path = write({"label": [1, 0, 1], **lists_of, "place": [{"x": 1}] * 3})
    log = read_any(path)
    assert lists(log.bags["seen"]) == [["7", None], [], ["7"]]
    assert lists(log.bags["tags"]) == lists_of["tags"]
    assert log.columns["left_out"] == ["dwell", "place"]
    assert read_any(path, ClickColumns(id_weights={"seen": "dwell"})).bags["seen"].weights.tolist() == [0.5, 1, 2]
    with pytest.raises(ColumnsError, match="'dwell' holds list"):
        read_any(path, ClickColumns(dense=("dwell",)))


def test_verbatim_ids_keep_each_spelling_apart():
    path = write("label,city\n1,7.0\n0,NA\n1,\n0,7\n1,NA\n")
    log = read_clicks(path, ClickColumns(categorical=("city",), verbatim=True))
    assert log.vocabularies[0].to_pylist() == ["7.0", "NA", None, "7"]
    assert log.categorical[:, 0].tolist() == [0, 1, 2, 3, 1]


def test_a_quoted_id_keeps_its_commas_and_a_bag_may_always_be_empty():
    path = write({"label": [1], "tags": ['["a, b", "it\'s"]'], "none": [""]})
    log = read_clicks(path, ClickColumns(bags=("tags", "none")))
    assert lists(log.bags["tags"]) == [["a, b", "it's"]]
    assert lists(log.bags["none"]) == [[]]


@pytest.mark.parametrize(
    ("change", "columns", "message"),
    [
        (
            (".5^2", ".5"),
            {"id_weights": {"seen": "dwell"}},
            "line 2: the weights '.5' do not match the 2 ids of 'seen'",
        ),
        ((".5^2", ".5^inf"), {"id_weights": {"seen": "dwell"}}, "line 2: the 'seen' weight 'inf' is not a number"),
        (("1.5", "-1"), {"weight": "share"}, "line 2: the weight '-1' is negative"),
        (("1.5", ""), {"weight": "share"}, "line 2: the weight '' is not a number"),
        (("7^8", "[7 8 ... 9]"), {"bags": ("seen",)}, "line 2: the list .* is cut short"),
        (("1,0,4", "1,2,4"), {"label": ("label", "sold")}, "line 4: the 'sold' label '2' is neither"),
        (("", ""), {"ignore": ("sld",)}, "no column 'sld'.*Did you mean 'sold'"),
        (("", ""), {"ignore": ("ad",), "categorical": ("ad",)}, "'ad' is used twice"),
    ],
)
def test_wrong_bags_and_weights_are_refused(change, columns, message):
    with pytest.raises(UsageError, match=message):
        read_clicks(write(BAGS.replace(*change)), ClickColumns(**columns))


@pytest.mark.parametrize("name", ["conversion", "is_like", "Purchased", "label_7d", "long_view:float", "k9"])
def test_what_looks_like_a_second_label_is_no_feature(name):
    rng = np.random.default_rng(0)
    click, mobile, other = rng.integers(2, size=(3, 400))
    second = click & other if name == "k9" else other
    path = write({"click": click, "is_mobile": mobile, "likes": rng.integers(9, size=400), name: second})
    with pytest.warns(UserWarning, match=f"'{name}': left out, as what looks like another label"):
        log = read_clicks(path)
    assert log.dense_names == ("is_mobile", "likes")
    assert log.columns["left_out"] == [name]
    assert read_clicks(path, ClickColumns(dense=(name,))).dense_names == (name,)


def test_a_click_log_gives_its_times_range_if_it_can():
    content = f"label,ad,timestamp\n1,a,{NOON + 5}\n0,b,{NOON}\n"
    assert read_clicks(write(content)).time_range == (NOON, NOON + 5)
    assert read_clicks(write(content + "1,c,soon\n")).time_range is None

"""Click logs: Criteo's, and tables whose columns are told apart by name, type or config."""

import gzip
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from recbench.data.files import (
    ClickColumns,
    Clicks,
    ColumnsError,
    Histories,
    convert,
    numbering,
    read_any,
    read_clicks,
    text,
)
from recbench.errors import UsageError

ROWS = [
    ["1", "5", "", *["-1"] * 11, "0a", *["ff"] * 25],
    ["0", "", "2.5", *["0"] * 11, "", *["ff"] * 22, "", "", ""],
    ["0", "7", "3", *["0"] * 11, "0a", *["1e5"] * 25],
]
NAMES = ["label", *(f"I{n}" for n in range(1, 14)), *(f"C{n}" for n in range(1, 27))]
CRITEO = "".join("\t".join(row).rstrip("\t") + "\n" for row in ROWS)
TABLE = "id,Click,price,city,ad_id,zip,timestamp\n1,1,2.5,Oslo,7,01234,5\n2,0,NA,,8,99999,6\n3,true,4,Oslo,7,01234,7\n"


def write(content):
    path = Path("clicks")
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        CRITEO,
        gzip.compress(CRITEO.encode(), mtime=0),
        "\ufeff" + CRITEO.replace("\n", "\r\n\r\n").rstrip(),
        CRITEO.replace("\t", ";"),
        "\t".join(NAMES) + "\n" + CRITEO,
        "Day 0\n" + "".join(",".join(row) + "\n" for row in [NAMES, *ROWS]),
    ],
    ids=["plain", "gzip", "windows", "semicolons", "header", "csv"],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_criteo_reads_the_same_however_it_was_saved(content):
    log = read_any(write(content))
    assert log.labels.tolist() == [1, 0, 0]
    np.testing.assert_array_equal(log.dense[:, :3], [[5, np.nan, -1], [np.nan, 2.5, 0], [7, 3, 0]])
    assert log.categorical[:, [0, 1, 25]].tolist() == [[0, 0, 0], [1, 0, 1], [0, 1, 2]]
    assert ["label", *log.dense_names, *log.categorical_names] == NAMES
    assert log.id_counts == (2,) * 23 + (3,) * 3


@pytest.mark.parametrize("is_parquet", [False, True])
def test_columns_are_told_apart_by_name_and_type(is_parquet, recwarn):
    path = write(TABLE.replace("true", "1") if is_parquet else TABLE)
    if is_parquet:
        pd.read_csv(path, dtype={"zip": str, "Click": bool}).to_parquet(path)
    log = read_any(path)
    assert log.dense_names == ("price",)
    assert log.categorical_names == ("city", "ad_id", "zip")
    assert log.labels.tolist() == [1, 0, 1]
    assert log.categorical.tolist() == [[0, 0, 0], [1, 1, 1], [0, 0, 0]]
    np.testing.assert_array_equal(log.dense, [[2.5], [np.nan], [4]])
    said = " ".join(str(each.message) for each in recwarn)
    assert "'id', 'timestamp': left out" in said
    assert "'price': read as dense" in said


@pytest.mark.filterwarnings("error::UserWarning")
def test_the_config_names_the_columns():
    path = write(TABLE.replace("Click", "bought"))
    log = read_clicks(path, ClickColumns("bought", dense=(), categorical=("zip", "ID")))
    assert log.dense.shape == (3, 0)
    assert log.categorical_names == ("zip", "id")
    assert log.id_counts == (2, 3)
    log = read_clicks(path, ClickColumns("bought", dense=("zip",), categorical=()))
    assert log.dense.tolist() == [[1234], [99999], [1234]]
    assert log.categorical.shape == (3, 0)


def test_a_labelled_log_of_users_items_and_times_can_be_either_kind():
    path = write("user_id,item_id,label,timestamp\n1,2,1,5\n")
    assert isinstance(read_any(path), Histories)
    with pytest.warns(UserWarning, match="'timestamp': left out"):
        assert read_any(path, ClickColumns()).categorical_names == ("user_id", "item_id")


def test_codes_do_not_depend_on_the_blocks(monkeypatch):
    monkeypatch.setattr(text, "BLOCK_BYTES", 100)
    monkeypatch.setattr(numbering, "_FEWEST_IDS_NUMBERED_AT_ONCE", 5)
    monkeypatch.setattr(convert, "_ROWS_JOINED_AT_ONCE", 64)
    table = pd.DataFrame(
        np.random.default_rng(0).integers([2, 9, 3, 200], size=(500, 4)), columns=["y", "I1", "C1", "C2"]
    )
    log = read_clicks(write(table.to_csv(index=False)))
    assert log.labels.tolist() == table["y"].tolist()
    assert log.dense[:, 0].tolist() == table["I1"].tolist()
    assert log.categorical.T.tolist() == [pd.factorize(table[name])[0].tolist() for name in ("C1", "C2")]


BROKEN = [
    (CRITEO + "2" + CRITEO[1:], "line 4: the label '2' is neither 0 nor 1"),
    ("x" + CRITEO[1:], "line 1: the label 'x'"),
    (CRITEO.replace("2.5", "many"), "line 2: the dense column 'I2' has 'many' for a number"),
    (CRITEO.replace("2.5", "1e99"), "line 2: the dense column 'I2' has '1e99'"),
    (CRITEO + "\n" + "\t".join([*ROWS[0], "more"]), "line 5 has 41 fields"),
    ("label,price,C1\n1,2,a\n0,3\n", "line 3 has 2 fields"),
    ("label,price,C1\n1,2,a\n0,3,b\n,4,c\n", "line 4: the label ''"),
    ("label,price,C1\n1,2,a\n0,3,b\n0,#REF!,c\n", "line 4: the dense column 'price' has '#REF!'"),
    ("label;price;C1\n1;2,5;a\n", "line 2: the dense column 'price' has '2,5'"),
    ("label,price\n1,2.5 kg\n0,$3\n", "line 2: the dense column 'price' has '2.5 kg'"),
    ("click,clicked,C1\n1,1,a\n", "several columns could be the label"),
    ("label,C1,C1\n1,a,b\n", "several columns are named 'C1'"),
    ("label,id\n1,1\n", "no dense or categorical column"),
    ("label,I1\n", "no rows"),
    ("user,item,time\n1,2,3\n", "is named as the label"),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_click_log_is_refused_with_its_line(content, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_clicks(write(content))
    assert isinstance(refusal.value, ColumnsError) == ("data.columns" in str(refusal.value))


def test_every_row_of_the_criteo_sample_is_read():
    if not (path := Path(os.environ.get("RECBENCH_DATA_DIR", "")) / "criteo-sample.tsv").exists():
        pytest.skip("needs criteo-sample.tsv in RECBENCH_DATA_DIR")
    log = read_any(path)
    assert isinstance(log, Clicks)
    assert log.dense.shape == (1000, 13)
    assert log.categorical.shape == (1000, 26)
    assert log.labels.sum() == 205
    expected = pd.read_csv(path, sep="\t", names=NAMES, dtype=dict.fromkeys(NAMES[14:], str))
    np.testing.assert_array_equal(log.dense, expected[NAMES[1:14]])
    assert log.id_counts == tuple(expected[NAMES[14:]].nunique(dropna=False))


def test_points_that_may_group_thousands_get_a_warning():
    with pytest.warns(UserWarning, match="clicks: 'I1': a value such as 1.234 is a fraction"):
        log = read_clicks(write("label,I1,I2,I3\n1,3.250,3.250,3.250\n0,12,0.125,12\n0,,7,1200\n"))
    assert log.dense[0].tolist() == [3.25] * 3

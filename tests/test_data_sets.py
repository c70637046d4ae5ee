"""Folders, globs and lists of files are one data set, in every format, and no file is left out silently."""

import bz2
import gzip
import io
import json
import lzma
import shutil
import warnings
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from test_docs import assert_shown, blocks, commands, run
from test_reading_interactions import HEADER, HISTORIES, by_user, rows, write, zipped

from recbench.data.files import ClickColumns, ColumnsError, InteractionColumns, read_any, read_clicks, read_interactions
from recbench.data.files.source import find_source
from recbench.errors import UsageError

LOG = "user,item,time\na,x,1\n"


def parquet(**columns):
    pq.write_table(pa.table(columns), buffer := io.BytesIO(), row_group_size=2)
    return buffer.getvalue()


def jsonl(**columns):
    return "".join(json.dumps(row) + "\n" for row in pa.table(columns).to_pylist())


def csv(**columns):
    return pa.table(columns).to_pandas().to_csv(index=False)


WRITERS = {"parquet": parquet, "jsonl": jsonl, "csv": csv}


def folder(files):
    for name, content in files.items():
        write(content, f"data/{name}")
    return Path("data")


def events(log):
    """For each user's id, the ids of the items."""
    items = log.item_ids.take(log.items).to_pylist()
    ranges = zip(log.user_ids.to_pylist(), log.offsets, log.offsets[1:], strict=False)
    return {user: items[start:end] for user, start, end in ranges}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("path", ["data", "data/part-*", "data/**", "~/dat?", ["data/part-1*", "data/part-[2-9]*"]])
@pytest.mark.filterwarnings("error::UserWarning")
def test_parts_are_read_in_natural_order_and_matched_by_name(kind, path, monkeypatch):
    monkeypatch.setenv("HOME", str(Path.cwd()))
    make = WRITERS[kind]
    folder(
        {
            f"part-0.{kind}": make(user=[], item=[]) if path == "data" else b"",
            f"part-1.{kind}": make(user=["a"], item=["w"]),
            f"part-2.{kind}": make(Item=["x", "y"], spare=[1, 2], User=["a", "b"]),
            f"part-10.{kind}": make(user=["a"], item=["z"], spare=[3]),
            f".part-1.{kind}.crc": "1",
            "_SUCCESS": "",
            "README.md": "Mine",
        }
    )
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*first lines lack 'spare'")
        log = read_interactions(path, InteractionColumns(time=False))
    assert events(log) == {"a": list("wzx" if isinstance(path, list) else "wxz"), "b": ["y"]}


@pytest.mark.filterwarnings("error::UserWarning")
def test_rotated_logs_are_read_whatever_their_compression():
    first, second, third, fourth = (HEADER + line for line in rows(",").splitlines(keepends=True))
    packed = {
        "events-1.csv.bz2": bz2.compress(first.encode()),
        "events-2.csv.xz": lzma.compress(second.replace(",", ";").encode()),
        "events-3.csv.zst": pa.compress(third.encode("utf-16"), "zstd", asbytes=True),
        "events-4.csv": HEADER.strip(),
        "events.csv.1": "My export\n" + fourth,
    }
    log = read_any(folder(packed))
    assert by_user(log) == HISTORIES
    assert log.layout == "a table separated by commas, in 5 files"


@pytest.mark.parametrize("name", ["part-0000{}", "day={}/ratings.dat"])
@pytest.mark.filterwarnings("error::UserWarning")
def test_parts_without_a_header_take_the_layout_of_the_fullest(name):
    lines = rows("::").splitlines(keepends=True)
    assert by_user(read_any(folder({name.format(1): lines[0], name.format(2): "".join(lines[1:])}))) == HISTORIES


def test_a_users_line_of_items_may_go_on_in_the_next_part():
    assert events(read_any(folder({"1.txt": "1 5 6 7\n2 8\n", "2.txt": "1 9\n"}))) == {"1": list("5679"), "2": ["8"]}


@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("path", ["data", "data/*/*/*", ["data/user=a", "data/user=b%2Fc"]])
@pytest.mark.filterwarnings("error::UserWarning")
def test_partition_keys_are_columns(kind, path):
    keys = ["user=a/time=10", "user=a/time=9", "user=b%2Fc/time=3"]
    folder({f"{key}/part.{kind}": WRITERS[kind](item=[n, 7], spare=[1, 2]) for n, key in enumerate(keys)})
    log = read_any(path)
    assert events(log) == {"a": list("1707"), "b/c": list("27")}
    assert log.seconds.tolist() == [9, 9, 10, 10, 3, 3]


def test_a_missing_partition_value_is_missing_and_a_stored_column_wins():
    cities = {"city=007": "1,a", "city=__HIVE_DEFAULT_PARTITION__": "0,b"}
    log = read_clicks(folder({f"C1=z/{key}/0.csv": f"label,C1\n{row}\n" for key, row in cities.items()}))
    assert [each.to_pylist() for each in log.vocabularies] == [["a", "b"], ["007", None]]


@pytest.mark.parametrize("item", [pa.array([7], pa.int8()), [7.0], ["7"], pa.array(["7"]).dictionary_encode()])
def test_parts_may_differ_in_their_types(item):
    times = pa.array([5000], pa.timestamp("ms")), pa.array([4], pa.timestamp("us"))
    log = read_any(
        folder(
            {"0.pq": parquet(user=[1], item=[7], time=times[0]), "1.pq": parquet(user=[1], item=item, time=times[1])}
        )
    )
    assert (events(log), log.item_count, log.seconds.tolist()) == ({"1": ["7", "7"]}, 1, [0, 5])


@pytest.mark.parametrize(
    ("files", "named"),
    [
        ({"log.csv": LOG, "schema.json": "{}", "old.bak": LOG}, "data/old.bak, data/schema.json: left out"),
        ({"log.csv": LOG, "_temporary/0/log.csv": LOG, ".log.csv": LOG}, r"data/\.log.csv, data/_temporary/0/log.csv"),
        ({"log.csv": LOG, "license_sales.csv": LOG, "LICENSE.txt": "1"}, "^data/log.csv: data/license_sales.csv: left"),
        ({"ratings.csv": LOG, "movies.csv": "1", "more.csv": LOG}, "ratings.csv: data/more.csv, data/movies.csv: left"),
        ({"a.inter": LOG, "a.item": "1", "b.csv": LOG}, "^data/a.inter: data/a.item, data/b.csv: left out"),
        ({"log.zip": zipped({"log.csv": LOG, "log.bak": LOG})}, r"data/log.zip \(log.bak\): left out"),
    ],
)
def test_a_file_that_is_left_out_is_named_each_time(files, named):
    for _ in range(2):
        with pytest.warns(UserWarning, match=named):
            assert len(read_any(folder(files)).items) == 1


@pytest.mark.parametrize("path", ["data", "data/*", "data/**", "data/**/*.csv"])
def test_a_glob_leaves_out_a_jobs_unfinished_files_as_a_folder_does(path):
    folder({"licenses/log.csv": LOG, "_temporary/0/log.csv": LOG, "_SUCCESS": ""})
    with pytest.warns(UserWarning, match="log.csv: data/_temporary[^,]*: left out"):
        assert len(read_any(path).items) == 1


def test_a_glob_takes_files_that_are_named_like_a_license():
    folder({"licenses-1.csv": LOG, "licenses-2.csv": LOG})
    assert len(read_any("data/*.csv").items) == 2


def test_a_file_that_is_reached_twice_is_read_once():
    (folder({"day1/log.csv": LOG}) / "latest").symlink_to("day1")
    with pytest.warns(UserWarning, match="data/latest/log.csv: read once"):
        assert len(read_any("data").items) == 1


REFUSED = [
    ({"1.csv": LOG, "2.csv": LOG + "\nb,,2\n"}, "data/2.csv, line 4: the item '' is missing"),
    ({"1.csv": LOG, "2.csv": "user,time\na,1\n"}, "data/2.csv, line 1: there is no column 'item'"),
    ({"1.csv": LOG, "2.csv": "b,y,2\n"}, "data/2.csv, line 1: 'b,y,2' is not a header like that of data/1.csv"),
    ({"1.csv": rows("\t"), "2.csv": "user\titem\tstars\ttime\n1\t2\t3\t4\n"}, "data/2.csv, line 1 is a header"),
    ({"1.csv": LOG, "2.pq": parquet(user=[1])}, "data/1.csv is a table of text, and data/2.pq is Parquet"),
    ({"1.pq": parquet(user=[1], item=[1]), "2.pq": parquet(user=[1])}, "data/2.pq: there is no column 'item'"),
    ({"1.pq": parquet(user=[1], item=[1]), "2.pq": parquet(user=[1], item=[None])}, "2.pq, row 1: the item '' is"),
    ({"1.pq": parquet(user=[2**60], item=[1]), "2.pq": parquet(user=[1.0], item=[1])}, "1.pq, row 1 on: 'user' holds"),
    ({"1.pq": parquet(user=[1], item=[1]), "2.pq": parquet(user=[1], item=[1])[:-9]}, "data/2.pq as Parquet"),
    ({"1.csv": "user,item,time\n", "2.csv": ""}, "no rows"),
    ({"1.csv": "", "2.csv": "\n"}, "data is empty"),
    ({"_SUCCESS": "", "book.xlsx": "1"}, "data holds no data file, only data/book.xlsx"),
    ({"1.pq": parquet(user=[1]), "_delta_log/0.json": "{}"}, "may keep rows that were deleted"),
]


@pytest.mark.parametrize(("files", "message"), REFUSED, ids=[message for _, message in REFUSED])
def test_a_refusal_names_the_part(files, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_any(folder(files))
    assert isinstance(refusal.value, ColumnsError) == ("data.columns" in str(refusal.value))


def test_what_is_not_there_is_refused():
    (folder({"1.csv": LOG}) / "2.csv").symlink_to("gone")
    for path, message in [("data", "data/2.csv: No such"), ("data/*.pq", "No data file matches"), ([], "is empty")]:
        with pytest.raises(UsageError, match=message):
            read_any(path)


def test_a_name_that_exists_is_not_a_glob():
    folder({"[a]/log[1].csv": LOG, "[a]/log1.csv": LOG, "a/log.csv": LOG})
    assert find_source("data/[a]/log[1].csv").files == (Path("data/[a]/log[1].csv"),)
    assert len(find_source("data/[a]/*.csv").files) == 2


def test_the_digest_is_of_the_content_and_not_of_the_place():
    digest = find_source(folder({"1.csv": LOG, "2.csv": LOG})).digest()
    assert find_source(shutil.copytree("data", "copy", copy_function=shutil.copy)).digest() == digest
    assert find_source(folder({"2.csv": LOG.replace("x", "y")})).digest() != digest


@pytest.mark.filterwarnings("error::UserWarning")
def test_json_lines_keep_ids_as_they_are_written():
    content = (
        '\ufeff{"reviewerID": 18446744073709551617, "asin": "007", "unixReviewTime": 2, "style": {"a": [1]}}\r\n\r\n'
        '{"asin": 7, "unixReviewTime": 1.5, "reviewerID": "18446744073709551617", "late": true}'
    )
    log = read_any(write(pa.compress(content.encode(), "zstd", asbytes=True)))
    assert (events(log), log.layout) == ({"18446744073709551617": ["7", "007"]}, "JSON Lines")


def test_a_key_that_comes_too_late_for_a_click_log_is_named():
    content = '{"label": true, "C1": "a"}\n' * 300 + '{"label": false, "C2": "b"}\n'
    with pytest.warns(UserWarning, match="'C2' is left out, as no line before 301 has it"):
        log = read_any(write(content))
    assert (log.labels.sum(), log.vocabularies[0].to_pylist()) == (300, ["a", None])


def test_a_time_that_comes_too_late_is_named_and_a_key_without_a_role_is_not():
    content = '{"user": 1, "item": 2}\n' * 300 + '{"user": 1, "item": 3, "timestamp": 5, "image": "x"}\n'
    with pytest.warns(UserWarning, match="'timestamp' is left out, as no line before 301 has it") as told:
        read_interactions(write(content))
    assert not any("image" in str(each.message) for each in told)


@pytest.mark.parametrize("between", ["\t", " ", "::"])
def test_ratings_among_lines_of_items_are_refused_unless_the_format_is_given(between):
    lines = "1 10 11 12 13\n2 10 11\n3 12 13 14 15 16\n"
    data = folder({"a.txt": lines, "b.txt": "4 10 3 12\n", "c.txt": "196 242 3 881250949\n".replace(" ", between)})
    with pytest.raises(UsageError, match=r"c\.txt has a user, item, rating and time"):
        read_interactions(data)
    write("196 242 3 881250949\n", "data/c.txt")
    assert events(read_interactions(data, format="item_lines"))["196"] == ["242", "3", "881250949"]


@pytest.mark.parametrize("kind", ["parquet", "jsonl"])
def test_a_click_logs_lists_are_bags(kind):
    parts = [[[1, 2], None], [None, None], [[], [2]]]
    log = read_any(folder({f"{n}.{kind}": WRITERS[kind](label=[0, 1], seen=seen) for n, seen in enumerate(parts)}))
    assert (log.bags["seen"].offsets.tolist(), log.bags["seen"].codes.tolist()) == ([0, 2, 2, 2, 2, 2, 3], [0, 1, 1])


SPELLINGS = {
    "lists": list,
    "python": lambda values: str(list(values)),
    "numpy": lambda values: f"[{' '.join(map(repr, values))}]",
    **{f"joined by {sign!r}": lambda values, sign=sign: sign.join(map(str, values)) for sign in ",|^ "},
}
EVENTS = st.lists(st.tuples(st.sampled_from(["x", "007", "7"]), st.integers(0, 9), st.integers(1, 5)), min_size=1)


@settings(max_examples=25, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(EVENTS, min_size=1, max_size=5), st.sampled_from(list(WRITERS)), st.sampled_from(list(SPELLINGS)))
def test_a_row_of_lists_reads_as_its_events_do(users, kind, spelling):
    spell = SPELLINGS["python" if (kind, spelling) == ("csv", "lists") else spelling]
    items, times, stars = ([spell([event[part] for event in user]) for user in users] for part in range(3))
    towns = [f"town{user % 2}" for user in range(len(users))]
    lists = WRITERS[kind](user=range(len(users)), sequence_item_ids=items, timestamps=times, stars=stars, town=towns)
    flat = "user,item,time,stars,town\n" + "".join(
        f"{user},{item},{time},{star},{towns[user]}\n" for user, own in enumerate(users) for item, time, star in own
    )
    columns = InteractionColumns(label="stars", threshold=3, user_features=("town",))
    with warnings.catch_warnings(action="ignore"):
        log, expected = (read_any(write(each, name), columns) for each, name in ((lists, "lists"), (flat, "flat")))
    assert (events(log), log.seconds.tolist()) == (events(expected), expected.seconds.tolist())
    assert log.ratings.tolist() == expected.ratings.tolist()
    assert log.user_features["town"].codes.tolist() == expected.user_features["town"].codes.tolist()


@pytest.mark.parametrize(
    ("content", "format", "items"),
    [
        ("user,item,time\na,Toy Story,1\na,Up,2\n", None, ["Toy Story", "Up"]),
        ('user,item,time\na,"1,2",2024-01-31 10:00\n', None, ["1,2"]),
        ('user,item,time\na,"1,2",2024-01-31 10:00\n', "lists", ["1", "2"]),
        ("user,item,time\na,1 2,2024-01-31 10:00\n", "lists", ["1", "2"]),
        ("user,item,time\na,1 2,2024-01-31 10:00\n", None, ["1 2"]),
        ("user,item,time\na,x|y,2024-01-31 10:00|2024-01-31 09:00\n", None, ["y", "x"]),
        ("user,item\na,1 2\n", None, ["1", "2"]),
        ('user,item\na,"1,682"\na,7\n', None, ["1,682", "7"]),
        ("user,items\na,\"['x', 'y']\"\n", None, ["x", "y"]),
        ("user,items,times\na,x y,2 1\n", None, ["y", "x"]),
        ("user,item,times\na,x,2\na,y,1\n", None, ["x", "y"]),
        (parquet(user=["a"], item=pa.array([[1, 2]], pa.large_list(pa.int32())), time=[5]), None, ["1", "2"]),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_text_is_split_only_where_it_is_a_list(content, format, items):
    assert events(read_any(write(content), format=format)) == {"a": items}


def test_rows_without_items_are_counted():
    with pytest.warns(UserWarning, match="2 rows have no items and are left out, first at log, row 2"):
        assert events(read_any(write(parquet(user=[1, 2, 3], items=[[5], None, []])))) == {"1": ["5"]}


@pytest.mark.parametrize(
    ("content", "format", "expected"),
    [
        ("b,a,3,881250949\n", "movielens", {"b": ["a"]}),
        ("1,2,3,4\n", "item_lines", {"1": ["2", "3", "4"]}),
        ("1 2\n3 4\n", "pairs", {"1": ["2"], "3": ["4"]}),
        ("user,item\n1,2\n", "pairs", {"1": ["2"]}),
        ("user,item\na;b;c,x;y;z\n", "csv", {"a;b;c": ["x;y;z"]}),
        ('user\titem\n1\t"Weird Al\n1\tVinyl 12"\n', "tsv_unquoted", {"1": ['"Weird Al', 'Vinyl 12"']}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*taken for a header")
def test_the_format_overrides_the_guess(content, format, expected):
    assert events(read_any(write(content), format=format)) == expected


@pytest.mark.parametrize(
    ("content", "format", "message"),
    [
        (LOG, "parquet", "log is a table of text, but data.format is parquet"),
        (parquet(user=[1]), "csv", "log is Parquet, but data.format is csv"),
        (LOG, "tsv", "log is not a table separated by tabs"),
        (LOG, "jsonl", "line 1 is not a JSON object"),
        (LOG, "parqet", "Did you mean 'parquet'"),
    ],
)
def test_a_format_that_does_not_fit_is_refused(content, format, message):
    with pytest.raises(UsageError, match=message):
        read_any(write(content), format=format)


@pytest.mark.parametrize(
    ("content", "columns", "names"),
    [
        ("click,301,302,D6_2\n1,8,5,0.9\n0,4,8,0.1\n", None, ("301", "302", "D6_2")),
        ("301,302,D6_2\n8,5,0.9\n4,8,0.1\n", ClickColumns(dense=("301", "302", "D6_2")), ("301", "302", "D6_2")),
        ("city,brand\nOslo,a\nRome,b\n", ClickColumns(categorical=("city", "brand")), ("city", "brand")),
        ("city,brand\nOslo,a\nRome,b\n", None, ("city", "brand")),
        ("\t".join(["1"] * 13 + ["68fd1e64"] * 26) + "\n" + "\t".join(["0"] * 13 + ["05db9164"]), None, ("I1", "I2")),
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_click_log_may_have_numbers_for_names_and_lack_its_label(content, columns, names):
    log = read_clicks(write(content), columns, labelled=False)
    assert (log.dense_names + log.categorical_names)[: len(names)] == names
    assert len(log.dense) == 2


@pytest.mark.slow
def test_the_page_on_files():
    first, second, lists = (text for language, text in blocks("files.md") if language == "csv")
    write(first, "events/day=1/part-0.csv")
    write(gzip.compress(second.encode()), "events/day=2/part-0.csv.gz")
    write("", "events/_SUCCESS")
    whole, *others = map(run, commands("files.md"))
    assert_shown("files.md", whole)
    assert [printed.split(".")[0] for printed in others] == ["5 rows, 2 users, 3 items"] * 3
    assert events(read_any(write(lists))) == {"ann": ["tea", "jam", "bun"], "bob": ["jam", "tea"]}

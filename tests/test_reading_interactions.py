"""Logs of interactions read the same in every layout, and broken ones are refused with their line."""

import bz2
import gzip
import io
import lzma
import os
import warnings
import zipfile
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from recbench.data.files import (
    ColumnsError,
    Histories,
    InteractionColumns,
    convert,
    numbering,
    read_any,
    read_interactions,
    text,
)
from recbench.errors import UsageError

CLEAN = "user_id,item_id,timestamp\nann,007,120\nbob,7,60\nann,7,60\n"
RATINGS = [(196, 242, 3, 881250949), (186, 302, 3, 891717742), (196, 302, 1, 878887116), (186, 51, 2, 880606923)]
HISTORIES = [[(1, 878887116), (0, 881250949)], [(2, 880606923), (1, 891717742)]]
HEADER = "userId,movieId,rating,timestamp\n"


def write(content, name="log"):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def rows(delimiter, time=str):
    return "".join(delimiter.join([*map(str, row[:3]), time(row[3])]) + "\n" for row in RATINGS)


def dated(pattern):
    return HEADER + rows(",", lambda seconds: f'"{datetime.fromtimestamp(seconds, UTC):{pattern}}"')


def zipped(files):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def parquet(**changes):
    columns = dict(zip(("user", "item", "rating", "time"), map(list, zip(*RATINGS, strict=True)), strict=True))
    changed = {name: change(pa.array(columns[name])) for name, change in changes.items()}
    pq.write_table(pa.table(columns | changed), buffer := io.BytesIO(), row_group_size=3)
    return buffer.getvalue()


def by_user(log):
    events = (
        log.items.tolist() if log.seconds is None else list(zip(log.items.tolist(), log.seconds.tolist(), strict=True))
    )
    return [events[start:end] for start, end in zip(log.offsets, log.offsets[1:], strict=False)]


LAYOUTS = {
    "u.data": rows("\t"),
    "u.data with spaces": rows(" "),
    "u.data with a last tab": rows("\t").replace("\n", "\t\n"),
    "ids as floats": HEADER + rows(",").replace("196", "1.96E+02", 1).replace("302", "302.0", 1),
    "u.data with floats": rows("\t").replace("6\t", "6.0\t"),
    "ratings.dat": rows("::"),
    "ratings.csv": HEADER + rows(","),
    "recbole": "user_id:token\titem_id:token\trating:float\ttimestamp:float\n" + rows("\t", "{}.0".format),
    "header with spaces": "user item rating time\n" + rows(" "),
    "header with ::": "UserID::MovieID::Rating::Timestamp\n" + rows("::"),
    "other names": "customer_id|ASIN|stars|event time\n" + rows("|"),
    "two files joined": "\ufeff" + rows("\t").replace("\n", "\n\ufeff"),
    "bzip2": bz2.compress(rows("::").encode()),
    "xz": lzma.compress(rows("::").encode()),
    "gzip": gzip.compress(rows("::").encode(), mtime=0),
    "zstd": pa.compress(rows("::").encode(), "zstd", asbytes=True),
    "parquet in gzip": gzip.compress(parquet(), mtime=0),
    "json lines": "".join(f'{{"user": {row[0]}, "item": "{row[1]}", "time": {row[3]}}}\n' for row in RATINGS),
    "zip of 100k": zipped({"ml-100k/u.data": rows("\t"), "ml-100k/u1.base": "1", "ml-100k/README": "Terms"}),
    "zip of 1m": zipped({"ml-1m/movies.dat": "1", "ml-1m/ratings.dat": rows("::"), "__MACOSX/._ratings.dat": "1"}),
    "zip of one file": zipped({"mine.csv": HEADER + rows(","), "README.txt": "Mine"}),
    "iso dates": dated("%Y-%m-%d %H:%M:%S"),
    "iso dates with a zone": dated("%Y-%m-%dT%H:%M:%S.000Z"),
    "bigquery dates": dated("%Y-%m-%d %H:%M:%S UTC"),
    "dates with slashes": dated("%Y/%m/%d %H:%M:%S"),
    "american dates": dated("%m/%d/%Y %H:%M:%S").replace("11/07/1997 07:18:36", "11/7/1997 7:18:36"),
    "dates in words": dated("%b %d, %Y %H:%M:%S"),
    "parquet": parquet(),
    "parquet with text": parquet(user=lambda ids: ids.cast(pa.string()).dictionary_encode()),
    "parquet with floats": parquet(
        item=lambda ids: ids.cast(pa.float64()), time=lambda times: times.cast(pa.float64())
    ),
    "parquet with timestamps": parquet(time=lambda times: times.cast(pa.timestamp("s", "Asia/Tokyo"))),
}
AMBIGUOUS_DAY = InteractionColumns(time_format="%m/%d/%Y %H:%M:%S")


@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_histories(layout):
    log = read_any(write(LAYOUTS[layout]), AMBIGUOUS_DAY if layout == "american dates" else None)
    assert by_user(log) == HISTORIES
    assert log.item_count == 3
    assert all(isinstance(each, np.memmap) and not each.flags.writeable for each in (log.items, log.seconds))


def test_an_unpacked_folder_is_read_as_its_zip():
    write("1,Toy Story", "data/ml-20m/movies.csv")
    write(LAYOUTS["ratings.csv"], "data/ml-20m/ratings.csv")
    for path in ("data", "data/ml-20m"):
        with pytest.warns(UserWarning, match="movies.csv: left out"):
            assert by_user(read_interactions(Path(path))) == HISTORIES


@pytest.mark.parametrize(
    ("content", "encoding"),
    [
        (CLEAN, "utf-8-sig"),
        (CLEAN.replace(",", "\t"), "utf-16"),
        (CLEAN.replace(",", ";").replace("\n", "\r\n").rstrip(), "utf-8"),
        (CLEAN.replace("\n", "\r"), "utf-8"),
        ("My export\n\n" + CLEAN.replace("\nbob", "\n\n,,\n  \nbob"), "utf-8"),
        ('user item time log\nLabel,nightly\nDate,2024-01-31,\n"Unclosed\n' + CLEAN, "utf-8"),
        ('Time,rating,"Movie ID",userId\n120,1, 007 ,"ann"\n6e1,,7,bob\n60.0,5,7.0,ann\n', "utf-8"),
        ('user,item,time,text\nann,007,120,"a, ""b"""\nbob,7,60,5" disk\nann,7,60,"Weird" Al\n', "utf-8"),
        (CLEAN.replace("120", "1970-01-01T01:02:00+01:00").replace("60", "1970-01-01 00:01"), "utf-8"),
    ],
)
def test_a_log_reads_the_same_however_it_was_saved(content, encoding):
    assert by_user(read_interactions(write(content.encode(encoding)))) == [[(1, 60), (0, 120)], [(1, 60)]]


@pytest.mark.parametrize(
    "content",
    [
        "1 30 20 10\n2 10\n\n3 20 40\n",
        "\ufeff1\t30\t20\t10\r\n2\t10\r\n3\t20\t40",
        "1,30,20,10\n2,10,,\n3,20,40,\n",
        "user items\n1  30 20 10 \n2 10\n3 20 40\n",
        "user\titems\n1\t30,20,10\n2\t10\n3\t20,40\n",
        'user_id,item_ids\n1,"[30, 20, 10]"\n2,[10]\n3,"[20, 40]"\n',
        "My export\nu1: 30 20 10\nu2: 10\nu3: 20 40\n",
        "1:30 20 10\n2:10\n3:20 40\n",
        "u:1 i:30 i:20 i:10\nu:2 i:10\nu:3 i:20 i:40\n",
        "user_id,item_id\n1,30\n1,20\n2,10\n1,10\n3,20\n3,40\n",
        "ann c b a\nbob a\ncy b d\n",
        "1 30\n1 20\n2 10\n1 10\n3 20\n3 40\n",
        "1,30,\n1,20,\n2,10,\n1,10,\n3,20,\n3,40,\n",
        'user items\n1 "300,200,100"\n2 100\n3 "200,400"\n',
    ],
)
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_line_of_items_for_each_user_keeps_their_order(content):
    log = read_any(write(content))
    assert by_user(log) == [[0, 1, 2], [2], [1, 3]]
    assert log.seconds is None


@pytest.mark.parametrize(
    ("content", "columns"),
    [
        ("who,what,stars,when\n" + rows(","), InteractionColumns("who", "What", "when")),
        ("who,what,stars,when\n" + rows(","), InteractionColumns(1, 2, 4)),
        ("Title\nuser,item,date,time\n" + rows(","), InteractionColumns(time="time")),
        ("".join(f"{time};{item};{user}\n" for user, item, _, time in RATINGS), InteractionColumns(3, 2, 1)),
        ("".join(f"B{item},C{user},3.0,{time}\n" for user, item, _, time in RATINGS), InteractionColumns(2, 1)),
        (dated("%d.%m.%Y %H.%M.%S"), InteractionColumns(time_format="%d.%m.%Y %H.%M.%S")),
        (HEADER + rows(",", "{}000".format), InteractionColumns(time_format="ms")),
    ],
)
@pytest.mark.filterwarnings("error::UserWarning")
def test_the_config_settles_what_the_file_does_not(content, columns):
    assert by_user(read_interactions(write(content), columns)) == HISTORIES


@pytest.mark.parametrize(
    ("content", "warning"),
    [
        (HEADER + rows(",", "{}000".format), "read as milliseconds"),
        (HEADER + rows(",", "{}000000".format), "read as microseconds"),
        (HEADER + rows(",", "{}000000000".format), "read as nanoseconds"),
        (dated("%Y%m%d%H%M%S"), "dates in the format %Y%m%d%H%M%S"),
        ("MovieLens 100K\n\n" + rows("\t"), "Line 1, 'MovieLens 100K', is taken for a title"),
        (rows(",").replace("196", "A1"), "read as user, item, rating and time"),
        (HEADER + rows(",").replace(",1,", ',"good\n\nfilm",'), "several lines into one row, first on line 4"),
    ],
)
def test_what_is_assumed_is_said_each_time(content, warning):
    path = write(content)
    for _ in range(2):
        with pytest.warns(UserWarning, match=warning):
            assert by_user(read_interactions(path)) == HISTORIES


def test_the_positions_of_the_user_and_the_item_are_enough():
    log = read_interactions(write("1 20 1\n1 25 1\n2 20 5\n2 7 4\n"), InteractionColumns(1, 2))
    assert by_user(log) == [[0, 1], [0, 2]]


def test_a_review_with_line_breaks_and_commas_is_one_field():
    with pytest.warns(UserWarning, match="Quotes join"):
        log = read_interactions(write('user,item,time,text\n1,2,3,"Good\nI saw it 1, 2, 3, 4 times"\n'))
    assert by_user(log) == [[(0, 3)]]


def test_events_within_a_second_keep_their_order():
    log = read_interactions(write("user,item,time\na,x,5.2\na,y,5.1\n"))
    assert by_user(log) == [[(1, 5), (0, 5)]]


BROKEN = [
    ("", "is empty"),
    ("1,2,3\n", "line 1: there is no header"),
    ("1 2 881250949\n2 3 881250950\n", "line 1: there is no header"),
    ("Dear reader, this is no log.\nIt is a letter!\n", "line 1: there is no header"),
    ("user,item,time\n", "no rows"),
    ("user items\n\n", "no rows"),
    ("a,b,c,d\n" + rows(","), "line 1: none of the columns 'a', .* is named as the user"),
    ("user,uid,item,time\n1,1,1,1\n", "line 1: several columns could be the user"),
    ("cy,1,5\n" + CLEAN, "line 1 looks like a row, but is above the header"),
    (CLEAN + "\ncy,1\n", "line 6 has 2 fields"),
    (CLEAN + "cy,1,5,6\n", "line 5 has 4 fields"),
    (CLEAN + "\n,1,5\n", "line 6: the user '' is missing"),
    (CLEAN + "cy,#REF!,5\n", "line 5: the item '#REF!' is missing"),
    (CLEAN + "1.23E+15,1,5\n", "line 5: the user .* rounded by a spreadsheet"),
    (CLEAN + "cy,1,soon\n", "line 5: the time 'soon'"),
    (CLEAN + "cy,1,inf\n", "line 5: the time 'inf'"),
    (CLEAN + CLEAN, "line 5 repeats the header"),
    (CLEAN + '"cy,1,5\ndi,2,6\n"ed,3,7\n', "line 5: a quote opens a field"),
    (CLEAN + 'cy,"two\nlines",5\ndi,2\n', "line 7 has 2 fields"),
    ("user,item,time\na,b,01/02/2024\n", "line 2: the time '01/02/2024' could be %d/%m/%Y or %m/%d/%Y"),
    ("user,item,time\na,b,2024-01-31\na,b,2024-02-30\n", "line 3: the time '2024-02-30'"),
    ("user,item,time\na,b,2024-01-31\na,b,now\n", "line 3: the time 'now'"),
    (HEADER + rows(",") + "1,2,3,881250949000\n", "line 6: the time '881250949000' is not in seconds"),
    ((CLEAN + "café,1,5\n").encode("latin-1"), "line 5: this is not UTF-8"),
    (CLEAN + "\0\0\0", "line 5: this is not UTF-8"),
    ("196\t242\n" + rows("\t"), "line 1 has 2 fields"),
    ("#DIV/0!\t242\t3\t881250949\n" + rows("\t"), "line 1: the user '#DIV/0!' is missing"),
    ("user,item,time\na,b,45322.5\n", "line 2: the time '45322.5' could be a spreadsheet's count of days"),
    ("l96\t242\n" + rows("\t"), "line 1 has 2 fields"),
    ("196::242::3::soon\n" + rows("::"), "line 1: the time 'soon'"),
    ("\t242\t3\t881250949\n" + rows("\t"), "line 1: the user '' is missing"),
    ("1 30 20 10\n2 10\n1 20 40\n", "line 3: the user '1' has a line already"),
    ("1,30,20,10,5\n,10,7\n3,20\n", "line 2: the user of ',10,7' is missing"),
    ('1,30,20,10,5\n2,"1,476",7\n3,20\n', "line 2: an id in .* has commas between its thousands"),
    ('1,30,20,10,5\n2,7,"1,476"\n3,20\n', "line 2: an id in .* has commas between"),
    ("1 30 2O 10\n2 10 5 6 7\n3 20 40\n", "line 1: the id '2O' is not a whole number"),
    (LAYOUTS["gzip"][:-9], "damaged or cut short"),
    (LAYOUTS["zip of 1m"][:-30], "damaged or cut short"),
    (zipped({"a.csv": CLEAN, "b.csv": CLEAN}), "2 data files"),
    (zipped({"xl/workbook.xml": ""}), "no data file"),
    (parquet()[:-9], "as Parquet"),
    (parquet(item=lambda _: pa.array([1, 2, 3, None])), "row 4: the item '' is missing"),
    (parquet(item=lambda _: pa.array([[[1]]] * 4)), "'item' holds list"),
    (parquet(item=lambda _: pa.array([[1]] * 4), time=lambda _: pa.array([[1, 2]] * 4)), "row 1: .* 2 values for 1"),
    ('user,items,timestamps\na,"1,2","5,6"\nb,"1,2,3","5,6"\n', "line 3: in 'timestamps', .* 2 values for 3 items"),
    ("B0JESH7460,ANVU781C6R12MZ,3.0,1442854400\n", "either 'B0JESH7460' or 'ANVU781C6R12MZ' could be the user"),
    ("1 20 1\n1 25 1\n2 20 5\n2 7 4\n", "line 1: there is no header"),
    ('user\titem\ttime\ttitle\n1\t2\t3\t"Weird Al\n4\t5\t6\tVinyl 12"\n', "line 2: a quote opens .*tsv_unquoted"),
    ('user,item,time,title\n1,2,3,"Weird Al\n\n4,5,6,Vinyl 12"\n', "line 2: a quote opens a"),
    ('user,item,title\na,b,"Weird Al\nc,d,e\nf,g,h\n', "line 2: a quote opens"),
    ("user,item\n1,2\nuser,item\n3,4\n", "line 3 repeats the header"),
    ("user,item,time\n1,2,3,4,5\n", "line 2 has 5 fields"),
    (CLEAN + "ann,7,60\n" * 300 + "\0\0cy,1,5\n", "line 305: this is not UTF-8"),
    ((CLEAN + "ann,7,60\n" * 300 + "café\n").encode("latin-1"), "line 305: this is not UTF-8"),
    (LAYOUTS["zstd"][:-9], "damaged or cut"),
    (LAYOUTS["json lines"] + '\n{"user": 1, "item"', "line 6 is not a JSON object"),
    (LAYOUTS["json lines"] + '{"user": 1, "time": 5}', "line 5: the item '' is missing"),
    (LAYOUTS["json lines"] + '{"user": 1, "item": {"id": 2}, "time": 5}', "line 5: 'item' holds an object"),
    ("# Reviews\n" + LAYOUTS["json lines"], "line 1 is not a JSON object: expecting"),
    ('[{"user": 1, "item": 2}]', "line 1 is not a JSON object: it starts an array"),
    (CLEAN + "The end\n", "line 5 has 1 field, and the header 3"),
    ('{\n  "user": 1\n}', "line 1 is not a JSON"),
]


@pytest.mark.parametrize(("content", "message"), BROKEN, ids=[message for _, message in BROKEN])
def test_a_broken_log_is_refused_with_its_line(content, message):
    with pytest.raises(UsageError, match=message) as refusal:
        read_interactions(write(content))
    assert isinstance(refusal.value, ColumnsError) == ("data.columns" in str(refusal.value))


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        (InteractionColumns(user="usr_id"), "no column 'usr_id'.*Did you mean 'user_id'"),
        (InteractionColumns(user="item_id"), "'item_id' is used twice"),
        (InteractionColumns(1, 2, 4), "numbered from 1 to 3"),
        (InteractionColumns(time_format="minutes"), "not a format"),
        (InteractionColumns(time_format="%Q"), "not a pattern"),
    ],
)
def test_wrong_columns_are_refused(columns, message):
    with pytest.raises(ColumnsError, match=message):
        read_interactions(write(CLEAN), columns)


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, compresslevel=1)])
@pytest.mark.parametrize("rows_before", [0, 30_000])
def test_a_line_beyond_the_limit_is_refused_before_its_end(pack, rows_before):
    """The end of the file is broken, and would be refused in other words."""
    content = (CLEAN + "ann,7,60\n" * rows_before).encode() + b"x" * 4 * text.MAX_LINE_BYTES + b"\xff"
    with pytest.raises(UsageError, match=f"line {5 + rows_before} is longer than the limit of 4 MiB"):
        read_interactions(write(pack(content)[:-8] if pack is not bytes else content))


def test_a_line_at_the_limit_is_read():
    line = "cy," + "x" * (text.MAX_LINE_BYTES - 5) + ",5\n"
    assert len(read_interactions(write(CLEAN + line)).items) == 4
    with pytest.raises(UsageError, match="line 5 is longer"):
        read_interactions(write(CLEAN + "x" + line))


IDS = st.text('ab7é ,"\n', min_size=1, max_size=3).filter(lambda name: name == name.strip())


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(st.tuples(IDS, IDS, st.integers(-3, 9), st.booleans()), min_size=1, max_size=40), st.integers(1, 60))
def test_blocks_of_any_size_give_the_plainly_sorted_rows(monkeypatch, events, size):
    monkeypatch.setattr(text, "BLOCK_BYTES", 30 + size)
    monkeypatch.setattr(numbering, "_FEWEST_IDS_NUMBERED_AT_ONCE", size % 7)
    monkeypatch.setattr(convert, "_ROWS_SORTED_AT_ONCE", size % 5 + 1)
    content, items, expected = "user,item,time\n", {}, {}
    for user, item, time, has_gap in events:
        content += ",".join('"' + str(cell).replace('"', '""') + '"' for cell in (user, item, time)) + "\n" * (
            1 + has_gap
        )
        expected.setdefault(user, []).append((items.setdefault(item, len(items)), time))

    with warnings.catch_warnings(action="ignore"):
        log = read_interactions(write(content))
    assert by_user(log) == [sorted(each, key=lambda event: event[1]) for each in expected.values()]
    with pytest.raises(UsageError, match=f"line {content.count(chr(10)) + 1} has 2 fields"):
        read_interactions(write(content + "a,b\n"))


@settings(max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(list(LAYOUTS)), st.integers(0, 999), st.integers(0, 30), st.text('\n\t,"1a -.:', max_size=4))
def test_a_mangled_log_is_read_or_refused_but_never_crashes(layout, position, cut, inserted):
    content = write(LAYOUTS[layout]).read_bytes()
    position %= len(content)
    with suppress(UsageError), warnings.catch_warnings(action="ignore"):
        log = read_interactions(write(content[:position] + inserted.encode() + content[position + cut :]))
        assert log.offsets[-1] == len(log.items) > log.items.max()


@pytest.mark.parametrize(
    ("name", "counts"), [("ml-100k.inter", (100_000, 943, 1682)), ("ml-1m-sequences.txt", (999_611, 6040, 3416))]
)
def test_movielens_has_its_published_counts(name, counts):
    if not (path := Path(os.environ.get("RECBENCH_DATA_DIR", "")) / name).exists():
        pytest.skip(f"needs {name} in RECBENCH_DATA_DIR")
    log = read_any(path)
    assert isinstance(log, Histories)
    assert (len(log.items), len(log.offsets) - 1, log.item_count) == counts

"""A log is converted once, and again whenever the cache could be wrong."""

import errno
import io
import os
import resource
import signal
import subprocess
import sys
import zlib
from functools import reduce
from operator import xor
from pathlib import Path

import pytest
from helpers import ROOT
from hypothesis import given
from hypothesis import strategies as st

from recbench.checksums import Part, crc_error
from recbench.data.files import InteractionColumns, cache, logs, read_interactions
from recbench.errors import UsageError
from recbench.user_cache import cache_dir

LOG = "user,item,time\na,x,2\na,y,1\n"
READER = """
import os, signal, sys
from pathlib import Path
from recbench.data.files import logs, read_interactions

def convert(*args, real=logs.convert_histories):
    fields = real(*args)
    print("converted", flush=True)
    if sys.argv[1] == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    return fields

logs.convert_histories = convert
print("ready", flush=True)
sys.stdin.read()
print(read_interactions(Path("log.csv")).items.sum())
"""


@pytest.fixture
def log():
    path = Path("log.csv")
    path.write_text(LOG)
    return path


@pytest.fixture
def conversions(monkeypatch):
    calls, real = [], logs.convert_histories
    monkeypatch.setattr(logs, "convert_histories", lambda *args: calls.append(args) or real(*args))
    return calls


def entries():
    return [each for each in (cache_dir() / "logs").iterdir() if each.is_dir()]


def items(path, columns=None):
    return read_interactions(path, columns).items.tolist()


def start_reader(fate):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", READER, fate], env=environment, **pipes)


def test_a_log_is_converted_once_for_each_choice_of_columns(log, conversions):
    swapped = InteractionColumns(user="item", item="user")
    assert [items(log), items(log, swapped), items(log.absolute()), items(log, swapped)] == [[1, 0], [0, 0]] * 2
    assert len(conversions) == 2


def test_a_change_is_noticed_though_size_and_mtime_stay(log):
    before, status = read_interactions(log), log.stat()
    log.write_text(LOG.replace("1", "3"))
    os.utime(log, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert items(log) == [0, 1]
    assert before.items.tolist() == [1, 0]
    assert len(entries()) == 1


def test_a_folder_is_converted_again_when_any_part_changes(conversions):
    Path("days").mkdir()
    parts = [Path(f"days/{day}.csv") for day in range(3)]
    for count, part in enumerate(parts, 1):
        part.write_text(LOG)
        assert len(items("days")) == len(items("days")) == 2 * count
    parts[1].write_text(LOG.replace("y", "z"))
    assert max(items("days")) == 2
    parts[1].unlink()
    assert len(items("days")) == 4
    assert (len(conversions), len(entries())) == (5, 1)


def test_another_format_version_is_converted_again(log, conversions, monkeypatch):
    items(log)
    monkeypatch.setattr(cache, "FORMAT_VERSION", cache.FORMAT_VERSION + 1)
    assert items(log) == [1, 0]
    assert len(conversions) == 2
    assert len(entries()) == 1


@pytest.mark.parametrize("name", ["items", "offsets", "manifest.json"])
@pytest.mark.parametrize(
    "damage",
    [
        None,
        lambda data: data[:-1],
        lambda data: data.replace(b"\1", b"\0").replace(b"\2", b"\0").replace(b": 2", b": 1"),
    ],
)
def test_a_damaged_entry_is_converted_again(log, conversions, name, damage):
    items(log)
    file = entries()[0] / name
    file.write_bytes(damage(file.read_bytes())) if damage else file.unlink()
    assert items(log) == [1, 0]
    assert len(conversions) == 2


@given(st.binary(), st.integers(1, 9), st.integers(0, 2**32 - 1))
def test_the_parts_of_a_checksum_add_up_to_zlibs(data, parts, claimed):
    file = io.BytesIO(b"abc" + data + b"z")
    errors = [crc_error(file, 3, len(data), claimed, Part(part, part + 1, parts)) for part in range(parts)]
    assert reduce(xor, errors) == claimed ^ zlib.crc32(data)


def test_entries_of_files_that_are_gone_are_removed(log):
    items(log)
    items(log.rename("moved.csv"))
    assert len(entries()) == 1


def test_a_file_that_changes_while_it_is_read_is_refused(log, monkeypatch):
    real = logs.convert_histories
    monkeypatch.setattr(logs, "convert_histories", lambda *args: (real(*args), log.write_text(LOG + "b,x,3\n"))[0])
    with pytest.raises(UsageError, match="changed while it was read"):
        items(log)
    assert not entries()


def test_a_failed_write_names_the_cache_and_leaves_nothing(log):
    log.write_text(LOG + "b,x,3\n" * 300_000)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, limits[1]))
    try:
        with pytest.raises(UsageError, match=f"{os.strerror(errno.EFBIG)}.*RECBENCH_CACHE_DIR"):
            items(log)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not entries()


def test_a_read_only_cache_is_used_if_it_has_the_log(log, conversions, read_only, monkeypatch):
    monkeypatch.setenv("RECBENCH_CACHE_DIR", "cache")
    items(log)
    read_only("cache")
    assert (items(log), len(conversions)) == ([1, 0], 1)
    with pytest.warns(UserWarning, match="Read-only file system. It is converted each time"):
        assert items(log.rename("moved.csv")) == [1, 0]


def test_a_cache_that_cannot_be_made_costs_only_time(log, monkeypatch):
    monkeypatch.setenv("RECBENCH_CACHE_DIR", str(log.absolute() / "cache"))
    with pytest.warns(UserWarning, match="converted each time"):
        assert items(log) == [1, 0]


@pytest.mark.slow
def test_of_four_ranks_one_converts(log):
    log.write_text(LOG + "b,y,3\n" * 500_000)
    readers = [start_reader("live") for _ in range(4)]
    assert [reader.stdout.readline() for reader in readers] == ["ready\n"] * 4
    for reader in readers:
        reader.stdin.close()
    assert sorted(reader.stdout.read() for reader in readers) == ["500001\n"] * 3 + ["converted\n500001\n"]
    assert [reader.wait() for reader in readers] == [0] * 4


@pytest.mark.slow
def test_a_killed_conversion_is_done_again(log):
    reader = start_reader("die")
    reader.communicate()
    assert reader.returncode == -signal.SIGKILL
    assert len(entries()) == 1
    assert items(log) == [1, 0]
    assert len(entries()) == 1

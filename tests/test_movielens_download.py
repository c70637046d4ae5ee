"""Downloads, from a mirror on loopback."""

import io
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from helpers import recbench

from recbench.data import InteractionLog
from recbench.data.files import movielens
from recbench.errors import UsageError
from recbench.user_cache import cache_dir


def made_up_zip(ratings=100_000):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("ml-100k/u.data", "".join(f"{n % 50}\t{n % 70}\t3\t{880000000 + n}\n" for n in range(ratings)))
    return buffer.getvalue()


ZIP = made_up_zip()


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mirror = self.server
        mirror.requests.append(self.path)
        if mirror.status is None:
            mirror.closing.wait()
            return
        self.send_response(mirror.status)
        self.send_header("Content-Length", str(mirror.length or len(mirror.body)))
        self.end_headers()
        self.wfile.write(mirror.body)

    def log_message(self, *args):
        pass


@pytest.fixture(autouse=True)
def mirror(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        vars(server).update(requests=[], status=200, body=ZIP, length=None, closing=threading.Event())
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv(movielens.MIRROR_VARIABLE, f"http://ann:secret@127.0.0.1:{server.server_port}/sets/")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.delenv("RECBENCH_OFFLINE")
        yield server
        server.closing.set()
        server.shutdown()


def test_the_zip_is_fetched_once_and_the_terms_are_told(mirror, monkeypatch, capsys):
    with pytest.warns(UserWarning, match="Downloaded http://127.0.0.1.*terms"), ThreadPoolExecutor(3) as ranks:
        assert {path.read_bytes() for path in ranks.map(movielens.fetch, ["movielens-100k"] * 3)} == {ZIP}
    assert capsys.readouterr().err.count("Downloading http://127.0.0.1") == 1
    monkeypatch.setenv("RECBENCH_OFFLINE", "1")
    assert InteractionLog(download="movielens-100k", batch_size=4).schema.item_count == 70
    assert mirror.requests == ["/sets/ml-100k.zip"]


def test_a_given_file_or_the_switch_prevents_a_download(mirror, monkeypatch):
    Path("log.csv").write_text("user,item,time\na,x,1\na,y,2\n")
    assert InteractionLog("log.csv", download="movielens-100k", batch_size=4).schema.item_count == 2
    monkeypatch.setenv("RECBENCH_OFFLINE", "1")
    with pytest.raises(UsageError, match=r"RECBENCH_OFFLINE forbids.*ml-1m\.zip.*DATA=PATH"):
        movielens.fetch("movielens-1m")
    assert not mirror.requests


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"status": 404}, "answered 404"),
        ({"status": None}, "ReadTimeout"),
        ({"body": ZIP[:1000], "length": len(ZIP)}, "connection failed"),
        ({"body": b"<html>Please sign in</html>"}, "not a whole zip"),
        ({"body": ZIP.replace(b"880000007", b"880000008")}, "damaged"),
        ({"body": made_up_zip(99)}, "99 ratings instead of 100,000"),
    ],
)
def test_a_failed_download_leaves_nothing_and_says_how_to_supply_the_file(mirror, monkeypatch, fault, cause):
    vars(mirror).update(fault)
    if mirror.status is None:
        monkeypatch.setattr(movielens, "_TIMEOUTS_S", (5, 0.1))
    with pytest.raises(UsageError, match=f"{cause}.*--data PATH") as refusal:
        movielens.fetch("movielens-100k")
    assert "secret" not in str(refusal.value)
    assert {file.suffix for file in (cache_dir() / "downloads").iterdir()} <= {".lock"}


def test_an_unknown_data_set_is_refused():
    with pytest.raises(UsageError, match="Did you mean 'movielens-1m'"):
        InteractionLog(download="movielens1m", batch_size=4)


@pytest.mark.slow
def test_the_experiment_downloads_when_it_has_no_data(mirror):
    stdout, stderr = recbench("run", "movielens", "--set=trainer.max_epochs=1", "--set=data.batch_size=4")
    assert "GroupLens" in stderr
    assert "secret" not in stdout + stderr
    assert len(mirror.requests) == 1

"""Fetches a MovieLens data set from GroupLens into the user's cache, once."""

import os
import sys
import warnings
import zipfile
from pathlib import Path

from filelock import FileLock

from recbench.credentials import without_credentials
from recbench.data.files.source import find_source
from recbench.data.files.text import line_blocks
from recbench.errors import UsageError, suggest
from recbench.user_cache import cache_dir, offline

MIRROR_VARIABLE = "RECBENCH_MOVIELENS_URL"
_GROUPLENS = "https://files.grouplens.org/datasets/movielens"
_TERMS = "MovieLens is GroupLens's, for research and not for redistribution: its README has the terms."
_RATINGS = {
    "movielens-100k": 100_000,
    "movielens-1m": 1_000_209,
    "movielens-10m": 10_000_054,
    "movielens-20m": 20_000_263,
    "movielens-25m": 25_000_095,
    "movielens-32m": 32_000_204,
}
_TIMEOUTS_S = (5, 15)  # To connect, and for each next piece.
_MOST_BYTES_A_RATING = 100


class _DownloadError(Exception):
    """Its message is the cause alone."""


def require_known(name: str) -> None:
    if name not in _RATINGS:
        raise UsageError(f"There is no data set {name!r} to download. {suggest(name, _RATINGS)}")


def fetch(name: str) -> Path:
    """The zip. A file under its final name is whole, and has been checked."""
    require_known(name)
    path = cache_dir() / "downloads" / f"{name.replace('movielens', 'ml')}.zip"
    if path.exists():
        return path
    url = f"{(os.environ.get(MIRROR_VARIABLE) or _GROUPLENS).rstrip('/')}/{path.name}"
    shown_url = without_credentials(url)
    try:
        if offline():
            raise _DownloadError("RECBENCH_OFFLINE forbids it")
        path.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():  # Or another rank held the lock.
                print(f"Downloading {shown_url}. {_TERMS}", file=sys.stderr, flush=True)
                _download(url, path, _RATINGS[name])
                warnings.warn(f"Downloaded {shown_url} to {path}. {_TERMS}", stacklevel=1)
    except (_DownloadError, OSError) as error:
        raise UsageError(
            f"No data file was given, and {name} cannot be downloaded from {shown_url}: {error}. "
            f"Get {path.name} from https://grouplens.org/datasets/movielens/ and pass DATA=PATH to make, or "
            f"--data PATH to recbench, or save it as {path}. {MIRROR_VARIABLE} names a mirror."
        ) from None
    return path


def _download(url: str, path: Path, ratings: int) -> None:
    import requests

    part = path.with_suffix(".part")
    try:
        with requests.get(url, stream=True, timeout=_TIMEOUTS_S) as response, part.open("wb") as file:
            if response.status_code != requests.codes.ok:
                raise _DownloadError(f"the server answered {response.status_code} {response.reason}")
            for piece in response.iter_content(2**20):
                file.write(piece)
                if file.tell() > _MOST_BYTES_A_RATING * ratings:
                    raise _DownloadError("the file is far too large to be it")
            file.flush()
            os.fsync(file.fileno())
        _check(part, ratings)
        part.replace(path)
    except requests.RequestException as error:  # Its own text can hold the password.
        raise _DownloadError(f"the connection failed ({type(error).__name__})") from None
    finally:
        part.unlink(missing_ok=True)


def _check(path: Path, ratings: int) -> None:
    """Reading a member of a zip to its end checks its CRC."""
    if not zipfile.is_zipfile(path):
        raise _DownloadError("what came is not a whole zip")
    try:
        (file,) = find_source(path).parts
        has_header = str(file.member).endswith(".csv")
        rows = sum(len(block.numbers) for block in line_blocks(file, first_line=2 if has_header else 1))
    except UsageError:
        raise _DownloadError("the zip that came is damaged, or has no ratings") from None
    if rows != ratings:
        raise _DownloadError(f"the zip that came has {rows:,} ratings instead of {ratings:,}")

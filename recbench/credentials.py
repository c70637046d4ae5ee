"""Keeps the credentials of the environment and of URIs out of all that is stored or printed."""

import json
import os
import re
import sys
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO, TypeVar
from urllib.parse import quote, unquote

Content = TypeVar("Content")

HIDDEN = "(hidden)"

_SECRET_NAME = re.compile(
    r"(TOKEN|SECRETS?|PASSWORD|PASSWD|PASSPHRASE|CREDENTIALS?|SIGNATURE|AUTHORIZATION|(API|ACCESS|SECRET|ACCOUNT)KEY"
    r"|(?<![A-Z])(KEY|PASS|PWD|PAT|AUTH|SIG|JWT|COOKIE))(?![A-Z])(?!.*[_-](FILE|PATH|DIR|SOCK|NAME|TYPE|UR[LI])$)",
    re.IGNORECASE,
)
# The second form is for a password with a bare `/`, `?` or `#`, which a port cannot be mistaken for.
_USER = re.compile(r"(?<=://)(?:[^\s/?#\"]{1,4096}|[^\s/:\"\[]{0,256}:(?!\d+[/?#])[^\s@\"]{1,256}+)@")
_SETTING = re.compile(r"(?<=[?&;])([\w.-]{1,64})=([^\s&;#'\"]+)")
_SHORTEST, _SHORTEST_WITHIN_WORDS, _SHORTEST_TOKEN_AS_USER = 6, 12, 16
# As passwords, these are defaults. Hiding them wherever they occur would break configs and paths, and give them away.
_ORDINARY = re.compile(r"recbench|mlflow|postgres(ql)?|password|secret|default|enabled|disabled|[\d.]{1,11}", re.I)


def without_users(text: str) -> str:
    """With `user:password@` taken out of its URLs."""
    return _USER.sub("", text) if "@" in text else text


def hide(content: Content, uri: str = "") -> Content:
    """Text, or all the text among the values of lists and dictionaries. `uri` may have further credentials."""
    return _map_text(_hider(uri), content)


def hide_in_stream(stream: TextIO, uri: str = "") -> None:
    """From now on. The stream itself is changed, since logging's handlers hold on to it."""
    with suppress(AttributeError):  # The process has no such stream.
        write, hidden = getattr(stream.write, "unfiltered", stream.write), _hider(uri)

        def filtered(text: str) -> int:
            write(hidden(text) if isinstance(text, str) else text)
            return len(text)

        filtered.unfiltered = write  # type: ignore[attr-defined]
        stream.write = filtered  # type: ignore[method-assign]


def hide_in_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        hide_in_stream(stream)


def hide_in_logs(folder: Path) -> None:
    """For what native code and child processes wrote, past Python's streams."""
    for path in folder.glob("*.log"):
        _overwrite(path, _hider(""))


def _overwrite(path: Path, hidden: Callable[[str], str]) -> None:
    """Each line keeps its place and length, as another process may be reading on."""
    with suppress(FileNotFoundError), path.open("r+b") as log:
        while line := log.readline():
            clean = hidden(line.decode(errors="surrogateescape")).encode(errors="surrogateescape")
            if clean != line:
                if len(clean) > len(line):
                    clean = clean.replace(HIDDEN.encode(), b"*")
                body = clean.removesuffix(b"\n")
                log.seek(-len(line), os.SEEK_CUR)
                log.write(body.ljust(len(line) - len(clean) + len(body)) + clean[len(body) :])


def _map_text(change: Callable[[str], str], content: Any) -> Any:
    if isinstance(content, dict):
        return {key: _map_text(change, value) for key, value in content.items()}
    if isinstance(content, list | tuple):
        return [_map_text(change, value) for value in content]
    return change(content) if isinstance(content, str) else content


def _hider(uri: str) -> Callable[[str], str]:
    known = _known_secrets((*os.environ.items(), ("URI", uri)))

    def hidden(text: str) -> str:
        text = without_users(text)
        if known:
            text = known.sub(HIDDEN, text)
        return _SETTING.sub(_hide_setting, text) if "=" in text else text

    return hidden


def _hide_setting(setting: re.Match[str]) -> str:
    return f"{setting[1]}={HIDDEN}" if _SECRET_NAME.search(setting[1]) else setting[0]


@lru_cache(maxsize=4)
def _known_secrets(variables: tuple[tuple[str, str], ...]) -> re.Pattern[str] | None:
    secrets = {secret for name, value in variables for secret in _secrets_of(name, value.strip())}
    telling = (secret for secret in secrets if len(secret) >= _SHORTEST and not _ORDINARY.fullmatch(secret))
    spellings = {spelling for secret in telling for spelling in _spellings(secret)}
    patterns = [
        re.escape(each) if len(each) >= _SHORTEST_WITHIN_WORDS else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in sorted(spellings, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns)) if patterns else None


def _secrets_of(name: str, value: str) -> Iterator[str]:
    if _SECRET_NAME.search(name) and name != "PWD" and not (value.startswith("/") and os.path.lexists(value)):
        yield value
        yield from (line for line in value.splitlines() if len(line) >= _SHORTEST_TOKEN_AS_USER)  # Of a key file.
    for found in _USER.finditer(value):
        user, colon, password = found[0].removesuffix("@").partition(":")
        if colon:
            yield password
            yield b64encode(os.fsencode(unquote(f"{user}:{password}"))).decode()  # As HTTP sends it.
        if not password and len(user) >= _SHORTEST_TOKEN_AS_USER:
            yield user
    for setting, secret in _SETTING.findall(value):
        of_the_store = name in ("URI", "MLFLOW_TRACKING_URI") and len(secret) >= _SHORTEST_TOKEN_AS_USER
        if _SECRET_NAME.search(setting) or (of_the_store and not secret.startswith("/")):
            yield secret


def _spellings(secret: str) -> Iterator[str]:
    for plain in (secret, unquote(secret)):
        if len(plain) >= _SHORTEST:
            yield from (plain, quote(os.fsencode(plain), safe=""), json.dumps(plain)[1:-1], repr(plain)[1:-1])
            yield plain.replace("'", "''")  # As in YAML.

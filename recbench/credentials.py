"""What counts as a credential, and keeping those out of all that is stored or printed."""

import json
import os
import re
from base64 import b64encode
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, TextIO, TypeVar
from urllib.parse import quote, unquote

Content = TypeVar("Content")

HIDDEN = "(hidden)"

# These are searched for in a name such as X_AMZ_SIGNATURE: in capitals, with `_` between its words.
_ALWAYS = re.compile(
    r"(PASSWORD|PASSWD|PASSPHRASE|SECRETS?|CREDENTIALS?|AUTHORIZATION|WEBHOOK"
    r"|(API|ACCESS|ACCOUNT|AUTH|ENCRYPTION|LICENSE|PRIVATE|SECRET|SIGNING)_?KEY)(?![A-Z])"
    r"|(TOKEN|(?<![A-Z])(PASS|PAT)|_PWD|^PWD)[_\d]*$"
)
_SOMETIMES = re.compile(r"(TOKEN|SIGNATURE|(?<![A-Z])(KEY|PASS|PWD|PAT|AUTH|SIG|JWT|COOKIE))(?![A-Z])")
_NEVER = re.compile(
    r"_(FILE|PATH|DIR|SOCK|NAME|TYPE|MODE)$|(?<!WEBHOOK)_UR[LI]$"
    r"|(?<![A-Z])((CACHE|SORT|PARTITION|SHARD|GROUP|INDEX|LABEL)_?KEY|(PAD|BOS|EOS|UNK|MASK|SEP|CLS)_TOKEN"
    r"|(FORWARD|BACKWARD|FIRST|SECOND|SINGLE)_PASS)$"
)
_WORD = r"(?:[A-Za-z][a-z]{0,14}|[A-Z]{1,15}|[a-z]{1,2}\d{1,2}|\d{1,8})"
_PLAIN_SETTING = re.compile(rf"{_WORD}(?:[-_.,:/ ]{_WORD})*")
# As passwords, these are defaults. Hiding them wherever they occur would break configs and paths, and give them away.
_DEFAULT_PASSWORD = re.compile(
    r"recbench|mlflow|postgres(ql)?|password|secret|default|enabled|disabled|[\d.]{1,11}", re.IGNORECASE
)

# The second form is for a password with a bare `/`, `?` or `#`, which a port cannot be mistaken for.
_USERINFO = re.compile(
    r"(?:(?<=http://)|(?<=https://)|(?<=://)(?P<other_scheme>))"
    r"(?P<userinfo>[^\s/?#\"]{1,4096}|[^\s/:\"\[]{0,256}:(?!\d+[/?#])[^\s@\"]{1,256}+)@"
)
_PARAMETER = re.compile(r"(?<=[?&;])([\w.-]{1,64})=([^\s&;#'\"]+)")
_SHORTEST, _SHORTEST_WITHIN_WORDS, _SHORTEST_TOKEN = 6, 12, 16


def is_credential(name: str, value: str) -> bool:
    """The one rule, for variables and for the parameters of URLs.

    Some names always mean one, such as HF_TOKEN. Others, such as STORAGE_KEY, do unless their value reads as a setting.
    """
    name = re.sub(r"\W", "_", name).upper()
    if _NEVER.search(name) or (value.startswith("/") and (name == "PWD" or os.path.lexists(value))):
        return False
    return bool(_ALWAYS.search(name) or (_SOMETIMES.search(name) and not _PLAIN_SETTING.fullmatch(value)))


def shown_value(variable: str, value: str) -> str:
    return HIDDEN if is_credential(variable, value) else hide(value)


def without_credentials(uri: str) -> str:
    """The address of a store or a mirror. Its user and its whole query go, as either may stand for a token."""
    return uri if uri.startswith(("sqlite:///", "file:")) else _USERINFO.sub("", uri).partition("?")[0]


def hide(content: Content, uri: str = "") -> Content:
    """Text, or all the text among the values of lists and dictionaries. `uri` is the store's, which may have more."""
    return _map_text(_hider(uri), content)


def hide_in_stream(stream: TextIO) -> None:
    """For recbench's own processes, from now on. The stream itself is changed, as logging's handlers hold on to it."""
    with suppress(AttributeError):  # The process has no such stream.
        write, hidden = getattr(stream.write, "unfiltered", stream.write), _hider("")

        def filtered(text: str) -> int:
            write(hidden(text) if isinstance(text, str) else text)
            return len(text)

        filtered.unfiltered = write  # type: ignore[attr-defined]
        stream.write = filtered  # type: ignore[method-assign]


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
    known = _known_secrets((*os.environ.items(), ("MLFLOW_TRACKING_URI", uri)))

    def hidden(text: str) -> str:
        if "@" in text:
            text = _USERINFO.sub(lambda url: "" if _logs_in(url) else url[0], text)
        if known:
            text = known.sub(HIDDEN, text)
        return _PARAMETER.sub(_hide_parameter, text) if "=" in text else text

    return hidden


def _logs_in(url: re.Match[str]) -> bool:
    """With a password, or with a token as the user of HTTP. A mere name, as in abfss://container@account, does not."""
    userinfo = url["userinfo"]
    return ":" in userinfo or (url["other_scheme"] is None and not _PLAIN_SETTING.fullmatch(userinfo))


def _hide_parameter(parameter: re.Match[str]) -> str:
    return f"{parameter[1]}={HIDDEN}" if is_credential(parameter[1], parameter[2]) else parameter[0]


@lru_cache(maxsize=4)
def _known_secrets(variables: tuple[tuple[str, str], ...]) -> re.Pattern[str] | None:
    secrets = {secret for name, value in variables for secret in _secrets_of(name, value.strip())}
    telling = (secret for secret in secrets if len(secret) >= _SHORTEST and not _DEFAULT_PASSWORD.fullmatch(secret))
    spellings = {spelling for secret in telling for spelling in _spellings(secret)}
    patterns = [
        re.escape(each) if len(each) >= _SHORTEST_WITHIN_WORDS else rf"(?<![^\W_]){re.escape(each)}(?![^\W_])"
        for each in sorted(spellings, key=len, reverse=True)
    ]
    return re.compile("|".join(patterns)) if patterns else None


def _secrets_of(name: str, value: str) -> Iterator[str]:
    if is_credential(name, value):
        yield value
        yield from (line for line in value.splitlines() if len(line) >= _SHORTEST_TOKEN)  # Of a key file.
    for url in filter(_logs_in, _USERINFO.finditer(value)):
        user, colon, password = url["userinfo"].partition(":")
        if colon:
            yield password
            yield b64encode(os.fsencode(unquote(f"{user}:{password}"))).decode()  # As HTTP sends it.
        if not password and len(user) >= _SHORTEST_TOKEN:
            yield user
    for parameter, setting in _PARAMETER.findall(value):
        may_be_the_stores = name == "MLFLOW_TRACKING_URI" and len(setting) >= _SHORTEST_TOKEN
        if is_credential(parameter, setting) or (may_be_the_stores and not setting.startswith("/")):
            yield setting


def _spellings(secret: str) -> Iterator[str]:
    for plain in (secret, unquote(secret)):
        if len(plain) >= _SHORTEST:
            yield from (plain, quote(os.fsencode(plain), safe=""), json.dumps(plain)[1:-1], repr(plain)[1:-1])
            yield plain.replace("'", "''")  # As in YAML.

"""Configs: reading the YAML that people wrote, within limits, and laying overrides over it.

`init_args` may be left out of any key: `model.pipeline` is `model.init_args.pipeline`.
"""

import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import yaml

from recbench.errors import UsageError

Config = dict[str, Any]

_BESIDE_CLASS_PATH = ("class_path", "dict_kwargs")
_FREE_FORM = ("tags", "dict_kwargs")  # A dot in their keys is just a dot.
SUFFIXES = (".yaml", ".yml")
MAX_BYTES = 2**20
MAX_DEPTH = 32
MAX_NODES = 100_000
_NOT_SPACES = {"\t": "tabs", "\xa0": "non-breaking spaces"}
_WITH_EXPONENT = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+$", re.ASCII)
_TOO_DEEP = f"the nesting is deeper than the limit of {MAX_DEPTH} levels. Each dot in a key counts as one"


def merge(*layers: Config) -> Config:
    """Later layers win. Mappings merge, and all else is replaced.

    Another `class_path` keeps the old class's arguments if it comes alone, and replaces them if it brings its own.
    """
    merged: Config = {}
    for layer in layers:
        _update(merged, layer)
    return _with_init_args(merged)


def parse_settings(settings: list[str], for_command: bool = False) -> list[Config]:
    """The layers that `--set KEY=VALUE` gives."""
    layers = []
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise UsageError(f"--set takes KEY=VALUE, such as trainer.max_steps=50, not {setting!r}.")
        check_key(key, f"--set {key[:80]}")
        is_argument = for_command and key.partition(".")[0] not in ("command", "env", "python")
        parse = _parse_argument if is_argument else parse_as_typed if for_command else parse_yaml
        layers.append({key: parse(value, f"--set {key}")})
    return layers


def _parse_argument(text: str, source: str) -> str:
    """It is taken as it stands, whatever YAML would make of it, but for quotes around it all."""
    with suppress(UsageError):
        if (
            text.startswith(("'", '"'))
            and text.endswith(text[0])
            and isinstance(inner := parse_yaml(text, source), str)
        ):
            return inner
    return text


def read_data_config(path: Path) -> Config:
    """The layer that `--data FILE.yaml` gives."""
    content = read_yaml(path)
    if not isinstance(content, dict) or list(content) != ["data"] or not isinstance(content["data"], dict):
        raise UsageError(f"{path} must hold only `data` and its settings, as `recbench describe` writes it.")
    return content


def check_flags(arguments: list[str]) -> None:
    """Holds the flags of Lightning's command line, and the configs that they name, to the limits on YAML."""
    flag = ""
    for argument in arguments:
        value = argument
        if argument.startswith("-"):
            flag, _, value = argument.partition("=")
            check_key(flag, flag[:80])
        check_limits(value, flag)
        if flag in ("--config", "-c") or value.endswith(SUFFIXES):
            content = _read_if_file(Path(value))
            for part in content.values() if isinstance(content, dict) else []:
                if isinstance(part, str) and part.endswith(SUFFIXES):  # As in `data: data.yaml`.
                    _read_if_file(Path(value).parent / part)


def _read_if_file(path: Path) -> Any:
    """A pipe can be read only once, so it is left to Lightning, as is the message for a missing file."""
    return read_yaml(path) if os.path.isfile(path) else None  # noqa: PTH113  Path's raises on a long inline config.


def _update(config: Config, overrides: Config) -> None:
    old_class, new_class = config.get("class_path"), overrides.get("class_path")
    if old_class and new_class and len(overrides) > 1 and _class_name(old_class) != _class_name(new_class):
        config.clear()
    for dotted, value in overrides.items():
        key, dot, rest = str(dotted).partition(".")
        if dot:
            value = {rest: value}
        if not isinstance(value, dict):
            config[key] = value
        elif key == "init_args":
            _update(config, value)
        elif key in _FREE_FORM:
            config[key] = (config.get(key) or {}) | value
        else:
            if not isinstance(old := config.get(key), dict):
                config[key] = {"class_path": old} if isinstance(old, str) else {}  # A name is short for a class_path.
            _update(config[key], value)


def _class_name(class_path: Any) -> str:
    return str(class_path).rpartition(".")[2]


def _with_init_args(config: Config) -> Config:
    nested = {key: _with_init_args(value) if isinstance(value, dict) else value for key, value in config.items()}
    if "class_path" not in nested:
        return nested
    outer = {key: nested.pop(key) for key in _BESIDE_CLASS_PATH if key in nested}
    return outer | {"init_args": nested}


class _Extent(NamedTuple):
    """Of a node, with its aliases written out."""

    nodes: int
    characters: int
    depth: int


class _Loader(yaml.SafeLoader):
    """Keeps to the limits, and refuses a repeated key. PyYAML would keep the last, and silently lose a variant."""

    def __init__(self, text: str | bytes, source: str) -> None:
        super().__init__(text)
        self._source = source
        self._extents: dict[yaml.Node, _Extent] = {}
        self._depth = self._nodes = self._characters = self._deepest = 0

    def compose_node(self, parent: yaml.Node | None, index: Any) -> Any:
        """Counts as it reads, so that nothing beyond a limit is built. `index` is a value's key."""
        event = self.peek_event()
        levels = 1 + index.value.count(".") if isinstance(index, yaml.ScalarNode) else int(parent is not None)
        self._depth += levels
        if isinstance(event, yaml.AliasEvent):
            node = super().compose_node(parent, index)
            if node not in self._extents:
                self._refuse(f"the alias *{event.anchor} is recursive, as it is in its own anchor", event.start_mark)
            self._count(self._extents[node], event.start_mark)
        else:
            nodes, characters, deepest, self._deepest = self._nodes, self._characters, self._deepest, 0
            self._count(_Extent(1, len(getattr(event, "value", "")), 0), event.start_mark)
            node = super().compose_node(parent, index)
            assert node is not None
            self._extents[node] = _Extent(
                self._nodes - nodes, self._characters - characters, self._deepest - self._depth
            )
            self._deepest = max(self._deepest, deepest)
        self._depth -= levels
        return node

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep=True)
        except UsageError:
            raise
        except (ValueError, LookupError, AttributeError):  # As from the date 2024-13-01.
            kind = node.tag.rpartition(":")[2]
            self._refuse(f"{str(node.value)[:40]!r} is no valid {kind}. If it is text, quote it", node.start_mark)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode):
                if key.value in seen:
                    self._refuse(f"the key {key.value!r} is repeated", key.start_mark)
                seen.add(key.value)
                if key.tag != "tag:yaml.org,2002:merge":
                    key.tag = "tag:yaml.org,2002:str"  # Variants named `on`, `off` or 1.10 keep their names.
        return super().construct_mapping(node, deep)

    def _count(self, extent: _Extent, mark: Any) -> None:
        self._nodes += extent.nodes
        self._characters += extent.characters
        self._deepest = max(self._deepest, self._depth + extent.depth)
        if self._deepest > MAX_DEPTH:
            self._refuse(_TOO_DEEP, mark)
        if self._nodes > MAX_NODES:
            self._refuse(f"with any aliases expanded, this passes the limit of {MAX_NODES:,} keys and values", mark)
        if self._characters > MAX_BYTES:
            self._refuse(f"with any aliases expanded, this passes the limit of {MAX_BYTES:,} characters", mark)

    def _refuse(self, problem: str, mark: Any) -> NoReturn:
        raise UsageError(f"{self._source}, line {mark.line + 1}: {problem}.")


class Scientific:
    """A number such as 1e-2, which PyYAML takes for text. Where it is a name or a variable, it stays as typed."""

    text: str

    def __str__(self) -> str:
        return self.text


class _Float(Scientific, float):
    pass


class _Int(Scientific, int):
    pass


def _construct_scientific(_: yaml.SafeLoader, node: yaml.ScalarNode) -> Scientific:
    """1e6 can then be a count. 1e0 stays a float, which to Lightning's limits is all batches, and not one."""
    value = float(node.value)
    number = _Int(value) if value.is_integer() and 1 < abs(value) <= 2**53 else _Float(value)
    number.text = node.value
    return number


_Loader.add_implicit_resolver("!number", _WITH_EXPONENT, list("-+.0123456789"))
_Loader.add_constructor("!number", _construct_scientific)


def is_whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, bool)


class AsTyped(str):
    """A scalar that YAML would change: it makes 8 of `010`, 1.1 of `1.10` and False of `no`. A script gets the text."""

    parsed: Any


class _AsTypedLoader(_Loader):
    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        parsed = super().construct_object(node, deep)
        if not isinstance(node, yaml.ScalarNode) or isinstance(parsed, str | None):
            return parsed
        typed = AsTyped(node.value)
        typed.parsed = parsed
        return typed


def as_parsed(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: as_parsed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(as_parsed, value))
    return value.parsed if isinstance(value, AsTyped) else value


def as_argument(value: Any) -> str:
    """A list or a mapping becomes JSON."""
    return json.dumps(as_parsed(value), default=str) if isinstance(value, dict | list) else str(value)


def parse_as_typed(text: str | bytes, source: str) -> Any:
    return parse_yaml(text, source, _AsTypedLoader)


def parse_yaml(text: str | bytes, source: str, loader: type[_Loader] = _Loader) -> Any:
    try:
        return loader(text, source).get_single_data()
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        brace = " Put text that has braces in quotes." if str(error.problem).endswith("but got '{'") else ""
        raise UsageError(f"{source}{line}: {error.problem}.{_invisible_cause(error.problem_mark)}{brace}") from None
    except yaml.YAMLError as error:
        raise UsageError(f"{source} is not UTF-8 text: {error}") from None


def _invisible_cause(mark: Any) -> str:
    """PyYAML stumbles over these at the line that has them, or at the next."""
    lines = mark.buffer.splitlines()[max(0, mark.line - 1) : mark.line + 1] if mark else []
    found = (name for character, name in _NOT_SPACES.items() if character in "".join(lines))
    return "".join(f" Replace the {name} on this line or the one before with plain spaces." for name in found)


def read_yaml(path: Path, parse: Callable[[bytes, str], Any] = parse_yaml) -> Any:
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None
    if len(text) > MAX_BYTES:
        raise UsageError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB for a config. Is it a data file?")
    return parse(text, str(path))


def check_key(key: str, source: str) -> None:
    if key.count(".") >= MAX_DEPTH:
        raise UsageError(f"{source}: {_TOO_DEEP}.")


def check_limits(text: str, source: str) -> None:
    """For a value that is YAML if it parses as such, and plain text otherwise."""
    with suppress(yaml.YAMLError):
        _Loader(text, source).get_single_node()


class Quoted(str):
    """Written in quotes. Without them, Lightning's parser takes a commit such as 11824955e6 for a number."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(Quoted, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", text, style='"'))
_Dumper.add_representer(_Int, lambda dumper, number: dumper.represent_int(int(number)))
_Dumper.add_representer(_Float, lambda dumper, number: dumper.represent_float(float(number)))


@contextmanager
def as_file(config: Config) -> Iterator[Path]:
    """For `--config`. It is alone in a temporary folder."""
    with tempfile.TemporaryDirectory(prefix="recbench-") as folder:
        (path := Path(folder, "config.yaml")).write_text(yaml.dump(config, Dumper=_Dumper, sort_keys=False))
        yield path

"""Lays overrides, nested or dotted, over a config.

`init_args` may be left out of any key: `model.pipeline` is `model.init_args.pipeline`.
"""

import os
from pathlib import Path
from typing import Any

from recbench.errors import UsageError
from recbench.runner.yaml_file import SUFFIXES, check_key, check_limits, parse_yaml, read_yaml

Config = dict[str, Any]

_BESIDE_CLASS_PATH = ("class_path", "dict_kwargs")
_FREE_FORM = ("tags", "dict_kwargs")  # A dot in their keys is just a dot.


def merge(*layers: Config) -> Config:
    """Later layers win. Mappings merge, and all else is replaced.

    Another `class_path` keeps the old class's arguments if it comes alone, and replaces them if it brings its own.
    """
    merged: Config = {}
    for layer in layers:
        _update(merged, layer)
    return _with_init_args(merged)


def parse_settings(settings: list[str]) -> list[Config]:
    """The layers that `--set KEY=VALUE` gives."""
    layers = []
    for setting in settings:
        key, equals, value = setting.partition("=")
        if not key or not equals:
            raise UsageError(f"--set takes KEY=VALUE, such as trainer.max_steps=50, not {setting!r}.")
        check_key(key, f"--set {key[:80]}")
        layers.append({key: parse_yaml(value, f"--set {key}")})
    return layers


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

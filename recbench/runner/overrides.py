"""Lays overrides, nested or dotted, over a config.

`init_args` may be left out of any key: `model.pipeline` is `model.init_args.pipeline`.
"""

from typing import Any

from recbench.errors import UsageError
from recbench.runner.yaml_file import parse_yaml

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
        layers.append({key: parse_yaml(value, f"--set {key}")})
    return layers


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
